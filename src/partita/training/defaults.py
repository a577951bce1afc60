"""The training defaults of each modality."""

import math
from abc import ABC, abstractmethod
from typing import ClassVar, Literal

from partita.data.space import Modality, Space
from partita.settings import MLPShape, NetworkShape, UNetShape

# The arithmetic of ten minutes on two CPU cores, for which the smallest U-Net was tuned.
_REFERENCE_FLOP_COUNT = 2.4e14
# Presence and dominance are far from Gaussian, so a sparse table has small, shrunk clusters.
_ROWS_PER_SPARSE_CLUSTER = 60
_MAX_SPARSE_CLUSTER_COUNT = 32
_MAX_SHORT_RUN_ROWS = 1000
_SHORT_RUN_MINUTES = 0.35


class TrainingDefaults(ABC):
    """What training chooses for samples in `space`, where the user has chosen nothing.

    Attributes:
        cpu_batch_size: The batch size on a CPU.
        accelerator_batch_size: The batch size of each process on an accelerator.
        max_holdout_count: The limit on the number of held-out subjects.
        heads_share: The heads' budget, as a multiple of the denoiser's.
        covariance: The form of the clusters' Gaussians.
        max_sigma_factor: The noise level above which a cluster is close to Gaussian, as a multiple
            of the geometric mean of its typical and its largest standard deviation.
        groups: The grouping for Dirichlet noise. `None` is the compositions.
    """

    cpu_batch_size: ClassVar[int]
    accelerator_batch_size: ClassVar[int]
    max_holdout_count: ClassVar[int]
    heads_share: ClassVar[float]
    covariance: ClassVar[Literal["full", "spectral"]]
    max_sigma_factor: ClassVar[float]
    groups: ClassVar[str | None]

    def __init__(self, space: Space) -> None:
        self.space = space

    @property
    @abstractmethod
    def minutes(self) -> float:
        """The time budget."""

    def choose_minutes(self, sample_count: int) -> float:
        """Choose the time budget for `sample_count` samples, which is at most `minutes`."""
        return self.minutes

    @property
    def prior_share(self) -> float:
        """The largest fraction of the time that a prior over tokens may take."""
        if self.space.vocabulary is None:
            return 0.0
        return 0.3 if self.space.dense_count else 0.85

    @property
    @abstractmethod
    def uses_pca(self) -> bool:
        """Whether k-means runs on principal components."""

    @abstractmethod
    def estimate_closing_seconds(self) -> float:
        """Estimate the time from the last update to the end of the run."""

    @abstractmethod
    def choose_cluster_count(self, subject_count: int) -> int:
        """Choose as many clusters as leave each one enough subjects to fit its Gaussian."""

    @abstractmethod
    def choose_network(self, sample_count: int, flop_count: float) -> NetworkShape:
        """Choose a network for a run that can afford `flop_count` operations."""

    @abstractmethod
    def choose_evaluation_batch_size(self, requested_size: int, batch_size: int) -> int:
        """Choose the size of a batch that only measures the error."""


class TableDefaults(TrainingDefaults):
    cpu_batch_size = 256
    accelerator_batch_size = 1024
    max_holdout_count = 4000
    heads_share = 0.1
    covariance = "full"
    max_sigma_factor = 2.5
    groups = None

    @property
    def minutes(self) -> float:
        """Tokens leave the denoiser little to learn."""
        return 2.0 if self.space.dense_count else 0.8

    def choose_minutes(self, sample_count: int) -> float:
        """A network learns little from a few hundred sparse rows that have more columns."""
        if self.space.is_sparse and sample_count < min(self.space.value_count, _MAX_SHORT_RUN_ROWS):
            return _SHORT_RUN_MINUTES
        return self.minutes

    @property
    def uses_pca(self) -> bool:
        return self.space.value_count > 64

    def estimate_closing_seconds(self) -> float:
        return 3 + self.space.value_count / 500

    def choose_cluster_count(self, subject_count: int) -> int:
        if not self.space.dense_count:  # a row's tokens are its cluster
            return 1
        rows_per_cluster = 70 + min(self.space.value_count, 400) // 4
        if self.space.is_sparse:
            return max(1, min(subject_count // _ROWS_PER_SPARSE_CLUSTER, _MAX_SPARSE_CLUSTER_COUNT))
        return max(1, min(subject_count // rows_per_cluster, 64))

    def choose_network(self, sample_count: int, flop_count: float) -> MLPShape:
        """The clusters' Gaussians leave little to learn from a small, narrow table."""
        if self.space.value_count > 32:
            return MLPShape(width=256, blocks=2)
        if sample_count >= 50_000:
            return MLPShape(width=128, blocks=2)
        return MLPShape(width=96, blocks=1)

    def choose_evaluation_batch_size(self, requested_size: int, batch_size: int) -> int:
        return min(requested_size, max(2**21 // self.space.value_count, 256))


class ImageDefaults(TrainingDefaults):
    cpu_batch_size = 64
    accelerator_batch_size = 128
    max_holdout_count = 256
    heads_share = 0.03
    covariance = "spectral"
    max_sigma_factor = 1.25
    groups = "channel"

    @property
    def minutes(self) -> float:
        return 10.0

    @property
    def uses_pca(self) -> bool:
        return True

    def estimate_closing_seconds(self) -> float:
        return 3 + min(self.space.value_count, 2**13) / 250

    def choose_cluster_count(self, subject_count: int) -> int:
        return max(1, min(subject_count // 150, 128, 2**22 // self.space.value_count))

    def choose_network(self, sample_count: int, flop_count: float) -> UNetShape:
        """Scale from what suits 32×32 images at `_REFERENCE_FLOP_COUNT`.

        Additional arithmetic is split evenly between a costlier network and more updates.
        """
        channel_count, *sides = self.space.shape
        pixel_count, short_side = math.prod(sides), min(sides)
        budget_ratio = flop_count / _REFERENCE_FLOP_COUNT

        max_position_count = 48**2 * max(1, budget_ratio**0.25)
        patch = 1
        while pixel_count / patch**2 > max_position_count and short_side >= 16 * patch:
            patch *= 2

        ideal_width = 32 * (budget_ratio * (32**2 * patch**2 / pixel_count)) ** 0.25
        min_width = max(32, 16 * math.ceil(channel_count * patch**2 / 8))
        width = min(max(16 * round(ideal_width / 16), min_width), 128)
        resolution_count = max(1, round(math.log2(short_side / patch)) - 1)
        widths = (width, *[2 * width] * (resolution_count - 1))
        blocks = 1 if budget_ratio < 30 and resolution_count > 1 else 2
        return UNetShape(widths, blocks, patch, embedding=4 * width)

    def choose_evaluation_batch_size(self, requested_size: int, batch_size: int) -> int:
        return batch_size


_DEFAULTS: dict[Modality, type[TrainingDefaults]] = {"table": TableDefaults, "image": ImageDefaults}


def get_defaults(space: Space) -> TrainingDefaults:
    return _DEFAULTS[space.modality](space)
