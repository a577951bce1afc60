"""The privacy policy: which values of the data a model may keep.

A value is kept only if `MIN_SUBJECT_COUNT` subjects share it. Other numbers are replaced by
interpolation between the means of disjoint groups of that many subjects (microaggregation).
"""

from functools import cached_property
from typing import Self

import numpy as np

from partita.data.columns.base import FloatArray, IntArray

MIN_SUBJECT_COUNT = 5

# An outlier is moved to this multiple of the spread of the two groups before its own.
_FENCE_FACTOR = 3
# The fractions of the distance between the last two means by which a tail may extend past the last.
_TAIL_EXTENSIONS = np.array([1 / 2, 1 / 4, 1 / 8, 1 / 16])


class PrivacyPolicy:
    """The policy for `N` rows, each of which belongs to one of `subjects`, (N,)."""

    def __init__(self, subjects: IntArray) -> None:
        self.subjects = subjects

    @classmethod
    def for_rows(cls, row_count: int) -> Self:
        """Treat each row as a subject."""
        return cls(np.arange(row_count))

    def select_rows(self, rows: np.ndarray) -> PrivacyPolicy:
        return PrivacyPolicy(self.subjects[rows])

    def count_subjects(self, groups: IntArray, group_count: int = 0) -> IntArray:
        """Return the number of subjects in each group, given each row's group index, (N,)."""
        if self._has_repeats:
            subject_count = self.subjects.max() + 1
            groups = np.unique(groups * subject_count + self.subjects) // subject_count
        return np.bincount(groups, minlength=group_count)

    def count_values(self, values: FloatArray) -> tuple[FloatArray, IntArray]:
        """Return the sorted values other than NaN in `values`, (N,), and their subject counts."""
        if self._has_repeats:
            distinct, groups = np.unique(values, return_inverse=True)
            counts = self.count_subjects(groups)
        else:
            distinct, counts = np.unique(values, return_counts=True)
        return distinct[~np.isnan(distinct)], counts[~np.isnan(distinct)]

    def find_shared_values(self, values: FloatArray) -> FloatArray:
        """Return the sorted values, other than NaN, of `values`, (N,), that may be kept."""
        distinct, counts = self.count_values(values)
        return distinct[counts >= MIN_SUBJECT_COUNT]

    def generalize_values(self, values: FloatArray, default: float | None = None) -> FloatArray:
        """Return `values`, (N,), with each one that may not be kept replaced, in the same order.

        If too few subjects have such values, those become `default`; or else the nearest value that
        may be kept, or NaN.
        """
        shared = self.find_shared_values(values)
        rows = np.flatnonzero(~np.isnan(values) & ~np.isin(values, shared))
        if not len(rows):
            return values
        representatives = values[rows]
        if self._has_repeats:
            representatives = representatives[np.unique(self.subjects[rows], return_index=True)[1]]
        rows = rows[values[rows].argsort()]
        rare = values[rows]
        positions = shared.searchsorted(rare)
        below, above = np.r_[-np.inf, shared][positions], np.r_[shared, np.inf][positions]

        generalized = values.copy()
        if len(representatives) >= MIN_SUBJECT_COUNT:
            knots = _aggregate_values(np.sort(representatives))
            ranks = np.r_[0, (rare.searchsorted(knots[1:-1]) - 0.5).clip(0), len(rare) - 1]
            generalized[rows] = np.interp(np.arange(len(rare)), ranks, knots).clip(below, above)
        elif default is not None:
            generalized[rows] = default
        else:
            nearest = np.where(rare - below < above - rare, below, above)
            generalized[rows] = nearest if len(shared) else np.nan
        return generalized

    def generalize_parts(self, parts: FloatArray, is_present: np.ndarray) -> FloatArray:
        """Generalise the cells of a composition, (N, P), where `is_present` is true.

        A part that few subjects have stays present, at the typical value of all such parts.
        """
        policies = [self.select_rows(rows) for rows in is_present.T]
        is_rare = [len(np.unique(policy.subjects)) < MIN_SUBJECT_COUNT for policy in policies]
        pooled_rows, pooled_columns = np.nonzero(is_present & is_rare)
        pooled = parts[pooled_rows, pooled_columns]
        pooled = self.select_rows(pooled_rows).generalize_values(pooled, default=0.0)
        default = float(np.median(pooled)) if len(pooled) else 0.0

        generalized = parts.copy(order="F")
        for cells, rows, policy, uses_default in zip(
            generalized.T, is_present.T, policies, is_rare, strict=True
        ):
            cells[rows] = default if uses_default else policy.generalize_values(cells[rows])
        return generalized

    @cached_property
    def _has_repeats(self) -> bool:
        return bool(np.bincount(self.subjects).max(initial=0) > 1)


def _aggregate_values(values: FloatArray) -> FloatArray:
    """Return a lower bound, the groups' means and an upper bound, given one sorted value each."""
    is_positive = values[0] > 0  # such data is often skewed, so its means are geometric
    scaled = np.log(values) if is_positive else values
    group_count = len(values) // MIN_SUBJECT_COUNT
    if group_count == 1:
        knots = np.full(3, scaled.clip(scaled[1], scaled[-2]).mean())
    else:
        edges = np.linspace(0, len(values), group_count + 1).round().astype(int)
        scaled = scaled.clip(-_compute_fence(-scaled[::-1]), _compute_fence(scaled))
        means = np.add.reduceat(scaled, edges[:-1]) / np.diff(edges)
        low = -_extrapolate_tail(-means[0], -means[1], -scaled[0])
        knots = np.r_[low, means, _extrapolate_tail(means[-1], means[-2], scaled[-1])]
    return np.exp(knots) if is_positive else knots


def _compute_fence(values: FloatArray) -> float:
    """Return the limit above which one of the sorted `values` is an outlier."""
    edge, inner = values[-MIN_SUBJECT_COUNT], values[-min(3 * MIN_SUBJECT_COUNT, len(values) - 1)]
    return edge + _FENCE_FACTOR * (edge - inner)


def _extrapolate_tail(last_mean: float, previous_mean: float, maximum: float) -> float:
    """Return a bound below `maximum`, which depends on it only by the choice among a few."""
    bounds = last_mean + _TAIL_EXTENSIONS * (last_mean - previous_mean)
    return bounds[bounds < maximum].max(initial=last_mean)
