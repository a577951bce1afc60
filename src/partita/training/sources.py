"""The source of a run's initial weights: a diffusers checkpoint, or a partita model."""

import os
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from msgspec import structs

from partita.data.dataset import Dataset
from partita.data.images.latent_codec import LatentCodec
from partita.data.images.pixel_codec import PixelCodec
from partita.data.raw import RawData
from partita.data.space import Modality
from partita.data.tables.mixed_codec import AnyTableCodec, MixedTableCodec
from partita.data.tables.schema import format_list
from partita.denoiser import hub
from partita.denoiser.denoiser import Denoiser
from partita.denoiser.storage import load_denoiser
from partita.errors import PartitaError
from partita.model import Model, is_model_directory
from partita.nets.adopted import AdoptedNetwork
from partita.nets.custom import CustomModule
from partita.processes.schedules import Schedule
from partita.runtime.files import expand_path
from partita.settings import AdoptedShape, Request, Settings
from partita.training.pretrained import Pretrained, read_checkpoint
from partita.training.transfer import transfer_weights

# The weights suit only a scale near their own, and attention costs the square of the area.
_MAX_SIZE_RATIO = 2
_PROCESS_SETTINGS = ("process", "schedule", "schedule_power", "target", "groups", "dirichlet")
_SCHEMA_SETTINGS = ("label", "covariates", "subject", "parts", "constraints", "ignored_constraints")
_CPU = torch.device("cpu")


class Source(ABC):
    """A trained network, with what it requires of a new model's settings and data.

    Attributes:
        sides: The (height, width) of the images that it was trained on, if known.
        channel_count: The number of channels of a network of pixels.
        schedule: Its noise schedule, if no setting can express that.
        revision: The commit hash of its autoencoder.
        predates_privacy_policy: As in `ModelConfig`.
    """

    modality: Modality = "image"
    sides: tuple[int, int] | None = None
    channel_count: int | None = None
    schedule: Schedule | None = None
    revision: str | None = None
    predates_privacy_policy = False

    @abstractmethod
    def get_required_settings(self) -> dict[str, Any]:
        """Return the settings that the weights depend on."""

    @abstractmethod
    def copy_weights(self, denoiser: Denoiser) -> None:
        """Initialise a new model on the CPU, whose Gaussians are fitted."""

    def get_default_settings(self, request: Request) -> dict[str, Any]:
        """Return values for settings that `request` does not give."""
        if self.sides is None or request.settings.size or request.settings.tile:
            return {}
        return {"size": max(self.sides), "square": self.sides[0] == self.sides[1]}

    def complete_request(self, request: Request, has_labels: bool) -> Request:
        """`has_labels` is whether the argument `labels` is given, which excludes `label`."""
        defaults = self.get_default_settings(request)
        if has_labels:
            defaults.pop("label", None)
        fields = {name: v for name, v in defaults.items() if request.options.get(name) is None}
        return request.replace_settings(**fields | self.get_required_settings())

    def check_data(self, raw: RawData) -> None:
        """Raise if the network cannot be adapted to `raw`."""
        if raw.modality != self.modality:
            raise PartitaError(
                f"`pretrained` is a model of {self.modality}s, so `data` must have that type; "
                f"got {raw.modality} data."
            )
        if isinstance(raw.content, pd.DataFrame):
            return
        _, height, width, channel_count = raw.content.shape
        if self.channel_count is not None and channel_count not in (1, self.channel_count):
            raise PartitaError(
                f"`pretrained` has weights for {self.channel_count}-channel images, so `data` "
                f"must have that many channels, or be grey; got {channel_count}. Convert the "
                f"images, or train without `pretrained`."
            )
        if self.sides is not None:
            ratios = np.divide((height, width), self.sides)
            if np.maximum(ratios, 1 / ratios).max() > _MAX_SIZE_RATIO:
                raise PartitaError(
                    f"`pretrained` has features for images of (height, width) {self.sides}, so "
                    f"the sides of `data` must be within a factor of {_MAX_SIZE_RATIO} of those; "
                    f"got {height, width}. Resize the images, or cut them with `tile`."
                )


class CheckpointSource(Source):
    """A diffusers checkpoint."""

    def __init__(self, pretrained: Pretrained) -> None:
        self._pretrained = pretrained
        self.sides = pretrained.sides
        self.schedule = pretrained.noise.schedule
        self.revision = pretrained.revision
        if pretrained.autoencoder is None:
            self.channel_count = pretrained.unet.config.in_channels

    def get_required_settings(self) -> dict[str, Any]:
        return {
            "recipe": "fine-tuned",
            "network": self._pretrained.describe_network(),
            "target": self._pretrained.noise.target,
            "autoencoder": self._pretrained.autoencoder,
        }

    def copy_weights(self, denoiser: Denoiser) -> None:
        for network in filter(None, (denoiser.network, denoiser.label_network)):
            assert isinstance(network, AdoptedNetwork)
            network.load_unet(self._pretrained.unet)


class ModelSource(Source):
    """A partita model. Only its weights and settings are used: the codec is fitted again."""

    def __init__(self, denoiser: Denoiser) -> None:
        self._denoiser = denoiser
        self._config = config = denoiser.config
        self.modality = config.space.modality
        self.predates_privacy_policy = config.predates_privacy_policy
        if isinstance(config.architecture.network, AdoptedShape):
            self.schedule = config.process.schedule
        if isinstance(config.codec, PixelCodec | LatentCodec):
            self.sides = config.codec.pixels.shape[1:]
        if isinstance(config.codec, PixelCodec):
            self.channel_count = config.space.shape[0]
        if isinstance(config.codec, LatentCodec):
            self.revision = config.codec.revision

    def get_required_settings(self) -> dict[str, Any]:
        settings, codec = self._config.to_settings(), self._config.codec
        fields = _select_fields(settings, *_PROCESS_SETTINGS, "recipe", "network", "encoding")
        fields["autoencoder"] = codec.autoencoder if isinstance(codec, LatentCodec) else None
        if isinstance(settings.network, AdoptedShape):
            fields["recipe"] = "fine-tuned"
            fields["network"] = structs.replace(settings.network, labels=())
        return fields

    def get_default_settings(self, request: Request) -> dict[str, Any]:
        saved, codec = self._config.request, self._config.codec
        fields = super().get_default_settings(request)
        if fields and saved.tile:
            fields = {"tile": saved.tile}
        if self._config.recipe == "published":  # its network may be too large for the defaults
            fields |= _select_fields(saved, "optimiser", "learning_rate")
        if isinstance(codec, AnyTableCodec):
            fields |= _select_fields(saved, *_SCHEMA_SETTINGS)
            fields["tokens"] = saved.tokens or _infer_tokens(MixedTableCodec.wrap(codec))
        return fields

    def complete_request(self, request: Request, has_labels: bool) -> Request:
        """A column keeps its type unless it is given another, so that an ID is never modelled."""
        request, codec = super().complete_request(request, has_labels), self._config.codec
        if not isinstance(codec, AnyTableCodec):
            return request
        types = _select_fields(request.settings, "ids", "categories", "numbers")
        given = {name for names in types.values() for name in names}
        saved = _select_fields(self._config.request, *types)
        saved["ids"] = map(str, codec.schema.id_names)
        for key, names in saved.items():
            types[key] += tuple(name for name in names if name not in given)
        return request.replace_settings(**types)

    def check_data(self, raw: RawData) -> None:
        super().check_data(raw)
        config = self._config
        if not isinstance(config.codec, AnyTableCodec):
            return
        assert isinstance(raw.content, pd.DataFrame)
        expected = {str(column.name) for column in config.codec.schema.columns}
        actual = set(map(str, raw.content.columns))
        # Either run may have read a column as its label.
        labels = (f.label_column for f in (config.input_format, raw.input_format))
        label_names = {label[0] for label in labels if label is not None}
        missing, unknown = expected - actual - label_names, actual - expected - label_names
        if missing or unknown:
            raise PartitaError(
                f"`data` must have the columns of `pretrained`; got a table that lacks "
                f"[{format_list(sorted(missing))}] and adds [{format_list(sorted(unknown))}]."
            )

    def copy_weights(self, denoiser: Denoiser) -> None:
        transfer_weights(self._denoiser, denoiser)


def read_source(pretrained: object, module: CustomModule | None) -> Source:
    """Read a `Model`, a diffusers pipeline, or the directory or hub id of either.

    `module` is the user's own network, if the model has one.
    """
    if isinstance(pretrained, Model):
        return ModelSource(pretrained.denoiser.copy_to(_CPU))
    if isinstance(pretrained, str | os.PathLike):
        from huggingface_hub.utils.tqdm import disable_progress_bars

        with disable_progress_bars():
            directory = hub.resolve_directory(pretrained)
        if is_model_directory(directory):
            return ModelSource(load_denoiser(directory, _CPU, module))
        if directory == expand_path(pretrained):
            if not directory.is_dir():
                raise PartitaError(
                    f"`pretrained` must be a directory or a hub id; got {pretrained}."
                )
            pretrained = directory
    return CheckpointSource(read_checkpoint(pretrained, "pretrained", "fine-tune"))


def adapt_dataset(dataset: Dataset, settings: Settings, source: Source | None) -> Dataset:
    """Encode `dataset` as a pretrained network requires. `source` is `None` in a resumed run."""
    codec = dataset.codec
    if isinstance(codec, LatentCodec) and isinstance(settings.network, AdoptedShape):
        codec, latents = codec.convert_to_pipeline_units(dataset.compact)
        return replace(dataset, codec=codec, compact=latents)
    if isinstance(codec, PixelCodec) and source is not None and source.channel_count:
        repeat_count = source.channel_count // codec.shape[0]
        return replace(dataset, codec=structs.replace(codec, repeat_count=repeat_count))
    return dataset


def _select_fields(settings: Settings, *names: str) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in names}


def _infer_tokens(codec: MixedTableCodec) -> str:
    """Return the setting that repeats the choice of `codec`, so that most weights have a use."""
    if codec.dense is None:
        return "all"
    schema = codec.dense.schema
    has_only_parts = sum(c.part_count for c in schema.compositions) >= len(schema.modeled_columns)
    return "all" if codec.tokenizers and has_only_parts else "required"
