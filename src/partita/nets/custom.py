"""The user's own `nn.Module`, wrapped as a `Network`."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from partita.errors import PartitaError
from partita.nets.base import (
    ChannelSlice,
    Condition,
    Conditioner,
    Network,
    Signature,
    TrunkOutput,
    zero_initialize,
)
from partita.nets.tokens import TokenEmbedding
from partita.settings import CustomShape

# A module, or a function that builds one from the shape of an encoded sample.
type CustomModule = nn.Module | Callable[[tuple[int, ...]], nn.Module]

# The width of the argument `condition`. Users' modules depend on it, so it must never change.
CONDITION_WIDTH = 64

_TIME_FEATURE_COUNT = 64
_TOKEN_EMBEDDING_STD = 0.1
# The moment heads read this many values of `condition`, as an image repeats them at every pixel.
_HEAD_CONDITION_WIDTH = 16
_HEAD_WIDTH = 32


class CustomNetwork(Network):
    """The trunk only embeds the conditions, and the decoder is a copy of the user's `module`:

        output = module(x, time, condition)

    The features are that output, concatenated with `x` and a part of `condition`.
    """

    def __init__(
        self, shape: CustomShape, signature: Signature, module: CustomModule | None
    ) -> None:
        super().__init__()
        if module is None:
            raise PartitaError(
                f"`network` is required, as the model stores only the weights of the user's "
                f"module {shape.name}; got none. In Python, pass network={shape.name}(...)."
            )
        self.sample_shape = signature.shape
        self.summary_width = signature.shape[0] + CONDITION_WIDTH
        self.conditioner = Conditioner(signature, _TIME_FEATURE_COUNT, CONDITION_WIDTH)
        self.tokens: TokenEmbedding | None = None
        if signature.vocabulary is not None:
            columns = signature.vocabulary.columns
            self.tokens = TokenEmbedding(columns, CONDITION_WIDTH, _TOKEN_EMBEDDING_STD)
        self._frozen_names: set[str] = set()
        if signature.has_decoder:
            self.module = _instantiate_module(module, signature.shape)
            parameters = self.module.named_parameters("module")
            self._frozen_names = {name for name, value in parameters if not value.requires_grad}

    def enable_gradients(self) -> None:
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(name not in self._frozen_names)
        if not any(parameter.requires_grad for parameter in self.module.parameters()):
            raise PartitaError("`network` must have a parameter with requires_grad=True; got none.")

    def encode(self, x: Tensor, time: Tensor, condition: Condition) -> TrunkOutput:
        embedding = self.conditioner(time, condition).expand(len(x), -1)
        if self.tokens is not None and condition.tokens is not None:
            embedding = embedding + self.tokens.sum_embeddings(condition.tokens)
        return TrunkOutput(x, embedding, (time.expand(len(x)),))

    def decode(
        self, trunk: TrunkOutput, cluster: Tensor, cluster_input: Tensor | None = None
    ) -> Tensor:
        x = trunk.features if cluster_input is None else cluster_input
        (time,) = trunk.skips
        condition = trunk.embedding + self.conditioner.cluster(cluster)
        # The module may modify its input in place.
        output = self.module(x.clone(), time.clone(), condition.clone())
        sides = x.shape[2:]
        planes = condition[:, :_HEAD_CONDITION_WIDTH].reshape(len(x), -1, *[1] * len(sides))
        return torch.cat([output.to(x.dtype), x, planes.expand(-1, -1, *sides).to(x.dtype)], 1)

    def summarize(self, trunk: TrunkOutput) -> Tensor:
        x = trunk.features
        return torch.cat([x.reshape(*x.shape[:2], -1).mean(2), trunk.embedding], 1)

    def create_head(self, output_count: int = 1, hidden: bool = False) -> nn.Module:
        channel_count = self.sample_shape[0]
        if not hidden:
            return ChannelSlice(channel_count)

        def create_layer(input_width: int, output_width: int) -> nn.Module:
            if len(self.sample_shape) == 1:
                return nn.Linear(input_width, output_width)
            return nn.Conv2d(input_width, output_width, 3, padding=1)

        return nn.Sequential(
            create_layer(2 * channel_count + _HEAD_CONDITION_WIDTH, _HEAD_WIDTH),
            nn.SiLU(),
            zero_initialize(create_layer(_HEAD_WIDTH, output_count * channel_count)),
        )


def _instantiate_module(source: CustomModule, shape: tuple[int, ...]) -> nn.Module:
    """Copy or build the module, and call it once, which also initialises any lazy layers."""
    x = torch.zeros(2, *shape)
    requirement = (
        f"`network` must be an nn.Module, or a function of the shape {shape} that builds one, "
        f"whose forward(x, t, condition) maps shapes (B, {', '.join(map(str, shape))}), (B,) and "
        f"(B, {CONDITION_WIDTH}) to a tensor like x"
    )
    try:
        module = source if isinstance(source, nn.Module) else source(shape)
        module = copy.deepcopy(module).cpu().float().eval()
        with torch.no_grad():
            output = module(x, torch.zeros(len(x)), torch.zeros(len(x), CONDITION_WIDTH))
    except Exception as error:  # the user's code can raise any type
        raise PartitaError(f"{requirement}; got {type(error).__name__}: {error}") from error
    if not isinstance(output, Tensor) or output.shape != x.shape:
        actual = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise PartitaError(f"{requirement}; got {actual} for B = {len(x)}.")
    return module
