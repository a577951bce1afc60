"""The choice of a table's default number of steps."""

import numpy as np
import pytest
from scipy.stats import norm

import partita
from conftest import quick_fit
from partita.training.stages import step_count
from partita.training.stages.step_count import compute_paired_auc


def fit_with_aucs(monkeypatch, aucs, **settings):
    remaining = iter(aucs)
    monkeypatch.setattr(step_count, "_MIN_UPDATE_COUNT", 5)
    monkeypatch.setattr(step_count, "_PAIR_COUNT", 16)
    monkeypatch.setattr(step_count, "compute_paired_auc", lambda *_: next(remaining))
    rows = np.random.default_rng(0).normal(size=(100, 3))
    return quick_fit(rows, np.arange(100) % 2, **settings)


@pytest.mark.parametrize("shift", [0, 0.5])
def test_paired_auc_is_near_optimal_for_shifted_normals(shift):
    reference = np.random.default_rng(0).normal(size=(4000, 1))
    optimal = norm.cdf(shift / 2**0.5)
    assert optimal - 0.025 < compute_paired_auc(reference, reference + shift) < optimal + 0.01


@pytest.mark.parametrize(("aucs", "expected"), [([0.5], 1), ([0.52, 0.5], 2), ([0.6, 0.52], 4)])
def test_default_is_fewest_indistinguishable_steps(monkeypatch, tmp_path, aucs, expected):
    fit_with_aucs(monkeypatch, aucs, out=tmp_path)
    model = partita.load(tmp_path)
    assert model.default_steps == expected
    assert (model.sample(8, seed=0) == model.sample(8, steps=expected, seed=0)).all()


def test_selected_steps_apply_only_to_the_tested_chain(monkeypatch):
    model = fit_with_aucs(monkeypatch, [0.5])
    for options in ({"sampler": "dpm-solver"}, {"merge": "label"}, {"is_completion": True}):
        assert model.create_sampler(**options).sampler.step_count == 4


@pytest.mark.parametrize("settings", [{"updates": 4}, {"conditional": True}])
def test_short_or_conditional_run_keeps_four_steps(monkeypatch, settings):
    assert fit_with_aucs(monkeypatch, [0.5], **settings).default_steps == 4
