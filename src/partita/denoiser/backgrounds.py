"""Saturation of pixels to exactly black or white, as often as in the data.

A network leaves a flat background slightly off, because its errors there have only one sign.
"""

import torch
from torch import Tensor, nn

# A channel with a smaller fraction of its pixels at one end of its range has no background there.
_MIN_SATURATED_FRACTION = 0.01


class Backgrounds(nn.Module):
    """Values within `saturation_threshold`, (2, C, 1, 1), of −1 or of 1 are set to that end."""

    saturation_threshold: Tensor

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.register_buffer("saturation_threshold", torch.zeros(2, channel_count, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        black, white = self.saturation_threshold
        return x.masked_fill(x < black - 1, -1).masked_fill(x > 1 - white, 1)

    def fit(self, synthetic: Tensor, fractions: Tensor, max_threshold: float) -> None:
        """Choose thresholds that saturate `fractions`, (2, C), of the pixels of `synthetic`."""
        distances = _compute_distances_to_ends(synthetic).sort(2).values
        ranks = (fractions[..., None] * (distances.shape[2] - 1)).long()
        thresholds = distances.gather(2, ranks).clamp(0, max_threshold)
        self.saturation_threshold = thresholds.where(fractions[..., None] > 0, 0)[..., None]


def measure_saturation(images: Tensor) -> Tensor:
    """Return the fraction of each channel's pixels at each end, (2, C), or 0 where it is small."""
    fractions = (_compute_distances_to_ends(images) < 1e-6).float().mean(2)
    return fractions.where(fractions >= _MIN_SATURATED_FRACTION, 0)


def _compute_distances_to_ends(images: Tensor) -> Tensor:
    """(N, C, H, W) to (2, C, N·H·W)."""
    values = images.transpose(0, 1).flatten(1)
    return torch.stack([1 + values, 1 - values])
