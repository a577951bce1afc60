"""Columns of durations or times of day."""

import datetime
import re
from typing import Any, Self

import numpy as np
import pandas as pd

from partita.data.columns.base import (
    SECONDS_PER_DAY,
    SECONDS_PER_HOUR,
    FloatArray,
    NumericColumn,
    RawColumn,
    cast_cells,
    compute_range,
    mask_missing_markers,
    reject_invalid_cells,
)
from partita.data.formats.number_inference import has_few_values
from partita.settings import Record

_SECONDS = {"d": SECONDS_PER_DAY, "h": SECONDS_PER_HOUR, "m": 60, "s": 1}
_HALF_DAY = SECONDS_PER_DAY // 2
_MAX_DECIMALS = 6
# Text of which a smaller share matches is not durations with a few errors.
_MIN_MATCHING_SHARE = 0.9
_DAYS = r"(?:(?P<d>-?\d+) days?,? \+?|-)?"
_SECOND = r"(?P<s>[0-5]\d(?:\.\d+)?)"
# Each named group is a field of `_SECONDS`, or `half` for AM and PM.
_PATTERNS = tuple(
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"{_DAYS}(?P<h>\d+):(?P<m>[0-5]\d)(?::{_SECOND})?(?: ?(?P<half>[ap]m))?",
        rf"-?(?P<m>\d+):{_SECOND}",
        r"-?P(?:(?P<d>\d+)D)?T(?:(?P<h>\d+)H)?(?:(?P<m>\d+)M)?(?:(?P<s>\d+(?:\.\d+)?)S)?",
        r"-?(?:(?P<d>\d+) ?d(?:ays?)? ?)?(?:(?P<h>\d+) ?h(?:ours?|rs?)? ?)?"
        r"(?:(?P<m>\d+) ?m(?:in(?:ute)?s?)? ?)?(?:(?P<s>\d+(?:\.\d+)?) ?s(?:ec(?:ond)?s?)?)?",
    )
)


class _Field(Record, frozen=True):
    """`prefix`, and then a count of `unit` that is padded with zeros to `width` digits."""

    prefix: str
    unit: str
    width: int


class Duration(NumericColumn, frozen=True, tag="duration"):
    """A column whose values are seconds: those since midnight, for a time of day.

    Attributes:
        fields: The fields of text cells, from the largest unit. Other cells have none.
        suffix: The text after the last field. If it ends with "AM", the clock has 12 hours.
        is_time: Whether the cells are `datetime.time` objects.
    """

    summary_title = "times and durations"

    fields: tuple[_Field, ...] = ()
    suffix: str = ""
    is_time: bool = False

    @classmethod
    def infer(cls, raw: RawColumn) -> Self | None:
        if raw.cells.dtype.kind == "m":
            return cls.fit(raw)
        if raw.has_numeric_dtype or raw.cells.dtype == "category":
            return None
        if raw.value_type in ("time", "timedelta"):
            return cls.fit(raw)
        matches = [match for match in map(_match_cell, raw.text_sample) if match]
        # One field is a number with a unit, and a few values may be ratios such as 1:20.
        if max(map(_count_fields, matches), default=0) < 2 or has_few_values(raw.text_sample):
            return None
        return cls.fit(raw) if len(matches) >= _MIN_MATCHING_SHARE * len(raw.text_sample) else None

    @classmethod
    def fit(cls, raw: RawColumn) -> Self:
        values = _parse_seconds(raw.cells)
        present = values[~np.isnan(values)]
        decimals = next(d for d in range(_MAX_DECIMALS + 1) if (present.round(d) == present).all())
        fields: tuple[_Field, ...] = ()
        suffix = ""
        if raw.value_type == "string":
            fields, suffix = _infer_fields(raw.present_cells.astype(str).str.strip().unique())
        low, high = compute_range(values)
        is_time = raw.value_type == "time"
        return cls(raw.name, str(raw.cells.dtype), decimals, low, high, fields, suffix, is_time)

    def parse_cells(self, cells: pd.Series) -> FloatArray:
        return _parse_seconds(cells)

    def format_cells(self, values: FloatArray) -> Any:
        cells = [None if np.isnan(value) else self._format_cell(value) for value in values.tolist()]
        return cast_cells(cells, self.dtype)

    def _format_cell(self, seconds: float) -> object:
        if not self.fields:
            duration = datetime.timedelta(seconds=seconds)
            return (datetime.datetime.min + duration).time() if self.is_time else duration
        text, suffix = "", self.suffix
        step = _SECONDS[self.fields[-1].unit]
        remainder = round(seconds / step, self.decimals) * step
        # As in Python, only the days of "-1 days +23:00:00" are negative.
        if remainder < 0 and not (self.fields[0].unit == "d" and ":" in self.fields[-1].prefix):
            text, remainder = "-", -remainder
        if suffix.lower().endswith("am"):
            is_afternoon, remainder = divmod(remainder, _HALF_DAY)
            suffix = suffix.translate(str.maketrans("aA", "pP")) if is_afternoon else suffix
            remainder += _HALF_DAY if remainder < _SECONDS["h"] else 0
        for field in self.fields[:-1]:
            count, remainder = divmod(remainder, _SECONDS[field.unit])
            text += f"{field.prefix}{count:0{field.width}.0f}"
        last = self.fields[-1]
        width = last.width + (self.decimals + 1 if self.decimals else 0)
        return f"{text}{last.prefix}{remainder / step:0{width}.{self.decimals}f}{suffix}"


def _match_cell(cell: str) -> re.Match[str] | None:
    matches = (pattern.fullmatch(cell) for pattern in _PATTERNS)
    return next((match for match in matches if match and _count_fields(match)), None)


def _list_units(match: re.Match[str]) -> list[str]:
    return [unit for unit in _SECONDS if match.groupdict().get(unit)]


def _count_fields(match: re.Match[str]) -> int:
    return len(_list_units(match))


def _infer_fields(cells: Any) -> tuple[tuple[_Field, ...], str]:
    """Return the fields and the suffix of the cell that has the most, with the least padding."""
    matches = [match for match in map(_match_cell, cells) if match]
    example = max(matches, key=lambda match: (_count_fields(match), len(match[0].lstrip("-"))))
    fields = []
    end = 1 if example[0].startswith("-") else 0
    for unit in _list_units(example):
        counts = [count for match in matches if (count := match.groupdict().get(unit))]
        width = min(len(count.partition(".")[0]) for count in counts)
        is_padded = ":" in example[0] or any(re.match(r"0\d", count) for count in counts)
        prefix = example[0][end : example.start(unit)].replace("+", "")
        fields.append(_Field(prefix, unit, min(width, 2) if is_padded and unit != "d" else 1))
        end = example.end(unit)
    suffix = example[0][end:]
    if example.groupdict().get("half"):
        suffix = suffix.translate(str.maketrans("pP", "aA"))
    return tuple(fields), suffix


def _parse_seconds(cells: pd.Series) -> FloatArray:
    if cells.dtype.kind == "m":
        values = cells.dt.total_seconds().to_numpy(float, na_value=np.nan)
        return values.round(_MAX_DECIMALS)
    codes, unique_cells = pd.factorize(mask_missing_markers(cells))
    values = np.array([*map(_parse_cell, unique_cells), np.nan])[codes]
    reject_invalid_cells(
        cells, np.isnan(values) & (codes >= 0), "a time or a duration", "--category"
    )
    return values.round(_MAX_DECIMALS)


def _parse_cell(cell: object) -> float:
    if isinstance(cell, datetime.timedelta):
        return cell.total_seconds()
    match = _match_cell(str(cell).strip())
    if match is None:
        return np.nan
    counts = {unit: float(match[unit]) for unit in _list_units(match)}
    if half := match.groupdict().get("half"):
        counts["h"] = counts["h"] % 12 + (12 if half.lower() == "pm" else 0)
    seconds = sum(count * _SECONDS[unit] for unit, count in counts.items())
    is_negated = match[0].startswith("-") and counts.get("d", 0) >= 0
    return -seconds if is_negated else seconds
