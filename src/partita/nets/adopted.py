"""A diffusers `UNet2DModel`, wrapped as a `Network`."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from partita.errors import require_extra
from partita.nets.base import (
    ChannelSlice,
    Condition,
    Network,
    Signature,
    TrunkOutput,
    normalize_features,
    zero_initialize,
)
from partita.nets.blocks import PixelConv
from partita.settings import AdoptedShape

# A new class embedding starts at 0, and with this gain learns faster than the pretrained weights.
CLASS_GAIN = 20.0

_HEAD_WIDTH = 32
# This scales a time input in [0, 999] to order 1 for the label head.
_TIME_DIVISOR = 500


class AdoptedNetwork(Network):
    """The whole U-Net is the trunk, because it takes no cluster.

    Where the label head has a network of its own, the U-Net is instead the decoder, and gets a new
    embedding of the cluster, as in DC-DPM.

    The features are the U-Net's output, concatenated with the input of its last convolution. The
    denoiser's head has no parameters: it selects that output.

    Attributes:
        labels: The checkpoint's class label for each class index; empty if those are not used.
        classes: The embedding of a fine-tuned network's classes, which replaces the checkpoint's.
        clusters: The embedding of the clusters, if the U-Net is the decoder.
    """

    labels: Tensor

    def __init__(self, shape: AdoptedShape, signature: Signature) -> None:
        super().__init__()
        with require_extra("An adopted model"):
            from diffusers import UNet2DModel
        config, has_new_classes = shape.config, signature.class_count > 0 and not shape.labels
        if not shape.labels:
            embedding_type = "identity" if has_new_classes or signature.has_label_network else None
            config = config | {"num_class_embeds": None, "class_embed_type": embedding_type}
        self.unet = UNet2DModel.from_config(config).to(memory_format=torch.channels_last)
        width = self.unet.time_embedding.linear_2.out_features
        self.classes: nn.Embedding | None = None
        if has_new_classes:
            self.classes = nn.Embedding(signature.class_count, width)
            zero_initialize(self.classes)
        self.clusters: nn.Module | None = None
        if signature.has_label_network:
            self.clusters = zero_initialize(nn.Embedding(signature.cluster_count, width))
        self.register_buffer("labels", torch.tensor(shape.labels).long(), persistent=False)
        self.shape = shape
        self.time_span = signature.time_span
        self.channel_count = signature.shape[0]
        self.feature_width = self.channel_count + self.unet.conv_out.in_channels
        self.summary_width = self.feature_width + 1

    @torch.no_grad()
    def load_unet(self, unet: Any) -> None:
        """Copy the weights of `unet`. If its classes are not used, their mean becomes a bias."""
        self.unet.load_state_dict(unet.state_dict(), strict=bool(self.shape.labels))
        if isinstance(unet.class_embedding, nn.Embedding) and not self.shape.labels:
            bias = self.unet.time_embedding.linear_2.bias
            bias += unet.class_embedding.weight.mean(0).to(bias)

    def enable_gradients(self) -> None:
        super().enable_gradients()
        if self.unet.config.time_embedding_type == "fourier":  # its frequencies are constants
            self.unet.time_proj.requires_grad_(False)

    def encode(self, x: Tensor, time: Tensor, condition: Condition) -> TrunkOutput:
        time = time.expand(len(x))
        labels = self.labels[condition.classes] if len(self.labels) else None
        if self.classes is not None:
            labels = CLASS_GAIN * self.classes(condition.classes)
        if self.clusters is not None:
            return TrunkOutput(x, x.new_zeros(()) if labels is None else labels, (time,))
        return TrunkOutput(self._compute_features(x, time, labels), time[:, None] / _TIME_DIVISOR)

    def decode(
        self, trunk: TrunkOutput, cluster: Tensor, cluster_input: Tensor | None = None
    ) -> Tensor:
        if self.clusters is None:
            return trunk.features
        labels = trunk.embedding + CLASS_GAIN * self.clusters(cluster)
        return self._compute_features(trunk.features, trunk.skips[0], labels)

    def summarize(self, trunk: TrunkOutput) -> Tensor:
        pooled = trunk.features.float().mean((2, 3))
        return torch.cat([normalize_features(pooled), trunk.embedding], 1)

    def create_head(self, output_count: int = 1, hidden: bool = False) -> nn.Module:
        if not hidden:
            return ChannelSlice(self.channel_count)
        output_layer = zero_initialize(PixelConv(_HEAD_WIDTH, output_count * self.channel_count))
        return nn.Sequential(nn.Conv2d(self.feature_width, _HEAD_WIDTH, 1), nn.ReLU(), output_layer)

    def _compute_features(self, x: Tensor, time: Tensor, labels: Tensor | None) -> Tensor:
        height, width = x.shape[2:]
        x = _pad_periodically(x, 2 ** (len(self.unet.down_blocks) - 1))
        run_unet = self._run_discrete if self.shape.sigmas is None else self._run_score_sde
        captured: list[Tensor] = []
        conv_out = self.unet.conv_out
        with conv_out.register_forward_pre_hook(lambda _, inputs: captured.extend(inputs)):
            output = run_unet(x.contiguous(memory_format=torch.channels_last), time, labels)
        # Any further output channels are a learnt variance.
        features = torch.cat([output[:, : self.channel_count], captured[0].to(output.dtype)], 1)
        return features[..., :height, :width]

    def _run_discrete(self, x: Tensor, time: Tensor, labels: Tensor | None) -> Tensor:
        """Run a U-Net that takes a timestep, after rescaling `time` to the checkpoint's range."""
        timesteps = time * ((self.shape.times - 1) / (self.time_span - 1))
        if self.unet.config.time_embedding_type == "learned":
            timesteps = timesteps.round().long()
        return self.unet(x, timesteps, labels).sample

    def _run_score_sde(self, x: Tensor, time: Tensor, labels: Tensor | None) -> Tensor:
        """Predict the noise by a score network, which takes `σ` and a noisy image from [0, 1]."""
        assert self.shape.sigmas is not None
        sigma_min, sigma_max = self.shape.sigmas
        t = time[:, None, None, None] / (self.time_span - 1)
        sigma = sigma_min * (sigma_max / sigma_min) ** t
        noisy_image = (x * (1 + 4 * sigma.square()).sqrt() + 1) / 2
        return -sigma * self.unet(noisy_image, sigma.flatten(), labels).sample


def _pad_periodically(x: Tensor, stride: int) -> Tensor:
    """Extend the sides of `x`, (B, C, H, W), to multiples of `stride`. Zeros would lack noise."""
    for dim, size in ((2, x.shape[2]), (3, x.shape[3])):
        if size % stride:
            indices = torch.arange(stride * math.ceil(size / stride), device=x.device)
            x = x.index_select(dim, indices % size)
    return x
