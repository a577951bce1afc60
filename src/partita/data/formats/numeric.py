"""Lossless conversion of numeric columns to the dtypes that file formats store."""

import numpy as np
import pandas as pd

from partita.data.columns.number import parse_numbers
from partita.data.formats.number_format import MAX_EXACT_INTEGER
from partita.errors import PartitaError


def restore_integer[T](value: T) -> T | int:
    """Convert an integral float to an int, as Excel and SPSS store every number as a float."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**63:
        return int(value)
    return value


def widen_floats(table: pd.DataFrame) -> pd.DataFrame:
    """Convert float16 and float32 columns to float64 by their decimal digits: 0.1 stays 0.1."""
    widened = table.copy(deep=False)
    for index, dtype in enumerate(table.dtypes):
        if dtype.kind == "f" and dtype.itemsize < 8:
            widened.isetitem(index, parse_numbers(table.iloc[:, index]))
    return widened


def convert_to_array(values: pd.DataFrame) -> np.ndarray:
    """Convert numeric columns to their common NumPy dtype, or to float64 if they need it."""
    # Nullable and Arrow dtypes name their NumPy counterpart.
    dtypes = {getattr(dtype, "numpy_dtype", dtype) for dtype in values.dtypes}
    common_dtype = np.result_type(*dtypes) if dtypes else np.dtype(float)
    if common_dtype.kind in "iu" and not values.isna().any(axis=None):
        return values.to_numpy(common_dtype)
    if dtypes == {np.dtype("float32")}:  # not float16, which sparse matrices lack
        return values.to_numpy(common_dtype, na_value=np.nan)
    return convert_to_float64(values)


def convert_to_float64(values: pd.DataFrame) -> np.ndarray:
    """Convert numeric columns to float64, with NaN if missing. Raise if an integer is rounded."""
    array = widen_floats(values).astype(float).to_numpy()
    is_integer = np.array([dtype.kind in "iu" for dtype in values.dtypes], bool)
    is_large = is_integer & (abs(array) >= MAX_EXACT_INTEGER)
    for row_index, column_index in np.argwhere(is_large).tolist():
        value = int(values.iloc[:, column_index].iloc[row_index])
        if value != int(array[row_index, column_index]):
            raise PartitaError(
                f"Row {row_index + 1} of column {values.columns[column_index]!r} holds {value}, "
                f"which this format's float64 matrix would round. Write .csv or .parquet."
            )
    return array
