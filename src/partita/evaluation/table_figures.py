"""Scatter plots, ternary plots and histograms of tables. No function uses pyplot's global state."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase

from partita.clusters.partition import compute_principal_axes
from partita.data.columns.base import FloatArray, ModeledColumn
from partita.data.columns.category import Category
from partita.data.columns.date import Date
from partita.data.tables.schema import Schema
from partita.evaluation import figures
from partita.evaluation.table_features import convert_to_seconds, rank_by_frequency
from partita.runtime import rng

HISTOGRAM_BIN_COUNT = 24

_MAX_ROW_COUNT = 5000
_MAX_POINT_COUNT = 1500
_PANELS_PER_ROW = 4
_MAX_HISTOGRAM_COUNT = 24
_HISTOGRAMS_PER_ROW = 4
_HISTOGRAM_QUANTILES = (0, 0.995)
_MAX_TITLE_LENGTH = 28
_MAX_BAR_COUNT = 8
_MAX_BAR_LABEL_LENGTH = 18
# As fractions of the axis, far enough from its ends that the labels fit.
_DATE_TICK_POSITIONS = np.array([0.2, 0.8])
# Over a shorter range, the ticks of an axis of dates also show the time.
_MIN_DATE_RANGE = np.timedelta64(3, "D")
_TRIANGLE_VERTICES = np.array([[0, 0], [1, 0], [0.5, math.sqrt(3) / 2]])


def plot_tables(
    matrices: Mapping[str, FloatArray], schema: Schema, columns: Sequence[int] | None = None
) -> Figure:
    """Plot each matrix of `schema`, by title, with parts as proportions.

    The top has projections on the first matrix's principal axes, and ternary plots if there is a
    composition of three parts. The bottom has histograms of the first of `columns`, which are
    indices into the matrix, or by default of evenly spaced columns.
    """
    names = schema.modeled_names
    tables = {
        title: schema.compute_shares(matrix[:_MAX_ROW_COUNT])[:, : len(names)]
        for title, matrix in matrices.items()
    }
    ternary_columns = find_ternary_columns(schema)
    panel_count = len(tables) if ternary_columns is None else 2 * len(tables)
    panel_row_count = math.ceil(panel_count / _PANELS_PER_ROW)
    if columns is None:
        columns = figures.select_even_indices(len(names), _MAX_HISTOGRAM_COUNT).tolist()
    histogram_columns = columns[:_MAX_HISTOGRAM_COUNT]
    histogram_row_count = math.ceil(len(histogram_columns) / _HISTOGRAMS_PER_ROW)
    heights = [3.4 * panel_row_count, 1.8 * histogram_row_count + 0.3]
    figure = Figure((12, sum(heights)), layout="constrained")
    top, bottom = figure.subfigures(2, squeeze=False, height_ratios=heights).flat

    panels = iter(np.ravel(top.subplots(panel_row_count, min(panel_count, _PANELS_PER_ROW))))
    for title, points in _project_on_principal_axes(_encode_one_hot(tables, schema)).items():
        plot_scatter(next(panels), points, f"{title}: principal axes")
    if ternary_columns is not None:
        for title, table in tables.items():
            plot_ternary(next(panels), table[:, ternary_columns], names[ternary_columns], title)
    for unused_panel in panels:
        unused_panel.remove()

    for position, column in enumerate(histogram_columns, 1):
        axes = bottom.add_subplot(histogram_row_count, _HISTOGRAMS_PER_ROW, position, yticks=[])
        samples = {title: table[:, column] for title, table in tables.items()}
        _plot_marginal(axes, samples, schema.modeled_columns[column])
    _add_legend(bottom, axes)
    return figure


def find_ternary_columns(schema: Schema) -> slice | None:
    """Return the columns of the first composition that has three parts."""
    return next(
        (group.columns for group in schema.compositions if group.stop - group.start == 3), None
    )


def plot_scatter(axes: Axes, points: np.ndarray, title: str) -> None:
    """Plot (N, 1) or (N, 2) `points`. All scatter plots of a figure share their limits."""
    axes.scatter(points[:, 0], points[:, -1], s=5, alpha=0.4, linewidths=0)
    siblings = [sibling for sibling in axes.figure.axes if sibling.get_label() == "scatter"]
    if siblings:
        axes.sharex(siblings[0])
        axes.sharey(siblings[0])
    axes.set(xticks=[], yticks=[], label="scatter")
    axes.set_title(title, fontsize=10, parse_math=False)


def plot_ternary(axes: Axes, parts: np.ndarray, names: Sequence[str], title: str) -> None:
    """Plot each row of `parts`, (N, 3), in a triangle whose vertices are the pure parts."""
    parts = parts[parts.sum(1) > 0][:_MAX_POINT_COUNT]
    points = parts / parts.sum(1, keepdims=True) @ _TRIANGLE_VERTICES
    axes.fill(*_TRIANGLE_VERTICES.T, fill=False, edgecolor="grey")
    axes.scatter(points[:, 0], points[:, 1], s=5, alpha=0.4, linewidths=0)
    for name, (x, y) in zip(names, _TRIANGLE_VERTICES, strict=True):
        offset = 0.02 if y > 0 else -0.07
        axes.text(x, y + offset, name, ha="center", fontsize=8, parse_math=False)
    figures.hide_axes(axes, title).set(aspect="equal", ylim=(-0.1, 0.97))


def plot_histograms(
    axes: Axes,
    samples: Mapping[str, np.ndarray],
    edges: np.ndarray,
    orientation: Literal["vertical", "horizontal"] = "vertical",
) -> None:
    """Overlay a histogram of each (N,) sample: the first filled in grey, the others as lines."""
    for index, (title, values) in enumerate(samples.items()):
        frequencies = np.histogram(values, edges)[0] / len(values)
        color = "0.85" if index == 0 else f"C{index - 1}"
        axes.stairs(
            frequencies, edges, fill=index == 0, color=color, label=title, orientation=orientation
        )


def _encode_one_hot(tables: Mapping[str, np.ndarray], schema: Schema) -> dict[str, np.ndarray]:
    """Replace each category with indicators of the first table's most frequent values."""
    reference = next(iter(tables.values()))
    number_count = len(schema.numbers)
    frequent_codes = {
        index: rank_by_frequency(reference[:, index])[0][:_MAX_BAR_COUNT]
        for index in range(number_count, reference.shape[1])
    }
    encoded = {}
    for title, table in tables.items():
        indicators = [table[:, [index]] == codes for index, codes in frequent_codes.items()]
        encoded[title] = np.hstack([table[:, :number_count], *indicators])
    return encoded


def _project_on_principal_axes(tables: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Standardise each table as the first, and project it on the first's two principal axes."""
    reference = np.ma.masked_invalid(next(iter(tables.values()))[:_MAX_POINT_COUNT])
    mean, std = reference.mean(0).filled(0), reference.std(0).filled(0)
    std[std == 0] = np.inf
    standardized = {
        title: np.nan_to_num((table[:_MAX_POINT_COUNT] - mean) / std)
        for title, table in tables.items()
    }
    points = torch.from_numpy(next(iter(standardized.values()))).float()
    principal_axes = compute_principal_axes(points, 2, rng.create_generator(0)).numpy()
    return {title: table @ principal_axes for title, table in standardized.items()}


def _plot_marginal(axes: Axes, samples: Mapping[str, np.ndarray], column: ModeledColumn) -> None:
    if isinstance(column, Category):
        _plot_category(axes, samples, column)
    else:
        reference = next(iter(samples.values()))
        low, high = 0, 1
        if np.isfinite(reference).any():
            low, high = np.nanquantile(reference, _HISTOGRAM_QUANTILES)
        plot_histograms(axes, samples, np.histogram_bin_edges([], HISTOGRAM_BIN_COUNT, (low, high)))
        axes.locator_params(nbins=3)
        if isinstance(column, Date):
            _set_date_ticks(axes, low + (high - low) * _DATE_TICK_POSITIONS, column)
    axes.set_title(str(column.name)[:_MAX_TITLE_LENGTH], fontsize=8, parse_math=False)
    axes.tick_params(labelsize=7)


def _plot_category(axes: Axes, samples: Mapping[str, np.ndarray], column: Category) -> None:
    """Plot a named bar for each of the most frequent values, for the others, and for NaN."""
    pooled = np.concatenate(list(samples.values()))
    codes = rank_by_frequency(pooled[pooled >= 0])[0][:_MAX_BAR_COUNT]
    labels = [str(column.choices[int(code)])[:_MAX_BAR_LABEL_LENGTH] for code in codes]
    labels += ["(other)", "(missing)"]

    def assign_bars(values: np.ndarray) -> np.ndarray:
        is_missing = np.isnan(values)
        return np.column_stack([values[:, None] == codes, ~is_missing, is_missing]).argmax(1)

    used_bars = np.unique(assign_bars(pooled))
    bars = {title: used_bars.searchsorted(assign_bars(values)) for title, values in samples.items()}
    plot_histograms(axes, bars, np.arange(len(used_bars) + 1) - 0.5, "horizontal")
    axes.set_yticks(range(len(used_bars)), [labels[bar] for bar in used_bars], parse_math=False)
    axes.set_xticks([])
    axes.invert_yaxis()


def _set_date_ticks(axes: Axes, ticks: FloatArray, column: Date) -> None:
    dates = convert_to_seconds(ticks, column).astype("datetime64[s]")
    shows_time = column.unit != "D" and dates[-1] - dates[0] < _MIN_DATE_RANGE
    labels = np.datetime_as_string(dates, "m" if shows_time else "D")
    axes.set_xticks(ticks, [label.replace("T", " ") for label in labels])


def _add_legend(figure: FigureBase, axes: Axes) -> None:
    handles, titles = axes.get_legend_handles_labels()
    figure.legend(handles, titles, loc="outside lower center", ncols=len(titles))
