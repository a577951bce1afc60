"""The map between each feature's values and its scores, through its marginal distribution.

On raw shares, the noise overwhelms rare parts. Ranks give every feature the same variance. Tied
values, such as zeros, occupy an interval of ranks, so they are decoded exactly.
"""

import msgspec
import numpy as np
from scipy.special import ndtr, ndtri

from partita.data.columns.base import FloatArray
from partita.data.privacy import PrivacyPolicy
from partita.data.tables.features import Features
from partita.settings import Record, Settings

_MAX_KNOT_COUNT = 129
_ROWS_PER_KNOT = 4
# A value that occurs in this many rows gets a knot of its own.
_MIN_TIE_SIZE = 4
# The neighbours of this many of the largest ties get knots, so no sample falls between them.
_ISOLATED_TIE_COUNT = 8


class Marginal(Record, frozen=True):
    """A piecewise linear quantile function, which is constant across a tie.

    Attributes:
        probabilities: The cumulative probability at each knot, in [0, 1].
        values: The quantile at each knot.
    """

    probabilities: list[float] = msgspec.field(name="positions")
    values: list[float]

    @classmethod
    def create_uniform(cls, low: float, high: float) -> Marginal:
        return cls([0, 1], [float(low), float(high)])

    @classmethod
    def fit(cls, values: FloatArray) -> Marginal:
        """Approximate the empirical distribution of `values`, (N,), which contain no NaN."""
        unique_values, counts = np.unique(values, return_counts=True)
        if len(unique_values) < 2:
            constant = unique_values.sum()  # 0 if there is no value
            return cls.create_uniform(constant, constant)
        upper = counts.cumsum() / len(values)
        lower = np.concatenate([[0], upper[:-1]])
        indices = _select_knots(counts, upper)

        # A tie has a knot at each end of its interval, and any other value one at the midpoint.
        is_tied = (counts[indices] > 1) | (unique_values[indices] == 0)
        midpoints = (lower + upper)[indices] / 2
        probabilities = np.column_stack(
            [np.where(is_tied, ends[indices], midpoints) for ends in (lower, upper)]
        )
        probabilities[0, 0] = 0
        probabilities[-1, int(is_tied[-1])] = 1
        is_knot = np.column_stack([np.ones_like(is_tied), is_tied])
        knot_values = np.repeat(unique_values[indices], is_knot.sum(1))
        return cls(probabilities[is_knot].round(9).tolist(), knot_values.tolist())


class ScoreTransform:
    """The map from a value with cumulative probability `p` to a score within ±`bound`.

    The score is `Φ⁻¹(p)` if `is_rank_encoded`, and otherwise `bound · (2p − 1)`.
    """

    def __init__(self, marginals: list[Marginal], is_rank_encoded: bool, bound: float) -> None:
        self.marginals = marginals
        self.is_rank_encoded = is_rank_encoded
        self.bound = bound
        self._knots = [
            (np.array(marginal.probabilities), np.array(marginal.values)) for marginal in marginals
        ]

    def compute_scores(
        self, values: FloatArray, feature_indices: np.ndarray | None = None
    ) -> FloatArray:
        """Map the `values` of `feature_indices`, by default all, to scores. NaN stays NaN."""
        knots = self._knots
        if feature_indices is not None:
            knots = [knots[index] for index in feature_indices]
        pairs = zip(np.asfortranarray(values).T, knots, strict=True)
        probabilities = np.array(
            [
                np.interp(column, knot_values, knot_probabilities, 0, 1)
                for column, (knot_probabilities, knot_values) in pairs
            ]
        ).T
        if self.is_rank_encoded:
            scores = ndtri(probabilities)
        else:
            scores = self.bound * (2 * probabilities - 1)
        return scores.clip(-self.bound, self.bound)

    def compute_values(self, scores: FloatArray, feature_indices: np.ndarray) -> FloatArray:
        """Map `scores`, (N, P), of the features `feature_indices`, (P,), to values."""
        probabilities = ndtr(scores) if self.is_rank_encoded else (scores / self.bound + 1) / 2
        pairs = zip(np.asfortranarray(probabilities).T, feature_indices.tolist(), strict=True)
        return np.array([np.interp(column, *self._knots[index]) for column, index in pairs]).T


def fit_marginals(
    features: Features,
    matrix: FloatArray,
    settings: Settings,
    policy: PrivacyPolicy,
    is_missing: np.ndarray,
) -> list[Marginal]:
    """Fit each feature's marginal to its generalised values. It is uniform unless rank-encoded."""
    values, half_widths = features.compute_intervals(matrix, is_missing=is_missing)
    # The intervals of counts at different depths overlap, so each count is dequantised.
    jitter = np.random.default_rng(settings.seed).uniform(-1, 1, (len(matrix), 1))
    is_part = np.zeros(values.shape[1], bool)
    for composition in features.schema.compositions:
        columns = composition.columns
        is_part[features.get_part_indices(composition)] = True
        if composition.total is None:
            values[:, columns] += jitter * half_widths[:, columns]
        values[:, columns] = policy.generalize_parts(values[:, columns], matrix[:, columns] > 0)
    # The remaining features are indicators, of categories that the policy has already allowed.
    number_count = len(features.schema.numbers)
    for index in range(features.numeric_count):
        if index >= number_count or not is_part[index]:
            values[:, index] = policy.generalize_values(values[:, index])

    def fit_marginal(index: int) -> Marginal:
        present = values[~np.isnan(values[:, index]), index]
        if settings.encoding == "rank" or not len(present):
            return Marginal.fit(present)
        if is_part[index]:
            return Marginal.create_uniform(0, 1)
        return Marginal.create_uniform(present.min(), present.max())

    return [fit_marginal(index) for index in range(values.shape[1])]


def _select_knots(counts: np.ndarray, cumulative_probabilities: FloatArray) -> np.ndarray:
    """Return the sorted indices of the unique values that get a knot, given their `counts`."""
    row_count = int(counts.sum())
    # Evenly spaced normal scores are dense in the tails, where linear interpolation is worst.
    max_score = ndtri(1 - 0.5 / row_count)
    knot_count = min(_MAX_KNOT_COUNT, row_count // _ROWS_PER_KNOT + 2)
    scores = np.linspace(-max_score, max_score, knot_count)
    quantiles = np.searchsorted(cumulative_probabilities[:-1], ndtr(scores))

    most_frequent = np.argsort(-counts, kind="stable")[:_MAX_KNOT_COUNT]
    ties = most_frequent[counts[most_frequent] >= _MIN_TIE_SIZE]
    isolated = ties[:_ISOLATED_TIE_COUNT]
    last_index = len(counts) - 1
    indices = np.concatenate([quantiles, ties, isolated - 1, isolated + 1, [0, last_index]])
    return np.unique(indices.clip(0, last_index))
