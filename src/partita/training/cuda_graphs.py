"""Replay of a loss and its backward pass as CUDA graphs.

Launching the kernels of a small network one by one takes several times as long as running them.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from partita.nets.base import Condition
from partita.training.batches import Batch
from partita.training.gradients import LossModule


class GraphedLoss:
    """`compute_loss`, captured at the first call. Every batch must have the first one's shapes.

    The gradients of `trained` are static buffers that the next call overwrites, so they cannot be
    accumulated over several batches.
    """

    def __init__(self, compute_loss: Callable[[Batch], Tensor], trained: nn.Module) -> None:
        self._compute_loss = compute_loss
        self._trained = trained
        self._graphed: nn.Module | None = None

    def __call__(self, batch: Batch) -> Tensor:
        tensors = _flatten(batch)
        if self._graphed is None:
            self._graphed = self._capture(tensors)
        return self._graphed(*tensors.values())

    def _capture(self, tensors: dict[str, Tensor]) -> nn.Module:
        # The closure omits `self`, as a reference cycle would delay freeing the graphs.
        compute_loss, names = self._compute_loss, list(tensors)

        def compute_flat_loss(*values: Tensor) -> Tensor:
            return compute_loss(_unflatten(dict(zip(names, values, strict=True))))

        module = LossModule(compute_flat_loss, self._trained)
        static_inputs = tuple(tensor.clone() for tensor in tensors.values())
        # The warm-up passes of the capture must not advance the dropout generator.
        with torch.random.fork_rng([tensors["x"].device]):
            torch.cuda.make_graphed_callables(module, static_inputs, allow_unused_input=True)
        return module


def _flatten(batch: Batch) -> dict[str, Tensor]:
    """A capture takes only tensors, so absent conditions are omitted."""
    fields = batch._asdict()
    fields |= fields.pop("condition")._asdict()
    return {name: tensor for name, tensor in fields.items() if tensor is not None}


def _unflatten(tensors: dict[str, Tensor]) -> Batch:
    condition = Condition(*map(tensors.get, Condition._fields))
    fields = {name: tensors[name] for name in Batch._fields if name in tensors}
    return Batch(**fields, condition=condition)
