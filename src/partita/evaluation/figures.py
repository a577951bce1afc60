"""Image grids, loss curves, and saving a figure. No function uses pyplot's global state."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from partita.errors import PartitaError
from partita.evaluation.pixels import convert_to_rgb, infer_display_range, tile_images
from partita.runtime.files import require_unused_path, write_atomically

_DPI = 110
_MAX_PANELS_PER_ROW = 3
# In inches.
_PANEL_WIDTH = 4.5
_WIDE_PANEL_WIDTH = 12
_TITLE_HEIGHT = 0.35


def validate_figure_path(path: Path, parameter: str) -> None:
    """Check the value of `parameter` before any time is spent on the figure."""
    require_unused_path(path)
    if path.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise PartitaError(f"`{parameter}` must end with .png, .pdf or .svg; got {path}.")


def save_figure(figure: Figure, path: Path, overwrite: bool = False) -> None:
    with write_atomically(path, overwrite) as temporary_path:
        figure.savefig(temporary_path, dpi=_DPI)


def select_even_indices(length: int, max_count: int) -> np.ndarray:
    """Return at most `max_count` evenly spaced indices into a sequence of `length` items."""
    return np.linspace(0, length - 1, min(length, max_count)).astype(int)


def plot_image_grids(
    image_sets: Mapping[str, np.ndarray], column_count: int = 10, row_count: int = 10
) -> Figure:
    """Plot a grid of each set of (N, H, W, C) images, by title, in the first set's range."""
    display_range = infer_display_range(next(iter(image_sets.values())))
    is_strip = 2 * row_count <= column_count
    panel_column_count = 1 if is_strip else min(len(image_sets), _MAX_PANELS_PER_ROW)
    panel_row_count = math.ceil(len(image_sets) / panel_column_count)
    is_wide = panel_column_count == 1 and row_count < column_count
    width = _WIDE_PANEL_WIDTH if is_wide else _PANEL_WIDTH
    height = width * row_count / column_count + _TITLE_HEIGHT
    figure = Figure((width * panel_column_count, height * panel_row_count), layout="constrained")
    for position, (title, images) in enumerate(image_sets.items(), 1):
        indices = select_even_indices(len(images), column_count * row_count)
        grid = tile_images(convert_to_rgb(images[indices], display_range), column_count)
        axes = figure.add_subplot(panel_row_count, panel_column_count, position)
        hide_axes(axes, title).imshow(grid, interpolation="nearest")
    return figure


def plot_loss_curves(curves: Mapping[str, Sequence[tuple[int, float]]]) -> Figure:
    """Plot each named sequence of (update, loss) pairs."""
    figure = Figure((6, 3.6), layout="constrained")
    axes = figure.add_subplot(xlabel="update", ylabel="loss")
    for name, points in curves.items():
        if points:
            axes.plot(*zip(*points, strict=True), marker=".", label=name)
    axes.legend()
    return figure


def hide_axes(axes: Axes, title: str) -> Axes:
    """Hide everything around the content of `axes` except `title`, and return `axes`."""
    axes.set_title(title, fontsize=10, parse_math=False)
    axes.set_axis_off()
    return axes
