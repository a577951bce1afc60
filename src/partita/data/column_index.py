"""A DataFrame's column index, where it is more than a list of names."""

from typing import Any, Self

import pandas as pd

from partita.data.columns.base import CellValue, ColumnName, to_column_name
from partita.data.columns.category import to_cell_value
from partita.settings import Record


class ColumnIndex(Record, frozen=True):
    """An index with several levels, a name, or labels that are neither text nor integers.

    Attributes:
        level_names: The name of each level.
        dtypes: The dtype of each level.
        labels: The label at each level, by the column's name as text.
    """

    level_names: list[CellValue | None]
    dtypes: list[str]
    labels: dict[str, list[CellValue]]

    @classmethod
    def infer(cls, index: pd.Index) -> Self | None:
        """Return None if the names of the columns are all that `index` holds."""
        if index.names == [None] and index.dtype in ("str", "int64"):
            return None
        levels = [index.get_level_values(level) for level in range(index.nlevels)]
        rows = zip(index, *(level.tolist() for level in levels), strict=True)
        return cls(
            [None if name is None else to_cell_value(name) for name in index.names],
            [str(level.dtype) for level in levels],
            {str(key): list(map(to_cell_value, labels)) for key, *labels in rows},
        )

    def build_index(self, names: pd.Index) -> pd.Index:
        """Return the index of the columns `names`. A new column's name is its first level."""
        padding = [""] * (len(self.dtypes) - 1)
        rows = [self.labels.get(str(name), [name, *padding]) for name in names]
        has_new_columns = any(str(name) not in self.labels for name in names)
        levels: list[Any] = [
            pd.Index(labels) if has_new_columns else pd.Index(labels, dtype=object).astype(dtype)
            for labels, dtype in zip(zip(*rows, strict=True), self.dtypes, strict=True)
        ]
        index = pd.MultiIndex.from_arrays(levels) if padding else levels[0]
        return index.set_names(self.level_names)


def list_column_names(index: pd.Index) -> list[ColumnName]:
    return [to_column_name(label) for label in index]
