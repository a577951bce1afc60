"""Two-sample tests of each part of a composition, and their correction for multiple testing."""

import reprlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from partita.data.columns.base import ColumnName, FloatArray
from partita.errors import PartitaError

# Takes the parts of the cases and of the controls, (n, P) each, and returns P p-values.
type TestFunction = Callable[[pd.DataFrame, pd.DataFrame], Any]
# Takes the parts of both arms, (2, n, P), and whether they are counts.
type _NamedTest = Callable[[FloatArray, bool], FloatArray]


def _compare_shares(arms: FloatArray, is_counts: bool) -> FloatArray:
    """The Mann-Whitney U test, of counts divided by their depth or of other parts as they are."""
    if is_counts:
        arms = arms / np.nansum(arms, 2, keepdims=True).clip(1)
    return stats.mannwhitneyu(*arms, nan_policy="omit").pvalue


def _compare_log_ratios(arms: FloatArray, is_counts: bool) -> FloatArray:
    """Welch's t-test of centred log-ratios. A zero counts as half of the least positive value."""
    logs = np.log(np.where(arms == 0, arms.min(where=arms > 0, initial=np.inf) / 2, arms))
    log_ratios = logs - np.nanmean(logs, 2, keepdims=True)
    return stats.ttest_ind(*log_ratios, equal_var=False, nan_policy="omit").pvalue


NAMED_TESTS: dict[str, _NamedTest] = {
    "mann-whitney": _compare_shares,
    "welch-clr": _compare_log_ratios,
}


def compute_p_values(
    test: str | TestFunction, arms: FloatArray, names: Sequence[ColumnName], is_counts: bool
) -> FloatArray:
    """Test each part of one composition.

    Args:
        test: A key of `NAMED_TESTS`, or the user's function.
        arms: The parts of the cases and of the controls, (2, n, P).
        names: The names of the P parts.
        is_counts: Whether each row has a depth of its own.

    Returns:
        The p-values, (P,), with NaN for a part that was not tested.
    """
    if not isinstance(test, str):
        return _call_test_function(test, arms, names)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # for constant parts
        p_values = NAMED_TESTS[test](arms, is_counts)
    return np.where((arms > 0).any((0, 1)), p_values, np.nan)


def adjust_p_values(p_values: FloatArray) -> FloatArray:
    """Apply the Benjamini-Hochberg correction over the values of `p_values`, (P,), that exist."""
    is_tested = ~np.isnan(p_values)
    adjusted = p_values.copy()
    adjusted[is_tested] = stats.false_discovery_control(p_values[is_tested])
    return adjusted


def _call_test_function(
    test: TestFunction, arms: FloatArray, names: Sequence[ColumnName]
) -> FloatArray:
    case, control = (pd.DataFrame(arm, columns=list(names)) for arm in arms)
    result = test(case, control)
    if isinstance(result, pd.Series) and result.index.isin(names).all():
        result = result.reindex(list(names))
    p_values = np.asarray(getattr(result, "pvalue", result))
    is_valid = p_values.shape == (len(names),) and p_values.dtype.kind in "iuf"
    if not is_valid or ((p_values < 0) | (p_values > 1)).any():
        raise PartitaError(
            f"`test` must return a p-value in [0, 1], or NaN, for each of the {len(names)} parts; "
            f"got {reprlib.repr(p_values.tolist())}."
        )
    return p_values.astype(float)
