"""Distances between the distributions of each column, and of each pair of columns, in [0, 1]."""

from itertools import combinations

import numpy as np

from partita.data.columns.base import FloatArray
from partita.data.tables.schema import Schema
from partita.evaluation.base import Scores
from partita.evaluation.table_features import (
    MAX_COLUMN_COUNT,
    rank_by_frequency,
    select_dense_columns,
)

_MAX_PAIRED_COLUMN_COUNT = 100
_MAX_PAIRED_ROW_COUNT = 5000
# More bins would give a contingency table so many cells that its sampling error dominates.
_VALUE_BIN_COUNT = 8
# The two further bins hold a category's other values, and missing cells.
_OTHER_BIN = _VALUE_BIN_COUNT
_MISSING_BIN = _VALUE_BIN_COUNT + 1
_BIN_COUNT = _VALUE_BIN_COUNT + 2
_LISTED_PAIR_COUNT = 20


def compute_distance_scores(real: FloatArray, synthetic: FloatArray, schema: Schema) -> Scores:
    """Return the mean distances, with those of each column and of the worst pairs, worst first."""
    names = schema.modeled_names
    real, synthetic = schema.compute_shares(real), schema.compute_shares(synthetic)
    by_column = compute_column_distances(real, synthetic, schema)
    scores: Scores = {
        "column_distance": float(np.mean([*by_column.values()])),
        "by_column": {names[index]: distance for index, distance in by_column.items()},
    }
    if by_pair := compute_pair_distances(real, synthetic, schema):
        scores["pair_distance"] = float(np.mean([*by_pair.values()]))
        scores["worst_pairs"] = [
            [names[first], names[second], distance]
            for (first, second), distance in [*by_pair.items()][:_LISTED_PAIR_COUNT]
        ]
    return scores


def compute_column_distances(
    real: FloatArray, other: FloatArray, schema: Schema
) -> dict[int, float]:
    """Return the distances between two results of `compute_shares` by column index, worst first.

    A number has the Kolmogorov–Smirnov distance, and a category the total variation distance.
    """
    distances = {}
    for index in _select_columns(real, schema, MAX_COLUMN_COUNT):
        is_number = index < len(schema.numbers)
        compute_distance = compute_ks_distance if is_number else _compute_total_variation
        distances[index] = compute_distance(real[:, index], other[:, index])
    return _sort_descending(distances)


def compute_pair_distances(
    real: FloatArray, other: FloatArray, schema: Schema
) -> dict[tuple[int, int], float]:
    """Return the total variation between the contingency tables of each pair, worst first.

    `real` and `other` are results of `compute_shares`. A number is binned at the real quantiles,
    and a category by its most frequent real values.
    """
    columns = _select_columns(real, schema, _MAX_PAIRED_COLUMN_COUNT)
    generator = np.random.default_rng(0)
    real, other = (
        generator.permutation(rows[:, columns])[:_MAX_PAIRED_ROW_COUNT] for rows in (real, other)
    )
    bins = [
        _assign_bins(reference, np.r_[reference, values], index < len(schema.numbers))
        for index, reference, values in zip(columns, real.T, other.T, strict=True)
    ]
    cell_count = _BIN_COUNT**2
    # The rows of `other` are counted in a second contingency table.
    offsets = np.repeat([0, cell_count], [len(real), len(other)])
    distances = {}
    for first, second in combinations(range(len(columns)), 2):
        counts = np.bincount(
            offsets + bins[first] * _BIN_COUNT + bins[second], None, 2 * cell_count
        )
        differences = counts[:cell_count] / len(real) - counts[cell_count:] / len(other)
        distances[columns[first], columns[second]] = float(np.abs(differences).sum() / 2)
    return _sort_descending(distances)


def compute_ks_distance(real: FloatArray, other: FloatArray) -> float:
    """Return the Kolmogorov–Smirnov distance. A missing cell counts as the lowest value."""
    return float(np.abs(_subtract_frequencies(real, other).cumsum()).max())


def _compute_total_variation(real: FloatArray, other: FloatArray) -> float:
    return float(np.abs(_subtract_frequencies(real, other)).sum() / 2)


def _subtract_frequencies(real: FloatArray, other: FloatArray) -> FloatArray:
    """Return the difference in the relative frequency of each distinct value, in value order."""
    values = np.nan_to_num(np.r_[real, other], nan=-np.inf)
    distinct, indices = np.unique(values, return_inverse=True)
    real_frequencies, other_frequencies = (
        np.bincount(chunk, minlength=len(distinct)) / len(chunk)
        for chunk in np.split(indices, [len(real)])
    )
    return real_frequencies - other_frequencies


def _assign_bins(reference: FloatArray, values: FloatArray, is_number: bool) -> np.ndarray:
    """Return the index of each of `values`, (N,), among bins that are fitted to `reference`."""
    reference = reference[~np.isnan(reference)]
    bins = np.full(len(values), _OTHER_BIN)
    if not is_number:
        for index, value in enumerate(rank_by_frequency(reference)[0][:_VALUE_BIN_COUNT]):
            bins[values == value] = index
    elif len(reference):
        edges = np.quantile(reference, np.arange(1, _VALUE_BIN_COUNT) / _VALUE_BIN_COUNT)
        # A value that spans several quantiles gets a bin of its own.
        sides = edges.searchsorted(values, "left") + edges.searchsorted(values, "right")
        bins = sides // 2
    return np.where(np.isnan(values), _MISSING_BIN, bins)


def _select_columns(shares: FloatArray, schema: Schema, max_count: int) -> list[int]:
    modeled = shares[:, : len(schema.modeled_columns)]
    return [int(index) for index in select_dense_columns(modeled, schema, max_count)]


def _sort_descending[Key](distances: dict[Key, float]) -> dict[Key, float]:
    return dict(sorted(distances.items(), key=lambda item: -item[1]))
