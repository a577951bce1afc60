"""Sampling the value of each censored cell, within its interval and given the rest of its row.

The data has no value in such an interval, so the model's samples and the table's rows are
extrapolated to it: by a Gaussian of their logarithms (a Tobit model), fitted by stochastic EM.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import log_ndtr, ndtri, ndtri_exp

from partita.data.columns.base import FloatArray, compute_range
from partita.data.columns.censored import CensoredNumber
from partita.data.columns.number import Number
from partita.data.formats.censoring import find_censored_cells
from partita.data.tables.filling import fill_missing_cells
from partita.data.tables.schema import Schema

_SWEEP_COUNT = 60
_RIDGE = 1e-3
# A value under a limit needs more digits than the column's decimal places give it.
_SIGNIFICANT_DIGITS = 3
_MAX_LEVEL_COUNT = 32


class _Column(NamedTuple):
    """`number` and its `parse_censored_cells` of the table's column."""

    number: CensoredNumber
    measured: FloatArray
    censored: pd.DataFrame


class CensoredCells:
    """The censored cells of a `table`, of which the columns `is_selected`, (D,), are completed.

    Attributes:
        schema: The model's, extended to parse them.
    """

    def __init__(self, schema: Schema, table: pd.DataFrame, is_selected: NDArray[np.bool_]) -> None:
        self._table = table
        self._is_selected = is_selected
        self._names = {str(name): name for name in table.columns}
        self._columns: dict[int, _Column] = {}
        for index, number in enumerate(schema.numbers):
            if not isinstance(number, Number) or index in schema.part_indices:
                continue
            cells = pd.Series(np.nan, table.index)
            if str(number.name) in self._names:
                cells = table[self._names[str(number.name)]]
            if number.codes or (cells.dtype.kind == "O" and len(find_censored_cells(cells))):
                number = CensoredNumber.wrap(number)
                self._columns[index] = _Column(number, *number.parse_censored_cells(cells))
        self.schema = schema.replace_columns(column.number for column in self._columns.values())

    def fill_table(
        self,
        observed: FloatArray,
        completed: FloatArray,
        sample_donors: Callable[[], FloatArray],
        random: np.random.Generator,
        draw_count: int,
    ) -> pd.DataFrame:
        """Like `fill_missing_cells`, with a number for each censored cell, given or sampled.

        Args:
            observed: The table's matrix, (N, D).
            completed: The same with its missing cells filled in,
                and each row's class index appended, (N, D + 1).
            sample_donors: Returns samples of the model in that form, (M, D + 1).
            random: The source of the draws.
            draw_count: The number of draws that are averaged.
        """
        table, observed, completed = self._table.copy(), observed.copy(), completed.copy()
        is_censored = np.zeros(completed.shape, bool)
        numbers = []
        for index, (number, measured, censored) in self._columns.items():
            if not self._is_selected[index]:
                continue
            observed[:, index] = measured
            cells = np.where(np.isnan(measured), number.snap_values(completed[:, index]), measured)
            completed[:, index] = cells
            is_censored[:, index] = np.isin(cells, number.codes)
            is_censored[censored.index, index] = True
            numbers.append(_convert_to_number(number))
            if (name := self._names.get(str(number.name))) is not None:
                table[name] = _mask_unmeasured_cells(table[name], measured)
        if is_censored.any():
            self._sample_values(completed, is_censored, sample_donors(), random, draw_count)
        schema = self.schema.replace_columns(numbers)
        return fill_missing_cells(schema, table, observed, completed, self._is_selected)

    def _sample_values(
        self,
        rows: FloatArray,
        is_censored: NDArray[np.bool_],
        donors: FloatArray,
        random: np.random.Generator,
        draw_count: int,
    ) -> None:
        """Overwrite the cells of `rows` where `is_censored` is true."""
        matrix = np.vstack([donors, rows])
        latents = [
            _LatentColumn.create(column, matrix[:, index], len(donors))
            for index, column in self._columns.items()
        ]
        predictors = [
            _encode_predictor(cells, len(donors), index >= len(self.schema.numbers))
            for index, cells in enumerate(matrix.T)
            if index not in self._columns
        ]
        features = np.asfortranarray(np.column_stack([c.initial for c in latents] + predictors))
        for _ in range(_SWEEP_COUNT):
            _resample_features(features, latents, random)
        means = np.zeros((len(matrix), len(latents)))
        for _ in range(draw_count):
            _resample_features(features, latents, random)
            means += features[:, : len(latents)] / draw_count
        for index, latent, cells in zip(self._columns, latents, means.T, strict=True):
            row_indices = np.flatnonzero(is_censored[:, index])
            rows[row_indices, index] = latent.decode(cells, len(donors) + row_indices)


def _convert_to_number(column: CensoredNumber) -> Number:
    """Return a column that formats the sampled values without rounding them to a limit."""
    digit_count = column.significant_digits and max(column.significant_digits, _SIGNIFICANT_DIGITS)
    dtype = column.dtype if column.format and column.format.unit else "float64"
    limits = column.low, column.high
    return Number(column.name, dtype, column.decimals, *limits, column.format, False, digit_count)


def _mask_unmeasured_cells(cells: pd.Series, measured: FloatArray) -> pd.Series:
    """The result has floats, unless that would lose a spelling such as a decimal comma."""
    cells = cells.mask(np.isnan(measured))
    is_plain = np.isclose(pd.to_numeric(cells, errors="coerce").astype(float), measured, atol=0)
    return pd.Series(measured, cells.index) if (is_plain | np.isnan(measured)).all() else cells


class _LatentColumn:
    """The interval of each cell, `bounds`, (2, N), on a scale that is logarithmic if it can be."""

    def __init__(self, bounds: FloatArray, floor: float | None) -> None:
        self._is_logarithmic = floor is not None
        self._raw_bounds = bounds
        if floor is not None:
            with np.errstate(divide="ignore"):
                bounds = np.log(np.where(bounds == 0, floor, bounds).clip(0))
        self.bounds = bounds
        ends = np.where(np.isfinite(bounds[0]), bounds[0], bounds[1])
        self.initial = np.where(np.isfinite(ends), ends, ends[np.isfinite(ends)].mean())

    @classmethod
    def create(cls, column: _Column, cells: FloatArray, donor_count: int) -> Self:
        """`cells`, (N,), are those of the donors and then of the table."""
        number, measured, censored = column
        step = 10.0**-number.decimals
        cells = np.r_[number.snap_values(cells[:donor_count]), cells[donor_count:]]
        limits = np.full(len(cells), np.nan)
        is_left = np.zeros(len(cells), bool)
        is_censored = np.isin(cells, number.codes)
        for limit in number.limits:
            rows = cells == limit.code
            limits[rows] = np.nan if limit.value is None else limit.value
            is_left[rows] = limit.is_left
        rows = donor_count + censored.index.to_numpy()
        limits[rows], is_left[rows] = censored["limit"], censored["is_left"]
        is_censored[rows] = True
        # A limit that is not stated lies beyond every measurement.
        low, high = compute_range(np.r_[measured, number.measured_range])
        low_limit = measured[measured > 0].min(initial=max(number.measured_range[0], step))
        limits = np.where(np.isnan(limits), np.where(is_left, low_limit, high), limits)

        bounds = np.tile(cells, (2, 1))
        bounds[0, is_censored] = np.where(is_left, -np.inf, limits)[is_censored]
        bounds[1, is_censored] = np.where(is_left, limits, np.inf)[is_censored]
        bounds[:, np.isnan(cells)] = [[-np.inf], [np.inf]]
        is_positive = low >= 0 and (limits[is_censored] > 0).all()
        return cls(bounds, step / 2 if is_positive else None)

    def decode(self, latents: FloatArray, rows: np.ndarray) -> FloatArray:
        """Return the values of `rows`, rounded away from their limits."""
        values = np.exp(latents[rows]) if self._is_logarithmic else latents[rows]
        exponents = np.floor(np.log10(np.abs(values).clip(1e-300))) + 1 - _SIGNIFICANT_DIGITS
        units = values / 10.0**exponents
        is_left = np.isinf(self._raw_bounds[0, rows])
        units = np.where(is_left, np.ceil(units - 1e-9) - 1, np.floor(units + 1e-9) + 1)
        return np.array([float(f"{u:.0f}e{e:.0f}") for u, e in zip(units, exponents, strict=True)])


def _encode_predictor(cells: FloatArray, donor_count: int, is_category: bool) -> FloatArray:
    """Return a category's indicators, or a number's normal score and any logarithm, (N, K)."""
    donors = cells[:donor_count]
    if is_category:
        shares = pd.Series(donors).value_counts(normalize=True).iloc[1:_MAX_LEVEL_COUNT]
        indicators = cells[:, None] == shares.index.to_numpy()
        return np.where(np.isnan(cells)[:, None], shares.to_numpy(), indicators)
    donors = np.sort(donors[~np.isnan(donors)])
    ranks = (donors.searchsorted(cells, "left") + donors.searchsorted(cells, "right") + 1) / 2
    scores = np.where(np.isnan(cells), 0, ndtri(ranks / (len(donors) + 1)))
    if not len(donors) or donors[0] <= 0:
        return scores
    logarithms = np.log(np.where(cells > 0, cells, donors[0]))
    return np.c_[scores, np.where(np.isnan(cells), np.log(donors).mean(), logarithms)]


def _resample_features(
    features: FloatArray,
    latents: list[_LatentColumn],
    random: np.random.Generator,
) -> None:
    """Fit a Gaussian to `features`, (N, F), and run one Gibbs sweep over the leading `latents`."""
    means = features.mean(0)
    centered = features - means
    covariance = centered.T @ centered / len(features)
    precision = np.linalg.inv(covariance + np.diag(_RIDGE * covariance.diagonal() + 1e-12))
    for index, latent in enumerate(latents):
        rows = np.flatnonzero(latent.bounds[0] < latent.bounds[1])
        low, high = latent.bounds[:, rows]
        std = precision[index, index] ** -0.5
        expected = features[rows, index] - centered[rows] @ precision[index] * std**2
        # Every interval is a half-line. Inverting the log CDF is exact far into a tail.
        signs = np.where(np.isinf(high), -1, 1)
        ends = np.where(np.isinf(high), expected - low, high - expected) / std
        scores = ndtri_exp(log_ndtr(ends) - random.exponential(size=len(rows)))
        features[rows, index] = expected + signs * std * scores
        centered[rows, index] = features[rows, index] - means[index]
