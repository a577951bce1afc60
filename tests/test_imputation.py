"""`complete` as a method of imputation."""

import numpy as np
import pandas as pd
import pytest
import torch

import partita
from conftest import TINY_MLP, make_soils, quick_fit
from partita.clusters.full import FullGaussians
from partita.training.token_trial import split_subjects


@pytest.fixture(scope="module")
def truth():
    random = np.random.default_rng(0)
    x, z, noise = random.normal(size=(3, 2000))
    return pd.DataFrame({"x": x, "z": z, "y": 2 * x + noise}).round(3)


@pytest.fixture(scope="module")
def partial(truth):
    """`y` is missing in 40% of the rows, and more often where `x` is large."""
    is_missing = np.random.default_rng(1).logistic(size=len(truth)) < 1.5 * truth["x"] - 0.6
    return truth.assign(y=truth["y"].mask(is_missing))


@pytest.fixture(scope="module")
def model(partial):
    return quick_fit(partial, tokens="required")


def test_draws_recover_slope_and_mean_where_values_are_missing_at_random(model, truth, partial):
    tables = model.complete(partial, draws=3, steps=2, seed=0)
    assert tables[0].equals(model.complete(partial, draws=1, steps=2, seed=0)[0])
    assert not tables[1].equals(tables[0])
    slope = np.mean([np.polyfit(table["x"], table["y"], 1)[0] for table in tables])
    assert slope == pytest.approx(np.polyfit(truth["x"], truth["y"], 1)[0], rel=0.04)
    assert partial["y"].mean() < -0.7
    assert tables[0]["y"].mean() == pytest.approx(truth["y"].mean(), abs=0.08)


def test_perturbed_gaussians_have_the_sampling_error_of_their_sizes():
    gaussians = FullGaussians(4000, (2,))
    gaussians.perturb(torch.full((4000,), 100.0), torch.Generator().manual_seed(0))
    covariances = gaussians.axes * gaussians.eigenvalues[:, None, :-1] @ gaussians.axes.mT
    assert gaussians.mean.std().item() == pytest.approx(0.1, rel=0.05)
    assert covariances[:, 0, 1].std().item() == pytest.approx(0.1, rel=0.05)
    assert covariances[:, 0, 0].std().item() == pytest.approx(0.1 * 2**0.5, rel=0.05)


def test_samples_lack_cells_where_the_data_does(model, partial):
    samples = model.sample(5000, seed=0)
    assert samples["y"].isna().mean() == pytest.approx(partial["y"].isna().mean(), abs=0.03)
    assert samples["y"].mean() == pytest.approx(partial["y"].mean(), abs=0.2)


@pytest.mark.parametrize("draws", [None, 20])
def test_estimate_has_the_error_of_the_conditional_mean(model, truth, partial, draws):
    rows = partial[partial["y"].isna()][:200]
    errors = model.complete(rows, estimate=True, draws=draws, steps=2, seed=0)["y"] - truth["y"]
    assert np.sqrt((errors**2).mean()) == pytest.approx(1, abs=0.15)  # √2 for one draw


def test_estimate_keeps_sums_and_observed_cells(soil_model):
    table = make_soils(50, seed=1).assign(sand=np.nan, clay=np.nan)
    estimate = soil_model.complete(table, estimate=True, draws=5, steps=1, seed=0)
    np.testing.assert_allclose(estimate[["sand", "silt", "clay"]].sum(axis=1), 100)
    assert estimate.drop(columns=["sand", "clay"]).equals(table.drop(columns=["sand", "clay"]))


@pytest.fixture(scope="module")
def orders():
    """Complete rows with an inequality, a sum, a composition and a rule, and a copy with blanks."""
    random = np.random.default_rng(0)
    size, noise, uniform = random.normal(size=(3, 700))
    shares = random.multinomial(100, [0.5, 0.3, 0.2], 700)
    table = pd.DataFrame(
        {
            "width": 20 + 4 * size,
            "length": 44 + 8 * size + noise,
            "fare": random.integers(500, 3000, 700) / 100,
            "tip": random.integers(0, 400, 700) / 100,
            "is_large": (size + uniform > 0) * 1.0,
            "plan": np.where(size > 0, "paid", "free"),
            "fee": np.where(size > 0, random.integers(5, 90, 700), 0) * 1.0,
            **dict(zip(["fat", "protein", "starch"], shares.T * 1.0, strict=True)),
        }
    ).round(2)
    table["total"] = (table["fare"] + table["tip"]).round(2)
    table["kind"] = np.where(size > 0.5, "big", "small")
    return table, table.mask(random.random(table.shape) < 0.15)


@pytest.fixture(scope="module")
def order_model(orders):
    constraints = ["length >= width", "total = fare + tip"]
    return quick_fit(orders[1], label="kind", constraints=constraints, network=TINY_MLP)


def test_estimate_uses_the_observed_target_of_a_constraint(order_model, orders):
    rows = orders[0].assign(width=np.nan)
    errors = order_model.complete(rows, estimate=True, seed=0)["width"] - orders[0]["width"]
    assert np.sqrt((errors**2).mean()) < 0.7  # 0.5 given the length, and 4 given nothing


def test_regressor_estimate_keeps_constraints_and_observed_cells(order_model, orders):
    table, incomplete = orders
    rows = order_model.complete(incomplete, estimate=True, seed=0)
    assert rows.mask(incomplete.isna()).equals(incomplete)
    assert rows.notna().all(axis=None)
    np.testing.assert_allclose(rows["total"], rows["fare"] + rows["tip"])
    np.testing.assert_allclose(rows[["fat", "protein", "starch"]].sum(axis=1), 100)
    assert (rows["length"] >= rows["width"]).all()
    assert (rows["fee"][rows["plan"] == "free"] == 0).all()
    for name in ("plan", "kind"):
        assert (rows[name] == table[name])[incomplete[name].isna()].mean() > 0.8


def test_estimate_of_whole_numbers_is_fractional_only_in_a_float_column(order_model, orders):
    rows = orders[1][:100]
    means = order_model.complete(rows, estimate=True, seed=0)["is_large"]
    assert means.between(0, 1).all()
    assert (means % 1 > 0).any()
    whole = order_model.complete(rows.astype({"is_large": "Int64"}), estimate=True, seed=0)
    assert whole["is_large"].dtype == "Int64"
    assert (whole["is_large"] - means).abs().max() <= 0.5


def test_saved_regressor_gives_the_same_estimate(order_model, orders, tmp_path):
    order_model.save(tmp_path)
    models, rows = (order_model, partita.load(tmp_path)), orders[1][:20]
    first, second = (model.complete(rows, estimate=True, seed=0) for model in models)
    assert first.equals(second)


def test_regressor_keeps_no_trace_of_an_outlier(partial):
    table = partial[:600].assign(z=partial["z"].mask(partial.index == 7, 1e6))
    regressor = quick_fit(table, tokens="none", network=TINY_MLP, updates=1).denoiser.regressor
    assert regressor.std[1] > 0.1  # as a fraction of the range, which excludes the outlier
    assert regressor.std[1] < 0.3


def test_token_trial_holds_out_whole_subjects():
    subjects = np.arange(600) % 60
    indices, validation_count = split_subjects(subjects, torch.Generator().manual_seed(0))
    assert sorted(indices.tolist()) == list(range(600))
    validation, train = np.split(subjects[indices.numpy()], [validation_count])
    assert (len(set(validation)), len(set(train))) == (10, 50)


def test_trace_parts_with_missing_cells_belong_to_their_composition():
    random = np.random.default_rng(0)
    weights = random.lognormal([3, 2, 2, 1, -4, -4, -4], 0.5, (500, 7))
    table = pd.DataFrame(100 * weights / weights.sum(1, keepdims=True), columns=list("abcdefg"))
    description = partita.inspect(table.mask(random.random(table.shape) < 0.2))["description"]
    assert "composition a..g: 7 parts that add up to 100" in description


def test_only_the_chosen_columns_are_filled(model, partial):
    rows = partial[:50].assign(z=np.nan)
    completed = model.complete(rows, columns=["z"], steps=1, seed=0)
    assert completed["z"].notna().all()
    assert completed[["x", "y"]].equals(rows[["x", "y"]])


@pytest.mark.parametrize("tokens", ["none", "all"])
def test_blank_labels_are_filled_from_the_other_cells(soils, tokens):
    table = soils.assign(kind=soils["kind"].mask(soils.index % 4 == 0))
    model = quick_fit(table, label="kind", tokens=tokens)
    completed = model.complete(table, steps=1, seed=0)
    assert completed["kind"].dtype == table["kind"].dtype
    assert (completed["kind"] == soils["kind"])[::4].mean() > 0.95


def test_fix_takes_the_label_column(soil_model):
    rows = soil_model.sample(20, fix={"kind": "heavy"}, seed=0)
    assert rows.equals(soil_model.sample(20, label="heavy", seed=0))


def test_command_writes_a_file_for_each_draw(run, tmp_path, model, partial):
    model.save(tmp_path / "model")
    partial[:20].to_csv(tmp_path / "holes.csv", index=False)
    run("complete model holes.csv --draws 2 --steps 1 --out filled.csv")
    first, second = (pd.read_csv(tmp_path / f"filled-{number}.csv") for number in (1, 2))
    assert ((first["y"] != second["y"]) == partial["y"][:20].isna()).all()


def test_invalid_draw_count_is_rejected(model, partial):
    with pytest.raises(partita.PartitaError, match="`draws` must be an integer"):
        model.complete(partial, draws=0)


def test_completion_keeps_column_types_and_leaves_a_nearly_empty_column_empty(truth, tmp_path):
    table = truth.head(90).assign(
        is_paid=["TRUE", "FALSE", "TRUE"] * 30,
        payout=[5000.0] * 2 + [np.nan] * 88,
        grade=[1.0, 2.0, 1.0, 2.0, np.nan] * 18,
    )
    table.to_csv(tmp_path / "table.csv", index=False)
    table.loc[:9, "is_paid"] = None
    model = quick_fit(tmp_path / "table.csv", label="grade", tokens="required", network=TINY_MLP)
    for estimate in (False, True):
        completed = model.complete(table, estimate=estimate, steps=0, seed=0)
        assert set(completed["is_paid"]) == {"TRUE", "FALSE"}
        assert completed["payout"].equals(table["payout"])
        assert completed["grade"].dtype == "float64"
        assert set(completed["grade"]) == {1, 2}
