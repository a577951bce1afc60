"""The default recipe: the network corrects the exact denoiser of each cluster's Gaussian."""

from msgspec.structs import replace

from partita.data.space import Space
from partita.denoiser.config import ModelConfig
from partita.recipes.base import LOG_SNR_TIME_SPAN, UNCONDITIONAL_FRACTION, Recipe
from partita.sampling.options import SamplingOptions

# The ODE gains nothing past about 10 steps, while new noise keeps correcting the network's errors.
_MIN_STOCHASTIC_STEPS = 20
# In an image, new noise at each step blends the sampled pixels with the observed ones.
_COMPLETION_SAMPLERS = {
    "table": {"gaussian": "dpm-solver", "dirichlet": "ode"},
    "image": {"gaussian": "ddpm", "dirichlet": "jump"},
}


class ResidualRecipe(Recipe):
    stage_names = (
        "prior",
        "denoiser",
        "heads",
        "calibration",
        "step count",
        "emphasis",
        "backgrounds",
        "distillation",
    )
    distillation_share = 0.2
    fits_schedule = True

    def get_preconditioning(self, space: Space, is_custom: bool) -> str:
        return "gated-residual" if space.modality == "image" and not is_custom else "residual"

    def get_time_span(self, process_name: str) -> float:
        return LOG_SNR_TIME_SPAN

    def get_default_unconditional(self, space: Space, has_classes: bool) -> float:
        return UNCONDITIONAL_FRACTION if has_classes and space.modality == "image" else 0.0

    def get_default_step_count(self, config: ModelConfig, options: SamplingOptions) -> int:
        """A model's own `step_count` was tested only with the default chain."""
        if not options.has_default_chain:
            config = replace(config, step_count=None)
        return super().get_default_step_count(config, options)

    def get_default_sampler(
        self, config: ModelConfig, step_count: int, has_observations: bool
    ) -> str:
        space, process_name = config.space, config.process.name
        if has_observations:  # they change the Gaussian for which `cluster-ode` is exact
            return _COMPLETION_SAMPLERS[space.modality][process_name]
        if space.has_pixels and process_name == "gaussian" and step_count >= _MIN_STOCHASTIC_STEPS:
            return "sn"
        return "cluster-ode"
