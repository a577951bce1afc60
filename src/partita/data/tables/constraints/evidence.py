"""The tests that separate a constraint with a few errors from one that holds by chance."""

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtr

from partita.data.columns.base import FloatArray
from partita.data.tables.constraints.relations import Relation

# The probability that one family of candidates yields a constraint by chance.
SIGNIFICANCE_LEVEL = 1e-5

# Detection searches this many rows, and verifies what it finds on all of them.
_SAMPLE_SIZE = 2000
# The share of rows that typing errors may break.
_ERROR_RATE = 0.01
# Independent columns must break a relation in this share of rows, and this many times as often.
_MIN_INDEPENDENT_VIOLATION_RATE = 0.03
_MIN_VIOLATION_RATIO = 5
# At a real boundary, this many times more rows lie just inside it than beyond it. The tail of a
# distribution that merely crosses the boundary has a ratio of 1 to 2.
_MIN_BOUNDARY_RATIO = 5


def compute_max_error_count(row_count: int) -> int:
    """Return the number of violations allowed: 1% of `row_count`, plus two standard deviations."""
    mean = _ERROR_RATE * row_count
    return int(mean + 2 * mean**0.5)


def sample_rows[T: np.generic](matrix: NDArray[T]) -> NDArray[T]:
    """Return up to `_SAMPLE_SIZE` rows of `matrix`, in a seeded random order."""
    return matrix[np.random.default_rng(0).permutation(len(matrix))[:_SAMPLE_SIZE]]


def shuffle_columns(rows: FloatArray, columns: list[int]) -> FloatArray:
    """Return `_SAMPLE_SIZE` rows drawn from `rows`, with each of `columns` made independent."""
    shuffled = rows[np.arange(_SAMPLE_SIZE) % len(rows)]
    shuffled[:, columns] = np.random.default_rng(0).permuted(shuffled[:, columns], axis=0)
    return shuffled


def is_satisfied(relation: Relation, matrix: FloatArray) -> bool:
    """Return whether `relation` holds in the complete rows of `matrix`, up to typing errors."""
    row_count = int((~np.isnan(relation.compute_slack(matrix))).sum())
    return bool(relation.find_violations(matrix).sum() <= compute_max_error_count(row_count))


def is_significant(relation: Relation, sample: FloatArray) -> bool:
    """Return whether `relation` holds in `sample`, (N, C), and independent columns would break it.

    The level is corrected for the number of relations of its size among `C` columns.
    """
    rows = sample[~np.isnan(relation.compute_slack(sample))]
    if relation.operator == ">=" and relation.find_violations(rows).any():
        # A row whose `f` is under every target, such as 0, could not have violated it.
        outputs = relation.evaluate_inputs(rows[:, relation.inputs])
        rows = rows[outputs > rows[:, relation.target].min()]
    if not len(rows) or not is_satisfied(relation, rows):
        return False
    is_violated = relation.find_violations(rows)
    rate = relation.find_violations(shuffle_columns(rows, relation.inputs)).mean()
    if rate < max(_MIN_INDEPENDENT_VIOLATION_RATE, _MIN_VIOLATION_RATIO * is_violated.mean()):
        return False
    if is_violated.any() and not relation.is_exact:
        distances = np.abs(relation.compute_slack(rows))
        near_count = (distances[~is_violated] <= np.median(distances[is_violated])).sum()
        if near_count < _MIN_BOUNDARY_RATIO * is_violated.sum():
            return False
    p_value = bdtr(int(is_violated.sum()), len(rows), min(rate, 1 - 1 / len(rows)))
    return bool(p_value < SIGNIFICANCE_LEVEL / sample.shape[1] ** len(relation.column_indices))
