"""Each column type parses its cells, and formats the values as the same cells."""

from datetime import date, time, timedelta
from decimal import Decimal

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from partita import PartitaError
from partita.data.columns.category import Category
from partita.data.columns.date import Date
from partita.data.columns.duration import Duration
from partita.data.columns.identifier import Identifier
from partita.data.columns.number import Number
from partita.data.dataset import Dataset
from partita.data.reading import read_data
from partita.data.tables.schema import Schema
from partita.runtime import rng
from partita.settings import make_settings

ROW_COUNT = 60
SEEDS = st.integers(0, 2**32 - 1)
GERMAN_MARKS = str.maketrans(",.", ".,")

NUMBER_SPELLINGS = {
    "fixed": lambda x: f"{x:.2f}",
    "thousands": lambda x: f"{x:,.1f}",
    "german": lambda x: f"{x:,.2f} €".translate(GERMAN_MARKS),
    "french": lambda x: f"{x:,.1f}".replace(",", "\u202f").replace(".", ","),
    "swiss": lambda x: f"CHF {abs(x):,.2f}".replace(",", "'"),
    "dollars": lambda x: f"{'-' if x < 0 else ''}${abs(x):,.2f}",
    "accounting": lambda x: f"({-x:.2f})" if x < 0 else f"{x:.2f}",
    "percent": lambda x: f"{x:+.1f}%",
    "unit": lambda x: f"{x:.1f} µg/m3",
    "scientific": lambda x: f"{x * 1e-30:.3E}",
    "wide-range": lambda x: f"{10 ** (-abs(x) / 100):.2e}",
}
DATE_SPELLINGS = {
    "iso": lambda t: f"{t:%Y-%m-%d}",
    "german": lambda t: f"{t:%d.%m.%Y}",
    "unpadded": lambda t: f"{t.month}/{t.day}/{t.year} {t.hour % 12 or 12}:{t:%M %p}",
    "excel": lambda t: f"{t:%d-%b-%y}",
    "words": lambda t: f"{t:%A, %B} {t.day}, {t.year}",
    "sas": lambda t: f"{t:%d%b%Y:%H:%M:%S}".upper(),
    "compact": lambda t: f"{t:%Y%m%d}",
    "compact-time": lambda t: f"{t:%Y%m%d%H%M%S}",
    "month": lambda t: f"{t:%Y-%m}",
    "utc": lambda t: t.tz_convert("UTC").isoformat(timespec="milliseconds")[:-6] + "Z",
    "offset": lambda t: t.tz_convert("+05:30").isoformat(timespec="microseconds"),
    "daylight": lambda t: f"{t:%Y-%m-%d %H:%M:%S%z}",
}
DURATION_SPELLINGS = {
    "clock": lambda s: f"{s // 3600 % 24:02}:{s // 60 % 60:02}",
    "half-day": lambda s: f"{s // 3600 % 12 or 12}:{s // 60 % 60:02} {'ap'[s // 43200 % 2]}m",
    "hours": lambda s: f"{'-' * (s % 2)}{s // 3600}:{s // 60 % 60:02}:{s % 60:02}",
    "lap": lambda s: f"{s // 6000 % 9}:{s % 6000 / 100:05.2f}",
    "pandas": lambda s: str(pd.Timedelta(seconds=s)),
    "iso": lambda s: f"PT{s // 3600}H{s // 60 % 60}M",
    "words": lambda s: f"{s // 3600}h {s // 60 % 60}min",
}


def infer_schema(cells, name="x", **options):
    """Return the schema of `cells` and a filler column, as it is saved and loaded."""
    table = pd.DataFrame({name: cells, "filler": 0.5})
    schema, _ = Schema.infer(table, make_settings(**options))
    return msgspec.json.decode(msgspec.json.encode(schema), type=Schema), table


def assert_round_trip(cells, expected_type):
    schema, table = infer_schema(cells)
    assert type(schema.columns[0]) is expected_type
    pd.testing.assert_frame_equal(
        schema.format_table(schema.parse_table(table)), table, check_exact=True
    )


def draw_timestamps(seed):
    """Return working hours, which no change of the clocks repeats."""
    random = np.random.default_rng(seed)
    days = pd.Timestamp("2011-01-01") + pd.to_timedelta(random.integers(0, 3000, ROW_COUNT), "D")
    times = pd.to_timedelta(random.integers(8 * 3600e6, 18 * 3600e6, ROW_COUNT), "us")
    return (days + times).tz_localize("America/New_York")


@pytest.mark.parametrize("spelling", NUMBER_SPELLINGS)
@settings(max_examples=5)
@given(SEEDS)
def test_number_text_round_trips(spelling, seed):
    values = np.random.default_rng(seed).normal(0, 3000, ROW_COUNT)
    assert_round_trip([*map(NUMBER_SPELLINGS[spelling], values), None], Number)


@pytest.mark.parametrize("spelling", DATE_SPELLINGS)
@settings(max_examples=3)
@given(SEEDS)
def test_date_text_round_trips(spelling, seed):
    assert_round_trip([*map(DATE_SPELLINGS[spelling], draw_timestamps(seed)), None], Date)


@pytest.mark.parametrize("spelling", DURATION_SPELLINGS)
@settings(max_examples=5)
@given(SEEDS)
def test_duration_text_round_trips(spelling, seed):
    seconds = [1, *np.random.default_rng(seed).integers(0, 200_000, ROW_COUNT).tolist()]
    assert_round_trip([*map(DURATION_SPELLINGS[spelling], seconds), None], Duration)


@settings(max_examples=15)
@given(
    st.sampled_from(
        [
            ["02134", "90210"],
            ["1,2", "2", "1,2,3"],
            ["3G", "4G"],
            ["1.2.3", "1.10.0"],
            ["1:20", "1:40"],
        ]
    ),
    SEEDS,
)
def test_codes_and_answers_round_trip_as_categories(choices, seed):
    assert_round_trip(np.random.default_rng(seed).permutation(choices * 10), Category)


@pytest.mark.parametrize(
    ("cells", "dtype", "expected_type"),
    [
        ([1, 7], "Int16", Number),
        ([1, 7], "uint8[pyarrow]", Number),
        ([1, 7], object, Number),
        ([0.1, 7], "float[pyarrow]", Number),
        ([True, False], "boolean", Number),
        ([Decimal("1.10"), Decimal("20.25")], object, Number),
        ([Decimal("1.10"), Decimal("20.25")], pd.ArrowDtype(pa.decimal128(9, 2)), Number),
        ([-(2**53) - 1, 7], "Int64", Category),
        (["a", "b"], object, Category),
        (["a", "b"], "string", Category),
        (["a", "b"], pd.ArrowDtype(pa.string()), Category),
        (["low", "high"], pd.CategoricalDtype(["low", "mid", "high"], ordered=True), Category),
        ([1, 7], pd.CategoricalDtype(pd.interval_range(0, 9, 3), ordered=True), Category),
        ([20210705, 20220131], "Int64", Date),
        ([date(1850, 6, 1), date(2020, 6, 1)], object, Date),
        ([date(1850, 6, 1), date(2020, 6, 1)], "date32[pyarrow]", Date),
        (["2020-01-01 09:00:00.250", "2020-07-01 09:00:00.000"], "datetime64[ms]", Date),
        (["2020-01-01 09:00", "2020-07-01 09:00"], "datetime64[s, Europe/Berlin]", Date),
        (["2020-01", "2020-07"], "period[M]", Date),
        ([time(9, 30), time(17, 0, 5)], object, Duration),
        ([timedelta(3, 5), timedelta(-1)], "timedelta64[s]", Duration),
    ],
    ids=str,
)
def test_dtype_round_trips(cells, dtype, expected_type):
    assert_round_trip(pd.Series([*cells * 5, None], dtype=dtype), expected_type)


def test_date_with_offsets_parses_to_local_time():
    cells = ["2023-01-10T09:00:00+01:00", "2023-07-10T09:00:00+02:00"]
    schema, table = infer_schema(cells)
    assert (schema.parse_table(table)[:, 0] % 86_400).tolist() == [9 * 3600] * 2


def test_date_with_offsets_of_no_zone_keeps_instants():
    cells = ["2023-01-10T09:00:00+01:00", "2023-01-10T10:00:00+01:00", "2023-01-10T09:00:00-05:00"]
    schema, table = infer_schema(cells)
    assert schema.format_table(schema.parse_table(table))["x"][2] == "2023-01-10T15:00:00+01:00"


def test_codec_keeps_tiny_values():
    values = [float(f"{x:.2e}") for x in 10 ** np.random.default_rng(0).uniform(-40, 0, 300)]
    options = make_settings(tokens="none")
    dataset = Dataset.from_raw(read_data(pd.DataFrame({"p": values}), options), options)
    codec, compact = dataset.codec, dataset.compact
    decoded = codec.decode(codec.encode(compact, rng.create_generator(0)))["p"]
    assert np.quantile(np.abs(np.log10(decoded / values)), 0.95) < 1  # the tails are generalised
    assert decoded.tolist() == [float(f"{value:.2e}") for value in decoded]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["01/02/2020", "03/04/2020"], "column 'x' is ambiguous.*day_first"),
        (["1,250", "2,400"], "'1,250' in column 'x' may separate thousands or decimals"),
        (["84.1 kg", "70.2 kg", "180 lb"], "Row 3 of column 'x' holds '180 lb'.*number in kg"),
        (["25.09.2021", "31.02.2021", "26.09.2021"], "Row 2 of column 'x' holds '31.02.2021'"),
    ],
)
def test_ambiguous_or_invalid_cell_raises_with_column(cells, message):
    with pytest.raises(PartitaError, match=message):
        infer_schema(cells)


@pytest.mark.parametrize(
    "template",
    [
        "{}@example.org",
        "+49 30 {}",
        "(555) 010-{:.4}",
        "030 {}",
        "4111 1111 1111 {:.4}",
        "DE89 3704 0044 {}",
        "0{}",
        "{}",
    ],
)
@settings(max_examples=3)
@given(SEEDS)
def test_repeated_contact_details_are_identifiers(template, seed):
    numbers = np.random.default_rng(seed).integers(10**8, 10**9, 10).repeat(8)
    schema, _ = infer_schema([template.format(str(number)) for number in numbers])
    assert schema.columns[0] == Identifier("x", "str")


@pytest.mark.parametrize("dtype", ["int64", "UInt64", "float64"])
@pytest.mark.parametrize("digit_count", [8, 9, 15])
def test_account_numbers_are_replaced_in_their_dtype(dtype, digit_count):
    numbers = np.random.default_rng(0).integers(10 ** (digit_count - 1), 10**digit_count, 40)
    schema, _ = infer_schema(pd.Series(numbers.repeat(5), dtype=dtype))
    ids = schema.format_table(np.zeros((2, 1)), start_index=5)["x"]
    pd.testing.assert_series_equal(ids, pd.Series([6, 7], dtype=dtype, name="x"))


@pytest.mark.parametrize(
    ("name", "mean", "sigma"),
    [("revenue", 1e9, 2), ("reads", 3e7, 0.2), ("timestamp", 1.7e9, 0.01)],
)
def test_large_measurements_are_numbers(name, mean, sigma):
    values = np.random.default_rng(0).lognormal(np.log(mean), sigma, 200).astype(int)
    assert type(infer_schema(values, name)[0].columns[0]) is Number
