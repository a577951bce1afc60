"""Writing completed values into the missing cells of a table, in its dtypes and spellings."""

from typing import Any

import numpy as np
import pandas as pd
from msgspec.structs import replace

from partita.data.columns.base import (
    CellValue,
    FloatArray,
    ModeledColumn,
    mask_missing_markers,
)
from partita.data.columns.category import Category, to_canonical_text
from partita.data.columns.date import Date
from partita.data.columns.number import Number, infer_number_format
from partita.data.formats.layout import spell_booleans
from partita.data.formats.number_format import NumberFormat
from partita.data.tables.schema import Schema


def fill_missing_cells(
    schema: Schema,
    table: pd.DataFrame,
    observed: FloatArray,
    completed: FloatArray,
    is_selected: np.ndarray,
) -> pd.DataFrame:
    """Return `table` with its missing cells filled, and with its absent columns appended.

    Args:
        schema: The model's schema.
        table: The user's table. Its observed cells and its other columns do not change.
        observed: Its matrix, (N, D).
        completed: That matrix with the missing cells filled in, (N, D).
        is_selected: The columns to fill in, (D,).
    """
    columns: dict[Any, Any] = dict(table.items())
    table_names = {str(name): name for name in columns}
    for index in np.flatnonzero(np.isnan(observed).any(0) & is_selected):
        column = schema.modeled_columns[index]
        name = table_names.get(str(column.name), column.name)
        original = columns.get(name, pd.Series(np.nan, table.index))
        columns[name] = _fill_column(
            column, original, np.isnan(observed[:, index]), completed[:, index]
        )
    return pd.DataFrame(columns)


def fill_missing_labels(
    labels: pd.Series,
    class_names: list[CellValue],
    classes: np.ndarray,
    label_type: Category | None,
) -> pd.Series:
    """Return `labels`, with the name of its index in `classes`, (N,), for each missing one."""
    is_text = pd.api.types.infer_dtype(labels) == "string"
    # If some training rows had no label, the class names are text.
    cells = [*(label_type.choices if label_type else ()), *labels.dropna().unique().tolist()]
    cells_by_text = {to_canonical_text(cell): cell for cell in cells}
    names = [cells_by_text.get(to_canonical_text(name), name) for name in class_names]
    column = Category(str(labels.name), "object", [str(n) if is_text else n for n in names])
    return _fill_column(column, labels, labels.isna().to_numpy(), classes.astype(float))


def _fill_column(
    column: ModeledColumn, original: pd.Series, is_missing: np.ndarray, values: FloatArray
) -> pd.Series:
    """Put `values` where `original` `is_missing`, in its dtype if that can hold them."""
    dtype = original.dtype
    if is_missing.all() and dtype in ("float64", "object"):  # the dtypes of a column of blanks
        return pd.Series(column.format_cells(values))
    is_string = pd.api.types.infer_dtype(original) == "string"
    if isinstance(column, Number) and is_string and (booleans := _find_boolean_spellings(original)):
        column = Category(column.name, "object", booleans)
    elif isinstance(column, Number) and is_string:
        number_format = column.format or NumberFormat()
        if not is_missing.all():
            number_format = infer_number_format(original, number_format.decimal_mark)
        column = replace(column, dtype="object", format=number_format)
    elif isinstance(column, Date) and dtype.kind == "M":
        column = replace(column, dtype=str(dtype), format=None)

    filled = pd.Series(column.format_cells(values[is_missing]))
    if dtype == "float64" and filled.dtype.kind in "iuf":  # which needs no Python objects
        numbers = original.to_numpy(copy=True)
        numbers[is_missing] = filled.to_numpy(float, na_value=np.nan)
        return pd.Series(numbers)
    filled = filled.astype(object)
    if isinstance(dtype, pd.CategoricalDtype):
        categories = {to_canonical_text(category): category for category in dtype.categories}
        filled = filled.map(lambda cell: categories.setdefault(to_canonical_text(cell), cell))
        if len(categories) > len(dtype.categories):
            dtype = pd.CategoricalDtype(list(categories.values()), dtype.ordered)
    cells = original.to_numpy(object, copy=True)
    cells[is_missing] = filled.to_numpy(object)
    merged = pd.Series(cells, dtype=object)
    # An integer dtype cannot hold a fraction, nor a numeric one the text of a category.
    is_fractional = dtype.kind in "iu" and (values[is_missing] % 1).any()
    is_text = dtype.kind in "iuf" and pd.api.types.infer_dtype(filled) == "string"
    if is_fractional or is_text:
        return merged.astype("str" if is_text else "Float64")
    try:
        return merged.astype(dtype)
    except TypeError, ValueError, OverflowError:
        return merged.infer_objects()


def _find_boolean_spellings(cells: pd.Series) -> list[CellValue]:
    """Return false and true in the letter case of the text `cells`, if those are booleans."""
    texts = mask_missing_markers(cells).dropna().str.strip()
    if texts.empty or not texts.str.lower().isin(["false", "true"]).all():
        return []
    return [*spell_booleans(texts.iloc[0])]
