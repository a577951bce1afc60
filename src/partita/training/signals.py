"""Deferral of SIGINT and SIGTERM until the current update is complete."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from partita.model import Model


class Interrupted(KeyboardInterrupt):
    """A signal stopped training.

    Attributes:
        model: The model so far, which is usable.
        signal_number: The signal's number.
    """

    def __init__(self, model: Model, signal_number: int) -> None:
        super().__init__()
        self.model = model
        self.signal_number = signal_number

    def __reduce__(self) -> tuple[type, tuple[Model, int]]:
        return type(self), (self.model, self.signal_number)


@contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Yield a list to which signals are appended. Only the main thread can receive them."""
    received: list[int] = []
    is_main_thread = threading.current_thread() is threading.main_thread()
    previous_handlers = {
        signal_number: signal.signal(signal_number, lambda number, _: received.append(number))
        for signal_number in ((signal.SIGINT, signal.SIGTERM) if is_main_thread else ())
    }
    try:
        yield received
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
