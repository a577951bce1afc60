"""The subjects of a table: the people, or other units, that its rows are about."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from partita.data.columns.base import ColumnName, FloatArray, IntArray, NumericColumn
from partita.data.columns.number import Number
from partita.data.columns.registry import Column
from partita.data.columns.type_inference import format_unknown_column_error
from partita.data.tables.schema import Schema
from partita.errors import PartitaError
from partita.settings import Settings

_NO_SUBJECT = "none"
_PERSON_PATTERN = re.compile(
    r"(?i)subject|patient|participant|person|respondent|customer|client|user|member|employee"
    r"|student|donor|mrn|ssn|e-?mail|phone|name"
)
# With fewer values a column is a category, such as a site, unless its name suggests people.
_MIN_SUBJECT_COUNT = 20
# Or unless it determines several columns, and has this many values of at most this many rows.
_MIN_COHORT_SIZE = 5
_MAX_VISIT_COUNT = 100
_MIN_REPEAT_COUNT = 10
_MAX_CANDIDATE_COUNT = 200
_MAX_PAIR_COUNT = 1000
# A determined column agrees in this fraction of the pairs of rows that have the same subject.
_MIN_AGREEMENT = 0.95
_MIN_MONOTONE_CORRELATION = 0.99
# It is near-unique if it has this fraction of the subject column's effective number of values.
_MIN_DIVERSITY_RATIO = 0.7
# With more rows for each value, one determined column is an alias, as a code's description is.
_MAX_UNDECIDED_ROW_COUNT = 30
# Equal rows are duplicates if chance would give fewer than this many, and they are not common.
_MAX_EXPECTED_COPY_COUNT = 0.01
_MAX_COPY_COUNT = 20


class Subjects(NamedTuple):
    """Indices from 0 for `N` rows.

    Attributes:
        indices: Each row's subject, (N,).
        duplicates: Equal for the copies of one row, (N,), which training uses once.
        column_name: The column that identifies the subject, if there is one.
        id_names: That column, unless it stays a modelled one.
        notes: Messages for the user.
    """

    indices: IntArray
    duplicates: IntArray
    column_name: ColumnName | None
    id_names: set[ColumnName]
    notes: list[str]


def detect_subjects(
    table: pd.DataFrame, schema: Schema, matrix: FloatArray, settings: Settings
) -> Subjects:
    """Group the rows of `table`, whose matrix is `matrix`, by subject and by duplication."""
    columns = {str(column.name): column for column in schema.columns}
    copies, is_measured = _group_copies(schema, matrix)
    name: ColumnName | None
    if settings.subject in columns:
        name = columns[settings.subject].name
    elif settings.subject is None:
        first_rows = np.unique(copies, return_index=True)[1]
        name = _detect_subject_column(table, first_rows, schema, matrix, settings)
    elif settings.subject == _NO_SUBJECT:
        name = None
    else:
        raise PartitaError(f"`subject`: {format_unknown_column_error(settings.subject, table)}")

    if name is None:
        copy_count = len(matrix) - 1 - copies.max()
        notes = [f"duplicate rows, which count once: {copy_count:,}"] if copy_count else []
        return Subjects(copies, _separate_rows(copies, ~is_measured), None, set(), notes)
    indices = factorize_cells(get_cells(table, name))
    note = f"{indices.max() + 1:,} subjects, identified by {name}"
    if settings.subject is None:
        note += f" (if that is wrong, give --subject COLUMN or --subject {_NO_SUBJECT})"
    is_id = settings.subject is not None or _is_label(columns[str(name)])
    return Subjects(indices, np.arange(len(matrix)), name, {name} if is_id else set(), [note])


def get_cells(table: pd.DataFrame, name: ColumnName | None) -> pd.Series:
    """Return the column `name` of `table`, matched as text, or missing cells if there is none."""
    names = list(map(str, table.columns))
    if name is None or str(name) not in names:
        return pd.Series(np.nan, table.index)
    return table.iloc[:, names.index(str(name))]


def _is_label(column: Column) -> bool:
    """Whether the cells could be names or serial numbers, unlike dates and measurements."""
    return not isinstance(column, NumericColumn) or (type(column) is Number and not column.decimals)


def _detect_subject_column(
    table: pd.DataFrame, rows: IntArray, schema: Schema, matrix: FloatArray, settings: Settings
) -> ColumnName | None:
    """A subject column is a repeated ID, or determines other columns that are near-unique."""
    parts = {schema.numbers[index].name for index in schema.part_indices}
    columns = [column for column in schema.columns if column.name not in parts]
    columns = columns[:_MAX_CANDIDATE_COUNT]
    codes = [factorize_cells(get_cells(table, column.name).iloc[rows]) for column in columns]
    diversities = np.array([len(c) ** 2 / np.square(np.bincount(c)).sum() for c in codes])

    ranks = {}
    for column, indices, diversity in zip(columns, codes, diversities, strict=True):
        subject_count = int(indices.max()) + 1
        is_id = column.name in schema.id_names
        is_person = is_id and bool(_PERSON_PATTERN.search(str(column.name)))
        if str(column.name) in (*settings.categories, *settings.numbers):
            continue
        if len(rows) - subject_count < (1 if is_person else _MIN_REPEAT_COUNT):
            continue
        value_count = min(subject_count, 2 * diversity)
        is_numerous = is_person or value_count >= _MIN_SUBJECT_COUNT
        is_cohort = value_count >= _MIN_COHORT_SIZE and len(rows) <= _MAX_VISIT_COUNT * value_count
        if not is_numerous and not is_cohort:
            continue
        first_rows, second_rows = _pair_rows(indices)
        agreements = np.array([np.mean(c[first_rows] == c[second_rows]) for c in codes])
        is_near_unique = diversities >= _MIN_DIVERSITY_RATIO * diversity
        determined = np.flatnonzero(is_near_unique & (agreements >= _MIN_AGREEMENT))
        names = [columns[index].name for index in determined if columns[index] is not column]
        determined_count = sum(not _are_monotone(schema, matrix, column.name, n) for n in names)
        is_undecided = (
            determined_count
            and not isinstance(column, NumericColumn)
            and len(rows) <= _MAX_UNDECIDED_ROW_COUNT * subject_count
        )
        if determined_count > 1 or (is_numerous and (is_id or is_undecided)):
            ranks[column.name] = (
                is_person,
                determined_count,
                is_id,
                _is_label(column),
                -subject_count,
            )
    return max(ranks, key=ranks.__getitem__, default=None)


def _are_monotone(schema: Schema, matrix: FloatArray, *names: ColumnName) -> bool:
    """Whether two columns are numbers in the same or reverse order, as age and birth year are."""
    indices = [index for index, number in enumerate(schema.numbers) if number.name in names]
    if len(indices) < 2:
        return False
    correlations = pd.DataFrame(matrix[:_MAX_PAIR_COUNT, indices]).corr("spearman").to_numpy()
    return bool(abs(correlations[0, 1]) > _MIN_MONOTONE_CORRELATION)


def factorize_cells(cells: pd.Series) -> IntArray:
    """Return an index for each distinct value, and another for each missing cell."""
    codes = pd.factorize(cells)[0]
    return _separate_rows(codes, codes < 0)


def _separate_rows(groups: IntArray, is_separate: np.ndarray) -> IntArray:
    """Give each row where `is_separate` is true a group of its own."""
    return pd.factorize(np.where(is_separate, -1 - np.arange(len(groups)), groups))[0]


def _pair_rows(indices: IntArray) -> tuple[IntArray, IntArray]:
    """Return the rows of some pairs that have the same index."""
    order = indices.argsort(kind="stable")
    starts = np.flatnonzero(np.diff(indices[order]) == 0)
    starts = starts[:: 1 + len(starts) // _MAX_PAIR_COUNT]
    return order[starts], order[starts + 1]


def _group_copies(schema: Schema, matrix: FloatArray) -> tuple[IntArray, np.ndarray]:
    """Group equal rows, except where chance explains them, as it does with few categories.

    Returns:
        Each row's group, (N,), and whether no other group has one of its numbers, (N,).
    """
    hashes = pd.util.hash_pandas_object(pd.DataFrame(matrix, copy=False), index=False)
    groups = pd.factorize(hashes)[0]
    _, first_rows, sizes = np.unique(groups, return_index=True, return_counts=True)
    is_measured = np.zeros(len(first_rows), bool)
    if sizes.max() == 1:
        return groups, is_measured
    expected_counts = np.full(len(first_rows), float(len(first_rows)))
    for index, cells in enumerate(matrix[first_rows].T):
        codes = pd.factorize(cells, use_na_sentinel=False)[0]
        other_counts = np.bincount(codes)[codes] - 1
        if index < len(schema.numbers):
            number = schema.numbers[index]
            is_measured |= other_counts == 0
            floor = 1 / (1 + (number.high - number.low) * 10.0**number.decimals)
            expected_counts *= np.maximum(other_counts / len(cells), floor)
        else:  # a value in one distinct row only, such as a town, says nothing about duplication
            expected_counts *= np.where(other_counts, other_counts / len(cells), 1)
    is_duplicated = (expected_counts < _MAX_EXPECTED_COPY_COUNT) & (sizes <= _MAX_COPY_COUNT)
    return _separate_rows(groups, ~is_duplicated[groups]), is_measured[groups]
