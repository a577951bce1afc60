"""Noised batches. Every random value derives from the seed, a stream name and a batch index."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from partita.data.images.augmentation import apply_transforms, augment_images
from partita.data.images.pixel_codec import PixelCodec
from partita.denoiser.denoiser import Denoiser
from partita.nets.base import Condition
from partita.recipes import get_recipe
from partita.runtime import rng


class Batch(NamedTuple):
    """Encoded samples `x`, (B, ...), and their noised `state` at the times `t`, (B,) or ().

    `is_valid`, in the shape of `x`, is false where `x` stands in for no-data, if there is any.
    """

    x: Tensor
    cluster: Tensor
    state: Tensor
    t: Tensor
    condition: Condition
    is_valid: Tensor | None = None


class Shard(NamedTuple):
    """Every `stride`-th sample of a batch from `offset`: what one process takes in one pass."""

    offset: int = 0
    stride: int = 1


_WHOLE_BATCH = Shard()


@dataclass
class BatchSource:
    """The samples at `indices` of a data set, which is on the device unless it is too large.

    Attributes:
        compact: All samples, in the codec's compact form, (N, ...).
        clusters: Their cluster indices, (N,).
        classes: Their class indices, (N,).
    """

    compact: Tensor
    clusters: Tensor
    classes: Tensor
    indices: Tensor
    seed: int
    _epoch_order: dict[tuple[str, int], Tensor] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.indices)

    def get_batch_indices(self, stream: str, batch_index: int, size: int) -> Tensor:
        """Successive batches pass through the samples, in a new order in each epoch."""
        epoch, index_in_epoch = divmod(batch_index, max(1, len(self) // size))
        device = self.indices.device
        if (stream, epoch) not in self._epoch_order:
            generator = rng.create_generator(self.seed, stream, "epoch", epoch, device=device)
            permutation = torch.randperm(len(self), generator=generator, device=device)
            self._epoch_order = {(stream, epoch): self.indices[permutation]}
        positions = torch.arange(index_in_epoch * size, (index_in_epoch + 1) * size, device=device)
        return self._epoch_order[stream, epoch][positions % len(self)]

    def sample_batch(
        self,
        denoiser: Denoiser,
        stream: str,
        batch_index: int,
        size: int,
        shard: Shard = _WHOLE_BATCH,
        t: Tensor | None = None,
    ) -> Batch:
        """Return `shard` of a batch of `size` samples, noised at `t` or at stratified times.

        Augmentation and the null condition apply only if `denoiser` is in training mode.
        """
        config, device = denoiser.config, denoiser.device
        training = config.training
        generator = rng.create_generator(
            self.seed, stream, batch_index, shard.offset, device=device
        )
        indices = self.get_batch_indices(stream, batch_index, size)[shard.offset :: shard.stride]
        # CUDA stages a copy before it returns. MPS would read the temporary after it is freed.
        compact, cluster, classes = (
            tensor[indices].to(device, non_blocking=device.type == "cuda")
            for tensor in (self.compact, self.clusters, self.classes)
        )
        x = config.codec.encode(compact, generator)
        is_valid = (
            config.codec.get_validity(compact) if isinstance(config.codec, PixelCodec) else None
        )

        augmentation = None
        if training.augment and denoiser.training:
            x, augmentation = augment_images(x, training.augment, config.space.bound, generator)
            if is_valid is not None:
                is_valid = apply_transforms(is_valid.float(), augmentation) > 0.5
        if training.unconditional and denoiser.training:
            is_null = (
                torch.rand(len(x), generator=generator, device=device) < training.unconditional
            )
            cluster = cluster.masked_fill(is_null, config.cluster_count)
            classes = classes.masked_fill(is_null, len(config.classes))
        if t is None:
            strata = torch.arange(shard.offset, size, shard.stride, device=device)
            quantiles = (strata + torch.rand(len(x), generator=generator, device=device)) / size
            recipe = get_recipe(config.recipe)
            t = recipe.compute_training_times(config, denoiser.process, quantiles)

        vocabulary = config.space.vocabulary
        condition = Condition(
            classes if config.architecture.is_conditional else None,
            augmentation,
            None if vocabulary is None else vocabulary.extract_tokens(compact),
        )
        return Batch(x, cluster, denoiser.process.noise(x, t, generator), t, condition, is_valid)
