"""Detection of the covariates, such as age, among the columns of a table of counts."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from partita.data.columns.base import FloatArray, NumericColumn
from partita.data.formats.cells import FEATURE_NAME
from partita.data.tables.composition_detection import (
    MIN_COUNT_RUN_LENGTH,
    MIN_DISPERSION_MEAN,
    detect_compositions,
    find_underdispersed,
)
from partita.data.tables.compositions import Composition
from partita.data.tables.stated_sums import find_stated_sums
from partita.settings import Settings

type Mask = NDArray[np.bool_]

_COVARIATE_NAME = re.compile(
    r"(host[\W_])?(age|sex|gender|bmi|smok(er|ing)|weight|height|year|month|week|day|visit|batch"
    r"|time(point)?|plate|replicate|cage|site|group|treatment|dose|label|numotus|depth|richness)"
    r"s?([\W_](in[\W_])?(years|yrs|months|weeks|days|kg|cm|mg|status|group|number|no)\)?)?",
    re.IGNORECASE,
)
# A part that is not numbered like the others: the rest of the reads, a gene or a Latin name.
_PART_NAME = re.compile(
    r"(?i:.*(other|rest|remainder|unknown|un(assigned|classified|mapped)).*)"
    r"|[A-Z]+\d[A-Z\d]*|[A-Z]{4,}|[A-Z][a-z]{3,}(us|um|ia|la|as|es|ae|ter|ma)(?![a-z]).*"
)
# A name is numbered if this many differ only in their digits, as `otu1`, `otu2` and `otu3` do.
_MIN_SERIES_LENGTH = 3
# The fraction of the columns that must be numbered, or integers, for the others to be atypical.
_MIN_MAJORITY = 0.6
# With more unnumbered names than this, they are parts too, as the symbols of genes are.
_MAX_UNNUMBERED_COUNT = 20
_SAMPLE_SIZE = 2000

# A column is bounded if a Poisson variable would have exceeded 1 in this many rows.
_MIN_EXPECTED_EXCESS = 8
# Abundances are skewed to the right, unlike ages or scores.
_MAX_COVARIATE_SKEWNESS = 0.5
_MIN_TYPICAL_SKEWNESS = 1.5
_STANDARD_ERROR_COUNT = 3


def separate_covariates(
    values: FloatArray, numbers: Sequence[NumericColumn], settings: Settings
) -> tuple[Mask, list[Composition]]:
    """Detect the compositions of `values`, (N, D), excluding the columns that are not parts.

    Returns:
        The mask of those columns, (D,), and the compositions as ranges of the other columns.
    """
    names = np.array([str(number.name) for number in numbers], object)
    sample = values[:: max(1, len(values) // _SAMPLE_SIZE)]
    is_certain = _find_names(names, settings.covariates)
    is_certain[list(find_stated_sums(sample, numbers))] = True

    def detect_without(is_excluded: Mask) -> list[Composition]:
        remaining = list(compress(numbers, ~is_excluded))
        return detect_compositions(
            values[:, ~is_excluded] if is_excluded.any() else values, remaining
        )

    compositions = detect_without(is_certain)
    indices = np.flatnonzero(~is_certain)
    is_atypical = _find_names(names, settings.numbers)
    is_atypical[indices] |= _find_atypical_columns(
        sample[:, indices], list(compress(numbers, ~is_certain))
    )
    is_count = np.zeros(len(numbers), bool)
    for composition in compositions:
        if composition.total is None:
            is_count[indices[composition.columns]] = True
        else:  # a constant sum is stronger evidence than any other
            is_atypical[indices[composition.columns]] = False
    if not (is_atypical & ~is_certain).any():
        return is_certain, compositions

    is_excluded = is_certain | is_atypical
    trimmed = detect_without(is_excluded)
    known_parts = [indices[composition.columns].tolist() for composition in compositions]
    parts = (np.flatnonzero(~is_excluded)[composition.columns].tolist() for composition in trimmed)
    gains_parts = any(p not in known_parts and _is_abundance(sample[:, p], names[p]) for p in parts)
    if gains_parts or (is_atypical & is_count).any():
        return is_excluded, trimmed
    return is_certain, compositions


def _find_names(names: np.ndarray, requested: Collection[str]) -> Mask:
    return np.array([name in requested for name in names], bool)


def _is_abundance(parts: FloatArray, names: np.ndarray) -> bool:
    """Whether columns are many, or else numbered and more dispersed than ratings are."""
    if len(names) >= MIN_COUNT_RUN_LENGTH:
        return True
    parts = np.nan_to_num(parts)
    is_dispersed = np.median(parts.var(0) - 2 * parts.mean(0)) > 0
    return bool(is_dispersed and _find_numbered_names(names).all())


def _find_atypical_columns(values: FloatArray, numbers: Sequence[NumericColumn]) -> Mask:
    """Return the columns that differ from the majority in their name, type or distribution."""
    names = [str(number.name) for number in numbers]
    is_atypical = np.array([bool(_COVARIATE_NAME.fullmatch(name)) for name in names], bool)
    is_numbered = _find_numbered_names(names)
    if is_numbered.sum() > max(_MIN_MAJORITY * len(names), len(names) - _MAX_UNNUMBERED_COUNT):
        is_atypical |= ~is_numbered & [not _PART_NAME.fullmatch(name) for name in names]

    is_count = np.array([number.can_be_part and not number.decimals for number in numbers], bool)
    is_count &= (values < 0).sum(0) <= 1  # a single negative count is reported as an error
    if is_count.sum() > _MIN_MAJORITY * len(names):
        is_atypical |= ~is_count
        counts = np.nan_to_num(values[:, ~is_atypical]).clip(0)
        is_atypical[~is_atypical] = _find_independent_columns(counts) & ~is_numbered[~is_atypical]
    return is_atypical


def _find_numbered_names(names: Collection[str]) -> Mask:
    templates = [re.sub(r"\d+", "0", name) for name in names]
    lengths = Counter(templates)
    return np.array(
        [
            lengths[template] >= _MIN_SERIES_LENGTH or bool(FEATURE_NAME.fullmatch(name))
            for name, template in zip(names, templates, strict=True)
        ],
        bool,
    )


def _find_independent_columns(counts: FloatArray) -> Mask:
    """Return the columns of `counts`, (N, P), that do not vary as reads do, nor with the depth."""
    means, variances = counts.mean(0), counts.var(0)
    log_counts, log_depths = np.log(counts + 0.5), np.log(counts.sum(1) + 1)
    centered = log_depths - log_depths.mean()
    slopes = centered @ log_counts / (centered @ centered + 1e-9)
    errors = _STANDARD_ERROR_COUNT * log_counts.std(0) / np.sqrt(centered @ centered + 1e-9)

    expected_excess = len(counts) * (1 - np.exp(-means) * (1 + means))
    is_binary = (counts.max(0) == 1) & (expected_excess >= _MIN_EXPECTED_EXCESS)
    is_underdispersed = find_underdispersed(means, variances) | ((means > 0) & (variances == 0))
    skewness = ((counts - means) ** 3).mean(0) / np.maximum(variances, 1e-9) ** 1.5
    is_symmetric = (means > MIN_DISPERSION_MEAN) & (skewness < _MAX_COVARIATE_SKEWNESS)
    is_symmetric &= len(means) > 0 and np.median(skewness) > _MIN_TYPICAL_SKEWNESS
    return (is_binary | is_underdispersed | is_symmetric) & (np.abs(slopes) <= errors + 1e-9)
