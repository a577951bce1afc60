"""The interface of a column type.

A type subclasses `NumericColumn` if each cell maps to a point on an ordered scale, and `Category`
if it maps to one of a few values. It declares a `tag`, which names it in saved models, and is
listed in `registry.py`. Parsed cells are float64, with NaN for a missing cell.
"""

import re
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from partita.data.formats.cells import MISSING_MARKERS
from partita.errors import PartitaError
from partita.settings import Record, Settings

type FloatArray = NDArray[np.float64]
type IntArray = NDArray[np.int64]
type ColumnName = str | int
type CellValue = bool | int | float | str

SECONDS_PER_HOUR = 3600
SECONDS_PER_DAY = 24 * SECONDS_PER_HOUR

NUMERIC_DTYPE_KINDS = "biuf"

_TEXT_SAMPLE_SIZE = 500


class RawColumn:
    """The unparsed `cells` of one column. It caches what several types need for inference."""

    def __init__(self, cells: pd.Series, settings: Settings) -> None:
        self.cells = cells
        self.settings = settings
        self.name = to_column_name(cells.name)
        self.has_numeric_dtype = cells.dtype.kind in NUMERIC_DTYPE_KINDS
        self.has_datetime_dtype = cells.dtype.kind == "M"
        self._fitted_columns: dict[type, Any] = {}

    @cached_property
    def present_cells(self) -> pd.Series:
        cells = self.cells
        return (cells if cells.dtype.kind != "O" else mask_missing_markers(cells)).dropna()

    @cached_property
    def value_type(self) -> str:
        """The type of the cells, such as "string", "decimal" or "date", whatever the dtype."""
        return pd.api.types.infer_dtype(self.present_cells.iloc[:_TEXT_SAMPLE_SIZE].astype(object))

    @cached_property
    def text_sample(self) -> list[str]:
        """Evenly spaced cells that are not missing, as text."""
        stride = max(1, len(self.present_cells) // _TEXT_SAMPLE_SIZE)
        return [str(cell).strip() for cell in self.present_cells.iloc[::stride].tolist()]

    def fit_type[T: BaseColumn](self, column_type: type[T]) -> T:
        """Return `column_type.fit(self)`, computed once."""
        if column_type not in self._fitted_columns:
            self._fitted_columns[column_type] = column_type.fit(self)
        return self._fitted_columns[column_type]


class BaseColumn(Record, frozen=True):
    """What a saved model keeps of one column.

    Attributes:
        summary_title: The title under which `inspect` lists columns of this type, if it does.
    """

    summary_title: ClassVar[str | None] = None

    name: ColumnName

    @classmethod
    def get_requested_names(cls, settings: Settings) -> Sequence[str]:
        """Return the names of the columns to which the user assigned this type."""
        return ()

    @classmethod
    @abstractmethod
    def infer(cls, raw: RawColumn) -> Self | None:
        """Fit this type if the cells appear to have it. None passes them to the next type."""

    @classmethod
    @abstractmethod
    def fit(cls, raw: RawColumn) -> Self:
        """Fit this type, and raise `PartitaError` if the cells cannot have it."""

    def describe(self) -> str:
        """Return this column's entry under `summary_title`."""
        return str(self.name)


class ModeledColumn(BaseColumn, frozen=True):
    """A column whose values the model learns. Samples have the pandas dtype `dtype`."""

    dtype: str

    @abstractmethod
    def parse_cells(self, cells: pd.Series) -> FloatArray:
        """Convert `cells` to values, (N,)."""

    @abstractmethod
    def format_cells(self, values: FloatArray) -> Any:
        """Convert `values`, (N,), to an array or a Series: the inverse of `parse_cells`."""

    @abstractmethod
    def validate_fixed_cell(self, cell: CellValue, value: float) -> None:
        """Raise `PartitaError` unless a sample can contain `cell`, which parses to `value`."""


class NumericColumn(ModeledColumn, frozen=True):
    """A column whose values lie in [`low`, `high`] and have `decimals` decimal places."""

    decimals: int
    low: float
    high: float

    @property
    def can_be_part(self) -> bool:
        """Whether the detection of compositions considers this column."""
        return False

    @property
    def codes(self) -> list[float]:
        """The values that stand for censored cells. They are not rounded to `decimals`."""
        return []

    def get_measured_range(self) -> tuple[float, float]:
        """Return the range without `codes`."""
        return self.low, self.high

    def validate_fixed_cell(self, cell: CellValue, value: float) -> None:
        if not self.low <= value <= self.high:
            low, high = self.format_cells(np.array([self.low, self.high]))
            raise PartitaError(f"`fix` for {self.name!r} must be in [{low}, {high}]; got {cell}.")
        if value % 1 and not self.decimals:
            raise PartitaError(f"`fix` for {self.name!r} must be an integer; got {cell}.")


def to_column_name(label: object) -> ColumnName:
    return int(label) if isinstance(label, int | np.integer) else str(label)


def parse_dtype(name: str) -> Any:
    """Return the dtype whose `str` is `name`. pandas cannot parse two of Arrow's."""
    if match := re.fullmatch(r"decimal128\((\d+), (\d+)\)\[pyarrow\]", name):
        return pd.ArrowDtype(pa.decimal128(int(match[1]), int(match[2])))
    if name == "string[pyarrow]":
        return pd.ArrowDtype(pa.string())
    return pd.api.types.pandas_dtype(name)


def cast_cells(cells: Any, dtype: str) -> pd.Series:
    """Convert objects, with None for a missing cell. Only a Series keeps the dtype `object`."""
    return pd.Series(np.asarray(cells, object), dtype=object).astype(parse_dtype(dtype))


def compute_range(values: FloatArray) -> tuple[float, float]:
    """Return the minimum and maximum, ignoring NaN, or (0, 0) if every value is NaN."""
    low = np.fmin.reduce(values, initial=np.nan)
    return (0.0, 0.0) if np.isnan(low) else (float(low), float(np.fmax.reduce(values)))


def mask_missing_markers(cells: pd.Series) -> pd.Series:
    """Mark text such as "NA" as missing. The result has a string dtype or the dtype `object`."""
    if not isinstance(cells.dtype, pd.StringDtype):
        cells = cells.astype(object)
    return cells.where(cells.notna() & ~cells.isin(MISSING_MARKERS), None)


def reject_invalid_cells(
    cells: pd.Series, is_invalid: np.ndarray, expected: str, override_option: str | None = None
) -> None:
    """Raise `PartitaError` for the first cell in the mask `is_invalid`, (N,), if there is one.

    Args:
        cells: The column.
        is_invalid: True for each cell that failed to parse.
        expected: What a cell must be, such as "a number".
        override_option: A command-line option that gives the column a type that would accept it.
    """
    if not is_invalid.any():
        return
    row_index = int(is_invalid.argmax())
    alternative = f", or name the column with {override_option}" if override_option else ""
    raise PartitaError(
        f"Row {row_index + 1} of column {cells.name!r} holds {str(cells.iloc[row_index])!r}, "
        f"which is not {expected}. Correct the cell or leave it empty{alternative}."
    )
