"""Single image files, at every bit depth and orientation."""

import zlib

import imagecodecs
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageOps

from partita import PartitaError
from partita.data.formats.bitmaps import write_png
from partita.data.formats.image_files import read_header, read_pixels


def read_image(path):
    return read_pixels(path, read_header(path))


def create_random_image(channel_count, dtype):
    return np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (5, 7, channel_count), dtype)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("channel_count", [1, 2, 3, 4])
def test_png_round_trips(tmp_path, channel_count, dtype):
    pixels = create_random_image(channel_count, dtype)
    write_png(pixels, tmp_path / "a.png")
    np.testing.assert_array_equal(read_image(tmp_path / "a.png"), pixels, strict=True)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_read_header_detects_interlaced_grayscale_png(tmp_path, dtype):
    path = tmp_path / "a.png"
    write_png(create_random_image(1, dtype)[:1, :1].copy(), path)
    content = bytearray(path.read_bytes())
    content[28] = 1  # the interlace flag, which does not affect the data of a single pixel
    content[29:33] = zlib.crc32(content[12:29]).to_bytes(4)
    path.write_bytes(content)
    assert read_header(path)[:4] == ((1, 1), 1, np.dtype(dtype).name, False)


@pytest.mark.parametrize("is_planar", [False, True])
def test_read_pixels_preserves_16_bit_color_tiff(tmp_path, is_planar):
    pixels = create_random_image(3, np.uint16)
    stored = np.ascontiguousarray(np.moveaxis(pixels, 2, 0)) if is_planar else pixels
    layout = {"photometric": "rgb", "planarconfig": "separate" if is_planar else "contig"}
    (tmp_path / "a.tif").write_bytes(imagecodecs.tiff_encode(stored, **layout))
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif"), pixels, strict=True)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_read_pixels_applies_exif_orientation(tmp_path, name, dtype):
    image = Image.fromarray(create_random_image(1, dtype)[..., 0])
    for orientation in range(1, 9):
        image.getexif()[ExifTags.Base.Orientation] = orientation
        image.save(tmp_path / name, exif=image.getexif())
        expected = np.atleast_3d(ImageOps.exif_transpose(image))
        np.testing.assert_array_equal(read_image(tmp_path / name), expected, strict=True)
        assert read_header(tmp_path / name).size == expected.shape[1::-1]


@pytest.mark.parametrize("max_value", [4369, 65535])
def test_read_pixels_preserves_16_bit_color_ppm(tmp_path, max_value):
    values = create_random_image(3, np.uint16) % max_value
    (tmp_path / "a.ppm").write_bytes(b"P6 7 5 %d\n" % max_value + values.astype(">u2").tobytes())
    np.testing.assert_array_equal(
        read_image(tmp_path / "a.ppm"), values * (65535 // max_value), strict=True
    )


def test_read_pixels_returns_one_channel_for_gray_palette(tmp_path):
    Image.fromarray(create_random_image(1, np.uint8)[..., 0]).convert("P").save(tmp_path / "a.png")
    np.testing.assert_array_equal(
        read_image(tmp_path / "a.png"), create_random_image(1, np.uint8), strict=True
    )


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp"])
def test_read_pixels_converts_icc_profile_to_srgb(tmp_path, name):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
    pixels = create_random_image(3, np.uint8)
    for profile, expected in [(srgb, pixels), (swapped, pixels[..., ::-1]), (b"corrupt", pixels)]:
        Image.fromarray(pixels).save(tmp_path / name, icc_profile=profile, lossless=True)
        np.testing.assert_array_equal(read_image(tmp_path / name), expected, strict=True)


@pytest.mark.parametrize("name", ["a.gif", "a.png", "a.webp"])
def test_read_header_rejects_animation(tmp_path, name):
    first, *others = (Image.new("L", (4, 4), value) for value in (0, 100, 200))
    first.save(tmp_path / name, save_all=True, append_images=others)
    with pytest.raises(PartitaError, match=f"{name}: .* 1 frame; got an animation of 3"):
        read_header(tmp_path / name)


def test_read_pixels_accepts_camera_jpeg_with_preview(tmp_path):
    image = Image.new("L", (8, 8), 100)
    image.save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[image.resize((4, 4))])
    np.testing.assert_array_equal(read_image(tmp_path / "a.jpg"), np.full((8, 8, 1), 100))
