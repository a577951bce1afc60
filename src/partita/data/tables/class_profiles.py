"""Each class's own ranges and token frequencies, where classes differ as minerals do.

A network gives a rare class the values of the frequent ones. So the prior starts from each class's
frequencies, and decoding keeps a value within its class's range.
"""

from collections.abc import Sequence
from typing import Self

import numpy as np

from partita.data.columns.base import FloatArray, compute_range
from partita.data.privacy import PrivacyPolicy
from partita.data.tables.tokens import Tokenizer
from partita.settings import Record

# These bound the size of the profiles, and the cost of comparing the classes.
_MAX_CLASS_COUNT = 200
_MAX_COLUMN_COUNT = 256
_MAX_ROW_COUNT = 20_000
# Classes are distinct if one's range in some column has less than this share of the other rows,
# and a random subset would have so narrow a range with less than this probability.
_MAX_COVERAGE = 0.5
_SIGNIFICANCE_LEVEL = 1e-6
# The tokens within a class's range share this many pseudo-rows.
_PRIOR_ROW_COUNT = 5
# The probability of any other token relative to the whole table's. It is not 0, as a cell to
# complete may have it.
_MIN_PROBABILITY_RATIO = 1e-6


class ClassProfile(Record, frozen=True):
    """The generalised values of one class.

    Attributes:
        ranges: The index, the lowest value and the highest value of some columns.
        token_counts: For each tokenizer, the number of rows with each token. A category has none.
    """

    ranges: list[tuple[int, float, float]]
    token_counts: list[list[int]]

    @classmethod
    def fit(
        cls,
        matrix: FloatArray,
        decimals: dict[int, int],
        tokenizers: Sequence[Tokenizer],
        policy: PrivacyPolicy,
    ) -> Self:
        """Fit to the class's rows, (N, D), in the columns that are keys of `decimals`."""
        columns, ranges = {}, []
        for index, column_decimals in decimals.items():
            generalized = policy.generalize_values(matrix[:, index])
            is_shared = generalized == matrix[:, index]
            columns[index] = np.where(is_shared, generalized, generalized.round(column_decimals))
            if not np.isnan(generalized).all():
                ranges.append((index, *compute_range(columns[index])))
        random = np.random.default_rng(0)
        token_counts = []
        for tokenizer in tokenizers:
            counts = []
            if tokenizer.column_index in columns:
                tokens, _ = tokenizer.encode(columns[tokenizer.column_index], random)
                counts = np.bincount(tokens, minlength=len(tokenizer.counts)).tolist()
            token_counts.append(counts)
        return cls(ranges, token_counts)

    def compute_log_ratios(self, tokenizers: Sequence[Tokenizer]) -> FloatArray:
        """Return `log p(token | class) − log p(token)` for every token, (ΣV,)."""
        ranges = {index: (low, high) for index, low, high in self.ranges}
        ratios = []
        for tokenizer, class_counts in zip(tokenizers, self.token_counts, strict=True):
            frequencies = np.array(tokenizer.counts) / sum(tokenizer.counts)
            counts = np.array(class_counts or frequencies, float)
            if limits := ranges.get(tokenizer.column_index):
                present = slice(tokenizer.missing_token)
                prior = (frequencies * tokenizer.find_tokens_in_range(*limits))[present]
                smoothed = counts[present] + _PRIOR_ROW_COUNT * prior / prior.sum().clip(1e-12)
                counts[present] = smoothed / smoothed.sum().clip(1e-12) * counts[present].sum()
                counts[tokenizer.missing_token] = class_counts[tokenizer.missing_token]
            ratios.append(counts / counts.sum() / frequencies.clip(1e-12) * (frequencies > 0))
        return np.log(np.concatenate(ratios).clip(_MIN_PROBABILITY_RATIO))


def fit_profiles(
    matrix: FloatArray,
    classes: FloatArray,
    decimals: dict[int, int],
    tokenizers: Sequence[Tokenizer],
    policy: PrivacyPolicy,
) -> tuple[ClassProfile, ...]:
    """Fit a profile for each index in `classes`, (N,), other than −1. See `ClassProfile.fit`."""
    masks = (classes == class_index for class_index in range(int(classes.max()) + 1))
    return tuple(
        ClassProfile.fit(matrix[rows], decimals, tokenizers, policy.select_rows(rows))
        for rows in masks
    )


def select_limits(
    profiles: Sequence[ClassProfile], class_indices: np.ndarray, column_count: int
) -> FloatArray:
    """Return the range of each cell, (2, N, `column_count`). It is ±∞ for the class index −1."""
    limits = np.empty((2, len(profiles) + 1, column_count))
    limits[0], limits[1] = -np.inf, np.inf
    for class_index, profile in enumerate(profiles):
        for column_index, *column_range in profile.ranges:
            limits[:, class_index, column_index] = column_range
    return limits[:, class_indices.clip(max=len(profiles))]


def has_distinct_classes(values: FloatArray, classes: FloatArray) -> bool:
    """Whether `classes`, (N,), occupy different ranges of a column of `values`, (N, C)."""
    class_count = int(classes.max()) + 1
    if class_count > _MAX_CLASS_COUNT or values.shape[1] > _MAX_COLUMN_COUNT:
        return False
    rows = np.random.default_rng(0).permutation(len(values))[:_MAX_ROW_COUNT]
    values, classes = values[rows], classes[rows]
    for class_index in np.unique(classes[classes >= 0]):
        members, others = values[classes == class_index], values[classes != class_index]
        low, high = np.fmin.reduce(members), np.fmax.reduce(members)
        sizes, other_sizes = (~np.isnan(members)).sum(0), (~np.isnan(others)).sum(0)
        coverages = (((others >= low) & (others <= high)).sum(0) + 1) / (other_sizes + 1)
        is_significant = sizes * coverages ** (sizes - 1.0) < _SIGNIFICANCE_LEVEL
        if (is_significant & (sizes > 1) & (coverages < _MAX_COVERAGE)).any():
            return True
    return False
