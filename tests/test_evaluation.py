import numpy as np
import pytest
import torch
from PIL import Image
from scipy.linalg import sqrtm

import partita
from conftest import make_bars, make_soils, quick_fit
from partita import PartitaError
from partita.evaluation.distances import (
    compute_frechet_distance,
    compute_mmd,
    compute_support_fraction,
)
from partita.runtime import rng
from stand_ins import save_features

SMALL_EVALUATION = {"steps": [1], "n": 40}


def compute_gaussian_kernel(x, y):
    return (-(x[:, None] - y).square().sum(-1) / 4).exp()


def test_mmd_is_unbiased_with_calibrated_error():
    def sample_sets(seed):
        x, y = torch.randn(2, 300, 2, generator=rng.create_generator(seed), dtype=torch.float64)
        return x, y[:280] + 0.5

    def average_off_diagonal(x):
        return (compute_gaussian_kernel(x, x).sum() - len(x)) / (len(x) * (len(x) - 1))

    x, y = sample_sets(0)
    cross_term = compute_gaussian_kernel(x, y).mean()
    expected = average_off_diagonal(x) + average_off_diagonal(y) - 2 * cross_term
    assert compute_mmd(x, y, compute_gaussian_kernel).value == pytest.approx(expected)
    estimates = [compute_mmd(*sample_sets(seed), compute_gaussian_kernel) for seed in range(60)]
    values, errors = zip(*estimates, strict=True)
    assert np.mean(errors) == pytest.approx(np.std(values), rel=0.25)


def test_frechet_distance_matches_scipy():
    x, y = torch.randn(2, 200, 6, generator=rng.create_generator(0), dtype=torch.float64)
    y = y.cumsum(1) + 1
    x_covariance, y_covariance = x.T.cov().numpy(), y.T.cov().numpy()
    trace = np.trace(x_covariance + y_covariance - 2 * sqrtm(x_covariance @ y_covariance))
    expected = (x - y).mean(0).square().sum() + trace
    assert compute_frechet_distance(x, y.mean(0), y.T.cov()).value == pytest.approx(expected)
    singular = x[:3]
    distance = compute_frechet_distance(singular, singular.mean(0), singular.T.cov())
    assert distance.value == pytest.approx(0, abs=1e-6)


def test_support_fraction_separates_outliers_from_missing_modes():
    real, independent = torch.randn(2, 500, 2, generator=rng.create_generator(0))
    one_quadrant = independent.abs()
    half_outliers = independent.clone()
    half_outliers[1::2] += 50
    assert compute_support_fraction(one_quadrant, real) > 0.95
    assert compute_support_fraction(real, one_quadrant) == pytest.approx(0.3, abs=0.07)
    assert compute_support_fraction(half_outliers, real) == pytest.approx(0.5, abs=0.03)


def test_table_scores_detect_copied_shuffled_and_invalid_rows():
    train, real, independent = (make_soils(400, seed).drop(columns="kind") for seed in range(3))
    scores = partita.evaluate(real, independent[independent.columns[::-1]], train)
    assert scores["auc"] == pytest.approx(0.5, abs=0.06)
    assert abs(scores["copying"]) < 0.15
    assert scores["violations"] == 0
    scores = partita.evaluate(real, train, train)
    assert (scores["copying"], scores["near_copies"]) == (1, 1)
    corrupted = independent.assign(charge=independent["charge"].to_numpy()[::-1])
    corrupted.loc[:6, "sand"] += 0.1
    scores = partita.evaluate(real, corrupted)
    assert scores["auc"] > 0.7
    assert scores["by_violation"]["composition sand..clay"] == 7


def test_copying_is_zero_for_independent_discrete_rows():
    real, train, independent = np.random.default_rng(0).integers(0, 2, (3, 300, 3))
    assert partita.evaluate(real, independent, train)["copying"] == pytest.approx(0)


def test_model_is_scored_at_each_step_count(soil_model, soils):
    scores = partita.evaluate(soils, soil_model, steps=[0, 2], n=300)
    expected = partita.evaluate(soils, soil_model.sample(300, steps=0, seed=0), label="kind")
    assert scores["by_steps"][0]["auc"] == expected["auc"]
    assert scores["by_steps"][2]["auc"] == scores["auc"]


@pytest.fixture(scope="module")
def plot_table():
    """Type inference takes `plot` for a measurement."""
    return make_soils(60).assign(plot=np.arange(60) % 7)


@pytest.fixture(scope="module")
def id_model(plot_table):
    return quick_fit(plot_table, ids=["plot"], label="kind")


@pytest.mark.parametrize("overrides", [{}, {"parts": ["none"]}, {"ids": ["depth"]}])
def test_model_id_column_is_ignored_and_optional(id_model, plot_table, overrides):
    with_ids, without_ids = (
        partita.evaluate(real, id_model, **SMALL_EVALUATION, **overrides)
        for real in (plot_table, plot_table.drop(columns="plot"))
    )
    assert with_ids == without_ids


def test_model_schema_is_not_inferred_again(id_model, plot_table):
    # No composition would be inferred from these rows, and only a composition has `zeros`.
    real = plot_table.assign(sand=plot_table["sand"] + 10 * plot_table["depth"])
    assert "zeros" not in partita.evaluate(real, real)
    assert "zeros" in partita.evaluate(real, id_model, **SMALL_EVALUATION)
    assert "zeros" in partita.evaluate(real, id_model, label="kind", **SMALL_EVALUATION)


def test_reading_keywords_override_model_schema(id_model, plot_table):
    def evaluate_model(real, **overrides):
        return partita.evaluate(real, id_model, **SMALL_EVALUATION, **overrides)

    assert "zeros" not in evaluate_model(plot_table, parts=["none"])
    shifted = plot_table.assign(depth=plot_table["depth"] + 1000)
    assert evaluate_model(shifted)["auc"] > 0.99
    assert evaluate_model(shifted, ids=["depth"]) == evaluate_model(plot_table, ids=["depth"])
    assert evaluate_model(shifted, label="depth")["by_violation"]["unknown category in depth"] == 40
    relabeled = plot_table.assign(kind="peat")
    assert evaluate_model(relabeled, ids=["kind"]) == evaluate_model(plot_table, ids=["kind"])
    assert evaluate_model(relabeled, categories=["kind"])["auc"] > 0.99


def test_model_label_is_scored_if_real_table_has_it(id_model, plot_table):
    relabeled = partita.evaluate(plot_table.assign(kind="peat"), id_model, **SMALL_EVALUATION)
    assert relabeled["auc"] > 0.99
    assert (relabeled["by_column"]["kind"], relabeled["violations"]) == (pytest.approx(1), 0)
    unlabeled = partita.evaluate(plot_table.drop(columns="kind"), id_model, **SMALL_EVALUATION)
    assert "kind" not in unlabeled["by_column"]


def test_column_type_override_replaces_training_type(plot_table):
    model = quick_fit(plot_table, categories=["depth"])
    real = plot_table.assign(depth=np.arange(60) + 1000)  # too many values for a category
    assert partita.evaluate(real, model, numbers=["depth"], **SMALL_EVALUATION)["auc"] > 0.99


def test_evaluate_rejects_incompatible_inputs(id_model, plot_table):
    images = make_bars(12)[0]
    for arguments, message in [
        (
            (plot_table, images),
            "`synthetic` must have the modality of `real`, 'table'; got 'image'",
        ),
        ((images, id_model), "`synthetic` must have the modality of `real`, 'image'; got 'table'"),
        ((plot_table, plot_table, images), "`train` must have the modality of `real`"),
        ((plot_table.drop(columns="charge"), id_model), "`real` .* without 'charge'"),
        ((plot_table, plot_table[:9]), "`synthetic` must have at least 10 rows; got 9"),
    ]:
        with pytest.raises(PartitaError, match=message):
            partita.evaluate(*arguments)


@pytest.fixture(scope="module")
def features(tmp_path_factory):
    save_features(directory := tmp_path_factory.mktemp("dino"))
    return str(directory)


def test_model_size_and_square_apply_to_real_images(features, tmp_path):
    for index, image in enumerate(make_bars(20, (16, 24, 3))[0]):
        Image.fromarray(image).save(tmp_path / f"{index}.png")
    model = quick_fit(tmp_path, size=8, square=True)
    inherited, explicit, overridden = (
        partita.evaluate(tmp_path, model, features=features, steps=[0], n=8, **overrides)["fid"]
        for overrides in ({}, {"size": 8, "square": True}, {"square": False})
    )
    assert inherited == explicit != overridden


def test_model_layout_applies_to_real_images(features):
    images = make_bars(20, (8, 8, 5))[0].transpose(0, 3, 1, 2)  # inferred to be HWC
    model = quick_fit(images, layout="CHW")
    inherited, explicit = (
        partita.evaluate(images, model, features=features, steps=[0], n=8, **overrides)["fid"]
        for overrides in ({}, {"layout": "CHW"})
    )
    assert inherited == explicit
    with pytest.raises(PartitaError, match="must have the 8 channels of `real`; got 5"):
        partita.evaluate(images, model, features=features, steps=[0], n=8, layout="HWC")


def test_image_scores_increase_with_distribution_shift(features):
    real, independent = make_bars(50)[0], make_bars(50, seed=1)[0]
    unshifted, shifted = (
        partita.evaluate(real, synthetic, features=features)
        for synthetic in (independent, independent // 3)
    )
    assert abs(unshifted["kid"]) < shifted["kid"] / 10
    assert unshifted["fid"] < shifted["fid"] / 10
    assert unshifted["precision"] > 0.7 > 0.1 > shifted["precision"]
    assert features in unshifted["features"]
    assert "caution" in unshifted


def test_copied_images_are_matched_to_training_indices(features, tmp_path):
    real, train = make_bars(30)[0], make_bars(30, seed=1)[0]
    report = tmp_path / "report.html"
    scores = partita.evaluate(real, train[::-2], train, features=features, report=report)
    assert scores["nearest"] == list(range(29, 0, -2))
    assert scores["near_copies"] == 1
    assert "Nearest training images" in report.read_text()


def test_cached_statistics_reproduce_scores(features, tmp_path):
    real, synthetic = make_bars(30)[0], make_bars(30, seed=1)[0]
    cache = tmp_path / "real.npz"
    expected = partita.evaluate(real, synthetic, features=features, cache=cache)
    assert partita.evaluate(real, synthetic, features=features, cache=cache) == expected
    moments = tmp_path / "moments.npz"
    np.savez(moments, **{key: np.load(cache)[key] for key in ("mu", "sigma")})
    assert partita.evaluate(moments, synthetic, features=features)["fid"] == expected["fid"]
    with pytest.raises(PartitaError, match="or the cache of the `real` images; got"):
        partita.evaluate(synthetic, synthetic, features=features, cache=cache)
