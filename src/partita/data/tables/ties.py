"""Sampling the score of a tied or missing cell, within the interval that decodes to that cell.

A score drawn from its marginal would hide what the cell says about its row: the absence of a
species is informative if correlated species are absent too. So each score is drawn from a factor
model, conditional on the rest of its row.
"""

import math
from typing import NamedTuple

import torch
from torch import Generator, Tensor
from torch.special import ndtr, ndtri

from partita.runtime import rng
from partita.runtime.rng import GeneratorLike

_CELLS_PER_CHUNK = 2**22
_MIN_CHUNK_SIZE = 500
_MAX_FITTED_ROWS = 10_000
_MAX_FACTOR_COUNT = 24
_ROWS_PER_FACTOR = 30
# Ties are negligible if the mean squared probability of an interval is lower in every feature.
_MIN_TIE_MASS = 0.01
_INITIAL_LOADING_STD = 0.1
_EM_ITERATION_COUNT = 40
_GIBBS_SWEEP_COUNT = 12
_MIN_NOISE_STD = 0.3


class FactorModel(NamedTuple):
    """`scores = factors @ loadings + noise_std · noise`, with standard normal factors and noise.

    Every score has unit variance. The methods take each cell's interval as `low` and `high`,
    (N, F).

    Attributes:
        loadings: (K, F), for `K` factors.
    """

    loadings: Tensor

    @classmethod
    def fit(cls, low: Tensor, high: Tensor, generator: Generator) -> FactorModel:
        """Fit by stochastic expectation-maximisation. With negligible ties, `K` is 0."""
        row_count, feature_count = low.shape
        factor_count = min(_MAX_FACTOR_COUNT, feature_count // 2, row_count // _ROWS_PER_FACTOR)
        sample_size = min(_get_chunk_size(feature_count), _MAX_FITTED_ROWS)
        indices = torch.randperm(row_count, generator=generator)[:sample_size]
        low, high = low[indices], high[indices]
        if not factor_count or _compute_max_tie_mass(low, high) < _MIN_TIE_MASS:
            return cls(torch.zeros(0, feature_count))

        scores = _sample_independent_scores(low, high, generator)
        noise = torch.randn(factor_count, feature_count, generator=generator)
        model = cls(_INITIAL_LOADING_STD * noise)
        for _ in range(_EM_ITERATION_COUNT):
            model = cls(_fit_loadings(model._sample_factors(scores, generator), scores))
            means = model._sample_factors(scores, generator) @ model.loadings
            scores = sample_truncated_normal(low, high, means, model.noise_std, generator)
        return model

    @property
    def noise_std(self) -> Tensor:
        return (1 - self.loadings.square().sum(0)).sqrt()

    def sample_means(self, low: Tensor, high: Tensor, generator: Generator) -> Tensor:
        """Draw `factors @ loadings`, (N, F), given each row's intervals, by Gibbs sampling."""
        means = torch.zeros_like(low)
        if not len(self.loadings):
            return means
        size = _get_chunk_size(low.shape[1])
        chunks = zip(means.split(size), low.split(size), high.split(size), strict=True)
        for chunk_means, chunk_low, chunk_high in chunks:
            scores = _sample_independent_scores(chunk_low, chunk_high, generator)
            for _ in range(_GIBBS_SWEEP_COUNT):
                chunk_means[:] = self._sample_factors(scores, generator) @ self.loadings
                scores = sample_truncated_normal(
                    chunk_low, chunk_high, chunk_means, self.noise_std, generator
                )
        return means

    def _sample_factors(self, scores: Tensor, generator: Generator) -> Tensor:
        """Sample each row's factors, (N, K), from their posterior given `scores`, (N, F)."""
        weighted = self.loadings / self.noise_std.square()
        precision = weighted @ self.loadings.T + torch.eye(len(weighted))
        whitening = torch.linalg.cholesky(precision).inverse()
        white_means = scores @ weighted.T @ whitening.T
        return (white_means + rng.sample_normal(white_means, generator)) @ whitening


def sample_truncated_normal(
    low: Tensor, high: Tensor, mean: Tensor, std: Tensor, generator: GeneratorLike
) -> Tensor:
    """Sample `N(mean, std²)` truncated to [`low`, `high`], by inverting its CDF."""
    lower, upper = (ndtr((edge - mean) / std) for edge in (low, high))
    probabilities = lower.lerp_(upper, rng.sample_uniform(upper, generator))
    return _compute_normal_quantile(probabilities).mul_(std).add_(mean).clamp_(low, high)


def _compute_normal_quantile(probabilities: Tensor) -> Tensor:
    if probabilities.device.type == "mps":  # which has no kernel for `ndtri`
        return (2 * probabilities - 1).erfinv_().mul_(math.sqrt(2))
    return ndtri(probabilities)


def _sample_independent_scores(low: Tensor, high: Tensor, generator: Generator) -> Tensor:
    return sample_truncated_normal(low, high, torch.zeros(()), torch.ones(()), generator)


def _compute_max_tie_mass(low: Tensor, high: Tensor) -> Tensor:
    return (ndtr(high) - ndtr(low)).square().mean(0).max()


def _get_chunk_size(feature_count: int) -> int:
    return max(_CELLS_PER_CHUNK // feature_count, _MIN_CHUNK_SIZE)


def _fit_loadings(factors: Tensor, scores: Tensor) -> Tensor:
    """Regress the normalised scores on whitened factors, leaving at least `_MIN_NOISE_STD`."""
    basis = torch.linalg.qr(factors).Q
    loadings = basis.T @ scores / scores.norm(dim=0).clamp_min(1e-6)
    return loadings * ((1 - _MIN_NOISE_STD**2) / loadings.square().sum(0)).clamp_max(1).sqrt()
