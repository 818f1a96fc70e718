"""Each format gives back the loaded values, types and labels."""

import hashlib
import json
from contextlib import closing
from datetime import UTC, date, datetime, time
from decimal import Decimal
from random import Random

import duckdb
import openpyxl
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pyreadstat
import pytest

from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.databases.sqlite import table_reading
from airflow_redcap_etl.engine.dataset import Column, Meaning, Table
from airflow_redcap_etl.exports import exporting
from airflow_redcap_etl.exports.exporting import write_file, writer_class
from airflow_redcap_etl.exports.file_formats import FORMATS as KNOWN
from airflow_redcap_etl.exports.manifest import TableEntry
from airflow_redcap_etl.exports.writers import duckdb as duckdb_writer
from airflow_redcap_etl.exports.writers import excel
from airflow_redcap_etl.exports.writers.base import Writer
from airflow_redcap_etl.exports.writers.statistics import StataWriter
from tests.exports.readers import FORMATS, READERS, comparable, delta_log, manifest, read_export
from tests.exports.studies import LONG_LABEL, LONG_NAME, command, loaded


def exported(study, folder, format, *options):
    command("export", study.config, "--to", folder, "--format", format, *options)
    return folder


@pytest.mark.parametrize("format", FORMATS)
def test_another_reader_finds_the_loaded_values(study, tmp_path, format):
    tables = read_export(exported(study, tmp_path, format, "--csv-exact"))

    assert (len(tables["main"]), len(tables["visit"])) == (6, 12)
    for name, rows in tables.items():
        assert comparable(rows) == comparable(loaded(study.database, name)), name
    found = manifest(tmp_path)
    assert [(found["run_id"],)] == study.database.rows("SELECT run_id FROM _etl_runs")
    for name, facts in found["files"].items():
        assert hashlib.sha256((tmp_path / name).read_bytes()).hexdigest() == facts["sha256"]
    named = {*found["files"], *(table["file"] for table in found["tables"]), "manifest.json"}
    assert {path.name for path in tmp_path.iterdir()} == named
    assert not [path for path in tmp_path.iterdir() if path.stat().st_mode & 0o077]


def test_types_and_labels_in_duckdb_parquet_and_delta(layouts, tmp_path):
    tidy, sex = layouts["tidy"], "Sex [f, Female | m, Male | 9, Unknown | unsaid, Not said]"
    command("export", tidy.config, "--to", tmp_path / "heart.duckdb")
    with duckdb.connect(tmp_path / "heart.duckdb", read_only=True) as database:
        sql = "SELECT column_name, data_type, comment FROM duckdb_columns() WHERE NOT internal"
        columns = {name: rest for name, *rest in database.sql(sql).fetchall()}
        book = database.sql("""SELECT label FROM codebook WHERE "column" = 'arm'""").fetchall()
    assert columns["sex"] == ["VARCHAR", sex]
    assert columns["pain___b"] == ["BOOLEAN", "Pain (Back) [1, Checked | 0, Unchecked]"]
    kinds = [columns[name][0] for name in ("age", "bmi", "enrolled", "seen", "woke")]
    assert kinds == ["BIGINT", "DOUBLE", "DATE", "TIMESTAMP", "TIME"]
    assert ("Study's arm",) in book

    file = pq.ParquetFile(exported(tidy, tmp_path / "p", "parquet") / "main.parquet")
    assert str(file.schema_arrow.field("enrolled").type) == "date32[day]"
    described = json.loads(file.metadata.metadata[b"redcap_etl"])["columns"]
    assert described["smokes"] == {"label": "Smokes", "choices": {"1": "Yes", "0": "No"}}

    log = delta_log(exported(tidy, tmp_path / "d", "delta") / "main")
    (schema,) = (action["metaData"]["schemaString"] for action in log if "metaData" in action)
    fields = {field["name"]: field for field in json.loads(schema)["fields"]}
    assert (fields["sex"]["metadata"], fields["enrolled"]["type"]) == ({"comment": sex}, "date")


def test_stata_and_spss_get_labels_and_a_recorded_mapping(study, tmp_path):
    folder = exported(study, tmp_path / "stata", "stata")
    with pd.read_stata(folder / "main.dta", iterator=True) as reader:
        rows, labels = reader.read(), reader.variable_labels()
    assert list(rows["sex"]) == ["Male", "Unknown", "Female", "SECRET", "Unknown", "Female"]
    assert list(rows["arm"][:2]) == [LONG_LABEL.strip(), "Usual care"]
    assert labels["arm"] == "Study's arm"
    main, visit = manifest(folder)["tables"][:2]
    assert main["codes"]["sex"] == {"f": 10, "m": 11, "unsaid": 12, "SECRET": 13}
    ((short, long),) = main["renamed"].items()
    assert (len(short), long, visit["renamed"]) == (32, LONG_NAME, {"with_2": "with"})
    assert labels["bmi"].endswith("...")
    book = pd.read_csv(folder / "codebook.csv").set_index("column")
    assert book.loc["bmi", "label"] == LONG_LABEL.strip()
    assert book.loc["sex", "choices"] == "10, Female | 11, Male | 9, Unknown | 12, Not said"

    _, facts = pyreadstat.read_sav(exported(study, tmp_path / "spss", "spss") / "main.sav")
    assert facts.variable_value_labels["smokes"] == {1: "Yes", 0: "No"}
    assert facts.column_names_to_labels[LONG_NAME] == LONG_NAME.replace("_", " ").capitalize()


def test_labels_tables_and_group(study, tmp_path):
    exported(study, tmp_path, "csv", "--labels", "--group", "lima", "--tables", "MAIN,vis*")
    tables = read_export(tmp_path)
    assert list(tables) == ["main", "visit"]
    assert [row["sex"] for row in tables["main"]] == ["Unknown", "SECRET", "Female"]
    assert {row["record_id"] for row in tables["visit"]} == {f"PATIENT-{n}" for n in (2, 4, 6)}
    assert tables["main"][2]["remark"] == "'=SECRET()"
    assert "apostrophe" in manifest(tmp_path)["tables"][0]["notes"]["remark"][0]

    everything = read_export(exported(study, tmp_path, "csv", "--group", "lima"))
    assert "redcap_choices" not in everything
    assert "PATIENT-1" not in repr(everything)
    for option, cause in (("--group", "boston, lima"), ("--tables", "No table to export")):
        assert cause in command("export", study.config, "--to", "a.xlsx", option, "x", status=2)


def test_one_workbook_goes_on_in_further_sheets(rules, tmp_path, monkeypatch):
    monkeypatch.setattr(excel, "SHEET_ROWS", 8)
    command("export", rules.config, "--to", tmp_path / "heart.xlsx")
    book = openpyxl.load_workbook(tmp_path / "heart.xlsx")
    assert book.sheetnames[:4] == ["main", "visit", "visit (2)", "codebook"]
    entry = json.loads((tmp_path / "heart.xlsx.manifest.json").read_text())["tables"][1]
    rows = READERS["excel"](tmp_path / "heart.xlsx", entry)
    assert comparable(rows) == comparable(loaded(rules.database, "visit"))
    assert isinstance(rows[0]["seen"], datetime)


def table_of(frame):
    columns = tuple(Column(name, dtype) for name, dtype in frame.schema.items())
    return Table("odd", columns, lambda names: frame.select(names).iter_slices(1))


def written(folder, format, frame):
    table, entry = table_of(frame), TableEntry(name="odd", loaded_as="odd")
    with closing(writer_class(KNOWN[format])(folder)) as writer:
        writer.write(table, table.read(table.names), entry)
        writer.finish()
    return folder / writer.file_of(table), entry


ODD = pl.DataFrame(
    {
        "big": [2**53 + 1, 1],
        "exact": [Decimal("0.12345678901234567890"), None],
        "price": [Decimal("1.10"), None],
        "endless": [float("inf"), 0.5],
        "old": [date(1, 1, 1), date(2020, 2, 29)],
        "zoned": [datetime(2020, 1, 1, 12, tzinfo=UTC), None],
        "clock": [time(23, 59, 1), None],
        "blob": [b"\0\xff", None],
    }
)


@pytest.mark.parametrize("format", ["excel", "stata", "spss"])
def test_what_a_format_would_change_becomes_text(tmp_path, format):
    path, entry = written(tmp_path, format, ODD)
    readers = {"excel": pd.read_excel, "stata": pd.read_stata, "spss": pd.read_spss}
    row = readers[format](path, **({"dtype": object} if format == "excel" else {})).iloc[0]
    texts = [row[name] for name in ("big", "exact", "endless", "old", "blob")]
    assert texts == ["9007199254740993", "0.12345678901234567890", "inf", "0001-01-01", "00ff"]
    assert (row["price"], row["zoned"]) == (1.1, datetime(2020, 1, 1, 12))
    assert entry.notes.keys() == {"big", "exact", "endless", "old", "zoned", "blob"}


@pytest.mark.parametrize("format", ["parquet", "duckdb"])
def test_typed_formats_keep_every_value(tmp_path, format):
    rows = pl.concat([ODD, ODD, ODD.head(1)])
    assert READERS[format](written(tmp_path, format, rows)[0], {"name": "odd"}) == rows.to_dicts()


def test_duckdb_takes_more_notes_than_fit_in_its_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(duckdb_writer, "MEMORY_BYTES", 24 << 20)
    notes = pl.DataFrame({"note": [Random(n).randbytes(1 << 19).hex() for n in range(32)]})
    assert (
        READERS["duckdb"](written(tmp_path, "duckdb", notes)[0], {"name": "odd"})
        == notes.to_dicts()
    )


def test_duckdb_takes_a_wide_table_with_all_its_labels(tmp_path):
    rows = pl.DataFrame({f"c{n}": [n, None] if n % 2 else [str(n), None] for n in range(601)})
    rows = rows.with_columns(clock=time(1, 2))
    columns = tuple(Column(n, t, Meaning(label=n.upper())) for n, t in rows.schema.items())
    with closing(duckdb_writer.DuckdbWriter(tmp_path, "wide.duckdb")) as writer:
        writer.write(Table("wide", columns, None), [rows, rows], None)
        writer.finish()
    with duckdb.connect(tmp_path / "wide.duckdb", read_only=True) as database:
        assert database.sql("FROM wide").fetchall() == rows.rows() * 2
        labels = database.sql("SELECT comment FROM duckdb_columns() WHERE table_name = 'wide'")
        assert labels.fetchall() == [(name.upper(),) for name in rows.columns]


@pytest.mark.parametrize("format", ["parquet", "duckdb"])
def test_a_table_of_several_frames_arrives_whole(rules, tmp_path, monkeypatch, format):
    monkeypatch.setattr(exporting, "GATHERED_BYTES", 1000)  # between the two tables' sizes
    monkeypatch.setattr(table_reading, "FRAME_BYTES", 500)
    for name, rows in read_export(exported(rules, tmp_path, format)).items():
        assert comparable(rows) == comparable(loaded(rules.database, name))


@pytest.mark.parametrize(
    ("format", "text"), [("excel", "😀" * 16_384), ("spss", "é" * 16_384), ("stata", "a\0b")]
)
def test_text_is_refused_rather_than_cut(tmp_path, format, text):
    with pytest.raises(EtlError, match="Column 'note' of 'odd'"):
        written(tmp_path, format, pl.DataFrame({"note": [text]}))


@pytest.mark.parametrize("format", ["stata", "spss"])
def test_long_names_take_value_labels(tmp_path, format):
    meaning, kind = Meaning("choice", choices={"1": "Yes"}), writer_class(KNOWN[format])
    columns = tuple(Column("x" * length, pl.Int64(), meaning) for length in range(25, 70))
    names = list(kind.column_names(Table("odd", columns, None)).values())
    table = Table("odd", tuple(Column(name, pl.Int64(), meaning) for name in names), None)
    rows = pl.DataFrame({name: [1] for name in names})
    kind(tmp_path).write(table, [rows], TableEntry(name="odd", loaded_as="odd"))
    found = (pd.read_stata if format == "stata" else pd.read_spss)(next(tmp_path.iterdir()))
    assert found.to_dict("records") == [dict.fromkeys(names, "Yes")]


def test_names_that_windows_or_polars_would_misread_are_changed():
    assert list(Writer.table_naming.fit(["con", "consent"]).values()) == ["vcon", "consent"]
    assert list(Writer.column_naming.fit(["^a$", "^a"]).values()) == ["v^a$", "^a"]


def test_names_that_fit_stay_and_the_others_stay_apart():
    names = ["a b", "a_b", "A_B", "1st", "_x", "str5", "in", "é", "x" * 40, "x" * 41]
    fitted = StataWriter.column_naming.fit(names)
    assert list(fitted.values())[:8] == [
        "a_b_3",
        "a_b",
        "A_B_2",
        "v1st",
        "v_x",
        "vstr5",
        "in_2",
        "v_",
    ]
    assert len({name for name in fitted.values() if len(name) == 32}) == 2


@pytest.mark.parametrize("format", ["csv", "excel"])
def test_one_table_as_one_file(tmp_path, format):
    path = tmp_path / f"changes{KNOWN[format].suffix}"
    for value in ("old", "new"):
        write_file(table_of(pl.DataFrame({"value": [value]})), path)
    assert READERS[format](path, {"sheets": ["odd"]}) == [{"value": "new"}]
    assert list(tmp_path.iterdir()) == [path]
