"""Detection of the header among the first rows of a text table.

A model stores the column names, so a row that may be data is never taken for them.
"""

import re
from collections import Counter
from typing import NamedTuple

import numpy as np

from partita.data.formats.cells import FEATURE_HEADING, ID_HEADING, MISSING_MARKERS
from partita.data.formats.number_format import NUMBER
from partita.data.formats.structure import BANNER, Row, count_nonempty
from partita.errors import PartitaError

_COMPARED_ROWS = 60
_COMPARED_COLUMNS = 100
# A number, a date or a code says more about its row than a word does.
_PATTERN_WEIGHT = 2
# This many increasing numbers are wavelengths or times, even if their step varies.
_MIN_IRREGULAR_AXIS_LENGTH = 10
_YEAR = re.compile(r"(19|20)\d\d")
_DIGITS = re.compile(r"[-+−]?[.,]?\d([\d.,]|[eE][-+]?\d)*")
# QIIME and MetaPhlAn write these rows below the header.
_DIRECTIVE = re.compile("#(q2:|SampleID)")
_UNIT = re.compile(r"[(\[].*[)\]]|[^\d\s<>≤≥]\S{0,11}( \S{1,8})?")
_NON_NUMERIC_UNIT = re.compile(r"[(\[].*[)\]]|-|units?:?", re.IGNORECASE)


class Header(NamedTuple):
    """The column `names`. Rows `start` to `stop` are the header and its directives or units."""

    names: list[str]
    start: int
    stop: int
    has_units: bool = False


class _Evidence(NamedTuple):
    """The weights of the cells that suggest that a row is names, and that it is data."""

    header_score: int
    data_score: int

    @property
    def is_header(self) -> bool:
        return self.header_score > self.data_score


def detect_header(rows: list[Row], header: bool | None) -> Header:
    """Find the header.

    Args:
        rows: The first rows of the file that are not blank.
        header: Whether the file has a header. If None, it does, and an ambiguous one is an error.
    """
    index, evidence = _find_header_index(rows)
    names = rows[index]
    default_names = [str(column_index) for column_index in range(len(names))]
    if names == default_names:
        return Header(names, index, index + 1)
    if header is False:
        return Header(default_names, index, index)
    if header is None and evidence.data_score and not evidence.is_header:
        raise PartitaError(
            "`header` is required, as the first row resembles the others and may be data or "
            "column names. Pass --set header=false or --set header=true."
        )
    stop = index + 1
    while stop < len(rows) and _DIRECTIVE.match(rows[stop][0]):
        stop += 1
    has_units = stop < len(rows) and _is_units_row(rows[stop], rows[stop + 1 :])
    return Header(names, index, stop + 1 if has_units else stop, has_units)


def _find_header_index(rows: list[Row]) -> tuple[int, _Evidence]:
    """Search upwards from the first full row, as a header may lack names and data may be sparse."""
    if not rows:
        raise PartitaError("The file is empty.")
    cell_counts = [count_nonempty(row) for row in rows]
    mode = Counter(reversed(cell_counts)).most_common(1)[0][0]
    upper_quartile = sorted(cell_counts)[3 * (len(cell_counts) - 1) // 4]
    full_count = max(mode, upper_quartile)

    index = next(index for index, count in enumerate(cell_counts) if count >= full_count)
    evidence = _score_row(rows[index], rows[index + 1 :])
    for above in reversed(range(index)):
        row = rows[above]
        is_comment = row[0].startswith("# ") or BANNER.match(row[0])
        lacks_only_corner = not row[0] and cell_counts[above] == full_count - 1
        if is_comment or not (2 * cell_counts[above] > full_count or lacks_only_corner):
            continue
        # Above a header, a row with as many cells shows that it was the units.
        if evidence.is_header and cell_counts[above] < cell_counts[index]:
            break
        if len(row) == len(rows[index]) - 1:  # R writes no heading for its row names
            row = ["", *row]
        index, evidence = above, _score_row(row, rows[above + 1 :])
    return index, evidence


def _score_row(row: Row, rows_below: list[Row]) -> _Evidence:
    """Compare each cell of `row` with its column."""
    if all(len(below) == len(row) + 1 for below in rows_below):
        row = ["", *row]
    columns = _list_columns(len(row), rows_below)
    corner = row[0]
    is_heading = ID_HEADING.fullmatch(corner) or FEATURE_HEADING.fullmatch(corner)
    # Unlike the row names "gene7" and "Gene Fox", a heading has no digit and resembles no cell.
    is_row_name = _get_pattern(corner) != corner or corner in columns[0] or _is_full_name(corner)
    if _is_axis(row) or (corner and is_heading and not is_row_name):
        return _Evidence(1, 0)

    header_score = data_score = 0
    for cell, column in zip(row, columns, strict=False):
        if cell in MISSING_MARKERS or not column:
            continue
        patterns = Counter(map(_get_pattern, column))
        (usual_pattern, usual_count), *_ = patterns.most_common(1)
        is_patterned = usual_pattern not in column or usual_pattern == "0"
        if _get_pattern(cell) in patterns:
            data_score += 1 if _get_pattern(cell) == cell != "0" else _PATTERN_WEIGHT
        elif is_patterned and 2 * usual_count > len(column):
            header_score += _PATTERN_WEIGHT
        elif 2 * len(patterns) <= len(column):
            header_score += 1
    return _Evidence(header_score, data_score)


def _is_full_name(cell: str) -> bool:
    return cell.istitle() and " " in cell and not ID_HEADING.fullmatch(cell)


def _is_axis(row: Row) -> bool:
    """Whether the numbers in `row` are years, or the points of an axis such as wavelength."""
    cells = [cell for cell in row if re.fullmatch(r"\d+(\.\d+)?", cell)]
    steps = np.diff(np.array(cells, float))
    if len(cells) < 2 or not ((steps > 0).all() or (steps < 0).all()):
        return False
    if len(cells) >= _MIN_IRREGULAR_AXIS_LENGTH:
        return True
    is_regular = np.allclose(steps, steps[0])
    is_yearly = abs(steps[0]) == 1 and all(map(_YEAR.fullmatch, cells))
    return is_regular and (len(cells) > 3 or is_yearly)


def _is_units_row(row: Row, rows_below: list[Row]) -> bool:
    """Whether `row` has short text above columns of numbers, and nothing else."""
    unit_count = 0
    for cell, column in zip(row, _list_columns(len(row), rows_below), strict=False):
        if not cell:
            continue
        is_numeric = 2 * sum(bool(NUMBER.fullmatch(below)) for below in column) > len(column)
        is_unit = (_UNIT if is_numeric else _NON_NUMERIC_UNIT).fullmatch(cell)
        if not is_unit or cell in column or cell in MISSING_MARKERS or NUMBER.fullmatch(cell):
            return False
        unit_count += is_numeric
    return unit_count > 0


def _list_columns(column_count: int, rows: list[Row]) -> list[Row]:
    """Return the cells that are not missing in each of the first columns."""
    return [
        [
            row[index]
            for row in rows[:_COMPARED_ROWS]
            if index < len(row) and row[index] not in MISSING_MARKERS
        ]
        for index in range(min(column_count, _COMPARED_COLUMNS))
    ]


def _get_pattern(cell: str) -> str:
    """Return the same text for any two numbers, dates, codes or e-mail addresses of one format."""
    if re.fullmatch(r"\S+@\S+", cell):
        return "@"
    pattern, number_count = _DIGITS.subn("0", cell)
    return re.sub(r"[^\W\d]+", "a", pattern) if number_count > 1 else pattern
