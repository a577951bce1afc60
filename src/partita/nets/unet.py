"""A U-Net whose `family` selects the architecture: the lean default, ADM, DDPM++ or NCSN++."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, pixel_shuffle, pixel_unshuffle, silu

from partita.nets.base import (
    Condition,
    Conditioner,
    Network,
    Signature,
    TrunkOutput,
    normalize_features,
    zero_initialize,
)
from partita.nets.blocks import (
    Conv,
    PixelConv,
    Resample,
    ResidualBlock,
    Unconditioned,
    add_residual,
    create_preactivation,
    is_plus_plus,
)
from partita.settings import UNetShape


class UNet(Network):
    """A U-Net whose encoder is the trunk. `depth` indexes its resolutions, from the highest.

    It accepts any image size: `encode` pads the input and the heads crop the output. The lean
    family adds one skip connection at each resolution. The published families concatenate every
    skip connection, which takes one more decoder block at each resolution.
    """

    def __init__(self, shape: UNetShape, signature: Signature) -> None:
        super().__init__()
        self.shape = shape
        self.signature = signature
        self.is_lean = shape.family == "lean"
        self.summary_width = shape.widths[-1] + shape.embedding
        self.input_width = signature.input_count * signature.shape[0] * shape.patch**2
        self.conditioner = Conditioner(
            signature, shape.time_width, shape.embedding, uses_fourier=shape.family == "ncsn++"
        )
        stem_width = shape.stem or shape.widths[0]
        self.stem = PixelConv(self.input_width, stem_width)
        skip_widths = self._build_encoder(stem_width)
        if signature.has_decoder:
            self._build_decoder(skip_widths)

    def encode(self, x: Tensor, time: Tensor, condition: Condition) -> TrunkOutput:
        embedding = self.conditioner(time, condition)
        block_embedding = silu(embedding)
        total_stride = self.shape.patch * 2 ** (len(self.shape.widths) - 1)
        x = pad(x, (0, -x.shape[3] % total_stride, 0, -x.shape[2] % total_stride))
        if self.shape.patch > 1:
            x = pixel_unshuffle(x, self.shape.patch)
        pyramid_input = x = x.contiguous(memory_format=torch.channels_last)
        features = self.stem(x)
        skips = [features]
        for depth, blocks in enumerate(self.encoder):
            if depth > 0:
                features = self.downs[depth - 1](features, block_embedding)
                if self.pyramid:
                    branch = self.pyramid[depth - 1](pyramid_input)
                    features = pyramid_input = add_residual(features, branch, self.shape)
                skips.append(features)
            for block in blocks.children():
                features = block(features, block_embedding)
                skips.append(features)
        return TrunkOutput(features, embedding, tuple(skips))

    def decode(
        self, trunk: TrunkOutput, cluster: Tensor, cluster_input: Tensor | None = None
    ) -> Tensor:
        block_embedding = silu(trunk.embedding + self.conditioner.cluster(cluster))
        features = trunk.features
        skips = list(trunk.skips)
        for block in self.middle:
            features = block(features, block_embedding)
        for index, blocks in enumerate(self.decoder):
            if index > 0:
                features = self.ups[index - 1](features, block_embedding)
                if self.is_lean:
                    # The encoder's last output at this resolution.
                    skip = skips[-1 - index * (self.shape.blocks + 1)]
                    features = add_residual(skip, features, self.shape)
            for block in blocks.children():
                if not self.is_lean:
                    features = torch.cat([features, skips.pop()], 1)
                features = block(features, block_embedding)
        return self.last(features)

    def summarize(self, trunk: TrunkOutput) -> Tensor:
        pooled = trunk.features.relu().mean((2, 3))
        embedding = trunk.embedding.expand(len(pooled), -1)
        return torch.cat([normalize_features(pooled), embedding], 1)

    def create_head(self, output_count: int = 1, hidden: bool = False) -> nn.Module:
        width = self.shape.widths[0]
        hidden_layers = [nn.Conv2d(width, width, 1), nn.ReLU()] if hidden else []
        out_channels = output_count * self.signature.shape[0] * self.shape.patch**2
        return nn.Sequential(
            *hidden_layers,
            zero_initialize(PixelConv(width, out_channels)),
            _Unpatchify(self.shape.patch, self.signature.shape),
        )

    def _build_encoder(self, width: int) -> list[int]:
        """Build the layers after a stem of `width` channels, and return each skip's width."""
        shape = self.shape
        skip_widths = [width]
        self.downs = nn.ModuleList()
        self.encoder = nn.ModuleList()
        for depth, out_width in enumerate(shape.widths):
            if depth > 0:
                if self.is_lean:
                    self.downs.append(Unconditioned(Conv(width, out_width, 2, stride=2)))
                    width = out_width
                elif is_plus_plus(shape):
                    self.downs.append(ResidualBlock(width, width, shape, resample="down"))
                else:
                    self.downs.append(Unconditioned(Conv(width, width, stride=2)))
                skip_widths.append(width)
            blocks = nn.ModuleList()
            for _ in range(shape.blocks):
                blocks.append(ResidualBlock(width, out_width, shape, depth in shape.attention))
                width = out_width
                skip_widths.append(width)
            self.encoder.append(blocks)
        self.pyramid = nn.ModuleList()
        if shape.family == "ncsn++":
            for widths in pairwise([self.input_width, *shape.widths[:-1]]):
                self.pyramid.append(nn.Sequential(Conv(*widths), Resample("down", shape)))
        return skip_widths

    def _build_decoder(self, skip_widths: list[int]) -> None:
        shape = self.shape
        width = shape.widths[-1]
        self.middle = nn.ModuleList()
        if not self.is_lean:
            self.middle.append(ResidualBlock(width, width, shape, has_attention=True))
            self.middle.append(ResidualBlock(width, width, shape))
        self.ups = nn.ModuleList()
        self.decoder = nn.ModuleList()
        block_count = shape.blocks if self.is_lean else shape.blocks + 1
        for depth, out_width in reversed(list(enumerate(shape.widths))):
            blocks = nn.ModuleList()
            for index in range(block_count):
                has_attention = depth in shape.attention
                if is_plus_plus(shape) and index < block_count - 1:
                    has_attention = False
                in_width = width if self.is_lean else width + skip_widths.pop()
                blocks.append(ResidualBlock(in_width, out_width, shape, has_attention))
                width = out_width
            self.decoder.append(blocks)
            if depth > 0:
                if self.is_lean:
                    width = shape.widths[depth - 1]
                    self.ups.append(Unconditioned(Conv(out_width, width, 1), Resample("up", shape)))
                elif is_plus_plus(shape):
                    self.ups.append(ResidualBlock(width, width, shape, resample="up"))
                else:
                    self.ups.append(Unconditioned(Resample("up", shape), Conv(width, width)))
        self.last = create_preactivation(width, shape)


class _Unpatchify(nn.Module):
    """Rearranges patches into pixels, and crops the padding to restore `image_shape`."""

    def __init__(self, patch_size: int, image_shape: tuple[int, ...]) -> None:
        super().__init__()
        self.patch_size = patch_size
        _, self.height, self.width = image_shape

    def forward(self, x: Tensor) -> Tensor:
        if self.patch_size > 1:
            x = pixel_shuffle(x, self.patch_size)
        return x[..., : self.height, : self.width].contiguous()
