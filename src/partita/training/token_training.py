"""The optimisation of a `TokenNetwork`."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.optim import Optimizer

from partita.nets.tokens import TokenNetwork
from partita.runtime import rng
from partita.runtime.distributed import SINGLE_PROCESS, DistributedContext
from partita.training.loop import build_optimizers, run_updates
from partita.training.state import StageState

BATCH_SIZE = 256

_LEARNING_RATE = 1.5e-2
# At the full rate, a pretrained network overfits a small table before its first validation.
_PRETRAINED_RATE_FACTOR = 0.1
_WEIGHT_DECAY = 0.1
# One of this many parts of a batch has its columns in a random order, which conditioning needs.
_ORDER_COUNT = 8


def build_token_optimizers(network: TokenNetwork, is_pretrained: bool = False) -> list[Optimizer]:
    factor = _PRETRAINED_RATE_FACTOR if is_pretrained else 1
    return build_optimizers(network, "muon", factor * _LEARNING_RATE, _WEIGHT_DECAY)


def train_token_network(
    network: TokenNetwork,
    optimizers: list[Optimizer],
    get_batch: Callable[[int], Tensor],
    state: StageState,
    seed: int,
    distributed: DistributedContext = SINGLE_PROCESS,
) -> Iterator[Tensor]:
    """Yield the loss of each remaining update, whose rows, (B, C), `get_batch` returns."""

    def compute_gradients(update: int) -> Tensor:
        rows, generator = get_batch(update), rng.create_generator(seed, "column order", update)
        orders = torch.arange(rows.shape[1]).repeat(_ORDER_COUNT, 1)
        orders[0] = torch.randperm(rows.shape[1], generator=generator)
        loss = network(rows, orders.to(rows.device)).mean()
        loss.backward()
        return loss.detach()

    return run_updates(optimizers, compute_gradients, state, True, distributed)


@torch.no_grad()
def compute_token_loss(network: TokenNetwork, rows: Tensor) -> Tensor:
    """Return the mean of `−log p(row)` over `rows`, (N, C), in the order of the columns."""
    return torch.cat([network(batch) for batch in rows.split(BATCH_SIZE)]).mean()
