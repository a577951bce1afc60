"""Inference of a column's `NumberFormat` from some of its cells."""

import re
from collections import Counter
from collections.abc import Collection
from functools import cached_property

from partita.data.formats.number_format import (
    DIGITS_PATTERNS,
    EXPONENT,
    NUMBER,
    Affixes,
    Notation,
    NumberFormat,
    strip_signs,
)
from partita.errors import PartitaError
from partita.settings import DecimalMark

# These search many cells, one on each line, which is much faster than a search for each cell.
_DIGITS_LINES = {mark: re.compile(rf"(?:{digits}\n)*+") for mark, digits in DIGITS_PATTERNS.items()}
_PLAIN_LINES = re.compile(rf"(?:-?\d++(?:[.,]\d++)?{EXPONENT}\n)*+")
_ZERO_PADDED_LINE = re.compile(r"\n(0\d+)(?=\n)")  # a literal prefix is faster than `^`
_ANSWER_LIST = re.compile(r"(0|[1-9]\d?)(([,;|] ?| )[1-9]\d?)*")
# A multi-select question has few options, unlike the integer parts of most measurements.
_MAX_ANSWER_CODE = 30
# A column such as "3G", "4G" and "5G" holds labels, not measurements.
_MAX_LABEL_COUNT = 12


class NumberSample:
    """What some `cells` of a column, stripped and not missing, show about its numbers.

    Attributes:
        number_count: The number of cells that resemble a number with the most frequent unit.
        decimal_marks: The marks with which every cell is such a number: none, one or both.
    """

    def __init__(self, cells: list[str]) -> None:
        self.cells = cells
        lines = "\n".join([*cells, ""])
        self._affix_counts: Counter[Affixes] = Counter()
        self._unit = ("", "")
        is_plain = True
        if all(cells) and lines.replace("\n", "", len(cells)).isdecimal():
            self._digits = lines
        elif _PLAIN_LINES.fullmatch(lines):
            self._digits = ("\n" + lines).replace("\n-", "\n")[1:]
        else:
            is_plain = False
            matches = [match for match in map(NUMBER.fullmatch, cells) if match]
            units = [strip_signs((match[1], match[3])) for match in matches]
            self._unit = Counter(units).most_common(1)[0][0] if units else self._unit
            matches = [
                match for match, unit in zip(matches, units, strict=True) if unit == self._unit
            ]
            self._affix_counts.update((match[1], match[3]) for match in matches)
            self._digits = "".join(f"{match[2]}\n" for match in matches)
        self.number_count = self._digits.count("\n")
        self.decimal_marks = {
            mark
            for mark, other_mark in ((".", ","), (",", "."))
            if self.number_count == len(cells)
            and (
                (is_plain and other_mark not in lines)
                or _DIGITS_LINES[mark].fullmatch(self._digits)
            )
        }

    @cached_property
    def _zero_padded_lines(self) -> list[str]:
        return _ZERO_PADDED_LINE.findall("\n" + self._digits)

    @property
    def has_codes(self) -> bool:
        """Whether some cell has a leading zero, and none has a fraction."""
        return not self.has_marks and bool(self._zero_padded_lines)

    @property
    def has_marks(self) -> bool:
        return "." in self._digits or "," in self._digits

    @property
    def has_labels(self) -> bool:
        """Whether a few values repeat, and end with letters that need not be a unit."""
        return self._unit[1][-1:].isalpha() and has_few_values(self.cells)

    def has_answer_lists(self, is_sorted: bool) -> bool:
        """Whether the cells may be multi-select answers, such as `1,3`, in any order or sorted."""
        if "".join(self.cells).isdecimal() or not all(map(_ANSWER_LIST.fullmatch, self.cells)):
            return False
        answers = [list(map(int, re.findall(r"\d+", cell))) for cell in self.cells]
        return max(map(len, answers), default=0) > 1 and all(
            max(codes) <= _MAX_ANSWER_CODE
            and (codes if is_sorted else sorted(codes)) == sorted(set(codes))
            for codes in answers
        )

    def select_decimal_mark(
        self, name: object, default_marks: Collection[str], is_point_usual: bool = True
    ) -> DecimalMark:
        """Return the mark that the cells allow, or raise if they are ambiguous.

        Args:
            name: The column's name, for the error message.
            default_marks: The mark that the user gave, or else those of the file's other columns.
            is_point_usual: Whether `1.250` is a fraction where nothing suggests otherwise.
        """
        if len(self.decimal_marks) == 1:
            return "," if "," in self.decimal_marks else "."
        if not self.decimal_marks:
            point_count, comma_count = (
                len(re.findall(f"(?m)^{DIGITS_PATTERNS[mark]}$", self._digits)) for mark in ".,"
            )
            if point_count != comma_count:
                return "." if point_count > comma_count else ","
        if len(default_marks) == 1:
            return "," if "," in default_marks else "."
        if not self.has_marks or not self.decimal_marks or self._unit[0] in ("$", "£"):
            return "."
        # A writer of fractions gives `950.000` beside `1.250`, and rarely has only 3 decimals or 0.
        has_hundreds = re.search(r"(?m)^\d{3}$", self._digits)
        has_padding = re.search(r"(?m)\.\d\d0$", self._digits)
        suggests_thousands = has_hundreds or (
            has_padding and re.search(r"(?m)^[1-9]\d*$", self._digits)
        )
        if is_point_usual and not (default_marks or suggests_thousands or "," in self._digits):
            return "."
        cell = next(cell for cell in self.cells if "." in cell or "," in cell)
        raise PartitaError(
            f"`decimal` is required, as the mark in {cell!r} in column {name!r} may separate "
            f"thousands or decimals. Pass --set decimal=point or --set decimal=comma."
        )

    def infer_format(self, decimal_mark: DecimalMark) -> NumberFormat:
        digits = self._digits
        affixes = [pair for pair, _ in self._affix_counts.most_common()]
        negatives = [pair for pair in affixes if re.search("[-−(]", "".join(pair))]
        positive = next((pair for pair in affixes if pair not in negatives), self._unit)
        exponent_count = digits.lower().count("e")
        notation: Notation = "positional"
        if exponent_count:
            notation = "scientific" if exponent_count == self.number_count else "mixed"
        has_only_fractions = 0 < digits.count(decimal_mark) == self.number_count
        separator = re.search(rf"[^-+eE\d\n{decimal_mark}]", digits)
        return NumberFormat(
            decimal_mark,
            separator[0] if separator else "",
            positive,
            negatives[0] if negatives else ("-" + positive[0].replace("+", ""), positive[1]),
            notation,
            "E" if "E" in digits else "e",
            min_digits=min(map(len, self._zero_padded_lines), default=0),
            min_decimals=_count_padded_decimals(digits, decimal_mark) if has_only_fractions else 0,
        )


def has_few_values(cells: list[str]) -> bool:
    """Whether `cells` repeat so few values that they may be labels."""
    return len(set(cells)) <= min(_MAX_LABEL_COUNT, len(cells) / 2)


def _count_padded_decimals(digits: str, decimal_mark: DecimalMark) -> int:
    """Without a trailing zero, the lines of `digits` show only that every number has a fraction."""
    fractions = re.findall(rf"[{decimal_mark}](\d*)", digits)
    length = min(map(len, fractions))
    has_trailing_zero = "0\n" in "\n".join([*fractions, ""])
    return length if has_trailing_zero else min(length, 1)
