"""The scripts in examples/, on small data."""

import runpy
import signal
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from conftest import make_bars, make_counts
from partita.training.run_directory import RunDirectory

EXAMPLES_DIRECTORY = Path(__file__).parent.parent / "examples"


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    """Run a script's command line in a temporary directory, and return the script's globals."""
    monkeypatch.chdir(tmp_path)

    def run_example(command_line):
        monkeypatch.setattr(sys, "argv", command_line.split())
        with torch.random.fork_rng(devices=[]):
            return runpy.run_path(str(EXAMPLES_DIRECTORY / sys.argv[0]))

    return run_example


def make_visits(patient_count):
    """Three visits of each patient, at quarter hours."""
    random = np.random.default_rng(0)
    patients = np.arange(patient_count).repeat(3)
    minutes = 15 * random.integers(32, 68, len(patients))
    weights = random.normal(75, 12, patient_count)[patients] + random.normal(size=len(patients))
    return pd.DataFrame(
        {
            "patient": [f"P{index:04d}" for index in patients],
            "postcode": random.choice(["02134", "02139"], patient_count)[patients],
            "born": pd.date_range("1950-01-01", periods=patient_count, freq="97D")[patients],
            "time": [f"{minute // 60:02d}:{minute % 60:02d}" for minute in minutes],
            "weight": weights.round(1),
        }
    )


def test_share_visits_keeps_format_and_no_patient(run_example):
    visits = make_visits(60)
    visits.to_csv("visits.csv", index=False)

    script_globals = run_example("share_visits.py visits.csv patient results --updates 2")

    assert set(script_globals["train"].patient).isdisjoint(script_globals["holdout"].patient)
    synthetic = pd.read_csv("results/synthetic.csv", dtype=str)
    assert synthetic.patient.tolist() == [f"synthetic-{number}" for number in range(1, 181)]
    assert set(synthetic.postcode) == {"02134", "02139"}
    assert synthetic.time.str.fullmatch(r"\d\d:(00|15|30|45)").all()
    assert script_globals["scores"]["violations"] == 0
    assert "P00" not in Path("results/model/config.json").read_text()
    assert "membership" in Path("results/report.html").read_text().lower()


def test_power_study_gains_power_with_size(run_example):
    counts = make_counts(120).rename(index="s{}".format)
    counts.to_csv("counts.csv", index_label="sample")
    metadata = pd.DataFrame({"state": ["ill", "well"] * 60, "person": np.arange(120) // 2})
    metadata.set_axis(counts.index)[::-1].to_csv("metadata.csv", index_label="sample")

    table = run_example(
        "power_study.py counts.csv metadata.csv otu2 state well --subject person "
        "--sample-sizes 3 40 --replicates 5 --updates 2"
    )["table"]

    assert table.power.tolist() == [0, 1]


def test_oversampling_improves_balanced_accuracy(run_example):
    is_ill = np.arange(400) % 10 == 0
    values = np.random.default_rng(0).normal(size=(400, 2)) + 0.8 * is_ill[:, None]
    pd.DataFrame(values.round(2), columns=["a", "b"]).assign(ill=is_ill).to_csv(
        "rows.csv", index=False
    )

    scores = run_example("oversampling.py rows.csv ill --folds 2 --updates 2")["scores"]

    assert scores["oversampled"].mean() > scores["plain"].mean() + 0.1


def test_stop_and_resume_reproduces_uninterrupted_samples(run_example, monkeypatch):
    Path("scans").mkdir()
    images, _ = make_bars(30, (6, 6, 1))
    for index, image in enumerate(images):
        Image.fromarray(image[..., 0]).save(f"scans/{index}.png")
    run_example("stop_and_resume.py scans uninterrupted expected.npy --updates 3")

    command_line = "stop_and_resume.py scans interrupted resumed.npy --updates 3"
    with monkeypatch.context() as patch:
        patch.setattr(RunDirectory, "record", lambda *_: signal.raise_signal(signal.SIGINT))
        with pytest.raises(SystemExit, match="Interrupted"):
            run_example(command_line)
    run_example(command_line)

    expected = np.load("expected.npy")
    assert expected.shape == (64, 6, 6, 1)
    np.testing.assert_array_equal(np.load("resumed.npy"), expected)


def test_own_loop_learns_dirichlet_mixture(run_example):
    script_globals = run_example("own_loop.py")
    shares, samples = script_globals["shares"], script_globals["samples"]
    torch.testing.assert_close(samples.sum(1), torch.ones(len(samples)))
    probabilities = torch.tensor([0.1, 0.5, 0.9])
    torch.testing.assert_close(
        samples.quantile(probabilities, 0), shares.quantile(probabilities, 0), atol=0.05, rtol=0
    )


def test_own_network_learns_ring(run_example):
    radii = run_example("own_network.py")["samples"].norm(dim=1)
    assert abs(radii.mean() - 1) < 0.02
    assert radii.std() < 0.06
