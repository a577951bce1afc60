"""scikit-learn estimators for tables: a generator, an imputer and an oversampler."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags, _safe_indexing, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from partita.data.containers import detect_library
from partita.data.libraries import Library, convert_samples
from partita.errors import PartitaError
from partita.evaluation.scores import evaluate
from partita.runtime.arguments import Seed, convert_seed, convert_to_pandas, is_arrow_table
from partita.settings import ProcessName
from partita.training.fit import fit


@dataclass(kw_only=True, repr=False, eq=False)
class _TableEstimator(BaseEstimator):  # type: ignore[misc]
    """The parameters that every estimator has.

    Args:
        minutes, updates, process: As in `partita.fit`. With `updates`, a seed fixes the model.
        steps: As in `Model.sample`.
        settings: Any other keywords of `partita.fit`, such as `{"categories": ["site"]}`.
        random_state: An integer, or a NumPy or torch generator. By default every fit differs.

    Attributes:
        model_: The fitted `partita.Model`.
    """

    minutes: float | None = None
    updates: int | None = None
    process: ProcessName = "gaussian"
    steps: int | None = None
    settings: Mapping[str, Any] | None = None
    random_state: Seed | None = None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.sparse = True
        return tags

    def _fit_model(self, data: Any, labels: np.ndarray | None = None) -> None:
        settings = {"quiet": True, **(self.settings or {})}
        if reserved := sorted(settings.keys() & {"label", "seed", *self.get_params()}):
            raise PartitaError(
                f"`settings` must not contain {reserved}. Pass a label as `y`, a seed as "
                f"`random_state`, and the others as the estimator's own parameters."
            )
        table = self._validate_table(data, reset=True)
        self._columns = table.columns
        self._container = _get_container(data)
        self._seed = convert_seed(
            np.random.default_rng() if self.random_state is None else self.random_state
        )
        if self.minutes is not None or self.updates is not None:
            settings |= {"minutes": self.minutes, "updates": self.updates}
        self.model_ = fit(table, labels, process=self.process, seed=self._seed, **settings)

    def _validate_table(self, data: Any, reset: bool) -> pd.DataFrame:
        """Check the features as scikit-learn does. Only a table may have columns of any type."""
        if isinstance(data, pd.DataFrame) or is_arrow_table(data):
            validate_data(self, data, reset=reset, skip_check_array=True)
            table = data if isinstance(data, pd.DataFrame) else convert_to_pandas(data)
        else:
            array = validate_data(
                self,
                data,
                reset=reset,
                accept_sparse="csr",
                ensure_all_finite="allow-nan",
                ensure_min_samples=2 if reset else 1,
            )
            table = pd.DataFrame(array.toarray() if sparse.issparse(array) else array)
        return table if reset else table.set_axis(self._columns, axis=1)

    def _encode_classes(self, data: Any, y: ArrayLike) -> np.ndarray:
        """Set `classes_`, and return each row's index in it."""
        y = column_or_1d(y, warn=True)
        check_consistent_length(data, y)
        check_classification_targets(y)
        self.classes_, indices = np.unique(y, return_inverse=True)
        return indices


class PartitaGenerator(_TableEstimator):
    """Generates rows like those of `X`, and their classes if it is fitted with `y`."""

    def fit(self, X: Any, y: ArrayLike | None = None) -> Self:
        """Fit to the rows `X`, (N, D), and optionally their classes `y`, (N,)."""
        self._has_classes = y is not None
        self._fit_model(X, None if y is None else self._encode_classes(X, y))
        return self

    def sample(
        self, n_samples: int | Mapping[Any, int] = 1, random_state: Seed | None = None
    ) -> Any:
        """Return rows in the container of `X`; or, if `fit` had `y`, the rows and their classes.

        Args:
            n_samples: The number of rows, or a dict of one for each class.
            random_state: By default the fit's, so that every call returns the same rows.
        """
        check_is_fitted(self)
        seed = self._seed if random_state is None else random_state
        if self._has_classes and isinstance(n_samples, Mapping | pd.Series):
            names = self.classes_.tolist()  # the model knows only their indices
            if unknown := [name for name in dict(n_samples) if name not in names]:
                raise PartitaError(f"`n_samples` must name classes in {names}; got {unknown}.")
            n_samples = {names.index(name): count for name, count in n_samples.items()}
        result = self.model_.sample(
            n_samples, steps=self.steps, seed=seed, return_labels=self._has_classes
        )
        if not self._has_classes:
            return _restore_container(result, self._container)
        return _restore_container(result[0], self._container), self.classes_[result[1]]

    def score(self, X: Any, y: ArrayLike | None = None) -> float:
        """Return 0.5 less the AUC that separates the held-out `X` from samples: 0 is the best."""
        check_is_fitted(self)
        table = self._validate_table(X, reset=False)
        steps = self.model_.default_steps if self.steps is None else self.steps
        return 0.5 - evaluate(table, self.model_, steps=[steps], n=len(table))["auc"]


@dataclass(kw_only=True, repr=False, eq=False)
class PartitaImputer(OneToOneFeatureMixin, TransformerMixin, _TableEstimator):  # type: ignore[misc]
    """Fills missing cells, given the observed cells of their rows.

    Args:
        draws: Each cell is its mean or mode: of this many draws, if given. 1 keeps the variance.
        minutes, updates, process, steps, settings, random_state: As in `PartitaGenerator`.
    """

    draws: int | None = None

    def fit(self, X: Any, y: object = None) -> Self:
        """Fit to the rows `X`, (N, D), which may have missing cells. `y` is ignored."""
        self._fit_model(X)
        return self

    def transform(self, X: Any) -> Any:
        """Return `X` in its own container, with its missing cells filled."""
        check_is_fitted(self)
        table = self._validate_table(X, reset=False)
        estimate = self.model_.complete(
            table, draws=self.draws, estimate=True, steps=self.steps, seed=self._seed
        )
        completed = _restore_categories(pd.DataFrame(estimate), table)
        return _restore_container(completed, _get_container(X))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


@dataclass(kw_only=True, repr=False, eq=False)
class PartitaOversampler(_TableEstimator):
    """Appends generated rows of the smaller classes, as an imbalanced-learn sampler does.

    Args:
        sampling_strategy: The size to which classes grow: `auto` for that of the largest, a
            fraction of that, or a dict of a size for each class.
    """

    sampling_strategy: str | float | Mapping[Any, int] = "auto"

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags

    def fit(self, X: Any, y: ArrayLike) -> Self:
        """Fit to `X`, (N, D), and `y`, (N,). `sampling_strategy_` is the rows to add by class."""
        indices = self._encode_classes(X, y)
        self.sampling_strategy_ = self._compute_added_counts(np.bincount(indices).tolist())
        self._fit_model(X, indices)
        return self

    def fit_resample(self, X: Any, y: ArrayLike) -> tuple[Any, Any]:
        """Return `X` and `y`, followed by the generated rows. `y` is an array, unless pandas."""
        counts = list(self.fit(X, y).sampling_strategy_.values())
        is_modeled = np.isin(np.arange(len(counts)), self.model_.classes)
        if merged := self.classes_[~is_modeled].tolist():
            raise PartitaError(
                f"Each class in `y` must have smallest_cluster="
                f"{self.model_.settings.smallest_cluster} distinct rows; got fewer, so {merged} "
                f"could not be modelled. Lower it, as in settings={{'smallest_cluster': 5}}."
            )
        table = self._validate_table(X, reset=False).reset_index(drop=True)
        if any(counts):
            rows = self.model_.sample(dict(enumerate(counts)), steps=self.steps, seed=self._seed)
            table = _restore_categories(pd.concat([table, rows], ignore_index=True), table)

        labels: Any = y if isinstance(y, pd.Series | pd.DataFrame) else np.asarray(y)
        _, first_rows = np.unique(column_or_1d(labels), return_index=True)
        labels = _safe_indexing(labels, np.r_[: len(labels), first_rows.repeat(counts)])
        if not isinstance(labels, np.ndarray):
            labels = labels.reset_index(drop=True)
        return _restore_container(table, self._container), labels

    def _compute_added_counts(self, sizes: list[int]) -> dict[Any, int]:
        strategy: Any = 1 if self.sampling_strategy == "auto" else self.sampling_strategy
        class_sizes = dict(zip(self.classes_.tolist(), sizes, strict=True))
        if isinstance(strategy, Real) and 0 < float(strategy) <= 1:
            target = round(float(strategy) * max(sizes))
            return {name: max(target - size, 0) for name, size in class_sizes.items()}
        if isinstance(strategy, Mapping) and all(
            name in class_sizes and isinstance(size, Integral) and int(size) >= class_sizes[name]
            for name, size in strategy.items()
        ):
            return {name: strategy.get(name, size) - size for name, size in class_sizes.items()}
        raise PartitaError(
            f"`sampling_strategy` must be 'auto', a number in (0, 1], or a dict of class sizes of "
            f"at least {class_sizes}; got {strategy!r}."
        )


def _restore_categories(table: pd.DataFrame, original: pd.DataFrame) -> pd.DataFrame:
    """Keep the categorical dtypes of `original`, whose codes a later estimator may rely on."""
    dtypes = {}
    for name, dtype in original.dtypes.items():
        if isinstance(dtype, pd.CategoricalDtype):
            added = pd.Index(table[name].dropna().tolist()).difference(dtype.categories)
            categories = dtype.categories.append(added) if len(added) else dtype.categories
            dtypes[name] = pd.CategoricalDtype(categories, dtype.ordered)
    return table.astype(dtypes)


def _get_container(data: Any) -> tuple[bool, Library | None]:
    """Return whether `data` is a table with named columns, and its library if that is another."""
    return isinstance(data, pd.DataFrame) or is_arrow_table(data), detect_library(data)


def _restore_container(table: pd.DataFrame, container: tuple[bool, Library | None]) -> Any:
    is_table, library = container
    return convert_samples(table if is_table else table.to_numpy(copy=True), library)
