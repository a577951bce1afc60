"""CIFAR, SVHN and STL-10 in their publishers' formats, as an archive or an extracted directory."""

import io
import pickle
import re
import tarfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from partita.errors import PartitaError

_SUFFIXES = (".tar.gz", ".tgz", ".tar", ".mat")
# Only the training splits are read. That of STL-10 is its 5,000 labelled images.
_TRAINING_FILENAME = re.compile(
    r"(data_batch_\d|train)(\.bin|\.mat)?|train_[Xy]\.bin|train_32x32\.mat"
)
_CIFAR_SHAPE = (3, 32, 32)
_CIFAR_VALUE_COUNT = 3 * 32 * 32
_STL10_SHAPE = (3, 96, 96)
_DECODE_ERRORS = (
    tarfile.TarError,
    pickle.UnpicklingError,
    zlib.error,
    EOFError,
    KeyError,
    ValueError,
)


def is_published_dataset(path: Path) -> bool:
    if path.is_dir():
        return any(
            entry.is_file() and _TRAINING_FILENAME.fullmatch(entry.name) for entry in path.iterdir()
        )
    return path.name.lower().endswith(_SUFFIXES)


def read_published_dataset(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the training images, (N, H, W, 3), and their zero-based labels, (N,)."""
    try:
        files = _read_training_files(path)
        if "train_X.bin" in files:
            return _parse_stl10(files["train_X.bin"], files["train_y.bin"])
        batches = [_parse_batch(name, files[name]) for name in sorted(files)]
        images, labels = zip(*batches, strict=True)
        return np.concatenate(images), np.concatenate(labels)
    except _DECODE_ERRORS as error:
        raise PartitaError(
            f"{path} is corrupt or incomplete; expected a CIFAR, SVHN or STL-10 training set."
        ) from error


def _read_training_files(path: Path) -> dict[str, bytes]:
    if path.is_dir():
        return {
            entry.name: entry.read_bytes()
            for entry in path.iterdir()
            if _TRAINING_FILENAME.fullmatch(entry.name)
        }
    if path.suffix.lower() == ".mat":
        return {path.name: path.read_bytes()}
    files = {}
    with tarfile.open(path) as archive:
        for member in archive:
            name = Path(member.name).name
            is_training_file = member.isfile() and _TRAINING_FILENAME.fullmatch(name)
            if is_training_file and (stream := archive.extractfile(member)):
                files[name] = stream.read()
    return files


def _parse_stl10(image_bytes: bytes, label_bytes: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Each channel is stored in column-major order, and the labels start at 1."""
    images = np.frombuffer(image_bytes, np.uint8).reshape(-1, *_STL10_SHAPE)
    return images.transpose(0, 3, 2, 1), np.frombuffer(label_bytes, np.uint8) - 1


def _parse_batch(name: str, content: bytes) -> tuple[np.ndarray, np.ndarray]:
    if name.endswith(".bin"):
        # CIFAR-100 stores a coarse label before the fine one.
        label_byte_count = 2 if name == "train.bin" else 1
        record_size = label_byte_count + _CIFAR_VALUE_COUNT
        records = np.frombuffer(content, np.uint8).reshape(-1, record_size)
        values = records[:, label_byte_count:]
        labels = records[:, label_byte_count - 1]
    else:
        fields = _parse_matlab(content) if name.lower().endswith(".mat") else _parse_pickle(content)
        if "X" in fields:  # SVHN, which labels the digit 0 as 10
            return fields["X"].transpose(3, 0, 1, 2), fields["y"].ravel() % 10
        values = fields["data"]
        labels = fields["labels" if "labels" in fields else "fine_labels"]
    return values.reshape(-1, *_CIFAR_SHAPE).transpose(0, 2, 3, 1), np.ravel(labels)


def _parse_matlab(content: bytes) -> dict[str, Any]:
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    try:
        return loadmat(io.BytesIO(content))
    except (MatReadError, NotImplementedError, OSError, IndexError) as error:
        raise ValueError(error) from error


def _parse_pickle(content: bytes) -> dict[str, Any]:
    fields = _RestrictedUnpickler(io.BytesIO(content), encoding="latin1").load()
    buffer = fields["data"].state[-1]
    if isinstance(buffer, str):  # a Python 2 byte string
        buffer = buffer.encode("latin1")
    return {**fields, "data": np.frombuffer(buffer, np.uint8)}


class _NumpyStub:
    """Replaces every NumPy class and function in a pickle, and only records the pickled state."""

    state: tuple[Any, ...]

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.state = state


class _RestrictedUnpickler(pickle.Unpickler):
    """Never imports or calls a global that the pickle references."""

    def find_class(self, module: str, name: str) -> type[_NumpyStub]:
        if module.split(".")[0] != "numpy":
            raise pickle.UnpicklingError(f"Only NumPy globals are allowed; got {module}.{name}.")
        return _NumpyStub
