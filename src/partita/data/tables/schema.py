"""The columns of a table, and the conversion between the table and one matrix of numbers."""

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
from msgspec.structs import replace

from partita.data.columns.base import (
    ColumnName,
    FloatArray,
    ModeledColumn,
    NumericColumn,
    parse_dtype,
)
from partita.data.columns.category import MIN_VALUE_COUNT, Category
from partita.data.columns.identifier import Identifier
from partita.data.columns.number import MAX_SIGNIFICANT_DIGITS, Number
from partita.data.columns.registry import COLUMN_TYPES, Column
from partita.data.columns.type_inference import infer_columns
from partita.data.tables.composition_ranges import parse_compositions
from partita.data.tables.compositions import Composition
from partita.data.tables.covariates import separate_covariates
from partita.errors import PartitaError
from partita.settings import Record, Settings

_MAX_LISTED_ITEMS = 12
# As in `uint8`, `Int16` and `int32[pyarrow]`. The letter case says whether a dtype is nullable.
_INTEGER_DTYPE = re.compile(r"^[uU]?([iI]nt)\d+")


class Schema(Record, frozen=True, dict=True):
    """The structure of a table.

    A table's matrix, (N, D), has the columns of `numbers` and then those of `categories`, with NaN
    for a missing cell.

    Attributes:
        columns: Every column, in the table's order.
        compositions: Disjoint ranges of `numbers`, in order.
        covariate_names: The numeric columns that come last in `numbers`, so that the parts on
            either side of one are adjacent.
    """

    columns: list[Column]
    compositions: list[Composition]
    covariate_names: tuple[ColumnName, ...] = ()

    @classmethod
    def infer(cls, table: pd.DataFrame, settings: Settings) -> tuple[Schema, FloatArray]:
        """Infer the schema of `table`, and return it with the table's matrix."""
        schema = cls([] if table.empty else infer_columns(table, settings), [])
        if not schema.modeled_columns:
            raise PartitaError("The table has no rows, or no numeric or categorical column.")
        matrix = schema.parse_table(table)
        numbers = schema.numbers
        values = matrix[:, : len(numbers)]
        if settings.parts is None:
            is_covariate, compositions = separate_covariates(values, numbers, settings)
        else:
            is_covariate = np.array([str(n.name) in settings.covariates for n in numbers], bool)
            others = list(compress(numbers, ~is_covariate))
            compositions = parse_compositions(settings.parts, values[:, ~is_covariate], others)
        names: tuple[ColumnName, ...] = ()
        if compositions and is_covariate.any():
            names = tuple(number.name for number in compress(numbers, is_covariate))
            values[:] = values[:, is_covariate.argsort(kind="stable")]
        return cls(schema.columns, compositions, names)._unify_part_precision(), matrix

    @cached_property
    def numbers(self) -> list[NumericColumn]:
        numbers = (column for column in self.columns if isinstance(column, NumericColumn))
        covariate_names = set(self.covariate_names)
        return sorted(numbers, key=lambda number: number.name in covariate_names)

    @cached_property
    def categories(self) -> list[Category]:
        return [column for column in self.columns if isinstance(column, Category)]

    @cached_property
    def modeled_columns(self) -> list[ModeledColumn]:
        """The columns of the matrix."""
        return [*self.numbers, *self.categories]

    @cached_property
    def modeled_names(self) -> list[str]:
        """The name of each column of the matrix, as text."""
        return [str(column.name) for column in self.modeled_columns]

    @cached_property
    def part_indices(self) -> frozenset[int]:
        """The columns of the matrix that belong to a composition."""
        return frozenset(i for group in self.compositions for i in range(group.start, group.stop))

    @cached_property
    def standalone_indices(self) -> list[int]:
        """The numeric columns of the matrix that belong to no composition."""
        return [index for index in range(len(self.numbers)) if index not in self.part_indices]

    @cached_property
    def id_names(self) -> list[ColumnName]:
        return [column.name for column in self.columns if isinstance(column, Identifier)]

    @cached_property
    def number_ranges(self) -> FloatArray:
        """The minimum and the maximum of each numeric column, (2, `len(numbers)`)."""
        return np.array([(number.low, number.high) for number in self.numbers]).reshape(-1, 2).T

    def get_column_index(self, name: ColumnName) -> int:
        """Return the index in the matrix of the column `name`."""
        names = self.modeled_names
        if str(name) not in names:
            nearest = difflib.get_close_matches(str(name), names, cutoff=0)
            raise PartitaError(f"The model has no column {name!r}. The nearest are {nearest}.")
        return names.index(str(name))

    def format_range(self, composition: Composition) -> str:
        """Return the columns of `composition` as `FIRST..LAST`."""
        return f"{self.numbers[composition.start].name}..{self.numbers[composition.stop - 1].name}"

    def select_columns(self, column_indices: Sequence[int]) -> Schema:
        """Return the schema of the sorted `column_indices`, with its whole compositions."""
        positions = {index: position for position, index in enumerate(column_indices)}
        compositions = [
            replace(group, start=positions[group.start], stop=positions[group.stop - 1] + 1)
            for group in self.compositions
            if all(index in positions for index in range(group.start, group.stop))
        ]
        names = {self.modeled_columns[index].name for index in column_indices}
        columns = [column for column in self.columns if column.name in names]
        return Schema(columns, compositions, self.covariate_names)

    def replace_columns(self, columns: Iterable[Any]) -> Schema:
        """Return a copy with each of `columns` in place of the one with its name."""
        by_name = {column.name: column for column in columns}
        return replace(self, columns=[by_name.get(column.name, column) for column in self.columns])

    def widen_integers(self) -> Schema:
        """Give integer parts 64 bits, as a new depth or an effect may overflow their dtype."""
        changes = {
            part.name: {"dtype": _INTEGER_DTYPE.sub(r"\g<1>64", part.dtype)}
            for composition in self.compositions
            for part in self.numbers[composition.columns]
        }
        return self._update_fields(changes)

    def compute_shares(self, matrix: FloatArray) -> FloatArray:
        """Divide each part by its total, and append the log depth of each composition of counts."""
        shares = matrix.copy()
        log_depths = []
        for composition in self.compositions:
            if composition.total is None:
                depths = np.nansum(matrix[:, composition.columns], 1, keepdims=True).clip(1e-12)
                shares[:, composition.columns] /= depths
                log_depths.append(np.log(depths))
            else:
                shares[:, composition.columns] /= composition.total
        return np.hstack([shares, *log_depths])

    def parse_table(self, table: pd.DataFrame) -> FloatArray:
        """Return the matrix of `table`. Columns are matched by name, and an absent one is NaN."""
        matrix = np.full((len(table), len(self.modeled_columns)), np.nan, order="F")
        indices = {name: index for index, name in enumerate(self.modeled_names)}
        for name, cells in table.items():
            if (index := indices.get(str(name))) is not None:
                matrix[:, index] = self.modeled_columns[index].parse_cells(cells)
        return matrix

    def format_table(self, matrix: FloatArray, start_index: int = 0) -> pd.DataFrame:
        """Return the table of `matrix`, with new IDs that continue after `start_index` rows."""
        pairs = zip(self.modeled_columns, np.asfortranarray(matrix).T, strict=True)
        cells = {column.name: column.format_cells(values) for column, values in pairs}
        for column in self.columns:
            if isinstance(column, Identifier):
                cells[column.name] = column.generate_cells(start_index, len(matrix))
        return pd.DataFrame({column.name: cells[column.name] for column in self.columns})

    def describe(self) -> list[str]:
        """Return lines of text: the column count, the compositions, and the columns by type."""
        lines = [f"{len(self.columns):,} columns"]
        for composition in self.compositions:
            lines.append(f"composition {self.format_range(composition)}: {composition.describe()}")
        if self.covariate_names:
            lines.append(f"not parts: {format_list(self.covariate_names)}")
        for column_type in reversed(COLUMN_TYPES):
            columns = [column for column in self.columns if type(column) is column_type]
            if column_type.summary_title is None:
                continue
            if entries := format_list(column.describe() for column in columns):
                lines.append(f"{column_type.summary_title}: {entries}")
        return lines

    def describe_matrix(self, matrix: FloatArray) -> list[str]:
        """Return lines of text on the rare values and the missing cells in `matrix`."""
        lines = []
        pairs = zip(self.categories, matrix[:, len(self.numbers) :].T, strict=True)
        if names := format_list(category.name for category, codes in pairs if (codes < 0).any()):
            lines.append(f"values of under {MIN_VALUE_COUNT} subjects are never drawn: {names}")
        if missing_count := int(np.isnan(matrix).sum()):
            lines.append(f"missing cells, which samples have too: {missing_count:,}")
        return lines

    def _unify_part_precision(self) -> Schema:
        """Give the parts of each total their finest precision at which the sum is still exact."""
        changes = {}
        for composition in self.compositions:
            if composition.total is None:
                continue
            parts = self.numbers[composition.columns]
            max_decimals = MAX_SIGNIFICANT_DIGITS - np.ceil(np.log10(composition.total))
            decimals = int(min(max(part.decimals for part in parts), max_decimals))
            for part in parts:
                needs_float = decimals and parse_dtype(part.dtype).kind in "biu"
                dtype = "float64" if needs_float else part.dtype
                changes[part.name] = {"decimals": decimals, "dtype": dtype}
                if isinstance(part, Number):  # further rounding would break the sum
                    changes[part.name]["significant_digits"] = None
        return self._update_fields(changes)

    def _update_fields(self, changes: Mapping[ColumnName, Mapping[str, Any]]) -> Schema:
        """Return a copy in which each column named in `changes` has those field values."""
        columns = [
            replace(column, **changes[column.name]) if column.name in changes else column
            for column in self.columns
        ]
        return replace(self, columns=columns)


def format_list(items: Iterable[object]) -> str:
    """Join `items` with commas, and truncate a long list."""
    texts = [str(item) for item in items]
    if len(texts) <= _MAX_LISTED_ITEMS:
        return ", ".join(texts)
    return f"{', '.join(texts[:_MAX_LISTED_ITEMS])} and {len(texts) - _MAX_LISTED_ITEMS} more"
