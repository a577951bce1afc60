"""The demo: train on a mixed table, on images and on compositions, and plot the samples."""

from pathlib import Path

import numpy as np
import pandas as pd

from partita.cli import demo_data
from partita.evaluation import figures
from partita.evaluation.plotters import create_plotter
from partita.evaluation.scores import evaluate
from partita.model import Model
from partita.runtime.files import require_unused_path
from partita.training.fit import fit

_DEFAULT_DIRECTORY_NAME = "partita-demo"
# The fraction of the training time that each model gets. Digits and histograms have two each.
_ORDER_TIME_FRACTION = 0.14
_DIGIT_TIME_FRACTION = 0.28
_HISTOGRAM_TIME_FRACTION = 0.15
_PRINTED_ROW_COUNT = 6
_DIGIT_COUNT = 100
_DIGIT_STEP_COUNTS = (1, 2, 4)
_HISTOGRAM_STEP_COUNT = 2
_HOLDOUT_FRACTION = 0.3


def run_demo(directory: Path | None, minutes: float = 1.6, device: str | None = None) -> None:
    """Write the results to a new `directory`. `minutes` is the total for all five models."""
    directory = directory or _find_unused_directory()
    require_unused_path(directory)
    _run_order_demo(directory, _ORDER_TIME_FRACTION * minutes, device)
    _run_digit_demo(directory, _DIGIT_TIME_FRACTION * minutes, device)
    _run_histogram_demo(directory, _HISTOGRAM_TIME_FRACTION * minutes, device)
    print(f"\nThe models, samples and figures are in {directory}:")
    for path in sorted(directory.glob("*.png")):
        print(f"  {path}")


def _find_unused_directory() -> Path:
    directory = Path(_DEFAULT_DIRECTORY_NAME)
    suffix = 1
    while directory.exists():
        suffix += 1
        directory = Path(f"{_DEFAULT_DIRECTORY_NAME}-{suffix}")
    return directory


def _split_rows(table: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the training rows and the held-out ones."""
    holdout = table.sample(frac=_HOLDOUT_FRACTION, random_state=0)
    return table.drop(holdout.index), holdout


def _report_rows(
    holdout: pd.DataFrame, synthetic: pd.DataFrame, train: pd.DataFrame, stem: Path
) -> None:
    """Print the scores of `synthetic`, and write it and its figure to `stem` with a suffix."""
    synthetic.to_csv(stem.with_suffix(".csv"), index=False)
    scores = evaluate(holdout, synthetic, train, picture=stem.with_suffix(".png"))
    print(
        f"\nBoosted trees separate generated from real rows with AUC {scores['auc']:.2f} "
        f"(chance is 0.5). Rows that violate a constraint, sum or bound: {scores['violations']}."
    )


def _run_order_demo(directory: Path, minutes: float, device: str | None) -> None:
    train, holdout = _split_rows(demo_data.generate_orders())
    print("A made-up table of orders, whose constraints are detected:")
    model = fit(train, minutes=minutes, device=device)
    model.save(directory / "orders-model")
    synthetic = pd.DataFrame(model.sample(len(holdout), seed=0))
    print(f"\n{synthetic.head(_PRINTED_ROW_COUNT).to_string(index=False, na_rep='')}")
    _report_rows(holdout, synthetic, train, directory / "orders")


def _run_digit_demo(directory: Path, minutes: float, device: str | None) -> None:
    images, labels = demo_data.load_digits()
    print("\nHandwritten digits, with a cluster for each digit:")
    clustered = fit(images, labels, clusters="labels", minutes=minutes, device=device)
    print("\nThe same, with no clusters:")
    baseline = fit(images, clusters=1, minutes=minutes, device=device)
    clustered.save(directory / "digits-model")

    def sample_images(model: Model, step_count: int | None = None) -> np.ndarray:
        return np.asarray(model.sample(_DIGIT_COUNT, steps=step_count, seed=0))[..., None]

    plotter = create_plotter(clustered)
    samples = {"real": images[:_DIGIT_COUNT, ..., None], "generated": sample_images(clustered)}
    figures.save_figure(plotter.plot_samples(samples), directory / "digits.png")
    few_step_samples = {
        f"{name}, {_format_call_count(step_count)}": sample_images(model, step_count)
        for name, model in (("no clusters", baseline), ("10 clusters", clustered))
        for step_count in _DIGIT_STEP_COUNTS
    }
    figures.save_figure(plotter.plot_samples(few_step_samples), directory / "digits-few-steps.png")


def _run_histogram_demo(directory: Path, minutes: float, device: str | None) -> None:
    train, holdout = _split_rows(demo_data.load_color_histograms())
    print("\nColour histograms of patches of two photographs, with Dirichlet noise:")
    clustered = fit(train, process="dirichlet", minutes=minutes, device=device)
    print("\nThe same, with no clusters:")
    baseline = fit(train, process="dirichlet", clusters=1, minutes=minutes, device=device)
    clustered.save(directory / "histograms-model")

    def sample_rows(model: Model, step_count: int | None = None) -> pd.DataFrame:
        return pd.DataFrame(model.sample(len(holdout), steps=step_count, seed=0))

    _report_rows(holdout, sample_rows(clustered), train, directory / "histograms")
    few_step_samples = {"real": holdout} | {
        f"{name}, {_HISTOGRAM_STEP_COUNT} calls": sample_rows(model, _HISTOGRAM_STEP_COUNT)
        for name, model in (("no clusters", baseline), ("clusters", clustered))
    }
    figure = create_plotter(clustered).plot_samples(few_step_samples)
    figures.save_figure(figure, directory / "histograms-few-steps.png")


def _format_call_count(count: int) -> str:
    return "1 network call" if count == 1 else f"{count} network calls"
