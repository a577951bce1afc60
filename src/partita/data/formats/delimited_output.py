"""Writing delimited text in the style of the file that was read."""

import codecs
from collections.abc import Iterable
from typing import IO, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import structs

from partita.data.formats.cells import FORMULA_PREFIX, escape_cell
from partita.data.formats.censoring import CENSORED_PATTERN
from partita.data.formats.layout import FileLayout, SourceText, Spelling, TextStyle
from partita.data.formats.number_format import contains_characters

# What a spreadsheet would run, unlike the phone number `+1 (555) 0100` or the placeholder `-`.
_FORMULA = r"^\s*(=|[-+@].*[A-Za-z] *[(|!])"


def write_delimited(
    tables: Iterable[pd.DataFrame],
    stream: IO[bytes],
    suffix: str,
    layout: FileLayout,
    source: SourceText | None,
) -> None:
    """Write the header of the first table and the rows of all, as a file of the type `suffix`.

    If the only table completes `source`, each cell that was not filled is written as it was read.
    """
    style = _select_style(layout.text_style, suffix, keep_decimal_mark=source is not None)
    banner = "".join(f"{line}\n" for line in layout.banner)
    surroundings = SourceText(pa.table({}), title=banner)
    if source is not None and style.separator == layout.text_style.separator:
        surroundings = source

    def write_lines(text: str) -> None:
        stream.write(text.replace("\n", style.newline).encode())

    stream.write(codecs.BOM_UTF8 if style.has_bom else b"")
    write_lines(surroundings.title)
    for index, table in enumerate(tables):
        if index == 0 and surroundings.has_header:
            names = _quote_cells(pa.array(map(escape_cell, table.columns)), style.separator)
            write_lines((style.separator.join(names.to_pylist()) or '""') + "\n")
            write_lines(surroundings.subheader)
        if source is not None and layout.is_transposed:
            table = _restore_feature_rows(table, source)
        columns = [_spell_cells(cells, style.get_spelling(name)) for name, cells in table.items()]
        if source is not None:
            columns = _restore_source_cells(table, columns, source)
        stream.write(_join_rows(columns, style))
    write_lines(surroundings.footer)


def spell_units(table: pd.DataFrame, style: TextStyle) -> pd.DataFrame:
    """Convert the numbers that had a unit to text, for a format that would otherwise lose it."""
    spelled = table.copy(deep=False)
    for index, (name, dtype) in enumerate(table.dtypes.items()):
        number_format = style.get_spelling(name).number
        if number_format.unit and dtype.kind in "iuf":
            numbers = _convert_to_arrow(table.iloc[:, index])
            spelled.isetitem(index, pd.array(number_format.format(numbers), dtype="str"))
    return spelled


def _select_style(style: TextStyle, suffix: str, keep_decimal_mark: bool) -> TextStyle:
    """A file of another type has that type's usual separator, and a decimal point."""
    separator: Literal[",", "\t"] = "," if suffix == ".csv" else "\t"
    if suffix == style.suffix or (separator == style.separator and style.suffix != ".xlsx"):
        return style
    if keep_decimal_mark:
        return structs.replace(style, separator=separator)
    return TextStyle(
        separator=separator,
        default_spelling=style.default_spelling.replace_decimal_mark("."),
        spellings={name: item.replace_decimal_mark(".") for name, item in style.spellings.items()},
    )


def _convert_to_arrow(cells: pd.Series) -> pa.Array:
    numbers = pa.array(
        cells.to_numpy() if isinstance(cells.dtype, np.dtype) else cells, from_pandas=True
    )
    return numbers.combine_chunks() if isinstance(numbers, pa.ChunkedArray) else numbers


def _spell_cells(cells: pd.Series, spelling: Spelling) -> pa.Array:
    if cells.dtype.kind in "iuf":
        text = spelling.number.format(_convert_to_arrow(cells))
        if spelling.number.has_affixes:  # they come from a saved model, which may be anyone's
            text = _escape_formulas(text)
    elif (
        isinstance(cells.dtype, pd.StringDtype)
        and not cells.str.match(FORMULA_PREFIX.pattern).any()
    ):
        text = _convert_to_arrow(cells).cast(pa.string())
    else:

        def spell_cell(cell: object) -> str:
            is_boolean = isinstance(cell, bool | np.bool)
            return escape_cell(spelling.booleans[bool(cell)] if is_boolean else cell)

        spelled = cells.astype(object).map(spell_cell, na_action="ignore")
        text = pa.array(spelled.to_numpy(object), pa.string(), from_pandas=True)
    return pc.fill_null(text, escape_cell(spelling.missing)) if text.null_count else text


def _restore_feature_rows(table: pd.DataFrame, source: SourceText) -> pd.DataFrame:
    """Insert an empty row for each feature that was not read, as it is of another rank."""
    assert source.stripped_cells is not None
    source_names = pd.Index(source.stripped_cells.column(0).to_pylist())
    table = table.set_axis(pd.Index(table.iloc[:, 0]))
    return table.reindex(source_names.append(table.index.difference(source_names, sort=False)))


def _restore_source_cells(
    table: pd.DataFrame, columns: list[pa.Array], source: SourceText
) -> list[pa.Array]:
    """Replace the cells of `columns`, the text of `table`, except those that were filled."""
    assert source.stripped_cells is not None
    row_count = source.cells.num_rows
    restored = list(columns)
    # Completion appends its new columns and rows, so the source is the upper left corner.
    for index, cells in enumerate(source.cells.columns):
        stripped = source.stripped_cells.column(index)
        is_censored = pc.match_substring_regex(stripped, CENSORED_PATTERN, ignore_case=True)
        was_missing = np.asarray(pc.fill_null(is_censored, True))
        is_filled = was_missing & table.iloc[:row_count, index].notna().to_numpy()
        original = _escape_formulas(cells.combine_chunks())
        merged = pc.if_else(is_filled, columns[index][:row_count], original)
        restored[index] = pa.concat_arrays([merged, columns[index][row_count:]])
    return restored


def _escape_formulas(text: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(text, _FORMULA, r"'\0", max_replacements=1)


def _quote_cells(text: pa.Array, separator: str) -> pa.Array:
    """Quote only the cells that need it. Arrow's own writer would quote all text."""
    if not contains_characters(text, f'{separator}"\r\n'):
        return text
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
    return pc.if_else(pc.match_substring_regex(text, f'[{separator}"\r\n]'), quoted, text)


def _join_rows(columns: list[pa.Array], style: TextStyle) -> pa.Buffer:
    columns = [_quote_cells(column, style.separator) for column in columns]
    if len(columns) == 1:  # most readers skip an empty line
        columns = [pc.if_else(pc.equal(columns[0], ""), '""', columns[0])]
    separator, newline, empty = pa.array([style.separator, style.newline, ""], pa.large_string())
    rows = pc.binary_join_element_wise(*(c.cast(pa.large_string()) for c in columns), separator)
    lines = pc.binary_join_element_wise(rows, newline, empty)
    (text,) = pc.binary_join(pa.LargeListArray.from_arrays([0, len(lines)], lines), empty)
    return text.as_buffer()
