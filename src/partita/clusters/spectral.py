"""The clusters' Gaussians for images, with covariances that are diagonal in a cosine basis."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from partita.clusters.gaussians import ClusterGaussians, GaussianBatch, floor_eigenvalues

# The weight of the pooled spectrum, as a number of images. It regularises small clusters.
_PSEUDOCOUNT = 8


class SpectralGaussians(ClusterGaussians):
    """Gaussians with one shared basis: the 2D DCT of the principal components of the channels.

    Attributes:
        mean: The mean images, (K, C, H, W).
        eigenvalues: The power spectra, (K, C, H, W).
        colours: The principal axes of the channels, as rows, (C, C).
        height_dct: The DCT matrix along the height, (H, H).
        width_dct: The DCT matrix along the width, (W, W).
    """

    colours: Tensor
    height_dct: Tensor
    width_dct: Tensor

    def __init__(self, cluster_count: int, shape: tuple[int, ...]) -> None:
        super().__init__()
        channel_count, height, width = shape
        self.register_buffer("mean", torch.zeros(cluster_count, *shape))
        self.register_buffer("eigenvalues", torch.ones(cluster_count, *shape))
        self.register_buffer("colours", torch.eye(channel_count))
        self.register_buffer("height_dct", _build_dct_matrix(height), persistent=False)
        self.register_buffer("width_dct", _build_dct_matrix(width), persistent=False)

    def fit(
        self,
        clusters: Sequence[Tensor],
        generator: torch.Generator,
        subjects: Sequence[Tensor] | None = None,
    ) -> None:
        self.mean = torch.stack([images.mean(0) for images in clusters])
        centered = [images - mean for images, mean in zip(clusters, self.mean, strict=True)]
        scatter = sum((images.flatten(2) @ images.flatten(2).mT).sum(0) for images in centered)
        self.colours = torch.linalg.eigh(scatter).eigenvectors.T.contiguous()
        power = torch.stack([self.to_basis(images).square().sum(0) for images in centered])
        sizes = torch.tensor([len(images) for images in clusters]).reshape(-1, 1, 1, 1)
        pooled = power.sum(0) / sizes.sum()
        spectra = (power + _PSEUDOCOUNT * pooled) / (sizes + _PSEUDOCOUNT)
        self.eigenvalues = floor_eigenvalues(spectra)

    def select(self, cluster: Tensor) -> GaussianBatch:
        mean = self.mean.index_select(0, cluster)
        eigenvalues = self.eigenvalues.index_select(0, cluster)
        return GaussianBatch(cluster, mean, eigenvalues, self.to_basis, self.from_basis)

    def to_basis(self, images: Tensor) -> Tensor:
        """Transform `images`, (B, C, H, W), to coefficients of the same shape."""
        return _transform_images(images, self.colours, self.height_dct, self.width_dct)

    def from_basis(self, coefficients: Tensor) -> Tensor:
        """Transform `coefficients`, (B, C, H, W), to images. This inverts `to_basis`."""
        return _transform_images(coefficients, self.colours.T, self.height_dct.T, self.width_dct.T)


def _transform_images(
    images: Tensor, channel_matrix: Tensor, height_matrix: Tensor, width_matrix: Tensor
) -> Tensor:
    planes = height_matrix @ (images @ width_matrix.T)
    return (channel_matrix @ planes.flatten(2)).view_as(images)


def _build_dct_matrix(size: int) -> Tensor:
    """Build the orthonormal DCT-II matrix, (`size`, `size`)."""
    indices = torch.arange(size, dtype=torch.float64)
    matrix = (math.pi / size * indices.outer(indices + 0.5)).cos()
    return nn.functional.normalize(matrix, dim=1).float()
