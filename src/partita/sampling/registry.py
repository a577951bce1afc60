"""Samplers and merges by name."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from partita.clusters.gaussians import GaussianSelector
from partita.denoiser.config import ModelConfig
from partita.denoiser.denoiser import Denoiser
from partita.denoiser.student import MAX_DISTILLED_STEPS
from partita.errors import PartitaError
from partita.processes.base import Kernel
from partita.processes.chain import Merge, fixed_class, label_diffusion
from partita.processes.dirichlet.kernels import DirichletODE, Jump, ReverseSDE
from partita.processes.gaussian.kernels import DDPM, GMS, SNDDPM, AnalyticDPM
from partita.processes.ode import PNDM, DPMSolver
from partita.sampling import cluster_ode, distilled, fitted
from partita.sampling.options import SamplingOptions, SamplingRecipe


class SamplerSpec(NamedTuple):
    """A sampler that users can name.

    Attributes:
        is_available: Whether a model with this configuration can use it.
        build_kernel: Builds the kernel of one chain, given the denoiser, the number of steps and
            the chain's selector of Gaussians.
        build_time_grid: Replaces the recipe's time grid, given the denoiser and the number of
            steps.
        step_count: Replaces the recipe's default number of steps, if the user names this sampler.
        validate_options: Raises if it cannot use the options with a given number of steps.
        uses_student: Whether it calls the student, and not the network.
    """

    is_available: Callable[[ModelConfig], bool]
    build_kernel: Callable[[Denoiser, int, GaussianSelector], Kernel]
    build_time_grid: Callable[[Denoiser, int], Tensor] | None = None
    step_count: int | None = None
    validate_options: Callable[[SamplingOptions, int], None] | None = None
    uses_student: bool = False


def define_sampler(process: str, kernel_type: Callable[..., Kernel], **options: Any) -> SamplerSpec:
    """Define a sampler whose kernel needs only the model's process, which is named `process`."""
    return SamplerSpec(
        lambda config: config.process.name == process,
        lambda denoiser, *_: kernel_type(denoiser.process, **options),
    )


SAMPLERS = {
    "dpm-solver": define_sampler("gaussian", DPMSolver),
    "ddim": define_sampler("gaussian", DPMSolver, order=1),
    "pndm": define_sampler("gaussian", PNDM),
    "ddpm": define_sampler("gaussian", DDPM),
    "analytic": define_sampler("gaussian", AnalyticDPM),
    "sn": define_sampler("gaussian", SNDDPM),
    "gms": define_sampler("gaussian", GMS),
    "gms-joint": define_sampler("gaussian", GMS, per_coordinate=False),
    "ode": define_sampler("dirichlet", DirichletODE),
    "jump": define_sampler("dirichlet", Jump),
    "jump-state": define_sampler("dirichlet", Jump, from_state=True),
    "sde": define_sampler("dirichlet", ReverseSDE),
    "cluster-ode": SamplerSpec(cluster_ode.is_available, cluster_ode.build_kernel),
    "fitted": SamplerSpec(fitted.is_available, fitted.build_kernel, fitted.build_time_grid),
    "distilled": SamplerSpec(
        distilled.is_available,
        distilled.build_kernel,
        distilled.build_time_grid,
        MAX_DISTILLED_STEPS,
        distilled.validate_options,
        uses_student=True,
    ),
}

MERGES: dict[str, Merge] = {"fixed": fixed_class, "label": label_diffusion}


def list_samplers(config: ModelConfig) -> list[str]:
    return [name for name, spec in SAMPLERS.items() if spec.is_available(config)]


def get_sampler(name: str, config: ModelConfig) -> SamplerSpec:
    if name not in (available := list_samplers(config)):
        raise PartitaError(
            f"`sampler` must be one of {', '.join(available)} for {config.process.name} noise and "
            f"the {config.recipe} recipe; got {name!r}."
        )
    return SAMPLERS[name]


def resolve_sampler_name(
    config: ModelConfig, recipe: SamplingRecipe, options: SamplingOptions, step_count: int
) -> str:
    """Return the user's choice; or the student's sampler where it applies; or the recipe's."""
    if options.sampler is not None:
        return options.sampler
    if distilled.is_available(config) and not distilled.find_conflict(options, step_count):
        return "distilled"
    return recipe.get_default_sampler(config, step_count, options.has_observations)


def get_merge(name: str) -> Merge:
    if name not in MERGES:
        raise PartitaError(f"`merge` must be one of {', '.join(MERGES)}; got {name!r}.")
    return MERGES[name]
