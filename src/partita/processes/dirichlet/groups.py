"""Reductions over groups of unequal size along the last dimension, with no loop over groups."""

import torch
from torch import Tensor


class Groups:
    """A partition of `D` coordinates into `G` groups.

    Attributes:
        index: Each coordinate's group index, from 0 to `G − 1`, (D,).
        count: The number of groups, `G`.
        sizes: The number of coordinates in each group, (G,).
    """

    def __init__(self, index: Tensor, count: int) -> None:
        self.index = index
        self.count = count
        self.sizes = index.bincount(minlength=count)
        # Contiguous groups of equal size are summed by a reshape, many times as fast as a scatter.
        regular = torch.arange(count, device=index.device).repeat_interleave(len(index) // count)
        self._is_regular = index.equal(regular)

    @classmethod
    def from_ids(cls, ids: Tensor) -> Groups:
        """Group the coordinates that have equal `ids`, which are any integers, in any shape."""
        unique_ids, index = ids.flatten().unique(return_inverse=True)
        return cls(index, len(unique_ids))

    def append_slack(self) -> Groups:
        """Return a partition of `D + G` coordinates, whose last `G` are one for each group."""
        slack_index = torch.arange(self.count, device=self.index.device)
        return Groups(torch.cat([self.index, slack_index]), self.count)

    def sum(self, values: Tensor) -> Tensor:
        """Sum `values`, (..., D), within each group, to (..., G)."""
        if self._is_regular:
            return values.unflatten(-1, (self.count, -1)).sum(-1)
        totals = values.new_zeros(*values.shape[:-1], self.count)
        return totals.scatter_add(-1, self.index.expand_as(values), values)

    def broadcast(self, group_values: Tensor) -> Tensor:
        """Copy `group_values`, (..., G), to each group's coordinates, (..., D)."""
        return group_values.gather(-1, self.index.expand(*group_values.shape[:-1], -1))

    def log_softmax(self, values: Tensor) -> Tensor:
        """Apply log-softmax to `values`, (..., D), within each group."""
        maxima = values.new_full((*values.shape[:-1], self.count), -torch.inf)
        maxima.scatter_reduce_(-1, self.index.expand_as(values), values.detach(), "amax")
        shifted = values - self.broadcast(maxima)
        return shifted - self.broadcast(self.sum(shifted.exp()).log())
