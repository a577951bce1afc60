"""Measure the CPU time and the peak memory of the command, on random tables.

python benchmarks/timings.py [--rounds N] [--only PATTERN] [--baseline SOURCE_DIRECTORY]

Each job is a new process with one thread, so its time includes the imports. With `--baseline`, the
package in that directory runs each job too, on a model that it trained itself.
"""

import argparse
import os
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

LATENT_COUNT = 4
MISSING_FRACTION = 0.2

IMPORT_JOB = "`import torch, pandas`"
# This budget lets training choose the tokens and the steps, on which the time of sampling depends.
TRAIN_ARGUMENTS = "-m partita train {table} --updates 500 --out {model}"
MILLION_ARGUMENTS = "-m partita sample {model} -n 1000000 --out {out}"
# Each job's table, and the arguments of Python.
JOBS = {
    IMPORT_JOB: ("mixed", "-c 'import torch, pandas'"),
    "`inspect`": ("mixed", "-m partita inspect {table}"),
    "`sample` 1,000": ("mixed", "-m partita sample {model} -n 1000 --out {out}.csv"),
    "`sample` 1,000,000 to CSV, mixed": ("mixed", f"{MILLION_ARGUMENTS}.csv"),
    "`sample` 1,000,000 to CSV, counts": ("counts", f"{MILLION_ARGUMENTS}.csv"),
    "`sample` 1,000,000 to Parquet, counts": ("counts", f"{MILLION_ARGUMENTS}.parquet"),
    "`complete` 10,000 × 100": ("wide", "-m partita complete {model} {masked} --out {out}.csv"),
}


class Usage(NamedTuple):
    cpu_seconds: float
    peak_gigabytes: float


def generate_cohort(row_count: int, species_count: int) -> pd.DataFrame:
    """Generate an ID, two categories, three percentages, four readings and then counts."""
    generator = np.random.default_rng(0)
    labels = generator.integers(3, size=row_count)
    latents = generator.normal(size=(row_count, LATENT_COUNT))
    latents += generator.normal(size=(3, LATENT_COUNT))[labels]

    def sample_correlated(width: int) -> np.ndarray:
        loadings = generator.normal(0, 0.5, (LATENT_COUNT, width))
        return latents @ loadings + generator.normal(0, 0.5, (row_count, width))

    def sample_counts(totals: np.ndarray | int, logits: np.ndarray) -> np.ndarray:
        weights = np.exp(logits)
        return generator.multinomial(totals, weights / weights.sum(1, keepdims=True))

    depths = generator.integers(2000, 9000, row_count)
    log_abundances = sample_correlated(species_count) - np.linspace(0, 7, species_count)
    counts = sample_counts(depths, log_abundances)
    metadata = {
        "sample": [f"s{index}" for index in range(row_count)],
        "group": np.array(["lean", "overweight", "obese"])[labels],
        "site": np.array(["north", "south", "east"])[sample_correlated(3).argmax(1)],
    }
    percentages = sample_counts(1000, sample_correlated(3)) / 10
    frames = [
        pd.DataFrame(metadata),
        pd.DataFrame(percentages, columns=["fat", "protein", "starch"]),
        pd.DataFrame(sample_correlated(4).round(2)).add_prefix("reading"),
        pd.DataFrame(counts).add_prefix("otu"),
    ]
    return pd.concat(frames, axis=1)


def write_tables(directory: Path) -> None:
    """Write each table of `JOBS`, and a copy in which some numbers are missing."""
    tables = {
        "mixed": generate_cohort(2000, 10),
        "counts": generate_cohort(2000, 20).filter(like="otu"),
        "wide": generate_cohort(10_000, 90),
    }
    for name, table in tables.items():
        table.to_csv(directory / f"{name}.csv", index=False)
        is_missing = np.random.default_rng(1).random(table.shape) < MISSING_FRACTION
        is_missing &= table.columns.isin(table.select_dtypes("number").columns)
        table.convert_dtypes().mask(is_missing).to_csv(directory / f"{name}-na.csv", index=False)


def run_python(arguments: str, source: str | None, stem: Path) -> Usage:
    """Run a job on the table at `stem`, with the package in `source` or else the installed one."""
    environment = os.environ | {f"{name}_NUM_THREADS": "1" for name in ("OMP", "MKL", "OPENBLAS")}
    if source is not None:
        environment["PYTHONPATH"] = source
    model = f"{stem}-model" if source is None else f"{stem}-baseline"
    paths = {"table": f"{stem}.csv", "masked": f"{stem}-na.csv", "model": model}
    with tempfile.TemporaryDirectory() as directory:
        paths["out"] = str(Path(directory, "samples"))
        command = [sys.executable, *(word.format(**paths) for word in shlex.split(arguments))]
        process = subprocess.Popen(command, env=environment, stdout=sys.stderr)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        exit_code = os.waitstatus_to_exitcode(status)
        sys.exit(f"`{shlex.join(command)}` exited with code {exit_code}; expected 0.")
    return Usage(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e6)


def format_range(values: list[float]) -> str:
    """Format as `median (minimum–maximum)`."""
    return f"{statistics.median(values):.2f} ({min(values):.2f}–{max(values):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="a regular expression that selects jobs")
    parser.add_argument("--baseline", help="the `src` directory of another version")
    arguments = parser.parse_args()
    sources = [None] if arguments.baseline is None else [None, arguments.baseline]
    titles = [title for title in JOBS if title == IMPORT_JOB or re.search(arguments.only, title)]

    usages: dict[tuple[str, str | None], list[Usage]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as directory:
        write_tables(Path(directory))
        for name, source in product({JOBS[title][0] for title in titles}, sources):
            run_python(TRAIN_ARGUMENTS, source, Path(directory, name))
        for _, title, source in product(range(arguments.rounds), titles, sources):
            name, job = JOBS[title]
            usages[title, source].append(run_python(job, source, Path(directory, name)))

    def format_ratios(numerators: list[Usage], denominators: list[Usage]) -> str:
        pairs = zip(numerators, denominators, strict=True)
        return format_range([a.cpu_seconds / b.cpu_seconds for a, b in pairs])

    print(
        "| Job | CPU seconds | Peak GB | ÷ the import | The baseline ÷ this |\n" + "|---" * 5 + "|"
    )
    for title in titles:
        own = usages[title, None]
        cells = [
            format_range([usage.cpu_seconds for usage in own]),
            f"{max(usage.peak_gigabytes for usage in own):.2f}",
            format_ratios(own, usages[IMPORT_JOB, None]),
            format_ratios(usages[title, sources[-1]], own),
        ]
        print("|", " | ".join([title, *cells]), "|")


if __name__ == "__main__":
    main()
