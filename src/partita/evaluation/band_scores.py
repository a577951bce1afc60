"""Distances between the pixel values of two sets of images, in every band and in real units."""

import numpy as np
import torch
from scipy.stats import wasserstein_distance

from partita.data.images.bands import select_valid_pixels
from partita.evaluation.base import Scores
from partita.evaluation.distances import find_nearest_neighbors

_MAX_PIXEL_COUNT = 2**16
# The nearest spectrum is nearer in a larger set, so the count is the same for most inputs.
_MAX_SPECTRUM_COUNT = 2**12


def compute_band_scores(synthetic: np.ndarray, real: np.ndarray) -> Scores:
    """Compare images, (N, H, W, C), of any sizes. No-data is ignored.

    Returns:
        `by_band`, each band's Wasserstein-1 distance in real standard deviations; their mean,
        `band_distance`; and with several bands `spectral_angle`, in degrees.
    """
    pixel_sets = _sample_pixels(synthetic), _sample_pixels(real)
    by_band = [
        _compute_band_distance(*(np.ma.compressed(pixels[:, band]) for pixels in pixel_sets))
        for band in range(real.shape[3])
    ]
    scores: Scores = {"band_distance": float(np.mean(by_band)), "by_band": by_band}
    spectra = [select_valid_pixels(pixels)[:_MAX_SPECTRUM_COUNT] for pixels in pixel_sets]
    if len(by_band) > 1 and all(map(len, spectra)):
        scores["spectral_angle"] = _compute_spectral_angle(*spectra)
    return scores


def _sample_pixels(images: np.ndarray) -> np.ndarray:
    """Return pixels in a fixed random order, as float64, (P, C)."""
    pixel_count = images[..., 0].size
    random = np.random.default_rng(0)
    indices = random.choice(pixel_count, min(pixel_count, _MAX_PIXEL_COUNT), replace=False)
    return images[np.unravel_index(indices, images.shape[:3])].astype(float)


def _compute_band_distance(synthetic: np.ndarray, real: np.ndarray) -> float:
    if not (len(synthetic) and len(real)):
        return float("nan")
    # A constant band has no standard deviation, so its value is the unit.
    unit = real.std() if np.ptp(real) else abs(real[0]) or 1
    return float(wasserstein_distance(synthetic, real) / unit)


def _compute_spectral_angle(synthetic: np.ndarray, real: np.ndarray) -> float:
    """Return the mean angle from a spectrum to the other set's nearest, in both directions."""
    directions = []
    for spectra in (synthetic, real):
        # One more axis puts a black pixel at 90° to every other, and at 0° to a black one.
        vectors = np.column_stack([spectra, ~spectra.any(1)])
        directions.append(torch.from_numpy(vectors / np.linalg.norm(vectors, axis=1)[:, None]))
    chords = [find_nearest_neighbors(x, y)[0] for x, y in (directions, directions[::-1])]
    angles = [2 * (chord / 2).clamp_max(1).asin().rad2deg().mean() for chord in chords]
    return float(sum(angles) / 2)
