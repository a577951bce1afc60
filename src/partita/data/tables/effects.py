"""An effect of known size, planted in synthetic rows to test a method of analysis."""

from collections.abc import Mapping
from numbers import Real

import numpy as np
import pandas as pd

from partita.data.columns.base import FloatArray
from partita.data.tables.compositions import Composition
from partita.data.tables.rounding import round_stochastically
from partita.data.tables.schema import Schema
from partita.errors import PartitaError

# Its product with any part is finite.
_MAX_FOLD = 1e100


class Effect:
    """Multiplies parts by their fold changes, and then restores each composition's sum.

    Every other share therefore moves in the opposite direction, as it does in real data.
    `compute_truth` reports both changes.

    Attributes:
        folds: The fold change of each numeric column.
        compositions: The compositions that contain a planted part.
    """

    def __init__(self, schema: Schema, folds: Mapping[str, float]) -> None:
        self.schema = schema
        self.folds = np.ones(len(schema.numbers))
        self.compositions: list[Composition] = []
        for name, fold in folds.items():
            composition = _get_composition(schema, name)
            if not (isinstance(fold, Real) and 0 <= fold <= _MAX_FOLD):
                raise PartitaError(
                    f"The fold for {name!r} must be in [0, {_MAX_FOLD:g}], such as 2 or 0.5; "
                    f"got {fold!r}."
                )
            self.folds[schema.get_column_index(name)] = fold
            if composition not in self.compositions:
                self.compositions.append(composition)
        self._share_sums_before = np.zeros(len(self.folds))
        self._share_sums_after = np.zeros(len(self.folds))

    def apply(
        self, matrix: FloatArray, is_case: np.ndarray, generator: np.random.Generator
    ) -> FloatArray:
        """Return `matrix`, (N, D), with the effect in the rows of the mask `is_case`, (N,).

        Zeros and missing cells are preserved. The exception is a row whose every positive part has
        a fold of 0: its total goes to the other parts, in their mean proportions over `matrix`.
        """
        result = matrix.copy()
        for composition in self.compositions:
            scale = 10.0 ** self.schema.numbers[composition.start].decimals
            folds = self.folds[composition.columns]
            cells = matrix[is_case, composition.columns]
            parts = (np.nan_to_num(cells) * scale).round()
            sums = parts.sum(1, keepdims=True)
            if composition.total and composition.remainder:
                remainders = round(composition.total * scale) - sums
            else:
                remainders = np.zeros_like(sums)
            weights = np.hstack([parts * folds, remainders])
            is_emptied = ~weights.any(1) & parts.any(1)
            mean_weights = np.nansum(matrix[:, composition.columns], 0) * folds
            weights[is_emptied, :-1] = mean_weights * ~np.isnan(cells[is_emptied])
            if not weights[is_emptied].any(1).all():
                raise PartitaError(
                    f"A fold of 0 must leave a positive part in "
                    f"{self.schema.format_range(composition)}; got a row with none. "
                    f"Remove fewer parts."
                )
            weight_sums = np.maximum(weights.sum(1, keepdims=True), 1e-300)
            quotas = weights * (sums + remainders) / weight_sums
            planted = round_stochastically(quotas, generator)[:, :-1] / scale
            result[is_case, composition.columns] = np.where(np.isnan(cells), np.nan, planted)
        return result

    def record(self, before: FloatArray, after: FloatArray) -> None:
        """Accumulate the shares of case rows before and after `apply`, for `compute_truth`."""
        for sums, rows in ((self._share_sums_before, before), (self._share_sums_after, after)):
            sums += np.nansum(self.schema.compute_shares(rows)[:, : len(sums)], 0)

    def compute_truth(self) -> pd.DataFrame:
        """Return each part's planted fold change, and the fold change of its mean share."""
        indices = np.sort(np.concatenate([np.r_[group.columns] for group in self.compositions]))
        share_folds = pd.Series(self._share_sums_after[indices]) / self._share_sums_before[indices]
        names = [self.schema.numbers[index].name for index in indices]
        return pd.DataFrame(
            {"part": names, "planted_fold": self.folds[indices], "share_fold": share_folds.round(4)}
        )


def _get_composition(schema: Schema, part_name: str) -> Composition:
    index = schema.get_column_index(part_name)
    for composition in schema.compositions:
        if composition.start <= index < composition.stop:
            return composition
    ranges = ", ".join(map(schema.format_range, schema.compositions)) or "none"
    raise PartitaError(
        f"A planted effect requires a part of a composition; got {part_name!r}. "
        f"The model's compositions: {ranges}."
    )
