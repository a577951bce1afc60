"""Output paths, failed writes, counts for each class, and errors whose advice works."""

import json
import os
import shutil
import signal
import stat
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import partita
from conftest import make_bars, make_counts, make_soils, quick_fit
from partita import PartitaError
from partita.data.formats.arrays import ARRAY_SUFFIXES
from partita.data.formats.table_files import WRITABLE_TABLE_SUFFIXES
from partita.runtime.files import write_atomically

requires_posix = pytest.mark.skipif(os.name != "posix", reason="it needs POSIX limits and modes")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    labels = np.repeat(["common", "middle", "rare", ""], [60, 30, 15, 15])
    quick_fit(make_counts(120).assign(kind=labels), label="kind").save(directory / "classes")
    quick_fit(make_counts(60)).save(directory / "table")
    quick_fit(*make_bars(24), process="dirichlet").save(directory / "images")
    return directory


def interrupt_training(*_):
    signal.raise_signal(signal.SIGINT)


def test_run_directory_is_locked_until_run_ends(soils, models, tmp_path):
    def use_directory(*_):
        for resume in (False, True):
            with pytest.raises(PartitaError, match="in use by another run"):
                quick_fit(soils, out=tmp_path, resume=resume)
        with pytest.raises(PartitaError, match="in use by another run"):
            partita.load(models / "table").save(tmp_path)

    expected = quick_fit(soils, out=tmp_path, watch=use_directory).sample(3, seed=0)
    assert not list(tmp_path.glob(".*"))
    assert quick_fit(soils, out=tmp_path, resume=True).sample(3, seed=0).equals(expected)


def test_write_keeps_file_that_appeared_meanwhile(tmp_path):
    path = tmp_path / "samples.csv"

    def write_both():
        with write_atomically(path) as temporary_path:
            temporary_path.write_text("second")
            path.write_text("first")

    with pytest.raises(PartitaError, match="already exists"):
        write_both()
    assert [entry.read_text() for entry in tmp_path.iterdir()] == ["first"]


@pytest.mark.parametrize("name", ["made.gif", "made.MP4", "made.csv.gz", "made.h5", "made.7z"])
def test_unknown_image_suffix_is_rejected(run, models, tmp_path, name):
    message = run(f"sample {models}/images -n 1 --out {name}")
    assert message.startswith("Error: --out must end with one of ")
    assert all(text in message for text in (".npz", ".png", f"got {name}."))
    assert not list(tmp_path.iterdir())


def test_image_directory_name_may_have_dot(run, models):
    Path("made.v2").mkdir()
    for name in ("guidance-2.5", "made.v2"):
        run(f"sample {models}/images -n 1 --steps 0 --class 0 --out {name}")
        assert Path(name, "0/000000.png").is_file()


@requires_posix
def test_empty_directory_is_filled_without_changing_parent(run, models, tmp_path):
    (directory := tmp_path / "made").mkdir(0o750)
    before, parent_time = directory.stat(), tmp_path.stat().st_mtime_ns
    run(f"sample {models}/images -n 1 --steps 0 --class 0 --out made")
    after = directory.stat()
    assert (after.st_ino, stat.S_IMODE(after.st_mode)) == (before.st_ino, 0o750)
    assert tmp_path.stat().st_mtime_ns == parent_time
    assert [entry.name for entry in directory.iterdir()] == ["0"]


def test_tilde_is_expanded(run, tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(home))
    quick_fit(make_counts(40), out="~/run").save("~/model")
    run("sample ~/model -n 20 --out=~/samples.csv")
    run("sample ~/run -n 1 --out ~draft.csv")
    assert partita.inspect("~/samples.csv")["samples"] == 20
    assert sorted(entry.name for entry in home.iterdir()) == ["model", "run", "samples.csv"]
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["home", "~draft.csv"]


@pytest.fixture
def limit_file_size():
    resource = pytest.importorskip("resource")

    def call_with_limit(byte_count, function, *arguments):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
        try:
            return function(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    return call_with_limit


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("fraction", [0.05, 0.95])
@pytest.mark.parametrize(
    ("model", "suffix"),
    [("table", suffix) for suffix in (*WRITABLE_TABLE_SUFFIXES, *ARRAY_SUFFIXES, ".csv.gz", ".zip")]
    + [("images", ""), ("images", ".png")],
)
def test_failed_write_names_cause_and_leaves_no_file(
    run, models, tmp_path, limit_file_size, model, suffix, fraction
):
    if suffix in (".biom", ".h5ad"):
        pytest.importorskip("anndata")
    command = f"sample {models}/{model} -n 40 --steps 0 --seed 0 --out"
    run(f"{command} whole/made{suffix}")
    size = max(path.stat().st_size for path in Path("whole").rglob("*") if path.is_file())
    shutil.rmtree("whole")
    message = limit_file_size(int(fraction * size), run, f"{command} made{suffix}")
    cause = "Input/output error" if suffix in (".dta", ".sav") else "File too large"
    assert message == f"Error: Cannot write made{suffix}: {cause}."
    assert not list(tmp_path.iterdir())


def test_failed_save_leaves_no_directory(models, tmp_path, limit_file_size):
    with pytest.raises(PartitaError, match="File too large"):
        limit_file_size(50, partita.load(models / "table").save, tmp_path / "runs/model")
    assert not list(tmp_path.iterdir())


def test_sample_takes_count_for_each_class(models):
    samples = partita.load(models / "classes").sample({"rare": 1030, "middle": 0, "common": 2})
    assert samples["kind"].tolist() == ["rare"] * 1030 + ["common"] * 2


def test_top_up_generates_shortfall_of_each_class(run, models):
    samples = partita.load(models / "classes").sample(top_up_to=50)
    assert samples["kind"].tolist() == ["middle"] * 20 + ["rare"] * 35
    run(f"sample {models}/classes --top-up-to 70 --class common --class rare --out made.csv")
    assert pd.read_csv("made.csv")["kind"].tolist() == ["common"] * 10 + ["rare"] * 55
    run(f"sample {models}/images --top-up-to 14 --steps 0 --out made.npz")
    assert np.load("made.npz")["labels"].tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("classes", {}, "either `n` or `top_up_to`"),
        ("classes", {"n": 5, "top_up_to": 50}, "got 5 and 50"),
        ("classes", {"top_up_to": 15}, "above 15, the size of the smallest class; got 15"),
        ("classes", {"n": {"rare": -1}}, "'rare' an integer of at least 0; got -1"),
        ("classes", {"n": {"other": 0}}, "`n` must be one of"),
        ("classes", {"n": {"rare": 1}, "label": "rare"}, "`label` applies only to one number"),
        ("table", {"top_up_to": 100}, "`top_up_to` requires a model with classes"),
        ("images", {"n": 2, "guidance": 1e39}, r"`guidance` must be in \[0, 1000000\]; got 1e\+39"),
        ("images", {"n": 2, "depth": np.array([5, 5])}, "`depth` applies only to a model of a"),
    ],
)
def test_sample_rejects_invalid_option(models, model, options, message):
    with pytest.raises(PartitaError, match=message):
        partita.load(models / model).sample(**options)


def test_set_option_names_dedicated_option(run):
    assert run("train a.csv --out model --set preset=gdd-cifar10").endswith("Use --preset instead.")


@pytest.mark.parametrize(
    ("model", "keys", "value"),
    [
        ("table", ["cluster_count"], -1),
        ("table", ["format_version"], 0),
        ("table", ["architecture", "preconditioning"], "other"),
        ("table", ["training", "seed"], -1),
        ("table", ["codec", "features", "schema", "columns", 0, "dtype"], "other"),
        ("table", ["codec", "features", "schema", "compositions", 0, "stop"], 77),
        ("table", ["codec", "marginals", 0, "values"], []),
        ("images", ["codec", "lows"], []),
        ("images", ["process", "groups"], [0, 1]),
        ("images", ["process", "shift"], 2),
    ],
)
def test_load_rejects_wrong_config_value(models, tmp_path, model, keys, value):
    path = (models / model).copy(tmp_path / "model") / "config.json"
    section = config = json.loads(path.read_text())
    for key in keys[:-1]:
        section = section[key]
    section[keys[-1]] = value
    path.write_text(json.dumps(config))
    with pytest.raises(PartitaError, match=r"is corrupt.*Restore config\.json"):
        partita.load(path.parent)


def test_resume_names_corrupt_file(tmp_path):
    table, request_path = make_soils(60), tmp_path / "run.json"
    with pytest.raises(partita.Interrupted):
        quick_fit(table, out=tmp_path, watch=interrupt_training)
    request = request_path.read_bytes()
    for content in (request[:40], b"", b"[]", b"{}", b'{"data": "\xff"}', None):
        request_path.unlink()
        if content is not None:
            request_path.write_bytes(content)
        with pytest.raises(PartitaError, match=r"run\.json is missing or corrupt"):
            quick_fit(table, out=tmp_path, resume=True)
    request_path.write_bytes(request)
    (tmp_path / "log.jsonl").write_bytes(b"\0\0\n")
    with pytest.raises(PartitaError, match=r"log\.jsonl is corrupt. Remove it"):
        quick_fit(table, out=tmp_path, resume=True)
    (tmp_path / "log.jsonl").unlink()
    quick_fit(table, out=tmp_path, resume=True)


def test_divergence_advice_is_consistent(tmp_path):
    def set_nan_weights(model, _):
        model.denoiser.network.stem.bias.fill_(torch.nan)

    table = make_soils(60)
    with pytest.raises(PartitaError, match=r"`learning_rate` below 0\.5 and another --out\.$"):
        quick_fit(table, out=tmp_path, learning_rate=0.5, watch=set_nan_weights)
    for resume in (False, True):
        with pytest.raises(PartitaError, match=r"learning_rate=0\.5, not 0\.01.*another --out"):
            quick_fit(table, out=tmp_path, learning_rate=0.01, resume=resume)
