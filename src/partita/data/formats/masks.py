"""Inpainting masks, from images and arrays in any of the usual conventions."""

from pathlib import Path

import numpy as np

from partita.data.formats.arrays import ARRAY_SUFFIXES, read_arrays
from partita.data.formats.image_files import read_header, read_pixels
from partita.errors import PartitaError, prefix_errors

# Values between these fractions of the maximum are neither black nor white.
_GRAY_RANGE = (0.25, 0.75)
# An opaque area with more colours is a photograph.
_MAX_PAINTED_COLOR_COUNT = 16
_REMEDY = "Make it white where pixels are replaced, and black elsewhere."


def read_mask(path: Path) -> np.ndarray:
    """Return the mask in an image or an array file: true where pixels are replaced."""
    if path.suffix.lower() in ARRAY_SUFFIXES:
        with prefix_errors(path):
            return binarize_mask(read_arrays(path)[0])
    header = read_header(path)
    pixels = np.asarray(read_pixels(path, header))
    colors = pixels[..., : header.color_count]
    with prefix_errors(path):
        if header.has_alpha and np.ptp(pixels[..., -1]):
            return _select_by_alpha(colors, pixels[..., -1])
        mask = binarize_mask(colors.max(2))
        if mask.all() and np.ptp(colors, (0, 1)).any():
            raise PartitaError(f"`mask` is ambiguous: it has colours and no black. {_REMEDY}")
        return mask


def binarize_mask(values: np.ndarray) -> np.ndarray:
    """Return where `values`, (H, W) or (N, H, W), exceed half of their maximum.

    Soft edges and compression noise are allowed. An empty mask or a grey area is an error.
    """
    if values.dtype.kind not in "biuf" or values.ndim not in (2, 3) or not values.size:
        raise PartitaError(
            f"`mask` must hold real numbers, as (H, W) or (N, H, W); got dtype {values.dtype} and "
            f"shape {values.shape}."
        )
    low, high = float(values.min()), float(values.max())
    if low == high == 0:
        raise PartitaError(f"`mask` is empty: every value is 0. {_REMEDY}")
    dark_limit, light_limit = (fraction * high for fraction in _GRAY_RANGE)
    is_gray = (values > dark_limit) & (values < light_limit)
    # A soft edge has no square of 2 × 2 equal values.
    corner = values[..., 1:, 1:]
    is_flat = (corner == values[..., :-1, 1:]) & (corner == values[..., 1:, :-1])
    is_flat &= corner == values[..., :-1, :-1]
    has_gray_area = (is_flat & is_gray[..., 1:, 1:]).any()
    light_count, dark_count = (values >= light_limit).sum(), (values <= dark_limit).sum()
    has_gray_area |= is_gray.sum() > max(light_count, dark_count)
    is_white = low == high and high in (1, 255, 65535)
    if has_gray_area or not (is_white or 0 <= low <= dark_limit < np.inf):
        raise PartitaError(
            f"`mask` is ambiguous: it must have two levels, of which one is 0; got "
            f"{len(np.unique(values))} in [{low:g}, {high:g}]. {_REMEDY}"
        )
    return values > high / 2


def _select_by_alpha(colors: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Select strokes on a transparent layer, or a hole in a photograph or in black."""
    is_opaque = binarize_mask(alpha)
    opaque_colors = np.unique(colors[is_opaque], axis=0)
    if len(opaque_colors) == 1 and is_opaque.mean() <= 0.5:
        return is_opaque
    if len(opaque_colors) > _MAX_PAINTED_COLOR_COUNT or not opaque_colors.any():
        return ~is_opaque
    raise PartitaError(
        f"`mask` is ambiguous: {is_opaque.mean():.0%} of it is opaque, in {len(opaque_colors)} "
        f"colours, so either that or the transparent area may be meant. {_REMEDY}"
    )
