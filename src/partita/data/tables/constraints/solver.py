"""Moves the free cells of rows until every relation holds."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from partita.data.columns.base import FloatArray
from partita.data.tables.constraints.arithmetic import Product
from partita.data.tables.constraints.base import BoolArray
from partita.data.tables.constraints.domains import Domains
from partita.data.tables.constraints.relations import Interval, Relation

# Bounds on a cycle of relations can shrink by one step for ever, so the visits are capped.
_MAX_VISITS_PER_RELATION = 8


class Bounds:
    """The interval of each cell that the relations still allow, found by propagation.

    An interval never becomes empty: where the relations leave no value, it shrinks to the nearest.

    Attributes:
        intervals: For each column, (2, N). Both ends are NaN for a missing cell.
        conflicts: For each relation, the mask, (N,), of the rows in which it left no value.
    """

    def __init__(
        self,
        relations: Sequence[Relation],
        domains: Domains,
        matrix: FloatArray,
        is_fixed: BoolArray,
    ) -> None:
        """Start from the cells of `matrix`, (N, D), in `is_fixed`, and the others' ranges."""
        self._relations = relations
        self._domains = domains
        self.conflicts = [np.zeros(len(matrix), bool) for _ in relations]
        self.intervals: dict[int, Interval] = {}
        self._relation_indices: dict[int, list[int]] = {}
        for index, relation in enumerate(relations):
            for column in relation.column_indices:
                self._relation_indices.setdefault(column, []).append(index)
        # A target follows its inputs, even out of its range.
        targets = {relation.target for relation in relations if not relation.is_repair}
        for column in self._relation_indices:
            domain = domains[column]
            ends = (-np.inf, np.inf) if column in targets else (domain.low, domain.high)
            free_interval = np.array(ends)[:, None]
            self.intervals[column] = np.where(is_fixed[:, column], matrix[:, column], free_interval)
        self._propagate_bounds(range(len(relations)))

    def assign_column(self, column: int, proposals: FloatArray) -> FloatArray:
        """Fix `column` at the allowed values nearest to `proposals`, (N,), and return them."""
        low, high = self.intervals[column]
        domain = self._domains[column]
        values = domain.grid.snap_values(proposals, low, high)
        off_grid_values = domain.precision_grid.snap_values(proposals, low, high)
        values = np.where(low < high, np.where(values < low, off_grid_values, values), low)
        self.intervals[column] = np.stack([values, values])
        self._propagate_bounds(self._relation_indices[column])
        return values

    def _propagate_bounds(self, relation_indices: Sequence[int]) -> None:
        queue = deque(relation_indices)
        for _ in range(_MAX_VISITS_PER_RELATION * len(self._relations)):
            if not queue:
                return
            index = queue.popleft()
            columns = self._relations[index].column_indices
            bounds = self._relations[index].bound_columns([self.intervals[c] for c in columns])
            for column, bound in zip(columns, bounds, strict=True):
                if self._narrow_interval(column, bound, self.conflicts[index]):
                    neighbors = self._relation_indices[column]
                    queue.extend([i for i in neighbors if i != index and i not in queue])

    def _narrow_interval(self, column: int, bound: Interval, conflicts: BoolArray) -> bool:
        """Intersect the interval of `column` with `bound`, and return whether it changed."""
        low, high = interval = self.intervals[column]
        conflicts |= (bound[0] > high) | (bound[1] < low)
        if not ((low < high) & ((bound[0] > low) | (bound[1] < high))).any():
            return False
        grid = self._domains[column].precision_grid
        first = grid.compute_values(grid.compute_ceiling_indices(bound[0]))
        last = grid.compute_values(grid.compute_floor_indices(bound[1]))
        new_low = np.minimum(np.fmax(low, first), high)
        new_high = np.maximum(np.fmin(high, last), new_low)
        self.intervals[column] = np.stack([new_low, new_high])
        return not np.array_equal(self.intervals[column], interval, equal_nan=True)


def solve_relations(
    relations: Sequence[Relation],
    domains: Domains,
    proposal: FloatArray,
    transformed: FloatArray,
    is_observed: BoolArray,
) -> FloatArray:
    """Return rows near `proposal` that satisfy `relations`, as far as the `domains` allow.

    Args:
        relations: In topological order.
        domains: Those of every involved column.
        proposal: The rows, (N, D). An unobserved target's value is not used.
        transformed: The residuals, in the columns of their targets, (N, D).
        is_observed: The cells of `proposal` that must not change, (N, D).
    """
    matrix = proposal.copy(order="F")
    transforms = [relation for relation in relations if not relation.is_repair]
    is_fixed = is_observed | np.isnan(matrix)
    is_fixed[:, [column for column, domain in domains.items() if domain.is_part]] = True
    _compute_free_targets(transforms, domains, matrix, transformed, is_fixed)
    for relation in transforms:
        # A difference must not make a column negative that never is: its inputs move instead.
        low = domains[relation.target].low
        if relation.is_exact and low >= 0:
            rows = (matrix[:, relation.target] < 0) & ~is_fixed[:, relation.target]
            matrix[rows, relation.target] = low
            is_fixed[rows, relation.target] = True
    if any(is_fixed[:, relation.target].any() for relation in transforms):
        _adjust_free_inputs(transforms, domains, matrix, transformed, is_fixed)
        _compute_free_targets(transforms, domains, matrix, transformed, is_fixed)
    rows = count_violations(relations, matrix) > 0
    if rows.any():
        matrix[rows] = _repair_rows(
            relations, domains, matrix[rows], transformed[rows], is_fixed[rows]
        )
    return matrix


def count_violations(relations: Sequence[Relation], matrix: FloatArray) -> FloatArray:
    """Return the number of `relations` that each row of `matrix` violates, (N,)."""
    counts = np.zeros(len(matrix))
    for relation in relations:
        counts += relation.find_violations(matrix)
    return counts


def fill_determined_cells(
    relations: Sequence[Relation], domains: Domains, observed: FloatArray
) -> FloatArray:
    """Return `observed`, (N, D), with each NaN that the exact `relations` determine filled in."""
    matrix = observed.copy()
    equations = [relation for relation in relations if relation.is_exact]
    for _ in equations:
        unknown_count = np.isnan(matrix).sum()
        for relation in equations:
            columns = relation.column_indices
            points = [np.tile(matrix[:, column], (2, 1)) for column in columns]
            for column, bound in zip(columns, relation.bound_columns(points), strict=True):
                values = domains[column].precision_grid.snap_values(bound.mean(0))
                np.copyto(matrix[:, column], values, where=np.isnan(matrix[:, column]))
        if np.isnan(matrix).sum() == unknown_count:
            break
    return matrix


def _compute_free_targets(
    transforms: Sequence[Relation],
    domains: Domains,
    matrix: FloatArray,
    transformed: FloatArray,
    is_fixed: BoolArray,
) -> None:
    for relation in transforms:
        targets = relation.compute_targets(matrix, transformed[:, relation.target], domains)
        np.copyto(matrix[:, relation.target], targets, where=~is_fixed[:, relation.target])


def _adjust_free_inputs(
    transforms: Sequence[Relation],
    domains: Domains,
    matrix: FloatArray,
    transformed: FloatArray,
    is_fixed: BoolArray,
) -> None:
    """Move the inputs of each fixed target, then their inputs, keeping the sampled residuals."""
    is_fixed = is_fixed.copy()
    for relation in reversed(transforms):
        rows = is_fixed[:, relation.target] & ~np.isnan(relation.compute_slack(matrix))
        rows &= ~is_fixed[:, relation.inputs].all(1)
        cells = np.ix_(rows, relation.inputs)
        residuals = np.nan_to_num(transformed[rows, relation.target])
        output = relation.compute_required_output(matrix[rows], residuals)
        matrix[cells] = relation.adjust_inputs(matrix[cells], ~is_fixed[cells], output, domains)
        is_fixed[cells] = True


def _repair_rows(
    relations: Sequence[Relation],
    domains: Domains,
    matrix: FloatArray,
    transformed: FloatArray,
    is_fixed: BoolArray,
) -> FloatArray:
    """Assign one column at a time, within the bounds that those before it leave."""
    bounds = Bounds(relations, domains, matrix, is_fixed)
    transforms = {relation.target: relation for relation in relations if not relation.is_repair}
    # Factors come first, as a sum can absorb any remainder and a product cannot.
    factors = {column for r in relations if isinstance(r, Product) for column in r.inputs}
    roots = [column for column in bounds.intervals if column not in transforms]
    roots.sort(key=lambda column: (column not in factors, domains[column].assignment_key))
    for column in roots:
        matrix[:, column] = bounds.assign_column(column, matrix[:, column])
    for column, relation in transforms.items():
        targets = relation.compute_targets(matrix, transformed[:, column], domains)
        matrix[:, column] = bounds.assign_column(column, targets)
    return matrix
