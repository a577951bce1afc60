"""The gradient of a whole batch, accumulated over processes and passes."""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from partita.runtime.distributed import DistributedContext
from partita.training.batches import Shard


class LossModule[**Arguments](nn.Module):
    """A loss with the module that it trains, as DDP and CUDA graphs require one module of both."""

    def __init__(self, compute_loss: Callable[Arguments, Tensor], trained: nn.Module) -> None:
        super().__init__()
        self.compute_loss = compute_loss
        self.trained = trained

    def forward(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Tensor:
        return self.compute_loss(*args, **kwargs)


class GradientAccumulator:
    """`compute_loss(update, shard)` is the mean loss of that shard of that update's batch."""

    def __init__(
        self,
        compute_loss: Callable[[int, Shard], Tensor],
        trained: nn.Module,
        pass_count: int,
        distributed: DistributedContext,
        uses_all_parameters: bool,
    ) -> None:
        first, stride = distributed.rank * pass_count, distributed.world_size * pass_count
        self._shards = [Shard(first + index, stride) for index in range(pass_count)]
        self._loss: nn.Module = LossModule(compute_loss, trained)
        if distributed.world_size > 1:
            self._loss = DistributedDataParallel(
                self._loss,
                forward_sync_buffers=False,
                find_unused_parameters=not uses_all_parameters,
            )

    def __call__(self, update: int) -> Tensor:
        """Leave the gradient in the parameters, and return this process's loss."""
        defer_all_reduce = getattr(self._loss, "no_sync", nullcontext)
        losses = []
        for shard in self._shards:
            with nullcontext() if shard == self._shards[-1] else defer_all_reduce():
                loss = self._loss(update, shard) / len(self._shards)
                loss.backward()
            losses.append(loss.detach())
        return torch.stack(losses).sum()
