"""Writing batches of samples in the format that the output path's suffix names."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, count
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pandas as pd

from partita.data.codec import SavedCodec
from partita.data.formats.arrays import ARRAY_SUFFIXES, write_arrays
from partita.data.formats.class_directories import ClassDirectories
from partita.data.formats.image_files import ImageFile, write_image_files
from partita.data.formats.image_header import ImageHeader
from partita.data.formats.table_files import (
    WRITABLE_TABLE_SUFFIXES,
    get_table_suffix,
    write_table,
)
from partita.data.images.latent_codec import LatentCodec
from partita.data.images.pixel_codec import PixelCodec
from partita.data.raw import RawData, concatenate_batches
from partita.data.space import Modality
from partita.data.tables.mixed_codec import AnyTableCodec
from partita.errors import PartitaError
from partita.runtime.files import require_unused_path, write_atomically

# The end of a name such as `guidance-2.5` or `v1.0-final` names no format.
_FORMAT_SUFFIX = re.compile(r"\.\d*[a-z][a-z\d]*", re.IGNORECASE)


def validate_output_path(path: Path, codec: SavedCodec, other_suffixes: Sequence[str] = ()) -> None:
    """Raise unless `path` names a format in which samples of `codec` are written.

    `other_suffixes` are those of any formats that the caller writes itself.
    """
    writer = _WRITERS[codec.space.modality](codec)
    suffixes = (*writer.suffixes, *ARRAY_SUFFIXES, *other_suffixes)
    if path.suffix.lower() not in suffixes and not writer.accepts_path(path):
        raise PartitaError(
            f"--out must end with one of {', '.join(suffixes)}{writer.path_advice}; got {path}."
        )


def write_samples(batches: Iterable[RawData], codec: SavedCodec, path: Path) -> None:
    """Write `batches`, which `codec` decoded, to `path` atomically.

    `path` is validated before the first batch is requested, so a bad one costs no sampling.
    """
    require_unused_path(path)
    validate_output_path(path, codec)
    writer = _WRITERS[codec.space.modality](codec)
    if path.suffix.lower() in ARRAY_SUFFIXES:
        with write_atomically(path) as temporary_path:
            writer.write_array_file(concatenate_batches(batches), temporary_path)
    else:
        writer.write_batches(batches, path)


class _SampleWriter(Protocol):
    """`suffixes` are those of the modality's own formats, and `path_advice` names other paths."""

    suffixes: tuple[str, ...]
    path_advice: str

    def accepts_path(self, path: Path) -> bool:
        """Whether `path` can be written, though it has none of `suffixes`."""

    def write_array_file(self, raw: RawData, path: Path) -> None:
        """Write an .npy or .npz file."""

    def write_batches(self, batches: Iterable[RawData], path: Path) -> None:
        """Write the modality's own format to `path` atomically."""


class _TableWriter:
    suffixes: tuple[str, ...] = WRITABLE_TABLE_SUFFIXES
    path_advice = ""

    def __init__(self, codec: AnyTableCodec) -> None:
        self._schema = codec.schema

    def accepts_path(self, path: Path) -> bool:
        """Text may be compressed."""
        return get_table_suffix(path) in self.suffixes

    def write_array_file(self, raw: RawData, path: Path) -> None:
        table = pd.DataFrame(raw.content)
        for name, dtype in table.dtypes.items():
            if dtype.kind not in "biuf":
                raise PartitaError(
                    f"An array requires numeric columns; got dtype {dtype} in column {name!r}. "
                    f"Write .csv."
                )
        array = table.to_numpy(None if table.dtypes.nunique() == 1 else float)
        if array.dtype == object:  # from nullable dtypes
            array = array.astype(float)
        write_arrays(array, raw.labels, "data", path)

    def write_batches(self, batches: Iterable[RawData], path: Path) -> None:
        batches = iter(batches)
        first_batch = next(batches)
        first_table = self._build_table(first_batch)
        content_columns = pd.DataFrame(first_batch.content).columns
        write_table(
            chain([first_table], map(self._build_table, batches)),
            path,
            first_batch.input_format.file_layout,
            metadata_columns=[
                name
                for name, dtype in first_table.dtypes.items()
                if name not in content_columns
                or name in first_batch.input_format.metadata_columns
                or (name in self._schema.id_names and dtype.kind in "iuf")
            ],
            id_columns=self._list_id_columns(content_columns),
            source_text=first_batch.source_text,
        )

    def _list_id_columns(self, columns: pd.Index) -> list[Any]:
        """Return the schema's ID columns, and any that only a completed table has."""
        modeled_names = set(self._schema.modeled_names)
        return [name for name in columns.tolist() if str(name) not in modeled_names]

    @staticmethod
    def _build_table(batch: RawData) -> pd.DataFrame:
        table = batch.build_table()
        if batch.labels is not None and batch.input_format.label_column is None:
            table.insert(table.shape[1], "label", batch.labels, allow_duplicates=True)
        return table


class _ImageWriter:
    suffixes: tuple[str, ...] = ()
    path_advice = ", or name a directory, which must exist if its name has a suffix"

    def __init__(self, codec: PixelCodec | LatentCodec) -> None:
        self._pixels = codec.pixels

    def accepts_path(self, path: Path) -> bool:
        return path.is_dir() or not _FORMAT_SUFFIX.fullmatch(path.suffix)

    def write_array_file(self, raw: RawData, path: Path) -> None:
        """An .npy file has the training data's layout, and an .npz file is (N, H, W, C)."""
        images = raw.restore_input_format() if path.suffix.lower() == ".npy" else raw.content
        write_arrays(np.asarray(images), raw.labels, "images", path)

    def write_batches(self, batches: Iterable[RawData], path: Path) -> None:
        """Write PNG or TIFF files, with a subdirectory for each class as in the training data."""
        with write_atomically(path) as temporary_path:
            write_image_files(self._iterate_files(batches), temporary_path)

    def _iterate_files(self, batches: Iterable[RawData]) -> Iterator[ImageFile]:
        channel_count, height, width = self._pixels.shape
        header = ImageHeader((width, height), channel_count, self._pixels.dtype)
        directories = ClassDirectories()
        file_indices = count()
        for batch in batches:
            if batch.image_files is not None:
                yield from batch.image_files
                continue
            names = batch.input_format.band_names
            header = header._replace(is_tiff=bool(names), band_names=names if any(names) else ())
            for index, image in enumerate(np.asanyarray(batch.content)):
                name = Path(f"{next(file_indices):06d}")
                if batch.labels is not None:
                    name = directories.get_name(str(batch.labels.flat[index])) / name
                yield ImageFile(name, image, header)


# Each is constructed from a codec of its modality.
_WRITERS: dict[Modality, Callable[[Any], _SampleWriter]] = {
    "table": _TableWriter,
    "image": _ImageWriter,
}
