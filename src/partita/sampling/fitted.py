"""Multistep solvers whose time grids and weights were fitted to one network."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from partita.clusters.gaussians import GaussianSelector
from partita.denoiser.config import ModelConfig
from partita.denoiser.denoiser import Denoiser
from partita.denoiser.solver_tables import MAX_FITTED_STEPS
from partita.errors import PartitaError
from partita.processes.base import Belief, Chain, HistoryEntry, Kernel, Process
from partita.runtime.rng import GeneratorLike
from partita.sampling.cluster_ode import ClusterODE, compute_difference


def is_available(config: ModelConfig) -> bool:
    return config.architecture.fitted_solver is not None


def build_time_grid(denoiser: Denoiser, step_count: int) -> Tensor:
    assert denoiser.fitted is not None
    if step_count > MAX_FITTED_STEPS:
        raise PartitaError(
            f"`steps` must be at most {MAX_FITTED_STEPS} with sampler=fitted; got {step_count}. "
            f"Use dpm-solver for more."
        )
    return denoiser.process.time_at(denoiser.fitted.sigmas[step_count - 1, :step_count])


def build_kernel(denoiser: Denoiser, step_count: int, select: GaussianSelector) -> Kernel:
    assert denoiser.fitted is not None
    weights = denoiser.fitted.weights[step_count - 1]
    if denoiser.config.architecture.fitted_solver == "estimate":
        return EstimateSolver(denoiser.process, weights)
    return CorrectionSolver(denoiser.process, select, weights)


@dataclass(frozen=True)
class CorrectionSolver(ClusterODE):
    """`weights`, (steps, 2), multiply the correction `F` and its last change at each step."""

    weights: Tensor

    def update_history(
        self, latest: HistoryEntry, history: tuple[HistoryEntry, ...]
    ) -> tuple[HistoryEntry, ...]:
        """The length of the history is the index of the step."""
        return latest, *history

    def estimate_slope(
        self,
        latest: HistoryEntry,
        history: tuple[HistoryEntry, ...],
        step_angle: Tensor,
        eigenvalues: Tensor,
    ) -> Tensor:
        return torch.tensordot(self.weights[len(history)], self.stack_terms(latest, history), 1)

    def stack_terms(self, latest: HistoryEntry, history: tuple[HistoryEntry, ...]) -> Tensor:
        previous = history[0] if history else latest
        return torch.stack([latest.value, compute_difference(latest, previous)])

    def finish(
        self, chain: Chain, belief: Belief, t: Tensor, generator: GeneratorLike = None
    ) -> Tensor:
        """Return the estimate, with the detail restored that averaging has attenuated.

        A Gaussian's estimate needs the gain `(1 − r)^−½`, with `r = σ²/(λ + σ²)`. Only its first
        order is used, because the rest would bring back the noise in a long step.
        """
        batch = self.select_gaussians(belief.cluster)
        noise_variance = self.process.level(t).square()
        noise_fraction = noise_variance / (batch.eigenvalues + noise_variance)
        coefficients = batch.to_basis(belief.mean - batch.mean)
        return belief.mean + batch.from_basis(coefficients * noise_fraction / 2)


@dataclass(frozen=True)
class EstimateSolver(Kernel):
    """DDIM, plus `weights`, (steps, 2), times the last two changes of the estimate."""

    process: Process
    weights: Tensor

    def step(
        self, chain: Chain, belief: Belief, t: Tensor, s: Tensor, generator: GeneratorLike = None
    ) -> Chain:
        process, sigma_t = self.process, self.process.level(t)
        history = (HistoryEntry(float(sigma_t), belief.mean, belief.cluster), *chain.history)
        observation = belief.mean.lerp(process.observe(chain.state, t), process.level(s) / sigma_t)
        weights = self.weights[len(chain.history)]
        for weight, (newer, older) in zip(weights, pairwise(history), strict=False):
            observation = observation + weight * (newer.value - older.value)
        return Chain(process.state_of(observation, s), history)
