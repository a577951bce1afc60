"""Reproduce DC-DPM's Table 4 and Figure 1, with learnt and with exact denoisers.

python benchmarks/toys.py --picture toys.png
"""

import argparse
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn.cluster import KMeans

import partita
from common import describe_hardware, format_estimate, print_table
from exact_mixture import Mixture
from partita.evaluation import figures
from toy_data import COMPONENT_COUNTS, sample_toy_set
from toy_networks import (
    BATCH_SIZE,
    LEARNING_RATE,
    FourierMLP,
    sample_label_diffusion,
    train_label_model,
)

# Maps a number of points, and `steps`, to the points.
type SampleFunction = Callable[..., np.ndarray]

TRAINING_POINT_COUNT = 250_000
REFERENCE_POINT_COUNT = 1_000_000
PLOTTED_POINT_COUNT = 30_000
RESIDUAL_UPDATE_COUNT = 300
# The exact denoiser is that of a mixture of this many Gaussians.
GAUSSIAN_COUNT = 64
KMEANS_POINT_COUNT = 5000
BANDWIDTH = 10.0
MMD_SCALE = 1e5
MMD_BIN_EDGES = np.linspace(-6, 6, 601)
PLOT_BIN_EDGES = np.linspace(-4.5, 4.5, 91)

# The paper gives no settings. The cosine schedule fits its figures better than the linear one. That
# starts at σ = 20,000, where a predicted noise says nothing about the data, and a velocity does.
PUBLISHED_SETTINGS = {
    "recipe": "published",
    "schedule": "cosine",
    "target": "velocity",
    "learning_rate": LEARNING_RATE,
    "network": FourierMLP,
    "heads": {"share": 0.001},  # no method uses them
}
# A single Gaussian, fixed class and label diffusion.
PUBLISHED_METHODS = ("1 GS", "FC", "LD")
OUR_STEP_COUNTS = {"Gaussians alone": 0, "ours, 2 calls": 2}

# The number of scored points, by number of steps. Long chains have fewer, to limit the time.
SCORED_POINT_COUNTS = {10: 16_000, 20: 16_000, 30: 16_000, 100: 8000, 500: 4000}
# Table 4, times `MMD_SCALE`, by number of steps: `PUBLISHED_METHODS` for each data set in turn.
PUBLISHED_MMD = {
    10: [121.0, 33.44, 71.94, 149.1, 43.29, 44.30, 169.3, 21.07, 12.32,
         494.9, 54.94, 90.71, 211.1, 22.03, 16.62],
    20: [50.96, 18.90, 40.57, 40.36, 10.44, 10.12, 52.51, 20.48, 9.817,
         115.5, 19.88, 10.22, 90.04, 6.098, 3.801],
    30: [20.82, 10.86, 15.55, 21.38, 8.021, 3.508, 24.37, 17.64, 8.619,
         33.57, 12.18, 7.559, 45.70, 8.005, 1.572],
    100: [7.685, 5.066, 2.088, 5.724, 4.111, 0.759, 3.891, 9.002, 3.789,
          0.164, 7.913, -4.804, 6.364, 11.80, 5.768],
    500: [2.788, 8.017, 0.872, 3.935, 7.051, 2.590, 3.672, 6.658, 3.056,
          -1.301, 6.561, -2.912, 6.339, 7.945, 2.567],
}  # fmt: skip


class MMDScorer:
    """Unbiased MMD² against the data set `name`, with the kernel `exp(−‖x − y‖₁ / BANDWIDTH)`.

    The kernel is a product over the two axes, so histograms give it in time linear in the points.
    """

    def __init__(self, name: str) -> None:
        real, _ = sample_toy_set(name, REFERENCE_POINT_COUNT, seed=1)
        self._real_frequencies = compute_frequencies(real, MMD_BIN_EDGES)
        edges = MMD_BIN_EDGES[:-1]
        self._gram = np.exp(-np.abs(edges[:, None] - edges) / BANDWIDTH)

    def format_score(self, points: np.ndarray) -> str:
        """Format the scaled MMD² of `points`, (N, 2), and its standard error."""
        gram, count = self._gram, len(points)
        frequencies = compute_frequencies(points, MMD_BIN_EDGES)
        difference = frequencies - self._real_frequencies
        witness = gram @ difference @ gram
        mean_kernel = np.vdot(frequencies, gram @ frequencies @ gram)
        diagonal_bias = (1 - mean_kernel) * (1 / (count - 1) + 1 / REFERENCE_POINT_COUNT)
        value = np.vdot(difference, witness) - diagonal_bias
        variance = np.vdot(frequencies, witness**2) - np.vdot(frequencies, witness) ** 2
        return format_estimate(MMD_SCALE * value, MMD_SCALE * 2 * np.sqrt(variance / count), 0)


def compute_frequencies(points: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return the fraction of `points` in each square bin. Outliers count in the nearest."""
    return np.histogramdd(points.clip(edges[0], edges[-1]), (edges, edges))[0] / len(points)


def fit_mixture(points: np.ndarray, labels: np.ndarray) -> Mixture:
    """Fit Gaussians of equal variance to each component, by k-means."""
    means, clusters, squared_error = [], [], 0.0
    indices = np.empty(len(points), int)
    for label in range(label_count := labels.max() + 1):
        members = points[labels == label]
        kmeans = KMeans(GAUSSIAN_COUNT // label_count, random_state=0)
        kmeans.fit(members[:KMEANS_POINT_COUNT])
        indices[labels == label] = len(means) + kmeans.predict(members)
        squared_error -= kmeans.score(members)
        means.extend(kmeans.cluster_centers_)
        clusters += [label] * kmeans.n_clusters
    return Mixture(
        torch.tensor(np.array(means), dtype=torch.float32),
        torch.tensor(np.bincount(indices) / len(points), dtype=torch.float32),
        torch.tensor(clusters),
        squared_error / points.size,
    )


def fit_methods(name: str, update_count: int) -> dict[str, SampleFunction]:
    """Return the sample function of each method on the data set `name`."""
    points, labels = sample_toy_set(name, TRAINING_POINT_COUNT)
    fit = partial(partita.fit, encoding="raw", batch_size=BATCH_SIZE, quiet=True)
    unclustered = fit(points, clusters=1, updates=update_count, **PUBLISHED_SETTINGS)
    clustered = fit(points, labels, clusters="labels", updates=update_count, **PUBLISHED_SETTINGS)
    process = clustered.denoiser.process
    label_model = train_label_model(process, points, labels, update_count)
    divided = fit_mixture(points, labels)
    undivided = replace(divided, clusters=torch.zeros_like(divided.clusters))
    kernel = partita.DDPM(process)
    methods = {
        "1 GS": partial(unclustered.sample, sampler="ddpm", seed=1),
        "FC": partial(clustered.sample, sampler="ddpm", seed=1),
        "LD": partial(sample_label_diffusion, clustered, label_model, seed=1),
        "1 GS, exact": partial(undivided.sample_chain, process, kernel, merge="fixed"),
        "FC, exact": partial(divided.sample_chain, process, kernel, merge="fixed"),
        "LD, exact": partial(divided.sample_chain, process, kernel, merge="label"),
    }
    residual = fit(points, clusters=256, updates=RESIDUAL_UPDATE_COUNT)
    for method, step_count in OUR_STEP_COUNTS.items():
        methods[method] = partial(residual.sample, steps=step_count, seed=1)
    methods["real"] = lambda count: sample_toy_set(name, count, seed=2)[0]
    return methods


def generate_rows(name: str, methods: Mapping[str, SampleFunction]) -> Iterator[list[object]]:
    """Yield the data set's rows of Table 4. A cell has our network, the exact one and the paper."""
    scorer = MMDScorer(name)
    column = list(COMPONENT_COUNTS).index(name) * len(PUBLISHED_METHODS)
    for step_count, count in SCORED_POINT_COUNTS.items():
        cells = []
        for index, method in enumerate(PUBLISHED_METHODS):
            learnt, exact = (
                scorer.format_score(np.asarray(methods[key](count, steps=step_count)))
                for key in (method, f"{method}, exact")
            )
            cells.append(f"{learnt}; {exact}; {PUBLISHED_MMD[step_count][column + index]:.0f}")
        yield [step_count, *cells]
    for method in ("real", *OUR_STEP_COUNTS):
        yield [method, scorer.format_score(methods[method](max(SCORED_POINT_COUNTS.values())))]


def sample_panels(methods: Mapping[str, SampleFunction]) -> dict[str, np.ndarray]:
    """Return the points of each panel in a data set's row of the figure, by title."""
    panels = {"real": methods["real"](PLOTTED_POINT_COUNT)}
    for method in PUBLISHED_METHODS:
        panels[f"{method}, 10 calls"] = methods[method](PLOTTED_POINT_COUNT, steps=10)
    return panels | {method: methods[method](PLOTTED_POINT_COUNT) for method in OUR_STEP_COUNTS}


def plot_densities(rows: Sequence[Mapping[str, np.ndarray]]) -> Figure:
    """Plot a 2D histogram of each panel, on the colour scale of the first in its row."""
    column_count = len(rows[0])
    figure = Figure((2 * column_count, 2.15 * len(rows)), layout="constrained")
    axes_grid = figure.subplots(len(rows), column_count, squeeze=False)
    for axes_row, panels in zip(axes_grid, rows, strict=True):
        densities = [compute_frequencies(points, PLOT_BIN_EDGES) for points in panels.values()]
        for axes, title, density in zip(axes_row, panels, densities, strict=True):
            figures.hide_axes(axes, title).imshow(
                density.T, origin="lower", vmax=densities[0].max(), cmap="magma"
            )
    return figure


def main() -> None:
    names = list(COMPONENT_COUNTS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", default=names, choices=names)
    parser.add_argument("--updates", type=int, default=2500)
    parser.add_argument("--picture", type=Path)
    arguments = parser.parse_args()
    print(describe_hardware())
    panel_rows = []
    for name in arguments.sets:
        methods = fit_methods(name, arguments.updates)
        print_table([name, *PUBLISHED_METHODS], generate_rows(name, methods))
        if arguments.picture:
            panel_rows.append(sample_panels(methods))
    if arguments.picture:
        figures.save_figure(plot_densities(panel_rows), arguments.picture, overwrite=True)


if __name__ == "__main__":
    main()
