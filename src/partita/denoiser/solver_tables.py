"""The parameters of the `fitted` solver."""

import torch
from torch import Tensor, nn

MAX_FITTED_STEPS = 10
_TERM_COUNT = 2


class SolverTables(nn.Module):
    """Row `n − 1` of `sigmas` and of `weights` starts with the values for a chain of `n` steps."""

    sigmas: Tensor
    weights: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("sigmas", torch.zeros(MAX_FITTED_STEPS, MAX_FITTED_STEPS))
        self.register_buffer("weights", torch.zeros(*self.sigmas.shape, _TERM_COUNT))
