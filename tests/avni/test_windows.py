"""Every change reaches every report table exactly once."""

import random
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from airflow_redcap_etl.catalog import load_process
from airflow_redcap_etl.cli.common import inquiry
from airflow_redcap_etl.formats.avni.coverage import BEGINNING, Coverage
from airflow_redcap_etl.formats.avni.format import FILE_NAME
from tests.avni.organisations import add_visits, cutoff_days, ids, until, write_reports
from tests.support.configs import write_task
from tests.support.inquiries import status_of
from tests.support.loads import clinic, load, refused, said


def test_each_run_covers_what_is_new(database, tmp_path):
    add_visits(database, 1, 2, 3)
    config = write_reports(tmp_path, database, "report")
    result = load(config, settings=until(2))
    assert result.results["finish"] == {
        "scope": "complete",
        "rows": {"report": 2},
        "rejects": 0,
        "cutoff": "2026-01-02T12:00:00+00:00",
    }
    assert load(config, settings=until(1)).rows == {"report": 0}
    assert cutoff_days(database) == {"clinic": 2}
    assert load(config).rows == {"report": 1}
    assert ids(database) == [1, 2, 3]
    status = status_of(config)
    assert (status.rows, status.runs[0].outcome) == ({"report": 3}, "success")
    assert datetime.now(UTC) - status.cutoff < timedelta(hours=1)


def test_rows_that_avnis_etl_has_yet_to_copy_are_not_missed(postgres, tmp_path):
    def copied(schema, day):
        row = f"'{schema}', 'Success', '2026-01-{day:02} 13:00:00+00'"
        postgres.execute(f"INSERT INTO entity_sync_status VALUES ({row})")

    columns = "schema_name TEXT, sync_status TEXT, last_sync_time TIMESTAMPTZ(3)"
    postgres.execute(f"CREATE TABLE entity_sync_status ({columns})")
    copied("another", 9)
    config = write_reports(tmp_path, postgres, "report")
    assert "no load of the schema 'clinic'" in refused(config)
    for day in (1, 2):  # the second visit changed before the first run, and is copied after it
        add_visits(postgres, day)
        copied("clinic", day)
        assert load(config).rows == {"report": 1}
        assert cutoff_days(postgres) == {"clinic": day}


def test_a_server_that_writes_dates_its_own_way(postgres, tmp_path):
    postgres.execute(f"ALTER DATABASE {postgres.name} SET DateStyle = 'SQL, DMY'")
    add_visits(postgres, 1, 2)
    config = write_reports(tmp_path, postgres, "report")
    assert [load(config, settings=until(day)).rows for day in (1, 2)] == [{"report": 1}] * 2


def test_a_failure_in_the_last_script_moves_neither_rows_nor_cutoff(database, tmp_path):
    add_visits(database, 1, 2)
    load(write_reports(tmp_path, database, "report"), settings=until(1))
    last = "BEGIN;\nUPDATE report SET id = id + 10;\nCOMMIT;\nDELETE FROM absent"
    config = write_reports(tmp_path, database, "report", "later", last=last)
    assert "last.sql" in refused(config)
    assert (ids(database), cutoff_days(database)) == ([1], {"clinic": 1})
    assert "absent" in status_of(config).runs[0].error

    load(write_reports(tmp_path, database, "report", "later"))
    assert ids(database) == ids(database, "later") == [1, 2]


@pytest.mark.parametrize("other_id", ["clinic", "same_organisation"])
def test_two_runs_at_once_take_turns(other_id, postgres, tmp_path):
    add_visits(postgres, 1, 2)
    config = write_reports(tmp_path, postgres, "report", last="SELECT pg_sleep(0.5)")
    with ThreadPoolExecutor() as pool:
        results = list(
            pool.map(lambda id: load(config, settings={"dag_id": id}), ["clinic", other_id])
        )
    assert ids(postgres) == [1, 2]
    assert sorted(result.rows["report"] for result in results) == [0, 2]
    assert any("Waiting" in said(result) for result in results)


def test_avnis_own_cutoff_is_taken_over(postgres, tmp_path):
    add_visits(postgres, 1, 2, 3)
    postgres.execute(
        "CREATE TABLE report AS SELECT 1 AS id",
        "CREATE TABLE post_etl_sync_status (id serial PRIMARY KEY,"
        " cutoff_datetime timestamptz NOT NULL, db_user text NOT NULL UNIQUE)",
        "INSERT INTO post_etl_sync_status VALUES"
        " (7, '2026-01-01 17:30+05:30', 'clinic_user'), (8, '2026-01-09 12:00Z', 'other')",
    )
    config = write_reports(tmp_path, postgres, "report", **until(3))
    assert "no cutoff for 'clinic'" in refused(config)
    load(config, settings={"db_user": "clinic_user"})
    assert (ids(postgres), cutoff_days(postgres)) == ([1, 2, 3], {"clinic_user": 3, "other": 9})


def test_a_cutoff_can_be_set_by_hand(sqlite, tmp_path):
    add_visits(sqlite, 1, 2)
    sqlite.execute("CREATE TABLE report (id INT)")
    config = write_reports(tmp_path, sqlite, "report")
    with inquiry(read_only=False) as run:
        load_process(config).set_cutoff(run, datetime(2026, 1, 2, tzinfo=UTC))
    load(config)
    assert ids(sqlite) == [2]


def test_tables_that_come_later_or_come_back_get_what_they_missed(sqlite, tmp_path):
    add_visits(sqlite, 1, 2, 3)
    sqlite.execute("CREATE TABLE by_hand (id INT)", "CREATE TABLE filled AS SELECT 0 AS id")
    load(write_reports(tmp_path, sqlite, "report", "paused"), settings=until(1))
    load(write_reports(tmp_path, sqlite, "report"), settings=until(2))
    config = write_reports(tmp_path, sqlite, "report", "paused", "added", "by_hand", "filled")
    path = config / FILE_NAME
    path.write_text(path.read_text().replace('"added",\n   "sqls"', '"Any label",\n   "sqls"'))
    assert "'filled' is new but not an empty table" in said(load(config))
    for table in ("report", "paused", "added", "by_hand"):
        assert ids(sqlite, table) == [1, 2, 3]
    assert ids(sqlite, "filled") == [0, 3]


def test_a_backfill_never_inserts_twice(database, tmp_path):
    add_visits(database, 1, 2, 3, 4)
    config = write_reports(tmp_path, database, "report")
    load(config, settings=until(1))
    assert "sql_is_repeatable" in refused(config, start="2026-01-01", end="2026-01-03")
    load(config, start="2026-01-03", end="2026-01-04")
    assert (ids(database), cutoff_days(database)) == ([1, 3], {"clinic": 1})
    assert "has been loaded" in refused(config, start="2026-01-02", end="2026-01-04")
    load(config)
    assert ids(database) == [1, 2, 3, 4]
    load(config, start="2026-01-02", end="2026-01-03", settings={"sql_is_repeatable": True})
    assert ids(database) == [1, 2, 2, 3, 4]


def test_any_mix_of_runs_and_backfills_covers_each_day_once():
    chance = random.Random(0)
    days = [BEGINNING + timedelta(days=number) for number in range(31)]
    for _ in range(300):
        coverage, shared, seen = Coverage(), BEGINNING, []
        for _ in range(8):
            span = tuple(sorted(chance.sample(days, 2)))
            if chance.random() < 0.3:
                seen += coverage.unseen(shared, (BEGINNING, max(shared, span[0])))
                shared = max(shared, span[0])
                coverage = coverage.up_to(shared)
            elif chance.random() < 0.3:
                coverage, shared = coverage.left_at(shared), max(shared, span[0])
            elif coverage.unseen(shared, span) == [span]:
                seen.append(span)
                coverage = coverage.with_span(span)
        seen += coverage.unseen(shared, (BEGINNING, days[-1]))
        assert [sum(start < day <= end for start, end in seen) for day in days[1:]] == [1] * 30


def test_one_table_is_rebuilt_from_the_beginning(database, tmp_path):
    add_visits(database, 1, 2)
    config = write_reports(tmp_path, database, "report", "other")
    load(config, settings=until(1))
    database.execute("UPDATE report SET id = 9", "UPDATE other SET id = 9")
    (config / "report-ddl.sql").write_text("CREATE TABLE report (id BIGINT)")
    assert "Did you mean 'report'" in refused(config, rebuild="reprot")
    load(config, rebuild="report")
    assert (ids(database), ids(database, "other")) == ([1, 2], [2, 9])


def test_a_rebuild_keeps_views_and_grants_and_takes_new_columns(postgres, tmp_path):
    add_visits(postgres, 1)
    config = write_reports(tmp_path, postgres, "report", "viewed")
    load(config)
    postgres.execute("GRANT SELECT ON report TO PUBLIC", "CREATE VIEW v AS SELECT * FROM viewed")
    (config / "report-ddl.sql").write_text("CREATE TABLE report (id INT, note TEXT)")
    load(config, rebuild="report")
    assert "to keep the view 'v'" in said(load(config, rebuild="viewed"))
    assert (postgres.table("report"), ids(postgres, "v")) == ([{"id": 1, "note": None}], [1])
    assert postgres.rows("SELECT has_table_privilege('public', 'report', 'SELECT')") == [(True,)]


def test_without_airflow_the_cutoff_is_the_one_that_the_other_process_stored(
    redcap, sqlite, tmp_path
):
    add_visits(sqlite, 1)
    config = write_reports(tmp_path, sqlite, "report", after="study")
    assert "'study' has not loaded" in refused(config)
    upstream = load(
        write_task(tmp_path / "study.ini", redcap.serve(clinic()), sqlite, table_prefix="s_")
    )
    assert load(config).results["finish"]["cutoff"] == upstream.results["finish"]["cutoff"]
    assert "'report' is up to date" in said(load(config))


@pytest.mark.parametrize("sql", ["SELECT NULL", "SELECT 'SECRET'", "SELECT 1, 2", "SELEC"])
def test_a_cutoff_query_must_give_one_time(sql, sqlite, tmp_path):
    error = refused(write_reports(tmp_path, sqlite, "report", cutoff_sql=sql))
    assert error.startswith("cutoff_sql")
    assert "SECRET" not in error
