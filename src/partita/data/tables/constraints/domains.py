"""What a constraint has to know of a column in order to move its cells."""

from collections.abc import Mapping
from typing import Self

from partita.data.columns.base import FloatArray
from partita.data.tables.constraints.calendars import Calendar
from partita.data.tables.constraints.grids import Grid, create_precision_grid
from partita.data.tables.schema import Schema
from partita.settings import Record

type Domains = Mapping[int, Domain]


class Domain(Record, frozen=True):
    """The values of one column: the points of `grid` in [`low`, `high`].

    Attributes:
        decimals: The column's decimal places. A cell keeps them if a relation takes it off `grid`.
        is_part: Whether the column is a part of a composition, which no constraint may move.
    """

    grid: Grid | Calendar
    low: float
    high: float
    decimals: int
    is_part: bool

    @classmethod
    def create(cls, schema: Schema, column: int, grid: Grid | Calendar | None = None) -> Self:
        """Return the domain of `column`. The default `grid` is that of its decimal places."""
        number = schema.numbers[column]
        grid = grid or create_precision_grid(column, number.decimals)
        return cls(grid, number.low, number.high, number.decimals, column in schema.part_indices)

    @property
    def precision_grid(self) -> Grid:
        return create_precision_grid(self.grid.column, self.decimals)

    @property
    def step(self) -> float:
        """The smallest distance between two values."""
        return self.grid.step if isinstance(self.grid, Grid) else 1.0

    @property
    def assignment_key(self) -> tuple[float, float]:
        """Sorts coarse and narrow columns first, so that a later one can absorb their rounding."""
        return -self.step, self.high - self.low

    def snap_values(self, values: FloatArray) -> FloatArray:
        """Return the element of the domain nearest to each of `values`."""
        return self.grid.snap_values(values, self.low, self.high)
