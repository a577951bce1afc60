"""Proposes sums, products and durations among the columns of a row sample, (N, C)."""

from collections.abc import Iterator
from itertools import permutations

import numpy as np

from partita.data.columns.base import SECONDS_PER_DAY, SECONDS_PER_HOUR, FloatArray

MAX_TERM_COUNT = 24

# A regression is refitted this often, each time without this share of its worst rows.
_FIT_COUNT = 3
_TRIMMED_SHARE = 0.04
# A term enters a regression if its t statistic exceeds 2.
_MIN_SQUARED_T = 4
# A regression that leaves more than this share of the variance is not refitted.
_MAX_UNEXPLAINED_SHARE = 0.8
# Products and durations are screened on this many rows, of which the best few are verified.
_SCREENING_ROW_COUNT = 24
_PRODUCT_CANDIDATE_COUNT = 2
_MAX_PRODUCT_ERROR = 0.75
_DURATION_UNITS = {"D": (1, 7), "s": (1, 60, SECONDS_PER_HOUR, SECONDS_PER_DAY)}


def propose_sums(sample: FloatArray) -> Iterator[tuple[int, dict[int, float]]]:
    """Yield each target with the inputs whose robust regression coefficients round to ±1."""
    is_present = ~np.isnan(sample)
    centered = np.nan_to_num(sample - np.nanmedian(sample, 0))
    scales = np.quantile(np.abs(centered), 1 - _TRIMMED_SHARE, axis=0)
    scales = np.where(scales > 0, scales, np.abs(centered).max(0))
    scores = centered / scales
    # Bounded influence: one mistyped input must not hide its column from the first fit.
    weights = 1 / np.abs(scores).max(1, initial=1)
    for target in range(sample.shape[1]):
        rows = is_present[:, target]
        proposals = []
        for _ in range(_FIT_COUNT):
            slopes, unexplained_share = _fit_stepwise(scores[rows], weights[rows], target)
            if unexplained_share > _MAX_UNEXPLAINED_SHARE:
                break
            coefficients = slopes * scales[target] / scales
            inputs = np.flatnonzero(np.abs(np.abs(coefficients) - 1) < 0.5)
            terms = {int(column): float(np.sign(coefficients[column])) for column in inputs}
            if terms and terms not in proposals:
                proposals.append(terms)
                yield target, terms
            rows = is_present[:, [target, *inputs]].all(1)
            if not rows.any():
                break
            residuals = scores[:, target] - scores @ slopes
            errors = np.abs(residuals - np.median(residuals[rows]))
            rows &= errors <= np.quantile(errors[rows], 1 - _TRIMMED_SHARE)


def propose_products(sample: FloatArray) -> Iterator[tuple[int, list[int]]]:
    """Yield each target with the pairs of other columns whose product is nearest to it."""
    sample = sample[np.argsort(np.isnan(sample).sum(1), kind="stable")]
    left, right = np.triu_indices(sample.shape[1], 1)
    for target in range(sample.shape[1]):
        rows = sample[np.abs(sample[:, target]) > 0][:_SCREENING_ROW_COUNT].T.copy()
        scale = np.abs(rows[target] - np.median(rows[target])).mean()
        if not scale:
            continue
        errors = np.fmin(np.abs(rows[left] * rows[right] - rows[target]), scale).mean(1) / scale
        errors[(left == target) | (right == target)] = np.inf
        pairs = np.flatnonzero(errors < _MAX_PRODUCT_ERROR)
        for pair in pairs[errors[pairs].argsort()[:_PRODUCT_CANDIDATE_COUNT]]:
            yield target, [int(left[pair]), int(right[pair])]


def propose_durations(
    sample: FloatArray, units: dict[int, str], steps: FloatArray
) -> Iterator[tuple[int, int, int, int]]:
    """Yield `(end, start, duration, unit)` where `duration ≈ (end − start) / unit`.

    Args:
        sample: The rows, (N, C).
        units: The unit of each date column.
        steps: The precision of each column, (C,).
    """
    for end, start in permutations(units, 2):
        gaps = sample[:, end] - sample[:, start]
        rows = np.flatnonzero(gaps > 0)[:_SCREENING_ROW_COUNT]
        if units[end] != units[start] or len(rows) < 2:
            continue
        values = sample[rows]
        for unit in _DURATION_UNITS[units[end]]:
            match_counts = (np.abs(gaps[rows, None] / unit - values) <= steps).sum(0)
            for duration in np.flatnonzero(match_counts > 0.75 * (~np.isnan(values)).sum(0)):
                if duration not in units:
                    yield end, start, int(duration), unit


def _fit_stepwise(scores: FloatArray, weights: FloatArray, target: int) -> tuple[FloatArray, float]:
    """Regress `target` on the columns of `scores`, (N, C), by forward selection.

    Returns:
        The slopes, (C,), and the share of the target's variance that they leave.
    """
    weighted = (scores - np.average(scores, 0, weights**2)) * weights[:, None]
    gram = weighted.T @ weighted
    # Below this, what is left of a column's variance is floating-point error.
    floors = 1e-12 * gram.diagonal() + 1e-300
    partial = gram.copy()
    selected: list[int] = []
    while len(selected) < min(MAX_TERM_COUNT, len(scores) // 3):
        variances = partial.diagonal()
        gains = partial[target] ** 2 / np.where(variances > floors, variances, np.inf)
        gains[target] = 0
        best = int(gains.argmax())
        if gains[best] <= max(_MIN_SQUARED_T * variances[target] / len(scores), floors[target]):
            break
        selected.append(best)
        partial -= np.outer(partial[best], partial[best] / variances[best])
    slopes = np.zeros(len(gram))
    slopes[selected] = np.linalg.lstsq(gram[np.ix_(selected, selected)], gram[selected, target])[0]
    return slopes, float(partial[target, target] / gram[target, target]) if selected else 1.0
