"""Measure `complete` as a method of imputation.

python benchmarks/imputation.py accuracy TABLE.csv...   # beside missForest
python benchmarks/imputation.py coverage                # Rubin's rules, on simulated data
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.impute import IterativeImputer

import partita
from common import describe_hardware, print_table

MISSING_FRACTION = 0.2
MAX_ROW_COUNT = 5000
SIMULATED_ROW_COUNT = 1000
DRAW_COUNT = 10
SLOPE = 2.0
# Lower seeds were used to choose constants.
FIRST_SEED = 100
# The regressor of each simulated model, as a function of `x`.
REGRESSORS: dict[str, Callable[[pd.Series], pd.Series]] = {
    "linear": lambda x: x,
    "nonlinear": lambda x: np.sin(1.5 * x) + x / 2,
}


def measure_accuracy(path: Path, updates: int | None) -> list[object]:
    """Fit both methods to four fifths of the incomplete rows, and fill in the others."""
    table = pd.read_csv(path).select_dtypes("number").astype(float)
    table = table.sample(frac=1, random_state=0, ignore_index=True)[:MAX_ROW_COUNT]
    incomplete = table.mask(np.random.default_rng(0).random(table.shape) < MISSING_FRACTION)
    train, new = incomplete[len(table) // 5 :], incomplete[: len(table) // 5]
    model = partita.fit(train, updates=updates, quiet=True)
    trees = ExtraTreesRegressor(30, min_samples_leaf=2, max_features=0.5, n_jobs=-1, random_state=0)
    forest = IterativeImputer(trees, max_iter=4, tol=0).set_output(transform="pandas").fit(train)

    cells: list[object] = [path.parent.name]
    for fill in (partial(model.complete, estimate=True, seed=0), forest.transform):
        start = time.process_time()
        filled, seconds = fill(new), time.process_time() - start
        errors = ((filled - table) / table.std()).where(new.isna()).stack().dropna()
        cells += [f"{np.sqrt((errors**2).mean()):.3f}", f"{seconds:.2f}"]
    return cells


def run_replicate(name: str, seed: int, updates: int | None) -> tuple[float, bool]:
    """Return the pooled slope, and whether its 95% interval covers the true one."""
    random = np.random.default_rng(seed)
    table = pd.DataFrame(random.normal(size=(SIMULATED_ROW_COUNT, 3)), columns=["x", "z", "y"])
    table["y"] += SLOPE * REGRESSORS[name](table["x"])
    is_missing = random.logistic(size=len(table)) < 1.5 * table["x"] - 0.6
    table = table.assign(y=table["y"].mask(is_missing)).round(3)
    model = partita.fit(table, updates=updates, seed=seed, quiet=True)
    draws = model.complete(table, draws=DRAW_COUNT, steps=4, seed=seed)
    fits = [stats.linregress(REGRESSORS[name](draw["x"]), draw["y"]) for draw in draws]
    slopes = np.array([fit.slope for fit in fits])
    within = np.mean([fit.stderr**2 for fit in fits])
    between = (1 + 1 / DRAW_COUNT) * slopes.var(ddof=1)
    degrees = (DRAW_COUNT - 1) * (1 + within / between) ** 2
    half_width = stats.t.ppf(0.975, degrees) * np.sqrt(within + between)
    return slopes.mean(), abs(slopes.mean() - SLOPE) < half_width


def measure_coverage(name: str, replicate_count: int, updates: int | None) -> list[object]:
    seeds = range(FIRST_SEED, FIRST_SEED + replicate_count)
    results = [run_replicate(name, seed, updates) for seed in seeds]
    slopes, is_covered = np.array(results).T
    biases = 100 * (slopes / SLOPE - 1)
    return [name, f"{biases.mean():.1f} ± {stats.sem(biases):.1f}", f"{is_covered.mean():.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["accuracy", "coverage"])
    parser.add_argument("tables", type=Path, nargs="*")
    parser.add_argument("--updates", type=int, help="by default, the default time")
    parser.add_argument("--replicates", type=int, default=100)
    arguments = parser.parse_args()
    print(describe_hardware())
    if arguments.measure == "accuracy":
        print_table(
            ["Table", "RMSE", "Seconds", "missForest's RMSE", "Its seconds"],
            (measure_accuracy(path, arguments.updates) for path in arguments.tables),
        )
    else:
        print_table(
            ["Model", "Bias, %", "Coverage"],
            (
                measure_coverage(name, arguments.replicates, arguments.updates)
                for name in REGRESSORS
            ),
        )


if __name__ == "__main__":
    main()
