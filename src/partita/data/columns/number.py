"""Columns of real numbers, integers or booleans."""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from msgspec.structs import replace
from numpy.typing import NDArray

from partita.data.columns.base import (
    NUMERIC_DTYPE_KINDS,
    FloatArray,
    NumericColumn,
    RawColumn,
    cast_cells,
    compute_range,
    mask_missing_markers,
    parse_dtype,
    reject_invalid_cells,
)
from partita.data.columns.category import Category
from partita.data.formats.number_format import MAX_EXACT_INTEGER, NumberFormat
from partita.data.formats.number_inference import NumberSample
from partita.settings import Settings

# The digits kept of numbers that were never rounded. Sums of such numbers are exact in float64.
MAX_SIGNIFICANT_DIGITS = 13

_DECIMALS_SAMPLE_SIZE = 5000
# 10 to this power still fits in float64.
_MAX_DECIMALS = 305
_MIN_MAGNITUDE = 10.0**-_MAX_DECIMALS
# 10 to a higher power is inexact in float64, so rounding to so many decimals leaves stray digits.
_MAX_EXACT_DECIMALS = 22
# Numbers were rounded to significant digits if their decimals allow this many more digits.
_MIN_UNUSED_DIGITS = 3
# A version or an IP address, unlike the thousands in 1.234.567.
_VERSION_PATTERN = re.compile(r"(?!\d{1,3}(\.\d{3})+$)\d+(\.\d+){2,}")
_MEASUREMENT_PATTERN = re.compile(r"[~$€£]? ?[-+−]?(\d[\d\s,.'’]*|[.,]\d+)([eE][-+]?\d+)? ?[%€*]?")


class Number(NumericColumn, frozen=True, tag="number"):
    """A column of numbers.

    Attributes:
        format: The spelling of cells that are text.
        is_decimal: Whether the cells are `Decimal` objects.
        significant_digits: The precision of numbers whose decimals depend on their magnitude.
    """

    format: NumberFormat | None = None
    is_decimal: bool = False
    significant_digits: int | None = None

    @classmethod
    def get_requested_names(cls, settings: Settings) -> Sequence[str]:
        """`categories` takes precedence over `numbers`."""
        return [name for name in settings.numbers if name not in settings.categories]

    @classmethod
    def infer(cls, raw: RawColumn) -> Self | None:
        if _has_codes(raw) and Category.infer(raw) is not None:
            return None
        return raw.fit_type(cls) if raw.has_numeric_dtype or _is_numeric_text(raw) else None

    @classmethod
    def fit(cls, raw: RawColumn) -> Self:
        number_format = None
        if not raw.has_numeric_dtype and raw.value_type == "string":
            marks = {None: "", "point": ".", "comma": ","}[raw.settings.decimal]
            number_format = infer_number_format(raw.cells, marks)
        values = parse_numbers(raw.cells, number_format)
        decimals, significant_digits = 0, None
        if raw.cells.dtype.kind not in "biu":
            decimals, significant_digits = _infer_precision(values)
        is_decimal = not raw.has_numeric_dtype and raw.value_type == "decimal"
        dtype = "float64" if raw.cells.dtype.name == "category" else str(raw.cells.dtype)
        if dtype == "float64":
            number_format = None
        low, high = compute_range(values)
        return cls(
            raw.name, dtype, decimals, low, high, number_format, is_decimal, significant_digits
        )

    @property
    def can_be_part(self) -> bool:
        return "bool" not in self.dtype

    def parse_cells(self, cells: pd.Series) -> FloatArray:
        """Text may be spelled otherwise than in training, but may not have another unit."""
        if cells.dtype.kind in NUMERIC_DTYPE_KINDS:
            return parse_numbers(cells)
        training_format = self.format or NumberFormat()
        number_format = infer_number_format(cells, training_format.decimal_mark)
        # Without a format of its own, the column was read from a file, which kept the unit.
        if self.format is not None and number_format.unit:
            number_format = replace(number_format, positive=training_format.positive)
        return parse_numbers(cells, number_format)

    def format_cells(self, values: FloatArray) -> Any:
        values = values + 0.0  # converts −0.0 to 0.0
        if self.significant_digits is not None:
            values = np.array([float(f"{value:.{self.significant_digits}g}") for value in values])
        dtype = parse_dtype(self.dtype)
        if dtype.kind not in NUMERIC_DTYPE_KINDS:
            return cast_cells(self._convert_to_objects(values), self.dtype)
        if dtype.kind in "iu":
            # An integer part is fractional if the user fixed another part at a fraction.
            if (values % 1 > 0).any():
                return values
            # The nearest float to the largest 64-bit integer is beyond it.
            values = np.minimum(values, np.nextafter(2.0 ** (63 if dtype.kind == "i" else 64), 0))
        if isinstance(dtype, np.dtype):
            return values.astype(dtype)
        return pd.array(values, "Float64").astype(dtype)

    def _convert_to_objects(self, values: FloatArray) -> list[Any]:
        numbers = pa.array(values, from_pandas=True)
        if self.format is not None:
            return self.format.format(numbers).to_pylist()

        def convert_value(value: float) -> object:
            if self.is_decimal:
                return Decimal(f"{value:.{self.decimals}f}")
            return value if value % 1 or self.decimals else int(value)

        return [None if value is None else convert_value(value) for value in numbers.to_pylist()]


def infer_number_format(cells: pd.Series, default_marks: str) -> NumberFormat:
    """Return the format of most `cells`. `default_marks` has the decimal mark of ambiguous ones."""
    sample = NumberSample(_convert_to_text(cells).drop_null().unique().to_pylist())
    return sample.infer_format(sample.select_decimal_mark(cells.name, default_marks))


def parse_numbers(cells: pd.Series, number_format: NumberFormat | None = None) -> FloatArray:
    """Parse numeric or text `cells` to finite float64 values, (N,), with NaN for missing cells."""
    dtype_name = str(getattr(cells.dtype, "numpy_dtype", cells.dtype))
    if dtype_name in ("float32", "float16"):
        # Widen through the decimal representation, so that 0.1 stays 0.1.
        narrow_values = cells.to_numpy(dtype_name, na_value=np.nan)
        unique_values, inverse = np.unique(narrow_values, return_inverse=True)
        values = unique_values.astype(str).astype(float)[inverse]
    elif cells.dtype.kind in NUMERIC_DTYPE_KINDS:
        values = cells.to_numpy(float, na_value=np.nan)
    else:
        number_format = number_format or NumberFormat()
        text = _convert_to_text(cells)
        values = number_format.parse(text).to_numpy(zero_copy_only=False).astype(float)
        is_invalid = np.isnan(values) & np.asarray(text.is_valid())
        expected = f"a number in {number_format.unit}" if number_format.unit else "a number"
        reject_invalid_cells(cells, is_invalid, expected, "--category")
    reject_invalid_cells(cells, np.isinf(values), "a finite number")
    return values


def count_decimals(values: FloatArray) -> NDArray[np.int64]:
    """Return the fewest decimal places, (D,), that represent each column of `values`, (N, D)."""
    magnitudes = np.abs(values).max(0)
    integer_digits = np.ceil(np.log10(np.where(magnitudes > 0, magnitudes, 1))).astype(np.int64)
    max_decimals = np.minimum(MAX_SIGNIFICANT_DIGITS - integer_digits, _MAX_DECIMALS)
    decimals = np.zeros(values.shape[1], np.int64)
    # A sample gives a cheap lower bound, which the pass over all rows rarely has to raise.
    sample = values[:: max(1, len(values) // _DECIMALS_SAMPLE_SIZE)]
    for rows in (sample, values):
        pending = np.flatnonzero(decimals < max_decimals)
        while len(pending):
            scaled = rows[:, pending] * 10.0 ** decimals[pending]
            is_integral = (np.abs(scaled - scaled.round()) <= 1e-14 * np.abs(scaled)).all(0)
            pending = pending[~is_integral]
            decimals[pending] += 1
            pending = pending[decimals[pending] < max_decimals[pending]]
    return decimals


def _infer_precision(values: FloatArray) -> tuple[int, int | None]:
    """Return decimals that keep the tiniest of `values`, and any limit on significant digits."""
    decimals = int(count_decimals(np.nan_to_num(values)[:, None])[0])
    if decimals < _MIN_UNUSED_DIGITS:
        return decimals, None
    sample = np.abs(values[:: max(1, len(values) // _DECIMALS_SAMPLE_SIZE)])
    sample = sample[sample > _MIN_MAGNITUDE]
    if not len(sample):
        return decimals, None
    exponents = np.floor(np.log10(sample))
    digit_count = 1 + int(count_decimals((sample / 10.0**exponents)[:, None])[0])
    high_exponent = np.floor(np.log10(max(map(abs, compute_range(values)))))
    if decimals + high_exponent + 1 >= MAX_SIGNIFICANT_DIGITS:  # the decimals were truncated
        low_exponent = np.floor(np.log10(np.abs(values[np.abs(values) > _MIN_MAGNITUDE]).min()))
        if decimals + low_exponent + 1 < min(digit_count, _MIN_UNUSED_DIGITS):
            max_decimals = _MAX_DECIMALS - max(high_exponent, 0)
            decimals = int(min(digit_count - 1 - low_exponent, max_decimals))
    has_unused_digits = decimals + high_exponent + 1 >= digit_count + _MIN_UNUSED_DIGITS
    return decimals, digit_count if has_unused_digits or decimals > _MAX_EXACT_DECIMALS else None


def _convert_to_text(cells: pd.Series) -> pa.Array:
    """Return stripped text, with booleans as 0 and 1, and null for a missing cell."""
    text = mask_missing_markers(cells).astype("str").str.strip()
    text = text.mask(text.str.lower() == "true", "1").mask(text.str.lower() == "false", "0")
    return pa.array(text.to_numpy(object), pa.string(), from_pandas=True)


def _has_codes(raw: RawColumn) -> bool:
    """Whether the cells have leading zeros, or are integers that float64 would round."""
    if raw.cells.dtype.kind in "iu":
        number = raw.fit_type(Number)
        return max(-number.low, number.high) >= MAX_EXACT_INTEGER
    if raw.has_numeric_dtype:
        return False
    return bool(raw.present_cells.astype("string").str.fullmatch(r"0\d+|\d{16,}").any())


def _is_numeric_text(raw: RawColumn) -> bool:
    """Text with many numbers is a numeric column with errors, which must be reported.

    It would otherwise be taken for IDs and dropped. A column with no values is numeric too.
    """
    if raw.cells.dtype.name == "category":
        return False
    sample = NumberSample(raw.text_sample)
    if sample.has_labels or sample.has_answer_lists(is_sorted=False):
        return False
    version_count = sum(bool(_VERSION_PATTERN.fullmatch(cell)) for cell in raw.text_sample)
    if 2 * version_count > len(raw.text_sample) and not sample.decimal_marks:
        return False
    match_count = sum(bool(_MEASUREMENT_PATTERN.fullmatch(cell)) for cell in raw.text_sample)
    if match_count > len(raw.text_sample) / 3 or not raw.cells.notna().any():
        return True
    # Labels such as "1 day" and "2 days" have several units.
    is_mostly_numeric = sample.number_count > len(raw.text_sample) / 3
    return is_mostly_numeric and bool(sample.decimal_marks or Category.infer(raw) is None)
