"""The richness of a row of a sparse composition: the number of its parts that are present.

Richness is a sum over hundreds of weakly correlated parts, so small errors in their correlations
add up to a large error in its spread. It is therefore a feature of its own, which decoding obeys.
"""

import numpy as np

from partita.data.columns.base import FloatArray

# With fewer parts or fewer zeros, the parts' own scores reproduce the richness.
_MIN_PART_COUNT = 20
_MIN_ZERO_FRACTION = 1 / 3


def is_sparse(parts: FloatArray) -> bool:
    """Whether the richness of `parts`, (N, P), is modelled. Most rows must be complete."""
    richness = count_present_parts(parts)
    if parts.shape[1] < _MIN_PART_COUNT or np.isnan(richness).mean() >= 0.5:
        return False
    return bool(np.nanmean(richness) <= (1 - _MIN_ZERO_FRACTION) * parts.shape[1])


def count_present_parts(parts: FloatArray) -> FloatArray:
    """Return the richness, (N,), of `parts`, (N, P). It is NaN for an incomplete row."""
    return np.sign(parts).sum(1)


def select_present_parts(
    scores: FloatArray, thresholds: FloatArray, richness: FloatArray, bound: float
) -> tuple[FloatArray, np.ndarray]:
    """Select the `richness`, (N,), parts of each row whose scores most exceed their thresholds.

    Args:
        scores: Those of the parts, (N, P).
        thresholds: The score above which each part is positive, (N, P).
        richness: The number of parts to select in each row, (N,).
        bound: The threshold of a part that is never present. Its negative means always present.

    Returns:
        `scores`, in which the selected parts are above their thresholds, and their mask, (N, P).
    """
    margins = scores - thresholds
    is_possible, is_certain = thresholds < bound, thresholds <= -bound
    priorities = margins + 4 * bound * (is_certain.astype(int) - ~is_possible)
    descending = np.pad(-np.sort(-priorities, 1), ((0, 0), (1, 1)), constant_values=(bound, -bound))
    last_indices = richness.round().clip(0, scores.shape[1]).astype(int)[:, None]
    cutoffs = np.take_along_axis(descending, last_indices + np.arange(2), 1).mean(1, keepdims=True)
    is_present = ((priorities > cutoffs) & is_possible) | is_certain
    return np.where(margins > 0, scores, scores - cutoffs.clip(-bound, 0)), is_present
