"""Compare quality and speed on mixed-type tables with sequential trees and mostlyai-engine.

python benchmarks/mixed_tables.py DIRECTORY   # its subdirectories have train.csv and test.csv

mostlyai-engine requires an older Python and torch, so it runs in an environment of its own:

uv venv --python 3.13 ENVIRONMENT && uv pip install --python ENVIRONMENT mostlyai-engine
python benchmarks/mixed_tables.py DIRECTORY --mostlyai-python ENVIRONMENT/bin/python
"""

import argparse
import json
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pandas as pd

import partita
from common import (
    describe_hardware,
    find_table_directories,
    format_milliseconds,
    format_ratios,
    print_table,
    time_call,
)
from sequential_trees import SequentialTrees

WORKER_PATH = Path(__file__).with_name("mostlyai_worker.py")
# mostlyai-engine loads its model on every call. This many rows make that a small share of the time.
TIMED_ROW_COUNT = 50_000
ROUND_COUNT = 7


class FittedModel(NamedTuple):
    """`sample_rows` takes a row count, and returns the rows and the seconds that they took."""

    fit_seconds: float
    sample_rows: Callable[[int], tuple[pd.DataFrame, float]]


class Quality(NamedTuple):
    fit_seconds: float
    auc: float
    copying: float
    violation_share: float


def read_table(path: Path) -> pd.DataFrame:
    """Read a CSV file and parse its ISO 8601 dates, which the peers would take for categories."""
    table = pd.read_csv(path)
    for name in table.select_dtypes("str"):
        with suppress(ValueError):
            table[name] = pd.to_datetime(table[name], format="ISO8601")
    return table


def fit_in_process(fit: Callable[[], partita.Model | SequentialTrees]) -> FittedModel:
    model, seconds = time_call(fit)
    return FittedModel(seconds, lambda count: time_call(partial(model.sample, count, seed=0)))


@contextmanager
def fit_partita(train_path: Path, arguments: argparse.Namespace) -> Iterator[FittedModel]:
    budget = {} if arguments.minutes is None else {"minutes": arguments.minutes}
    yield fit_in_process(partial(partita.fit, train_path, quiet=True, **budget))


@contextmanager
def fit_trees(train_path: Path, _: argparse.Namespace) -> Iterator[FittedModel]:
    yield fit_in_process(partial(SequentialTrees, read_table(train_path)))


@contextmanager
def fit_mostlyai(train_path: Path, arguments: argparse.Namespace) -> Iterator[FittedModel]:
    """Fit in a worker process, which times itself and runs until the context exits."""
    with TemporaryDirectory() as directory:
        table_path, sample_path = (
            Path(directory, "train.parquet"),
            Path(directory, "sample.parquet"),
        )
        read_table(train_path).to_parquet(table_path)
        # -I keeps PYTHONPATH and this directory's modules out of the worker's imports.
        command = [arguments.mostlyai_python, "-I", WORKER_PATH, table_path, sample_path]
        if minutes := arguments.mostlyai_minutes or arguments.minutes:
            command.append(f"--minutes={minutes}")
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as worker:

            def read_seconds() -> float:
                if response := worker.stdout.readline():
                    return json.loads(response)["seconds"]
                sys.exit(f"{WORKER_PATH.name} exited with code {worker.wait()} before responding.")

            def sample_rows(row_count: int) -> tuple[pd.DataFrame, float]:
                print(row_count, file=worker.stdin, flush=True)
                seconds = read_seconds()
                return pd.read_parquet(sample_path), seconds

            yield FittedModel(read_seconds(), sample_rows)


METHODS = {"partita": fit_partita, "trees": fit_trees, "mostlyai": fit_mostlyai}


def measure_quality(model: FittedModel, directory: Path, sample_path: Path) -> Quality:
    """Write as many rows as train.csv has to `sample_path`, and score that file."""
    train_path = directory / "train.csv"
    synthetic, _ = model.sample_rows(len(pd.read_csv(train_path)))
    synthetic.to_csv(sample_path, index=False)
    scores = partita.evaluate(directory / "test.csv", sample_path, train_path)
    violation_share = scores["violations"] / len(synthetic)
    return Quality(model.fit_seconds, scores["auc"], scores["copying"], violation_share)


def time_sampling(models: Mapping[str, FittedModel], row_count: int) -> dict[str, list[float]]:
    """Like `time_interleaved`, but with the durations that the models report."""
    seconds: dict[str, list[float]] = {method: [] for method in models}
    for _ in range(ROUND_COUNT + 1):
        for method, model in models.items():
            seconds[method].append(model.sample_rows(row_count)[1])
    return {method: durations[1:] for method, durations in seconds.items()}


def format_quality(quality: Quality) -> list[str]:
    return [
        f"{quality.fit_seconds:.0f}",
        f"{quality.auc:.3f}",
        f"{quality.copying:.2f}",
        f"{quality.violation_share:.2%}",
    ]


def generate_rows(arguments: argparse.Namespace, output_directory: Path) -> Iterator[list[str]]:
    """Yield a row for each table and method, then the means of each method."""
    qualities: dict[str, list[Quality]] = {method: [] for method in arguments.methods}
    for directory in find_table_directories(arguments.directory):
        if arguments.only and directory.name not in arguments.only:
            continue
        with ExitStack() as stack:
            models = {
                method: stack.enter_context(METHODS[method](directory / "train.csv", arguments))
                for method in qualities
            }
            for method, model in models.items():
                sample_path = output_directory / f"{directory.name}-{method}.csv"
                qualities[method].append(measure_quality(model, directory, sample_path))
            seconds = time_sampling(models, arguments.timed_rows)
        baseline_seconds = seconds.get("partita")
        for method, durations in seconds.items():
            yield [
                directory.name,
                method,
                *format_quality(qualities[method][-1]),
                format_milliseconds(durations),
                format_ratios(durations, baseline_seconds) if baseline_seconds else "",
            ]
    for method, values in qualities.items():
        yield ["mean", method, *format_quality(Quality(*np.mean(values, axis=0))), "", ""]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", type=Path)
    parser.add_argument("--only", action="append", default=[], metavar="NAME", help="a table")
    parser.add_argument("--methods", nargs="+", choices=METHODS, help="default: all available")
    parser.add_argument("--keep", type=Path, help="a directory for the samples, NAME-METHOD.csv")
    parser.add_argument("--minutes", type=float, help="the training time of partita and mostlyai")
    parser.add_argument("--mostlyai-python", default="", help="an interpreter with mostlyai-engine")
    parser.add_argument("--mostlyai-minutes", type=float, help="overrides --minutes for mostlyai")
    parser.add_argument("--timed-rows", type=int, default=TIMED_ROW_COUNT, help="in each round")
    arguments = parser.parse_args()

    names = [directory.name for directory in find_table_directories(arguments.directory)]
    if not names:
        parser.error(f"directory must contain NAME/train.csv; got {arguments.directory}")
    if unknown_names := set(arguments.only) - set(names):
        parser.error(f"--only must be one of {', '.join(names)}; got {min(unknown_names)}")
    if arguments.methods is None:
        arguments.methods = [
            method for method in METHODS if method != "mostlyai" or arguments.mostlyai_python
        ]
    if "mostlyai" in arguments.methods and not shutil.which(arguments.mostlyai_python):
        parser.error(f"--mostlyai-python must be an executable; got {arguments.mostlyai_python!r}")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    print(describe_hardware())
    quality_header = ["Fitting, s", "AUC", "Copying", "Violations"]
    speed_header = [f"{arguments.timed_rows:,} rows, ms", "× partita"]
    with TemporaryDirectory() as temporary_directory:
        output_directory = arguments.keep or Path(temporary_directory)
        output_directory.mkdir(parents=True, exist_ok=True)
        print_table(
            ["Table", "Method", *quality_header, *speed_header],
            generate_rows(arguments, output_directory),
        )


if __name__ == "__main__":
    main()
