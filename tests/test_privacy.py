"""Nothing that fewer than five subjects share reaches a saved file or a sample."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

import partita
from conftest import quick_fit
from partita.data.privacy import PrivacyPolicy

NUMBER_PATTERN = re.compile(r"-?\d+(?:\.\d+)?(?:e[-+]?\d+)?")
seeds = st.integers(0, 2**32 - 1)


def make_visits(subject_count=60, visit_count=8, seed=0):
    """No heading says that a column identifies a person."""
    random = np.random.default_rng(seed)
    people = pd.DataFrame(
        {
            "holder": [f"qx{value}zv" for value in random.integers(10**6, 10**7, subject_count)],
            "street": [
                f"Lane {value} North" for value in random.integers(10**6, 10**7, subject_count)
            ],
            "height": random.normal(170, 9, subject_count).round(7),
            "condition": random.choice(["asthma", "gout", "none"], subject_count),
        }
    )
    table = people.loc[people.index.repeat(visit_count)].reset_index(drop=True)
    return table.assign(pulse=random.normal(70, 8, len(table)).round(7))


def describe(table, **options):
    return "\n".join(partita.inspect(table, **options)["description"])


@settings(max_examples=6, phases=[Phase.generate])
@given(seeds, st.sampled_from(["all", "required", "none"]), st.sampled_from([1, 6]))
def test_canaries_reach_no_file_tensor_or_sample(tmp_path_factory, seed, tokens, visit_count):
    random = np.random.default_rng(seed)
    table = make_visits(240 // visit_count, visit_count, seed)
    is_first = table.index < visit_count
    table["salary"] = random.lognormal(10, 0.4, len(table)).round(2)
    table["bonus"] = 0.0
    table["payout"] = np.nan
    table["group"] = random.choice(["a", "b"], len(table))
    lone_numbers = dict(
        zip(["salary", "bonus", "payout"], random.uniform(1e8, 1e9, 3), strict=True)
    )
    for name, value in lone_numbers.items():
        table.loc[is_first, name] = round(value, 2)
    table.loc[is_first, ["condition", "group"]] = "kuru-canary", "class-canary"
    texts = {*table["holder"], *table["street"], "kuru-canary", "class-canary"}
    numbers = np.r_[table["height"], table["pulse"], table["salary"].min()]

    directory = tmp_path_factory.mktemp("run")
    model = quick_fit(table, out=directory, tokens=tokens, label="group", updates=2)
    samples = model.sample(10_000, steps=1, seed=0)
    saved_numbers = []
    for path in (path for path in directory.rglob("*") if path.is_file()):
        content = path.read_bytes()
        assert not [text for text in texts if text.encode() in content], path
        if path.suffix == ".json":
            saved_numbers += map(float, NUMBER_PATTERN.findall(content.decode()))
    for tensor in load_file(directory / "model.safetensors").values():
        saved_numbers += tensor.ravel().tolist()
    assert not np.isin(numbers, saved_numbers).any()
    for value in lone_numbers.values():
        assert not np.isclose(saved_numbers, value, rtol=1e-6).any()
    assert not samples.isin(texts).any(axis=None)
    assert samples["salary"].max() < 1e6
    assert (samples["bonus"] == 0).all()
    assert samples["payout"].isna().all()


def test_column_that_determines_near_unique_columns_is_the_subject():
    table = make_visits()
    assert "60 subjects, identified by holder (if that is wrong" in describe(table)
    assert "identified by" not in describe(table, subject="none")
    assert quick_fit(table).sample(50, seed=0)["holder"].str.startswith("synthetic-").all()


def test_number_that_determines_derived_columns_is_not_the_subject():
    random = np.random.default_rng(0)
    age, price, quantity = random.integers([[18], [100], [1]], [[80], [400], [3]], (3, 400))
    table = pd.DataFrame({"age": age, "born": 2020 - age, "months": 12 * age, "price": price})
    assert "identified by" not in describe(table.assign(quantity=quantity, total=price * quantity))


def test_table_of_too_few_subjects_is_refused():
    with pytest.raises(partita.PartitaError, match="240 samples of 6 distinct subjects"):
        quick_fit(make_visits(6, 40))


def test_large_category_is_not_the_subject_unless_it_is_named():
    table = make_visits().drop(columns=["street", "height"])
    assert "holder (60)" in describe(table)
    assert "60 subjects, identified by holder\n" in describe(table, subject="holder") + "\n"
    with pytest.raises(partita.PartitaError, match="No column is named 'owner'"):
        describe(table, subject="owner")


def test_nearly_empty_text_column_stays_nearly_empty():
    table = make_visits(300, 1)
    table["remark"] = [f"remark {index}" if index < 9 else None for index in table.index]
    remarks = quick_fit(table).sample(1000, steps=0, seed=0)["remark"].dropna()
    assert len(remarks) == pytest.approx(30, abs=3)
    assert remarks.str.startswith("synthetic-").all()


def test_equal_rows_are_duplicates_only_where_chance_does_not_explain_them():
    random = np.random.default_rng(0)
    measured = pd.DataFrame(random.normal(size=(50, 3)).round(2), columns=["a", "b", "c"])
    description = describe(pd.concat([measured] * 5))
    assert "duplicate rows, which count once: 200" in description
    assert "identified by" not in description
    answers = pd.DataFrame(random.choice(["yes", "no"], (250, 5)), columns=list("abcde"))
    assert "duplicate" not in describe(answers)


def test_allowed_pair_needs_five_subjects():
    random = np.random.default_rng(0)
    brands = random.integers(0, 6, 3000)
    sizes = (brands + random.integers(0, 2, 3000)) % 6
    brands[:4], sizes[:4] = 0, 3
    table = pd.DataFrame({"brand": brands, "size": sizes}).map("v{}".format)
    samples = quick_fit(table).sample(10_000, steps=0, seed=0)
    assert len(samples.drop_duplicates()) == 12


def test_saved_bounds_lie_inside_the_range_and_tails_stay_realistic(tmp_path):
    values = np.random.default_rng(0).lognormal(0, 1, 2000).round(4)
    model = quick_fit(pd.DataFrame({"x": values}), tokens="none")
    model.save(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (column,) = config["codec"]["features"]["schema"]["columns"]
    ordered = np.sort(values)
    assert ordered[0] < column["low"] < ordered[4]
    assert ordered[-5] < column["high"] < ordered[-1]
    samples = model.sample(50_000, steps=0, seed=0)["x"]
    assert (samples > ordered[-10]).mean() == pytest.approx(10 / 2000, rel=0.4)
    assert (samples == samples.max()).mean() < 2e-4


@given(seeds, st.integers(1, 60), st.integers(1, 8), st.sampled_from([0, 5]))
def test_generalization_keeps_order_range_and_shared_values(seed, subject_count, size, offset):
    random = np.random.default_rng(seed)
    subjects = np.arange(subject_count).repeat(size)
    values = random.standard_t(2, len(subjects)) + offset
    values[random.random(len(values)) < 0.2] = offset
    policy = PrivacyPolicy(subjects)
    generalized = policy.generalize_values(values)
    is_shared = np.isin(values, policy.find_shared_values(values))
    np.testing.assert_array_equal(generalized[is_shared], values[is_shared])
    assert not np.isin(generalized, values[~is_shared]).any()
    if subject_count < 5:
        assert np.isnan(generalized).all()
    else:
        assert not ((generalized < values.min()) | (generalized > values.max())).any()
        order = np.lexsort([generalized, values])
        assert not (np.diff(generalized[order]) < 0).any()


def test_rare_parts_stay_present_without_their_values():
    parts = np.zeros((40, 12))
    parts[np.arange(12), np.arange(12)] = np.arange(1, 13) ** 2
    generalized = PrivacyPolicy.for_rows(40).generalize_parts(parts, parts > 0)
    np.testing.assert_array_equal(generalized > 0, parts > 0)
    assert len(np.unique(generalized[parts > 0])) == 1


def test_saved_relations_do_not_depend_on_one_outlier():
    def fit_constraints(day_count, price):
        random = np.random.default_rng(0)
        starts = pd.DatetimeIndex(random.choice(pd.bdate_range("2020", "2023"), 300))
        gaps, prices, counts = random.integers(1, [12, 8000, 10], (300, 3)).T
        starts = starts.delete(0).insert(0, pd.Timestamp("2023-01-02"))
        gaps[0], prices[0] = day_count, price
        ends = np.busday_offset(starts.to_numpy().astype("datetime64[D]"), gaps)
        table = {"start": starts, "end": ends, "price": prices / 100, "count": counts}
        table["total"] = prices * counts / 100
        return quick_fit(pd.DataFrame(table)).codec.constraints.numeric.constraints

    first, second = fit_constraints(437, 765_432), fit_constraints(611, 987_654)
    assert [c.residual_range for c in first if hasattr(c, "inputs")] == [(0, 0), (1, 11)]
    assert first == second
