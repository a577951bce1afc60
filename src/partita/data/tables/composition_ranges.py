"""Parsing of the setting `parts`, whose entries are `FIRST..LAST` or `FIRST..LAST=TOTAL`."""

import re
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from partita.data.columns.base import FloatArray, NumericColumn
from partita.data.tables.compositions import (
    MAX_SUM_TOLERANCE,
    STANDARD_TOTALS,
    Composition,
    find_constant_total,
    reject_negative_parts,
)
from partita.errors import PartitaError

_TOTAL_PATTERN = re.compile(r"(?=[0.]*[1-9])\d*\.?\d*(e\d+)?")


def parse_compositions(
    entries: Sequence[str], values: FloatArray, numbers: Sequence[NumericColumn]
) -> list[Composition]:
    """Return the compositions that `entries` name, in column order.

    Args:
        entries: The setting `parts`. The entry `none` names no composition.
        values: The numeric columns, (N, `len(numbers)`), which determine any total not given.
        numbers: Their types.
    """
    parsed = [(_parse_entry(text, values, numbers), text) for text in entries if text != "none"]
    parsed.sort(key=lambda pair: pair[0].start)
    for (first, first_text), (second, second_text) in pairwise(parsed):
        if first.stop > second.start:
            raise PartitaError(
                f"--parts {first_text} and --parts {second_text} overlap; a column can be in only "
                f"one composition."
            )
    return [composition for composition, _ in parsed]


def _parse_entry(text: str, values: FloatArray, numbers: Sequence[NumericColumn]) -> Composition:
    range_text, total = _split_total(text)
    start, stop = _parse_range(range_text, [str(number.name) for number in numbers])
    parts = values[:, start:stop]
    reject_negative_parts(parts, numbers[start:stop])

    decimals = np.array([number.decimals for number in numbers[start:stop]], np.int64)
    constant_total = find_constant_total(parts, decimals)
    if constant_total is not None and total in (None, constant_total):
        return Composition(start, stop, constant_total)
    if total is None and not decimals.any():
        return Composition(start, stop, None)

    sums = np.nansum(parts, 1)
    min_total = np.quantile(sums, 0.99) / (1 + MAX_SUM_TOLERANCE)
    if total is None:
        total = next((standard for standard in STANDARD_TOTALS if standard >= min_total), 0)
    if min_total > total:
        raise PartitaError(
            f"The sums of --parts {text} range from {sums.min():g} to {sums.max():g} (row "
            f"{sums.argmax() + 1}). Give a total that bounds them, as FIRST..LAST=TOTAL."
        )
    return Composition(start, stop, total, remainder=True)


def _split_total(text: str) -> tuple[str, float | None]:
    """A suffix that is not a positive number belongs to the last column's name."""
    range_text, separator, total_text = text.rpartition("=")
    if separator and _TOTAL_PATTERN.fullmatch(total_text):
        return range_text, float(total_text)
    return text, None


def _parse_range(text: str, names: Sequence[str]) -> tuple[int, int]:
    if not names:
        raise PartitaError(f"--parts {text} does not apply, as the table has no numeric columns.")
    # A name may contain dots, so try every index at which the text could split.
    for index in range(len(text)):
        first, separator, last = text[:index], text[index : index + 2], text[index + 2 :]
        if separator == ".." and first in names and last in names[names.index(first) + 1 :]:
            return names.index(first), names.index(last) + 1
    raise PartitaError(
        f"--parts must be FIRST..LAST, two numeric columns in the table's order; got {text}. "
        f"The numeric columns run from {names[0]!r} to {names[-1]!r}."
    )
