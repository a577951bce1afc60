"""The exception that a user's data, files or options can cause."""

from collections.abc import Iterator
from contextlib import contextmanager


class PartitaError(ValueError):
    """An error that the user can fix. The message gives the cause and the remedy."""


@contextmanager
def prefix_errors(prefix: object) -> Iterator[None]:
    """Add `prefix`, such as a file name, to the message of any `PartitaError`."""
    try:
        yield
    except PartitaError as error:
        raise PartitaError(f"{prefix}: {error}" if prefix else str(error)) from None


@contextmanager
def require_extra(feature: str, extra: str = "images") -> Iterator[None]:
    """Turn a failed import of an optional dependency into an error that names its `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise PartitaError(
            f"{feature} requires {error.name}. Install partita with its `{extra}` extra."
        ) from error
