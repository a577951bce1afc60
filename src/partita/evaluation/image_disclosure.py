"""What synthetic images disclose about the training images. docs/images.md defines each score."""

import numpy as np
import torch
from torch import Tensor

from partita.evaluation import disclosure
from partita.evaluation.base import Scores
from partita.evaluation.distances import find_nearest_neighbors


def compute_feature_disclosure_scores(
    real: Tensor, synthetic: Tensor, train: Tensor, synthetic_distances: Tensor
) -> Scores:
    """Score feature vectors, each (Nᵢ, D). `synthetic_distances` are those to `train`."""
    real_distances, _ = find_nearest_neighbors(real, train)
    scores = disclosure.compute_near_copy_scores(
        synthetic_distances.numpy(), real_distances.numpy()
    )
    return scores | disclosure.compute_membership_scores(
        real.numpy(), synthetic.numpy(), train.numpy(), _compute_distances
    )


def _compute_distances(queries: np.ndarray, references: np.ndarray) -> np.ndarray:
    distances, _ = find_nearest_neighbors(torch.from_numpy(queries), torch.from_numpy(references))
    return distances.numpy()
