"""Rows that no real table would contain: violated constraints, unknown categories and outliers."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from msgspec.structs import replace
from scipy.stats import nbinom

from partita.data.columns.base import FloatArray
from partita.data.columns.category import to_canonical_text
from partita.data.privacy import PrivacyPolicy
from partita.data.tables.constraints.base import BoolArray
from partita.data.tables.constraints.collection import Constraints
from partita.data.tables.restriction import has_shared_values
from partita.data.tables.schema import Schema
from partita.evaluation.base import Scores
from partita.settings import Settings

type _NamedMask = tuple[str, BoolArray]

# The relative error that a composition's total may have.
_FLOAT32_TOLERANCE = 1e-6
_FLOAT64_TOLERANCE = 1e-9
# A table has long tails if the leave-one-out count of its novel cells exceeds both of these.
_MAX_NOVEL_COUNT = 2
_MAX_NOVEL_FRACTION = 0.001
# With long tails, the probability that real rows are reported, over all the columns.
_SIGNIFICANCE_LEVEL = 0.01


class ParsedTable(NamedTuple):
    """`rare_cells` has, for each category, the text of the cells that parse to −1, by row index."""

    matrix: FloatArray
    rare_cells: list[pd.Series]

    @classmethod
    def from_table(cls, table: pd.DataFrame, schema: Schema) -> ParsedTable:
        matrix = schema.parse_table(table)
        indices = {str(name): index for index, name in enumerate(table.columns)}
        rare_cells = []
        for index, category in enumerate(schema.categories, len(schema.numbers)):
            rows = np.flatnonzero(matrix[:, index] < 0)
            cells = table.iloc[rows, indices[str(category.name)]]
            rare_cells.append(pd.Series([to_canonical_text(cell) for cell in cells], rows, object))
        return cls(matrix, rare_cells)


class ViolationCounter:
    """Checks rows against the constraints, the categories and the ranges of `real_tables`.

    Attributes:
        constraints: Those detected in the real rows. Given each row's index in `subjects`, (N,),
            a rule such as `birth_date -> sex` is left out, as only copies of subjects satisfy it.
    """

    def __init__(
        self,
        real_tables: Sequence[ParsedTable],
        schema: Schema,
        settings: Settings,
        subjects: np.ndarray | None,
    ) -> None:
        self._schema = schema
        self._real = np.vstack([table.matrix for table in real_tables])
        self._rare_counts: list[Counter[str]] = [
            Counter(pd.concat(cells))
            for cells in zip(*(table.rare_cells for table in real_tables), strict=True)
        ]
        constraints = Constraints.detect(schema, self._real, settings)
        if subjects is not None:
            policy = PrivacyPolicy(subjects)
            shared = (
                c for c in constraints.combinations if has_shared_values(c, self._real, policy)
            )
            constraints = replace(constraints, combinations=tuple(shared))
        self.constraints = constraints.members

    def count_violations(self, table: ParsedTable) -> Scores:
        """Return the number of rows with any violation, and with each, most frequent first."""
        matrix = table.matrix
        masks = [
            *_check_compositions(matrix, self._schema),
            *(
                (constraint.describe(self._schema), constraint.find_violations(matrix))
                for constraint in self.constraints
            ),
            *self._find_unknown_categories(table),
            *self._find_outliers(matrix),
        ]
        is_invalid = np.zeros(len(matrix), bool)
        counts: Counter[str] = Counter()
        for name, mask in masks:
            is_invalid |= mask
            counts[name] += int(mask.sum())
        return {"violations": int(is_invalid.sum()), "by_violation": dict(counts.most_common())}

    def _find_unknown_categories(self, table: ParsedTable) -> Iterator[_NamedMask]:
        """A value is unknown if neither the schema nor any real row has it."""
        is_novel = np.zeros((len(table.matrix), len(table.rare_cells)), bool)
        for index, cells in enumerate(table.rare_cells):
            is_novel[cells.index, index] = ~cells.isin(list(self._rare_counts[index]))
        singleton_counts = np.array([[*counts.values()].count(1) for counts in self._rare_counts])
        allowed_counts = self._compute_allowed_counts(singleton_counts, len(is_novel))
        allowed_counts[singleton_counts == 0] = 0  # no sign of further values in this column
        for index in np.flatnonzero(is_novel.sum(0) > allowed_counts).tolist():
            yield f"unknown category in {self._schema.categories[index].name}", is_novel[:, index]

    def _find_outliers(self, matrix: FloatArray) -> Iterator[_NamedMask]:
        """Parts are exempt, as their composition bounds them, and counts may have any depth."""
        columns = self._schema.standalone_indices
        if not columns:
            return
        real = self._real[:, columns]
        # The two smallest and the two largest values, (2, D). NaN sorts last.
        lows = np.partition(real, 1, 0)[:2]
        highs = -np.partition(-real, 1, 0)[:2]
        leave_one_out_counts = np.sum(
            [_is_far(lows[0], lows[1], highs[0]), _is_far(highs[0], lows[0], highs[1])], 0
        )
        schema_low, schema_high = self._schema.number_ranges[:, columns]
        low, high = np.fmin(lows[0], schema_low), np.fmax(highs[0], schema_high)
        is_novel = _is_far(matrix[:, columns], low, high)
        allowed_counts = self._compute_allowed_counts(leave_one_out_counts, len(matrix))
        for index in np.flatnonzero(is_novel.sum(0) > allowed_counts).tolist():
            name = self._schema.numbers[columns[index]].name
            yield f"value far out of range in {name}", is_novel[:, index]

    def _compute_allowed_counts(self, real_counts: np.ndarray, row_count: int) -> np.ndarray:
        """Return how many novel cells each column may have in `row_count` rows, (D,).

        That is 0 unless the table has long tails. Then new real rows have novel cells too, at the
        leave-one-out rate (the Good–Turing estimate), and only a significant excess is reported.

        Args:
            real_counts: The number of real cells that are unlike every other real one, (D,).
            row_count: The number of rows that are checked.
        """
        real_row_count = len(self._real)
        if real_counts.sum() <= max(_MAX_NOVEL_COUNT, _MAX_NOVEL_FRACTION * real_row_count):
            return np.zeros(len(real_counts))
        # The predictive distribution of a Poisson count, with a flat prior on its rate.
        real_fraction = real_row_count / (real_row_count + row_count)
        level = _SIGNIFICANCE_LEVEL / len(real_counts)
        return np.asarray(nbinom.isf(level, real_counts + 1, real_fraction))


def _is_far(values: FloatArray, low: FloatArray, high: FloatArray) -> BoolArray:
    """Return whether each value is outside [`low`, `high`] by more than that range's width."""
    width = high - low
    return (values < low - width) | (values > high + width)


def _check_compositions(matrix: FloatArray, schema: Schema) -> Iterator[_NamedMask]:
    """Find the rows with a negative part, an incorrect total or a fractional count."""
    has_float32 = any(column.dtype.lower() == "float32" for column in schema.numbers)
    tolerance = _FLOAT32_TOLERANCE if has_float32 else _FLOAT64_TOLERANCE
    for group in schema.compositions:
        parts = matrix[:, group.columns]
        is_invalid = (parts < 0).any(1) | group.find_invalid_sums(parts, tolerance)
        if group.total is None:
            is_invalid |= (parts % 1 > 0).any(1)
        yield f"composition {schema.format_range(group)}", is_invalid
