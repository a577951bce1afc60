"""Progress: bars in a terminal, and periodic lines in a notebook, a pipe or a file."""

import math
from collections.abc import Generator, Iterable, Sized
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TimeRemainingColumn

# The interval between lines is this fraction of the task's elapsed time, within these limits.
_LINE_INTERVAL_FRACTION = 0.2
_MIN_LINE_SECONDS = 5
_MAX_LINE_SECONDS = 600


class _LineProgress(Progress):
    """Prints a line when a task starts, at growing intervals, and when it finishes."""

    def __init__(self, console: Console) -> None:
        super().__init__(console=console, disable=True)
        self._due_seconds: dict[TaskID, float] = {}

    def update(self, task_id: TaskID, **changes: Any) -> None:
        super().update(task_id, **changes)
        task, due_seconds = self._tasks[task_id], self._due_seconds.get(task_id, 0)
        elapsed = task.elapsed or 0
        if elapsed >= due_seconds or (task.finished and due_seconds < math.inf):
            duration = timedelta(seconds=round(elapsed))
            self.console.print(f"{task.description} {int(task.percentage)}% {duration}")
            interval = max(_MIN_LINE_SECONDS, _LINE_INTERVAL_FRACTION * elapsed)
            interval = math.inf if task.finished else min(interval, _MAX_LINE_SECONDS)
            self._due_seconds[task_id] = elapsed + interval


def create_console(quiet: bool = False) -> Console:
    """Create a console on stderr that prints users' text literally."""
    # The Jupyter mode of rich requires ipywidgets, and warns without it.
    return Console(stderr=True, quiet=quiet, markup=False, highlight=False, force_jupyter=False)


def create_progress_bar(console: Console) -> Progress:
    # Jupyter sets FORCE_COLOR, which rich takes for a terminal, but it cannot move the cursor.
    if not (console.is_interactive and console.file.isatty()):
        return _LineProgress(console)
    remaining = TimeRemainingColumn(elapsed_when_finished=True)
    columns = "{task.description}", BarColumn(), TaskProgressColumn(), remaining
    return Progress(*columns, console=console, refresh_per_second=4, disable=console.quiet)


def track_batches[Batch: Sized](
    batches: Iterable[Batch], description: str, total: int
) -> Generator[Batch]:
    """Yield `batches`, and show how many of `total` samples they have contained."""
    with create_progress_bar(create_console()) as bar:
        task = bar.add_task(description, total=total)
        for batch in batches:
            yield batch
            bar.update(task, advance=len(batch))
