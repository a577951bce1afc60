"""A run's directory: its request, its last checkpoint, its log and, in the end, its model."""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pandas as pd
import torch

from partita.data.raw import PathLike
from partita.denoiser.storage import CONFIG_FILE, load_denoiser, save_denoiser
from partita.errors import PartitaError
from partita.nets.custom import CustomModule
from partita.runtime.arguments import require_type
from partita.runtime.distributed import DistributedContext
from partita.runtime.files import (
    TEMPORARY_PREFIX,
    WriteError,
    convert_write_errors,
    expand_path,
    lock_directory,
    require_unused_path,
    write_atomically,
)
from partita.settings import Settings
from partita.training.checkpoint import Checkpoint
from partita.training.log import Log
from partita.training.loop import DivergenceError
from partita.training.state import Status
from partita.training.trainer import Trainer

CHECKPOINT_FILE = "checkpoint.safetensors"
REQUEST_FILE = "run.json"

# A crash loses at most this fraction of the elapsed time, and at most this many seconds.
_MAX_LOST_FRACTION = 1 / 12
_MAX_LOST_SECONDS = 300
# Saving takes at most this fraction of the time, which matters only at the start of a run.
_MAX_SAVING_FRACTION = 1 / 25
# These may change on resuming. The digest of the labels covers the metadata.
_MUTABLE_SETTINGS = ("device", "micro_batch", "compile", "metadata")
_MAX_STORED_VALUE_LENGTH = 400
_DIGEST_CHUNK_BYTES = 2**26


@contextmanager
def open_run_directory(
    path: PathLike | None, settings: Settings, resume: bool, distributed: DistributedContext
) -> Iterator[RunDirectory | None]:
    """Yield the run's directory, locked against other runs; or `None` if this rank has none."""
    require_type("out", path, str | os.PathLike | None, "a path")
    if resume and path is None:
        raise PartitaError("resume=True requires `out`, the run's directory; got none.")
    if path is None or not distributed.is_main_rank:
        yield None
        return
    path = expand_path(path)
    with lock_directory(path):
        yield RunDirectory(path, settings, resume)


class RunDirectory:
    """Created before the data is read, so that a wrong path or setting is rejected immediately."""

    def __init__(self, path: Path, settings: Settings, resume: bool) -> None:
        self.path = path
        self._request = _flatten_settings(msgspec.to_builtins(settings))
        self._saved_request: dict[str, str] = {}
        for unfinished_write in path.glob(f"{TEMPORARY_PREFIX}*") if resume else ():
            shutil.rmtree(unfinished_write)
        if not ((path / CHECKPOINT_FILE).exists() or (resume and (path / REQUEST_FILE).exists())):
            require_unused_path(path)
            return
        # These come first, so that --resume is advised only where it would be accepted.
        self._saved_request = _read_request(path)
        self._require_same_request()
        if not resume:
            raise PartitaError(
                f"{path} contains an unfinished run. Pass --resume to continue it, or choose "
                f"another --out."
            )

    @property
    def is_resumed(self) -> bool:
        return bool(self._saved_request)

    @property
    def is_finished(self) -> bool:
        return (self.path / CONFIG_FILE).exists() and not (self.path / CHECKPOINT_FILE).exists()

    def register_data(self, content: pd.DataFrame | np.ndarray, labels: np.ndarray | None) -> None:
        """Add digests of the data to the request, and raise if a resumed run had other data."""
        self._request["data"] = _compute_digest(content)
        self._request["labels"] = _compute_digest(pd.DataFrame(labels))
        self._require_same_request()

    def read_checkpoint(self, module: CustomModule | None) -> bytes:
        """Return the last checkpoint, or a finished run's model as one. It is empty if neither."""
        if self.is_finished:
            denoiser = load_denoiser(self.path, torch.device("cpu"), module)
            return Checkpoint.capture(denoiser, None, torch.zeros(0), {}).encode()
        path = self.path / CHECKPOINT_FILE
        return path.read_bytes() if path.exists() else b""

    @contextmanager
    def attach(self, trainer: Trainer) -> Iterator[None]:
        """Enclose the training, in which `record` is called after every update."""
        try:
            with write_atomically(self.path / REQUEST_FILE, overwrite=True) as temporary_path:
                temporary_path.write_text(json.dumps(self._request, indent=1))
            self._trainer = trainer
            self._next_save_time = 0.0
            with (
                convert_write_errors(self.path),
                closing(Log(self.path, trainer.stage_names, trainer.state)) as self._log,
            ):
                yield
        except WriteError as error:
            raise PartitaError(
                f"{error} The last checkpoint is intact. Fix the cause, and pass --resume."
            ) from error

    def record(self, status: Status) -> None:
        if status.loss is not None:
            self._log.append(status)
        if (now := time.monotonic()) >= self._next_save_time:
            self._save_checkpoint()
            saving_seconds = time.monotonic() - now
            elapsed = now - self._log.start_time
            interval = max(_MAX_LOST_FRACTION * elapsed, saving_seconds / _MAX_SAVING_FRACTION)
            self._next_save_time = now + min(interval, _MAX_LOST_SECONDS)

    def save_result(self, is_finished: bool) -> None:
        """A model without a checkpoint marks a finished run, so the order of writes matters."""
        if not is_finished:
            self._save_checkpoint()
        save_denoiser(self._trainer.denoiser, self.path, overwrite=True)
        if is_finished:
            (self.path / CHECKPOINT_FILE).unlink(missing_ok=True)

    def _save_checkpoint(self) -> None:
        checkpoint = self._trainer.capture_checkpoint()
        if not checkpoint.is_finite():
            assert checkpoint.stage is not None
            raise DivergenceError(f"A weight is not finite by update {checkpoint.stage.update}.")
        with write_atomically(self.path / CHECKPOINT_FILE, overwrite=True) as temporary_path:
            temporary_path.write_bytes(checkpoint.encode())

    def _require_same_request(self) -> None:
        differences = [
            _describe_difference(name, self._saved_request[name], value)
            for name, value in self._request.items()
            if self._saved_request.get(name, value) != value
        ]
        if differences:
            raise PartitaError(
                f"{self.path} was started with {'; '.join(differences)}. Resume it with the same "
                f"data and settings, or choose another --out."
            )


def _read_request(directory: Path) -> dict[str, str]:
    path = directory / REQUEST_FILE
    with suppress(FileNotFoundError, ValueError):
        request = msgspec.json.decode(path.read_bytes(), type=dict[str, str])
        if "data" in request:
            return request
    raise PartitaError(
        f"{path} is missing or corrupt, so the run's data and settings cannot be verified. "
        f"Restore it from a copy, or start again with another --out."
    )


def _describe_difference(name: str, saved: str, current: str) -> str:
    if name in ("data", "labels"):
        return f"other {name}"
    if saved == "null":
        return f"no {name}"
    return f"{name}={saved}" if current == "null" else f"{name}={saved}, not {current}"


def _flatten_settings(fields: dict[str, Any], prefix: str = "") -> dict[str, str]:
    """Return each setting as JSON, or as a digest if that is long, by its dotted name."""
    flat: dict[str, str] = {}
    for name, value in fields.items():
        if name in ("heads", "dirichlet"):
            flat |= _flatten_settings(value, f"{name}.")
        elif name not in _MUTABLE_SETTINGS:
            text = json.dumps(value)
            is_short = len(text) < _MAX_STORED_VALUE_LENGTH
            flat[prefix + name] = text if is_short else _compute_digest(np.array([text]))
    return flat


def _compute_digest(content: pd.DataFrame | np.ndarray) -> str:
    digest = hashlib.sha256(repr(content.shape).encode())
    if isinstance(content, pd.DataFrame):
        digest.update(repr(list(content.columns)).encode())
        rows = pd.util.hash_pandas_object(content, index=False) if content.size else pd.Series([0])
        content = rows.to_numpy()
    for chunk in np.array_split(content, content.nbytes // _DIGEST_CHUNK_BYTES + 1):
        digest.update(chunk.tobytes())
    return digest.hexdigest()[:16]
