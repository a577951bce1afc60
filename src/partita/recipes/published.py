"""The papers' own recipe: direct prediction, from pure noise, on their time grids."""

import math
from dataclasses import replace

from torch import Tensor

from partita.denoiser.config import ModelConfig
from partita.processes.base import Kernel, Process
from partita.processes.gaussian.kernels import DDPM
from partita.processes.grids import build_geometric_grid, build_uniform_grid
from partita.processes.schedules import Discrete
from partita.recipes.base import Recipe
from partita.sampling.options import SamplingOptions

_STEP_COUNTS = {"gaussian": 25, "dirichlet": 200}
_SAMPLERS = {"gaussian": "dpm-solver", "dirichlet": "jump"}


class PublishedRecipe(Recipe):
    stage_names = ("denoiser", "heads")
    starts_from_gaussians = False

    def get_default_step_count(self, config: ModelConfig, options: SamplingOptions) -> int:
        return _STEP_COUNTS[config.process.name]

    def get_default_sampler(
        self, config: ModelConfig, step_count: int, has_observations: bool
    ) -> str:
        return _SAMPLERS[config.process.name]

    def build_time_grid(self, config: ModelConfig, process: Process, step_count: int) -> Tensor:
        if config.process.name == "dirichlet":
            return build_geometric_grid(process, step_count)
        return build_uniform_grid(step_count)

    def configure_kernel(self, config: ModelConfig, kernel: Kernel) -> Kernel:
        """For pixels, cap the last step's variance at `(π/2)(2y/255)²`, for `y` grey levels."""
        schedule = config.process.schedule
        if config.space.has_pixels and isinstance(kernel, DDPM) and isinstance(schedule, Discrete):
            gray_levels = 2 if schedule.name == "linear" else 1
            return replace(kernel, last_variance=math.pi / 2 * (2 * gray_levels / 255) ** 2)
        return kernel
