"""Sequential trees: the CART method of synthpop (Nowok, Raab and Dibben, 2016), on scikit-learn."""

import numpy as np
import pandas as pd
from pandas.api.types import is_bool_dtype, is_datetime64_any_dtype, is_numeric_dtype
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

# synthpop's default `minbucket`.
MIN_LEAF_ROW_COUNT = 5


def is_categorical(column: pd.Series) -> bool:
    return is_bool_dtype(column) or not (
        is_numeric_dtype(column) or is_datetime64_any_dtype(column)
    )


def encode_column(column: pd.Series) -> np.ndarray:
    """Return category indices, or offsets from the minimum. A missing cell is negative."""
    if is_categorical(column):
        return pd.factorize(column, sort=True)[0]
    # Trees compute in float32, which would round seconds since 1970 to multiples of 128.
    offsets = column - column.min()
    if is_datetime64_any_dtype(column):
        offsets = offsets.dt.total_seconds()
    return offsets.fillna(-1 - offsets.fillna(0).max()).to_numpy(float)


class ColumnTree:
    """A tree that predicts one column, and the training rows in each of its leaves."""

    def __init__(self, predictors: np.ndarray, column: pd.Series) -> None:
        tree_class = DecisionTreeClassifier if is_categorical(column) else DecisionTreeRegressor
        self._tree = tree_class(min_samples_leaf=MIN_LEAF_ROW_COUNT, random_state=0)
        leaves = self._tree.fit(predictors, encode_column(column)).apply(predictors)
        self._rows_by_leaf = np.argsort(leaves, kind="stable")
        self._leaf_sizes = np.bincount(leaves)
        self._leaf_offsets = self._leaf_sizes.cumsum() - self._leaf_sizes

    def sample_indices(self, predictors: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        """For each row of `predictors`, return the index of a random training row in its leaf."""
        leaves = self._tree.apply(predictors)
        offsets = self._leaf_offsets[leaves] + generator.integers(self._leaf_sizes[leaves])
        return self._rows_by_leaf[offsets]


class SequentialTrees:
    """A tree for each column given the earlier ones. Every sampled cell is a training cell.

    Unlike synthpop, scikit-learn splits a categorical predictor by its index, not by subsets.
    """

    def __init__(self, table: pd.DataFrame) -> None:
        self._table = table
        columns = [column for _, column in table.items()]
        # Predictor 0 is constant, so the first tree has one leaf: the marginal distribution.
        self._predictors = np.column_stack(
            [np.zeros(len(table)), *map(encode_column, columns)]
        ).astype(np.float32)
        self._trees = [
            ColumnTree(self._predictors[:, :index], column)
            for index, column in enumerate(columns, start=1)
        ]

    def sample(self, row_count: int, seed: int) -> pd.DataFrame:
        generator = np.random.default_rng(seed)
        predictors = np.zeros((row_count, self._predictors.shape[1]), np.float32)
        columns = {}
        for index, (name, tree) in enumerate(zip(self._table, self._trees, strict=True), start=1):
            row_indices = tree.sample_indices(predictors[:, :index], generator)
            predictors[:, index] = self._predictors[row_indices, index]
            columns[name] = self._table[name].array.take(row_indices)
        return pd.DataFrame(columns)
