"""Loading, sampling, training and resuming reproduce the arrays that a release recorded.

`fixture_cases.py` defines the cases and `record_fixtures.py` records them.
"""

import json
from functools import cache

import msgspec
import numpy as np
import pytest

import partita
from fixture_cases import (
    CHECKPOINT_DIRECTORY,
    CHECKPOINTS,
    EXPECTED_FILE,
    MODEL_DIRECTORY,
    MODELS,
)
from partita.denoiser.config import FORMAT_VERSION

# Fractions of the largest expected magnitude in a column or a batch of images. Rounding error is
# amplified by training, and by the published recipe's first step from pure noise.
TOLERANCE = 3e-4
AMPLIFIED_TOLERANCE = 2e-3


@cache
def load_model(model_name):
    return partita.load(MODEL_DIRECTORY / model_name, device="cpu")


def read_format_version(directory):
    return json.loads((directory / "config.json").read_text())["format_version"]


def find_quantization_step(values):
    """The unit of the last digit of values with at most 2 decimals, and otherwise 0."""
    for decimals in range(3):
        if np.allclose(values, values.round(decimals), rtol=0, atol=1e-9, equal_nan=True):
            return 10.0**-decimals
    return 0.0


def assert_arrays_match(actual, expected, tolerance, name):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), name
    if expected.dtype.names:
        for column in expected.dtype.names:
            assert_arrays_match(actual[column], expected[column], tolerance, f"{name}: {column}")
    elif expected.dtype.kind == "U":
        np.testing.assert_array_equal(actual, expected, err_msg=name)
    else:
        actual, expected = actual.astype(float), expected.astype(float)
        atol = tolerance * np.abs(np.nan_to_num(expected)).max()
        # Rounding error can move a quantized value across a boundary: by one step, and rarely.
        step = find_quantization_step(expected)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=atol + step, err_msg=name)
        assert (np.abs(actual - expected) > atol).sum() <= 1 + expected.size // 50, name


def assert_cases_match(model, cases, directory, tolerance):
    """Each case must match in full for one of its seeds; see `REJECTION_SEEDS`."""
    with np.load(directory / EXPECTED_FILE) as recorded:
        for name, case in cases.items():
            errors = []
            for seed, expected in zip(case.seeds, recorded[name], strict=True):
                actual = case.compute_array(model, seed)
                try:
                    assert_arrays_match(actual, expected, tolerance, f"{name}, seed={seed}")
                    break
                except AssertionError as error:
                    errors.append(error)
            else:
                raise errors[0]


def assert_model_matches(model, model_name, case_name):
    fixture = MODELS[model_name]
    tolerance = AMPLIFIED_TOLERANCE if fixture.recipe == "published" else TOLERANCE
    cases = {case_name: fixture.build_cases()[case_name]}
    assert_cases_match(model, cases, MODEL_DIRECTORY / model_name, tolerance)


def test_every_fixture_directory_has_cases():
    assert {path.name for path in MODEL_DIRECTORY.iterdir()} == MODELS.keys()
    assert {path.name for path in CHECKPOINT_DIRECTORY.iterdir()} == CHECKPOINTS.keys()


@pytest.mark.parametrize(
    ("model_name", "case_name"),
    [(name, case_name) for name, fixture in MODELS.items() for case_name in fixture.build_cases()],
)
def test_load_reproduces_recorded_samples(model_name, case_name):
    assert_model_matches(load_model(model_name), model_name, case_name)


@pytest.mark.parametrize("model_name", MODELS)
def test_load_preserves_saved_settings(model_name):
    config = json.loads((MODEL_DIRECTORY / model_name / "config.json").read_text())
    saved = config.get("settings") or config["request"]
    actual = json.loads(msgspec.json.encode(load_model(model_name).settings))
    for name, value in saved.items():
        if isinstance(value, dict):  # a migration fills in the fields that were undecided
            decided = {key: item for key, item in value.items() if item is not None}
            assert actual[name] | decided == actual[name], name
        elif value is not None:
            assert actual[name] == value, name


def test_published_dirichlet_defaults_to_200_jump_steps():
    model = load_model("format2-table-dirichlet-published")
    assert model.sample(8, seed=0).equals(model.sample(8, steps=200, sampler="jump", seed=0))


@pytest.mark.parametrize("model_name", MODELS)
def test_save_writes_current_format_and_preserves_samples(model_name, tmp_path):
    load_model(model_name).save(tmp_path)
    assert read_format_version(tmp_path) == FORMAT_VERSION
    assert_model_matches(partita.load(tmp_path, device="cpu"), model_name, "label-head")


@pytest.mark.parametrize(
    "model_name", [name for name, fixture in MODELS.items() if fixture.build_training_cases()]
)
def test_training_reproduces_recorded_samples(model_name):
    cases = MODELS[model_name].build_training_cases()
    assert_cases_match(None, cases, MODEL_DIRECTORY / model_name, AMPLIFIED_TOLERANCE)


@pytest.mark.parametrize("checkpoint_name", CHECKPOINTS)
def test_resume_reproduces_recorded_samples(checkpoint_name, tmp_path):
    fixture, directory = CHECKPOINTS[checkpoint_name], CHECKPOINT_DIRECTORY / checkpoint_name
    model = fixture.resume_copy(directory, tmp_path / "run")
    assert_cases_match(model, fixture.build_cases(), directory, AMPLIFIED_TOLERANCE)
