"""Statistics of image features, in the `.npz` format with `mu` and `sigma` that FID tools share."""

import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from partita.runtime.files import write_atomically


@dataclass(frozen=True)
class FeatureStatistics:
    """Files from other tools have only the mean and the covariance.

    Attributes:
        mean: In float64, (D,).
        covariance: In float64, (D, D).
        vectors: The features of each image, (N, D).
        network_name: The `FeatureNetwork.name` of the network that computed them.
        digest: The SHA-256 of the images.
        band_ranges: The values of black and white in each of their bands, (2, C).
    """

    mean: Tensor
    covariance: Tensor
    vectors: Tensor | None = None
    network_name: str | None = None
    digest: str | None = None
    band_ranges: np.ndarray | None = None

    @classmethod
    def from_vectors(
        cls, vectors: Tensor, network_name: str, digest: str, band_ranges: np.ndarray
    ) -> Self:
        samples = vectors.double()
        return cls(samples.mean(0), samples.T.cov(), vectors, network_name, digest, band_ranges)

    @classmethod
    def read_file(cls, path: Path) -> Self | None:
        """Return `None` if `path` is not a file of statistics."""
        if path.suffix.lower() != ".npz" or not zipfile.is_zipfile(path):
            return None
        with np.load(path, allow_pickle=False) as file:
            if not {"mu", "sigma"} <= set(file):
                return None
            mean, covariance = (torch.from_numpy(file[key]).double() for key in ("mu", "sigma"))
            if "vectors" not in file:
                return cls(mean, covariance)
            vectors = torch.from_numpy(file["vectors"])
            return cls(
                mean,
                covariance,
                vectors,
                str(file["features"]),
                str(file["digest"]),
                file.get("band_ranges"),
            )

    def write_file(self, path: Path) -> None:
        """Write a result of `from_vectors`."""
        with (
            write_atomically(path, overwrite=True) as temporary_path,
            temporary_path.open("wb") as file,
        ):
            np.savez(
                file,
                mu=self.mean.numpy(),
                sigma=self.covariance.numpy(),
                vectors=np.asarray(self.vectors),
                features=str(self.network_name),
                digest=str(self.digest),
                band_ranges=np.asarray(self.band_ranges),
            )
