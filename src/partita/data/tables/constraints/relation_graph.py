"""Chooses the target of each relation, so that the changes of variables form no cycle."""

from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter

import numpy as np
from msgspec.structs import replace

from partita.data.columns.base import FloatArray
from partita.data.columns.date import Date
from partita.data.tables.constraints.arithmetic import Product, Sum, get_date_units
from partita.data.tables.constraints.calendars import Calendar
from partita.data.tables.constraints.evidence import sample_rows
from partita.data.tables.constraints.grids import Grid
from partita.data.tables.constraints.relation_factories import get_terms, solve_for_column
from partita.data.tables.constraints.relations import Relation
from partita.data.tables.schema import Schema

# A value in this share of rows, and in this many, is a tie that samples must reproduce.
_MIN_TIE_SHARE = 0.02
_MIN_TIE_COUNT = 5
# A column with one value in this share of rows, such as a fee that is often 0, is a poor target.
_HEAVY_TIE_SHARE = 0.25


class RelationGraph:
    """The relations accepted so far for a schema's `matrix`, whose columns have `grids`.

    Attributes:
        declared: Those of `relations` that the user declared.
    """

    def __init__(
        self, schema: Schema, matrix: FloatArray, grids: Mapping[int, Grid | Calendar]
    ) -> None:
        self._schema = schema
        self._matrix = matrix
        self._grids = grids
        self._transforms: dict[int, Sum | Product] = {}
        self._repairs: list[Sum | Product] = []
        self.declared: list[Sum | Product] = []

    @property
    def relations(self) -> list[Sum | Product]:
        """The changes of variables in topological order, and then the repairs."""
        order = _sort_columns(self._transforms)
        return [self._transforms[c] for c in order if c in self._transforms] + self._repairs

    def add_relation(self, relation: Sum | Product, is_declared: bool = False) -> None:
        """Add `relation` as a change of variables if one of its columns can be the target.

        It is otherwise a repair, or dropped if it is a detected equation or has only parts.
        """
        if self._schema.part_indices.issuperset(relation.column_indices):
            return
        for form in self._list_forms(relation, is_declared):
            if not form.is_exact:
                form = replace(form, grid=self._grids.get(form.target, form.grid))
            if self._can_transform(form) and (form.is_exact or self._is_residual_simpler(form)):
                relation = form.fit_residual_range(self._matrix)
                self._transforms[relation.target] = relation
                break
        else:
            if is_declared or not relation.is_exact:
                self._repairs.append(relation)
        if is_declared:
            self.declared.append(relation)

    def has_same_columns(self, relation: Sum | Product) -> bool:
        """Return whether an accepted relation has exactly the columns of `relation`."""
        columns = set(relation.column_indices)
        return any(set(other.column_indices) == columns for other in self.relations)

    def is_redundant(self, relation: Sum | Product) -> bool:
        """Return whether the terms of `relation` are a linear combination of accepted ones."""
        if isinstance(relation, Product):
            return self.has_same_columns(relation)
        sums = [get_terms(other) for other in self.relations if isinstance(other, Sum)]
        sums.append(get_terms(relation))
        columns = set().union(*sums)
        terms = np.array([[row.get(column, 0) for column in columns] for row in sums])
        rank = np.linalg.matrix_rank(terms[:-1]) if len(terms) > 1 else 0
        return bool(np.linalg.matrix_rank(terms) == rank)

    def _list_forms(self, relation: Sum | Product, is_declared: bool) -> list[Sum | Product]:
        """Return the equivalent forms of `relation`, from the most natural target."""
        if isinstance(relation, Product) or get_date_units(self._schema, relation.column_indices):
            return [relation]
        columns = [column for column, weight in get_terms(relation).items() if abs(weight) == 1]
        forms = [solve_for_column(self._schema, relation, column) for column in columns]
        if len(relation.inputs) > 1:
            start = 1 if is_declared else 0
            forms[start:] = sorted(forms[start:], key=self._rank_form)
        return list(forms)

    def _rank_form(self, relation: Sum) -> tuple[bool, bool, int]:
        """Prefer a target with no heavy tie, then one that keeps its sign, then a plain total."""
        numbers = self._schema.numbers
        subtraction_count = sum(weight < 0 for weight in relation.coefficients)
        has_negative_term = subtraction_count or any(numbers[c].low < 0 for c in relation.inputs)
        can_change_sign = numbers[relation.target].low >= 0 and bool(has_negative_term)
        tie_share = _compute_tie_share(sample_rows(self._matrix[:, relation.target]))
        return tie_share > _HEAVY_TIE_SHARE, can_change_sign, subtraction_count

    def _can_transform(self, relation: Sum | Product) -> bool:
        target = relation.target
        if not relation.inputs or target in self._transforms or target in self._schema.part_indices:
            return False
        if not any(target in other.inputs for other in self._transforms.values()):
            return True
        try:
            _sort_columns(self._transforms | {target: relation})
        except CycleError:
            return False
        return True

    def _is_residual_simpler(self, relation: Relation) -> bool:
        """The residual must keep the target's ties and, except for a date, vary less."""
        rows = sample_rows(np.flatnonzero(~np.isnan(relation.compute_slack(self._matrix))))
        if not len(rows):
            return False
        matrix = self._matrix[rows]
        targets = matrix[:, relation.target]
        residuals = relation.compute_residuals(matrix)
        if _compute_tie_share(targets) > max(_MIN_TIE_SHARE, 2 * _compute_tie_share(residuals)):
            return False
        if isinstance(self._schema.numbers[relation.target], Date):
            return not _has_outlying_tie(targets)
        return compute_spread(residuals) < compute_spread(targets)


def compute_spread(values: FloatArray) -> float:
    """Return the standard deviation of `values`, (N,), with 2% clipped at each end."""
    return float(values.clip(*np.quantile(values, [0.02, 0.98], method="nearest")).std())


def _compute_tie_share(values: FloatArray) -> float:
    """Return the share of the most frequent of `values`, or 0 if it is too rare to be a tie."""
    count = np.unique(values[~np.isnan(values)], return_counts=True)[1].max(initial=0)
    return float(count / len(values)) if count >= _MIN_TIE_COUNT else 0.0


def _has_outlying_tie(values: FloatArray) -> bool:
    """Return whether the maximum is a tie far above the other values, as 9999-12-31 is."""
    others = values[values < values.max()]
    is_tie = len(values) - len(others) >= _MIN_TIE_COUNT
    return is_tie and len(others) > 0 and bool(values.max() - others.max() > np.ptp(others))


def _sort_columns(transforms: Mapping[int, Relation]) -> list[int]:
    graph = {target: relation.inputs for target, relation in transforms.items()}
    return list(TopologicalSorter(graph).static_order())
