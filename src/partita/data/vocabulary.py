"""What a model needs to know about the tokens that a codec produces."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

# The column of a `TokenRule` that stands for the sample's class.
CLASS_COLUMN = -1


class TokenColumn(NamedTuple):
    """The `V` tokens of one column.

    Attributes:
        counts: The number of training rows with each token, (V,).
        ranks: The order by value of the first `len(ranks)` tokens. It is empty for a category.
        is_bin: Whether each token is an interval of values, (V,).
        is_sampled: Whether each token may appear in a sample, (V,).
        missing_token: The token of a missing cell, if the column has one.
    """

    counts: NDArray[np.int64]
    ranks: NDArray[np.int64]
    is_bin: NDArray[np.bool_]
    is_sampled: NDArray[np.bool_]
    missing_token: int | None = None

    @property
    def size(self) -> int:
        return len(self.counts)

    def compute_quantile_intervals(self) -> NDArray[np.float64]:
        """Return each token's interval of cumulative probability, (V, 2).

        The ordered tokens come first, by value, and the others follow by index.
        """
        ranks = np.concatenate([self.ranks, np.arange(len(self.ranks), self.size)])
        upper = self.counts[ranks.argsort()].cumsum()[ranks]
        return np.column_stack([upper - self.counts, upper]) / self.counts.sum()


def create_unordered_column(size: int) -> TokenColumn:
    """Describe `size` equally frequent categories, such as the classes or the clusters."""
    is_sampled = np.ones(size, bool)
    return TokenColumn(np.full(size, 2**20), np.zeros(0, np.int64), ~is_sampled, is_sampled)


class TokenRule(NamedTuple):
    """The tuples of states that `k` columns may have together.

    Attributes:
        columns: Indices of token columns, or `CLASS_COLUMN`.
        states: For each column, the state of each of its tokens.
        allowed: The allowed tuples, (T, k).
    """

    columns: tuple[int, ...]
    states: tuple[NDArray[np.int64], ...]
    allowed: NDArray[np.int64]


class TokenLink(NamedTuple):
    """How near each token of the column `target` is to each of the column `source`.

    Attributes:
        offsets: The signed distance in bins, or NaN, (V of `source`, V of `target`).
        is_equal: Whether both tokens are the same value, in that shape.
    """

    source: int
    target: int
    offsets: NDArray[np.float64]
    is_equal: NDArray[np.bool_]


class Vocabulary(NamedTuple):
    """The tokens of a row: one for each of `columns`.

    Attributes:
        class_names: The classes that the states of `CLASS_COLUMN` refer to, in order. One more
            state is that of any other class.
        score_count: The number of values, at the end of a sample, that are positions within bins.
        class_log_ratios: If given, `log p(token | class) − log p(token)`, (ΣV,), for each class.
    """

    columns: tuple[TokenColumn, ...]
    rules: tuple[TokenRule, ...]
    links: tuple[TokenLink, ...]
    class_names: tuple[object, ...]
    score_count: int
    class_log_ratios: tuple[NDArray[np.float64], ...] = ()

    def extract_tokens(self, compact: Tensor) -> Tensor:
        """Return the tokens, (B, C), with which a codec's `compact` samples, (B, …, 3), end."""
        return compact[:, -len(self.columns) :, -1].long()
