"""The evaluator of tables."""

from collections.abc import Iterator
from typing import ClassVar, Self

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from partita.data.columns.base import ColumnName, IntArray
from partita.data.tables.schema import Schema
from partita.data.tables.subjects import detect_subjects, factorize_cells, get_cells
from partita.errors import PartitaError
from partita.evaluation.base import EvaluatorOptions, Scores
from partita.evaluation.inputs import Inputs
from partita.evaluation.report import Section
from partita.evaluation.table_comparison import Comparison
from partita.evaluation.table_distances import compute_column_distances, compute_distance_scores
from partita.evaluation.table_figures import plot_tables
from partita.evaluation.table_metrics import compute_table_scores
from partita.evaluation.table_report import build_table_sections
from partita.evaluation.table_schema import resolve_schema
from partita.evaluation.table_utility import compute_utility_scores, get_target_index
from partita.evaluation.table_violations import ParsedTable, ViolationCounter
from partita.settings import Settings

_MIN_ROW_COUNT = 10
_BASELINE_SCORES = ("auc", "auc_error", "zeros")


class TableEvaluator:
    """The `Evaluator` of tables. Columns that `schema` does not model, such as IDs, are ignored."""

    content_types: ClassVar[tuple[type, ...]] = (pd.DataFrame,)

    def __init__(
        self,
        real: pd.DataFrame,
        train: pd.DataFrame | None,
        schema: Schema,
        settings: Settings,
        target: str | None,
    ) -> None:
        self._schema = schema
        self._target_index = None if target is None else get_target_index(target, schema)
        tables = [self._parse_table(real, "real")]
        if train is not None:
            tables.append(self._parse_table(train, "train"))
        self._real = tables[0].matrix
        self._train = None if train is None else tables[1].matrix

        self._subject_name: ColumnName | None = settings.subject
        if settings.subject is None:
            table = real if train is None else train
            detected = detect_subjects(table, schema, tables[-1].matrix, settings)
            self._subject_name = detected.column_name
        self._real_subject_cells = get_cells(real, self._subject_name)
        self._subjects = self._index_subjects(train)
        subjects = None if self._subject_name is None else self._subjects
        self._violation_counter = ViolationCounter(tables, schema, settings, subjects)
        self._constraints = self._violation_counter.constraints

    @classmethod
    def from_inputs(cls, inputs: Inputs, options: EvaluatorOptions) -> Self:
        """Use a model's schema, or else infer one from the training rows or the real ones."""
        real, train = inputs.real, inputs.train
        assert isinstance(real, pd.DataFrame)
        assert isinstance(train, pd.DataFrame | None)
        tables = [real] if train is None else [train, real]
        schema = resolve_schema(tables, inputs.synthetic, inputs.settings)
        return cls(real, train, schema, inputs.settings, options.target)

    def compute_scores(self, synthetic: pd.DataFrame) -> Scores:
        schema = self._schema
        table = self._parse_table(synthetic, "synthetic")
        self._synthetic = table.matrix
        subjects = self._index_subjects(synthetic)
        scores = compute_table_scores(
            self._real, table.matrix, self._train, schema, self._constraints, subjects
        )
        scores |= compute_distance_scores(self._real, table.matrix, schema)
        scores |= self._violation_counter.count_violations(table)
        if self._target_index is not None:
            matrices = self._build_comparison().subsample_rows()
            scores |= compute_utility_scores(matrices, schema, self._target_index)
        return scores

    def compute_baseline(self) -> Scores:
        real, _, baseline = self._build_comparison()
        subjects = self._subjects
        if self._train is None:
            subjects = subjects[self._shuffle_subjects()]
        scores = compute_table_scores(
            real, baseline, None, self._schema, self._constraints, subjects
        )
        return {name: scores[name] for name in _BASELINE_SCORES if name in scores}

    def plot_comparison(self) -> Figure:
        matrices = {"real": self._real, "synthetic": self._synthetic}
        real, synthetic = map(self._schema.compute_shares, matrices.values())
        worst_columns = list(compute_column_distances(real, synthetic, self._schema))
        return plot_tables(matrices, self._schema, worst_columns)

    def build_sections(self) -> Iterator[Section]:
        return build_table_sections(self._build_comparison(), self._schema)

    def _build_comparison(self) -> Comparison:
        """The baseline is the training rows, or else half of the real ones, split by subject."""
        if self._train is not None:
            return Comparison(self._real, self._synthetic, self._train)
        real, baseline = np.array_split(self._real[self._shuffle_subjects()], 2)
        return Comparison(real, self._synthetic, baseline)

    def _shuffle_subjects(self) -> IntArray:
        """Return the indices of the real rows, sorted by subject in a fixed random order."""
        ranks = np.random.default_rng(0).permutation(self._subjects.max() + 1).argsort()
        return ranks[self._subjects].argsort(kind="stable")

    def _index_subjects(self, other: pd.DataFrame | None) -> IntArray:
        """Return the subject index of each real row, and then of each row of `other`."""
        other_cells = None if other is None else get_cells(other, self._subject_name)
        return factorize_cells(pd.concat([self._real_subject_cells, other_cells]))

    def _parse_table(self, table: pd.DataFrame, parameter: str) -> ParsedTable:
        if missing_names := set(self._schema.modeled_names) - set(map(str, table.columns)):
            raise PartitaError(
                f"`{parameter}` must have every column that is scored; "
                f"got a table without {min(missing_names)!r}."
            )
        if len(table) < _MIN_ROW_COUNT:
            raise PartitaError(
                f"`{parameter}` must have at least {_MIN_ROW_COUNT} rows; got {len(table)}."
            )
        return ParsedTable.from_table(table, self._schema)
