"""Conversion between a table, and a numeric matrix with sample IDs and metadata."""

from collections.abc import Collection, Hashable

import numpy as np
import pandas as pd

from partita.data.formats.cells import generate_ids
from partita.data.formats.layout import SAMPLE_ID_COLUMN


def build_sample_table(
    values: np.ndarray, sample_ids: object, feature_names: object
) -> pd.DataFrame:
    """Return `values`, (samples, features), as a table whose first column is the sample IDs."""
    table = pd.DataFrame(values, columns=np.asarray(feature_names, str), copy=False)
    table.insert(0, SAMPLE_ID_COLUMN, np.asarray(sample_ids, str), allow_duplicates=True)
    return table


def split_sample_table(
    table: pd.DataFrame, metadata_columns: Collection[Hashable], id_columns: Collection[Hashable]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Split `table` into its numeric values and its sample metadata, both indexed by sample ID.

    Args:
        table: One row for each sample.
        metadata_columns: Columns that are metadata even if they are numeric.
        id_columns: Columns that may identify the samples. The first column of `table` gives the
            IDs if it is one of these and is unique, and is text or metadata. Otherwise IDs are
            generated.
    """
    first = table.iloc[:, 0]
    is_metadata = first.dtype.kind == "O" or first.name in metadata_columns
    if first.name in id_columns and is_metadata and first.is_unique and not first.hasnans:
        table = table.iloc[:, 1:].set_axis(pd.Index(first))
    else:
        table = table.set_axis(generate_ids(0, len(table)))
    is_numeric = np.array([dtype.kind in "iuf" for dtype in table.dtypes], bool)
    is_value = is_numeric & ~table.columns.isin(metadata_columns)
    return table.loc[:, is_value], table.loc[:, ~is_value]
