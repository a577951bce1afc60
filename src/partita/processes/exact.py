"""The exact denoiser of a finite data set, which can replace a network."""

from dataclasses import dataclass

import torch
from torch import Tensor

from partita.processes.base import Belief, Moments, Process, broadcast_per_sample


@dataclass(frozen=True)
class ExactPredictor:
    """The exact posterior over a finite set of points (DC-DPM, Eqs. 4, 5 and 21).

        p(x_n | state_t) ∝ w_n q(state_t | x_n)

    Attributes:
        process: The noising process `q`.
        points: The points `x_n`, (N, ...).
        weights: Their probabilities `w_n`, (N,).
        clusters: Their cluster indices, (N,).
    """

    process: Process
    points: Tensor
    weights: Tensor
    clusters: Tensor

    def __call__(self, state: Tensor, t: Tensor) -> ExactPrediction:
        """Compute the posterior given `state`, (B, ...), at time `t`, ()."""
        log_likelihood = self.process.log_likelihood(state, self.points, t)
        return ExactPrediction(self.points, self.clusters, log_likelihood + self.weights.log())


@dataclass(frozen=True)
class ExactPrediction:
    """The `Prediction` of an `ExactPredictor`.

    Attributes:
        points: The points `x_n`, (N, ...).
        clusters: Their cluster indices, (N,).
        log_posterior: `log p(x_n | state_t)` up to a constant per row, (B, N).
    """

    points: Tensor
    clusters: Tensor
    log_posterior: Tensor

    def cluster_weights(self) -> Tensor:
        posterior = self.log_posterior.softmax(-1)
        return posterior @ torch.nn.functional.one_hot(self.clusters).to(posterior)

    def belief(self, cluster: Tensor, moments: Moments) -> Belief:
        is_other_cluster = self.clusters != cluster[:, None]
        posterior = self.log_posterior.masked_fill(is_other_cluster, -torch.inf).softmax(-1)
        mean = torch.tensordot(posterior.to(self.points), self.points, dims=1)
        if moments is Moments.MEAN:
            return Belief(mean, cluster)
        deviation = self.points - mean[:, None]
        variance, third = (
            torch.einsum("bn,bn...->b...", posterior.to(mean), deviation**power) for power in (2, 3)
        )
        if moments is Moments.SHARED_VARIANCE:
            membership = (cluster[:, None] == self.clusters.unique()).to(mean)
            cluster_sizes = membership.sum(0).clamp_min(1)
            cluster_variance = variance.flatten(1).mean(1) @ membership / cluster_sizes
            variance = broadcast_per_sample(membership @ cluster_variance, mean)
        return Belief(mean, cluster, variance, third)
