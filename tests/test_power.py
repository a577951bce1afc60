"""Power studies, a fold of 0, and a depth for each sample."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from scipy import stats

from conftest import make_counts, quick_fit
from partita import PartitaError, estimate_power
from partita.data.tables.depths import resample_to_depth
from partita.data.tables.effects import Effect
from partita.data.tables.schema import Schema
from partita.settings import Settings
from partita.studies.rates import summarize_studies

LOG_STD = 0.5
FAST = {"steps": 0, "quiet": True}


@pytest.fixture(scope="module")
def count_model():
    """Its two classes differ greatly, which must not pass for an effect."""
    counts = make_counts(200)
    counts.loc[::2, "otu1"] *= 5
    return quick_fit(counts, np.arange(200) % 2)


def fit_lognormal_model(part_count):
    amounts = np.random.default_rng(0).lognormal(0, LOG_STD, (4000, part_count))
    shares = (amounts / amounts.sum(1, keepdims=True)).round(6)
    return quick_fit(pd.DataFrame(shares).add_prefix("part"), clusters=1)


def compute_t_test_power(effect_size, sizes):
    degrees, noncentrality = 2 * sizes - 2, effect_size * np.sqrt(sizes / 2)
    critical = stats.t.isf(0.025, degrees)
    return sum(stats.nct.sf(critical, degrees, sign * noncentrality) for sign in (1, -1))


def test_power_accepts_model_with_constraints():
    model = quick_fit(
        make_counts(60).assign(town=["a", "b", "c"] * 20, region=["n", "n", "s"] * 20)
    )
    assert "constraint: town -> region" in model.codec.describe()
    assert estimate_power(model, {"otu1": 20}, [30], replicates=2, **FAST).power.tolist() == [1]


def test_named_test_power_matches_closed_form():
    """Two parts have equal p-values, which the correction leaves as they are."""
    table = estimate_power(
        fit_lognormal_model(2),
        {"part0": 1.5},
        [10, 25, 50],
        replicates=400,
        test="welch-clr",
        **FAST,
    )
    expected = compute_t_test_power(np.log(1.5) / (LOG_STD * 2**0.5), table["sample_size"])
    np.testing.assert_allclose(table["power"], expected, atol=0.06)  # 2.4 standard errors


def test_test_function_power_matches_closed_form():
    def compare_first_part(case, control):
        logs = np.log(case.to_numpy()), np.log(control.to_numpy())
        p_value = stats.ttest_ind(*(values[:, 0] - values.mean(1) for values in logs)).pvalue
        return pd.Series({"part0": p_value})

    table = estimate_power(
        fit_lognormal_model(5),
        {"part0": 0.7},
        [20],
        replicates=400,
        test=compare_first_part,
        **FAST,
    )
    expected = compute_t_test_power(np.log(0.7) * 0.8**0.5 / LOG_STD, table["sample_size"])
    np.testing.assert_allclose(table["power"], expected, atol=0.06)
    assert table["fdr"].tolist() == [0]
    assert table["fpr"].isna().all()


@pytest.mark.parametrize(
    "options", [{}, {"depth": [50, 5000]}, {"test": "welch-clr"}, {"test": stats.ttest_ind}]
)
def test_false_positive_rate_is_nominal_without_effect(count_model, options):
    (row,) = estimate_power(count_model, {}, [40], replicates=300, **FAST | options).itertuples()
    assert row.fpr == pytest.approx(0.05, abs=0.016)
    assert row.fdr_low < 0.05


def test_rates_match_counts_and_wilson_interval():
    p_values = np.array([[0.001, 0.02, 0.9]] * 3 + [[0.001, 0.04, np.nan]] + [[0.04, 0.5, 0.5]] * 6)
    (row,) = summarize_studies(p_values, ["a", "b", "c"], {"a": 2, "b": 1}, 0.05)
    assert (row["part"], row["power"], row["fdr"], row["fpr"]) == ("a", 0.4, 0.2, 0.25)
    interval = stats.binomtest(4, 10).proportion_ci(method="wilson")
    assert (row["power_low"], row["power_high"]) == pytest.approx(interval)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample_sizes": [1]}, "`sample_sizes` must be an integer of at least 2; got 1"),
        ({"sample_sizes": 20}, "`sample_sizes` must be a non-empty list; got 20"),
        ({"replicates": 2.5}, "`replicates` must be an integer of at least 1; got 2.5"),
        ({"alpha": 5}, r"`alpha` must be in \(0, 1\); got 5"),
        ({"test": "anova"}, "mann-whitney, welch-clr, or a Python function; got 'anova'"),
        ({"test": lambda *_: 0.5}, "for each of the 6 parts; got 0.5"),
        ({"label": [0, 1]}, "`label` must be one class"),
        ({"folds": {"otu0": -1}}, r"fold for 'otu0' must be in \[0, "),
        ({"folds": {f"otu{index}": 0 for index in range(6)}}, "must leave a positive part"),
        ({"depth": [100, 0.5]}, "`depth` must be an integer in .*; got 0.5"),
    ],
)
def test_estimate_power_rejects_invalid_option(count_model, options, message):
    with pytest.raises(PartitaError, match=message):
        estimate_power(count_model, **{"folds": {}, "sample_sizes": [3]} | FAST | options)


def test_power_command_writes_table_and_plot(count_model, run):
    count_model.save("model")
    command = "power model --plant otu2=0 --sample-sizes 12,8 --replicates 10 --out power.csv"
    run(command)
    expected = estimate_power(count_model, {"otu2": 0}, [8, 12], replicates=10, quiet=True)
    pd.testing.assert_frame_equal(pd.read_csv("power.csv"), expected, check_dtype=False)
    assert expected["power"].tolist() == [1, 1]
    assert np.asarray(Image.open("power.png")).std() > 0
    Path("power.csv").unlink()
    assert "power.png already exists" in run(command)


@given(arrays(np.int64, (8, 6), elements=st.integers(0, 3)), st.integers(0, 5))
def test_zero_fold_removes_part_and_preserves_depth(counts, index):
    schema, _ = Schema.infer(make_counts(50), Settings())
    counts[0] += 1
    planted = Effect(schema, {f"otu{index}": 0}).apply(
        counts.astype(float), np.ones(8, bool), np.random.default_rng(0)
    )
    assert not planted[:, index].any()
    np.testing.assert_array_equal(planted.sum(1), counts.sum(1))


@given(
    arrays(np.int64, (5, 4), elements=st.integers(1, 50)),
    arrays(np.int64, 5, elements=st.integers(1, 300)),
)
def test_resample_to_depth_gives_each_row_its_depth(counts, depths):
    resampled = resample_to_depth(counts.astype(float), depths, np.random.default_rng(0))
    np.testing.assert_array_equal(resampled.sum(1), depths)


def test_sample_takes_depth_for_each_sample(count_model, run):
    depths = np.arange(1, 1101) * 3
    samples = count_model.sample(1100, depth=depths, steps=0)
    np.testing.assert_array_equal(samples.sum(axis=1), depths)
    count_model.save("model")
    Path("depths.txt").write_text("10\r\n2000\r\n30\r\n\r\n", "utf-8-sig")
    run("sample model -n 3 --depth depths.txt --out samples.npy")
    assert np.load("samples.npy").sum(1).tolist() == [10, 2000, 30]
    assert "each of the 4 samples; got 3" in run("sample model -n 4 --depth depths.txt --out a.npy")
    assert "got '1,500'" in run("sample model -n 2 --depth 1,500 --out a.npy")
