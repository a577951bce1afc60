"""The resolved configuration: all that a model holds besides its tensors, with nothing undecided.

It is the schema of `config.json`, so a change here needs a new format and a migration.
"""

from typing import ClassVar, Literal

import torch
from msgspec.structs import asdict, replace

from partita.data.classes import ClassName
from partita.data.codec import SavedCodec
from partita.data.raw import InputFormat
from partita.data.space import Space
from partita.processes.dirichlet.groupings import build_named_grouping
from partita.processes.dirichlet.process import DirichletProcess
from partita.processes.gaussian.process import GaussianProcess
from partita.processes.schedules import Schedule
from partita.settings import (
    Count,
    CustomShape,
    DirichletSettings,
    NetworkShape,
    Positive,
    Record,
    Settings,
    Target,
)

FORMAT_VERSION = 3

type ProcessConfig = GaussianConfig | DirichletConfig


class GaussianConfig(Record, frozen=True, tag="gaussian"):
    """The arguments of a `GaussianProcess`."""

    name: ClassVar[str] = "gaussian"
    has_moment_heads: ClassVar[bool] = True

    schedule: Schedule
    target: Target

    def build_process(self, space: Space, device: torch.device) -> GaussianProcess:
        return GaussianProcess(self.schedule, self.target)

    def fill_settings(self, settings: Settings) -> Settings:
        return replace(settings, target=self.target)


class DirichletConfig(Record, frozen=True, tag="dirichlet"):
    """The arguments of a `DirichletProcess`.

    `groups` is a deterministic grouping's name, a group index for each value, or `None` for the
    compositions of the space. `patch` is the side of a patch in the grouping of that name.
    """

    name: ClassVar[str] = "dirichlet"
    has_moment_heads: ClassVar[bool] = False

    schedule: Schedule
    groups: str | list[int] | None
    patch: Count
    eta: Positive
    scale: Positive
    shift: Positive
    omega: float
    pi: float
    objective: Literal["klub", "elbo"]

    def build_process(self, space: Space, device: torch.device) -> DirichletProcess:
        grouping = torch.arange(space.shape[0])
        closed = torch.zeros(space.shape, dtype=torch.bool)
        if isinstance(self.groups, list):
            grouping = torch.tensor(self.groups).reshape(space.shape)
        elif self.groups is not None:
            grouping = build_named_grouping(self.groups, space.shape, self.patch, seed=0)
        else:
            for columns in space.compositions:
                grouping[columns] = columns.start
                closed[columns] = space.closed
        return DirichletProcess(
            grouping.to(device),
            closed.to(device) if closed.any() else None,
            (-space.bound, space.bound),
            self.schedule,
            self.eta,
            self.scale,
            self.shift,
            self.omega,
            self.pi,
            self.objective,
        )

    def fill_settings(self, settings: Settings) -> Settings:
        constants = {name: getattr(self, name) for name in asdict(settings.dirichlet)}
        return replace(settings, groups=self.groups, dirichlet=DirichletSettings(**constants))


class Architecture(Record, frozen=True):
    """The modules that a `Denoiser` consists of.

    Attributes:
        network: The layers of the network.
        preconditioning: A key of `PRECONDITIONERS`.
        covariance: The form of the clusters' Gaussians.
        time_span: The range of the network's time input.
        precision: The dtype of the network's layers, where the hardware supports it.
        is_conditional: Whether the network receives the class.
        variance_head: What the variance head predicts, if the process has one.
        has_label_network: Whether the label head has a trunk of its own.
        corrections: The corrections of the samples that are fitted after the heads.
        fitted_solver: What the fitted solver's weights multiply, if there is one: the network's
            `correction` and its change, or the last two changes of the `estimate`.
        has_relative_variance: Whether the variance head corrects Analytic-DPM's variance.
        has_regressor: Whether a `CellRegressor` gives the point estimates of missing cells.
        has_student: Whether it has a distilled copy of the network.
    """

    network: NetworkShape
    preconditioning: str
    covariance: Literal["full", "spectral"]
    time_span: float
    precision: Literal["float32", "bfloat16"]
    is_conditional: bool
    variance_head: Literal["npr", "sn"]
    has_label_network: bool
    corrections: tuple[str, ...]
    fitted_solver: Literal["correction", "estimate"] | None
    has_relative_variance: bool = True
    has_regressor: bool = False
    has_student: bool = False

    @property
    def has_custom_network(self) -> bool:
        return isinstance(self.network, CustomShape)


class Holdout(Record, frozen=True):
    """`fraction` of the subjects is held out, but no more than `max_count`."""

    fraction: float
    max_count: int | None


class DistillationConfig(Record, frozen=True):
    """How the student is trained, in `share` of the budget."""

    share: float
    batch_size: int
    optimizer: Literal["muon", "adam"]
    learning_rate: float


class TrainingConfig(Record, frozen=True):
    """How the model is trained. docs/reference.md describes the fields that are also settings.

    Attributes:
        stages: Keys of `STAGES`, in the order in which they run.
        updates: The budget, or `None` if it is a time.
        prior_share: The largest fraction of the time that a prior over tokens may take.
        solver_share: The fraction of the budget in which the solver is fitted.
        is_pretrained: Whether the initial weights are those of a trained network.
    """

    stages: tuple[str, ...]
    seed: int
    updates: int | None
    batch_size: int
    optimizer: Literal["muon", "adam"]
    learning_rate: float
    decay: bool
    ema: float | None
    augment: float
    unconditional: float
    holdout: Holdout
    heads_share: float
    label_loss: Literal["cross-entropy", "squared"]
    prior_share: float = 0.0
    solver_share: float = 0.0
    is_pretrained: bool = False
    distillation: DistillationConfig | None = None


class ModelConfig(Record, frozen=True):
    """The content of `config.json`.

    Attributes:
        request: The settings that the user gave. Only those for reading data are used again.
        recipe: A key of `RECIPES`.
        sigma_range: The lowest and highest noise level at which the network improves on the
            clusters' Gaussians.
        classes: The class names, which are empty for unlabelled data.
        predates_privacy_policy: Whether it is a table model that was trained in format 1 or 2,
            which can store individual subjects' values, or was fine-tuned from one.
        completes_in_default_steps: Whether `complete` takes the modality's number of steps, and
            not the recipe's number for observed values.
        step_count: The default number of steps, if it is not that of the modality.
    """

    format_version: int
    request: Settings
    recipe: str
    process: ProcessConfig
    sigma_range: tuple[float, float]
    architecture: Architecture
    training: TrainingConfig
    cluster_count: Count
    classes: list[ClassName]
    input_format: InputFormat
    codec: SavedCodec
    predates_privacy_policy: bool = False
    completes_in_default_steps: bool = False
    step_count: Count | None = None

    @property
    def space(self) -> Space:
        return self.codec.space

    @property
    def has_null_condition(self) -> bool:
        """Whether one more cluster and class stand for "any", as guidance requires."""
        return self.training.unconditional > 0

    def to_settings(self) -> Settings:
        """Return the request, with the resolved values filled in."""
        architecture, training = self.architecture, self.training
        settings = replace(
            self.request,
            recipe=self.recipe,
            network=architecture.network,
            precision=architecture.precision,
            conditional=architecture.is_conditional,
            emphasis="emphasis" in architecture.corrections,
            batch_size=training.batch_size,
            optimiser=training.optimizer,
            learning_rate=training.learning_rate,
            unconditional=training.unconditional,
            heads=replace(self.request.heads, share=training.heads_share),
        )
        return self.process.fill_settings(settings)
