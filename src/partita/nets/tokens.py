"""Embeddings of a row's tokens, and a network that predicts each token from any of the others."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, embedding, embedding_bag, linear, silu

from partita.data.vocabulary import TokenColumn, TokenLink
from partita.nets.base import HiddenLinear, normalize_features, zero_initialize

_BASIS_SIZE = 12
# A token's own embedding is scaled down, as by this many pseudo-rows, so a rare one cannot overfit.
_PRIOR_ROW_COUNT = 100
# An ordered token also has its neighbours' embedding, so its own matters less.
_ORDERED_GAIN = 0.5
# Twice this width has the same held-out likelihood on 16 to 70 columns, at three times the cost.
_WIDTH = 64
_BLOCK_COUNT = 2
_OUTPUT_GAIN = 0.5
# The offsets from a ridge, in bins, between which its effect is linear.
_RIDGE_KNOTS = (-8, -4, -2, -1, 0, 1, 2, 4, 8)


class TokenEmbedding(nn.Module):
    """A table with a row for each token of each of `columns`.

    The row of an ordered token is a smooth function of its quantile, so that neighbouring values
    share what they learn. A token that is not a bin adds a vector of its own.
    """

    offsets: Tensor
    gains: Tensor
    basis: Tensor
    basis_indices: Tensor

    def __init__(self, columns: Sequence[TokenColumn], width: int, initial_std: float) -> None:
        super().__init__()
        self.sizes = [column.size for column in columns]
        sizes = torch.tensor(self.sizes)
        self.own = nn.Parameter(initial_std / 5 * torch.randn(sum(self.sizes), width))
        self.smooth = nn.Parameter(initial_std * torch.randn(len(columns) * _BASIS_SIZE, width))
        basis_indices = torch.arange(len(self.smooth)).view(-1, _BASIS_SIZE)
        buffers = {
            "offsets": sizes.cumsum(0) - sizes,
            "gains": torch.tensor(np.concatenate([_compute_gains(c) for c in columns])).float(),
            "basis": torch.tensor(np.concatenate([_compute_basis(c) for c in columns])).float(),
            "basis_indices": basis_indices.repeat_interleave(sizes, 0),
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent=False)

    def compute_table(self) -> Tensor:
        """Return the embedding of every token, (ΣV, width)."""
        smooth = embedding_bag(
            self.basis_indices, self.smooth, mode="sum", per_sample_weights=self.basis
        )
        return smooth.addcmul(self.own, self.gains[:, None])

    def sum_embeddings(self, tokens: Tensor) -> Tensor:
        """Embed `tokens`, (B, C), as the sum over the columns, (B, width)."""
        return embedding_bag(tokens + self.offsets, self.compute_table(), mode="sum")

    def forward(self, tokens: Tensor) -> Tensor:
        """Embed `tokens`, (G, C, B), as (G, C, B, width)."""
        return embedding(tokens + self.offsets[:, None], self.compute_table())


class _Ridge(nn.Module):
    """A term of the target's logits that depends on each token's offset from the source's token."""

    basis: Tensor

    def __init__(self, link: TokenLink) -> None:
        super().__init__()
        self.source, self.target = link.source, link.target
        peaks = np.eye(len(_RIDGE_KNOTS))[1:-1]
        hats = [np.nan_to_num(np.interp(link.offsets, _RIDGE_KNOTS, peak)) for peak in peaks]
        basis = torch.tensor(np.stack([*hats, link.is_equal], 1)).float()
        self.register_buffer("basis", basis, persistent=False)
        self.weights = zero_initialize(nn.Linear(_WIDTH, basis.shape[1]))

    def forward(self, features: Tensor, source_tokens: Tensor, is_known: Tensor) -> Tensor:
        weights = self.weights(features) * is_known[:, None]
        return (weights[:, None] @ self.basis[source_tokens])[:, 0]


class TokenNetwork(nn.Module):
    """`p(c_j | c_S)` for any column `j` and any set `S` of other columns.

    The context is the sum of the embeddings of `c_S`. Gated blocks, shared by all columns but
    scaled and shifted for each, map it to features whose product with a token's output embedding
    corrects that token's log frequency. Each of `links` adds a term to its target's logits, and
    so does each token of the first column, by its row of `class_logits`, (V, ΣV).
    """

    log_frequencies: Tensor
    class_logits: Tensor | None

    def __init__(
        self,
        columns: Sequence[TokenColumn],
        links: Sequence[TokenLink] = (),
        class_logits: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.register_buffer("class_logits", class_logits, persistent=False)
        self.inputs = TokenEmbedding(columns, _WIDTH, initial_std=0.1)
        self.outputs = TokenEmbedding(columns, _WIDTH, initial_std=0.0)
        self.scales = nn.Parameter(torch.zeros(1 + _BLOCK_COUNT, len(columns), 1, _WIDTH))
        self.shifts = nn.Parameter(torch.zeros_like(self.scales))
        nn.init.normal_(self.shifts[0], std=0.3)
        self.expansions = nn.ModuleList(
            HiddenLinear(_WIDTH, 2 * _WIDTH) for _ in range(_BLOCK_COUNT)
        )
        self.contractions = nn.ModuleList(
            zero_initialize(HiddenLinear(_WIDTH, _WIDTH)) for _ in range(_BLOCK_COUNT)
        )
        self.ridges = nn.ModuleList(map(_Ridge, links))
        counts = torch.tensor(np.concatenate([column.counts for column in columns]))
        self.register_buffer("log_frequencies", (counts + 0.01).log(), persistent=False)

    def compute_features(self, context: Tensor, columns: slice) -> Tensor:
        """Map each of `columns`' own `context`, (C, B, width), to its features."""
        scales, shifts = 1 + self.scales[:, columns], self.shifts[:, columns]
        features = torch.addcmul(shifts[0], context, scales[0])
        layers = zip(self.expansions, self.contractions, scales[1:], shifts[1:], strict=True)
        for expand, contract, scale, shift in layers:
            value, gate = expand(shift.addcmul(normalize_features(features), scale)).chunk(2, -1)
            features = contract(value * silu(gate)).add_(features)
        return features

    def compute_output_layers(self) -> list[tuple[Tensor, Tensor]]:
        """Return the weight, (V, width), and the bias, (V,), that give each column's logits."""
        sizes = self.outputs.sizes
        weights = (_OUTPUT_GAIN * self.outputs.compute_table()).split(sizes)
        return list(zip(weights, self.log_frequencies.split(sizes), strict=True))

    def compute_logits(
        self,
        features: Tensor,
        column: int,
        layer: tuple[Tensor, Tensor],
        tokens: Tensor,
        is_known: Tensor,
    ) -> Tensor:
        """Return the logits, (B, V), of `column`, given `tokens`, (C, B), where `is_known`."""
        logits = linear(features, *layer)
        if self.class_logits is not None:
            start = sum(self.inputs.sizes[:column])
            class_logits = self.class_logits[tokens[0], start : start + logits.shape[1]]
            logits = logits + class_logits * is_known[0, :, None]
        for ridge in self.ridges:
            assert isinstance(ridge, _Ridge)
            if ridge.target == column:
                logits = logits + ridge(features, tokens[ridge.source], is_known[ridge.source])
        return logits

    def forward(self, tokens: Tensor, orders: Tensor | None = None) -> Tensor:
        """Return `−log p(row)`, (B,), for the rows `tokens`, (B, C).

        By default the columns are predicted from left to right. With `orders`, (G, C), each of `G`
        equal parts of the batch has its own permutation.
        """
        column_count = tokens.shape[1]
        if orders is None:
            orders = torch.arange(column_count, device=tokens.device)[None]
        positions = orders.argsort(1)
        precedes = (positions[:, :, None] > positions[:, None]).float()
        embeddings = self.inputs(tokens.view(len(orders), -1, column_count).mT)
        context = (precedes @ embeddings.flatten(2)).transpose(0, 1)
        features = self.compute_features(
            context.reshape(column_count, len(tokens), -1), slice(None)
        )
        is_known = precedes.permute(1, 2, 0).repeat_interleave(len(tokens) // len(orders), 2)
        layers = zip(features.unbind(), self.compute_output_layers(), strict=True)
        losses = []
        for column, (inputs, layer) in enumerate(layers):
            logits = self.compute_logits(inputs, column, layer, tokens.T, is_known[column])
            losses.append(cross_entropy(logits, tokens[:, column], reduction="none"))
        return torch.stack(losses).sum(0)


def _compute_gains(column: TokenColumn) -> np.ndarray:
    gains = np.sqrt(column.counts / (column.counts + _PRIOR_ROW_COUNT))
    if len(column.ranks) > 2:
        gains[: len(column.ranks)] *= _ORDERED_GAIN
    return np.where(column.is_bin, 0, gains)


def _compute_basis(column: TokenColumn) -> np.ndarray:
    """Return two polynomials of each ordered token's normal score, and cosines of its quantile."""
    basis = np.zeros((column.size, _BASIS_SIZE))
    count = len(column.ranks)
    if count:
        intervals = column.compute_quantile_intervals()[:count]
        quantiles = intervals.mean(1) / intervals.max()
        scores = ndtri(quantiles.clip(1e-3, 1 - 1e-3))
        # The ranks separate the tokens that a heavy tie squeezes into a short range of quantiles.
        positions = (quantiles + column.ranks / max(count - 1, 1)) / 2
        frequencies = np.arange(1, _BASIS_SIZE - 1)
        cosines = np.cos(np.pi * positions[:, None] * frequencies) / frequencies
        basis[:count] = np.column_stack([scores, (scores**2 - 1) / 2, cosines])
    return basis
