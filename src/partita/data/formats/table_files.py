"""Reading and writing a table in the format that its path's suffix names."""

import lzma
import zipfile
import zlib
from collections.abc import Collection, Hashable, Iterable
from pathlib import Path

import pandas as pd
import pyarrow as pa
from python_calamine import CalamineError

from partita.data.formats import archives, omics, stata_spss
from partita.data.formats.delimited import read_delimited
from partita.data.formats.delimited_output import spell_units, write_delimited
from partita.data.formats.excel import read_workbook, write_workbook
from partita.data.formats.layout import (
    SAMPLE_ID_COLUMN,
    CompletionTarget,
    FileLayout,
    SourceText,
    TableFile,
    TextStyle,
)
from partita.data.formats.matrices import split_sample_table
from partita.data.formats.orientation import orient_samples_as_columns, orient_samples_as_rows
from partita.data.formats.parquet import read_parquet, write_parquet
from partita.errors import PartitaError
from partita.runtime.files import require_unused_path, write_atomically
from partita.settings import Settings

_TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".tab")
# These formats define their own orientation, and store sample metadata beside the matrix.
_MATRIX_READERS = {
    ".biom": omics.read_biom,
    ".h5ad": omics.read_anndata,
    ".qza": omics.read_qiime_artifact,
}
_MATRIX_WRITERS = {".biom": omics.write_biom, ".h5ad": omics.write_anndata}
_DECODE_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    pa.ArrowException,
    CalamineError,
    EOFError,
    OSError,
    ValueError,
    TypeError,
    KeyError,
)

# These formats give each column a type, so they always have a sample in each row when written.
_TYPED_SUFFIXES = (".parquet", *stata_spss.SUFFIXES)

# That of the sidecar file with the columns that a transposed file cannot contain.
METADATA_SUFFIX = "metadata.tsv"

TABLE_SUFFIXES = (*_TEXT_SUFFIXES, ".xlsx", *_TYPED_SUFFIXES, *_MATRIX_READERS)
WRITABLE_TABLE_SUFFIXES = (*_TEXT_SUFFIXES, ".xlsx", *_TYPED_SUFFIXES, *_MATRIX_WRITERS)


def get_table_suffix(path: Path) -> str | None:
    """Return the item of `TABLE_SUFFIXES` that names the format. Only text may be compressed."""
    suffix = path.suffix.lower()
    if suffix not in archives.COMPRESSION_SUFFIXES:
        return suffix if suffix in TABLE_SUFFIXES else None
    inner_suffix = Path(path.stem).suffix.lower() or ".csv"
    return inner_suffix if inner_suffix in _TEXT_SUFFIXES else None


def get_sidecar_path(path: Path, suffix: str) -> Path:
    """Return the path of a sidecar file: `out.truth.csv` for `out.tsv.gz` and `truth.csv`."""
    is_compressed = path.suffix.lower() in archives.COMPRESSION_SUFFIXES
    stem = Path(path.stem).stem if is_compressed else path.stem
    return path.with_name(f"{stem}.{suffix}")


def read_table(path: Path, settings: Settings, target: CompletionTarget | None = None) -> TableFile:
    """Read a table, with one row for each sample whatever the file's orientation."""
    suffix = get_table_suffix(path)
    try:
        if suffix in _MATRIX_READERS:
            return _MATRIX_READERS[suffix](path)
        if suffix in stata_spss.SUFFIXES:
            return stata_spss.read_dataset(path)
        if suffix == ".parquet":
            file = read_parquet(path)
        elif suffix == ".xlsx":
            file = read_workbook(path, settings, target)
        else:
            file = read_delimited(archives.read_bytes(path), suffix, settings, target)
    except PartitaError, PermissionError, FileNotFoundError:
        raise
    except _DECODE_ERRORS as error:
        cause = str(error).partition("\n")[0]
        raise PartitaError(f"Cannot read the file as {suffix} ({cause}). Save it again.") from None
    return orient_samples_as_rows(file, settings)


def write_table(
    tables: Iterable[pd.DataFrame],
    path: Path,
    layout: FileLayout,
    metadata_columns: Collection[Hashable],
    id_columns: Collection[Hashable] = (),
    source_text: SourceText | None = None,
) -> None:
    """Write the rows of all `tables` to `path`, atomically.

    Args:
        tables: Batches with the same columns, and one row for each sample.
        path: Its suffix selects the format.
        layout: That of the file to imitate. A Parquet, Stata or SPSS file is never transposed.
        metadata_columns: Columns that describe the samples and are not measurements. A transposed
            file cannot contain them, so they are written to a sidecar file.
        id_columns: Columns that may give the sample IDs of a transposed, BIOM or AnnData file.
        source_text: The text of the table that the only item of `tables` completes.
    """
    suffix = get_table_suffix(path)
    is_matrix = suffix in _MATRIX_WRITERS
    is_transposed = layout.is_transposed and not is_matrix and suffix not in _TYPED_SUFFIXES
    has_sidecar = is_transposed and bool(metadata_columns)
    sidecar_path = get_sidecar_path(path, METADATA_SUFFIX)
    if has_sidecar:
        require_unused_path(sidecar_path)

    with write_atomically(path) as temporary_path:
        if not (is_matrix or is_transposed):
            _write_rows(tables, temporary_path, suffix, layout, source_text)
            return
        values, metadata = split_sample_table(
            pd.concat(tables, ignore_index=True), metadata_columns, id_columns
        )
        layout = layout.pad_annotations(values.shape[1])
        if suffix in _MATRIX_WRITERS:
            _MATRIX_WRITERS[suffix](values, metadata, layout, temporary_path)
        else:
            transposed = orient_samples_as_columns(values, layout)
            _write_rows([transposed], temporary_path, suffix, layout, source_text)
        if has_sidecar:
            sidecar = metadata.rename_axis(SAMPLE_ID_COLUMN).reset_index()
            spellings = {
                name: spelling.replace_decimal_mark(".")
                for name, spelling in layout.text_style.spellings.items()
            }
            sidecar_layout = FileLayout(text_style=TextStyle(spellings=spellings))
            write_table([sidecar], sidecar_path, sidecar_layout, [])


def _write_rows(
    tables: Iterable[pd.DataFrame],
    path: Path,
    suffix: str | None,
    layout: FileLayout,
    source_text: SourceText | None,
) -> None:
    if suffix in _TEXT_SUFFIXES:
        with archives.open_stream(path, "w") as stream:
            write_delimited(tables, stream, suffix, layout, source_text)
        return
    tables = (spell_units(table, layout.text_style) for table in tables)
    if suffix == ".parquet":
        write_parquet(tables, path, layout.arrow_schema)
    elif suffix == ".xlsx":
        write_workbook(tables, path, layout.text_style)
    else:
        stata_spss.write_dataset(pd.concat(tables, ignore_index=True), path, layout.variables)
