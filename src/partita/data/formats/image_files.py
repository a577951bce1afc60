"""Single image files of any format, and conversion between the formats of pictures."""

import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from partita.data.formats.bitmaps import (
    is_png_compatible,
    read_bitmap,
    read_bitmap_header,
    write_png,
)
from partita.data.formats.image_header import ImageHeader
from partita.data.formats.tiff import read_tiff, read_tiff_header, write_tiff
from partita.errors import PartitaError, prefix_errors

TIFF_SUFFIXES = (".tif", ".tiff")
IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".avif", ".webp", ".bmp", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", *TIFF_SUFFIXES),
)

_TIFF_BYTE_ORDERS = (b"II", b"MM")
# ITU-R BT.601, as in Pillow.
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)
# A corrupt tag can make tifffile raise almost any type.
_DECODE_ERRORS = (
    *(OSError, SyntaxError, ValueError, RuntimeError, LookupError, MemoryError),
    *(TypeError, ArithmeticError, AssertionError, struct.error, Image.DecompressionBombError),
)


class ImageFile(NamedTuple):
    """`pixels`, (H, W, C), and the relative path and the header with which they are written."""

    name: Path
    pixels: np.ndarray
    header: ImageHeader


def read_header(path: Path) -> ImageHeader:
    with _report_errors(path):
        with path.open("rb") as file:
            is_tiff = file.read(2) in _TIFF_BYTE_ORDERS
        return (read_tiff_header(path) if is_tiff else None) or read_bitmap_header(path)


def read_pixels(path: Path, header: ImageHeader) -> np.ndarray:
    """Decode the file whose header is `header` to (H, W, C). No-data values may be masked."""
    with _report_errors(path):
        return read_tiff(path, header) if header.is_tiff else read_bitmap(path, header)


def write_image_files(files: Iterable[ImageFile], directory: Path) -> None:
    """Write `files` without loss: as TIFF if the name says so or PNG cannot hold them, else PNG."""
    for name, pixels, header in files:
        was_tiff = header.is_tiff or name.suffix.lower() in TIFF_SUFFIXES
        is_png = not was_tiff and is_png_compatible(pixels.dtype.name, pixels.shape[2])
        suffixes = (".png",) if is_png else TIFF_SUFFIXES
        path = directory / name
        if path.suffix.lower() not in suffixes:
            path = path.with_name(path.name + suffixes[0])
        # Two input directories can have files of the same name.
        alternatives = (path.with_stem(f"{path.stem}-{index}") for index in count(2))
        unused_path = next(other for other in chain([path], alternatives) if not other.exists())
        unused_path.parent.mkdir(parents=True, exist_ok=True)
        if is_png:
            write_png(np.asarray(pixels), unused_path)
        else:
            write_tiff(pixels, header, unused_path)


def convert_picture(pixels: np.ndarray, source: ImageHeader, target: ImageHeader) -> np.ndarray:
    """Convert `pixels`, (H, W, C), to the channels and the dtype of `target`.

    If `target` has no alpha, transparent pixels are composited over white.
    """
    if (source.channel_count, source.dtype) == (target.channel_count, target.dtype):
        return pixels
    white = np.iinfo(target.dtype).max
    values = np.asarray(pixels, np.float32) * (white / np.iinfo(source.dtype).max)
    colors = values[..., : source.color_count]
    alpha = values[..., -1:] if source.has_alpha else np.full_like(values[..., :1], white)
    if source.has_color and not target.has_color:
        colors = (colors @ _LUMA_WEIGHTS)[..., None]
    channels = [colors] * (3 if target.has_color and not source.has_color else 1)
    if target.has_alpha:
        values = np.dstack([*channels, alpha])
    else:
        values = white + (np.dstack(channels) - white) * alpha / white
    converted = values.round().astype(target.dtype)
    if np.ma.is_masked(pixels):
        is_nodata = np.ma.getmaskarray(pixels).any(2, keepdims=True)
        return np.ma.MaskedArray(converted, is_nodata.repeat(target.channel_count, 2))
    return converted


@contextmanager
def _report_errors(path: Path) -> Iterator[None]:
    with prefix_errors(path):
        try:
            yield
        except PartitaError:
            raise
        except _DECODE_ERRORS as error:
            raise PartitaError(f"Cannot decode the file ({error}). Repair or remove it.") from None
