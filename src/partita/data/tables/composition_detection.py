"""Detection of the compositions among a table's numeric columns."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from partita.data.columns.base import FloatArray, NumericColumn
from partita.data.tables.compositions import (
    MAX_SCATTERED_PART_COUNT,
    MAX_SUM_TOLERANCE,
    MIN_SUM_TOLERANCE,
    STANDARD_TOTALS,
    Composition,
    compute_independent_std,
    find_constant_total,
    reject_negative_parts,
)
from partita.data.tables.concentrations import are_concentrations

_SAMPLE_SIZE = 2000
# An isolated negative value must be reported as an error, so it does not disqualify its column.
_MAX_NEGATIVE_FRACTION = 0.005
_MAX_MISSING_FRACTION = 0.5

_PROBE_ROW_COUNT = 15
# The probed rows are those that are complete furthest into this many columns.
_PROBE_COLUMN_COUNT = 32
# The search for a constant total ends after this many consecutive columns start none.
_MAX_FAILED_STARTS = 300
# The shortest range is taken whose relative deviation is within this factor of the best.
_DEVIATION_SLACK = 1.2
# Trace parts with missing cells must narrow the sums of this many rows by this factor.
_MIN_COMPLETE_ROW_COUNT = 6
_MIN_EXACTNESS_RATIO = 10

_REMAINDER_SAMPLE_SIZE = 300
# Parts with a remainder must start within this many columns of the start of a run.
_MAX_REMAINDER_STARTS = 40
# As fractions of the total: the median sum, the largest sum, and what counts as exceeding it.
_MIN_MEDIAN_SUM = 0.8
_MIN_LARGEST_SUM = 0.97
_EXCESSIVE_SUM = 1.005
_MAX_EXCESSIVE_ROW_FRACTION = 0.002
# With a median sum above this fraction, the missing parts of a row are absent and not unknown.
_MIN_PARTIAL_SUM = 0.9

# This many adjacent integer columns may be counts even in a table that has other numbers.
MIN_COUNT_RUN_LENGTH = 20
# For counts and for parts with a remainder, as two columns give too little evidence.
_MIN_PART_COUNT = 3
# Counts with a higher mean than this have at least this ratio of their variance to their mean.
MIN_DISPERSION_MEAN = 5
_MIN_DISPERSION_INDEX = 0.25
# A uniform variable has a kurtosis of 1.8, and a Poisson variable one above 3.
_MAX_FLAT_KURTOSIS = 2.2
# Fewer rows have a low kurtosis whatever their distribution is.
_MIN_KURTOSIS_ROW_COUNT = 30


def detect_compositions(values: FloatArray, numbers: Sequence[NumericColumn]) -> list[Composition]:
    """Search for constant totals, then for parts with a remainder, and then for counts.

    Args:
        values: The numeric columns, (N, `len(numbers)`).
        numbers: Their types.

    Returns:
        Disjoint compositions, in column order.
    """
    sample = values[:: max(1, len(values) // _SAMPLE_SIZE)]
    decimals = np.array([number.decimals for number in numbers], np.int64)
    is_candidate = np.array([number.can_be_part for number in numbers], bool)
    is_candidate &= (sample < 0).mean(0) <= _MAX_NEGATIVE_FRACTION
    present_counts = (~np.isnan(sample)).sum(0)
    is_candidate &= present_counts >= _get_min_row_count(sample)

    compositions: list[Composition] = []
    for find in (_find_constant_totals, _find_bounded_totals, _find_counts):
        if find is _find_counts:
            is_candidate &= present_counts > (1 - _MAX_MISSING_FRACTION) * len(sample)
        for start, stop in _find_runs(is_candidate):
            found = find(sample, decimals, start, stop)
            compositions += [c for c in found if not _has_ordinary_parts(c, sample, numbers)]
        for composition in compositions:
            is_candidate[composition.columns] = False
    compositions.sort(key=lambda composition: composition.start)
    for composition in compositions:
        reject_negative_parts(values[:, composition.columns], numbers[composition.columns])
    return compositions


def _get_min_row_count(values: FloatArray) -> int:
    return min(_PROBE_ROW_COUNT, len(values) // 2 + 1)


def _has_ordinary_parts(
    composition: Composition, values: FloatArray, numbers: Sequence[NumericColumn]
) -> bool:
    """Whether the parts are concentrations, or are those of a scattered total (`totals.py`).

    They are the latter if they reach their total even where some are missing, or if adjacent
    columns make up most of their remainder.
    """
    if composition.total is None:
        return are_concentrations([number.name for number in numbers[composition.columns]])
    parts = values[:, composition.columns]
    missing_counts, sums = np.isnan(parts).sum(1), np.nansum(parts, 1)
    partial_sums = sums[(missing_counts > 0) & (missing_counts < composition.part_count)]
    if composition.part_count > MAX_SCATTERED_PART_COUNT:
        return False
    rows = missing_counts < composition.part_count
    for neighbors in (values[rows, composition.stop :], values[rows, : composition.start][:, ::-1]):
        extended = sums[rows, None] + np.nancumsum(neighbors[:, :MAX_SCATTERED_PART_COUNT], 1)
        deviations = np.sqrt(np.square(extended - composition.total).mean(0))
        if composition.remainder and (deviations < sums[rows].std() / 2).any():
            return True
    if len(partial_sums) < _PROBE_ROW_COUNT:
        return False
    if composition.remainder:
        return bool(np.median(partial_sums) > _MIN_PARTIAL_SUM * composition.total)
    return bool(np.median(partial_sums) > (1 - MIN_SUM_TOLERANCE) * composition.total)


def _find_runs(mask: NDArray[np.bool_]) -> list[tuple[int, int]]:
    """Return the start and stop indices of each run of True."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def _find_constant_totals(
    values: FloatArray, decimals: NDArray[np.int64], run_start: int, run_stop: int
) -> list[Composition]:
    compositions: list[Composition] = []
    start = last_stop = run_start
    variances = values[:, run_start:run_stop].var(0)
    while start < min(run_stop - 1, last_stop + _MAX_FAILED_STARTS):
        stops = _find_candidate_stops(values, start, run_stop, variances[start - run_start :])
        composition = _find_shortest_composition(values, decimals, start, stops, run_stop)
        if composition is None:
            start += 1
            continue
        # The columns trimmed from its front may be a composition with a much smaller total.
        compositions += _find_constant_totals(values, decimals, start, composition.start)
        compositions.append(composition)
        start = last_stop = composition.stop
    return compositions


def _find_shortest_composition(
    values: FloatArray, decimals: NDArray[np.int64], start: int, stops: list[int], run_stop: int
) -> Composition | None:
    """Find the first constant total from `start`, and move both ends to where it is most exact."""
    for stop in stops:
        is_complete = ~np.isnan(values[:, start:stop]).any(1)
        if is_complete.sum() < min(_PROBE_ROW_COUNT, len(values) // 4):
            break  # a later stop has no more complete rows
        total = find_constant_total(values[is_complete, start:stop], decimals[start:stop])
        if total is None:
            continue
        # Trace parts are within the tolerance, and so are tiny or constant unrelated columns.
        rows = np.nan_to_num(values[is_complete, start:run_stop])
        length = _find_best_prefix_length(rows, total)
        best_start = start + length - _find_best_prefix_length(rows[:, :length][:, ::-1])
        best_stop = _include_incomplete_parts(values, best_start, start + length, run_stop)
        total = find_constant_total(values[:, best_start:best_stop], decimals[best_start:best_stop])
        return None if total is None else Composition(best_start, best_stop, total)
    return None


def _include_incomplete_parts(values: FloatArray, start: int, stop: int, run_stop: int) -> int:
    """Return `stop`, or a later one at which the few complete rows have a far more exact sum."""
    sums = values[:, start : min(run_stop, stop + _PROBE_COLUMN_COUNT)].cumsum(1)
    for length in range(stop - start + 1, sums.shape[1] + 1):
        complete = sums[~np.isnan(sums[:, length - 1])]
        if len(complete) < _MIN_COMPLETE_ROW_COUNT:
            break
        quartiles = np.percentile(complete[:, [stop - start - 1, length - 1]], (25, 75), axis=0)
        current, extended = quartiles[1] - quartiles[0]
        if current > _MIN_EXACTNESS_RATIO * (extended + 1e-12 * abs(complete[0, length - 1])):
            stop = start + length
    return stop


def _find_candidate_stops(
    values: FloatArray, start: int, run_stop: int, variances: FloatArray
) -> list[int]:
    """Exclude nearly every stop index with a few rows, of which one may be an outlier.

    `variances` are those of the columns from `start`, with NaN for one that has missing cells.
    """
    window = values[:, start : min(run_stop, start + _PROBE_COLUMN_COUNT)]
    lengths = np.logical_and.accumulate(~np.isnan(window), 1).sum(1)
    rows = np.flatnonzero(lengths >= np.sort(lengths)[-_PROBE_ROW_COUNT:][0])
    sums = values[rows[:: max(1, len(rows) // _PROBE_ROW_COUNT)], start:run_stop].cumsum(1)
    # A row with a missing part gives no evidence about the stops after it.
    row_counts = np.maximum((~np.isnan(sums)).sum(0), 1)
    means = np.nansum(sums, 0) / row_counts
    sums.sort(0)
    (medians,) = np.take_along_axis(sums, row_counts[None] // 2, 0)
    outlier_counts = (np.abs(sums - medians) > 2 * MAX_SUM_TOLERANCE * means).sum(0)
    is_candidate = (outlier_counts <= 1) & (medians > 0)
    if len(sums) > 2:
        # The sum of thousands of independent columns is nearly constant too, but has a wider range
        # than `find_constant_total` allows.
        ranges = np.minimum(sums[-1] - sums[1], sums[-2] - sums[0])
        is_candidate &= ~(ranges > np.sqrt(variances.cumsum()))
    return (start + 1 + np.flatnonzero(is_candidate)).tolist()


def _find_best_prefix_length(values: FloatArray, total: float | None = None) -> int:
    """Return the fewest leading columns whose sum is about as constant as any, near `total`.

    A sum's deviation is measured relative to that of independent columns.
    """
    sums = values.cumsum(1)
    independent_stds = np.sqrt(values.var(0).cumsum())
    medians = np.median(sums, 0)
    deviations = np.abs(sums - medians).mean(0) / np.maximum(independent_stds, 1e-300) + 1e-11
    deviations[independent_stds <= 1e-12 * medians] = np.inf
    if total is not None:
        deviations[np.abs(medians - total) > 2 * MAX_SUM_TOLERANCE * total] = np.inf
    return 1 + int(np.argmax(deviations <= _DEVIATION_SLACK * deviations.min()))


def _find_bounded_totals(
    values: FloatArray, decimals: NDArray[np.int64], run_start: int, run_stop: int
) -> list[Composition]:
    """Find anticorrelated columns whose sum approaches 1 or 100 and does not exceed it."""
    start_limit = min(run_stop - _MIN_PART_COUNT + 1, run_start + _MAX_REMAINDER_STARTS)
    for start in range(run_start, start_limit):
        rows = values[~np.isnan(values[:, start])] if np.isnan(values[:, start]).any() else values
        sample = rows[:: max(1, len(rows) // _REMAINDER_SAMPLE_SIZE)]
        sums = np.nan_to_num(sample[:, start:run_stop]).cumsum(1)
        # Quantiles are slow, and no stop qualifies at which every sum is past the total.
        is_within = sums.min(0) <= STANDARD_TOTALS[1] * (1 + MIN_SUM_TOLERANCE)
        sums = sums[:, : 1 + np.flatnonzero(is_within).max(initial=0)]
        upper_quantiles, medians = np.quantile(sums, [0.99, 0.5], axis=0)
        for total in STANDARD_TOTALS[:2]:
            length = int((upper_quantiles <= total * (1 + MIN_SUM_TOLERANCE)).sum())
            if length < _MIN_PART_COUNT or medians[length - 1] < _MIN_MEDIAN_SUM * total:
                continue
            stop = start + length
            if _has_remainder(np.nan_to_num(rows[:, start:stop]), total):
                following = _find_bounded_totals(values, decimals, stop, run_stop)
                return [Composition(start, stop, total, remainder=True), *following]
    return []


def _has_remainder(parts: FloatArray, total: float) -> bool:
    sums = parts.sum(1)
    return bool(
        sums.max() > _MIN_LARGEST_SUM * total
        and np.mean(sums > _EXCESSIVE_SUM * total) < _MAX_EXCESSIVE_ROW_FRACTION
        and sums.std() < compute_independent_std(parts) / 2
    )


def _find_counts(
    values: FloatArray, decimals: NDArray[np.int64], run_start: int, run_stop: int
) -> list[Composition]:
    """Find integer columns that are all of the table's numbers, or a long run of them."""
    min_length = max(_MIN_PART_COUNT, min(values.shape[1], MIN_COUNT_RUN_LENGTH))
    integer_runs = _find_runs(decimals[run_start:run_stop] == 0)
    candidates = [
        Composition(run_start + start, run_start + stop, None)
        for start, stop in integer_runs
        if stop - start >= min_length
    ]
    return [
        candidate
        for candidate in candidates
        if _is_count_matrix(np.nan_to_num(values[:, candidate.columns]))
    ]


def find_underdispersed(means: FloatArray, variances: FloatArray) -> NDArray[np.bool_]:
    """Return the mask, (P,), of the columns that vary much less than a Poisson variable does."""
    return (means > MIN_DISPERSION_MEAN) & (variances < _MIN_DISPERSION_INDEX * means)


def _is_count_matrix(values: FloatArray) -> bool:
    """Whether integer columns are counts with a common depth, and not ages, years or prices.

    Counts are not much less dispersed than a Poisson variable. Dividing them by their row's sum
    raises the coefficient of variation (CV) of few of them. Unlike ratings, they are flat only
    if their depth makes them so, or if they trade off against each other.
    """
    means, variances = values.mean(0), values.var(0)
    is_varying = variances > 0
    if find_underdispersed(means, variances).any() or not is_varying.any():
        return False
    shares = (values / np.maximum(values.sum(1, keepdims=True), 1))[:, is_varying]
    count_cvs = np.sqrt(variances[is_varying]) / means[is_varying]
    share_cvs = shares.std(0) / shares.mean(0)
    has_depth = np.median(share_cvs / count_cvs) < 0.5
    has_steady_sum = values.sum(1).std() < compute_independent_std(values) / 2
    if not (has_depth or has_steady_sum) and len(values) >= _MIN_KURTOSIS_ROW_COUNT:
        fourth_moments = np.square(np.square(values - means)).mean(0)
        if np.median(fourth_moments[is_varying] / variances[is_varying] ** 2) < _MAX_FLAT_KURTOSIS:
            return False
    return bool(np.mean(share_cvs > 1.5 * count_cvs) < 0.25)
