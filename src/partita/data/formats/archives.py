"""Binary streams of text files, which may be compressed."""

import bz2
import gzip
import lzma
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Literal

from partita.errors import PartitaError

_MAX_TEXT_BYTES = 2**32
_CHUNK_BYTES = 2**20
# Longer text is measured before it is kept, so that refusing it takes little memory.
_MAX_UNMEASURED_BYTES = 2**27
_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}

COMPRESSION_SUFFIXES = (*_OPENERS, ".zip")


def read_bytes(path: Path) -> bytes:
    """Return the decompressed content, and raise as soon as it exceeds the size limit."""
    validate_text_size(path.stat().st_size)
    if path.suffix.lower() in _OPENERS:  # the size of any other content is known in advance
        with open_stream(path, "r") as stream:
            head = stream.read(_MAX_UNMEASURED_BYTES)
            byte_count = len(head)
            validate_text_size(byte_count)
            while chunk := stream.read(_CHUNK_BYTES):
                byte_count += len(chunk)
                validate_text_size(byte_count)
        if byte_count == len(head):
            return head
    with open_stream(path, "r") as stream:
        return stream.read()


def validate_text_size(byte_count: int) -> None:
    if byte_count > _MAX_TEXT_BYTES:
        raise PartitaError(
            f"The uncompressed text must be at most {_MAX_TEXT_BYTES >> 30} GiB; got at least "
            f"{byte_count:,} bytes. Save the table as Parquet."
        )


@contextmanager
def open_stream(path: Path, mode: Literal["r", "w"]) -> Iterator[IO[bytes]]:
    """Open `path` with the compression that its suffix names. A ZIP archive has one member."""
    suffix = path.suffix.lower()
    if suffix != ".zip":
        with _OPENERS.get(suffix, open)(path, f"{mode}b") as stream:
            yield stream
        return
    with zipfile.ZipFile(path, mode, zipfile.ZIP_DEFLATED) as archive:
        name = path.stem if mode == "w" else _get_single_member_name(archive)
        with archive.open(name, mode, force_zip64=True) as stream:
            yield stream


def _get_single_member_name(archive: zipfile.ZipFile) -> str:
    members = [
        member
        for member in archive.infolist()
        if not member.is_dir() and not Path(member.filename).name.startswith(".")
    ]
    if len(members) != 1:
        raise PartitaError(
            f"The archive must contain exactly 1 file; got {len(members)}. "
            f"Extract it, and pass the table's path."
        )
    validate_text_size(members[0].file_size)
    return members[0].filename
