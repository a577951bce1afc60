"""Limits on the size of tables and images, checked before their memory is allocated."""

import math

from partita.errors import PartitaError

_MAX_COLUMNS = 200_000
_MAX_CELLS = 10**9
_MAX_SQUARE_SIDE = 2048
_MAX_IMAGE_VALUES = 2**40


def validate_table_size(row_count: int, column_count: int) -> None:
    if column_count > _MAX_COLUMNS:
        raise PartitaError(
            f"A table must have at most {_MAX_COLUMNS:,} columns; got {column_count:,}. "
            f"Drop the rarest features."
        )
    if row_count * column_count > _MAX_CELLS:
        raise PartitaError(
            f"A table must have at most {_MAX_CELLS:,} cells; got {row_count:,} rows of "
            f"{column_count:,} columns. Subsample the rows, or drop the rarest features."
        )


def validate_image_size(image_count: int, shape: tuple[int, ...]) -> None:
    """`shape` is that of one image, (H, W, C)."""
    height, width = shape[:2]
    if height * width > _MAX_SQUARE_SIDE**2:
        raise PartitaError(
            f"An image must have at most {_MAX_SQUARE_SIDE}×{_MAX_SQUARE_SIDE} pixels; "
            f"got {width}×{height}. Downscale the images, or cut them with --set tile=N."
        )
    if (value_count := image_count * math.prod(shape)) > _MAX_IMAGE_VALUES:
        raise PartitaError(
            f"The images must have at most {_MAX_IMAGE_VALUES:,} values in total; "
            f"got {value_count:,}. Use fewer or smaller images."
        )
