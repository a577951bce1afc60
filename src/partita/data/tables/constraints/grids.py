"""The values that one column can take: a grid, and a range."""

import keyword
import unicodedata
from abc import abstractmethod

import numpy as np

from partita.data.columns.base import FloatArray
from partita.data.columns.duration import Duration
from partita.data.tables.constraints.base import BaseConstraint, BoolArray
from partita.data.tables.schema import Schema

# The relative error of a few float64 operations. It is under the last of 13 significant digits.
FLOAT_ERROR = 4e-15
# The units in which the grid of a time or a duration is written, from the largest.
SECONDS_PER_UNIT = {"h": 3600, "min": 60, "s": 1}


class BaseGrid(BaseConstraint, frozen=True):
    """An increasing sequence of the values allowed in `column`, indexed by integers.

    Every method is elementwise, and maps NaN and ±inf to themselves.
    """

    column: int

    @property
    def column_indices(self) -> tuple[int, ...]:
        return (self.column,)

    @abstractmethod
    def compute_floor_indices(self, values: FloatArray) -> FloatArray:
        """Return the index of the last grid point at or below each of `values`."""

    @abstractmethod
    def compute_values(self, indices: FloatArray) -> FloatArray:
        """Return the grid points at `indices`."""

    def compute_ceiling_indices(self, values: FloatArray) -> FloatArray:
        """Return the index of the first grid point at or above each of `values`."""
        indices = self.compute_floor_indices(values)
        return indices + (self.compute_values(indices) < _add_float_error(values, -1))

    def compute_nearest_indices(self, values: FloatArray) -> FloatArray:
        """Return the index of the grid point nearest to each of `values`."""
        indices = self.compute_floor_indices(values)
        midpoints = (self.compute_values(indices) + self.compute_values(indices + 1)) / 2
        return indices + (values >= midpoints)

    def snap_values(
        self,
        values: FloatArray,
        low: FloatArray | float = -np.inf,
        high: FloatArray | float = np.inf,
    ) -> FloatArray:
        """Return the nearest grid points in [`low`, `high`], or below it if it contains none."""
        first = self.compute_ceiling_indices(np.atleast_1d(low))
        last = self.compute_floor_indices(np.atleast_1d(high))
        return self.compute_values(self.compute_nearest_indices(values).clip(first, last))

    def find_off_grid(self, values: FloatArray) -> BoolArray:
        """Return the mask of the `values` that are present and are not grid points."""
        return self.compute_ceiling_indices(values) > self.compute_floor_indices(values)

    def find_violations(self, matrix: FloatArray) -> BoolArray:
        return self.find_off_grid(matrix[:, self.column])


class Grid(BaseGrid, frozen=True, tag="grid"):
    """The numbers `offset + k × step`, written with `decimals` decimal places."""

    step: float
    offset: float
    decimals: int

    def describe(self, schema: Schema) -> str:
        name = format_name(schema, self.column)
        is_duration = isinstance(schema.numbers[self.column], Duration)
        format_value = _format_duration if is_duration else format_number
        return f"{name} % {format_value(self.step)} = {format_value(self.offset)}"

    def compute_floor_indices(self, values: FloatArray) -> FloatArray:
        return np.floor((_add_float_error(values, 1) - self.offset) / self.step)

    def compute_values(self, indices: FloatArray) -> FloatArray:
        return (self.offset + indices * self.step).round(self.decimals)


def create_precision_grid(column: int, decimals: int) -> Grid:
    """Return the grid of all numbers with `decimals` decimal places."""
    return Grid(column, 10.0**-decimals, 0.0, decimals)


def format_name(schema: Schema, column: int) -> str:
    """Return the name of `column`, in backticks unless it is an identifier."""
    name = str(schema.numbers[column].name)
    is_identifier = name.isidentifier() and unicodedata.is_normalized("NFKC", name)
    return name if is_identifier and not keyword.iskeyword(name) else f"`{name}`"


def format_number(value: float) -> str:
    return f"{value:.15g}"


def _format_duration(seconds: float) -> str:
    """Use the largest unit that divides `seconds`, as in `15min`."""
    unit = next((unit for unit, size in SECONDS_PER_UNIT.items() if not seconds % size), "s")
    return f"{format_number(seconds / SECONDS_PER_UNIT[unit])}{unit}" if seconds else "0"


def _add_float_error(values: FloatArray, sign: int) -> FloatArray:
    return values * (1 + sign * FLOAT_ERROR * np.sign(values))
