"""What an evaluator provides, for any modality."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import torch
from matplotlib.figure import Figure

from partita.evaluation.inputs import Inputs
from partita.evaluation.report import Section
from partita.runtime.distributed import DistributedContext

# By name. The standard error of `name` is `name_error`, and its baseline `name_baseline`.
type Scores = dict[str, Any]


class EvaluatorOptions(NamedTuple):
    """The arguments of `evaluate` that only some evaluators use.

    `target` is a table's column to predict. The others configure a feature network.
    """

    source: str | None
    cache_path: Path | None
    distributed: DistributedContext
    device: torch.device
    target: str | None


class Evaluator(Protocol):
    """Compares sets of synthetic samples with one set of real samples.

    The methods after `compute_scores` describe the set that it was last called with.

    Attributes:
        content_types: The types of the inputs that have this modality.
    """

    content_types: ClassVar[tuple[type, ...]]

    @classmethod
    def from_inputs(cls, inputs: Inputs, options: EvaluatorOptions) -> Self:
        """Prepare the real and the training data. All `inputs` have this modality."""

    def compute_scores(self, synthetic: Any) -> Scores:
        """Score `synthetic`, which is of the type of `RawData.content`."""

    def compute_baseline(self) -> Scores:
        """Return the scores of other real samples, which are the best attainable."""

    def plot_comparison(self) -> Figure:
        """Plot the real and the synthetic samples side by side."""

    def build_sections(self) -> Iterator[Section]:
        """Yield the sections of the report that follow the scores."""
