"""Sampling given some observed values, without rejection.

The chain starts from the clusters' Gaussians conditioned on the observed values. At each step the
estimate is projected onto them, and the other values follow by the Gaussian's regression. That is
exact for a Gaussian.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from partita.clusters.gaussians import GaussianSelector
from partita.data.raw import UNLABELED
from partita.denoiser.denoiser import Denoiser
from partita.priors.base import Assignment, Evidence
from partita.processes.base import Belief, Moments
from partita.processes.chain import Prediction, Predictor
from partita.runtime.rng import GeneratorLike


class Observations(NamedTuple):
    """What is observed of a batch.

    Attributes:
        values: Encoded samples, (B, ...), which count only where `mask` is true.
        mask: True for the observed values, (B, ...).
        classes: Class indices, (B,), with `ANY_CLASS` where the class is not observed.
        token_mask, avoids_missing: As in `Evidence`.
    """

    values: Tensor
    mask: Tensor
    classes: Tensor
    token_mask: Tensor | None = None
    avoids_missing: bool = False


def concatenate_observations(blocks: list[Observations], device: torch.device) -> Observations:
    fields: Any = (
        torch.cat(values).to(device) if isinstance(values[0], Tensor) else values[0]
        for values in zip(*blocks, strict=True)
    )
    return Observations(*fields)


@dataclass(frozen=True)
class Conditioning:
    """The operations that condition one reverse chain on `observations`."""

    denoiser: Denoiser
    observations: Observations
    select_gaussians: GaussianSelector

    def sample_assignment(self, generator: GeneratorLike) -> Assignment:
        """Sample the discrete part of each sample, given what is observed."""
        denoiser = self.denoiser
        values, mask, classes, token_mask, avoids_missing = self.observations
        log_likelihood = None
        if denoiser.label_head is not None:
            signal = denoiser.process.signal(values)
            log_likelihood = denoiser.label_head.gaussians.compute_marginal_log_density(
                signal, mask
            )
        names = denoiser.config.classes
        has_blank_class = avoids_missing and UNLABELED in names and len(names) > 1
        excluded_class = names.index(UNLABELED) if has_blank_class else None
        evidence = Evidence(classes, log_likelihood, token_mask, avoids_missing, excluded_class)
        return denoiser.prior.sample_posterior(evidence, generator)

    def project(self, signal: Tensor, cluster: Tensor, sigma: Tensor | None = None) -> Tensor:
        """Condition `signal`: a sample of the Gaussian, or an estimate at the noise `sigma`."""
        values, mask, *_ = self.observations
        offsets = self.denoiser.process.signal(values) - signal
        batch = self.select_gaussians(cluster)
        return signal + self.denoiser.gaussians.regress(batch, offsets, mask, sigma)

    def wrap_predictor(self, predictor: Predictor) -> Predictor:
        return lambda state, t: _ConditionedPrediction(self, predictor(state, t), t)


@dataclass(frozen=True)
class _ConditionedPrediction:
    conditioning: Conditioning
    prediction: Prediction
    t: Tensor

    def cluster_weights(self) -> Tensor:
        return self.prediction.cluster_weights()

    def belief(self, cluster: Tensor, moments: Moments) -> Belief:
        conditioning, belief = self.conditioning, self.prediction.belief(cluster, moments)
        process, bound = conditioning.denoiser.process, conditioning.denoiser.config.space.bound
        signal = conditioning.project(process.signal(belief.mean), cluster, process.level(self.t))
        variance, third = (
            None if moment is None else moment.masked_fill(conditioning.observations.mask, 0)
            for moment in (belief.variance, belief.third)
        )
        mean = process.data(signal).clamp(-bound, bound)
        return replace(belief, mean=mean, variance=variance, third=third)
