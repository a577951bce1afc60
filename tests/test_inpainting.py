"""Masks in every convention, and the files that `complete` writes."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFilter

from conftest import make_bars, quick_fit
from partita import PartitaError
from partita.data.formats.masks import read_mask

REGION = np.zeros((32, 32), bool)
REGION[8:20, 6:22] = True
PHOTOGRAPH = make_bars(1, (32, 32, 3))[0][0]


def paint(inside, outside, dtype=np.uint8):
    return np.array([outside, inside], dtype)[REGION.astype(int)]


@pytest.fixture(scope="module")
def model():
    images, labels = make_bars(24)
    return quick_fit(images, np.array(["top", "bottom"])[labels], updates=2)


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("bits.png", REGION),
        ("ones.png", paint(1, 0)),
        ("noisy.jpg", paint(255, 0)),
        ("ones16.png", paint(1, 0, np.uint16)),
        ("full16.png", paint(65535, 300, np.uint16)),
        ("float.tif", paint(1, 0, np.float32)),
        ("blue.png", paint([0, 0, 128], [0, 0, 0])),
        ("opaque.png", paint([255, 0, 0, 255], [0, 0, 0, 255])),
        ("black-strokes.png", paint([0, 0, 0, 255], [0, 0, 0, 0])),
        ("white-strokes.png", paint([255, 255], [255, 0])),
        ("hole-in-black.png", paint([0, 0, 0, 0], [0, 0, 0, 255])),
        ("hole-in-photograph.png", np.dstack([PHOTOGRAPH, paint(0, 255)])),
    ],
)
def test_read_mask_selects_region(tmp_path, name, pixels):
    Image.fromarray(pixels).save(tmp_path / name)
    np.testing.assert_array_equal(read_mask(tmp_path / name), REGION, strict=True)


def test_read_mask_thresholds_soft_edge(tmp_path):
    blurred = Image.fromarray(paint(255, 0)).filter(ImageFilter.GaussianBlur(2))
    blurred.save(tmp_path / "a.png")
    np.testing.assert_array_equal(read_mask(tmp_path / "a.png"), np.array(blurred) > 127)


@pytest.mark.parametrize(
    ("pixels", "problem"),
    [
        (paint(0, 0), "empty"),
        (paint(100, 100), "ambiguous"),
        (paint(200, 100), "ambiguous"),
        (paint(1, 0) * np.uint8(1 + np.tri(32)), "ambiguous"),
        (paint(np.nan, 0, np.float32), "ambiguous"),
        (paint([255, 0, 0], [255, 255, 255]), "ambiguous"),
        (paint([255, 0], [255, 255]), "ambiguous"),
        (np.arange(256, dtype=np.uint8).reshape(16, 16), "ambiguous"),
    ],
)
def test_read_mask_rejects_empty_or_ambiguous(tmp_path, pixels, problem):
    Image.fromarray(pixels).save(tmp_path / "a.tif")
    with pytest.raises(PartitaError, match=rf"a\.tif: `mask` is {problem}"):
        read_mask(tmp_path / "a.tif")


def test_complete_keeps_file_names_and_sizes(run, model):
    model.save("model")
    Path("data/top").mkdir(parents=True)
    sizes = {"top/x.png": (32, 24), "top/x.jpg": (8, 8), "y.tif": (16, 40)}
    for name, size in sizes.items():
        Image.fromarray(PHOTOGRAPH).resize(size).save(f"data/{name}")
    Image.fromarray(np.tile(np.arange(8) >= 4, (8, 1))).save("mask.png")
    run("complete model data --mask mask.png --out completed --steps 1 --seed 0")
    outputs = {"top/x.png": "top/x.png", "top/x.jpg": "top/x.jpg.png", "y.tif": "y.tif"}
    assert {str(path)[10:] for path in Path("completed").rglob("*.*")} == {*outputs.values()}
    for name, (width, height) in sizes.items():
        original = np.array(Image.open(f"data/{name}"))
        is_changed = (np.array(Image.open(f"completed/{outputs[name]}")) != original).any(2)
        expected = np.tile(np.arange(width) >= width / 2, (height, 1))
        np.testing.assert_array_equal(is_changed, expected)


def test_complete_takes_mask_of_image_size(model, tmp_path):
    Image.fromarray(PHOTOGRAPH).save(tmp_path / "a.png")
    (completed,) = model.complete(tmp_path, REGION, steps=1, seed=0)
    np.testing.assert_array_equal((completed != PHOTOGRAPH).any(2), REGION)
    with pytest.raises(PartitaError, match=r"\(32, 32\), .* \(8, 8\); got \(31, 32\)"):
        model.complete(tmp_path, REGION[1:])


def test_complete_keeps_nodata_outside_mask(model):
    images, mask = np.ma.masked_less(make_bars(2)[0], 20), np.tri(8, dtype=bool)
    completed = model.complete(images, mask, steps=1)
    np.testing.assert_array_equal(completed.mask, images.mask & ~mask[..., None])


def test_complete_rejects_unknown_class(model, tmp_path):
    (tmp_path / "middle").mkdir()
    Image.fromarray(PHOTOGRAPH).save(tmp_path / "middle/a.png")
    with pytest.raises(PartitaError, match=r"one of \['bottom', 'top'\]; got 'middle'"):
        model.complete(tmp_path, REGION)
