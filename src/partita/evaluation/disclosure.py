"""Disclosure scores of any modality. Each `name` comes with its `name_baseline` on holdout data."""

from collections.abc import Callable

import numpy as np
from sklearn.metrics import roc_auc_score

from partita.evaluation.base import Scores

# From queries, (N, D), and references, (M, D), to each query's nearest distance, (N,).
type DistanceFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]

# A sample is a near copy if it is as close to the training data as this quantile of real samples.
_NEAR_COPY_QUANTILE = 0.01
_MAX_QUERY_COUNT = 2000
MAX_REFERENCE_COUNT = 10_000


def compute_replication_scores(
    real: np.ndarray, synthetic: np.ndarray, train: np.ndarray
) -> Scores:
    """Score exact copies, given a hash of each sample of the three sets, each (Nᵢ,)."""
    hashes, counts = np.unique(np.r_[train, real], return_counts=True)

    def compute_replicated_fraction(samples: np.ndarray) -> float:
        uniques = np.intersect1d(samples, hashes[counts == 1])
        return float(np.isin(uniques, synthetic).sum() / max(len(uniques), 1))

    return {
        "train_copies": float(np.isin(synthetic, train).mean()),
        "train_copies_baseline": float(np.isin(real, train).mean()),
        "unique_copies": compute_replicated_fraction(train),
        "unique_copies_baseline": compute_replicated_fraction(real),
    }


def compute_near_copy_scores(synthetic_distances: np.ndarray, real_distances: np.ndarray) -> Scores:
    """Score near copies, given each sample's distance to its nearest training sample."""
    # The comparison includes ties, as the threshold is 0 if the real data has duplicates.
    threshold = np.quantile(real_distances, _NEAR_COPY_QUANTILE)
    return {
        "near_copies": float(np.mean(synthetic_distances <= threshold)),
        "near_copies_baseline": float(np.mean(real_distances <= threshold)),
    }


def compute_membership_scores(
    real: np.ndarray, synthetic: np.ndarray, train: np.ndarray, compute_distances: DistanceFunction
) -> Scores:
    """Tell `train` from `real` vectors, each (Nᵢ, D), by their distance to `synthetic` ones.

    In the baseline, half of `real` replaces `synthetic`.
    """
    members = subsample_rows(train, _MAX_QUERY_COUNT)

    def compute_auc(nonmembers: np.ndarray, references: np.ndarray) -> float:
        queries = np.vstack([members, subsample_rows(nonmembers, _MAX_QUERY_COUNT)])
        distances = compute_distances(queries, subsample_rows(references, MAX_REFERENCE_COUNT))
        return float(roc_auc_score(np.arange(len(queries)) < len(members), -distances))

    first_half, second_half = np.array_split(subsample_rows(real, 2 * _MAX_QUERY_COUNT), 2)
    # The variance of the Mann–Whitney statistic if there is no disclosure.
    variance = (1 / len(members) + 1 / min(len(real), _MAX_QUERY_COUNT)) / 12
    return {
        "membership_auc": compute_auc(real, synthetic),
        "membership_auc_error": variance**0.5,
        "membership_auc_baseline": compute_auc(first_half, second_half),
    }


def subsample_rows(matrix: np.ndarray, max_count: int, seed: int = 0) -> np.ndarray:
    """Return at most `max_count` rows of `matrix`, in random order."""
    return matrix[np.random.default_rng(seed).permutation(len(matrix))[:max_count]]
