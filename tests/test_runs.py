"""Long runs: checkpoints, signals, faults, and several processes."""

import errno
import itertools
import json
import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import partita
from conftest import TINY_MLP, make_bars, make_soils, make_squares, quick_fit
from partita import PartitaError
from partita.runtime import hardware
from partita.training import run_directory as runs
from partita.training.log import read_log
from stand_ins import use_local_hub

OPTIONS = {"label": "kind", "updates": 60, "optimiser": "muon", "heads": {"share": 0.4}}
OPTIONS |= {"network": TINY_MLP | {"dropout": 0.1}}

TRACED_FUNCTIONS = {"run_updates", "write_atomically", "save_denoiser", "save_result", "attach"}

requires_posix = pytest.mark.skipif(os.name != "posix", reason="it needs fork and POSIX signals")


def read_weights(directory):
    return (Path(directory) / "model.safetensors").read_bytes()


def call_at_update(number, action, stage="denoiser"):
    return lambda model, status: (status.stage, status.update) == (stage, number) and action(model)


def train_until_killed(directory, line):
    """Raise SIGKILL after `line` lines of the code that trains and saves."""
    torch.set_num_threads(1)
    # A clock that advances once per call makes the checkpoints independent of the disk's speed.
    runs.time = SimpleNamespace(monotonic=itertools.count().__next__)
    runs._MAX_LOST_SECONDS = 8
    lines = iter(range(line, -1, -1))

    def trace(frame, event, _):
        watched = frame.f_code.co_name in TRACED_FUNCTIONS
        if watched and not next(lines):
            os.kill(os.getpid(), signal.SIGKILL)
        return trace if watched else None

    sys.settrace(trace if line else None)
    quick_fit(make_soils(200), out=directory, resume=True, **OPTIONS)


@requires_posix
def test_resume_after_sigkill_reproduces_weights(tmp_path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["partita.training.fit", "sklearn.cluster", "torch._dynamo", "torch.utils.tensorboard"]
    )

    def run_process(name, line):
        process = context.Process(target=train_until_killed, args=(tmp_path / name, line))
        process.start()
        process.join()
        return process.exitcode

    assert run_process("uninterrupted", 0) == 0
    random, kills, run_count = np.random.default_rng(0), 0, 0
    while kills < 10:
        run_count += 1
        while (
            code := run_process(f"run{run_count}", int(random.integers(1, 1000)))
        ) == -signal.SIGKILL:
            kills += 1
            assert kills < 60
        assert code == 0
        assert read_weights(tmp_path / f"run{run_count}") == read_weights(
            tmp_path / "uninterrupted"
        )
        updates = [line["update"] for line in read_log(tmp_path / f"run{run_count}")]
        assert updates == [line["update"] for line in read_log(tmp_path / "uninterrupted")]


@requires_posix
@pytest.mark.parametrize(
    ("number", "stage"), [(signal.SIGINT, "denoiser"), (signal.SIGTERM, "heads")]
)
def test_signal_saves_model_and_resume_reproduces_weights(tmp_path, number, stage):
    images, labels = make_bars(40)
    options = {"updates": 8, "heads": {"share": 0.5}, "process": "dirichlet", "augment": 0.1}
    quick_fit(images, labels, out=tmp_path / "uninterrupted", **options)
    options["out"], stop = (
        tmp_path / "run",
        call_at_update(3, lambda _: signal.raise_signal(number), stage),
    )
    with pytest.raises(partita.Interrupted):
        quick_fit(images, labels, watch=stop, **options)
    assert partita.load(tmp_path / "run").sample(2, steps=2).std() > 0
    with pytest.raises(PartitaError, match="unfinished run"):
        quick_fit(images, labels, **options)
    previewed = []
    quick_fit(
        images,
        labels,
        resume=True,
        watch=lambda m, _: previewed.append(m.sample(1, steps=1)),
        **options,
    )
    assert read_weights(tmp_path / "run") == read_weights(tmp_path / "uninterrupted")
    assert len(previewed) == (9 if stage == "denoiser" else 1)
    assert not (tmp_path / "run" / runs.CHECKPOINT_FILE).exists()
    assert any((tmp_path / "run" / "tensorboard").iterdir())


@requires_posix
@pytest.mark.parametrize("stage", ["calibration", "emphasis", "backgrounds"])
def test_resume_continues_from_correction_stage(tmp_path, monkeypatch, stage):
    data = make_soils(200) if stage == "calibration" else make_squares(300)
    if stage != "calibration":  # noise makes the images distinct
        data = data + 60 * np.random.default_rng(0).random(data.shape, np.float32)
    options = {"updates": 80, "learning_rate": 0.02, "clusters": 1}
    quick_fit(data, out=tmp_path / "uninterrupted", **options)
    record, stages = runs.RunDirectory.record, []

    def interrupt_once(directory, status):
        record(directory, status)
        if status.stage == stage and stage not in stages:
            signal.raise_signal(signal.SIGINT)
        stages.append(status.stage)

    monkeypatch.setattr(runs.RunDirectory, "record", interrupt_once)
    with pytest.raises(partita.Interrupted):
        quick_fit(data, out=tmp_path / "run", **options)
    stages[:] = [stage]
    quick_fit(data, out=tmp_path / "run", resume=True, **options)
    # The emphasis has two more rounds, and the other stages have only one.
    assert stages[1:] == (["emphasis", "emphasis", "backgrounds"] if stage == "emphasis" else [])
    assert read_weights(tmp_path / "run") == read_weights(tmp_path / "uninterrupted")
    assert read_log(tmp_path / "run")[-1]["stage"] == "heads"


def test_resume_rejects_other_data_or_settings(soils, tmp_path):
    first = quick_fit(soils, out=tmp_path).sample(5, seed=0)
    assert quick_fit(soils, out=tmp_path, resume=True).sample(5, seed=0).equals(first)
    for table, changes, message in [
        (soils, {"seed": 1, "dirichlet": {"pi": 0.5}}, "seed=0, not 1; dirichlet.pi=0.95, not 0.5"),
        (soils[::-1], {}, "other data"),
    ]:
        with pytest.raises(PartitaError, match=message):
            quick_fit(table, out=tmp_path, resume=True, **changes)
    with pytest.raises(PartitaError, match="already exists"):
        quick_fit(soils, out=tmp_path)


@pytest.mark.parametrize("fault", ["full disk", "not finite"])
def test_failure_preserves_last_checkpoint(soils, tmp_path, monkeypatch, fault):
    def fill_disk(_):
        def write_partially(path, content):
            with path.open("wb") as file:
                file.write(content[:100])
            raise OSError(errno.ENOSPC, "No space left on device")

        patch.setattr(Path, "write_bytes", write_partially)

    def set_nan_weights(model):
        model.denoiser.network.stem.bias.fill_(torch.nan)

    quick_fit(soils, out=tmp_path / "uninterrupted", **OPTIONS)
    monkeypatch.setattr(runs, "_MAX_LOST_SECONDS", 0)
    action, message = (
        (fill_disk, "No space left") if fault == "full disk" else (set_nan_weights, "not finite")
    )
    with monkeypatch.context() as patch, pytest.raises(PartitaError, match=message):
        quick_fit(soils, out=tmp_path / "run", watch=call_at_update(25, action), **OPTIONS)
    updates = []
    quick_fit(
        soils,
        out=tmp_path / "run",
        resume=True,
        watch=lambda _, s: updates.append(s.update),
        **OPTIONS,
    )
    assert updates[0] == 26
    assert read_weights(tmp_path / "run") == read_weights(tmp_path / "uninterrupted")


def test_fit_runs_eagerly_without_compiler(soils, monkeypatch):
    def missing(*_):
        raise RuntimeError("No working C++ compiler found")

    expected = quick_fit(soils).sample(5, seed=0)
    monkeypatch.setattr(torch, "compile", lambda _: missing)
    assert quick_fit(soils, compile=True).sample(5, seed=0).equals(expected)
    hardware.has_compiler.cache_clear()


def test_push_and_load_reproduce_samples(soil_model, tmp_path, monkeypatch):
    use_local_hub(monkeypatch, tmp_path)
    soil_model.push("someone/soils")
    assert partita.load("someone/soils").sample(5, seed=0).equals(soil_model.sample(5, seed=0))
    with pytest.raises(PartitaError, match="already contains"):
        soil_model.push("someone/soils")


def test_threads_option_limits_thread_pools():
    code = (
        "import sys; from partita.cli.app import app\n"
        "try: app(['sample', '.', '-n1', '--out', 'x.csv', '--threads', '1'])\n"
        "except ValueError: import threadpoolctl, torch\n"
        "pools = [pool['num_threads'] for pool in threadpoolctl.threadpool_info()]\n"
        "print(max(torch.get_num_threads(), *pools))"
    )
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
        == b"1\n"
    )


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    """The results of `two_processes.py` on two real ranks. Rank 1 is killed at its end."""
    if os.name != "posix":
        pytest.skip("it needs POSIX signals")
    directory, script = (
        tmp_path_factory.mktemp("pair"),
        Path(__file__).with_name("two_processes.py"),
    )
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    options = ["--rdzv-backend=c10d", "--rdzv-endpoint=localhost:0", "--local-addr=localhost"]
    done = subprocess.run(
        [*launcher, *options, script], cwd=directory, capture_output=True, text=True
    )
    assert (directory / "report1.json").exists(), done.stderr
    reports = [json.loads((directory / f"report{rank}.json").read_text()) for rank in range(2)]
    return SimpleNamespace(
        directory=directory, reports=reports, errors=done.stderr, output=done.stdout
    )


def test_ranks_shard_batches_and_agree_on_weights(two_ranks):
    first, second = two_ranks.reports
    assert first["student"] == second["student"]
    assert len(first["rows"]) == len(second["rows"]) == 8
    assert not set(first["rows"]) & set(second["rows"])
    for name in ("working", "average", "last_update"):
        assert first[name] == second[name]
    assert (first["clusterings"], second["clusterings"]) == (2, 0)
    assert second["writes"] == 0 < first["writes"]


def test_distributed_training_matches_gradient_accumulation(two_ranks):
    single = quick_fit(make_soils(300), label="kind", micro_batch=8).denoiser
    combined = load_file(two_ranks.directory / "model" / "model.safetensors")
    for name, weight in single.network.named_parameters(prefix="network"):
        torch.testing.assert_close(combined[name], weight, atol=1e-4, rtol=0)


def test_distributed_sampling_matches_single_process(two_ranks):
    samples, single = (
        pd.read_csv(two_ranks.directory / "samples.csv"),
        partita.load(two_ranks.directory / "model"),
    )
    assert (samples == single.sample(5000, seed=3)).mean(axis=None) > 0.999
    assert two_ranks.output.count("Wrote 5,000") == 1
    assert (
        two_ranks.reports[0]["embedded"] == two_ranks.reports[1]["embedded"] == [3, list(range(5))]
    )


def test_killed_rank_ends_run_and_preserves_checkpoint(two_ranks):
    assert "Another process of this run has exited" in two_ranks.errors
    assert load_file(two_ranks.directory / "killed" / runs.CHECKPOINT_FILE)["clusters"].shape == (
        300,
    )
