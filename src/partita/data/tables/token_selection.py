"""The columns of a table that must be tokenised, and those that may be."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from math import inf

import numpy as np
import torch
from torch import Tensor

from partita.data.columns.base import FloatArray, IntArray, NumericColumn
from partita.data.columns.category import MAX_ONE_HOT_COUNT
from partita.data.columns.censored import CensoredNumber
from partita.data.columns.date import Date
from partita.data.privacy import PrivacyPolicy
from partita.data.tables.constraints.collection import Constraints
from partita.data.tables.schema import Schema
from partita.data.tables.tokens import Tokenizer, has_sentinel, is_code_set
from partita.data.vocabulary import TokenColumn
from partita.settings import Settings

# Whether tokens are the better model of some columns, given each row's tokens, (N, C), its subject,
# (N,), and a seed.
type TokenTrial = Callable[[Sequence[TokenColumn], Tensor, IntArray, int], bool]

# The prior's cost grows with the square of the column count.
_MAX_OPTIONAL_COUNT = 128
# Gaussians need no training, so they are better on a smaller budget.
_MIN_UPDATES = 100
_MIN_MINUTES = 0.25


class TokenSelection:
    """Fits tokenizers to the columns of the `transformed` matrix, (N, D), of `constraints`.

    `schema` is that of the transformed matrix. With `has_distinct_classes`, a number that has
    missing cells needs tokens, so that each class keeps its own share of them.

    Attributes:
        required: The columns that scores cannot keep valid: those of a combination, large
            categories, sets of codes, and columns with a sentinel or with nested limits.
        candidates: Those and the others that may gain from tokens, which parts do not.
    """

    def __init__(
        self,
        schema: Schema,
        constraints: Constraints,
        transformed: FloatArray,
        policy: PrivacyPolicy,
        has_distinct_classes: bool,
    ) -> None:
        self._has_distinct_classes = has_distinct_classes
        self._schema = schema
        self._policy = policy
        self._matrix = transformed
        self._required_values: dict[int, set[float]] = defaultdict(set)
        for combination in constraints.combinations:
            for index, values in zip(combination.columns, combination.values, strict=True):
                self._required_values[index].update(values)

        parts = schema.part_indices
        indices = {name: index for index, name in enumerate(schema.modeled_names)}
        # The prior follows the table's order, in which causes tend to precede their effects.
        ordered = [indices[str(c.name)] for c in schema.columns if str(c.name) in indices]
        optional = [index for index in ordered if index not in parts]
        is_narrow = len(optional) <= _MAX_OPTIONAL_COUNT
        self.required = [
            index
            for index in ordered
            if index in self._required_values
            or (index not in parts and self._requires_tokens(index, is_narrow))
        ]
        self.candidates = self.required
        if is_narrow:
            self.candidates = [i for i in ordered if i not in parts or i in self._required_values]

    def select_tokenizers(self, settings: Settings, trial: TokenTrial | None) -> list[Tokenizer]:
        """Follow `settings.tokens`, or else `trial` unless tokens are unlikely to gain."""
        if settings.tokens == "all":
            return list(map(self._fit_tokenizer, self.candidates))
        is_mixed = 2 * len(self.candidates) > self._matrix.shape[1]
        updates, minutes = settings.updates or inf, settings.minutes or inf
        is_short = updates < _MIN_UPDATES or minutes < _MIN_MINUTES
        has_choice = is_mixed and not is_short and self.candidates != self.required
        if settings.tokens or trial is None or not has_choice:
            return list(map(self._fit_tokenizer, self.required))
        tokenizers = list(map(self._fit_tokenizer, self.candidates))
        random = np.random.default_rng(settings.seed)
        tokens = [t.encode(self._matrix[:, t.column_index], random)[0] for t in tokenizers]
        columns = [tokenizer.describe_tokens() for tokenizer in tokenizers]
        rows = torch.from_numpy(np.column_stack(tokens))
        if trial(columns, rows, self._policy.subjects, settings.seed):
            return tokenizers
        return [tokenizer for tokenizer in tokenizers if tokenizer.column_index in self.required]

    def _fit_tokenizer(self, index: int) -> Tokenizer:
        column = self._schema.modeled_columns[index]
        decimals = None
        required_values = list(self._required_values.get(index, ()))
        if isinstance(column, NumericColumn):
            decimals = column.decimals
            required_values += column.codes
        is_timestamp = isinstance(column, Date) and column.unit == "s"
        cells = self._matrix[:, index]
        return Tokenizer.fit(index, cells, decimals, required_values, self._policy, is_timestamp)

    def _requires_tokens(self, index: int, is_narrow: bool) -> bool:
        numbers = self._schema.numbers
        if index >= len(numbers):
            return len(self._schema.categories[index - len(numbers)].choices) > MAX_ONE_HOT_COUNT
        if not is_narrow:
            return False
        if self._has_distinct_classes and np.isnan(self._matrix[:, index]).any():
            return True
        if isinstance(number := numbers[index], CensoredNumber):
            # Scores have one order, which limits on the same side do not.
            return len({limit.is_left for limit in number.limits}) < len(number.limits)
        distinct, counts = self._policy.count_values(self._matrix[:, index])
        return is_code_set(distinct, counts, number.decimals) or has_sentinel(distinct, counts)
