"""A residual MLP, for the rows of a table."""

from torch import Tensor, nn
from torch.nn.functional import dropout, silu

from partita.nets.base import (
    Condition,
    Conditioner,
    HiddenLinear,
    Network,
    Signature,
    TrunkOutput,
    normalize_features,
    zero_initialize,
)
from partita.nets.tokens import TokenEmbedding
from partita.settings import MLPShape

_TIME_FEATURE_COUNT = 64
_TOKEN_EMBEDDING_STD = 0.1


class MLP(Network):
    """Gated residual blocks: one in the trunk, and `shape.blocks` in the decoder."""

    def __init__(self, shape: MLPShape, signature: Signature) -> None:
        super().__init__()
        (self.column_count,) = signature.shape
        self.summary_width = shape.width
        self.conditioner = Conditioner(signature, _TIME_FEATURE_COUNT, shape.width)
        self.stem = nn.Linear(signature.input_count * self.column_count, shape.width)
        # The projection of `cluster_input`. Saved models have this key.
        self.hint = nn.Linear(self.column_count, shape.width, bias=False)
        self.trunk = GatedBlock(shape)
        self.decoder = nn.ModuleList()
        if signature.has_decoder:
            self.decoder.extend(GatedBlock(shape) for _ in range(shape.blocks))
        self.tokens: TokenEmbedding | None = None
        if signature.vocabulary is not None:
            columns = signature.vocabulary.columns
            self.tokens = TokenEmbedding(columns, shape.width, _TOKEN_EMBEDDING_STD)

    def encode(self, x: Tensor, time: Tensor, condition: Condition) -> TrunkOutput:
        embedding = self.conditioner(time, condition)
        features = self.stem(x)
        if self.tokens is not None and condition.tokens is not None:
            context = self.tokens.sum_embeddings(condition.tokens)
            features, embedding = features + context, embedding + context
        return TrunkOutput(self.trunk(features, embedding), embedding)

    def decode(
        self, trunk: TrunkOutput, cluster: Tensor, cluster_input: Tensor | None = None
    ) -> Tensor:
        embedding = trunk.embedding + self.conditioner.cluster(cluster).to(trunk.embedding)
        features = trunk.features
        if cluster_input is not None:
            features = features + self.hint(cluster_input)
        for block in self.decoder:
            features = block(features, embedding)
        return features

    def summarize(self, trunk: TrunkOutput) -> Tensor:
        return normalize_features(trunk.features) + trunk.embedding

    def create_head(self, output_count: int = 1, hidden: bool = False) -> nn.Module:
        width = self.summary_width
        hidden_layers = [nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU()] if hidden else []
        output_layer = zero_initialize(nn.Linear(width, output_count * self.column_count))
        return nn.Sequential(*hidden_layers, output_layer)


class GatedBlock(nn.Module):
    """A residual SwiGLU block. The embedding also enters the gate, so it can scale the output."""

    def __init__(self, shape: MLPShape) -> None:
        super().__init__()
        self.dropout = shape.dropout
        self.expand = HiddenLinear(shape.width, 2 * shape.width)
        self.contract = zero_initialize(HiddenLinear(shape.width, shape.width))

    def forward(self, features: Tensor, embedding: Tensor) -> Tensor:
        value, gate = self.expand(normalize_features(features) + embedding).chunk(2, -1)
        return features + self.contract(dropout(value * silu(gate), self.dropout, self.training))
