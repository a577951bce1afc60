"""FID, KID, precision, recall and copying of images, in the features of a pretrained network."""

import hashlib
import math
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Self

import numpy as np
from matplotlib.figure import Figure
from torch import Tensor

from partita.data.images.duplicates import hash_images
from partita.data.images.nodata import fill_nodata
from partita.errors import PartitaError
from partita.evaluation import band_scores, distances, figures
from partita.evaluation.base import EvaluatorOptions, Scores
from partita.evaluation.disclosure import compute_replication_scores
from partita.evaluation.features import DEFAULT_FEATURES, FeatureNetwork
from partita.evaluation.image_disclosure import compute_feature_disclosure_scores
from partita.evaluation.inputs import Inputs
from partita.evaluation.pixels import infer_band_ranges
from partita.evaluation.report import Section
from partita.evaluation.statistics import FeatureStatistics

_MIN_IMAGE_COUNT = 2
# Published Inception scores use every image. Other networks are for a fast estimate.
_MAX_INCEPTION_IMAGE_COUNT = 10**6
_MAX_IMAGE_COUNT = 5000
_MAX_PAIRWISE_COUNT = 10_000
_MAX_TRAIN_COUNT = 50_000
_MIN_RELIABLE_COUNT = 1000
_PLOTTED_PAIR_COUNT = 20


class ImageEvaluator:
    """The `Evaluator` of (N, H, W, C) images.

    Args:
        real: Held-out images, or only their statistics.
        train: The training images, to measure copying.
        network: Computes the features.
        cache_path: A file that stores the statistics of the `real` images between runs.
    """

    content_types: ClassVar[tuple[type, ...]] = (np.ndarray, FeatureStatistics)

    def __init__(
        self,
        real: np.ndarray | FeatureStatistics,
        train: np.ndarray | None,
        network: FeatureNetwork,
        cache_path: Path | None,
    ) -> None:
        self._network = network
        # The band scores ignore no-data. The network and the figures require whole images.
        self._masked_train = train
        self._train = None if train is None else fill_nodata(train)
        self._masked_real = self._real = None
        if isinstance(real, FeatureStatistics):
            self._statistics = real
            self._band_ranges = real.band_ranges
        else:
            self._masked_real, self._real = real, fill_nodata(real)
            self._band_ranges = infer_band_ranges(self._real)
            self._statistics = self._load_or_compute_statistics(self._real, cache_path)
        if self._statistics.network_name not in (None, network.name):
            raise PartitaError(
                f"The statistics are of {self._statistics.network_name}; expected {network.name}. "
                f"Change --features, or compute them again with a new --cache."
            )

    @classmethod
    def from_inputs(cls, inputs: Inputs, options: EvaluatorOptions) -> Self:
        real, train = inputs.real, inputs.train
        assert isinstance(real, np.ndarray | FeatureStatistics)
        assert isinstance(train, np.ndarray | None)
        source = options.source or DEFAULT_FEATURES
        network = FeatureNetwork(source, options.distributed, options.device)
        return cls(real, train, network, options.cache_path)

    def compute_scores(self, synthetic: np.ndarray) -> Scores:
        """docs/images.md defines each score."""
        cautions = [*self._compare_format(synthetic, "synthetic")]
        if self._train is not None:
            cautions += self._compare_format(self._train, "train")
        self._band_scores: Scores = {}
        if self._masked_real is not None:
            self._band_scores = band_scores.compute_band_scores(synthetic, self._masked_real)
        self._synthetic = synthetic = fill_nodata(synthetic)
        self._synthetic_indices = self._select_indices(synthetic, "synthetic")
        vectors = self._embed_images(synthetic, self._synthetic_indices)
        statistics = self._statistics
        if vectors.shape[1] != len(statistics.mean):
            raise PartitaError(
                f"`features` must be the network of the statistics, which have "
                f"{len(statistics.mean)} dimensions; got {self._network.name}, with "
                f"{vectors.shape[1]}."
            )
        fid = distances.compute_frechet_distance(vectors, statistics.mean, statistics.covariance)
        scores: Scores = {
            "features": self._network.name,
            "scored": len(vectors),
            "fid": fid.value,
            "fid_error": fid.error,
        }
        min_count = len(vectors)
        if statistics.vectors is not None:
            scores |= _compute_pairwise_scores(vectors, statistics.vectors)
            min_count = min(min_count, len(statistics.vectors))
        scores |= self._band_scores
        if self._train is not None:
            scores |= self._compute_copying_scores(vectors)
        if min_count < _MIN_RELIABLE_COUNT:
            cautions.append(
                f"under {_MIN_RELIABLE_COUNT:,} images: FID is biased upwards, and scores are noisy"
            )
        if cautions:
            scores["caution"] = "; ".join(cautions)
        return scores

    def compute_baseline(self) -> Scores:
        real_vectors = self._statistics.vectors
        if real_vectors is None or len(real_vectors) < 2 * _MIN_IMAGE_COUNT:
            return {}
        real, train = self._masked_real, self._masked_train
        if train is None:
            scores = _compute_pairwise_scores(real_vectors[::2], real_vectors[1::2])
        else:
            stride = max(1, len(self._train_vectors) // len(self._synthetic_indices))
            scores = _compute_pairwise_scores(self._train_vectors[::stride], real_vectors)
        if real is not None:
            pair = (real[::2], real[1::2]) if train is None else (train, real)
            scores |= band_scores.compute_band_scores(*pair)
        return scores

    def plot_comparison(self) -> Figure:
        image_sets = {} if self._real is None else {"real": self._real}
        return figures.plot_image_grids(image_sets | {"synthetic": self._synthetic})

    def build_sections(self) -> Iterator[Section]:
        yield Section("Samples", "Evenly spaced images of each set.", figure=self.plot_comparison())
        if by_band := self._band_scores.get("by_band"):
            rows = [[str(number), f"{value:.3f}"] for number, value in enumerate(by_band, 1)]
            text = "The Wasserstein distance of each band's values, in real standard deviations."
            yield Section("Bands", text, [["Band", "Distance"], *rows])
        if self._train is None:
            return
        closest = self._neighbor_distances.argsort()[:_PLOTTED_PAIR_COUNT].numpy()
        pairs = {
            "synthetic": self._synthetic[self._synthetic_indices[closest]],
            "its nearest training image": self._train[self._neighbor_indices[closest]],
        }
        yield Section(
            "Nearest training images",
            "The samples with the least distance to a training image. Any copies appear here.",
            figure=figures.plot_image_grids(pairs, _PLOTTED_PAIR_COUNT, row_count=1),
        )

    def _compare_format(self, images: np.ndarray, parameter: str) -> Iterator[str]:
        """Raise unless `images` have the real channel count, and describe other differences."""
        if self._band_ranges is None:
            if images.dtype != np.uint8:
                yield f"the statistics have no scale, so `{parameter}` is scored on its own range"
        elif images.shape[3] != (channel_count := self._band_ranges.shape[1]):
            raise PartitaError(
                f"`{parameter}` must have the {channel_count} channels of `real`; "
                f"got {images.shape[3]}."
            )
        if (real := self._real) is None:
            return
        if images.shape[1:3] != real.shape[1:3]:
            size, real_size = (f"{array.shape[2]}×{array.shape[1]}" for array in (images, real))
            yield f"`{parameter}` is {size} and `real` is {real_size}, which inflates FID and KID"
        if images.dtype != real.dtype and {images.dtype.kind, real.dtype.kind} != {"f"}:
            yield f"`{parameter}` is {images.dtype}, and is scored in the units of {real.dtype}"

    def _compute_copying_scores(self, vectors: Tensor) -> Scores:
        self._neighbor_distances, indices = distances.find_nearest_neighbors(
            vectors, self._train_vectors
        )
        self._neighbor_indices = self._train_indices[indices.numpy()]
        scores: Scores = {}
        if self._real is not None and self._train is not None:
            hashes = map(hash_images, (self._real, self._synthetic, self._train))
            scores |= compute_replication_scores(*hashes)
        if (real_vectors := self._statistics.vectors) is not None:
            scores |= compute_feature_disclosure_scores(
                real_vectors, vectors, self._train_vectors, self._neighbor_distances
            )
        return scores | {"nearest": self._neighbor_indices.tolist()}

    def _load_or_compute_statistics(
        self, real: np.ndarray, cache_path: Path | None
    ) -> FeatureStatistics:
        distributed = self._network.distributed
        indices = self._select_indices(real, "real")
        content = real[indices].tobytes()
        if real.shape[3] > 1 and not (real.shape[3] == 3 and real.dtype == np.uint8):
            content += b"every band"  # a cache without `band_ranges` has other features of these
        digest = hashlib.sha256(content).hexdigest()
        if cache_path is not None and distributed.all_reduce_max(cache_path.exists()):
            statistics = FeatureStatistics.read_file(cache_path)
            if statistics is None or statistics.digest != digest:
                raise PartitaError(
                    f"`cache` must be a new path, or the cache of the `real` images; "
                    f"got {cache_path}, which has other content."
                )
            return statistics
        vectors = self._embed_images(real, indices)
        assert self._band_ranges is not None
        statistics = FeatureStatistics.from_vectors(
            vectors, self._network.name, digest, self._band_ranges
        )
        if cache_path is not None and distributed.is_main_rank:
            statistics.write_file(cache_path)
        return statistics

    def _select_indices(
        self, images: np.ndarray, parameter: str, max_count: int | None = None
    ) -> np.ndarray:
        """Select evenly spaced images, as a directory is often sorted by class."""
        if len(images) < _MIN_IMAGE_COUNT:
            raise PartitaError(
                f"`{parameter}` must have at least {_MIN_IMAGE_COUNT} images; got {len(images)}."
            )
        if max_count is None:
            is_inception = self._network.is_inception
            max_count = _MAX_INCEPTION_IMAGE_COUNT if is_inception else _MAX_IMAGE_COUNT
        return figures.select_even_indices(len(images), max_count)

    def _embed_images(self, images: np.ndarray, indices: np.ndarray) -> Tensor:
        ranges = infer_band_ranges(images) if self._band_ranges is None else self._band_ranges
        return self._network.embed_images(images, indices, ranges)

    @cached_property
    def _train_indices(self) -> np.ndarray:
        assert self._train is not None
        return self._select_indices(self._train, "train", _MAX_TRAIN_COUNT)

    @cached_property
    def _train_vectors(self) -> Tensor:
        assert self._train is not None
        return self._embed_images(self._train, self._train_indices)


def _compute_pairwise_scores(synthetic: Tensor, real: Tensor) -> Scores:
    """Return the scores of feature vectors whose cost is quadratic in their count."""
    synthetic, real = (
        vectors[:: math.ceil(len(vectors) / _MAX_PAIRWISE_COUNT)] for vectors in (synthetic, real)
    )
    kid = distances.compute_mmd(synthetic.double(), real.double(), distances.compute_cubic_kernel)
    return {
        "kid": kid.value,
        "kid_error": kid.error,
        "precision": distances.compute_support_fraction(synthetic, real),
        "recall": distances.compute_support_fraction(real, synthetic),
    }
