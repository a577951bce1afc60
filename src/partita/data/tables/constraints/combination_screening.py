"""A cheap search, on a sample of rows, for the pairs of columns that may have a rule."""

import numpy as np

from partita.data.columns.base import FloatArray, IntArray
from partita.data.tables.constraints.combination_states import ColumnStates, count_pairs
from partita.data.tables.constraints.combinations import MISSING, OTHER

_SAMPLE_SIZE = 10_000
# The states of a column in the sample: its most frequent values, any other, and missing.
_STATE_COUNT = 16
_NEIGHBOR_COUNT = 2000
# A pair of states is nearly empty below this share of its row count under independence.
_MAX_EMPTY_LIFT = 0.1


def score_pairs(columns: list[ColumnStates]) -> FloatArray:
    """Return a symmetric score, (D, D), that is about standard normal for independent columns."""
    scores = np.maximum(_score_empty_cells(columns), _score_agreement(columns))
    return np.maximum(scores, scores.T)


def _score_empty_cells(columns: list[ColumnStates]) -> FloatArray:
    """Score the probability of the nearly empty cells of each contingency table."""
    rows = _sample_indices(len(columns[0].states), _SAMPLE_SIZE)
    states = np.array([_merge_states(column)[column.states[rows]] for column in columns])
    shape = (_STATE_COUNT, _STATE_COUNT)
    scores = np.zeros((len(columns), len(columns)))
    for index in range(1, len(columns)):
        counts = np.array([count_pairs(states[index], other, shape) for other in states[:index]])
        expected = counts.sum(2, keepdims=True) * counts.sum(1, keepdims=True) / len(rows)
        # A Poisson count of mean m is 0 with probability exp(−m).
        chance = expected * np.exp(-expected)
        excess = np.where(counts <= _MAX_EMPTY_LIFT * expected, expected, 0) - chance
        scores[index, :index] = excess.sum((1, 2)) / np.sqrt((expected * chance).sum((1, 2)) + 1)
    return scores


def _score_agreement(columns: list[ColumnStates]) -> FloatArray:
    """Score how often two rows with the same key agree in each other column.

    This covers the keys that have too many values for `_score_empty_cells`.
    """
    shares = [column.counts / len(column.states) for column in columns]
    chance = np.array([share @ share for share in shares])
    # Row-major, so that the cells of a row are read together.
    states = np.ascontiguousarray(np.array([column.states for column in columns], np.int32).T)
    scores = np.zeros((len(columns), len(columns)))
    for index, key in enumerate(columns):
        if not key.is_key or len(key.counts) <= _STATE_COUNT:
            continue
        # NumPy has a radix sort for 16 bits or fewer.
        order = key.states.astype(np.min_scalar_type(len(key.counts))).argsort(kind="stable")
        sorted_states = key.states[order[: key.counts[:OTHER].sum()]]
        starts = np.flatnonzero(sorted_states[:-1] == sorted_states[1:])
        starts = starts[_sample_indices(len(starts), _NEIGHBOR_COUNT)]
        match_counts = (states[order[starts]] == states[order[starts + 1]]).sum(0)
        mean = len(starts) * chance
        scores[index] = (match_counts - mean) / np.sqrt(mean * (1 - chance) + 1)
    return scores


def _merge_states(column: ColumnStates) -> IntArray:
    """Return the map, (K + 2,), from the states of `column` to `_STATE_COUNT` states."""
    ranks = np.argsort(-column.counts[:OTHER], kind="stable").argsort()
    return np.append(
        ranks.clip(max=_STATE_COUNT + OTHER), _STATE_COUNT + np.array([OTHER, MISSING])
    )


def _sample_indices(count: int, max_count: int) -> IntArray:
    """Return at most `max_count` sorted indices below `count`, the same in every run."""
    return np.sort(np.random.default_rng(0).choice(count, min(count, max_count), replace=False))
