"""The sampler of a model's student: one or two long steps from the cluster's Gaussian."""

from dataclasses import dataclass

import torch
from torch import Tensor

from partita.clusters.gaussians import GaussianSelector
from partita.denoiser.config import ModelConfig
from partita.denoiser.denoiser import Denoiser
from partita.denoiser.student import MAX_DISTILLED_STEPS, Student
from partita.errors import PartitaError
from partita.processes.base import Belief, Chain, HistoryEntry, Kernel, Process
from partita.runtime.rng import GeneratorLike
from partita.sampling.cluster_ode import ClusterODE, compute_angle, unwhiten, whiten
from partita.sampling.options import SamplingOptions


def is_available(config: ModelConfig) -> bool:
    return config.architecture.has_student


def validate_options(options: SamplingOptions, step_count: int) -> None:
    if conflict := find_conflict(options, step_count):
        raise PartitaError(
            f"sampler=distilled applies only to 1 or 2 steps, with no `guidance`, `merge` or "
            f"observed pixels; got {conflict}."
        )


def find_conflict(options: SamplingOptions, step_count: int) -> str | None:
    """Describe an option that the student was not trained for, if there is one."""
    if not 1 <= step_count <= MAX_DISTILLED_STEPS:
        return f"steps={step_count}"
    if options.guidance != 1:
        return f"guidance={options.guidance}"
    if options.merge != SamplingOptions.merge:
        return f"merge={options.merge}"
    return "observed pixels" if options.has_observations else None


def build_time_grid(denoiser: Denoiser, step_count: int) -> Tensor:
    assert denoiser.student is not None
    return denoiser.process.time_at(denoiser.student.get_sigmas(step_count))


def build_kernel(denoiser: Denoiser, step_count: int, select: GaussianSelector) -> Kernel:
    assert denoiser.student is not None
    return StudentSolver.from_student(denoiser.student, denoiser.process, step_count, select)


@dataclass(frozen=True)
class StudentSolver(ClusterODE):
    """First-order steps of `cluster-ode`, with a row of a `Student`'s `gains` and `details`."""

    gains: Tensor
    detail: Tensor

    @classmethod
    def from_student(
        cls, student: Student, process: Process, step_count: int, select: GaussianSelector
    ) -> StudentSolver:
        return cls(process, select, student.gains[step_count - 1], student.details[step_count - 1])

    def estimate_slope(
        self,
        latest: HistoryEntry,
        history: tuple[HistoryEntry, ...],
        step_angle: Tensor,
        eigenvalues: Tensor,
    ) -> Tensor:
        return self.gains[len(history)] * latest.value

    def finish(
        self, chain: Chain, belief: Belief, t: Tensor, generator: GeneratorLike = None
    ) -> Tensor:
        """Step to `σ = 0`. The estimate contains the fraction `θ/tan θ` of `w`.

        The rest is the Gaussian's fine detail. It suits a small network, which only modulates it,
        but is noise in a large network's estimate.
        """
        process, batch = self.process, self.select_gaussians(belief.cluster)
        sigma, observation = float(process.level(t)), process.observe(chain.state, t)
        white, correction = whiten(batch, observation, process.signal(belief.mean), sigma)
        angle = compute_angle(batch.eigenvalues, sigma, 0.0)
        fraction = angle * batch.eigenvalues.sqrt() / sigma
        white = white * torch.addcmul(fraction, self.detail, 1 - fraction)
        white = white.addcmul(angle, self.gains[len(chain.history)] * correction)
        return process.data(unwhiten(batch, white, 0.0))
