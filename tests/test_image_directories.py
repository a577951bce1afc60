"""Finding image files, their common format, and directories of samples."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

import partita
from conftest import make_bars, quick_fit
from partita import PartitaError
from partita.data.formats.class_directories import ClassDirectories, decode_label
from partita.data.reading import read_data
from partita.settings import make_settings


def read_with_settings(path, **settings):
    return read_data(path, make_settings(**settings))


def save_images(directory, count=2):
    directory.mkdir(parents=True)
    for index, image in enumerate(make_bars(count)[0]):
        Image.fromarray(image).save(directory / f"{index}.png")


def test_symlinked_class_is_read_once(tmp_path):
    save_images(tmp_path / "data/cats")
    save_images(tmp_path / "elsewhere")
    (tmp_path / "data/dogs").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/cats/cycle").symlink_to(tmp_path / "data")
    assert read_with_settings(tmp_path / "data").labels.tolist() == ["cats"] * 2 + ["dogs"] * 2
    (tmp_path / "data/birds").symlink_to("unmounted")
    with pytest.raises(PartitaError, match="birds links to unmounted, which does not exist"):
        read_with_settings(tmp_path / "data")


def test_avif_and_jfif_are_read(tmp_path):
    for name in ("a.avif", "b.jfif"):
        Image.new("RGB", (8, 8), (200, 100, 50)).save(tmp_path / name)
    expected = np.full((2, 8, 8, 3), (200, 100, 50))
    np.testing.assert_allclose(read_with_settings(tmp_path).content, expected, atol=3, strict=False)


@pytest.mark.parametrize("icon_count", [1, 2])
@pytest.mark.parametrize(("mode", "channel_count"), [("RGB", 3), ("L", 1)])
def test_icons_do_not_set_size_or_channels(tmp_path, icon_count, mode, channel_count):
    for index in range(icon_count):
        Image.new("RGBA", (16, 16)).save(tmp_path / f"a{index}.png")
    for index in range(21):
        Image.new(mode, (110 + index, 80 + index)).save(tmp_path / f"b{index}.png")
    raw = read_with_settings(tmp_path, size=64)
    assert raw.content.shape[1:] == (48, 64, channel_count)
    assert raw.content[0].min() == 255
    assert f"removed the alpha of {icon_count} images of other sizes" in raw.notes


@pytest.mark.parametrize(
    "keys",
    [
        ("images", "label"),
        ("x", "targets"),
        ("X_train", "Y_train"),
        ("train_images", "train_labels"),
        ("arr_0", "arr_1"),
        ("scans", "classes"),
    ],
)
def test_npz_label_keys_are_recognized(tmp_path, keys):
    np.savez(tmp_path / "a.npz", **dict(zip(keys, make_bars(4), strict=True)))
    assert partita.inspect(tmp_path / "a.npz")["classes"] == [0, 1]


def test_npz_class_names_are_not_labels(tmp_path):
    np.savez(tmp_path / "a.npz", images=make_bars(4)[0], classes=["cat", "dog"])
    assert partita.inspect(tmp_path / "a.npz")["classes"] == []


@given(st.lists(st.text("aA/:_.% 2F\né", max_size=4) | st.text(max_size=4), unique=True))
@example(["", "%", "%25", "..", "CON", "con.x", "__MACOSX", "a", "A", "%41", "a/b", "a%2Fb"])
def test_class_directory_names_are_distinct_and_reversible(labels):
    names = list(map(ClassDirectories().get_name, labels))
    assert list(map(decode_label, names)) == labels
    assert len({name.casefold() for name in names}) == len(labels)
    assert all(Path(name).parts == (name,) and not name.startswith(".") for name in names)


def test_decode_label_keeps_other_percent_signs():
    names = ["50%", "50%ab", "a%20b"]
    assert list(map(decode_label, names)) == names


def test_sample_directory_recovers_labels(run, tmp_path):
    labels = ["a/b", "a:b", "a_b"]
    quick_fit(make_bars(30)[0], labels * 10, updates=1).save("model")
    run("sample model -n 6 --out samples --steps 0 --class a/b --class a:b --class a_b")
    assert sorted(path.name for path in Path("samples").iterdir()) == ["a%2Fb", "a%3Ab", "a_b"]
    assert partita.inspect("samples")["classes"] == labels


def test_run_directory_inside_data_is_not_a_class(tmp_path):
    for name in ("cats", "dogs"):
        save_images(tmp_path / name, 10)
    out = tmp_path / "runs/first"
    quick_fit(tmp_path, out=out, updates=1)
    save_images(out / "previews")
    assert quick_fit(tmp_path, out=out, updates=1, resume=True).classes == ["cats", "dogs"]
