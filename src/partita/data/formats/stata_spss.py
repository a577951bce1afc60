"""Stata and SPSS files, with their variable labels and value labels."""

import errno
from pathlib import Path
from typing import Any

import pandas as pd
import pyreadstat

from partita.data.formats.layout import FileLayout, TableFile, Variable
from partita.data.formats.limits import validate_table_size
from partita.data.formats.numeric import convert_to_float64, restore_integer
from partita.errors import PartitaError

SUFFIXES = (".dta", ".sav")

# Stata's `long`, whose larger values mean "missing". pyreadstat writes every integer as one.
_MAX_STATA_INTEGER = 2_147_483_620
# All that ReadStat reports of an error from the operating system.
_WRITE_FAILURE = "Unable to write data"
_LIBRARY_ERRORS = (pyreadstat.ReadstatError, pyreadstat.PyreadstatError)


def read_dataset(path: Path) -> TableFile:
    """Read a table. A column is categorical if each of its values has a label of its own."""
    read: Any = pyreadstat.read_dta if path.suffix.lower() == ".dta" else pyreadstat.read_sav
    try:
        _, metadata = read(path, metadataonly=True)
        validate_table_size(metadata.number_rows or 0, metadata.number_columns)
        table, metadata = read(path)
    except _LIBRARY_ERRORS as error:
        raise ValueError(error) from None

    variables = {}
    for name, cells in table.items():
        if pd.api.types.infer_dtype(cells) == "integer" and cells.dtype == object:
            cells = cells.astype("Int64")
        if metadata.readstat_variable_types[name] == "float" and cells.dtype.kind == "f":
            cells = cells.astype("float32")  # Stata's default type, in which 0.1 has one decimal
        is_text = pd.api.types.infer_dtype(cells) == "string"
        # The codes of Stata's missing values `.a` to `.z` are letters, and no cell has them.
        value_labels = {
            code: label
            for code, label in metadata.variable_value_labels.get(name, {}).items()
            if isinstance(code, str) == is_text
        }
        if is_text:
            cells = cells.mask(cells == "")
        labels = pd.Index([value_labels[code] for code in sorted(value_labels)])
        if value_labels and labels.is_unique and cells.dropna().isin(list(value_labels)).all():
            cells = cells.map(value_labels).astype(pd.CategoricalDtype(labels))
        table[name] = cells
        measure = metadata.variable_measure.get(name)
        variables[name] = Variable(
            metadata.column_names_to_labels[name],
            None if measure == "unknown" else measure,
            list(value_labels.items()),
        )
    return TableFile(table, FileLayout(variables=variables))


def write_dataset(table: pd.DataFrame, path: Path, variables: dict[str, Variable]) -> None:
    """Write `table` in the format that the suffix of `path` names, with labels as their codes."""
    table = table.rename(columns=str)
    is_stata = path.suffix.lower() == ".dta"
    variables = {name: variables.get(name, Variable()) for name in table.columns}
    value_labels = {}
    for name, variable in variables.items():
        cells = table[name]
        codes = {label: code for code, label in variable.value_labels}
        if codes and cells.dtype.kind == "O" and cells.dropna().isin(list(codes)).all():
            cells = cells.astype(object).map(codes).infer_objects()
        table[name] = cells = _convert_cells(cells)
        has_text = pd.api.types.infer_dtype(cells) == "string"
        labels = {
            restore_integer(code): label  # Stata labels only integers
            for code, label in variable.value_labels
            if isinstance(code, str) == has_text
        }
        if labels:
            value_labels[name] = labels

    options: dict[str, Any] = {
        "column_labels": [variable.label for variable in variables.values()],
        "variable_value_labels": value_labels,
    }
    measures = {name: variable.measure for name, variable in variables.items() if variable.measure}
    try:
        if is_stata:
            pyreadstat.write_dta(table, path, **options)
        else:
            pyreadstat.write_sav(table, path, variable_measure=measures, **options)
    except _LIBRARY_ERRORS as error:
        if str(error) == _WRITE_FAILURE:
            raise OSError(errno.EIO, _WRITE_FAILURE) from None
        raise PartitaError(
            f"{'Stata' if is_stata else 'SPSS'} cannot hold the table ({error}). "
            f"Write .csv or .parquet."
        ) from None


def _convert_cells(cells: pd.Series) -> pd.Series:
    """Convert to a dtype that pyreadstat writes exactly."""
    if isinstance(cells.dtype, pd.CategoricalDtype):
        cells = cells.astype(object).infer_objects()
    if cells.dtype.kind in "biuf":
        values = convert_to_float64(cells.to_frame())[:, 0]
        is_long = cells.dtype.kind != "f" and (abs(values) <= _MAX_STATA_INTEGER).all()
        return pd.Series(values.astype("int32") if is_long else values, cells.index)
    value_type = pd.api.types.infer_dtype(cells)
    if value_type in ("boolean", "decimal"):
        return cells.astype(float)
    is_naive = not isinstance(cells.dtype, pd.DatetimeTZDtype)
    if is_naive and value_type in ("date", "datetime", "datetime64", "time"):
        return cells
    return cells.astype("str").fillna("")
