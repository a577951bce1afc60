"""Compositions: adjacent columns that are the parts of a whole."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from partita.data.columns.base import FloatArray, NumericColumn
from partita.errors import PartitaError
from partita.settings import Record

# A row's sum may always differ from the total by this fraction, as 99.8 and 100.2 do.
MIN_SUM_TOLERANCE = 0.0025
# It may differ by up to this fraction if the rounding of the parts explains the difference.
MAX_SUM_TOLERANCE = 0.03
# The totals of shares, percentages, per mille and parts per million.
STANDARD_TOTALS = (1.0, 100.0, 1e3, 1e6)
# The most parts of a total that scatters, which are modelled as ordinary numbers.
MAX_SCATTERED_PART_COUNT = 64

_HOURS_PER_DAY = 24


class Composition(Record, frozen=True):
    """The numeric columns with indices in [`start`, `stop`).

    Attributes:
        total: The sum of each row's parts. None for counts, whose sum is the row's depth.
        remainder: Whether the parts sum to at most `total`, with the rest in no column.
    """

    start: int
    stop: int
    total: float | None
    remainder: bool = False

    @property
    def columns(self) -> slice:
        return slice(self.start, self.stop)

    @property
    def part_count(self) -> int:
        return self.stop - self.start

    def find_invalid_sums(self, parts: FloatArray, tolerance: float) -> NDArray[np.bool_]:
        """Mask the rows of `parts`, (N, P), that miss `total` by over the relative `tolerance`.

        A row with a missing part is invalid only if its other parts exceed `total`.
        """
        if self.total is None:
            return np.zeros(len(parts), bool)
        is_invalid = np.nansum(parts, 1) > self.total * (1 + tolerance)
        if not self.remainder:
            is_invalid |= parts.sum(1) < self.total * (1 - tolerance)
        return is_invalid

    def describe(self) -> str:
        if self.total is None:
            return f"{self.part_count:,} counts"
        qualifier = "at most " if self.remainder else ""
        return f"{self.part_count:,} parts that add up to {qualifier}{self.total:g}"


def find_constant_total(parts: FloatArray, decimals: NDArray[np.int64]) -> float | None:
    """Return the number with the fewest digits that 99% of complete rows sum to, if there is one.

    Args:
        parts: The candidate columns, (N, P).
        decimals: The decimal places of each, (P,), which bound the rounding error of a sum.
    """
    parts = parts[~np.isnan(parts).any(1)]
    if len(parts) < 2 or not np.ptp(parts, axis=0).any():
        return None
    sums = parts.sum(1)
    median = float(np.median(sums))
    rounding_error = float((0.5 * 10.0**-decimals).sum())
    tolerance = max(min(rounding_error, MAX_SUM_TOLERANCE * median), MIN_SUM_TOLERANCE * median)
    deviations = np.abs(sums - median)
    error = float(np.quantile(deviations, 0.99, method="lower"))
    # Nearly constant columns also have a constant sum, but they are not anticorrelated.
    is_anticorrelated = error < compute_independent_std(parts[deviations <= error]) / 2
    if median <= 0 or error > tolerance * (1 + 1e-9) or not is_anticorrelated:
        return None
    candidates = (float(f"{median:.{digit_count}g}") for digit_count in range(1, 18))
    total = next(value for value in candidates if abs(value - median) <= error + 1e-12 * median)
    # Integers with an almost constant sum are counts at a steady depth, unless the sum is a
    # standard total, as that of rounded percentages is.
    if error > 0 and not decimals.any() and total not in (_HOURS_PER_DAY, *STANDARD_TOTALS):
        return None
    return total


def compute_independent_std(parts: FloatArray) -> float:
    """Return the standard deviation that row sums would have if the columns were independent."""
    return float(np.sqrt(parts.var(0).sum()))


def reject_negative_parts(parts: FloatArray, columns: Sequence[NumericColumn]) -> None:
    """Raise `PartitaError` for the first negative value in `parts`, (N, `len(columns)`)."""
    is_negative = parts < 0
    if is_negative.any():
        row_index, column_index = np.argwhere(is_negative)[0].tolist()
        raise PartitaError(
            f"Row {row_index + 1} has {parts[row_index, column_index]:g} in column "
            f"{str(columns[column_index].name)!r}, but the parts {columns[0].name}.."
            f"{columns[-1].name} must not be negative. Correct the cell, or give the compositions "
            f"with --parts (`none` for none)."
        )
