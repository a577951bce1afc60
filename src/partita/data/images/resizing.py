"""Resizing that preserves label maps, sums and no-data, and cutting scenes into tiles."""

from itertools import product

import numpy as np
from PIL import Image, ImageOps

from partita.data.images.bands import BandStructure
from partita.data.images.nodata import attach_mask
from partita.errors import PartitaError

# The rows and the columns of a part of an image.
type Window = tuple[slice, slice]

# A resized value is no-data if valid values have less than this share of its weights.
_MIN_VALID_WEIGHT = 0.5


def resize_image(image: np.ndarray, size: tuple[int, int], structure: BandStructure) -> np.ndarray:
    """Stretch `image`, (H, W, C), to `size`, (width, height).

    Label maps take the nearest pixel. Other bands take a weighted mean of the valid pixels, which
    stays within their range and keeps their sum.
    """
    if image.shape[1::-1] == size:
        return image
    values = np.empty((*size[::-1], image.shape[2]))
    is_nodata = np.zeros(values.shape, bool)
    for band in range(image.shape[2]):
        plane, is_label = image[..., band], band in structure.label_bands
        values[..., band] = resample_plane(np.ma.filled(plane, 0), size, is_label)
        if np.ma.is_masked(plane):
            weights = resample_plane(~np.ma.getmaskarray(plane), size, is_label)
            values[..., band] /= np.maximum(weights, _MIN_VALID_WEIGHT)
            is_nodata[..., band] = weights < _MIN_VALID_WEIGHT
    if image.dtype.kind != "f":
        values = structure.round_values(values)
    return attach_mask(values.astype(image.dtype), is_nodata)


def resample_plane(
    plane: np.ndarray, size: tuple[int, int], is_nearest: bool = False
) -> np.ndarray:
    """Stretch `plane`, (H, W), to `size`, (width, height), in float64."""
    import torch
    from torch.nn.functional import interpolate

    tensor = torch.from_numpy(plane.astype(float, order="C"))[None, None]
    mode = "nearest-exact" if is_nearest else "bilinear"
    return interpolate(tensor, size[::-1], mode=mode, antialias=not is_nearest)[0, 0].numpy()


def resize_and_crop(
    image: np.ndarray, size: tuple[int, int], structure: BandStructure, is_photograph: bool
) -> np.ndarray:
    """Scale `image`, (H, W, C), to cover `size`, (width, height), and crop it about the centre.

    With `is_photograph`, 8-bit images get Pillow's sharper filter, which weights colour by alpha.
    """
    height, width = image.shape[:2]
    scale = min(width / size[0], height / size[1])
    crop_width, crop_height = (max(1, round(side * scale)) for side in size)
    top, left = (height - crop_height) // 2, (width - crop_width) // 2
    cropped = image[top : top + crop_height, left : left + crop_width]
    is_plain = structure.constant_sum is None and not np.ma.is_masked(image)
    if not (is_photograph and is_plain and image.dtype == np.uint8):
        return resize_image(cropped, size, structure)

    picture = Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)
    resized = np.atleast_3d(np.array(ImageOps.fit(picture, size, Image.Resampling.LANCZOS)))
    for band in structure.label_bands:
        resized[..., band] = resample_plane(cropped[..., band], size, is_nearest=True)
    return resized


def list_tiles(size: tuple[int, int], side: int) -> list[Window]:
    """Cover an image of `size`, (width, height). The last row and column may overlap others."""
    width, height = size
    if side > min(size):
        raise PartitaError(
            f"`tile` must be at most the shorter side of each image; got {side} for an image that "
            f"is {width} wide and {height} high."
        )
    tops, lefts = ([*range(0, length - side, side), length - side] for length in (height, width))
    return [
        (slice(top, top + side), slice(left, left + side)) for top, left in product(tops, lefts)
    ]
