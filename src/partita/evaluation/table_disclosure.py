"""What synthetic rows disclose about the training rows. docs/tables.md defines each score."""

import numpy as np
from sklearn.neighbors import NearestNeighbors

from partita.data.columns.base import FloatArray
from partita.data.tables.schema import Schema
from partita.evaluation import disclosure
from partita.evaluation.base import Scores
from partita.evaluation.table_features import extract_columns

_MAX_QUERY_COUNT = 4000
_MAX_INFERRED_COLUMN_COUNT = 20
# An inferred number is correct within this fraction of the real rows, by rank.
_RANK_TOLERANCE = 0.025


def compute_disclosure_scores(
    real: FloatArray, synthetic: FloatArray, train: FloatArray, schema: Schema
) -> Scores:
    """Score matrices of `schema`, each (Nᵢ, D). Distances are between the ranks of cells."""
    scores = disclosure.compute_replication_scores(*map(hash_rows, (real, synthetic, train)))
    synthetic = disclosure.subsample_rows(synthetic, disclosure.MAX_REFERENCE_COUNT)
    matrices, columns = extract_columns([real, synthetic, train], schema)
    sorted_columns = np.sort(np.vstack([matrices[0], matrices[2]]).T)
    real, synthetic, train = (_compute_ranks(matrix, sorted_columns) for matrix in matrices)

    scores |= _compute_copying_scores(real, synthetic[:_MAX_QUERY_COUNT], train)
    scores |= disclosure.compute_membership_scores(real, synthetic, train, _compute_distances)
    if len(columns) > 1:
        is_category = (len(schema.numbers) <= columns) & (columns < len(schema.modeled_columns))
        tolerances = np.where(is_category, 0, 2 * _RANK_TOLERANCE * (len(real) + len(train)))
        scores["attribute_inference"] = _infer_attributes(train, synthetic, tolerances)
        scores["attribute_inference_baseline"] = _infer_attributes(real, synthetic, tolerances)
    return scores


def hash_rows(matrix: FloatArray) -> np.ndarray:
    """Return a 64-bit hash of each row, (N,), after giving NaN and zero one bit pattern each."""
    rows = np.ascontiguousarray(np.where(np.isnan(matrix), np.inf, matrix + 0.0))
    return np.array([hash(row.tobytes()) for row in rows])


def _compute_ranks(matrix: FloatArray, sorted_columns: FloatArray) -> FloatArray:
    """Return twice the mid-rank of each cell. As integers, these give exactly tied distances."""
    ranks = [
        reference.searchsorted(column, "left") + reference.searchsorted(column, "right")
        for reference, column in zip(sorted_columns, matrix.T, strict=True)
    ]
    return np.array(ranks, float).T


def _compute_copying_scores(real: FloatArray, synthetic: FloatArray, train: FloatArray) -> Scores:
    """Measure whether synthetic rows are nearer to `train` than to `real`.

        copying = (p − p₀)/(1 − p₀)

    `p` is the fraction of rows whose nearest neighbour is in `train`, and `p₀` its value by chance.
    """
    to_train = _compute_distances(synthetic, train)
    to_real = _compute_distances(synthetic, real)
    chance = len(train) / (len(train) + len(real))
    train_fraction = np.mean(to_train < to_real) + chance * np.mean(to_train == to_real)
    real_to_train = _compute_distances(disclosure.subsample_rows(real, _MAX_QUERY_COUNT), train)
    return {
        "copying": float((train_fraction - chance) / (1 - chance)),
        **disclosure.compute_near_copy_scores(to_train, real_to_train),
    }


def _infer_attributes(rows: FloatArray, synthetic: FloatArray, tolerances: FloatArray) -> float:
    """Return the fraction of cells of `rows` that the nearest synthetic row predicts.

    Each column in turn is hidden from the search. `tolerances`, (D,), is the error allowed in each.
    """
    columns = disclosure.subsample_rows(np.arange(rows.shape[1]), _MAX_INFERRED_COLUMN_COUNT)
    accuracies = []
    for column in columns:
        queries = disclosure.subsample_rows(rows, _MAX_QUERY_COUNT // len(columns), seed=column)
        index = _build_index(np.delete(synthetic, column, 1))
        nearest = index.kneighbors(np.delete(queries, column, 1), return_distance=False)[:, 0]
        errors = np.abs(synthetic[nearest, column] - queries[:, column])
        accuracies.append(np.mean(errors <= tolerances[column]))
    return float(np.mean(accuracies))


def _compute_distances(queries: FloatArray, references: FloatArray) -> FloatArray:
    return _build_index(references).kneighbors(queries)[0][:, 0]


def _build_index(references: FloatArray) -> NearestNeighbors:
    return NearestNeighbors(n_neighbors=1, algorithm="brute").fit(references)
