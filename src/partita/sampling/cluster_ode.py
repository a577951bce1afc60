"""An ODE solver that is exact for a cluster's Gaussian, however long its steps are.

On an axis with eigenvalue `λ`, let `w = (y − μ)/√(λ + σ²)` and `θ = atan(σ/√λ)`. The ODE becomes
`dw/dθ = −F`, where `F` is the network's correction in units of the Gaussian's error. Other solvers
lose variance in a long step even when `F` is 0; this one only has to integrate `F`.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from partita.clusters.gaussians import GaussianBatch, GaussianSelector
from partita.denoiser.config import ModelConfig
from partita.denoiser.denoiser import Denoiser
from partita.denoiser.preconditioning import PRECONDITIONERS, ResidualPreconditioner
from partita.processes.base import (
    Belief,
    Chain,
    HistoryEntry,
    Kernel,
    Process,
    broadcast_per_sample,
)
from partita.runtime.rng import GeneratorLike


def is_available(config: ModelConfig) -> bool:
    return issubclass(PRECONDITIONERS[config.architecture.preconditioning], ResidualPreconditioner)


def build_kernel(denoiser: Denoiser, step_count: int, select: GaussianSelector) -> Kernel:
    return ClusterODE(denoiser.process, select)


@dataclass(frozen=True)
class ClusterODE(Kernel):
    """A second-order multistep solver, with a first-order last step to `σ = 0` at no extra call."""

    process: Process
    select_gaussians: GaussianSelector

    def step(
        self, chain: Chain, belief: Belief, t: Tensor, s: Tensor, generator: GeneratorLike = None
    ) -> Chain:
        observation, latest = self._integrate(chain, belief, t, float(self.process.level(s)))
        history = self.update_history(latest, chain.history)
        return Chain(self.process.state_of(observation, s), history)

    def finish(
        self, chain: Chain, belief: Belief, t: Tensor, generator: GeneratorLike = None
    ) -> Tensor:
        return self.process.data(self._integrate(Chain(chain.state), belief, t, 0.0)[0])

    def update_history(
        self, latest: HistoryEntry, history: tuple[HistoryEntry, ...]
    ) -> tuple[HistoryEntry, ...]:
        return (latest,)

    def estimate_slope(
        self,
        latest: HistoryEntry,
        history: tuple[HistoryEntry, ...],
        step_angle: Tensor,
        eigenvalues: Tensor,
    ) -> Tensor:
        """Estimate the mean of `F` over a step of `step_angle` in `θ`, from its values so far."""
        if not history:
            return latest.value
        (previous,) = history
        previous_angle = compute_angle(eigenvalues, previous.sigma, latest.sigma)
        # θ barely changes until σ nears √λ, so a step can be far longer than the previous one.
        extrapolation = (step_angle / (2 * previous_angle + 1e-20)).clamp_max(1)
        return latest.value + extrapolation * compute_difference(latest, previous)

    def _integrate(
        self, chain: Chain, belief: Belief, t: Tensor, sigma_s: float
    ) -> tuple[Tensor, HistoryEntry]:
        """Return the observation at the noise level `sigma_s`, and `F` at time `t`."""
        process, batch = self.process, self.select_gaussians(belief.cluster)
        sigma_t, observation = float(process.level(t)), process.observe(chain.state, t)
        white, correction = whiten(batch, observation, process.signal(belief.mean), sigma_t)
        latest = HistoryEntry(sigma_t, correction, belief.cluster)
        step_angle = compute_angle(batch.eigenvalues, sigma_t, sigma_s)
        slope = self.estimate_slope(latest, chain.history, step_angle, batch.eigenvalues)
        return unwhiten(batch, white.addcmul(step_angle, slope), sigma_s), latest


def whiten(
    batch: GaussianBatch, observation: Tensor, estimate: Tensor, sigma: float
) -> tuple[Tensor, Tensor]:
    """Return `w` and `F`, from an `observation` and the `estimate` of its signal."""
    std, total_std = batch.eigenvalues.sqrt(), (batch.eigenvalues + sigma**2).sqrt()
    white = batch.to_basis(observation - batch.mean) / total_std
    return white, (batch.to_basis(estimate - batch.mean) * total_std / std - white * std) / sigma


def unwhiten(batch: GaussianBatch, white: Tensor, sigma: float) -> Tensor:
    """Return the observation whose `w` is `white`."""
    return batch.mean + batch.from_basis(white * (batch.eigenvalues + sigma**2).sqrt())


def compute_angle(eigenvalues: Tensor, sigma_t: float, sigma_s: float) -> Tensor:
    """Return the decrease of `θ` from the noise level `sigma_t` to `sigma_s`."""
    return torch.atan(eigenvalues.sqrt() * (sigma_t - sigma_s) / (eigenvalues + sigma_t * sigma_s))


def compute_difference(latest: HistoryEntry, previous: HistoryEntry) -> Tensor:
    """Return the change in `F`; 0 where the cluster changed, as its basis then did too."""
    is_same_cluster = broadcast_per_sample(previous.cluster == latest.cluster, latest.value)
    return is_same_cluster * (latest.value - previous.value)
