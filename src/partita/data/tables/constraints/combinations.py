"""A constraint that lists the allowed tuples of states of a few columns."""

from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd

from partita.data.columns.base import FloatArray, IntArray
from partita.data.tables.constraints.base import BaseConstraint, BoolArray
from partita.data.tables.schema import Schema, format_list

type Form = Literal["dependency", "bijection", "one-hot", "condition", "pairs"]

# The indices, from the end, of the two states that follow those of a column's values.
OTHER = -2
MISSING = -1


class Combination(BaseConstraint, frozen=True, dict=True, tag="combination"):
    """The tuples of states that a row may have in `columns`.

    Attributes:
        columns: Indices in the schema's matrix. The dependent column of a rule is the last.
        values: For each column, the sorted values that have a state of their own.
        allowed: The allowed tuples of states, which `compute_states` defines.
        form: The type of rule. Violations do not depend on it.
    """

    columns: list[int]
    values: list[list[float]]
    allowed: list[list[int]]
    form: Form = "pairs"

    @property
    def column_indices(self) -> tuple[int, ...]:
        return tuple(self.columns)

    @cached_property
    def allowed_states(self) -> IntArray:
        """`allowed` as an array, (tuple count, `len(columns)`)."""
        return np.array(self.allowed, np.int64).reshape(-1, len(self.columns))

    def compute_states(self, position: int, values: FloatArray) -> IntArray:
        """Return the states, (N,), of `values`, (N,), of the column `columns[position]`.

        A state is the index in `self.values[position]`, the length of that list for any other
        value, and one more than that for a missing cell.
        """
        listed_values = pd.Index(self.values[position], dtype=float)
        states = listed_values.get_indexer(pd.Index(values)).astype(np.int64)
        states[states < 0] = len(listed_values)
        states[np.isnan(values)] = len(listed_values) + 1
        return states

    def find_violations(self, matrix: FloatArray) -> BoolArray:
        return ~_match_tuples(self.compute_tuples(matrix), self.allowed_states)

    def describe(self, schema: Schema) -> str:
        names = [_quote_name(schema.modeled_names[index]) for index in self.columns]
        match self.form:
            case "dependency":
                return f"{', '.join(names[:-1])} -> {names[-1]}"
            case "bijection":
                return " <-> ".join(names)
            case "one-hot":
                return f"onehot({', '.join(names)})"
            case "condition":
                return self._describe_conditions(schema, names)
            case "pairs":
                excluded_count = (~self._build_mask()[:OTHER, :OTHER]).sum()
                return f"{' and '.join(names)} exclude {excluded_count:,} pairs of values"

    def _build_mask(self) -> BoolArray:
        """Return `allowed` as a mask with one axis for each column."""
        mask = np.zeros([len(values) + 2 for values in self.values], bool)
        mask[*self.allowed_states.T] = True
        return mask

    def compute_tuples(self, matrix: FloatArray) -> IntArray:
        """Return the states, (N, `len(columns)`), of the rows of `matrix`, (N, D)."""
        return np.column_stack(
            [
                self.compute_states(position, matrix[:, index])
                for position, index in enumerate(self.columns)
            ]
        )

    def _describe_conditions(self, schema: Schema, names: list[str]) -> str:
        """Describe each restricted set of states of the second column, and where it applies."""
        mask = self._build_mask()
        rows, first_indices = np.unique(mask[~mask.all(1)], axis=0, return_index=True)
        clauses = []
        for row in rows[first_indices.argsort()]:
            is_included = (mask == row).all(1)
            condition = self._describe_states(schema, 0, is_included)
            if is_included[MISSING] and is_included[:MISSING].any():
                condition += " or is missing"
            consequence = self._describe_states(schema, 1, row)
            clauses.append(f"{names[1]} {consequence} where {names[0]} {condition}")
        return "; ".join(clauses)

    def _describe_states(self, schema: Schema, position: int, is_included: BoolArray) -> str:
        """Return a predicate, such as `= no` or `is missing`, for a mask over a column's states."""
        is_negated = is_included[OTHER]
        values = np.array(self.values[position])[is_included[:OTHER] != is_negated]
        if not len(values):
            return "is present" if is_negated else "is missing"
        cells = format_list(schema.modeled_columns[self.columns[position]].format_cells(values))
        if len(values) == 1:
            return f"{'!=' if is_negated else '='} {cells}"
        return f"{'not in' if is_negated else 'in'} ({cells})"


def factorize_tuples(tuples: IntArray) -> IntArray:
    """Return an index, (N,), that is equal for equal rows of `tuples`, (N, K)."""
    indices = np.zeros(len(tuples), np.int64)
    for states in tuples.T:
        indices = pd.factorize(indices * (states.max(initial=0) + 1) + states)[0]
    return indices


def _match_tuples(tuples: IntArray, allowed: IntArray) -> BoolArray:
    """Return the mask, (N,), of the rows of `tuples`, (N, K), that occur in `allowed`, (M, K)."""
    indices = factorize_tuples(np.vstack([allowed, tuples]))
    return np.isin(indices[len(allowed) :], indices[: len(allowed)])


def _quote_name(name: str) -> str:
    return name if name.isidentifier() else f"`{name}`"
