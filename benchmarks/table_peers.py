"""Compare table sampling with a Gaussian copula, TVAE, ARF, ForestDiffusion and plain diffusion.

pip install copulas ctgan arfpy ForestDiffusion
python benchmarks/table_peers.py DIRECTORY   # it has train.csv and test.csv, with numeric columns
"""

import argparse
import contextlib
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

import partita
from common import (
    SAMPLED_ROW_COUNT,
    describe_hardware,
    format_milliseconds,
    format_ratios,
    print_table,
    time_call,
    time_interleaved,
)

type SampleFunction = Callable[[], ArrayLike]

BASELINE_NAME = "partita, 4 calls"


def fit_partita(table: pd.DataFrame) -> SampleFunction:
    return partial(partita.fit(table, quiet=True).sample, SAMPLED_ROW_COUNT)


def fit_plain_diffusion(table: pd.DataFrame, **settings: object) -> SampleFunction:
    """Fit noise prediction on ranks, with our codec and by default our network's size."""
    model = partita.fit(table, recipe="published", clusters=1, minutes=0.5, quiet=True, **settings)
    return partial(model.sample, SAMPLED_ROW_COUNT, sampler="dpm-solver", steps=25)


def fit_copula(table: pd.DataFrame) -> SampleFunction:
    from copulas.multivariate import GaussianMultivariate
    from copulas.univariate import BetaUnivariate

    model = GaussianMultivariate(BetaUnivariate)  # SDV's default marginal
    model.fit(table)
    return partial(model.sample, SAMPLED_ROW_COUNT)


def fit_tvae(table: pd.DataFrame) -> SampleFunction:
    from ctgan import TVAE

    model = TVAE()
    model.fit(table)
    return partial(model.sample, SAMPLED_ROW_COUNT)


def fit_arf(table: pd.DataFrame) -> SampleFunction:
    np.in1d = np.isin  # arfpy uses a name that NumPy 2.4 removed
    from arfpy.arf import arf

    model = arf(table.astype(float), verbose=False)
    model.forde()
    return partial(model.forge, SAMPLED_ROW_COUNT)


def fit_forest_diffusion(table: pd.DataFrame) -> SampleFunction:
    """`duplicate_K` is 5 instead of 100, to fit in minutes. The number of trees is unchanged."""
    from ForestDiffusion import ForestDiffusionModel

    model = ForestDiffusionModel(table.to_numpy(float), duplicate_K=5, n_batch=0)
    return partial(model.generate, batch_size=SAMPLED_ROW_COUNT)


METHODS = {
    BASELINE_NAME: fit_partita,
    "plain diffusion, 25 calls": fit_plain_diffusion,
    "the same, 256 wide": partial(fit_plain_diffusion, network={"type": "mlp", "width": 256}),
    "Gaussian copula": fit_copula,
    "TVAE": fit_tvae,
    "ARF": fit_arf,
    "ForestDiffusion": fit_forest_diffusion,
}


def count_decimals(column: pd.Series) -> int:
    return next(decimals for decimals in range(16) if column.round(decimals).equals(column))


def match_format(samples: ArrayLike, table: pd.DataFrame) -> pd.DataFrame:
    """Clip and round `samples` like `table`, so that bounds and decimals do not identify them."""
    frame = pd.DataFrame(np.asarray(samples), columns=table.columns)
    decimals = {name: count_decimals(column) for name, column in table.items()}
    return frame.clip(table.min(), table.max(), axis=1).round(decimals)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    directory = parser.parse_args().directory
    table = pd.read_csv(directory / "train.csv")
    sample_functions: dict[str, SampleFunction] = {}
    fit_seconds: dict[str, float] = {}
    with contextlib.redirect_stdout(sys.stderr):
        for name, fit in METHODS.items():
            sample_functions[name], fit_seconds[name] = time_call(partial(fit, table))
        sample_seconds = time_interleaved(sample_functions, round_count=7)

    def evaluate_method(name: str) -> list[object]:
        synthetic = match_format(sample_functions[name](), table)
        scores = partita.evaluate(directory / "test.csv", synthetic)
        return [
            name,
            f"{fit_seconds[name]:.0f}",
            format_milliseconds(sample_seconds[name]),
            format_ratios(sample_seconds[name], sample_seconds[BASELINE_NAME], digits=1),
            f"{scores['auc']:.2f}",
        ]

    print(f"{describe_hardware()}, {directory.name}")
    print_table(
        ["Method", "Fitting, s", f"{SAMPLED_ROW_COUNT:,} rows, ms", "× ours", "AUC"],
        map(evaluate_method, METHODS),
    )


if __name__ == "__main__":
    main()
