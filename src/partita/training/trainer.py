"""A run: the stages of a model's configuration, in order, from any checkpoint."""

from collections.abc import Generator

import torch
from rich.console import Console

from partita.data.dataset import Dataset
from partita.nets.custom import CustomModule
from partita.runtime.distributed import SINGLE_PROCESS, DistributedContext
from partita.runtime.hardware import enable_tensor_cores, get_memory_budget, select_device
from partita.runtime.progress import create_progress_bar
from partita.settings import Settings
from partita.training.batches import BatchSource
from partita.training.checkpoint import Checkpoint
from partita.training.execution import plan_execution
from partita.training.initialization import create_initial_checkpoint
from partita.training.partitioning import assign_clusters
from partita.training.resolver import resolve_holdout
from partita.training.sources import Source
from partita.training.splitting import split_holdout
from partita.training.stages import STAGES
from partita.training.stages.base import Stage, TrainingContext
from partita.training.state import Status


class Trainer:
    """Trains `denoiser` on `dataset`, from `checkpoint` or else from the start.

    `module` is the user's own network, and `source` the pretrained one, if `settings` name them.
    `dataset` may be `None` if the checkpoint's stages need no data.

    Attributes:
        state: The progress of the current stage, or `None` before the first.
    """

    def __init__(
        self,
        dataset: Dataset | None,
        settings: Settings,
        distributed: DistributedContext = SINGLE_PROCESS,
        checkpoint: Checkpoint | None = None,
        module: CustomModule | None = None,
        source: Source | None = None,
    ) -> None:
        device = select_device(settings.device)
        if checkpoint is None:
            assert dataset is not None
            checkpoint = _initialize_on_main_rank(
                dataset, settings, device, distributed, module, source
            )
        config = checkpoint.config
        self.denoiser = checkpoint.create_denoiser(device, module)
        self.state = checkpoint.stage
        self.stage_names = config.training.stages
        self._clusters = checkpoint.clusters
        self._stage: Stage | None = None

        train, holdout = self._create_batch_sources(dataset)
        execution = plan_execution(config, settings, device, distributed)
        self.context = TrainingContext(
            self.denoiser, train, holdout, execution, distributed, checkpoint.stage_tensors
        )

    def run(self, seconds: float) -> Generator[Status]:
        """Run the remaining stages, and yield after each update.

        `seconds` is the time for all stages, unless the budget is updates. A resumed run keeps
        the time that it had left.
        """
        first_index = 0 if self.state is None else self.stage_names.index(self.state.name)
        with enable_tensor_cores(self.denoiser.device):
            for name in self.stage_names[first_index:]:
                stage_type, previous = STAGES[name], self.state
                if previous is None or previous.name != name:
                    self.state = stage_type.plan(self.denoiser.config.training, previous, seconds)
                    self.state.best_update = 0 if previous is None else previous.best_update
                assert self.state is not None
                self._stage = stage_type(self.context, self.state)
                yield from self._stage.run()

    def run_with_progress(self, seconds: float, console: Console) -> Generator[Status]:
        """Like `run`, with a progress bar for each stage."""
        with create_progress_bar(console) as bar:
            tasks = {
                name: bar.add_task(STAGES[name].title, total=1, start=False)
                for name in self.stage_names
            }
            stage_name = None
            for status in self.run(seconds):
                if stage_name not in (None, status.stage):  # it may have stopped early
                    bar.update(tasks[str(stage_name)], completed=1)
                stage_name = status.stage
                bar.start_task(tasks[status.stage])
                bar.update(tasks[status.stage], completed=status.spent)
                yield status
            for task in tasks.values():
                bar.start_task(task)
                bar.update(task, completed=1)

    def capture_checkpoint(self) -> Checkpoint:
        """Call this when `run` has just yielded."""
        components = {} if self._stage is None else self._stage.components
        return Checkpoint.capture(self.denoiser, self.state, self._clusters, components)

    def _create_batch_sources(self, dataset: Dataset | None) -> list[BatchSource]:
        """Return the training and the held-out samples."""
        device, training = self.denoiser.device, self.denoiser.config.training
        if dataset is None:
            empty = torch.zeros(0)
            return [BatchSource(empty, empty, empty, empty, training.seed)] * 2
        fits_on_device = dataset.compact.nbytes < get_memory_budget(device) / 2
        data_device = device if fits_on_device else torch.device("cpu")
        tensors = [t.to(data_device) for t in (dataset.compact, self._clusters, dataset.labels)]
        compact, clusters, classes = tensors
        return [
            BatchSource(compact, clusters, classes, indices.to(data_device), training.seed)
            for indices in split_holdout(dataset, self._clusters, training.holdout, training.seed)
        ]


def _initialize_on_main_rank(
    dataset: Dataset,
    settings: Settings,
    device: torch.device,
    distributed: DistributedContext,
    module: CustomModule | None,
    source: Source | None,
) -> Checkpoint:
    content = b""
    if distributed.is_main_rank:
        clusters = assign_clusters(dataset, settings)
        holdout = resolve_holdout(settings, dataset.codec.space)
        train_indices, _ = split_holdout(dataset, clusters, holdout, settings.seed)
        checkpoint = create_initial_checkpoint(
            dataset,
            settings,
            clusters,
            train_indices,
            device,
            distributed.world_size,
            source,
            module,
        )
        if distributed.world_size == 1:
            return checkpoint
        content = checkpoint.encode()
    return Checkpoint.decode(distributed.broadcast_bytes(content))
