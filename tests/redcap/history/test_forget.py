"""After ``forget``, a planted marker is in no table and no file, and does not come back."""

import sys
import threading

import pytest

from airflow_redcap_etl.catalog import load_process
from airflow_redcap_etl.cli.common import inquiry
from airflow_redcap_etl.core.errors import BusyError
from airflow_redcap_etl.databases.files import FileStaging
from airflow_redcap_etl.databases.staging import Staging
from airflow_redcap_etl.formats.redcap.file_store import OWNER_FILE
from tests.exports.readers import manifest, read_export
from tests.exports.studies import command, every_byte
from tests.support.history import EVENTS, configure, copy_of, dump, kill, trial
from tests.support.loads import clinic, load, mode, names, staging_tables
from tests.support.projects import field
from tests.support.redcap import asks_for_records

ID = "MARKER-17"
BASE = {"event": EVENTS[0]}


@pytest.fixture
def study(redcap):
    study = trial(3)
    study.set_field(field("scan", "file"))
    study.set_field(field("remark", form="extra"))
    study.events[EVENTS[0]].append("extra")
    values = {"name": "MARKER", "age": "MARKER", "arm": "UNK", "weight": 1, "remark": "MARKER"}
    study.save(ID, values, **BASE)
    study.save("1", {"remark": "stays", "age": "bad"}, **BASE)
    study.upload(ID, "scan", "MARKER.pdf", b"MARKER", **BASE)
    return redcap.serve(study)


def retire_a_form(study):
    study.delete_field("remark")
    study.events[EVENTS[0]].remove("extra")


def without_the_record(copy):
    return {
        name: (*design, [row for row in rows if ID not in row])
        for name, (*design, rows) in copy.items()
        if name not in ("redcap_log", "redcap_files")
    }


@pytest.mark.parametrize(
    ("kind", "layout"), [("sqlite", "tidy"), ("postgresql", "tidy"), ("mysql", "rules")]
)
def test_nothing_is_left_and_nothing_returns(study, new_database, tmp_path, kind, layout):
    database = new_database(kind)
    lake = {"to": "lake", "format": "delta", "tables": ["main"]}
    settings = {"observations": True, "exports": {"lake": lake}}
    settings |= {"include": ["log"], "files": {"to": "files"}} if layout == "tidy" else {}
    config = configure(tmp_path, layout, study, database, **settings)
    load(config, cut="paper1")
    then = copy_of(config)
    study.save(ID, {"name": "MARKER too"}, **BASE)
    retire_a_form(study)
    load(config)
    load(config, records=[ID, "1"])
    kill(config, "INSERT INTO _etl_records")  # which leaves its staging behind

    assert b"MARKER" in every_byte(tmp_path / "lake")
    assert "Nothing was removed" in (plan := command("forget", config, ID, status=1))
    assert all(name in plan for name in ("extra", "redcap_changes", "_etl_rejects", "observation"))
    if kind == "mysql":  # where the kill may have left half the tables, so that nothing exports
        assert "- The export 'lake'" in command("forget", config, ID, "--yes", status=2)
        assert b"MARKER" not in dump(database)
        load(config)
    receipt = command("forget", config, ID, "--yes").partition("Receipt")[2]
    assert f"and {'1 file' if layout == 'tidy' else '0 files'}." in receipt
    assert ("data files and logs" in receipt) == (kind != "sqlite")
    assert "MARKER" not in receipt
    # On MySQL this was the second time, and a receipt claims no erasure that did not happen.
    assert ("has forgotten" in receipt, "held nothing" in receipt) == (
        kind != "mysql",
        kind == "mysql",
    )
    assert b"MARKER" not in dump(database) + every_byte(tmp_path)
    assert b"stays" in dump(database)
    assert staging_tables(database) == []

    past = ("--as-of", "paper1", "--format", "parquet", "--to", tmp_path / "past")
    assert "1 record was removed from the cut" in command("export", config, *past)
    assert manifest(tmp_path / "past")["forgotten_records"] == 1
    assert copy_of(config, "paper1") == without_the_record(then)

    study.save(ID, {"name": "MARKER again"}, **BASE)
    assert mode(load(config, resume=kind != "mysql")) == "incremental"
    load(config, full=True)
    assert b"MARKER" not in dump(database) + every_byte(tmp_path)
    command("verify", config)

    assert "not forgotten" in command("forget", config, "2", "--undo", status=1)
    command("forget", config, ID, "--undo")
    assert mode(load(config)) == "incremental"
    assert "MARKER again" in [row["name"] for row in read_export(tmp_path / "lake")["main"]]
    assert copy_of(config, "paper1") == without_the_record(then)


@pytest.mark.parametrize(("kind", "layout"), [("csv", "rules"), ("parquet", "tidy")])
def test_a_folder_of_files_forgets_without_history(study, tmp_path, kind, layout, monkeypatch):
    folder = tmp_path / "out"
    config = configure(tmp_path, layout, study, f"{kind}:///{folder}", history=False)
    assert "loaded nothing yet" in command("forget", config, ID, "--yes", status=2)
    load(config)
    retire_a_form(study)
    load(config)
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setattr("click.confirm", lambda question: False)
    command("forget", config, ID, status=2)
    assert b"MARKER" in every_byte(folder)
    monkeypatch.setattr("click.confirm", lambda question: True)
    command("forget", config, ID)
    assert b"MARKER" not in every_byte(folder)
    load(config)
    assert b"MARKER" not in every_byte(folder)
    assert b"stays" in every_byte(folder)


@pytest.mark.parametrize("to", ["sqlite:///{}/out/study.db", "csv:///{}/out"])
def test_what_a_killed_verify_staged_is_forgotten(study, tmp_path, monkeypatch, to):
    (tmp_path / "out").mkdir()
    load(config := configure(tmp_path, "tidy", study, to.format(tmp_path), history=False))
    with monkeypatch.context() as killed:
        for kind in (Staging, FileStaging):
            killed.setattr(kind, "drop", lambda *arguments: None)
        command("verify", config)
    command("forget", config, ID, "--yes")
    assert b"MARKER" not in every_byte(tmp_path / "out")


def test_files_are_removed_from_every_place_that_they_were_copied_to(study, database, tmp_path):
    def with_files(to):
        return configure(tmp_path, "tidy", study, database, files={"to": to})

    kill(with_files("unpublished"), "INSERT INTO _etl_records")
    load(with_files("first"))
    command("state", "reset", with_files("first"))
    load(with_files("second"))
    load(config := configure(tmp_path, "tidy", study, database))
    assert len(list(tmp_path.glob("*/*/*/*.pdf"))) == 3

    receipt = command("forget", config, ID, "--yes")
    assert "and 3 files." in receipt
    assert "uploaded files" not in receipt
    assert list(tmp_path.glob("*/*/*/*.pdf")) == []


def test_the_receipt_names_files_that_are_out_of_reach(study, sqlite, tmp_path):
    for to in ("moved", "taken", "now"):
        load(config := configure(tmp_path, "tidy", study, sqlite, files={"to": to}))
    (tmp_path / "moved").rename(tmp_path / "elsewhere")
    next(tmp_path.glob(f"taken/*/{OWNER_FILE}")).write_text("another database")

    receipt = command("forget", config, ID, "--yes")
    assert f"{tmp_path / 'moved'}. This process has no folder there." in receipt
    assert f"{tmp_path / 'taken'}. They now belong to another database's load." in receipt
    left = {path.parents[2].name for path in tmp_path.glob("*/*/*/*.pdf")}
    assert left == {"elsewhere", "taken"}


def test_forget_does_not_race_a_run(study, redcap, sqlite, tmp_path):
    config, tried = configure(tmp_path, "tidy", study, sqlite, history=False), threading.Lock()
    load(config)
    outcomes = []

    def forget_meanwhile(request):
        if asks_for_records(request) and tried.acquire(blocking=False):
            with inquiry(read_only=False) as run, pytest.raises(BusyError) as caught:
                load_process(config).forget(run, ID)
            outcomes.append(caught.value)

    redcap.hook = forget_meanwhile
    load(config)
    assert len(outcomes) == 1


def test_a_project_that_is_no_longer_loaded_can_be_named(study, redcap, sqlite, tmp_path):
    load(config := configure(tmp_path, "rules", study, sqlite))
    command("state", "reset", config)
    other = redcap.serve(clinic(project_id=2))
    other.save(ID, {"name": "someone else"})
    load(config := configure(tmp_path, "rules", other, sqlite))
    assert "give --task project-1" in command("forget", config, "1", "--yes")
    command("forget", config, ID, "--yes", "--task", "project-1")
    assert b"MARKER" not in dump(sqlite).replace(ID.encode(), b"")
    load(config, full=True)
    assert names(sqlite)[ID] == "someone else"


def test_only_the_very_id_is_forgotten(redcap, sqlite, tmp_path):
    study = redcap.serve(trial(3))
    config = configure(tmp_path, "rules", study, sqlite, {"generated_record_id_type": "int"})
    load(config)
    assert "No table" in command("forget", config, "02", "--yes")
    command("forget", config, "3", "--yes")
    assert mode(load(config)) == "incremental"
    assert sqlite.rows("SELECT record_id FROM root ORDER BY 1") == [(1,), (2,)]


def test_a_groups_last_record_leaves_its_export(study, sqlite, tmp_path):
    study.save(ID, {"name": "MARKER"}, group="boston", **BASE)
    exports = {"boston": {"to": "boston", "format": "csv", "group": "boston"}}
    load(config := configure(tmp_path, "tidy", study, sqlite, history=False, exports=exports))
    assert b"MARKER" in every_byte(tmp_path / "boston")
    command("forget", config, ID, "--yes")
    assert b"MARKER" not in every_byte(tmp_path / "boston")
    assert "nothing new" in command("export", config)
    elsewhere = ("--to", tmp_path / "other.xlsx", "--group", "boston")
    assert "No loaded record" in command("export", config, *elsewhere, status=2)
