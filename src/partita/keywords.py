"""The settings as typed keyword arguments, for editors. docs/reference.md describes each."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from partita.settings import (
    DirichletSettings,
    HeadSettings,
    Layout,
    NetworkShape,
    PartitionName,
    ProcessName,
    ScheduleName,
    Target,
)

if TYPE_CHECKING:
    from collections.abc import Callable

    import torch
    from narwhals.typing import IntoDataFrame
    from numpy.typing import ArrayLike

    from partita.runtime.arguments import Seed


class _LayoutKeywords(TypedDict, total=False):
    layout: Layout | None


class ReadingKeywords(_LayoutKeywords, total=False):
    """The settings of `inspect` and `evaluate`."""

    label: str | None
    metadata: str | PathLike[str] | IntoDataFrame | None
    covariates: Sequence[str]
    subject: str | None
    parts: Sequence[str] | None
    ids: Sequence[str]
    categories: Sequence[str]
    numbers: Sequence[str]
    constraints: Sequence[str]
    ignored_constraints: Sequence[str]
    samples: Literal["rows", "columns"] | None
    sheet: str | None
    rank: str | None
    day_first: bool | None
    header: bool | None
    decimal: Literal["point", "comma"] | None
    text_encoding: str | None
    size: int | None
    square: bool
    tile: int | None


class _RunKeywords(TypedDict, total=False):
    minutes: float | None
    updates: int | None
    seed: Seed
    device: str | torch.device | None
    batch_size: int | None


class DistillKeywords(_RunKeywords, total=False):
    """The settings of `distill`."""

    learning_rate: float | None


class AdoptKeywords(_LayoutKeywords, _RunKeywords, total=False):
    """The settings of `adopt`."""

    clusters: int | Literal["labels"] | None
    partition: PartitionName | None
    assignment: PathLike[str] | ArrayLike | None
    smallest_cluster: int
    heads: HeadSettings | Mapping[str, Any]
    precision: Literal["float32", "bfloat16"] | None


class FitKeywords(ReadingKeywords, AdoptKeywords, DistillKeywords, total=False):
    """The settings of `fit`: every field of `Settings`."""

    encoding: Literal["rank", "linear", "raw"]
    tokens: Literal["all", "required", "none"] | None
    autoencoder: str | PathLike[str] | None
    conditional: bool | None
    unconditional: float | None
    process: ProcessName
    recipe: str
    schedule: ScheduleName | None
    schedule_power: float | None
    target: Target
    groups: PathLike[str] | ArrayLike | None
    dirichlet: DirichletSettings | Mapping[str, Any]
    pretrained: str | PathLike[str] | object | None  # also a `Model` or a diffusers pipeline
    network: NetworkShape | Mapping[str, Any] | Callable[..., Any] | None
    micro_batch: int | None
    compile: bool | None
    optimiser: Literal["muon", "adam"] | None
    decay: bool
    ema: float | None
    augment: float
    emphasis: bool | None
    distill: float | None
    held_out: float | None
