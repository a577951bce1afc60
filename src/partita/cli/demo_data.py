"""The demo's data: real images that scikit-learn includes, and a made-up table."""

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view
from sklearn import datasets

from partita.data.tables.rounding import apportion

_PATCH_SIZE = 12
_BIN_COUNT = 5
_CHANNEL_NAMES = ("red", "green", "blue")
_REGIONS = {
    "Leeds": "North",
    "York": "North",
    "Bath": "South",
    "Dover": "South",
    "Derby": "Midlands",
}
_PRICES = {"book": 12.0, "lamp": 35.0, "chair": 90.0}


def load_digits() -> tuple[np.ndarray, np.ndarray]:
    """Return 1,797 handwritten digits (Alpaydin and Kaynak), (N, 8, 8) in [0, 16], and labels."""
    digits = datasets.load_digits()
    return digits.images.astype(np.uint8), digits.target


def load_color_histograms() -> pd.DataFrame:
    """Return a row for each patch of two photographs.

    For each colour channel, five columns hold the percentage of pixels in each bin of intensity.
    """
    patches = []
    for photograph in datasets.load_sample_images().images:
        windows = sliding_window_view(photograph, (_PATCH_SIZE, _PATCH_SIZE), (0, 1))
        patches.append(windows[::_PATCH_SIZE, ::_PATCH_SIZE].reshape(-1, _PATCH_SIZE**2))
    bin_indices = np.concatenate(patches).astype(int) * _BIN_COUNT // 256
    counts = (bin_indices[..., None] == np.arange(_BIN_COUNT)).sum(1)
    percentages = apportion(counts, np.full(len(counts), 1000)) / 10  # with one decimal
    names = [f"{channel}{index + 1}" for channel in _CHANNEL_NAMES for index in range(_BIN_COUNT)]
    return pd.DataFrame(percentages.reshape(-1, len(names)), columns=names)


def generate_orders(count: int = 2000) -> pd.DataFrame:
    """Return a shop's orders, in which four constraints relate text, numbers, dates and blanks."""
    random = np.random.default_rng(0)
    towns = pd.Series(random.choice(list(_REGIONS), count))
    products = pd.Series(random.choice(list(_PRICES), count, p=[0.5, 0.3, 0.2]))
    prices = (products.map(_PRICES) * random.lognormal(0, 0.2, count)).round(2)
    quantities = 1 + random.poisson(20 / prices)
    ordered = pd.Timestamp("2025-01-01") + pd.to_timedelta(random.integers(365, size=count), "D")
    delays = random.poisson(np.where(products == "chair", 9, 2))
    is_returned = random.random(count) < 0.1 + delays / 40
    reasons = pd.Series(random.choice(["damaged", "late", "unwanted"], count))
    return pd.DataFrame(
        {
            "order_id": [f"A{index + 1:04d}" for index in range(count)],
            "town": towns,
            "region": towns.map(_REGIONS),
            "product": products,
            "price": prices,
            "quantity": quantities,
            "total": (prices * quantities).round(2),
            "ordered": ordered,
            "delivered": ordered + pd.to_timedelta(delays, "D"),
            "returned": np.where(is_returned, "yes", "no"),
            "reason": reasons.where(is_returned),
        }
    )
