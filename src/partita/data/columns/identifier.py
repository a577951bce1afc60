"""Columns of names or IDs."""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, Self

import numpy as np
import pandas as pd
import scipy  # it imports `stats`, which is slow, on first use

from partita.data.columns.base import BaseColumn, RawColumn, cast_cells, parse_dtype
from partita.data.columns.date import has_compact_dates
from partita.data.columns.number import Number
from partita.data.formats.cells import ID_HEADING, generate_ids
from partita.settings import Settings

_MIN_EXPECTED_COLLISIONS = 10
_MIN_YEAR = 1500
_MAX_YEAR = 2200
_GOLDEN_RATIO = (1 + 5**0.5) / 2

_CONTACT_PATTERN = re.compile(
    r".*[^\s@]@[^\s@]+\.[^\W\d]{2,}.*"  # an e-mail address
    r"|\+\d([-. ()/]*\d){7,14}( ?(x|ext\.?) ?\d+)?"  # an international phone number
    r"|(1[-. ])?(\(\d{3}\) ?|\d{3}[-. ])\d{3}[-. ]\d{4}( ?(x|ext\.?) ?\d+)?"  # a North American one
    r"|\(?0\d{1,4}\)?([-. /]{1,3}\d{2,9}){1,4}"  # a national one, with its trunk prefix
    r"|\d{3}-\d\d-\d{4}|\d{3,}([- ]\d{3,}){2,}"  # a social security, card or account number
    r"|[*Xx•]{4}[-*Xx• ]*\d{4}"  # a masked card number
    r"|[A-Z]{2}\d\d( ?[A-Z\d]){11,30}"  # an IBAN
    r"|0\d{8,}"
)
# Fewer digits than a phone number has are a date, a time or a decimal.
_MIN_CONTACT_DIGITS = 9
# Longer text is truncated, as the patterns backtrack.
_MAX_CONTACT_LENGTH = 100
_DATE_OR_FRACTION = re.compile(r"\d\d?([-./])\d\d?\1(\d\d){1,2}( .*)?|[+0]\d*\.\d+")
# Integers this long and of one length are rarely measurements.
_MIN_ACCOUNT_DIGITS = 9
# Shorter ones are account numbers if they are spread evenly over all integers of their length.
_MIN_UNIFORM_ACCOUNT_DIGITS = 7
# Longer digit strings are truncated, as `int` refuses thousands of digits.
_MAX_ACCOUNT_DIGITS = 30
_MIN_SAME_LENGTH_SHARE = 0.8
_MIN_UNIFORM_COUNT = 20
_MIN_UNIFORM_P_VALUE = 0.01
_MIN_CARD_DIGITS = 13
_TIME_HEADING = re.compile(r"(?i)time|date|epoch|unix|created|updated|(^|[\W_])(ts|at)$")


class Identifier(BaseColumn, frozen=True, tag="id"):
    """A column that is not modelled. No cell is stored, and samples get new IDs of `dtype`.

    Attributes:
        missing_fraction: The fraction of samples that get no ID, to the nearest percent.
    """

    summary_title = "names and IDs, replaced by new ones"

    dtype: str = "str"
    missing_fraction: float = 0.0

    @classmethod
    def get_requested_names(cls, settings: Settings) -> Sequence[str]:
        return settings.ids

    @classmethod
    def infer(cls, raw: RawColumn) -> Self | None:
        if raw.cells.dtype.kind in "mM":
            return None
        if raw.has_numeric_dtype:
            # The columns of an array have no headings, and are all values.
            is_id = isinstance(raw.name, str) and _is_numeric_id(raw)
        else:
            is_id = _has_id_heading(raw) or _has_contact_details(raw) or _is_text_id(raw)
        return cls.fit(raw) if is_id else None

    @classmethod
    def fit(cls, raw: RawColumn) -> Self:
        dtype = raw.cells.dtype
        is_text = dtype.name in ("object", "category") or pd.api.types.is_string_dtype(dtype)
        dtype_name = str(dtype) if is_text or dtype.kind in "iuf" else "str"
        return cls(raw.name, dtype_name, round(1 - len(raw.present_cells) / len(raw.cells), 2))

    def describe(self) -> str:
        return str(self.name or "(unnamed)")

    def generate_cells(self, start_index: int, count: int) -> Any:
        """Return the IDs of `count` synthetic rows, of which the first is row `start_index`."""
        cells = self._generate_ids(start_index, count)
        if not self.missing_fraction:
            return cells
        # Multiples of the golden ratio are evenly spread, and follow no cycle of classes.
        positions = np.arange(start_index, start_index + count) * _GOLDEN_RATIO % 1
        return pd.Series(cells).mask(positions < self.missing_fraction)

    def _generate_ids(self, start_index: int, count: int) -> Any:
        dtype = parse_dtype(self.dtype)
        if dtype.kind not in "iuf":
            return cast_cells(generate_ids(start_index, count), self.dtype)
        numbers = pd.Series(np.arange(start_index, start_index + count) + 1)
        numpy_dtype = getattr(dtype, "numpy_dtype", dtype)
        # More rows than the dtype can count keep distinct IDs, as int64.
        is_exact = (numbers.to_numpy().astype(numpy_dtype) == numbers).all()
        return numbers.astype(dtype) if is_exact else numbers


def _has_id_heading(raw: RawColumn) -> bool:
    return str(raw.name).lower() == "index" or bool(ID_HEADING.fullmatch(str(raw.name)))


def _has_contact_details(raw: RawColumn) -> bool:
    """Whether many cells are e-mail addresses, or phone, card or account numbers."""

    def is_contact(cell: str) -> bool:
        is_long = sum(map(str.isdecimal, cell)) >= _MIN_CONTACT_DIGITS or not cell[:1].isdecimal()
        is_match = _CONTACT_PATTERN.fullmatch(cell) and not _DATE_OR_FRACTION.fullmatch(cell)
        return bool(is_match and (is_long or "@" in cell))

    contact_count = sum(is_contact(cell[:_MAX_CONTACT_LENGTH]) for cell in raw.text_sample)
    return contact_count > len(raw.text_sample) / 3


def _is_text_id(raw: RawColumn) -> bool:
    """Whether text is digits that are account numbers, or are zero-padded and never repeat."""
    cells = raw.text_sample
    if not cells or not all(map(str.isdecimal, cells)) or has_compact_dates(raw):
        return False
    is_padded = any(len(cell) > 1 and cell.startswith("0") for cell in cells)
    if is_padded and raw.present_cells.is_unique:
        return True
    return _are_account_numbers(raw, [int(cell[:_MAX_ACCOUNT_DIGITS]) for cell in cells])


def _is_numeric_id(raw: RawColumn) -> bool:
    """Integers are IDs if the heading says so, or if they are long or improbably unique.

    `n` uniform draws from `m` integers have about `n² / 2m` collisions. Years are exempt, as a
    time series has each of them once.
    """
    number = raw.fit_type(Number)
    if number.decimals:
        return False
    span = number.high - number.low
    if _has_id_heading(raw):
        return span > 1
    if number.low >= 0 and number.high >= 10 ** (_MIN_UNIFORM_ACCOUNT_DIGITS - 1):
        if has_compact_dates(raw):
            return False
        integers = [int(Decimal(cell)) for cell in raw.text_sample]
        if _are_account_numbers(raw, integers):
            return True
    expected_collisions = raw.cells.count() ** 2 / (2 * span + 2)
    if expected_collisions < _MIN_EXPECTED_COLLISIONS or _MIN_YEAR < number.low < _MAX_YEAR:
        return False
    return raw.cells.dropna().is_unique


def _are_account_numbers(raw: RawColumn, integers: list[int]) -> bool:
    """Whether `integers` are long, of one length and not rounded, even if each of them repeats."""
    distinct = sorted(set(integers))
    lengths = [len(str(integer)) for integer in distinct]
    length = lengths[len(lengths) // 2]
    is_rounded = 2 * sum(integer % 100 == 0 for integer in distinct) > len(distinct)
    if is_rounded or len(distinct) < 2 or _TIME_HEADING.search(str(raw.name)):
        return False
    # Card numbers have 13 to 19 digits, and a column may mix them.
    if lengths[0] >= _MIN_CARD_DIGITS and _have_check_digits(distinct):
        return True
    if lengths.count(length) < _MIN_SAME_LENGTH_SHARE * len(distinct):
        return False
    if length >= _MIN_ACCOUNT_DIGITS:
        return True
    if length < _MIN_UNIFORM_ACCOUNT_DIGITS or len(distinct) < _MIN_UNIFORM_COUNT:
        return False
    shares = np.array(distinct, float) / 10**length
    result = scipy.stats.kstest(shares, "uniform", (shares[0], 1 - shares[0]))
    return bool(result.pvalue > _MIN_UNIFORM_P_VALUE)


def _have_check_digits(integers: list[int]) -> bool:
    """Whether every one of `integers` passes the Luhn check."""

    def compute_checksum(integer: int) -> int:
        digits = [int(digit) for digit in reversed(str(integer))]
        return sum(digits[::2]) + sum(sum(divmod(2 * digit, 10)) for digit in digits[1::2])

    return all(compute_checksum(integer) % 10 == 0 for integer in integers)
