"""Parquet files."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from partita.data.formats.layout import SAMPLE_ID_COLUMN, FileLayout, TableFile
from partita.data.formats.limits import validate_table_size


def read_parquet(path: Path) -> TableFile:
    """Read a table. Its stored index becomes columns, unless it is unnamed and not text."""
    metadata = pyarrow.parquet.read_metadata(path)
    validate_table_size(metadata.num_rows, metadata.num_columns)
    stored = pyarrow.parquet.read_table(path)
    table = stored.to_pandas()
    for field, column in zip(stored.schema, stored.columns, strict=True):
        # pandas converts these to float64, which rounds the large ones.
        if pa.types.is_integer(field.type) and column.null_count and field.name in table:
            dtype = pd.array(np.empty(0, field.type.to_pandas_dtype())).dtype
            if table[field.name].dtype.kind == "f":
                table[field.name] = column.to_pandas(types_mapper={field.type: dtype}.get).array
    if table.index.names == [None] and table.index.dtype.kind == "O":
        table = table.rename_axis(SAMPLE_ID_COLUMN)
    # The metadata may hold anything, such as statistics of the rows, so no model stores it.
    schema = pa.schema(field.remove_metadata() for field in stored.schema)
    layout = FileLayout(arrow_schema=schema.serialize().to_pybytes())
    return TableFile(table.reset_index(drop=table.index.names == [None]), layout)


def write_parquet(tables: Iterable[pd.DataFrame], path: Path, arrow_schema: bytes | None) -> None:
    """Write the rows of all `tables`, with the types of `arrow_schema` or else of the first."""
    schema = pa.ipc.read_schema(pa.py_buffer(arrow_schema)) if arrow_schema else pa.schema([])
    fields = {field.name: field for field in schema}
    batches = (_convert_to_arrow(table, fields) for table in tables)
    first = next(batches)
    with pyarrow.parquet.ParquetWriter(path, first.schema) as writer:
        writer.write_table(first)
        for batch in batches:
            writer.write_table(batch.cast(first.schema))


def _convert_to_arrow(table: pd.DataFrame, fields: dict[str, pa.Field]) -> pa.Table:
    # Arrow would infer the null type for a text column that has no value in this batch.
    text_columns = table.select_dtypes(["object", "string"])
    dtypes = {name: "string" for name, column in text_columns.items() if column.isna().all()}
    batch = pa.Table.from_pandas(table.astype(dtypes).rename(columns=str), preserve_index=False)
    for index, inferred_field in enumerate(batch.schema):
        field = fields.get(inferred_field.name, inferred_field)
        if field == inferred_field:
            continue
        # A column keeps its own type if its values have outgrown the field, as `depth` can cause.
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            column = batch.column(index).cast(field.type)
            batch = batch.set_column(index, field, column)
    return batch
