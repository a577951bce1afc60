"""Tables of counts: covariates, metadata, the layouts of pipelines, and sparsity."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ks_2samp

import partita
from conftest import make_counts, quick_fit
from partita import PartitaError
from partita.clusters.covariances import estimate_covariances
from partita.clusters.shrinkage import shrink_clusters
from partita.data.tables.richness import select_present_parts
from partita.data.tables.schema import Schema
from partita.settings import make_settings

TINY_MODEL_OPTIONS = "--updates 2 --set network.type=mlp --set network.width=8"
ROW_COUNT = 80
NUMBERED_NAMES = [f"otu{index}" for index in range(24)]
WORD_NAMES = [f"taxon {letter}" for letter in "abcdefghijklmnopqrstuvwx"]


def make_reads(names=NUMBERED_NAMES, row_count=ROW_COUNT):
    random = np.random.default_rng(0)
    shares = random.dirichlet(np.full(len(names), 0.4), row_count)
    depths = random.lognormal(8, 0.5, row_count).astype(int)
    return pd.DataFrame(random.multinomial(depths, shares), columns=names)


def list_parts(table, **settings):
    schema, matrix = Schema.infer(table, make_settings(**settings))
    np.testing.assert_array_equal(matrix, schema.parse_table(table))
    return [[part.name for part in schema.numbers[c.columns]] for c in schema.compositions]


RANDOM = np.random.default_rng(1)
COVARIATES = {
    "age": RANDOM.lognormal(3, 0.8, ROW_COUNT).astype(int),
    "alter": RANDOM.integers(18, 80, ROW_COUNT),
    "antibiotics": RANDOM.integers(0, 2, ROW_COUNT),
    "ph": RANDOM.normal(7, 1, ROW_COUNT).round(1),
    "change": RANDOM.integers(-5, 5, ROW_COUNT),
    "version": np.full(ROW_COUNT, 3),
    "cutoff": np.full(ROW_COUNT, 0.03),
}


@given(
    st.sampled_from([NUMBERED_NAMES, WORD_NAMES]),
    st.dictionaries(st.sampled_from(sorted(COVARIATES)), st.integers(0, 24), min_size=1),
)
def test_covariate_at_any_index_is_not_a_part(names, indices):
    table = make_reads(names)
    for name, index in indices.items():
        table.insert(index, name, COVARIATES[name])
    assert list_parts(table) == [names]


def test_few_numbered_counts_exclude_covariates():
    table = make_counts(ROW_COUNT)
    expected = list(table.columns)
    table.insert(3, "age", COVARIATES["age"])
    assert list_parts(table.assign(ph=COVARIATES["ph"])) == [expected]


@pytest.mark.parametrize("name", ["Other", "unassigned", "Lactobacillus_iners"])
def test_unnumbered_taxon_is_a_part(name):
    names = [*NUMBERED_NAMES, name]
    assert list_parts(make_reads(names)) == [names]


@pytest.mark.parametrize("setting", ["numbers", "covariates"])
def test_named_column_is_not_a_count(setting):
    expected = [name for name in NUMBERED_NAMES if name != "otu7"]
    assert list_parts(make_reads(), **{setting: ["otu7"]}) == [expected]


def test_depth_preserves_covariates_and_updates_total():
    table = make_reads()
    table["total"] = table.sum(axis=1)
    table.insert(10, "age", COVARIATES["alter"])
    model = quick_fit(table)
    original, resampled = (model.sample(50, seed=0, depth=depth) for depth in (None, 100))
    assert list(resampled.columns) == list(table.columns)
    assert resampled["age"].equals(original["age"])
    assert original["total"].tolist() == original[NUMBERED_NAMES].sum(axis=1).tolist()
    assert (
        resampled["total"].tolist() == resampled[NUMBERED_NAMES].sum(axis=1).tolist() == [100] * 50
    )


def test_mothur_shared_file_keeps_constants(run):
    table = make_reads()
    groups = [f"G{index}" for index in range(ROW_COUNT)]
    leading = pd.DataFrame({"label": 0.03, "Group": groups, "numOtus": 24})
    leading.join(table).to_csv("shared.tsv", sep="\t", index=False)
    run(f"train shared.tsv --out model {TINY_MODEL_OPTIONS}")
    run("sample model -n 5 --depth 200 --out synthetic.tsv")
    synthetic = pd.read_csv("synthetic.tsv", sep="\t")
    assert (set(synthetic["label"]), set(synthetic["numOtus"])) == ({0.03}, {24})
    assert synthetic[NUMBERED_NAMES].sum(axis=1).tolist() == [200] * 5


def test_total_column_of_transposed_file_is_not_a_sample(run):
    table = make_reads(WORD_NAMES).rename(index="S{}".format).T
    table.insert(0, "total", table.sum(axis=1))
    table.to_csv("counts.tsv", sep="\t", index_label="Representative_Sequence")
    assert partita.inspect("counts.tsv")["samples"] == ROW_COUNT
    run(f"train counts.tsv --out model {TINY_MODEL_OPTIONS}")
    run("sample model -n 5 --out synthetic.tsv")
    synthetic = pd.read_csv("synthetic.tsv", sep="\t", index_col=0)
    assert synthetic.iloc[:, 0].name == "total"
    assert synthetic["total"].tolist() == synthetic.iloc[:, 1:].sum(axis=1).tolist()


def test_stratified_pathway_is_the_sum_of_its_strata(run):
    random = np.random.default_rng(0)
    rows = {}
    for pathway in range(40):
        strata = random.lognormal(3, 1, (3, 40)).round(2)
        rows[f"PWY-{pathway}"] = strata.sum(0).round(2)
        names = ["g__A.s__A_b", "g__C.s__C_d", "unclassified"]
        rows |= {f"PWY-{pathway}|{name}": row for name, row in zip(names, strata, strict=True)}
    table = pd.DataFrame(rows).rename(index="S{}".format).T
    table.to_csv("pathways.tsv", sep="\t", index_label="# Pathway")
    run(f"train pathways.tsv --out model {TINY_MODEL_OPTIONS}")
    run("sample model -n 20 --out synthetic.tsv")
    synthetic = pd.read_csv("synthetic.tsv", sep="\t", index_col=0)
    assert list(synthetic.index) == list(table.index)
    blocks = synthetic.to_numpy().reshape(40, 4, 20)
    np.testing.assert_allclose(blocks[:, 0], blocks[:, 1:].sum(1), atol=1e-9)


def write_cohort():
    """Write transposed counts in which `otu0` rises with age, and their metadata."""
    counts = make_counts(ROW_COUNT).rename(index="S{}".format)
    ages = (counts["otu0"] / counts.sum(axis=1)).rank().floordiv(2).astype(int) + 20
    metadata = pd.DataFrame({"age": ages, "diet": ["fat", "lean"] * (ROW_COUNT // 2)})
    metadata[::-1].to_csv("map.tsv", sep="\t", index_label="#SampleID")
    counts.T.to_csv("otus.tsv", sep="\t", index_label="#OTU ID")
    return counts, metadata


def test_metadata_sidecar_keeps_spelling_and_is_evaluated(run):
    _, metadata = write_cohort()
    metadata["age"] = metadata["age"].map("{:.2f} yr".format)
    metadata.to_csv("map.tsv", sep="\t", index_label="#SampleID")
    run(f"train otus.tsv --metadata map.tsv --out model {TINY_MODEL_OPTIONS}")
    run("sample model -n 20 --fix age=30 --out synthetic.tsv")
    assert set(pd.read_csv("synthetic.metadata.tsv", sep="\t").age) == {"30.00 yr"}
    scores = partita.evaluate("otus.tsv", "synthetic.tsv", metadata="map.tsv")
    assert {"age", "diet"} < scores["by_column"].keys()


@pytest.mark.parametrize("high", [5, 100])
def test_uniform_integer_columns_are_not_counts(high):
    ratings = np.random.default_rng(0).integers(1, high + 1, (ROW_COUNT, 25))
    schema, _ = Schema.infer(pd.DataFrame(ratings).add_prefix("q"), make_settings())
    assert schema.compositions == []


@pytest.mark.parametrize("options", ["", "--label diet --covariate age"])
def test_metadata_is_fixed_written_and_observed(run, options):
    counts, metadata = write_cohort()
    run(f"train otus.tsv --metadata map.tsv {options} --out model {TINY_MODEL_OPTIONS}")
    shares = []
    for age in (25, 55):
        run(f"sample model -n 60 --fix age={age} --depth 1000 --out {age}.tsv")
        synthetic = pd.read_csv(f"{age}.tsv", sep="\t", index_col=0)
        sidecar = pd.read_csv(f"{age}.metadata.tsv", sep="\t", index_col=0)
        assert list(synthetic.index) == list(counts.columns)
        assert (list(sidecar.columns), set(sidecar["age"])) == (["age", "diet"], {age})
        shares.append(synthetic.loc["otu0"].mean() / 1000)
    assert shares[1] - shares[0] > 0.1

    counts.assign(otu0=np.nan, otu1=np.nan).T.to_csv("holes.tsv", sep="\t", index_label="#OTU ID")
    run("complete model holes.tsv --metadata map.tsv --out filled.tsv")
    sidecar = pd.read_csv("filled.metadata.tsv", sep="\t", index_col=0)
    assert sidecar.to_dict() == metadata.to_dict()
    filled = pd.read_csv("filled.tsv", sep="\t", index_col=0)
    assert (filled.loc["otu0"] / filled.sum()).corr(metadata["age"]) > 0.6


def test_unknown_covariate_raises(run):
    write_cohort()
    with pytest.raises(PartitaError, match=r"map\.tsv.*No column is named 'bmi'"):
        partita.inspect("otus.tsv", metadata=Path("map.tsv"), covariates=["bmi"])


@given(st.integers(0, 8), st.integers(0, 100))
def test_selection_has_the_richness_that_thresholds_allow(richness, seed):
    scores = np.random.default_rng(seed).normal(size=(1, 8))
    thresholds = np.array([[-4.5, 4.5, -1, 0, 0, 1, 2, 3]])
    shifted, is_present = select_present_parts(scores, thresholds, np.array([richness]), 4.5)
    assert is_present.sum() == np.clip(richness, 1, 7)
    assert is_present[0, :2].tolist() == [True, False]
    assert (shifted > thresholds)[is_present].all()


@pytest.mark.parametrize("is_normalized", [False, True])
def test_sparse_samples_match_richness_and_prevalence(is_normalized):
    random = np.random.default_rng(0)
    row_count, part_count = 130, 50
    odds = random.choice([0.1, 1], (row_count, 1)) * np.geomspace(0.01, 2, part_count)
    counts = (random.random(odds.shape) < odds) * random.geometric(0.02, odds.shape)
    counts[:, -1] += 1
    depths = 10**5 if is_normalized else random.lognormal(8, 0.5, row_count).astype(int)
    counts = random.multinomial(depths, counts / counts.sum(1, keepdims=True))
    counts = counts / 1000 if is_normalized else counts
    synthetic = quick_fit(counts, updates=1).sample(1000, seed=0, steps=0)
    assert ks_2samp((counts > 0).sum(1), (synthetic > 0).sum(1)).statistic < 0.06
    assert np.abs((counts > 0).mean(0) - (synthetic > 0).mean(0)).mean() < 0.03


def test_covariance_keeps_strong_pairs():
    rows = torch.randn(300, 80, generator=torch.Generator().manual_seed(0))
    rows[:, 1::2] = 0.9 * rows[:, ::2] + 0.19**0.5 * rows[:, 1::2]
    (covariance,) = estimate_covariances([rows])
    stds = covariance.diagonal().sqrt()
    assert (covariance / stds.outer(stds)).diagonal(1)[::2].mean() > 0.85


def test_shrinkage_removes_noise_and_keeps_class_differences():
    generator = torch.Generator().manual_seed(0)
    clusters = list(torch.randn(8, 40, 200, generator=generator))
    labels = [torch.full((40,), index % 2) for index in range(8)]
    shrunk = shrink_clusters(clusters, labels, generator)
    before, after = (torch.stack(rows).mean(1).view(4, 2, 200) for rows in (clusters, shrunk))
    assert after.var(0).mean() < 0.4 * before.var(0).mean()
    assert (after.mean(0) - before.mean(0)).std() < 0.4 * before.mean(0).std()


@pytest.mark.parametrize(("dtype", "expected"), [("UInt16", "Int64"), ("int16", "int64")])
def test_depth_does_not_overflow_narrow_integers(dtype, expected):
    model = quick_fit(make_counts(60).clip(upper=30_000).astype(dtype))
    samples = model.sample(3, depth=10**7, seed=0)
    assert samples.sum(axis=1).tolist() == [10**7] * 3
    assert set(map(str, samples.dtypes)) == {expected}


def test_parts_with_malformed_total_are_rejected():
    with pytest.raises(partita.PartitaError, match=r"--parts must be FIRST\.\.LAST"):
        partita.inspect(make_counts(60), parts=["otu1..otu3=1.2.3"])
