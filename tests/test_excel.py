"""Excel workbooks hold every value exactly, or are not written."""

from datetime import date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pytest
import xlsxwriter
from hypothesis import example, given
from hypothesis import strategies as st
from python_calamine import CalamineWorkbook

from partita import PartitaError
from partita.data.formats.layout import FileLayout
from partita.data.formats.table_files import read_table, write_table
from partita.settings import make_settings

# pandas and calamine attribute some deprecation warnings to their own modules.
pytestmark = pytest.mark.filterwarnings("error::DeprecationWarning")


def round_trip_table(table, directory):
    """Write `table`, and return the worksheet's rows as calamine reads them."""
    write_table([table], directory / "table.xlsx", FileLayout(), [])
    with CalamineWorkbook.from_path(directory / "table.xlsx") as workbook:
        return workbook.get_sheet_by_index(0, load_merged_cells=False).to_python()


def create_workbook(path, is_data_visible=True):
    """Write a chart sheet, two hidden worksheets and the worksheet `data`, in that order."""
    with xlsxwriter.Workbook(path) as workbook:
        chart_sheet = workbook.add_chartsheet("chart")
        chart = workbook.add_chart({"type": "line"})
        chart.add_series({"values": "=data!$A$2:$A$3"})
        chart_sheet.set_chart(chart)
        for name in ("hidden", "very_hidden", "data"):
            workbook.add_worksheet(name).write_column(0, 0, [name, 1, 2])
        workbook.get_worksheet_by_name("hidden").hide()
        workbook.get_worksheet_by_name("very_hidden").very_hidden()
        if not is_data_visible:
            workbook.get_worksheet_by_name("data").hide()


def test_write_uses_text_only_where_a_native_cell_is_inexact(tmp_path):
    cases = [
        (0.1 + 0.2, 0.30000000000000004),
        (np.inf, "inf"),
        (-np.inf, "-inf"),
        (True, True),
        (np.int64(7), 7),
        (10**15 - 1, 999_999_999_999_999),
        (-(10**15) - 1, "-1000000000000001"),
        (2**64 - 1, "18446744073709551615"),
        (Decimal("1.25"), 1.25),
        (Decimal("0.12345678901234567890"), "0.12345678901234567890"),
        (date(1850, 6, 1), "1850-06-01"),
        (date(2020, 6, 1), datetime(2020, 6, 1)),
        (datetime(1900, 1, 1, 6), "1900-01-01 06:00:00"),
        (datetime(1900, 3, 1), datetime(1900, 3, 1)),
        (datetime(9999, 1, 1, 1, 2, 3, 456000), datetime(9999, 1, 1, 1, 2, 3, 456000)),
        (datetime(2020, 1, 1, 1, 2, 3, 456789), "2020-01-01 01:02:03.456789"),
        (pd.Timestamp("2020-01-01 00:00:00.000000001"), "2020-01-01 00:00:00.000000001"),
        (pd.Timestamp("2020-01-01 12:00+02:00"), "2020-01-01T12:00:00+02:00"),
        (time(1, 2, 3), "01:02:03"),
        (timedelta(days=3), "3 days, 0:00:00"),
        ("x" * 32_767, "x" * 32_767),
        (pd.NaT, None),
    ]
    values, expected = zip(*cases, strict=True)
    table = pd.DataFrame({2**60: pd.Series(values, dtype=object), "next": np.float32(0.1)})
    write_table([table[:3], table[3:]], tmp_path / "table.xlsx", FileLayout(), [])
    header, *rows = openpyxl.load_workbook(tmp_path / "table.xlsx").active.values
    assert header == ("1152921504606846976", "next")
    assert rows == [(cell, 0.1) for cell in expected]


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1))
@example([5e-324, 1.7976931348623157e308, 1e22])
def test_floats_round_trip(tmp_path_factory, values):
    rows = round_trip_table(pd.DataFrame({"x": values}), tmp_path_factory.mktemp("floats"))
    assert rows[1:] == [[value] for value in values]


@given(
    st.lists(st.sampled_from(["_x0041", "_", "x", "\x01", "\r", "\n", " ", "<r>", "</r>", "😀"]))
)
@example(["<r>", "_x0041", "_", "</r>"])
@example(["_x0041", "_x0041", "_"])
@example(["_x0041", "\r"])
def test_text_round_trips_or_is_rejected(tmp_path_factory, fragments):
    text = "".join(fragments)
    table = pd.DataFrame({"text": [text], "next": [1]})
    directory = tmp_path_factory.mktemp("text")
    if any(f"_x0041{suffix}" in text for suffix in ("_x0041_", "\x01", "\r")):
        with pytest.raises(PartitaError, match="row 1, column 1 contains '_x0041"):
            round_trip_table(table, directory)
    else:
        assert round_trip_table(table, directory)[1] == [text, 1]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"a": [1, 2], "b": ["", "x" * 32_768]}, "row 2, column 2 has 32,768 characters"),
        ({"a": ["😀" * 16_384]}, "row 1, column 1 has 32,768 characters"),
        ({"x" * 40_000: [1]}, "the header, column 1 has 40,000 characters"),
        ({index: [1] for index in range(2**14 + 1)}, "2 rows and 16,385 columns"),
    ],
)
def test_write_rejects_table_beyond_excel_limits(tmp_path, columns, message):
    with pytest.raises(PartitaError, match=message):
        round_trip_table(pd.DataFrame(columns), tmp_path)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "dates",
    [
        ["1850-06-01", "1900-01-01", "2020-06-01"],
        ["1850-06-01 00:00:00", "2020-06-01 00:00:00", "2020-06-01 12:30:00"],
        ["2020-06-01 00:00:00.000000", "2020-06-01 00:00:00.250000", "2020-06-01 00:00:00.000001"],
    ],
)
def test_read_merges_text_cells_with_native_cells(tmp_path, dates):
    counts = [1, 2**53 + 1, 3]
    round_trip_table(pd.DataFrame({"date": pd.to_datetime(dates), "count": counts}), tmp_path)
    table = read_table(tmp_path / "table.xlsx", make_settings()).table
    assert table.to_dict("list") == {"date": dates, "count": counts}


@pytest.mark.parametrize(("sheet", "expected"), [(None, "data"), ("hidden", "hidden")])
def test_read_defaults_to_first_visible_worksheet(tmp_path, sheet, expected):
    create_workbook(tmp_path / "book.xlsx")
    table = read_table(tmp_path / "book.xlsx", make_settings(sheet=sheet)).table
    assert table.to_dict("list") == {expected: [1, 2]}


@pytest.mark.parametrize(
    ("sheet", "message"), [(None, "No worksheet is visible"), ("chart", "'data']; got 'chart'")]
)
def test_read_rejects_chart_sheet(tmp_path, sheet, message):
    create_workbook(tmp_path / "book.xlsx", is_data_visible=False)
    with pytest.raises(PartitaError, match=message):
        read_table(tmp_path / "book.xlsx", make_settings(sheet=sheet))


def test_read_passes_over_sheet_of_notes(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "book.xlsx") as workbook:
        workbook.add_worksheet("notes").write_column(0, 0, ["Soil survey", "", "Exported today"])
        workbook.add_worksheet("data").write_column(0, 0, ["x", 1, 2])
    assert read_table(tmp_path / "book.xlsx", make_settings()).table.to_dict("list") == {
        "x": [1, 2]
    }


def test_read_rejects_empty_worksheet(tmp_path):
    openpyxl.Workbook().save(tmp_path / "book.xlsx")
    with pytest.raises(PartitaError, match="empty"):
        read_table(tmp_path / "book.xlsx", make_settings())
