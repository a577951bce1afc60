"""Extraction of a table's labels."""

from dataclasses import replace

import pandas as pd
from msgspec import structs

from partita.data.columns.category import Category, correct_rare_spellings, to_canonical_text
from partita.data.raw import UNLABELED, RawData
from partita.errors import PartitaError


def extract_labels(raw: RawData, label_column: str) -> RawData:
    """Move `label_column` from the table to `labels`, in which a missing cell is `UNLABELED`."""
    table = raw.content
    assert isinstance(table, pd.DataFrame)
    if label_column not in table.columns:
        raise PartitaError(
            f"`label` must be a column whose name is a string; got {label_column!r}, whose name is "
            f"an integer. Rename the column, or pass its values as `labels`."
        )
    labels = table[label_column]
    input_format = structs.replace(
        raw.input_format,
        label_column=(label_column, list(table.columns).index(label_column)),
        label_type=None if labels.dtype == "str" else Category.from_labels(labels),
    )
    labels = correct_rare_spellings(labels)
    notes = list(raw.notes)
    if missing_count := int(labels.isna().sum()):
        notes.append(
            f"{missing_count:,} rows have no {label_column}, and form a class with a blank name"
        )
        labels = labels.map(to_canonical_text, na_action="ignore").astype(object).fillna(UNLABELED)
    return replace(
        raw,
        content=table.drop(columns=label_column),
        input_format=input_format,
        labels=labels.to_numpy(),
        notes=notes,
        sample_metadata=None,
    )
