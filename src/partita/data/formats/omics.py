"""BIOM and AnnData: matrices with annotations of their samples and features."""

import io
import json
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from partita.data.formats.archives import validate_text_size
from partita.data.formats.layout import FileLayout, TableFile
from partita.data.formats.limits import validate_table_size
from partita.data.formats.matrices import build_sample_table
from partita.data.formats.numeric import convert_to_array, convert_to_float64
from partita.errors import PartitaError, require_extra

# Metadata fields that BIOM defines as lists of strings.
_BIOM_LIST_FIELDS = ("taxonomy", "Taxonomy", "KEGG_Pathways", "collapsed_ids")
# Names that refer to an HDF5 group itself, so that no dataset can have them.
_HDF5_RESERVED_NAMES = ("", ".")


def read_biom(path: Path) -> TableFile:
    """Read BIOM 1.0 (JSON) or 2.1 (HDF5). The taxonomy is the only feature annotation kept."""
    with require_extra("BIOM", "omics"):
        import biom
        import h5py
    matrix = biom.load_table(str(path))
    lineages = [entry.get("taxonomy") for entry in matrix.metadata(axis="observation") or ()]
    taxonomy = [
        "; ".join(lineage) if isinstance(lineage, list) else lineage or "" for lineage in lineages
    ]
    layout = FileLayout(
        is_transposed=True,
        feature_heading="#OTU ID",
        banner=["# Constructed from biom file"],
        trailing_annotations={"taxonomy": taxonomy} if any(taxonomy) else {},
        is_hdf5=h5py.is_hdf5(path),
    )
    metadata = pd.DataFrame([dict(entry) for entry in matrix.metadata() or ()])
    table = _build_dense_table(matrix.matrix_data.T, matrix.ids(), matrix.ids("observation"))
    return TableFile(table, layout, sample_metadata=metadata)


def read_qiime_artifact(path: Path) -> TableFile:
    """Read a QIIME 2 feature table, which is a ZIP archive around `UUID/data/*.biom`."""
    with zipfile.ZipFile(path) as archive, tempfile.TemporaryDirectory() as directory:
        for member in archive.infolist():
            if Path(member.filename).full_match("*/data/feature-table.biom"):
                validate_text_size(member.file_size)
                return read_biom(Path(archive.extract(member, directory)))
    raise PartitaError(
        "A .qza file must be a FeatureTable artifact; got one without data/feature-table.biom."
    )


def write_biom(
    values: pd.DataFrame, metadata: pd.DataFrame, layout: FileLayout, path: Path
) -> None:
    """Write BIOM 2.1 (HDF5) if `layout.is_hdf5`, and otherwise BIOM 1.0 (JSON).

    `values` is (samples, features), and `metadata` has the same index of sample IDs.
    """
    with require_extra("BIOM", "omics"):
        import biom
    array = convert_to_float64(values)
    if not array.size:
        raise PartitaError("BIOM needs a numeric column; got none. Write .csv, .parquet or .h5ad.")
    if not np.isfinite(array).all():
        row_index, column_index = np.argwhere(~np.isfinite(array))[0].tolist()
        raise PartitaError(
            f"BIOM cannot hold missing cells or infinities; got {array[row_index, column_index]} "
            f"in row {row_index + 1} of column {values.columns[column_index]!r}. "
            f"Write .csv, .parquet or .h5ad."
        )
    samples, features = _build_annotations(values, metadata, layout)
    matrix = sparse.csr_matrix(array.T)
    if not layout.is_hdf5:
        _write_biom_json(matrix, samples, features, path)
        return
    for name in (*samples.columns, *features.columns):
        if name in _HDF5_RESERVED_NAMES:
            raise PartitaError(f"BIOM cannot hold a metadata column named {name!r}. Write .h5ad.")
    table = biom.Table(
        matrix,
        list(features.index),
        list(samples.index),
        _build_biom_metadata(features),
        _build_biom_metadata(samples),
        type="OTU table",
    )
    with _create_hdf5_file(path) as file:
        table.to_hdf5(file, "partita")


def _write_biom_json(
    matrix: sparse.csr_matrix, samples: pd.DataFrame, features: pd.DataFrame, path: Path
) -> None:
    """Replace `biom.Table.to_json`, which rounds every value to six decimals."""

    def build_axis(annotations: pd.DataFrame) -> list[dict[str, object]]:
        pairs = zip(annotations.index, _build_biom_metadata(annotations), strict=True)
        return [{"id": identifier, "metadata": record} for identifier, record in pairs]

    nonzero = matrix.tocoo()
    entries = zip(nonzero.row.tolist(), nonzero.col.tolist(), nonzero.data.tolist(), strict=True)
    document = {
        "id": None,
        "format": "Biological Observation Matrix 1.0.0",
        "format_url": "http://biom-format.org",
        "type": "OTU table",
        "generated_by": "partita",
        "date": datetime.now().isoformat(),
        "matrix_type": "sparse",
        "matrix_element_type": "float",
        "shape": matrix.shape,
        "data": list(entries) or [(0, 0, 0.0)],  # biom reads an empty list as a 0 × 0 matrix
        "rows": build_axis(features),
        "columns": build_axis(samples),
    }
    path.write_text(json.dumps(document, separators=(",", ":")), "ascii")


def _build_biom_metadata(annotations: pd.DataFrame) -> list[dict[str, object] | None]:
    """Return a record of strings for each row, or None for each if there are no columns."""

    def convert_field(name: str, text: str) -> str | list[str]:
        return [item.strip() for item in text.split(";")] if name in _BIOM_LIST_FIELDS else text

    names = annotations.columns.tolist()
    return [
        {name: convert_field(name, text) for name, text in zip(names, row, strict=True)} or None
        for row in annotations.astype("string").fillna("").to_numpy().tolist()
    ]


def read_anndata(path: Path) -> TableFile:
    """Read `X` as the table, and `obs` as the sample metadata."""
    with require_extra("AnnData", "omics"):
        import anndata
    dataset = anndata.read_h5ad(path, backed="r")
    try:
        validate_table_size(*dataset.shape)
        if "X" not in dataset.file:
            raise PartitaError("The file has no matrix `X`. Copy the layer to be modelled to `X`.")
        table = _build_dense_table(dataset.X[:], dataset.obs_names, dataset.var_names)
        return TableFile(table, sample_metadata=dataset.obs.reset_index(drop=True))
    finally:
        dataset.file.close()


def write_anndata(
    values: pd.DataFrame, metadata: pd.DataFrame, layout: FileLayout, path: Path
) -> None:
    """Write `values` to `X`, `metadata` to `obs`, and the feature annotations to `var`."""
    with require_extra("AnnData", "omics"):
        import anndata
    matrix = convert_to_array(values)
    is_sparse = np.count_nonzero(matrix) < matrix.size / 2
    samples, features = _build_annotations(values, metadata, layout)
    for name in samples.columns:
        samples[name] = _encode_obs_column(samples[name])
    # Only anndata 0.14 and later read the layout that allows any name, so it is not the default.
    has_reserved_name = any(
        "/" in name or name in (*_HDF5_RESERVED_NAMES, "_index")
        for name in (str(samples.index.name or "index"), *samples.columns, *features.columns)
    )
    compat = "0.14" if has_reserved_name else anndata.WriteCompat.DEFAULT
    dataset = anndata.AnnData(
        sparse.csr_matrix(matrix) if is_sparse else matrix, obs=samples, var=features
    )
    dataset.strings_to_categoricals()
    with _create_hdf5_file(path) as file:
        anndata.io.write_elem(file, "/", dataset, compat=compat)


@contextmanager
def _create_hdf5_file(path: Path) -> Iterator[Any]:
    """Build the file in memory, as the HDF5 library crashes the process if a write fails."""
    import h5py

    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        yield file
    path.write_bytes(buffer.getvalue())


def _encode_obs_column(column: pd.Series) -> pd.Series:
    """Convert to a dtype that AnnData can write. It has none for dates, which become text."""
    if column.dtype.kind == "f":
        return pd.Series(convert_to_array(column.to_frame())[:, 0], column.index)
    if column.dtype.kind in "biu":
        return column if isinstance(column.dtype, np.dtype) else column.convert_dtypes()
    objects = column.astype(object)
    value_type = pd.api.types.infer_dtype(objects.dropna())
    if value_type not in ("boolean", "integer", "floating", "string"):
        return column.astype("string").astype("category")
    return column if isinstance(column.dtype, pd.CategoricalDtype) else objects.astype("category")


def _build_annotations(
    values: pd.DataFrame, metadata: pd.DataFrame, layout: FileLayout
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the sample and feature annotations, with IDs and column names as unique strings."""
    samples = metadata.rename(index=str, columns=str)
    id_name = "" if metadata.index.name is None else str(metadata.index.name)
    samples = samples.rename_axis(id_name or None)
    features = pd.DataFrame(
        layout.leading_annotations | layout.trailing_annotations,
        index=[str(name) for name in values.columns],
    )
    sample_fields = samples.columns.insert(0, id_name) if id_name else samples.columns
    for names in (features.index, sample_fields):
        if not names.is_unique:
            raise PartitaError(
                f"Column names must be unique; got {names[names.duplicated()][0]!r} twice. "
                f"Rename one, or write .csv."
            )
    for annotations in (samples, features):
        cells = annotations.astype(object).to_numpy().ravel()
        for text in (id_name, *annotations.index, *annotations.columns, *cells):
            if isinstance(text, str) and "\0" in text:
                raise PartitaError(
                    f"BIOM and AnnData cannot hold a NUL character; got {text!r}. Write .parquet."
                )
    return samples, features


def _build_dense_table(matrix: Any, sample_ids: object, feature_names: object) -> pd.DataFrame:
    validate_table_size(*matrix.shape)
    values = matrix.toarray() if sparse.issparse(matrix) else matrix
    return build_sample_table(values, sample_ids, feature_names)
