"""No-data values, which are the masked values of a `numpy.ma.MaskedArray`."""

from collections.abc import Sequence

import numpy as np

from partita.errors import PartitaError


def mask_nan(images: np.ndarray) -> np.ndarray:
    """Return `images` with NaN masked too, or a plain array if all values are valid."""
    values, is_nodata = np.asarray(images), np.ma.getmask(images)
    # The extremes need no temporary array, which matters for a memory-mapped file.
    if values.dtype.kind == "f" and not np.isfinite([values.min(), values.max()]).all():
        is_nodata = is_nodata | np.isnan(values)
        if (is_infinite := np.isinf(values) & ~is_nodata).any():
            raise PartitaError(
                f"Images must not hold infinity; got it at index "
                f"{np.argwhere(is_infinite)[0].tolist()}. Replace it with NaN, which is no-data."
            )
    return attach_mask(values, is_nodata)


def attach_mask(values: np.ndarray, is_nodata: np.ndarray | np.bool) -> np.ndarray:
    """Return a masked array only if some value is no-data, as a plain one is faster."""
    return np.ma.MaskedArray(values, is_nodata) if is_nodata.any() else values


def concatenate_images(batches: Sequence[np.ndarray]) -> np.ndarray:
    """Like `numpy.concatenate`, which would drop the masks."""
    has_nodata = any(map(np.ma.is_masked, batches))
    return np.ma.concatenate(batches) if has_nodata else np.concatenate(batches)


def fill_nodata(images: np.ndarray) -> np.ndarray:
    """Replace the no-data of `images`, (N, H, W, C), for the code that requires whole images.

    Each value is mirrored from across the nearest valid pixel of its band, which keeps the band's
    distribution and texture. A band with no valid pixel is copied from another image.
    """
    if not np.ma.is_masked(images):
        return np.asarray(images)
    from scipy.ndimage import distance_transform_edt

    filled = np.array(images)
    planes = np.moveaxis(filled, 3, 1)
    is_nodata = np.moveaxis(np.ma.getmaskarray(images), 3, 1)
    is_empty = is_nodata.all((2, 3))
    positions = np.indices(images.shape[1:3])
    last_position = positions[:, -1:, -1:]
    for index, band in np.argwhere(is_nodata.any((2, 3)) & ~is_empty):
        plane, mask = planes[index, band], is_nodata[index, band]
        nearest = distance_transform_edt(mask, return_distances=False, return_indices=True)
        mirrored = (2 * nearest - positions).clip(0, last_position)
        plane[:] = plane[*np.where(mask[*mirrored], nearest, mirrored)]
    for band in np.flatnonzero(is_empty.any(0)):
        recipients, donors = np.flatnonzero(is_empty[:, band]), np.flatnonzero(~is_empty[:, band])
        sources = np.resize(donors, len(recipients))
        planes[recipients, band] = planes[sources, band] if len(donors) else 0
    return filled
