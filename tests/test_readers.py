"""Reading delimited text, image directories, arrays and published data sets."""

import gzip
import io
import os
import pickle
import tarfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from PIL import ExifTags, Image
from scipy.io import savemat

from conftest import make_bars, quick_fit
from partita import PartitaError
from partita.data.dataset import Dataset
from partita.data.formats import archives, arrays
from partita.data.formats.image_header import ImageHeader
from partita.data.formats.layout import FileLayout
from partita.data.formats.table_files import write_table
from partita.data.formats.tiff import write_tiff
from partita.data.images import allocation
from partita.data.reading import read_data
from partita.settings import make_settings

PLAIN_CSV = "sand,silt,pH\n60.5,39.5,7\n20.25,79.75,-1\n10,90,3\n"
EXPECTED_TABLE = pd.DataFrame(
    {"sand": [60.5, 20.25, 10], "silt": [39.5, 79.75, 90], "pH": [7, -1, 3]}
)


def read_with_settings(path, **settings):
    return read_data(path, make_settings(**settings))


def read_csv_text(tmp_path, text, **settings):
    (tmp_path / "table.csv").write_bytes(text.encode())
    return read_with_settings(tmp_path / "table.csv", **settings)


@pytest.mark.parametrize(
    "text",
    [
        PLAIN_CSV,
        "\ufeff" + PLAIN_CSV.replace("\n", "\r\n"),
        PLAIN_CSV.replace(",", "\t"),
        PLAIN_CSV.replace(",", " , "),
        PLAIN_CSV.replace(",", ";").replace(".", ","),
        PLAIN_CSV.replace("\n", ",\n"),
        PLAIN_CSV.replace("\n", "\n\n,,\n"),
        "Soil survey 2020\n\n" + PLAIN_CSV,
        "Soil survey,,\nExported,2020,\n,,\n" + PLAIN_CSV,
        EXPECTED_TABLE.to_csv(),
    ],
)
def test_read_csv_is_independent_of_dialect(tmp_path, text):
    pd.testing.assert_frame_equal(read_csv_text(tmp_path, text).content, EXPECTED_TABLE)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("a,b\n", "no rows"),
        (PLAIN_CSV.replace("79.75", "lost"), "Row 2 of column 'silt' holds 'lost'"),
        (PLAIN_CSV.replace("79.75", "inf"), "not a finite number"),
        (PLAIN_CSV.replace("pH", "sand"), "must be unique; got 'sand' twice"),
        (PLAIN_CSV.replace("-1", "-1,5"), "Column 4 has values but no name"),
        ('a,b\n"1,234",2\n"5,678",3\n', "thousands or decimals"),
        ("5.1,3.5,setosa\n4.9,3,setosa\n6,3,virginica\n", "data or column names"),
        ("1.5,2\n3,4\n5,6\n", "data or column names"),
    ],
)
def test_invalid_table_raises_with_path_and_cause(tmp_path, text, message):
    with pytest.raises(PartitaError, match=f"table.csv.*{message}"):
        Dataset.from_raw(read_csv_text(tmp_path, text), make_settings())


def test_header_setting_resolves_numeric_first_row(tmp_path):
    text = "400,410\n3,4\n5,6\n"
    assert len(read_csv_text(tmp_path, text, header=False)) == 3
    assert list(read_csv_text(tmp_path, text, header=True).content) == ["400", "410"]


def test_read_csv_preserves_label_text(tmp_path):
    def read_labels(*cells):
        text = "a,b\n" + "".join(f"1,{cell}\n" for cell in cells)
        return read_csv_text(tmp_path, text, label="b").labels

    assert read_labels("007", "NA", "None").tolist() == ["007", "", "None"]
    assert read_labels("ZA", "NA", "BW").tolist() == ["ZA", "NA", "BW"]


def test_read_csv_keeps_first_and_last_rows_with_missing_cells(tmp_path):
    table = read_csv_text(tmp_path, ",a,b,c\n0,1,,3\n1,4,5,6\n2,7,8,9\n3,1,2,3\n").content
    assert (list(table), len(table)) == (["a", "b", "c"], 4)
    assert len(read_csv_text(tmp_path, "site,a,b\nPlot 1,1,2\nPlot 2,3,4\nPlot 3,,\n")) == 3


def test_write_workbook_stores_markup_as_text(tmp_path):
    texts = ["{=1+1}", "=A1", "https://example.org", "<r><t>a</t></r>", "007"]
    write_table([pd.DataFrame({"kind": texts})], tmp_path / "out.xlsx", FileLayout(), [])
    cells = openpyxl.load_workbook(tmp_path / "out.xlsx").active["A"][1:]
    assert [(c.value, c.data_type, c.hyperlink) for c in cells] == [(t, "s", None) for t in texts]


def test_write_table_escapes_formulas_in_names_and_labels(tmp_path):
    table = pd.DataFrame({"=1+1": [-2.5], "kind": ["@home"]})
    for name in ("out.csv", "out.xlsx"):
        write_table([table], tmp_path / name, FileLayout(), [])
    assert openpyxl.load_workbook(tmp_path / "out.xlsx").active["A1"].data_type == "s"
    assert (tmp_path / "out.csv").read_text().split() == ["'=1+1,kind", "-2.5,'@home"]
    raw = read_with_settings(tmp_path / "out.csv", label="kind")
    assert (list(raw.content), raw.labels.tolist()) == (["=1+1"], ["@home"])


@pytest.mark.parametrize(
    ("channel_count", "dtype"), [(1, "u1"), (2, "u1"), (3, "u1"), (4, "u1"), (1, "u2")]
)
def test_image_directory_preserves_channels_bit_depth_and_labels(tmp_path, channel_count, dtype):
    images = make_bars(4, (5, 7, channel_count))[0].astype(dtype) * (250 if dtype == "u2" else 1)
    for index, image in enumerate(images):
        (tmp_path / "ab"[index // 2]).mkdir(exist_ok=True)
        Image.fromarray(image.squeeze()).save(tmp_path / "ab"[index // 2] / f"{index}.PNG")
    (tmp_path / "notes.txt").write_text("not an image")
    raw = read_with_settings(tmp_path)
    np.testing.assert_array_equal(raw.content, images, strict=True)
    assert raw.labels.tolist() == list("aabb")
    assert "skipped 1" in raw.notes[0]


def test_image_directory_applies_orientation_and_most_frequent_size(tmp_path):
    upright = Image.fromarray(make_bars(1, (6, 4, 3))[0][0])
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright.save(tmp_path / "0.png")
    upright.rotate(90, expand=True).save(tmp_path / "1.png", exif=exif)
    upright.resize((40, 40)).save(tmp_path / "2.png")
    images = read_with_settings(tmp_path).content
    assert images.shape == (3, 6, 4, 3)
    np.testing.assert_array_equal(images[0], images[1])
    assert read_with_settings(tmp_path, size=2, square=True).content.shape == (3, 2, 2, 3)
    (tmp_path / "3.png").write_bytes(b"corrupt")
    with pytest.raises(PartitaError, match=r"3\.png"):
        read_with_settings(tmp_path)


def test_memory_mapped_image_directory_gives_identical_samples(tmp_path, monkeypatch):
    for index, image in enumerate(make_bars(12)[0]):
        Image.fromarray(image).save(tmp_path / f"{index}.png")
    expected = quick_fit(tmp_path).sample(2, steps=2, seed=0)
    monkeypatch.setattr(allocation, "_MAX_IN_MEMORY_BYTES", 100)
    assert isinstance(read_with_settings(tmp_path).content, np.memmap)
    np.testing.assert_array_equal(quick_fit(tmp_path).sample(2, steps=2, seed=0), expected)


def test_oversized_input_is_rejected_before_decompression(tmp_path, monkeypatch):
    with pytest.raises(PartitaError, match="at most 2048×2048 pixels; got 3000×3000"):
        read_with_settings(np.broadcast_to(np.uint8(0), (2, 3000, 3000)))
    with pytest.raises(PartitaError, match="columns"):
        read_with_settings(np.broadcast_to(0.0, (2, 300_000)))
    monkeypatch.setattr(arrays, "_MAX_UNCOMPRESSED_BYTES", 1000)
    monkeypatch.setattr(archives, "_MAX_TEXT_BYTES", 1000)
    np.savez_compressed(tmp_path / "oversized.npz", images=np.zeros(2000))
    (tmp_path / "oversized.csv.gz").write_bytes(gzip.compress(b"1,2\n" * 1000))
    for name in ("oversized.npz", "oversized.csv.gz"):
        with pytest.raises(PartitaError, match="GiB"):
            read_with_settings(tmp_path / name)


def test_array_files_are_concatenated_and_pickles_rejected(tmp_path):
    images, labels = make_bars(6)
    np.savez(tmp_path / "a.npz", images=images, labels=labels)
    concatenated = read_with_settings([tmp_path / "a.npz"] * 2)
    np.testing.assert_array_equal(concatenated.content[6:], images)
    assert concatenated.labels.tolist() == [0, 1] * 6
    np.save(tmp_path / "b.npy", np.array([{}]))
    with pytest.raises(PartitaError, match="pickled"):
        read_with_settings(tmp_path / "b.npy")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"images": np.zeros((2, 4, 4), "f4")}, "dtype 'float32'; expected 'uint8'"),
        ({"images": np.zeros((2, 3, 4), "u1")}, r"shape \(3, 4, 1\); expected \(4, 4, 1\)"),
        ({"images": np.zeros((2, 4, 4), "u1"), "y": [0, 1]}, "labels 'present'; expected 'absent'"),
        ({"data": np.zeros((2, 4))}, "modality 'table'; expected 'image'"),
    ],
)
def test_mismatched_files_raise_with_both_paths(tmp_path, content, message):
    np.savez(tmp_path / "a.npz", images=np.zeros((2, 4, 4), "u1"))
    np.savez(tmp_path / "b.npz", **content)
    with pytest.raises(PartitaError, match=rf"b\.npz has .*{message}, as in .*a\.npz"):
        read_with_settings([tmp_path / "a.npz", tmp_path / "b.npz"])


def test_label_has_one_class_per_value_across_files(tmp_path):
    paths = [tmp_path / "a.parquet", tmp_path / "b.parquet"]
    pd.DataFrame({"x": [0.5, 1.5], "group": [1, 2]}).to_parquet(paths[0])
    pd.DataFrame({"x": [2.5, 3.5], "group": [1, None]}).to_parquet(paths[1])
    assert read_with_settings(paths, label="group").labels.tolist() == ["1", "2", "1", ""]


@pytest.mark.parametrize("option", ["label", "subject"])
@pytest.mark.parametrize(
    ("values", "texts"),
    [
        ([1, 2], ["1", "2"]),
        ([True, False], ["TRUE", "FALSE"]),
        (pd.to_datetime(["2020-01-05", "2020-01-06"]), ["2020-01-05", "2020-01-06"]),
    ],
)
def test_text_file_and_typed_file_share_their_values(tmp_path, option, values, texts):
    paths = [tmp_path / "a.csv", tmp_path / "b.parquet"]
    pd.DataFrame({"x": [0.5, 1.5], "group": texts}).to_csv(paths[0], index=False)
    pd.DataFrame({"x": [2.5, 3.5], "group": values}).to_parquet(paths[1])
    table = read_with_settings(paths, **{option: "group"}).build_table()
    assert pd.factorize(table["group"])[0].tolist() == [0, 1, 0, 1]


def test_long_integers_stay_exact_beside_their_text():
    code = 2**60 + 1
    table = pd.DataFrame({"code": [code, str(code), code + 1, None]})
    assert read_with_settings(table).content["code"].tolist() == [code, code, code + 1, None]


def test_label_with_integer_column_name_raises():
    with pytest.raises(PartitaError, match="`label` must be a column whose name is a string"):
        read_with_settings(pd.DataFrame(np.eye(3)), label="2")


def test_subject_column_keeps_trailing_zeros(tmp_path):
    raw = read_csv_text(tmp_path, "host,x\n1.1,5\n1.10,6\n", subject="host")
    assert raw.content["host"].tolist() == ["1.1", "1.10"]


def test_sample_named_like_annotation_is_not_stored(tmp_path):
    text = "#OTU ID,taxon_id,B_lineage,a,lineage2,Lineage\notu1,561,1,2,3,\notu2,816,4,5,6,\n"
    raw = read_csv_text(tmp_path, text)
    layout = raw.input_format.file_layout
    assert raw.content["sample-id"].tolist() == ["B_lineage", "a", "lineage2"]
    assert layout.leading_annotations == {"taxon_id": ["561", "816"]}
    assert layout.trailing_annotations == {"Lineage": ["", ""]}


def test_arrow_table_with_integer_names_gains_no_column():
    table = pd.DataFrame({0: pd.array([1, None], "Int64"), 1: [0.5, 1.5]})
    pd.testing.assert_frame_equal(read_with_settings(pa.Table.from_pandas(table)).content, table)


def test_band_order_must_match_across_paths_and_in_directory(tmp_path):
    paths = [tmp_path / "a.tif", tmp_path / "b.tif"]
    for path, names in zip(paths, [("red", "nir"), ("nir", "red")], strict=True):
        header = ImageHeader((4, 4), 2, "float32", band_names=names)
        write_tiff(np.zeros((4, 4, 2), np.float32), header, path)
    for data in (paths, tmp_path):
        with pytest.raises(PartitaError, match=r"b\.tif has the bands \['nir', 'red'\]"):
            read_with_settings(data)


def encode_matlab(**fields):
    stream = io.BytesIO()
    savemat(stream, fields)
    return stream.getvalue()


def build_published_files(name, images, labels):
    planes = images.transpose(0, 3, 1, 2).reshape(len(images), -1)
    column = labels.astype(np.uint8)[:, None]
    return {
        "cifar10-binary": {
            "data_batch_1.bin": np.hstack([column, planes]).tobytes(),
            "test_batch.bin": b"x",
        },
        "cifar100-binary": {"train.bin": np.hstack([column + 5, column, planes]).tobytes()},
        "cifar10-python": {
            "data_batch_1": pickle.dumps({"data": planes, "labels": labels.tolist()}, 4)
        },
        "cifar100-python": {
            "train": pickle.dumps({"data": planes, "fine_labels": labels.tolist()}, 4)
        },
        "cifar10-matlab": {"data_batch_1.mat": encode_matlab(data=planes, labels=column)},
        "svhn": {
            "train_32x32.mat": encode_matlab(
                X=images.transpose(1, 2, 3, 0), y=np.where(column, column, 10)
            )
        },
        "stl10": {
            "train_X.bin": images.transpose(0, 3, 2, 1).tobytes(),
            "train_y.bin": (column + 1).tobytes(),
        },
    }[name]


@pytest.mark.parametrize(
    "name",
    [
        "cifar10-binary",
        "cifar100-binary",
        "cifar10-python",
        "cifar100-python",
        "cifar10-matlab",
        "svhn",
        "stl10",
    ],
)
def test_published_dataset_reads_from_archive_and_directory(tmp_path, name):
    images, labels = make_bars(4, (96, 96, 3) if name == "stl10" else (32, 32, 3))
    directory = tmp_path / name
    directory.mkdir()
    for filename, content in build_published_files(name, images, labels).items():
        (directory / filename).write_bytes(content)
    with tarfile.open(tmp_path / "all.tar.gz", "w:gz") as archive:
        archive.add(directory, name)
    for path in (directory, tmp_path / "all.tar.gz"):
        raw = read_with_settings(path)
        np.testing.assert_array_equal(raw.content, images)
        np.testing.assert_array_equal(raw.labels, labels)


def test_published_dataset_pickle_cannot_execute_code(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    (tmp_path / "data_batch_1").write_bytes(pickle.dumps({"data": DirectoryCreator()}))
    with pytest.raises(PartitaError, match="corrupt or incomplete"):
        read_with_settings(tmp_path)
    assert not (tmp_path / "created").exists()
