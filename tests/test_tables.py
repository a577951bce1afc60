"""Column types, compositions, rounding and the table codec."""

import msgspec
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import partita
from conftest import make_bars, make_soils
from partita import PartitaError
from partita.data.columns.category import Category
from partita.data.columns.censored import CensoredNumber
from partita.data.columns.date import Date
from partita.data.columns.duration import Duration
from partita.data.columns.identifier import Identifier
from partita.data.columns.number import Number, count_decimals
from partita.data.columns.registry import COLUMN_TYPES, Column
from partita.data.columns.type_inference import infer_columns
from partita.data.dataset import Dataset
from partita.data.privacy import PrivacyPolicy
from partita.data.reading import read_data
from partita.data.tables.codec import TableCodec
from partita.data.tables.depths import resample_to_depth
from partita.data.tables.rounding import apportion, round_stochastically
from partita.data.tables.schema import Schema
from partita.runtime import rng
from partita.settings import make_settings

EXAMPLE_CELLS = {
    Identifier: [f"farm {index}" for index in range(20)],
    Date: [f"{day}/01/2020" for day in range(10, 30)],
    Duration: [f"{hour:02}:30" for hour in range(20)],
    CensoredNumber: ["<0.5"] * 5 + [f"{index % 4}.5" for index in range(20)],
    Number: [index / 4 for index in range(20)],
    Category: ["red", "grey"] * 10,
}


def fit_codec(table, **settings):
    settings = make_settings(**settings)
    schema, matrix = Schema.infer(pd.DataFrame(table), settings)
    policy = PrivacyPolicy.for_rows(len(matrix))
    return TableCodec.fit(schema, matrix, settings, policy)


def infer_schema(table, **settings):
    codec, _ = fit_codec(table, **settings)
    return codec.schema


def find_compositions(table, **settings):
    compositions = infer_schema(table, **settings).compositions
    return [(found.start, found.stop, found.total) for found in compositions]


def infer_column(name, cells, **settings):
    (column,) = infer_columns(pd.DataFrame({name: cells}), make_settings(**settings))
    return column


@pytest.mark.parametrize("column_type", COLUMN_TYPES)
def test_column_type_is_inferred_and_serialized(column_type):
    column = infer_column("x", EXAMPLE_CELLS[column_type])
    assert type(column) is column_type
    assert msgspec.json.decode(msgspec.json.encode(column), type=Column) == column


@pytest.mark.parametrize(
    "column_type", [column_type for column_type in COLUMN_TYPES if column_type is not Identifier]
)
def test_format_cells_inverts_parse_cells(column_type):
    cells = pd.Series([None, *EXAMPLE_CELLS[column_type]])
    column = infer_column("x", cells)
    values = column.parse_cells(cells)
    assert np.isnan(values).tolist() == cells.isna().tolist()
    pd.testing.assert_series_equal(pd.Series(column.format_cells(values)), cells)


@pytest.mark.parametrize(
    ("settings", "expected_type"),
    [
        ({}, Identifier),
        ({"numbers": ["site_id"]}, Number),
        ({"numbers": ["site_id"], "categories": ["site_id"]}, Category),
        ({"categories": ["site_id"], "ids": ["site_id"]}, Identifier),
    ],
)
def test_requested_column_type_overrides_inference(settings, expected_type):
    assert type(infer_column("site_id", [10, 20] * 10, **settings)) is expected_type


@pytest.mark.parametrize("data", [make_soils(60), make_bars(60)[0]], ids=["table", "images"])
def test_inspect_matches_training_description(data):
    labels, settings = np.arange(60) % 2, make_settings()
    dataset = Dataset.from_raw(read_data(data, settings, labels), settings)
    report = partita.inspect(data, labels)
    notes = [note for note in dataset.notes if not note.startswith("tokenised")]
    assert (report["description"], report["classes"]) == (notes, dataset.classes)


@given(
    st.lists(
        st.tuples(st.integers(2, 12), st.sampled_from([1, 24, 100, 10**6]), st.integers(0, 2)),
        min_size=1,
        max_size=3,
    ),
    st.integers(2, 5),
    st.integers(0, 1000),
)
def test_detection_finds_rounded_compositions_among_other_columns(layouts, digit_count, seed):
    generator = np.random.default_rng(seed)
    blocks, expected = [], []
    for part_count, total, unrelated_count in layouts:
        blocks.append(generator.gamma(3, 5, (200, unrelated_count)).round(1))
        start = sum(block.shape[1] for block in blocks)
        decimals = max(digit_count + 1 - int(np.log10(total)), 0)
        blocks.append((total * generator.dirichlet(np.ones(part_count), 200)).round(decimals))
        expected.append((start, start + part_count, total))
    assert find_compositions(np.hstack(blocks)) == expected


def test_detection_includes_trace_parts_and_excludes_tiny_unrelated_columns():
    generator = np.random.default_rng(0)
    parts = 100 * generator.dirichlet([0.01, 50, 30, 20, 0.01], 300)
    unrelated = generator.random((300, 1)) / 100
    assert find_compositions(np.hstack([unrelated, parts, unrelated])) == [(1, 6, 100)]


def test_detection_distinguishes_counts_from_measurements():
    generator = np.random.default_rng(0)
    assert find_compositions(generator.normal([1000, 2000, 7], 0.5, (300, 3)).round(2)) == []
    assert find_compositions(generator.gamma(2, 1, (300, 5))) == []
    assert find_compositions(generator.poisson([3, 50, 7], (300, 3))) == [(0, 3, None)]


def test_detection_finds_parts_with_remainder():
    parts = np.random.default_rng(0).dirichlet([9, 5, 3, 0.5], 300)[:, :3]
    (composition,) = infer_schema((100 * parts).round(1)).compositions
    assert (composition.stop, composition.total, composition.remainder) == (3, 100, True)


def test_detection_excludes_adjacent_constant_columns(soils):
    for years in (2020, 2019 + soils.index % 3):
        table = soils.loc[:, "sand":"clay"]
        table.insert(0, "year", years)
        assert find_compositions(table.assign(year_copy=years)) == [(1, 4, 100)]


def test_detection_tests_few_totals_among_many_independent_columns(monkeypatch):
    calls = []
    target = "partita.data.tables.composition_detection.find_constant_total"
    monkeypatch.setattr(target, lambda *arguments: calls.append(None))
    find_compositions(pd.DataFrame(np.random.default_rng(0).poisson(9, (40, 500))))
    assert len(calls) < 1000


def test_detection_rejects_integers_without_common_depth():
    generator = np.random.default_rng(0)
    table = {
        "age": generator.integers(18, 80, 300),
        "income": generator.integers(10**4, 10**5, 300),
        "children": generator.poisson(1.5, 300),
    }
    assert find_compositions(table) == []


@pytest.mark.parametrize("column_count", [1, 2])
def test_detection_rejects_nearly_constant_columns(column_count):
    table = pd.DataFrame(
        {f"visits{index}": 1 + (np.arange(400) % 200 == index) for index in range(column_count)}
    )
    table["weight"] = np.random.default_rng(0).normal(0, 9, 400).round(1)
    assert partita.inspect(table)["description"] == [f"400 samples, {column_count + 1} columns"]


def test_parts_setting_overrides_detection(soils):
    table = soils.drop(columns="kind")
    assert find_compositions(table) == [(0, 3, 100)]
    assert find_compositions(table, parts=["sand..clay"]) == [(0, 3, 100)]
    assert find_compositions(table, parts=["none"]) == []


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (["clay..sand"], r"must be FIRST\.\.LAST.*got clay\.\.sand"),
        (["sand..silt=10"], "Give a total"),
        (["sand..charge"], "negative"),
        (["sand..clay", "sand..clay"], "overlap"),
    ],
)
def test_parts_setting_rejects_invalid_range(soils, parts, message):
    with pytest.raises(PartitaError, match=message):
        find_compositions(soils.drop(columns="kind"), parts=parts)


def test_parts_setting_rejects_table_without_numbers(soils):
    with pytest.raises(PartitaError, match="no numeric columns"):
        find_compositions(soils[["kind"]], parts=["sand..clay"])


@given(
    st.lists(st.one_of(st.just(0.0), st.floats(1e-12, 1e6)), min_size=1, max_size=40).filter(any),
    st.one_of(st.integers(0, 50), st.integers(0, 10**13)),
)
def test_apportion_preserves_total_zeros_and_proportions(weights, total):
    weights = np.array(weights)
    (parts,) = apportion(weights[None], np.array([float(total)]))
    is_positive = weights > 0
    assert parts.sum() == total
    assert (parts == parts.round()).all()
    assert not parts[~is_positive].any()
    if total >= is_positive.sum():
        assert parts[is_positive].min() >= 1
    assert parts.min() >= 0
    assert np.abs(parts - weights / weights.sum() * total).max() <= is_positive.sum()


@given(st.lists(st.integers(0, 50), min_size=2, max_size=8).filter(any), st.integers(1, 40))
def test_stochastic_rounding_is_unbiased_and_preserves_sums_and_zeros(weights, total):
    quotas = np.array(weights) / sum(weights) * total
    rounded = round_stochastically(np.tile(quotas, (2000, 1)), np.random.default_rng(0))
    assert (rounded.sum(1) == total).all()
    assert not rounded[:, quotas == 0].any()
    np.testing.assert_allclose(rounded.mean(0), quotas, atol=0.05)


@pytest.mark.parametrize("depth", [10, 99, 250])
def test_resample_to_depth_matches_exact_distribution(depth):
    counts = np.array([60.0, 0, 30, 10, np.nan])
    resampled = resample_to_depth(np.tile(counts, (5000, 1)), depth, np.random.default_rng(0))
    assert (np.nansum(resampled, 1) == depth).all()
    assert np.isnan(resampled[:, 4]).all()
    if depth <= 100:
        expected = stats.hypergeom(100, 60, depth)
    else:
        expected = stats.binom(depth - 100, 0.6, loc=60)
    assert (resampled[:, 0].mean(), resampled[:, 0].var()) == pytest.approx(
        (expected.mean(), expected.var()), rel=0.06
    )


def test_count_decimals_finds_precision_of_each_column():
    values = np.array([[1, 0.25, 1200, 1e-7, np.pi], [2, 0.1, 3400, 2.5e-7, 1]])
    assert count_decimals(values).tolist() == [0, 2, 0, 8, 12]


def test_schema_preserves_decimals_of_float32_shares():
    shares = np.random.default_rng(0).multinomial(100, [0.2, 0.3, 0.5], 100) / 100
    schema = infer_schema(shares.astype(np.float32))
    assert [column.decimals for column in schema.numbers] == [2, 2, 2]
    assert schema.compositions[0].total == 1


@pytest.mark.parametrize("encoding", ["rank", "linear", "raw"])
@given(st.integers(0, 1000), st.sampled_from([0.1, 1, 50]))
def test_decode_returns_valid_rows_for_any_scores(encoding, seed, std):
    table = make_soils(60, seed).drop(columns="kind")
    table[["a", "b", "c"]] = np.random.default_rng(seed).poisson([0.3, 5, 80], (60, 3))
    codec, _ = fit_codec(table, parts=["sand..clay", "a..c"], encoding=encoding)
    rows = codec.decode(std * torch.randn(200, 9, generator=rng.create_generator(seed)))
    assert (rows.dtypes == table.dtypes).all()
    tenths = rows.loc[:, "sand":"clay"].map(lambda value: int(f"{value!r}".replace(".", "")))
    assert (tenths.sum(axis=1) == 1000).all()
    assert (tenths >= 0).all(axis=None)
    other_columns = table.columns[3:]
    assert (rows[other_columns].min() >= table[other_columns].min()).all()
    assert (rows[other_columns].max() <= table[other_columns].max()).all()


def test_decode_inverts_encoding_to_normal_scores():
    table = make_soils(3000).drop(columns="kind")
    codec, compact = fit_codec(table)
    scores = codec.encode(compact, rng.create_generator(0))
    assert all(stats.kstest(column, "norm").statistic < 0.04 for column in scores.T)
    rows = codec.decode(scores)
    assert ((rows["clay"] == 0) == (table["clay"] == 0)).mean() > 0.995
    assert (rows["depth"] == table["depth"]).all()
    assert (rows - table).abs().mean().max() < 0.1


def test_decode_preserves_total_of_integer_and_fractional_parts(soils):
    table = pd.DataFrame({"sand": soils["sand"].astype(int), "silt": soils["silt"]})
    codec, _ = fit_codec(table.assign(clay=(100 - table.sum(axis=1)).round(1)))
    sums = codec.decode(torch.randn(100, 3, generator=rng.create_generator(0))).sum(axis=1)
    np.testing.assert_allclose(sums, 100)
