"""The sections of a table's report, which compare synthetic and baseline rows with real rows."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.spatial.distance import pdist
from scipy.special import entr

from partita.data.columns.base import FloatArray
from partita.data.tables.schema import Schema
from partita.evaluation.report import Section
from partita.evaluation.table_comparison import CANDIDATE_TITLES, Comparison
from partita.evaluation.table_distances import (
    compute_column_distances,
    compute_ks_distance,
    compute_pair_distances,
)
from partita.evaluation.table_features import select_dense_columns
from partita.evaluation.table_figures import HISTOGRAM_BIN_COUNT, plot_histograms, plot_tables

_MAX_PAIRWISE_ROW_COUNT = 300
_MAX_CORRELATED_COLUMN_COUNT = 200
_MAX_COMPOSITION_COUNT = 4
_LISTED_DISTANCE_COUNT = 10


def build_table_sections(matrices: Comparison, schema: Schema) -> Iterator[Section]:
    """Yield sections on columns, pairs, diversity and correlations, from matrices of `schema`."""
    matrices = matrices.subsample_rows()
    shares = matrices.apply_function(schema.compute_shares)
    names = schema.modeled_names
    by_column = [compute_column_distances(shares.real, rows, schema) for rows in shares.candidates]
    yield Section(
        "Ordination and marginals",
        "The columns that differ most from the real ones come first: numbers and dates by the "
        "Kolmogorov–Smirnov distance, and categories by total variation. Parts are proportions. "
        "Both sets are subsampled to one size, so other real rows show the sampling error.",
        _tabulate_distances("Column", by_column, lambda index: names[index]),
        plot_tables(matrices.to_titled_dict(), schema, list(by_column[0])),
    )
    if len(names) > 1:
        by_pair = [compute_pair_distances(shares.real, rows, schema) for rows in shares.candidates]
        yield Section(
            "Pairs of columns",
            "The total variation between the binned joint distributions, largest first.",
            _tabulate_distances("Pair", by_pair, lambda pair: " × ".join(names[i] for i in pair)),
        )
    for group in schema.compositions[:_MAX_COMPOSITION_COUNT]:
        parts = shares.select_columns(group.columns).apply_function(np.nan_to_num)
        yield _build_diversity_section(parts, schema.format_range(group))
    if len(schema.numbers) > 1:
        numbers = shares.select_columns(slice(len(schema.numbers)))
        columns = select_dense_columns(numbers.real, schema, _MAX_CORRELATED_COLUMN_COUNT)
        yield _build_correlation_section(numbers.select_columns(columns))


def _tabulate_distances[Key](
    title: str, distances: list[dict[Key, float]], format_key: Callable[[Key], str]
) -> list[list[str]]:
    """Return a header, each candidate's mean, and the first entries of the first candidate."""
    return [
        [title, *CANDIDATE_TITLES],
        _format_row("mean of all", (float(np.mean([*by_key.values()])) for by_key in distances)),
        *(
            _format_row(format_key(key), (by_key[key] for by_key in distances))
            for key in list(distances[0])[:_LISTED_DISTANCE_COUNT]
        ),
    ]


def _build_diversity_section(parts: Comparison, composition_name: str) -> Section:
    sparsity = parts.apply_function(lambda rows: (rows == 0).mean(1))
    prevalence = parts.apply_function(lambda rows: (rows > 0).mean(0))
    normalized = parts.apply_function(lambda rows: rows / rows.sum(1, keepdims=True).clip(1e-12))
    entropy = normalized.apply_function(lambda rows: entr(rows).sum(1))
    # Between proportions, the Bray–Curtis distance is half the city-block distance.
    distances = normalized.apply_function(
        lambda rows: pdist(rows[:_MAX_PAIRWISE_ROW_COUNT], "cityblock") / 2
    )
    figure = Figure((12, 3.2), layout="constrained")
    panels = figure.subplots(1, 4)
    return Section(
        f"Sparsity and diversity of {composition_name}",
        "Distances from the real rows: for prevalence the mean absolute difference over the parts, "
        "and otherwise the Kolmogorov–Smirnov distance. Other real rows show the sampling error.",
        [
            ["Distance", *CANDIDATE_TITLES],
            _compare_distributions(panels[0], sparsity, "Fraction of zeros"),
            _compare_elementwise(panels[1], prevalence, "Prevalence"),
            _compare_distributions(panels[2], entropy, "Alpha: Shannon"),
            _compare_distributions(panels[3], distances, "Beta: Bray–Curtis"),
        ],
        figure,
    )


def _build_correlation_section(matrices: Comparison) -> Section:
    figure = Figure((6, 4.5), layout="constrained")
    correlations = matrices.apply_function(_compute_rank_correlations)
    return Section(
        "Correlations",
        "A point for each pair of numeric columns. Points on the line agree with the real rows.",
        [
            ["Mean absolute difference", *CANDIDATE_TITLES],
            _compare_elementwise(figure.add_subplot(), correlations, "Rank correlation"),
        ],
        figure,
    )


def _compare_distributions(axes: Axes, samples: Comparison, title: str) -> list[str]:
    """Plot histograms, and return a table row of Kolmogorov–Smirnov distances."""
    edges = np.histogram_bin_edges(np.concatenate(samples), HISTOGRAM_BIN_COUNT)
    plot_histograms(axes, samples.to_titled_dict(), edges)
    axes.set(title=title, yticks=[])
    axes.legend(fontsize=8)
    distances = [compute_ks_distance(samples.real, values) for values in samples.candidates]
    return _format_row(title, distances)


def _compare_elementwise(axes: Axes, values: Comparison, title: str) -> list[str]:
    """Plot candidates against real values, and return a table row of mean absolute differences."""
    axes.axline((0, 0), slope=1, color="lightgrey", zorder=0)
    for name, candidate in zip(CANDIDATE_TITLES, values.candidates, strict=True):
        axes.scatter(values.real, candidate, s=8, alpha=0.5, linewidths=0, label=name)
    axes.set(title=title, xlabel="real")
    axes.legend(fontsize=8)
    differences = [np.abs(candidate - values.real).mean() for candidate in values.candidates]
    return _format_row(title, differences)


def _compute_rank_correlations(matrix: FloatArray) -> FloatArray:
    """Return Spearman's correlation for each pair of the D columns, (D (D − 1)/2,)."""
    ranks = pd.DataFrame(matrix).rank()
    standardized = ((ranks - ranks.mean()) / ranks.std(ddof=0)).fillna(0).to_numpy()
    return (standardized.T @ standardized / len(matrix))[np.triu_indices(matrix.shape[1], 1)]


def _format_row(title: str, values: Iterable[float]) -> list[str]:
    return [title, *(f"{value:.3f}" for value in values)]
