"""The interface of a network, and the layers that every architecture uses."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from partita.data.vocabulary import Vocabulary

_AUGMENTATION_PARAMETER_COUNT = 9
# The standard deviation of NCSN++'s random Fourier frequencies, in cycles per unit of time.
_FOURIER_SCALE = 16


class Signature(NamedTuple):
    """The sizes of a network's inputs and conditions.

    Attributes:
        shape: The shape of one sample.
        cluster_count: The number of cluster embeddings.
        class_count: The number of class embeddings; 0 for an unconditional network.
        is_augmented: Whether the network is conditioned on the augmentation.
        time_span: The range of the time input. The sinusoidal features of `time / time_span` have
            angular frequencies from 1,000 down to 0.1.
        input_count: The number of tensors in `shape` that the input concatenates along channels.
        has_decoder: False for a label network, which has only a trunk.
        has_label_network: Whether this one is fine-tuned, and the label head reads another.
        vocabulary: The tokens on which the network is conditioned, if there are any.
    """

    shape: tuple[int, ...]
    cluster_count: int = 1
    class_count: int = 0
    is_augmented: bool = False
    time_span: float = 1.0
    input_count: int = 1
    has_decoder: bool = True
    has_label_network: bool = False
    vocabulary: Vocabulary | None = None


class Condition(NamedTuple):
    """Each sample's conditioning, other than its cluster.

    Attributes:
        classes: The class indices, (B,).
        augment: The parameters of the augmentation that was applied, (B, 9).
        tokens: The tokens of a table's row, (B, C).
    """

    classes: Tensor | None = None
    augment: Tensor | None = None
    tokens: Tensor | None = None


class TrunkOutput(NamedTuple):
    """The activations that do not depend on the cluster.

    Attributes:
        features: The trunk's last features, (B, C, ...).
        embedding: The embedding of the time and the condition, (B, E) or (1, E).
        skips: The inputs of a U-Net's skip connections, shallowest first; or other inputs of a
            decoder.
    """

    features: Tensor
    embedding: Tensor
    skips: tuple[Tensor, ...] = ()


class Network(nn.Module, ABC):
    """A trunk that is independent of the cluster `k`, and a decoder that is conditioned on it.

        h = encode(x, time, condition),  output = head(decode(h, k))

    The label head reads `summarize(h)`, so label diffusion samples `k` within one network call.

    Attributes:
        summary_width: The width of the result of `summarize`.
    """

    summary_width: int

    def enable_gradients(self) -> None:
        """Make the trainable parameters require gradients."""
        self.requires_grad_(True)

    @abstractmethod
    def encode(self, x: Tensor, time: Tensor, condition: Condition) -> TrunkOutput:
        """Run the trunk.

        Args:
            x: The preconditioned input, (B, `input_count` · C, ...).
            time: The time input, (B,) or ().
            condition: Each sample's class and augmentation.
        """

    @abstractmethod
    def decode(
        self, trunk: TrunkOutput, cluster: Tensor, cluster_input: Tensor | None = None
    ) -> Tensor:
        """Run the decoder, and return the features that the heads read.

        Args:
            trunk: The result of `encode`.
            cluster: Each sample's cluster index `k`, (B,).
            cluster_input: The input preconditioned for its cluster, (B, C, ...). A network may
                ignore it.
        """

    @abstractmethod
    def summarize(self, trunk: TrunkOutput) -> Tensor:
        """Pool `trunk` into the input of the label head, (B, `summary_width`)."""

    @abstractmethod
    def create_head(self, output_count: int = 1, hidden: bool = False) -> nn.Module:
        """Create a head that maps the result of `decode` to (B, `output_count` · C, ...).

        Its last layer is initialised to zero.

        Args:
            output_count: The number of outputs in the shape of a sample.
            hidden: Whether to add a hidden layer, for a head that is fitted to frozen features.
        """


class Conditioner(nn.Module):
    """The embedding of the time and the condition. The decoder adds the embedding `cluster`.

    Args:
        signature: The sizes of the conditions.
        feature_count: The number of sinusoidal features of the time.
        width: The width of the embedding.
        uses_fourier: Whether the frequencies are random, as in NCSN++, rather than geometric.
    """

    frequencies: Tensor

    def __init__(
        self, signature: Signature, feature_count: int, width: int, uses_fourier: bool = False
    ) -> None:
        super().__init__()
        frequency_count = feature_count // 2
        if uses_fourier:
            frequencies = 2 * math.pi * _FOURIER_SCALE * torch.randn(frequency_count)
        else:
            frequencies = torch.logspace(3, -1, frequency_count) / signature.time_span
        self.register_buffer("frequencies", frequencies)
        self.time = nn.Sequential(
            nn.Linear(2 * frequency_count, width), nn.SiLU(), nn.Linear(width, width)
        )
        self.cluster = nn.Embedding(signature.cluster_count, width)
        self.classes = nn.Embedding(signature.class_count, width) if signature.class_count else None
        self.augment: nn.Linear | None = None
        if signature.is_augmented:
            self.augment = nn.Linear(_AUGMENTATION_PARAMETER_COUNT, width, bias=False)

    def forward(self, time: Tensor, condition: Condition) -> Tensor:
        angles = time.reshape(-1, 1) * self.frequencies
        embedding = self.time(torch.cat([angles.cos(), angles.sin()], -1))
        if self.classes is not None:
            embedding = embedding + self.classes(condition.classes)
        if self.augment is not None and condition.augment is not None:
            embedding = embedding + self.augment(condition.augment)
        return embedding


class ChannelSlice(nn.Module):
    """A head for features whose first `channel_count` channels already are the output."""

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.channel_count = channel_count

    def forward(self, features: Tensor) -> Tensor:
        return features[:, : self.channel_count].contiguous()


class HiddenLinear(nn.Linear):
    """A linear layer between hidden features. The type marks its weight as eligible for Muon."""


def zero_initialize(layer: nn.Module) -> nn.Module:
    """Set every parameter of `layer` to zero, and return `layer`."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def normalize_features(features: Tensor) -> Tensor:
    """Apply layer normalisation, with no parameters, over the last dimension."""
    return layer_norm(features, features.shape[-1:])
