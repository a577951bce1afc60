"""The kernel Inception distance (KID), as the image benchmarks report it."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from partita.evaluation.features import DEFAULT_FEATURES, FeatureNetwork
from partita.evaluation.images import ImageEvaluator
from partita.runtime.distributed import SINGLE_PROCESS

SECONDARY_FEATURES = "microsoft/resnet-50"
REFERENCE_IMAGE_COUNT = 2000
# There are about as many features as images of a class, so a classifier is strongly regularised.
REGULARIZATION = 100


@cache
def load_feature_network(name: str) -> FeatureNetwork:
    return FeatureNetwork(name, SINGLE_PROCESS)


def compute_features(images: np.ndarray, network_name: str = DEFAULT_FEATURES) -> Tensor:
    """Return the features of uint8 `images`, (N, D)."""
    network = load_feature_network(network_name)
    return network.embed_images(images, np.arange(len(images)), (0, 255)).double()


def create_classifier() -> Pipeline:
    """Create a classifier of features, which tells whether a sample shows its class."""
    return make_pipeline(StandardScaler(), LogisticRegression(alpha=REGULARIZATION))


def create_evaluator(real: np.ndarray, network_name: str, cache_path: Path) -> ImageEvaluator:
    """Create an evaluator against `real`, whose features are cached in `cache_path`."""
    return ImageEvaluator(real, None, load_feature_network(network_name), cache_path)


class KIDScorer:
    """KID against the first `REFERENCE_IMAGE_COUNT` of `real`, with each feature network."""

    def __init__(
        self,
        real: np.ndarray,
        cache_directory: Path,
        network_names: Sequence[str] = (DEFAULT_FEATURES,),
    ) -> None:
        reference = real[:REFERENCE_IMAGE_COUNT]
        self.header = [f"{score}, {name}" for name in network_names for score in ("KID", "recall")]
        self._evaluators = [
            create_evaluator(reference, name, cache_directory / f"{Path(name).name}.npz")
            for name in network_names
        ]

    def compute_cells(self, synthetic: np.ndarray) -> list[str]:
        """Return the KID of `synthetic` with its standard error, and its recall, as in `header`."""
        results = (evaluator.compute_scores(synthetic) for evaluator in self._evaluators)
        return [
            cell
            for scores in results
            for cell in (
                f"{scores['kid']:.3g} ± {scores['kid_error']:.2g}",
                f"{scores['recall']:.2f}",
            )
        ]
