"""Other libraries' containers: polars and Arrow tables, sparse arrays, PIL images and datasets."""

import reprlib
import sys
from collections.abc import Sequence, Sized
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from msgspec.structs import replace
from PIL import Image
from scipy import sparse

from partita.data.formats.limits import validate_table_size
from partita.data.images.inputs import stack_pil_images
from partita.data.libraries import Library
from partita.errors import PartitaError
from partita.runtime.arguments import (
    convert_to_pandas,
    is_arrow_table,
    is_tensor,
    move_ids_to_column,
)
from partita.settings import Settings

type ContainerKind = Literal["frame", "rows", "image array", "pictures"]


class ConvertedInput(NamedTuple):
    """`data` as a DataFrame, an array, a tensor or paths, and the `settings` that read it.

    Attributes:
        library: The container in which samples are returned.
        labels: A dataset's own, (N,).
        notes: Messages for the user.
    """

    data: Any
    settings: Settings
    library: Library | None = None
    labels: np.ndarray | None = None
    notes: Sequence[str] = ()


def classify_container(data: Any) -> ContainerKind | None:
    """Return what `data` holds, if it is one of these containers, without converting it."""
    if is_arrow_table(data):
        return "frame"
    if sparse.issparse(data):
        return "rows"
    if _is_dataset(data):
        sample, _ = _split_item(data[0])
        if isinstance(sample, Image.Image):
            return "pictures"
        return "image array" if sample.ndim > 1 else "rows"
    return "pictures" if _is_pil_sequence(data) else None


def detect_library(data: object) -> Library | None:
    """Return the container to which samples of `data` are converted, if there is one."""
    if is_arrow_table(data):
        return "pyarrow" if isinstance(data, pa.Table) else "polars"
    if sparse.issparse(data):
        return "csr_matrix" if isinstance(data, sparse.spmatrix) else "csr_array"
    return None


def convert_input(data: Any, settings: Settings) -> ConvertedInput:
    """Convert any of these containers, and pass other `data` through."""
    library = detect_library(data)
    if is_arrow_table(data):
        return ConvertedInput(convert_to_pandas(data), settings, library)
    if isinstance(data, pd.DataFrame) and isinstance(settings.metadata, list):
        return ConvertedInput(move_ids_to_column(data), settings)
    if sparse.issparse(data):
        validate_table_size(data.shape[0], data.shape[-1])
        return ConvertedInput(data.toarray(), settings, library)

    labels = None
    if _is_dataset(data):
        data, labels = _read_dataset(data)
    if _is_pil_sequence(data):
        images, notes = stack_pil_images(data, settings)
        return ConvertedInput(images, replace(settings, layout="HWC"), None, labels, notes)
    return ConvertedInput(data, settings, None, labels)


def _is_dataset(data: object) -> bool:
    """Whether `data` is a non-empty map-style dataset. An iterable one may never end."""
    if (module := sys.modules.get("torch.utils.data")) is None:
        return False
    is_map_style = isinstance(data, module.Dataset) and not isinstance(data, module.IterableDataset)
    return is_map_style and isinstance(data, Sized) and len(data) > 0


def _is_pil_sequence(data: object) -> bool:
    return (
        isinstance(data, list | tuple)
        and len(data) > 0
        and all(isinstance(item, Image.Image) for item in data)
    )


def _is_array(data: object) -> bool:
    return isinstance(data, np.ndarray) or is_tensor(data)


def _split_item(item: Any) -> tuple[Any, Any]:
    """Return a dataset item's sample, and its label or `None`."""
    fields = item if isinstance(item, tuple | list) else (item,)
    if len(fields) not in (1, 2) or not (
        _is_array(fields[0]) or isinstance(fields[0], Image.Image)
    ):
        raise PartitaError(
            f"Each item of the Dataset `data` must be a tensor, an array or a PIL image, or a "
            f"pair of one and its label; got {reprlib.repr(item)}."
        )
    label: Any = fields[1] if len(fields) == 2 else None
    return fields[0], label.tolist() if _is_array(label) else label


def _read_dataset(dataset: Any) -> tuple[Any, np.ndarray | None]:
    samples, labels = zip(*(_split_item(dataset[i]) for i in range(len(dataset))), strict=True)
    label_array = None if all(label is None for label in labels) else np.array(labels)
    if _is_pil_sequence(samples):
        return samples, label_array
    formats = {(type(sample).__name__, tuple(np.shape(sample))) for sample in samples}
    if len(formats) > 1:
        raise PartitaError(
            f"The samples of the Dataset `data` must have one type and shape; "
            f"got {reprlib.repr(sorted(formats))}."
        )
    library = sys.modules["torch"] if is_tensor(samples[0]) else np
    return library.stack(samples), label_array
