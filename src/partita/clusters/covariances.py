"""Shrinkage estimates of the covariances of clusters that may have fewer rows than columns.

The sample covariance of few rows is mostly noise, and a Gaussian with it generates samples close
to those rows. So each cluster keeps its own variances, and its correlations are shrunk twice:
towards the pooled correlations of all clusters, and then towards a factor model of the result.
Or they are shrunk once, towards the pooled correlations' factors and strongest pairs. Held-out
rows decide.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor

_MAX_FACTOR_COUNT = 8
_MIN_COLUMNS_PER_FACTOR = 3
# The weight of a pooled estimate, as a number of rows.
_VARIANCE_PSEUDOCOUNT = 2
_CORRELATION_PSEUDOCOUNTS = (2.0, 16.0, 128.0, 1024.0)
_FACTOR_WEIGHTS = (0.0, 0.15, 0.5, 0.75, 1.0)
_PAIR_PSEUDOCOUNTS = (128.0, 512.0, 2048.0, 1e6)
# A pair's correlation beyond the factors is kept if it is this many standard errors from 0.
_PAIR_THRESHOLD = 3
_JITTER = 1e-4
# One subject in this many is held out to choose the shrinkage.
_HOLDOUT_STRIDE = 4
# The weight, in a candidate's score, of its held-out loss minus its training loss.
_OVERFITTING_PENALTY = 0.7


class _Shrinkage(NamedTuple):
    """A `factor_weight` of `None` selects the target of factors and pairs."""

    pseudocount: float
    factor_weight: float | None


class _Statistics(NamedTuple):
    """The sufficient statistics of `K` clusters of rows.

    Attributes:
        means: The offset of each column, (K, 1, D).
        stds: The scale of each column, (K, 1, D).
        scatter: `ZᵀZ` for each cluster's standardised rows `Z = (X − means)/stds`, (K, D, D).
        sizes: The number of rows, (K, 1, 1).
    """

    means: Tensor
    stds: Tensor
    scatter: Tensor
    sizes: Tensor

    @property
    def pooled_correlations(self) -> Tensor:
        return self.scatter.sum(0) / self.sizes.sum()

    def shrink_correlations(self, target: Tensor, pseudocount: float) -> Tensor:
        """Add `pseudocount` rows with the correlations `target`, (D, D), to each cluster."""
        return (self.scatter + pseudocount * target) / (self.sizes + pseudocount)

    def compute_loss(self, cholesky: Tensor) -> float:
        """Compute twice the mean negative log-likelihood, up to a constant.

        Args:
            cholesky: The Cholesky factors of the correlation matrices, (K, D, D).
        """
        log_det = 2 * cholesky.diagonal(0, 1, 2).log().sum(1) @ self.sizes.flatten().double()
        mahalanobis = (torch.cholesky_inverse(cholesky) * self.scatter).sum()
        return float(mahalanobis + log_det) / max(int(self.sizes.sum()), 1)


def estimate_covariances(
    clusters: Sequence[Tensor], subjects: Sequence[Tensor] | None = None
) -> Tensor:
    """Estimate the covariances, (K, D, D) in float64, from each cluster's rows, (N_k, D).

    `subjects` holds the rows' subject indices, (N_k,). By default each row is a subject.
    """
    if subjects is None:
        sizes = [len(rows) for rows in clusters]
        subjects = torch.arange(sum(sizes)).split(sizes)
    scores = dict(_score_candidates(clusters, select_holdout(subjects)))
    pseudocount, factor_weight = min(scores, key=scores.__getitem__)
    statistics = _compute_statistics(clusters)
    if factor_weight is None:
        correlations = statistics.shrink_correlations(_fit_pair_model(statistics), pseudocount)
    else:
        correlations = statistics.shrink_correlations(statistics.pooled_correlations, pseudocount)
        correlations = correlations.lerp(_fit_factor_model(correlations), factor_weight)
    return correlations * statistics.stds * statistics.stds.mT


def select_holdout(subjects: Sequence[Tensor]) -> list[Tensor]:
    """Return a mask of each cluster's held-out rows, (N_k,), which splits none of `subjects`."""
    folds = torch.full((int(torch.cat(list(subjects)).max()) + 1,), -1)
    for members in subjects:
        unassigned = torch.tensor(pd.unique(members[folds[members] < 0].numpy()))
        folds[unassigned] = torch.arange(len(unassigned)) % _HOLDOUT_STRIDE
    for members in subjects:  # every cluster needs a training row
        folds[members[0]] = 0
    return [folds[members] == _HOLDOUT_STRIDE - 1 for members in subjects]


def _score_candidates(
    clusters: Sequence[Tensor], holdout_masks: Sequence[Tensor]
) -> Iterator[tuple[_Shrinkage, float]]:
    """Yield each candidate with its penalised held-out loss."""
    masked = list(zip(clusters, holdout_masks, strict=True))
    train = _compute_statistics([rows[~mask] for rows, mask in masked])
    holdout = _compute_statistics([rows[mask] for rows, mask in masked], train)
    jitter = _JITTER * torch.eye(train.scatter.shape[1])

    def compute_score(correlations: Tensor) -> float:
        cholesky = torch.linalg.cholesky(correlations + jitter)
        train_loss, holdout_loss = train.compute_loss(cholesky), holdout.compute_loss(cholesky)
        return holdout_loss + _OVERFITTING_PENALTY * (holdout_loss - train_loss)

    # Pooling has no effect on a single cluster.
    pseudocounts = _CORRELATION_PSEUDOCOUNTS if len(clusters) > 1 else _CORRELATION_PSEUDOCOUNTS[:1]
    for pseudocount in pseudocounts:
        correlations = train.shrink_correlations(train.pooled_correlations, pseudocount)
        factor_model = _fit_factor_model(correlations)
        for factor_weight in _FACTOR_WEIGHTS:
            candidate = correlations.lerp(factor_model, factor_weight)
            yield _Shrinkage(pseudocount, factor_weight), compute_score(candidate)
    pair_model = _fit_pair_model(train)
    for pseudocount in _PAIR_PSEUDOCOUNTS:
        candidate = train.shrink_correlations(pair_model, pseudocount)
        yield _Shrinkage(pseudocount, None), compute_score(candidate)


def _compute_statistics(
    clusters: Sequence[Tensor], reference: _Statistics | None = None
) -> _Statistics:
    """Standardise the rows by their own means and scales, or by those of `reference`."""
    sizes = torch.tensor([len(rows) for rows in clusters]).reshape(-1, 1, 1)
    if reference is None:
        means = torch.stack([rows.double().mean(0, keepdim=True) for rows in clusters])
        variances = torch.stack([rows.var(0, correction=0, keepdim=True) for rows in clusters])
        sums_of_squares = sizes * variances
        pooled = sums_of_squares.sum(0) / sizes.sum()
        shrunk = (sums_of_squares + _VARIANCE_PSEUDOCOUNT * pooled) / (
            sizes + _VARIANCE_PSEUDOCOUNT
        )
        stds = (shrunk + _JITTER * pooled.mean() + 1e-12).double().sqrt()
    else:
        means, stds = reference.means, reference.stds
    standardized = (
        (rows - mean) / std for rows, mean, std in zip(clusters, means, stds, strict=True)
    )
    return _Statistics(means, stds, torch.stack([rows.T @ rows for rows in standardized]), sizes)


def _fit_pair_model(statistics: _Statistics) -> Tensor:
    """Threshold what the factors leave of the pooled correlations, (D, D).

    Related taxa covary in pairs, which a few factors cannot represent.
    """
    pooled = statistics.pooled_correlations
    (factor_model,) = _fit_factor_model(pooled[None])
    residuals = pooled - factor_model
    noise_variances = 1 / torch.linalg.pinv(factor_model, hermitian=True).diagonal().clamp_min(1)
    squared_thresholds = (
        _PAIR_THRESHOLD**2 * noise_variances.outer(noise_variances) / statistics.sizes.sum()
    )
    weights = 1 - (squared_thresholds / residuals.square().clamp_min(1e-12)).square()
    # Thresholding can make an eigenvalue tiny or negative. No variance may fall below the data's.
    eigenvalues, axes = torch.linalg.eigh(factor_model + residuals * weights.clamp_min(0))
    eigenvalues = eigenvalues.maximum((pooled @ axes * axes).sum(0))
    return axes * eigenvalues @ axes.T


def _fit_factor_model(matrices: Tensor) -> Tensor:
    """Approximate `matrices`, (K, D, D), by their leading factors, preserving their diagonals."""
    eigenvalues, eigenvectors = torch.linalg.eigh(matrices)
    column_count = matrices.shape[1]
    start = column_count - min(_MAX_FACTOR_COUNT, column_count // _MIN_COLUMNS_PER_FACTOR)
    factor_variances = eigenvalues[:, start:] - eigenvalues[:, :start].mean(1, keepdim=True)
    factors = eigenvectors[..., start:]
    low_rank = factors * factor_variances[:, None] @ factors.mT
    return low_rank + (matrices - low_rank).diagonal(0, 1, 2).diag_embed()
