"""Columns of dates or timestamps."""

import zoneinfo
from datetime import timezone
from typing import Any, Self

import numpy as np
import pandas as pd

from partita.data.columns.base import (
    SECONDS_PER_DAY,
    FloatArray,
    NumericColumn,
    RawColumn,
    cast_cells,
    compute_range,
    mask_missing_markers,
    parse_dtype,
    reject_invalid_cells,
)
from partita.data.columns.category import Category
from partita.data.columns.date_format import format_date_text, infer_date_format, parse_date_text
from partita.data.columns.number import Number

_MICROSECONDS = {"D": SECONDS_PER_DAY * 10**6, "s": 10**6}
_HALF_MONTH = pd.Timedelta(days=15)
_FORMAT_SAMPLE_SIZE = 100
_COMPACT_DATE = r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d(\d{4}|\d{6})?"
_MIN_COMPACT_DATE = 19_000_101


class Date(NumericColumn, frozen=True, tag="date"):
    """A column whose values count the `unit`s since 1970-01-01, on the clocks of `time_zone`.

    Attributes:
        unit: "D" for days, or "s" for seconds.
        format: The format of text or integer cells, as in `date_format.py`; or else None.
        time_zone: The zone of cells that have one: an IANA name or a fixed offset.
    """

    summary_title = "dates"

    unit: str = "D"
    format: str | None = None
    time_zone: str = "UTC"

    @classmethod
    def infer(cls, raw: RawColumn) -> Self | None:
        if raw.has_datetime_dtype:
            return cls.fit(raw)
        if raw.has_numeric_dtype or all(map(str.isdecimal, raw.text_sample)):
            return cls.fit(raw) if has_compact_dates(raw) else None
        if raw.cells.dtype.kind == "m" or (raw.cells.dtype == "category" and Category.infer(raw)):
            return None
        if raw.value_type in ("date", "datetime"):
            return cls.fit(raw)
        date_format = _infer_format(raw)
        return None if date_format is None else cls._from_format(raw, date_format)

    @classmethod
    def fit(cls, raw: RawColumn) -> Self:
        is_native = raw.has_datetime_dtype or raw.value_type in ("date", "datetime")
        return cls._from_format(raw, None if is_native else _infer_format(raw))

    @classmethod
    def _from_format(cls, raw: RawColumn, date_format: str | None) -> Self:
        instants = _parse_instants(raw.cells, date_format)
        time_zone = _infer_time_zone(raw, instants, date_format)
        microseconds = _count_microseconds(instants, time_zone)
        present = microseconds[~np.isnan(microseconds)]
        unit = "s" if (present % _MICROSECONDS["D"]).any() else "D"
        decimals = next(count for count in (0, 3, 6) if not (present % 10 ** (6 - count)).any())
        low, high = compute_range(microseconds / _MICROSECONDS[unit])
        dtype = str(raw.cells.dtype)
        return cls(raw.name, dtype, decimals, low, high, unit, date_format, time_zone)

    def parse_cells(self, cells: pd.Series) -> FloatArray:
        instants = _parse_instants(cells, self.format)
        # A time that states no offset is already on the local clock.
        has_offsets = self.format is not None or _has_offsets(cells)
        microseconds = _count_microseconds(instants, self.time_zone if has_offsets else "UTC")
        step = _MICROSECONDS[self.unit] / 10**self.decimals
        return (microseconds / step).round() / 10**self.decimals

    def format_cells(self, values: FloatArray) -> Any:
        step = _MICROSECONDS[self.unit] // 10**self.decimals
        steps = (np.nan_to_num(values) * 10**self.decimals).round().astype(np.int64)
        clock = pd.Series((steps * step).astype("datetime64[us]")).mask(np.isnan(values))
        # Where the clocks change, a repeated time is the first and a skipped one moves forward.
        dates = clock.dt.tz_localize(
            self.time_zone, ambiguous=np.ones(len(clock), bool), nonexistent="shift_forward"
        )
        dtype = parse_dtype(self.dtype)
        if self.format is not None:
            is_monthly = "d" not in self.format
            text = format_date_text(dates + _HALF_MONTH if is_monthly else dates, self.format)
            if dtype.kind in "iuf":
                return pd.to_numeric(text).astype(dtype)
            return cast_cells(text.astype(object).where(text.notna(), None), self.dtype)
        if dtype.kind == "M":
            return (clock if _get_time_zone(dtype) is None else dates).astype(dtype)
        objects = (clock if self.time_zone == "UTC" else dates).dt.to_pydatetime()
        objects = clock.dt.date if self.unit == "D" else pd.Series(objects, dtype=object)
        return cast_cells(objects.where(clock.notna(), None), self.dtype)


def has_compact_dates(raw: RawColumn) -> bool:
    """Whether every cell is digits such as 20210705, which are a date with or without a time."""
    if raw.has_numeric_dtype and raw.fit_type(Number).low < _MIN_COMPACT_DATE:
        return False
    text = _convert_to_text(raw.present_cells)
    if text.empty or not text.str.fullmatch(_COMPACT_DATE).all():
        return False
    date_format = _infer_format(raw)
    return date_format is not None and not parse_date_text(text, date_format).hasnans


def _convert_to_text(cells: pd.Series) -> pd.Series:
    text = mask_missing_markers(cells).astype("str").str.strip()
    return text.str.removesuffix(".0") if cells.dtype.kind == "f" else text


def _infer_format(raw: RawColumn) -> str | None:
    text = _convert_to_text(raw.present_cells)
    sample = text.iloc[:: max(1, len(text) // _FORMAT_SAMPLE_SIZE)].tolist()
    return infer_date_format(text, sample, raw.settings.day_first)


def _parse_instants(cells: pd.Series, date_format: str | None) -> pd.Series:
    """Return UTC timestamps. Cells that are already dates need not have `date_format`."""
    is_native = pd.api.types.infer_dtype(cells) in ("date", "datetime") or cells.dtype.kind == "M"
    if date_format is None or is_native:
        present = mask_missing_markers(cells) if cells.dtype.kind != "M" else cells
        instants = pd.to_datetime(present, errors="coerce", utc=True)
    else:
        present = _convert_to_text(cells)
        instants = parse_date_text(present, date_format)
    expected = "a date" if date_format is None else f"a date in the format {date_format}"
    reject_invalid_cells(cells, (instants.isna() & present.notna()).to_numpy(bool), expected)
    return instants.astype("datetime64[us, UTC]")


def _count_microseconds(instants: pd.Series, time_zone: str) -> FloatArray:
    clock = instants.dt.tz_convert(time_zone).dt.tz_localize(None).to_numpy()
    return np.where(np.isnat(clock), np.nan, clock.astype(np.int64))


def _get_time_zone(dtype: Any) -> object:
    return getattr(getattr(dtype, "pyarrow_dtype", dtype), "tz", None)


def _has_offsets(cells: pd.Series) -> bool:
    return any(pd.Timestamp(cell).tz for cell in mask_missing_markers(cells).dropna().head(1))


def _infer_time_zone(raw: RawColumn, instants: pd.Series, date_format: str | None) -> str:
    """Return a zone that gives each cell its offset, or else the most frequent offset."""
    if raw.has_datetime_dtype:
        return str(_get_time_zone(raw.cells.dtype) or "UTC")
    if not (_has_offsets(raw.cells) if date_format is None else "z" in date_format):
        return "UTC"
    instants = instants.dropna()
    fields = _convert_to_text(raw.present_cells).str.extract(r":\d\d.*([+-])(\d\d):?(\d\d)?$")
    minutes = 60 * fields[1].astype(float).fillna(0) + fields[2].astype(float).fillna(0)
    offsets = pd.to_timedelta(minutes.mask(fields[0] == "-", -minutes), "min")
    if offsets.nunique() > 1:
        clock = instants.dt.tz_localize(None).to_numpy() + offsets.to_numpy()
        for name in sorted(zoneinfo.available_timezones()):
            is_candidate = instants.iloc[0].tz_convert(name).utcoffset() == offsets.iloc[0]
            if is_candidate and (instants.dt.tz_convert(name).dt.tz_localize(None) == clock).all():
                return name
    return str(timezone(offsets.mode().iloc[0]))
