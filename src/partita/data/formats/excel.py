"""Excel workbooks."""

import math
import re
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from msgspec import structs
from python_calamine import CalamineWorkbook, SheetMetadata, SheetTypeEnum, SheetVisibleEnum

from partita.data.formats.archives import validate_text_size
from partita.data.formats.delimited import parse_delimited
from partita.data.formats.layout import CompletionTarget, TableFile, TextStyle
from partita.data.formats.numeric import restore_integer, widen_floats
from partita.errors import PartitaError
from partita.settings import Settings

_MAX_ROWS = 2**20
_MAX_COLUMNS = 2**14
_PROBED_ROWS = 100
_MAX_TEXT_LENGTH = 32_767
# Excel displays and edits 15 significant digits.
_MAX_INTEGER = 10**15 - 1
# Excel counts a 29 February 1900, so applications disagree on every earlier serial number.
_MIN_DATE = pd.Timestamp("1900-03-01")
_MAX_DATE = pd.Timestamp("9999-12-31 23:59:59")

_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d( \d\d:\d\d:\d\d(\.\d+)?)?")
# XlsxWriter does not escape an `_xHHHH` whose closing underscore opens another escape sequence.
_OVERLAPPING_ESCAPES = re.compile(
    r"_x[0-9a-fA-F]{4}(_x[0-9a-fA-F]{4}_|[\x00-\x08\x0b-\x1f\ufffe\uffff])"
)


class _ExactFloat(float):
    """A float that ignores XlsxWriter's `.16G` format, as a float64 can need 17 digits."""

    def __format__(self, format_spec: str) -> str:
        return repr(self).removesuffix(".0")


def read_workbook(path: Path, settings: Settings, target: CompletionTarget | None) -> TableFile:
    """Read the worksheet `settings.sheet`, by default the first visible one with a table.

    A worksheet has titles, blank rows and footnotes as a CSV file does, so it is parsed as one.
    """
    sheet = settings.sheet
    with zipfile.ZipFile(path) as archive:
        validate_text_size(sum(member.file_size for member in archive.infolist()))
    with CalamineWorkbook.from_path(path) as workbook:
        worksheets = [
            info for info in workbook.sheets_metadata if info.typ == SheetTypeEnum.WorkSheet
        ]
        name, rows = _read_first_table(workbook, _list_candidates(worksheets, sheet))
    cells = pd.DataFrame([list(map(restore_integer, row)) for row in rows], dtype=object)
    formatted = cells.apply(_format_dates)
    text = formatted.to_csv(sep="\t", header=False, index=False, lineterminator="\n")
    has_fractions = any(isinstance(cell, float) for row in cells.to_numpy() for cell in row)
    file = parse_delimited(text.encode(), TextStyle(".xlsx"), settings, target, has_fractions)
    dates = set(formatted.to_numpy()[cells.map(lambda cell: isinstance(cell, date)).to_numpy(bool)])
    text_columns = (item for item in file.table.items() if item[1].dtype == "str")
    date_columns = [str(name) for name, column in text_columns if column.isin(dates).any()]
    style = structs.replace(file.layout.text_style, date_columns=date_columns)
    file = replace(file, layout=structs.replace(file.layout, text_style=style))
    if sheet is None and len(worksheets) > 1:
        note = f"read the sheet {name!r} of {len(worksheets)} (--set sheet=NAME selects another)"
        return replace(file, notes=[note, *file.notes])
    return file


def _list_candidates(worksheets: list[SheetMetadata], sheet: str | None) -> list[str]:
    names = [info.name for info in worksheets]
    if sheet is not None:
        if sheet not in names:
            raise PartitaError(f"`sheet` must be one of the worksheets {names}; got {sheet!r}.")
        return [sheet]
    if visible := [info.name for info in worksheets if info.visible == SheetVisibleEnum.Visible]:
        return visible
    raise PartitaError(f"No worksheet is visible. Set `sheet` to one of the hidden ones: {names}.")


def _read_first_table(workbook: CalamineWorkbook, names: list[str]) -> tuple[str, list[list[Any]]]:
    """Skip a sheet of notes: distinct lines of text, with at most one in each row."""
    for name in names:
        worksheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
        rows = worksheet.to_python(skip_empty_area=False)
        filled_rows = [row for row in rows[:_PROBED_ROWS] if any(cell != "" for cell in row)]
        lines = {cell for row in filled_rows for cell in row if cell != ""}
        if len(lines) != len(filled_rows) or not all(isinstance(line, str) for line in lines):
            break
    return name, rows


def _format_dates(cells: pd.Series) -> pd.Series:
    """Give a column's dates one format, with no time if all are at midnight.

    This includes ISO 8601 text among date cells, which is how dates before 1900 are stored.
    """
    if not any(isinstance(cell, date) for cell in cells):
        return cells
    is_date = [isinstance(cell, date) or bool(_ISO_DATE.fullmatch(str(cell))) for cell in cells]
    dates = pd.to_datetime(cells[is_date].map(str), format="ISO8601", errors="coerce").dropna()
    return cells.mask(cells.index.isin(dates.index), dates.astype(str))


def write_workbook(tables: Iterable[pd.DataFrame], path: Path, style: TextStyle) -> None:
    """Write the header of the first table and the rows of all, without altering any value."""
    import xlsxwriter

    options = {
        "constant_memory": True,
        "default_date_format": "yyyy-mm-dd h:mm:ss",
        "tmpdir": path.parent,  # a failed write leaves its parts there, for the caller to remove
        "use_zip64": True,
    }
    with xlsxwriter.Workbook(path, options) as workbook:
        sheet = workbook.add_worksheet("synthetic")
        day_format = workbook.add_format({"num_format": "yyyy-mm-dd"})
        row_count = 0
        for table in tables:
            rows = _list_rows(table, style)
            if row_count == 0:
                rows.insert(0, table.columns.tolist())
            if row_count + len(rows) > _MAX_ROWS or table.shape[1] > _MAX_COLUMNS:
                raise PartitaError(
                    f"An Excel sheet holds at most {_MAX_ROWS:,} rows and {_MAX_COLUMNS:,} "
                    f"columns; got at least {row_count + len(rows):,} rows and "
                    f"{table.shape[1]:,} columns. Write .csv or .parquet."
                )
            for row in rows:
                for column_index, value in enumerate(row):
                    _write_cell(sheet, row_count, column_index, value, day_format)
                row_count += 1


def _list_rows(table: pd.DataFrame, style: TextStyle) -> list[list[Any]]:
    """Restore the date cells and the missing markers of the workbook that was read."""
    cells = widen_floats(table).astype(object).where(table.notna(), None).to_numpy(copy=True)
    for index, name in enumerate(table.columns):
        if name in style.date_columns:
            cells[:, index] = [_restore_date(cell) for cell in cells[:, index]]
        if style.suffix == ".xlsx" and (marker := style.get_spelling(name).missing):
            cells[pd.isna(cells[:, index]), index] = marker
    return cells.tolist()


def _restore_date(cell: object) -> object:
    if isinstance(cell, str) and (match := _ISO_DATE.fullmatch(cell)):
        with suppress(ValueError):  # text such as 2021-02-30
            return datetime.fromisoformat(cell) if match[1] else date.fromisoformat(cell)
    return cell


def _write_cell(
    sheet: Any, row_index: int, column_index: int, value: object, day_format: Any
) -> None:
    """Write `value` as the native cell type that holds it exactly, or else as text."""
    match value:
        case None:
            pass
        case float() if math.isfinite(value):
            sheet.write_number(row_index, column_index, _ExactFloat(value))
        case bool():
            sheet.write_boolean(row_index, column_index, value)
        case int() if abs(value) <= _MAX_INTEGER:
            sheet.write_number(row_index, column_index, value)
        case Decimal() if value.is_finite() and Decimal(f"{float(value):.15g}") == value:
            sheet.write_number(row_index, column_index, _ExactFloat(value))
        case np.number() | np.bool():
            _write_cell(sheet, row_index, column_index, value.item(), day_format)
        case datetime(tzinfo=zone) if zone is not None:  # Excel has no time zones
            _write_text(sheet, row_index, column_index, value.isoformat())
        case date() if _is_exact_in_date_cell(pd.Timestamp(value)):
            cell_format = None if isinstance(value, datetime) else day_format
            sheet.write_datetime(row_index, column_index, value, cell_format)
        case _:
            _write_text(sheet, row_index, column_index, str(value))


def _is_exact_in_date_cell(timestamp: pd.Timestamp) -> bool:
    """Whether `timestamp` is within Excel's date range and its millisecond resolution."""
    has_millisecond_precision = timestamp.microsecond % 1000 == 0 and timestamp.nanosecond == 0
    return has_millisecond_precision and _MIN_DATE <= timestamp <= _MAX_DATE


def _write_text(sheet: Any, row_index: int, column_index: int, text: str) -> None:
    """Write `text` as a string, never as a formula or a hyperlink."""
    if overlap := _OVERLAPPING_ESCAPES.search(text):
        cause = f"contains {overlap[0]!r}, which Excel would decode as an escape sequence"
    elif sheet.write_string(row_index, column_index, text) != 0:
        length = len(text.encode("utf-16-le")) // 2
        cause = f"has {length:,} characters; an Excel cell holds at most {_MAX_TEXT_LENGTH:,}"
    else:
        return
    row = f"row {row_index}" if row_index else "the header"
    raise PartitaError(
        f"The text in {row}, column {column_index + 1} {cause}. Write .csv or .parquet."
    )
