"""Transposed tables, in which each sample is a column, as QIIME and MetaPhlAn write them."""

import re
from dataclasses import replace
from itertools import takewhile

import numpy as np
import pandas as pd
from msgspec import structs

from partita.data.columns.number import count_decimals
from partita.data.formats.cells import FEATURE_HEADING, FEATURE_NAME
from partita.data.formats.layout import Annotations, FileLayout, TableFile
from partita.data.formats.matrices import build_sample_table
from partita.data.formats.taxonomy import select_rank
from partita.errors import PartitaError
from partita.settings import Settings

_SAMPLE_HEADING = re.compile(r"sample|subject|patient|specimen|site|name$|^run", re.IGNORECASE)
_TOTAL_HEADING = re.compile(r"(grand |row)?(total|sum)s?([\W_]?(count|read)s?)?", re.IGNORECASE)
# The annotations that may be numbers or empty. A sample may have a name such as `B_lineage`.
_ANNOTATION_HEADING = re.compile(
    r".*tax(on(omy)?)?[\W_]?ids?|taxon(omy)?|(consensus ?)?lineage", re.IGNORECASE
)

_PROBED_CELLS = 1000
_PROBED_NAMES = 200
# An annotation has at least this many cells for each one that is a number.
_MIN_ANNOTATION_CELLS_PER_NUMBER = 10
# A table of counts that has more columns than this, and than rows, may have either orientation.
_MAX_UNAMBIGUOUS_COLUMNS = 20
_POWER_OF_TEN_LOG_TOLERANCE = 0.002
_ROUNDED_TOTAL_TOLERANCE = 0.01


def orient_samples_as_rows(file: TableFile, settings: Settings) -> TableFile:
    """Transpose `file` if its samples are columns, by `settings.samples` or else by detection."""
    table = file.table
    if settings.samples == "rows" or table.shape[1] < 2 or table.empty:
        return file
    if settings.samples is None and _is_tool_heading(last_name := str(table.columns[-1])):
        raise PartitaError(
            f"The column {last_name!r} names features, so it must be the first; got it last. "
            f"Move it, or pass --samples rows."
        )
    row_names, body = table.iloc[:, 0], table.iloc[:, 1:]
    is_annotation = _find_annotation_columns(body)
    values = body.loc[:, ~is_annotation]
    total_column = _find_total_column(values)
    if total_column is not None:
        values = values.drop(columns=total_column[0])
    if settings.samples is None and not _is_transposed(row_names, values):
        return file

    if file.source_text is not None and row_names.dtype.kind != "O":  # 2.1 is not 2.10
        row_names = file.source_text.cells.column(0).to_pandas().str.strip()
    feature_names = row_names.astype(str)
    row_indices, rank_notes = select_rank(feature_names, settings.rank)
    annotation_indices = np.flatnonzero(is_annotation)
    first_sample_index = is_annotation.argmin()

    def extract_annotations(column_indices: np.ndarray) -> Annotations:
        columns = body.iloc[row_indices, column_indices].astype("string").fillna("")
        return {str(name): cells.tolist() for name, cells in columns.items()}

    leading_indices = annotation_indices[annotation_indices < first_sample_index]
    trailing_indices = annotation_indices[annotation_indices > first_sample_index]
    layout = structs.replace(
        file.layout,
        is_transposed=True,
        # These are keyed by sample ID, which no model may store.
        text_style=structs.replace(file.layout.text_style, spellings={}, date_columns=[]),
        arrow_schema=None,
        total_column=total_column,
        feature_heading=str(table.columns[0]),
        leading_annotations=extract_annotations(leading_indices),
        trailing_annotations=extract_annotations(trailing_indices),
    )
    table = build_sample_table(
        values.to_numpy()[row_indices].T, values.columns, feature_names.to_numpy()[row_indices]
    )
    notes = [*file.notes, "each column is a sample (--samples rows overrides that)", *rank_notes]
    if total_column is not None:
        notes.append(f"the column {total_column[0]!r} is a total, and not a sample")
    return replace(file, table=table, layout=layout, notes=notes)


def orient_samples_as_columns(values: pd.DataFrame, layout: FileLayout) -> pd.DataFrame:
    """Transpose `values`, (samples, features), and add the feature names and annotations."""
    leading = pd.DataFrame(
        {layout.feature_heading: values.columns.astype(str), **layout.leading_annotations}
    )
    samples = pd.DataFrame(values.to_numpy().T, columns=values.index)
    if layout.total_column is not None:
        name, is_first = layout.total_column
        decimals = count_decimals(samples.to_numpy(float, na_value=0).reshape(-1, 1))
        totals = samples.sum(axis=1).round(int(decimals[0]))
        samples.insert(0 if is_first else len(values), name, totals)
    trailing = pd.DataFrame(layout.trailing_annotations, index=leading.index)
    return pd.concat([leading, samples, trailing], axis=1)


def _find_total_column(values: pd.DataFrame) -> tuple[str, bool] | None:
    """Return the heading of a first or last column of totals, and whether it is the first."""
    for is_first, names in ((True, values.columns[:1]), (False, values.columns[-1:])):
        if any(_TOTAL_HEADING.fullmatch(str(name)) for name in names):
            return names[0], is_first
    return None


def _find_annotation_columns(body: pd.DataFrame) -> np.ndarray:
    """Return a mask of the annotations, which are contiguous with the first or the last column."""
    indices, is_annotation = range(body.shape[1]), np.zeros(body.shape[1], bool)
    for order in (indices, reversed(indices)):
        is_annotation[list(takewhile(lambda i: _is_annotation(body.iloc[:, i]), order))] = True
    return is_annotation


def _is_annotation(cells: pd.Series) -> bool:
    """A model stores annotations, so a sample with a mistyped number must never count as one."""
    if _ANNOTATION_HEADING.fullmatch(str(cells.name)):
        return True
    if cells.dtype.kind in "iuf":
        return False
    text = cells.head(_PROBED_CELLS).astype("string").str.replace(",", ".")
    number_count = pd.to_numeric(text, errors="coerce").count()
    return bool(number_count * _MIN_ANNOTATION_CELLS_PER_NUMBER <= text.count())


def _is_transposed(row_names: pd.Series, values: pd.DataFrame) -> bool:
    """Only a matrix of abundances with unique row names is ever detected as transposed."""
    heading = str(row_names.name)
    has_feature_heading = bool(FEATURE_HEADING.fullmatch(heading))
    has_row_names = row_names.is_unique and (
        row_names.dtype.kind == "O" or _is_tool_heading(heading)
    )
    if not has_row_names or values.shape[1] < 2:
        return False
    if _is_tool_heading(heading):
        return True
    if _SAMPLE_HEADING.search(heading) or _are_feature_names(values.columns):
        return False
    if _are_feature_names(row_names):
        return True
    if any(dtype.kind not in "iuf" for dtype in values.dtypes):
        return False

    matrix = np.nan_to_num(values.to_numpy(float, na_value=np.nan))
    if matrix.min() < 0 or _are_fixed_totals(matrix.sum(1)):
        return False
    has_counts = bool((matrix == matrix.round()).all())
    if _are_fixed_totals(matrix.sum(0)) or (has_counts and has_feature_heading):
        return True
    row_count, column_count = matrix.shape
    if has_counts and column_count > max(row_count, _MAX_UNAMBIGUOUS_COLUMNS):
        raise PartitaError(
            f"`samples` is required, as either the {row_count} rows or the {column_count} columns "
            f"of counts may be the samples. Pass --samples rows or --samples columns."
        )
    return False


def _is_tool_heading(heading: str) -> bool:
    """Whether QIIME, MetaPhlAn, HUMAnN or mothur writes `heading` above its features."""
    return heading in ("clade_name", "Representative_Sequence") or bool(
        heading[:1] == "#" and FEATURE_HEADING.fullmatch(heading)
    )


def _are_feature_names(names: pd.Series | pd.Index) -> bool:
    probed_names = names.to_numpy()[:_PROBED_NAMES]
    match_count = sum(bool(FEATURE_NAME.fullmatch(str(name))) for name in probed_names)
    return match_count > len(probed_names) / 2


def _are_fixed_totals(sums: np.ndarray) -> bool:
    """Whether `sums` are normalised, not merely similar: equal, or a power of ten when rounded."""
    median = np.median(sums)
    tolerance = 0.0
    if median > 0:
        exponent = np.log10(median)
        if abs(exponent - exponent.round()) < _POWER_OF_TEN_LOG_TOLERANCE:
            tolerance = _ROUNDED_TOTAL_TOLERANCE * median
    return bool(np.ptp(sums) <= tolerance)
