"""BIOM and AnnData files hold every value exactly, or are not written."""

from datetime import date

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from partita import PartitaError
from partita.data.formats.layout import FileLayout
from partita.data.formats.table_files import read_table, write_table
from partita.settings import make_settings

anndata = pytest.importorskip("anndata")
biom = pytest.importorskip("biom")
h5py = pytest.importorskip("h5py")

SPECIAL_TEXT = 'a/"b"\\ \t\né😀'


def round_trip_biom(table, directory, id_columns=(), **layout):
    write_table([table], directory / "table.biom", FileLayout(**layout), [], id_columns)
    return biom.load_table(str(directory / "table.biom"))


def round_trip_anndata(table, directory, metadata_columns=(), id_columns=(), **layout):
    write_table(
        [table], directory / "table.h5ad", FileLayout(**layout), list(metadata_columns), id_columns
    )
    return anndata.read_h5ad(directory / "table.h5ad")


def list_values(column):
    return column.astype(object).where(column.notna(), None).tolist()


@pytest.mark.parametrize("is_hdf5", [False, True])
@given(arrays(float, (3, 2), elements=st.floats(allow_nan=False, allow_infinity=False)))
@example(np.zeros((3, 2)))
@example(np.array([[1e-9, 1 - 1e-9], [0.1 + 0.2, 0.7], [0, 0]]))
def test_biom_values_round_trip(tmp_path_factory, is_hdf5, values):
    stored = round_trip_biom(pd.DataFrame(values), tmp_path_factory.mktemp("biom"), is_hdf5=is_hdf5)
    assert stored.matrix_data.toarray().T.tolist() == values.tolist()


@pytest.mark.parametrize("is_hdf5", [False, True])
def test_biom_ids_and_metadata_round_trip(tmp_path, is_hdf5):
    table = pd.DataFrame(
        {
            "id": [SPECIAL_TEXT, "007"],
            SPECIAL_TEXT: np.float32([0.1, 0.9]),
            7: [SPECIAL_TEXT, None],
            "in/out": pd.to_datetime(["1850-06-01", None]),
            "Taxonomy": ["k__A; p__B", "k__C"],
        }
    )
    annotations = {
        "leading_annotations": {"ncbi": ["2"]},
        "trailing_annotations": {"taxonomy": ['k__"é"; p__X']},
    }
    stored = round_trip_biom(table, tmp_path, ["id"], is_hdf5=is_hdf5, **annotations)
    assert stored.matrix_data.toarray().tolist() == [[0.1, 0.9]]
    assert stored.ids().tolist() == [SPECIAL_TEXT, "007"]
    assert stored.ids("observation").tolist() == [SPECIAL_TEXT]
    assert stored.metadata() == (
        {"7": SPECIAL_TEXT, "in/out": "1850-06-01", "Taxonomy": ["k__A", "p__B"]},
        {"7": "", "in/out": "", "Taxonomy": ["k__C"]},
    )
    assert stored.metadata(axis="observation") == ({"ncbi": "2", "taxonomy": ['k__"é"', "p__X"]},)


@pytest.mark.parametrize(
    ("suffix", "columns", "message"),
    [
        ("biom", {"a": pd.array([1, None])}, "got nan in row 2 of column 'a'"),
        ("biom", {"a": [np.inf]}, "got inf in row 1 of column 'a'"),
        ("biom", {"a": [2**53 + 1]}, "holds 9007199254740993"),
        ("biom", {"a": ["x", "x"]}, "needs a numeric column"),
        ("biom", {"a": [1], ".": ["x"]}, "column named '.'"),
        ("biom", {1: [1], "1": [2]}, "got '1' twice"),
        ("h5ad", {"a": [1], 1: ["x"], "1": ["y"]}, "got '1' twice"),
        ("h5ad", {"a": pd.array([2**53 + 1, None])}, "holds 9007199254740993"),
        ("h5ad", {"a": [1], "b": ["x\0"]}, "NUL character"),
    ],
)
def test_write_rejects_unrepresentable_table(tmp_path, suffix, columns, message):
    with pytest.raises(PartitaError, match=message):
        write_table([pd.DataFrame(columns)], tmp_path / f"table.{suffix}", FileLayout(), [])
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ([pd.array([1, 2**53 + 1]), np.int8([3, 4])], np.array([[1, 3], [2**53 + 1, 4]])),
        ([pd.array([1, None]), [3, 4]], np.array([[1, 3], [np.nan, 4]])),
        ([pd.array([1, None], "int64[pyarrow]")], np.array([[1], [np.nan]])),
        ([pd.array([0.1, None], "Float32")], np.float32([[0.1], [np.nan]])),
        ([np.float32([0.1, 0.2]), [3, 4]], np.array([[0.1, 3], [0.2, 4]])),
        ([np.float16([0.1, 0.2])], np.array([[0.1], [0.2]])),
        ([["x", "x"]], np.empty((2, 0))),
    ],
)
def test_anndata_matrix_round_trips(tmp_path, columns, expected):
    stored = round_trip_anndata(pd.DataFrame(dict(enumerate(columns))), tmp_path)
    np.testing.assert_array_equal(stored.X, expected, strict=True)


def test_anndata_obs_round_trips(tmp_path):
    cases = [
        (pd.array([2**53 + 1, None]), [2**53 + 1, None]),
        (pd.array([2**53 + 1, None], "int64[pyarrow]"), [2**53 + 1, None]),
        (pd.array([0.5, None]), [0.5, None]),
        (pd.array([True, None]), [True, None]),
        ([True, None], [True, None]),
        ([None, None], [None, None]),
        ([1, "a"], ["1", "a"]),
        (pd.Categorical([3, None]), [3, None]),
        ([date(1850, 6, 1), None], ["1850-06-01", None]),
        (pd.to_datetime(["1850-06-01", None]), ["1850-06-01", None]),
        (
            pd.to_datetime(["2020-06-01 01:02:03.000000004", None]),
            ["2020-06-01 01:02:03.000000004", None],
        ),
        (pd.to_datetime(["2020-06-01 12:00+02:00", None]), ["2020-06-01 12:00:00+02:00", None]),
        (pd.Categorical(pd.to_datetime(["2020-06-01 12:00", None])), ["2020-06-01 12:00:00", None]),
    ]
    columns = {index: column for index, (column, _) in enumerate(cases)}
    table = pd.DataFrame({"patient": ["p1", "p2"], "a/b": [1, 2], **columns})
    stored = round_trip_anndata(
        table, tmp_path, columns, ["patient"], trailing_annotations={"taxonomy": ["k__A"]}
    )
    assert {name: list_values(column) for name, column in stored.obs.items()} == {
        str(index): expected for index, (_, expected) in enumerate(cases)
    }
    assert (stored.obs_names.name, stored.obs_names.tolist()) == ("patient", ["p1", "p2"])
    assert stored.var.to_dict("index") == {"a/b": {"taxonomy": "k__A"}}
    with h5py.File(tmp_path / "table.h5ad") as file:  # the layout that every reader supports
        assert file["obs"].attrs["encoding-version"] == "0.2.0"


@pytest.mark.parametrize("name", ["mg/L", "", ".", "_index", "self", 7])
def test_anndata_keeps_any_column_name(tmp_path, name):
    table = pd.DataFrame({name: ["p1", "p2"], "x": [1, 2]})
    stored = round_trip_anndata(table, tmp_path, id_columns=[name])
    assert (stored.obs_names.name or "", stored.obs_names.tolist()) == (str(name), ["p1", "p2"])
    (tmp_path / "table.h5ad").unlink()
    round_trip_anndata(pd.DataFrame({"x": [1, 2], name: ["a", "a"]}), tmp_path)
    file = read_table(tmp_path / "table.h5ad", make_settings())
    assert file.sample_metadata.to_dict("list") == {str(name): ["a", "a"]}
    assert file.table["x"].tolist() == [1, 2]
