"""Conversion of each type of input to `RawData`: paths, DataFrames, arrays and tensors."""

import os
import reprlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from msgspec import structs
from numpy.typing import ArrayLike

from partita.data.column_index import ColumnIndex, list_column_names
from partita.data.columns.category import unify_cell_types
from partita.data.containers import convert_input
from partita.data.formats.arrays import ARRAY_SUFFIXES, read_arrays
from partita.data.formats.image_directories import is_image_path
from partita.data.formats.layout import CompletionTarget, TableFile
from partita.data.formats.limits import validate_image_size, validate_table_size
from partita.data.formats.published_datasets import is_published_dataset, read_published_dataset
from partita.data.formats.table_files import TABLE_SUFFIXES, get_table_suffix, read_table
from partita.data.images.inputs import cut_tiles, read_image_files
from partita.data.images.nodata import mask_nan
from partita.data.labels import extract_labels
from partita.data.metadata import join_metadata
from partita.data.raw import Data, InputFormat, RawData, concatenate_batches
from partita.errors import PartitaError, prefix_errors
from partita.runtime.arguments import is_tensor
from partita.runtime.files import expand_path
from partita.settings import Layout, Settings

type _ArrayContainer = Literal["array", "tensor"]

# A longer axis is not inferred to be the channels.
_MAX_INFERRED_CHANNELS = 4
_NESTED_TYPES = (bytes, bytearray, dict, list, set, tuple, np.ndarray)


class LoadedInput(NamedTuple):
    """`has_joined_columns` is whether `settings.metadata` supplied any column."""

    raw: RawData
    has_joined_columns: bool = False


def read_data(
    data: Data,
    settings: Settings,
    labels: ArrayLike | None = None,
    target: CompletionTarget | None = None,
    cuts_tiles: bool = True,
) -> RawData:
    """Read a table or images.

    Args:
        data: A path, several paths that are concatenated, a DataFrame, an array or a tensor.
        settings: The reading options, such as `label`, `layout` and `size`.
        labels: One for each sample, (N,). They replace any labels in `data`.
        target: The model that completes the table, if one does.
        cuts_tiles: Whether `settings.tile` cuts an array of images, which else stays whole.
    """
    return read_input(data, settings, labels, target, cuts_tiles).raw


def read_input(
    data: Data,
    settings: Settings,
    labels: ArrayLike | None = None,
    target: CompletionTarget | None = None,
    cuts_tiles: bool = True,
) -> LoadedInput:
    """Like `read_data`, but also return what `confirm_traits` requires."""
    data, settings, library, dataset_labels, notes = convert_input(data, settings)
    labels = dataset_labels if labels is None else labels
    has_joined_columns = False
    if isinstance(data, pd.DataFrame):
        table = data.reset_index(drop=True).set_axis(list_column_names(data.columns), axis=1)
        raw, has_joined_columns = _convert_table(TableFile(table), settings, target)
        input_format = structs.replace(
            raw.input_format, column_index=ColumnIndex.infer(data.columns)
        )
        raw = replace(raw, input_format=input_format)
    elif is_tensor(data):
        tensor = data.float() if str(data.dtype) == "torch.bfloat16" else data  # NumPy has none
        raw = _convert_array(tensor.numpy(force=True), "tensor", settings)
    elif isinstance(data, np.ndarray):
        raw = _convert_array(data, "array", settings)
    else:
        inputs = [_read_path(path, settings, target) for path in list_paths(data)]
        raw = concatenate_batches(loaded.raw for loaded in inputs)
        has_joined_columns = any(loaded.has_joined_columns for loaded in inputs)

    # After concatenation, so that the labels of all files get one type and one spelling.
    if target is None and isinstance(raw.content, pd.DataFrame):
        raw = replace(raw, content=_unify_object_columns(raw.content))
    if settings.label is not None and raw.input_format.container == "frame":
        raw = extract_labels(raw, settings.label)
    input_format = structs.replace(raw.input_format, library=library)
    raw = replace(raw, input_format=input_format, notes=[*notes, *raw.notes])
    if labels is not None:
        raw = replace(raw, labels=np.asarray(labels))
    if raw.labels is not None and raw.labels.size != len(raw):
        raise PartitaError(
            f"`labels` must have one value for each sample; got {raw.labels.size} labels for "
            f"{len(raw)} samples."
        )
    return LoadedInput(cut_tiles(raw, settings.tile) if cuts_tiles else raw, has_joined_columns)


def list_paths(data: object) -> list[Path]:
    """Return `data`, a path or a non-empty sequence of paths, as a list. Each must exist."""
    items = [data] if isinstance(data, str | os.PathLike) else data
    if not (
        isinstance(items, Sequence)
        and items
        and all(isinstance(item, str | os.PathLike) for item in items)
    ):
        raise PartitaError(
            f"`data` must be a path, a list of paths, a DataFrame, a NumPy array or a tensor, "
            f"an Arrow table, a sparse array, a list of PIL images or a map-style Dataset; "
            f"got {reprlib.repr(data)}."
        )
    paths = [expand_path(item) for item in items]
    for path in paths:
        if not path.exists():
            raise PartitaError(f"{path} does not exist.")
    return paths


def require_table_suffix(path: Path) -> str:
    """Return the table format of a file that has no other supported format, or raise."""
    suffix = get_table_suffix(path)
    if suffix is None:
        raise PartitaError(
            f"`data` must be an image, a directory of images, or a file with one of "
            f"{', '.join(TABLE_SUFFIXES + ARRAY_SUFFIXES)}; got {path.name}."
        )
    return suffix


def _read_path(path: Path, settings: Settings, target: CompletionTarget | None) -> LoadedInput:
    labels: np.ndarray | None
    if is_published_dataset(path):
        images, labels = read_published_dataset(path)
        return LoadedInput(RawData(images, InputFormat("array", "HWC"), labels))
    if is_image_path(path):
        return LoadedInput(read_image_files(path, settings))
    has_joined_columns = False
    with prefix_errors(path):
        if path.suffix.lower() in ARRAY_SUFFIXES:
            array, labels = read_arrays(path)
            raw = replace(_convert_array(array, "array", settings), labels=labels)
        else:
            require_table_suffix(path)
            file = read_table(path, settings, target)
            raw, has_joined_columns = _convert_table(file, settings, target)
            if target is not None:
                raw = replace(raw, source_text=file.source_text)
    return LoadedInput(replace(raw, source=str(path)), has_joined_columns)


def _convert_table(
    file: TableFile, settings: Settings, target: CompletionTarget | None
) -> LoadedInput:
    table = file.table
    validate_table_size(*table.shape)
    if not table.columns.is_unique:
        duplicate = table.columns[table.columns.duplicated()][0]
        raise PartitaError(f"Column names must be unique; got {duplicate!r} twice. Rename one.")
    file, joined_names, has_joined_columns = join_metadata(file, settings, target)
    _reject_nested_columns(file.table)
    metadata_columns = tuple(name for name in joined_names if name != settings.label)
    input_format = InputFormat("frame", file_layout=file.layout, metadata_columns=metadata_columns)
    raw = RawData(file.table, input_format, notes=file.notes, sample_metadata=file.sample_metadata)
    return LoadedInput(raw, has_joined_columns)


def _unify_object_columns(table: pd.DataFrame) -> pd.DataFrame:
    table = table.copy(deep=False)
    for name in table.columns[table.dtypes == np.dtype(object)]:
        table[name] = unify_cell_types(table[name])
    return table


def _reject_nested_columns(table: pd.DataFrame) -> None:
    for index, dtype in enumerate(table.dtypes):
        if dtype.kind not in "OSV" or isinstance(dtype, pd.StringDtype):
            continue
        for cell_type in set(map(type, table.iloc[:, index].tolist())):
            if issubclass(cell_type, _NESTED_TYPES):
                raise PartitaError(
                    f"Each cell must be a number, text, a date or a time; got the type "
                    f"{cell_type.__name__} in column {table.columns[index]!r}. Flatten or drop it."
                )


def _convert_array(array: np.ndarray, container: _ArrayContainer, settings: Settings) -> RawData:
    """An array with 1 or 2 dimensions is a table, and one with 3 or 4 is images."""
    if array.dtype.kind not in "biuf" or not 1 <= array.ndim <= 4 or not array.size:
        raise PartitaError(
            f"An array must hold real numbers, as (N, D) rows or (N, H, W, C) images; "
            f"got dtype {array.dtype} and shape {array.shape}."
        )
    if array.ndim <= 2:
        validate_table_size(len(array), array[0].size)
        return RawData(pd.DataFrame(array), InputFormat(container))

    array = mask_nan(array)
    layout = settings.layout or _infer_layout(array.shape[1:], container)
    if len(layout) != array.ndim - 1:
        raise PartitaError(
            f"`layout` must have {array.ndim - 1} axes for samples of shape {array.shape[1:]}; "
            f"got {layout!r}."
        )
    missing_axes = "".join(axis for axis in "HWC" if axis not in layout)
    expanded = array.reshape(*array.shape, *[1] * len(missing_axes))
    images = expanded.transpose([f"N{layout}{missing_axes}".index(axis) for axis in "NHWC"])
    if settings.tile is None:
        validate_image_size(len(images), images.shape[1:])
    return RawData(images, InputFormat(container, layout))


def _infer_layout(shape: tuple[int, ...], container: _ArrayContainer) -> Layout:
    """The channels are the only short end of `shape`; else first in PyTorch and last in NumPy."""
    is_first_short = shape[0] <= _MAX_INFERRED_CHANNELS
    is_last_short = shape[-1] <= _MAX_INFERRED_CHANNELS
    if len(shape) == 2:
        if is_first_short == is_last_short:
            return "HW"
        return "CW" if is_first_short else "WC"
    if is_first_short == is_last_short:
        return "CHW" if container == "tensor" else "HWC"
    return "CHW" if is_first_short else "HWC"
