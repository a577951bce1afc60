"""Tables in each format, read and then written with the same layout."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import partita
from conftest import make_counts, make_soils
from partita import PartitaError
from partita.data.formats.layout import FileLayout
from partita.data.formats.table_files import write_table
from partita.data.reading import read_data
from partita.data.tables.schema import Schema
from partita.settings import make_settings

TINY_MODEL_OPTIONS = "--updates 2 --set network.type=mlp --set network.width=8"


def read_with_settings(path, **settings):
    return read_data(path, make_settings(**settings))


@pytest.mark.parametrize(
    "suffix", ["csv", "tsv.gz", "csv.bz2", "csv.xz", "txt.zip", "xlsx", "parquet"]
)
def test_table_round_trips_in_each_format(tmp_path, suffix):
    table = make_soils(30)
    table.loc[4, "charge"] = np.nan
    write_table([table[:10], table[10:]], tmp_path / f"t.{suffix}", FileLayout(), [])
    pd.testing.assert_frame_equal(read_with_settings(tmp_path / f"t.{suffix}").content, table)


@pytest.mark.parametrize(("suffix", "is_hdf5"), [("biom", True), ("biom", False), ("h5ad", True)])
def test_matrix_formats_preserve_sample_metadata(tmp_path, suffix, is_hdf5):
    table = make_counts(8).assign(diet=["fat", "lean"] * 4)
    path = tmp_path / f"t.{suffix}"
    write_table([table], path, FileLayout(is_hdf5=is_hdf5), ["diet"])
    raw = read_with_settings(path, label="diet")
    np.testing.assert_array_equal(raw.content.iloc[:, 1:], table.iloc[:, :-1])
    assert raw.labels.tolist() == table["diet"].tolist()
    assert raw.input_format.file_layout.is_hdf5 == is_hdf5


def test_sample_reproduces_qiime_layout_with_metadata_sidecar(run):
    counts = make_counts(60).set_axis([f"S{index}" for index in range(60)])
    transposed = counts.T.rename_axis("#OTU ID").assign(taxonomy="k__Bacteria; p__X")
    Path("otus.tsv").write_text("# Constructed from biom file\n" + transposed.to_csv(sep="\t"))
    diets = pd.Series(np.where(counts["otu0"] > 550, "fat", "lean"), counts.index, name="diet")
    diets[::-1].rename_axis("#SampleID").to_csv("map.tsv", sep="\t")
    assert (
        read_with_settings("otus.tsv", metadata="map.tsv", label="diet").labels.tolist()
        == diets.tolist()
    )

    run(f"train otus.tsv --metadata map.tsv --label diet --out model {TINY_MODEL_OPTIONS}")
    run("sample model -n 7 --out synthetic.tsv --class fat --depth 500 --plant otu2=2")
    assert (
        Path("synthetic.tsv").read_text().startswith("# Constructed from biom file\n#OTU ID\tsynth")
    )
    synthetic = pd.read_csv("synthetic.tsv", sep="\t", skiprows=1, index_col=0)
    assert synthetic.pop("taxonomy").equals(transposed["taxonomy"])
    assert synthetic.sum().tolist() == [500] * 7
    sidecar = pd.read_csv("synthetic.metadata.tsv", sep="\t", index_col=0)
    assert (list(sidecar.index), set(sidecar["diet"])) == (list(synthetic.columns), {"fat"})
    assert pd.read_csv("synthetic.truth.csv", index_col="part").loc["otu2", "planted_fold"] == 2


def test_read_metaphlan_selects_one_rank(tmp_path):
    (tmp_path / "merged.txt").write_text(
        "#mpa_v30\nclade_name\tA\tB\nk__B\t100\t100\nk__B|g__X\t70\t10\nk__B|g__Y\t30\t90\n"
        "k__B|g__X|s__a\t50\t5\nk__B|g__X|s__b\t20\t5\nk__B|g__Y|s__c\t30\t90\n"
    )
    species, genera = (
        read_with_settings(tmp_path / "merged.txt", rank=rank).content for rank in (None, "genus")
    )
    assert species.iloc[0].tolist() == ["A", 50, 20, 30]
    assert genera.iloc[1].tolist() == ["B", 10, 90]


def test_ambiguous_orientation_requires_samples_option(tmp_path):
    transposed = make_counts(40).T.set_axis(list("abcdef")).add_prefix("x")
    transposed.to_csv(tmp_path / "t.csv")
    with pytest.raises(PartitaError, match="--samples"):
        read_with_settings(tmp_path / "t.csv")
    assert [
        len(read_with_settings(tmp_path / "t.csv", samples=axis)) for axis in ("rows", "columns")
    ] == [6, 40]


def test_negative_part_raises_with_row_and_column(tmp_path):
    table = make_soils(400)
    table.loc[6, "clay"] = -1
    table.to_csv(tmp_path / "t.csv", index=False)
    with pytest.raises(PartitaError, match=r"t\.csv: Row 7 has -1 in column 'clay'.*Correct"):
        partita.inspect(tmp_path / "t.csv")


def test_inspect_options_override_type_inference(run, soils):
    soils.to_csv("t.csv", index=False)
    command = "inspect t.csv --json --id charge --category depth --parts sand..silt=100"
    description = "\n".join(json.loads(run(command))["description"])
    assert all(text in description for text in ("at most 100", "depth (5)", "new ones: charge"))


def test_commands_fix_and_complete_cells(run, soils):
    soils.to_csv("t.csv", index=False)
    run(f"train t.csv --label kind --out model {TINY_MODEL_OPTIONS}")
    run("sample model -n 9 --out fixed.xlsx --fix clay=0 --fix depth=20")
    fixed = pd.read_excel("fixed.xlsx", engine="openpyxl")
    assert fixed[["clay", "depth"]].drop_duplicates().shape == (1, 2)
    soils.assign(silt=soils["silt"].mask(soils.index < 50)).to_csv("incomplete.csv", index=False)
    run("complete model incomplete.csv --out completed.csv")
    pd.testing.assert_frame_equal(pd.read_csv("completed.csv"), soils)


def test_read_normalizes_label_spelling_and_unicode_minus(tmp_path, soils):
    misspelled = soils.astype({"charge": str}).replace({"charge": {"^-": "−"}}, regex=True)
    misspelled.loc[3, "kind"] = misspelled.loc[3, "kind"].upper() + "."
    misspelled.to_csv(tmp_path / "t.csv", index=False)
    actual, expected = (
        Schema.infer(table, make_settings())
        for table in (read_with_settings(tmp_path / "t.csv").content, soils)
    )
    np.testing.assert_array_equal(actual[1], expected[1])
    assert (
        read_with_settings(tmp_path / "t.csv", label="kind").labels.tolist()
        == soils["kind"].tolist()
    )


def test_sample_with_invalid_number_is_not_stored_as_annotation(tmp_path):
    (tmp_path / "t.tsv").write_text("#OTU ID\tA\tB\tC\nx\t1\t2\t3\ny\t4\t5\tlost\nz\t7\t8\t9\n")
    with pytest.raises(PartitaError, match="Row 3 of column 'y' holds 'lost'"):
        partita.inspect(tmp_path / "t.tsv")


def test_metadata_join_matches_ids_with_leading_zeros(tmp_path):
    (tmp_path / "t.tsv").write_text("#OTU ID\t01\t02\t10\nx\t1\t2\t3\ny\t4\t5\t6\n")
    (tmp_path / "m.csv").write_text("sample,diet\n10,c\n01,a\n02,b\n")
    raw = read_with_settings(tmp_path / "t.tsv", metadata=str(tmp_path / "m.csv"), label="diet")
    assert raw.labels.tolist() == list("abc")


def test_complete_preserves_ids_annotations_and_unknown_features(run):
    make_counts(60).assign(wet=np.arange(60) % 2 == 0).to_csv("t.csv", index=False)
    run(f"train t.csv --out model --parts otu0..otu5 {TINY_MODEL_OPTIONS}")
    Path("incomplete.csv").write_text(",id,otu0,wet\n4,007,500,True\n9,010,600,\n")
    run("complete model incomplete.csv --out completed.csv")
    assert Path("completed.csv").read_text().split()[1].startswith("4,007,500,True,")
    Path("q.tsv").write_text("#OTU ID\tA\tB\ttaxonomy\notu0\t500\t600\tk__X\nnew\t1\t2\tk__Y\n")
    run("complete model q.tsv --out completed.tsv")
    assert Path("completed.tsv").read_text().splitlines()[2] == "new\t1\t2\tk__Y"


def test_excel_datetimes_are_inferred_as_dates(tmp_path):
    table = make_soils(30).assign(at=pd.date_range("2020-01-01", periods=30, freq="h"))
    write_table([table], tmp_path / "t.xlsx", FileLayout(), [])
    assert "dates: at" in partita.inspect(tmp_path / "t.xlsx")["description"]


@pytest.mark.parametrize(
    ("name", "cells", "sample_count"),
    [
        ("diet", ["fat", "lean"] * 30, 1),
        ("visit", pd.date_range("2000-01-01", periods=60, freq="100D").strftime("%Y-%m-%d"), 3),
    ],
)
def test_sample_to_biom_keeps_unique_modeled_column_as_metadata(run, name, cells, sample_count):
    biom = pytest.importorskip("biom")
    table = make_counts(60)
    table.insert(0, name, cells)
    table.to_csv("t.csv", index=False)
    run(f"train t.csv --out model {TINY_MODEL_OPTIONS}")
    for suffix in ("csv", "biom"):
        run(f"sample model -n {sample_count} --seed 0 --out synthetic.{suffix}")
    expected = pd.read_csv("synthetic.csv")[name]
    assert expected.is_unique
    stored = biom.load_table("synthetic.biom")
    assert stored.ids().tolist() == [f"synthetic-{index + 1}" for index in range(sample_count)]
    assert [record[name] for record in stored.metadata()] == expected.tolist()


def test_matrix_output_takes_ids_from_unmodeled_first_column(run):
    anndata = pytest.importorskip("anndata")
    make_counts(60).add_prefix("p", axis=0).rename_axis("patient").to_csv("t.csv")
    run(f"train t.csv --out model {TINY_MODEL_OPTIONS}")
    run("sample model -n 2 --out synthetic.h5ad")
    assert anndata.read_h5ad("synthetic.h5ad").obs.index.name == "patient"
    Path("incomplete.csv").write_text("tube,otu0\nA,500\nB,600\n")
    run("complete model incomplete.csv --out completed.h5ad")
    assert anndata.read_h5ad("completed.h5ad").obs_names.tolist() == ["A", "B"]
