"""A quantile map of each column of a table, which gives samples the marginals of the data.

A network is slow to learn a hundred separate univariate curves, which quantiles give directly.
"""

import torch
from torch import Tensor, nn

_KNOT_SCORES = torch.linspace(-2.5, 2.5, 21)


class Calibration(nn.Module):
    """`synthetic` and `real`, (D, knots), are matching quantiles. Initially it is the identity."""

    synthetic: Tensor
    real: Tensor

    def __init__(self, column_count: int) -> None:
        super().__init__()
        for name in ("synthetic", "real"):
            self.register_buffer(name, _KNOT_SCORES.repeat(column_count, 1))

    def fit(self, synthetic: Tensor, real: Tensor) -> None:
        """Fit to uncalibrated samples and to encoded real rows, both (N, D)."""
        for knots, rows in ((self.synthetic, synthetic), (self.real, real)):
            ranks = (torch.special.ndtr(_KNOT_SCORES) * len(rows)).long()
            knots.copy_(rows.T.sort().values[:, ranks])

    def forward(self, x: Tensor) -> Tensor:
        return _map_quantiles(x, self.synthetic, self.real)

    def invert(self, x: Tensor) -> Tensor:
        return _map_quantiles(x, self.real, self.synthetic)


def _map_quantiles(x: Tensor, source: Tensor, target: Tensor) -> Tensor:
    """Interpolate linearly between the knots, and shift by a constant beyond them."""
    columns = x.T.contiguous()
    upper = torch.searchsorted(source, columns).clamp_(1, source.shape[1] - 1)
    low, high = source.gather(1, upper - 1), source.gather(1, upper)
    fraction = ((columns - low) / (high - low + 1e-12)).clamp_(0, 1)
    shifts = target - source
    return (columns + shifts.gather(1, upper - 1).lerp_(shifts.gather(1, upper), fraction)).T
