"""What is inferred from a table without fitting: its schema, its subjects and its constraints."""

import numpy as np
import pandas as pd
from msgspec.structs import replace

from partita.data.classes import factorize_labels
from partita.data.columns.base import ColumnName, FloatArray
from partita.data.columns.category import Category
from partita.data.privacy import MIN_SUBJECT_COUNT, PrivacyPolicy
from partita.data.raw import RawData
from partita.data.tables import restriction
from partita.data.tables.constraints.collection import Constraints
from partita.data.tables.schema import Schema
from partita.data.tables.subjects import Subjects, detect_subjects
from partita.settings import Settings


class TableStructure:
    """What `inspect` reports of the table `raw`, and what a codec is fitted to.

    Attributes:
        schema: It still has the data's own ranges, so it must not be saved.
        matrix: The table's rows under `schema`, (N, D).
    """

    def __init__(self, raw: RawData, settings: Settings) -> None:
        assert isinstance(raw.content, pd.DataFrame)
        covariates = (*settings.covariates, *raw.input_format.metadata_columns)
        settings = replace(settings, covariates=covariates)
        self._table, self._settings = raw.content, settings
        schema, matrix, self.subjects = infer_schema_and_subjects(self._table, settings)
        self._policy = policy = PrivacyPolicy(self.subjects.indices)
        if censored := restriction.restrict_limits(schema, self._table, policy):
            schema = schema.replace_columns(censored)
            matrix = schema.parse_table(self._table)
        restriction.mask_sparse_columns(matrix, policy)
        self.schema, self.matrix = schema, matrix

        self.constraints, self._labeled_matrix = Constraints(), matrix
        if settings.allows_tokens:
            label, self._labeled_matrix = self._append_label(raw)
            detected = Constraints.detect(schema, self._labeled_matrix, settings, label)
            self.constraints = restriction.restrict_combinations(
                detected, self._labeled_matrix, policy
            )

    def describe_columns(self) -> list[str]:
        return [*self.schema.describe(), *self.constraints.describe(self.schema)]

    def describe_rows(self) -> list[str]:
        return [*self.subjects.notes, *self.schema.describe_matrix(self.matrix)]

    def _append_label(self, raw: RawData) -> tuple[Category | None, FloatArray]:
        """A class that is too small to be kept is a rare value of the label."""
        labels, classes = factorize_labels(raw)
        if not classes:
            return None, self.matrix
        min_count = max(self._settings.smallest_cluster, MIN_SUBJECT_COUNT)
        is_kept = self._policy.count_subjects(labels) >= min_count
        choices = [name for name, is_named in zip(classes, is_kept, strict=True) if is_named]
        codes = np.where(is_kept, is_kept.cumsum() - 1, -1)[labels]
        label = Category(self._settings.label or "class", "object", choices)
        return label, np.column_stack([self.matrix, codes])


def infer_schema_and_subjects(
    table: pd.DataFrame, settings: Settings
) -> tuple[Schema, FloatArray, Subjects]:
    """Like `Schema.infer`, with each column that identifies the subjects as an ID."""
    schema, matrix = Schema.infer(table, settings)
    subjects = detect_subjects(table, schema, matrix, settings)
    policy = PrivacyPolicy(subjects.indices)
    changes = restriction.restrict_categories(schema, matrix, policy, settings.categories)
    id_names = {name for name, category in changes.items() if category is None}
    id_names |= subjects.id_names.difference(schema.id_names)
    if changes or id_names:
        schema, _ = Schema.infer(table, _add_ids(settings, id_names))
        schema = schema.replace_columns(category for category in changes.values() if category)
        matrix = schema.parse_table(table)
    return schema, matrix, subjects


def _add_ids(settings: Settings, names: set[ColumnName]) -> Settings:
    texts = {str(name) for name in names}
    categories = tuple(name for name in settings.categories if name not in texts)
    return replace(settings, ids=(*settings.ids, *texts), categories=categories)
