"""Setup, timing and reporting that the benchmarks share."""

import platform
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from partita.data.dataset import Dataset
from partita.data.reading import read_data
from partita.runtime.hardware import has_bfloat16, select_device
from partita.settings import make_settings
from partita.training.stages.denoiser import DenoiserStage
from partita.training.state import StageState, Status
from partita.training.trainer import Trainer

PROCESSES = ("gaussian", "dirichlet")
# The number of rows that a table benchmark samples.
SAMPLED_ROW_COUNT = 3000
# A budget that no timing exhausts.
UNLIMITED_UPDATES = 10**6
JACKKNIFE_FOLD_COUNT = 20


def load_dataset(paths: Sequence[str]) -> Dataset:
    settings = make_settings()
    return Dataset.from_raw(read_data(paths, settings), settings)


def find_table_directories(parent: Path) -> list[Path]:
    """Return the subdirectories of `parent` that contain a train.csv."""
    return sorted(path.parent for path in parent.glob("*/train.csv"))


def iterate_updates(trainer: Trainer) -> Iterator[Status]:
    """Train the denoiser, one update for each item.

    `Trainer.run` enables TF32 for the whole process, even while it is suspended. That would change
    the precision of any job that is timed between two updates.
    """
    state = StageState(DenoiserStage.name, trainer.denoiser.config.training.updates)
    return DenoiserStage(trainer.context, state).run()


def time_call[Result](function: Callable[[], Result]) -> tuple[Result, float]:
    """Return the result of `function`, and its duration in seconds."""
    start_time = time.perf_counter()
    result = function()
    return result, time.perf_counter() - start_time


def time_interleaved[Key](
    jobs: Mapping[Key, Callable[[], object]], round_count: int
) -> dict[Key, list[float]]:
    """Return each job's duration in seconds in each round, after one warm-up round.

    Interleaving spreads the noise of a busy machine evenly over the jobs.
    """
    seconds: dict[Key, list[float]] = {key: [] for key in jobs}
    for _ in range(round_count + 1):
        for key, job in jobs.items():
            start_time = time.perf_counter()
            job()
            if select_device().type != "cpu":
                torch.accelerator.synchronize()
            seconds[key].append(time.perf_counter() - start_time)
    return {key: durations[1:] for key, durations in seconds.items()}


def describe_hardware() -> str:
    device = select_device()
    name = torch.cuda.get_device_name() if device.type == "cuda" else platform.machine()
    support = "with" if has_bfloat16(device) else "without"
    thread_count = torch.get_num_threads()
    return f"{name} {support} bfloat16, {thread_count} threads, torch {torch.__version__}"


def format_quartiles(values: Iterable[float], digits: int = 2) -> str:
    """Format as `median (lower quartile–upper quartile)`."""
    lower, median, upper = statistics.quantiles(values, n=4, method="inclusive")
    return f"{median:.{digits}f} ({lower:.{digits}f}–{upper:.{digits}f})"


def format_ratios(
    numerators: Sequence[float], denominators: Sequence[float], digits: int = 2
) -> str:
    """Format the quartiles of the element-wise ratios."""
    return format_quartiles((a / b for a, b in zip(numerators, denominators, strict=True)), digits)


def format_milliseconds(seconds: Iterable[float], digits: int = 0) -> str:
    """Format the quartiles of `seconds`, in milliseconds."""
    return format_quartiles((1e3 * duration for duration in seconds), digits)


def format_estimate(value: float, error: float, digits: int = 2) -> str:
    return f"{value:.{digits}f} ± {error:.{digits}f}"


def format_jackknife(replicates: np.ndarray, digits: int) -> str:
    """Format an estimate from its values without each fold."""
    error = replicates.std() * np.sqrt(len(replicates) - 1)
    return format_estimate(replicates.mean(), error, digits)


def format_proportion(proportion: float, count: int) -> str:
    return format_estimate(proportion, (proportion * (1 - proportion) / count) ** 0.5)


def print_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, and flush each row as soon as it is computed."""
    print("\n|", " | ".join(map(str, header)), "|\n" + "|---" * len(header) + "|")
    for row in rows:
        print("|", " | ".join(map(str, row)), "|", flush=True)
