"""Samples and labels in their original units, and the format in which the user passed them."""

import os
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa

from partita.data.column_index import ColumnIndex
from partita.data.columns.category import Category
from partita.data.formats.image_files import ImageFile
from partita.data.formats.image_header import validate_band_order
from partita.data.formats.layout import FileLayout, SourceText, TextStyle
from partita.data.images.nodata import concatenate_images
from partita.data.libraries import Library, convert_samples
from partita.data.space import Modality
from partita.errors import PartitaError
from partita.settings import Layout, Record

if TYPE_CHECKING:
    from torch import Tensor

type PathLike = str | os.PathLike[str]
# `Any` stands for the containers in `containers.py`.
type Data = PathLike | Sequence[PathLike] | pd.DataFrame | np.ndarray | Tensor | Any
type Samples = pd.DataFrame | np.ndarray | Tensor
type _Properties = Iterator[tuple[str, object]]

# The class of a table's rows that have no label.
UNLABELED = ""

# Files that differ in these are concatenated, and samples follow the first.
_VARYING_LAYOUT_FIELDS = ("text_style", "arrow_schema", "variables")

_abbreviate = reprlib.Repr(maxstring=80).repr


class InputFormat(Record, frozen=True):
    """The format of the training data, in which samples are returned.

    Attributes:
        container: A DataFrame, a NumPy array or a tensor.
        layout: The order of the axes of one image.
        library: The container of another library, to which that one is converted.
        band_names: One for each band, possibly empty, if samples are written as TIFF files.
        label_column: The name and index of a table's label column.
        file_layout: The structure of a table's file.
        label_type: The dtype of a label column that is not plain text, with its categories.
        column_index: The column index of a DataFrame, if it is more than the names.
        metadata_columns: The modelled columns that were joined from sample metadata.
    """

    container: Literal["frame", "array", "tensor"]
    layout: Layout | None = None
    label_column: tuple[str, int] | None = None
    file_layout: FileLayout = msgspec.field(default=FileLayout(), name="style")
    band_names: tuple[str, ...] = ()
    label_type: Category | None = None
    column_index: ColumnIndex | None = None
    metadata_columns: tuple[str, ...] = ()
    library: Library | None = None


@dataclass(frozen=True)
class RawData:
    """Samples before encoding, or after decoding.

    Attributes:
        content: A table with N rows and no label column, or images, (N, H, W, C), in which any
            no-data is masked.
        labels: Each sample's class name, (N,).
        notes: Messages for the user on how the input was interpreted.
        source: The path of the file, for error messages.
        sample_metadata: Further columns for the N rows, which are not modelled.
        image_files: Completed images, with the names and the sizes of their input files.
        source_text: The text of a file that is being completed.
    """

    content: pd.DataFrame | np.ndarray
    input_format: InputFormat
    labels: np.ndarray | None = None
    notes: list[str] = field(default_factory=list)
    source: str | None = None
    sample_metadata: pd.DataFrame | None = None
    image_files: list[ImageFile] | None = None
    source_text: SourceText | None = None

    def __len__(self) -> int:
        return len(self.content)

    @property
    def modality(self) -> Modality:
        return "table" if isinstance(self.content, pd.DataFrame) else "image"

    def restore_input_format(self) -> Samples:
        """Return the samples as the user passed the data."""
        return convert_samples(self.restore_layout(), self.input_format.library)

    def restore_layout(self) -> Samples:
        """Return the samples with the container, layout and label column of `input_format`."""
        input_format = self.input_format
        if input_format.container == "frame":
            table = self.build_table()
            if input_format.column_index is not None:
                table.columns = input_format.column_index.build_index(table.columns)
            return table
        array = np.asanyarray(self.content)
        if (layout := input_format.layout) is not None:  # the axes that it lacks have length 1
            axes = [0, *map("NHWC".index, layout)]
            shape = [array.shape[axis] for axis in axes]
            array = array.transpose(*axes, *set(range(4)) - set(axes)).reshape(shape)
        array = np.require(array, requirements=["C", "W"])
        if input_format.container == "array":
            return array
        import torch

        return torch.from_numpy(array)

    def build_table(self) -> pd.DataFrame:
        """Return the rows with their metadata and their label column, under plain names."""
        table = pd.concat([pd.DataFrame(self.content), self.sample_metadata], axis=1)
        if self.input_format.label_column is not None:
            name, index = self.input_format.label_column
            labels = pd.Series(self.labels)
            labels = labels.mask(labels == UNLABELED)
            if (label_type := self.input_format.label_type) is not None:
                labels = pd.Series(label_type.convert_cells(labels))
            table.insert(index, name, labels)
        return table

    def reset_text_style(self) -> RawData:
        """Return a copy that is written as plain text, whatever the style of the input was."""
        layout = msgspec.structs.replace(self.input_format.file_layout, text_style=TextStyle())
        input_format = msgspec.structs.replace(self.input_format, file_layout=layout)
        return replace(self, input_format=input_format, source_text=None)


def _list_table_properties(table: pd.DataFrame) -> _Properties:
    yield "column count", table.shape[1]
    for name in table.columns.tolist():
        yield "the column", name


def _list_image_properties(images: np.ndarray) -> _Properties:
    yield "image shape", images.shape[1:]
    yield "dtype", str(images.dtype)


class _Concatenator(NamedTuple):
    """`list_properties` yields the names and values that must be equal in all the contents."""

    list_properties: Callable[[Any], _Properties]
    concatenate: Callable[[list[Any]], Any]


_CONCATENATORS: dict[Modality, _Concatenator] = {
    "table": _Concatenator(_list_table_properties, partial(pd.concat, ignore_index=True)),
    "image": _Concatenator(_list_image_properties, concatenate_images),
}


def concatenate_batches(batches: Iterable[RawData]) -> RawData:
    """Concatenate one or more `batches`, which must have the same structure and input format."""
    batches = list(batches)
    first = batches[0]
    if len(batches) == 1:
        return first
    _validate_same_structure(batches)
    labels = [batch.labels for batch in batches if batch.labels is not None]
    metadata = [batch.sample_metadata for batch in batches if batch.sample_metadata is not None]
    has_metadata = len(metadata) == len(batches)
    return RawData(
        _CONCATENATORS[first.modality].concatenate([batch.content for batch in batches]),
        first.input_format,
        labels=np.concatenate(labels) if labels else None,
        notes=[note for batch in batches for note in batch.notes],
        sample_metadata=pd.concat(metadata, ignore_index=True) if has_metadata else None,
        source_text=_concatenate_source_text(batches),
    )


def _concatenate_source_text(batches: list[RawData]) -> SourceText | None:
    """Return None unless the cells of all the files can be written in one, as they are."""
    layouts = [batch.input_format.file_layout for batch in batches]
    sources = [batch.source_text for batch in batches if batch.source_text is not None]
    decimal_marks = {layout.text_style.decimal_mark for layout in layouts}
    if len(sources) < len(batches) or layouts[0].is_transposed or len(decimal_marks) > 1:
        return None
    return replace(
        sources[0],
        cells=pa.concat_tables(source.cells for source in sources),
        stripped_cells=pa.concat_tables(source.stripped_cells for source in sources),
        footer="",
    )


def _validate_same_structure(batches: list[RawData]) -> None:
    first, *others = batches
    validate_band_order({batch.input_format.band_names: batch.source for batch in batches})
    expected_properties = list(_list_properties(first))
    for position, batch in enumerate(others, 2):
        pairs = zip(_list_properties(batch), expected_properties, strict=True)
        for (name, value), (_, expected) in pairs:
            if value != expected:
                source = batch.source or f"Input {position}"
                raise PartitaError(
                    f"{source} has {name} {_abbreviate(value)}; expected "
                    f"{_abbreviate(expected)}, as in {first.source or 'input 1'}."
                )


def _list_properties(batch: RawData) -> _Properties:
    input_format = batch.input_format
    yield "modality", batch.modality
    yield from _CONCATENATORS[batch.modality].list_properties(batch.content)
    yield "labels", "absent" if batch.labels is None else "present"
    yield "container", input_format.container
    yield "layout", input_format.layout
    layout = input_format.file_layout
    for name, value in msgspec.structs.asdict(layout).items():
        if name not in _VARYING_LAYOUT_FIELDS:
            yield f"`{name}`", value
    if isinstance(batch.content, pd.DataFrame):
        for name in batch.content.columns:
            yield f"for {name!r} the unit", layout.text_style.get_spelling(name).number.unit
