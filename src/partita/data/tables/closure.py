"""Closure: decoding the scores of a composition to parts that have the required sum."""

from functools import cached_property

import numpy as np

from partita.data.columns.base import FloatArray
from partita.data.columns.number import MAX_SIGNIFICANT_DIGITS, count_decimals
from partita.data.tables.compositions import Composition
from partita.data.tables.features import Features
from partita.data.tables.marginals import ScoreTransform
from partita.data.tables.richness import select_present_parts
from partita.data.tables.rounding import apportion
from partita.data.tables.schema import Schema

_SLOPE_INTERVAL_COUNT = 72
# Added to scores, so that a part is preferred if it is unobserved, and then if it can be positive.
_UNOBSERVED_PRIORITY = 1000
_POSITIVE_PRIORITY = 100


class CompositionDecoder:
    """Decodes compositions in integer units of their last decimal place, so that sums are exact.

    `loadings`, (K, F), are those of the scores' factor model.
    """

    def __init__(self, features: Features, transform: ScoreTransform, loadings: np.ndarray) -> None:
        self.features = features
        self.transform = transform
        self.loadings = loadings

    def decode_parts(
        self, composition: Composition, scores: FloatArray, observed: FloatArray
    ) -> FloatArray:
        """Decode the parts that are not observed.

        Args:
            composition: A composition of `P` columns.
            scores: The scores of every feature, (N, F).
            observed: The observed parts, (N, P), with NaN elsewhere.

        Returns:
            The parts, (N, P). The caller must overwrite the observed ones.
        """
        features, transform = self.features, self.transform
        indices = features.get_part_indices(composition)
        part_scores = scores[:, indices]
        decimal_scale = get_decimal_scale(features.schema, composition, observed)
        observed = np.pad(
            observed * decimal_scale, ((0, 0), (0, composition.remainder)), constant_values=np.nan
        )
        is_free = np.isnan(observed)
        observed_sums = np.nansum(observed, 1).round()

        totals: FloatArray | int
        scales: FloatArray | int
        if composition.total is None:
            depth_index = np.array([features.auxiliary_indices[composition]])
            totals = transform.compute_values(scores[:, depth_index], depth_index)[:, 0]
            scales = features.compute_count_scales(composition, totals)
            offset = features.count_offset
        else:
            totals = scales = round(composition.total * decimal_scale)
            offset = 0

        loadings = self.loadings[:, indices]
        is_allowed = is_free
        min_part = 0
        if composition in features.richness_indices:
            min_values = (offset + 0.5) / np.broadcast_to(scales, part_scores.shape)
            part_scores, is_present = self._apply_richness(composition, scores, min_values)
            # Correlations that were fitted mostly to zeros say little about abundances.
            loadings = loadings[:0]
            is_allowed = is_free & is_present
            min_part = 1

        def compute_parts(part_scores: FloatArray) -> FloatArray:
            values = transform.compute_values(part_scores, indices)
            return (values * scales - offset).clip(min_part) * is_allowed

        free_sums = np.maximum(totals - observed_sums, 0)
        slopes = self._get_slopes(part_scores, indices) * scales * is_allowed
        residuals = free_sums - compute_parts(part_scores).sum(1)
        shift = _compute_closing_shift(slopes, residuals, loadings)
        parts = compute_parts(part_scores + shift)

        needs_part = free_sums >= 1
        if composition.total is None:
            parts = parts.round().clip(*features.schema.number_ranges[:, indices]) * is_free
            needs_part &= observed_sums == 0
        # A row in which every part is 0 gets the part that was nearest to being positive.
        empty_rows = np.flatnonzero(~parts.any(1) & needs_part)
        priorities = (
            part_scores[empty_rows]
            + _POSITIVE_PRIORITY * self._can_be_positive[indices]
            + _UNOBSERVED_PRIORITY * is_free[empty_rows]
        )
        parts[empty_rows, priorities.argmax(1)] = 1
        if composition.total is not None:
            parts = apportion(np.where(parts.any(1, keepdims=True), parts, 1), free_sums)
        return parts[:, : composition.part_count] / decimal_scale

    def _apply_richness(
        self, composition: Composition, scores: FloatArray, min_values: FloatArray
    ) -> tuple[FloatArray, np.ndarray]:
        """Return the parts' scores and presence, given the least values that round to 1, (N, P).

        Observed parts count by their scores, so a few free ones do not absorb the whole error.
        """
        transform = self.transform
        indices = self.features.get_part_indices(composition)
        richness_index = np.array([self.features.richness_indices[composition]])
        richness = transform.compute_values(scores[:, richness_index], richness_index)[:, 0]
        thresholds = transform.compute_scores(min_values, indices)
        thresholds[:, composition.part_count :] = -transform.bound  # a remainder is always allowed
        return select_present_parts(
            scores[:, indices], thresholds, richness + composition.remainder, transform.bound
        )

    def _get_slopes(self, scores: FloatArray, feature_indices: np.ndarray) -> FloatArray:
        """Look up the slope of each value at its score, (N, P)."""
        bound = self.transform.bound
        grid_positions = (scores.clip(-bound, bound) / bound + 1) * (_SLOPE_INTERVAL_COUNT / 2)
        return self._slope_table[grid_positions.round().astype(int), feature_indices]

    @cached_property
    def _slope_table(self) -> FloatArray:
        """Each feature's increase over one unit of score, at evenly spaced scores."""
        transform = self.transform
        indices = np.arange(len(transform.marginals))
        grid = np.linspace(-transform.bound, transform.bound, _SLOPE_INTERVAL_COUNT + 1)
        scores = np.repeat(grid[:, None], len(indices), 1)
        upper = transform.compute_values(scores + 0.5, indices)
        return upper - transform.compute_values(scores - 0.5, indices)

    @cached_property
    def _can_be_positive(self) -> np.ndarray:
        return np.array([marginal.values[-1] > 0 for marginal in self.transform.marginals])


def get_decimal_scale(schema: Schema, composition: Composition, observed: FloatArray) -> float:
    """Return the factor that makes parts integers. `observed` ones, (N, P), may need more."""
    scale = 10.0 ** schema.numbers[composition.start].decimals
    if np.isnan(observed).all():
        return scale
    observed_scale = 10.0 ** count_decimals(np.nan_to_num(observed)).max()
    max_scale = 10.0**MAX_SIGNIFICANT_DIGITS / composition.total if composition.total else 1.0
    return max(scale, min(observed_scale, max_scale))


def _compute_closing_shift(
    slopes: FloatArray, residuals: FloatArray, loadings: np.ndarray
) -> FloatArray:
    """Compute the most probable shift of the scores that changes each row's sum by its residual.

    With slopes `g`, (N, P), residual `r`, (N,), and the factor model's covariance `C`, the shift
    is `C g r / (gᵀ C g)`, limited to one standard deviation. So the parts that vary most absorb
    the residual, with those correlated to them. Dividing by the sum would perturb all the others.
    """
    noise_variances = 1 - np.square(loadings).sum(0)
    directions = slopes * noise_variances + (loadings.T @ (loadings @ slopes.T)).T
    sum_stds = np.sqrt((directions * slopes).sum(1)) + 1e-12
    return directions * ((residuals / sum_stds).clip(-1, 1) / sum_stds)[:, None]
