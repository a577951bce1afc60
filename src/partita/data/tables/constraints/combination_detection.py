"""Detection of the combinations that hold in a table."""

from collections.abc import Iterator, Set
from itertools import pairwise

import numpy as np
from scipy.sparse import csr_array

from partita.data.columns.base import FloatArray
from partita.data.tables.constraints.combination_one_hot import detect_one_hot_sets, get_levels
from partita.data.tables.constraints.combination_rules import PairRule, detect_pair_rule
from partita.data.tables.constraints.combination_screening import score_pairs
from partita.data.tables.constraints.combination_states import (
    MAX_CELL_COUNT,
    ColumnStates,
    build_pair,
)
from partita.data.tables.constraints.combinations import Combination
from partita.data.tables.schema import Schema

# In a wider table, such as one of counts, only the categories are examined.
_MAX_NUMBER_COUNT = 1000
# These bound the cost: the columns that are screened, and the pairs that are tested on all rows.
_MAX_COLUMN_COUNT = 200
_MAX_PAIR_COUNT = 300
# A larger contingency table is slow to test, so its pair needs a screening score above chance.
_MAX_CHEAP_CELL_COUNT = 10_000
_MIN_SCORE = 5
# Two columns with this many common associates resemble the items of a questionnaire, of which some
# pair has empty cells by chance.
_MIN_CLUSTER_SIZE = 3
# The share of new rows that all rules together may reject, apart from typing errors.
_MAX_TOTAL_RISK = 0.0025

# For each column and each of its neighbours, the allowed pairs of states that can be sampled.
type _Graph = dict[int, dict[int, csr_array]]


def detect_combinations(
    schema: Schema, matrix: FloatArray, presence_only: Set[int]
) -> list[Combination]:
    """Return the one-hot sets of a table, and the rules between two of its columns.

    Args:
        schema: The columns of `matrix`.
        matrix: The rows, (N, D).
        presence_only: The columns of which a rule may use only whether a cell is missing. The
            parts of a composition are skipped, unless they are all 0 or 1 and so may be one-hot.
    """
    flag_parts: list[int] = []
    for composition in schema.compositions:
        if all(map(get_levels, schema.numbers[composition.columns])):
            flag_parts += range(composition.start, composition.stop)
    numbers = schema.standalone_indices
    if len(numbers) > _MAX_NUMBER_COUNT:
        numbers = []
    categories = list(range(len(schema.numbers), matrix.shape[1]))

    flags = sorted({*flag_parts, *numbers, *categories} - presence_only)
    one_hot_sets = detect_one_hot_sets(schema, matrix, flags)
    # The label is the last category, so it is always among the columns.
    indices = sorted([*categories[::-1], *numbers][:_MAX_COLUMN_COUNT])
    columns = [ColumnStates.encode(schema, matrix, i, i in presence_only) for i in indices]
    columns = [column for column in columns if np.count_nonzero(column.counts) > 1]
    rules = _select_rules(list(_detect_pair_rules(columns, one_hot_sets)))
    pairs = [build_pair(rule.first, rule.second, rule.mask, rule.form) for rule in rules]
    return one_hot_sets + pairs


def _detect_pair_rules(
    columns: list[ColumnStates], one_hot_sets: list[Combination]
) -> Iterator[PairRule]:
    """Test the most promising pairs of `columns` that are not within one of `one_hot_sets`."""
    is_candidate = np.triu(np.ones((len(columns), len(columns)), bool), 1)
    for combination in one_hot_sets:
        is_member = np.isin([column.index for column in columns], combination.columns)
        is_candidate &= ~np.outer(is_member, is_member)
    pairs = np.argwhere(is_candidate)
    pair_count = len(pairs)
    if not pair_count:
        return
    score_matrix = score_pairs(columns)
    scores = score_matrix[is_candidate]
    is_associated = score_matrix >= _MIN_SCORE
    np.fill_diagonal(is_associated, False)
    remaining_cell_count = 2 * MAX_CELL_COUNT
    for pair_index in np.argsort(-scores, kind="stable")[:_MAX_PAIR_COUNT]:
        first, second = (columns[index] for index in pairs[pair_index])
        cell_count = len(first.counts) * len(second.counts)
        if cell_count > _MAX_CHEAP_CELL_COUNT and scores[pair_index] < _MIN_SCORE:
            continue
        if cell_count <= min(remaining_cell_count, MAX_CELL_COUNT):
            remaining_cell_count -= cell_count
            is_clustered = is_associated[pairs[pair_index]].all(0).sum() >= _MIN_CLUSTER_SIZE
            if rule := detect_pair_rule(first, second, pair_count, is_clustered):
                yield rule


def _select_rules(rules: list[PairRule]) -> list[PairRule]:
    """Drop the rules that others imply, and the weakest of those that exceed the total risk.

    A many-to-many relation is also dropped if it closes a cycle, on which arc consistency does not
    guarantee a solution.
    """
    selected = []
    graph: _Graph = {}
    total_risk = 0.0
    for rule in sorted(rules, key=_rank_rule):
        first, second = rule.first.index, rule.second.index
        mask = csr_array(rule.mask & np.outer(rule.first.is_sampled, rule.second.is_sampled))
        path = _find_path(graph, first, second)
        if path and (rule.form == "pairs" or _is_implied(graph, path, mask)):
            continue
        if total_risk + rule.risk <= _MAX_TOTAL_RISK:
            total_risk += rule.risk
            selected.append(rule)
            graph.setdefault(first, {})[second] = mask
            graph.setdefault(second, {})[first] = mask.T.tocsr()
    return selected


def _rank_rule(rule: PairRule) -> tuple[float, ...]:
    """Order the rules so that those that imply others come first, as the links of a chain do."""
    if rule.form in ("bijection", "dependency"):
        return 0, len(rule.first.values), -len(rule.second.values)
    return 1, rule.risk / max(rule.strength, 1e-12), -rule.strength


def _find_path(graph: _Graph, start: int, stop: int) -> list[int] | None:
    """Return a shortest path of columns from `start` to `stop`, if there is one."""
    paths = {start: [start]}
    queue = [start]
    for column in queue:
        for neighbor in sorted(graph.get(column, {}).keys() - paths.keys()):
            paths[neighbor] = [*paths[column], neighbor]
            queue.append(neighbor)
    return paths.get(stop)


def _is_implied(graph: _Graph, path: list[int], mask: csr_array) -> bool:
    """Test whether the rules along `path` allow only pairs of its ends that `mask` allows."""
    reachable, *links = (graph[first][second] for first, second in pairwise(path))
    for link in links:
        reachable = reachable @ link
    return not (reachable > mask).nnz
