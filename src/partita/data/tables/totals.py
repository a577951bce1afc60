"""Compositions whose total scatters, as that of a chemical analysis does around 100.

The parts are modelled as ordinary numbers, and their sum as one more token. Decoding then moves
the parts to that sum. A missing or censored part counts as 0.
"""

from collections.abc import Collection, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from partita.data.columns.base import FloatArray
from partita.data.columns.censored import CensoredNumber
from partita.data.columns.number import Number
from partita.data.tables.compositions import MAX_SCATTERED_PART_COUNT, STANDARD_TOTALS
from partita.data.tables.constraints.evidence import compute_max_error_count, sample_rows
from partita.data.tables.schema import Schema
from partita.settings import Record

_MIN_PART_COUNT = 3
_MIN_ROW_COUNT = 20
# The search is quadratic in the number of columns.
_MAX_COLUMN_COUNT = 256
# Instruments report a few small negative values for parts that are absent.
_MAX_NEGATIVE_FRACTION = 0.1
# As fractions of the nominal total: the range of the typical sum, which unmeasured water or carbon
# lowers; the most that one row's deviation counts; and the largest mean deviation.
_TYPICAL_SUM_RANGE = (0.8, 1.05)
_OUTLIER_DEVIATION = 0.2
_MAX_DEVIATION = 0.05
# The deviation is at most this fraction of that of independent columns.
_MAX_DEVIATION_RATIO = 0.5
# A part at most doubles in a pass.
_CLOSING_PASS_COUNT = 3


class ScatteredTotal(Record, frozen=True):
    """The sum, near `nominal`, of the numeric columns in [`start`, `stop`).

    Attributes:
        column_index: The numeric column that states the sum, if there is one.
    """

    start: int
    stop: int
    nominal: float
    column_index: int | None = None

    @property
    def columns(self) -> slice:
        return slice(self.start, self.stop)

    @property
    def column_indices(self) -> set[int]:
        stated = [] if self.column_index is None else [self.column_index]
        return {*range(self.start, self.stop), *stated}

    def describe(self, schema: Schema) -> str:
        parts = schema.numbers[self.columns]
        text = f"{len(parts)} parts that add up to about {self.nominal:g}"
        if self.column_index is not None:
            text += f", and exactly to {schema.numbers[self.column_index].name}"
        return f"composition {parts[0].name}..{parts[-1].name}: {text}"

    def count_decimals(self, schema: Schema) -> int:
        return max(part.decimals for part in schema.numbers[self.columns])

    def compute_sums(self, schema: Schema, matrix: FloatArray) -> FloatArray:
        """Return the sums, (N,), of `matrix`, (N, D), with NaN where every part is missing."""
        parts = _replace_codes(schema, matrix, self.columns)
        sums = np.nansum(parts, 1).round(self.count_decimals(schema))
        return np.where(np.isnan(parts).all(1), np.nan, sums)

    def compute_observed_sums(self, schema: Schema, observed: FloatArray) -> FloatArray:
        """Like `compute_sums` for rows in which NaN is unknown."""
        is_complete = ~np.isnan(observed[:, self.columns]).any(1)
        stated = np.nan if self.column_index is None else observed[:, self.column_index]
        return np.where(is_complete, self.compute_sums(schema, observed), stated)

    def close_parts(
        self,
        schema: Schema,
        matrix: FloatArray,
        sums: FloatArray,
        limits: FloatArray,
        is_observed: NDArray[np.bool_],
        is_listed: NDArray[np.bool_],
    ) -> None:
        """Move the parts in `matrix`, (N, D), towards `sums`, (N,), in place.

        Each moves in proportion to its distance from its limit, so none reaches it before the rest.

        Args:
            schema: The table's schema.
            matrix: The rows.
            sums: The sums to reach. An observed one overrides `limits` and `is_listed`.
            limits: The lowest and the highest value of each cell, (2, N, D).
            is_observed: The cells that must not change, (N, D).
            is_listed: Those that a combination depends on, (N, D).
        """
        is_stated = np.zeros(len(matrix), bool)
        if self.column_index is not None:
            is_stated = is_observed[:, self.column_index]
        is_fixed = is_observed | (is_listed & ~is_stated[:, None])
        cells = matrix[:, self.columns]
        for index, part in enumerate(schema.numbers[self.columns], self.start):
            if isinstance(part, CensoredNumber):  # the sum must be that of the cells as written
                snapped = part.snap_values(matrix[:, index])
                np.copyto(matrix[:, index], snapped, where=~is_observed[:, index])
        parts = np.nan_to_num(_replace_codes(schema, matrix, self.columns))
        is_free = (parts == cells) & ~is_fixed[:, self.columns]
        scales = 10.0 ** np.array([part.decimals for part in schema.numbers[self.columns]])
        low, high = limits[:, :, self.columns]
        lowest, highest = np.array(
            [part.get_measured_range() for part in schema.numbers[self.columns]]
        ).T
        low = np.fmax(np.fmax(low, lowest), 1 / scales)  # a part that is present stays so
        high = np.fmin(high, highest)
        for _ in range(_CLOSING_PASS_COUNT):
            residuals = np.nan_to_num(sums - parts.sum(1))[:, None]
            slack = np.where(residuals > 0, np.fmin(high - parts, parts), parts - low)
            slack = slack.clip(0) * is_free
            parts += slack * (residuals / slack.sum(1, keepdims=True).clip(1e-12)).clip(-1, 1)
        weights = parts.clip(0) * is_free * is_stated[:, None]
        residuals = np.nan_to_num(sums - parts.sum(1))[:, None]
        parts += weights * (residuals / weights.sum(1, keepdims=True).clip(1e-12)).clip(-1)
        parts = np.where(is_free, (parts * scales).round() / scales, parts)

        # One part absorbs the rounding errors, or whatever an observed sum still requires.
        residuals = np.nan_to_num(sums - parts.sum(1))
        is_rounding = (np.abs(residuals) <= (0.5 / scales).sum()) & slack.any(1)
        rows = np.flatnonzero((is_rounding | is_stated) & is_free.any(1))
        columns = np.where(is_free, np.where(is_stated[:, None], parts, slack), -1)[rows].argmax(1)
        closed = (parts[rows, columns] + residuals[rows]).clip(0)
        parts[rows, columns] = (closed * scales[columns]).round() / scales[columns]
        np.copyto(cells, parts, where=is_free)

        if self.column_index is not None:
            stated = matrix[:, self.column_index]
            decimals = schema.numbers[self.column_index].decimals
            sums = self.compute_sums(schema, matrix).round(decimals)
            np.copyto(stated, sums, where=~is_stated & ~np.isnan(stated))


def append_sums(
    totals: Sequence[ScatteredTotal], schema: Schema, matrix: FloatArray, is_partial: bool = False
) -> FloatArray:
    """Append a column for each of `totals` to `matrix`, (N, D). If `is_partial`, NaN is unknown."""
    if is_partial:
        sums = [total.compute_observed_sums(schema, matrix) for total in totals]
    else:
        sums = [total.compute_sums(schema, matrix) for total in totals]
    return np.column_stack([matrix, *sums]) if sums else matrix


def detect_totals(
    schema: Schema, matrix: FloatArray, excluded: Collection[int]
) -> tuple[ScatteredTotal, ...]:
    """Return the disjoint totals of `matrix`, (N, D), that have none of the columns `excluded`."""
    sample = _replace_codes(schema, sample_rows(matrix), slice(len(schema.numbers)))
    is_candidate = np.array([isinstance(number, Number) for number in schema.numbers], bool)
    is_candidate &= (sample < 0).mean(0) <= _MAX_NEGATIVE_FRACTION
    is_candidate[[*excluded, *schema.part_indices]] = False
    if is_candidate.sum() > _MAX_COLUMN_COUNT:
        return ()

    totals = []
    for deviation, total in sorted(_list_candidates(sample, is_candidate), key=lambda p: p[0]):
        if not is_candidate[total.columns].all():
            continue
        parts = sample[:, total.columns]
        parts = np.nan_to_num(parts[~np.isnan(parts).all(1)])
        shuffled = np.random.default_rng(0).permuted(parts, axis=0)
        is_mixture = np.median((parts > 0).sum(1)) > 1
        if is_mixture and deviation < _MAX_DEVIATION_RATIO * _measure_deviation(shuffled, total):
            total = _find_stated_sum(schema, sample, total, is_candidate)
            is_candidate[list(total.column_indices)] = False
            totals.append(total)
    return tuple(sorted(totals, key=lambda total: total.start))


def _list_candidates(
    sample: FloatArray, is_candidate: NDArray[np.bool_]
) -> Iterator[tuple[float, ScatteredTotal]]:
    """Yield each range of columns whose sum stays near a standard total, with its deviation."""
    low, high = _TYPICAL_SUM_RANGE
    for start in np.flatnonzero(is_candidate).tolist():
        length = int(is_candidate[start : start + MAX_SCATTERED_PART_COUNT].cumprod().sum())
        window = sample[:, start : start + length]
        sums, has_parts = np.nancumsum(window, 1), (~np.isnan(window)).cumsum(1) > 0
        row_counts = has_parts.sum(0)
        for nominal in STANDARD_TOTALS:
            near_counts = ((sums >= low * nominal) & (sums <= high * nominal)).sum(0)
            is_near = (2 * near_counts > row_counts) & (row_counts >= _MIN_ROW_COUNT)
            is_near[: _MIN_PART_COUNT - 1] = False
            for index in np.flatnonzero(is_near).tolist():
                total = ScatteredTotal(start, start + index + 1, nominal)
                deviation = _measure_deviation(sums[has_parts[:, index], index, None], total)
                if deviation <= _MAX_DEVIATION:
                    yield deviation, total


def _measure_deviation(parts: FloatArray, total: ScatteredTotal) -> float:
    sums = parts.sum(1) / total.nominal
    return float(np.abs(sums - np.median(sums)).clip(0, _OUTLIER_DEVIATION).mean())


def _find_stated_sum(
    schema: Schema, sample: FloatArray, total: ScatteredTotal, is_candidate: NDArray[np.bool_]
) -> ScatteredTotal:
    """Add any column that is the sum, of these parts or with the trace parts that flank them."""
    steps = 10.0 ** -np.array([number.decimals for number in schema.numbers])
    cumulative = np.pad(np.nancumsum(sample, 1), ((0, 0), (1, 0)))
    is_near = np.abs(sample / total.nominal - 1) <= _OUTLIER_DEVIATION
    is_sum = is_candidate & (2 * is_near.sum(0) > (~np.isnan(sample)).sum(0))
    is_sum[total.columns] = False
    is_part = is_candidate & ~is_sum
    first = total.start - int(is_part[: total.start][::-1].cumprod().sum())
    last = total.stop + int(is_part[total.stop :].cumprod().sum())
    matches = []
    for index in np.flatnonzero(is_sum).tolist():
        rows = ~np.isnan(sample[:, index])
        for start in range(first, total.start + 1):
            sums = cumulative[rows, total.stop : last + 1] - cumulative[rows, start, None]
            for stop, errors in enumerate(np.abs(sums.T - sample[rows, index]), total.stop):
                tolerance = (steps[index] + steps[start:stop].sum()) / 2
                if (errors > tolerance).sum() <= compute_max_error_count(len(errors)):
                    matches.append((np.fmin(errors, tolerance).mean(), start, stop, index))
    if not matches:
        return total
    _, start, stop, index = min(matches)
    return ScatteredTotal(start, stop, total.nominal, index)


def _replace_codes(schema: Schema, matrix: FloatArray, columns: slice) -> FloatArray:
    """Return a copy of the numeric `columns` of `matrix` with 0 for each censored cell."""
    values = matrix[:, columns].copy()
    for cells, number in zip(values.T, schema.numbers[columns], strict=True):
        if number.codes:
            cells[np.isin(cells, number.codes)] = 0
    return values
