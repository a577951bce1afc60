"""The scores, the summary and the report of a table."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ks_2samp

import partita
from partita import PartitaError
from partita.data.tables.constraints.base import BaseConstraint
from partita.data.tables.schema import Schema
from partita.evaluation import table_violations
from partita.evaluation.summary import format_summary
from partita.evaluation.table_distances import compute_distance_scores, compute_ks_distance
from partita.evaluation.table_features import TreeFeatures, extract_tree_features
from partita.evaluation.table_figures import plot_tables
from partita.evaluation.table_metrics import compute_detection_auc, compute_exact_copy_scores
from partita.settings import Settings


class Ordering(BaseConstraint, frozen=True):
    lower: int
    upper: int

    @property
    def column_indices(self):
        return self.lower, self.upper

    def describe(self, schema):
        return " <= ".join(schema.modeled_columns[index].name for index in self.column_indices)

    def find_violations(self, matrix):
        return matrix[:, self.lower] > matrix[:, self.upper]


@pytest.fixture
def detected_constraints(monkeypatch):
    """The list that constraint detection returns, which is empty unless a test extends it."""
    constraints = []
    detected = SimpleNamespace(members=constraints)
    monkeypatch.setattr(table_violations.Constraints, "detect", lambda *_: detected)
    return constraints


def make_people(row_count=400, seed=0):
    """`income` depends on `kind`, and `age` on nothing."""
    generator = np.random.default_rng(seed)
    codes = generator.integers(0, 3, row_count)
    return pd.DataFrame(
        {
            "kind": np.array(["a", "b", "c"])[codes],
            "income": (10 * codes + generator.normal(size=row_count)).round(3),
            "age": generator.integers(18, 80, row_count),
        }
    )


def make_stays(row_count=400, seed=0):
    """Stays of 1 to 11 days that start on a weekday, on a quarter hour from 09:00 to 16:45."""
    generator = np.random.default_rng(seed)
    days = generator.choice(pd.bdate_range("2020-01-01", "2023-12-31"), row_count)
    start = days + pd.to_timedelta(15 * generator.integers(36, 68, row_count), "min")
    end = days + pd.to_timedelta(generator.integers(1, 12, row_count), "D")
    return pd.DataFrame({"start": start, "end": end})


def make_visits(seed):
    """Six visits each of 100 patients, whose `income` is constant."""
    people = make_people(100, seed).assign(patient=[f"p{seed}-{index}" for index in range(100)])
    noise = np.random.default_rng(seed).normal(size=600).round(3)
    return people.loc[people.index.repeat(6)].assign(pulse=70 + noise)


@pytest.mark.parametrize("subject", [None, "patient"])
def test_visits_of_other_subjects_score_as_chance(subject):
    scores = partita.evaluate(make_visits(0), make_visits(1), subject=subject)
    assert scores["auc"] < 0.65  # 0.5 ± 0.05 for 100 subjects, and over 0.9 with folds by row
    assert scores["violations"] == 0
    assert scores["by_column"].keys() == {"kind", "income", "age", "pulse"}


def test_folds_by_subject_detect_shift_and_accept_one_subject():
    shifted = make_visits(1).assign(pulse=lambda table: table["pulse"] + 3)
    for synthetic in (shifted, shifted.assign(patient="same")):
        assert partita.evaluate(make_visits(0), synthetic)["auc"] > 0.9


def test_baseline_without_train_has_other_subjects():
    scores = partita.evaluate(make_visits(0), make_visits(1), target="age")
    assert scores["real_utility"] < 0.1


def test_violations_count_each_row_once_and_list_each_cause():
    synthetic = make_people(seed=1)
    synthetic.loc[:4, "kind"] = "unknown"
    synthetic.loc[3:9, "age"] = -500
    synthetic.loc[10, "age"] = 100  # outside the real range, but near it
    scores = partita.evaluate(make_people(), synthetic)
    assert scores["violations"] == 10
    expected = [("value far out of range in age", 7), ("unknown category in kind", 5)]
    assert list(scores["by_violation"].items()) == expected
    assert "      5  unknown category in kind" in format_summary(scores).splitlines()


def test_rare_real_or_training_category_is_not_unknown():
    real, train, synthetic = (make_people(seed=seed) for seed in range(3))
    real.loc[0, "kind"] = "rare"
    train.loc[0, "kind"] = "rarer"
    synthetic.loc[:20, "kind"] = ["rare", "rarer"] * 10 + ["unknown"]
    scores = partita.evaluate(real, synthetic, train)
    assert scores["by_violation"] == {"unknown category in kind": 1}


def test_long_tails_give_violations_only_in_excess():
    def make_table(seed):
        generator = np.random.default_rng(seed)
        table = pd.DataFrame(generator.standard_cauchy((400, 20))).add_prefix("x")
        return table.assign(word=[f"w{rank}" for rank in generator.zipf(1.6, 400)])

    real, holdout = make_table(0), make_table(1)
    assert not set(holdout["word"]) <= set(real["word"])
    assert partita.evaluate(real, holdout)["violations"] == 0
    holdout.loc[:99, ["x0", "word"]] = 1e9, "unknown"
    counts = partita.evaluate(real, holdout)["by_violation"]
    assert counts.keys() == {"unknown category in word", "value far out of range in x0"}
    assert min(counts.values()) >= 100


def test_numeric_constraint_is_counted_and_seen_by_classifier(detected_constraints):
    def make_table(seed, offset):
        lower = np.random.default_rng(seed).normal(size=300)
        return pd.DataFrame({"lower": lower, "upper": lower + offset})

    real, synthetic = make_table(0, 1e-6), make_table(1, -1e-6)
    assert partita.evaluate(real, synthetic)["auc"] < 0.6
    detected_constraints.append(Ordering(0, 1))
    scores = partita.evaluate(real, synthetic)
    assert (scores["auc"], scores["by_violation"]) == (1, {"lower <= upper": 300})
    assert partita.evaluate(real, make_table(1, 1e-6))["by_violation"] == {"lower <= upper": 0}


def test_label_is_last_category_if_synthetic_table_has_it(detected_constraints):
    real, synthetic = (make_people(seed=seed).assign(flag=["x", "y"] * 200) for seed in range(2))
    unlabeled = partita.evaluate(real, synthetic.drop(columns="kind"), label="kind")
    assert unlabeled["by_column"].keys() == {"income", "age", "flag"}
    detected_constraints.append(Ordering(3, 1))
    scores = partita.evaluate(real, synthetic.assign(kind="a"), label="kind")
    assert scores["by_violation"] == {"kind <= age": 0}
    assert scores["auc"] > 0.75


def test_copies_of_real_or_training_rows_get_caution():
    real, train, independent = (make_people(seed=seed) for seed in range(3))
    for scores in (partita.evaluate(real, real), partita.evaluate(real, real, real)):
        assert (scores["exact_copies"], scores["real_duplicates"]) == (1, 0)
        assert scores["caution"].startswith("100% of the synthetic rows are copies")
    mixture = pd.concat([real[:40], train[:60], independent[:300]])
    assert partita.evaluate(real, mixture, train)["exact_copies"] == 0.25


@given(st.integers(0, 20), st.sampled_from([2, 5, 10, 30]))
def test_chance_copies_of_discrete_rows_get_no_caution(seed, value_count):
    matrices = np.random.default_rng(seed).integers(0, value_count, (3, 500, 3)).astype(float)
    matrices[matrices == 0] = np.nan
    scores = compute_exact_copy_scores(*matrices)
    assert scores["exact_copies"] == pytest.approx(scores["real_duplicates"], abs=0.08)
    assert "caution" not in scores


@pytest.mark.parametrize(
    ("column", "unit", "min_auc"),
    [("end", "D", 0.7), ("start", "h", 0.7), ("start", "min", 0.9)],
)
def test_classifier_detects_jittered_dates(column, unit, min_auc):
    synthetic = make_stays(seed=1)
    synthetic[column] += pd.to_timedelta(np.random.default_rng(0).integers(-12, 13, 400), unit)
    assert partita.evaluate(make_stays(), synthetic)["auc"] > min_auc


def test_classifier_detects_weekends_and_accepts_holdout():
    real, holdout = make_stays(), make_stays(seed=1)
    assert partita.evaluate(real, holdout)["auc"] == pytest.approx(0.5, abs=0.06)
    assert partita.evaluate(real, holdout + pd.Timedelta(days=2))["auc"] > 0.8


def test_classifier_sees_category_with_hundreds_of_values():
    def make_table(seed, step):
        codes = np.random.default_rng(seed).choice(np.arange(0, 400, step), 3000)
        return pd.DataFrame({"code": [f"c{code:03}" for code in codes], "constant": 1.0})

    real = make_table(0, 1)
    assert partita.evaluate(real, make_table(1, 1), label="code")["auc"] < 0.54
    assert partita.evaluate(real, make_table(1, 2), label="code")["auc"] > 0.72


@given(st.integers(0, 1000))
def test_tree_features_of_numbers_are_their_values(seed):
    values = np.random.default_rng(seed).normal(size=(30, 3))
    schema, matrix = Schema.infer(pd.DataFrame(values), Settings())
    features = extract_tree_features([matrix[:10], matrix[10:]], schema)
    np.testing.assert_array_equal(np.vstack(features.matrices), values)
    assert not features.is_categorical.any()


@given(*[st.lists(st.integers(-5, 5), min_size=2, max_size=30)] * 2)
def test_ks_distance_matches_scipy(real, other):
    expected = ks_2samp(real, other, method="asymp").statistic
    assert compute_ks_distance(np.array(real), np.array(other)) == pytest.approx(expected)


def test_distances_are_exact_and_sorted_worst_first():
    real = pd.DataFrame({"x": [0.5, 1.5] * 20, "side": ["a", "b"] * 20, "kind": "p"})
    synthetic = real.assign(side=["b", "a"] * 20, kind=["p"] * 30 + [None] * 10)
    schema, matrix = Schema.infer(real, Settings())
    scores = compute_distance_scores(matrix, schema.parse_table(synthetic), schema)
    assert list(scores["by_column"].items()) == [("kind", 0.25), ("x", 0), ("side", 0)]
    assert scores["worst_pairs"] == [["x", "side", 1], ["x", "kind", 0.25], ["side", "kind", 0.25]]
    assert (scores["column_distance"], scores["pair_distance"]) == (0.25 / 3, 0.5)


@pytest.mark.parametrize(("target", "metric"), [("kind", "auc"), ("income", "r2")])
def test_utility_is_lost_with_shuffled_target(target, metric):
    real, train, synthetic = (make_people(seed=seed) for seed in range(3))
    scores = partita.evaluate(real, synthetic, target=target)
    assert scores["utility_metric"] == metric
    assert min(scores["utility"], scores["real_utility"]) > 0.97
    synthetic[target] = synthetic[target].to_numpy()[::-1]
    scores = partita.evaluate(real, synthetic, train, target=target)
    assert scores["utility"] < 0.65 < 0.97 < scores["real_utility"]


@pytest.mark.parametrize("value", ["a", None])
def test_utility_of_constant_or_missing_target_is_chance(value):
    scores = partita.evaluate(make_people(), make_people(seed=1).assign(kind=value), target="kind")
    assert scores["utility"] == 0.5
    assert scores["real_utility"] > 0.97


def test_invalid_target_is_rejected():
    table = make_people().assign(constant=1.5)
    images = np.zeros((12, 8, 8, 3), np.uint8)
    for data, target, message in [
        (table, "incom", r"`target` must be a column that is scored, such as \['income'.*'incom'"),
        (table, "constant", "at least 2 distinct values in the real test rows; 'constant' has 1"),
        (images, "kind", "`target=kind` applies only to a table"),
    ]:
        with pytest.raises(PartitaError, match=message):
            partita.evaluate(data, data, target=target)


def test_command_distinguishes_target_column_from_setting(run):
    make_people().to_csv("real.csv", index=False)
    scores = json.loads(run("evaluate real.csv real.csv --label kind --target kind --json"))
    assert (scores["utility"], scores["utility_metric"]) == (pytest.approx(1, abs=0.01), "auc")
    error = run("evaluate real.csv real.csv --set target=noise")
    assert "--set target=noise applies only to `train`" in error


def test_figure_shows_category_names_and_dates_in_given_order():
    table = make_stays().assign(kind=[r"$\broken{$", "plain", "plain", None] * 100)
    schema, matrix = Schema.infer(table, Settings())
    figure = plot_tables({"real": matrix}, schema, [2, 1])
    figure.draw_without_rendering()
    categories, dates = figure.subfigs[1].axes
    labels = [label.get_text() for label in categories.get_yticklabels()]
    assert labels == ["plain", r"$\broken{$", "(missing)"]
    assert [label.get_text()[:5] for label in dates.get_xticklabels()] == ["2020-", "2023-"]


def test_report_escapes_names_and_lists_worst_column_first(tmp_path):
    real, synthetic = (make_people(seed=i).rename(columns={"kind": "<b>"}) for i in range(2))
    synthetic.loc[:199, "<b>"] = "unknown"
    partita.evaluate(real, synthetic, report=tmp_path / "report.html")
    html = (tmp_path / "report.html").read_text()
    assert "<b>" not in html
    assert "<td>200</td><td>unknown category in &lt;b&gt;</td>" in html
    assert html.index("<td>&lt;b&gt;</td>") < html.index("<td>income</td>")


def test_auc_error_matches_spread_over_data_sets():
    def measure_auc(seed):
        real, synthetic = np.random.default_rng(seed).normal(size=(2, 60, 2))
        return compute_detection_auc(TreeFeatures([real, synthetic + 0.3], np.zeros(2, bool)))

    aucs, errors = np.transpose([measure_auc(seed) for seed in range(24)])
    assert np.sqrt(np.square(errors).mean()) == pytest.approx(aucs.std(ddof=1), rel=0.25)
