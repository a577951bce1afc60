"""The power and the error rates of simulated studies: their table and their figure."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy import stats

from partita.data.columns.base import ColumnName, FloatArray
from partita.studies.hypothesis_tests import adjust_p_values

_CONFIDENCE_LEVEL = 0.95
_ERROR_RATE_TITLES = {"fdr": "false discovery rate", "fpr": "false positive rate, uncorrected"}


def summarize_studies(
    p_values: FloatArray, names: Sequence[ColumnName], folds: Mapping[str, float], alpha: float
) -> list[dict[str, Any]]:
    """Return a row of rates for each part with an effect, or one row if there is none.

    Args:
        p_values: Those of each replicate and part, (R, P), with NaN for an untested part.
        names: The names of the P parts.
        folds: The planted fold of some parts, by name as text.
        alpha: The significance level.
    """
    part_folds = np.array([folds.get(str(name), 1.0) for name in names], float)
    is_null = part_folds == 1
    is_discovery = np.array([adjust_p_values(row) for row in p_values]) <= alpha
    false_discovery_proportions = is_discovery[:, is_null].sum(1) / is_discovery.sum(1).clip(1)
    tested_counts = (~np.isnan(p_values[:, is_null])).sum(1)
    false_positive_counts = (p_values[:, is_null] <= alpha).sum(1)
    false_positive_proportions = (false_positive_counts / tested_counts.clip(1))[tested_counts > 0]
    error_rates = _estimate_rate("fdr", false_discovery_proportions)
    error_rates |= _estimate_rate("fpr", false_positive_proportions)
    rows = [
        {"part": names[index], "fold": part_folds[index]}
        | _estimate_rate("power", is_discovery[:, index])
        for index in np.flatnonzero(~is_null).tolist()
    ]
    return [row | error_rates for row in rows] or [error_rates]


def plot_rates(table: pd.DataFrame, alpha: float) -> Figure:
    """Plot the power of each part, if any, and the error rates against the sample size."""
    curves_by_title = {
        "error rate": [
            (title, name, table.drop_duplicates("sample_size"))
            for name, title in _ERROR_RATE_TITLES.items()
        ]
    }
    if "power" in table:
        power_curves = [
            (f"{part} × {rows['fold'].iloc[0]:g}", "power", rows)
            for part, rows in table.groupby("part", sort=False)
        ]
        curves_by_title = {"power": power_curves} | curves_by_title
    figure = Figure((5.5 * len(curves_by_title), 4), layout="constrained")
    for position, (title, curves) in enumerate(curves_by_title.items(), 1):
        axes = figure.add_subplot(
            1, len(curves_by_title), position, xlabel="samples in each arm", ylabel=title
        )
        if title != "power":  # the default colours stand for parts
            axes.set_prop_cycle(color=["black", "darkgray"])
        lines = []
        for _, name, rows in curves:
            sizes, low, high = rows["sample_size"], rows[f"{name}_low"], rows[f"{name}_high"]
            (line,) = axes.plot(sizes, rows[name], marker="o")
            axes.vlines(sizes, low, high, line.get_color())
            lines.append(line)
        axes.set_xticks(table["sample_size"].unique())
        axes.set_ylim(0, 1.03 if title == "power" else None)
        for text in axes.legend(lines, [label for label, _, _ in curves]).get_texts():
            text.set_parse_math(False)
    axes.axhline(alpha, color="gray", linestyle=":")
    return figure


def _estimate_rate(name: str, proportions: np.ndarray) -> dict[str, float]:
    """Return the mean of `proportions`, (R,), with the ends of its Wilson interval.

    The interval is that of the number of binary trials whose mean has the same variance. That is
    R for binary outcomes, and more for a proportion of many parts, however they are correlated.
    """
    low = mean = high = math.nan
    if len(proportions):
        mean, variance = float(proportions.mean()), float(proportions.var())
        is_constant = (proportions == proportions[0]).all()
        trial_count = len(proportions) * (1 if is_constant else mean * (1 - mean) / variance)
        weight = stats.chi2.ppf(_CONFIDENCE_LEVEL, 1) / trial_count  # z² / trials
        center = (mean + weight / 2) / (1 + weight)
        half_width = math.sqrt(weight * mean * (1 - mean) + weight**2 / 4) / (1 + weight)
        low, high = np.clip([center - half_width, center + half_width], 0, 1).tolist()
    return {name: mean, f"{name}_low": low, f"{name}_high": high}
