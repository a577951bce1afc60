"""The scikit-learn estimators."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from imblearn.pipeline import make_pipeline as make_sampler_pipeline
from joblib import parallel_config
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from conftest import TINY_MLP, make_soils
from partita import PartitaError, PartitaGenerator, PartitaImputer, PartitaOversampler

SETTINGS = {"network": TINY_MLP, "batch_size": 4, "held_out": 0, "tokens": "none"}
# Dirichlet noise with one cluster has no heads to fit.
QUICK = {"updates": 1, "steps": 1, "process": "dirichlet", "random_state": 0}
SOILS = make_soils(60)
FEATURES, KINDS = SOILS.drop(columns="kind"), SOILS["kind"]
INCOMPLETE = FEATURES.assign(charge=FEATURES["charge"].mask(np.arange(60) % 5 == 0))


@pytest.mark.parametrize("estimator_type", [PartitaGenerator, PartitaImputer, PartitaOversampler])
def test_estimator_passes_check_estimator(estimator_type):
    settings = SETTINGS | {"clusters": 1, "smallest_cluster": 1, "encoding": "linear"}
    check_estimator(estimator_type(settings=settings, **QUICK), on_skip=None)


def test_generator_returns_rows_and_classes_like_its_input():
    generator = PartitaGenerator(settings=SETTINGS, **QUICK).fit(FEATURES, KINDS)
    rows, kinds = generator.sample(40)
    assert rows.dtypes.equals(FEATURES.dtypes)
    assert np.where(rows["sand"] > 40, "sandy", "heavy").tolist() == kinds.tolist()
    assert clone(generator).fit(FEATURES, KINDS).sample(40)[0].equals(rows)
    assert sorted(generator.sample({"sandy": 1, "heavy": 2})[1]) == ["heavy", "heavy", "sandy"]
    assert clone(generator).fit(FEATURES.to_numpy()).sample(3).shape == (3, 5)


def test_imputer_fills_only_missing_cells_in_each_container():
    site = pd.Categorical(["a", None, "b"] * 20, ["b", "unused", "a"])
    table = INCOMPLETE.set_axis(range(100, 160)).assign(site=site)
    imputer = PartitaImputer(settings=SETTINGS, **QUICK).fit(table)
    completed = imputer.transform(table)
    assert completed.notna().all(axis=None)
    pd.testing.assert_frame_equal(completed.mask(table.isna()), table)
    expected = pl.from_pandas(completed).rows()
    assert imputer.transform(pl.from_pandas(table)).rows() == expected
    assert imputer.set_output(transform="polars").transform(table).rows() == expected


@pytest.mark.parametrize(
    ("strategy", "expected"), [("auto", 45), (0.6, 27), ({"heavy": 20}, 20), (0.1, 15)]
)
def test_oversampler_appends_rows_of_the_smaller_class(strategy, expected):
    table = make_soils(100).groupby("kind").head(45)
    table = table.drop(table.index[table["kind"] == "heavy"][15:]).reset_index(drop=True)
    table.insert(0, "site", pd.Categorical(["a", "b"] * 29 + ["a", "rare"]))
    sampler = PartitaOversampler(sampling_strategy=strategy, settings=SETTINGS, **QUICK)
    rows, kinds = sampler.fit_resample(table.drop(columns="kind"), table["kind"])
    pd.testing.assert_frame_equal(rows.assign(kind=kinds)[:60], table)
    assert kinds.value_counts().to_dict() == {"sandy": 45, "heavy": expected}
    assert not rows["sand"][60:].median() > 20  # the sandy class has about 75


@pytest.mark.parametrize(
    ("parameters", "labels", "message"),
    [
        ({}, np.arange(60) < 3, r"smallest_cluster=10 distinct rows; got fewer, so \[True\]"),
        ({"sampling_strategy": {"heavy": 1}}, KINDS, "`sampling_strategy` must be 'auto'"),
        ({"settings": {"label": "depth"}}, KINDS, r"`settings` must not contain \['label'\]"),
    ],
)
def test_oversampler_rejects_invalid_request(parameters, labels, message):
    with pytest.raises(PartitaError, match=message):
        PartitaOversampler(**{"settings": SETTINGS} | QUICK | parameters).fit_resample(
            FEATURES, labels
        )


def test_grid_search_tunes_estimators_in_pipelines():
    parameters = {"settings": SETTINGS | {"smallest_cluster": 5}, **QUICK}
    imputer = PartitaImputer(**parameters).set_output(transform="pandas")
    pipeline = make_sampler_pipeline(
        imputer, PartitaOversampler(**parameters), LogisticRegression()
    )
    grid = {"partitaoversampler__steps": [0, 1]}
    # Worker processes would each import PyTorch. `check_estimator` tests the pickling.
    with parallel_config("threading"):
        search = GridSearchCV(pipeline, grid, cv=2, n_jobs=2, error_score="raise")
        assert search.fit(INCOMPLETE, KINDS).best_score_ == 1
    assert make_pipeline(imputer).fit_transform(INCOMPLETE).columns.equals(INCOMPLETE.columns)
