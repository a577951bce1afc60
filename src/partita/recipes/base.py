"""What every recipe declares. The defaults here suit a chain that starts from a Gaussian."""

from abc import abstractmethod
from dataclasses import replace

from torch import Tensor

from partita.data.space import Space
from partita.denoiser.config import ModelConfig
from partita.processes.base import Kernel, Process
from partita.processes.gaussian.kernels import DDPM
from partita.processes.grids import build_karras_grid
from partita.processes.schedules import DISCRETE_TIME_COUNT
from partita.sampling.options import SamplingOptions, SamplingRecipe
from partita.settings import Settings

# The range of a time input that is a scaled log signal-to-noise ratio.
LOG_SNR_TIME_SPAN = 30
# The fraction of labelled images that get the null condition, where a recipe supports guidance.
UNCONDITIONAL_FRACTION = 0.1

_COMPLETION_STEP_COUNT = 20
# The `moments_cutoff` for pixels, as a multiple of the lowest noise level in `sigma_range`.
_MOMENTS_CUTOFF_FACTOR = 8
_STEP_COUNTS = {"table": 4, "image": 10}


class Recipe(SamplingRecipe):
    """The choices of a method, for training and for sampling.

    Attributes:
        stage_names: Keys of `STAGES`, in order. Those that do not apply to the data are skipped.
        fits_schedule: Whether the default noise schedule is fitted to the data's variance.
        solver_share: The fraction of the budget in which the solver is fitted.
        batch_divisor: The default batch size is that of the modality, divided by this.
        learning_rate: The default one, if it is not that of the optimiser.
        distillation_share: The default fraction of the budget in which a student is trained.
        step_count: A new model's default number of steps, if it is not that of the modality.
        student_batch_size: The student's batch size on a CPU.
        student_learning_rate: Its learning rate, if that is not a fraction of the network's.
    """

    stage_names: tuple[str, ...]
    starts_from_gaussians: bool = True
    fits_schedule: bool = False
    solver_share: float = 0.0
    batch_divisor: int = 1
    learning_rate: float | None = None
    distillation_share: float = 0.0
    step_count: int | None = None
    student_batch_size: int = 16
    student_learning_rate: float | None = None

    def get_distillation_share(self, space: Space, settings: Settings) -> float:
        if space.modality != "image":
            return 0.0
        return self.distillation_share if settings.distill is None else settings.distill

    def get_preconditioning(self, space: Space, is_custom: bool) -> str:
        """Return a key of `PRECONDITIONERS`. A custom network has one input and one output."""
        return "direct"

    def get_time_span(self, process_name: str) -> float:
        """Return the range of the network's time input."""
        return DISCRETE_TIME_COUNT if process_name == "gaussian" else LOG_SNR_TIME_SPAN

    def get_default_unconditional(self, space: Space, has_classes: bool) -> float:
        """Return the fraction of training samples that get the null condition."""
        return 0.0

    def compute_training_times(
        self, config: ModelConfig, process: Process, quantiles: Tensor
    ) -> Tensor:
        """Return the times at `quantiles`, (B,), of their distribution in training."""
        return quantiles

    def get_default_step_count(self, config: ModelConfig, options: SamplingOptions) -> int:
        if not config.space.dense_count:  # only the positions within bins are diffused
            return 1
        is_estimate = options.averaged_draw_count != 1
        is_short = is_estimate or (options.is_completion and config.completes_in_default_steps)
        if options.has_observations and not is_short:
            return _COMPLETION_STEP_COUNT
        return config.step_count or _STEP_COUNTS[config.space.modality]

    @abstractmethod
    def get_default_sampler(
        self, config: ModelConfig, step_count: int, has_observations: bool
    ) -> str: ...

    def build_time_grid(self, config: ModelConfig, process: Process, step_count: int) -> Tensor:
        """Fewer steps rely on the Gaussians down to a lower noise, and end at a higher one."""
        sigma_start = self.get_max_sigma(config, step_count) * min(1, 0.2 + step_count / 8)
        sigma_end = config.sigma_range[0] * (1 + 8 / max(step_count, 1))
        return build_karras_grid(process, step_count, sigma_start, sigma_end)

    def get_max_sigma(self, config: ModelConfig, step_count: int) -> float:
        """Return the highest noise level at which a network call is worth its cost."""
        return config.sigma_range[1]

    def configure_kernel(self, config: ModelConfig, kernel: Kernel) -> Kernel:
        """For pixels, add no variance of `x` in the last steps.

        The kernels add it as white noise, whereas the errors of neighbouring pixels are correlated.
        Later network calls remove the excess, but too few follow the last steps.
        """
        if config.space.has_pixels and isinstance(kernel, DDPM):
            return replace(kernel, moments_cutoff=_MOMENTS_CUTOFF_FACTOR * config.sigma_range[0])
        return kernel
