"""Detects the sums, products and inequalities of a table."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from partita.data.columns.base import SECONDS_PER_DAY, FloatArray, IntArray
from partita.data.columns.date import Date
from partita.data.tables.constraints.arithmetic import Product, Sum
from partita.data.tables.constraints.calendars import Calendar
from partita.data.tables.constraints.domains import Domain
from partita.data.tables.constraints.evidence import (
    compute_max_error_count,
    is_satisfied,
    is_significant,
    sample_rows,
    shuffle_columns,
)
from partita.data.tables.constraints.grids import Grid
from partita.data.tables.constraints.relation_factories import (
    create_order,
    create_product,
    create_sum,
)
from partita.data.tables.constraints.relation_graph import RelationGraph, compute_spread
from partita.data.tables.constraints.relation_search import (
    MAX_TERM_COUNT,
    propose_durations,
    propose_products,
    propose_sums,
)
from partita.data.tables.constraints.relations import Operator, Relation
from partita.data.tables.constraints.solver import solve_relations
from partita.data.tables.schema import Schema

# The search is cubic in the number of columns.
_MAX_COLUMN_COUNT = 128
# Each candidate is compared with every known sum, of which a stratified table has hundreds.
_MAX_DECLARED_COUNT = 32
# Each inequality costs a pass over all rows, and time in every decoded batch.
_MAX_INEQUALITY_COUNT = 128
_MAX_INEQUALITY_TEST_COUNT = 512

# A remainder's spread is at most this fraction of the target's.
_MAX_REMAINDER_SPREAD = 0.3
# It has at most this many values in this share of the rows.
_MAX_REMAINDER_VALUE_COUNT = 24
_COMMON_VALUE_SHARE = 0.9
# Shuffling any one input must multiply the remainder's spread by this much.
_MIN_SPREAD_GROWTH = 1.1
_OPERATORS: tuple[Operator, ...] = ("=", ">=", "<=")


class RelationDetector:
    """Adds the relations of a schema's `matrix`, whose columns have `grids`, to `graph`.

    The search runs on a row sample of the candidate columns, which has a schema of its own.
    """

    def __init__(
        self,
        schema: Schema,
        matrix: FloatArray,
        grids: Mapping[int, Grid | Calendar],
        graph: RelationGraph,
    ) -> None:
        self._table_schema = schema
        self._matrix = matrix
        self._grids = grids
        self._graph = graph
        self._rows = sample_rows(np.arange(len(matrix)))
        self._columns = _select_columns(schema, matrix, self._rows)
        self._schema = Schema([schema.numbers[c] for c in self._columns], [])  # type: ignore[misc]
        self._sample = _drop_repeated_rows(matrix[np.ix_(self._rows, self._columns)])
        numbers = self._schema.numbers
        self._date_units = {
            c: date.unit for c, date in enumerate(numbers) if isinstance(date, Date)
        }

    def add_relations(self, declared: Sequence[Sum | Product]) -> None:
        """Add the `declared` relations and the detected ones, and then the inequalities."""
        is_searched = len(declared) <= _MAX_DECLARED_COUNT
        candidates = [*self._find_durations(), *self._find_arithmetic()] if is_searched else []
        candidates.sort(key=lambda relation: len(relation.inputs))
        for relation in sorted(
            [*declared, *map(self._restore_indices, candidates)], key=_rank_relation
        ):
            if relation in declared:
                self._graph.add_relation(relation, is_declared=True)
            elif not self._graph.is_redundant(relation) and is_satisfied(relation, self._matrix):
                self._graph.add_relation(relation)
        if is_searched and len(self._columns) > 1:
            self._add_inequalities()

    def _find_durations(self) -> Iterator[Sum]:
        steps = np.array([10.0**-number.decimals for number in self._schema.numbers])
        for end, start, duration, unit in propose_durations(self._sample, self._date_units, steps):
            forms = [create_sum(self._schema, duration, "=", {end: 1 / unit, start: -1 / unit})]
            # As the target of an equation, the end would lose its calendar.
            if self._columns[end] not in self._grids:
                forms.insert(0, create_sum(self._schema, end, "=", {start: 1, duration: unit}))
            if relation := next((f for f in forms if is_significant(f, self._sample)), None):
                yield relation

    def _find_arithmetic(self) -> Iterator[Sum | Product]:
        schema = self._schema
        columns = [c for c in range(len(self._columns)) if c not in self._date_units]
        if len(columns) < 2:
            return
        sample = self._sample[:, columns]
        for target, factors in propose_products(sample):
            inputs = [columns[factor] for factor in factors]
            products = (create_product(schema, columns[target], op, inputs) for op in _OPERATORS)
            if product := next(filter(self._is_supported, products), None):
                yield product
        for target, proposal in propose_sums(sample):
            terms = {columns[column]: weight for column, weight in proposal.items()}
            terms = self._prune_terms(columns[target], terms)
            sums = self._list_sums(columns[target], terms) if terms else []
            if relation := next(filter(self._is_supported, sums), None):
                yield relation

    def _list_sums(self, target: int, terms: dict[int, float]) -> list[Sum]:
        """Return the relations between `target` and `terms`, from the strongest."""
        sums = [create_sum(self._schema, target, operator, terms) for operator in _OPERATORS]
        decimals = self._schema.numbers[target].decimals
        constant = round(float(np.nanmedian(sums[0].compute_slack(self._sample))), decimals)
        sums[1:1] = [
            create_sum(self._schema, target, "=", terms, has_rounded_terms=True),
            create_sum(self._schema, target, "=", terms, constant),
        ]
        return sums

    def _prune_terms(self, target: int, terms: dict[int, float]) -> dict[int, float]:
        """Drop each term without which the remainder is no more spread and no less tied."""
        rows = self._sample[:, [target, *terms]]
        rows = rows[~np.isnan(rows).any(1)]
        if not len(rows):
            return {}
        slack = rows[:, 0] - rows[:, 1:] @ list(terms.values())
        decimals = self._schema.numbers[target].decimals
        kept_terms = {}
        for values, (column, weight) in zip(rows.T[1:], terms.items(), strict=True):
            pruned = slack + weight * values
            errors = [(option - np.median(option)).round(decimals) for option in (slack, pruned)]
            has_more_errors = np.count_nonzero(errors[1]) > np.count_nonzero(errors[0])
            if has_more_errors or compute_spread(slack) < compute_spread(pruned):
                kept_terms[column] = weight
            else:
                slack = pruned
        return kept_terms

    def _is_supported(self, relation: Relation) -> bool:
        """A remainder must also be small, have few values, and need two or more inputs."""
        if not is_satisfied(relation, self._sample):
            return False
        if not relation.is_exact:
            rows = self._sample[~np.isnan(relation.compute_slack(self._sample))]
            if len(relation.inputs) < 2 or not len(rows):
                return False
            slack = relation.compute_slack(rows)
            spread = compute_spread(slack)
            remainders = slack.round(relation.residual_decimals)
            if _count_common_values(remainders) > min(
                _MAX_REMAINDER_VALUE_COUNT, _count_common_values(rows[:, relation.target]) / 2
            ):
                return False
            if spread > _MAX_REMAINDER_SPREAD * compute_spread(rows[:, relation.target]):
                return False
            for column in relation.inputs:
                slack = relation.compute_slack(shuffle_columns(rows, [column]))
                if compute_spread(slack) < _MIN_SPREAD_GROWTH * spread:
                    return False
        return is_significant(relation, self._sample)

    def _add_inequalities(self) -> None:
        """Add the inequalities that no accepted relation implies, from the smallest gap."""
        pairs = self._find_ordered_pairs()
        if not pairs:
            return
        simulated = self._simulate_rows()
        is_ordered = np.eye(len(self._columns), dtype=bool)
        test_count = accepted_count = 0
        for greater, lesser in pairs:
            if is_ordered[greater, lesser]:
                continue
            candidate = create_order(self._schema, greater, lesser)
            relation = self._restore_indices(candidate)
            is_implied = not candidate.find_violations(simulated).any()
            if not is_implied and not self._graph.has_same_columns(relation):
                test_count += 1
                if (
                    test_count > _MAX_INEQUALITY_TEST_COUNT
                    or accepted_count == _MAX_INEQUALITY_COUNT
                ):
                    return
                if not is_significant(candidate, self._sample):
                    continue
                if not is_satisfied(relation, self._matrix):
                    continue
                self._graph.add_relation(relation)
                accepted_count += 1
            is_ordered |= np.outer(is_ordered[:, greater], is_ordered[lesser])

    def _find_ordered_pairs(self) -> list[tuple[int, int]]:
        """Return `(greater, lesser)` for the columns that are ordered, and whose ranges overlap."""
        values = self._sample.T.copy()
        is_date = np.isin(np.arange(len(values)), list(self._date_units))
        is_day = np.array([self._date_units.get(c) == "D" for c in range(len(values))])
        values[is_day] *= SECONDS_PER_DAY
        lows = np.nanmin(values, 1)
        highs = np.nanmax(values, 1)
        pairs = []
        for greater, row in enumerate(values):
            gaps = row - values + (SECONDS_PER_DAY - 1 if is_day[greater] else 0)
            is_candidate = (is_date == is_date[greater]) & (highs > lows[greater])
            is_candidate &= (gaps < 0).sum(1) <= compute_max_error_count(len(row))
            is_candidate &= (gaps > 0).any(1)
            for lesser in np.flatnonzero(is_candidate):
                pairs.append((np.nanmean(gaps[lesser].clip(0)), greater, int(lesser)))
        return [(greater, lesser) for _, greater, lesser in sorted(pairs)]

    def _simulate_rows(self) -> FloatArray:
        """Return rows of the candidate columns that are independent but for the relations."""
        relations = self._graph.relations
        involved = {column for relation in relations for column in relation.column_indices}
        columns = sorted(involved | {*self._columns})
        rows = self._matrix[self._rows, : columns[-1] + 1]
        transformed = rows.copy()
        for relation in relations:
            if not relation.is_repair:
                transformed[:, relation.target] = relation.compute_residuals(rows)
        transformed = shuffle_columns(transformed, columns)
        domains = {column: Domain.create(self._table_schema, column) for column in involved}
        # A difference may be negative here, so that the gap behind a duration is still learnt.
        for target in (relation.target for relation in relations if relation.is_exact):
            domains[target] = replace(domains[target], low=-np.inf)
        is_observed = np.zeros(transformed.shape, bool)
        simulated = solve_relations(relations, domains, transformed, transformed, is_observed)
        # With a missing input, a target is not tied to the other inputs.
        for relation in relations:
            simulated[np.isnan(relation.compute_slack(simulated)), relation.target] = np.nan
        return simulated[:, self._columns]

    def _restore_indices(self, relation: Sum | Product) -> Sum | Product:
        """Convert the column indices of the sample to those of the table."""
        target, *inputs = (self._columns[column] for column in relation.column_indices)
        grid = replace(relation.grid, column=target)
        return replace(relation, target=target, inputs=inputs, grid=grid)


def _rank_relation(relation: Relation) -> tuple[bool, bool, int]:
    """Sort by the claim to a target: equations, products (with one form), and then long sums."""
    term_count = 0 if relation.is_exact else len(relation.inputs)
    return not relation.is_exact, isinstance(relation, Sum), -term_count


def _select_columns(schema: Schema, matrix: FloatArray, rows: IntArray) -> list[int]:
    """Return the first columns with over two values. Parts come last, if there are few."""
    if not schema.standalone_indices:
        return []
    small_compositions = [c for c in schema.compositions if c.part_count <= MAX_TERM_COUNT]
    parts = [column for c in small_compositions for column in range(c.start, c.stop)]
    selected: list[int] = []
    for column in schema.standalone_indices + parts:
        values = matrix[rows, column]
        if len(np.unique(values[~np.isnan(values)])) > 2:
            selected.append(column)
        if len(selected) == _MAX_COLUMN_COUNT:
            break
    return sorted(selected)


def _count_common_values(values: FloatArray) -> int:
    """Return the fewest distinct values that cover `_COMMON_VALUE_SHARE` of `values`, (N,)."""
    counts = np.sort(np.unique(values, return_counts=True)[1])[::-1]
    return int(np.searchsorted(counts.cumsum(), _COMMON_VALUE_SHARE * len(values))) + 1


def _drop_repeated_rows(sample: FloatArray) -> FloatArray:
    """Drop copies of a row, which are no evidence, unless rows repeat for lack of values."""
    if not sample.size:
        return sample
    indices = np.unique(np.nan_to_num(sample, nan=np.inf), axis=0, return_index=True)[1]
    max_value_count = max(len(np.unique(values)) for values in sample.T)
    return sample[np.sort(indices)] if 2 * max_value_count > len(indices) else sample
