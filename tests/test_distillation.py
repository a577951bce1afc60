"""A student that samples in one or two network calls."""

import runpy
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import partita
from conftest import make_bars, make_soils, make_squares, quick_fit
from partita import PartitaError
from partita.settings import Settings
from partita.training.distill import _add_stage
from partita.training.log import read_log
from partita.training.stages import distillation
from stand_ins import save_checkpoint

IMAGES, LABELS = make_bars(40)


@pytest.fixture(scope="module")
def distilled_model():
    return partita.distill(quick_fit(IMAGES, LABELS), updates=2, quiet=True)


def compute_error(model, expected, **options):
    return np.abs(model.sample(len(expected), seed=1, **options) - expected.astype(float)).mean()


@pytest.mark.parametrize("process", ["gaussian", "dirichlet"])
def test_student_is_nearer_to_long_chain_than_teacher_in_equal_calls(process, monkeypatch):
    options = {"updates": 50, "learning_rate": 0.02, "optimiser": "adam", "emphasis": False}
    teacher = quick_fit(make_squares(200), process=process, distill=0, **options)
    monkeypatch.setattr(distillation, "_SHARPENING_FACTOR", 0)
    model = partita.distill(teacher, updates=21, learning_rate=0.005, quiet=True)
    expected = teacher.sample(64, steps=8, seed=1)
    for step_count in (1, 2):
        error = compute_error(model, expected, steps=step_count)
        assert error < 0.9 * compute_error(teacher, expected, steps=step_count)
    assert compute_error(model, expected, steps=8) == 0
    assert "distilled" not in teacher.samplers


def test_student_without_correction_samples_gaussians_exactly():
    images = np.random.default_rng(0).normal(size=(60, 8, 8, 3))
    teacher = quick_fit(images, updates=1, learning_rate=1e-12)
    model = partita.distill(teacher, updates=1, quiet=True)
    expected = teacher.sample(8, steps=0, seed=1)
    assert max(compute_error(model, expected, steps=count) for count in (1, 2)) < 1e-3


def test_sharpening_raises_gains_by_relative_error(distilled_model, monkeypatch):
    monkeypatch.setattr(distillation, "_SHARPENING_FACTOR", 0)
    unsharpened = partita.distill(distilled_model, updates=2, quiet=True)
    ratios = distilled_model.denoiser.student.gains / unsharpened.denoiser.student.gains
    assert ((ratios > 1) & (ratios < 1.5)).all()
    torch.testing.assert_close(ratios[:, 0], ratios[:, 1])


@pytest.mark.parametrize(
    ("options", "conflict"),
    [
        ({"steps": 3}, "steps=3"),
        ({"steps": 2, "guidance": 2}, "guidance=2"),
        ({"steps": 2, "merge": "label"}, "merge=label"),
        ({"steps": 2, "is_completion": True}, "observed pixels"),
    ],
)
def test_student_is_default_only_without_conflicting_option(distilled_model, options, conflict):
    assert distilled_model.create_sampler(steps=2).sampler.name == "distilled"
    assert distilled_model.create_sampler(**options).sampler.name != "distilled"
    with pytest.raises(PartitaError, match=f"got {conflict}"):
        distilled_model.create_sampler(sampler="distilled", **options)


def test_run_distills_within_its_budget_unless_disabled(tmp_path):
    model = quick_fit(IMAGES, updates=12, distill=0.9, out=tmp_path)
    last_entry = read_log(tmp_path)[-1]
    assert (last_entry["stage"], last_entry["update"]) == ("distillation", 22)
    expected = model.sample(4, sampler="distilled", seed=0)
    np.testing.assert_array_equal(partita.load(tmp_path).sample(4, steps=2, seed=0), expected)
    assert "distillation" not in quick_fit(IMAGES, distill=0).denoiser.config.training.stages


def test_interrupted_command_resumes_to_same_weights(run, tmp_path, monkeypatch):
    quick_fit(IMAGES, LABELS, out="teacher")
    quick_fit(IMAGES, LABELS, out="other", seed=1)
    run("distill teacher --out whole --updates 5")
    get_status = distillation.DistillationStage.get_status

    def interrupt_at_second_update(stage, *arguments):
        if stage.state.update == 2:
            signal.raise_signal(signal.SIGTERM)
        return get_status(stage, *arguments)

    monkeypatch.setattr(distillation.DistillationStage, "get_status", interrupt_at_second_update)
    assert run("distill teacher --out parts --updates 5") == 128 + signal.SIGTERM
    assert "distilled" not in partita.load("parts").samplers
    assert "other data" in run("distill other --out parts --updates 5 --resume")
    run("distill teacher --out parts --updates 5 --resume")
    whole, parts = ((tmp_path / d / "model.safetensors").read_bytes() for d in ("whole", "parts"))
    assert whole == parts


def test_adopted_network_keeps_its_weights(tmp_path):
    unet, _ = save_checkpoint(tmp_path)
    images = make_bars(24, (16, 16, 3))[0]
    teacher = partita.adopt(tmp_path, images, updates=1, batch_size=4, quiet=True)
    assert teacher.default_steps == 5
    assert teacher.create_sampler(is_completion=True).sampler.name == "ddpm"
    denoiser = partita.distill(teacher, updates=2, quiet=True).denoiser
    assert denoiser.network.unet.conv_in.weight.equal(unet.conv_in.weight)
    assert not denoiser.student.network.unet.conv_in.weight.equal(unet.conv_in.weight)


def test_example_samples_fine_tuned_model_in_two_calls(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_checkpoint("checkpoint")
    np.save("photos.npy", make_bars(24, (16, 16, 3))[0])
    arguments = "fine_tune.py checkpoint photos.npy runs samples.npy --updates 1"
    monkeypatch.setattr(sys, "argv", arguments.split())
    runpy.run_path(Path(__file__).parent.parent / "examples" / "fine_tune.py")
    expected = partita.load("runs/distilled").sample(64, sampler="distilled", seed=0)
    np.testing.assert_array_equal(np.load("samples.npy"), expected)


def test_distill_rejects_tables_and_published_recipe():
    with pytest.raises(PartitaError, match="model of images"):
        partita.distill(quick_fit(make_soils(100), updates=1))
    with pytest.raises(PartitaError, match="recipe=published"):
        partita.distill(quick_fit(IMAGES, recipe="published", updates=1))


def test_distill_rejects_batch_smaller_than_process_count(distilled_model):
    config, settings = distilled_model.denoiser.config, Settings(batch_size=2)
    with pytest.raises(PartitaError, match="number of processes, 3; got 2"):
        _add_stage(config, settings, torch.device("cpu"), world_size=3)
