"""Columns that state the sum of many others, which is too many for the search for relations."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from partita.data.columns.base import FloatArray, NumericColumn

_TOTAL_NAME = re.compile(r".*(total|sum|depth|reads|size|nseqs).*", re.IGNORECASE)
_MIN_TERM_COUNT = 3
_MAX_ERROR_RATE = 0.01
# Tools write six significant digits or more.
_RELATIVE_TOLERANCE = 1e-5


def find_stated_sums(values: FloatArray, numbers: Sequence[NumericColumn]) -> dict[int, list[int]]:
    """Return the indices of the terms of each column of `values`, (N, D), that is their sum.

    In HUMAnN's tables, `PATHWAY` may be the sum of each `PATHWAY|TAXON`.
    """
    indices = {str(number.name): index for index, number in enumerate(numbers)}
    strata = defaultdict(list)
    for name, index in indices.items():
        parent, separator, _ = name.rpartition("|")
        if separator and parent in indices:
            strata[indices[parent]].append(index)
    steps = 10.0 ** -np.array([number.decimals for number in numbers])
    sums = {}
    for target, terms in strata.items():
        errors = np.abs(values[:, terms].sum(1) - values[:, target])
        tolerance = steps[[target, *terms]].sum() / 2 + _RELATIVE_TOLERANCE * values[:, target]
        if np.mean(errors > tolerance) <= _MAX_ERROR_RATE:
            sums[target] = terms
    # A pathway's abundance is not in general the sum of its strata, though a few are by chance.
    if 2 * len(sums) <= len(strata):
        sums = {}
    for name, index in indices.items():
        if not strata and _TOTAL_NAME.fullmatch(name) and steps[index] == 1:
            terms = _find_count_terms(values, index, np.flatnonzero(steps == 1))
            if terms:
                sums[index] = terms
    return sums


def _find_count_terms(values: FloatArray, target: int, columns: np.ndarray) -> list[int]:
    """Return the run of the integer `columns` whose sum is the column `target`, or no column."""
    columns = columns[columns != target]
    rows = values[values[:, target] > 0]
    if len(np.unique(rows[:, target])) < _MIN_TERM_COUNT:
        return []
    # A random projection of the rows turns the comparison of columns into one of integers.
    weights = np.random.default_rng(0).integers(1, 2**16, len(rows))
    hashes = weights @ np.nan_to_num(rows).clip(-(2**31), 2**31).astype(np.int64)
    prefixes = np.r_[0, hashes[columns].cumsum()].tolist()
    stops = {prefix: stop for stop, prefix in enumerate(prefixes)}
    for start, prefix in enumerate(prefixes):
        if (stop := stops.get(prefix + int(hashes[target]), 0)) >= start + _MIN_TERM_COUNT:
            return columns[start:stop].tolist()
    return []
