"""Detection and enforcement of grids and calendars."""

import numpy as np
import pandas as pd
import pytest

from numeric_cases import ROW_COUNT, Fitted, create_bookings
from partita.data.tables.constraints.numeric_syntax import parse_numeric_constraint

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.mark.parametrize(("step", "offset"), [(5, 0), (500, 0), (0.25, 0), (1, 0.99), (7, 3)])
def test_grid_is_detected_despite_errors_and_snapped(step, offset):
    values = (np.random.default_rng(0).integers(-20, 60, ROW_COUNT) * step + offset).round(2)
    values[:5] += 1 if step > 1 else 0.13
    fitted = Fitted({"x": values.round(2)})
    assert fitted.descriptions == [f"x % {step} = {offset}"]
    assert fitted.count_violations(fitted.transformed) == 0
    decoded = fitted.numeric.inverse(fitted.transformed + 0.3 * step)
    np.testing.assert_array_equal(decoded, fitted.transformed)


@pytest.mark.parametrize(
    ("step", "offset", "expected"), [(15, 0, "t % 15min = 0"), (60, 30, "t % 1h = 30min")]
)
def test_clock_grid_is_described_and_parsed_with_units(step, offset, expected):
    minutes = np.random.default_rng(0).integers(0, 1440 // step, ROW_COUNT) * step + offset
    table = {"t": [f"{minute // 60:02d}:{minute % 60:02d}" for minute in minutes]}
    fitted = Fitted(table)
    assert fitted.descriptions == [expected]
    grid = parse_numeric_constraint(expected, fitted.schema, fitted.matrix)
    assert (grid.step, grid.offset) == (60 * step, 60 * offset)


@pytest.mark.parametrize("time_zone", [None, "America/New_York"])
def test_working_hours_are_consecutive_slots(time_zone):
    fitted = Fitted({"t": create_bookings(time_zone)})
    expected = "t is on Mon, Tue, Wed, Thu, Fri at 09:00 to 16:45 every 15 min"
    assert fitted.descriptions == [expected]
    indices = np.arange(fitted.transformed.min(), fitted.transformed.max() + 1)[:, None]
    dates = pd.DatetimeIndex(fitted.schema.format_table(fitted.numeric.inverse(indices)).t)
    slots = pd.date_range(dates[0], dates[-1], freq="15min")
    assert list(dates) == list(
        slots[(slots.day_of_week < 5) & (slots.hour >= 9) & (slots.hour < 17)]
    )


@pytest.mark.parametrize(
    ("dates", "expected"),
    [
        (pd.date_range("1960", periods=90, freq="MS"), "on day 1 of a month"),
        (pd.date_range("2001", periods=90, freq="ME"), "on the last day of a month"),
        (pd.date_range("2001", periods=90, freq="QE"), "on the last day of month 3, 6, 9, 12"),
        (pd.date_range("2001", periods=90, freq="W-WED"), "on Wed"),
        (
            pd.date_range("2021", periods=400, tz="America/Chicago").tz_convert(None),
            "at 00:00 in America/Chicago",
        ),
    ],
)
def test_calendar_index_counts_the_allowed_dates(dates, expected):
    fitted = Fitted({"t": dates})
    assert fitted.descriptions == [f"t is {expected}"]
    assert (np.diff(fitted.transformed[:, 0]) == 1).all()
    np.testing.assert_array_equal(fitted.numeric.inverse(fitted.transformed), fitted.matrix)


def test_gap_between_weekdays_counts_weekdays():
    start = create_bookings().normalize()
    gaps = np.random.default_rng(1).integers(1, 4, ROW_COUNT)
    end = np.busday_offset(start.to_numpy().astype("datetime64[D]"), gaps)
    fitted = Fitted({"start": start, "end": end})
    np.testing.assert_array_equal(fitted.transformed[:, 1], gaps)
    assert (fitted.sample().end.dt.day_of_week < 5).all()
