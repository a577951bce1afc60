"""Detection of the separator and the footer of delimited text."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable
from itertools import islice, takewhile

from partita.data.formats.cells import contains_number, unescape_cell
from partita.data.formats.number_format import NUMBER

type Row = list[str]

# In order of preference.
_SEPARATORS = "\t;|,"
# The comment lines that identify MetaPhlAn's and QIIME's formats.
BANNER = re.compile(r"#mpa_\w+|# Constructed from biom file")

_MIN_PROBED_LINES = 12
_MAX_PROBED_LINES = 200
_PROBED_BYTES = 2**19
_PROBED_FOOTER_LINES = 20

# Several words, or a horizontal rule.
_FOOTNOTE = re.compile(r" |^\W{3,}$")
# At least five words, a label such as "Source:", a footnote's mark, or a horizontal rule.
_SENTENCE = re.compile(r"( \S+){4}|\w: |^[*#†] ?\w|^\W{3,}$")
_TOTAL = re.compile("(grand )?totals?:?", re.IGNORECASE)


def decode_first_lines(content: bytes) -> list[str]:
    """Return the lines from which the structure is detected: fewer, if they are long."""
    line_count = min(content.count(b"\n", 0, _PROBED_BYTES), _MAX_PROBED_LINES)
    lines = islice(io.BytesIO(content), max(line_count, _MIN_PROBED_LINES))
    return [line.decode() for line in lines]


def detect_separator(lines: list[str]) -> str:
    """Return the separator that splits the most lines into equally many cells, or a comma."""
    unquoted_lines = [re.sub('"[^"]*"', "", line) for line in lines]

    def count_consistent_lines(separator: str) -> int:
        frequencies = Counter(count for line in unquoted_lines if (count := line.count(separator)))
        return max(frequencies.values(), default=0)

    separator = max(_SEPARATORS, key=count_consistent_lines)
    return separator if count_consistent_lines(separator) else ","


def split_rows(lines: Iterable[str], separator: str) -> tuple[list[Row], list[range]]:
    """Return the rows that are not blank, and the indices of the lines that each one spans."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows, spans = [], []
    start = 0
    for cells in reader:
        # `strip` is several times as fast, and is enough where no cell is escaped.
        if any(row := list(map(unescape_cell if "'" in "".join(cells) else str.strip, cells))):
            rows.append(row)
            spans.append(range(start, reader.line_num))
        start = reader.line_num
    return rows, spans


def find_footer(
    body: bytes, separator: str, column_count: int, is_incomplete: bool
) -> tuple[int, int]:
    """Return the offset in `body` of trailing footnotes and totals, and their number of rows.

    If the table `is_incomplete`, a row such as `New York,,,` is data that lacks its other cells.
    """
    # The first item need not be a single complete line.
    _, *lines = body[-_PROBED_BYTES:].rsplit(b"\n", _PROBED_FOOTER_LINES)
    rows, line_indices = [], []
    for index in reversed(range(len(lines))):  # one by one, as a line may end a quoted cell
        for row in split_rows([lines[index].decode()], separator)[0]:
            rows.append(row)
            line_indices.append(index)

    footer_count = _count_footnotes(rows, column_count, _SENTENCE if is_incomplete else _FOOTNOTE)
    total_indices = [index for index, row in enumerate(rows) if _TOTAL.fullmatch(row[0])]
    if total_indices == [footer_count]:
        footer_count += 1
    if not footer_count:
        return len(body), 0
    return len(body) - len(b"\n".join(lines[line_indices[footer_count - 1] :])), footer_count


def count_nonempty(row: Row) -> int:
    return sum(map(bool, row))


def _count_footnotes(reversed_rows: list[Row], column_count: int, note: re.Pattern[str]) -> int:
    """Count the last rows that are at least half empty, if a cell of theirs matches `note`."""

    def is_sparse_text(row: Row) -> bool:
        return not contains_number(row) and 2 * count_nonempty(row) <= column_count

    candidates = list(takewhile(is_sparse_text, reversed_rows))
    if not any(note.search(cell) for row in candidates for cell in row):
        return 0
    data_rows = reversed_rows[len(candidates) :]
    if all(_resembles_rows(row, data_rows) for row in candidates):
        return 0
    return len(candidates)


def _resembles_rows(row: Row, other_rows: list[Row]) -> bool:
    """Whether each text cell of `row`, ignoring digits, occurs in its column of `other_rows`."""

    def collect_patterns(cells: Row) -> set[tuple[int, str]]:
        return {
            (index, re.sub(r"\d+", "0", cell))
            for index, cell in enumerate(cells)
            if cell and not NUMBER.fullmatch(cell)
        }

    return collect_patterns(row) <= set().union(*map(collect_patterns, other_rows))
