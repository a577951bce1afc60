"""Scores of images in every band, on the scale of the real data."""

import numpy as np
import pytest

import partita
from partita import PartitaError
from partita.evaluation import extractors
from partita.evaluation.band_scores import compute_band_scores


@pytest.fixture(autouse=True)
def _use_pixel_features(monkeypatch):
    """The features of an RGB image are the means of its channels."""

    def extract_features(rgb):
        return rgb.mean((2, 3))

    monkeypatch.setattr(extractors, "load_dinov2", lambda *_: extract_features)


def create_images(band_count, seed=0, side=6):
    return np.random.default_rng(seed).random((20, side, side, band_count), np.float32)


def test_band_distance_is_shift_in_standard_deviations():
    real = create_images(3).astype(float)
    scores = compute_band_scores(real + [0, 2, 1] * real.std((0, 1, 2)), real)
    assert scores["by_band"] == pytest.approx([0, 2, 1])
    assert scores["band_distance"] == pytest.approx(1)


@pytest.mark.parametrize(("spectrum", "angle"), [([5, 0], 0), ([1, 1], 45), ([0, 0], 90)])
def test_spectral_angle_is_in_degrees(spectrum, angle):
    scores = compute_band_scores(np.full((2, 3, 3, 2), spectrum), np.full((2, 3, 3, 2), [1, 0]))
    assert scores["spectral_angle"] == pytest.approx(angle)


@pytest.mark.parametrize("band_count", [2, 4, 12])
def test_zeroing_any_band_raises_fid(band_count):
    real = create_images(band_count) * 10.0 ** np.arange(band_count)
    for band in range(band_count):
        scores = partita.evaluate(real, real * (np.arange(band_count) != band))
        assert np.flatnonzero(scores["by_band"]).tolist() == [band]
        assert scores["fid"] > 0.05


def test_samples_are_scored_on_real_scale(tmp_path):
    real, synthetic = create_images(3), create_images(3, seed=1).astype(float)
    cache = tmp_path / "cache.npz"
    correct, scaled = (partita.evaluate(real, k * synthetic, cache=cache) for k in (1, 1000))
    assert correct["fid"] < 0.01 < 0.1 < scaled["fid"]
    assert correct["band_distance"] < 0.1 < 1000 < scaled["band_distance"]
    assert partita.evaluate(cache, 1000 * synthetic)["fid"] == scaled["fid"]
    offset = partita.evaluate(real.astype(float) + 1e9, synthetic + 1e9)
    assert offset["fid"] == pytest.approx(correct["fid"], rel=0.01)


def test_scores_ignore_nodata(tmp_path):
    real = np.ones((20, 6, 6, 2))
    with_nodata = np.where(create_images(2) < 0.2, np.nan, real)
    scores = partita.evaluate(with_nodata, real, with_nodata, report=tmp_path / "report.html")
    assert [scores[name] for name in ("fid", "band_distance", "spectral_angle")] == [0, 0, 0]
    assert "Bands" in (tmp_path / "report.html").read_text()


def test_mismatch_of_channels_size_or_dtype_is_named():
    with pytest.raises(
        PartitaError, match="`synthetic` must have the 12 channels of `real`; got 3"
    ):
        partita.evaluate(create_images(12), create_images(3))
    with pytest.raises(PartitaError, match="`train` must have the 3 channels of `real`; got 1"):
        partita.evaluate(create_images(3), create_images(3), create_images(1))
    caution = partita.evaluate(create_images(3), create_images(3, side=8).astype("u1"))["caution"]
    assert "`synthetic` is 8×8 and `real` is 6×6" in caution
    assert "`synthetic` is uint8, and is scored in the units of float32" in caution
