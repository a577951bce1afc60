"""Utility: how well a model that is trained on synthetic rows predicts a column of real rows."""

import difflib

import numpy as np
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.metrics import r2_score, roc_auc_score

from partita.data.columns.base import FloatArray
from partita.data.tables.schema import Schema
from partita.errors import PartitaError
from partita.evaluation.base import Scores
from partita.evaluation.table_comparison import Comparison
from partita.evaluation.table_features import extract_tree_features, rank_by_frequency

# Each class costs one model for each candidate.
_MAX_CLASS_COUNT = 10


def get_target_index(target: str, schema: Schema) -> int:
    """Return the index of the column `target` in the matrix of `schema`."""
    names = schema.modeled_names
    if target not in names:
        nearest = difflib.get_close_matches(target, names, cutoff=0)
        raise PartitaError(
            f"`target` must be a column that is scored, such as {nearest}; got {target!r}."
        )
    return names.index(target)


def compute_utility_scores(matrices: Comparison, schema: Schema, target_index: int) -> Scores:
    """Train boosted trees on each candidate of `matrices`, and test them on the real rows.

    A category, or a number with two values, is scored by the mean one-versus-rest AUC of its most
    frequent classes, and any other number by R². Rows whose target is missing are omitted.
    """
    matrices = matrices.apply_function(lambda rows: rows[~np.isnan(rows[:, target_index])])
    targets = matrices.select_columns(target_index)
    classes, _ = rank_by_frequency(targets.real)
    if len(classes) < 2:
        raise PartitaError(
            f"`target` must have at least 2 distinct values in the real test rows; "
            f"{schema.modeled_names[target_index]!r} has {len(classes)}."
        )
    # Masking the target also removes it from the derived features, such as a gap between dates.
    is_target = np.arange(matrices.real.shape[1]) == target_index
    masked = matrices.apply_function(lambda rows: np.where(is_target, np.nan, rows))
    features = extract_tree_features(masked, schema)
    test_features, *candidate_features = features.matrices

    def predict_target(train_features: FloatArray, train_targets: np.ndarray) -> FloatArray:
        if not len(train_targets):
            return np.zeros(len(test_features))
        model = HistGradientBoostingRegressor(**features.get_tree_options(len(train_targets)))
        return np.asarray(model.fit(train_features, train_targets).predict(test_features))

    is_regression = target_index < len(schema.numbers) and len(classes) > 2
    scored_classes = classes[: 1 if len(classes) == 2 else _MAX_CLASS_COUNT]

    def score_candidate(train_features: FloatArray, train_targets: FloatArray) -> float:
        if is_regression:
            return float(r2_score(targets.real, predict_target(train_features, train_targets)))
        # Unlike a classifier, regression on an indicator accepts a candidate that lacks the class.
        aucs = [
            roc_auc_score(
                targets.real == code, predict_target(train_features, train_targets == code)
            )
            for code in scored_classes
        ]
        return float(np.mean(aucs))

    utility, real_utility = map(
        score_candidate, candidate_features, targets.candidates, strict=True
    )
    metric = "r2" if is_regression else "auc"
    return {"utility": utility, "real_utility": real_utility, "utility_metric": metric}
