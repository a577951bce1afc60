"""Images as the features of a pretrained vision model."""

import math
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from partita.evaluation import extractors
from partita.evaluation.pixels import scale_to_unit_interval
from partita.runtime import rng
from partita.runtime.distributed import DistributedContext
from partita.runtime.hardware import select_device

DEFAULT_FEATURES = "facebook/dinov2-small"

_BATCH_SIZE = 64


class FeatureNetwork:
    """A feature extractor, run in batches that are split across the ranks of `distributed`.

    Args:
        source: A `transformers` hub id or directory, `inception`, or a file of Inception weights.
        device: Where the network runs. By default, the best available device.

    Attributes:
        name: Identifies the network and its preprocessing, in scores and in cached statistics.
    """

    def __init__(
        self, source: str, distributed: DistributedContext, device: str | torch.device | None = None
    ) -> None:
        self.distributed = distributed
        self.device = select_device(device)
        self.is_inception = source == "inception" or Path(source).is_file()
        if self.is_inception:
            suffix = "" if source == "inception" else f" ({source})"
            self.name = f"Inception v3, by torch-fidelity{suffix}"
            self._extract_features = extractors.load_inception(source, self.device)
        elif source == DEFAULT_FEATURES:
            self.name = f"{source} at {extractors.DINOV2_IMAGE_SIZE} pixels"
            self._extract_features = extractors.load_dinov2(source, self.device)
        else:
            self.name = f"{source} with its image processor"
            self._extract_features = extractors.load_vision_model(source, self.device)

    @torch.no_grad()
    def embed_images(
        self, images: np.ndarray, indices: np.ndarray, display_range: ArrayLike
    ) -> Tensor:
        """Return the features of `images[indices]` on the CPU of every rank, (len(indices), D).

        Args:
            images: (N, H, W, C), of any dtype.
            display_range: The values of black and white, (2,) or (2, C).
        """
        world_size = self.distributed.world_size
        padded_indices = np.resize(indices, math.ceil(len(indices) / world_size) * world_size)
        rank_indices = np.split(padded_indices, world_size)[self.distributed.rank]
        vectors = []
        for batch in np.array_split(rank_indices, math.ceil(len(rank_indices) / _BATCH_SIZE)):
            pixels = torch.from_numpy(scale_to_unit_interval(images[batch], display_range))
            vectors.append(self._embed_bands(pixels.permute(0, 3, 1, 2)))
        return self.distributed.all_gather(torch.cat(vectors))[: len(indices)].cpu()

    def _embed_bands(self, pixels: Tensor) -> Tensor:
        """Embed each three bands of `pixels`, (B, C, H, W), as RGB, and sum the G results.

        Each group after the first has fixed random signs, and the sum is divided by √G. Inner
        products then estimate the mean of the groups', and D does not grow with the bands.
        """
        groups = pixels.split(3, 1)
        vectors = []
        for index, group in enumerate(groups):
            channels = torch.arange(3).clamp_max(group.shape[1] - 1)
            features = self._extract_features(group[:, channels])
            if index:
                generator = rng.create_generator(0, "band signs", index)
                signs = 2 * torch.randint(2, features.shape[1:], generator=generator) - 1
                features = features * signs.to(features.device)
            vectors.append(features)
        return torch.stack(vectors).sum(0) / math.sqrt(len(groups))
