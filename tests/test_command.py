import json
import subprocess
import sys
from decimal import Decimal
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from conftest import make_bars, quick_fit
from partita.cli import demo, demo_data


def test_table_commands_train_sample_and_evaluate(run, soils, tmp_path):
    soils.to_csv("soils.csv", index=False)
    assert json.loads(run("inspect soils.csv --label kind --json"))["shape"] == [5]
    output = run(
        "train soils.csv --label kind --out model --updates 3 --process dirichlet "
        "--set dirichlet.omega=0.9"
    )
    assert f"2 classes: 'heavy' ({(soils.kind == 'heavy').sum()}), 'sandy'" in output
    assert "composition sand..clay: 3 parts that add up to 100" in output
    paths = {path.relative_to("model").as_posix() for path in Path("model").rglob("*.*")}
    assert {"config.json", "model.safetensors", "log.jsonl", "loss.png"} < paths
    assert "previews/final.png" in paths
    assert json.loads(Path("model/config.json").read_text())["process"]["omega"] == 0.9

    assert "4 network calls" in run("sample model -n 2500 --out samples.csv --steps 4 --seed 0")
    cells = pd.read_csv("samples.csv", dtype=str)
    assert (list(cells), len(cells)) == (list(soils), 2500)
    assert (cells.loc[:, "sand":"clay"].map(Decimal).sum(axis=1) == 100).all()
    scores = json.loads(
        run("evaluate soils.csv samples.csv --label kind --json --picture comparison.png")
    )
    assert scores["auc"] < 0.65
    summary = run("evaluate soils.csv model --steps 1 --steps 2 -n 50").splitlines()
    assert [line.split()[0] for line in summary[-3:]] == ["steps", "1", "2"]
    run("chains model --out chains.png --steps 2")
    assert all(np.asarray(Image.open(name)).std() > 0 for name in ("comparison.png", "chains.png"))

    run("sample model -n 2000 --out planted.csv --plant silt=3 --plant-in sandy --seed 0")
    baseline, planted = (
        pd.read_csv(name).groupby("kind").silt.mean() for name in ("samples.csv", "planted.csv")
    )
    assert planted.sandy > 1.5 * baseline.sandy
    assert pd.read_csv("planted.truth.csv").size > 0
    assert planted.heavy == pytest.approx(baseline.heavy, rel=0.05)

    original_content = (tmp_path / "samples.csv").read_bytes()
    assert "already exists" in run("sample model -n 5 --out samples.csv")
    assert "already exists" in run("train soils.csv --out model")
    message = run("sample model -n 5 --out samples.xyz")
    assert message.startswith("Error: ")
    assert all(text in message for text in ("samples.xyz", ".csv"))
    assert (tmp_path / "samples.csv").read_bytes() == original_content


def test_image_commands_train_sample_and_complete(run, tmp_path):
    for index, (image, label) in enumerate(zip(*make_bars(30, (17, 31, 1)), strict=True)):
        directory = tmp_path / "bars" / ("top", "bottom")[label]
        directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[..., 0]).save(directory / f"{index}.png")
    run("train bars --out model --updates 2 --set batch_size=4")
    run("sample model -n 3 --out pngs --class top --steps 2 --seed 1")
    run("sample model -n 3 --out samples.npz --class top --steps 2 --seed 1")
    images = np.load("samples.npz")["images"]
    assert images.shape == (3, 17, 31, 1)
    assert images[:, :8].mean() > 180 > 70 > images[:, 9:].mean()
    np.testing.assert_array_equal(Image.open("pngs/top/000002.png"), images[2, ..., 0])
    assert "Wrote" in run("chains model --out chains.png --steps 3")

    sheet_command = "sample model -n 4 --out sheet.png --class top --steps 2 --seed 1"
    assert "4 network calls" in run(f"{sheet_command} --guidance 2".replace("sheet", "guided"))
    run(sheet_command)
    tiles = sliding_window_view(np.asarray(Image.open("sheet.png").convert("L")), (17, 31))
    assert np.abs(tiles - images[2, ..., 0].astype(int)).max((2, 3)).min() <= 1

    mask = np.zeros((17, 31), bool)
    mask[:, 20:] = True
    Image.fromarray(mask).save("mask.png")
    run("complete model pngs --mask mask.png --out inpainted.npz --steps 2 --class bottom")
    inpainted = np.load("inpainted.npz")["images"]
    np.testing.assert_array_equal(inpainted[:, ~mask], images[:, ~mask])
    assert (inpainted != images).any()
    assert inpainted[:, :8, 20:].mean() > 180  # an image's label overrides --class
    assert "already finished" in run(
        "train bars --out model --updates 2 --set batch_size=4 --resume"
    )


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("train nothing.csv --out model", "nothing.csv does not exist"),
        ("train nothing.csv --out model --process beta", "'beta'"),
        ("train nothing.csv --out model --preset huge", "gdd-cifar10"),
        ("train nothing.csv --out model --config none.toml", "none.toml"),
        ("train nothing.csv --out model --set seed", "KEY=VALUE"),
        ("sample . -n 1 --out samples.csv", "not a model"),
        ("inspect a.csv --label a --label=b", "--label takes one value; got it 2 times."),
        ("sample . -n 1 -n 2 --out samples.csv", "-n takes one value; got it 2 times."),
        ("sample . -n 1 --out samples.csv --fix a=1 --fix a=2", "got a=1 and a=2."),
        ("sample . -n 1 --out samples.csv --plant a=1 --plant a=2", "got a=1 and a=2."),
        ("inspect a.csv --set size=1 --set size=2", "got size=1 and size=2."),
        ("inspect a.csv --label a --set label=b", "--set label=b repeats `label`"),
        ("train a.csv --out model --set heads={share=1} --set heads.share=2", "`heads.share`"),
        ("train a.csv --out model --set out=other", "docs/reference.md; got out."),
        ("inspect a.csv --label a --set label.b=c", "`label` to be a section; got label='a'."),
        ("sample . -n 1 --out samples.csv --plant a=b", "number as FOLD, as in clay=0.5; got a=b."),
        ("chains . --out chains.gif", "`--out` must end with .png, .pdf or .svg; got chains.gif."),
        ("evaluate . . --report a.txt", "`report` must end with .html or .htm; got a.txt."),
        ("evaluate . . --steps 2", "`steps` applies only to a model"),
        ("demo --out demo --device gpu", "'gpu'"),
        ("train a.csv --out model --device gpu", "'gpu'"),
        ("sample . -n 1 --out samples.csv --device gpu", "'gpu'"),
        ("complete . a.csv --out samples.csv --device gpu", "'gpu'"),
        ("evaluate a.csv b.csv --device gpu", "'gpu'"),
        ("chains . --out chains.png --device gpu", "'gpu'"),
    ],
)
def test_invalid_command_prints_one_line_and_writes_nothing(run, tmp_path, line, cause):
    message = run(line)
    assert message.startswith("Error: ")
    assert cause in message
    assert "\n" not in message
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--version", f"partita {version('partita')}\n"),
        ("--help", "Few-step diffusion models"),
        ("adopt --help", "--device cpu|cuda|mps"),
        ("inspect soils.csv --label kind", "3 parts that add up to 100"),
    ],
)
def test_quick_commands_do_not_import_torch(arguments, expected, soils, tmp_path):
    soils.to_csv(tmp_path / "soils.csv", index=False)
    code = "import sys; sys.modules['torch'] = None; from partita.cli.app import main; main()"
    command = [sys.executable, "-c", code, *arguments.split()]
    assert expected in subprocess.check_output(command, cwd=tmp_path, text=True)


def patch_device_error(monkeypatch, error):
    def raise_error(*_):
        raise error

    for module in ("training.fit", "model"):
        monkeypatch.setattr(f"partita.{module}.select_device", raise_error)


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("Tried to allocate 2.00 GiB"),
        RuntimeError("MPS backend out of memory (MPS allocated: 9.00 GiB)"),
        RuntimeError("Invalid buffer size: 20.00 GiB"),
        RuntimeError("CUDA error: out of memory"),
    ],
)
def test_device_memory_error_names_remedy(run, monkeypatch, error):
    patch_device_error(monkeypatch, error)
    assert (
        run("sample . -n 1 --out samples.csv") == "Error: Out of device memory. Use --device cpu."
    )
    assert run("train a.csv --out model") == (
        "Error: Out of device memory. Use --set micro_batch=N, with N below the batch size; "
        "or --device cpu."
    )


@pytest.mark.parametrize("allocate", [torch.empty, bytearray])
def test_host_memory_error_names_remedy(run, monkeypatch, allocate):
    monkeypatch.setattr("partita.model.select_device", lambda _: allocate(2**58))
    assert run("sample . -n 1 --out samples.csv") == "Error: Out of host memory. Use a smaller -n."


def test_other_runtime_error_propagates(run, monkeypatch):
    patch_device_error(monkeypatch, RuntimeError("shape mismatch"))
    with pytest.raises(RuntimeError, match=r"^shape mismatch$"):
        run("train a.csv --out model")


def test_demo_writes_figures_and_valid_rows(tmp_path, monkeypatch):
    # Tiny networks and fewer rows, as the cost of sampling and scoring ignores `minutes`.
    histograms = demo_data.load_color_histograms()[::10]
    monkeypatch.setattr(demo_data, "load_color_histograms", lambda: histograms)
    monkeypatch.setattr(demo_data, "generate_orders", partial(demo_data.generate_orders, 300))
    monkeypatch.setattr(demo, "fit", partial(quick_fit, updates=None))
    demo.run_demo(tmp_path, minutes=0.01)
    assert len(list(tmp_path.glob("*.png"))) == 5
    orders = pd.read_csv(tmp_path / "orders.csv")
    assert orders.total.tolist() == (orders.price * orders.quantity).round(2).tolist()
    assert (orders.delivered >= orders.ordered).all()
    assert (orders.groupby("town").region.nunique() == 1).all()
    assert (orders.reason.notna() == (orders.returned == "yes")).all()
    sums = pd.read_csv(tmp_path / "histograms.csv").to_numpy().reshape(-1, 5).sum(1)
    assert sums == pytest.approx(100, abs=1e-9)
