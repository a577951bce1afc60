"""`partita.adopt`: a diffusers checkpoint as a model, with its weights unchanged."""

import time
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import torch
from msgspec import structs
from numpy.typing import ArrayLike

from partita.applicability import Facts, check_options
from partita.data.classes import ClassName
from partita.data.dataset import Dataset
from partita.data.images.latent_codec import LatentCodec
from partita.data.images.pixel_codec import PixelCodec
from partita.data.raw import Data, PathLike
from partita.data.reading import read_data
from partita.data.traits import predict_traits
from partita.denoiser.heads import VARIANCE_KNOT_COUNT
from partita.errors import PartitaError
from partita.keywords import AdoptKeywords
from partita.model import Model
from partita.runtime.hardware import select_device
from partita.runtime.progress import create_console
from partita.runtime.torch_state import use_torch_defaults
from partita.settings import Settings, make_request
from partita.training.checkpoint import Checkpoint
from partita.training.fit import run_trainer
from partita.training.initialization import create_initial_checkpoint
from partita.training.loop import compute_remaining_seconds
from partita.training.mismatch import compare_with_gaussian
from partita.training.partitioning import assign_clusters, merge_rare_classes
from partita.training.pretrained import Pretrained, read_checkpoint
from partita.training.sources import CheckpointSource
from partita.training.splitting import select_distinct_indices
from partita.training.trainer import Trainer

_DEFAULT_MINUTES = 5.0
_SAVING_SECONDS = 2
_VALUES_PER_BATCH = 2**16
# The pass that measures the variance, of one batch for each knot, may take this much of the time.
_VARIANCE_TIME_FRACTION = 0.08
# An autoencoder is slow, so it encodes only this many pixels, or else this many images.
_MAX_ENCODED_PIXELS = 2**23
_MIN_ENCODED_IMAGES = 64


@use_torch_defaults()
def adopt(
    checkpoint: PathLike | Any,
    data: Data,
    labels: ArrayLike | None = None,
    *,
    allow_mismatch: bool = False,
    quiet: bool = False,
    **settings: Unpack[AdoptKeywords],
) -> Model:
    """Fit clusters, variance heads and a few-step solver to a diffusers `UNet2DModel`.

    Args:
        checkpoint: A DDPM, DDIM, latent or score-SDE pipeline, or its hub id or directory.
        data: Images like those that it was trained on.
        labels: A class for each image, (N,), if the data does not contain them.
        allow_mismatch: Accept data whose distribution the network has evidently not learnt.
        quiet: Print nothing.
        settings: `minutes` (5 by default), `seed`, and those that choose the clusters.

    Raises:
        Interrupted: On SIGINT or SIGTERM, with the model so far.
    """
    start_time = time.monotonic()
    request = make_request(**settings)
    check_options("adopt", request.options, Facts(predict_traits(data), request.values))
    device = select_device(request.settings.device)
    console = create_console(quiet)
    pretrained = read_checkpoint(checkpoint, "checkpoint", "adopt")
    dataset = _read_dataset(pretrained, data, labels, request.settings)
    console.print(*dataset.notes, sep="\n")

    requested = _add_checkpoint_settings(pretrained, dataset, request.settings)
    clusters = assign_clusters(dataset, requested)
    indices = select_distinct_indices(dataset, clusters)
    initial = create_initial_checkpoint(
        dataset, requested, clusters, indices, device, source=CheckpointSource(pretrained)
    )
    comparison = compare_with_gaussian(initial.create_denoiser(device), dataset, indices)
    if comparison.is_mismatch and not allow_mismatch:
        raise PartitaError(
            f"`data` must be like the images that the checkpoint was trained on; got images on "
            f"which its loss is lowest when blended with {comparison.gaussian_weight:.0%} of a "
            f"Gaussian fitted to them, expected 0%. Its samples would not resemble the data. To "
            f"train it on this data, use `partita train DATA --pretrained CHECKPOINT`. To adopt "
            f"it regardless, pass --allow-mismatch (`allow_mismatch=True` in Python)."
        )

    minutes = requested.minutes or _DEFAULT_MINUTES
    if requested.updates is None and request.settings.batch_size is None:
        image_count = compute_remaining_seconds(start_time, minutes) / comparison.seconds_per_image
        initial = _limit_batch_size(initial, image_count)
    trainer = Trainer(dataset, requested, checkpoint=initial)
    seconds = compute_remaining_seconds(start_time, minutes, _SAVING_SECONDS)
    return run_trainer(trainer, seconds, console)


def _limit_batch_size(checkpoint: Checkpoint, image_count: float) -> Checkpoint:
    """Fit the batch size to a budget in which the network can process `image_count` images."""
    training = checkpoint.config.training
    max_size = max(1, int(_VARIANCE_TIME_FRACTION * image_count / VARIANCE_KNOT_COUNT))
    training = structs.replace(training, batch_size=min(training.batch_size, max_size))
    return replace(checkpoint, config=structs.replace(checkpoint.config, training=training))


def _read_dataset(
    pretrained: Pretrained, data: Data, labels: ArrayLike | None, settings: Settings
) -> Dataset:
    config = pretrained.unet.config
    # A checkpoint that states no size, here 0, takes the data's.
    sides = pretrained.sides or (0, 0)
    resizing = structs.replace(settings, size=max(sides) or None, square=0 < sides[0] == sides[1])
    raw = read_data(data, resizing, labels)
    images = raw.content
    channel_count = config.in_channels if pretrained.autoencoder is None else images.shape[-1]
    expected_shape = (*(sides if sides[0] else images.shape[1:3]), channel_count)
    is_8_bit = isinstance(images, np.ndarray) and images.dtype == np.uint8
    if not is_8_bit or images.shape[1:] != expected_shape:
        dtype = images.dtype if isinstance(images, np.ndarray) else "table"
        raise PartitaError(
            f"`data` must be uint8 images of shape {expected_shape}, like those that the "
            f"checkpoint was trained on; got {dtype} samples of shape {images.shape[1:]}."
        )

    dataset = Dataset.from_raw(raw, settings)
    assert isinstance(dataset.codec, PixelCodec)
    # The network's −1 and 1 are black and white, whatever range this data has.
    lows, highs = [0.0] * channel_count, [255.0] * channel_count
    pixel_codec = PixelCodec(dataset.codec.shape, "uint8", lows, highs)
    dataset = replace(
        dataset, codec=pixel_codec, compact=pixel_codec.to_compact(np.asanyarray(images))
    )
    if pretrained.autoencoder is not None:
        pixel_count = expected_shape[0] * expected_shape[1]
        count = min(len(dataset), max(_MAX_ENCODED_PIXELS // pixel_count, _MIN_ENCODED_IMAGES))
        indices = torch.linspace(0, len(dataset) - 1, count).long()
        codec, latents = LatentCodec.fit(
            pixel_codec,
            dataset.compact[indices],
            pretrained.autoencoder,
            select_device(settings.device),
            pretrained.revision,
        )
        codec, latents = codec.convert_to_pipeline_units(latents)
        dataset = replace(
            dataset,
            compact=latents,
            codec=codec,
            labels=dataset.labels[indices],
            subjects=dataset.subjects[indices],
            duplicates=dataset.duplicates[indices],
        )
    return merge_rare_classes(dataset, settings)


def _add_checkpoint_settings(
    pretrained: Pretrained, dataset: Dataset, settings: Settings
) -> Settings:
    is_conditional = pretrained.unet.class_embedding is not None
    label_count = pretrained.unet.config.num_class_embeds
    labels = _parse_labels(dataset.classes, label_count) if is_conditional else ()
    batch_size = settings.batch_size or max(1, _VALUES_PER_BATCH // dataset.codec.space.value_count)
    return structs.replace(
        settings,
        recipe="adopted",
        target=pretrained.noise.target,
        network=pretrained.describe_network(labels),
        conditional=is_conditional,
        held_out=0.0,
        batch_size=batch_size,
        micro_batch=batch_size,
        compile=False,
    )


def _parse_labels(classes: list[ClassName], label_count: int | None) -> tuple[int, ...]:
    """Class names are not matched to labels by order, as a wrong match would go unnoticed."""
    names = [str(name) for name in classes]
    limit = label_count or 2**31
    if not names or not all(name.isdecimal() and int(name) < limit for name in names):
        raise PartitaError(
            f"The checkpoint is class-conditional, so the labels must be its own class numbers, "
            f"in [0, {limit}); got {names[:10] or 'none'}. Give them as subdirectories 0, 1, … or "
            f"as the `labels` of an .npz file."
        )
    return tuple(map(int, names))
