"""The codec of a table that has constraints or tokens.

Encoding changes variables so that the numeric constraints hold by construction. Each column of the
result then becomes a token, with a score if the token is a bin, or goes to a `TableCodec`. The sum
of each scattered total is one more tokenised column, after those of the schema.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from msgspec.structs import replace
from torch import Generator, Tensor

from partita.data.columns.base import FloatArray
from partita.data.privacy import PrivacyPolicy
from partita.data.space import Space
from partita.data.tables.class_profiles import ClassProfile, select_limits
from partita.data.tables.codec import BLOCK_SIZE, RANK_BOUND, TableCodec
from partita.data.tables.constraints.collection import Constraints
from partita.data.tables.schema import Schema, format_list
from partita.data.tables.ties import sample_truncated_normal
from partita.data.tables.token_links import Link
from partita.data.tables.tokens import Tokenizer
from partita.data.tables.totals import append_sums
from partita.data.vocabulary import CLASS_COLUMN, TokenRule, Vocabulary
from partita.runtime import rng
from partita.runtime.rng import GeneratorLike
from partita.settings import Record

type Ranges = Mapping[int, tuple[float, float]]


class PartialRows(NamedTuple):
    """What is known of some rows.

    Attributes:
        cells: Their matrix, (B, D), with NaN for an unknown cell.
        ranges: The inclusive limits of some tokenised columns, by index.
        missing_columns: The indices of the columns whose cells are to be missing.
    """

    cells: FloatArray
    ranges: Ranges = MappingProxyType({})
    missing_columns: Sequence[int] = ()


class EncodedObservations(NamedTuple):
    """`scores`, (B, F + S), count where `mask` is. `token_mask` is as in `Evidence`."""

    scores: Tensor
    mask: Tensor
    token_mask: Tensor | None


class MixedTableCodec(Record, frozen=True, dict=True, tag="mixed-table"):
    """A sample has the `F` scores of `dense`, and then one for each of the `S` binned columns.

    The compact form of `N` rows is (N, F + C, 3): that of `dense`, and then for each of the `C`
    tokenizers the two ends of the interval of scores, and the token.

    Attributes:
        dense: The codec of the columns that have no tokenizer, if there are any.
        profiles: One for each of the label's classes, if those are distinct.
    """

    schema: Schema
    constraints: Constraints
    tokenizers: list[Tokenizer]
    dense: TableCodec | None
    links: tuple[Link, ...] = ()
    profiles: tuple[ClassProfile, ...] = ()

    @staticmethod
    def list_dense_columns(schema: Schema, tokenizers: Sequence[Tokenizer]) -> list[int]:
        tokenized = {tokenizer.column_index for tokenizer in tokenizers}
        return [index for index in range(len(schema.modeled_columns)) if index not in tokenized]

    def encode_rows(
        self, matrix: FloatArray, seed: int, policy: PrivacyPolicy
    ) -> tuple[Self, Tensor]:
        """As `TableCodec.encode_rows`."""
        transformed = self.constraints.numeric.forward(matrix)
        transformed = append_sums(self.constraints.totals, self.schema, transformed)
        dense, compact = None, None
        if self.dense is not None:
            cells = transformed[:, self._dense_columns]
            dense, compact = self.dense.encode_rows(cells, seed, policy)
        return replace(self, dense=dense), self.append_tokens(compact, transformed, seed)

    def append_tokens(self, dense: Tensor | None, transformed: FloatArray, seed: int) -> Tensor:
        """Extend the `dense` codec's compact rows, given the `transformed` matrix and its sums."""
        random = np.random.default_rng(rng.derive_seed(seed, "tokens"))
        parts = [_encode_cells(t, transformed, random)[:, None] for t in self.tokenizers]
        return torch.cat(parts if dense is None else [dense, *parts], 1)

    @classmethod
    def wrap(cls, codec: TableCodec | Self) -> Self:
        """A `TableCodec` is the special case without constraints and tokens."""
        if isinstance(codec, TableCodec):
            return cls(codec.schema, Constraints(), [], codec)
        return codec

    @cached_property
    def space(self) -> Space:
        space = Space("table", (0,), RANK_BOUND, BLOCK_SIZE, is_rank_encoded=True)
        if self.dense is not None:
            space = self.dense.space
        if not self.tokenizers:
            return space
        label = self.constraints.label
        vocabulary = Vocabulary(
            tuple(tokenizer.describe_tokens() for tokenizer in self.tokenizers),
            self._build_rules(),
            tuple(link.describe_tokens(self.tokenizers) for link in self.links),
            () if label is None else tuple(label.choices),
            len(self._scored_indices),
            tuple(profile.compute_log_ratios(self.tokenizers) for profile in self.profiles),
        )
        return space._replace(
            shape=(space.value_count + vocabulary.score_count,), vocabulary=vocabulary
        )

    def describe(self) -> list[str]:
        lines = [*self.schema.describe(), *self.constraints.describe(self.schema)]
        if self.tokenizers:
            columns = self.schema.modeled_columns
            indices = [t.column_index for t in self.tokenizers if t.column_index < len(columns)]
            if names := format_list(columns[index].name for index in indices):
                lines.append(f"tokenised columns: {names if self.dense else 'all'}")
        return lines

    def has_missing_cells(self, column_index: int) -> bool:
        for tokenizer in self.tokenizers:
            if tokenizer.column_index == column_index:
                return tokenizer.counts[tokenizer.missing_token] > 0
        assert self.dense is not None
        indicator_indices = self.dense.features.missing_indicator_indices
        return indicator_indices[self._dense_columns.index(column_index)] >= 0

    def encode(self, compact: Tensor, generator: GeneratorLike = None) -> Tensor:
        """Sample scores, (B, F + S)."""
        parts = []
        if self.dense is not None:
            parts.append(self.dense.encode(compact[:, : self._dense_count], generator))
        if self._scored_indices:
            intervals = compact[:, self._dense_count :][:, self._scored_indices]
            parts.append(_sample_scores(intervals, generator))
        return torch.cat(parts, 1)

    def encode_partial(
        self, rows: PartialRows, donors: FloatArray, generator: Generator
    ) -> EncodedObservations:
        """Encode what is known of `rows`. See `TableCodec.encode_partial` for the rest."""
        _, transformed = self._transform_observed(rows)
        scores, masks, token_masks = [], [], []
        if self.dense is not None:
            indices = self._dense_columns
            is_missing = np.isin(indices, rows.missing_columns)
            dense_scores, mask = self.dense.encode_partial(
                transformed[:, indices], donors[:, indices], generator, is_missing
            )
            scores.append(dense_scores)
            masks.append(mask)

        random = np.random.default_rng(rng.derive_seed(generator.initial_seed(), "tokens"))
        for index, tokenizer in enumerate(self.tokenizers):
            compact = _encode_cells(tokenizer, transformed, random)
            tokens = compact[:, 2].long().numpy()
            token_masks.append(torch.from_numpy(_build_token_mask(tokenizer, tokens, rows)))
            if index in self._scored_indices:
                scores.append(_sample_scores(compact[:, None], generator))
                masks.append(torch.from_numpy(tokenizer.is_bin(tokens))[:, None])
        token_mask = torch.cat(token_masks, 1) if token_masks else None
        return EncodedObservations(torch.cat(scores, 1), torch.cat(masks, 1), token_mask)

    def decode(self, x: Tensor, class_names: np.ndarray | None = None) -> pd.DataFrame:
        return self.schema.format_table(self.decode_matrix(x, None, class_names))

    def decode_matrix(
        self, x: Tensor, rows: PartialRows | None = None, class_names: np.ndarray | None = None
    ) -> FloatArray:
        """Decode scores followed by tokens, (B, F + S + C), to the schema's matrix, (B, D).

        The result has whatever is known of `rows`, and is in the ranges of `class_names`, (B,).
        """
        x = x.cpu()
        filled = observed = None
        if rows is not None:
            filled, observed = self._transform_observed(rows)
        column_count = len(self.schema.modeled_columns)
        totals = self.constraints.totals
        transformed = np.empty((len(x), column_count + len(totals)), order="F")
        ranges = {} if rows is None else rows.ranges
        limits = self._get_class_limits(class_names, transformed.shape)
        if self.dense is not None:
            indices = self._dense_columns
            transformed[:, indices] = self.dense.decode_matrix(
                x[:, : self._dense_count], None if observed is None else observed[:, indices]
            )
            if self.profiles:
                transformed[:, indices] = transformed[:, indices].clip(*limits[:, :, indices])

        values = x[:, self._dense_count :].T.double().numpy()
        scores = dict(zip(self._scored_indices, values, strict=False))
        tokens = values[len(scores) :].astype(np.int64)
        for index, tokenizer in enumerate(self.tokenizers):
            column, column_scores = tokenizer.column_index, scores.get(index)
            if column in ranges:
                limits[:, :, column] = np.array(ranges[column])[:, None]
                cells = tokenizer.decode(tokens[index], column_scores, ranges[column])
            else:
                cells = tokenizer.decode_within(tokens[index], column_scores, limits[:, :, column])
            transformed[:, column] = cells

        is_observed = np.zeros(transformed.shape, bool) if observed is None else ~np.isnan(observed)
        if rows is not None and observed is not None:
            np.copyto(transformed, observed, where=is_observed)
            transformed[:, list(rows.missing_columns)] = np.nan
        for total, sums in zip(totals, transformed.T[column_count:], strict=True):
            is_listed = self.constraints.find_listed_cells(transformed)
            total.close_parts(self.schema, transformed, sums, limits, is_observed, is_listed)
        return self.constraints.numeric.inverse(transformed[:, :column_count], filled)

    def _transform_observed(self, rows: PartialRows) -> tuple[FloatArray, FloatArray]:
        filled, matrix = self.constraints.numeric.forward_observed(rows.cells)
        return filled, append_sums(self.constraints.totals, self.schema, matrix, is_partial=True)

    def _get_class_limits(
        self, class_names: np.ndarray | None, shape: tuple[int, ...]
    ) -> FloatArray:
        """Return the range of each cell in its row's class, (2, *`shape`), or else ±∞."""
        if self.constraints.label is None or class_names is None:
            return select_limits((), np.full(shape[0], -1), shape[1])
        return select_limits(self.profiles, self.constraints.index_classes(class_names), shape[1])

    @cached_property
    def _dense_columns(self) -> list[int]:
        return self.list_dense_columns(self.schema, self.tokenizers)

    @cached_property
    def _dense_count(self) -> int:
        return 0 if self.dense is None else self.dense.space.value_count

    @cached_property
    def _scored_indices(self) -> list[int]:
        """The tokenizers that have a score. A sample needs at least one value, even if unused."""
        indices = [index for index, tokenizer in enumerate(self.tokenizers) if tokenizer.bin_count]
        return indices if indices or self.dense else [0]

    def _build_rules(self) -> tuple[TokenRule, ...]:
        """Express each combination in tokens."""
        columns = {
            tokenizer.column_index: (index, tokenizer.exact_values)
            for index, tokenizer in enumerate(self.tokenizers)
        }
        if label := self.constraints.label:
            class_indices = np.r_[np.arange(len(label.choices)), -1.0]
            columns[len(self.schema.modeled_columns)] = CLASS_COLUMN, class_indices
        rules = []
        for combination in self.constraints.combinations:
            indices, values = zip(*(columns[index] for index in combination.columns), strict=True)
            states = tuple(combination.compute_states(*pair) for pair in enumerate(values))
            rules.append(TokenRule(indices, states, combination.allowed_states))
        return tuple(rules)


AnyTableCodec = TableCodec | MixedTableCodec


def _encode_cells(tokenizer: Tokenizer, matrix: FloatArray, random: np.random.Generator) -> Tensor:
    """Return the compact form, (N, 3), of the tokenizer's column of `matrix`, (N, D)."""
    tokens, intervals = tokenizer.encode(matrix[:, tokenizer.column_index], random)
    compact = np.column_stack([intervals.clip(-RANK_BOUND, RANK_BOUND), tokens])
    return torch.from_numpy(compact).float()


def _sample_scores(compact: Tensor, generator: GeneratorLike) -> Tensor:
    low, high = compact[..., 0], compact[..., 1]
    return sample_truncated_normal(low, high, low.new_zeros(()), low.new_ones(()), generator)


def _build_token_mask(tokenizer: Tokenizer, tokens: np.ndarray, rows: PartialRows) -> np.ndarray:
    """Return the tokens, (B, V), that agree with `rows`, whose cells encode to `tokens`, (B,)."""
    column_index = tokenizer.column_index
    all_tokens = np.arange(len(tokenizer.counts))
    is_allowed = tokenizer.describe_tokens().is_sampled
    if column_index in rows.missing_columns:
        is_allowed = all_tokens == tokenizer.missing_token
    elif column_index in rows.ranges:
        is_allowed = tokenizer.find_tokens_in_range(*rows.ranges[column_index])
    is_unknown = tokens[:, None] == tokenizer.missing_token
    return np.where(is_unknown, is_allowed, tokens[:, None] == all_tokens)
