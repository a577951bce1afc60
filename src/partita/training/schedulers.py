"""The noise schedule and prediction target that a diffusers scheduler's config defines."""

import inspect
import math
from typing import Any, NamedTuple

from partita.errors import PartitaError
from partita.processes.schedules import Tabulated
from partita.settings import Target

# For these, the network's input at timestep t is √ᾱₜ·x₀ + √(1 − ᾱₜ)·ε, where ᾱ is `alphas_cumprod`,
# and its time input is t. Having `alphas_cumprod` is not enough: LCMScheduler and TCDScheduler
# have it, and their distilled networks do not predict the posterior mean.
DISCRETE_SCHEDULERS = (
    "CogVideoXDDIMScheduler",
    "CogVideoXDPMScheduler",
    "DDIMInverseScheduler",
    "DDIMParallelScheduler",
    "DDIMScheduler",
    "DDPMParallelScheduler",
    "DDPMScheduler",
    "DEISMultistepScheduler",
    "DPMSolverMultistepInverseScheduler",
    "DPMSolverMultistepScheduler",
    "DPMSolverSDEScheduler",
    "DPMSolverSinglestepScheduler",
    "EulerAncestralDiscreteScheduler",
    "EulerDiscreteScheduler",
    "HeunDiscreteScheduler",
    "KDPM2AncestralDiscreteScheduler",
    "KDPM2DiscreteScheduler",
    "LMSDiscreteScheduler",
    "PNDMScheduler",
    "RePaintScheduler",
    "SASolverScheduler",
    "UnCLIPScheduler",
    "UniPCMultistepScheduler",
)
_SCORE_SCHEDULER = "ScoreSdeVeScheduler"
# DPMSolverSDEScheduler needs torchsde. HeunDiscreteScheduler has the same table and defaults.
_SUBSTITUTES = {"DPMSolverSDEScheduler": "HeunDiscreteScheduler"}
_TARGETS: dict[str, Target] = {"epsilon": "noise", "sample": "data", "v_prediction": "velocity"}
# Keeps the log-odds finite where the terminal signal-to-noise ratio is 0.
_MIN_ALPHA = 1e-9


class Noise(NamedTuple):
    """A network's training schedule and target. `sigmas` is a score-SDE network's range of σ."""

    schedule: Tabulated
    target: Target
    sigmas: tuple[float, float] | None = None


def read_noise(config: dict[str, Any]) -> Noise:
    """Build the scheduler that `config` names, and read its noise level at each timestep."""
    import diffusers

    class_name = config.get("_class_name")
    if class_name not in (*DISCRETE_SCHEDULERS, _SCORE_SCHEDULER):
        raise PartitaError(
            f"The scheduler is {class_name}; expected one of "
            f"{', '.join(DISCRETE_SCHEDULERS)} or {_SCORE_SCHEDULER}."
        )
    scheduler_class = getattr(diffusers, _SUBSTITUTES.get(class_name, class_name))
    try:
        scheduler = scheduler_class(**select_arguments(scheduler_class, config))
    except (ValueError, TypeError, RuntimeError) as error:
        raise PartitaError(f"The {class_name}'s config is invalid: {error}") from error
    if class_name == _SCORE_SCHEDULER:
        sigmas = scheduler.config.sigma_min, scheduler.config.sigma_max
        # Its images are in [0, 1], so the same noise is twice as large in [−1, 1].
        first, last = (-2 * math.log(2 * sigma) for sigma in sigmas)
        return Noise(Tabulated((first, last)), "noise", sigmas)

    prediction_type = scheduler.config.get("prediction_type", "epsilon")
    allowed_values = {
        "prediction_type": tuple(_TARGETS),
        # The other values of these two pair each timestep with a σ that is not the table's.
        "use_flow_sigmas": (False, None),
        "interpolation_type": ("linear",),
    }
    if prediction_type == "v_prediction":
        # "continuous" makes the time input log(σ) / 4, for this prediction type only.
        allowed_values["timestep_type"] = ("discrete",)
    for key, allowed in allowed_values.items():
        if key in scheduler.config and scheduler.config[key] not in allowed:
            raise PartitaError(
                f"The {class_name} has `{key}` = {scheduler.config[key]!r}; "
                f"expected {' or '.join(map(repr, allowed))}."
            )
    log_odds = scheduler.alphas_cumprod.double().logit(_MIN_ALPHA)
    return Noise(Tabulated(tuple(log_odds.tolist())), _TARGETS[prediction_type])


def select_arguments(config_class: type, config: dict[str, Any]) -> dict[str, Any]:
    """Drop the keys that `config_class` ignores: a config keeps those of other classes too."""
    parameters = inspect.signature(config_class).parameters
    return {key: value for key, value in config.items() if key in parameters}
