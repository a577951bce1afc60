"""Arrays of images that may be larger than memory."""

import math
import shutil
import tempfile

import numpy as np
from numpy.typing import DTypeLike

from partita.errors import PartitaError

# A larger array is memory-mapped, so that only the pages in use occupy memory.
_MAX_IN_MEMORY_BYTES = 2**31
_VALUES_PER_CHUNK = 2**22


def allocate_images(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Return an array of zeros."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    if byte_count <= _MAX_IN_MEMORY_BYTES:
        return np.zeros(shape, dtype)
    temporary_directory = tempfile.gettempdir()
    if byte_count > (free_bytes := shutil.disk_usage(temporary_directory).free):
        raise PartitaError(
            f"The images require {byte_count >> 30} GiB in {temporary_directory}, which has "
            f"{free_bytes >> 30} GiB free. Set TMPDIR to a larger disk, or downscale the images "
            f"with --set size=N."
        )
    # The mapping stays valid after the file is closed, and the file is deleted with the mapping.
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, dtype, "w+", shape=shape)


def split_chunks(item_count: int, values_per_item: int) -> list[slice]:
    """Return slices of `item_count` items, of which the float64 copies are small."""
    size = max(1, _VALUES_PER_CHUNK // values_per_item)
    return [slice(start, start + size) for start in range(0, item_count, size)]
