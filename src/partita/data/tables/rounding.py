"""Rounding to integers that preserves each row's sum."""

import numpy as np

from partita.data.columns.base import FloatArray


def round_stochastically(quotas: FloatArray, generator: np.random.Generator) -> FloatArray:
    """Round `quotas`, (N, P), without bias, preserving zeros and each row's integer sum.

    This is systematic sampling: a row's cumulative sums are rounded down after one uniform shift.
    """
    cumulative = quotas.cumsum(1)
    rounded = np.floor(cumulative + generator.random((len(quotas), 1)))
    totals = cumulative[:, -1:].round()
    rounded = np.where(cumulative < cumulative[:, -1:], rounded, totals).clip(0, totals)
    return np.diff(rounded, prepend=0)


def apportion(weights: FloatArray, totals: FloatArray) -> FloatArray:
    """Divide each row's total into integers, by the largest remainder method.

    A zero weight gets exactly 0, and any other gets at least 1 if the total allows.

    Args:
        weights: The proportions, (N, P). Every row must have a positive one.
        totals: The integer sum of each row of the result, (N,).
    """
    is_positive = weights > 0
    totals = totals[:, None]
    quotas = weights / weights.sum(1, keepdims=True) * totals
    raised = np.maximum(quotas, is_positive & (is_positive.sum(1, keepdims=True) <= totals))
    # The quotas above 1 shrink by as much as the others were raised.
    surplus = np.maximum(raised - 1, 0)
    excess = raised.sum(1, keepdims=True) - quotas.sum(1, keepdims=True)
    shrinkage = np.minimum(excess / np.maximum(surplus.sum(1, keepdims=True), 1e-300), 1)
    quotas = raised - surplus * shrinkage

    floors = np.floor(quotas + 1e-9)
    order = np.argsort(np.where(is_positive, floors - quotas, np.inf), axis=1)
    is_rounded_up = np.arange(weights.shape[1]) < totals - floors.sum(1, keepdims=True)
    increments = np.empty_like(floors)
    np.put_along_axis(increments, order, is_rounded_up, axis=1)
    return floors + increments
