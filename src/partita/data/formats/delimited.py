"""Reading delimited text: CSV, TSV and their variants."""

import codecs
import csv
import io
from itertools import zip_longest

import chardet
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from msgspec import structs

from partita.data.formats import structure
from partita.data.formats.conversion import convert_cells
from partita.data.formats.header import detect_header
from partita.data.formats.layout import (
    CompletionTarget,
    FileLayout,
    SourceText,
    TableFile,
    TextStyle,
)
from partita.data.formats.limits import validate_table_size
from partita.data.formats.number_format import cast_text
from partita.data.formats.number_inference import NumberSample
from partita.errors import PartitaError
from partita.settings import Settings

_UTF8_ENCODINGS = ("ascii", "utf-8")
_UNICODE_ENCODINGS = (*_UTF8_ENCODINGS, "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")
# Enough to find the zero bytes of UTF-16.
_PROBED_ASCII_BYTES = 2**16
# Arrow's cost for each column of a block is small only if the block has thousands of rows.
_BLOCK_BYTES_PER_COLUMN = 2**15
_MIN_BLOCK_BYTES = 2**21
_MAX_BLOCK_BYTES = 2**28


def read_delimited(
    content: bytes, suffix: str | None, settings: Settings, target: CompletionTarget | None
) -> TableFile:
    """Decode and parse the `content` of a file of the type `suffix`."""
    # Among all code pages, the few accented words of a table do not identify theirs.
    code_page = settings.text_encoding or "cp1252"
    try:
        encoding = chardet.detect(
            content,
            max_bytes=_PROBED_ASCII_BYTES if content.isascii() else len(content),
            include_encodings=[*_UNICODE_ENCODINGS, code_page],
            no_match_encoding=code_page,
            compat_names=False,
        )["encoding"]
        if encoding not in _UTF8_ENCODINGS:
            content = content.decode(encoding or "utf-8").encode()
    except ValueError, LookupError:
        raise PartitaError(
            f"The file must be UTF-8, UTF-16 or in `text_encoding`, {code_page!r}. Name its "
            f"encoding, as in --set text_encoding=cp1251, or save it as CSV UTF-8."
        ) from None
    style = TextStyle(suffix, has_bom=encoding not in (None, *_UTF8_ENCODINGS))
    if b"\r" in content:
        style = structs.replace(style, newline="\r\n" if b"\r\n" in content else "\n")
        content = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    file = parse_delimited(content.removeprefix(codecs.BOM_UTF8), style, settings, target)
    if encoding == code_page and settings.text_encoding is None:
        file.notes.append(f"read as {code_page} (--set text_encoding=NAME selects another)")
    return file


def parse_delimited(
    content: bytes,
    style: TextStyle,
    settings: Settings,
    target: CompletionTarget | None,
    has_decimal_points: bool = False,
) -> TableFile:
    """Parse a table, detecting its separator, title, header and footer.

    Args:
        content: UTF-8 text with line feeds.
        style: What is known of the file before it is parsed.
        settings: The reading options.
        target: The model that completes the table, if one does.
        has_decimal_points: Whether some cell is known to have a decimal point.
    """
    content = content.lstrip(b"\n")
    lines = structure.decode_first_lines(content)
    # A worksheet's cells were joined with tabs, even if there is only one column.
    separator = "\t" if style.suffix == ".xlsx" else structure.detect_separator(lines)
    max_separator_count = max((line.count(separator) for line in lines), default=0)
    validate_table_size(content.count(b"\n"), max_separator_count + 1)
    try:
        rows, spans = structure.split_rows(lines, separator)
        header = detect_header(rows, settings.header)
        names, data_rows = header.names, rows[header.stop :]
        if data_rows and all(len(row) == len(names) + 1 and row[-1] for row in data_rows):
            names = ["", *names]  # R writes no heading for its row names

        has_header = header.stop > header.start
        title_stop = spans[header.start].start
        body_start = spans[header.stop - 1].stop if has_header else title_stop
        body = content[len("".join(lines[:body_start]).encode()) :]
        footer_offset, footer_count = structure.find_footer(
            body, separator, len(names), target is not None
        )
        columns = _split_cells(body[:footer_offset], separator, len(names))
    except csv.Error as error:
        raise PartitaError(f"Cannot split the text into cells ({error}).") from None

    cells = _assign_column_names(columns, names, keep_row_numbers=target is not None)
    if target is None and cells.num_columns > 1:
        cells = _drop_blank_rows(cells)
    source = SourceText(
        cells,
        has_header=has_header,
        title="".join(lines[:title_stop]),
        subheader="".join(lines[spans[header.start].stop : body_start]),
        footer=body[footer_offset:].decode(),
    )
    style = structs.replace(style, separator=separator)
    table, source, style = convert_cells(source, style, settings, target, has_decimal_points)

    banner = [row[0] for row in rows[: header.stop] if structure.BANNER.fullmatch(row[0])]
    notes = ["skipped a row of units below the header"] if header.has_units else []
    if footer_count:
        notes.append(f"skipped {footer_count} rows of notes or totals at the end")
    layout = FileLayout(banner=banner, text_style=style)
    return TableFile(table, layout, notes, source_text=source)


def _split_cells(body: bytes, separator: str, column_count: int) -> list[pa.Array]:
    """Return the text of each column. With one column, an empty line is a missing cell."""
    if body.endswith(b"\n\n") or not body.endswith(b"\n"):
        body = body.rstrip(b"\n") + b"\n"
    columns = _split_regular_rows(body, separator, column_count)
    if columns is None:
        lines = io.StringIO(body.decode() if body.strip() else "")
        rows = list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
        if column_count > 1:
            rows = [row for row in rows if row not in ([], [""])]
        # The first row pads short ones to the length of the header.
        padded = zip_longest([""] * column_count, *rows, fillvalue="")
        columns = [pa.array(cells[1:], pa.string()) for cells in padded]
    last_cells = [column[-1].as_py() for column in columns if len(column)]
    if any(cell.endswith("\n") for cell in last_cells) and not body.endswith(b'"\n'):
        raise PartitaError(f"A quote in row {len(columns[0])} is never closed. Close or remove it.")
    return columns


def _split_regular_rows(body: bytes, separator: str, column_count: int) -> list[pa.Array] | None:
    """Use Arrow, which is much faster. It takes neither ragged rows nor a space before a quote."""
    has_quotes = b'"' in body
    if body == b"\n" or (has_quotes and f'{separator} "'.encode() in body):
        return None
    names = [str(index) for index in range(column_count)]
    block_size = min(_MIN_BLOCK_BYTES + column_count * _BLOCK_BYTES_PER_COLUMN, _MAX_BLOCK_BYTES)
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(body),
            pyarrow.csv.ReadOptions(column_names=names, block_size=block_size),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=has_quotes,
                ignore_empty_lines=column_count > 1,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    return table.columns


def _find_blank_cells(column: pa.Array) -> np.ndarray:
    return np.asarray(pc.equal(pc.utf8_trim_whitespace(column), ""))


def _drop_blank_rows(cells: pa.Table) -> pa.Table:
    blank_rows = np.flatnonzero(_find_blank_cells(cells.column(0)))
    for column in cells.itercolumns():
        if not len(blank_rows):
            return cells
        blank_rows = blank_rows[_find_blank_cells(column.take(blank_rows))]
    return cells.take(np.delete(np.arange(cells.num_rows), blank_rows))


def _assign_column_names(
    columns: list[pa.Array], names: list[str], keep_row_numbers: bool
) -> pa.Table:
    """Drop unnamed columns that are empty, or are the row numbers that R and pandas write."""
    names = names + [""] * (len(columns) - len(names))
    indices = [
        index
        for index, name in enumerate(names)
        if name or _is_row_name_column(columns[index], index, keep_row_numbers)
    ]
    return pa.table([columns[index] for index in indices], [names[index] for index in indices])


def _is_row_name_column(column: pa.Array, index: int, keep_row_numbers: bool) -> bool:
    """Whether an unnamed column holds row names. Raise if it holds data."""
    cells = pc.utf8_trim_whitespace(column.filter(~_find_blank_cells(column)))
    if not len(cells):
        return False
    if index > 0 or len(cells.unique()) < len(cells):
        raise PartitaError(f"Column {index + 1} has values but no name. Name or remove it.")
    numbers = cast_text(cells, pa.int64())
    if keep_row_numbers or numbers is None or NumberSample(cells[:1].to_pylist()).has_codes:
        return True
    return bool((np.diff(numbers) < 0).any())
