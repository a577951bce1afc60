"""Combinations that the user declares."""

import re

import numpy as np

from partita.data.columns.base import FloatArray, IntArray
from partita.data.columns.category import MIN_VALUE_COUNT
from partita.data.tables.constraints.base import BoolArray
from partita.data.tables.constraints.combination_one_hot import build_one_hot, get_levels
from partita.data.tables.constraints.combination_rules import select_dependent_states
from partita.data.tables.constraints.combination_states import (
    MAX_CELL_COUNT,
    ColumnStates,
    compute_error_limit,
    count_pairs,
)
from partita.data.tables.constraints.combinations import MISSING, Combination, factorize_tuples
from partita.data.tables.schema import Schema
from partita.errors import PartitaError, prefix_errors

_NAME = r"(?:`[^`]+`|[^`,<>\s][^`,<>]*)"
_NAMES = rf"{_NAME}(?:\s*,\s*{_NAME})*"
_PATTERNS = {
    "one-hot": re.compile(rf"onehot\(\s*({_NAMES})\s*\)"),
    "bijection": re.compile(rf"({_NAME})\s*<->\s*({_NAME})"),
    "dependency": re.compile(rf"({_NAMES})\s*->\s*({_NAME})"),
}


def parse_combination(text: str, schema: Schema, matrix: FloatArray) -> Combination:
    """Return the combination that `text` declares.

    Args:
        text: `a -> b`, `a, b -> c`, `a <-> b` or `onehot(a, b, c)`. A name may be in backticks.
        schema: The columns of `matrix`.
        matrix: The rows, (N, D), that give the allowed tuples. About 1% may be typing errors.
    """
    with prefix_errors(f"`constraint` {text!r}"):
        form, names = _split_text(text)
        columns = [schema.get_column_index(name) for name in names]
        if len(columns) < 2 or len(set(columns)) < len(columns):
            raise PartitaError(f"Expected 2 or more distinct columns; got {names}.")
        if form == "one-hot":
            return _declare_one_hot(schema, matrix, columns)
        combination = _declare_dependency(schema, matrix, columns)
        if form == "bijection":
            inverse = _declare_dependency(schema, matrix, columns[::-1])
            inverse_pairs = {(first, second) for second, first in inverse.allowed}
            allowed = [pair for pair in combination.allowed if tuple(pair) in inverse_pairs]
            return Combination(columns, combination.values, allowed, "bijection")
        return combination


def _split_text(text: str) -> tuple[str, list[str]]:
    """Return the form of `text` and its column names."""
    for form, pattern in _PATTERNS.items():
        if match := pattern.fullmatch(text.strip()):
            names = re.findall(_NAME, ",".join(match.groups()))
            return form, [name.strip().strip("`") for name in names]
    raise PartitaError("Expected `a -> b`, `a, b -> c`, `a <-> b` or `onehot(a, b, c)`.")


def _declare_one_hot(schema: Schema, matrix: FloatArray, columns: list[int]) -> Combination:
    hot_values = {1}
    for index in columns:
        column = schema.modeled_columns[index]
        if (levels := get_levels(column)) is None:
            raise PartitaError(
                f"Column {column.name!r} must have the values 0 and 1, or 2 categories."
            )
        if isinstance(levels[0], str):
            hot_values.add(0)
    combination = min(
        (build_one_hot(matrix, columns, value) for value in sorted(hot_values, reverse=True)),
        key=lambda candidate: candidate.find_violations(matrix).sum(),
    )
    _reject_contradiction(combination.find_violations(matrix))
    return combination


def _declare_dependency(schema: Schema, matrix: FloatArray, columns: list[int]) -> Combination:
    """Return the dependency of the last of `columns` on the others.

    It allows the tuples of keys that occur in `matrix`, and those with a rare or missing key.
    """
    cells = matrix[:, columns]
    # Two rare categories share the value −1, but are different keys.
    is_rare_key = (cells[:, :-1] < 0) & (np.array(columns[:-1]) >= len(schema.numbers))
    cells[is_rare_key.any(1)] = np.nan
    _reject_contradiction(_find_minority_rows(cells))
    encoded = [ColumnStates.encode(schema, matrix, index) for index in columns]
    for column in encoded:
        if not (column.is_discrete and len(column.values)):
            raise PartitaError(
                f"Most rows of column {schema.modeled_columns[column.index].name!r} must have a "
                f"value that occurs in at least {MIN_VALUE_COUNT} rows."
            )
    *keys, dependent = encoded
    key_shape = [len(key.counts) for key in keys]
    shape = (np.prod(key_shape, dtype=object), len(dependent.counts))
    if shape[0] * shape[1] > MAX_CELL_COUNT:
        raise PartitaError(
            f"The columns must have at most {MAX_CELL_COUNT:,} tuples of values; "
            f"got {shape[0] * shape[1]:,}."
        )

    key_states = np.ravel_multi_index([key.states for key in keys], key_shape)
    counts = count_pairs(key_states, dependent.states, shape)
    mask = np.ones(shape, bool)
    mask[:, :MISSING] = select_dependent_states(counts[:, :MISSING])
    mask[~counts.any(1)] = False
    mask = mask.reshape(*key_shape, -1)
    for axis, key in enumerate(keys):
        mask.swapaxes(0, axis)[len(key.values) :] = True
    values = [column.values.tolist() for column in encoded]
    return Combination(columns, values, np.argwhere(mask).tolist(), "dependency")


def _find_minority_rows(cells: FloatArray) -> BoolArray:
    """Return the rows of `cells`, (N, K), whose last cell is not the mode given the other cells."""
    rows = np.flatnonzero(~np.isnan(cells).any(1))
    codes: IntArray = np.column_stack(
        [np.unique(column, return_inverse=True)[1] for column in cells[rows].T]
    )
    keys = factorize_tuples(codes[:, :-1])
    tuples = factorize_tuples(codes)
    order = np.argsort(-np.bincount(tuples)[tuples], kind="stable")
    modes = tuples[order[np.unique(keys[order], return_index=True)[1]]]
    is_minority = np.zeros(len(cells), bool)
    is_minority[rows] = tuples != modes[keys]
    return is_minority


def _reject_contradiction(is_violation: BoolArray) -> None:
    if is_violation.sum() > compute_error_limit(len(is_violation)):
        raise PartitaError(
            f"The data contradicts it in {is_violation.mean():.1%} of rows, first in row "
            f"{is_violation.argmax() + 1}. Correct the data or remove the constraint."
        )
