"""Labels and covariates from a separate metadata table, joined by sample ID."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import pandas as pd
from msgspec import structs

from partita.data.columns.type_inference import format_unknown_column_error
from partita.data.formats.layout import CompletionTarget, FileLayout, TableFile, TextStyle
from partita.data.formats.table_files import TABLE_SUFFIXES, get_table_suffix, read_table
from partita.errors import PartitaError, prefix_errors
from partita.runtime.files import expand_path
from partita.settings import Settings

# Any text column may hold the IDs, but a numeric column only if it is among the first few.
_LEADING_COLUMN_COUNT = 2
_MAX_LISTED_COLUMNS = 12


class JoinedFile(NamedTuple):
    """A file whose table ends with the columns `names`, which came from metadata.

    `uses_metadata_file` is whether `settings.metadata` supplied any of them.
    """

    file: TableFile
    names: list[str]
    uses_metadata_file: bool


def join_metadata(
    file: TableFile, settings: Settings, target: CompletionTarget | None = None
) -> JoinedFile:
    """Append the label, the subject and the covariates that the table lacks.

    They come from `settings.metadata`, or else from the file's own. With neither a label nor
    covariates, every column of `settings.metadata` is appended. For a `target`, all are optional.
    """
    table, embedded = file.table, file.sample_metadata
    present = set(map(str, table.columns))
    requested = [name for name in (*settings.covariates, settings.label) if name is not None]
    required = [name for name in dict.fromkeys(requested) if name not in present]
    optional = [name for name in [settings.subject] if name not in (None, *present, *required)]
    source = pd.DataFrame() if embedded is None else embedded
    uses_file = settings.metadata is not None and bool(required or not requested)
    if uses_file:
        metadata_file = _read_metadata(settings, target, required)
        with prefix_errors(settings.metadata if isinstance(settings.metadata, str) else None):
            source, join_note = _align_rows(file, metadata_file, required)
        if not requested:
            optional = [name for name in source.columns if name not in present]

    for name in required:
        if name not in source.columns and target is None:
            raise PartitaError(format_unknown_column_error(name, table if source.empty else source))
    names = [str(name) for name in (*optional, *required) if name in source.columns]
    if not names:
        return JoinedFile(file, [], False)
    if embedded is not None:
        embedded = embedded.drop(columns=names, errors="ignore")
    table = pd.concat([table, source[names].set_axis(table.index)], axis=1)
    file = replace(file, table=table, sample_metadata=embedded)
    if uses_file:
        layout = _add_spellings(file.layout, metadata_file.layout.text_style, names)
        note = f"joined {_format_names(names)} {join_note}"
        file = replace(file, layout=layout, notes=[*file.notes, note])
    return JoinedFile(file, names, uses_file)


def _add_spellings(layout: FileLayout, source: TextStyle, names: Sequence[str]) -> FileLayout:
    """Spell the columns `names` as `source` does, but with the decimal mark of `layout`."""
    style = layout.text_style
    added = {
        name: source.get_spelling(name).replace_decimal_mark(style.decimal_mark) for name in names
    }
    style = structs.replace(style, spellings=style.spellings | added)
    return structs.replace(layout, text_style=style)


def _format_names(names: Sequence[str]) -> str:
    return ", ".join(names) if len(names) <= _MAX_LISTED_COLUMNS else f"{len(names)} columns"


def _read_metadata(
    settings: Settings, target: CompletionTarget | None, names: Sequence[str]
) -> TableFile:
    assert settings.metadata is not None
    if isinstance(settings.metadata, list):
        header, *rows = settings.metadata
        return TableFile(pd.DataFrame(rows, columns=header))
    path = expand_path(settings.metadata)
    with prefix_errors(path):
        if not path.is_file() or not get_table_suffix(path):
            raise PartitaError(
                f"`metadata` must be an existing file with one of {', '.join(TABLE_SUFFIXES)}."
            )
        reading = Settings(
            label=settings.label,
            subject=settings.subject,
            ids=settings.ids,
            categories=settings.categories,
            numbers=settings.numbers,
            samples="rows",
            # A label is text, so without covariates no number has an ambiguous decimal mark.
            decimal="point" if names == [settings.label] else settings.decimal,
            text_encoding=settings.text_encoding,
        )
        metadata_file = read_table(path, reading, target)
        for name in names:
            if target is None and name not in metadata_file.table.columns:
                raise PartitaError(format_unknown_column_error(name, metadata_file.table))
        return metadata_file


def _align_rows(
    file: TableFile, metadata_file: TableFile, names: Sequence[str]
) -> tuple[pd.DataFrame, str]:
    """Join `metadata_file` to `file` on the pair of columns that have the most IDs in common.

    Returns:
        The metadata other than the IDs for each row of `file`, missing if the row has no match; and
        a note for the user.
    """
    key_columns = [keys for keys in _list_id_candidates(metadata_file) if keys.name not in names]
    joins = [
        (int(ids.isin(keys.dropna()).sum()), ids, keys)
        for ids in _list_id_candidates(file)
        for keys in key_columns
        if keys.nunique() > keys.count() / 2 and ids.nunique() > min(len(ids), len(keys)) / 2
    ]
    if not any(match_count for match_count, _, _ in joins):
        raise PartitaError(
            "`metadata` must have a column of the data's sample IDs; got no column that matches. "
            "Spell the IDs as in the data."
        )
    match_count, ids, keys = max(joins, key=lambda join: join[0])

    metadata = metadata_file.table.drop(columns=keys.name).set_axis(pd.Index(keys))
    metadata = metadata[metadata.index.notna()]
    repeated = metadata[metadata.index.duplicated(keep=False)]
    for name in metadata.columns.intersection(list(names)) if names else metadata.columns:
        value_counts = repeated[name].groupby(level=0).nunique(dropna=False)
        if (value_counts > 1).any():
            raise PartitaError(
                f"Each ID must have one value of {name!r}; got several for "
                f"{value_counts.idxmax()!r}."
            )
    note = f"by {keys.name or 'the first column'}: {match_count:,} of {len(ids):,} found"
    return metadata[~metadata.index.duplicated()].reindex(pd.Index(ids)), note


def _list_id_candidates(file: TableFile) -> list[pd.Series]:
    """Return columns as text. Numbers are as they were written, so 2.10 does not match 2.1."""
    table, source = file.table, file.source_text
    text = None if source is None or file.layout.is_transposed else source.stripped_cells
    candidates = []
    for index, dtype in enumerate(table.dtypes):
        is_leading = index < _LEADING_COLUMN_COUNT
        if text is not None and dtype.kind in "iuf" and is_leading:
            cells = text.column(index).to_pandas().rename(table.columns[index])
        elif dtype.kind == "O" or (dtype.kind in "iuf" and is_leading):
            cells = table.iloc[:, index].convert_dtypes()  # SPSS stores integers as floats
        else:
            continue
        candidates.append(cells.astype("string"))
    return candidates
