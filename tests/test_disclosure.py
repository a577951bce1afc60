"""Each disclosure score fires on a sampler that copies, and not on an independent one."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import partita
from partita.data.tables.schema import Schema
from partita.evaluation.disclosure import compute_replication_scores
from partita.evaluation.distances import find_nearest_neighbors
from partita.evaluation.image_disclosure import compute_feature_disclosure_scores
from partita.evaluation.summary import format_summary
from partita.evaluation.table_disclosure import compute_disclosure_scores
from partita.settings import Settings

NAMES = ("train_copies", "near_copies", "unique_copies", "membership_auc", "attribute_inference")


def make_patients(generator, row_count=600):
    """`dose` is predictable from `diagnosis`, which is no disclosure."""
    codes = generator.integers(0, 4, row_count)
    table = pd.DataFrame(generator.normal(size=(row_count, 4)).round(3)).add_prefix("x")
    table["dose"] = (codes + 0.2 * generator.normal(size=row_count)).round(3)
    return table.assign(diagnosis=np.array([*"abcd"])[codes])


def compute_excesses(real, synthetic, train):
    schema, matrix = Schema.infer(train, Settings())
    scores = compute_disclosure_scores(*map(schema.parse_table, (real, synthetic)), matrix, schema)
    return {name: scores[name] - scores[f"{name}_baseline"] for name in NAMES if name in scores}


@settings(max_examples=8)
@given(st.integers(0, 1000))
def test_scores_exceed_baseline_only_for_copies(seed):
    generator = np.random.default_rng(seed)
    real, train, independent = (make_patients(generator) for _ in range(3))
    expected = dict.fromkeys(NAMES, 0)
    assert compute_excesses(real, independent, train) == pytest.approx(expected, abs=0.07)
    expected = dict(zip(NAMES, (1, 0.99, 1, 0.5, 0.75), strict=True))
    assert compute_excesses(real, train, train) == pytest.approx(expected, abs=0.07)
    jittered = train.assign(x0=train["x0"] + 0.001)
    expected |= {"train_copies": 0, "unique_copies": 0}
    assert compute_excesses(real, jittered, train) == pytest.approx(expected, abs=0.07)


def test_chance_copies_of_discrete_rows_stay_at_baseline():
    matrices = np.random.default_rng(0).integers(0, 7, (3, 1500, 4))
    real, train, independent = map(pd.DataFrame, matrices)
    excesses = compute_excesses(real, independent, train)
    assert excesses == pytest.approx(dict.fromkeys(NAMES, 0), abs=0.07)
    assert min(compute_excesses(real, train, train).values()) > 0.15


def test_single_column_has_no_attribute_inference():
    real, train = map(pd.DataFrame, np.random.default_rng(0).normal(size=(2, 50)))
    assert tuple(compute_excesses(real, train, train)) == NAMES[:-1]


def test_replication_scores_are_exact():
    real, synthetic, train = map(np.array, ([1, 6, 7, 8, 9], [1, 2, 3, 6], [1, 2, 2, 3, 4]))
    assert compute_replication_scores(real, synthetic, train) == {
        "train_copies": 0.75,
        "train_copies_baseline": 0.2,
        "unique_copies": 0.5,
        "unique_copies_baseline": 0.25,
    }


def test_image_scores_exceed_baseline_only_for_copies():
    real, train, independent = torch.randn(3, 600, 8, generator=torch.Generator().manual_seed(0))
    for synthetic, expected in ((train, (1, 1)), (independent, (0.01, 0.5))):
        distances, _ = find_nearest_neighbors(synthetic, train)
        scores = compute_feature_disclosure_scores(real, synthetic, train, distances)
        for suffix, values in (("", expected), ("_baseline", (0.01, 0.5))):
            actual = scores[f"near_copies{suffix}"], scores[f"membership_auc{suffix}"]
            assert actual == pytest.approx(values, abs=0.05)


def test_summary_and_report_show_scores_beside_baselines(tmp_path):
    generator = np.random.default_rng(0)
    real, train = (make_patients(generator, 100) for _ in range(2))
    scores = partita.evaluate(real, train, train, report=tmp_path / "report.html")
    rows = [line.split()[:3] for line in format_summary(scores).splitlines()]
    start = rows.index(["disclosure", "synthetic", "baseline"]) + 1
    assert tuple(row[0] for row in rows[start : start + len(NAMES)]) == NAMES
    assert rows[start] == ["train_copies", "1.000", "0.000"]
    html = (tmp_path / "report.html").read_text()
    assert "<td>near_copies</td><td>1.000</td><td>0.010</td>" in html
    assert "disclosure" not in format_summary(partita.evaluate(real, train))
