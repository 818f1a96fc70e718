"""redcap_changes, cuts, diff and exports of past loads, as users meet them."""

import json
from datetime import timedelta

import openpyxl
import pytest

from airflow_redcap_etl.core.run import utc_now
from tests.exports.readers import comparable, manifest, read_export
from tests.exports.studies import KEY, command, every_byte, heart
from tests.support.configs import task, write_workflow
from tests.support.history import EVENTS, SETTINGS, configure, copy_of, diff, dump, kill, trial
from tests.support.loads import clinic, load, mode, refused, said
from tests.support.projects import field

BASE = {"event": EVENTS[0]}
CHANGES = (
    "SELECT record_id, redcap_repeat_instance, field_name, old_value, new_value, kind"
    " FROM redcap_changes ORDER BY load_number, record_id, line"
)


@pytest.fixture
def study(redcap):
    return redcap.serve(trial())


def stored(database):
    names = [name for name in database.tables() if "history" in name or name == "redcap_changes"]
    return {name: sorted(database.rows(f"SELECT * FROM {name}"), key=repr) for name in names}


def test_changes_are_listed_netted_and_cut(study, sqlite, tmp_path):
    config = configure(tmp_path, "tidy", study, sqlite)
    assert "has no history" in command("cut", config, "early", status=2)
    load(config, cut="paper1")
    command("export", config, "--to", tmp_path / "then", "--format", "parquet")
    before = stored(sqlite)
    load(config, full=True)
    assert stored(sqlite) == before
    assert before["redcap_changes"] == []

    study.save("1", {"age": "old", "arm": "UNK", "pain": ["b"]}, **BASE)
    study.save("2", {"name": "", "weight": "=1+1"}, instance=2, **BASE)
    study.delete_instance("3", "visit", 1, **BASE)
    study.delete_record("4")
    study.save("6", {"age": 5}, **BASE)
    result = load(config)
    assert mode(result) == "incremental"
    assert sqlite.rows(CHANGES) == [
        ("1", None, "age", "31", "old", "value changed"),
        ("1", None, "arm", "1", "UNK", "value changed"),
        ("1", None, "pain___1", "1", "0", "value changed"),
        ("1", None, "pain___b", "0", "1", "value changed"),
        ("2", 2, "weight", None, "=1+1", "instance added"),
        ("2", None, "name", "n2", None, "value deleted"),
        ("3", 1, "weight", "63", None, "instance deleted"),
        ("4", None, "record_id", "4", None, "record deleted"),
        ("4", None, "redcap_data_access_group", "lima", None, "record deleted"),
        ("4", None, "name", "n4", None, "record deleted"),
        ("4", None, "age", "34", None, "record deleted"),
        ("4", None, "arm", "1", None, "record deleted"),
        ("4", None, "pain___1", "1", None, "record deleted"),
        ("4", 1, "weight", "64", None, "record deleted"),
        ("6", None, "record_id", None, "6", "record added"),
        ("6", None, "age", None, "5", "record added"),
    ]
    assert sqlite.rows("SELECT DISTINCT run_id FROM redcap_changes") == [(result.run_id,)]

    command("cut", config, "paper2")
    study.save("1", {"age": 31, "arm": "2"}, **BASE)
    study.delete_record("6")
    last = load(config)
    netted = diff(config, tmp_path, "--from", "paper1", "--record", "1")
    assert [(c["field_name"], c["old_value"], c["new_value"], c["run_id"]) for c in netted] == [
        ("arm", "1", "2", last.run_id),
        ("pain___1", "1", "0", result.run_id),
        ("pain___b", "0", "1", result.run_id),
    ]
    assert "6" not in {c["record_id"] for c in diff(config, tmp_path, "--from", "paper1")}
    assert "16 changes." in command("diff", config, "--from", "paper1", "--to", "paper2")
    assert "Nothing has changed" in command("diff", config, "--from", f"{utc_now():%Y-%m-%d}")
    assert "Swap" in command("diff", config, "--from", "paper2", "--to", "paper1", status=2)
    assert "no record with" in command("diff", config, "--from", "paper1", "--record", "99")
    command("diff", config, "--from", "paper1", "--output", book := tmp_path / "changes.xlsx")
    cells = [cell for row in openpyxl.load_workbook(book).active for cell in row]
    assert [cell.data_type for cell in cells if "1+1" in str(cell.value)] == ["s"]

    past = ("export", config, "--format", "parquet", "--to", tmp_path / "past", "--as-of")
    command(*past, "paper1")
    assert read_export(tmp_path / "past") == read_export(tmp_path / "then")
    assert manifest(tmp_path / "past")["as_of"] == "paper1"
    assert "Did you mean" in command(*past, "papre1", status=2)
    assert "begins on" in command(*past, "2020-01-01", status=2)
    assert "future" in command(*past, f"{utc_now() + timedelta(days=2):%Y-%m-%d}", status=1)
    assert "place of its own" in command("export", config, "--as-of", "paper1", status=1)
    assert "cannot be moved" in command("cut", config, "Paper1", status=2)
    assert "cannot be moved" in refused(config, cut="paper1")
    assert "Begin with a letter" in command("cut", config, "2026-01-01", status=1)
    assert "paper2" in command("status", config)
    (status,) = json.loads(command("status", config, "--json"))[0]["destinations"]
    assert [(cut["name"], cut["records"]) for cut in status["cuts"]] == [
        ("paper2", 5),
        ("paper1", 5),
    ]
    assert status["records_changed"][result.run_id] == 5

    sqlite.execute("DELETE FROM redcap_changes")  # which is the users' own to prune
    command(*past, "paper1")
    sqlite.execute("DELETE FROM _etl_history_undo WHERE record_id = '3'")
    assert "do not match its checksum" in command(*past, "paper1", status=2)
    assert read_export(tmp_path / "past") == read_export(tmp_path / "then")


def test_rows_keep_the_numbers_of_their_day(study, database, tmp_path):
    config = configure(tmp_path, "rules", study, database, {"batch_size": 2}, pages_per_batch=1)
    copies = {}

    def load_and_cut(name, **options):
        load(config, cut=name, **options)
        copies[name] = copy_of(config)

    load_and_cut("first")
    study.delete_record("1")
    study.save("2", {"weight": 1}, instance=2, **BASE)
    load_and_cut("merged")
    before = stored(database)
    load(config)  # which reloads record 2, as it was saved so recently
    assert stored(database) == before
    load_and_cut("renumbered", full=True)
    before = stored(database)
    load(config, full=True)
    assert stored(database) == before

    assert copies["merged"] != copies["renumbered"]
    assert {name: copy_of(config, name) for name in copies} == copies
    database.execute("DELETE FROM _etl_history_keys WHERE batch = 1")
    past = ("--as-of", "first", "--format", "csv", "--to", tmp_path / "past")
    assert "numbers of some rows are missing" in command("export", config, *past, status=2)


@pytest.mark.parametrize("history", [True, False])
def test_a_first_load_that_failed_leaves_no_values(study, database, tmp_path, history):
    study.save("1", {"name": "SECRET"}, **BASE)
    kill(config := configure(tmp_path, "tidy", study, database), "INSERT INTO _etl_history_loads")
    assert "has no history" in command("cut", config, "a", status=2)
    study.delete_record("1")
    load(config, settings={"history": history})
    assert b"SECRET" not in dump(database)


def test_forget_reaches_a_first_load_that_failed(study, sqlite, tmp_path):
    study.save("SECRET", {"name": "SECRET"}, **BASE)
    load(config := configure(tmp_path, "rules", study, sqlite), settings={"history": False})
    kill(config, "INSERT INTO _etl_history_loads")
    command("forget", config, "SECRET", "--yes")
    assert b"SECRET" not in dump(sqlite)
    load(config, resume=True)
    assert copy_of(config, utc_now()) == copy_of(config)


def test_a_gap_is_refused_and_not_filled(study, sqlite, tmp_path):
    config = configure(tmp_path, "rules", study, sqlite)
    assert "history is off" in refused(config, settings={"history": False}, cut="a")
    load(config, settings={"history": False})
    assert "history was turned on" in said(load(config))
    first = utc_now(), copy_of(config)
    study.save("1", {"age": 1}, **BASE)
    load(config, settings={"history": False})
    gap = utc_now().isoformat()
    assert "without history" in command("cut", config, "a", status=2)
    study.save("2", {"age": 2}, at="2024-01-02", **BASE)  # which only a full load finds
    assert mode(load(config)) == "full"
    assert "without history" in command("diff", config, "--from", gap, status=2)
    assert copy_of(config, first[0]) == first[1]
    assert copy_of(config, utc_now()) == copy_of(config)
    assert [row[0] for row in sqlite.rows(CHANGES)] == ["1", "2"]
    command("state", "reset", config)
    load(config)
    assert copy_of(config, first[0]) == first[1]


@pytest.mark.parametrize(
    ("kind", "layout"), [("sqlite", "rules"), ("postgresql", "rules"), ("mysql", "tidy")]
)
def test_every_type_comes_back_unaltered(redcap, new_database, tmp_path, kind, layout):
    study = redcap.serve(heart())
    load(plain := configure(tmp_path / "a", layout, study, new_database(kind), history=False))
    load(config := configure(tmp_path / "b", layout, study, new_database(kind)), cut="a")
    assert copy_of(plain) == copy_of(config) == copy_of(config, "a")
    for name, options in (("now", ()), ("past", ("--as-of", "a"))):
        command("export", config, "--to", tmp_path / name, "--format", "parquet", *options)
    past, now = (read_export(tmp_path / name).items() for name in ("past", "now"))
    # Here even the numbers of the rows agree.
    assert {n: comparable(rows) for n, rows in past} == {n: comparable(rows) for n, rows in now}


@pytest.mark.parametrize("layout", ["tidy", "rules"])
def test_history_holds_nothing_that_the_load_leaves_out(study, sqlite, tmp_path, layout):
    study.fields[4]["branching_logic"] = "[name] = 'nobody'"  # it must not decide a past load
    study.save("1", {"name": "SECRET"}, **BASE)
    study.save("2", {"name": "SECRET", "age": 77, "note": "SECRET"}, **BASE)
    overrides, logic = {"autogen_remove_identifier_fields": True}, "[base_arm_1][age] < 70"
    overrides |= {"extract_filter_logic": logic} if layout == "rules" else {}
    settings = {"filter": logic} if layout == "tidy" else {}
    config = configure(tmp_path, layout, study, sqlite, overrides, **settings)
    load(config, cut="a")
    then = copy_of(config)
    study.save("1", {"name": "SECRET too", "age": 1}, **BASE)
    load(config)
    assert [row[2] for row in sqlite.rows(CHANGES)] == ["age"]
    assert b"SECRET" not in dump(sqlite)
    assert copy_of(config, "a") == then


def test_a_field_that_becomes_an_identifier_is_guarded(study, sqlite, tmp_path, monkeypatch):
    monkeypatch.setenv("REDCAP_ETL_KEY", KEY)
    config = configure(tmp_path, "tidy", study, sqlite, {"autogen_remove_identifier_fields": True})
    study.save("1", {"age": 777777}, **BASE)
    load(config, cut="a")
    study.set_field(field("age", validation="integer", identifier=True))
    load(config)
    assert sqlite.rows(CHANGES) == []
    folder = tmp_path / "safe"
    command("export", config, "--as-of", "a", "--deidentify", "--format", "csv", "--to", folder)
    assert b"777777" not in every_byte(folder)


def test_reordered_tasks_keep_their_past(redcap, new_database, tmp_path):
    one, two = redcap.serve(clinic()), redcap.serve(clinic(2, project_id=2))
    first, second = new_database("sqlite"), new_database("sqlite")
    tasks = {"a": task(one), "b": task(two), "c": task(two, second)}
    settings = SETTINGS | {"history": True}
    config = write_workflow(tmp_path / "sites.ini", tasks, first, settings=settings)
    load(config)
    command("cut", config, "a")
    then = copy_of(config)
    tasks = {"bee": tasks["b"], "a": tasks["a"], "c": tasks["c"]}
    write_workflow(config, tasks, first, settings=settings)
    two.save("1", {"age": 9})
    load(config)
    assert copy_of(config, "a") == then
    assert first.rows("SELECT source, field_name FROM redcap_changes") == [(2, "age")]
    assert "--task" in command("forget", config, "1", "--yes", status=2)
    command("forget", config, "1", "--yes", "--task", "bee")
    assert first.rows("SELECT redcap_data_source FROM main WHERE record_id = '1'") == [(2,)]
    assert second.rows("SELECT record_id FROM main") == [("2",)]
    assert [len(rows) for *_, rows in copy_of(config, "a").values()] == [5, 10, 1, 2]


def test_history_is_refused_where_it_cannot_be_kept(study, sqlite, tmp_path):
    config = configure(tmp_path, "tidy", study, f"csv:///{tmp_path}/out")
    assert "folder of files" in refused(config)
    assert not (tmp_path / "out").exists()
    sqlite.execute("CREATE TABLE redcap_changes (mine INT)")
    assert "needs the name" in refused(configure(tmp_path, "tidy", study, sqlite))
