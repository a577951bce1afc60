"""Measure the quality of default runs on tables, with each process.

python benchmarks/tables.py DIRECTORY   # its subdirectories have train.csv and test.csv
"""

import argparse
from functools import partial
from pathlib import Path

import partita
from common import (
    PROCESSES,
    SAMPLED_ROW_COUNT,
    describe_hardware,
    find_table_directories,
    format_estimate,
    print_table,
    time_call,
)


def evaluate_table(directory: Path, process: str, output_directory: Path | None) -> list[object]:
    train_path, test_path = directory / "train.csv", directory / "test.csv"
    model, seconds = time_call(partial(partita.fit, train_path, process=process, quiet=True))
    synthetic = model.sample(SAMPLED_ROW_COUNT, seed=0)
    if output_directory is not None:
        synthetic.to_csv(output_directory / f"{directory.name}-{process}.csv", index=False)
    scores = partita.evaluate(test_path, synthetic, train_path)
    return [
        directory.name,
        process,
        f"{seconds:.0f}",
        model.default_steps,
        format_estimate(scores["auc"], scores["auc_error"]),
        f"{scores['copying']:.2f}",
        f"{scores['near_copies']:.3f}",
        f"{scores['zeros']:.3f}",
        scores["violations"],
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--keep", type=Path, help="a directory for the samples")
    arguments = parser.parse_args()
    print(describe_hardware())
    score_titles = ["AUC", "Copying", "Near copies", "Zeros", "Violations"]
    print_table(
        ["Table", "Process", "Seconds", "Calls", *score_titles],
        (
            evaluate_table(directory, process, arguments.keep)
            for directory in find_table_directories(arguments.directory)
            for process in PROCESSES
        ),
    )


if __name__ == "__main__":
    main()
