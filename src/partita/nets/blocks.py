"""The layers of the U-Net. Feature maps are (B, C, H, W), channels-last in memory."""

import math
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from partita.nets.base import HiddenLinear, normalize_features, zero_initialize
from partita.runtime.hardware import get_constant
from partita.settings import UNetShape

# On a CPU, narrow feature maps are interleaved up to this width.
_INTERLEAVED_WIDTH = 32
_MIN_INTERLEAVED_COUNT = 3
_MAX_NORM_GROUP_COUNT = 32


class Conv(HiddenLinear):
    """A convolution whose weight is a matrix, as Muon requires. Its 4D view is channels-last."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1
    ) -> None:
        super().__init__(in_channels * kernel_size**2, out_channels)
        self.kernel_size = kernel_size
        self.stride = stride

    def forward(self, input: Tensor) -> Tensor:
        size = self.kernel_size
        weight = self.weight.unflatten(1, (size, size, -1)).permute(0, 3, 1, 2)
        if input.is_cpu and size == 3 and self.stride == 1:
            image_count = math.gcd(len(input), max(1, _INTERLEAVED_WIDTH // input.shape[3]))
            if image_count >= _MIN_INTERLEAVED_COUNT:
                return _convolve_interleaved(input, weight, self.bias, image_count)
        return functional.conv2d(input, weight, self.bias, self.stride, (size - 1) // 2)


def _convolve_interleaved(x: Tensor, weight: Tensor, bias: Tensor, image_count: int) -> Tensor:
    """Apply a 3×3 convolution to `image_count` images at a time, with their columns interleaved.

    A CPU's matrix unit processes one row of pixels at a time, so a narrow map underuses it.
    """
    # Reshaping with the channels last keeps the gradients channels-last too.
    grouped = x.movedim(1, -1).unflatten(0, (-1, image_count))
    interleaved = grouped.movedim(1, 3).flatten(2, 3).movedim(-1, 1)
    dilation = (1, image_count)
    output = functional.conv2d(interleaved, weight, bias, padding=dilation, dilation=dilation)
    grouped = output.movedim(1, -1).unflatten(2, (-1, image_count)).movedim(3, 1)
    return grouped.flatten(0, 1).movedim(-1, 1)


class PixelConv(nn.Conv2d):
    """A 3×3 convolution from or to pixels, which Muon does not train."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 3, padding=1)
        self.to(memory_format=torch.channels_last)


class Resample(nn.Module):
    """Halves or doubles the size, by a box filter or, for NCSN++, the FIR filter [1, 3, 3, 1]."""

    def __init__(self, direction: Literal["down", "up"], shape: UNetShape) -> None:
        super().__init__()
        self.direction = direction
        self.uses_fir = shape.family == "ncsn++"

    def forward(self, x: Tensor) -> Tensor:
        if self.direction == "up":
            # Bilinear upsampling by 2 equals the filter [1, 3, 3, 1].
            mode = "bilinear" if self.uses_fir else "nearest"
            return functional.interpolate(x, scale_factor=2, mode=mode)
        if not self.uses_fir:
            return functional.avg_pool2d(x, 2)
        taps = get_constant((1, 3, 3, 1), x.device).to(x.dtype) / 8
        weight = taps.outer(taps).expand(x.shape[1], 1, 4, 4)
        return functional.conv2d(x, weight, stride=2, padding=1, groups=x.shape[1])


class GroupNorm(nn.GroupNorm):
    """Group normalisation that keeps a GPU's feature map in bfloat16 and channels-last.

    Under autocast PyTorch's kernel copies the map to float32 and channels-first, which moves four
    times the bytes. Here only the statistics are float32.
    """

    def forward(self, input: Tensor) -> Tensor:
        if input.is_cpu or input.dtype == torch.float32 or torch.compiler.is_compiling():
            return super().forward(input)
        norms = torch.linalg.vector_norm(input, dim=(2, 3), dtype=torch.float32)
        moments = input.mean((2, 3), dtype=torch.float32), norms.square() / input[0, 0].numel()
        mean, mean_square = (
            moment.unflatten(1, (self.num_groups, -1)).mean(2, keepdim=True) for moment in moments
        )
        variance = mean_square.addcmul(mean, mean, value=-1).relu()
        scale = self.weight.view(self.num_groups, -1) * (variance + self.eps).rsqrt()
        shift = self.bias.view(self.num_groups, -1).addcmul(mean, scale, value=-1)
        scale, shift = (term.view(len(input), -1, 1, 1).to(input.dtype) for term in (scale, shift))
        with torch.autocast(input.device.type, enabled=False):
            return torch.addcmul(shift, input, scale)


def create_preactivation(width: int, shape: UNetShape) -> nn.Module:
    """Create the norm and SiLU before a convolution. The lean family learns faster without them."""
    if shape.family == "lean":
        return nn.Identity()
    return nn.Sequential(create_norm(width, shape), nn.SiLU())


def create_norm(width: int, shape: UNetShape) -> nn.Module:
    """Create a group norm, except for the lean family: on a CPU it costs more than convolutions."""
    if shape.family == "lean":
        return nn.Identity()
    return GroupNorm(math.gcd(_MAX_NORM_GROUP_COUNT, width), width)


def is_plus_plus(shape: UNetShape) -> bool:
    """DDPM++ and NCSN++ resample inside residual blocks, and divide residual sums by √2."""
    return shape.family in ("ddpm++", "ncsn++")


def add_residual(x: Tensor, branch: Tensor, shape: UNetShape) -> Tensor:
    """Add `x` to `branch` in place: on a CPU, a new map's page faults cost more than the sum."""
    branch.add_(x)
    return branch.div_(math.sqrt(2)) if is_plus_plus(shape) else branch


class Attention(nn.Module):
    """Residual multi-head self-attention over the positions of a feature map."""

    def __init__(self, width: int, shape: UNetShape) -> None:
        super().__init__()
        self.shape = shape
        self.head_count = shape.heads or max(1, width // shape.head_width)
        self.norm = create_norm(width, shape)
        self.project = HiddenLinear(width, 3 * width)
        self.out = zero_initialize(HiddenLinear(width, width))

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.norm(x).flatten(2).mT
        if self.shape.family == "lean":
            tokens = normalize_features(tokens)
        query, key, value = self.project(tokens).unflatten(-1, (3, self.head_count, -1)).unbind(2)
        attended = functional.scaled_dot_product_attention(
            query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        )
        branch = self.out(attended.transpose(1, 2).flatten(2)).unflatten(1, x.shape[2:])
        return add_residual(x, branch.permute(0, 3, 1, 2), self.shape)


class ResidualBlock(nn.Module):
    """Two convolutions with the embedding applied between them, then optional self-attention."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        shape: UNetShape,
        has_attention: bool = False,
        resample: Literal["down", "up"] | None = None,
    ) -> None:
        super().__init__()
        self.shape = shape
        self.resample = Resample(resample, shape) if resample else nn.Identity()
        self.first = nn.Sequential(
            create_preactivation(in_channels, shape), self.resample, Conv(in_channels, out_channels)
        )
        self.modulation = nn.Linear(shape.embedding, out_channels * (2 if shape.scale_shift else 1))
        self.norm = create_norm(out_channels, shape)
        activation = nn.ReLU(inplace=True) if shape.family == "lean" else nn.SiLU()
        self.second = nn.Sequential(
            activation, nn.Dropout(shape.dropout), zero_initialize(Conv(out_channels, out_channels))
        )
        has_projection = in_channels != out_channels or resample is not None
        self.skip = Conv(in_channels, out_channels, 1) if has_projection else nn.Identity()
        self.attention = Attention(out_channels, shape) if has_attention else nn.Identity()

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        hidden = self.first(x)
        modulation = self.modulation(embedding)[..., None, None]
        if self.shape.scale_shift:
            scale, shift = modulation.chunk(2, 1)
            hidden = self.norm(hidden) * (1 + scale) + shift
        else:
            hidden = self.norm(hidden.add_(modulation))
        output = add_residual(self.skip(self.resample(x)), self.second(hidden), self.shape)
        return self.attention(output)


class Unconditioned(nn.Sequential):
    """Layers that are called like a `ResidualBlock`, and ignore the embedding."""

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(x)
