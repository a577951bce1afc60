"""Compare the samplers on tables at each number of steps, on a split of the training rows.

python benchmarks/table_samplers.py TRAIN.csv...
"""

import argparse
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import partita
from common import SAMPLED_ROW_COUNT, describe_hardware, format_estimate, print_table

STEP_COUNTS = (1, 2, 4, 10)
SAMPLERS = ("cluster-ode", "dpm-solver", "sn", "ddpm")
HOLDOUT_FRACTION = 0.3


class Trial(NamedTuple):
    model: partita.Model
    holdout: pd.DataFrame


def fit_trial(path: str) -> Trial:
    table = pd.read_csv(path)
    holdout = table.sample(frac=HOLDOUT_FRACTION, random_state=0)
    return Trial(partita.fit(table.drop(holdout.index), quiet=True), holdout)


def measure_mean_auc(trials: Sequence[Trial], **options: Any) -> str:
    """Return the mean AUC and its standard error, with `options` of `Model.sample`."""
    results = [
        partita.evaluate(holdout, model.sample(SAMPLED_ROW_COUNT, seed=0, **options))
        for model, holdout in trials
    ]
    aucs, errors = np.array([(scores["auc"], scores["auc_error"]) for scores in results]).T
    return format_estimate(aucs.mean(), np.linalg.norm(errors) / len(errors), digits=3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+")
    trials = [fit_trial(path) for path in parser.parse_args().tables]
    baseline = measure_mean_auc(trials, steps=0)
    print(f"{describe_hardware()}. The clusters' Gaussians alone: {baseline}")
    rows = (
        [name, *(measure_mean_auc(trials, sampler=name, steps=count) for count in STEP_COUNTS)]
        for name in SAMPLERS
    )
    print_table(["Mean AUC, by steps", *STEP_COUNTS], rows)


if __name__ == "__main__":
    main()
