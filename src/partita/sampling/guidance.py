"""Classifier-free guidance (Ho and Salimans, 2022).

A model that supports it has one more cluster and one more class than its data: the null condition,
which training gives to a fraction of the samples.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from partita.denoiser.config import ModelConfig
from partita.denoiser.denoiser import Denoiser
from partita.errors import PartitaError
from partita.nets.base import Condition
from partita.processes.base import Belief, Moments
from partita.processes.chain import Prediction, Predictor

# Far above any useful weight, and far below one that overflows float32.
_MAX_WEIGHT = 10**6


def validate_guidance(config: ModelConfig, weight: float) -> None:
    if not config.has_null_condition:
        raise PartitaError(
            f"`guidance` must be 1 for a model trained with unconditional=0; got {weight}. "
            f"To use guidance, train with --set unconditional=0.1."
        )
    if not 0 <= weight <= _MAX_WEIGHT:
        raise PartitaError(f"`guidance` must be in [0, {_MAX_WEIGHT}]; got {weight}.")


def add_guidance(
    predictor: Predictor, denoiser: Denoiser, weight: float, tokens: Tensor | None
) -> Predictor:
    """Wrap `predictor` so that it gives `x̂_null + weight · (x̂ − x̂_null)`. Both see `tokens`."""
    config = denoiser.config

    def predict(state: Tensor, t: Tensor) -> Prediction:
        null_class = torch.full((len(state),), len(config.classes), device=state.device)
        null_cluster = torch.full_like(null_class, config.cluster_count)
        condition = Condition(null_class, tokens=tokens)
        null_belief = denoiser(state, t, condition).belief(null_cluster, Moments.MEAN)
        return _GuidedPrediction(predictor(state, t), null_belief.mean, weight, config.space.bound)

    return predict


@dataclass(frozen=True)
class _GuidedPrediction:
    prediction: Prediction
    null_mean: Tensor
    weight: float
    bound: float

    def cluster_weights(self) -> Tensor:
        return self.prediction.cluster_weights()

    def belief(self, cluster: Tensor, moments: Moments) -> Belief:
        belief = self.prediction.belief(cluster, moments)
        mean = self.null_mean.lerp(belief.mean, self.weight)
        return replace(belief, mean=mean.clamp(-self.bound, self.bound))
