"""The discrete states of a column, and the statistics that the rules over them share."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import gammaln, rel_entr

from partita.data.columns.base import FloatArray, IntArray
from partita.data.columns.category import MIN_VALUE_COUNT
from partita.data.tables.constraints.base import BoolArray
from partita.data.tables.constraints.combinations import OTHER, Combination, Form
from partita.data.tables.schema import Schema

# The largest contingency table, about 5,800 by 5,800 values, takes 256 MB.
MAX_CELL_COUNT = 2**25
# A rule is strong if the pairs that it excludes have this probability under independence.
MIN_STRONG_PROBABILITY = 0.1
# A pair of values in fewer rows may be a typing error, however rare the two values are.
MIN_EXCEPTION_COUNT = 3

# A column with at most this many values is treated like a category, whatever its type.
_MAX_LEVEL_COUNT = 30

# The share of rows that typing errors may affect: 1%, with a margin.
_MAX_ERROR_RATE = 0.0125
# The probability that one family of tests reports a rule on independent columns.
_SIGNIFICANCE_LEVEL = 1e-4
# A value of a continuous column is a point mass, such as 0, if this share of rows has it.
_MIN_TIE_SHARE = 0.02


@dataclass(frozen=True)
class ColumnStates:
    """One column of a matrix, encoded as in `Combination.compute_states`.

    Attributes:
        index: The column's index in the matrix.
        values: The sorted values that have a state of their own, (K,).
        states: The state of each row, (N,).
        counts: The row count of each state, (K + 2,).
        is_category: Whether `values` are categories, so that no other value is sampled.
        is_discrete: Whether most rows have one of `values`, apart from the mode.
        is_nominal: Whether a single value can imply something: a category, or one of few values.
        is_key: Whether the column can determine another: it is nominal, or has integer codes.
    """

    index: int
    values: FloatArray
    states: IntArray
    counts: IntArray
    is_category: bool
    is_discrete: bool
    is_nominal: bool
    is_key: bool

    @classmethod
    def encode(
        cls, schema: Schema, matrix: FloatArray, index: int, presence_only: bool = False
    ) -> Self:
        """Encode the column `index` of `matrix`, (N, D). With `presence_only`, K is 0."""
        is_category = index >= len(schema.numbers) and not presence_only
        codes, values = pd.factorize(matrix[:, index])
        counts = np.bincount(codes + 1, minlength=len(values) + 1)[1:]
        is_listed = (counts >= MIN_VALUE_COUNT) & (not presence_only)
        if is_category:
            is_listed &= values >= 0
        is_discrete = is_category or bool(
            counts[~is_listed].sum() <= counts[is_listed].sum() - counts.max(initial=0)
        )
        if not is_discrete:
            is_listed &= counts >= _MIN_TIE_SHARE * len(matrix)

        listed = np.flatnonzero(is_listed)
        listed = listed[values[listed].argsort()]
        lookup = np.full(len(values) + 1, len(listed))
        lookup[listed] = np.arange(len(listed))
        lookup[-1] += 1  # a missing cell has the code −1
        states = lookup[codes]
        is_nominal = is_category or (is_discrete and len(listed) <= _MAX_LEVEL_COUNT)
        is_key = is_nominal or (is_discrete and not schema.numbers[index].decimals)
        state_counts = np.bincount(states, minlength=len(listed) + 2)
        return cls(
            index,
            values[listed],
            states,
            state_counts,
            is_category,
            is_discrete,
            is_nominal,
            is_key,
        )

    @property
    def is_sampled(self) -> BoolArray:
        """The mask, (K + 2,), of the states that a sample can have."""
        is_sampled = self.counts > 0
        is_sampled[OTHER] &= not self.is_category
        return is_sampled


def count_pairs(
    first_states: IntArray, second_states: IntArray, shape: tuple[int, int]
) -> IntArray:
    """Return the contingency table, of `shape`, of two arrays of states, (N,)."""
    cells = first_states * shape[1] + second_states
    return np.bincount(cells, minlength=shape[0] * shape[1]).reshape(shape)


def build_pair(
    first: ColumnStates, second: ColumnStates, mask: BoolArray, form: Form
) -> Combination:
    """Return the combination of `mask`, the allowed pairs of states, with the fewest values."""
    values = []
    for column in (first, second):
        is_distinct = (mask != mask[OTHER]).any(1)
        is_distinct[OTHER:] = True
        values.append(column.values[is_distinct[:OTHER]].tolist())
        mask = mask[is_distinct].T
    return Combination([first.index, second.index], values, np.argwhere(mask).tolist(), form)


def compute_error_limit(row_count: Any) -> Any:
    """Return the most typing errors in `row_count` rows: the mean and two standard deviations."""
    mean = _MAX_ERROR_RATE * row_count
    return mean + 2 * np.sqrt(mean)


def compute_evidence_threshold(test_count: int) -> float:
    """Return the evidence, −log p, that each of `test_count` tests requires (Bonferroni)."""
    return float(np.log(max(test_count, 1) / _SIGNIFICANCE_LEVEL))


def compute_error_evidence(error_count: int, trial_count: int, probability: float) -> float:
    """Return the Chernoff bound on −log p of at most `error_count` errors of `probability`."""
    rate = min(error_count / trial_count, probability)
    return trial_count * (rel_entr(rate, probability) + rel_entr(1 - rate, 1 - probability))


def compute_exclusion_evidence(
    overlap: Any, first_count: Any, second_count: Any, row_count: Any
) -> Any:
    """Return −log p that two independent sets of rows have only `overlap` rows in common.

    This is the hypergeometric probability, which dominates its tail where `overlap` is far below
    its mean. The arguments broadcast.
    """
    return (
        compute_log_binomial(row_count, second_count)
        - compute_log_binomial(first_count, overlap)
        - compute_log_binomial(row_count - first_count, second_count - overlap)
    )


def compute_log_binomial(total: Any, count: Any) -> Any:
    return gammaln(total + 1) - gammaln(count + 1) - gammaln(total - count + 1)
