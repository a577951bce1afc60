"""What an image file states about its pixels."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from partita.errors import PartitaError

# The EXIF and TIFF orientations that swap the width and the height.
TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)
_ORIENTATIONS_FLIPPING_ROWS = (3, 4, 7, 8)
_ORIENTATIONS_FLIPPING_COLUMNS = (2, 3, 6, 7)


class ImageHeader(NamedTuple):
    """The format of a decoded image.

    Attributes:
        size: (width, height), after the orientation is applied.
        has_alpha: Whether the last channel is opacity.
        is_picture: Whether it is grey or RGB in uint8 or uint16, with or without alpha. Any such
            format converts to any other.
        is_tiff: Whether tifffile decodes it. Pillow decodes the other files.
        band_names: One for each channel, or none.
        nodata: The value that marks a pixel without a measurement.
        georeferencing: GeoTIFF tags, as the `extratags` of tifffile.
    """

    size: tuple[int, int]
    channel_count: int
    dtype: str
    has_alpha: bool = False
    is_picture: bool = False
    is_tiff: bool = False
    band_names: tuple[str, ...] = ()
    nodata: float | None = None
    georeferencing: tuple[Any, ...] = ()

    @property
    def color_count(self) -> int:
        """The number of channels other than alpha."""
        return self.channel_count - 1 if self.has_alpha else self.channel_count

    @property
    def has_color(self) -> bool:
        return self.channel_count >= 3


def apply_orientation(image: np.ndarray, orientation: int) -> np.ndarray:
    """Return an upright view of `image`, (H, W, C), which is stored in an EXIF `orientation`."""
    if orientation in TRANSPOSING_ORIENTATIONS:
        image = image.swapaxes(0, 1)
    if orientation in _ORIENTATIONS_FLIPPING_ROWS:
        image = image[::-1]
    return image[:, ::-1] if orientation in _ORIENTATIONS_FLIPPING_COLUMNS else image


def validate_band_order(paths: Mapping[tuple[str, ...], object]) -> None:
    """Raise if two keys of `paths`, each the band names of a file, differ only in their order."""
    first_orders: dict[tuple[str, ...], tuple[str, ...]] = {}
    for names, path in paths.items():
        expected = first_orders.setdefault(tuple(sorted(names)), names)
        if names != expected:
            raise PartitaError(
                f"{path} has the bands {list(names)}; expected the order {list(expected)}, as in "
                f"{paths[expected]}. Reorder them."
            )
