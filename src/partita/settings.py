"""What the user requests. `None` leaves a choice to `training/resolver.py`."""

from collections.abc import Mapping
from importlib import resources
from os import PathLike
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta

from partita.errors import PartitaError
from partita.runtime.files import expand_path

type Count = Annotated[int, Meta(ge=1)]
type Positive = Annotated[float, Meta(gt=0, lt=1e30)]
type Fraction = Annotated[float, Meta(ge=0, lt=1)]

type ProcessName = Literal["gaussian", "dirichlet"]
type ScheduleName = Literal["linear", "cosine", "latent", "sigmoid", "beta-linear"]
type Target = Literal["noise", "data", "velocity"]
type DecimalMark = Literal[".", ","]
type Layout = Literal["HWC", "CHW", "HW", "CW", "WC"]
type PartitionName = Literal["kmeans", "pca-kmeans", "coarse-labels", "split-labels"]

PUBLISHED_DIRICHLET_SCALE = 0.39


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A typed, immutable value that rejects unknown keys."""


class MLPShape(Record, frozen=True, tag="mlp"):
    """A residual MLP of this `width`, with one block in its trunk and `blocks` in its decoder."""

    width: Count = 256
    blocks: Count = 2
    dropout: Fraction = 0.0


class UNetShape(Record, frozen=True, tag="unet"):
    """A U-Net. The defaults suit a CPU: convolutions, with no normalisation or attention.

    Attributes:
        widths: The number of channels at each resolution, from the finest.
        blocks: The number of residual blocks at each resolution.
        patch: The side of the patches that are folded into channels before the first layer.
        stem: The number of channels after the first convolution; by default `widths[0]`.
        time_width: The number of sinusoidal or Fourier features of the time.
        embedding: The width of the embedding of the time and the conditions.
        attention: The indices of the resolutions that have attention.
        heads: The number of attention heads; by default one for each `head_width` channels.
        scale_shift: Whether the embedding also scales the features, and not only shifts them.
        family: The arrangement of normalisation, resampling and skip connections.
    """

    widths: Annotated[tuple[Count, ...], Meta(min_length=1)] = (32, 64, 64, 64)
    blocks: Count = 1
    patch: Count = 1
    stem: Count | None = None
    time_width: Count = 64
    embedding: Count = 128
    attention: tuple[int, ...] = ()
    heads: Count | None = None
    head_width: Count = 64
    dropout: Fraction = 0.0
    scale_shift: bool = False
    family: Literal["lean", "adm", "ddpm++", "ncsn++"] = "lean"


class AdoptedShape(Record, frozen=True, tag="adopted"):
    """A diffusers `UNet2DModel`.

    Attributes:
        config: The arguments of its constructor.
        times: The number of timesteps that it was trained with.
        labels: Its own class number for each of the model's classes. If this is empty, its own
            class embedding is not used.
        sigmas: The lowest and highest noise level of a score-SDE network.
    """

    config: dict[str, Any]
    times: Count
    labels: tuple[int, ...] = ()
    sigmas: tuple[float, float] | None = None


class CustomShape(Record, frozen=True, tag="custom"):
    """The user's own module, of which a model stores only the weights and the class's `name`."""

    name: str


type NetworkShape = MLPShape | UNetShape | AdoptedShape | CustomShape


class DirichletSettings(Record, frozen=True):
    """The constants of `DirichletProcess`, and the side of a patch in its groupings."""

    eta: Positive | None = None
    scale: Positive | None = None
    shift: Positive = 0.6
    omega: Annotated[float, Meta(ge=0, le=1)] = 0.99
    pi: Fraction = 0.95
    objective: Literal["klub", "elbo"] = "klub"
    patch: Count = 4

    def __post_init__(self) -> None:
        scale = self.scale or PUBLISHED_DIRICHLET_SCALE
        if scale + self.shift >= 1:
            raise ValueError(f"scale + shift must be below 1; got {scale} + {self.shift}")


class HeadSettings(Record, frozen=True):
    """The heads are fitted to the frozen denoiser, with `share` times its budget."""

    share: Positive | None = None
    variance: Literal["npr", "sn"] = "npr"
    label_loss: Literal["cross-entropy", "squared"] = "cross-entropy"
    label_network: Literal["shared", "separate"] = "shared"


class Settings(Record, frozen=True):
    """docs/reference.md describes each field."""

    minutes: Positive | None = None
    updates: Count | None = None
    seed: Annotated[int, Meta(ge=0)] = 0
    device: str | None = None

    label: str | None = None
    metadata: str | list[list[Any]] | None = None  # a path, or a table as its header and rows
    covariates: tuple[str, ...] = ()
    subject: str | None = None
    parts: tuple[str, ...] | None = None
    ids: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()
    numbers: tuple[str, ...] = ()
    constraints: tuple[str, ...] = ()
    ignored_constraints: tuple[str, ...] = ()
    samples: Literal["rows", "columns"] | None = None
    sheet: str | None = None
    rank: str | None = None
    day_first: bool | None = None
    header: bool | None = None
    decimal: Literal["point", "comma"] | None = None
    text_encoding: str | None = None
    encoding: Literal["rank", "linear", "raw"] = "rank"
    tokens: Literal["all", "required", "none"] | None = None
    layout: Layout | None = None
    size: Count | None = None
    square: bool = False
    tile: Count | None = None
    autoencoder: str | None = None

    clusters: Count | Literal["labels"] | None = None
    partition: PartitionName | None = None
    assignment: str | list[int] | None = None
    smallest_cluster: Count = 10
    conditional: bool | None = None
    unconditional: Fraction | None = None

    process: ProcessName = "gaussian"
    recipe: str = "residual"
    schedule: ScheduleName | None = None
    schedule_power: Positive | None = None
    target: Target = "noise"
    groups: str | list[Any] | None = None
    dirichlet: DirichletSettings = DirichletSettings()

    pretrained: str | None = None  # a directory, a hub id, or the type of an object
    network: NetworkShape | None = None
    heads: HeadSettings = HeadSettings()
    precision: Literal["float32", "bfloat16"] | None = None
    batch_size: Count | None = None
    micro_batch: Count | None = None
    compile: bool | None = None
    optimiser: Literal["muon", "adam"] | None = None
    learning_rate: Positive | None = None
    decay: bool = True
    ema: Fraction | None = None
    augment: Fraction = 0.0
    emphasis: bool | None = None
    distill: Annotated[float, Meta(ge=0, le=0.9)] | None = None
    held_out: Annotated[float, Meta(ge=0, le=0.5)] | None = None

    def __post_init__(self) -> None:
        if self.minutes is not None and self.updates is not None:
            raise ValueError(
                f"give minutes or updates, not both; got {self.minutes} and {self.updates}"
            )

    @property
    def allows_tokens(self) -> bool:
        """Whether a table may have tokens and constraints, which the papers' methods do not."""
        return self.tokens != "none" and self.encoding == "rank" and self.recipe == "residual"


class Request(NamedTuple):
    """Settings, with a record of which ones the user gave.

    Attributes:
        options: The `preset` name, and the entries of the config file and keywords by dotted name.
        values: Every field of `settings` by dotted name.
    """

    settings: Settings
    options: dict[str, Any]
    values: dict[str, Any]

    def replace_settings(self, **changes: Any) -> Request:
        """Return a copy with `changes`, which do not count as options that the user gave."""
        settings = msgspec.structs.replace(self.settings, **changes)
        return Request(settings, self.options, _flatten_sections(msgspec.to_builtins(settings)))


def list_presets() -> list[str]:
    return sorted(_read_presets())


def make_settings(
    preset: str | None = None, config: str | PathLike[str] | None = None, /, **changes: Any
) -> Settings:
    """Override the defaults with `preset`, then the TOML file `config`, then `changes`."""
    return make_request(preset, config, **changes).settings


def make_request(
    preset: str | None = None, config: str | PathLike[str] | None = None, /, **changes: Any
) -> Request:
    """Like `make_settings`, and also returns what `check_options` needs."""
    from partita.runtime.arguments import convert_keywords  # loads PyTorch, which --help must not

    changes = convert_keywords(changes)
    if preset is not None and preset not in list_presets():
        raise PartitaError(f"`preset` must be one of {list_presets()}; got {preset!r}.")
    try:
        file_fields = (
            {} if config is None else msgspec.toml.decode(expand_path(config).read_bytes())
        )
        fields = _overlay({} if preset is None else _resolve_preset(preset), file_fields)
        fields = msgspec.to_builtins(_overlay(fields, changes), enc_hook=_convert_to_builtin)
        settings = msgspec.convert(fields, Settings)
    except msgspec.MsgspecError as error:
        cause = str(error).replace("$.", "")
        raise PartitaError(f"Invalid setting: {cause}. See docs/reference.md.") from None
    values = _flatten_sections(msgspec.to_builtins(settings))
    options = _flatten_sections(_overlay(file_fields, changes))
    # An empty list, such as `ids=[]`, requests nothing.
    options = {name: value for name, value in options.items() if values.get(name) != ()}
    return Request(settings, {"preset": preset} | options, values)


def _flatten_sections(fields: Mapping[str, Any]) -> dict[str, Any]:
    flat_fields: dict[str, Any] = {}
    for name, value in fields.items():
        if isinstance(value, Mapping):
            flat_fields |= {f"{name}.{key}": item for key, item in value.items()}
        else:
            flat_fields[name] = value
    return flat_fields


def _read_presets() -> dict[str, Any]:
    return msgspec.toml.decode((resources.files("partita") / "presets.toml").read_bytes())


def _resolve_preset(name: str) -> dict[str, Any]:
    fields = _read_presets()[name]
    return (
        _overlay(_resolve_preset(fields.pop("extends")), fields) if "extends" in fields else fields
    )


def _overlay(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    if changes.keys() & {"minutes", "updates"}:  # one budget replaces the other
        merged.update(minutes=None, updates=None)
    for key, value in changes.items():
        if isinstance(value, Mapping) and isinstance(base.get(key), Mapping):
            value = _overlay(base[key], value)
        merged[key] = value
    return merged


def _convert_to_builtin(value: Any) -> Any:
    """Convert arrays, tensors and NumPy scalars to lists and numbers, and the rest to strings."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
