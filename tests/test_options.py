"""Options that would have no effect are rejected; the others are accepted."""

import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import partita
from conftest import TINY_UNET, make_bars, make_soils, quick_fit
from partita import PartitaError
from partita.applicability import SCOPES, Facts, Trait, check_options
from partita.data.traits import read_checked_data
from partita.settings import Settings, make_request

DIRECTORY = "a directory of image files"
NAMED_COLUMNS = "a table with named columns (a file or a DataFrame)"
IMAGE_ARRAY = "images in an array, a tensor, or an .npy or .npz file"
DIRICHLET = "Dirichlet noise (process=dirichlet); got process='gaussian'"


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    table = make_soils(40)
    table.to_csv(directory / "soils.csv", index=False)
    table.to_parquet(directory / "soils.parquet")
    with pd.ExcelWriter(directory / "soils.xlsx", engine="xlsxwriter") as workbook:
        table[:20].to_excel(workbook, sheet_name="first", index=False)
        table[:30].to_excel(workbook, sheet_name="second", index=False)
    table = table.rename(index="s{}".format).rename_axis("sample")
    table.drop(columns="kind").to_csv(directory / "unlabeled.csv")
    table[["kind"]].to_csv(directory / "kinds.csv")
    images = make_bars(20)[0]
    np.savez(directory / "images.npz", images=images)
    np.save(directory / "rows.npy", table[["sand", "charge"]].to_numpy())
    np.savez(directory / "statistics.npz", mu=np.zeros(2), sigma=np.eye(2))
    (directory / "photos").mkdir()
    for index, image in enumerate(images):
        Image.fromarray(image).save(directory / "photos" / f"{index}.png")
    return directory


@pytest.fixture(autouse=True)
def _enter_data_directory(data_directory, monkeypatch):
    monkeypatch.chdir(data_directory)


def assert_rejected(option, requirement, function, *arguments, **options):
    with pytest.raises(PartitaError) as error:
        function(*arguments, **options)
    assert str(error.value) == f"The option `{option}` applies only to {requirement}."


def test_every_setting_declares_a_scope():
    arguments = {"preset", "labels", "features", "cache", "steps", "n"}
    assert {name for name in SCOPES if "." not in name} == {*Settings.__struct_fields__, *arguments}
    nested_names = {name for name in SCOPES if "." in name}
    assert nested_names - make_request(network={"type": "unet"}).values.keys() == set()


@pytest.mark.parametrize(
    ("path", "name", "value", "requirement"),
    [
        ("soils.csv", "size", 32, DIRECTORY),
        ("images.npz", "size", 32, DIRECTORY),
        ("images.npz", "square", True, DIRECTORY),
        ("soils.csv", "sheet", "first", "an Excel workbook"),
        ("soils.parquet", "header", False, "a text or Excel table"),
        ("rows.npy", "samples", "columns", "a text, Excel or Parquet table"),
        ("soils.csv", "rank", "genus", "a table whose samples are columns (samples=columns)"),
        ("soils.csv", "day_first", False, "a table with dates stored as text"),
        ("photos", "metadata", "kinds.csv", NAMED_COLUMNS),
        ("rows.npy", "label", "kind", NAMED_COLUMNS),
        ("photos", "layout", "CHW", IMAGE_ARRAY),
        ("rows.npy", "layout", "CHW", IMAGE_ARRAY),
        ("images.npz", "encoding", "rank", "a table"),
        ("rows.npy", "augment", 0.1, "images"),
        ("soils.csv", "emphasis", True, "images"),
        ("soils.csv", "autoencoder", "vae", "images"),
        ("soils.csv", "preset", "gdd-cifar10", "images"),
        ("photos", "groups", "pixel", DIRICHLET),
        ("photos", "target", "data", "recipe=published; got recipe='residual'"),
    ],
)
def test_fit_rejects_inapplicable_setting(path, name, value, requirement):
    assert_rejected(f"{name}={value}", requirement, partita.fit, path, **{name: value})


@pytest.mark.parametrize(
    ("settings", "option", "requirement"),
    [
        ({"dirichlet": {"eta": 10}}, "dirichlet.eta=10", DIRICHLET),
        ({"dirichlet": {"omega": 0.99}}, "dirichlet.omega=0.99", DIRICHLET),
        (
            {"process": "dirichlet", "dirichlet": {"patch": 2}},
            "dirichlet.patch=2",
            "groups=patch, irregular or random; got groups=None",
        ),
        (
            {"preset": "gdd-cifar10", "heads": {"variance": "sn"}},
            "heads.variance=sn",
            "Gaussian noise; got process='dirichlet'",
        ),
        (
            {"clusters": 1, "heads": {"label_loss": "squared"}},
            "heads.label_loss=squared",
            "a model with at least 2 clusters; got clusters=1",
        ),
        (
            {"recipe": "published", "schedule_power": 2},
            "schedule_power=2",
            "schedule=sigmoid; got schedule=None, recipe='published', process='gaussian'",
        ),
        (
            {"emphasis": True, "held_out": 0},
            "emphasis=True",
            "a run with held-out data; got held_out=0.0",
        ),
        (
            {"network": {"type": "mlp"}},
            "network.type=mlp",
            "a table with network.type=mlp, or images with network.type=unet; "
            "got network.type='mlp'",
        ),
        (
            {"network": TINY_UNET | {"attention": [2]}},
            "network.attention",
            "indices of `network.widths`; got network.widths=(8, 8)",
        ),
        (
            {"network": TINY_UNET | {"heads": 2}},
            "network.heads=2",
            "a U-Net with attention; got network.family='lean', network.attention=()",
        ),
        (
            {"preset": "gdd-cifar10", "network": {"head_width": 8}},
            "network.head_width=8",
            "a U-Net without `network.heads`; got network.heads=1",
        ),
    ],
)
def test_fit_rejects_setting_disabled_by_another(settings, option, requirement):
    assert_rejected(option, requirement, partita.fit, "photos", **settings)


@pytest.mark.parametrize(
    ("settings", "option", "requirement"),
    [
        ({"labels": [0, 1] * 20}, "labels", "data read without `label`; got label='kind'"),
        (
            {"metadata": "kinds.csv"},
            "metadata=kinds.csv",
            "a table that lacks the `label` column or a covariate",
        ),
        (
            {"ids": ["depth"], "categories": ["depth"]},
            "categories",
            "columns that are given no other type; got categories=('depth',), ids=('depth',)",
        ),
        ({"updates": 5}, "updates=5", "`train`, `adopt`, `distill`; got the command `inspect`"),
        ({"encoding": "raw"}, "encoding=raw", "`train`; got the command `inspect`"),
    ],
)
def test_inspect_rejects_inapplicable_option(settings, option, requirement):
    assert_rejected(option, requirement, partita.inspect, "soils.csv", label="kind", **settings)


@pytest.mark.parametrize(
    ("path", "name", "value", "requirement"),
    [
        ("soils.csv", "features", "inception", "images"),
        ("rows.npy", "cache", "cache.npz", "images"),
        ("soils.csv", "n", 1000, "a model given as `synthetic`"),
        ("soils.csv", "seed", 1, "`train`, `adopt`, `distill`; got the command `evaluate`"),
        ("soils.csv", "day_first", True, "a table with dates stored as text"),
        ("images.npz", "size", 4, DIRECTORY),
    ],
)
def test_evaluate_rejects_inapplicable_option(path, name, value, requirement):
    assert_rejected(f"{name}={value}", requirement, partita.evaluate, path, path, **{name: value})


def test_evaluate_rejects_cache_with_statistics():
    requirement = "images given as `real`, not a file of feature statistics"
    arguments = partita.evaluate, "statistics.npz", "photos"
    assert_rejected("cache=cache.npz", requirement, *arguments, cache="cache.npz")


def test_evaluate_rejects_gpu_without_network():
    facts = Facts({Trait.TABLE}, make_request(device="cuda").values)
    requirement = "an evaluation that runs a network: of images, or of a model"
    assert_rejected(
        "device=cuda", requirement, check_options, "evaluate", {"device": "cuda"}, facts
    )


@pytest.mark.parametrize(("name", "value"), [("schedule", "cosine"), ("micro_batch", 2)])
def test_adopt_rejects_setting_before_loading_checkpoint(name, value):
    requirement = "`train`; got the command `adopt`"
    assert_rejected(f"{name}={value}", requirement, partita.adopt, ".", "photos", **{name: value})


def test_option_is_rejected_before_reading(tmp_path):
    (path := tmp_path / "corrupt.parquet").write_text("not Parquet")
    assert_rejected("size=8", DIRECTORY, partita.fit, path, size=8, out=tmp_path / "run")
    assert list(tmp_path.iterdir()) == [path]


def test_config_file_is_checked_unless_overridden(tmp_path):
    (config := tmp_path / "settings.toml").write_text("[dirichlet]\neta = 10\n")
    assert_rejected("dirichlet.eta=10", DIRICHLET, partita.fit, "soils.csv", config=config)
    assert make_request(None, config, dirichlet={"eta": None}).options["dirichlet.eta"] is None


def test_preset_values_are_not_checked():
    request = make_request("gdd-celeba64", process="gaussian")
    assert (request.settings.size, request.settings.groups) == (64, "channel")
    assert read_checked_data("train", "images.npz", request).content.shape == (20, 8, 8, 3)


def test_neutral_values_are_accepted():
    request = make_request(square=False, augment=0, emphasis=False, target="noise", size=None)
    assert check_options("train", request.options, Facts({Trait.TABLE}, request.values)) is None


def test_option_applies_if_any_input_uses_it():
    assert partita.inspect(["soils.csv", "soils.xlsx"], sheet="second")["samples"] == 70
    scores = partita.evaluate("soils.csv", "soils.xlsx", sheet="second", device="cpu")
    assert (scores["real"], scores["synthetic"]) == (40, 30)
    reading = {"label": "kind", "metadata": "kinds.csv"}
    assert partita.evaluate("unlabeled.csv", "soils.csv", "soils.csv", **reading)["real"] == 40


def test_day_first_is_accepted_with_text_dates():
    table = make_soils(20).assign(day=["01/02/2020", "03/04/2020"] * 10)
    assert "dates: day" in partita.inspect(table, day_first=True)["description"]


def test_saved_and_resumed_settings_are_not_checked(tmp_path):
    table = make_soils(40)
    model = quick_fit(table, out=tmp_path, updates=1)
    # An earlier release accepted and recorded `size` for a table.
    for name, update in (("run.json", {"size": "8"}), ("config.json", {"size": 8})):
        content = json.loads((tmp_path / name).read_text())
        content.get("request", content).update(update)
        (tmp_path / name).write_text(json.dumps(content))
    assert quick_fit(table, out=tmp_path, resume=True, updates=1, size=8).settings.size == 8
    scores = partita.evaluate("soils.csv", tmp_path, steps=[1], n=20, device="cpu")
    assert (scores["synthetic"], scores["steps"]) == (20, 1)
    # `cpu:0` differs from the model's device, so `evaluate` copies the model to it.
    assert partita.evaluate("soils.csv", model, steps=[1], n=20, device="cpu:0") == scores
