"""Behind PgBouncer in transaction mode, no setting passes between us and its other clients."""

from contextlib import ExitStack, closing
from dataclasses import replace

import polars as pl
import pytest

from airflow_redcap_etl.databases import open_database
from tests.databases.helpers import rows, run, write
from tests.databases.pooler import pgbouncer
from tests.databases.scripted import address_of, run_script
from tests.petl.trees import Tree, datasource, import_job
from tests.support.servers import NotInstalled

SESSION = """
SELECT current_user::text, (SELECT count(*) FROM pg_class WHERE relpersistence = 't'),
       ARRAY(SELECT name || setting FROM pg_settings WHERE source = 'session'
             AND name NOT LIKE 'transaction%'
             AND name NOT IN ('application_name', 'client_encoding', 'DateStyle') ORDER BY 1)"""
PLACES = "SELECT schemaname FROM pg_tables WHERE tablename = '{}' ORDER BY 1"


@pytest.fixture(scope="module")
def poolers(postgres_server):
    with ExitStack() as stack:
        try:
            yield {size: stack.enter_context(pgbouncer(postgres_server, size)) for size in (1, 2)}
        except NotInstalled as reason:
            pytest.skip(str(reason))


@pytest.fixture
def pooled(postgres, poolers):
    """All its clients share one session of the server."""
    postgres.execute("CREATE SCHEMA one", "CREATE SCHEMA two", "CREATE SCHEMA others")
    return replace(postgres, server=poolers[1])


def in_schema(database, schema):
    return replace(address_of(database), schema=schema)


def test_each_client_keeps_to_its_own_schema(pooled):
    pooled.execute(
        "SET search_path = others; SET ROLE pg_monitor; SET default_transaction_read_only = on"
    )
    before, schemas = pooled.rows(SESSION), ["one", "two", ""]
    with ExitStack() as stack:
        opened = [open_database(in_schema(pooled, schema), None) for schema in schemas]
        for db in opened:
            run(stack.enter_context(closing(db)), "CREATE TABLE patient (n INT)")
        for number, db in enumerate(opened):
            write(db, "patient", n=[number])
            with db.transaction() as connection:  # whose first statement SQLAlchemy never sees
                db.write(connection, "patient", pl.DataFrame({"n": [9]}))
        found = [rows(db, "SELECT n FROM patient") for db in opened]
    assert found == [[(number,), (9,)] for number in range(3)]
    assert pooled.rows(PLACES.format("patient")) == [("one",), ("public",), ("two",)]
    assert pooled.rows(SESSION) == before


def test_a_script_keeps_its_settings_to_itself(pooled):
    before = pooled.rows(SESSION)
    script = """
        CREATE TABLE first AS SELECT 1 AS n;
        SET search_path = two;
        CREATE TEMPORARY TABLE t AS SELECT 2 AS n;
        BROKEN;
        CREATE TABLE second AS SELECT n FROM t;
        BEGIN; CREATE TABLE third (); COMMIT;
        SET ROLE pg_monitor;
    """
    assert "post.sql:5" in run_script(in_schema(pooled, "one"), script).error
    assert pooled.rows(SESSION) == before
    mended = script.replace("BROKEN", "SELECT 1")
    assert run_script(in_schema(pooled, "one"), mended, resume=True).error is None
    places = [
        pooled.rows(PLACES.format(name)) for name in ("first", "second", "third", "_etl_runs")
    ]
    assert places == [[("one",)], [("two",)], [("two",)], [("one",)]]
    assert pooled.rows(SESSION) == before


def test_users_sql_within_our_transaction_leaves_nothing_behind(pooled):
    before = pooled.rows(SESSION)
    with closing(open_database(in_schema(pooled, "one"), None)) as db, db.session() as connection:
        connection.begin()
        sql = "CREATE TEMPORARY TABLE t (); SET search_path = two; SET ROLE pg_monitor"
        db.run_statement(connection.connection.cursor(), sql)
        connection.commit()
    assert pooled.rows(SESSION) == before


@pytest.mark.parametrize(
    "sql",
    [
        "VACUUM a",
        "PREPARE p AS SELECT 1",
        "DO $$ BEGIN SET search_path = two; END $$",
        "CREATE TEMPORARY TABLE t (); BEGIN; DELETE FROM t; COMMIT",
    ],
)
def test_what_cannot_be_made_safe_is_refused_before_the_script_starts(pooled, sql):
    error = run_script(in_schema(pooled, "one"), f"CREATE TABLE a ();\n{sql}").error
    assert "post.sql:2: " in error
    assert "pooler" in error
    assert pooled.rows(PLACES.format("a")) == []


def test_vacuum_runs_where_the_schema_is_the_usual_one(pooled):
    assert run_script(in_schema(pooled, "public"), "CREATE TABLE a (); VACUUM a").error is None


def test_two_studies_load_through_one_pool(pooled, poolers, sqlite, tmp_path):
    given = datasource(replace(pooled, server=poolers[2]))
    for schema in ("one", "two", "one"):
        tree = Tree(tmp_path / schema)
        tree.connect(source=sqlite)
        tree.write(
            "datasources/target.yml", given | {"url": f"{given['url']}?currentSchema={schema}"}
        )
        tree.sql(query=f"select '{schema}'", table="create table people (study text)")
        tree.run(import_job())
    assert [pooled.rows(f"SELECT * FROM {s}.people") for s in ("one", "two")] == [
        [("one",)],
        [("two",)],
    ]
    assert pooled.rows(PLACES.format("people")) == [("one",), ("two",)]
