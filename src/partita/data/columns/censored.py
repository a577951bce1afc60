"""Columns of numbers of which some are known only to be beyond a limit.

A censored cell parses to its limit's code: a typical value of its interval, just off the column's
grid. So it is a tie to the codec, and becomes an interval of scores or a token.
"""

from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from msgspec import structs

from partita.data.columns.base import CellValue, FloatArray, RawColumn, compute_range
from partita.data.columns.number import Number, infer_number_format, parse_numbers
from partita.data.formats.censoring import find_censored_cells
from partita.data.formats.number_format import NumberFormat
from partita.data.privacy import MIN_SUBJECT_COUNT, PrivacyPolicy
from partita.settings import Record

# The distance between codes, in steps of the grid, and at least relative to their magnitude.
_CODE_SPACING = 1e-6
_RELATIVE_CODE_SPACING = 1e-14
_POOLED_LIMIT_DIGITS = 2


class Limit(Record, frozen=True):
    """A spelling `text` of "under `value`" if `is_left`, and else of "over `value`".

    `value` is None if `text` has no number, as in `bdl`. `code` stands for it in a matrix.
    """

    text: str
    is_left: bool
    value: float | None
    code: float = 0.0


class CensoredNumber(Number, frozen=True, tag="censored"):
    """`low` and `high` include the codes of `limits`, and `measured_range` does not."""

    summary_title = "numbers with censored cells"

    limits: tuple[Limit, ...] = ()
    measured_range: tuple[float, float] = (0.0, 0.0)

    @classmethod
    def infer(cls, raw: RawColumn) -> Self | None:
        measured = _mask_censored_cells(raw)
        if measured is raw or measured.present_cells.empty or Number.infer(measured) is None:
            return None
        return cls.fit(raw)

    @classmethod
    def fit(cls, raw: RawColumn) -> Any:
        """Return a plain `Number` if no cell is censored."""
        measured = _mask_censored_cells(raw)
        number = measured.fit_type(Number)
        if measured is raw:
            return number
        return cls.wrap(number).fit_limits(raw.cells, PrivacyPolicy.for_rows(len(raw.cells)))

    @classmethod
    def wrap(cls, number: Number) -> Self:
        """A `Number` is the special case with no stored limit."""
        if isinstance(number, cls):
            return number
        return cls(**structs.asdict(number), measured_range=(number.low, number.high))

    def fit_limits(self, cells: pd.Series, policy: PrivacyPolicy) -> Self:
        """Keep the limits that `policy` allows, and pool the others on each side into one."""
        values, censored = self.parse_censored_cells(cells)
        scale = 10.0**self.decimals
        low, high = (np.array(compute_range(policy.generalize_values(values))) * scale).round()
        limits = []
        for is_left, side in censored.groupby("is_left"):
            side_policy = policy.select_rows(side.index.to_numpy())
            groups = pd.factorize(side["text"])[0]
            is_shared = side_policy.count_subjects(groups)[groups] >= MIN_SUBJECT_COUNT
            shared = side[is_shared].drop_duplicates("text").sort_values(["limit", "text"])
            limits += [
                Limit(text, bool(is_left), None if np.isnan(value) else value)
                for text, value in zip(shared["text"], shared["limit"], strict=True)
            ]
            rare = side_policy.generalize_values(side["limit"].mask(is_shared).to_numpy())
            if not np.isnan(rare).all():
                limits.append(self._create_pooled_limit(float(np.nanmedian(rare)), bool(is_left)))

        for index, limit in enumerate(limits):
            if limit.value is None:
                units = min(low - 1, 0) if limit.is_left else high + 1
            elif limit.is_left:
                units = np.floor((limit.value - abs(limit.value) / 2) * scale)
            else:
                units = np.ceil(limit.value * scale) + 1
            offset = (index + 1) * max(_CODE_SPACING, _RELATIVE_CODE_SPACING * abs(units))
            limits[index] = structs.replace(limit, code=float((units + offset) / scale))
        measured_range = float(low / scale), float(high / scale)
        column = structs.replace(self, limits=tuple(limits), measured_range=measured_range)
        low, high = compute_range(column.parse_cells(cells))
        return structs.replace(column, low=low, high=high)

    @property
    def can_be_part(self) -> bool:
        return False

    @property
    def codes(self) -> list[float]:
        return [limit.code for limit in self.limits]

    def get_measured_range(self) -> tuple[float, float]:
        return self.measured_range

    def describe(self) -> str:
        texts = ", ".join(limit.text for limit in self.limits)
        return f"{self.name} ({texts or 'too few to be drawn'})"

    def parse_censored_cells(self, cells: pd.Series) -> tuple[FloatArray, pd.DataFrame]:
        """Return the measured values, (N,), and `find_censored_cells` with each one's `limit`."""
        censored = find_censored_cells(cells)
        values = super().parse_cells(_mask_rows(cells, censored.index))
        digits = censored["digits"].reindex(range(len(cells))).rename(self.name)
        number_format = infer_number_format(digits, (self.format or NumberFormat()).decimal_mark)
        return values, censored.assign(limit=parse_numbers(digits, number_format)[censored.index])

    def parse_cells(self, cells: pd.Series) -> FloatArray:
        """A limit that is not stored counts as the nearest that is, or else as a measurement."""
        values, censored = self.parse_censored_cells(cells)
        values = values.copy()
        for _, group in censored.groupby("text"):
            text, is_left, _, value = group.iloc[0]
            end = self.measured_range[0 if is_left else 1]
            value = end if np.isnan(value) else value
            candidates = [
                (limit.text != text, abs((limit.value or end) - value), limit.code)
                for limit in self.limits
                if limit.is_left == is_left
            ]
            values[group.index] = min(candidates)[2] if candidates else round(value, self.decimals)
        return values

    def snap_values(self, values: FloatArray) -> FloatArray:
        """Move each value between the measured range and a code to the nearer of the two."""
        anchors = np.array([*self.measured_range, *self.codes])
        is_outside = (values < anchors[0]) | (values > anchors[1])
        values = values.copy()
        values[is_outside] = anchors[np.abs(values[is_outside, None] - anchors).argmin(1)]
        return values

    def format_cells(self, values: FloatArray) -> Any:
        values = self.snap_values(values)
        cells = pd.Series(super().format_cells(values))
        for limit in self.limits:
            cells[values == limit.code] = limit.text
        return cells

    def validate_fixed_cell(self, cell: CellValue, value: float) -> None:
        if value not in self.codes:
            low, high = self.measured_range
            Number.validate_fixed_cell(structs.replace(self, low=low, high=high), cell, value)

    def _create_pooled_limit(self, value: float, is_left: bool) -> Limit:
        value = float(f"{value:.{_POOLED_LIMIT_DIGITS}g}")
        digits = (self.format or NumberFormat()).format(pa.array([value]))[0]
        return Limit(f"{'<' if is_left else '>'}{digits}", is_left, value)


def _mask_censored_cells(raw: RawColumn) -> RawColumn:
    """Return `raw` itself if it has no censored cell."""
    if raw.cells.dtype.kind != "O" or raw.cells.dtype.name == "category":
        return raw
    rows = find_censored_cells(raw.cells).index
    return RawColumn(_mask_rows(raw.cells, rows), raw.settings) if len(rows) else raw


def _mask_rows(cells: pd.Series, rows: pd.Index) -> pd.Series:
    return cells.mask(np.isin(np.arange(len(cells)), rows)) if len(rows) else cells
