"""Image files and arrays as `RawData` of one size, by resizing them or cutting them into tiles."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from partita.data.formats.image_directories import ImageDirectory, ImageList
from partita.data.formats.limits import validate_image_size
from partita.data.images.allocation import allocate_images
from partita.data.images.bands import BandStructure, sample_rows, select_sample_indices
from partita.data.images.nodata import mask_nan
from partita.data.images.resizing import list_tiles, resize_and_crop
from partita.data.raw import InputFormat, RawData
from partita.errors import PartitaError, prefix_errors
from partita.runtime.threads import map_in_threads
from partita.settings import Settings

_DEFAULT_MAX_SIDE = 256
_MIN_MEAN_CLASS_SIZE = 2


def read_image_files(path: Path, settings: Settings) -> RawData:
    """Read a directory of images, whose immediate subdirectories are the labels, or one file."""
    directory = ImageDirectory(path)
    header, notes = directory.common_header, directory.notes
    labels: np.ndarray | None = np.array(directory.labels)
    class_count = len(set(directory.labels) - {None})
    # One scene gives a class many samples.
    min_class_size = _MIN_MEAN_CLASS_SIZE if settings.tile is None else 1
    if None in directory.labels or len(directory) < min_class_size * class_count:
        labels = None
        if class_count:
            notes.append("subdirectories are not labels: an image is in none, or most have 1 image")

    has_bands = header.is_tiff and (header.channel_count not in (1, 3) or not header.is_picture)
    band_names = header.band_names or (("",) * header.channel_count if has_bands else ())
    input_format = InputFormat("array", "HWC", band_names=band_names)
    if settings.tile is None:
        return RawData(_read_resized(directory, settings), input_format, labels, notes, str(path))

    windows = []
    for file_path, file_header in zip(directory.paths, directory.headers, strict=True):
        with prefix_errors(file_path):
            windows.append(list_tiles(file_header.size, settings.tile))

    def read_tiles(index: int) -> list[np.ndarray]:
        image = read_masked_image(directory, index)
        return [image[window] for window in windows[index]]

    counts = list(map(len, windows))
    shape = (settings.tile, settings.tile, header.channel_count)
    tiles = _stack_images(read_tiles, counts, shape, header.dtype)
    return _collect_tiles(RawData(tiles, input_format, labels, notes, str(path)), counts)


def stack_pil_images(
    images: Sequence[Image.Image], settings: Settings
) -> tuple[np.ndarray, list[str]]:
    """Return `images` as (N, H, W, C), resized unless they will be cut into tiles; and notes."""
    image_list = ImageList(images)
    if settings.tile is None:
        return _read_resized(image_list, settings), image_list.notes
    if len(sizes := {header.size for header in image_list.headers}) > 1:
        raise PartitaError(f"`tile` requires PIL images of one size; got {len(sizes)} sizes.")
    return np.stack(map_in_threads(image_list.read_image, len(images))), image_list.notes


def read_masked_image(directory: ImageDirectory, index: int) -> np.ndarray:
    """Return an image at its own size, (H, W, C), with all no-data masked."""
    image = directory.read_image(index)
    with prefix_errors(directory.paths[index]):
        return mask_nan(image)


def cut_tiles(raw: RawData, side: int | None) -> RawData:
    """Cut the images of `raw` into tiles of `side` pixels, if that is given."""
    images = raw.content
    if side is None or not isinstance(images, np.ndarray) or images.shape[1:3] == (side, side):
        return raw
    windows = list_tiles((images.shape[2], images.shape[1]), side)
    counts = [len(windows)] * len(images)
    tiles = _stack_images(
        lambda index: (images[index][window] for window in windows),
        counts,
        (side, side, images.shape[3]),
        images.dtype.name,
    )
    return _collect_tiles(replace(raw, content=tiles), counts)


def _collect_tiles(raw: RawData, counts: list[int]) -> RawData:
    """Repeat the label of each image for its `counts` tiles, and drop the tiles without data."""
    tiles = raw.content
    assert isinstance(tiles, np.ndarray)
    labels = None if raw.labels is None else raw.labels.repeat(counts)
    notes = [*raw.notes, f"cut {len(counts):,} images into {len(tiles):,} tiles"]
    if np.ma.is_masked(tiles):
        has_data = ~np.ma.getmaskarray(tiles).all((1, 2, 3))
        if not has_data.any():
            raise PartitaError("The images must have a valid value; got only no-data.")
        if not has_data.all():
            notes.append(f"skipped {(~has_data).sum():,} tiles that hold only no-data")
            tiles, labels = tiles[has_data], None if labels is None else labels[has_data]
    return replace(raw, content=tiles, labels=labels, notes=notes)


def _read_resized(directory: ImageDirectory, settings: Settings) -> np.ndarray:
    header = directory.common_header
    width, height = header.size
    if settings.square:
        width = height = min(width, height)
    scale = min(1, (settings.size or _DEFAULT_MAX_SIDE) / max(width, height))
    size = max(1, round(width * scale)), max(1, round(height * scale))
    if resized_count := sum(other.size != size for other in directory.headers):
        directory.notes.append(f"resized {resized_count} images to {size[0]}×{size[1]}")
    structure = _detect_structure(directory) if resized_count else BandStructure()
    # The fourth band of a TIFF is often near-infrared, even if its tag says alpha.
    is_photograph = header.is_picture and not (header.is_tiff and header.has_alpha)

    def read_resized(index: int) -> list[np.ndarray]:
        image = read_masked_image(directory, index)
        if image.shape[1::-1] == size:
            return [image]
        return [resize_and_crop(image, size, structure, is_photograph)]

    shape = (size[1], size[0], header.channel_count)
    return _stack_images(read_resized, [1] * len(directory), shape, header.dtype)


def _detect_structure(directory: ImageDirectory) -> BandStructure:
    indices = select_sample_indices(len(directory))

    def read_strip(position: int) -> np.ndarray:
        return sample_rows(read_masked_image(directory, indices[position]), len(indices))

    return BandStructure.detect_in_strips(map_in_threads(read_strip, len(indices)))


def _stack_images(
    read_images: Callable[[int], Iterable[np.ndarray]],
    counts: list[int],
    shape: tuple[int, ...],
    dtype: str,
) -> np.ndarray:
    """Stack the `counts[i]` images of `shape` that each `read_images(i)` returns."""
    starts = np.cumsum([0, *counts]).tolist()
    validate_image_size(starts[-1], shape)
    images = allocate_images((starts[-1], *shape), dtype)
    is_nodata = allocate_images(images.shape, bool)  # its pages cost nothing until they are written

    def store_images(index: int) -> bool:
        has_nodata = False
        for position, image in enumerate(read_images(index), starts[index]):
            images[position] = image
            if np.ma.is_masked(image):
                is_nodata[position] = np.ma.getmask(image)
                has_nodata = True
        return has_nodata

    has_nodata = any(map_in_threads(store_images, len(counts)))
    return np.ma.MaskedArray(images, is_nodata) if has_nodata else images
