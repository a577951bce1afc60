"""The exact denoiser of a Gaussian mixture, on DC-DPM's time grid: a network with no error."""

from dataclasses import dataclass

import torch
from torch import Tensor

from partita import Belief, GaussianProcess, Kernel, Moments, reverse_chain
from partita.processes.grids import build_uniform_grid
from partita.runtime import rng
from partita.sampling.registry import MERGES

# Lower logits would give denormal probabilities, which are very slow.
_MIN_LOGIT = -40


@dataclass(frozen=True)
class Mixture:
    """`Σ_n w_n N(μ_n, v I)`. With `v = 0` it is a finite data set.

    Attributes:
        means: `μ_n`, (N, D).
        weights: `w_n`, (N,).
        clusters: The cluster index of each Gaussian, (N,).
        variance: `v`.
    """

    means: Tensor
    weights: Tensor
    clusters: Tensor
    variance: float = 0.0

    def sample_chain(
        self, process: GaussianProcess, kernel: Kernel, count: int, *, steps: int, merge: str
    ) -> Tensor:
        """Run a reverse chain from pure noise, and return its `count` samples, (count, D)."""

        def predict(state: Tensor, t: Tensor) -> MixturePrediction:
            return MixturePrediction(self, process.observe(state, t), process.level(t))

        generator = rng.create_generator(0, "mixture", steps)
        state = torch.randn(count, self.means.shape[1], generator=generator)
        cluster = self.clusters[self.weights.multinomial(count, True, generator=generator)]
        times = build_uniform_grid(steps)
        for step in reverse_chain(predict, kernel, state, cluster, times, MERGES[merge], generator):
            samples = step.x
        return samples


class MixturePrediction:
    """The `Prediction` for `observation`, (B, D), which has white noise of level `sigma`."""

    def __init__(self, mixture: Mixture, observation: Tensor, sigma: Tensor) -> None:
        self._mixture, self._observation = mixture, observation
        means, precision = mixture.means, 1 / (mixture.variance + sigma.square())
        bias = mixture.weights.log() - precision * means.square().sum(1) / 2
        self._logits = torch.addmm(bias, observation, precision * means.T)
        self._wiener_gain = mixture.variance * precision

    def cluster_weights(self) -> Tensor:
        membership = torch.nn.functional.one_hot(self._mixture.clusters).float()
        return _normalize_logits(self._logits) @ membership

    def belief(self, cluster: Tensor, moments: Moments) -> Belief:
        """The result has only the mean, whatever `moments` is."""
        mixture = self._mixture
        is_other_cluster = mixture.clusters != cluster[:, None]
        posterior = _normalize_logits(self._logits.masked_fill(is_other_cluster, -torch.inf))
        mean = (posterior @ mixture.means).lerp(self._observation, self._wiener_gain)
        return Belief(mean, cluster)


def _normalize_logits(logits: Tensor) -> Tensor:
    weights = (logits - logits.amax(1, keepdim=True)).clamp_min_(_MIN_LOGIT).exp_()
    return weights.div_(weights.sum(1, keepdim=True))
