"""The depth of a row of counts, which is their sum: resampling it, and imputing it."""

import reprlib

import numpy as np
from numpy.typing import ArrayLike

from partita.data.columns.base import FloatArray
from partita.errors import PartitaError

_MAX_DEPTH = 10**12
# NumPy's hypergeometric sampler requires a smaller population.
_POPULATION_LIMIT = 10**9
_NEAREST_DONOR_COUNT = 12


def validate_depths(depth: ArrayLike) -> np.ndarray:
    """Return the option `depth`, which is one integer or a sequence of them, as int64."""
    depths = np.asarray(depth)
    if depths.dtype.kind not in "iufO" or depths.ndim > 1 or not depths.size:
        raise PartitaError(
            f"`depth` must be an integer or a sequence of integers; got {reprlib.repr(depth)}."
        )
    for value in depths.ravel().tolist():
        if not (isinstance(value, int | float) and 1 <= value <= _MAX_DEPTH and value % 1 == 0):
            raise PartitaError(f"`depth` must be an integer in [1, 10¹²]; got {value}.")
    return depths.astype(np.int64)


def resample_to_depth(
    counts: FloatArray, depth: int | np.ndarray, generator: np.random.Generator
) -> FloatArray:
    """Resample each row of `counts`, (N, P), to sum to `depth`, () or (N,). NaN stays NaN.

    A deeper row is subsampled without replacement, as in rarefaction. A shallower row gains
    multinomial draws from its own shares, so its zeros stay zero.
    """
    integer_counts = np.nan_to_num(counts).astype(np.int64, order="F")
    depths = integer_counts.sum(1)
    targets = np.broadcast_to(depth, depths.shape)
    result = np.where(depths[:, None] < _POPULATION_LIMIT, integer_counts, 0)

    deep_rows = np.flatnonzero((targets < depths) & (depths < _POPULATION_LIMIT))
    remaining_population = depths[deep_rows]
    remaining_draws = targets[deep_rows]
    for column_index, part_counts in enumerate(integer_counts[deep_rows].T):
        remaining_population = remaining_population - part_counts
        drawn = generator.hypergeometric(part_counts, remaining_population, remaining_draws)
        result[deep_rows, column_index] = drawn
        remaining_draws = remaining_draws - drawn

    shallow_rows = np.flatnonzero((result.sum(1) < targets) & (depths > 0))
    shares = integer_counts[shallow_rows] / depths[shallow_rows, None]
    result[shallow_rows] += generator.multinomial((targets - result.sum(1))[shallow_rows], shares)
    return np.where(np.isnan(counts), np.nan, result)


def impute_depths(observed: FloatArray, donors: FloatArray, uniform: np.ndarray) -> FloatArray:
    """Impute each row's depth from a donor that has a similar sum over the observed columns.

    Args:
        observed: Counts, (N, P), with NaN where they are not observed.
        donors: Complete rows of counts in random order, (M, P).
        uniform: A draw from [0, 1) for each row, (N,), which selects among the nearest donors.

    Returns:
        The depths, (N,), with NaN for a row that has no observed count.
    """
    is_observed = ~np.isnan(observed)
    sums = np.nansum(observed, 1)
    donor_sums = is_observed @ donors.T
    # The donors are in random order, so a random rotation of that order breaks ties without bias.
    tie_breakers = 1e-6 * ((np.arange(len(donors)) / len(donors) + uniform[:, None]) % 1)
    distances = np.abs(np.log1p(donor_sums) - np.log1p(sums)[:, None]) + tie_breakers
    row_indices = np.arange(len(observed))
    ranks = (uniform * _NEAREST_DONOR_COUNT).astype(int)
    donor_indices = distances.argpartition(_NEAREST_DONOR_COUNT, 1)[row_indices, ranks]

    donor_observed = donor_sums[row_indices, donor_indices]
    donor_unobserved = donors.sum(1)[donor_indices] - donor_observed
    # The larger the observed fraction, the more its sum reflects the depth and not its share.
    observed_fraction = donor_observed / np.maximum(donor_observed + donor_unobserved, 1)
    scales = ((sums + 1) / (donor_observed + 1)) ** observed_fraction
    return np.where(is_observed.any(1), (sums + donor_unobserved * scales).round(), np.nan)
