"""Record the fixtures of `fixture_cases.py` that are missing, by running a released commit.

    PYTHONPATH=RELEASE_CHECKOUT/src python tests/record_fixtures.py

For a new format, add entries to `MODELS` and `CHECKPOINTS`. Models, checkpoints and arrays that
exist are never replaced, so that a regression cannot be recorded as the expected result.
"""

import shutil
import signal
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np

import partita
from fixture_cases import CHECKPOINT_DIRECTORY, CHECKPOINTS, EXPECTED_FILE, MODEL_DIRECTORY, MODELS


def record_arrays(model, cases, directory):
    path = directory / EXPECTED_FILE
    recorded = dict(np.load(path)) if path.exists() else {}
    missing = {
        name: np.stack([case.compute_array(model, seed) for seed in case.seeds])
        for name, case in cases.items()
        if name not in recorded
    }
    if missing:
        np.savez_compressed(path, **recorded, **missing)
    print(f"{directory.name}: recorded {len(missing)} of {len(cases)} cases")


def record_checkpoint(fixture, directory):
    def interrupt_at_update(model, status):
        if (status.stage, status.update) == (fixture.stage, fixture.update):
            signal.raise_signal(signal.SIGINT)

    with tempfile.TemporaryDirectory() as run_directory:
        with suppress(partita.Interrupted):
            fixture.fit(out=run_directory, watch=interrupt_at_update)
        directory.mkdir()
        for name in ("checkpoint.safetensors", "log.jsonl", "run.json"):
            shutil.copy(Path(run_directory, name), directory)


def record_fixtures():
    print(f"Recording with {Path(partita.__file__).parent}")
    for name, fixture in MODELS.items():
        directory = MODEL_DIRECTORY / name
        if not directory.exists():
            fixture.train().save(directory)
        cases = fixture.build_cases() | fixture.build_training_cases()
        record_arrays(partita.load(directory, device="cpu"), cases, directory)
    for name, fixture in CHECKPOINTS.items():
        directory = CHECKPOINT_DIRECTORY / name
        if not directory.exists():
            record_checkpoint(fixture, directory)
        with tempfile.TemporaryDirectory() as temporary_directory:
            model = fixture.resume_copy(directory, Path(temporary_directory, "run"))
        record_arrays(model, fixture.build_cases(), directory)


if __name__ == "__main__":
    record_fixtures()
