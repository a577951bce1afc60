"""A Gaussian for each cluster, stored as a mean, an orthonormal basis and its eigenvalues.

At high noise a cluster is close to its Gaussian. So a reverse chain can start from the Gaussian,
and a network only has to learn how the data differs from it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from partita.runtime import rng
from partita.runtime.rng import GeneratorLike

type LinearMap = Callable[[Tensor], Tensor]
type GaussianSelector = Callable[[Tensor], GaussianBatch]

# No eigenvalue is below this fraction of their mean, so that the network can act on every axis.
_MIN_RELATIVE_EIGENVALUE = 1e-4
# The relative ridge that keeps a regression well conditioned, and also its solver's tolerance.
_RIDGE = 1e-3
_MAX_ITERATIONS = 36


@dataclass(frozen=True)
class GaussianBatch:
    """The Gaussian `N(μ_k, U_k diag(λ_k) U_kᵀ)` of each sample in a batch.

    Attributes:
        cluster: Each sample's cluster index `k`, (B,).
        mean: `μ_k`, (B, ...).
        eigenvalues: `λ_k`, in the shape of the coefficients.
        to_basis: The map `U_kᵀ`, from values to coefficients.
        from_basis: The map `U_k`.
    """

    cluster: Tensor
    mean: Tensor
    eigenvalues: Tensor
    to_basis: LinearMap
    from_basis: LinearMap

    def sample(self, sigma: Tensor, generator: GeneratorLike) -> Tensor:
        """Sample each Gaussian, with white noise of standard deviation `sigma`, (), added."""
        return self.transform_noise(sigma, rng.sample_normal(self.mean, generator))

    def transform_noise(self, sigma: Tensor, noise: Tensor) -> Tensor:
        """Return the result of `sample` for the standard normal `noise`, (B, ...)."""
        white = self.to_basis(noise)
        return self.mean + self.from_basis(white * (self.eigenvalues + sigma.square()).sqrt())


class ClusterGaussians(nn.Module, ABC):
    """The Gaussians of `K` clusters. `mean` and `eigenvalues` have a leading dimension of `K`."""

    mean: Tensor
    eigenvalues: Tensor

    @abstractmethod
    def fit(
        self,
        clusters: Sequence[Tensor],
        generator: torch.Generator,
        subjects: Sequence[Tensor] | None = None,
    ) -> None:
        """Fit to `clusters`, which holds the samples of each cluster, (N_k, ...).

        `subjects` holds their subject indices, (N_k,). By default each sample is a subject.
        """

    @abstractmethod
    def select(self, cluster: Tensor) -> GaussianBatch:
        """Gather the Gaussian of each cluster index in `cluster`, (B,)."""

    def create_cached_selector(self) -> GaussianSelector:
        """Return `select` with its last result cached, for the duration of one reverse chain."""
        last: GaussianBatch | None = None

        def select(cluster: Tensor) -> GaussianBatch:
            nonlocal last
            if last is None or last.cluster is not cluster:
                last = self.select(cluster)
            return last

        return select

    def regress(
        self, batch: GaussianBatch, offsets: Tensor, mask: Tensor, sigma: Tensor | None = None
    ) -> Tensor:
        """Compute the shift of all values that `offsets` of the observed ones imply.

        The shift is `C Hᵀ (H C Hᵀ)⁻¹ offsets`, where `H` selects the observed values.

        Args:
            batch: Each sample's Gaussian.
            offsets: The required change of each observed value, (B, ...).
            mask: True for the observed values, (B, ...).
            sigma: If given, `C` is the posterior covariance after an observation with this noise,
                and otherwise the prior covariance.
        """

        def compute_variance(eigenvalues: Tensor) -> Tensor:
            if sigma is None:
                return eigenvalues
            return eigenvalues / (1 + eigenvalues / sigma.square())

        apply_covariance = self._build_filter(batch, compute_variance)
        weights = mask.to(offsets)
        ridge = _RIDGE * _average_per_sample(compute_variance(batch.eigenvalues))

        # Conjugate gradients, on every sample's system at once.
        shift = torch.zeros_like(offsets)
        direction = residual = offsets * weights
        error = _average_per_sample(residual.square())
        tolerance = _RIDGE**2 * error
        for _ in range(_MAX_ITERATIONS if sigma is None else _MAX_ITERATIONS // 3):
            if (error <= tolerance).all():
                break
            response = apply_covariance(direction)
            product = (response * weights).addcmul_(ridge, direction)
            step_size = error / (_average_per_sample(direction * product) + 1e-30)
            shift.addcmul_(step_size, response)
            residual = residual.addcmul(-step_size, product)
            previous_error, error = error, _average_per_sample(residual.square())
            direction = residual.addcmul(error / (previous_error + 1e-30), direction)
        return offsets.where(mask, shift)

    def _build_filter(
        self, batch: GaussianBatch, compute_gain: Callable[[Tensor], Tensor]
    ) -> LinearMap:
        """Build the map that scales each axis by `compute_gain` of its eigenvalue."""
        gain = compute_gain(batch.eigenvalues)
        return lambda values: batch.from_basis(batch.to_basis(values) * gain)


def floor_eigenvalues(eigenvalues: Tensor) -> Tensor:
    return eigenvalues.clamp_min(_MIN_RELATIVE_EIGENVALUE * float(eigenvalues.mean()) + 1e-10)


def _average_per_sample(values: Tensor) -> Tensor:
    return values.mean(tuple(range(1, values.ndim)), keepdim=True)
