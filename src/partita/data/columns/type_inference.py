"""Inference of the type of each column of a table."""

import pandas as pd

from partita.data.columns.base import RawColumn
from partita.data.columns.identifier import Identifier
from partita.data.columns.registry import COLUMN_TYPES, Column
from partita.errors import PartitaError
from partita.settings import Settings

_MAX_LISTED_COLUMNS = 8


def infer_columns(table: pd.DataFrame, settings: Settings) -> list[Column]:
    """Fit a type to each column. The settings `ids`, `categories` and `numbers` override it."""
    names = {str(name) for name in table.columns}
    requested_types: dict[str, type[Column]] = {}
    for column_type in COLUMN_TYPES:
        for name in column_type.get_requested_names(settings):
            if name not in names:
                raise PartitaError(format_unknown_column_error(name, table))
            requested_types.setdefault(name, column_type)

    columns = []
    for _, cells in table.items():
        raw = RawColumn(cells, settings)
        requested_type = requested_types.get(str(raw.name))
        columns.append(_infer_column(raw) if requested_type is None else requested_type.fit(raw))
    return columns


def format_unknown_column_error(name: str, table: pd.DataFrame) -> str:
    """Return the error message for a `name` that is not a column of `table`."""
    first_names = list(table.columns[:_MAX_LISTED_COLUMNS])
    return f"No column is named {name!r}. The first columns are {first_names}."


def _infer_column(raw: RawColumn) -> Column:
    for column_type in COLUMN_TYPES:
        if (column := column_type.infer(raw)) is not None:
            return column
    # Text that matches no type is mostly unique, so storing it could identify a row.
    return Identifier.fit(raw)
