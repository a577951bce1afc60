"""Writing results without overwriting anything or leaving a partial file."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from partita.errors import PartitaError

# The prefix of the temporary directories that hold unfinished writes.
TEMPORARY_PREFIX = ".partial-"

_LOCK_FILE = ".partita-lock"


class WriteError(PartitaError):
    """The operating system refused a write."""


def expand_path(path: str | os.PathLike[str]) -> Path:
    """Expand a leading `~`. `Path.expanduser` would raise for a name such as `~draft.csv`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def require_unused_path(path: Path) -> None:
    """Raise if `path` is a file, or a directory with more than a lock and unfinished writes."""
    path = expand_path(path)
    names = [entry.name for entry in path.iterdir()] if path.is_dir() else []
    if path.is_file() or not all(name.startswith((TEMPORARY_PREFIX, _LOCK_FILE)) for name in names):
        raise PartitaError(f"{path} already exists. Choose another path, or remove it first.")


@contextmanager
def convert_write_errors(path: Path) -> Iterator[None]:
    """Raise `WriteError` for an `OSError`, including one that a library has wrapped."""
    try:
        yield
    except PartitaError:
        raise
    except Exception as error:
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        reason = os.strerror(cause.errno) if cause.errno else cause
        raise WriteError(f"Cannot write {path}: {reason}.") from error


@contextmanager
def write_atomically(path: Path, overwrite: bool = False) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and move it to `path` on success.

    An existing empty directory is filled and not replaced, so it keeps its owner and permissions,
    and its parent may be read-only.

    Args:
        path: It must be unused when the write ends, as another process may have taken it.
        overwrite: Replace a file at `path` instead.
    """
    target = expand_path(path).resolve()
    is_directory = target.is_dir()
    parent = target if is_directory else target.parent
    with convert_write_errors(path):
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=parent, prefix=TEMPORARY_PREFIX) as directory:
            temporary_path = Path(directory, target.name)
            yield temporary_path
            if temporary_path.is_file():
                # Without this, a power failure could persist the rename but not the content.
                with temporary_path.open("r+b") as file:
                    os.fsync(file.fileno())
            if not overwrite:
                require_unused_path(path)
            if is_directory and temporary_path.is_dir():
                for entry in temporary_path.iterdir():
                    entry.rename(target / entry.name)
            else:
                temporary_path.replace(target)


@contextmanager
def lock_directory(path: Path) -> Iterator[None]:
    """Create the directory `path` and lock it, or raise if it is locked already.

    The operating system releases the lock of a process that is killed. Directories that were
    created here are removed on exit if they are empty.
    """
    if path.is_file():
        raise PartitaError(f"{path} already exists as a file; expected a directory.")
    new_directories = [directory for directory in (path, *path.parents) if not directory.exists()]
    lock = FileLock(path / _LOCK_FILE, blocking=False)
    with convert_write_errors(path):
        try:
            lock.acquire()
        except Timeout:
            raise PartitaError(
                f"{path} is in use by another run. Wait until it ends, or choose another path."
            ) from None
    try:
        yield
    finally:
        # Unlinking after the release could remove the lock file of the next process.
        with suppress(OSError):
            (path / _LOCK_FILE).unlink()
        lock.release()
        with suppress(OSError):
            for directory in new_directories:
                directory.rmdir()
