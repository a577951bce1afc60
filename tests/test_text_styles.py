"""Files are read as their writers meant them, and samples are written in the same style."""

import codecs
import gzip
import tracemalloc
import zipfile
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest

import partita
from conftest import TINY_MLP, make_counts, quick_fit
from partita import PartitaError
from partita.data.formats import archives
from partita.data.formats.layout import CompletionTarget, FileLayout
from partita.data.formats.table_files import write_table
from partita.data.reading import read_data
from partita.data.tables.schema import Schema
from partita.settings import make_settings

PEOPLE = [
    (f"{first} {last}", 20 + 7 * index % 50, ("gout", "none")[index % 2])
    for index, (first, last) in enumerate((f, s) for f in ("Ann", "Bob") for s in "ABCDEFGH")
]


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    """A model of the constants x = 1.5 and y = 7, so that filled cells are known."""
    directory = tmp_path_factory.mktemp("constants") / "model"
    quick_fit(pd.DataFrame({"x": [1.5] * 30, "y": 7})).save(directory)
    return directory


def read_text(text, name="t.csv", **settings):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_data(name, make_settings(**settings))


def train_model(path, **settings):
    quick_fit(path, network=TINY_MLP, **settings).save("model")


@pytest.mark.parametrize(
    "text",
    [
        'zip,ok,share,price,weight,answers\n02134,TRUE,96%,"$1,381.90",84.0 kg,"1,2"\n'
        "90210,FALSE,NA,-$5.25,7.5 kg,3\n",
        "Datum;Gehalt;Note\r\n25.09.2021;1.250;1,0\r\n01.10.2021;950;2,5\r\n",
        "p|q|flag\n1.20e-30|0.00000001|true\n3.45e+02|.|\n",
        'x\n0.25\n""\n1.50\n',
    ],
)
def test_text_file_round_trips_through_schema(text):
    header, _, rows = text.partition("\n")
    text = f"{header}\n{rows * 10}".replace("84.0", "84.1", 1)
    raw = read_text(text, numbers=["weight"] * ("weight" in text))
    schema, matrix = Schema.infer(raw.content, make_settings())
    write_table([schema.format_table(matrix)], Path("out.csv"), raw.input_format.file_layout, [])
    assert Path("out.csv").read_bytes().decode() == text


@pytest.mark.parametrize(
    ("text", "settings", "expected"),
    [
        ("a;b\n1.250;1,6\n950;4,4\n", {}, [1250, 950]),
        ("a;b\n1.250;1.6\n950;4.4\n", {}, [1.25, 950]),
        ('a,b\n"1,250",1.6\n950,4.4\n', {}, [1250, 950]),
        ("a,b\n1.250,1\n2.375,4\n", {}, [1.25, 2.375]),
        ("a;b\n1.250;1\n950;4\n", {"decimal": "comma"}, [1250, 950]),
        ("a;b\n1\xa0234,5;1\n−7,5;4\n", {}, [1234.5, -7.5]),
        ("a;b\n" + "5;1\n" * 999 + "1.234,5;1\n", {}, [5] * 999 + [1234.5]),
        ("a,b\n" + "90210,1\n" * 999 + "02134,1\n", {}, ["90210"] * 999 + ["02134"]),
        ("a,b\n9007199254740993,1\n,2\n", {}, [2**53 + 1, pd.NA]),
        ("a,b\n123456789012345678901,1\n", {}, ["123456789012345678901"]),
        ("sample,b\n2.1,1\n2.10,2\n", {}, ["2.1", "2.10"]),
        ("a,b,site\nkg,cm,\n1,2,x\n3,4,y\n", {}, [1, 3]),
        ("a,b\n1\n  \n3, 4\n", {}, [1, 3]),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_first_column_is_read_as_meant(text, settings, expected):
    assert read_text(text, **settings).content.iloc[:, 0].tolist() == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a;b\n1.250;1\n950;4\n", "'1.250' in column 'a' may separate thousands or decimals"),
        ("a\tb\n1.250\t1\n950\t4\n", "--set decimal=point or --set decimal=comma"),
        ("a;b\n1,2;1\n3;4\n", "'1,2' in column 'a' may be a number or a list of answers"),
        ('a,b\n1,"x\n2,y\n', "quote in row 1 is never closed"),
        ("".join(f"{name},{age},{dx}\n" for name, age, dx in PEOPLE), "`header` is required"),
        ("".join(f"{name},{dx}\n" for name, _, dx in PEOPLE), "`header` is required"),
        ("A,B,#OTU ID\n1,2,x\n3,4,y\n", "'#OTU ID' names features, so it must be the first"),
        ("Gene Fox,71\nAnn Cho,50\nBob Diaz,36\n", "`header` is required"),
        ("Ann,ann@example.org\nBob,bob@example.org\n", "`header` is required"),
    ],
    ids=lambda value: value[:20],
)
def test_ambiguous_text_raises_with_cause(text, message):
    with pytest.raises(PartitaError, match=message):
        read_text(text)


@pytest.mark.parametrize(
    ("header", "first_rows", "template"),
    [
        (",dx,sex", "", "{name},{dx},f"),
        (",who,age,score,dx", "Z,Zoe Y,,,\n", "{name},{name},{age},{age},{dx}"),
        (",weight,height", ",kg,cm\n", "{name},{age},{age}"),
        ("country,2019,2020", "", "{name},{age},{age}"),
        ("gene,1001,2040", "", "{name},{age},{age}"),
    ],
)
def test_first_line_is_the_header(header, first_rows, template):
    rows = "".join(template.format(name=name, age=age, dx=dx) + "\n" for name, age, dx in PEOPLE)
    table = read_text(f"{header}\n{first_rows}{rows}", samples="rows").content
    assert (",".join(table.columns), len(table)) == (header, 16 + first_rows.startswith("Z"))


@pytest.mark.parametrize(
    ("word", "encoding", "settings"),
    [
        ("café €", "cp1252", {}),
        ("café", "utf-16", {}),
        ("глина", "cp1251", {"text_encoding": "cp1251"}),
        ("глина", "utf-8-sig", {"text_encoding": "cp1251"}),
    ],
)
def test_encoded_text_is_written_as_utf8_with_bom(word, encoding, settings):
    text = f"x,kind\n1,{word}\n"
    raw = read_text(text.encode(encoding), **settings)
    write_table([raw.content], Path("out.csv"), raw.input_format.file_layout, [])
    assert Path("out.csv").read_bytes() == codecs.BOM_UTF8 + text.encode()


def test_decimal_sample_ids_join_their_metadata():
    Path("m.tsv").write_text("tube\tsoil\n2.10\tdry\n2.1\twet\n")
    options = {"metadata": "m.tsv", "label": "soil"}
    for text in ("#OTU ID\t2.1\t2.10\nx\t1\t2\ny\t4\t5\n", "vial\tx\n2.1\t1\n2.10\t2\n"):
        assert read_text(text, "t.tsv", **options).labels.tolist() == ["wet", "dry"]


def test_files_with_different_units_raise():
    for unit in ("kg", "lb"):
        Path(f"{unit}.csv").write_text(f"weight\n70.5 {unit}\n")
    with pytest.raises(PartitaError, match="for 'weight' the unit 'lb'; expected 'kg'"):
        partita.inspect(["kg.csv", "lb.csv"])
    target = CompletionTarget(
        read_data("kg.csv", make_settings()).input_format.file_layout.text_style, ["weight"], []
    )
    with pytest.raises(PartitaError, match="'weight' must be in kg, as in training; got lb"):
        read_data("lb.csv", make_settings(), target=target)


def test_sample_follows_style_of_same_file_type(run):
    Path("t.csv").write_text("a;b\n" + "1.250,50;5%\n" * 30)
    train_model("t.csv")
    for options, expected in {
        "same.csv": "a;b\n1.250,50;5%\n",
        "other.tsv": "a\tb\n1250.50\t5%\n",
        "plain.csv --plain": "a,b\n1250.5,5\n",
    }.items():
        run(f"sample model -n 1 --out {options}")
        assert Path(options.split()[0]).read_text() == expected
    assert partita.load("model").sample(1).to_numpy().tolist() == [[1250.5, 5]]


@pytest.mark.parametrize(
    "template",
    [
        "account,x,y,rate,note\n9007199254740993,0.10,<7>,5%,NA\n,<1.50>,50,7%,None\n"
        '1234567890123456789,0.30, 51 ,NA,"+1 (555), -"\n',
        "x,y\n0.1,<7>\n<1.5>,<7>\n0.3,51\n",
        "site,x,y,z\nA1,0.1,50,1\nB2,0.2,<7>,1\nNew York,<1.5>,<7>,\n",
        "Survey;;\r\nsite;x;y\r\n;kg;cm\r\nA;<1,5>;1.250\r\nB;0,2;<7>\r\nSource: a survey;;\r\n",
        "#OTU ID,A,B\nx,0.25,<1.5>\nother,1e3,NA\ny,<7>,2\n",
    ],
)
def test_complete_changes_only_missing_cells(run, model_directory, template):
    pieces = template.replace(">", "<").split("<")
    Path("holes.csv").write_bytes("".join(pieces[::2]).encode())
    run(f"complete {model_directory} holes.csv --out filled.csv")
    assert Path("filled.csv").read_bytes().decode() == "".join(pieces)


def test_complete_escapes_formulas(run, model_directory):
    Path("holes.csv").write_text("x,y,note\n1,,=1+1\n2,3,@SUM(A1)\n")
    run(f"complete {model_directory} holes.csv --out filled.csv")
    assert Path("filled.csv").read_text() == "x,y,note\n1,7,'=1+1\n2,3,'@SUM(A1)\n"


def test_dataframe_keeps_column_index_and_dtypes():
    grades = pd.CategoricalDtype(["low", "mid", "high"], ordered=True)
    table = pd.DataFrame(
        {
            ("a", 1.5): pd.Series(["low", "high"] * 20, dtype=grades),
            ("a", 2.5): pd.array([True, False] * 20),
            ("b", 1.5): pd.array([1, 2, 3, 4] * 10, "Int16"),
            ("b", 2.5): pd.date_range("2020-01-01", periods=40, tz="Asia/Tokyo"),
        }
    ).rename_axis(columns=["group", "dose"])
    model = quick_fit(table)
    holes = table.copy()
    holes.iloc[:5] = None
    for result in (model.sample(9), model.complete(holes)):
        pd.testing.assert_series_equal(result.dtypes, table.dtypes)
        assert not result.isna().any(axis=None)


def test_parquet_output_keeps_schema(run):
    columns = {
        "amount": pa.array([Decimal("1.10"), Decimal("20.25")] * 20, pa.decimal128(10, 2)),
        "visits": pa.array([1, None] * 20, pa.int32()),
        "member": pa.array([True, None, False, True] * 10),
        "day": pa.array([date(2020, 1, 1), date(2021, 5, 5)] * 20),
        "kind": pa.DictionaryArray.from_arrays(
            pa.array([1, 0] * 20, "int8"), ["b", "a"], ordered=True
        ),
        "code": pa.array(range(40), pa.uint16()),
    }
    pq.write_table(pa.table(columns), "t.parquet")
    train_model("t.parquet", label="kind", ids=["code"])
    run("sample model -n 20 --out sampled.parquet")
    run("complete model t.parquet --out completed.parquet")
    for name in ("sampled.parquet", "completed.parquet"):
        assert pq.read_schema(name) == pq.read_schema("t.parquet")


@pytest.mark.parametrize("cell", [[1, 2], {"a": 1}, b"\x00"])
def test_nested_or_binary_column_raises_with_name(cell):
    pq.write_table(pa.table({"x": [1, 2], "blob": [None, cell]}), "t.parquet")
    with pytest.raises(PartitaError, match="in column 'blob'"):
        partita.inspect("t.parquet")


def test_workbook_keeps_date_cells_and_decimal_points(run):
    table = pd.DataFrame({"day": [date(2020, 1, 1)] * 30, "x": 1.125, "answers": "1,2"})
    write_table([table], Path("t.xlsx"), FileLayout(), [])
    train_model("t.xlsx")
    run("sample model -n 1 --out out.xlsx")
    _, row = openpyxl.load_workbook("out.xlsx").active.values
    assert row == (datetime(2020, 1, 1), 1.125, "1,2")


@pytest.mark.parametrize("suffix", ["dta", "sav"])
def test_stata_and_spss_keep_value_labels_except_names(run, suffix):
    read, write = (getattr(pyreadstat, f"{verb}_{suffix}") for verb in ("read", "write"))
    table = pd.DataFrame(
        {
            "sex": [1, 2, 2, np.nan] * 10,
            "income": [-9, 300] * 20,
            "who": range(40),
            "day": date(2020, 1, 1),
            "town": ["Oslo", ""] * 20,
        }
    )
    labels = {"sex": {1: "male", 2: "female"}, "income": {-9: "refused"}}
    names = {"who": {index: f"Person {index}" for index in range(40)}}
    write(table, f"t.{suffix}", column_labels={"sex": "Sex"}, variable_value_labels=labels | names)
    train_model(f"t.{suffix}")
    assert "Person" not in Path("model/config.json").read_text()

    run(f"sample model -n 99 --seed 0 --out sampled.{suffix}")
    sampled, metadata = read(f"sampled.{suffix}")
    assert (metadata.variable_value_labels, metadata.column_labels[0]) == (labels, "Sex")
    for name in ("sex", "day", "town"):
        assert set(sampled[name].dropna()) == set(table[name].dropna())
    run(f"complete model t.{suffix} --out completed.{suffix}")
    completed, metadata = read(f"completed.{suffix}")
    assert metadata.variable_value_labels == labels | names
    assert completed["who"].tolist() == list(range(40))


def test_qiime_artifact_is_read_as_its_biom_table():
    pytest.importorskip("biom")
    write_table([make_counts(8)], Path("t.biom"), FileLayout(), [])
    for name, member in {"t.qza": "feature-table.biom", "tree.qza": "tree.nwk"}.items():
        with zipfile.ZipFile(name, "w") as archive:
            archive.write("t.biom", f"0a1b/data/{member}")
    assert partita.inspect("t.qza") == partita.inspect("t.biom")
    with pytest.raises(PartitaError, match="must be a FeatureTable"):
        partita.inspect("tree.qza")


def test_oversized_gzip_is_rejected_without_keeping_it(monkeypatch):
    monkeypatch.setattr(archives, "_MAX_UNMEASURED_BYTES", 2**20)
    monkeypatch.setattr(archives, "_MAX_TEXT_BYTES", 2**26)
    megabyte = gzip.compress(b"1,2\n" * 2**18)
    Path("large.csv.gz").write_bytes(megabyte * 2)
    assert archives.read_bytes(Path("large.csv.gz")) == b"1,2\n" * 2**19
    Path("oversized.csv.gz").write_bytes(megabyte * 65)
    tracemalloc.start()
    with pytest.raises(PartitaError, match="must be at most"):
        archives.read_bytes(Path("oversized.csv.gz"))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 2**23
