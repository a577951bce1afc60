"""Stochastic imputation of a training matrix, by chained equations.

Where a cell is missing at random, the observed values of its column are a biased sample. The
imputed ones let the marginals and the model describe the whole column.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from partita.data.columns.base import FloatArray, NumericColumn, parse_dtype
from partita.data.privacy import PrivacyPolicy
from partita.data.tables.schema import Schema
from partita.runtime import rng

# With fewer subjects, the imputed values would be little more than copies of theirs.
_MIN_SUBJECT_COUNT = 30
# A column that lacks a smaller fraction of its cells has no bias worth the time.
_MIN_MISSING_FRACTION = 0.02
_MAX_COLUMN_COUNT = 200
_MAX_LEVEL_COUNT = 20
_MAX_FITTED_ROW_COUNT = 10_000
_SWEEP_COUNT = 6
_RIDGE = 1e-3
_MAX_SKEWNESS = 1
_LIKELY_LIMITS = (0, 1, 100)
# Each cell takes the residual of one of this many rows with the nearest predictions.
_DONOR_COUNT = 20
# Boosted trees correct the linear predictions in the last sweep, for at most this many columns.
_MAX_BOOSTED_COUNT = 32
# If one value fills this fraction of a column, a cell takes its donor's value, which keeps ties.
_MIN_TIED_FRACTION = 0.1


def list_imputable_columns(schema: Schema, matrix: FloatArray, policy: PrivacyPolicy) -> list[int]:
    """Return the numeric columns that have enough missing and present cells.

    Parts and censored columns are excluded, as an imputed value would break a total or a code.
    """
    if not 2 <= matrix.shape[1] <= _MAX_COLUMN_COUNT:
        return []
    is_missing = np.isnan(matrix[:, : len(schema.numbers)])
    return [
        index
        for index in np.flatnonzero(is_missing.mean(0) >= _MIN_MISSING_FRACTION).tolist()
        if index not in schema.part_indices
        and not schema.numbers[index].codes
        and policy.count_subjects(is_missing[:, index].astype(np.int64))[0] >= _MIN_SUBJECT_COUNT
    ]


def impute_columns(
    schema: Schema, matrix: FloatArray, columns: Sequence[int], policy: PrivacyPolicy, seed: int
) -> FloatArray:
    """Return `matrix`, (N, D), with the missing cells of `columns` drawn given their rows."""
    if not columns:
        return matrix
    random = np.random.default_rng(rng.derive_seed(seed, "imputation"))
    number_count = len(schema.numbers)
    ranges = np.array([extend_range(number) for number in schema.numbers]).T
    numbers = matrix[:, :number_count].clip(*ranges)
    for index in columns:  # a donor's value is copied, so it must be one that may be kept
        if _has_large_tie(cells := matrix[:, index]):
            numbers[:, index] = policy.generalize_values(cells)
    is_missing = np.isnan(numbers)
    is_skewed = np.array([_is_skewed(cells) for cells in numbers.T])
    numbers[:, is_skewed] = np.log(numbers[:, is_skewed])
    means = np.nansum(numbers, 0) / (~is_missing).sum(0).clip(1)
    numbers = np.where(is_missing, means, numbers)
    levels = [
        codes[:, None] == pd.Series(codes).value_counts().index[:_MAX_LEVEL_COUNT].to_numpy()
        for codes in matrix.T[number_count:]
    ]
    for sweep in range(_SWEEP_COUNT):
        is_boosted = sweep == _SWEEP_COUNT - 1 and len(columns) <= _MAX_BOOSTED_COUNT
        for index in columns:
            features = np.hstack([np.delete(numbers, index, 1), *levels])
            missing_rows = is_missing[:, index]
            rows = random.permutation(np.flatnonzero(~missing_rows))[:_MAX_FITTED_ROW_COUNT]
            values = numbers[rows, index]
            predictions = _predict_values(
                features[rows], values, features[missing_rows], is_boosted
            )
            fitted, predicted = np.split(predictions, [len(rows)])
            donors = _select_donors(fitted, predicted, random)
            shifts = 0 if _has_large_tie(matrix[:, index]) else predicted - fitted[donors]
            numbers[missing_rows, index] = values[donors] + shifts
    numbers[:, is_skewed] = np.exp(numbers[:, is_skewed])
    imputed = matrix.copy(order="F")
    for index in columns:
        values = numbers[is_missing[:, index], index].clip(*ranges[:, index])
        imputed[is_missing[:, index], index] = values.round(schema.numbers[index].decimals)
    return imputed


def extend_range(number: NumericColumn) -> tuple[float, float]:
    """The missing values may be the extreme ones, but they respect a likely limit."""
    margin = (number.high - number.low) / 2
    limits = list(_LIKELY_LIMITS)
    if (dtype := parse_dtype(number.dtype)).kind in "iu":
        info = np.iinfo(getattr(dtype, "numpy_dtype", dtype))
        limits += [info.min, info.max]
    low = max([number.low - margin, *(limit for limit in limits if limit <= number.low)])
    high = min([number.high + margin, *(limit for limit in limits if limit >= number.high)])
    return low, high


def _is_skewed(cells: FloatArray) -> bool:
    """Whether a regression suits the logarithms of `cells` better."""
    values = pd.Series(cells).dropna()
    return bool(values.min() > 0 and values.skew() > _MAX_SKEWNESS)  # type: ignore[operator]


def _has_large_tie(cells: FloatArray) -> bool:
    counts = pd.Series(cells).value_counts()
    return bool(counts.max() >= _MIN_TIED_FRACTION * counts.sum())


def _predict_values(
    features: FloatArray, values: FloatArray, new_features: FloatArray, is_boosted: bool
) -> FloatArray:
    """Regress `values`, (N,), on `features`, (N, F). Predict them, and then `new_features`."""
    mean, std = features.mean(0), features.std(0) + 1e-12
    x = (np.vstack([features, new_features]) - mean) / std * (std > 1e-11)
    known = x[: len(values)]
    gram = known.T @ known + _RIDGE * len(values) * np.eye(x.shape[1])
    predictions = values.mean() + x @ np.linalg.solve(gram, known.T @ (values - values.mean()))
    if is_boosted:
        from sklearn.ensemble import HistGradientBoostingRegressor

        trees = HistGradientBoostingRegressor(
            max_leaf_nodes=6,
            early_stopping=True,
            validation_fraction=0.25,
            n_iter_no_change=3,
            random_state=0,
        )
        predictions += trees.fit(known, values - predictions[: len(values)]).predict(x)
    return predictions


def _select_donors(
    fitted: FloatArray, predicted: FloatArray, random: np.random.Generator
) -> np.ndarray:
    """For each of `predicted`, return the index of a random one of the nearest `fitted`."""
    order = fitted.argsort()
    first = fitted[order].searchsorted(predicted) - _DONOR_COUNT // 2
    offsets = random.integers(_DONOR_COUNT, size=len(predicted))
    return order[first.clip(0, len(fitted) - _DONOR_COUNT) + offsets]
