"""An export is whole or not there, replaces only its own files, and follows its load."""

import errno
import shutil
import sqlite3
from contextlib import closing

import duckdb
import pytest
import yaml
from deltalake import DeltaTable

from airflow_redcap_etl.catalog import load_process
from airflow_redcap_etl.cli.common import inquiry
from airflow_redcap_etl.exports import file_formats
from airflow_redcap_etl.exports.exporting import export
from airflow_redcap_etl.exports.target import Folder
from airflow_redcap_etl.exports.writers import delta
from tests.exports.readers import manifest, read_export
from tests.exports.studies import command, every_byte, snapshot_of
from tests.support.configs import write_task
from tests.support.databases import Database
from tests.support.loads import clinic


@pytest.fixture
def copy(rules, tmp_path):
    """The loaded study, in a database that may be changed."""
    database = Database(str(shutil.copy(rules.database.name, tmp_path / "copy.db")))
    config = tmp_path / "heart.ini"
    config.write_text(rules.config.read_text().replace(rules.database.name, database.name))
    (tmp_path / "redcap-etl.yaml").write_text("defaults: {retries: 0}")
    return rules._replace(config=config, database=database)


def failing(function, at):
    calls = []

    def fail_once(*arguments, **options):
        calls.append(arguments)
        if len(calls) == at:
            raise OSError(errno.ENOSPC, "No space left on device")
        return function(*arguments, **options)

    return fail_once


@pytest.mark.parametrize("format", ["csv", "delta"])
def test_a_failure_at_any_point_leaves_the_last_export(copy, tmp_path, monkeypatch, format):
    words = ("export", copy.config, "--to", tmp_path / "out", "--format", format)
    command(*words)
    before = read_export(tmp_path / "out"), manifest(tmp_path / "out")
    copy.database.execute("UPDATE main SET name = 'new'")
    copy.database.execute("UPDATE visit SET weight = 1")

    faults = [(Folder, "send", 2), (Folder, "move", 1), (Folder, "move", 2)]
    for owner, name, at in faults + [(delta, "write_deltalake", 2)] * (format == "delta"):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, failing(getattr(owner, name), at))
            assert "No space left" in command(*words, status=2)
        assert (read_export(tmp_path / "out"), manifest(tmp_path / "out")) == before
    copy.database.execute("UPDATE visit SET weight = 'SECRET' WHERE visit_id = 12")
    refusal = command(*words, status=2)
    assert "Column 'weight' of 'visit' holds a value that is not of its type" in refusal
    assert "SECRET" not in refusal
    assert read_export(tmp_path / "out") == before[0]
    assert not list((tmp_path / "out").glob(".*"))


def test_only_what_is_new_or_damaged_is_written(copy, tmp_path):
    out = tmp_path / "out"
    words = ("export", copy.config, "--to", out, "--format", "parquet")
    command(*words)
    (out / "notes.txt").write_text("mine")
    (out / "main.parquet").chmod(0o640)
    first = snapshot_of(out)
    assert "nothing new" in command(*words)
    assert snapshot_of(out) == first

    (out / "visit.parquet").write_bytes(b"")
    assert "Exported 2 tables" in command(*words)
    copy.database.execute("UPDATE visit SET weight = 1 WHERE visit_id = 12")
    assert "Exported 2 tables" in command(*words)
    assert (out / "main.parquet").stat().st_mode & 0o777 == 0o640
    command(*words, "--tables", "visit")
    names = {"visit.parquet", "codebook.csv", "manifest.json", "notes.txt"}
    assert {path.name for path in out.iterdir()} == names


def test_others_files_are_replaced_only_by_force(layouts, copy, tmp_path):
    out, file = tmp_path / "out", tmp_path / "heart.duckdb"
    out.mkdir()
    (out / "main.csv").write_text("mine")
    words = ("--to", out, "--format", "csv")
    assert "no export wrote: main.csv" in command("export", copy.config, *words, status=2)
    assert snapshot_of(out) == {out / "main.csv": b"mine"}
    command("export", copy.config, *words, "--force")
    assert "an export of 'heart'" in command("export", layouts["tidy"].config, *words, status=2)

    command("export", copy.config, "--to", file)
    with duckdb.connect(file) as database:
        database.execute("FROM main")
    assert "nothing new" in command("export", copy.config, "--to", file)
    with duckdb.connect(file) as database:
        database.execute("CREATE TABLE mine AS SELECT 1")
    assert "changed after it was exported" in command("export", copy.config, "--to", file, status=2)
    (log := tmp_path / "heart.duckdb.wal").write_text("rows of the old database")
    command("export", copy.config, "--to", file, "--force")
    assert not log.exists()

    (tmp_path / "kept").write_text("mine")
    text = (out / "manifest.json").read_text()
    (out / "manifest.json").write_text(text.replace('"main.csv"', '"../kept"'))
    assert "not the manifest of an export" in command("export", copy.config, *words, status=2)


def test_delta_keeps_versions_until_its_history_is_erased(copy, tmp_path):
    lake = {"lake": {"to": "lake", "format": "delta"}}
    (tmp_path / "redcap-etl.yaml").write_text(yaml.safe_dump({"defaults": {"exports": lake}}))
    command("export", copy.config)
    for table in ("visit", "main"):
        copy.database.execute(f"DELETE FROM {table} WHERE record_id = 'PATIENT-1'")
    command("export", copy.config, "lake")
    assert DeltaTable(tmp_path / "lake" / "main", version=0).count() == 6

    process = load_process(copy.config)
    with inquiry() as run:
        export(process, run, process.settings.exports["lake"], erase_history=True)

    assert b"PATIENT-1" not in every_byte(tmp_path / "lake")
    assert DeltaTable(tmp_path / "lake" / "main").count() == 5
    assert "nothing new" in command("export", copy.config)


def test_run_exports_after_a_complete_load_and_a_failure_undoes_nothing(
    redcap, sqlite, tmp_path, webhook, monkeypatch
):
    monkeypatch.delenv("REDCAP_ETL_KEY")
    exports = {"share": {"to": "share.xlsx", "deidentify": True}, "all": {"to": "all.duckdb"}}
    settings = {"exports": exports, "notify": [webhook.url]}
    config = write_task(tmp_path / "a.ini", redcap.serve(clinic()), sqlite, settings=settings)
    assert "Run it first" in command("export", config, "all", status=2)
    assert "exports.share: De-identification needs a key" in command("check", config, status=2)
    assert "share  after finish" in command("plan", config)
    command("run", config, "--dry-run")
    command("run", config, "--records", "1")
    assert not list(tmp_path.glob("all.*"))

    output = command("run", config, status=2)

    assert "The tables are loaded, but 'exports.share' failed. De-identification" in output
    assert sqlite.rows("SELECT DISTINCT outcome FROM _etl_runs") == [("success",)]
    with duckdb.connect(tmp_path / "all.duckdb", read_only=True) as database:
        assert len(database.table("visit")) == 8
    ((_, alert),) = webhook.posts
    assert "'exports.share' failed" in alert["text"]


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ("{to: out}", "has no format"),
        ("{to: a.xlsx, format: csv}", "extension .xlsx is not that of csv"),
        ("{to: 's3://id:hunter2@lake/a', format: csv}", "holds a login"),
        ("{to: ~/a.xlsx}", "nothing expands"),
        ("{to: a.xlsx, deidentify: {key: hunter2}}", "must not be written in the settings"),
        ("{to: a.xlsx, deidentfy: true}", "Did you mean 'deidentify'?"),
        ("{to: ./first.xlsx}", "The export 'first' writes there too"),
    ],
)
def test_wrong_settings_are_refused_with_their_line_before_the_load(
    rules, tmp_path, written, cause
):
    config = shutil.copy(rules.config, tmp_path)
    text = f"defaults:\n  exports:\n    first: {{to: first.xlsx}}\n    second: {written}"
    (tmp_path / "redcap-etl.yaml").write_text(text)
    output = command("run", config, status=2)
    assert "redcap-etl.yaml:4: exports.second" in output
    assert cause in output
    assert "hunter2" not in output


def test_a_missing_library_is_named(rules, tmp_path, monkeypatch):
    monkeypatch.setattr(file_formats, "find_spec", lambda name: None)
    output = command("export", rules.config, "--to", tmp_path, "--format", "spss", status=2)
    assert "pyreadstat" in output
    assert "pip install 'airflow-redcap-etl[spss]'" in output


def test_state_of_the_first_release_needs_one_load(rules, tmp_path, pytestconfig):
    database = Database(str(tmp_path / "old.db"))
    with closing(sqlite3.connect(database.name)) as connection:
        connection.executescript(
            (pytestconfig.rootpath / "tests/stored/format_1/sqlite.sql").read_text()
        )
    (process,) = database.rows("SELECT process FROM _etl_state WHERE process LIKE '%incremental%'")[
        0
    ]
    config = tmp_path / f"{process}.ini"
    config.write_text(rules.config.read_text().replace(rules.database.name, database.name))
    assert "Run the process once" in command(
        "export", config, "--to", tmp_path / "a.xlsx", status=2
    )
