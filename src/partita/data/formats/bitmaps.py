"""The image files that Pillow opens, at their full bit depth, upright and in sRGB."""

import io
import math
from functools import lru_cache
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps

from partita.data.formats.image_header import (
    TRANSPOSING_ORIENTATIONS,
    ImageHeader,
    apply_orientation,
)
from partita.errors import PartitaError

_UINT8_MAX = 255
_UINT16_MAX = 65535
_MAX_PNG_CHANNELS = {"uint8": 4, "uint16": 4, "bool": 1}
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
# The further frames of a camera's JPEG (MPO) or a TIFF picture are previews and auxiliary maps.
_STILL_FORMATS = ("MPO", "TIFF")


def read_bitmap_header(path: Path) -> ImageHeader:
    with Image.open(path) as image:
        return describe_bitmap(image)


def describe_bitmap(image: Image.Image) -> ImageHeader:
    if image.mode == "F":
        raise PartitaError("Floating-point pixels require a TIFF or .npy file. Convert it.")
    if image.format not in _STILL_FORMATS and getattr(image, "is_animated", False):
        raise PartitaError(
            f"An image must have 1 frame; got an animation of {getattr(image, 'n_frames', 0)}. "
            f"Save each frame as a file, or remove it."
        )
    # Loading the palette or the EXIF data can discard the tiles, which these two read.
    dtype = "uint16" if _is_16_bit(image) else "uint8"
    has_color = not _get_raw_mode(image).startswith(("1", "L", "I"))
    if image.mode == "P":
        palette = np.reshape(image.getpalette() or [], (-1, 3))
        has_color = bool(np.ptp(palette, axis=1).any())
    width, height = image.size
    # Pillow has already applied the orientation to the size of a TIFF.
    if image.format != "TIFF" and _get_orientation(image) in TRANSPOSING_ORIENTATIONS:
        width, height = height, width
    has_alpha = image.has_transparency_data
    channel_count = (3 if has_color else 1) + has_alpha
    return ImageHeader((width, height), channel_count, dtype, has_alpha, is_picture=True)


def read_bitmap(path: Path, header: ImageHeader) -> np.ndarray:
    """Return the pixels, (H, W, C), of the file whose header is `header`."""
    with Image.open(path) as image:
        return decode_bitmap(image, header, path)


def decode_bitmap(image: Image.Image, header: ImageHeader, path: Path) -> np.ndarray:
    """`path` is read only if `image` was opened from a 16-bit file."""
    if header.dtype == "uint16":
        values = np.atleast_3d(_decode_16_bit_values(image, path)).astype(np.uint16)
        return apply_orientation(values, _get_orientation(image))
    upright = ImageOps.exif_transpose(image)
    mode = _MODES[header.channel_count]
    if header.has_color and (profile := image.info.get("icc_profile")):
        source_mode = "CMYK" if upright.mode == "CMYK" else mode
        if transform := _build_srgb_transform(profile, source_mode, mode):
            upright = transform.apply(upright.convert(source_mode))
    return np.atleast_3d(np.asarray(upright.convert(mode)))


def is_png_compatible(dtype: str, channel_count: int) -> bool:
    return channel_count <= _MAX_PNG_CHANNELS.get(dtype, 0)


def write_png(image: np.ndarray, path: Path) -> None:
    """Write an (H, W, C) image for which `is_png_compatible` holds."""
    if image.shape[2] == 1:
        image = image[..., 0]
    if image.dtype == np.uint16:
        path.write_bytes(imagecodecs.png_encode(np.ascontiguousarray(image)))
    else:
        Image.fromarray(image).save(path)


@lru_cache
def _build_srgb_transform(
    profile: bytes, source_mode: str, mode: str
) -> ImageCms.ImageCmsTransform | None:
    """Return `None` for a corrupt profile or one of another colour space, which viewers ignore."""
    try:
        srgb = ImageCms.createProfile("sRGB")
        return ImageCms.buildTransform(io.BytesIO(profile), srgb, source_mode, mode)
    except ImageCms.PyCMSError:
        return None


def _get_raw_mode(image: Image.Image) -> str:
    """Return the mode that a PNG file stores, such as `LA;16B`, which Pillow decodes as `RGBA`."""
    tiles = getattr(image, "tile", None)
    if image.format == "PNG" and tiles:
        return str(np.ravel(tiles[0].args)[0])  # `args` is a tuple if the file is interlaced
    return image.mode


def _is_16_bit(image: Image.Image) -> bool:
    return (
        image.mode.startswith("I")
        or ";16" in _get_raw_mode(image)
        or _get_ppm_max_value(image) > _UINT8_MAX
    )


def _get_ppm_max_value(image: Image.Image) -> int:
    """Return the `maxval` of a binary colour PPM file, or 255 for any other file."""
    tiles = getattr(image, "tile", None)
    if tiles and tiles[0].codec_name == "ppm" and image.mode == "RGB":
        return tiles[0].args[1]
    return _UINT8_MAX


def _get_orientation(image: Image.Image) -> int:
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def _decode_16_bit_values(image: Any, path: Path) -> np.ndarray:
    """Pillow truncates 16-bit colour images to 8 bits."""
    if image.format == "PNG":
        return imagecodecs.png_decode(path.read_bytes())
    if (max_value := _get_ppm_max_value(image)) > _UINT8_MAX:
        shape = image.height, image.width, 3
        values = np.fromfile(path, ">u2", math.prod(shape), offset=image.tile[0].offset)
        return (values.reshape(shape) / max_value * _UINT16_MAX).round().clip(0, _UINT16_MAX)
    return np.asarray(image)
