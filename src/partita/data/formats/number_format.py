"""The spelling of numbers as text: its parser and the parser's inverse."""

import re
import unicodedata
from typing import Annotated, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Meta

from partita.settings import DecimalMark, Record

# The text before and after a number's digits.
type Affixes = tuple[str, str]
type Notation = Literal["positional", "scientific", "mixed"]

# Beyond this, float64 skips integers.
MAX_EXACT_INTEGER = 2**53

_CURRENCY = r"(?:[A-Z]{0,2}[$€£¥₹₩₽₺₪]|(?:USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD)\s)"
_UNIT = r"(?:[%‰$€£¥₹₩₽₺₪°]|°?[^\W\d_]{1,8}[23]?)(?:/[^\W_]{1,8}){0,2}"
EXPONENT = r"(?:[eE][-+]?\d+)?"
_SIGN_CHARACTERS = "-+−() \xa0\u202f"

# Its groups are the prefix, the digits with their separators, and the suffix.
NUMBER = re.compile(
    rf"([-+−(]?(?:{_CURRENCY}\s?[-+−(]?)?)"
    rf"((?:\d+(?:[.,'’ \xa0\u202f]\d+)*\.?|[.,]\d+){EXPONENT})"
    rf"(\)?(?:\s?{_UNIT})?[-)]?)"
)


def _build_digits_pattern(decimal_mark: str) -> str:
    separators = "'’ \xa0\u202f" + (".,".replace(decimal_mark, ""))
    integer = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{separators}]\d{{3}})+)"
    return rf"(?:{integer}(?:[{decimal_mark}]\d*)?|[{decimal_mark}]\d+){EXPONENT}"


DIGITS_PATTERNS = {mark: _build_digits_pattern(mark) for mark in ".,"}
_PROBED_CELLS = 8
_MIN_PROBED_LENGTH = 64


class NumberFormat(Record, frozen=True, omit_defaults=True):
    """How a column writes its numbers, as in `-$1,381.90` or `1.250,5 kg`.

    Attributes:
        positive: The affixes of a number that is not negative.
        negative: Those of a negative number, which include its sign.
        notation: "mixed" has an exponent only for very large and very small numbers.
        min_digits: The integer part is padded with zeros to this length.
        min_decimals: The fraction is padded with zeros to this length. It is never rounded.
    """

    decimal_mark: DecimalMark = "."
    thousands_separator: Annotated[str, Meta(max_length=1)] = ""
    positive: Affixes = ("", "")
    negative: Affixes = ("-", "")
    notation: Notation = "mixed"
    exponent_mark: Literal["e", "E"] = "e"
    min_digits: int = 0
    min_decimals: int = 0

    @property
    def unit(self) -> str:
        """The currency, the percent sign or the unit of measurement, if there is one."""
        return "".join(strip_signs(self.positive))

    @property
    def has_affixes(self) -> bool:
        return (self.positive, self.negative) != (("", ""), ("-", ""))

    def parse(self, cells: pa.Array) -> pa.Array:
        """Convert text to int64 if that is exact, or else to float64. An invalid cell is null."""
        numbers = self.parse_plain(cells)
        if numbers is None:
            numbers = NumberFormat().parse_plain(self._extract_digits(cells))
        return numbers

    def parse_plain(self, cells: pa.Array) -> pa.Array | None:
        """Like `parse` and much faster, but return None unless every cell is a bare number."""
        if self.unit or self.thousands_separator:
            return None
        if self.decimal_mark == ",":
            cells = pa.chunked_array(map(_swap_marks, pa.chunked_array(cells).chunks), cells.type)
        integers = cast_text(cells, pa.int64())
        # Arrow reads hexadecimal integers, which in a table are codes.
        if integers is None or pc.any(pc.starts_with(cells, "0x", ignore_case=True)).as_py():
            return cast_text(cells, pa.float64())
        return integers

    def format(self, numbers: pa.Array) -> pa.Array:
        """Convert integers or floats to text: the inverse of `parse`."""
        text = pc.cast(numbers, pa.string())
        if not self.has_affixes:
            return self._respell_digits(text)
        is_negative = pc.starts_with(text, "-")
        prefixes = pc.if_else(is_negative, self.negative[0], self.positive[0])
        suffixes = pc.if_else(is_negative, self.negative[1], self.positive[1])
        digits = self._respell_digits(pc.utf8_ltrim(text, "-"))
        return pc.binary_join_element_wise(prefixes, digits, suffixes, "")

    def _respell_digits(self, text: pa.Array) -> pa.Array:
        """Arrow is much faster than Python, so only the cells that need it are respelled singly."""
        is_special = None
        if self.notation == "scientific" or self.thousands_separator or self.min_digits:
            is_special = pc.is_valid(text)
        elif contains_characters(text, "en"):  # an exponent, or "inf"
            is_special = pc.fill_null(pc.match_substring_regex(text, "[en]"), False)
        digits = _pad_decimals(text, self.min_decimals) if self.min_decimals else text
        if self.decimal_mark == ",":
            digits = _swap_marks(digits)
        if is_special is None:
            return digits
        special = [self._respell_cell(cell) for cell in text.filter(is_special).to_pylist()]
        return pc.replace_with_mask(digits, is_special, pa.array(special, pa.string()))

    def _extract_digits(self, cells: pa.Array) -> pa.Array:
        """Return each cell in the syntax of `float`, or null if it does not have this format."""
        prefix, suffix = (
            rf"\Q{unicodedata.normalize('NFKC', affix)}\E" for affix in strip_signs(self.positive)
        )
        cells = pc.utf8_normalize(cells.cast(pa.string()), "NFKC")
        digits_pattern = DIGITS_PATTERNS[self.decimal_mark]
        pattern = rf"^[-+−(]?{prefix} ?[-+−(]?(?P<digits>{digits_pattern})\)? ?{suffix}[-)]?$"
        digits = pc.struct_field(pc.extract_regex(cells, pattern), "digits")
        digits = pc.replace_substring_regex(digits, rf"[^-+eE\d{self.decimal_mark}]", "")
        is_negative = pc.match_substring_regex(cells, r"^\D*[-−(]|-$")
        signs = pc.if_else(is_negative, "-", "")
        return pc.binary_join_element_wise(signs, pc.replace_substring(digits, ",", "."), "")

    def _respell_cell(self, digits: str) -> str:
        if digits.endswith("inf"):
            return digits
        if self.notation == "scientific":
            digits = np.format_float_scientific(float(digits), trim="-")
        elif self.notation == "positional" and "e" in digits:
            digits = np.format_float_positional(float(digits), trim="-")
        mantissa, has_exponent, exponent = digits.partition("e")
        integer, _, fraction = mantissa.partition(".")
        integer = re.sub(r"\B(?=(\d{3})+$)", self.thousands_separator, integer)
        fraction = fraction.ljust(self.min_decimals, "0")
        return (
            integer.zfill(self.min_digits)
            + (self.decimal_mark + fraction if fraction else "")
            + (f"{self.exponent_mark}{int(exponent):+03d}" if has_exponent else "")
        )


def contains_characters(text: pa.Array, characters: str) -> bool:
    """Whether any cell may contain one of `characters`. This is much faster than Arrow's search."""
    content = text.buffers()[2].to_pybytes()
    return any(character.encode() in content for character in characters)


def cast_text(cells: pa.Array, number_type: pa.DataType) -> pa.Array | None:
    """Cast `cells`, or return None if one is not in the plain syntax of `number_type`."""
    try:
        if len(cells) > _MIN_PROBED_LENGTH:  # each failure is slow, so a few cells are tried first
            cells[:_PROBED_CELLS].cast(number_type)
        return cells.cast(number_type)
    except pa.ArrowInvalid:
        return None


def _swap_marks(cells: pa.Array) -> pa.Array:
    validity, offsets, content = cells.buffers()
    swapped = pa.py_buffer(content.to_pybytes().translate(bytes.maketrans(b",.", b".,")))
    buffers = [validity, offsets, swapped]
    return pa.Array.from_buffers(cells.type, len(cells), buffers, offset=cells.offset)


def _pad_decimals(digits: pa.Array, min_decimals: int) -> pa.Array:
    point_indices = pc.find_substring(digits, ".")
    has_point = pc.greater_equal(point_indices, 0)
    if min_decimals == 1:  # as pandas writes floats
        integers = pc.binary_join_element_wise(digits.filter(pc.invert(has_point)), ".0", "")
        return pc.replace_with_mask(digits, pc.invert(has_point), integers)
    decimals = pc.subtract(pc.binary_length(digits), pc.add(point_indices, 1))
    zero_counts = pc.subtract(min_decimals, pc.if_else(has_point, decimals, 0))
    zeros = pc.binary_repeat("0", pc.max_element_wise(zero_counts, 0))
    return pc.binary_join_element_wise(digits, pc.if_else(has_point, "", "."), zeros, "")


def strip_signs(affixes: Affixes) -> Affixes:
    return affixes[0].strip(_SIGN_CHARACTERS), affixes[1].strip(_SIGN_CHARACTERS)
