"""Bands that are label maps or add up to a constant: detection, and the maps that preserve them."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from partita.data.images.allocation import split_chunks
from partita.settings import Record

# Detection reads about this many pixels, from at most this many images.
_SAMPLED_PIXEL_COUNT = 2**17
_MAX_SAMPLED_IMAGE_COUNT = 32

# A band with so few values is a label map if each has this many pixels on average.
_MAX_UNCONDITIONAL_LEVEL_COUNT = 16
_MIN_PIXELS_PER_LEVEL = 16
# A band of integers may have up to this many, well below a photograph's 256, if it is piecewise
# constant and its values recur in several images.
_MAX_LEVEL_COUNT = 200
_MIN_EQUAL_NEIGHBOR_FRACTION = 0.75
_MIN_IMAGES_PER_LEVEL = 2
_MIN_IMAGES_FOR_RECURRENCE = 8
_MAX_PALETTE_SIZE = 256

# A constant sum varies by at most this fraction of its widest band's range, which allows for
# rounding to two decimals or to whole percentages.
_MAX_RELATIVE_SUM_RANGE = 0.05
_MIN_DISTINCT_PIXEL_COUNT = 32
_MAX_SUM_SEARCH_PIXEL_COUNT = 1024


class LabelMap(Record, frozen=True):
    """The values of `bands` in a pixel are always a row of `palette`.

    They are modelled as ranks, so that the labels 0, 1 and 255 are equally far apart.
    """

    bands: list[int]
    palette: list[list[float]]

    @property
    def levels(self) -> list[np.ndarray]:
        """The sorted values of each band."""
        return [np.unique(values) for values in np.transpose(self.palette)]

    def convert_to_ranks(self, values: np.ndarray) -> np.ndarray:
        """Return the rank of the nearest level to each of `values`, (..., len(`bands`))."""
        ranks = [
            np.interp(values[..., index], levels, np.arange(len(levels)))
            for index, levels in enumerate(self.levels)
        ]
        return np.stack(ranks, -1).round()

    def convert_from_ranks(self, ranks: np.ndarray) -> np.ndarray:
        """Return the nearest row of `palette` to each of `ranks`, (..., len(`bands`))."""
        from scipy.cluster.vq import vq

        palette = np.array(self.palette)
        rows = ranks.reshape(-1, len(self.bands))
        indices, _ = vq(rows, self.convert_to_ranks(palette), check_finite=False)
        return palette[indices].reshape(ranks.shape)


class ConstantSum(Record, frozen=True):
    """The bands from `start` to before `stop` add up to `total` in every pixel."""

    start: int
    stop: int
    total: float

    @property
    def bands(self) -> slice:
        return slice(self.start, self.stop)

    def project(self, parts: np.ndarray, lows: np.ndarray, highs: np.ndarray) -> np.ndarray:
        """Adjust `parts`, (..., K), to add up to `total` within `lows` and `highs`, (K,).

        Scaling keeps exact zeros. What the bounds then cut off goes to the parts with room.
        """
        excess, expected = parts.clip(lows, highs) - lows, self.total - lows.sum()
        parts = np.minimum(lows + expected * _normalize(excess), highs)
        deficit = (self.total - parts.sum(-1, keepdims=True)).clip(0)
        is_negligible = deficit <= np.spacing(self.total) * len(lows)
        return parts + np.where(is_negligible, 0, deficit) * _normalize(highs - parts)


class BandStructure(Record, frozen=True):
    """The label maps and the constant sum of some images. No band is in two of them."""

    label_maps: tuple[LabelMap, ...] = ()
    constant_sum: ConstantSum | None = None

    @classmethod
    def detect(cls, images: np.ndarray) -> BandStructure:
        """Find candidates in a sample of `images`, (N, H, W, C), and verify them in all."""
        indices = select_sample_indices(len(images))
        strips = [sample_rows(images[index], len(indices)) for index in indices]
        return cls.detect_in_strips(strips, images)

    @classmethod
    def detect_in_strips(
        cls, strips: list[np.ndarray], images: np.ndarray | None = None
    ) -> BandStructure:
        """`strips` are results of `sample_rows`. Without `images`, they alone are verified."""
        pixels = np.ma.concatenate([strip.reshape(-1, strip.shape[2]) for strip in strips])
        population = pixels[:, None] if images is None else images
        bands = [band for band in range(pixels.shape[1]) if _is_label_band(strips, band)]
        # The sample can miss a rare class altogether.
        flat_bands = np.flatnonzero(np.ma.filled(pixels.min(0) == pixels.max(0), False)).tolist()
        bands += [b for b in flat_bands if population[..., b].min() < population[..., b].max()]
        constant_sum = _fit_constant_sum(pixels, population)
        if constant_sum is not None:
            parts = set(range(constant_sum.start, constant_sum.stop))
            bands = [band for band in bands if band not in parts]
        return cls(_fit_label_maps(population, sorted(bands)), constant_sum)

    @property
    def label_bands(self) -> list[int]:
        return [band for label_map in self.label_maps for band in label_map.bands]

    def describe(self) -> Iterator[str]:
        for label_map in self.label_maps:
            numbers = ", ".join(str(band + 1) for band in label_map.bands)
            yield f"a label map of {len(label_map.palette)} values in band {numbers}"
        if parts := self.constant_sum:
            yield f"bands {parts.start + 1} to {parts.stop} add up to {parts.total:g}"

    def round_values(self, values: np.ndarray) -> np.ndarray:
        """Round `values`, (..., C), to integers, each up or down so that the sum is kept."""
        rounded = values.round()
        if parts := self.constant_sum:
            partial_sums = np.floor(values[..., parts.bands].cumsum(-1) + 0.5)
            rounded[..., parts.bands] = np.diff(partial_sums, prepend=0)
        return rounded


def select_sample_indices(image_count: int) -> np.ndarray:
    """Return evenly spaced indices, as images are often sorted by class."""
    return np.linspace(0, image_count - 1, min(image_count, _MAX_SAMPLED_IMAGE_COUNT)).astype(int)


def sample_rows(image: np.ndarray, image_count: int) -> np.ndarray:
    """Copy evenly spaced rows of one of `image_count` sampled images, (H, W, C)."""
    stride = math.ceil(image.shape[0] * image.shape[1] * image_count / _SAMPLED_PIXEL_COUNT)
    return image[min(stride, len(image)) // 2 :: stride].copy()


def select_valid_pixels(images: np.ndarray) -> np.ndarray:
    """Return the pixels of `images`, (..., C), that have no no-data, as float64, (P, C)."""
    pixels = images.reshape(-1, images.shape[-1])
    if np.ma.is_masked(pixels):
        pixels = pixels[~np.ma.getmaskarray(pixels).any(1)]
    return np.asarray(pixels, float)


def _iterate_pixels(images: np.ndarray, bands: Sequence[int] | slice) -> Iterator[np.ndarray]:
    for chunk in split_chunks(len(images), images[0].size):
        yield select_valid_pixels(images[chunk][..., bands])


def _is_label_band(strips: list[np.ndarray], band: int) -> bool:
    planes = [strip[..., band] for strip in strips]
    values = [np.ma.compressed(plane).astype(float) for plane in planes]
    levels, counts = np.unique(np.concatenate(values), return_counts=True)
    if not 1 < len(levels) <= min(_MAX_LEVEL_COUNT, counts.sum() / _MIN_PIXELS_PER_LEVEL):
        return False
    if len(levels) <= _MAX_UNCONDITIONAL_LEVEL_COUNT:
        return True

    # A plain background would make any image seem piecewise constant.
    background = levels[counts.argmax()]
    is_equal = np.concatenate(
        [np.ma.compressed((p[:, 1:] == p[:, :-1])[p[:, 1:] != background]) for p in planes]
    )
    occurrence_count = sum(len(np.setdiff1d(image_values, background)) for image_values in values)
    is_recurrent = occurrence_count >= _MIN_IMAGES_PER_LEVEL * (len(levels) - 1)
    return bool(
        (levels % 1 == 0).all()
        and is_equal.sum() > _MIN_EQUAL_NEIGHBOR_FRACTION * len(is_equal)
        and (is_recurrent or len(strips) < _MIN_IMAGES_FOR_RECURRENCE)
    )


def _fit_label_maps(images: np.ndarray, bands: list[int]) -> tuple[LabelMap, ...]:
    """Use one palette for all `bands`, as a coloured or one-hot map needs, if it is small."""
    if not bands:
        return ()
    max_size = _MAX_PALETTE_SIZE if len(bands) > 1 else _MAX_LEVEL_COUNT
    palette = np.empty((0, len(bands)))
    for pixels in _iterate_pixels(images, bands):
        palette = pd.DataFrame(np.concatenate([palette, pixels])).drop_duplicates().to_numpy()
        if len(palette) > max_size:
            break
    if 0 < len(palette) <= max_size:
        return (LabelMap(bands, sorted(palette.tolist())),)
    separate_bands = bands if len(bands) > 1 else []
    return tuple(found for band in separate_bands for found in _fit_label_maps(images, [band]))


def _fit_constant_sum(sample: np.ndarray, images: np.ndarray) -> ConstantSum | None:
    """Find the run of adjacent bands whose sum varies least in the pixels `sample`, (P, C)."""
    pixels = pd.DataFrame(select_valid_pixels(sample)).drop_duplicates().to_numpy()
    if len(pixels) < _MIN_DISTINCT_PIXEL_COUNT:
        return None
    pixels = pixels[:: math.ceil(len(pixels) / _MAX_SUM_SEARCH_PIXEL_COUNT)]
    band_ranges = np.ptp(pixels, 0)
    candidates = []
    for start in np.flatnonzero(band_ranges[:-1]).tolist():
        sum_ranges = np.ptp(pixels[:, start:].cumsum(1), 0)
        ratios = sum_ranges / np.maximum.accumulate(band_ranges[start:])
        candidates.append((ratios.min(), start, start + int(ratios.argmin()) + 1))
    ratio, start, stop = min(candidates, default=(math.inf, 0, 0))
    if ratio > _MAX_RELATIVE_SUM_RANGE:
        return None

    low, high = math.inf, -math.inf
    level_counts = [len(np.unique(values)) for values in pixels[:, start:stop].T]
    for parts in _iterate_pixels(images, slice(start, stop)):
        sums = parts.sum(1)
        low, high = sums.min(initial=low), sums.max(initial=high)
    is_one_hot = max(level_counts) <= 2
    if is_one_hot or high - low > _MAX_RELATIVE_SUM_RANGE * band_ranges[start:stop].max():
        return None
    # The sum of rounded parts is rarely exact, so prefer a round number that the sums span.
    median = np.quantile(pixels[:, start:stop].sum(1), 0.5, method="nearest")
    rounded = float(f"{median:.3g}")
    return ConstantSum(start, stop, rounded if low <= rounded <= high else float(median))


def _normalize(weights: np.ndarray) -> np.ndarray:
    totals = weights.sum(-1, keepdims=True)
    return weights / np.where(totals > 0, totals, 1)
