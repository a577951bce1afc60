"""The options of sampling, and the defaults that a recipe supplies for them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Protocol, TypedDict

from numpy.typing import ArrayLike
from torch import Tensor

from partita.data.classes import ClassName
from partita.data.raw import UNLABELED, PathLike
from partita.data.tables.fixed_cells import FixedValue
from partita.denoiser.config import ModelConfig
from partita.errors import PartitaError
from partita.processes.base import Kernel, Process
from partita.runtime.arguments import Seed, require_type


class SamplingKeywords(TypedDict, total=False):
    """The keywords that every method of `Model` that samples takes. See `Model.sample`."""

    steps: int | None
    sampler: str | None
    merge: str
    label: ClassName | Sequence[ClassName] | None
    seed: Seed | None
    guidance: float


@dataclass(frozen=True, kw_only=True)
class SamplingOptions:
    """The arguments of `Model.sample` and `Model.plant`, which describe them.

    `is_completion` says that some values of each sample will be observed. `columns` and
    `averaged_draw_count` are the columns to fill in, and the number of draws in a point estimate:
    `None` for the model's best one. `metadata` is a table of further observed columns.
    """

    steps: int | None = None
    sampler: str | None = None
    merge: str = "fixed"
    label: ClassName | Sequence[ClassName] | None = None
    seed: Seed | None = None
    guidance: float = 1.0
    fix: Mapping[str, FixedValue] | None = None
    depth: ArrayLike | None = None
    plant: Mapping[str, float] | None = None
    plant_in: ClassName | None = None
    noise: ArrayLike | None = None
    cluster: ArrayLike | None = None
    is_completion: bool = False
    columns: Sequence[str] | None = None
    averaged_draw_count: int | None = 1
    metadata: PathLike | None = None

    def __post_init__(self) -> None:
        require_type("steps", self.steps, Integral | None, "an integer")
        require_type("sampler", self.sampler, str | None, "a string")
        require_type("merge", self.merge, str, "a string")
        require_type("guidance", self.guidance, Real, "a number")
        require_type("fix", self.fix, Mapping | None, "a dict of columns and their values")
        require_type("folds", self.plant, Mapping | None, "a dict of parts and their factors")

    @property
    def has_observations(self) -> bool:
        return self.is_completion or bool(self.fix)

    @property
    def has_default_chain(self) -> bool:
        is_default = self.sampler is None and self.merge == SamplingOptions.merge
        return is_default and self.guidance == 1 and not self.has_observations

    def move_fixed_label(self, label_column: str | None) -> SamplingOptions:
        """Return these options with any value that `fix` gives the label column as `label`."""
        if label_column is None or label_column not in (self.fix or {}):
            return self
        cells: dict[str, Any] = dict(self.fix or {})
        if self.label is not None:
            raise PartitaError(f"Give the class as `label` or in `fix`, not both; got {self.fix}.")
        name = cells.pop(label_column)
        return replace(self, fix=cells, label=UNLABELED if name is None else name)


class SamplingRecipe(Protocol):
    """The part of a recipe that sampling uses."""

    @property
    def starts_from_gaussians(self) -> bool:
        """Whether a chain starts from its cluster's Gaussian, and not from pure noise."""

    def get_default_step_count(self, config: ModelConfig, options: SamplingOptions) -> int:
        """Return the number of denoiser calls, if the user gives none."""

    def get_default_sampler(
        self, config: ModelConfig, step_count: int, has_observations: bool
    ) -> str:
        """Return a key of `SAMPLERS`, if the user gives none."""

    def build_time_grid(self, config: ModelConfig, process: Process, step_count: int) -> Tensor:
        """Return the decreasing times at which the denoiser is called, (`step_count`,)."""

    def configure_kernel(self, config: ModelConfig, kernel: Kernel) -> Kernel:
        """Return `kernel`, with any parameters that the recipe prescribes."""
