"""The recipe of a diffusers checkpoint: a frozen network, with heads and a solver fitted to it."""

from partita.denoiser.config import ModelConfig
from partita.denoiser.solver_tables import MAX_FITTED_STEPS
from partita.recipes.base import Recipe

_MAX_SIGMA_FACTOR = 6


class AdoptedRecipe(Recipe):
    stage_names: tuple[str, ...] = ("heads", "solver")
    solver_share = 0.7
    # The fitted solver gains nothing from more steps.
    step_count: int | None = 5
    student_batch_size = 4
    student_learning_rate = 3e-5

    def get_default_sampler(
        self, config: ModelConfig, step_count: int, has_observations: bool
    ) -> str:
        if has_observations:  # new noise blends the sampled pixels with the observed ones
            return "ddpm"
        return "fitted" if step_count <= MAX_FITTED_STEPS else "dpm-solver"

    def get_max_sigma(self, config: ModelConfig, step_count: int) -> float:
        """The network was trained at every noise level, so more steps can start higher."""
        return config.sigma_range[1] * min(max(step_count / 2, 1), _MAX_SIGMA_FACTOR)
