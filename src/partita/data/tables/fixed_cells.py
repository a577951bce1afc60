"""The option `fix`: for each of some columns a value, a range of values, or "missing"."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from partita.data.columns.base import (
    CellValue,
    FloatArray,
    ModeledColumn,
    NumericColumn,
    mask_missing_markers,
)
from partita.data.columns.category import Category
from partita.data.tables.mixed_codec import MixedTableCodec, PartialRows, Ranges
from partita.data.tables.partial import validate_parts
from partita.errors import PartitaError

type FixedValue = CellValue | tuple[CellValue | None, CellValue | None] | None

_RANGE_SEPARATOR = ".."
_SUM_TOLERANCE = 1e-9


class FixedCells(NamedTuple):
    """A parsed `fix`.

    Attributes:
        row: What the prior and the denoiser can condition on, as one row.
        sampled_ranges: The other ranges. Each row first gets a value in them, from donors.
    """

    codec: MixedTableCodec
    row: PartialRows
    sampled_ranges: Ranges

    @classmethod
    def parse(cls, codec: MixedTableCodec, cells: Mapping[str, FixedValue]) -> Self:
        schema = codec.schema
        tokenizers = {tokenizer.column_index: tokenizer for tokenizer in codec.tokenizers}
        values = np.full((1, len(schema.modeled_columns)), np.nan)
        token_ranges, sampled_ranges, missing_columns = {}, {}, []
        for name, cell in cells.items():
            index = schema.get_column_index(name)
            column = schema.modeled_columns[index]
            if isinstance(column, NumericColumn) and (limits := _parse_range(column, cell)):
                if index not in tokenizers or codec.constraints.find_linked_columns(index):
                    sampled_ranges[index] = limits
                elif tokenizers[index].find_tokens_in_range(*limits).any():
                    token_ranges[index] = limits
                else:
                    raise PartitaError(
                        f"`fix` for {name!r} must include a value that the column takes; "
                        f"got {cell!r}."
                    )
            elif _is_missing(column, cell):
                if not codec.has_missing_cells(index):
                    raise PartitaError(
                        f"`fix` for {name!r} must be a value, as no training row lacks one; "
                        f"got {cell!r}."
                    )
                missing_columns.append(index)
            else:
                values[0, index] = _parse_cell(column, cell)
                column.validate_fixed_cell(cell, values[0, index])  # type: ignore[arg-type]
        validate_parts(schema, values, _SUM_TOLERANCE)
        return cls(codec, PartialRows(values, token_ranges, missing_columns), sampled_ranges)

    @property
    def column_indices(self) -> set[int]:
        exact = np.flatnonzero(~np.isnan(self.row.cells[0])).tolist()
        return {*exact, *self.row.ranges, *self.sampled_ranges}

    def repeat_row(self, count: int) -> PartialRows:
        return self.row._replace(cells=self.row.cells.repeat(count, 0))

    def sample_rows(
        self, count: int, donors: FloatArray, random: np.random.Generator
    ) -> PartialRows:
        """Return `count` rows with values in `sampled_ranges`, distributed as in `donors`, (M, D).

        A column that other cells constrain is copied from a donor, together with those cells.
        """
        rows = self.repeat_row(count)
        numbers = self.codec.schema.numbers
        is_within = {
            index: (donors[:, index] >= low) & (donors[:, index] <= high)
            for index, (low, high) in self.sampled_ranges.items()
        }
        matching = donors[np.all(list(is_within.values()), 0)]
        choices = random.integers(max(len(matching), 1), size=count)
        for index, (low, high) in self.sampled_ranges.items():
            if linked := sorted(self._find_linked_columns(index)):
                if not len(matching):
                    raise PartitaError(
                        f"`fix` for {numbers[index].name!r} is a range that none of "
                        f"{len(donors):,} samples is in. Widen it, or give one value."
                    )
                rows.cells[:, linked] = matching[:, linked][choices]
                continue
            values = (matching if len(matching) else donors[is_within[index]])[:, index]
            knots = np.sort(values if len(np.unique(values)) > 1 else [low, high])
            sampled = np.interp(random.random(count) * (len(knots) - 1), range(len(knots)), knots)
            rows.cells[:, index] = sampled.round(numbers[index].decimals)
        return rows

    def _find_linked_columns(self, index: int) -> set[int]:
        linked = self.codec.constraints.find_linked_columns(index)
        for composition in self.codec.schema.compositions:
            parts = self.column_indices.intersection(range(composition.start, composition.stop))
            if index in parts and len(parts) > 1:
                linked |= parts
        return linked


def _parse_cell(column: ModeledColumn, cell: object) -> float:
    return float(column.parse_cells(pd.Series([cell], name=column.name))[0])


def _is_missing(column: ModeledColumn, cell: object) -> bool:
    """A marker such as "NA" may also be a category."""
    if isinstance(column, Category) and cell in column.choices:
        return False
    return bool(mask_missing_markers(pd.Series([cell])).isna().all())


def _parse_range(column: NumericColumn, cell: object) -> tuple[float, float] | None:
    """Parse `LOW..HIGH` or a pair, with either end optional, to the column's values within it."""
    ends = cell.split(_RANGE_SEPARATOR) if isinstance(cell, str) else cell
    if not isinstance(ends, tuple | list) or (isinstance(cell, str) and len(ends) == 1):
        return None
    if len(ends) == 2:
        scale = 10.0**column.decimals
        low, high = (np.round(_parse_cell(column, end) * scale, 6) for end in ends)
        low = np.fmax(np.ceil(low) / scale, column.low)
        high = np.fmin(np.floor(high) / scale, column.high)
        if low <= high:
            return float(low), float(high)
    first, last = column.format_cells(np.array([column.low, column.high]))
    raise PartitaError(
        f"`fix` for {column.name!r} must be a range LOW..HIGH that overlaps {first}..{last}; "
        f"got {cell!r}."
    )
