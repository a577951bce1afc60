"""The recipe of a diffusers checkpoint whose weights are trained further, on other data."""

import torch
from torch import Tensor

from partita.data.space import Space
from partita.denoiser.config import ModelConfig
from partita.processes.base import Process
from partita.recipes.adopted import AdoptedRecipe
from partita.recipes.base import UNCONDITIONAL_FRACTION

# In training, `log σ` is normal, as in EDM (Karras and others, 2022). With these two, about 95% of
# the noise levels are between the first and the last of the default 4 steps.
_MEDIAN_SIGMA_FACTOR = 0.35
_LOG_SIGMA_STD = 0.9
_MAX_SIGMA_FACTOR = 2


class FineTunedRecipe(AdoptedRecipe):
    """A large network gets few updates, so they are small and go to the levels that are sampled."""

    stage_names = ("denoiser", "heads", "solver", "backgrounds", "distillation")
    solver_share = 0.07
    step_count = 4
    batch_divisor = 8
    learning_rate = 2e-4

    def get_preconditioning(self, space: Space, is_custom: bool) -> str:
        return "balanced-direct"

    def get_default_unconditional(self, space: Space, has_classes: bool) -> float:
        return UNCONDITIONAL_FRACTION if has_classes else 0.0

    def compute_training_times(
        self, config: ModelConfig, process: Process, quantiles: Tensor
    ) -> Tensor:
        median = _MEDIAN_SIGMA_FACTOR * config.sigma_range[1]
        return process.time_at(median * (_LOG_SIGMA_STD * torch.special.ndtri(quantiles)).exp())

    def get_max_sigma(self, config: ModelConfig, step_count: int) -> float:
        """Above this level the network is not trained again, and leads to its original data."""
        limit = _MAX_SIGMA_FACTOR * config.sigma_range[1]
        return min(super().get_max_sigma(config, step_count), limit)
