"""Distances between two sets of vectors, `x` (N, D) and `y` (M, D)."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

# From (N, D) and (M, D) to the Gram matrix, (N, M).
type KernelFunction = Callable[[Tensor, Tensor], Tensor]

# Rows of a pairwise matrix that are in memory at once.
_CHUNK_SIZE = 256
_JACKKNIFE_FOLD_COUNT = 8
_NEIGHBOR_COUNT = 3


class Measurement(NamedTuple):
    """An estimate and its standard error."""

    value: float
    error: float


def compute_cubic_kernel(x: Tensor, y: Tensor) -> Tensor:
    """The kernel of KID: `k(x, y) = (xᵀy/D + 1)³`."""
    return (x @ y.T / x.shape[1] + 1) ** 3


def compute_mmd(x: Tensor, y: Tensor, kernel: KernelFunction) -> Measurement:
    """Estimate the squared maximum mean discrepancy without bias.

        MMD² = E k(x, x′) + E k(y, y′) − 2 E k(x, y)

    The standard error is that of the U-statistic, to first order.
    """
    row_sums = []
    column_sums = torch.zeros(len(y), dtype=torch.float64)
    for chunk in x.split(_CHUNK_SIZE):
        gram = kernel(chunk, y)
        row_sums.append(gram.sum(1).double())
        column_sums += gram.sum(0)
    x_terms = _average_off_diagonal(x, kernel) - torch.cat(row_sums) / len(y)
    y_terms = _average_off_diagonal(y, kernel) - column_sums / len(x)
    variance = sum(4 * float(terms.var()) / len(terms) for terms in (x_terms, y_terms))
    return Measurement(float(x_terms.mean()) + float(y_terms.mean()), variance**0.5)


def compute_frechet_distance(x: Tensor, mean: Tensor, covariance: Tensor) -> Measurement:
    """Return the squared Fréchet distance from a Gaussian fitted to `x`, with a jackknife error.

        d² = ‖μₓ − μ‖² + tr Σₓ + tr Σ − 2 tr (Σ^½ Σₓ Σ^½)^½

    The symmetric form of the last term keeps it real when there are few samples.

    Args:
        x: Samples with mean `μₓ` and covariance `Σₓ`, (N, D).
        mean: `μ` in float64, (D,).
        covariance: `Σ` in float64, (D, D).
    """
    eigenvalues, eigenvectors = torch.linalg.eigh(covariance)
    root = eigenvectors * eigenvalues.clamp_min(0).sqrt()

    def compute_distance(samples: Tensor) -> float:
        deviations = (samples - samples.mean(0)) / max(len(samples) - 1, 1) ** 0.5
        product = deviations @ root
        # Both Gram matrices have the same non-zero eigenvalues, so use the smaller.
        gram = product.T @ product if len(samples) > len(root) else product @ product.T
        cross_term = torch.linalg.eigvalsh(gram).clamp_min(0).sqrt().sum()
        mean_term = (samples.mean(0) - mean).square().sum()
        return float(mean_term + deviations.square().sum() + covariance.trace() - 2 * cross_term)

    x = x.double()
    fold_count = min(len(x), _JACKKNIFE_FOLD_COUNT)
    folds = torch.arange(len(x)) % fold_count
    replicates = torch.tensor([compute_distance(x[folds != fold]) for fold in range(fold_count)])
    error = float(replicates.std(correction=0)) * (fold_count - 1) ** 0.5
    return Measurement(compute_distance(x), error)


def find_nearest_neighbors(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Return the distance from each row of `x` to the nearest row of `y`, and its index, (N,)."""
    minima = [torch.cdist(chunk, y).min(1) for chunk in x.split(_CHUNK_SIZE)]
    distances, indices = zip(*minima, strict=True)
    return torch.cat(distances), torch.cat(indices)


def compute_support_fraction(x: Tensor, y: Tensor) -> float:
    """Return the fraction of `x` that is within the third-neighbour radius of some row of `y`.

    That is precision if `y` is real, and recall if `x` is (Kynkäänniemi and others, 2019).
    """
    rank = min(_NEIGHBOR_COUNT + 1, len(y))  # the nearest point is the point itself
    radii = torch.cat([torch.cdist(chunk, y).kthvalue(rank)[0] for chunk in y.split(_CHUNK_SIZE)])
    is_inside = [(torch.cdist(chunk, y) <= radii).any(1) for chunk in x.split(_CHUNK_SIZE)]
    return float(torch.cat(is_inside).double().mean())


def _average_off_diagonal(x: Tensor, kernel: KernelFunction) -> Tensor:
    """Return the mean of `k(xᵢ, xⱼ)` over `j ≠ i`, (N,)."""
    sums = []
    for start in range(0, len(x), _CHUNK_SIZE):
        gram = kernel(x[start : start + _CHUNK_SIZE], x)
        sums.append(gram.sum(1).double() - gram.diagonal(start))
    return torch.cat(sums) / (len(x) - 1)
