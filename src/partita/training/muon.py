"""Muon (Jordan and others, 2024), with the matrices of each shape orthogonalised as one batch.

The update is that of `torch.optim.Muon` with `adjust_lr_fn="match_rms_adamw"`. That class loops
over the matrices, and on a GPU its kernel launches take longer than the forward and backward pass.
"""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from partita.runtime.hardware import has_bfloat16

_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEP_COUNT = 4
# The root mean square of a typical Adam update, so that both can share a learning rate.
_UPDATE_RMS = 0.2


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, orthogonalised, with decoupled weight decay."""

    def __init__(
        self, matrices: Iterable[Tensor], lr: float, weight_decay: float, momentum: float
    ) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for matrix in group["params"]:
                if matrix.grad is not None:
                    by_shape[matrix.shape].append(matrix)
            for shape, matrices in by_shape.items():
                directions = orthogonalize(self._apply_momentum(matrices, group["momentum"]))
                step_size = group["lr"] * _UPDATE_RMS * math.sqrt(max(shape))
                # A multi-tensor kernel needs equal dtypes and strides.
                updates = directions.to(matrices[0].dtype, memory_format=torch.contiguous_format)
                torch._foreach_mul_(matrices, 1 - group["lr"] * group["weight_decay"])
                torch._foreach_add_(matrices, updates.unbind(), alpha=-step_size)

    def _apply_momentum(self, matrices: list[Tensor], momentum: float) -> Tensor:
        """Update the momentum buffers, and return the stacked Nesterov directions."""
        gradients = [matrix.grad for matrix in matrices if matrix.grad is not None]
        for matrix in matrices:
            if not self.state[matrix]:
                self.state[matrix]["momentum_buffer"] = torch.zeros_like(matrix)
        buffers = [self.state[matrix]["momentum_buffer"] for matrix in matrices]
        torch._foreach_lerp_(buffers, gradients, 1 - momentum)
        return torch.stack(torch._foreach_lerp(gradients, buffers, momentum))


def orthogonalize(matrices: Tensor) -> Tensor:
    """Move the singular values of `matrices`, (B, M, N), close to 1."""
    if matrices.shape[1] > matrices.shape[2]:  # the Gram matrix of the shorter side is smaller
        return orthogonalize(matrices.mT).mT
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    x = matrices.bfloat16() if has_bfloat16(matrices.device) else matrices
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp_min(1e-7)
    for _ in range(_NEWTON_SCHULZ_STEP_COUNT):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
