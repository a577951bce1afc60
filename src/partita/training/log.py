"""A run's losses, as JSON Lines and, where it is installed, for TensorBoard."""

import json
import time
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from partita.errors import PartitaError
from partita.runtime.files import write_atomically
from partita.training.state import StageState, Status

LOG_FILE = "log.jsonl"


def read_log(directory: Path) -> list[dict[str, Any]]:
    """Return the log's entries, without a last line that a crash truncated."""
    path = directory / LOG_FILE
    content = path.read_bytes() if path.exists() else b""
    try:
        return [json.loads(line) for line in content.split(b"\n")[:-1]]
    except ValueError:
        raise PartitaError(f"{path} is corrupt. Remove it: it holds only the losses.") from None


class Log:
    """The log of a run with `stages`, truncated to `state`, as any later work will be repeated.

    TensorBoard gets the losses of the denoiser.
    """

    def __init__(self, directory: Path, stages: Sequence[str], state: StageState | None) -> None:
        stage_index = 0 if state is None else stages.index(state.name)
        update = 0 if state is None else state.update
        entries = [
            entry
            for entry in read_log(directory)
            if (stages.index(entry["stage"]), entry["update"]) <= (stage_index, update)
        ]
        self.start_time = time.monotonic() - (entries[-1]["seconds"] if entries else 0)
        self._path = directory / LOG_FILE
        with write_atomically(self._path, overwrite=True) as temporary_path:
            temporary_path.write_text("".join(json.dumps(entry) + "\n" for entry in entries))

        self._writer = None
        if find_spec("tensorboard") and "denoiser" in stages[stage_index:]:
            from torch.utils.tensorboard import SummaryWriter

            purge_step = update + 1 if stages[stage_index] == "denoiser" else 1
            self._writer = SummaryWriter(directory / "tensorboard", purge_step=purge_step)

    def append(self, status: Status) -> None:
        seconds = round(time.monotonic() - self.start_time, 2)
        with self._path.open("a") as file:
            print(json.dumps({"seconds": seconds, **status._asdict()}), file=file)
        if self._writer is None or status.stage != "denoiser":
            return
        for name, value in (("loss", status.loss), ("held_out", status.held_out)):
            if value is not None:
                self._writer.add_scalar(name, value, status.update)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
