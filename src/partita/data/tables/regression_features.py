"""The features from which a `CellRegressor` predicts a row's missing cells.

They are the table's own cells. A constraint's change of variables would hide an observed cell
wherever another cell of that constraint is missing.
"""

import numpy as np

from partita.data.columns.base import FloatArray
from partita.data.tables.imputation import extend_range
from partita.data.tables.schema import Schema


class RegressionFeatures:
    """Each number scaled to its range, and then an indicator for each category and class.

    A labelled matrix, (N, D + 1), is the schema's with each row's class index appended.

    Attributes:
        is_indicator: (F,).
        column_indices: The column of the labelled matrix that each feature belongs to, (F,).
    """

    def __init__(self, schema: Schema, class_count: int) -> None:
        self._numbers = schema.numbers
        self._low, high = schema.number_ranges
        self._span = np.where(high > self._low, high - self._low, 1)
        self._level_counts = [*(len(c.choices) for c in schema.categories), class_count]
        widths = [1] * len(self._numbers) + self._level_counts
        self.column_indices = np.arange(len(widths)).repeat(widths)
        self.is_indicator = self.column_indices >= len(self._numbers)

    def __len__(self) -> int:
        return len(self.column_indices)

    def encode(self, labeled: FloatArray) -> FloatArray:
        """Return the features, (N, F), of a labelled matrix, with NaN for a missing cell."""
        numbers, codes = np.split(labeled[:, self.column_indices], [len(self._numbers)], 1)
        levels = np.concatenate([np.arange(count) for count in self._level_counts])
        indicators = np.where(np.isnan(codes), np.nan, codes == levels)
        return np.hstack([(numbers - self._low) / self._span, indicators])

    def decode(self, means: FloatArray) -> FloatArray:
        """Convert the features' `means`, (N, F), to a labelled matrix of means and modes."""
        ends = np.cumsum([len(self._numbers), *self._level_counts[:-1]])
        numbers, *indicators = np.split(means, ends, 1)
        # The missing values of a measurement may be the extreme ones, unlike those of a rating.
        limits = [extend_range(n) if n.decimals else (n.low, n.high) for n in self._numbers]
        numbers = (self._low + numbers * self._span).clip(*np.reshape(limits, (-1, 2)).T)
        modes = [
            np.full(len(means), np.nan) if np.isnan(shares).all() else shares.argmax(1)
            for shares in indicators
        ]
        return np.column_stack([numbers, *modes])
