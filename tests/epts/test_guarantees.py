"""A merge keeps to its source, its turn, its own tables and its memory."""

import time

import pytest

import airflow_redcap_etl
from airflow_redcap_etl.databases import connector
from airflow_redcap_etl.databases.rows import fetch
from airflow_redcap_etl.formats.epts import register
from airflow_redcap_etl.formats.epts.load import output, ranges, source_changes
from airflow_redcap_etl.formats.epts.plan import extraction
from airflow_redcap_etl.formats.epts.plan import scope as scope_module
from tests.epts.helpers import (
    PEOPLE,
    connection,
    create,
    failure,
    item,
    problems,
    run,
    visits,
    write,
)
from tests.support.databases import Database

THREE = [(1, "a", "Ann", None), (2, "b", "Bo", None), (3, "c", "Cy", None)]
BY_ROW = {"processingBatch": 1}
PURGE = {"afterEtlActionType": "DELETE"}
STOPPING = item("person", {"tableName": "person", "transformer": "my.Stop"})


@pytest.fixture
def source(new_database):
    return create(new_database("sqlite"), *PEOPLE, "log (what TEXT)", person=THREE)


def uuids(database):
    return sorted(uuid for (uuid,) in database.rows("SELECT uuid FROM person"))


def stop_at(id):
    register("my.Stop", lambda source, row: row["stop"] if source["id"] == id else row)


def scope(config, **options):
    result = airflow_redcap_etl.run(config, **options)
    assert result.succeeded, result.error
    return result.results["finish"]["scope"]


def test_another_source_does_not_carry_on_from_the_first_ones_pages(
    source, new_database, database, tmp_path
):
    other = create(new_database("sqlite"), *PEOPLE, person=[(n, f"x{n}", "", None) for n in (1, 2)])
    stop_at(2)
    failure(write(tmp_path, source, create(database, *PEOPLE), STOPPING, operation=BY_ROW))
    stop_at(None)
    config = write(tmp_path, other, database, STOPPING, operation=BY_ROW)
    assert "not the one that this run began with" in failure(config, resume=True)
    assert "from another source database" in failure(config)
    assert uuids(database) == ["a"]
    run(config, full=True)
    assert uuids(database) == ["a", "x1", "x2"]


def test_a_source_from_which_nothing_was_loaded_can_be_corrected(
    source, new_database, sqlite, tmp_path
):
    wrong = create(new_database("sqlite"), "other (n INT)")
    failure(write(tmp_path, wrong, create(sqlite, *PEOPLE), "person"))
    run(write(tmp_path, source, sqlite, "person"))
    assert uuids(sqlite) == ["a", "b", "c"]


def test_the_next_run_keeps_the_window_of_the_one_that_failed(source, sqlite, tmp_path):
    config = write(tmp_path, source, create(sqlite, *PEOPLE), STOPPING, operation=BY_ROW)
    stop_at(2)
    failure(config)
    stop_at(None)
    run(config)
    cutoffs = sqlite.rows("SELECT new_cutoff FROM _etl_runs")
    assert cutoffs == sqlite.rows("SELECT cutoff FROM _etl_state") * 2


def give_away(database, source, tmp_path):
    """Record the table person as another process's."""
    run(
        write(
            tmp_path / "first.json",
            source,
            database,
            item("person", extraConditionForExtract="id = 1"),
        )
    )
    database.execute("INSERT INTO _etl_tables VALUES ('person', 'study')")


@pytest.mark.parametrize("action", ["CREATE", "UPDATE", "DELETE"])
def test_another_processes_table_is_left_alone_until_adopted(source, sqlite, tmp_path, action):
    give_away(create(sqlite, *PEOPLE), source, tmp_path)
    source.execute("UPDATE person SET name = 'New'")
    before = sqlite.table("person")
    config = write(tmp_path, source, sqlite, "person", operation={"actionType": action})
    assert "loaded by the process 'study'" in problems(config)[""]
    assert "loaded by the process 'study'" in failure(config)
    assert sqlite.table("person") == before
    run(config, adopt=True)
    assert sqlite.table("person") != before
    run(config, full=True)


def test_another_processes_table_is_not_emptied_as_a_source(source, new_database, sqlite, tmp_path):
    give_away(create(sqlite, *PEOPLE), source, tmp_path)
    last = create(new_database("sqlite"), *PEOPLE)
    assert "'study'" in failure(write(tmp_path, sqlite, last, "person", operation=PURGE))
    assert (uuids(sqlite), uuids(last)) == (["a"], [])


def lose_turn_before(monkeypatch, module, name, home):
    real = getattr(module, name)

    def late(*arguments):
        home.execute("UPDATE _etl_leases SET run_number = run_number + 1, expires = 0")
        return real(*arguments)

    monkeypatch.setattr(module, name, late)


def test_a_run_that_has_lost_its_turn_deletes_nothing(source, database, tmp_path, monkeypatch):
    config = write(tmp_path, source, create(database, *PEOPLE), "person", operation=PURGE)
    lose_turn_before(monkeypatch, source_changes, "delete_rows", database)
    assert "superseded" in failure(config)
    assert uuids(source) == uuids(database) == ["a", "b", "c"]


def test_rows_can_be_moved_within_one_database(database, tmp_path):
    create(database, PEOPLE[0], PEOPLE[0].replace("person", "archive"), person=THREE)
    run(
        write(
            tmp_path, database, database, item("person", {"tableName": "archive"}), operation=PURGE
        )
    )
    assert (uuids(database), len(database.table("archive"))) == ([], 3)


@pytest.mark.parametrize(
    ("module", "name", "unwritten"),
    [
        (extraction.Extraction, "_identified", "process_status/*/*-*"),
        (output, "_add", "data/*/[!.]*"),
    ],
)
def test_a_run_that_has_lost_its_turn_writes_no_file(
    source, tmp_path, monkeypatch, module, name, unwritten
):
    config = write(tmp_path, source, None, item("person", {"tableName": "out", "dstType": "csv"}))
    lose_turn_before(monkeypatch, module, name, Database(str(tmp_path / "process_status/state.db")))
    assert "superseded" in failure(config)
    assert list(tmp_path.glob(unwritten)) == []


def test_a_slow_look_up_of_parents_does_not_end_the_transaction(
    source, postgres, tmp_path, monkeypatch
):
    monkeypatch.setattr(connector, "STALL_SECONDS", 1)
    monkeypatch.setattr(connector, "PING_SECONDS", 0.1)
    read = extraction.Extraction.read_by_id
    monkeypatch.setattr(extraction.Extraction, "read_by_id", lambda *a: time.sleep(1.5) or read(*a))
    create(source, visit=[(1, "v", 2)])
    items = item("person") | {"disabled": True}, "visit"
    run(write(tmp_path, source, create(postgres, *PEOPLE), *items), settings={"retries": 0})
    assert visits(postgres) == {"v": "b"}


@pytest.mark.parametrize("as_parents", [False, True])
def test_long_values_are_read_a_few_at_a_time(
    database, new_database, tmp_path, monkeypatch, as_parents
):
    tables = "person (id AUTO, uuid VARCHAR(20) UNIQUE, note TEXT)", PEOPLE[1]
    people = [(n, f"p{n}", "x" * (400 if n > 20 else 1)) for n in range(1, 30)]
    create(database, *tables, person=people, visit=[(n, f"v{n}", n) for n in range(1, 30)])
    destination = create(new_database("sqlite"), *tables)
    monkeypatch.setattr(extraction, "PAGE_BYTES", 1000)
    monkeypatch.setattr(ranges, "PAGE_BYTES", 1000)
    long_values = []

    def noted(frame):
        long_values.append(sum(row.count("x" * 400) for row in frame.iter_rows()))
        return frame

    for module in (scope_module, source_changes):
        monkeypatch.setattr(module, "fetch", lambda *given: noted(fetch(*given)))
    items = item("person") | {"disabled": as_parents}, "visit"
    run(write(tmp_path, database, destination, *items, operation=PURGE))
    assert destination.rows("SELECT * FROM person ORDER BY id") == people
    assert max(long_values) == 2
    assert len(database.table("person")) == (29 if as_parents else 0)


def test_a_resumed_run_applies_no_statement_twice(source, sqlite, tmp_path):
    (startup := tmp_path / "dump-scripts/startup").mkdir(parents=True)
    (startup / "a.sql").write_text("INSERT INTO log VALUES ('a');\nINSERT INTO late VALUES (1);")
    finalizer = {"sqlFinalizerQuery": "INSERT INTO log SELECT 'end' FROM later"}
    config = write(tmp_path, source, create(sqlite, *PEOPLE), "person", finalizer=finalizer)
    assert "a.sql:2" in failure(config)
    create(source, "late (n INT)")
    assert "process.json:" in failure(config, resume=True)
    create(source, "later (n INT)", later=[(1,)])
    assert run(config, resume=True) == {"person": {"read": 3, "inserted": 3}}
    assert source.rows("SELECT * FROM log") == [("a",), ("end",)]


def test_only_a_run_that_loads_counts_as_complete(source, new_database, sqlite, tmp_path):
    config = write(tmp_path, source, create(sqlite, *PEOPLE), "person")
    backfill = {"start": "2024-01-01", "end": "2024-01-02"}
    scopes = [scope(config, **each) for each in ({"dry_run": True}, backfill, {}, {})]
    assert scopes == ["dry", "partial", "complete", "skipped"]
    main = create(new_database("sqlite"), "site (id AUTO)", site=[(1,), (2,)])
    keys = {"mainConnInfo": connection(main), "dynamicSrcConf": {"tableName": "site"}}
    config = write(tmp_path / "sites.json", source, sqlite, "person", **keys)
    assert [scope(config), scope(config)] == ["complete", "skipped"]


def test_a_child_in_its_parents_destination_is_resumed_alone(source, database, tmp_path):
    create(source, visit=[(1, "v", 2)])
    create(database, *PEOPLE)
    write(tmp_path / "child.json", source, database, STOPPING, "visit")
    config = write(tmp_path, source, database, "person", childConfigFilePath="child.json")
    stop_at(1)
    failure(config)
    outcomes = "SELECT process, outcome FROM _etl_runs ORDER BY 1"
    assert database.rows(outcomes) == [("process", "success"), ("process.child", "failed")]
    stop_at(None)
    run(config, resume=True)
    assert database.rows(outcomes) == [("process", "success"), ("process.child", "success")]
    assert visits(database) == {"v": "b"}
