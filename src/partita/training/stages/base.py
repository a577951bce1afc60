"""What every stage provides, and what it is given."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from partita.data.space import Space
from partita.denoiser.config import TrainingConfig
from partita.denoiser.denoiser import Denoiser
from partita.denoiser.migrations import Tensors
from partita.recipes import get_recipe
from partita.runtime import rng
from partita.runtime.distributed import DistributedContext
from partita.sampling.options import SamplingOptions
from partita.sampling.sampler import Sampler
from partita.settings import Settings
from partita.training.batches import Batch, BatchSource, Shard
from partita.training.checkpoint import restore_components
from partita.training.cuda_graphs import GraphedLoss
from partita.training.defaults import get_defaults
from partita.training.execution import Execution
from partita.training.gradients import GradientAccumulator
from partita.training.loop import run_updates
from partita.training.state import StageState, Status

# Without gradients, this many times the samples of a training pass fit in memory.
_EVALUATION_MEMORY_RATIO = 4


@dataclass(frozen=True)
class TrainingContext:
    """What all the stages of a run share.

    Attributes:
        denoiser: The model, which each stage updates in place.
        saved_tensors: The checkpointed components of the stage that is being resumed.
    """

    denoiser: Denoiser
    train: BatchSource
    holdout: BatchSource
    execution: Execution
    distributed: DistributedContext
    saved_tensors: Tensors


class Stage(ABC):
    """One resumable part of a run. It continues from `state`, which it keeps up to date.

    Attributes:
        name: Its key in `STAGES`. Checkpoints and seeds depend on it, so it must never change.
        title: The description of its progress bar.
        is_watched: Whether the `watch` of `fit` is called after its updates.
        is_correction: Whether it fits the member of `Architecture.corrections` with its name.
        components: What a checkpoint must store besides the model, by name.
    """

    name: ClassVar[str]
    title: ClassVar[str]
    is_watched: ClassVar[bool] = False
    is_correction: ClassVar[bool] = False

    def __init__(self, context: TrainingContext, state: StageState) -> None:
        self.context = context
        self.state = state
        self.denoiser = context.denoiser
        self.config = context.denoiser.config
        self.components: dict[str, nn.Module | Optimizer] = {}

    @classmethod
    def applies_to(cls, space: Space, settings: Settings) -> bool:
        """Whether a new model of `space` needs this stage, if its recipe lists it."""
        return True

    @classmethod
    def plan(
        cls, training: TrainingConfig, previous: StageState | None, seconds: float
    ) -> StageState:
        """Return the initial state, given the `previous` stage's and the run's total `seconds`."""
        return StageState(cls.name, updates=1)

    @abstractmethod
    def run(self) -> Iterator[Status]:
        """Yield wherever a checkpoint can be taken, equally often on every rank."""

    def get_status(self, loss: float | None = None, held_out: float | None = None) -> Status:
        return Status(self.name, self.state.update, self.state.spent, loss, held_out)

    def iterate_rounds(self, run_round: Callable[[], None]) -> Iterator[Status]:
        """Call `run_round` for each of the remaining updates, which use no optimiser."""
        state = self.state
        assert state.updates is not None
        while state.update < state.updates:
            run_round()
            state.update += 1
            state.spent = state.update / state.updates
            yield self.get_status()

    def restore_components(self, optimizers: list[Optimizer]) -> None:
        """Add `optimizers` to `components`, and give them all any checkpointed state."""
        for index, optimizer in enumerate(optimizers):
            self.components[f"optimiser{index}"] = optimizer
        restore_components(self.components, self.context.saved_tensors)

    def optimize(
        self,
        denoiser: Denoiser,
        trained: nn.Module,
        compute_loss: Callable[[Batch], Tensor],
        optimizers: list[Optimizer],
        decay: bool,
    ) -> Iterator[Tensor]:
        """Restore `components`, and yield the loss of each remaining update of `trained`."""
        context, training = self.context, self.config.training
        distributed, pass_count = context.distributed, context.execution.pass_count
        # The user's own network may have control flow, which a graph cannot replay.
        is_custom = self.config.architecture.has_custom_network
        is_single_pass = pass_count == distributed.world_size == 1
        if denoiser.device.type == "cuda" and is_single_pass and not is_custom:
            compute_loss = GraphedLoss(compute_loss, trained)

        def compute_shard_loss(update: int, shard: Shard) -> Tensor:
            batch_size, device = training.batch_size, denoiser.device
            batch = context.train.sample_batch(denoiser, self.name, update, batch_size, shard)
            with rng.fork_global_rng(training.seed, "dropout", update, shard.offset, device=device):
                return compute_loss(batch)

        # A label network does not use its cluster embedding.
        uses_all_parameters = not is_custom and (
            denoiser.preconditioner_type.uses_all_parameters and denoiser.label_network is None
        )
        return self.minimize(
            compute_shard_loss, trained, optimizers, pass_count, decay, uses_all_parameters
        )

    def minimize(
        self,
        compute_shard_loss: Callable[[int, Shard], Tensor],
        trained: nn.Module,
        optimizers: list[Optimizer],
        pass_count: int,
        decay: bool = True,
        uses_all_parameters: bool = False,
    ) -> Iterator[Tensor]:
        """Like `optimize`, for a loss that takes the update's index and makes its own batch."""
        distributed = self.context.distributed
        self.restore_components(optimizers)
        compute_gradients = GradientAccumulator(
            compute_shard_loss, trained, pass_count, distributed, uses_all_parameters
        )
        return run_updates(optimizers, compute_gradients, self.state, decay, distributed)

    def get_evaluation_batch_size(self, requested_size: int) -> int:
        defaults, batch_size = get_defaults(self.config.space), self.config.training.batch_size
        max_size = _EVALUATION_MEMORY_RATIO * self.context.execution.micro_batch_size
        return min(defaults.choose_evaluation_batch_size(requested_size, batch_size), max_size)

    def create_sampler(self, seed: int | None = None, step_count: int | None = None) -> Sampler:
        """Create the model's default sampler. By default its seed derives from `name`."""
        if seed is None:
            seed = rng.derive_seed(self.config.training.seed, self.name)
        recipe = get_recipe(self.config.recipe)
        options = SamplingOptions(seed=seed, steps=step_count)
        return Sampler(self.denoiser, recipe, options, self.context.distributed)

    def generate_samples(self, min_count: int, step_count: int | None = None) -> Tensor:
        """Generate whole blocks of encoded samples."""
        blocks = self.create_sampler(step_count=step_count).sample_blocks(min_count)
        return torch.cat([block.x for block in blocks])
