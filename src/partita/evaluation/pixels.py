"""Images of any dtype and channel count as RGB in [0, 1], for display."""

import math
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from partita.data.formats.bitmaps import write_png
from partita.runtime.files import write_atomically

# uint8 images with a lower maximum, such as digits in [0, 16], use a scale of their own.
_MIN_FULL_RANGE_MAXIMUM = 64


def infer_display_range(images: np.ndarray) -> tuple[float, float]:
    """Return the values that are shown as black and as white."""
    low, high = float(np.nanmin(images)), float(np.nanmax(images))
    if images.dtype == np.uint8 and high >= _MIN_FULL_RANGE_MAXIMUM:
        return 0, 255
    return low, high


def infer_band_ranges(images: np.ndarray) -> np.ndarray:
    """Return black and white for each band, (2, C). Only 8-bit RGB has one range for all."""
    channel_count = images.shape[3]
    is_rgb = images.dtype == np.uint8 and channel_count == 3
    bands = [images] if is_rgb else np.moveaxis(images, 3, 0)
    return np.broadcast_to(
        np.transpose([infer_display_range(band) for band in bands]), (2, channel_count)
    )


def scale_to_unit_interval(images: np.ndarray, display_range: ArrayLike) -> np.ndarray:
    """Map `display_range`, (2,) or (2, C), linearly to [0, 1] in float32, and clip the rest."""
    # float32 would not resolve the variation of float64 values with a large offset.
    dtype = np.result_type(images.dtype, np.float32)
    black, white = np.asarray(display_range, dtype)
    scaled = (images.astype(dtype) - black) / np.where(white > black, white - black, 1)
    return np.nan_to_num(scaled.clip(0, 1)).astype(np.float32)


def convert_to_rgb(images: np.ndarray, display_range: tuple[float, float]) -> np.ndarray:
    """From (N, H, W, C) to (N, H, W, 3) in [0, 1].

    Alpha is dropped. Of more than four bands, the last, the middle and the first are used.
    """
    channel_count = images.shape[3]
    if channel_count <= 2:
        channels = [0, 0, 0]
    elif channel_count <= 4:
        channels = [0, 1, 2]
    else:
        channels = [-1, channel_count // 2, 0]
    return scale_to_unit_interval(images[..., channels], display_range)


def tile_images(rgb: np.ndarray, column_count: int) -> np.ndarray:
    """Arrange (N, H, W, 3) images in one (H′, W′, 3) grid, with white borders of one pixel."""
    padding = ((0, -len(rgb) % column_count), (0, 1), (0, 1), (0, 0))
    padded = np.pad(rgb, padding, constant_values=1)
    grid = padded.reshape(-1, column_count, *padded.shape[1:]).swapaxes(1, 2)
    return grid.reshape(-1, column_count * padded.shape[2], 3)


def save_contact_sheet(images: np.ndarray, path: Path) -> None:
    """Write (N, H, W, C) images to one PNG file, in a square grid and without resampling."""
    rgb = convert_to_rgb(images, infer_display_range(images))
    grid = tile_images(rgb, math.ceil(math.sqrt(len(images))))
    with write_atomically(path) as temporary_path:
        write_png((255 * grid).round().astype(np.uint8), temporary_path)
