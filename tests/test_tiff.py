"""TIFF files with any bands, dtype and axes."""

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image

import partita
from conftest import quick_fit
from partita import PartitaError
from partita.data.formats.image_files import read_header
from partita.data.formats.image_header import ImageHeader
from partita.data.formats.tiff import write_tiff
from partita.data.reading import read_data
from partita.settings import make_settings

DTYPES = ["u1", "i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"]
NAMES = ["blue", "green", "<red> & µ", "nir", "swir"]


def read_image(path):
    return read_data(path, make_settings()).content[0]


def create_bands(band_count, dtype="u2"):
    return np.random.default_rng(0).integers(0, 120, (16, 18, band_count)).astype(dtype)


def create_nodata_tag(text):
    return [(42113, "s", 0, text)]


@given(
    st.sampled_from(DTYPES).flatmap(
        lambda dtype: arrays(
            dtype,
            array_shapes(min_dims=3, max_dims=3, max_side=13),
            elements={"allow_nan": False, "allow_infinity": False},
        )
    )
)
def test_tiff_round_trips(tmp_path_factory, image):
    path = tmp_path_factory.getbasetemp() / "round-trip.tif"
    names = tuple(f"<{band}> &amp; µ" for band in range(image.shape[2]))
    write_tiff(image, ImageHeader((0, 0), 0, "", band_names=names), path)
    np.testing.assert_array_equal(read_image(path), image, strict=True)
    assert read_header(path).band_names == names


@pytest.mark.parametrize("band_count", [2, 3, 4, 5, 12])
@pytest.mark.parametrize(
    ("is_bands_first", "options"),
    [
        (False, {}),
        (True, {"photometric": "minisblack"}),
        (False, {"photometric": "minisblack", "planarconfig": "contig", "compression": "lzw"}),
        (True, {"photometric": "minisblack", "planarconfig": "separate", "tile": (16, 16)}),
        (True, {"photometric": "minisblack", "metadata": None, "byteorder": ">"}),
        (True, {"imagej": True, "metadata": {"axes": "CYX"}}),
        (True, {"ome": True, "photometric": "minisblack", "metadata": {"axes": "CYX"}}),
    ],
)
def test_read_tiff_keeps_every_band(tmp_path, band_count, is_bands_first, options):
    image = create_bands(band_count)
    stored = np.moveaxis(image, 2, 0) if is_bands_first else image
    tifffile.imwrite(tmp_path / "a.tif", stored, **options)
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif"), image, strict=True)


def test_read_tiff_keeps_near_infrared_when_resizing(tmp_path):
    for extra_sample in ("unspecified", "unassalpha"):
        image = np.full((16, 16, 4), [10, 20, 30, 0], np.uint8)
        tifffile.imwrite(tmp_path / "a.tif", image, photometric="rgb", extrasamples=[extra_sample])
        resized = read_data(tmp_path, make_settings(size=4)).content
        np.testing.assert_array_equal(resized, image[None, :4, :4], strict=True)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_read_tiff_inverts_miniswhite(tmp_path, dtype):
    image = create_bands(1, dtype)
    tifffile.imwrite(tmp_path / "a.tif", image[..., 0], photometric="miniswhite")
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif"), ~image, strict=True)


@pytest.mark.parametrize("mode", ["1", "P", "CMYK", "YCbCr"])
def test_read_tiff_renders_other_color_models(tmp_path, mode):
    image = Image.fromarray(create_bands(3, "u1")).convert(mode)
    image.save(tmp_path / "a.tif")
    expected = np.atleast_3d(image.convert("L" if mode == "1" else "RGB"))
    np.testing.assert_allclose(read_image(tmp_path / "a.tif"), expected.astype(int), atol=1)


@pytest.mark.parametrize(
    "options",
    [
        {"imagej": True, "metadata": {"axes": "CYX", "Labels": NAMES}},
        {"ome": True, "metadata": {"axes": "CYX", "Channel": {"Name": NAMES}}},
    ],
)
def test_read_header_finds_band_names(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", np.moveaxis(create_bands(5), 2, 0), **options)
    assert read_header(tmp_path / "a.tif").band_names == tuple(NAMES)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((5, 8, 8), {"imagej": True, "metadata": {"axes": "ZYX"}}, "depth 5, height 8"),
        ((2, 5, 8, 8), {"ome": True, "metadata": {"axes": "TCYX"}}, "time 2, channel 5"),
        ((2, 8, 8, 3), {"photometric": "rgb", "metadata": None}, "sequence 2"),
    ],
)
def test_read_tiff_rejects_stack(tmp_path, shape, options, message):
    tifffile.imwrite(tmp_path / "a.tif", np.zeros(shape, np.uint8), **options)
    with pytest.raises(PartitaError, match=rf"a\.tif: .*got a stack with {message}"):
        read_image(tmp_path)


def test_read_tiff_rejects_several_images(tmp_path):
    for shape in ((8, 8), (5, 9)):
        tifffile.imwrite(tmp_path / "a.tif", np.zeros(shape, np.uint8), append=True)
    with pytest.raises(PartitaError, match="must hold 1 image; got 2"):
        read_image(tmp_path)


@pytest.mark.parametrize("options", [{"planarconfig": "contig"}, {}, {"compression": "zlib"}])
def test_read_tiff_rejects_truncated_file(tmp_path, options):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, create_bands(6), photometric="minisblack", **options)
    content = path.read_bytes()
    for length in (3, 8, 20, 100, len(content) // 3, len(content) // 2):
        path.write_bytes(content[:length])
        with pytest.raises(PartitaError, match=r"a\.tif"):
            read_image(path)


@pytest.mark.parametrize(
    ("dtype", "value", "text"),
    [
        ("i2", -9999, "-9999"),
        ("u1", 255, "255"),
        ("f4", -9999.9, "-9999.9"),
        ("f4", np.finfo("f4").min, "-3.40282e+38"),
        ("f8", np.nan, "nan"),
    ],
)
def test_read_tiff_masks_nodata(tmp_path, dtype, value, text):
    image = create_bands(1, dtype)[..., 0]
    image[2, 3] = value
    tifffile.imwrite(tmp_path / "a.tif", image, extratags=create_nodata_tag(text))
    assert np.argwhere(read_image(tmp_path).mask).tolist() == [[2, 3, 0]]


def test_read_tiff_applies_mask_and_skips_overview(tmp_path):
    image = np.ma.masked_less(create_bands(1), 30)
    write_tiff(image, ImageHeader((0, 0), 0, ""), tmp_path / "a.tif")
    tifffile.imwrite(
        tmp_path / "a.tif", image[:3, :3, 0], append=True, subfiletype=1, metadata=None
    )
    assert read_image(tmp_path).tolist() == image.tolist()


def test_directory_rejects_other_bands(tmp_path):
    for name, names in (("a", NAMES), ("b", NAMES), ("c", NAMES[:4]), ("d", NAMES[::-1])):
        header = ImageHeader((0, 0), 0, "", band_names=tuple(names))
        write_tiff(create_bands(len(names)), header, tmp_path / f"{name}.tif")
    with pytest.raises(PartitaError, match=r"d\.tif has the bands \['swir'"):
        partita.inspect(tmp_path)
    (tmp_path / "d.tif").unlink()
    with pytest.raises(PartitaError, match=r"c\.tif has 4 bands of uint16; expected 5 bands"):
        partita.inspect(tmp_path)


def test_commands_keep_dtype_band_names_and_nodata_of_scene(run, tmp_path):
    scene = np.random.default_rng(0).integers(-500, 500, (30, 36, 5), np.int16)
    scene[:2, :20] = -9999
    scale = ((33550, 12, 3, (10.0, 10.0, 0.0)),)
    header = ImageHeader((36, 30), 5, "int16", False, False, True, tuple(NAMES), -9999, scale)
    write_tiff(scene, header, tmp_path / "scene.tif")
    quick_fit(tmp_path / "scene.tif", tile=8, updates=2).save("model")

    run("sample model -n 2 --out samples --steps 1 --seed 0")
    samples = read_data("samples", make_settings())
    expected = partita.load("model").sample(2, steps=1, seed=0)
    np.testing.assert_array_equal(samples.content, expected, strict=True)
    assert samples.input_format.band_names == tuple(NAMES)
    assert expected.min() >= -500

    mask = np.zeros((30, 36), bool)
    mask[:12, 10:] = True
    np.save("mask.npy", mask)
    run("complete model scene.tif --mask mask.npy --out completed --steps 1")
    completed = tifffile.imread("completed/scene.tif")
    np.testing.assert_array_equal((completed != scene).any(2), mask)
    assert completed[mask].min() >= -500
    assert read_header(tmp_path / "completed/scene.tif") == header
