"""No-data, tiles, label maps and constant sums, from reading to samples."""

import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import partita
from conftest import make_bars, quick_fit
from partita import PartitaError
from partita.data.images.bands import BandStructure, ConstantSum
from partita.data.images.nodata import fill_nodata
from partita.data.images.pixel_codec import PixelCodec
from partita.data.images.resizing import list_tiles, resize_image
from partita.data.reading import read_data
from partita.settings import make_settings
from partita.training.batches import BatchSource
from partita.training.losses import compute_denoising_loss, compute_heads_loss

SEEDS = st.integers(0, 2**32)


def read_with_settings(data, labels=None, **settings):
    return read_data(data, make_settings(**settings), labels)


def create_abundances(shape, seed=0):
    return np.random.default_rng(seed).dirichlet([0.3, 1, 2], shape)


def create_label_maps(palette, block_side=4):
    """(12, 4 `block_side`, 4 `block_side`, C) images of squares."""
    indices = np.random.default_rng(0).integers(0, len(palette), (12, 4, 4))
    return palette[indices.repeat(block_side, 1).repeat(block_side, 2)]


def decode_noise(codec):
    return codec.decode(torch.randn(20, *codec.shape, generator=torch.Generator().manual_seed(0)))


def list_colors(images):
    return np.unique(images.reshape(-1, images.shape[-1]), axis=0).tolist()


@pytest.mark.parametrize("process", ["gaussian", "dirichlet"])
def test_nodata_does_not_shift_samples(process):
    images = np.random.default_rng(0).normal(100, 5, (40, 8, 8, 2)).astype(np.float32)
    images[:30, :, :4] = images[0] = -9999
    masked = np.ma.masked_equal(images, -9999)
    samples, from_nan = (
        quick_fit(data, process=process, clusters=1, updates=2).sample(50, steps=0, seed=0)
        for data in (masked, masked.filled(np.nan))
    )
    np.testing.assert_array_equal(samples, from_nan, strict=True)
    for half in (samples[:, :, :4], samples[:, :, 4:]):
        assert (half.mean(), half.std()) == pytest.approx((100, 5), abs=0.7)


@pytest.mark.parametrize("process", ["gaussian", "dirichlet"])
def test_losses_ignore_nodata(process):
    images = np.ma.masked_less(make_bars(20)[0], 10)
    model = quick_fit(images, process=process, clusters=2, augment=0.5, updates=2)
    zeros = torch.zeros(20, dtype=torch.long)
    source = BatchSource(model.codec.to_compact(images), zeros, zeros, torch.arange(20), 0)
    batch = source.sample_batch(model.denoiser, "test", 0, 20)
    assert (~batch.is_valid).sum() == images.mask.sum()
    for compute_loss in (compute_denoising_loss, compute_heads_loss):
        original, nodata_changed, valid_changed = (
            compute_loss(model.denoiser, batch._replace(x=x)).item()
            for x in (batch.x, batch.x * batch.is_valid, batch.x * ~batch.is_valid)
        )
        assert nodata_changed == pytest.approx(original, rel=1e-4)
        if compute_loss is compute_denoising_loss or process == "gaussian":  # it has moment heads
            assert valid_changed != pytest.approx(original, rel=1e-2)


@given(SEEDS, st.floats(0, 0.95))
def test_fill_nodata_uses_only_valid_values_of_band(seed, fraction):
    random = np.random.default_rng(seed)
    values = random.random((3, 4, 5, 2))
    is_nodata = random.random(values.shape) < fraction
    is_nodata[0, 0, 0] = False
    filled = fill_nodata(np.ma.MaskedArray(values, is_nodata))
    np.testing.assert_array_equal(filled[~is_nodata], values[~is_nodata])
    for band in range(2):
        assert set(filled[..., band].flat) == set(values[..., band][~is_nodata[..., band]])


def test_invalid_values_are_rejected():
    images = np.ones((12, 5, 5, 2))
    images[..., 1] = np.nan
    with pytest.raises(PartitaError, match="got only no-data in band 2"):
        partita.inspect(images)
    images[3, 1, 2, 0] = np.inf
    with pytest.raises(PartitaError, match=r"infinity; got it at index \[3, 1, 2, 0\]"):
        partita.inspect(images)


def test_resize_image_does_not_spread_nodata():
    image = np.ma.masked_equal(np.repeat([-9999.0, 7.0], [3, 5])[None, :, None], -9999)
    resized = resize_image(image, (2, 1), BandStructure())
    assert resized.ravel().tolist() == [None, pytest.approx(7)]


@pytest.mark.parametrize(("dtype", "offset", "step"), [("f8", 1e9, 1e-3), ("i8", 2**40, 1)])
def test_codec_resolves_variation_at_large_offset(dtype, offset, step):
    images = (offset + step * make_bars(4)[0].astype(dtype)).astype(dtype)
    codec = PixelCodec.fit(images)
    decoded = codec.decode(codec.encode(codec.to_compact(images)))
    np.testing.assert_allclose(decoded, images, rtol=0, atol=step / 100, strict=True)


@given(st.integers(1, 9), st.integers(0, 30), st.integers(0, 30))
def test_tiles_cover_every_pixel(side, extra_width, extra_height):
    counts = np.zeros((side + extra_height, side + extra_width))
    for window in list_tiles(counts.shape[::-1], side):
        assert counts[window].shape == (side, side)
        counts[window] += 1
    assert counts.min() == 1


def test_tile_repeats_labels_and_drops_empty_tiles(tmp_path):
    scenes = np.random.default_rng(0).random((2, 8, 16, 1))
    scenes[0, :, :8] = np.nan
    for scene, label in zip(scenes, "ab", strict=True):
        (tmp_path / label).mkdir()
        tifffile.imwrite(tmp_path / label / "scene.tif", scene[..., 0])
    for raw in (
        read_with_settings(scenes, ["a", "b"], tile=8),
        read_with_settings(tmp_path, tile=8),
    ):
        expected = [scenes[0, :, 8:], scenes[1, :, :8], scenes[1, :, 8:]]
        np.testing.assert_array_equal(np.asarray(raw.content), expected)
        assert raw.labels.tolist() == ["a", "b", "b"]
    with pytest.raises(PartitaError, match="got 9 for an image that is 16 wide and 8 high"):
        partita.inspect(tmp_path, tile=9)
    with pytest.raises(PartitaError, match="`size=4` applies only to images read without `tile`"):
        partita.inspect(tmp_path, tile=8, size=4)


@pytest.mark.parametrize(
    "palette",
    [
        np.uint8([[0], [1], [7], [255]]),
        np.uint16(np.arange(40)[:, None] ** 2),
        np.uint8([[0, 0, 0], [0, 128, 64], [128, 0, 64], [255, 255, 0]]),
        np.eye(5, dtype=np.float32)[::-1],
    ],
)
def test_label_map_survives_resizing_and_decoding(tmp_path, palette):
    images = create_label_maps(palette, 8)
    for index, image in enumerate(images):
        tifffile.imwrite(tmp_path / f"{index:02}.tif", image)
    resized = read_with_settings(tmp_path, size=11).content
    assert list_colors(resized) == list_colors(images)

    codec = PixelCodec.fit(images)
    np.testing.assert_array_equal(codec.decode(codec.encode(codec.to_compact(images))), images)
    assert list_colors(decode_noise(codec)) == list_colors(images)


def test_saved_model_keeps_label_band_beside_photograph(tmp_path):
    labels = create_label_maps(np.uint8([[0], [1], [255]]), 2)
    images = np.concatenate([make_bars(12)[0], labels], 3)
    quick_fit(images, updates=2).save(tmp_path)
    samples = partita.load(tmp_path).sample(40, steps=1, seed=0)
    values, counts = np.unique(samples[..., 3], return_counts=True)
    assert values.tolist() == [0, 1, 255]
    assert counts / counts.sum() == pytest.approx([1 / 3] * 3, abs=0.15)
    assert len(np.unique(samples[..., 0])) > 50


def test_detect_finds_class_that_only_one_image_has():
    images = np.zeros((200, 4, 4, 1), np.uint8)
    images[1, 0, 0] = 200
    assert list_colors(decode_noise(PixelCodec.fit(images))) == [[0], [200]]


def test_detect_finds_no_structure_in_continuous_images():
    random = np.random.default_rng(0)
    shapes = np.zeros((60, 16, 16, 1), np.uint8)
    shapes[:, 2:14, 2:14] = random.integers(50, 255, (60, 1, 1, 1))
    sparse = random.integers(0, 100, (60, 16, 16, 2)) * (random.random((60, 16, 16, 1)) < 0.05)
    for images in (make_bars(60)[0], shapes, sparse, 1000 + random.random((9, 8, 8, 5))):
        assert BandStructure.detect(images) == BandStructure()


@given(
    SEEDS, st.sampled_from([("f8", 1, 1e-12), ("f4", 1, 1e-6), ("u1", 100, 0), ("u2", 10**4, 0)])
)
def test_constant_sum_survives_resizing_and_decoding(seed, case):
    dtype, total, tolerance = case
    random, parts = np.random.default_rng(seed), create_abundances((4, 8, 8), seed)
    if total > 1:
        parts = random.multinomial(total, parts)
    images = np.concatenate([total * random.random((4, 8, 8, 1)), parts], 3).astype(dtype)
    codec = PixelCodec.fit(images)
    assert codec.structure.constant_sum == ConstantSum(1, 4, total)
    for result in (decode_noise(codec), resize_image(images[0], (5, 11), codec.structure)):
        np.testing.assert_allclose(result[..., 1:].sum(-1), total, rtol=0, atol=tolerance)
        assert result.min() >= 0


def test_resized_rgb_fractions_keep_their_sum(tmp_path):
    images = np.random.default_rng(0).multinomial(255, create_abundances((3, 16, 16)))
    for index, image in enumerate(images.astype(np.uint8)):
        Image.fromarray(image).save(tmp_path / f"{index}.png")
    assert np.unique(read_with_settings(tmp_path, size=7).content.sum(3)).tolist() == [255]
