"""A process from start to finish: scripts, reruns, cutoffs, children, copies, turns and files."""

import json
import shutil
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import pytest

import airflow_redcap_etl
from airflow_redcap_etl.catalog import discover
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
from tests.support.tsql import recorded_sqlserver

DAYS = [(n, f"p{n}", f"Name {n}", f"2024-01-0{n}") for n in range(1, 6)]


@pytest.fixture
def source(new_database):
    return create(new_database("sqlite"), *PEOPLE, "log (what TEXT)", person=DAYS)


@pytest.fixture
def destination(sqlite):
    return create(sqlite, *PEOPLE)


def uuids(database):
    return [uuid for (uuid,) in database.rows("SELECT uuid FROM person ORDER BY id")]


def test_a_finished_process_is_skipped_with_its_scripts_unless_asked(source, destination, tmp_path):
    (startup := tmp_path / "dump-scripts/startup").mkdir(parents=True)
    (startup / "b.sql").write_text("INSERT INTO log VALUES ('b;'); INSERT INTO log VALUES ('c');")
    (startup / "a.sql").write_text("INSERT INTO log VALUES ('a')")
    finalizer = {"sqlFinalizerQuery": "insert into log values (@originAppLocationCode)"}
    config = write(tmp_path, source, destination, "person", finalizer=finalizer)
    assert run(config, dry_run=True) == {}
    assert destination.tables() == ["person", "visit"]
    assert run(config) == {"person": {"read": 5, "inserted": 5}}
    assert run(config) == {}
    assert destination.rows(f"SELECT 1 FROM _etl_leases WHERE expires > {time.time()}") == []
    again = {"reRunable": True, "startupScripts": "a.sql"}
    assert run(config, settings={"overrides": again}) == {"person": {"read": 5, "kept": 5}}
    assert run(config, settings={"overrides": again | {"disabled": True}}) == {}
    assert [row[0] for row in source.rows("SELECT * FROM log")] == [
        "a",
        "b;",
        "c",
        "site",
        "a",
        "site",
    ]
    assert destination.rows("SELECT outcome, mode, table_rows FROM _etl_runs") == [
        ("success", "full", '{"person":5}'),
        ("success", "skipped", "{}"),
        ("success", "full", '{"person":0}'),
    ]


def test_cutoffs_select_what_changed_and_a_backfill_leaves_them(source, destination, tmp_path):
    changed = "changed > @previousCutoff and changed <= @newCutoff"
    config = write(tmp_path, source, destination, item("person", extraConditionForExtract=changed))
    assert run(config)["person"]["read"] == 5
    cutoff = destination.rows("SELECT cutoff FROM _etl_state")
    assert run(config, start="2024-01-02", end="2024-01-04")["person"]["read"] == 2
    assert destination.rows("SELECT cutoff FROM _etl_state") == cutoff
    assert run(config, settings={"overrides": {"reRunable": True}}) == {"person": {}}


def test_a_backfill_sets_the_dates(source, destination, tmp_path):
    person = item("person", extraConditionForExtract="changed between @startDate and @endDate")
    params = {"startDate": "2024-01-05", "endDate": "2024-01-09"}
    run(config := write(tmp_path, source, destination, person, params=params))
    run(config, start="2024-01-02", end="2024-01-03")
    assert uuids(destination) == ["p5", "p2", "p3"]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [({"totalAvaliableRecordsToProcess": 3}, 4), ({"totalCountStrategy": "COUNT_ALWAYS"}, 5)],
)
def test_an_item_can_end_at_its_total(source, destination, tmp_path, keys, expected):
    operation = {"processingBatch": 2, "finishOnNoRemainRecordsToProcess": True} | keys
    config = write(tmp_path, source, destination, "person", operation=operation)
    assert run(config, settings={"commits_per_task": 1})["person"]["inserted"] == expected


def test_keys_far_apart_cost_no_ranges_and_none_is_missed(new_database, destination, tmp_path):
    rows = [(key, str(key)[:9]) for key in (None, -5, 0, 2**40, 2**62)]
    source = create(new_database("sqlite"), "person (k BIGINT, uuid TEXT)", person=rows)
    person = item("person", {"tableName": "person", "ignoreUnmappedFields": True})
    person["manualMapPrimaryKeyOnField"] = "k"
    config = write(tmp_path, source, destination, person, operation={"processingBatch": 2})
    result = airflow_redcap_etl.run(config, settings={"commits_per_task": 1})
    assert [r["read"] for step, r in result.results.items() if ".load" in step] == [3, 2]
    assert uuids(destination) == [uuid for _, uuid in rows]


def test_a_testing_item_runs_alone_and_writes_nothing(source, destination, tmp_path):
    config = write(
        tmp_path, source, destination, "nope", testingEtlItemConfiguration=item("person")
    )
    messages = [message.text for message in airflow_redcap_etl.run(config).messages]
    assert "person: 5 rows read and mapped for person." in messages
    assert (uuids(destination), destination.tables()) == ([], ["person", "visit"])


def test_a_child_runs_after_its_parent_and_fails_alone(source, destination, new_database, tmp_path):
    last = new_database("sqlite")
    write(tmp_path / "child.json", destination, last, "person")
    config = write(tmp_path, source, destination, "person", childConfigFilePath="child.json")
    assert "has no table 'person'" in failure(config)
    create(last, *PEOPLE)
    assert run(config) == {"person": {"read": 5, "inserted": 5}}
    assert uuids(last) == uuids(source)
    assert last.rows("SELECT process, outcome FROM _etl_runs") == [
        *(("process.child", "failed"), ("process.child", "success"))
    ]


def test_an_item_for_each_row_of_its_dynamic_source(source, destination, tmp_path):
    create(
        source,
        "wanted (id AUTO, t TEXT, u TEXT)",
        wanted=[(1, "person", "p2"), (2, "person", "p'")],
    )
    one = item("@t", extraConditionForExtract="uuid = '@u'") | {
        "etlItemSrcConf": {"tableName": "wanted"}
    }
    none = one | {"etlItemSrcConf": {"tableName": "wanted", "extraConditionForExtract": "1 = 0"}}
    assert run(write(tmp_path, source, destination, one, none))["person"]["read"] == 1
    assert uuids(destination) == ["p2"]


def test_a_copy_of_the_process_for_each_site(source, destination, new_database, tmp_path):
    other = create(new_database("sqlite"), *PEOPLE, "log (what TEXT)", person=[(1, "q", "", None)])
    sites = [(1, "north", source.name), (2, "south", other.name)]
    main = create(new_database("sqlite"), "site (id AUTO, code TEXT, file TEXT)", site=sites[:1])
    config = write(
        tmp_path,
        Database("@file"),
        destination,
        "person",
        originAppLocationCode="@code",
        mainConnInfo=connection(main),
        dynamicSrcConf={"tableName": "site"},
        finalizer={"sqlFinalizerQuery": "insert into log values ('@code')"},
    )
    assert problems(config) == {}
    assert run(config)["person"]["inserted"] == 5
    create(main, site=sites[1:])
    assert run(config)["person"] == {"read": 1, "inserted": 1}
    assert (source.table("log"), other.table("log")) == ([{"what": "north"}], [{"what": "south"}])
    origins = "SELECT origin, COUNT(*) FROM _etl_history GROUP BY 1"
    assert destination.rows(origins) == [("north", 5), ("south", 1)]


def test_a_missing_database_is_made_by_its_script_or_not_at_all(source, database, tmp_path):
    new = Database(database.name + "_new", database.server)
    script = "CREATE TABLE person (id INT PRIMARY KEY, uuid VARCHAR(9));"
    (tmp_path / "schema.sql").write_text(script + "nonsense;")
    target = connection(new) | {"databaseSchemaPath": "schema.sql"}
    config = write(tmp_path, source, new, "person", dstConnInfo=target)
    try:
        assert "schema.sql:1: " in failure(config)
        (tmp_path / "schema.sql").write_text(script)
        run(config)
        assert uuids(new) == uuids(source)
    finally:
        if new.server:
            new.server.admin.execute(f"DROP DATABASE IF EXISTS {new.name}")


def test_sites_started_together_take_turns(postgres, new_database, tmp_path):
    create(postgres, *PEOPLE)
    configs = []
    for site in range(3):
        rows = {"person": DAYS, "visit": [(1, f"v{site}", site + 1)]}
        source = create(new_database("sqlite"), *PEOPLE, **rows)
        configs.append(write(tmp_path / f"{site}.json", source, postgres, "person", "visit"))
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(airflow_redcap_etl.run, configs))
    assert (len(uuids(postgres)), visits(postgres)) == (5, {"v0": "p1", "v1": "p2", "v2": "p3"})
    times = [[m.time for m in result.messages if m.text.endswith(" read.")] for result in results]
    assert all(one[-1] < later[0] for one, later in pairwise(sorted(times)))


def test_files_are_valid_private_and_added_to(new_database, tmp_path, capsys):
    table, texts = "t (id AUTO, v TEXT)", ['a,"b"\n\'é', "=1+1", None]
    source = create(new_database("sqlite"), table, t=list(enumerate(texts)))
    outputs = [{"tableName": "t", "dstType": kind} for kind in ("csv", "json", "dump", "console")]
    run(config := write(tmp_path, source, None, item("t", outputs), reRunable=True))
    folder, copy = tmp_path / "data/site", create(new_database("sqlite"), table)
    with closing(sqlite3.connect(copy.name)) as db:
        db.executescript((folder / "t.sql").read_text())
    assert copy.table("t") == source.table("t")
    assert capsys.readouterr().out.endswith("1\t=1+1\n2\t\n")
    run(config, settings={"csv_exact": True})
    rows = '0,"a,""b""\n\'é"\n1,{}=1+1\n2,\n'
    assert (folder / "t.csv").read_text() == "id,v\n" + rows.format("'") + rows.format("")
    assert json.loads((folder / "t.json").read_text()) == source.table("t") * 2
    assert {file.stat().st_mode & 0o77 for file in folder.iterdir()} == {0}
    source.execute("ALTER TABLE t ADD more INT")
    assert "has other columns" in failure(config)


def test_the_examples_run(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[2] / "configs/epts", tmp_path / "epts")
    for seed in folder.glob("*.seed.sql"):
        with closing(sqlite3.connect(folder / seed.name.replace(".seed.sql", ".db"))) as db:
            db.executescript(seed.read_text())
    outcomes = {process.id: run(process.path) for process in discover(folder).processes}
    assert outcomes["epts.merge_clinic"] == {
        "patient": {"read": 4, "inserted": 2, "updated": 1, "kept": 1},
        "visit": {"read": 6, "inserted": 5, "rejected": 1},
    }
    assert outcomes["epts.visit_report"] == {"visits_per_patient": {"read": 4, "inserted": 4}}


def test_sql_server_is_refused_before_anything_is_sent_to_it(source, tmp_path):
    with recorded_sqlserver(tmp_path) as (_, statements):
        server = {"connectionURI": "jdbc:sqlserver://127.0.0.1:1;databaseName=recorded"}
        config = write(tmp_path, source, source, "person", srcConnInfo=server)
        assert "Use MySQL, MariaDB, PostgreSQL or SQLite." in failure(config)
    assert statements == []
