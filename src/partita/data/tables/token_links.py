"""Pairs of binned columns whose rows lie on a ridge, as two months' balances do.

A ridge that is only a few bins wide is too sharp for smooth embeddings, so the prior is told
where it runs.
"""

from collections.abc import Sequence

import numpy as np

from partita.data.columns.base import FloatArray
from partita.data.tables.tokens import Tokenizer
from partita.data.vocabulary import TokenLink
from partita.settings import Record

_MIN_BIN_COUNT = 8
_MAX_ROW_COUNT = 4000
_MAX_LINKS_PER_COLUMN = 2
# A pair is linked if at least this fraction of rows, beyond chance, is this many bins from a ridge.
_MIN_EXCESS_FRACTION = 0.08
_RIDGE_HALF_WIDTH = 1.5


class Link(Record, frozen=True):
    """The tokenizer `target` is often near `source`: in value, or else in rank."""

    source: int
    target: int
    is_by_value: bool

    def describe_tokens(self, tokenizers: Sequence[Tokenizer]) -> TokenLink:
        source, target = tokenizers[self.source], tokenizers[self.target]
        offsets = self.compute_offsets(
            tokenizers, source.representative_values[:, None], target.representative_values
        )
        is_equal = source.exact_values[:, None] == target.exact_values
        return TokenLink(
            self.source, self.target, offsets, is_equal & np.isfinite(target.exact_values)
        )

    def compute_offsets(
        self, tokenizers: Sequence[Tokenizer], source_cells: FloatArray, target_cells: FloatArray
    ) -> FloatArray:
        """Return the distance of the target from the ridge, in its bins."""
        source, target = tokenizers[self.source], tokenizers[self.target]
        if self.is_by_value:
            ridge = target.compute_positions(source_cells)
        else:
            ridge = source.compute_positions(source_cells) * target.bin_count / source.bin_count
        return target.compute_positions(target_cells) - ridge


def detect_links(tokenizers: Sequence[Tokenizer], matrix: FloatArray) -> list[Link]:
    """Link each column of `matrix`, (N, D), to the earlier ones that predict it most sharply."""
    rows = matrix[:: 1 + len(matrix) // _MAX_ROW_COUNT]
    cells = {
        index: np.where(np.isin(rows[:, t.column_index], t.values), np.nan, rows[:, t.column_index])
        for index, t in enumerate(tokenizers)
        if t.bin_count >= _MIN_BIN_COUNT
    }

    def measure_excess(link: Link) -> float:
        offsets = link.compute_offsets(tokenizers, cells[link.source], cells[link.target])
        chance = 2 * _RIDGE_HALF_WIDTH / tokenizers[link.target].bin_count
        is_near = np.abs(offsets[~np.isnan(offsets)]) < _RIDGE_HALF_WIDTH
        return float((is_near - chance).sum() / len(rows))

    links = []
    for target in cells:
        candidates = [
            max((measure_excess(Link(source, target, by)), by, source) for by in (False, True))
            for source in cells
            if source < target
        ]
        links += [
            Link(source, target, is_by_value)
            for excess, is_by_value, source in sorted(candidates)[-_MAX_LINKS_PER_COLUMN:]
            if excess >= _MIN_EXCESS_FRACTION
        ]
    return links
