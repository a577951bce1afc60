"""Training of the network."""

import copy
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from partita.denoiser.config import TrainingConfig
from partita.training.batches import Batch
from partita.training.loop import build_optimizers
from partita.training.losses import compute_denoising_loss
from partita.training.stages.validated import ValidatedStage
from partita.training.state import StageState, Status

_VALIDATION_BATCH_COUNT = 4


class DenoiserStage(ValidatedStage):
    name = "denoiser"
    title = "Training"
    is_watched = True

    @classmethod
    def plan(
        cls, training: TrainingConfig, previous: StageState | None, seconds: float
    ) -> StageState:
        share = 1 - training.prior_share - training.solver_share
        if training.distillation is not None:
            share -= training.distillation.share
        share /= 1 + training.heads_share
        return StageState(cls.name, training.updates, share * seconds)

    def run(self) -> Iterator[Status]:
        training = self.config.training
        # Only parameters are averaged, so the copy shares buffers such as BatchNorm's statistics.
        module = self.denoiser.custom_module
        shared = {} if module is None else {id(buffer): buffer for buffer in module.buffers()}
        online = copy.deepcopy(self.denoiser, shared).train().requires_grad_(True)
        online.network.enable_gradients()
        trained = nn.ModuleList([online.network, online.head])
        averaged = nn.ModuleList([self.denoiser.network, self.denoiser.head])

        compute_loss: Callable[[Batch], Tensor] = partial(compute_denoising_loss, online)
        if self.context.execution.is_compiled:
            compute_loss = torch.compile(compute_loss)
        optimizers = build_optimizers(trained, training.optimizer, training.learning_rate)
        optimize = partial(self.optimize, online, trained, compute_loss, optimizers, training.decay)
        return self.train_average(averaged, trained, optimize, self._compute_holdout_loss)

    @torch.no_grad()
    def _compute_holdout_loss(self) -> Tensor:
        """The noise is the same every time, so that losses differ only by the weights."""
        holdout, denoiser = self.context.holdout, self.denoiser
        size = self.get_evaluation_batch_size(min(4 * len(holdout) + 256, 2048))
        losses = [
            compute_denoising_loss(denoiser, holdout.sample_batch(denoiser, "score", index, size))
            for index in range(_VALIDATION_BATCH_COUNT)
        ]
        return torch.stack(losses).mean()
