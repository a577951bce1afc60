"""The tokens that each cell of a batch may still take, under rules on combinations of tokens."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from partita.data.vocabulary import TokenRule


class Domains:
    """Maintains arc consistency: every allowed token has a supporting tuple in each of its rules.

    For an acyclic set of rules, any allowed choice can then be extended to a whole valid row.

    Attributes:
        masks: The allowed tokens of each column, (B, V), or (1, V) while all rows share them.
        is_contradictory: The rows in which some rule has no tuple left, (B,). There that rule
            restricts nothing, so that a domain is never empty.
        violated_rule_index: The first rule that had no tuple left in some row.
    """

    def __init__(self, masks: Sequence[Tensor], rules: Sequence[TokenRule]) -> None:
        self.masks = list(masks)
        self._rules = rules
        self._assigned: set[int] = set()
        self.is_contradictory = torch.zeros_like(masks[0][:, 0])
        self.violated_rule_index: int | None = None
        self._propagate(range(len(rules)))

    def assign(self, column: int, tokens: Tensor) -> None:
        """Restrict `column` to `tokens`, (B,), and the other columns accordingly."""
        self._assigned.add(column)
        # A supported token cannot affect a rule whose other columns are all assigned.
        rule_indices = [
            index
            for index in self._find_rules(column)
            if not self._assigned.issuperset(self._rules[index].columns)
        ]
        if rule_indices:
            size = self.masks[column].shape[1]
            self.masks[column] = tokens[:, None] == torch.arange(size, device=tokens.device)
            self._propagate(rule_indices)

    def _find_rules(self, column: int) -> list[int]:
        return [index for index, rule in enumerate(self._rules) if column in rule.columns]

    def _propagate(self, rule_indices: Iterable[int]) -> None:
        pending = set(rule_indices)
        while pending:
            index = min(pending)
            for column in self._revise(self._rules[index]):
                pending.update(self._find_rules(column))
            pending.remove(index)
            if self.violated_rule_index is None and self.is_contradictory.any():
                self.violated_rule_index = index

    def _revise(self, rule: TokenRule) -> list[int]:
        """Remove the tokens that no possible tuple supports, and return the changed columns."""
        device = self.is_contradictory.device
        allowed = torch.from_numpy(rule.allowed).to(device)
        states = [torch.from_numpy(column_states).to(device) for column_states in rule.states]
        state_count = 1 + int(max(rule.allowed.max(), *(s.max() for s in rule.states)))

        # The batch is the last axis here, so that gathering and scattering copy contiguous rows.
        masks = [self.masks[column].T.contiguous() for column in rule.columns]
        is_possible = torch.ones(len(allowed), 1, dtype=torch.bool, device=device)
        for mask, token_states, tuple_states in zip(masks, states, allowed.T, strict=True):
            has_state = _scatter_any(mask, token_states, state_count)
            is_possible = is_possible & has_state.index_select(0, tuple_states)
        is_empty = ~is_possible.any(0)
        self.is_contradictory |= is_empty

        changed = []
        for position, (column, mask) in enumerate(zip(rule.columns, masks, strict=True)):
            is_supported = _scatter_any(is_possible, allowed[:, position], state_count)
            revised = mask & (is_supported.index_select(0, states[position]) | is_empty)
            if not revised.equal(mask):
                self.masks[column] = revised.T
                changed.append(column)
        return changed


def _scatter_any(mask: Tensor, indices: Tensor, size: int) -> Tensor:
    """Return whether any row of `mask`, (M, B), with each index is true, (`size`, B)."""
    sums = torch.zeros(size, mask.shape[1], device=mask.device)
    return sums.index_add_(0, indices, mask.float()) > 0
