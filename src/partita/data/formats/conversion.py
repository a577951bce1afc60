"""Conversion of a text table's numbers and booleans, with a record of how they were written.

The decimal mark depends on the whole file, so this precedes the inference of column types. Any
column that is not wholly numbers or booleans stays text.
"""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import structs

from partita.data.formats.cells import (
    FORMULA_PREFIX,
    ID_HEADING,
    MISSING_MARKERS,
    contains_number,
)
from partita.data.formats.layout import (
    CompletionTarget,
    SourceText,
    Spelling,
    TextStyle,
    spell_booleans,
)
from partita.data.formats.number_format import MAX_EXACT_INTEGER, cast_text
from partita.data.formats.number_inference import NumberSample
from partita.errors import PartitaError
from partita.settings import DecimalMark, Settings

_SAMPLE_SIZE = 200
_UNAMBIGUOUS_MISSING_MARKERS = ("", "N/A", "n/a", "#N/A", "NaN", "nan")
_NUMERIC_MISSING_MARKERS = frozenset(MISSING_MARKERS)
_COUNTRY_CODE = re.compile("[A-Z]{2}")
# A phone number, or an integer beyond int64.
_LONG_CODE = re.compile(r"\+\d{8,}|\d{19,}")


def convert_cells(
    source: SourceText,
    style: TextStyle,
    settings: Settings,
    target: CompletionTarget | None,
    has_decimal_points: bool,
) -> tuple[pd.DataFrame, SourceText, TextStyle]:
    """Return the typed table, `source` with its stripped cells, and `style` with its spellings.

    The arguments are those of `parse_delimited`.
    """
    text_names = {settings.label, *settings.categories, *settings.ids}
    number_names = set(settings.numbers)
    if target is not None:
        text_names.update(target.text_names)
        number_names.update(target.number_names)
    names = source.cells.column_names
    columns = [
        _TextColumn(name, cells, name in text_names, name in number_names, name == settings.subject)
        for name, cells in zip(names, source.cells.columns, strict=True)
    ]

    marks = {mark for column in columns if (mark := column.get_evident_mark())}
    if has_decimal_points:
        marks.add(".")
    if settings.decimal is not None:
        marks = {"," if settings.decimal == "comma" else "."}
    elif target is not None and len(marks) != 1:
        marks = {target.text_style.decimal_mark}
    for column in columns:
        is_modeled = target is None or column.name in text_names or column.name in number_names
        column.convert(marks, style.separator, is_modeled)

    decimal_mark: DecimalMark = "," if marks == {","} else "."
    spellings = {column.name: column.spelling for column in columns}
    if target is not None:
        _validate_units(columns, target)
        # A column with no cells here is written as in the training file.
        blank_names = {column.name for column in columns if not column.sample}
        for name in {*target.number_names, *target.text_names} - (set(names) - blank_names):
            spellings[name] = target.text_style.get_spelling(name).replace_decimal_mark(
                decimal_mark
            )
    numeric = Counter(column.spelling for column in columns if column.is_numeric)
    default = numeric.most_common(1)[0][0] if numeric else Spelling()
    style = structs.replace(
        style,
        decimal_mark=decimal_mark,
        default_spelling=default,
        spellings={name: spelling for name, spelling in spellings.items() if spelling != default},
    )
    table = pd.DataFrame(dict(enumerate(column.values for column in columns)), copy=False)
    table.columns = pd.Index(names)  # `set_axis` would copy each column's block
    stripped_cells = pa.table([column.cells for column in columns], names)
    return table, replace(source, stripped_cells=stripped_cells), style


def _validate_units(columns: list[_TextColumn], target: CompletionTarget) -> None:
    for column in columns:
        unit = column.spelling.number.unit
        expected = target.text_style.get_spelling(column.name).number.unit
        if unit and expected and unit != expected:
            raise PartitaError(
                f"Column {column.name!r} must be in {expected}, as in training; got {unit}."
            )


def _sample_cells(cells: pa.ChunkedArray) -> list[str]:
    indices = np.flatnonzero(cells.is_valid()) if cells.null_count else np.arange(len(cells))
    indices = indices[:: max(len(indices) // _SAMPLE_SIZE, 1)]
    return (cells.take(indices) if len(indices) < len(cells) else cells).to_pylist()


def _count_true(mask: pa.ChunkedArray) -> int:
    return sum(chunk.true_count for chunk in mask.chunks)


class _TextColumn:
    """One column. `convert` sets its `values` and its `spelling`.

    Attributes:
        cells: The stripped text, which is null where a cell is missing.
        sample: Evenly spaced cells that are not missing.
    """

    def __init__(
        self, name: str, text: pa.ChunkedArray, is_text: bool, is_number: bool, is_subject: bool
    ) -> None:
        self.name = name
        self.is_numeric = False
        self.spelling = Spelling()
        self.values: Any = None
        self._is_text = is_text
        self._is_number = is_number
        self._is_subject = is_subject
        self._text = self.cells = text
        self._integers = None
        self.sample = _sample_cells(text)
        # Most columns need no cleaning, which takes longer than parsing.
        is_padded = " " in "".join(self.sample)
        if is_padded or not _NUMERIC_MISSING_MARKERS.isdisjoint(self.sample):
            self._clean_cells(is_padded)
        self._numbers = NumberSample(self.sample)
        if len(self._numbers.decimal_marks) == 2 and not self._parse_integers():
            # The few cells that decide the mark, or have a leading zero, may be anywhere.
            self._clean_cells()
            if not self._parse_integers():
                self._numbers = NumberSample(self.cells.drop_null().to_pylist())

    def get_evident_mark(self) -> str | None:
        """Return the decimal mark if the cells allow only one, and are certainly numbers."""
        marks = self._numbers.decimal_marks
        if len(marks) != 1 or self._is_code():
            return None
        may_be_answers = not self._is_number and self._numbers.has_answer_lists(is_sorted=False)
        return None if may_be_answers else next(iter(marks))

    def convert(self, marks: Collection[str], separator: str, is_modeled: bool) -> None:
        """Convert the cells, given the decimal `marks` of the file and its `separator`.

        Unless the column `is_modeled`, cells with a unit and missing markers in text stay text.
        """
        if self._numbers.decimal_marks and not self._is_code():
            self._convert_numbers(marks, separator, is_modeled)
        elif not self._is_text and {cell.lower() for cell in self.sample} <= {"false", "true"}:
            self._convert_booleans()
        if self.values is None:
            self._convert_text(is_modeled)

    def _clean_cells(self, strip: bool = True) -> None:
        if strip:
            self._text = pc.utf8_trim_whitespace(self._text)
        self._mask_missing_cells(MISSING_MARKERS)
        self.sample = _sample_cells(self.cells)

    def _parse_integers(self) -> bool:
        """Return whether every cell is an integer with no separator and no leading zero."""
        if self._numbers.has_marks or (integers := cast_text(self.cells, pa.int64())) is None:
            return False
        # Only 0 itself may start with "0".
        zero_count = np.count_nonzero(np.asarray(integers) == 0)
        if _count_true(pc.starts_with(self.cells, "0")) > zero_count:
            return False
        self._integers = integers
        return True

    def _is_code(self) -> bool:
        """Whether the cells must stay text even if they are numbers: the ID 2.10 is not 2.1."""
        numbers = self._numbers
        if self._is_text or self._is_number:
            return self._is_text
        if numbers.has_marks and (self._is_subject or ID_HEADING.fullmatch(self.name)):
            return True
        return numbers.has_codes or numbers.has_labels

    def _convert_numbers(self, marks: Collection[str], separator: str, is_modeled: bool) -> None:
        sample = self._numbers
        if not self._is_number and self._has_answer_lists(marks, separator):
            return
        mark = sample.select_decimal_mark(self.name, marks, is_point_usual=separator != ";")
        number_format = sample.infer_format(mark)
        numbers = self._integers or number_format.parse_plain(self.cells)
        if numbers is None or (numbers.type != pa.int64() and _count_true(pc.is_nan(numbers))):
            self._clean_cells()
            numbers = number_format.parse(self.cells)
        is_integer = numbers.type == pa.int64()
        has_long_codes = all(map(_LONG_CODE.fullmatch, self.sample)) and not self._is_number
        if has_long_codes and self.sample and (not is_integer or self.sample[0][0] == "+"):
            return
        if numbers.null_count > self.cells.null_count or (number_format.unit and not is_modeled):
            return
        self.values = numbers.to_numpy()
        if is_integer and numbers.null_count and (abs(self.values) >= MAX_EXACT_INTEGER).any():
            self.values = numbers.to_pandas(types_mapper=lambda _: pd.Int64Dtype()).array
        self.is_numeric = bool(self.sample)
        self.spelling = structs.replace(self.spelling, number=number_format)

    def _has_answer_lists(self, marks: Collection[str], separator: str) -> bool:
        """`1,2` is two answers in a file with decimal points, and else may be a number."""
        if not self._numbers.has_answer_lists(is_sorted="." not in marks) or "," in marks:
            return False
        if marks or separator == ",":
            return True
        cell = next(cell for cell in self._numbers.cells if "," in cell)
        raise PartitaError(
            f"`decimal` is required, as {cell!r} in column {self.name!r} may be a number or a "
            f"list of answers. Pass --set decimal=comma or --set decimal=point."
        )

    def _convert_booleans(self) -> None:
        self._clean_cells()
        spellings = {cell.lower(): cell for cell in self.cells.drop_null().unique().to_pylist()}
        if not spellings.keys() <= {"false", "true"}:
            return
        booleans = spell_booleans(next(iter(spellings.values())))
        self.values = pc.equal(pc.utf8_lower(self.cells), "true").to_numpy()
        self.spelling = structs.replace(self.spelling, booleans=booleans)

    def _convert_text(self, is_modeled: bool) -> None:
        """In a text column "None" may be a category, and among country codes "NA" is Namibia."""
        stripped = pc.utf8_trim_whitespace(self._text)
        self._text = pc.replace_substring_regex(stripped, f"^'({FORMULA_PREFIX.pattern})", r"\1")
        markers: tuple[str, ...] = (*_UNAMBIGUOUS_MISSING_MARKERS, "NA")
        if not is_modeled:
            markers = ("",)
        elif not self._is_text and contains_number(self.sample):
            markers = MISSING_MARKERS
        elif self.sample and all(map(_COUNTRY_CODE.fullmatch, self.sample)):
            markers = _UNAMBIGUOUS_MISSING_MARKERS
        self._mask_missing_cells(markers)
        self.values = pd.array(self.cells, dtype="str")

    def _mask_missing_cells(self, markers: tuple[str, ...]) -> None:
        is_missing = pc.is_in(self._text, pa.array(markers))
        self.cells = self._text
        self.spelling = Spelling()
        if _count_true(is_missing):
            self.cells = pc.if_else(is_missing, None, self._text)
            counts = self._text.filter(is_missing).value_counts().to_pylist()
            self.spelling = Spelling(missing=max(counts, key=lambda item: item["counts"])["values"])
