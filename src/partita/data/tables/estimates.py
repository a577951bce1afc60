"""A point estimate of each row: the mean of each number and the mode of each category.

The functions take labelled matrices, (N, D + 1), which end with each row's class index.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import scipy  # it imports `stats`, which is slow, on first use

from partita.data.columns.base import FloatArray
from partita.data.columns.censored import CensoredNumber
from partita.data.columns.number import Number
from partita.data.tables.closure import get_decimal_scale
from partita.data.tables.compositions import Composition
from partita.data.tables.constraints.base import BoolArray
from partita.data.tables.mixed_codec import MixedTableCodec
from partita.data.tables.rounding import apportion
from partita.data.tables.schema import Schema

# The decimal places of the mean of whole numbers.
_FRACTIONAL_DECIMALS = 2


def average_draws(schema: Schema, draws: FloatArray) -> FloatArray:
    """Reduce `draws`, (M, N, D + 1). A cell that most of them lack stays missing."""
    numbers, codes = np.split(draws, [len(schema.numbers)], 2)
    counts = (~np.isnan(numbers)).sum(0)
    means = np.nansum(numbers, 0) / np.where(2 * counts > len(draws), counts, np.nan)
    return np.hstack([means, scipy.stats.mode(codes, 0).mode])


def find_fractional_columns(codec: MixedTableCodec, table: pd.DataFrame) -> list[int]:
    """Return the columns of whole numbers whose means are not rounded to whole numbers.

    Rounding can double the squared error. It is still required by a constraint, and by any dtype
    in `table` other than a float.
    """
    constraints = codec.constraints
    excluded = set(codec.schema.part_indices).union(
        *(member.column_indices for member in constraints.members),
        *(total.column_indices for total in constraints.totals),
    )
    float_names = {str(name) for name, dtype in table.dtypes.items() if dtype.kind == "f"}
    return [
        index
        for index, number in enumerate(codec.schema.numbers)
        if type(number) is Number and number.can_be_part and not number.decimals
        if str(number.name) in float_names and index not in excluded
    ]


def round_estimates(
    codec: MixedTableCodec, observed: FloatArray, means: FloatArray, fractional_columns: list[int]
) -> FloatArray:
    """Fill the missing cells of `observed` with `means`, moved to keep the numeric constraints."""
    schema, constraints = codec.schema, codec.constraints
    decimals = np.zeros(means.shape[1])
    decimals[: len(schema.numbers)] = [number.decimals for number in schema.numbers]
    decimals[fractional_columns] = _FRACTIONAL_DECIMALS
    rounded = (means * 10**decimals).round() / 10**decimals
    for index, number in enumerate(schema.numbers):
        if isinstance(number, CensoredNumber):
            snapped = number.snap_values(means[:, index])
            np.copyto(rounded[:, index], snapped, where=np.isin(snapped, number.codes))
    filled, _ = constraints.numeric.forward_observed(observed)
    for composition in schema.compositions:
        columns = composition.columns
        rounded[:, columns] = _close_parts(
            schema, composition, filled[:, columns], means[:, columns]
        )
    is_observed = ~np.isnan(filled)
    estimates = np.where(is_observed, filled, rounded)

    limits = np.broadcast_to(np.array([-np.inf, np.inf])[:, None, None], (2, *means.shape))
    for total in constraints.totals:
        sums = total.compute_observed_sums(schema, filled)
        sums = np.where(np.isnan(sums), total.compute_sums(schema, estimates), sums)
        is_listed = constraints.find_listed_cells(estimates[:, :-1])
        total.close_parts(schema, estimates[:, :-1], sums, limits, is_observed[:, :-1], is_listed)
    return constraints.numeric.inverse(constraints.numeric.forward(estimates), filled)


def find_violating_cells(
    codec: MixedTableCodec, labeled: FloatArray, class_names: Sequence[object]
) -> BoolArray:
    """Return the mask of the cells of each violated constraint, with any sum that they are in."""
    matrix = labeled.copy()
    if codec.constraints.label is not None:
        matrix[:, -1] = codec.constraints.index_classes(class_names)[labeled[:, -1].astype(int)]
    mask = np.zeros(matrix.shape, bool)
    for member in codec.constraints.members:
        mask[np.ix_(member.find_violations(matrix), member.column_indices)] = True
    groups = [range(c.start, c.stop) for c in codec.schema.compositions]
    for group in map(list, [*groups, *(t.column_indices for t in codec.constraints.totals)]):
        mask[:, group] = mask[:, group].any(1, keepdims=True)
    return mask


def replace_violating_cells(
    codec: MixedTableCodec, estimates: FloatArray, draw: FloatArray, class_names: Sequence[object]
) -> FloatArray:
    """Take cells from a valid `draw` of the same rows, until `estimates` violate no constraint."""
    is_replaced = np.zeros(estimates.shape, bool)
    while (mask := find_violating_cells(codec, estimates, class_names) & ~is_replaced).any():
        is_replaced |= mask
        estimates = np.where(mask, draw, estimates)
    return estimates


def _close_parts(
    schema: Schema, composition: Composition, observed: FloatArray, means: FloatArray
) -> FloatArray:
    """Round the missing parts, (N, P), so that they have the required sum.

    Those that vary most absorb the residual, as scaling them all could multiply a trace part.
    """
    scale = get_decimal_scale(schema, composition, observed)
    if composition.total is None:
        return (means * scale).round().clip(0) / scale
    is_free = np.isnan(observed) & ~np.isnan(means)
    parts = np.where(is_free, means, 0)
    sums = (composition.total - np.nansum(observed, 1)).clip(0)
    if composition.remainder:
        sums = np.minimum(sums, parts.sum(1))
    rows = is_free.any(1)
    variances = (np.ptp(schema.number_ranges[:, composition.columns], 0) + 1 / scale) ** 2
    shares = (variances * is_free)[rows] / (is_free @ variances)[rows, None]
    weights = (parts[rows] + shares * (sums - parts.sum(1))[rows, None]).clip(0)
    weights = np.where(weights.any(1, keepdims=True), weights, shares)
    parts[rows] = apportion(weights, (sums[rows] * scale).round()) / scale
    return np.where(is_free, parts, np.nan)
