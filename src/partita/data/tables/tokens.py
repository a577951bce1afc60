"""The map between the cells of one column and tokens.

A token is a category, a frequently tied value, a quantile bin of the other values, or "missing".
Only a bin leaves anything to diffuse: the value's position within it, as a normal score.
"""

from collections.abc import Collection
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import ndtr, ndtri

from partita.data.columns.base import FloatArray, IntArray
from partita.data.privacy import MIN_SUBJECT_COUNT, PrivacyPolicy
from partita.data.tables.daily_cycle import fit_daily_cycle, warp_time
from partita.data.tables.marginals import Marginal
from partita.data.vocabulary import TokenColumn
from partita.settings import Record

_MAX_BIN_COUNT = 64
_MIN_ROWS_PER_BIN = 10
# A column with at most this many distinct values gets a token for each frequent one.
_MAX_DISCRETE_VALUE_COUNT = 80
# Any other column gets one for at most this many spikes, each in at least this fraction of rows.
_MAX_SPIKE_COUNT = 48
_MIN_SPIKE_FRACTION = 1 / 2000
_SPIKE_WINDOW = 9
# A value this frequent is a spike, whatever its neighbours.
_MIN_DOMINANT_FRACTION = 1 / 32
# A fixed set of codes fills at most this fraction of its range's grid. Its values that occur once,
# which estimate the chance of a new one (Good–Turing), and its rare values have at most these
# fractions of the rows.
_MAX_CODE_DENSITY = 0.3
_MAX_SINGLETON_FRACTION = 0.02
_MAX_RARE_FRACTION = 0.1
# Moves the trailing digits of a score to the first decimal places.
_RESAMPLING_FACTOR = 100 * np.pi


class Tokenizer(Record, frozen=True, dict=True):
    """The tokens of a column, in order: `values`, the bins, a missing cell and a rare value.

    A rare value has neither a token of its own nor a bin, and is never sampled.

    Attributes:
        column_index: The column's index in the schema's matrix.
        values: The sorted values, or category indices, that have their own tokens.
        marginal: The distribution of the other values, which the bins divide equally.
        decimals: The precision of the values; `None` for a category.
        counts: The number of training rows with each token.
        daily_cycle: For timestamps, the frequency of each hour of the day. `marginal` is then in a
            time that passes in proportion to it, so a bin of many hours keeps the daily pattern.
    """

    column_index: int
    values: list[float]
    bin_count: int
    marginal: Marginal | None
    decimals: int | None
    counts: list[int]
    daily_cycle: list[float] | None = None

    @classmethod
    def fit(
        cls,
        column_index: int,
        cells: FloatArray,
        decimals: int | None,
        required: Collection[float],
        policy: PrivacyPolicy,
        is_timestamp: bool = False,
    ) -> Self:
        """Fit to `cells`, (N,). The values in `required` get their own tokens."""
        distinct, subject_counts = policy.count_values(cells)
        if decimals is None:
            has_token, has_bins = distinct >= 0, False
        elif is_code_set(distinct, subject_counts, decimals):
            has_token, has_bins = subject_counts >= MIN_SUBJECT_COUNT, False
        else:
            has_token, has_bins = _select_tied_values(subject_counts), True
        has_token |= np.isin(distinct, list(required))

        present = cells[~np.isnan(cells)]
        counts = np.unique(present, return_counts=True)[1]
        others = np.where(np.isin(cells, distinct[has_token]), np.nan, cells)
        daily_cycle = fit_daily_cycle(others, policy) if is_timestamp else None
        others = policy.generalize_values(warp_time(others, daily_cycle))
        others = others[~np.isnan(others)]
        bin_count, marginal = 0, None
        if has_bins and len(others):
            # The square root gives a sparse tail more bins than its share of the rows would.
            ideal_count = round(_MAX_BIN_COUNT * (len(others) / len(present)) ** 0.5)
            bin_count = max(1, min(ideal_count, len(others) // _MIN_ROWS_PER_BIN))
            marginal = Marginal.fit(others)
        bin_sizes = np.diff(np.linspace(0, len(others), bin_count + 1).round()).astype(int).tolist()
        special_counts = [len(cells) - len(present), 0 if bin_count else counts[~has_token].sum()]
        token_counts = [*counts[has_token].tolist(), *bin_sizes, *map(int, special_counts)]
        values = distinct[has_token].tolist()
        return cls(column_index, values, bin_count, marginal, decimals, token_counts, daily_cycle)

    @property
    def missing_token(self) -> int:
        return len(self.values) + self.bin_count

    @property
    def rare_token(self) -> int:
        return self.missing_token + 1

    @cached_property
    def representative_values(self) -> FloatArray:
        """Each token's value, (V,): a bin's median, NaN if missing, and −∞ for a rare value."""
        medians = self._compute_quantiles((np.arange(self.bin_count) + 0.5) / self.bin_count)
        return np.concatenate([self.values, medians, [np.nan, -np.inf]])

    @property
    def exact_values(self) -> FloatArray:
        """Like `representative_values`, with −∞ for each bin."""
        is_bin = self.is_bin(np.arange(len(self.counts)))
        return np.where(is_bin, -np.inf, self.representative_values)

    def is_bin(self, tokens: IntArray) -> NDArray[np.bool_]:
        return (tokens >= len(self.values)) & (tokens < self.missing_token)

    def describe_tokens(self) -> TokenColumn:
        counts, tokens = np.array(self.counts), np.arange(len(self.counts))
        ordered = self.representative_values[: 0 if self.decimals is None else self.missing_token]
        is_sampled = (counts > 0) & (tokens != self.rare_token)
        ranks = ordered.argsort(kind="stable").argsort()
        return TokenColumn(counts, ranks, self.is_bin(tokens), is_sampled, self.missing_token)

    def encode(self, cells: FloatArray, random: np.random.Generator) -> tuple[IntArray, FloatArray]:
        """Return the tokens of `cells`, (N,), and their intervals of scores, (N, 2).

        The interval is all that rounds to the cell. It is unbounded unless the token is a bin.
        """
        tokens = pd.Index(self.values, dtype=float).get_indexer(pd.Index(cells)).astype(np.int64)
        tokens[np.isnan(cells)] = self.missing_token
        intervals = np.tile([-np.inf, np.inf], (len(cells), 1))
        is_other = tokens < 0
        if not self.bin_count:
            tokens[is_other] = self.rare_token
            return tokens, intervals
        # A tied value can span several bins, so its bin is sampled.
        edges = self.compute_positions(cells[is_other, None] + self._get_rounding_offsets())
        positions = edges[:, 0] + random.random(len(edges)) * (edges[:, 1] - edges[:, 0])
        bins = np.minimum(positions.astype(np.int64), self.bin_count - 1)
        tokens[is_other] = len(self.values) + bins
        intervals[is_other] = ndtri((edges - bins[:, None]).clip(0, 1))
        return tokens, intervals

    def decode(
        self,
        tokens: IntArray,
        scores: FloatArray | None,
        limits: tuple[float, float] = (-np.inf, np.inf),
    ) -> FloatArray:
        """Return the cells of `tokens`, (N,). A bin's value is within `limits`, by its score."""
        cells = self.representative_values[tokens]
        is_binned = self.is_bin(tokens)
        if scores is None or not is_binned.any():
            return cells
        bins = tokens[is_binned] - len(self.values)
        first, last = self.compute_positions(np.array(limits) + self._get_rounding_offsets())
        low, high = np.maximum(bins, first), np.minimum(bins + 1, last)
        quantiles = self._compute_quantiles(
            (low + ndtr(scores[is_binned]) * (high - low)) / self.bin_count
        )
        cells[is_binned] = self._round_to_untied(quantiles).clip(*limits)
        return cells

    def decode_within(
        self, tokens: IntArray, scores: FloatArray | None, limits: FloatArray
    ) -> FloatArray:
        """Like `decode`, and resample a bin's value that is outside its row's `limits`, (2, N)."""
        cells = self.decode(tokens, scores)
        is_outside = self.is_bin(tokens) & ((cells < limits[0]) | (cells > limits[1]))
        if scores is not None and is_outside.any():
            # The trailing digits of a score are uniform, and independent of its leading ones.
            scores = ndtri(scores * _RESAMPLING_FACTOR % 1)
            for low, high in np.unique(limits[:, is_outside], axis=1).T:
                rows = is_outside & (limits[0] == low) & (limits[1] == high)
                cells[rows] = self.decode(tokens[rows], scores[rows], (low, high))
        return cells

    def find_tokens_in_range(self, low: float, high: float) -> NDArray[np.bool_]:
        """Return the mask, (V,), of the tokens that can have a value in [`low`, `high`]."""
        mask = (self.representative_values >= low) & (self.representative_values <= high)
        if self.bin_count:
            first, last = self.compute_positions(
                np.array([low, high]) + self._get_rounding_offsets()
            )
            bins = np.arange(self.bin_count)
            mask[len(self.values) : self.missing_token] = (bins < last) & (bins + 1 > first)
        mask[self.rare_token] = False
        return mask

    def _get_rounding_offsets(self) -> FloatArray:
        return np.array([-0.5, 0.5]) * 10.0 ** -(self.decimals or 0)

    def compute_positions(self, cells: FloatArray) -> FloatArray:
        """Map values to [0, `bin_count`], where the integer part is the bin."""
        assert self.marginal is not None
        knots = self.marginal.values, self.marginal.probabilities
        return self.bin_count * np.interp(warp_time(cells, self.daily_cycle), *knots, 0, 1)

    def _compute_quantiles(self, probabilities: FloatArray) -> FloatArray:
        if self.marginal is None:
            return probabilities
        quantiles = np.interp(probabilities, self.marginal.probabilities, self.marginal.values)
        return warp_time(quantiles, self.daily_cycle, is_inverse=True)

    def _round_to_untied(self, quantiles: FloatArray) -> FloatArray:
        """A bin must not produce a value that has its own token, as a constraint may forbid it."""
        assert self.marginal is not None
        scale = 10.0 ** (self.decimals or 0)
        units, tied_units = (quantiles * scale).round(), (np.array(self.values) * scale).round()
        low, high = self._compute_quantiles(np.array([0.0, 1.0])) * scale
        untied = np.setdiff1d([tied_units - 1, tied_units + 1], tied_units)
        untied = untied[(untied > low - 1) & (untied < high + 1)]
        if len(untied):
            is_tied = np.isin(units, tied_units)
            units[is_tied] = untied[np.abs(quantiles[is_tied, None] * scale - untied).argmin(1)]
        return units / scale


def is_code_set(distinct: FloatArray, counts: IntArray, decimals: int) -> bool:
    """Whether a column takes only the sparse `distinct` values, which have `counts` subjects."""
    if len(distinct) < 2 or len(distinct) > _MAX_CODE_DENSITY * np.ptp(distinct) * 10.0**decimals:
        return False
    # The mode is excluded, so that many zeros cannot hide a continuous remainder.
    row_count = counts.sum() - counts.max()
    has_few_singletons = (counts == 1).sum() <= _MAX_SINGLETON_FRACTION * row_count
    rare_row_count = counts[counts < MIN_SUBJECT_COUNT].sum()
    return bool(has_few_singletons and rare_row_count <= _MAX_RARE_FRACTION * row_count)


def has_sentinel(distinct: FloatArray, counts: IntArray) -> bool:
    """Whether a frequent value lies beyond an empty interval that is wide for the column."""
    if len(distinct) < 3:
        return False
    spacings = np.diff(distinct)
    lower, upper = np.quantile(distinct, [0.25, 0.75])
    is_wide = spacings > max((upper - lower) / 8, 4 * np.median(spacings))
    is_frequent = counts >= MIN_SUBJECT_COUNT
    return bool((is_wide & (is_frequent[:-1] | is_frequent[1:])).any())


def _select_tied_values(counts: IntArray) -> NDArray[np.bool_]:
    """Return the mask of the distinct values, with `counts` subjects, that get their own tokens."""
    is_frequent = counts >= MIN_SUBJECT_COUNT
    if len(counts) <= _MAX_DISCRETE_VALUE_COUNT:
        return is_frequent
    # A spike exceeds the median count of its neighbours by more than Poisson noise.
    window = pd.Series(counts).rolling(_SPIKE_WINDOW, center=True, min_periods=1)
    typical = window.median().to_numpy()
    is_spike = (counts > typical + 3 * np.sqrt(typical) + 2) | (
        counts > _MIN_DOMINANT_FRACTION * counts.sum()
    )
    is_spike &= counts >= _MIN_SPIKE_FRACTION * counts.sum()
    is_spike[[0, -1]] = True  # a sentinel is usually an extreme
    candidates = np.flatnonzero(is_spike & is_frequent)
    largest = candidates[np.argsort(-counts[candidates], kind="stable")[:_MAX_SPIKE_COUNT]]
    return np.isin(np.arange(len(counts)), largest)
