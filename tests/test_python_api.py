"""Pickling, containers, PyTorch's global modes, seeds, argument types and progress."""

import copy
import io
import pickle
from contextlib import contextmanager

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import sparse
from torch.utils.data import TensorDataset

import partita
from conftest import TINY_MLP, make_bars, make_counts, make_soils, quick_fit
from partita import PartitaError
from partita.data.libraries import convert_samples
from partita.data.reading import read_data
from partita.runtime.arguments import convert_to_pandas
from partita.runtime.progress import create_console, create_progress_bar
from partita.settings import make_settings

SOILS = make_soils(60)
# Dirichlet noise with one cluster has no heads to fit.
QUICK = {"network": TINY_MLP, "process": "dirichlet", "clusters": 1, "updates": 1}
INCOMPLETE_SOILS = SOILS[:4].assign(charge=np.nan)


@pytest.fixture(scope="module")
def model():
    return quick_fit(SOILS, label="kind")


def test_pickle_joblib_and_deepcopy_reproduce_samples(model):
    expected, file = model.sample(5, seed=0), io.BytesIO()
    joblib.dump(model, file)
    file.seek(0)
    interrupted = pickle.loads(pickle.dumps(partita.Interrupted(model, 2)))
    assert interrupted.signal_number == 2
    for restored in (interrupted.model, joblib.load(file), copy.deepcopy(model)):
        pd.testing.assert_frame_equal(restored.sample(5, seed=0), expected)


def test_return_labels_gives_the_class_of_each_sample(model):
    rows, labels = model.sample(20, seed=0, return_labels=True)
    assert labels.tolist() == rows["kind"].tolist()
    images, classes = make_bars(24, (4, 4, 1))
    dataset = TensorDataset(torch.tensor(images).permute(0, 3, 1, 2), torch.tensor(classes))
    image_model = quick_fit(dataset, emphasis=False, clusters="labels")
    samples, labels = image_model.sample(20, steps=0, seed=0, return_labels=True)
    assert (samples.shape, samples.dtype) == ((20, 1, 4, 4), torch.uint8)
    bottom = samples[:, 0, 2:].numpy().mean((1, 2))
    assert bottom[labels == 0].mean() < 80
    assert bottom[labels == 1].mean() > 170


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.Table.from_pandas])
def test_arrow_table_keeps_its_type_and_schema(convert, model):
    visits = pd.array([None, 1, 2, 30] * 15, "Int64")
    table = convert(SOILS.assign(visits=visits, site=pd.Categorical(["a", "b"] * 30)))
    samples = quick_fit(table, label="kind", **QUICK).sample(50, seed=0)
    assert type(samples) is type(table)
    assert pl.DataFrame(samples).schema == pl.DataFrame(table).schema
    completed = model.complete(convert(INCOMPLETE_SOILS), seed=0)
    assert type(completed) is type(table)
    pd.testing.assert_frame_equal(completed.to_pandas(), model.complete(INCOMPLETE_SOILS, seed=0))


@given(st.lists(st.tuples(st.none() | st.integers(-(2**63), 2**63 - 1), st.none() | st.booleans())))
def test_polars_round_trip_keeps_nullable_values(rows):
    table = pl.DataFrame(rows, {"count": pl.Int64, "flag": pl.Boolean}, orient="row")
    restored = convert_samples(convert_to_pandas(table), "polars")
    assert (restored.schema, restored.rows()) == (table.schema, rows)


def test_command_samples_a_model_of_a_polars_table(run):
    quick_fit(pl.from_pandas(SOILS), **QUICK).save("model")
    run("sample model -n 30 --seed 0 --out rows.csv")
    assert pd.read_csv("rows.csv").dtypes.equals(SOILS.dtypes)


def test_sparse_counts_give_the_samples_of_dense_counts():
    counts = make_counts(40).to_numpy()
    model = quick_fit(sparse.coo_array(counts), **QUICK)
    samples = model.sample(5, seed=0)
    assert type(samples) is sparse.csr_array
    np.testing.assert_array_equal(samples.toarray(), quick_fit(counts, **QUICK).sample(5, seed=0))
    with pytest.raises(PartitaError, match="`return_labels` requires a model with classes"):
        model.sample(5, return_labels=True)


def test_pil_images_read_as_their_files(tmp_path):
    images = [Image.fromarray(pixels) for pixels in make_bars(5, (4, 8, 3))[0]]
    images[1], images[2] = images[1].convert("P"), images[2].convert("L").resize((12, 6))
    for index, image in enumerate(images):
        image.save(tmp_path / f"{index}.png")
    expected = read_data(tmp_path, make_settings()).content
    np.testing.assert_array_equal(read_data(images, make_settings()).content, expected)
    dataset = torch.utils.data.StackDataset(images, list("ababa"))
    raw = read_data(dataset, make_settings())
    np.testing.assert_array_equal(raw.content, expected)
    assert raw.labels.tolist() == list("ababa")
    assert partita.inspect(images, size=4)["shape"] == [2, 4, 3]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (torch.utils.data.StackDataset(x=[1, 2]), "Each item of the Dataset `data` must be"),
        (torch.utils.data.StackDataset([np.ones(2), np.ones(3)]), "must have one type and shape"),
        ([Image.new("I", (2, 2), 70_000)], r"data\[0\] must have values in \[0, 65535\]"),
        (pl.LazyFrame({"a": [1]}), "`data` must be a path"),
    ],
)
def test_inspect_rejects_invalid_container(data, message):
    with pytest.raises(PartitaError, match=message):
        partita.inspect(data)


def test_metadata_table_joins_by_index_or_column():
    counts = make_counts(20).rename(index="s{}".format)
    metadata = pd.DataFrame({"diet": ["vegan"] * 8 + ["mixed"] * 12}, counts.index)[::-1]
    for data, table in (
        (counts, metadata),
        (counts.reset_index(names="sample"), pl.from_pandas(metadata.reset_index(names="id"))),
    ):
        raw = read_data(data, make_settings(label="diet", metadata=table))
        assert raw.labels.tolist() == ["vegan"] * 8 + ["mixed"] * 12
    model = quick_fit(counts, label="diet", metadata=metadata, smallest_cluster=5, **QUICK)
    assert (model.classes, model.settings.metadata) == (["mixed", "vegan"], None)


@contextmanager
def use_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_global_torch_modes_do_not_change_results(model):
    with torch.no_grad(), torch.inference_mode(), torch.autocast("cpu"), use_float64():
        other = quick_fit(SOILS, label="kind")
        samples, completed = other.sample(5, seed=0), other.complete(INCOMPLETE_SOILS, seed=0)
        assert torch.is_inference_mode_enabled()
        assert torch.is_autocast_enabled("cpu")
    pd.testing.assert_frame_equal(samples, model.sample(5, seed=0), check_exact=True)
    expected = model.complete(INCOMPLETE_SOILS, seed=0)
    pd.testing.assert_frame_equal(completed, expected, check_exact=True)


@pytest.mark.parametrize(
    "create", [np.random.default_rng, np.random.RandomState, torch.Generator().manual_seed]
)
def test_generator_as_seed_is_reproducible_and_advances(create, model):
    generator = create(0)
    first, second = (model.sample(5, seed=generator, steps=0) for _ in range(2))
    assert first.equals(model.sample(5, seed=create(0), steps=0))
    assert not first.equals(second)
    assert make_settings(seed=create(0)) == make_settings(seed=create(0))


@pytest.mark.parametrize(
    "options",
    [
        {"steps": 2.5},
        {"steps": True},
        {"n": 2.0},
        {"n": "3"},
        {"seed": 1.5},
        {"guidance": "1"},
        {"sampler": ["ddim"]},
        {"merge": None},
        {"fix": ["depth"]},
    ],
    ids=str,
)
def test_sample_names_parameter_of_wrong_type(options, model):
    with pytest.raises(PartitaError, match=f"^`{next(iter(options))}` must be"):
        model.sample(**{"n": 2} | options)


@pytest.mark.parametrize("name", ["updates", "seed", "out", "config", "watch", "clusters"])
def test_fit_names_parameter_of_wrong_type(name):
    with pytest.raises(PartitaError, match=f"`{name}`"):
        partita.fit(SOILS, **{name: 2.5})


def test_progress_outside_a_terminal_prints_periodic_lines(capsys, monkeypatch):
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    monkeypatch.setenv("FORCE_COLOR", "1")
    with create_progress_bar(create_console()) as bar:
        seconds = 0
        bar.get_time = lambda: seconds
        task = bar.add_task("Training", total=12)
        for seconds in (*range(13), 12):
            bar.update(task, completed=seconds)
    assert capsys.readouterr().err.splitlines() == [
        "Training 0% 0:00:00",
        "Training 41% 0:00:05",
        "Training 83% 0:00:10",
        "Training 100% 0:00:12",
    ]
