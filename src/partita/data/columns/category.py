"""Categorical columns, and the matching of a cell to a category."""

import unicodedata
from collections.abc import Sequence
from numbers import Real
from typing import Any, Self

import msgspec
import numpy as np
import pandas as pd

from partita.data.columns.base import (
    CellValue,
    FloatArray,
    ModeledColumn,
    RawColumn,
    cast_cells,
    to_column_name,
)
from partita.data.privacy import MIN_SUBJECT_COUNT
from partita.errors import PartitaError
from partita.settings import Settings

# No model stores a value that is in fewer rows, whatever subjects they belong to.
MIN_VALUE_COUNT = MIN_SUBJECT_COUNT

# A category with more values needs a token, as one-hot features would outnumber the rest.
MAX_ONE_HOT_COUNT = 200

_MAX_TOKEN_COUNT = 20_000

# More ordered categories than this may be sorted names, of which rare ones must not be stored.
_MAX_SCALE_LENGTH = 20


class Category(ModeledColumn, frozen=True, tag="category"):
    """A cell parses to its index in `choices`, or to −1 if it is not among them.

    Attributes:
        scale: The categories of an ordered dtype, which declares them whether or not they occur.
        has_intervals: Whether `choices` are the text of numeric intervals.
    """

    summary_title = "categories"

    choices: list[CellValue] = msgspec.field(name="levels")
    scale: list[CellValue] | None = None
    has_intervals: bool = False

    @classmethod
    def get_requested_names(cls, settings: Settings) -> Sequence[str]:
        return settings.categories

    @classmethod
    def infer(cls, raw: RawColumn) -> Self | None:
        """A column is categorical if most of its cells have a frequent value."""
        counts = raw.cells.value_counts()
        frequent_counts = counts[counts >= MIN_VALUE_COUNT]
        if 2 * frequent_counts.sum() <= counts.sum() or len(frequent_counts) > _get_max_count(raw):
            return None
        return cls._from_values(raw.cells, frequent_counts.index)

    @classmethod
    def fit(cls, raw: RawColumn) -> Self:
        counts = raw.cells.value_counts()
        frequent_values = counts[counts >= MIN_VALUE_COUNT].index
        if not 1 <= len(frequent_values) <= (max_count := _get_max_count(raw)):
            raise PartitaError(
                f"A column in `categories` must have 1 to {max_count:,} values that occur "
                f"in at least {MIN_VALUE_COUNT} rows; {raw.name!r} has {len(frequent_values)}. "
                f"Merge its values, or omit --category."
            )
        return cls._from_values(raw.cells, frequent_values)

    @classmethod
    def _from_values(cls, cells: pd.Series, values: pd.Index) -> Self:
        choices = [to_cell_value(value) for value in values.tolist()]
        dtype = cells.dtype
        if isinstance(dtype, pd.CategoricalDtype):
            order = [str(value) for value in dtype.categories]
            choices.sort(key=lambda choice: order.index(str(choice)))
        else:
            choices.sort(key=str)
        has_intervals = any(isinstance(getattr(value, "left", None), Real) for value in values)
        name = to_column_name(cells.name)
        return cls(name, str(dtype), choices, _get_ordered_scale(dtype), has_intervals)

    @classmethod
    def from_labels(cls, labels: pd.Series) -> Self:
        """Describe a label column, which may have any number of frequent values."""
        counts = labels.value_counts()
        return cls._from_values(labels, counts.index[counts >= MIN_VALUE_COUNT])

    def describe(self) -> str:
        return f"{self.name} ({len(self.choices)})"

    def parse_cells(self, cells: pd.Series) -> FloatArray:
        exact = {to_canonical_text(choice): index for index, choice in enumerate(self.choices)}
        normalized = {_normalize_spelling(text): index for text, index in exact.items()}
        codes, unique_cells = pd.factorize(cells)
        indices = [
            exact.get(to_canonical_text(cell), normalized.get(_normalize_spelling(cell), -1))
            for cell in unique_cells
        ]
        return np.array([*indices, np.nan])[codes]  # a missing cell has the code −1

    def format_cells(self, values: FloatArray) -> Any:
        codes = np.nan_to_num(values, nan=-1).astype(int)
        if self.dtype == "str":  # converting the choices is faster than converting every cell
            return pd.Series(self.choices, dtype="str").array.take(codes, allow_fill=True)
        cells = np.array([*self.choices, None], object)[codes]
        if self.dtype != "category":
            return cast_cells(cells, self.dtype)
        categories = pd.Index(self.scale or self.choices)
        categorical = pd.Categorical(cells, categories, ordered=self.scale is not None)
        if self.has_intervals:
            return categorical.rename_categories(lambda text: _parse_interval(str(text)))
        return categorical

    def convert_cells(self, cells: pd.Series) -> Any:
        """Convert `cells` to `dtype`, and keep those that are not among `choices`."""
        choices = set(map(to_canonical_text, self.choices))
        others = [
            cell for cell in cells.dropna().unique() if to_canonical_text(cell) not in choices
        ]
        scale = self.scale if set(others) <= set(self.scale or ()) else None
        extended = msgspec.structs.replace(self, choices=[*self.choices, *others], scale=scale)
        return extended.format_cells(extended.parse_cells(cells))

    def validate_fixed_cell(self, cell: CellValue, value: float) -> None:
        if np.isnan(value) or value < 0:
            allowed = self.choices[:MAX_ONE_HOT_COUNT]
            raise PartitaError(f"`fix` for {self.name!r} must be one of {allowed}; got {cell!r}.")


def _get_max_count(raw: RawColumn) -> int:
    return _MAX_TOKEN_COUNT if raw.settings.allows_tokens else MAX_ONE_HOT_COUNT


def _get_ordered_scale(dtype: object) -> list[CellValue] | None:
    """Return the categories of an ordered dtype, or [] if they are too many to be a scale."""
    if not isinstance(dtype, pd.CategoricalDtype) or not dtype.ordered:
        return None
    categories = dtype.categories.tolist()
    return list(map(to_cell_value, categories)) if len(categories) <= _MAX_SCALE_LENGTH else []


def _parse_interval(text: str) -> pd.Interval[Any]:
    """Invert `str` for the numeric intervals that `pd.cut` makes."""
    left, right = pd.to_numeric(text[1:-1].split(", "))
    closed: Any = {"(]": "right", "[)": "left", "[]": "both", "()": "neither"}[text[0] + text[-1]]
    return pd.Interval(left, right, closed)


def to_cell_value(value: object) -> CellValue:
    """Return `value` if JSON can store it, and otherwise its text."""
    return value if isinstance(value, int | float | str) else str(value)


def to_canonical_text(value: object) -> str:
    """Return the same text for 2, 2.0 and "2", as a file may contain any of them."""
    return str(value).removesuffix(".0")


def correct_rare_spellings(labels: pd.Series) -> pd.Series:
    """Replace each rare spelling of a label with the most frequent one.

    Frequent spellings are kept, as "Aa" and "aa" may be different classes.
    """
    counts = labels.value_counts()
    most_frequent = {_normalize_spelling(label): label for label in counts.index[::-1]}
    rare_labels = counts.index[counts < MIN_VALUE_COUNT]
    corrections = {label: most_frequent[_normalize_spelling(label)] for label in rare_labels}
    if all(label == corrected for label, corrected in corrections.items()):
        return labels
    return labels.astype(object).map(lambda label: corrections.get(label, label))


def unify_cell_types(cells: pd.Series) -> pd.Series:
    """Replace text by the number, boolean or date that it spells, if `cells` has that value too.

    A concatenation of a text file and a typed one would otherwise have both "1" and 1.
    """
    values = cells.dropna().unique()
    typed = {
        _normalize_spelling(value).removesuffix(" 00:00:00"): value
        for value in values
        if not isinstance(value, str)
    }
    texts = (value for value in values if typed and isinstance(value, str))
    matches = {text: typed[key] for text in texts if (key := _normalize_spelling(text)) in typed}
    if not matches:
        return cells
    # An inferred dtype would be float where cells are missing, which rounds long integers.
    return pd.Series([matches.get(cell, cell) for cell in cells], cells.index, object)


def _normalize_spelling(value: object) -> str:
    """Return the same text for "Clay", "clay" and "clay.", in any Unicode normal form."""
    return unicodedata.normalize("NFKC", to_canonical_text(value)).casefold().rstrip(".")
