"""Censored cells, scattered totals, and classes with their own ranges."""

import msgspec
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import partita
from conftest import TINY_MLP, make_counts, quick_fit
from partita.data.columns.category import Category
from partita.data.columns.censored import CensoredNumber
from partita.data.tables.concentrations import are_concentrations
from partita.data.tables.schema import Schema
from partita.settings import make_settings

OXIDES = ["SiO2", "Al2O3", "FeO", "MgO", "CaO"]
MINERALS = {
    "olivine": [40, np.nan, 15, 45, 0.2],
    "feldspar": [56, 30, 0.5, np.nan, 13],
    "apatite": [0.5, np.nan, 1, 0.3, 94],
}


def make_concentrations(row_count=400, seed=0):
    random = np.random.default_rng(seed)
    logarithms = random.normal(size=(row_count, 1)) + 0.2 * random.normal(size=(row_count, 3))
    return pd.DataFrame(np.exp(logarithms) * [1, 40, 300], columns=["Cd", "Zn", "Pb"]).round(3)


def censor_cells(values, is_censored, text):
    return values.astype("str").mask(is_censored, text)


def make_minerals(row_count=600, seed=0):
    """Apatite is rare, and has totals near 96. Half of the olivines lack CaO."""
    random = np.random.default_rng(seed)
    names = random.choice(list(MINERALS), row_count, p=[0.5, 0.43, 0.07])
    means = np.array([MINERALS[name] for name in names])
    parts = means * random.lognormal(0, 0.1, means.shape)
    totals = np.nansum(means, 1) + random.normal(0, 0.7, row_count)
    table = pd.DataFrame(parts * (totals / np.nansum(parts, 1))[:, None], columns=OXIDES).round(2)
    table.loc[(names == "olivine") & (random.random(row_count) < 0.5), "CaO"] = np.nan
    return table.assign(Total=table.sum(axis=1).round(2), mineral=names)


def infer_column(cells):
    return Schema.infer(pd.DataFrame({"x": cells}), make_settings())[0].columns[0]


def describe_compositions(table):
    return [line for line in partita.inspect(table)["description"] if "composition" in line]


@pytest.fixture(scope="module")
def censored_table():
    table = make_concentrations()
    limits = np.where(np.arange(len(table)) % 2, 0.3, 0.6)
    return table.assign(
        Cd=censor_cells(table["Cd"], table["Cd"] < limits, pd.Series(limits).map("<{}".format)),
        Zn=censor_cells(table["Zn"], table["Zn"] < 20, "bdl"),
        Pb=censor_cells(table["Pb"], table["Pb"] > 900, ">900"),
    )


@pytest.fixture(scope="module")
def censored_model(censored_table, tmp_path_factory):
    quick_fit(censored_table).save(directory := tmp_path_factory.mktemp("censored") / "model")
    return partita.load(directory)


@pytest.fixture(scope="module", params=["required", "all"])
def mineral_model(request, tmp_path_factory):
    """It is all but untrained, as ranges and totals must hold by construction."""
    model = quick_fit(make_minerals(), label="mineral", tokens=request.param)
    model.save(directory := tmp_path_factory.mktemp("minerals") / "model")
    return partita.load(directory)


@settings(max_examples=10)
@given(
    st.sampled_from(["<0.5", "< 0.25", "≤1", "bdl", "BDL", "n.d.", "ND", "<LOD", ">99", ">ULOQ"]),
    st.integers(5, 200),
    st.sampled_from(["{}", "{}.5", "{}.25 mg/L"]),
)
def test_censored_column_round_trips_its_spelling(text, count, template):
    cells = pd.Series([text] * count + [template.format(index % 20 + 2) for index in range(100)])
    column = infer_column(cells)
    assert [limit.text for limit in column.limits] == [text]
    assert column.format_cells(column.parse_cells(cells)).tolist() == cells.tolist()


@pytest.mark.parametrize("labels", [["<18", "18-64", ">64"], ["<=50K", ">50K"], ["ND", "SD"]])
def test_labels_that_resemble_limits_are_categories(labels):
    assert type(infer_column(labels * 10)) is Category


def test_limits_of_few_subjects_are_not_stored():
    table = make_concentrations(200).assign(patient=np.arange(200) // 10)
    table["Cd"] = censor_cells(table["Cd"], table["patient"] < 4, "<0.0123")
    codec = quick_fit(table, subject="patient").codec
    assert codec.schema.numbers[0].limits == ()
    assert b"0123" not in msgspec.json.encode(codec.schema)


def test_limits_of_single_rows_are_pooled():
    cells = [f"<0.{index}" for index in range(301, 341)] + list(map(str, range(1, 61)))
    column = infer_column(cells)
    assert isinstance(column, CensoredNumber)
    assert [limit.text for limit in column.limits] == ["<0.32"]
    assert (column.format_cells(column.parse_cells(pd.Series(cells))) == "<0.32").sum() == 40


def test_samples_are_censored_as_often_as_data(censored_model, censored_table):
    rows = censored_model.sample(3000, seed=0)
    for name, text in [("Cd", "<0.3"), ("Cd", "<0.6"), ("Zn", "bdl"), ("Pb", ">900")]:
        expected = (censored_table[name] == text).mean()
        assert (rows[name] == text).mean() == pytest.approx(expected, abs=0.03)
    measured = rows.apply(pd.to_numeric, errors="coerce")
    assert measured["Cd"].min() >= 0.3
    assert measured["Zn"].min() >= 20
    assert measured["Pb"].max() <= 900


def test_fix_takes_a_limit(censored_model):
    rows = censored_model.sample(20, fix={"Cd": "<0.6", "Zn": "bdl"}, seed=0)
    assert rows[["Cd", "Zn"]].drop_duplicates().to_numpy().tolist() == [["<0.6", "bdl"]]


def test_complete_samples_within_intervals(censored_model, censored_table):
    table = censored_table.copy()
    table.loc[::7, "Zn"] = None
    filled = censored_model.complete(table, seed=0)
    measured = table.apply(pd.to_numeric, errors="coerce")
    pd.testing.assert_frame_equal(filled.where(measured.notna()), measured)
    assert (filled > 0).all(axis=None)
    assert (filled["Cd"][table["Cd"] == "<0.3"] < 0.3).all()
    assert (filled["Cd"][table["Cd"] == "<0.6"] < 0.6).all()
    assert (filled["Zn"][table["Zn"] == "bdl"] < measured["Zn"].min()).all()
    assert (filled["Pb"][table["Pb"] == ">900"] > 900).all()


def test_complete_keeps_censored_cells_of_other_columns(censored_model, censored_table):
    filled = censored_model.complete(censored_table, columns=["Cd"], seed=0)
    assert filled["Cd"].dtype == float
    pd.testing.assert_frame_equal(filled[["Zn", "Pb"]], censored_table[["Zn", "Pb"]])


@pytest.mark.parametrize("is_trained_censored", [True, False])
def test_complete_is_more_accurate_than_half_the_limit(is_trained_censored):
    truth = make_concentrations()
    is_censored = truth["Cd"] < 0.5
    table = truth.assign(Cd=censor_cells(truth["Cd"], is_censored, "<0.5"))
    model = quick_fit(table if is_trained_censored else truth)
    half, draw, estimate = (
        np.log(values / truth["Cd"])[is_censored].abs().mean()
        for values in (
            0.25,
            model.complete(table, seed=0)["Cd"],
            model.complete(table, estimate=True, seed=0)["Cd"],
        )
    )
    assert estimate < draw < 0.8 * half


def test_command_keeps_decimal_commas_of_censored_column(run, tmp_path, censored_table):
    text = censored_table.to_csv(sep=";", index=False).replace(".", ",")
    (tmp_path / "lab.csv").write_text(text)
    quick_fit(tmp_path / "lab.csv", network=TINY_MLP, decimal="comma").save(tmp_path / "model")
    run("sample model -n 100 --out made.csv")
    assert "<0,6;" in (made := (tmp_path / "made.csv").read_text())
    assert "." not in made
    run("complete model lab.csv --out filled.csv")
    filled = pd.read_csv(tmp_path / "filled.csv", sep=";", decimal=",")
    assert filled.dtypes.tolist() == [float] * 3


def test_samples_keep_distribution_of_totals(mineral_model):
    table = make_minerals()
    for name, real in table.groupby("mineral"):
        rows = mineral_model.sample(500, label=name, seed=0)
        np.testing.assert_allclose(rows[OXIDES].sum(axis=1), rows["Total"], atol=1e-9)
        assert stats.ks_2samp(rows["Total"], real["Total"]).statistic < 0.2


def test_classes_keep_their_ranges_and_blanks(mineral_model):
    for name, real in make_minerals().groupby("mineral"):
        rows, real = mineral_model.sample(500, label=name, seed=0)[OXIDES], real[OXIDES]
        assert not ((rows < real.min()) | (rows > real.max())).any(axis=None)
        np.testing.assert_allclose(rows.isna().mean(), real.isna().mean(), atol=0.07)


@pytest.mark.parametrize("options", [{}, {"estimate": True, "draws": 3}])
def test_complete_reaches_stated_total(mineral_model, options):
    table = make_minerals(60, seed=1)
    table.loc[::2, ["SiO2", "CaO"]] = np.nan
    table.loc[::3, "Total"] = np.nan
    filled = mineral_model.complete(table, seed=0, **options)
    pd.testing.assert_frame_equal(filled.where(table.notna()), table)
    np.testing.assert_allclose(filled[OXIDES].sum(axis=1), filled["Total"], atol=1e-9)


def test_censored_parts_count_as_zero_in_total():
    table = make_minerals().drop(columns="mineral")
    is_censored = table["FeO"] < 0.5
    table["Total"] = (table["Total"] - table["FeO"] * is_censored).round(2)
    table["FeO"] = censor_cells(table["FeO"], is_censored, "<0.5")
    rows = quick_fit(table).sample(300, seed=0)
    assert (rows["FeO"] == "<0.5").any()
    sums = rows[OXIDES].apply(pd.to_numeric, errors="coerce").sum(axis=1)
    np.testing.assert_allclose(sums, rows["Total"], atol=1e-9)


@settings(max_examples=15)
@given(st.integers(3, 10), st.sampled_from([1, 100]), st.integers(0, 2**16))
def test_detection_finds_scattered_total_among_other_columns(part_count, nominal, seed):
    random = np.random.default_rng(seed)
    parts = random.dirichlet(np.full(part_count, 4), 200) * random.normal(1, 0.01, (200, 1))
    others = random.gamma(3, 0.1, (200, 2))
    table = pd.DataFrame(nominal * np.c_[others[:, 0], parts, others[:, 1]]).round(4)
    assert describe_compositions(table) == [
        f"composition 1..{part_count}: {part_count} parts that add up to about {nominal}"
    ]


def test_detection_rejects_independent_columns_that_sum_to_about_100():
    table = pd.DataFrame(np.random.default_rng(0).normal(25, 1, (300, 4))).round(2)
    assert describe_compositions(table) == []


def test_normalized_analyses_with_blanks_keep_their_total():
    parts = make_minerals()[OXIDES].assign(Al2O3=lambda table: table["Al2O3"].fillna(0.1))
    parts = parts.div(parts.sum(axis=1), axis=0).mul(100).round(2)
    assert describe_compositions(parts) == [
        "composition SiO2..CaO: 5 parts that add up to about 100"
    ]


@pytest.mark.parametrize(("part_count", "qualifier"), [(5, ""), (4, "at most ")])
def test_composition_is_detected_from_few_complete_rows(part_count, qualifier):
    random = np.random.default_rng(0)
    parts = random.multinomial(1000, random.dirichlet([8, 5, 3, 2, 0.3], 600)) / 10
    parts[random.random(600) < 0.9] = np.nan
    table = pd.DataFrame(parts[:, :part_count]).assign(cells=random.normal(4000, 500, 600))
    assert describe_compositions(table) == [
        f"composition 0..{part_count - 1}: {part_count} parts that add up to {qualifier}100"
    ]


def test_whole_number_concentrations_are_not_counts():
    counts = pd.DataFrame(make_counts(200)).iloc[:, :4]
    assert len(describe_compositions(counts)) == 1
    assert describe_compositions(counts.set_axis(["Ba", "Cr", "Ni", "Sr"], axis=1)) == []


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["SiO2", "Sr88", "Cu_ICP"], True),
        (["lead (mg/kg)", "zinc_ppm", "nitrate µg/L"], True),
        (["A", "B", "C", "D"], False),
        (["S1", "S2", "S3"], False),
        (["OTU1", "OTU2", "OTU3"], False),
        (["Bacteroides", "Prevotella", "Blautia"], False),
    ],
)
def test_concentrations_are_recognized_by_heading(names, expected):
    assert are_concentrations(names) is expected


def test_samples_are_all_censored_if_too_few_cells_are_measured():
    table = make_concentrations(40).assign(Au=["<1"] * 38 + ["2", "3"])
    assert set(quick_fit(table, tokens="required").sample(100, steps=0)["Au"]) == {"<1"}


def test_stated_total_excludes_a_part_that_is_written_as_censored():
    parts = make_minerals().query("mineral == 'feldspar'")[["SiO2", "FeO", "Al2O3", "CaO"]]
    is_censored = parts["FeO"] < 0.48
    table = parts.assign(
        FeO=censor_cells(parts["FeO"], is_censored, "<0.48"),
        Total=(parts.sum(axis=1) - parts["FeO"] * is_censored).round(2),
    )
    codec = quick_fit(table).codec
    (total,) = codec.constraints.totals
    matrix = codec.schema.parse_table(table.head(1))
    matrix[0, 1] = 0.3  # between the limit's code and the lowest measurement
    limits = np.array([-np.inf, np.inf])[:, None, None] * np.ones(matrix.shape)
    mask = np.zeros(matrix.shape, bool)
    total.close_parts(codec.schema, matrix, np.array([np.nan]), limits, mask, mask)
    row = codec.schema.format_table(matrix).iloc[0]
    assert row["FeO"] == "<0.48"
    assert row["Total"] == pytest.approx(row[["SiO2", "Al2O3", "CaO"]].sum())
