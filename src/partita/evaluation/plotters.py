"""Figures of a model's samples and chains, for each modality."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure

from partita.data.images.latent_codec import LatentCodec
from partita.data.images.pixel_codec import PixelCodec
from partita.data.space import Modality
from partita.data.tables.mixed_codec import AnyTableCodec
from partita.evaluation import figures, table_figures
from partita.model import ChainTrace, Model

_MAX_SNAPSHOT_COUNT = 10
_CHAIN_IMAGE_COUNT = 3
_PREVIEW_COLUMN_COUNT = 8
_PREVIEW_ROW_COUNT = 4


class Plotter(Protocol):
    """Plots the data of one codec.

    Attributes:
        preview_count: The number of samples that `plot_preview` needs.
    """

    preview_count: int

    def plot_samples(self, samples: Mapping[str, Any]) -> Figure:
        """Compare sets of samples, by title. Each is of the type of `RawData.content`."""

    def plot_preview(self, samples: Any) -> Figure:
        """Plot one set of generated samples."""

    def plot_trace(self, trace: ChainTrace) -> Figure:
        """Decode `trace`, and plot each of its chains from left to right."""


class TablePlotter:
    preview_count = 1000

    def __init__(self, codec: AnyTableCodec) -> None:
        self._codec = codec

    def plot_samples(self, samples: Mapping[str, pd.DataFrame]) -> Figure:
        schema = self._codec.schema
        matrices = {title: schema.parse_table(table) for title, table in samples.items()}
        return table_figures.plot_tables(matrices, schema)

    def plot_preview(self, samples: pd.DataFrame) -> Figure:
        return self.plot_samples({"generated": samples})

    def plot_trace(self, trace: ChainTrace) -> Figure:
        """Use ternary plots if a composition has three parts, or else the first two columns."""
        schema = self._codec.schema
        columns = table_figures.find_ternary_columns(schema)
        snapshot_count = len(trace.forward)
        figure = Figure((1.9 * snapshot_count, 6), layout="constrained")
        grid = figure.subplots(len(trace), snapshot_count, squeeze=False)
        for row, (name, snapshots) in zip(grid, trace._asdict().items(), strict=True):
            for index, (axes, snapshot) in enumerate(zip(row, snapshots, strict=True)):
                matrix = schema.parse_table(self._codec.decode(snapshot))
                title = f"{name} {index + 1}"
                if columns is None:
                    table_figures.plot_scatter(axes, matrix[:, :2], title)
                else:
                    part_names = schema.modeled_names[columns]
                    table_figures.plot_ternary(axes, matrix[:, columns], part_names, title)
        return figure


class ImagePlotter:
    preview_count = _PREVIEW_COLUMN_COUNT * _PREVIEW_ROW_COUNT

    def __init__(self, codec: PixelCodec | LatentCodec) -> None:
        self._codec = codec

    def plot_samples(self, samples: Mapping[str, np.ndarray]) -> Figure:
        return figures.plot_image_grids(samples)

    def plot_preview(self, samples: np.ndarray) -> Figure:
        return figures.plot_image_grids(
            {"generated": samples}, _PREVIEW_COLUMN_COUNT, _PREVIEW_ROW_COUNT
        )

    def plot_trace(self, trace: ChainTrace) -> Figure:
        image_sets = {
            name: self._codec.decode(torch.stack(snapshots, 1)[:_CHAIN_IMAGE_COUNT].flatten(0, 1))
            for name, snapshots in trace._asdict().items()
        }
        return figures.plot_image_grids(image_sets, len(trace.reverse), _CHAIN_IMAGE_COUNT)


# Each is constructed from a codec of its modality.
PLOTTERS: dict[Modality, Callable[[Any], Plotter]] = {"table": TablePlotter, "image": ImagePlotter}


def create_plotter(model: Model) -> Plotter:
    return PLOTTERS[model.codec.space.modality](model.codec)


def plot_chains(model: Model, steps: int | None, sampler: str | None, seed: int) -> Figure:
    """Plot a reverse chain with its estimates, and a forward chain from its samples.

    The layout is that of GDD's Figure 1. The options are those of `Model.sample`.
    """
    trace = model.trace_chains(
        _CHAIN_IMAGE_COUNT, _MAX_SNAPSHOT_COUNT, steps=steps, sampler=sampler, seed=seed
    )
    return create_plotter(model).plot_trace(trace)
