"""Synthetic rows, and other real rows as their baseline, each to be compared with real rows."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from partita.data.columns.base import FloatArray

CANDIDATE_TITLES = ("synthetic", "other real")

_MAX_ROW_COUNT = 3000


class Comparison(NamedTuple):
    """One quantity for the real rows, and for two candidates: synthetic and other real rows."""

    real: FloatArray
    synthetic: FloatArray
    baseline: FloatArray

    @property
    def candidates(self) -> tuple[FloatArray, FloatArray]:
        return self.synthetic, self.baseline

    def apply_function(self, function: Callable[[FloatArray], FloatArray]) -> Comparison:
        return Comparison(*map(function, self))

    def select_columns(self, columns: int | slice | np.ndarray) -> Comparison:
        return self.apply_function(lambda matrix: matrix[:, columns])

    def to_titled_dict(self) -> dict[str, FloatArray]:
        return dict(zip(("real", *CANDIDATE_TITLES), self, strict=True))

    def subsample_rows(self) -> Comparison:
        """Both candidates get the same row count, so that they have the same sampling error."""
        generator = np.random.default_rng(0)
        real = generator.choice(self.real, min(len(self.real), _MAX_ROW_COUNT), replace=False)
        count = min(len(self.synthetic), len(self.baseline), _MAX_ROW_COUNT)
        candidates = (generator.choice(rows, count, replace=False) for rows in self.candidates)
        return Comparison(real, *candidates)
