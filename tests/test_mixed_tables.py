"""Tables with tokens and constraints, through `fit`, `sample` and `complete`."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import partita
import partita.sampling.sampler
from conftest import make_soils, quick_fit
from partita.data.codec import FitContext
from partita.data.dataset import Dataset
from partita.data.privacy import PrivacyPolicy
from partita.data.reading import read_data
from partita.data.tables.codec import TableCodec
from partita.data.tables.tokens import Tokenizer
from partita.data.vocabulary import TokenRule
from partita.priors.domains import Domains
from partita.settings import Settings
from partita.training.token_trial import prefers_tokens

JOB_CODES = [1110, 2450, 2457, 5120, 9999]


def make_orders(row_count=600, seed=0):
    """One constraint of each type. Age decides the plan, and the region the price."""
    random = np.random.default_rng(seed)
    town = random.integers(0, 12, row_count)
    age = random.integers(18, 90, row_count)
    start = pd.bdate_range("2024-01-01", periods=200)[random.integers(0, 200, row_count)]
    is_returned = random.random(row_count) < 0.3
    table = pd.DataFrame(
        {
            "age": age,
            "plan": np.where((age >= 60) == (random.random(row_count) < 0.9), "senior", "basic"),
            "region": [f"region {index // 4}" for index in town],
            "town": [f"town {index}" for index in town],
            "price": (10 + 30 * (town // 4) + 20 * random.random(row_count)).round(2),
            "quantity": random.integers(1, 6, row_count),
            "start": start,
            "end": start + pd.to_timedelta(random.integers(1, 12, row_count), "D"),
            "returned": np.where(is_returned, "yes", "no"),
            "reason": np.where(is_returned, random.choice(["late", "broken"], row_count), None),
            "job": random.choice(JOB_CODES, row_count),
            "score": np.where(
                random.random(row_count) < 0.1, -999, random.normal(50, 5, row_count).round(1)
            ),
        }
    )
    return table.assign(total=(table["price"] * table["quantity"]).round(2))


def assert_orders_are_valid(rows):
    np.testing.assert_allclose(rows["total"], rows["price"] * rows["quantity"], atol=1e-9)
    assert (rows["end"] - rows["start"]).dt.days.between(1, 11).all()
    assert (rows["start"].dt.day_of_week < 5).all()
    assert (rows["town"].str[5:].astype(int) // 4 == rows["region"].str[7:].astype(int)).all()
    assert (rows["reason"].isna() == (rows["returned"] == "no")).all()
    assert rows["job"].isin(JOB_CODES).all()
    assert ((rows["score"] == -999) | rows["score"].between(30, 70)).all()


@pytest.fixture(scope="module")
def order_model():
    return quick_fit(make_orders(), tokens="all", updates=120)


@pytest.fixture(scope="module", params=["gaussian", "dirichlet"])
def untrained_model(request):
    """Constraints must hold by construction. Some of this model's columns have no tokens."""
    return quick_fit(make_orders(), tokens="required", process=request.param, label="returned")


def test_every_sampler_keeps_every_constraint(untrained_model):
    for sampler in untrained_model.samplers:
        assert_orders_are_valid(untrained_model.sample(300, sampler=sampler, steps=2, seed=0))
    assert_orders_are_valid(untrained_model.sample(300, merge="label", seed=0))


def test_class_determines_missing_cells(untrained_model):
    assert untrained_model.sample(200, label="no", seed=0)["reason"].isna().all()
    assert (untrained_model.sample(200, fix={"reason": "late"}, seed=0)["returned"] == "yes").all()


def test_rows_of_batched_blocks_do_not_depend_on_count(order_model, monkeypatch):
    monkeypatch.setattr(partita.sampling.sampler, "_SINGLE_BLOCK_COUNT", 1)
    few, many = (order_model.sample(n, seed=0, steps=1) for n in (1500, 6000))
    pd.testing.assert_frame_equal(few, many[:1500], check_exact=True)
    assert_orders_are_valid(many)

    monkeypatch.setattr(partita.sampling.sampler, "_BLOCKS_PER_TABLE_BATCH", 1)
    unbatched = order_model.sample(6000, seed=0, steps=1)
    assert (unbatched.fillna("") == many.fillna("")).all(axis=1).mean() > 0.99


def test_prior_learns_dependence_between_columns(order_model):
    rows = order_model.sample(3000, seed=0)
    assert_orders_are_valid(rows)
    assert ((rows["age"] >= 60) == (rows["plan"] == "senior")).mean() == pytest.approx(
        0.9, abs=0.06
    )
    offsets = rows["price"] - 30 * rows["region"].str[7:].astype(int)
    assert offsets.between(10, 30).mean() > 0.75  # 1/3 if independent


def test_fix_conditions_earlier_columns_on_a_later_one(order_model):
    rows = order_model.sample(1000, fix={"plan": "senior"}, seed=0)
    assert (rows["age"] >= 60).mean() > 0.65  # 0.87 in the data, and 0.42 without the condition


@pytest.mark.parametrize("limits", ["65..75", (65, 75), "64.5..75.5"])
def test_fix_takes_a_range(order_model, limits):
    rows = order_model.sample(1000, fix={"age": limits}, seed=0)
    assert set(rows["age"]) == set(range(65, 76))
    assert (rows["plan"] == "senior").mean() > 0.75


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [("total", 100, 150), ("price", 41, 45), ("end", "2024-03-01", "2024-04-01"), ("age", 80, 99)],
)
def test_fixed_range_keeps_every_constraint(untrained_model, name, low, high):
    rows = untrained_model.sample(200, fix={name: f"{low}..{high}"}, steps=1, seed=0)
    assert_orders_are_valid(rows)
    assert rows[name].between(low, high).all()
    assert rows[name].nunique() > 5


@pytest.mark.parametrize("cell", [None, np.nan, "", "NA"])
def test_fix_takes_a_missing_cell(order_model, cell):
    rows = order_model.sample(200, fix={"reason": cell}, steps=1, seed=0)
    assert rows["reason"].isna().all()
    assert (rows["returned"] == "no").all()


def test_model_without_tokens_takes_a_range_and_a_missing_cell():
    table = make_soils(300)
    table.loc[table["sand"] < 30, "charge"] = np.nan
    model = quick_fit(table, tokens="none")
    assert model.sample(300, fix={"charge": None}, seed=0)["sand"].median() < 35
    rows = model.sample(300, fix={"sand": "60..80", "silt": "10..25"}, steps=0, seed=0)
    assert (rows["sand"].between(60, 80) & rows["silt"].between(10, 25)).all()
    np.testing.assert_allclose(rows[["sand", "silt", "clay"]].sum(axis=1), 100)


def test_fixed_total_is_met_exactly(order_model):
    rows = order_model.sample(200, fix={"total": 120}, steps=1, seed=0)
    assert_orders_are_valid(rows)
    assert (rows["total"] == 120).all()


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"town": "town 0", "region": "region 2"}, "town -> region"),
        ({"returned": "no", "reason": "late"}, "reason is missing where returned = no"),
        ({"returned": "yes", "reason": None}, "reason is present where returned = yes"),
        ({"price": 20, "quantity": 2, "total": 50}, r"total = price \* quantity"),
        ({"start": "2024-03-05", "end": "2024-03-01"}, "end >= start"),
        ({"start": "2024-03-02"}, "start is on Mon"),
        ({"age": "200..300"}, "overlaps 18..89"),
        ({"job": "3000..4000"}, "a value that the column takes"),
        ({"age": None}, "no training row lacks one"),
    ],
)
def test_contradictory_fix_names_the_constraint(order_model, cells, message):
    with pytest.raises(partita.PartitaError, match=message):
        order_model.sample(1, fix=cells)


@pytest.mark.parametrize("options", [{}, {"estimate": True, "draws": 3}])
def test_complete_keeps_observed_cells_and_every_constraint(untrained_model, options):
    truth = make_orders(200, seed=1)
    is_hidden = np.random.default_rng(0).random(truth.shape) < 0.2
    is_hidden[:, truth.columns.get_loc("returned")] = False
    partial = truth.mask(is_hidden)
    completed = untrained_model.complete(partial, steps=2, seed=0, **options)
    assert ((completed == partial) | partial.isna()).all(axis=None)
    assert completed.drop(columns="reason").notna().all(axis=None)
    assert (completed["reason"].isna() == (completed["returned"] == "no")).all()
    assert (completed["end"] >= completed["start"]).all()
    np.testing.assert_allclose(completed["total"], completed["price"] * completed["quantity"])
    is_determined = partial[["total", "quantity"]].notna().all(axis=1)
    np.testing.assert_allclose(completed["price"][is_determined], truth["price"][is_determined])


def test_saved_model_gives_the_same_rows(order_model, tmp_path):
    order_model.save(tmp_path)
    assert partita.load(tmp_path).sample(50, seed=0).equals(order_model.sample(50, seed=0))


def test_category_with_hundreds_of_values_stays_a_category():
    codes = [f"D{index:03}" for index in range(300)]
    table = pd.DataFrame({"diagnosis": codes * 6, "cost": np.random.default_rng(0).random(1800)})
    diagnoses = quick_fit(table, tokens="required").sample(3000, seed=0)["diagnosis"]
    assert diagnoses.isin(codes).all()
    assert diagnoses.nunique() > 290


def test_timestamps_keep_their_daily_pattern():
    random = np.random.default_rng(0)
    seconds = 86_400 * random.integers(0, 700, 2000) + random.normal(14, 5, 2000) % 24 * 3600
    table = pd.DataFrame({"time": pd.to_datetime(seconds.round(), unit="s")})
    samples = quick_fit(table, tokens="all").sample(5000, seed=0)
    real, synthetic = (rows["time"].dt.hour.between(10, 17).mean() for rows in (table, samples))
    assert synthetic == pytest.approx(real, abs=0.03)  # 0.58, where a uniform time gives 0.33


def test_table_of_categories_alone_is_sampled():
    rows = quick_fit(make_orders()[["region", "town"]]).sample(500, seed=0)
    assert len(rows.drop_duplicates()) == 12


def test_trial_tokenises_a_checkerboard_and_not_a_gaussian():
    def fit_codec(table):
        context = FitContext(prefers_tokens=prefers_tokens)
        return Dataset.from_raw(read_data(table, Settings()), Settings(), context).codec

    random = np.random.default_rng(0)
    gaussian = pd.DataFrame(random.normal(size=(1500, 4)) @ random.normal(size=(4, 4)))
    assert isinstance(fit_codec(gaussian), TableCodec)
    levels = random.integers(0, 8, (1500, 2))
    board = np.column_stack([levels, levels % 2]) + random.normal(0, 0.3, (1500, 4))
    assert fit_codec(pd.DataFrame(board.round())).dense is None


def list_constraints(table, **settings):
    lines = partita.inspect(table, **settings)["description"]
    return [line.removeprefix("constraint: ") for line in lines if line.startswith("constraint")]


def test_constraints_can_be_ignored_and_declared():
    table = make_orders()
    detected = set(list_constraints(table))
    for text in ("town->region", "town"):
        assert detected - set(list_constraints(table, ignored_constraints=[text])) == {
            "town -> region"
        }
    settings = {"ignored_constraints": ["all"], "constraints": ["total >= price"]}
    assert list_constraints(table, **settings) == ["total >= price"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"constraints": ["price >= total"]}, "price >= total"),
        ({"constraints": ["region -> town"]}, "region -> town"),
        ({"constraints": ["__import__('os').getcwd()"]}, "constraint"),
        ({"ignored_constraints": ["age >= job"]}, "The constraints are: .*town -> region"),
        ({"constraints": ["total >= price"], "tokens": "none"}, "a model that has tokens"),
    ],
)
def test_invalid_constraint_option_is_rejected(settings, message):
    with pytest.raises(partita.PartitaError, match=message):
        quick_fit(make_orders(), **settings)


def test_evaluate_counts_the_rows_that_violate_detected_constraints():
    synthetic = make_orders(300, seed=1)
    synthetic.loc[:9, "total"] += 1
    synthetic.loc[5:19, ["town", "region"]] = "town 0", "region 1"
    scores = partita.evaluate(make_orders(300), synthetic)
    assert scores["violations"] == 20
    assert scores["by_violation"]["town -> region"] == 15


def test_command_writes_digits_that_satisfy_the_constraints(run, tmp_path):
    make_orders().to_csv(tmp_path / "orders.csv", index=False)
    output = run("train orders.csv --out model --updates 2 --constraint total>=price")
    assert "constraint: town -> region" in output
    run("sample model -n 200 --fix age=60..70 --fix reason=NA --steps 1 --out rows.csv")
    rows = pd.read_csv(tmp_path / "rows.csv", parse_dates=["start", "end"])
    assert_orders_are_valid(rows)
    assert (rows["age"].between(60, 70) & (rows["returned"] == "no")).all()


@given(st.integers(0, 2**32 - 1), st.integers(0, 2), st.floats(0, 0.9))
def test_tokenizer_round_trip_restores_the_cells(seed, decimals, zero_fraction):
    random = np.random.default_rng(seed)
    cells = random.lognormal(3, 1, 1500).round(decimals)
    cells[random.random(1500) < zero_fraction] = 0
    cells[:20] = np.nan
    tokenizer = Tokenizer.fit(0, cells, decimals, (), PrivacyPolicy.for_rows(1500))
    tokens, intervals = tokenizer.encode(cells, random)
    decoded = tokenizer.decode(tokens, intervals.clip(-6, 6).mean(1))
    is_shared = np.isnan(cells) | (pd.Series(cells).groupby(cells).transform("size") >= 5)
    np.testing.assert_array_equal(decoded[is_shared], cells[is_shared])
    low, high = np.nanquantile(cells[cells > 0], [0.05, 0.9])  # the policy moves the extremes
    is_central = (cells > low) & (cells < high)
    np.testing.assert_allclose(decoded[is_central], cells[is_central], rtol=0.1)


@given(st.integers(0, 2**32 - 1))
def test_domains_never_reach_a_contradiction_on_a_chain_of_rules(seed):
    random = np.random.default_rng(seed)
    solutions = random.integers(0, 5, (4, 4))
    states = (np.arange(5), np.arange(5))
    rules = [TokenRule((i, i + 1), states, solutions[:, i : i + 2].copy()) for i in range(3)]
    domains = Domains([torch.ones(30, 5, dtype=torch.bool)] * 4, rules)
    rows = np.zeros((30, 4), int)
    for column in random.permutation(4):
        rows[:, column] = (domains.masks[column].numpy() * random.random((30, 5))).argmax(1)
        domains.assign(column, torch.from_numpy(rows[:, column]))
    for rule in rules:
        assert (rows[:, None, rule.columns] == rule.allowed).all(2).any(1).all()
