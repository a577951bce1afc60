"""Images to tensors in [−1, 1], and back to their original dtype and range."""

import numpy as np
import torch
from torch import Tensor

from partita.data.images.allocation import allocate_images, split_chunks
from partita.data.images.bands import BandStructure
from partita.data.images.nodata import fill_nodata
from partita.data.space import Space, create_image_space
from partita.errors import PartitaError
from partita.runtime.hardware import get_constant
from partita.runtime.rng import GeneratorLike
from partita.settings import Record

# Any other dtype is scaled to [0, 1] and stored as float32, which would not resolve a large offset.
_COMPACT_DTYPES = ("uint8", "uint16", "int16", "float16", "float32")


class PixelCodec(Record, frozen=True, tag="pixels"):
    """Maps each channel linearly: x = 2 (pixel − low) / (high − low) − 1.

    Attributes:
        shape: That of one image, (C, H, W).
        dtype: The NumPy dtype of the original images.
        lows: Each channel's minimum in the training data, to which samples are clipped.
        highs: Each channel's maximum, likewise.
        structure: The label maps and the constant sum, which samples keep.
        repeat_count: How many equal channels encode a grey image, for a pretrained network.
    """

    shape: tuple[int, int, int]
    dtype: str
    lows: list[float]
    highs: list[float]
    structure: BandStructure = BandStructure()
    repeat_count: int = 1

    @classmethod
    def fit(cls, images: np.ndarray) -> PixelCodec:
        """Return the codec of `images`, (N, H, W, C). Masked values are ignored."""
        count, height, width, channel_count = images.shape
        rows = images.reshape(count, -1)
        lows = rows.min(0).reshape(-1, channel_count).min(0).astype(float).tolist()
        highs = rows.max(0).reshape(-1, channel_count).max(0).astype(float).tolist()
        if None in lows:
            raise PartitaError(
                f"Every band must have a valid value; got only no-data in band "
                f"{lows.index(None) + 1}. Remove that band."
            )
        shape = channel_count, height, width
        return cls(shape, images.dtype.name, lows, highs, BandStructure.detect(images))

    def to_compact(self, images: np.ndarray) -> Tensor:
        """Return `images`, (N, H, W, C), as the tensor that `encode` takes.

        It shares their memory if possible, as they may be mapped from a file larger than memory.
        If they have no-data, that is filled in, and C more channels are 1 where a value is valid.
        """
        is_scaled = self.dtype not in _COMPACT_DTYPES
        has_nodata = np.ma.is_masked(images)
        if is_scaled or has_nodata or self.structure.label_maps:
            channel_count = self.shape[0]
            filled = fill_nodata(images)
            shape = (*images.shape[:3], 2 * channel_count if has_nodata else channel_count)
            array = allocate_images(shape, np.float32 if is_scaled else self.dtype)
            lows, highs = np.array(self._get_limits())
            for chunk in split_chunks(len(images), images[0].size):
                values = filled[chunk].astype(float)
                for label_map in self.structure.label_maps:
                    bands = label_map.bands
                    values[..., bands] = label_map.convert_to_ranks(values[..., bands])
                if is_scaled:
                    values = (values - lows) / np.where(highs > lows, highs - lows, 1)
                array[chunk, ..., :channel_count] = values
            if has_nodata:
                array[..., channel_count:] = ~np.ma.getmaskarray(images)
        else:
            array = np.require(np.asarray(images), self.dtype, ["C", "W"])
        # PyTorch cannot index uint16 on every device.
        return torch.from_numpy(array.view(np.int16) if array.dtype == np.uint16 else array)

    @property
    def pixels(self) -> PixelCodec:
        """The codec of the decoded images, which every image codec has."""
        return self

    @property
    def space(self) -> Space:
        shape = self.repeat_count * self.shape[0], *self.shape[1:]
        return create_image_space(shape, 1.0, has_pixels=True)

    def describe(self) -> list[str]:
        channel_count, height, width = self.shape
        size = f"{width} wide, {height} high, {channel_count}-channel {self.dtype}"
        return [size, *self.structure.describe()]

    def encode(self, compact: Tensor, generator: GeneratorLike = None) -> Tensor:
        """Map compact images to float32, (B, C, H, W). `generator` is unused."""
        if self.dtype == "uint16":
            compact = compact.int() & 0xFFFF
        pixels = compact[..., : self.shape[0]].permute(0, 3, 1, 2).contiguous().float()
        pixels = pixels.expand(-1, self.repeat_count * self.shape[0], -1, -1)
        if self.dtype not in _COMPACT_DTYPES:
            return 2 * pixels - 1
        lows, highs = get_constant(self._get_limits(), pixels.device)[..., None, None]
        return (pixels - lows) * (2 / (highs - lows).where(highs > lows, 1.0)) - 1

    def get_validity(self, compact: Tensor) -> Tensor | None:
        """Return where compact images are valid, (B, C, H, W), or `None` if all values are."""
        flags = compact[..., self.shape[0] :]
        return flags.permute(0, 3, 1, 2) != 0 if flags.numel() else None

    def decode(self, x: Tensor, class_names: np.ndarray | None = None) -> np.ndarray:
        """Map `x`, (B, C, H, W), to images of `dtype`, (B, H, W, C)."""
        if self.repeat_count > 1:
            x = x.mean(1, keepdim=True)
        lows, highs = np.array(self._get_limits(), float)
        pixels = (x.permute(0, 2, 3, 1).cpu().numpy() + 1) / 2 * (highs - lows) + lows
        for label_map in self.structure.label_maps:
            ranks = pixels[..., label_map.bands]
            pixels[..., label_map.bands] = label_map.convert_from_ranks(ranks)
        if parts := self.structure.constant_sum:
            bands = parts.bands
            pixels[..., bands] = parts.project(pixels[..., bands], lows[bands], highs[bands])
        if np.dtype(self.dtype).kind != "f":
            pixels = self.structure.round_values(pixels)
        return pixels.clip(self.lows, self.highs).astype(self.dtype, order="C")

    def _get_limits(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Return the values that map to −1 and to 1, which for a label map are ranks."""
        lows, highs = list(self.lows), list(self.highs)
        for label_map in self.structure.label_maps:
            for band, levels in zip(label_map.bands, label_map.levels, strict=True):
                lows[band], highs[band] = 0, len(levels) - 1
        return tuple(lows), tuple(highs)
