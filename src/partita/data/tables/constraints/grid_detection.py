"""Detects the grid of each number and the calendar of each date."""

import math
from collections.abc import Iterator

import numpy as np
from scipy.special import bdtr

from partita.data.columns.base import (
    SECONDS_PER_DAY,
    SECONDS_PER_HOUR,
    FloatArray,
    IntArray,
    NumericColumn,
)
from partita.data.columns.date import Date
from partita.data.tables.constraints.base import BoolArray
from partita.data.tables.constraints.calendars import (
    EPOCH_WEEKDAY,
    LAST_MONTH_DAY,
    Calendar,
    compute_first_days,
    compute_months,
    convert_to_local,
)
from partita.data.tables.constraints.evidence import (
    SIGNIFICANCE_LEVEL,
    compute_max_error_count,
    sample_rows,
)
from partita.data.tables.constraints.grids import Grid
from partita.data.tables.schema import Schema

_MAX_COLUMN_COUNT = 512
# The greatest common divisor of this many values is nearly always the step, and has no error.
_GROUP_SIZE = 10
_STEP_CANDIDATE_COUNT = 4
# A finer grid only reflects how many significant digits were written.
_MAX_POINT_COUNT = 1e8
# An off-grid value outside the others' range is a code, not an error, if it occurs this often.
_MIN_SENTINEL_COUNT = 5
_TIME_STEPS = (SECONDS_PER_HOUR, 1800, 1200, 900, 600, 300, 60)
_QUARTER_HOUR = 900
# A weekday, month or hour is unused if it has under this fraction of the rows of a used one.
_MAX_UNUSED_RATIO = 0.05
# Later months lack the days after this one.
_MAX_MONTH_DAY = 28
# pandas converts between time zones up to about the year 2262.
_MAX_ZONED_SECONDS = 9e9
# Zones with daylight saving, tried for timestamps that do not name theirs. A zone with a fixed
# offset needs no entry, as its calendar is also one in UTC.
_TIME_ZONES = (
    *("Europe/London", "Europe/Berlin", "Europe/Athens", "Australia/Sydney", "Pacific/Auckland"),
    *("America/New_York", "America/Chicago", "America/Denver", "America/Los_Angeles"),
)


def detect_grids(schema: Schema, matrix: FloatArray) -> Iterator[Grid | Calendar]:
    """Yield the grids of the first `_MAX_COLUMN_COUNT` numeric columns that are not parts."""
    rows = sample_rows(np.arange(len(matrix)))
    for column in schema.standalone_indices[:_MAX_COLUMN_COUNT]:
        number = schema.numbers[column]
        values = matrix[:, column]
        sample = values[rows][~np.isnan(values[rows])]
        if len(np.unique(sample)) <= 2:
            continue
        if isinstance(number, Date):
            grids: list[Grid] | list[Calendar] = _propose_calendars(column, number, sample)
        else:
            grids = _propose_grids(column, number, sample)
        for grid in grids:
            if _is_on_grid(grid, values):
                yield grid
                break


def _is_on_grid(grid: Grid | Calendar, values: FloatArray) -> bool:
    """Return whether `values` are on `grid`, but for errors among which there is no sentinel."""
    values, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    is_off = grid.find_off_grid(values)
    # The mode is no evidence: any grid through 0 holds in a column that is nearly all zeros.
    if counts[is_off].sum() > compute_max_error_count(int(counts.sum() - counts.max())):
        return False
    is_outside = (values < values[~is_off][0]) | (values > values[~is_off][-1])
    return not (counts[is_outside] >= _MIN_SENTINEL_COUNT).any()


def _propose_grids(column: int, number: NumericColumn, sample: FloatArray) -> list[Grid]:
    """Return the significant grids through the mode of `sample`, from the coarsest."""
    scale = 10.0**number.decimals
    if np.abs(sample).max() * scale > 2**53:  # the largest exact integer in float64
        return []
    units = (sample * scale).round().astype(np.int64)
    mode = _compute_mode(units)
    differences = units[units != mode] - mode
    if not len(differences):
        return []
    divisors = np.gcd.reduceat(np.abs(differences), np.arange(0, len(differences), _GROUP_SIZE))
    steps, counts = np.unique(divisors, return_counts=True)
    steps = np.append(steps[np.argsort(-counts)[:_STEP_CANDIDATE_COUNT]], np.gcd.reduce(steps))
    steps = steps[(steps > 1) & (steps * _MAX_POINT_COUNT > np.ptp(units))]
    grids = []
    for step in np.unique(steps)[::-1].tolist():
        is_on = differences % step == 0
        is_plausible = (~is_on).sum() <= compute_max_error_count(len(differences))
        # Decimal places that only a few cells have are no evidence for a step such as 0.03.
        ratio = step
        for _ in range(number.decimals):
            ratio = ratio // 10 if ratio % 10 == 0 else ratio
        chance = 1 / (ratio if ratio > 1 else step)
        if is_plausible and chance ** len(np.unique(differences[is_on])) < SIGNIFICANCE_LEVEL:
            grids.append(Grid(column, step / scale, mode % step / scale, number.decimals))
        if 2 * is_on.sum() > len(differences):
            # Values on a coarser grid are no evidence for a finer one.
            differences = differences[~is_on]
    return grids


def _propose_calendars(column: int, date: Date, sample: FloatArray) -> list[Calendar]:
    """Return the calendars that restrict `date`, from the one with the fewest slots."""
    unit_seconds = SECONDS_PER_DAY if date.unit == "D" else 1
    seconds = sample.astype(np.int64) * unit_seconds
    calendars = [_fit_calendar(column, unit_seconds, seconds, None)]
    # A column that has a zone is already on its local clock.
    is_utc = unit_seconds == 1 and date.time_zone == "UTC"
    is_in_range = max(-date.low, date.high) < _MAX_ZONED_SECONDS
    if is_utc and is_in_range and not _covers_all_hours(calendars[0]):
        calendars += [_fit_calendar(column, 1, seconds, zone) for zone in _TIME_ZONES]
    calendars = [c for c in calendars if c.slots_per_day < SECONDS_PER_DAY / unit_seconds]
    # Among zones that change their clocks together, the one with a slot at midnight is first.
    return sorted(calendars, key=lambda calendar: (calendar.slots_per_day, calendar.times[0] > 0))


def _covers_all_hours(calendar: Calendar) -> bool:
    return len(np.unique(calendar.times // SECONDS_PER_HOUR)) == 24


def _fit_calendar(
    column: int, unit_seconds: int, seconds: IntArray, time_zone: str | None
) -> Calendar:
    days, times = np.divmod(convert_to_local(seconds, time_zone), SECONDS_PER_DAY)
    month_day = _fit_month_day(days)
    weekdays = list(range(7))
    months = list(range(12))
    if month_day is None:
        weekdays = _fit_cycle(days + EPOCH_WEEKDAY, 7)
    else:
        months = _fit_cycle(compute_months(days), 12)
    time_step, time_ranges = _fit_times(days, times) if unit_seconds == 1 else (1, [(0, 0)])
    return Calendar(
        column, unit_seconds, time_zone, weekdays, month_day, months, time_step, time_ranges
    )


def _fit_month_day(days: IntArray) -> int | None:
    """Return the day of the month on which all `days` fall, if there is one."""
    month_days = days + 1 - compute_first_days(compute_months(days))
    is_last = compute_months(days + 1) > compute_months(days)
    mode = min(_compute_mode(month_days), _MAX_MONTH_DAY)
    for month_day, is_match in ((LAST_MONTH_DAY, is_last), (mode, month_days == mode)):
        if _is_restricted(days, is_match, 1 / _MAX_MONTH_DAY, _MAX_MONTH_DAY):
            return month_day
    return None


def _fit_times(days: IntArray, times: IntArray) -> tuple[int, list[tuple[int, int]]]:
    """Return the `time_step` and the `time_ranges` of a calendar."""
    seconds = days * SECONDS_PER_DAY + times
    mode = _compute_mode(times)
    steps = (s for s in _TIME_STEPS if _is_restricted(seconds, (times - mode) % s == 0, 1 / s, s))
    step = next(steps, 1)
    hours = _fit_cycle(seconds // SECONDS_PER_HOUR, 24)
    slots = np.arange(mode % step, SECONDS_PER_DAY, step)
    if len(hours) < 24:
        slots = slots[np.isin(slots // SECONDS_PER_HOUR, hours)]
        used = times[np.isin(times, slots)] / _QUARTER_HOUR
        quarters = slots / _QUARTER_HOUR
        slots = slots[(quarters >= np.floor(used.min())) & (quarters <= np.ceil(used.max()))]
    runs = np.split(slots, np.flatnonzero(np.diff(slots) > step) + 1)
    return step, [(int(run[0]), int(run[-1])) for run in runs]


def _fit_cycle(values: IntArray, period: int) -> list[int]:
    """Return the remainders modulo `period` that `values` use; all if that could be chance."""
    remainders = values % period
    counts = np.bincount(remainders, minlength=period)
    is_used = counts > _MAX_UNUSED_RATIO * counts[remainders].mean()
    subset_count = math.comb(period, is_used.sum())
    is_match = is_used[remainders]
    if np.ptp(values) > period and _is_restricted(values, is_match, is_used.mean(), subset_count):
        return np.flatnonzero(is_used).tolist()
    return list(range(period))


def _is_restricted(
    values: IntArray, is_match: BoolArray, chance: float, candidate_count: int
) -> bool:
    """Return whether nearly all `values` match a pattern, and more distinct ones than by `chance`.

    The pattern was chosen among `candidate_count` others, for which the level is corrected.
    """
    if (~is_match).sum() > compute_max_error_count(len(values)):
        return False
    error_count = len(np.unique(values[~is_match]))
    p_value = bdtr(error_count, len(np.unique(values)), 1 - chance)
    return bool(p_value < SIGNIFICANCE_LEVEL / candidate_count)


def _compute_mode(values: IntArray) -> int:
    unique_values, counts = np.unique(values, return_counts=True)
    return int(unique_values[counts.argmax()])
