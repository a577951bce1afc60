"""The one optimisation loop, and the budget that ends it."""

import math
import time
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from partita.errors import PartitaError
from partita.nets.base import HiddenLinear
from partita.runtime.distributed import DistributedContext
from partita.training.muon import Muon
from partita.training.state import StageState

_WARMUP_UPDATES = 30
# The learning rate decays linearly over this last fraction of the budget.
_DECAY_FRACTION = 0.7
_MAX_GRADIENT_NORM = 1.0
_MIN_MUON_WEIGHT_DECAY = 0.05
# Reading, clustering and saving count against the time, but leave at least this fraction of it.
_MIN_TRAINING_FRACTION = 0.25


class DivergenceError(PartitaError):
    """A loss or a weight is not finite. The caller adds the remedy that applies to its run."""


def compute_remaining_seconds(start_time: float, minutes: float, reserved: float = 0.0) -> float:
    """Return what is left of `minutes` from the monotonic `start_time`, less `reserved` seconds."""
    remaining = start_time + 60 * minutes - reserved - time.monotonic()
    return max(remaining, _MIN_TRAINING_FRACTION * 60 * minutes)


def run_updates(
    optimizers: Sequence[Optimizer],
    compute_gradients: Callable[[int], Tensor],
    state: StageState,
    decay: bool,
    distributed: DistributedContext,
) -> Iterator[Tensor]:
    """Advance `state` to the end of its budget, and yield the loss after each update.

    Args:
        optimizers: Their learning rates are the peak ones.
        compute_gradients: Sets the gradients for an update's index, and returns its loss. The
            loss stays on the device, so that the host never waits for it.
        state: The progress so far.
        decay: Whether the learning rate reaches 0 at the end of the budget.
        distributed: The processes, which all stop at the same update.
    """
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    peak_rates = [group["lr"] for group in groups]
    parameters = [parameter for group in groups for parameter in group["params"]]
    start_time = time.monotonic() - state.spent * state.seconds
    while state.spent < 1 and not state.is_stopped_early:
        factor = min(1, (state.update + 1) / _WARMUP_UPDATES)
        if decay:
            factor *= min(1, (1 - state.spent) / _DECAY_FRACTION)
        for group, peak_rate in zip(groups, peak_rates, strict=True):
            group["lr"] = peak_rate * factor

        loss = compute_gradients(state.update)
        nn.utils.clip_grad_norm_(parameters, _MAX_GRADIENT_NORM)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

        state.update += 1
        if state.updates is not None:
            state.spent = state.update / state.updates
        else:
            spent = (time.monotonic() - start_time) / max(state.seconds, 1e-9)
            spent = max(spent, state.update / (state.max_updates or math.inf))
            state.spent = distributed.all_reduce_max(min(spent, 1))
        yield loss


def build_optimizers(
    module: nn.Module, name: str, learning_rate: float, weight_decay: float = 0.0
) -> list[Optimizer]:
    """Build fused AdamW, and if `name` is `muon`, Muon in its place for the hidden matrices."""
    layers = module.modules() if name == "muon" else ()
    hidden = [layer.weight for layer in layers if isinstance(layer, HiddenLinear)]
    hidden_set = set(hidden)
    others = [parameter for parameter in module.parameters() if parameter not in hidden_set]
    adam = torch.optim.AdamW(
        others, learning_rate, betas=(0.9, 0.99), weight_decay=weight_decay, fused=True
    )
    if not hidden:
        return [adam]
    return [
        adam,
        Muon(hidden, learning_rate, max(weight_decay, _MIN_MUON_WEIGHT_DECAY), momentum=0.9),
    ]


def compute_mean_loss(losses: list[Tensor], update: int) -> float:
    """Return the mean of `losses`, or raise if it is not finite."""
    mean = float(torch.stack(losses).mean())
    if not math.isfinite(mean):
        raise DivergenceError(f"The loss is not finite by update {update}; got {mean}.")
    return mean
