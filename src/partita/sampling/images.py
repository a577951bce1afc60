"""Sampling and inpainting images."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from partita.data.containers import classify_container
from partita.data.formats.image_directories import ImageDirectory, is_image_path
from partita.data.formats.image_files import ImageFile
from partita.data.formats.masks import binarize_mask
from partita.data.formats.published_datasets import is_published_dataset
from partita.data.images.inputs import read_masked_image
from partita.data.images.nodata import attach_mask, concatenate_images
from partita.data.images.pixel_codec import PixelCodec
from partita.data.images.resizing import Window, list_tiles, resample_plane, resize_image
from partita.data.raw import Data, InputFormat, RawData
from partita.data.reading import list_paths, read_data
from partita.errors import PartitaError, prefix_errors
from partita.sampling.base import DataSampler
from partita.sampling.conditioning import Observations
from partita.sampling.sampler import Sampler

_TABLE_OPTIONS = ("fix", "depth", "plant", "plant_in")
_WHOLE_IMAGE = (slice(None), slice(None))


class _Patch(NamedTuple):
    """The part of an image that one sample of the model completes."""

    image_index: int
    window: Window


class ImageSampler(DataSampler):
    def __init__(self, sampler: Sampler) -> None:
        super().__init__(sampler)
        for name in _TABLE_OPTIONS:
            value = getattr(sampler.options, name)
            if isinstance(value, np.ndarray | pd.Series) or value not in (None, {}):
                raise PartitaError(
                    f"The option `{name}` applies only to a model of a table; got one of images."
                )

    def generate_batches(self, count: int) -> Iterator[RawData]:
        for _, requested_count, x, classes in self.sampler.sample_blocks(count):
            images = self.config.codec.decode(x[:requested_count])
            labels = self.sampler.classes.get_names(classes[:requested_count])
            yield RawData(images, self.config.input_format, labels)

    def complete(self, data: Data, mask: ArrayLike | None) -> RawData:
        """`mask`, (H, W) or (N, H, W), is true where pixels are sampled. The rest are kept."""
        if mask is None:
            raise PartitaError("`mask` is required to complete images; got none.")
        if not isinstance(self.config.codec, PixelCodec):
            raise PartitaError("Inpainting requires a model of pixels; got one with `autoencoder`.")
        self._codec = self.config.codec
        is_masked = binarize_mask(np.asarray(mask))
        is_array = isinstance(data, pd.DataFrame | np.ndarray | Tensor)
        paths = [] if is_array or classify_container(data) else list_paths(data)
        if paths and all(is_image_path(path) and not is_published_dataset(path) for path in paths):
            return self._complete_files(paths, is_masked)

        raw = read_data(data, self.config.request, cuts_tiles=False)
        images, (channel_count, height, width) = raw.content, self._codec.shape
        if not isinstance(images, np.ndarray):
            raise PartitaError("`data` must be images, as the model's data was; got a table.")
        self._validate_format(images[0])
        if self.config.request.tile is None and images.shape[1:3] != (height, width):
            raise PartitaError(
                f"`data` must be images of shape {height, width, channel_count}; "
                f"got {images.shape[1:]}."
            )
        return replace(raw, content=_stack(self._inpaint(list(images), is_masked, raw.labels)))

    @property
    def _size(self) -> tuple[int, int]:
        """The model's (width, height)."""
        return self._codec.shape[2], self._codec.shape[1]

    def _complete_files(self, paths: list[Path], is_masked: np.ndarray) -> RawData:
        files, labels, notes = [], [], []
        for directory in map(ImageDirectory, paths):
            labels += directory.labels
            notes += directory.notes
            common = directory.common_header
            for index, header in enumerate(directory.headers):
                image = read_masked_image(directory, index)
                with prefix_errors(directory.paths[index]):
                    self._validate_format(image)
                header = header._replace(channel_count=image.shape[2], has_alpha=common.has_alpha)
                files.append(ImageFile(directory.names[index], image, header))

        label_array = np.array(labels)
        images = self._inpaint([file.pixels for file in files], is_masked, label_array)
        files = [file._replace(pixels=image) for file, image in zip(files, images, strict=True)]
        if len({image.shape for image in images}) > 1:  # one array cannot hold them
            images = [resize_image(image, self._size, self._codec.structure) for image in images]
        return RawData(
            _stack(images),
            InputFormat("array", "HWC"),
            None if None in labels else label_array,
            notes,
            image_files=files,
        )

    def _validate_format(self, image: np.ndarray) -> None:
        channel_count, dtype = self._codec.shape[0], self._codec.dtype
        if (image.shape[2], image.dtype.name) != (channel_count, dtype):
            raise PartitaError(
                f"`data` must be {channel_count}-channel {dtype} images; "
                f"got {image.shape[2]}-channel {image.dtype}."
            )

    def _assign_classes(self, labels: np.ndarray | None, count: int) -> np.ndarray:
        classes = self.sampler.classes
        if labels is not None and self.config.classes:
            for name in pd.Series(labels.ravel()).dropna().unique().tolist():
                classes.require_known(name, "The label of an image in `data`")
        return classes.assign_observed(labels, count)

    def _fit_masks(self, is_masked: np.ndarray, images: list[np.ndarray]) -> list[np.ndarray]:
        """Return a mask for each image, at that image's size."""
        if is_masked.ndim == 3 and len(is_masked) != len(images):
            raise PartitaError(
                f"`mask` must be (H, W), or one for each of the {len(images)} images; "
                f"got shape {is_masked.shape}."
            )
        shape = is_masked.shape[-2:]
        is_scalable = self.config.request.tile is None and shape == self._codec.shape[1:]
        masks = []
        for mask, image in zip(
            np.broadcast_to(is_masked, (len(images), *shape)), images, strict=True
        ):
            height, width = image.shape[:2]
            if shape != (height, width):
                if not is_scalable:
                    raise PartitaError(
                        f"`mask` must have the shape of the images, {height, width}, or for a "
                        f"model without `tile` its own, {self._codec.shape[1:]}; got {shape}."
                    )
                mask = resample_plane(mask, (width, height), is_nearest=True) > 0
            masks.append(mask)
        return masks

    def _inpaint(
        self, images: list[np.ndarray], is_masked: np.ndarray, labels: np.ndarray | None
    ) -> list[np.ndarray]:
        """Complete copies of `images`, each (H, W, C): tile by tile, or at the model's size."""
        sampler, codec, side = self.sampler, self._codec, self.config.request.tile
        masks = self._fit_masks(is_masked, images)
        classes = self._assign_classes(labels, len(images))
        patches = [_Patch(index, _WHOLE_IMAGE) for index in range(len(images))]
        if side is not None:
            patches = [
                _Patch(index, window)
                for index, mask in enumerate(masks)
                for window in list_tiles((mask.shape[1], mask.shape[0]), side)
                if mask[window].any()
            ]

        def get_observations(block_index: int) -> Observations:
            start = block_index * sampler.block_size
            block = patches[start : start + sampler.block_size]
            # The last block is padded with the first patches.
            block += [patches[i % len(patches)] for i in range(sampler.block_size - len(block))]
            pixels = _stack(
                [resize_image(images[i][w], self._size, codec.structure) for i, w in block]
            )
            is_sampled = np.stack([resample_plane(masks[i][w], self._size) > 0 for i, w in block])
            is_hidden = np.ma.getmaskarray(pixels) | is_sampled[..., None]
            values = codec.encode(codec.to_compact(np.ma.filled(pixels, 0))).clamp(-1, 1)
            is_observed = torch.from_numpy(~is_hidden).permute(0, 3, 1, 2).expand_as(values)
            block_classes = classes[[patch.image_index for patch in block]]
            return Observations(values * is_observed, is_observed, torch.from_numpy(block_classes))

        blocks = sampler.sample_blocks(len(patches), get_observations)
        samples = (x for block in blocks for x in codec.decode(block.x[: block.requested_count]))
        completed = [np.array(image) for image in images]
        for (index, window), sample in zip(patches, samples, strict=True):
            target, mask = completed[index][window], masks[index][window]
            size = target.shape[1], target.shape[0]
            target[mask] = resize_image(sample, size, codec.structure)[mask]
        return [
            attach_mask(values, np.ma.getmaskarray(image) & ~mask[..., None])
            for values, image, mask in zip(completed, images, masks, strict=True)
        ]


def _stack(images: list[np.ndarray]) -> np.ndarray:
    return concatenate_images([image[None] for image in images])
