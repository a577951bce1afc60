import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import settings

import partita
from partita.cli.app import main

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")

TINY_MLP = {"type": "mlp", "width": 16, "blocks": 1}
TINY_UNET = {"type": "unet", "widths": [8, 8], "embedding": 8, "time_width": 8}


def quick_fit(data, labels=None, **changes):
    """A few updates of a tiny network: enough for every weight to matter."""
    is_table = isinstance(data, pd.DataFrame) or getattr(data, "ndim", 4) <= 2
    defaults = {"network": TINY_MLP if is_table else TINY_UNET, "batch_size": 16, "updates": 5}
    return partita.fit(data, labels, quiet=True, **defaults | changes)


def make_soils(count, seed=0):
    """Two kinds of soil: percentages with exact zeros, a signed reading and a whole number."""
    random = np.random.default_rng(seed)
    sandy = random.random(count) < 0.7
    parts = random.gamma(np.where(sandy[:, None], [20, 5, 2], [3, 8, 15]))
    parts[:, 2] *= ~sandy | (random.random(count) < 0.6)
    tenths = random.multinomial(1000, parts / parts.sum(1, keepdims=True))
    table = pd.DataFrame(tenths / 10, columns=["sand", "silt", "clay"])
    table["charge"] = (table["clay"] / 10 - 2 + 0.5 * random.normal(size=count)).round(2)
    table["depth"] = random.integers(1, 6, count) * 10
    table["kind"] = np.where(sandy, "sandy", "heavy")
    return table


def make_counts(count, seed=0):
    """Reads of six species, at depths from hundreds to thousands."""
    random = np.random.default_rng(seed)
    depths = random.lognormal(7, 0.5, count).astype(int)
    counts = random.multinomial(depths, random.dirichlet([20, 10, 6, 3, 1, 0.2], count))
    return pd.DataFrame(counts, columns=[f"otu{number}" for number in range(6)])


def make_bars(count, shape=(8, 8, 3), seed=0):
    """Images whose top half (label 0) or bottom half (label 1) is bright."""
    random = np.random.default_rng(seed)
    labels = np.arange(count) % 2
    bright = (np.arange(shape[0]) >= shape[0] / 2) == labels[:, None]
    images = random.integers(0, 60, (count, *shape)) + 190 * bright[..., None, None]
    return images.astype(np.uint8), labels


def make_squares(count):
    """One bright square on a dark background: far from any Gaussian."""
    corners = np.random.default_rng(0).integers(0, 6, (count, 2, 1))
    inside = (np.arange(8) >= corners) & (np.arange(8) < corners + 3)
    return 255 * (inside[:, 0, :, None] & inside[:, 1, None]).astype(np.uint8)


@pytest.fixture(autouse=True)
def accept_random_networks(monkeypatch):
    """The tests' checkpoints have random weights, so `adopt` would find any data a mismatch."""
    monkeypatch.setattr("partita.training.mismatch._TOLERANCE", float("inf"))


@pytest.fixture(scope="session")
def soils():
    return make_soils(600)


@pytest.fixture(scope="session", params=["gaussian", "dirichlet"])
def soil_model(request, soils):
    network = TINY_MLP | {"width": 32}
    options = {"label": "kind", "network": network, "batch_size": 128, "updates": 200}
    return quick_fit(soils, process=request.param, learning_rate=0.01, **options)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command line in a temporary directory, and returns its output or its error."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["partita", *line.split()])
        with pytest.raises(SystemExit) as exit_info:
            main()
        output = capsys.readouterr()
        return exit_info.value.code or output.out + output.err

    return run
