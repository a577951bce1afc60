"""The features that boosted trees see of a table: its columns, and values derived from them."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from partita.data.columns.base import SECONDS_PER_DAY, SECONDS_PER_HOUR, FloatArray
from partita.data.columns.date import Date
from partita.data.tables.constraints.base import BaseConstraint
from partita.data.tables.schema import Schema

MAX_COLUMN_COUNT = 500

# Replaces a missing cell, and is below every value.
_MISSING_SENTINEL = -1e30
_BIN_COUNT = 63
# A categorical feature has at most `_BIN_COUNT` values, of which one stands for all the others.
_VALUES_PER_FEATURE = _BIN_COUNT - 1
# Values beyond these features have too few rows in a fold for a tree to split on them.
_MAX_FEATURES_PER_CATEGORY = 8
_MAX_DATE_PAIR_COUNT = 50
_DAYS_PER_WEEK = 7


class TreeFeatures(NamedTuple):
    """`matrices` are (Nᵢ, F), and `is_categorical` is (F,)."""

    matrices: list[FloatArray]
    is_categorical: np.ndarray

    def get_tree_options(self, row_count: int) -> dict[str, Any]:
        """Return the arguments of scikit-learn's histogram gradient boosting for `row_count`."""
        return {
            "max_iter": 60,
            "max_leaf_nodes": 15,
            "max_bins": _BIN_COUNT,
            "min_samples_leaf": int(np.clip(row_count // 5, 1, 20)),
            "categorical_features": self.is_categorical if self.is_categorical.any() else None,
        }


def select_dense_columns(shares: FloatArray, schema: Schema, max_count: int) -> np.ndarray:
    """Return the ascending indices of the categories, and of the numbers with the fewest zeros.

    In a very wide table, these hold nearly all of the information.
    """
    zero_counts = (shares == 0).sum(0)
    zero_counts[len(schema.numbers) : len(schema.modeled_columns)] = -1
    return np.sort(np.argsort(zero_counts, kind="stable")[:max_count])


def extract_columns(
    matrices: Sequence[FloatArray], schema: Schema
) -> tuple[list[FloatArray], np.ndarray]:
    """Return the first matrix's dense columns of each, as finite shares, and their indices."""
    columns = select_dense_columns(schema.compute_shares(matrices[0]), schema, MAX_COLUMN_COUNT)
    return [_fill_missing(schema.compute_shares(rows)[:, columns]) for rows in matrices], columns


def extract_tree_features(
    matrices: Sequence[FloatArray], schema: Schema, constraints: Sequence[BaseConstraint] = ()
) -> TreeFeatures:
    """Encode `matrices` of `schema` alike. No feature depends on which matrix a row is in.

    Only `constraints` between numbers give a feature. One on categories lists the real rows'
    combinations, so its flag would separate other real rows from them too.
    """
    shares, columns = extract_columns(matrices, schema)
    numeric: list[np.ndarray] = []
    categorical: list[np.ndarray] = []
    dates: list[FloatArray] = []
    for index, values in zip(columns, np.vstack(shares).T, strict=True):
        if len(schema.numbers) <= index < len(schema.modeled_columns):
            frequencies, codes = _encode_category(values)
            numeric += frequencies
            categorical += codes
            continue
        numeric.append(values)
        if index < len(schema.numbers) and isinstance(date := schema.numbers[index], Date):
            dates.append(convert_to_seconds(np.concatenate([m[:, index] for m in matrices]), date))

    derived: list[np.ndarray] = [*map(_fill_missing, _derive_date_features(dates))]
    for constraint in constraints:
        if max(constraint.column_indices) < len(schema.numbers):
            derived.append(np.concatenate([constraint.find_violations(m) for m in matrices]))
    numeric += [values for values in derived if (values != values[0]).any()]

    features = np.column_stack([*numeric, *categorical]).astype(float)
    boundaries = np.cumsum([len(matrix) for matrix in matrices[:-1]])
    is_categorical = np.arange(features.shape[1]) >= len(numeric)
    return TreeFeatures(np.split(features, boundaries), is_categorical)


def convert_to_seconds(values: FloatArray, column: Date) -> FloatArray:
    """Return the parsed `values` of `column` as seconds since 1970."""
    return values * SECONDS_PER_DAY if column.unit == "D" else values


def rank_by_frequency(values: FloatArray) -> tuple[FloatArray, np.ndarray]:
    """Return the distinct `values`, most frequent first, and the index of each value among them."""
    distinct, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    order = np.argsort(-counts, kind="stable")
    return distinct[order], np.argsort(order)[inverse]


def _encode_category(values: FloatArray) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return the numeric and the categorical features of one category, each (N,).

    A category with many values is divided among several features, and also gives each value's
    frequency, which exposes the values that are missing or overrepresented in its long tail.
    """
    distinct, ranks = rank_by_frequency(values)
    if len(distinct) <= 2:  # a numeric split is equivalent, and faster
        return [ranks], []
    if len(distinct) <= _BIN_COUNT:
        return [], [ranks]
    groups, codes = np.divmod(ranks, _VALUES_PER_FEATURE)
    group_count = min(groups.max() + 1, _MAX_FEATURES_PER_CATEGORY)
    features = [np.where(groups == i, codes, _VALUES_PER_FEATURE) for i in range(group_count)]
    return [np.bincount(ranks)[ranks]], features


def _derive_date_features(dates: Sequence[FloatArray]) -> Iterator[FloatArray]:
    """Yield each date's weekday, time of day and time past the hour, and the gaps between dates."""
    for seconds in dates:
        yield seconds // SECONDS_PER_DAY % _DAYS_PER_WEEK
        yield seconds % SECONDS_PER_DAY
        yield seconds % SECONDS_PER_HOUR
    # Adjacent columns are the most likely to be related.
    pairs = sorted(combinations(range(len(dates)), 2), key=lambda pair: pair[1] - pair[0])
    for first, second in pairs[:_MAX_DATE_PAIR_COUNT]:
        yield dates[second] - dates[first]


def _fill_missing(values: FloatArray) -> FloatArray:
    return np.nan_to_num(values, nan=_MISSING_SENTINEL)
