"""Small sets of bounded, grouped data, on which GDD claims its advantage."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import softmax
from sklearn.cluster import KMeans

PART_COUNT = 32
CROP_SIZE = 3
TILE_STRIDE = 5
CLASS_COUNT = 4
TABLE_NETWORK = {"type": "mlp", "width": 96, "blocks": 1}
IMAGE_NETWORK = {"type": "unet", "widths": [32], "blocks": 1, "embedding": 64}


class Splits(NamedTuple):
    """Disjoint samples, the `settings` of every model of them, and GDD's `groups`."""

    train: Any
    validation: Any
    test: Any
    settings: dict[str, Any]
    groups: str | None = None


def load_composition(directory: Path) -> Splits:
    """The most abundant parts of a table and the sum of the others, in thousandths."""
    train, test = (pd.read_csv(directory / f"{name}.csv") for name in ("train", "test"))
    names = train.mean().nlargest(PART_COUNT - 1).index

    def merge_parts(table: pd.DataFrame) -> pd.DataFrame:
        parts = np.column_stack([table[names], table.drop(columns=names).sum(axis=1)])
        return _convert_to_table(parts[:, None], total=1000)

    train = merge_parts(train).sample(frac=1, random_state=0)
    validation_count = len(train) // 4
    settings = {"network": TABLE_NETWORK, "parts": _list_parts(1, PART_COUNT)}
    return Splits(train[validation_count:], train[:validation_count], merge_parts(test), settings)


def load_bands(path: Path) -> Splits:
    """Disjoint crops of the scene whose overlapping tiles, in row-major order, are in `path`."""
    tiles = np.load(path)["images"].astype(np.float32)
    row_length, band_count = math.isqrt(len(tiles)), tiles.shape[3]
    corners = tiles[:, :TILE_STRIDE, :TILE_STRIDE].reshape(row_length, row_length, TILE_STRIDE, -1)
    scene = corners.swapaxes(1, 2).reshape(row_length * TILE_STRIDE, -1, band_count)
    windows = np.lib.stride_tricks.sliding_window_view(scene, (CROP_SIZE, CROP_SIZE, band_count))
    crops = windows[::CROP_SIZE, ::CROP_SIZE].reshape(-1, CROP_SIZE, CROP_SIZE, band_count)
    crops = np.random.default_rng(0).permutation(crops)
    train, validation, test = np.split(crops, [len(crops) // 2, 3 * len(crops) // 4])
    return Splits(_add_symmetries(train), validation, test, {"network": IMAGE_NETWORK}, "pixel")


def load_probabilities(path: Path) -> Splits:
    """Each pixel of `load_bands` as percentages of classes, from soft k-means on its spectrum."""
    bands = load_bands(path)
    spectra = bands.train.reshape(-1, bands.train.shape[3])
    kmeans = KMeans(CLASS_COUNT, random_state=0).fit(spectra)
    temperature = 2 * kmeans.inertia_ / len(spectra)

    def classify_pixels(crops: np.ndarray) -> pd.DataFrame:
        distances = kmeans.transform(crops.reshape(-1, crops.shape[3]))
        probabilities = softmax(-(distances**2) / temperature, axis=1)
        return _convert_to_table(probabilities.reshape(len(crops), -1, CLASS_COUNT), total=100)

    settings = {"network": TABLE_NETWORK, "parts": _list_parts(CROP_SIZE**2, CLASS_COUNT)}
    return Splits(*map(classify_pixels, bands[:3]), settings)


def _add_symmetries(crops: np.ndarray) -> np.ndarray:
    images = np.concatenate([crops, crops[:, ::-1]])
    return np.concatenate([np.rot90(images, turn_count, (1, 2)) for turn_count in range(4)])


def _convert_to_table(parts: np.ndarray, total: int) -> pd.DataFrame:
    """Round each of the G compositions in `parts`, (N, G, K), to integers that sum to `total`."""
    cumulative = parts.cumsum(2)
    counts = np.diff((total * cumulative / cumulative[..., -1:]).round(), prepend=0).astype(int)
    names = [f"g{group}p{part}" for group, part in np.ndindex(parts.shape[1:])]
    return pd.DataFrame(counts.reshape(len(parts), -1), columns=names)


def _list_parts(group_count: int, part_count: int) -> list[str]:
    return [f"g{group}p0..g{group}p{part_count - 1}" for group in range(group_count)]
