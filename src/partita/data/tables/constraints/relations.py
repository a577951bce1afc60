"""Equations and inequalities between the numbers or dates of a row."""

from abc import abstractmethod
from typing import Literal, Self

import numpy as np
from msgspec.structs import replace

from partita.data.columns.base import FloatArray, compute_range
from partita.data.privacy import PrivacyPolicy
from partita.data.tables.constraints.base import BaseConstraint, BoolArray
from partita.data.tables.constraints.calendars import Calendar
from partita.data.tables.constraints.domains import Domains
from partita.data.tables.constraints.grids import Grid, format_name
from partita.data.tables.schema import Schema

type Operator = Literal["=", ">=", ">", "<=", "<"]
# The lower and the upper bound of a cell in each row, (2, N).
type Interval = FloatArray


class Relation(BaseConstraint, frozen=True, kw_only=True):
    """The statement `target <operator> f(inputs)`.

    The residual is the distance along `grid` from the base, which is the grid point nearest to
    `f` that satisfies the relation, to the target. A missing input counts as 0 in it.

    Attributes:
        grid: The values of the target.
        tolerance: The error allowed in `target − f`, or its minimum if `operator` is strict.
        residual_range: That of the rows with no missing input. None for a repair: the model then
            sees the target itself, and decoding moves the cells of a row that violates it.
        gap_range: That of `target − f`, if `grid` is a calendar. It keeps a gap of a few slots
            from spanning a night or a weekend if no real gap does.
    """

    target: int
    inputs: list[int]
    operator: Operator
    grid: Grid | Calendar
    tolerance: float
    residual_range: tuple[float, float] | None = None
    gap_range: tuple[float, float] | None = None

    @property
    def column_indices(self) -> tuple[int, ...]:
        return (self.target, *self.inputs)

    @property
    def is_exact(self) -> bool:
        return self.operator == "="

    @property
    def is_repair(self) -> bool:
        return self.residual_range is None

    @abstractmethod
    def evaluate_inputs(self, inputs: FloatArray) -> FloatArray:
        """Return `f`, (N,), of `inputs`, (N, K)."""

    @abstractmethod
    def bound_output(self, inputs: list[Interval]) -> Interval:
        """Return the bounds of `f`, given those of each input."""

    @abstractmethod
    def bound_input(self, position: int, inputs: list[Interval], output: Interval) -> Interval:
        """Return the bounds of `inputs[position]`, given those of `f` and the other inputs."""

    @abstractmethod
    def adjust_inputs(
        self, inputs: FloatArray, is_free: BoolArray, output: FloatArray, domains: Domains
    ) -> FloatArray:
        """Return `inputs`, (N, K), with the cells in `is_free` moved so that `f` nears `output`."""

    @abstractmethod
    def _format_expression(self, schema: Schema) -> str:
        """Return `f` in the syntax of `--constraint`."""

    def describe(self, schema: Schema) -> str:
        target = format_name(schema, self.target)
        return f"{target} {self.operator} {self._format_expression(schema)}"

    def compute_slack(self, matrix: FloatArray) -> FloatArray:
        """Return `target − f`, (N,), which is NaN where a cell is missing."""
        return matrix[:, self.target] - self.evaluate_inputs(matrix[:, self.inputs])

    def find_violations(self, matrix: FloatArray) -> BoolArray:
        slack = self.compute_slack(matrix)
        low, high = self._slack_range
        return (slack < low) | (slack > high)

    def bound_columns(self, intervals: list[Interval]) -> list[Interval]:
        """Return the bounds on each of `column_indices` that the others' `intervals` imply.

        A bound is NaN where nothing follows, as in a row with a missing cell.
        """
        target, *inputs = intervals
        slack = np.array(self._slack_range)[:, None]
        with np.errstate(invalid="ignore", divide="ignore"):
            output = target - slack[::-1]
            bounds = [self.bound_input(index, inputs, output) for index in range(len(inputs))]
            return [self.bound_output(inputs) + slack, *bounds]

    def fit_residual_range(self, matrix: FloatArray, policy: PrivacyPolicy | None = None) -> Self:
        """Return this relation as a change of variables, fitted to the valid rows of `matrix`.

        With a `policy`, the ranges are those of the generalised values, which a model may keep.
        """
        if self.is_exact:
            return replace(self, residual_range=(0.0, 0.0))
        slack = self.compute_slack(matrix)
        is_valid = ~np.isnan(slack) & ~self.find_violations(matrix)
        residuals, gaps = self.compute_residuals(matrix)[is_valid], slack[is_valid]
        if policy is not None:
            residuals, gaps = map(policy.select_rows(is_valid).generalize_values, (residuals, gaps))
        grid = Grid(self.target, self._residual_step, 0.0, self.residual_decimals)
        ends = np.array(compute_range(residuals))
        return replace(
            self,
            residual_range=compute_range(grid.snap_values(ends, *ends)),
            gap_range=compute_range(gaps) if isinstance(self.grid, Calendar) else None,
        )

    def compute_residuals(self, matrix: FloatArray) -> FloatArray:
        """Return the residuals, (N,), clamped to `residual_range` where no input is missing."""
        indices = self.grid.compute_nearest_indices(matrix[:, self.target])
        residuals = (indices - self._compute_base_indices(matrix)) * self._residual_step
        return self._clamp_residuals(residuals.round(self.residual_decimals), matrix)

    def compute_targets(
        self, matrix: FloatArray, residuals: FloatArray, domains: Domains
    ) -> FloatArray:
        """Invert `compute_residuals`, within the target's range where `residual_range` allows."""
        domain = domains[self.target]
        base = self._compute_base_indices(matrix)
        low, high = np.array([[domain.low], [domain.high]])
        if self.gap_range is not None:
            output = self.evaluate_inputs(matrix[:, self.inputs])
            low = np.fmax(low, output + self.gap_range[0])
            high = np.fmin(high, output + self.gap_range[1])
        first = self.grid.compute_ceiling_indices(low)
        last = self.grid.compute_floor_indices(high)
        step = self._residual_step
        residuals = residuals.clip((first - base) * step, (last - base) * step)
        offsets = (self._clamp_residuals(residuals, matrix) / step).round()
        return self.grid.compute_values(base + offsets)

    def compute_required_output(self, matrix: FloatArray, residuals: FloatArray) -> FloatArray:
        """Return the `f`, (N,), that gives the targets in `matrix` these `residuals`."""
        if self.is_exact:
            return matrix[:, self.target]
        offsets = (self._clamp_residuals(residuals, matrix) / self._residual_step).round()
        offsets += {">": 1, "<": -1}.get(self.operator, 0)
        indices = self.grid.compute_nearest_indices(matrix[:, self.target])
        return self.grid.compute_values(indices - offsets)

    @property
    def residual_decimals(self) -> int:
        return self.grid.decimals if isinstance(self.grid, Grid) else 0

    @property
    def _residual_step(self) -> float:
        """A residual is in the target's unit, or in slots if the target has a calendar."""
        return self.grid.step if isinstance(self.grid, Grid) else 1.0

    @property
    def _slack_range(self) -> tuple[float, float]:
        return {
            "=": (-self.tolerance, self.tolerance),
            ">=": (-self.tolerance, np.inf),
            ">": (self.tolerance, np.inf),
            "<=": (-np.inf, self.tolerance),
            "<": (-np.inf, -self.tolerance),
        }[self.operator]

    def _compute_base_indices(self, matrix: FloatArray) -> FloatArray:
        output = self.evaluate_inputs(np.nan_to_num(matrix[:, self.inputs]))
        low, high = self._slack_range
        if self.is_exact:
            return self.grid.compute_nearest_indices(output)
        if self.operator.startswith(">"):
            return self.grid.compute_ceiling_indices(output + low)
        return self.grid.compute_floor_indices(output + high)

    def _clamp_residuals(self, residuals: FloatArray, matrix: FloatArray) -> FloatArray:
        if self.residual_range is None:
            return residuals
        has_missing_input = np.isnan(matrix[:, self.inputs]).any(1)
        return np.where(has_missing_input, residuals, residuals.clip(*self.residual_range))
