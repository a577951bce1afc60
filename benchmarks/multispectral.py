"""Both processes beside a per-pixel Gaussian, on overlapping tiles of a multispectral scene.

The tiles are a square grid in row-major order. The last rows are held out, and the rows that share
pixels with them are not used.
"""

import argparse
import math
import time
from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.stats import sem

import partita
from common import PROCESSES, describe_hardware, format_estimate, print_table
from partita.evaluation.band_scores import compute_band_scores
from partita.evaluation.features import DEFAULT_FEATURES, FeatureNetwork
from partita.evaluation.images import ImageEvaluator
from partita.runtime.distributed import SINGLE_PROCESS

HOLDOUT_ROW_COUNT = 3
SAMPLE_COUNT = 128
SEED_COUNT = 5
BAND_SCORES = {"band_distance": 3, "spectral_angle": 2}  # with their decimals


def split_tiles(tiles: np.ndarray, stride: int) -> tuple[np.ndarray, np.ndarray]:
    """Return training and held-out tiles that have no pixel in common."""
    row_length = math.isqrt(len(tiles))
    unused_row_count = math.ceil(tiles.shape[1] / stride) - 1
    holdout_start = len(tiles) - HOLDOUT_ROW_COUNT * row_length
    return tiles[: holdout_start - unused_row_count * row_length], tiles[holdout_start:]


def sample_gaussian_pixels(train: np.ndarray, seed: int) -> np.ndarray:
    """Sample each pixel independently, with the mean and band covariance of its position."""
    random = np.random.default_rng(seed)
    spectra = train.reshape(len(train), -1, train.shape[3]).astype(float).swapaxes(0, 1)
    pixels = [random.multivariate_normal(x.mean(0), np.cov(x.T), SAMPLE_COUNT) for x in spectra]
    samples = np.stack(pixels, 1).reshape(SAMPLE_COUNT, *train.shape[1:])
    return samples.clip(train.min((0, 1, 2)), train.max((0, 1, 2))).astype(train.dtype)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="an .npz file with (N, H, W, C) `images`")
    parser.add_argument("--stride", type=int, default=5, help="pixels between adjacent tiles")
    parser.add_argument("--updates", type=int, default=800)
    arguments = parser.parse_args()
    train, holdout = split_tiles(np.load(arguments.data)["images"], arguments.stride)
    print(f"{describe_hardware()}; {len(train)} training and {len(holdout)} held-out tiles")
    evaluator = ImageEvaluator(
        holdout, None, FeatureNetwork(DEFAULT_FEATURES, SINGLE_PROCESS), None
    )

    def score_source(name: str, sample: Callable[..., np.ndarray], seconds: str = "") -> list[str]:
        sample_sets = [sample(seed=seed) for seed in range(SEED_COUNT)]
        scores = evaluator.compute_scores(sample_sets[0])
        cells = [name, seconds, format_estimate(scores["kid"], scores["kid_error"], 1)]
        for real in (holdout, train):
            results = [compute_band_scores(samples, real) for samples in sample_sets]
            for key, digits in BAND_SCORES.items():
                values = [result[key] for result in results]
                cells.append(format_estimate(np.mean(values), sem(values), digits))
        return cells

    def score_process(process: str) -> list[str]:
        start_time = time.process_time()
        model = partita.fit(train, process=process, updates=arguments.updates, quiet=True)
        seconds = f"{time.process_time() - start_time:.0f}"
        return score_source(process, partial(model.sample, SAMPLE_COUNT), seconds)

    def resample_train(seed: int) -> np.ndarray:
        return np.random.default_rng(seed).choice(train, SAMPLE_COUNT)

    names = [f"{key}, {real}" for real in ("held out", "training") for key in BAND_SCORES]
    rows = [
        score_source("training tiles", resample_train),
        score_source("per-pixel Gaussian", partial(sample_gaussian_pixels, train)),
        *map(score_process, PROCESSES),
    ]
    print_table(["Samples", "CPU seconds to fit", "KID", *names], rows)


if __name__ == "__main__":
    main()
