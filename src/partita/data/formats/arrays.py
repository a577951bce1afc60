"""NumPy files, read and written without pickle."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from partita.errors import PartitaError

ARRAY_SUFFIXES = (".npy", ".npz")

_MAX_UNCOMPRESSED_BYTES = 2**34
# In order of preference.
_DATA_KEYS = ("images", "data", "x", "X", "x_train", "X_train", "train_images", "imgs", "arr_0")
_LABEL_KEYS = ("labels", "y", "y_train")
# These may also hold class names or target images, so they must have one value for each sample.
_POSSIBLE_LABEL_KEYS = (
    "label",
    "Y",
    "Y_train",
    "train_labels",
    "targets",
    "target",
    "classes",
    "class",
    "arr_1",
)


def read_arrays(path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the samples, and their labels if the file has any. An .npy file is memory-mapped."""
    try:
        loaded = np.load(path, mmap_mode="c", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return np.asarray(loaded), None
        with loaded:
            if sum(member.file_size for member in loaded.zip.infolist()) > _MAX_UNCOMPRESSED_BYTES:
                raise MemoryError
            keys = list(loaded)
            if (data_key := _find_data_key(keys)) is not None:
                samples = loaded[data_key]
                return samples, _find_labels(loaded, samples)
    except MemoryError:
        raise PartitaError(
            f"The uncompressed arrays exceed the available memory or the limit of "
            f"{_MAX_UNCOMPRESSED_BYTES >> 30} GiB. Save the samples as .npy, which is "
            f"memory-mapped."
        ) from None
    except ValueError, EOFError, zipfile.BadZipFile:
        raise PartitaError(
            "The file is corrupt or contains pickled objects. Save numeric arrays with numpy.savez."
        ) from None
    raise PartitaError(f"The samples' key must be one of {list(_DATA_KEYS)}; got the keys {keys}.")


def write_arrays(samples: np.ndarray, labels: np.ndarray | None, key: str, path: Path) -> None:
    """Write `samples` under `key`, with any `labels`. An .npy file stores only `samples`."""
    with path.open("wb") as file:
        if path.suffix.lower() == ".npy":
            # Given a real file, NumPy uses C's buffer and ignores a failure to flush it.
            np.save(SimpleNamespace(write=file.write), samples)
        else:
            arrays = {key: samples} if labels is None else {key: samples, "labels": labels}
            np.savez(file, allow_pickle=False, **arrays)


def _find_labels(arrays: Mapping[str, np.ndarray], samples: np.ndarray) -> np.ndarray | None:
    if len(arrays) == 1:
        return None
    for key in _LABEL_KEYS + _POSSIBLE_LABEL_KEYS:
        labels = arrays.get(key)
        if labels is not None and (key in _LABEL_KEYS or (labels.size,) == samples.shape[:1]):
            is_bytes = labels.dtype.kind == "S"
            return np.strings.decode(labels, errors="replace") if is_bytes else labels
    return None


def _find_data_key(keys: list[str]) -> str | None:
    """Return a conventional key, or else the only key that is not the labels'."""
    for key in _DATA_KEYS:
        if key in keys:
            return key
    candidates = [key for key in keys if key not in _LABEL_KEYS + _POSSIBLE_LABEL_KEYS] or keys
    return candidates[0] if len(candidates) == 1 else None
