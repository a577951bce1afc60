"""The grid of a date column: the days, and the times of day, at which its values lie."""

from functools import cached_property

import numpy as np
import pandas as pd

from partita.data.columns.base import SECONDS_PER_DAY, FloatArray, IntArray
from partita.data.tables.constraints.grids import BaseGrid, format_name
from partita.data.tables.schema import Schema

# 1970-01-01 was a Thursday, and weekday 0 is Monday.
EPOCH_WEEKDAY = 3
LAST_MONTH_DAY = 0

_WEEKDAY_NAMES = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")


class Calendar(BaseGrid, frozen=True, dict=True, tag="calendar"):
    """The allowed slots of a date column. The model sees a date's index among them.

    Attributes:
        unit_seconds: The length of the column's unit: 1 or 86,400.
        time_zone: The zone in which the other fields apply, or None for UTC.
        weekdays: The allowed weekdays, from 0 for Monday. Unused if `month_day` is set.
        month_day: The only allowed day of a month, from 1; `LAST_MONTH_DAY`; or None for any.
        months: The allowed months, from 0 for January. Unused unless `month_day` is set.
        time_step: The seconds between consecutive slots of a time range.
        time_ranges: The first and last slot of each part of a day, in seconds since midnight.
    """

    unit_seconds: int
    time_zone: str | None
    weekdays: list[int]
    month_day: int | None
    months: list[int]
    time_step: int
    time_ranges: list[tuple[int, int]]

    @cached_property
    def times(self) -> IntArray:
        """The slots of one day, in seconds since midnight."""
        ranges = [np.arange(first, last + 1, self.time_step) for first, last in self.time_ranges]
        return np.concatenate(ranges)

    @property
    def slots_per_day(self) -> float:
        """The mean over a year."""
        day_share = len(self.weekdays) / 7 if self.month_day is None else len(self.months) / 365
        return day_share * len(self.times)

    def describe(self, schema: Schema) -> str:
        clauses = []
        if self.month_day is not None:
            day = "the last day" if self.month_day == LAST_MONTH_DAY else f"day {self.month_day}"
            months = ", ".join(str(month + 1) for month in self.months)
            period = "a month" if len(self.months) == 12 else f"month {months}"
            clauses.append(f"on {day} of {period}")
        elif len(self.weekdays) < 7:
            clauses.append(f"on {', '.join(_WEEKDAY_NAMES[day] for day in self.weekdays)}")
        if self.unit_seconds == 1:
            ranges = (" to ".join(map(_format_time, sorted({*ends}))) for ends in self.time_ranges)
            clauses.append(f"at {', '.join(ranges)}")
            if self.time_step > 1 and len(self.times) > len(self.time_ranges):
                clauses.append(f"every {self.time_step // 60} min")
        if self.time_zone is not None:
            clauses.append(f"in {self.time_zone}")
        return f"{format_name(schema, self.column)} is {' '.join(clauses)}"

    def compute_floor_indices(self, values: FloatArray) -> FloatArray:
        indices = values.copy()
        is_finite = np.isfinite(values)
        seconds = np.floor(values[is_finite] * self.unit_seconds).astype(np.int64)
        days, times = np.divmod(convert_to_local(seconds, self.time_zone), SECONDS_PER_DAY)
        day_indices = self._compute_day_indices(days)
        times[self._compute_days(day_indices) < days] = SECONDS_PER_DAY
        time_indices = np.searchsorted(self.times, times, "right") - 1
        indices[is_finite] = day_indices * len(self.times) + time_indices
        return indices

    def compute_values(self, indices: FloatArray) -> FloatArray:
        values = indices.copy()
        is_finite = np.isfinite(indices)
        day_indices, time_indices = np.divmod(indices[is_finite].astype(np.int64), len(self.times))
        seconds = self._compute_days(day_indices) * SECONDS_PER_DAY + self.times[time_indices]
        values[is_finite] = _convert_to_utc(seconds, self.time_zone) / self.unit_seconds
        return values

    def _compute_day_indices(self, days: IntArray) -> IntArray:
        """Return the index of the last allowed day at or before each of `days`."""
        if self.month_day is None:
            return _compute_cycle_indices(days + EPOCH_WEEKDAY, self.weekdays, 7)
        months = compute_months(days - (self.month_day - 1))
        return _compute_cycle_indices(months, self._start_months, 12)

    def _compute_days(self, indices: IntArray) -> IntArray:
        if self.month_day is None:
            return _compute_cycle_values(indices, self.weekdays, 7) - EPOCH_WEEKDAY
        months = _compute_cycle_values(indices, self._start_months, 12)
        return compute_first_days(months) + (self.month_day - 1)

    @property
    def _start_months(self) -> list[int]:
        """The months from whose start `month_day` counts: a last day is day 0 of the next."""
        shift = 1 if self.month_day == LAST_MONTH_DAY else 0
        return sorted((month + shift) % 12 for month in self.months)


def compute_months(days: IntArray) -> IntArray:
    """Convert days since 1970 to months since 1970."""
    return days.astype("datetime64[D]").astype("datetime64[M]").astype(np.int64)


def compute_first_days(months: IntArray) -> IntArray:
    """Convert months since 1970 to their first days, in days since 1970."""
    return months.astype("datetime64[M]").astype("datetime64[D]").astype(np.int64)


def convert_to_local(seconds: IntArray, time_zone: str | None) -> IntArray:
    """Convert `seconds` since 1970 from UTC to the wall-clock time of `time_zone`."""
    if time_zone is None:
        return seconds
    dates = pd.DatetimeIndex(seconds.astype("datetime64[s]"), tz="UTC").tz_convert(time_zone)
    return dates.tz_localize(None).to_numpy().astype(np.int64)


def _convert_to_utc(seconds: IntArray, time_zone: str | None) -> IntArray:
    """A repeated wall-clock time is its first occurrence, and a skipped one moves forward."""
    if time_zone is None:
        return seconds
    dates = pd.DatetimeIndex(seconds.astype("datetime64[s]")).tz_localize(
        time_zone, ambiguous=np.ones(len(seconds), bool), nonexistent="shift_forward"
    )
    return dates.tz_convert(None).to_numpy().astype(np.int64)


def _compute_cycle_indices(values: IntArray, allowed: list[int], period: int) -> IntArray:
    """Return the floor index of `values` among the integers that are `allowed` modulo `period`."""
    cycles, remainders = np.divmod(values, period)
    return cycles * len(allowed) + np.searchsorted(allowed, remainders, "right") - 1


def _compute_cycle_values(indices: IntArray, allowed: list[int], period: int) -> IntArray:
    cycles, ranks = np.divmod(indices, len(allowed))
    return cycles * period + np.array(allowed)[ranks]


def _format_time(seconds: int) -> str:
    minutes, second = divmod(seconds, 60)
    return f"{minutes // 60:02}:{minutes % 60:02}" + (f":{second:02}" if second else "")
