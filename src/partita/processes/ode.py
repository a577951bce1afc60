"""Solvers of the probability-flow ODE, for any process.

With `y` the observation, `σ` its noise level and `ŷ` the estimate of the signal, the ODE is
`dy/dσ = (y − ŷ)/σ`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from partita.processes.base import (
    Belief,
    Chain,
    HistoryEntry,
    Kernel,
    Process,
    broadcast_per_sample,
)
from partita.runtime.rng import GeneratorLike

_QUADRATURE_NODES, _QUADRATURE_WEIGHTS = np.polynomial.legendre.leggauss(16)

# A step that is longer in log σ than this multiple of the previous one, such as the step to t = 0,
# is first-order: extrapolating that far increases the error.
_MAX_STEP_RATIO = 3

# The coefficients of orders 1 to 4, newest value first.
_ADAMS_BASHFORTH = (
    (1.0,),
    (3 / 2, -1 / 2),
    (23 / 12, -16 / 12, 5 / 12),
    (55 / 24, -59 / 24, 37 / 24, -9 / 24),
)


@dataclass(frozen=True)
class DPMSolver(Kernel):
    """Multistep DPM-Solver++ (Lu et al., 2022), a deterministic kernel.

        y_s = ρ y_t + (1 − ρ) ȳ,  ρ = σ_s/σ_t

    `y` is the observation and `σ` its noise level. `ȳ` is the mean over the step, with the weight
    `1/σ`, of the polynomial in `log σ` that interpolates the last `order` estimates of the signal.

    Attributes:
        process: Any noising process.
        order: The maximum number of estimates to interpolate. Order 1 is DDIM.
    """

    process: Process
    order: int = 2

    def step(
        self, chain: Chain, belief: Belief, t: Tensor, s: Tensor, generator: GeneratorLike = None
    ) -> Chain:
        sigma_t, sigma_s = float(self.process.level(t)), float(self.process.level(s))
        latest = HistoryEntry(sigma_t, self.process.signal(belief.mean), belief.cluster)
        history = (latest, *chain.history)[: self.order]
        if chain.history:
            previous_ratio = chain.history[0].sigma / sigma_t
            if sigma_t / sigma_s > previous_ratio**_MAX_STEP_RATIO:
                history = (latest,)
        estimate = extrapolate_history(
            history, lambda sigmas: _compute_lagrange_weights(sigmas, sigma_s)
        )
        observation = estimate.lerp(self.process.observe(chain.state, t), sigma_s / sigma_t)
        return Chain(self.process.state_of(observation, s), history)


@dataclass(frozen=True)
class PNDM(Kernel):
    """The linear multistep form of PNDM (Liu et al., 2022), a deterministic kernel.

        y_s = y_t + (σ_s − σ_t) Σ_i b_i ε̂_i,  ε̂ = (y − ŷ)/σ

    `y` is the observation, `σ` its noise level and `ŷ` the estimate of the signal. `b` holds the
    Adams–Bashforth coefficients for the last estimates of the noise, of which there are up to 4.

    Attributes:
        process: Any noising process.
    """

    process: Process

    def step(
        self, chain: Chain, belief: Belief, t: Tensor, s: Tensor, generator: GeneratorLike = None
    ) -> Chain:
        sigma_t, sigma_s = float(self.process.level(t)), float(self.process.level(s))
        observation = self.process.observe(chain.state, t)
        noise = (observation - self.process.signal(belief.mean)) / sigma_t
        latest = HistoryEntry(sigma_t, noise, belief.cluster)
        history = (latest, *chain.history)[: len(_ADAMS_BASHFORTH)]
        slope = extrapolate_history(history, lambda sigmas: _ADAMS_BASHFORTH[len(sigmas) - 1])
        return Chain(self.process.state_of(observation + (sigma_s - sigma_t) * slope, s), history)


def extrapolate_history(
    history: Sequence[HistoryEntry], compute_weights: Callable[[list[float]], Sequence[float]]
) -> Tensor:
    """Compute a weighted sum, (B, ...), of each sample's values since its cluster last changed.

    Args:
        history: The entries, newest first.
        compute_weights: Maps the noise levels of the entries in use to their weights.
    """
    latest = history[0]
    weights_by_order = np.zeros((len(history), len(history)))
    for order in range(1, len(history) + 1):
        sigmas = [entry.sigma for entry in history[:order]]
        weights_by_order[order - 1, :order] = compute_weights(sigmas)
    is_valid = torch.stack([entry.cluster == latest.cluster for entry in history]).cumprod(0)
    sample_weights = latest.value.new_tensor(weights_by_order)[is_valid.sum(0) - 1]
    total = torch.zeros_like(latest.value)
    for entry, weight in zip(history, sample_weights.T, strict=True):
        total.addcmul_(entry.value, broadcast_per_sample(weight, total))
    return total


def _compute_lagrange_weights(sigmas: list[float], sigma_s: float) -> list[float]:
    """Average each Lagrange polynomial in `log σ` from `sigmas[0]` to `sigma_s`, with weight `1/σ`.

    The polynomials' knots are `sigmas`.
    """
    knots = np.log(np.array(sigmas) / sigmas[0])
    nodes = (_QUADRATURE_NODES + 1) / 2 * math.log(sigma_s / sigmas[0])
    density = _QUADRATURE_WEIGHTS * np.exp(-nodes)
    moments = np.vander(nodes, len(knots)).T @ density / density.sum()
    return np.linalg.solve(np.vander(knots).T, moments).tolist()
