"""The clusters' Gaussians with full covariances, and their densities."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from partita.clusters.covariances import estimate_covariances
from partita.clusters.gaussians import ClusterGaussians, GaussianBatch, LinearMap, floor_eigenvalues
from partita.clusters.partition import compute_principal_axes
from partita.clusters.products import build_cluster_maps

_MIN_QUADRATIC_FORM_RANK = 5
# This bounds the memory of the rows' systems. A smaller chunk is slower.
_DENSITY_CHUNK_SIZE = 1024


class FullGaussians(ClusterGaussians):
    """A Gaussian with a full, shrunk covariance for each of `cluster_count` clusters.

    Samples of `D > rank` values have that covariance within a shared principal subspace of
    dimension `R = rank`, and one variance in its orthogonal complement. Otherwise `R = D`.

    Attributes:
        mean: The means, (K, D).
        eigenvalues: The variances along `axes`, then the variance in the complement, (K, R + 1).
        axes: Each cluster's eigenvectors, as columns in the subspace's coordinates, (K, R, R).
        subspace: An orthonormal basis of the subspace, (D, R); `None` if `R = D`.
    """

    axes: Tensor
    subspace: Tensor | None

    def __init__(self, cluster_count: int, shape: tuple[int, ...], rank: int = 384) -> None:
        super().__init__()
        width = math.prod(shape)
        self.rank = min(rank, width)
        self.register_buffer("mean", torch.zeros(cluster_count, width))
        self.register_buffer("eigenvalues", torch.ones(cluster_count, self.rank + 1))
        self.register_buffer("axes", torch.eye(self.rank).repeat(cluster_count, 1, 1))
        self.register_buffer("subspace", torch.eye(width, rank) if width > rank else None)

    def fit(
        self,
        clusters: Sequence[Tensor],
        generator: torch.Generator,
        subjects: Sequence[Tensor] | None = None,
    ) -> None:
        clusters = [samples.flatten(1) for samples in clusters]
        self.mean = torch.stack([rows.mean(0) for rows in clusters])
        complement_variance = torch.zeros(len(clusters))
        if self.subspace is not None:
            axes = compute_principal_axes(torch.cat(clusters), self.rank, generator)
            # With fewer rows than `rank`, random directions complete the basis.
            padding = torch.randn(len(axes), self.rank - axes.shape[1], generator=generator)
            self.subspace = torch.linalg.qr(torch.cat([axes, padding], 1)).Q.contiguous()
            total_variance = _sum_variances(clusters)
            clusters = [rows @ self.subspace for rows in clusters]
            unexplained_variance = total_variance - _sum_variances(clusters)
            complement_variance = unexplained_variance / (len(axes) - self.rank)
        variances, axes = torch.linalg.eigh(estimate_covariances(clusters, subjects))
        self.axes = axes.float().contiguous()
        eigenvalues = torch.cat([variances.float(), complement_variance[:, None]], 1)
        self.eigenvalues = floor_eigenvalues(eigenvalues)

    def perturb(self, sizes: Tensor, generator: torch.Generator) -> None:
        """Add the sampling error of `sizes` rows, (K,), to the first `K` means and covariances."""
        count, rank = len(sizes), self.rank
        factors = self.axes[:count] * self.eigenvalues[:count, None, :-1].sqrt()
        noise = torch.randn(count, rank, rank + 1, generator=generator)
        noise /= sizes.clamp_min(rank).sqrt()[:, None, None]
        shifts = (factors @ noise[..., -1:])[..., 0]
        self.mean[:count] += shifts if self.subspace is None else shifts @ self.subspace.T
        factors = factors + factors @ noise[..., :-1] / math.sqrt(2)
        variances, self.axes[:count] = torch.linalg.eigh(factors @ factors.mT)
        self.eigenvalues[:count, :-1] = floor_eigenvalues(variances)

    def select(self, cluster: Tensor) -> GaussianBatch:
        rotate, unrotate = build_cluster_maps(cluster, self.axes)
        mean = self.mean.index_select(0, cluster)
        eigenvalues = self.eigenvalues.index_select(0, cluster)
        variances, complement_variance = eigenvalues.split(self.rank, 1)
        subspace = self.subspace
        if subspace is None:
            return GaussianBatch(cluster, mean, variances, rotate, unrotate)

        # The complement is isotropic, so it needs no basis: its `D` values are appended unrotated.
        def to_basis(values: Tensor) -> Tensor:
            projected = values @ subspace
            return torch.cat([rotate(projected), values - projected @ subspace.T], 1)

        def from_basis(coefficients: Tensor) -> Tensor:
            rotated, complement = coefficients[:, : self.rank], coefficients[:, self.rank :]
            return unrotate(rotated) @ subspace.T + complement

        eigenvalues = torch.cat([variances, complement_variance.expand_as(mean)], 1)
        return GaussianBatch(cluster, mean, eigenvalues, to_basis, from_basis)

    def compute_log_density(self, observation: Tensor, sigma: Tensor) -> Tensor:
        """Compute `log N(y; μ_k, C_k + σ² I)` within the subspace, for every cluster `k`.

        Args:
            observation: The noisy values `y`, (B, ...).
            sigma: Their noise level, (B,) or ().

        Returns:
            The log-densities up to a constant per row, (B, K).
        """
        values, means = observation.flatten(1), self.mean
        if self.subspace is not None:
            values, means = values @ self.subspace, means @ self.subspace
        if sigma.ndim == 0 and self.rank >= _MIN_QUADRATIC_FORM_RANK:
            return self._evaluate_quadratic_form(values, means, sigma)
        axes = self.axes.permute(1, 2, 0)
        rotated_means = (means.T[:, None] * axes).sum(0).flatten()
        residuals = torch.addmm(-rotated_means, values, axes.flatten(1))
        residuals = residuals.unflatten(1, (self.rank, -1))
        variance = self.eigenvalues.T[:-1] + sigma.reshape(-1, 1, 1).square()
        return ((residuals.square_() / variance).sum(1) + variance.log().sum(1)) / -2

    def compute_marginal_log_density(self, values: Tensor, mask: Tensor) -> Tensor:
        """Compute the marginal log-density of the observed values, for every cluster.

        A covariance has the form `d (I + U G Uᵀ)`, where `U` is the subspace's basis. So by the
        Woodbury identity each distinct mask takes one system of size `R`.

        Args:
            values: Clean values, (B, ...).
            mask: True for the observed values, (B, ...).

        Returns:
            The log-densities up to a constant per row, (B, K).
        """
        chunks = (tensor.flatten(1).cpu().split(_DENSITY_CHUNK_SIZE) for tensor in (values, mask))
        densities = map(self._compute_chunk_log_density, *chunks, strict=True)
        return torch.cat(list(densities)).to(self.mean)

    def _compute_chunk_log_density(self, values: Tensor, mask: Tensor) -> Tensor:
        unique_masks, mask_indices = _find_unique_rows(mask)
        values, mask = values.double() * mask, mask.double()
        means, eigenvalues, axes = (
            parameter.cpu().double() for parameter in (self.mean, self.eigenvalues, self.axes)
        )
        identity = torch.eye(self.rank).double()
        basis = identity if self.subspace is None else self.subspace.cpu().double()
        gram_matrices = (basis.T * unique_masks[:, None] @ basis).contiguous()
        d = eigenvalues[:, :-1].amin(1) if self.subspace is None else eigenvalues[:, -1]
        gains = axes * (eigenvalues[:, None, :-1] / d[:, None, None] - 1) @ axes.mT

        # The observed residuals' squared norms, (K, B), and their projections, (K, B, R).
        norms = values.square().sum(1) - 2 * means @ values.T + means.square() @ mask.T
        projections = values @ basis - mask @ (means[..., None] * basis)
        # Allocating these for each cluster would cost as much as the factorisation does.
        matrices = torch.empty_like(gram_matrices)
        pivots = torch.empty(matrices.shape[:2], dtype=torch.int32)
        factorization = matrices.mT, pivots, pivots[:, 0].clone()
        terms = []
        for g, projected in zip(gains, projections, strict=True):
            torch.matmul(gram_matrices, g, out=matrices).diagonal(0, 1, 2).add_(1)
            lu, pivots, _ = torch.linalg.lu_factor_ex(matrices.mT, out=factorization)
            log_det = lu.diagonal(0, 1, 2).abs().log().sum(1)[mask_indices]
            if len(lu) < len(mask):
                lu, pivots = matrices.index_select(0, mask_indices).mT, pivots[mask_indices]
            solution = torch.linalg.lu_solve(lu, pivots, (projected @ g)[..., None])[..., 0]
            terms.append([(solution * projected).sum(1), log_det])
        corrections, log_dets = map(torch.stack, zip(*terms, strict=True))
        mahalanobis = (norms - corrections) / d[:, None]
        return (mahalanobis + log_dets + d.log().outer(mask.sum(1))).T / -2

    def _build_filter(
        self, batch: GaussianBatch, compute_gain: Callable[[Tensor], Tensor]
    ) -> LinearMap:
        """Fuse the products of `to_basis` and `from_basis`, which `regress` repeats many times."""
        subspace = self.subspace
        if subspace is None:
            gains = compute_gain(self.eigenvalues[:, None, :-1])
            return build_cluster_maps(batch.cluster, self.axes * gains @ self.axes.mT)[0]
        rotate, unrotate = build_cluster_maps(batch.cluster, self.axes)
        gains, complement_gain = compute_gain(self.eigenvalues)[batch.cluster].split(self.rank, 1)
        excess = gains - complement_gain
        return lambda values: torch.addmm(
            values * complement_gain, unrotate(rotate(values @ subspace) * excess), subspace.T
        )

    def _evaluate_quadratic_form(self, values: Tensor, means: Tensor, sigma: Tensor) -> Tensor:
        """With a scalar `sigma`, as in sampling, `log_density` is affine in `y` and `yyᵀ`."""
        variance = self.eigenvalues[:, :-1] + sigma.square()
        precision = self.axes / variance[:, None] @ self.axes.mT
        linear_weights = (precision @ means[..., None]).squeeze(2)
        constant = (linear_weights * means + variance.log()).sum(1)
        outer_products = (values[:, :, None] * values[:, None]).flatten(1)
        affine_terms = torch.addmm(constant, values, linear_weights.T, beta=-0.5)
        return affine_terms.addmm_(outer_products, precision.flatten(1).T, alpha=-0.5)


def _find_unique_rows(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the distinct rows of `mask`, (B, D), in their order, and each row's index in them."""
    indices, _ = pd.factorize(np.array([row.tobytes() for row in mask.numpy()], object))
    first_rows = torch.from_numpy(np.unique(indices, return_index=True)[1])
    return mask[first_rows], torch.from_numpy(indices)


def _sum_variances(clusters: Sequence[Tensor]) -> Tensor:
    """Compute the trace of each cluster's covariance, (K,)."""
    return torch.stack([rows.var(0, correction=0).sum() for rows in clusters])
