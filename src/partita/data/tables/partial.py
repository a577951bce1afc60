"""Partially observed rows: parsing and validating them."""

import numpy as np
import pandas as pd

from partita.data.columns.base import (
    FloatArray,
    parse_dtype,
)
from partita.data.columns.category import Category
from partita.data.columns.number import Number
from partita.data.formats.layout import CompletionTarget, FileLayout
from partita.data.tables.compositions import MAX_SUM_TOLERANCE
from partita.data.tables.schema import Schema
from partita.errors import PartitaError

_MAX_LISTED_COLUMNS = 8


def describe_target(schema: Schema, layout: FileLayout) -> CompletionTarget:
    """Tell a reader which columns are modelled, and which of them it must leave as text."""
    number_names: set[str] = set()
    text_names: set[str] = set()
    for column in schema.modeled_columns:
        if isinstance(column, Category):
            is_text = any(isinstance(choice, str) for choice in column.choices)
        else:
            is_text = not isinstance(column, Number) and parse_dtype(column.dtype).kind not in "iuf"
        (text_names if is_text else number_names).add(str(column.name))
    return CompletionTarget(layout.text_style, number_names, text_names)


def parse_partial_rows(schema: Schema, table: pd.DataFrame) -> FloatArray:
    """Return the matrix of `table`, (N, D), with NaN for missing cells and absent columns."""
    if set(schema.modeled_names).isdisjoint(map(str, table.columns)):
        first_names = [column.name for column in schema.modeled_columns[:_MAX_LISTED_COLUMNS]]
        raise PartitaError(
            f"The table has none of the model's columns, of which the first are {first_names}."
        )
    observed = schema.parse_table(table)
    validate_parts(schema, observed, MAX_SUM_TOLERANCE)
    return observed


def validate_parts(schema: Schema, observed: FloatArray, tolerance: float) -> None:
    """Require that every composition can be completed, to within the relative `tolerance`."""
    for composition in schema.compositions:
        parts, total = observed[:, composition.columns], composition.total
        violations = {"must not be negative": (parts < 0).any(1)}
        if total is not None:
            is_infeasible = composition.find_invalid_sums(parts, tolerance)
            violations[f"cannot add up to {total:g}"] = is_infeasible
        for problem, is_violated in violations.items():
            if is_violated.any():
                row_index = is_violated.argmax()
                location = f" in row {row_index + 1}" if len(observed) > 1 else ""
                raise PartitaError(
                    f"The observed parts of {schema.format_range(composition)}{location} "
                    f"{problem}; got a minimum of {np.nanmin(parts[row_index]):g} and a sum of "
                    f"{np.nansum(parts[row_index]):g}."
                )
