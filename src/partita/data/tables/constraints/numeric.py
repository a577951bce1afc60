"""The numeric constraints of a table, as an invertible map of its matrix."""

from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
from msgspec.structs import replace

from partita.data.columns.base import FloatArray, compute_range
from partita.data.columns.number import Number
from partita.data.tables.constraints.arithmetic import Product, Sum
from partita.data.tables.constraints.base import BaseConstraint, BoolArray
from partita.data.tables.constraints.calendars import Calendar
from partita.data.tables.constraints.domains import Domain, Domains
from partita.data.tables.constraints.grid_detection import detect_grids
from partita.data.tables.constraints.grids import Grid
from partita.data.tables.constraints.relation_detection import RelationDetector
from partita.data.tables.constraints.relation_graph import RelationGraph
from partita.data.tables.constraints.relations import Relation
from partita.data.tables.constraints.solver import (
    Bounds,
    count_violations,
    fill_determined_cells,
    solve_relations,
)
from partita.data.tables.schema import Schema
from partita.settings import Record

type NumericConstraint = Grid | Calendar | Sum | Product


class NumericConstraints(Record, frozen=True):
    """The map between a schema's matrix and the transformed matrix, which the model learns.

    Both are (N, D). The transformed matrix has a residual in place of each target, and a slot
    index in place of each other date that has a calendar.

    Attributes:
        constraints: Grids and calendars, changes of variables in topological order, and repairs.
        domains: Those of the columns that the constraints involve.
    """

    constraints: list[NumericConstraint]
    domains: list[Domain] = []  # noqa: RUF012 (msgspec copies the default)

    @classmethod
    def detect(
        cls,
        schema: Schema,
        matrix: FloatArray,
        declared: Sequence[NumericConstraint],
        is_ignored: Callable[[BaseConstraint], bool],
    ) -> Self:
        """Detect the constraints of the schema's `matrix`, (N, D).

        Args:
            schema: The table's schema.
            matrix: The table's rows.
            declared: Results of `parse_numeric_constraint`, which take precedence.
            is_ignored: Whether to drop a detected constraint. No weaker one then replaces it.
        """
        grids = {grid.column: grid for grid in detect_grids(schema, matrix) if not is_ignored(grid)}
        grids |= {grid.column: grid for grid in declared if not isinstance(grid, Relation)}
        graph = RelationGraph(schema, matrix, grids)
        detector = RelationDetector(schema, matrix, grids, graph)
        detector.add_relations([c for c in declared if isinstance(c, Relation)])
        relations = [r for r in graph.relations if r in graph.declared or not is_ignored(r)]
        for relation in relations:
            # The inputs of an equation determine the values of its target.
            if relation.is_exact and grids.get(relation.target) not in declared:
                grids.pop(relation.target, None)
        constraints: list[NumericConstraint] = [*grids.values(), *relations]
        columns = sorted({column for c in constraints for column in c.column_indices})
        return cls(constraints, [Domain.create(schema, c, grids.get(c)) for c in columns])

    @property
    def transformed_columns(self) -> frozenset[int]:
        """The columns whose values `forward` replaces."""
        return frozenset(self._transforms) | frozenset(self._calendars)

    def remove_digit_limits(self, schema: Schema) -> Schema:
        """Rounding a cell to its column's significant digits would break a relation."""
        numbers = (
            schema.numbers[c] for relation in self._relations for c in relation.column_indices
        )
        return schema.replace_columns(
            replace(number, significant_digits=None)
            for number in numbers
            if isinstance(number, Number)
        )

    def transform_schema(self, schema: Schema, transformed_matrix: FloatArray) -> Schema:
        """Return the schema of `transformed_matrix`, (N, D), which `forward` returned."""
        transforms = self._transforms
        numbers = []
        for column in self.transformed_columns:
            name = schema.numbers[column].name
            decimals = transforms[column].residual_decimals if column in transforms else 0
            value_range = compute_range(transformed_matrix[:, column])
            numbers.append(Number(name, "float64", decimals, *value_range))
        return schema.replace_columns(numbers)

    def forward(self, matrix: FloatArray) -> FloatArray:
        """Transform `matrix`, (N, D), and clamp the rows that violate a constraint."""
        if not self.constraints:
            return matrix
        matrix = self._snap_to_grids(matrix)
        if repairs := [r for r in self._relations if r.is_repair]:
            is_observed = np.zeros(matrix.shape, bool)
            matrix = solve_relations(repairs, self._domains, matrix, matrix, is_observed)
        return self._change_variables(matrix)

    def forward_observed(self, observed: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Transform partial rows, (N, D), in which NaN is an unknown cell.

        Returns:
            `observed` with the cells that equations determine filled in, and its transformed
            matrix, with NaN where that is not determined.
        """
        filled = fill_determined_cells(self._relations, self._domains, observed)
        transformed = self._change_variables(filled)
        for target, relation in self._transforms.items():
            transformed[np.isnan(relation.compute_slack(filled)), target] = np.nan
        return filled, transformed

    def inverse(self, transformed: FloatArray, observed: FloatArray | None = None) -> FloatArray:
        """Return rows that satisfy every constraint, (N, D).

        Args:
            transformed: A sample of the transformed matrix, (N, D).
            observed: The first result of `forward_observed`. Its cells are kept, and only the
                others move: out of their column's range if no solution is found within it.
        """
        is_observed = np.zeros(transformed.shape, bool) if observed is None else ~np.isnan(observed)
        domains = self._domains
        proposal = transformed.copy(order="F")
        for column, calendar in self._calendars.items():
            proposal[:, column] = calendar.compute_values(transformed[:, column].round())
        for column in domains.keys() - self._transforms.keys():
            if not domains[column].is_part:
                proposal[:, column] = domains[column].snap_values(proposal[:, column])
        if observed is not None:
            np.copyto(proposal, observed, where=is_observed)
        relations = self._relations
        matrix = solve_relations(relations, domains, proposal, transformed, is_observed)

        violation_counts = count_violations(relations, matrix)
        if len(rows := np.flatnonzero(violation_counts)):
            unbounded = {c: replace(d, low=-np.inf, high=np.inf) for c, d in domains.items()}
            retried = solve_relations(
                relations, unbounded, matrix[rows], transformed[rows], is_observed[rows]
            )
            is_better = count_violations(relations, retried) < violation_counts[rows]
            matrix[rows[is_better]] = retried[is_better]
        return matrix

    def update_targets(self, matrix: FloatArray) -> None:
        """Recompute in place each equation's target, after parts of `matrix` have changed."""
        for target, relation in self._transforms.items():
            if relation.is_exact:
                rows = relation.find_violations(matrix)
                outputs = relation.evaluate_inputs(matrix[rows][:, relation.inputs])
                matrix[rows, target] = outputs.round(relation.residual_decimals)

    def find_infeasible(self, observed: FloatArray) -> list[tuple[BaseConstraint, BoolArray]]:
        """Find the partial rows, (N, D), that no values in the columns' ranges can complete.

        Returns:
            Each relation that cannot hold in some row, with the mask of those rows, (N,).
        """
        relations = self._relations
        bounds = Bounds(relations, self._domains, observed, ~np.isnan(observed))
        pairs = zip(relations, bounds.conflicts, strict=True)
        return [(relation, conflicts) for relation, conflicts in pairs if conflicts.any()]

    @property
    def _relations(self) -> list[Relation]:
        return [constraint for constraint in self.constraints if isinstance(constraint, Relation)]

    @property
    def _transforms(self) -> dict[int, Relation]:
        return {relation.target: relation for relation in self._relations if not relation.is_repair}

    @property
    def _calendars(self) -> dict[int, Calendar]:
        """Those of the dates that are not targets. A target's residual counts its slots."""
        targets = self._transforms
        calendars = (c for c in self.constraints if isinstance(c, Calendar))
        return {c.column: c for c in calendars if c.column not in targets}

    @property
    def _domains(self) -> Domains:
        return {domain.grid.column: domain for domain in self.domains}

    def _snap_to_grids(self, matrix: FloatArray) -> FloatArray:
        snapped = matrix.copy(order="F")
        domains = self._domains
        for grid in self.constraints:
            if not isinstance(grid, Relation):
                rows = grid.find_violations(matrix)
                snapped[rows, grid.column] = domains[grid.column].snap_values(
                    matrix[rows, grid.column]
                )
        return snapped

    def _change_variables(self, matrix: FloatArray) -> FloatArray:
        transformed = matrix.copy(order="F")
        for column, calendar in self._calendars.items():
            transformed[:, column] = calendar.compute_nearest_indices(matrix[:, column])
        for target, relation in self._transforms.items():
            transformed[:, target] = relation.compute_residuals(matrix)
        return transformed
