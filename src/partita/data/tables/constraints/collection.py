"""All the constraints of a table: the declared ones and the detected ones."""

import textwrap
from collections.abc import Sequence
from itertools import chain
from typing import Self

import numpy as np
import pandas as pd
from msgspec.structs import replace

from partita.data.columns.base import FloatArray
from partita.data.columns.category import Category
from partita.data.tables.constraints.base import BaseConstraint, BoolArray
from partita.data.tables.constraints.combination_detection import detect_combinations
from partita.data.tables.constraints.combination_parsing import parse_combination
from partita.data.tables.constraints.combinations import Combination
from partita.data.tables.constraints.numeric import NumericConstraints
from partita.data.tables.constraints.numeric_syntax import parse_numeric_constraint
from partita.data.tables.constraints.relation_factories import create_sum
from partita.data.tables.schema import Schema, format_list
from partita.data.tables.stated_sums import find_stated_sums
from partita.data.tables.totals import ScatteredTotal, detect_totals
from partita.errors import PartitaError
from partita.settings import Record, Settings

_IGNORE_ALL = "all"
_MAX_DESCRIBED_COUNT = 40
_MAX_WIDTH = 400


class Constraints(Record, frozen=True):
    """Numeric constraints are changes of variables, and combinations restrict the prior.

    Attributes:
        label: The classes, if there are any. For `combinations`, they are the matrix's last column.
        totals: The compositions whose total scatters.
    """

    numeric: NumericConstraints = NumericConstraints([])
    combinations: tuple[Combination, ...] = ()
    label: Category | None = None
    totals: tuple[ScatteredTotal, ...] = ()

    @classmethod
    def detect(
        cls, schema: Schema, matrix: FloatArray, settings: Settings, label: Category | None = None
    ) -> Self:
        """Detect the constraints of `matrix`, (N, D), whose column `D + 1` is any `label`."""
        labeled_schema = _append_label(schema, label)
        unlabeled = matrix[:, : len(schema.modeled_columns)]
        declared_numeric, declared_combinations = [], []
        for text in settings.constraints:
            if constraint := parse_numeric_constraint(text, schema, unlabeled):
                declared_numeric.append(constraint)
            else:
                declared_combinations.append(parse_combination(text, labeled_schema, matrix))

        exclusions = _Exclusions(settings.ignored_constraints, labeled_schema)
        totals: tuple[ScatteredTotal, ...] = ()
        if settings.parts is None:
            constrained = {index for c in declared_numeric for index in c.column_indices}
            totals = detect_totals(schema, unlabeled, constrained)
        # A detected constraint would move a censored cell off its code, or a part off its total.
        reserved = {index for index, number in enumerate(schema.numbers) if number.codes}
        reserved.update(*(total.column_indices for total in totals))

        def is_ignored(constraint: BaseConstraint) -> bool:
            is_reserved = not reserved.isdisjoint(constraint.column_indices)
            return exclusions.matches(constraint) or is_reserved

        targets = {c.column_indices[0] for c in declared_numeric}
        for target, terms in find_stated_sums(unlabeled, schema.numbers).items():
            stated = create_sum(
                schema, target, "=", dict.fromkeys(terms, 1), has_rounded_terms=True
            )
            if target not in targets and not is_ignored(stated):
                declared_numeric.append(stated)
        numeric = NumericConstraints.detect(schema, unlabeled, declared_numeric, is_ignored)
        for combination in declared_combinations:
            if not numeric.transformed_columns.isdisjoint(combination.columns):
                text = combination.describe(labeled_schema)
                raise PartitaError(
                    f"`constraint` {text!r} has a column that a numeric constraint determines. "
                    f"Remove that one with --ignore-constraint."
                )
        declared_columns = [set(combination.columns) for combination in declared_combinations]
        detected = [
            combination
            for combination in detect_combinations(
                labeled_schema, matrix, numeric.transformed_columns
            )
            if not exclusions.matches(combination)
            and set(combination.columns) not in declared_columns
        ]
        constraints = cls(numeric, (*declared_combinations, *detected), label, totals)
        exclusions.reject_unused(constraints)
        return constraints

    @property
    def members(self) -> list[BaseConstraint]:
        return [*self.numeric.constraints, *self.combinations]

    def describe(self, schema: Schema) -> list[str]:
        """Return one line of text for each constraint."""
        members = self.members
        lines = [
            textwrap.shorten(f"constraint: {self.describe_member(constraint, schema)}", _MAX_WIDTH)
            for constraint in members[:_MAX_DESCRIBED_COUNT]
        ]
        if len(members) > _MAX_DESCRIBED_COUNT:
            lines.append(f"and {len(members) - _MAX_DESCRIBED_COUNT:,} more constraints")
        return [*(total.describe(schema) for total in self.totals), *lines]

    def find_linked_columns(self, column_index: int) -> set[int]:
        """Return the columns that a chain of numeric constraints joins to `column_index`."""
        groups = [set(constraint.column_indices) for constraint in self.numeric.constraints]
        linked: set[int] = set()
        while adjacent := [g for g in groups if (column_index in g or g & linked) and g - linked]:
            linked.update(*adjacent)
        return linked

    def index_classes(self, class_names: np.ndarray | Sequence[object]) -> np.ndarray:
        """Return the index of each of `class_names` in the choices of `label`, or −1."""
        assert self.label is not None
        return pd.Index(self.label.choices, dtype=object).get_indexer(pd.Index(class_names))

    def find_listed_cells(self, matrix: FloatArray) -> BoolArray:
        """Return the mask of the cells of `matrix`, (N, D), whose value a combination lists."""
        mask = np.zeros(matrix.shape, bool)
        for combination in self.combinations:
            for index, values in zip(combination.columns, combination.values, strict=True):
                if index < matrix.shape[1]:
                    mask[:, index] |= np.isin(matrix[:, index], values)
        return mask

    def find_contradicted_member(self, observed: FloatArray) -> BaseConstraint | None:
        """Return a numeric constraint that the non-NaN cells of `observed`, (N, D), violate."""
        numeric = self.numeric
        filled, _ = numeric.forward_observed(observed)
        violated = (c for c in numeric.constraints if c.find_violations(filled).any())
        return next(chain(violated, (c for c, _ in numeric.find_infeasible(observed))), None)

    def describe_member(self, constraint: BaseConstraint, schema: Schema) -> str:
        return constraint.describe(_append_label(schema, self.label))


class _Exclusions:
    """The setting `ignored_constraints`: descriptions, column names, or `all`."""

    def __init__(self, texts: Sequence[str], schema: Schema) -> None:
        self._texts = {_remove_spaces(text): text for text in texts}
        self._schema = schema
        self._used_keys = {_IGNORE_ALL}

    def matches(self, constraint: BaseConstraint) -> bool:
        if not self._texts:
            return False
        names = [self._schema.modeled_names[index] for index in constraint.column_indices]
        keys = set(map(_remove_spaces, [_IGNORE_ALL, constraint.describe(self._schema), *names]))
        self._used_keys |= keys
        return not keys.isdisjoint(self._texts)

    def reject_unused(self, constraints: Constraints) -> None:
        for key, text in self._texts.items():
            if key not in self._used_keys:
                detected = format_list(repr(c.describe(self._schema)) for c in constraints.members)
                raise PartitaError(
                    f"`ignored_constraints` takes a detected constraint, one of its columns, or "
                    f"`{_IGNORE_ALL}`; got {text!r}. The constraints are: {detected or 'none'}."
                )


def _remove_spaces(text: str) -> str:
    return "".join(text.split())


def _append_label(schema: Schema, label: Category | None) -> Schema:
    return schema if label is None else replace(schema, columns=[*schema.columns, label])
