"""The rules that the contingency table of two columns supports."""

from dataclasses import dataclass

import numpy as np

from partita.data.columns.base import IntArray
from partita.data.columns.category import MIN_VALUE_COUNT
from partita.data.tables.constraints.base import BoolArray
from partita.data.tables.constraints.combination_relations import detect_relation
from partita.data.tables.constraints.combination_states import (
    MIN_EXCEPTION_COUNT,
    MIN_STRONG_PROBABILITY,
    ColumnStates,
    compute_error_evidence,
    compute_error_limit,
    compute_evidence_threshold,
    compute_exclusion_evidence,
    count_pairs,
)
from partita.data.tables.constraints.combinations import MISSING, OTHER, Form

# The errors of a rule are at most this share of the rows whose dependent state is not the mode.
_MAX_ERROR_SHARE = 0.15
# A second value in this share of the rows of a key is an exception, not a typing error.
_MIN_EXCEPTION_SHARE = 0.25
# A condition is violated at most at this multiple of the rate in the rows outside it.
_MAX_CONDITION_ERROR_RATIO = 0.03
# Only the most frequent values of a column are tested one at a time, which bounds the cost.
_MAX_CONDITION_COUNT = 200
# A constant must exclude this many rows, or this share of them, under independence. A smaller
# group is often constant through a strong association.
_MIN_EXCLUDED_COUNT = 50
_MIN_EXCLUDED_SHARE = 0.02
# The mode of a column with many values is a condition if this share of rows has it.
_MIN_MODE_SHARE = 0.05
# The lowest risk estimate among many similar pairs of columns is too low by about this factor.
_SELECTION_BIAS = 5


@dataclass(frozen=True)
class PairRule:
    """The allowed pairs of states of two columns.

    Attributes:
        first: The determining column.
        second: The dependent column.
        mask: True for an allowed pair, (states of `first`, states of `second`).
        form: The type of rule.
        strength: The probability of the excluded pairs under independence.
        risk: The estimated share of new rows that violate it, apart from typing errors.
    """

    first: ColumnStates
    second: ColumnStates
    mask: BoolArray
    form: Form
    strength: float
    risk: float


def detect_pair_rule(
    first: ColumnStates, second: ColumnStates, pair_count: int, is_clustered: bool
) -> PairRule | None:
    """Return the intersection of the rules between two columns.

    Args:
        first: One column.
        second: The other column.
        pair_count: The number of pairs that were searched, for the correction of the tests.
        is_clustered: Whether several other columns are strongly associated with both.
    """
    if len(first.values) < len(second.values):
        first, second = second, first
    counts = count_pairs(first.states, second.states, (len(first.counts), len(second.counts)))
    threshold = compute_evidence_threshold(2 * pair_count)
    forward = _detect_conditions(first, second, counts, threshold)
    backward = _detect_conditions(second, first, counts.T, threshold).T
    mask = forward & backward

    is_forward = _is_determined(first, second, counts, threshold)
    is_backward = _is_determined(second, first, counts.T, threshold)
    if is_forward:
        mask[:OTHER, :MISSING] &= select_dependent_states(counts[:OTHER, :MISSING])
    if is_backward:
        mask.T[:OTHER, :MISSING] &= select_dependent_states(counts.T[:OTHER, :MISSING])

    is_dependency = is_forward or is_backward
    may_be_relation = first.is_key and second.is_key and not is_dependency
    relation = detect_relation(counts, threshold) if may_be_relation else None

    form: Form
    risk = 0.0
    is_reversed = False
    if is_dependency:
        form = "bijection" if is_forward and is_backward else "dependency"
        is_reversed = not is_forward
    elif relation and (mask[:OTHER, :OTHER] & ~relation[0]).any():
        form = "pairs"
        allowed_pairs, risk = relation
        mask[:OTHER, :OTHER] &= allowed_pairs
    elif not mask.all():
        form = "condition"
        is_reversed = _rank_condition(second, backward) > _rank_condition(first, forward)
    else:
        return None
    if is_reversed:
        first, second, mask, counts = second, first, mask.T, counts.T
    _allow_rare_keys(first, second, mask, form)

    row_count = len(first.states)
    strength = 1 - float(first.counts @ mask @ second.counts) / row_count**2
    error_count = counts[~mask].sum()
    # A state that allows no present cell is a rule on missing cells, not on values.
    present = mask[:MISSING, :MISSING]
    if not is_dependency and not present[present.any(1)][:, present.any(0)].all():
        # Here a rule may be the extreme of an association, whose exceptions are real.
        is_weak = not first.is_nominal and strength < MIN_STRONG_PROBABILITY
        has_flag = min(len(first.values), len(second.values)) <= 2
        if is_weak or (is_clustered and (error_count or not has_flag)):
            risk = max(risk, (error_count + 1) / row_count)
            if is_clustered:
                risk *= _SELECTION_BIAS
    return PairRule(first, second, mask, form, strength, risk)


def _allow_rare_keys(
    first: ColumnStates, second: ColumnStates, mask: BoolArray, form: Form
) -> None:
    """Remove from `mask` the restrictions on unseen values of `first` that no row supports."""
    is_flag = first.is_nominal and len(first.values) <= 2
    if form == "dependency":
        mask[OTHER, :MISSING] = True
    elif form == "condition" and (first.is_category or is_flag):
        mask[OTHER] = True
    # A rare category is never sampled, so a value that has no other partner gets a missing one.
    for column, oriented in ((first, mask), (second, mask.T)):
        if column.is_category:
            oriented[MISSING, :OTHER] |= ~oriented[:OTHER, :OTHER].any(0)


def select_dependent_states(counts: IntArray) -> BoolArray:
    """Return the mask of the dependent states that each key allows.

    Args:
        counts: Row counts, (keys, K + 1), of the dependent values and then of any other value.
            A key whose most frequent state is the latter allows every state.
    """
    modes = counts.argmax(1)
    min_counts = np.maximum(_MIN_EXCEPTION_SHARE * counts.sum(1), MIN_EXCEPTION_COUNT)
    mask = counts >= min_counts[:, None]
    mask[np.arange(len(counts)), modes] = True
    mask[(modes == counts.shape[1] - 1) | ~counts.any(1)] = True
    return mask


def _is_determined(
    first: ColumnStates, second: ColumnStates, counts: IntArray, threshold: float
) -> bool:
    """Test whether `first` determines `second` in the rows in which both are present."""
    can_apply = first.is_key and second.is_discrete
    return can_apply and _is_dependency(counts[:OTHER, :MISSING], threshold)


def _is_dependency(counts: IntArray, threshold: float) -> bool:
    """Test whether the row of `counts`, as in `select_dependent_states`, determines the column."""
    row_count = int(counts.sum())
    error_count = int(row_count - counts[:, :-1].max(1, initial=0).sum())
    baseline_error_count = row_count - counts.sum(0).max()
    # The first row of each key agrees with itself.
    trial_count = int(row_count - counts.any(1).sum())
    limit = min(compute_error_limit(row_count), _MAX_ERROR_SHARE * baseline_error_count)
    if error_count >= min(limit, trial_count):
        return False
    return (
        compute_error_evidence(error_count, trial_count, baseline_error_count / row_count)
        > threshold
    )


def _detect_conditions(
    first: ColumnStates, second: ColumnStates, counts: IntArray, threshold: float
) -> BoolArray:
    """Return the pairs of states that remain where `first` makes `second` missing or constant."""
    mask = np.ones(counts.shape, bool)
    conditions = _list_conditions(first)
    if not conditions:
        return mask
    table = np.array([counts[states].sum(0) for states in conditions])
    threshold += np.log(len(conditions) * len(second.counts))
    states = np.arange(len(second.counts))

    def restrict(row: int, is_allowed: BoolArray) -> None:
        """Apply a condition to its states, except those in which its errors concentrate."""
        members = conditions[row]
        error_counts = counts[members] @ ~is_allowed
        limits = compute_error_limit(first.counts[members]) + MIN_EXCEPTION_COUNT
        mask[members[error_counts < limits]] &= is_allowed

    if second.counts[MISSING] >= MIN_VALUE_COUNT:
        presence = np.column_stack([table[:, :MISSING].sum(1), table[:, MISSING]])
        totals = np.array([second.counts[:MISSING].sum(), second.counts[MISSING]])
        for row, is_missing in _find_constants(presence, totals, threshold):
            restrict(row, (states == states[MISSING]) == is_missing)
        # Where `first` determines the presence, its infrequent values need no evidence each.
        presence = np.column_stack([counts[:OTHER, :MISSING].sum(1), counts[:OTHER, MISSING]])
        presence = np.pad(presence, ((0, 0), (0, 1)))
        if first.is_key and _is_dependency(presence, threshold):
            is_allowed = select_dependent_states(presence)
            mask[:OTHER, :MISSING] &= is_allowed[:, :1]
            mask[:OTHER, MISSING] &= is_allowed[:, 1]

    min_count = min(_MIN_EXCLUDED_COUNT, _MIN_EXCLUDED_SHARE * len(first.states))
    totals = second.counts[:MISSING]
    for row, state in _find_constants(table[:, :MISSING], totals, threshold):
        excluded_count = table[row, :MISSING].sum() * (1 - totals[state] / totals.sum())
        if state < len(second.values) and excluded_count >= min_count:
            restrict(row, np.isin(states, [state, states[MISSING]]))
    return mask


def _list_conditions(column: ColumnStates) -> list[IntArray]:
    """Return the sets of states of `column` that may imply something about another column."""
    states = np.arange(len(column.counts))
    conditions = []
    if column.counts[MISSING] >= MIN_VALUE_COUNT:
        conditions += [states[MISSING:], states[:MISSING]]
    if not len(column.values):
        return conditions
    if column.is_nominal:
        singles = np.argsort(-column.counts[:OTHER], kind="stable")[:_MAX_CONDITION_COUNT]
    else:
        is_mode = column.counts[:OTHER] == column.counts[:OTHER].max()
        is_mode &= column.counts[:OTHER] >= _MIN_MODE_SHARE * len(column.states)
        singles = np.flatnonzero(is_mode | (column.values == 0))
    conditions += list(singles[:, None])
    # For two values, the complement of one would only repeat the other.
    if len(column.values) > 2 or not column.is_discrete:
        conditions.append(np.delete(states[:MISSING], column.counts[:OTHER].argmax()))
    return conditions


def _find_constants(table: IntArray, totals: IntArray, threshold: float) -> IntArray:
    """Return each (condition, state), (M, 2), such that the condition implies the state.

    Args:
        table: The row count of each state under each condition, (conditions, states).
        totals: The row count of each state in the whole table, (states,).
        threshold: The required evidence.
    """
    modes = table.argmax(1)
    sizes = table.sum(1)
    errors = sizes - table.max(1)
    row_count = totals.sum()
    mismatches = row_count - totals[modes]
    outside_rates = (mismatches - errors) / np.maximum(row_count - sizes, 1)
    limits = np.minimum.reduce(
        [
            compute_error_limit(sizes),
            _MAX_CONDITION_ERROR_RATIO * outside_rates * sizes,
            _MAX_ERROR_SHARE * mismatches,
        ]
    )
    rows = np.flatnonzero(errors <= limits)
    evidence = compute_exclusion_evidence(errors[rows], sizes[rows], mismatches[rows], row_count)
    rows = rows[evidence > threshold]
    return np.column_stack([rows, modes[rows]])


def _rank_condition(column: ColumnStates, mask: BoolArray) -> tuple[int, ...]:
    """Rank `column`, whose conditions give `mask`, as the column after `where` in a description."""
    is_complete = not column.counts[MISSING]
    return (
        not mask.all(),
        column.is_nominal,
        column.is_key,
        is_complete,
        -len(column.values),
        column.index,
    )
