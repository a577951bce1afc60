"""Sets of two-valued columns of which at most one is hot in each row."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from partita.data.columns.base import CellValue, FloatArray, ModeledColumn, NumericColumn
from partita.data.columns.category import MIN_VALUE_COUNT, Category
from partita.data.tables.constraints.combination_states import (
    compute_error_limit,
    compute_evidence_threshold,
    compute_exclusion_evidence,
)
from partita.data.tables.constraints.combinations import Combination
from partita.data.tables.schema import Schema

# The search costs N·D² operations, so it skips a larger group of columns.
_MAX_COLUMN_COUNT = 500
# A member overlaps the others in at most this share of the rows that independence predicts.
_MAX_OVERLAP_RATIO = 0.25
# The same ratio for the whole set, in which typing errors average out.
_MAX_SET_OVERLAP_RATIO = 0.1
# The evidence, −log p, that a column belongs to a set with a dropped level, beyond log D.
_MIN_MEMBER_EVIDENCE = 5.0
# Rows with no hot column are a dropped level if they outnumber those with several by this factor.
_MIN_DROPPED_LEVEL_RATIO = 3


def get_levels(column: ModeledColumn) -> tuple[CellValue, ...] | None:
    """Return the cells that parse to 0 and 1, or None if the column can have any other value."""
    if isinstance(column, Category):
        return tuple(column.choices) if len(column.choices) == 2 else None
    if isinstance(column, NumericColumn) and not column.decimals:
        return (0, 1) if (column.low, column.high) == (0, 1) else None
    return None


def detect_one_hot_sets(
    schema: Schema, matrix: FloatArray, indices: Iterable[int]
) -> list[Combination]:
    """Return disjoint one-hot sets among the columns `indices` of `matrix`, (N, D)."""
    groups = defaultdict(list)
    for index in indices:
        if levels := get_levels(schema.modeled_columns[index]):
            groups[levels].append(index)

    combinations = []
    for levels, group in groups.items():
        if len(group) > _MAX_COLUMN_COUNT:
            continue
        # The order of two text values does not say which is hot.
        for hot_value in (1, 0) if isinstance(levels[0], str) else (1,):
            while found := _select_sets(matrix, group, hot_value):
                combinations += found
                used = {index for combination in found for index in combination.columns}
                group = [index for index in group if index not in used]
    return combinations


def build_one_hot(matrix: FloatArray, columns: Sequence[int], hot_value: int) -> Combination:
    """Return the one-hot set of `columns`, with a dropped level if `matrix`, (N, D), has one."""
    cells = matrix[:, columns]
    is_hot = cells == hot_value
    is_missing = np.isnan(cells)
    is_complete = ~is_missing.any(1)
    hot_counts = is_hot.sum(1)
    cold_row_count = (is_complete & (hot_counts == 0)).sum()
    multiple_row_count = (hot_counts > 1).sum()

    patterns = np.eye(len(columns), dtype=np.int64)
    if cold_row_count >= MIN_VALUE_COUNT and (
        cold_row_count > _MIN_DROPPED_LEVEL_RATIO * multiple_row_count
        or cold_row_count + multiple_row_count > compute_error_limit(len(cells))
    ):
        patterns = np.vstack([patterns, np.zeros(len(columns), np.int64)])
    incomplete_rows = ~is_complete & (hot_counts <= 1)
    incomplete_patterns = np.where(is_missing[incomplete_rows], 2, is_hot[incomplete_rows])
    patterns = np.vstack([patterns, np.unique(incomplete_patterns, axis=0)])

    # The cold value has the only state of its own, so a pattern is already a tuple of states.
    values = [[1.0 - hot_value] for _ in columns]
    return Combination(list(columns), values, patterns.tolist(), "one-hot")


def _select_sets(matrix: FloatArray, group: list[int], hot_value: int) -> list[Combination]:
    """Return the disjoint sets with the most evidence among the columns `group`."""
    is_hot = (matrix[:, group] == hot_value).astype(np.float32)
    overlaps = (is_hot.T @ is_hot).astype(float)
    candidates = _list_candidates(overlaps, len(matrix))
    evidence = {
        members: _compute_evidence(overlaps, members, len(matrix)) for members in candidates
    }

    combinations = []
    used: set[int] = set()
    for members in sorted(candidates, key=evidence.__getitem__, reverse=True):
        threshold = compute_evidence_threshold(1) + len(members) * np.log(len(group))
        if used.isdisjoint(members) and evidence[members] > threshold:
            combination = build_one_hot(matrix, [group[member] for member in members], hot_value)
            if combination.find_violations(matrix).sum() <= compute_error_limit(len(matrix)):
                combinations.append(combination)
                used.update(members)
    return combinations


def _list_candidates(overlaps: FloatArray, row_count: int) -> list[tuple[int, ...]]:
    """Extend each column to a set: by the most frequent columns, and by those that follow it."""
    counts = overlaps.diagonal()
    indices = np.arange(len(counts), dtype=float)
    candidates = set()
    for by_frequency in (True, False):
        visited: set[int] = set()
        for seed in range(len(counts)):
            if seed not in visited:
                priorities = counts if by_frequency else -((indices - seed) % len(counts))
                members = _extend_set(overlaps, seed, priorities, row_count)
                visited.update(members)
                candidates.add(_remove_chance_members(overlaps, members, row_count))
    return sorted(members for members in candidates if len(members) > 1)


def _extend_set(
    overlaps: FloatArray, seed: int, priorities: FloatArray, row_count: int
) -> list[int]:
    """Starting from `seed`, add the column of highest priority that excludes the members so far."""
    counts = overlaps.diagonal()
    members = [seed]
    set_overlaps = overlaps[seed].copy()
    while True:
        coverage = min(counts[members].sum() / row_count, 1)
        # A nearly complete set takes a column that removes more errors than it adds.
        is_eligible = set_overlaps < counts * max(_MAX_OVERLAP_RATIO * coverage, coverage - 0.5)
        if not is_eligible.any():
            return members
        members.append(int(np.where(is_eligible, priorities, -np.inf).argmax()))
        set_overlaps += overlaps[members[-1]]


def _remove_chance_members(
    overlaps: FloatArray, members: list[int], row_count: int
) -> tuple[int, ...]:
    """Remove the columns that are so rarely hot that they could miss the others by chance."""
    block = overlaps[np.ix_(members, members)]
    counts = block.diagonal()
    if counts.sum() >= row_count - compute_error_limit(row_count) and len(members) > 2:
        return tuple(sorted(members))
    evidence = _compute_member_evidence(
        block.sum(1) - counts, counts.sum() - counts, counts, row_count
    )
    is_kept = evidence > _MIN_MEMBER_EVIDENCE + np.log(len(overlaps))
    return tuple(sorted(np.array(members)[is_kept].tolist()))


def _compute_evidence(overlaps: FloatArray, members: tuple[int, ...], row_count: int) -> float:
    """Return −log p that each member overlaps the preceding ones so little by chance."""
    block = overlaps[np.ix_(members, members)]
    counts = block.diagonal()
    overlap_counts = np.tril(block, -1).sum(1)
    preceding_counts = counts.cumsum() - counts
    if overlap_counts.sum() > _MAX_SET_OVERLAP_RATIO * (counts @ preceding_counts) / row_count:
        return 0.0
    return float(
        _compute_member_evidence(overlap_counts, preceding_counts, counts, row_count).sum()
    )


def _compute_member_evidence(
    overlap_counts: FloatArray, other_counts: FloatArray, counts: FloatArray, row_count: int
) -> FloatArray:
    """Return the evidence that each column, hot in `counts` rows, excludes the other columns."""
    overlap_counts = np.minimum(overlap_counts, counts)
    # A sum over columns counts a row with a typing error twice, and can exceed the row count.
    other_counts = np.minimum(other_counts, row_count - counts + overlap_counts)
    return compute_exclusion_evidence(overlap_counts, other_counts, counts, row_count)
