"""Models of tables: mixed column types, conditioning, completion, depths and planted effects."""

import numpy as np
import pandas as pd
import pytest
import torch

import partita
from conftest import make_counts, make_soils, quick_fit
from partita import PartitaError
from partita.clusters.full import FullGaussians
from partita.runtime import rng

PARTS = ["sand", "silt", "clay"]


@pytest.fixture(scope="module")
def mixed_table():
    table = make_soils(800)
    generator = np.random.default_rng(1)
    table.insert(0, "site", [f"farm {index}" for index in range(800)])
    table["patient_id"] = generator.permutation(800) + 90_000
    table["colour"] = np.where(table["clay"] > 30, "red", generator.choice(["grey", "brown"], 800))
    table.loc[3, "colour"] = "Ann's own"
    table["date"] = pd.date_range("2020-01-01", periods=800).strftime("%d/%m/%Y")
    table["wet"] = table["kind"] == "heavy"
    table["pH"] = (7 + table["charge"] / 3).round(1).mask(generator.random(800) < 0.3)
    return table.assign(batch=4, tin=0.0)


@pytest.fixture(scope="module")
def mixed_model(mixed_table):
    return quick_fit(mixed_table, tokens="none")


@pytest.fixture(scope="module")
def count_model():
    return quick_fit(make_counts(600), np.arange(600) % 2)


def compute_mean_shares(counts):
    return counts.div(counts.sum(axis=1), axis=0).mean()


def test_sample_reproduces_every_column_type(mixed_table, mixed_model):
    samples = mixed_model.sample(3000, seed=0)
    assert list(samples.dtypes.items()) == list(mixed_table.dtypes.items())
    assert set(samples["colour"]) == {"red", "grey", "brown"}
    assert (samples.loc[samples["clay"] > 45, "colour"] == "red").mean() > 0.95
    assert (samples["wet"] == (samples["kind"] == "heavy")).mean() > 0.93
    assert samples["pH"].isna().mean() == pytest.approx(0.3, abs=0.04)
    assert samples["pH"].corr(samples["charge"]) > 0.95
    assert pd.to_datetime(samples["date"], format="%d/%m/%Y").between("2020", "2022-04").all()
    assert (samples["batch"] == 4).all()
    assert not samples["tin"].any()
    assert samples["site"].is_unique
    extremes = [mixed_table["charge"].min(), mixed_table["charge"].max()]
    assert samples["charge"].isin(extremes).mean() < 0.005


def test_saved_model_contains_no_names_or_ids(mixed_model, tmp_path):
    mixed_model.save(tmp_path)
    text = (tmp_path / "config.json").read_text()
    assert not any(private_value in text for private_value in ("farm", "Ann", "90799"))


def test_saved_model_size_is_independent_of_row_count(tmp_path):
    sizes = {}
    for row_count in (2000, 20_000):
        directory = tmp_path / str(row_count)
        quick_fit(make_soils(row_count), clusters=4).save(directory)
        sizes[row_count] = sum(path.stat().st_size for path in directory.iterdir())
    assert sizes[20_000] < 1.2 * sizes[2000]


@pytest.mark.parametrize("rank", [6, 3])
def test_gaussian_conditioning_matches_closed_form(rank):
    generator = rng.create_generator(0)
    clusters = [
        torch.randn(300, 6, generator=generator).cumsum(1) * scale + scale for scale in (1, 2)
    ]
    gaussians = FullGaussians(2, (6,), rank)
    gaussians.fit(clusters, generator)
    values = clusters[0][:1]
    mask = torch.tensor([[True, False, True, False, False, True]])
    expected_log_densities = []
    for cluster in range(2):
        repeated, single = (gaussians.select(torch.full((size,), cluster)) for size in (6, 1))
        covariance = repeated.from_basis(repeated.to_basis(torch.eye(6)) * repeated.eigenvalues)
        observed_covariance = covariance[mask[0]][:, mask[0]]
        offsets = values - single.mean
        expected = covariance[:, mask[0]] @ torch.linalg.solve(observed_covariance, offsets[mask])
        (shift,) = gaussians.regress(single, offsets, mask)
        torch.testing.assert_close(shift, expected, atol=0.03, rtol=0)
        marginal = torch.distributions.MultivariateNormal(torch.zeros(3), observed_covariance)
        expected_log_densities.append(marginal.log_prob(offsets[mask]))
    (log_densities,) = gaussians.compute_marginal_log_density(values, mask)
    expected_difference = float(expected_log_densities[1] - expected_log_densities[0])
    assert log_densities.diff().item() == pytest.approx(expected_difference, abs=1e-3)


@pytest.mark.parametrize("process", ["gaussian", "dirichlet"])
def test_fix_matches_true_conditional(process):
    points = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], 4000)
    model = quick_fit(pd.DataFrame(points, columns=["a", "b"]), process=process, clusters=1)
    samples = model.sample(2000, fix={"a": 1.25}, seed=0)
    assert (samples["a"] == 1.25).all()
    assert (samples["b"].mean(), samples["b"].std()) == pytest.approx((1, 0.6), abs=0.08)


def test_fix_matches_rejection_sampling(soil_model):
    proposals = soil_model.sample(30_000, seed=0)
    accepted = proposals[proposals["clay"].between(7, 9)]
    samples = soil_model.sample(2000, fix={"clay": 8}, seed=0)
    assert samples["sand"].mean() == pytest.approx(accepted["sand"].mean(), abs=3)
    assert samples["charge"].std() == pytest.approx(accepted["charge"].std(), rel=0.2)


def test_fix_preserves_total_and_conditions_class(soil_model):
    samples = soil_model.sample(500, fix={"clay": 60.25}, seed=0)
    assert (samples["clay"] == 60.25).all()
    np.testing.assert_allclose(samples[PARTS].sum(axis=1), 100, rtol=1e-12)
    assert (samples["kind"] == "heavy").mean() > 0.95
    assert samples["charge"].mean() == pytest.approx(4, abs=0.3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fix": {"cley": 1}}, "nearest are..'clay'"),
        ({"fix": {"sand": 70, "clay": 50}}, "cannot add up to 100; got .* a sum of 120"),
        ({"fix": {"depth": 20.5}}, "'depth' must be an integer; got 20.5"),
        ({"fix": {"charge": 99}}, r"'charge' must be in \[.*\]; got 99"),
        ({"depth": 100}, "table of counts"),
    ],
)
def test_sample_rejects_infeasible_options(soil_model, options, message):
    with pytest.raises(PartitaError, match=message):
        soil_model.sample(5, **options)


def test_complete_changes_only_missing_cells(mixed_table, mixed_model):
    incomplete = mixed_table.drop(columns="wet").assign(note="unmodelled")
    incomplete.loc[::3, ["silt", "clay", "colour"]] = None
    is_missing = incomplete.isna()
    completed = mixed_model.complete(incomplete, seed=0)
    assert completed.notna().all(axis=None)
    pd.testing.assert_frame_equal(
        completed[incomplete.columns].mask(is_missing), incomplete.mask(is_missing)
    )
    np.testing.assert_allclose(completed[PARTS].sum(axis=1), 100, rtol=1e-12)
    assert (completed["wet"] == mixed_table["wet"]).mean() > 0.97
    residuals = completed["pH"] - 7 - completed["charge"] / 3
    assert residuals[is_missing["pH"]].abs().mean() < 0.2


def test_complete_scales_counts_with_row_depth(count_model):
    real = make_counts(400, seed=1)
    incomplete = real.drop(columns="otu1")
    imputed = count_model.complete(incomplete, seed=0)["otu1"]
    observed_sums = incomplete.sum(axis=1)
    assert imputed.corr(observed_sums) == pytest.approx(real["otu1"].corr(observed_sums), abs=0.12)
    assert imputed.mean() == pytest.approx(real["otu1"].mean(), rel=0.1)


def test_complete_preserves_dataframe_index():
    counts = make_counts(100).astype("uint16")
    completed = quick_fit(counts).complete(counts.iloc[7:3:-1, 1:], seed=0)
    assert completed.index.tolist() == [7, 6, 5, 4]


def test_sample_matches_real_depths(count_model):
    tables = count_model.sample(3000, seed=0), make_counts(600)
    quartiles = [table.sum(axis=1).quantile([0.25, 0.5, 0.75]) for table in tables]
    np.testing.assert_allclose(*quartiles, rtol=0.06)


def test_depth_sets_every_row_sum(count_model):
    samples = count_model.sample(3000, depth=900, seed=0)
    assert (samples.sum(axis=1) == 900).all()
    pd.testing.assert_frame_equal(samples.head(5), count_model.sample(5, depth=900, seed=0))


def test_depth_widens_narrow_integers():
    model = quick_fit(make_counts(100).astype("uint16"))
    assert (model.sample(5, depth=10**6, seed=0).sum(axis=1) == 10**6).all()


def test_plant_matches_reported_truth(count_model):
    baseline = count_model.sample(4000, seed=0)
    samples, truth = count_model.plant(4000, {"otu3": 3, "otu0": 0.5}, seed=0)
    is_case = samples.pop("planted_group") == "case"
    assert samples[~is_case].equals(baseline[~is_case])
    assert samples.sum(axis=1).equals(baseline.sum(axis=1))
    share_folds = compute_mean_shares(samples[is_case]) / compute_mean_shares(baseline[is_case])
    np.testing.assert_allclose(truth["share_fold"], share_folds, atol=1e-3)
    assert truth["planted_fold"].tolist() == [0.5, 1, 1, 3, 1, 1]
    odds_ratios = (samples["otu3"] / samples["otu1"]) / (baseline["otu3"] / baseline["otu1"])
    assert odds_ratios[is_case].median() == pytest.approx(3, abs=0.02)


def test_plant_within_changes_only_that_class(soil_model):
    baseline = soil_model.sample(300, seed=0)
    samples = soil_model.plant(300, {"silt": 2}, within="heavy", seed=0).samples
    assert (samples["silt"] > baseline["silt"]).equals(baseline["kind"] == "heavy")
    np.testing.assert_allclose(samples[PARTS].sum(axis=1), 100, rtol=1e-12)


def test_plant_balances_cases_across_classes(soil_model):
    samples = soil_model.plant(40, {"silt": 2}, label=["sandy", "heavy"], steps=1).samples
    assert samples.value_counts(["kind", "planted_group"]).tolist() == [10] * 4


def test_label_selects_rare_class():
    table = make_soils(3000).assign(kind="common")
    table.loc[:29, ["charge", "kind"]] = 20, "rare"
    samples = quick_fit(table, label="kind", updates=60).sample(500, label="rare", seed=0)
    assert samples["charge"].median() == 20


@pytest.mark.parametrize("fix", [None, {"depth": 30}])
def test_label_list_cycles_across_blocks(soil_model, fix):
    labels = ["sandy", "sandy", "heavy"]
    samples = soil_model.sample(1050, label=labels, fix=fix, steps=2, seed=0)
    assert samples["kind"].tolist() == labels * 350
    assert samples["sand"][1::3].mean() > 60 > 25 > samples["sand"][2::3].mean()


def test_report_is_self_contained_and_escapes_column_names(mixed_table, mixed_model, tmp_path):
    unsafe_names = {"sand": "<script>alert(1)</script>", "charge": r"$\broken{$"}
    real = mixed_table.rename(columns=unsafe_names)
    synthetic = mixed_model.sample(400, seed=0).rename(columns=unsafe_names)
    partita.evaluate(real, synthetic, report=tmp_path / "report.html")
    html = (tmp_path / "report.html").read_text()
    assert "<script" not in html
    assert "&lt;script&gt;" in html
    assert html.count("src=") == html.count('src="data:image/png') == 3
    assert all(word in html for word in ("auc", "Prevalence", "Shannon", "Bray", "Correlations"))


def test_shuffled_serial_numbers_are_replaced_as_ids(soils):
    table = soils.assign(serial=np.random.default_rng(0).permutation(2000)[:600])
    assert quick_fit(table).sample(1)["serial"].tolist() == [1]


@pytest.mark.parametrize("missing_fraction", [0, 0.1])
def test_published_recipe_models_shallow_counts(missing_fraction):
    is_missing = np.random.default_rng(0).random((200, 6)) < missing_fraction
    counts = (make_counts(200) // 200).mask(is_missing)
    method = {"process": "dirichlet", "recipe": "published", "encoding": "linear"}
    training = {"updates": 150, "batch_size": 64, "learning_rate": 0.02}
    model = quick_fit(counts, parts=["otu0..otu5"], **method | training)
    samples = model.sample(1000, steps=20, seed=0)
    assert (samples.fillna(0) % 1 == 0).all(axis=None)
    assert samples.mean().tolist() == pytest.approx(counts.mean().tolist(), rel=0.45, abs=0.3)
    assert samples.isna().mean(axis=None) == pytest.approx(missing_fraction, abs=0.04)
