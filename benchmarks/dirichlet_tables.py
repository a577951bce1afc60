"""Compare our Dirichlet recipe at 4 network calls with GDD's at 200, for equal training time.

python benchmarks/dirichlet_tables.py DIRECTORY   # its subdirectories have train.csv and test.csv
"""

import argparse
from pathlib import Path

import partita
from common import (
    SAMPLED_ROW_COUNT,
    describe_hardware,
    find_table_directories,
    format_estimate,
    print_table,
)

# The paper's process, loss and sampler, on untransformed shares. The paper specifies no network or
# learning rate for tables, so those are our defaults.
PUBLISHED_SETTINGS = {
    "recipe": "published",
    "encoding": "linear",
    "clusters": 1,
    "dirichlet": {"omega": 0.97},
}


def compare_recipes(directory: Path, minutes: float) -> list[str]:
    train_path, test_path = directory / "train.csv", directory / "test.csv"
    cells = [directory.name]
    for settings, step_count in ((PUBLISHED_SETTINGS, 200), ({}, 4)):
        model = partita.fit(
            train_path, process="dirichlet", minutes=minutes, quiet=True, **settings
        )
        synthetic = model.sample(SAMPLED_ROW_COUNT, steps=step_count, seed=0)
        scores = partita.evaluate(test_path, synthetic, train_path)
        cells += [format_estimate(scores["auc"], scores["auc_error"]), f"{scores['copying']:.2f}"]
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--minutes", type=float, default=0.5)
    arguments = parser.parse_args()
    print(f"{describe_hardware()}, at most {arguments.minutes} minutes of training each")
    directories = find_table_directories(arguments.directory)
    print_table(
        ["Table", "Paper's, 200 calls: AUC", "copying", "Ours, 4 calls: AUC", "copying"],
        (compare_recipes(directory, arguments.minutes) for directory in directories),
    )


if __name__ == "__main__":
    main()
