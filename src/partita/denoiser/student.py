"""A copy of the network that is distilled to sample in one or two calls."""

import copy

import torch
from torch import Tensor, nn

from partita.nets.base import Network

MAX_DISTILLED_STEPS = 2


class Student(nn.Module):
    """Copies of `network` and `head`, and the parameters of their chains.

    Row `n − 1` of each attribute starts with the values for a chain of `n` steps.

    Attributes:
        sigmas: The noise level of each call.
        gains: The factor on the network's correction in each step.
        details: The fraction of the Gaussian's fine detail that the last step keeps.
    """

    sigmas: Tensor

    def __init__(self, network: Network, head: nn.Module) -> None:
        super().__init__()
        self.network, self.head = copy.deepcopy((network, head))
        self.register_buffer("sigmas", torch.zeros(MAX_DISTILLED_STEPS, MAX_DISTILLED_STEPS))
        self.gains = nn.Parameter(torch.ones_like(self.sigmas))
        self.details = nn.Parameter(torch.ones(MAX_DISTILLED_STEPS))

    def get_sigmas(self, step_count: int) -> Tensor:
        return self.sigmas[step_count - 1, :step_count]
