"""Collectives over the processes that `torchrun` or `accelerate launch` started."""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from partita.errors import PartitaError


@dataclass(frozen=True)
class DistributedContext:
    """Every rank must call the same collectives in the same order. Only rank 0 writes files."""

    rank: int = 0
    world_size: int = 1

    @property
    def is_main_rank(self) -> bool:
        return self.rank == 0

    def all_reduce_max(self, value: float) -> float:
        """Return the maximum over all ranks. It is reduced on the CPU, so no GPU synchronises."""
        if self.world_size == 1:
            return value
        reduced = torch.tensor(value, dtype=torch.float64)
        dist.all_reduce(reduced, dist.ReduceOp.MAX)
        return reduced.item()

    def all_gather(self, shard: Tensor) -> Tensor:
        """Concatenate every rank's `shard` in rank order. All shards must have one shape."""
        if self.world_size == 1:
            return shard
        shards = [shard.new_empty(shard.shape) for _ in range(self.world_size)]
        dist.all_gather(shards, shard.contiguous())
        return torch.cat(shards)

    def broadcast_bytes(self, content: bytes) -> bytes:
        """Broadcast `content` from rank 0 to all ranks. The other ranks' `content` is ignored."""
        if self.world_size == 1:
            return content
        length = int(self.all_reduce_max(len(content) if self.is_main_rank else 0))
        buffer = bytearray(content) if self.is_main_rank else bytearray(length)
        if length:
            dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), src=0)
        return bytes(buffer)


SINGLE_PROCESS = DistributedContext()


@contextmanager
def join_process_group() -> Iterator[DistributedContext]:
    """Join the launcher's other processes, if there are any."""
    if not dist.is_available() or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield SINGLE_PROCESS
        return
    if not dist.is_initialized():
        backend = "cpu:gloo"
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
            backend += ",cuda:nccl"
        dist.init_process_group(backend)
        atexit.register(dist.destroy_process_group)
    try:
        yield DistributedContext(dist.get_rank(), dist.get_world_size())
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo" not in str(error):
            raise
        raise PartitaError(
            "Another process of this run has exited. Fix the error that it reported, and run the "
            "command again (with --resume, to continue training)."
        ) from error
