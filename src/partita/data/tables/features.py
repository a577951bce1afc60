"""The features of a row: what the model sees of it, before each is mapped to a common scale."""

from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import msgspec
import numpy as np

from partita.data.columns.base import FloatArray
from partita.data.tables.compositions import Composition
from partita.data.tables.richness import count_present_parts, is_sparse
from partita.data.tables.schema import Schema
from partita.settings import Record

_EXPONENT_SAMPLE_SIZE = 2000
# In a sparse table a lower exponent is set to 0. Any other turns some zeros of shallow rows into
# ones in deep rows, which adds up over hundreds of rare parts.
_MIN_SPARSE_EXPONENT = 0.15


class FeatureIntervals(NamedTuple):
    """The interval `values ± half_widths`, (N, F), that rounds to each value. NaN is unobserved."""

    values: FloatArray
    half_widths: FloatArray


class Features(Record, frozen=True, dict=True):
    """The layout of the `F` features, and their computation from a schema's matrix.

    In order, they are:

    1. The numeric columns. A part of a total is its share, and a count `c` in a row of depth `d`
       is `(c + count_offset) / d^exponent`.
    2. The depth or the remainder of each composition that has one, and then the richness of each
       sparse one.
    3. The indicators of each categorical column.
    4. The indicators of missing cells.

    Attributes:
        depth_exponents: The exponent for each numeric column.
        missing_indicator_indices: For each column of the matrix, the index of its indicator within
            `missing_indicators`, or −1. Columns that are always missing together share one.
        count_offset: The offset that makes the interval of a count of 0 start at 0.
        sparse_starts: The `start` of each composition whose richness is a feature.
    """

    schema: Schema
    depth_exponents: list[float] = msgspec.field(name="powers")
    missing_indicator_indices: list[int] = msgspec.field(name="gaps")
    count_offset: float = msgspec.field(name="offset")
    sparse_starts: tuple[int, ...] = ()

    @classmethod
    def fit(cls, schema: Schema, matrix: FloatArray, is_rank_encoded: bool) -> Features:
        exponents = np.zeros(len(schema.numbers))
        sparse_starts = tuple(
            composition.start
            for composition in schema.compositions
            if is_rank_encoded and is_sparse(matrix[:, composition.columns])
        )
        for composition in schema.compositions:
            if composition.total is None:
                slopes = _fit_exponents(matrix[:, composition.columns])
                if composition.start in sparse_starts:
                    slopes[slopes < _MIN_SPARSE_EXPONENT] = 0
                exponents[composition.columns] = slopes if is_rank_encoded else 1
        patterns: dict[bytes, int] = {}
        indicator_indices = [
            patterns.setdefault(is_missing.tobytes(), len(patterns)) if is_missing.any() else -1
            for is_missing in np.isnan(matrix).T
        ]
        offset = 0.5 if is_rank_encoded else 0
        return cls(schema, exponents.tolist(), indicator_indices, offset, sparse_starts)

    @cached_property
    def auxiliary_indices(self) -> dict[Composition, int]:
        """The index of the feature that is each composition's depth or remainder."""
        compositions = [
            composition
            for composition in self.schema.compositions
            if composition.total is None or composition.remainder
        ]
        start = len(self.schema.numbers)
        return {composition: index for index, composition in enumerate(compositions, start)}

    @cached_property
    def richness_indices(self) -> dict[Composition, int]:
        """The index of the feature that is each sparse composition's richness."""
        compositions = [c for c in self.schema.compositions if c.start in self.sparse_starts]
        start = len(self.schema.numbers) + len(self.auxiliary_indices)
        return {composition: index for index, composition in enumerate(compositions, start)}

    @property
    def numeric_count(self) -> int:
        """The number of features before the indicators."""
        return len(self.schema.numbers) + len(self.auxiliary_indices) + len(self.sparse_starts)

    @cached_property
    def category_indicators(self) -> list[slice]:
        """The one-hot features of each categorical column. A binary one has only the second."""
        start = self.numeric_count
        slices = []
        for category in self.schema.categories:
            width = len(category.choices) if len(category.choices) > 2 else 1
            slices.append(slice(start, start + width))
            start += width
        return slices

    @cached_property
    def missing_indicators(self) -> slice:
        if self.category_indicators:
            start = self.category_indicators[-1].stop
        else:
            start = self.numeric_count
        return slice(start, start + max(self.missing_indicator_indices) + 1)

    @cached_property
    def decimal_scales(self) -> FloatArray:
        """The factor `10^decimals` that converts each numeric column to integers."""
        return 10.0 ** np.array([number.decimals for number in self.schema.numbers])

    def get_part_indices(self, composition: Composition) -> np.ndarray:
        """Return the indices of the features that are parts, including any remainder."""
        indices = np.arange(composition.start, composition.stop)
        if composition.remainder:
            return np.append(indices, self.auxiliary_indices[composition])
        return indices

    def compute_count_scales(self, composition: Composition, depths: FloatArray) -> FloatArray:
        """Return the divisor `d^exponent` of each count, (N, P), for `depths`, (N,)."""
        exponents = np.array(self.depth_exponents[composition.columns])
        return np.maximum(depths, 1)[:, None] ** exponents

    def compute_intervals(
        self,
        matrix: FloatArray,
        depths: Mapping[Composition, FloatArray] | None = None,
        is_missing: np.ndarray | None = None,
    ) -> FeatureIntervals:
        """Compute the features of `matrix`, (N, D).

        `depths` gives the depths, (N,), of each composition of counts. They default to row sums.
        `is_missing`, (N, D), gives the indicators, if some missing cells were imputed.
        """
        number_count = len(self.schema.numbers)
        values = np.empty((len(matrix), self.missing_indicators.stop), order="F")
        values[:, :number_count] = matrix[:, :number_count]
        half_widths = np.full_like(values, 0.5)
        half_widths[:, :number_count] = 0.5 / self.decimal_scales
        intervals = FeatureIntervals(values, half_widths)

        for composition in self.schema.compositions:
            parts = matrix[:, composition.columns]
            if composition.total is None:
                row_depths = np.nansum(parts, 1) if depths is None else depths[composition]
                self._write_counts(intervals, composition, parts, row_depths)
            else:
                self._write_shares(intervals, composition, parts, composition.total)
        for composition, index in self.richness_indices.items():
            values[:, index] = count_present_parts(matrix[:, composition.columns])

        category_codes = matrix[:, number_count:].T[..., None]
        for codes, indicators in zip(category_codes, self.category_indicators, strict=True):
            width = indicators.stop - indicators.start
            indicated_codes = np.arange(width) if width > 1 else 1
            values[:, indicators] = np.where(codes >= 0, codes == indicated_codes, np.nan)

        is_missing = np.isnan(matrix) if is_missing is None else is_missing
        for column_index, indicator_index in enumerate(self.missing_indicator_indices):
            if indicator_index >= 0:
                feature_index = self.missing_indicators.start + indicator_index
                values[:, feature_index] = is_missing[:, column_index]
        return intervals

    def _write_counts(
        self,
        intervals: FeatureIntervals,
        composition: Composition,
        counts: FloatArray,
        depths: FloatArray,
    ) -> None:
        scales = self.compute_count_scales(composition, depths)
        intervals.values[:, self.auxiliary_indices[composition]] = depths
        intervals.values[:, composition.columns] = (counts + self.count_offset) / scales
        intervals.half_widths[:, composition.columns] /= scales

    def _write_shares(
        self, intervals: FeatureIntervals, composition: Composition, parts: FloatArray, total: float
    ) -> None:
        scale = self.decimal_scales[composition.start]
        sums = parts.sum(1)
        if composition.remainder:
            remainders = np.maximum(((total - sums) * scale).round() / scale, 0)
            intervals.values[:, self.auxiliary_indices[composition]] = remainders
            sums = sums + remainders
        # Floating-point error in a sum must not break ties, so such a row is divided by `total`.
        is_inexact = (sums > 0) & ~np.isclose(sums, total, rtol=1e-12, atol=0)
        part_indices = self.get_part_indices(composition)
        intervals.values[:, part_indices] /= np.where(is_inexact, sums, total)[:, None]
        intervals.half_widths[:, part_indices] = 0.5 / scale / total


def _fit_exponents(counts: FloatArray) -> FloatArray:
    """Regress each log count on the log depth. The slope is below 1 for a background count."""
    counts = np.nan_to_num(counts[:: max(1, len(counts) // _EXPONENT_SAMPLE_SIZE)])
    log_depths = np.log(counts.sum(1) + 1)
    centered = log_depths - log_depths.mean()
    slopes = centered @ np.log(counts + 0.5) / (centered @ centered + 1e-9)
    return slopes.clip(0, 1).round(2)
