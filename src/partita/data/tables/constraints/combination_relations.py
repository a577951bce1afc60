"""Many-to-many relations between the values of two columns."""

import numpy as np

from partita.data.columns.base import FloatArray, IntArray
from partita.data.columns.category import MIN_VALUE_COUNT
from partita.data.tables.constraints.base import BoolArray
from partita.data.tables.constraints.combination_states import (
    MIN_EXCEPTION_COUNT,
    MIN_STRONG_PROBABILITY,
    compute_error_evidence,
    compute_error_limit,
    compute_log_binomial,
)
from partita.data.tables.constraints.combinations import OTHER

# The largest Good–Turing estimate of the probability of a new pair.
_MAX_NEW_PAIR_PROBABILITY = 0.002
# The lift of a pair is its count over the count under independence. Typing errors are below the
# first value and regular pairs above the second; an association has many rows in between.
_MAX_ERROR_LIFT = 0.1
_MIN_REGULAR_LIFT = 0.5
_MAX_AMBIGUOUS_RATIO = 0.5
# Half of all typing errors are expected in the distant pairs, and almost no tail of an association.
_MIN_DISTANT_SHARE = 0.25
_MIN_DISTANT_COUNT = 2


def detect_relation(state_counts: IntArray, threshold: float) -> tuple[BoolArray, float] | None:
    """Detect a relation in a contingency table of states, (K + 2, L + 2).

    Returns:
        The mask, (K, L), of the allowed pairs of values, and the probability that a new row has
        another pair that is no typing error. None if the evidence is below `threshold`.
    """
    counts = state_counts[:OTHER, :OTHER]
    row_count = int(counts.sum())
    if not row_count or max(counts.shape) <= 2:  # any such relation is a condition
        return None
    expected = np.outer(counts.sum(1), counts.sum(0) / row_count)
    is_error = (counts < _MAX_ERROR_LIFT * expected) | (counts < MIN_EXCEPTION_COUNT)
    is_regular = (counts >= _MIN_REGULAR_LIFT * expected) & (counts >= MIN_VALUE_COUNT)
    error_count = int(counts[is_error].sum())
    is_separated = counts[~is_error & ~is_regular].sum() <= _MAX_AMBIGUOUS_RATIO * error_count
    if (
        is_separated
        and error_count <= compute_error_limit(row_count)
        and (not error_count or _has_scattered_errors(counts, expected, is_error))
    ):
        mask = ~is_error
        risk = 0.0
    else:
        mask = counts > 0
        error_count = 0
        risk = (counts == 1).sum() / row_count
    mask[~mask.any(1)] = True
    mask[:, ~mask.any(0)] = True

    excluded_probability = expected[~mask].sum() / row_count
    if risk > _MAX_NEW_PAIR_PROBABILITY or excluded_probability < MIN_STRONG_PROBABILITY:
        return None
    # The mask was chosen from the data, so the union bound counts every mask of its size.
    log_mask_count = (compute_log_binomial(mask.shape[1], mask.sum(1)) + 1).sum()
    evidence = compute_error_evidence(error_count, row_count, excluded_probability)
    return (mask, risk) if evidence - log_mask_count > threshold else None


def _has_scattered_errors(counts: IntArray, expected: FloatArray, is_error: BoolArray) -> bool:
    """Test whether the rows in the pairs `is_error` are spread as typing errors are.

    The tail of an association lies next to the regular pairs. The proximity of a pair is its lift
    after three steps of a random walk over the regular pairs.
    """
    regular = np.where(is_error, 0.0, counts)
    by_row = regular / regular.sum(1, keepdims=True).clip(1)
    by_column = regular / regular.sum(0).clip(1)
    walks = np.linalg.multi_dot([by_column, by_row.T, regular])
    order = np.argsort(walks[is_error] / expected[is_error].clip(1e-12), kind="stable")
    masses = expected[is_error][order]
    errors = counts[is_error][order]
    distant_count = errors[masses.cumsum() - masses / 2 <= masses.sum() / 2].sum()
    return distant_count >= max(_MIN_DISTANT_SHARE * errors.sum(), _MIN_DISTANT_COUNT)
