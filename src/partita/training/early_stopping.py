"""Keeping the weights with the lowest held-out loss, and stopping when memorisation begins."""

import copy

from torch import nn

from partita.training.state import StageState

# A held-out loss this far above its minimum, and this long after it, is more than noise.
_MIN_LOSS_RATIO = 1.003
_MIN_UPDATE_RATIO = 1.5
_MIN_EXTRA_UPDATES = 250


class EarlyStopping:
    """`best` is a copy of `module` as it was at `state.best_update`."""

    def __init__(self, module: nn.Module, state: StageState) -> None:
        self.module = module
        self.best = copy.deepcopy(module)
        self.state = state

    def record_loss(self, loss: float) -> None:
        state = self.state
        if state.best_loss is None or loss < state.best_loss:
            state.best_loss = loss
            state.best_update = state.update
            self.best.load_state_dict(self.module.state_dict())
        is_late = state.update > _MIN_UPDATE_RATIO * state.best_update + _MIN_EXTRA_UPDATES
        state.is_stopped_early = is_late and loss > _MIN_LOSS_RATIO * state.best_loss

    def restore_best(self) -> None:
        if self.state.best_loss is not None:
            self.module.load_state_dict(self.best.state_dict())
