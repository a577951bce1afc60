"""Metrics of tables, each given as an (N, D) matrix of one schema. docs/tables.md defines them."""

from collections.abc import Iterable, Sequence

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold, cross_val_score

from partita.data.columns.base import FloatArray, IntArray
from partita.data.tables.constraints.base import BaseConstraint
from partita.data.tables.schema import Schema
from partita.evaluation.base import Scores
from partita.evaluation.distances import Measurement
from partita.evaluation.table_disclosure import compute_disclosure_scores, hash_rows
from partita.evaluation.table_features import TreeFeatures, extract_tree_features

_MAX_ROW_COUNT = 4000
_FOLD_COUNT = 3
_REPEAT_COUNT = 2
# Copies get a caution if their fraction exceeds that of real duplicates by both of these.
_MIN_COPY_EXCESS = 0.01
_MIN_COPY_STANDARD_ERRORS = 3


def compute_table_scores(
    real: FloatArray,
    synthetic: FloatArray,
    train: FloatArray | None,
    schema: Schema,
    constraints: Sequence[BaseConstraint],
    subjects: IntArray,
) -> Scores:
    """Return every score that applies: disclosure needs `train`, and `zeros` a composition.

    `subjects` has the subject index of each row of `real` and then of `synthetic`.
    """
    features = extract_tree_features([real, synthetic], schema, constraints)
    auc = compute_detection_auc(features, subjects)
    scores: Scores = {"auc": auc.value, "auc_error": auc.error}
    if train is not None:
        scores |= compute_disclosure_scores(real, synthetic, train, schema)
    scores |= compute_exact_copy_scores(real, synthetic, train)
    if schema.compositions:
        parts = sorted(schema.part_indices)
        reference = real if train is None else train
        scores["zeros"] = float(
            np.mean(synthetic[:, parts] == 0) - np.mean(reference[:, parts] == 0)
        )
    return scores


def compute_detection_auc(features: TreeFeatures, subjects: IntArray | None = None) -> Measurement:
    """Cross-validate boosted trees on equal numbers of real and synthetic rows. 0.5 is chance.

    `subjects` has an index for each real and then each synthetic row. A subject's rows are in one
    fold, as the trees would otherwise recognise the subject.
    """
    real, synthetic = features.matrices
    matrix = np.vstack([real, synthetic])
    row_count = min(len(real), len(synthetic), _MAX_ROW_COUNT)
    is_synthetic = np.arange(2 * row_count) >= row_count
    generator = np.random.default_rng(0)
    classifier = HistGradientBoostingClassifier(**features.get_tree_options(row_count))
    aucs: list[float] = []
    for seed in range(_REPEAT_COUNT):
        rows = np.r_[
            generator.choice(len(real), row_count, replace=False),
            generator.choice(len(synthetic), row_count, replace=False) + len(real),
        ]
        folds = _split_folds(is_synthetic, rows if subjects is None else subjects[rows], seed)
        aucs.extend(
            cross_val_score(classifier, matrix[rows], is_synthetic, scoring="roc_auc", cv=folds)
        )
    # The repeats share their real rows, so only the folds of one count. Those share training rows,
    # for which Nadeau and Bengio (2003) add the ratio of test rows to training rows.
    variance = np.var(aucs, ddof=1) * (1 / _FOLD_COUNT + 1 / (_FOLD_COUNT - 1))
    return Measurement(float(np.mean(aucs)), float(np.sqrt(variance)))


def compute_exact_copy_scores(
    real: FloatArray, synthetic: FloatArray, train: FloatArray | None
) -> Scores:
    """Return the fractions of synthetic rows and of real rows that equal a (different) real row.

    The real rows include `train`. An excess of the first fraction adds a `caution`.
    """
    hashes = hash_rows(real)
    if train is not None:
        train_hashes = hash_rows(train)
        # If `real` is part of `train`, counting both would make each of its rows a duplicate.
        is_subset = np.isin(hashes, train_hashes).all()
        hashes = train_hashes if is_subset else np.r_[hashes, train_hashes]
    copies = float(np.isin(hash_rows(synthetic), hashes).mean())
    _, counts = np.unique(hashes, return_counts=True)
    duplicates = float(counts[counts > 1].sum() / len(hashes))
    scores: Scores = {"exact_copies": copies, "real_duplicates": duplicates}
    # Duplicates occur in pairs, which doubles their variance.
    variance = duplicates * (1 - duplicates) * (1 / len(synthetic) + 2 / len(hashes))
    if copies - duplicates > max(_MIN_COPY_EXCESS, _MIN_COPY_STANDARD_ERRORS * variance**0.5):
        scores["caution"] = (
            f"{copies:.0%} of the synthetic rows are copies of real rows, "
            f"so the other scores overstate their quality"
        )
    return scores


def _split_folds(
    is_synthetic: np.ndarray, subjects: IntArray, seed: int
) -> Iterable[tuple[IntArray, IntArray]]:
    """Return each fold's training and test rows: by subject, if both sets have enough of them."""
    subject_counts = [len(np.unique(subjects[rows])) for rows in (is_synthetic, ~is_synthetic)]
    if min(subject_counts) < _FOLD_COUNT or sum(subject_counts) == len(subjects):
        by_row = StratifiedKFold(_FOLD_COUNT, shuffle=True, random_state=seed)
        return by_row.split(subjects, is_synthetic)
    by_subject = StratifiedGroupKFold(_FOLD_COUNT, shuffle=True, random_state=seed)
    return by_subject.split(subjects, is_synthetic, subjects)
