"""Training with an exponential moving average (EMA) of the weights, and early stopping."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from partita.training.early_stopping import EarlyStopping
from partita.training.loop import compute_mean_loss
from partita.training.stages.base import Stage
from partita.training.state import Status

# Validation runs after every twelfth of the updates so far, within these limits.
_VALIDATION_INTERVAL_DIVISOR = 12
_MIN_VALIDATION_INTERVAL = 20
_MAX_VALIDATION_INTERVAL = 10_000
# With this power, the EMA spans about the last tenth of any run.
_EMA_POWER = 10


class ValidatedStage(Stage):
    """The optimiser updates a copy of a module, and the model holds that copy's best EMA."""

    def train_average(
        self,
        averaged: nn.Module,
        trained: nn.Module,
        optimize: Callable[[], Iterator[Tensor]],
        compute_holdout_loss: Callable[[], Tensor],
    ) -> Iterator[Status]:
        """Run the remaining updates.

        Args:
            averaged: A part of the model.
            trained: Its copy.
            optimize: Restores `components`, and yields the loss of each update of `trained`.
            compute_holdout_loss: Returns the loss of `averaged` on the held-out samples.
        """
        state, context = self.state, self.context
        parameters, averages = list(trained.parameters()), list(averaged.parameters())
        early_stopping = EarlyStopping(averaged, state)
        self.components |= {"working": trained, "best": early_stopping.best}

        def validate() -> float | None:
            if not len(context.holdout):
                return None
            holdout_loss = context.distributed.all_reduce_max(float(compute_holdout_loss()))
            early_stopping.record_loss(holdout_loss)
            return holdout_loss

        if self.config.training.is_pretrained and not state.update:
            validate()  # on few samples, no update may improve on the initial weights

        losses = []
        for loss in optimize():
            update_ema(averages, parameters, state.update, self.config.training.ema)
            losses.append(loss)
            if not self._is_validation_due():
                yield self.get_status()
                continue
            mean_loss = compute_mean_loss(losses, state.update)
            losses.clear()
            state.last_validation_update = state.update
            yield self.get_status(mean_loss, validate())
        early_stopping.restore_best()

    def _is_validation_due(self) -> bool:
        state = self.state
        interval = max(_MIN_VALIDATION_INTERVAL, state.update / _VALIDATION_INTERVAL_DIVISOR)
        next_update = state.last_validation_update + min(interval, _MAX_VALIDATION_INTERVAL)
        return state.update >= next_update or state.spent >= 1


@torch.no_grad()
def update_ema(
    averages: Sequence[Tensor], parameters: Sequence[Tensor], update: int, max_decay: float | None
) -> None:
    """Move `averages` toward `parameters`, with a decay that grows with `update`."""
    decay = (1 - 1 / update) ** _EMA_POWER
    if max_decay is not None:
        decay = min(decay, max_decay)
    torch._foreach_lerp_(list(averages), list(parameters), 1 - decay)
