"""Imports and new tables, into every database."""

import re
import subprocess
import time
from decimal import Decimal

import pytest
import sqlalchemy as sa

from tests.petl.trees import (
    INCREMENTAL,
    INCREMENTAL_SQL,
    datasource,
    import_job,
    iterating,
    partition_job,
)
from tests.support.command import REDCAP_ETL

PEOPLE = "create table people (id int, name varchar(5))"


@pytest.fixture
def source(tree, mariadb):
    tree.connect(source=mariadb)
    tree.sql(query="select 1, 'Ada' union select 2, 'Bo'", table=PEOPLE)
    return mariadb


@pytest.fixture
def target(tree, new_database, request):
    database = new_database(getattr(request, "param", "postgresql"))
    tree.connect(target=database)
    return database


EVERY_TARGET = pytest.mark.parametrize("target", ["sqlite", "postgresql", "mysql"], indirect=True)
# With the server that TEST_MSSQL_URL names, which need not have partitions.
SQL_SERVER_TOO = pytest.mark.parametrize(
    "target", ["sqlite", "postgresql", "mysql", "sqlserver"], indirect=True
)
pytestmark = pytest.mark.usefixtures("source", "target")


def people(target):
    return target.rows("SELECT * FROM people ORDER BY 1")


def own_tables(target):
    """Return ``people`` and any staging table."""
    return [name for name in target.tables() if re.match("_etl_[sb][0-9a-f]{12}|people", name)]


@SQL_SERVER_TOO
def test_a_tsql_table_is_translated(tree, target):
    tree.sql(
        table="""
        IF OBJECT_ID('dbo.people') IS NOT NULL DROP TABLE dbo.people;
        GO
        CREATE TABLE [dbo].[people] (  -- it's (mostly) T-SQL
            [Id] [int] IDENTITY(1, 1) NOT NULL,
            [Order] tinyint, Is_Alive bit NOT NULL CONSTRAINT alive DEFAULT ((1)),
            note nvarchar(max) COLLATE SQL_Latin1_General_CP1_CI_AS, photo varbinary(max),
            seen datetime2(7), cost money, added datetime DEFAULT getdate(),
            kind nchar(3) DEFAULT N'a,b',
            CONSTRAINT [pk] PRIMARY KEY CLUSTERED ([Id] ASC) WITH (PAD_INDEX = OFF) ON [PRIMARY]
        ) ON [PRIMARY]
        GO
        CREATE NONCLUSTERED INDEX [by_seen] ON [dbo].[people] (seen);
        """,
        query="select 7, 255, null, 'é😀', x'00ff', timestamp'2026-01-02 03:04:05.678901', 1.25,"
        " null, null from dual",
    )
    job = import_job(table="dbo.people", extraColumns=[{"name": "ok", "type": "bit", "value": 2}])
    for _ in range(2):
        tree.run(job)
    [(*plain, seen, cost, added, kind, ok)] = people(target)
    assert (*plain, kind, ok) == (7, 255, 1, "é😀", b"\0\xff", "a,b", 1)
    assert (str(seen), Decimal(cost)) == ("2026-01-02 03:04:05.678901", Decimal("1.25"))
    assert added
    assert [i["name"][:7] for i in sa.inspect(target.engine).get_indexes("people")] == ["by_seen"]


def test_a_table_may_use_the_targets_own_types(tree, target):
    tree.sql(
        table="create table people (a jsonb, b double precision, c time with time zone, d int[])"
    )
    tree.sql(query="select '[1]', 0.5, null, '{2}'")
    tree.run(import_job())
    assert people(target) == [([1], 0.5, None, [2])]


@pytest.mark.parametrize(
    ("column", "good", "bad", "said"),
    [
        ("date", "'2026-01-01'", "'0000-00-00'", "is not a date"),
        ("int", "1", "9876543210", "is outside"),
        ("int", "'1'", "'12.5'", "is not a whole number"),
        ("varchar(5)", "'Ada'", "'Ada Example'", "is longer than 5"),
    ],
)
def test_an_invalid_value_names_its_place_and_changes_nothing(
    tree, target, column, good, bad, said
):
    tree.run(import_job())
    tree.sql(table=f"create table people (fact {column})")
    tree.sql(query=f"select if(seq = 300, {bad}, {good}) from seq_1_to_400")
    error = tree.attempt(import_job()).error
    assert f"Row 300 does not fit 'people': its value for column 'fact' {said}" in error
    assert bad.strip("'") not in error
    assert (people(target), own_tables(target)) == ([(1, "Ada"), (2, "Bo")], ["people"])


def test_a_number_is_cut_short_for_an_integer_column(tree, target):
    tree.sql(table="create table people (a int, b int, c int)")
    tree.sql(query="select 125 / 10, -129e-1, -0.5")
    tree.run(import_job())
    assert people(target) == [(12, -12, 0)]


@SQL_SERVER_TOO
def test_a_failed_append_adds_nothing(tree, source, target):
    numbers = ", ".join(f"({number})" for number in range(1, 5001))
    source.execute("CREATE TABLE many (seq INT PRIMARY KEY)", f"INSERT INTO many VALUES {numbers}")
    append = import_job(dropAndRecreateTable=False)
    tree.run(append)
    tree.sql(query="select seq, if(seq = 5000, 'too long', 'ok') from many order by 1")
    assert "Row 5000" in tree.attempt(append).error
    assert len(people(target)) == 2


def test_a_killed_import_changes_nothing_and_resumes(tree, target):
    tree.run(import_job())
    tree.sql(query="select sleep(60), 'late'")
    with subprocess.Popen([REDCAP_ETL, "run", tree.job(import_job())]) as command:
        while own_tables(target) == ["people"]:
            assert command.poll() is None
            time.sleep(0.1)
        command.kill()
    assert people(target) == [(1, "Ada"), (2, "Bo")]
    tree.sql(query="select 3, 'Cy'")
    assert "Waiting" not in str(tree.run(import_job(), resume=True).messages)
    assert (people(target), own_tables(target)) == ([(3, "Cy")], ["people"])


def test_the_session_lasts_until_the_last_select_and_is_rolled_back(tree, source, target):
    source.execute("CREATE TABLE log (n int)")
    tree.sql(
        context="set @name = '5%:a';",
        query="insert into log values (1);\ncreate temporary table t as select 9 id;\n"
        "select * from t;\n# the end\nselect id, @name from t;",
    )
    tree.run(import_job(extract={"context": "context.sql"}))
    assert (people(target), source.table("log")) == ([(9, "5%:a")], [])


@pytest.mark.parametrize(
    ("conditional", "loads"),
    [
        ("select 0.0", False),
        ("select null", False),
        ("select 1 from dual where 0", False),
        ("select 'true';", True),
    ],
)
def test_conditionals(tree, target, conditional, loads):
    tree.run(import_job(extract={"conditional": conditional}))
    assert ("people" in target.tables()) == loads


def test_the_drivers_options_that_change_values_are_honoured(tree, source, target):
    source.execute(
        "CREATE TABLE t (born date, flag tinyint(1))", "INSERT INTO t VALUES ('0000-00-00', 2)"
    )
    options = "?zeroDateTimeBehavior=convertToNull&sessionVariables=group_concat_max_len%3D77,@a=1"
    tree.write(
        "datasources/source.yml", (given := datasource(source)) | {"url": given["url"] + options}
    )
    tree.sql(table="create table people (born date, flag int, most int)")
    tree.sql(query="select born, flag, @@group_concat_max_len + @a from t")
    tree.run(import_job())
    assert people(target) == [(None, 2, 78)]


def test_create_table_runs_the_targets_own_sql_as_written(tree, target):
    tree.sql(table="create type mood as enum ('a'); create table people as select 'a'::mood")
    where = {"datasource": "target.yml", "tableName": "people"}
    configuration = {"source": {"sqlFile": "table.sql"}, "target": where}
    tree.run({"type": "create-table", "configuration": configuration})
    assert people(target) == [("a",)]
    assert "of the form 'create table name (...)'" in tree.attempt(import_job()).error


def test_a_transfer_matches_columns_by_label(tree, target):
    tree.sql(query="select 'Ada' as NAME, 1 as id")
    tree.run(import_job("sql-transfer"))
    assert people(target) == [(1, "Ada")]
    tree.sql(query="select 1")
    assert "The rows have 1 column, but 'people' has 2" in tree.attempt(import_job()).error


def test_a_view_on_the_table_survives(tree, target):
    tree.run(import_job())
    target.execute("CREATE VIEW names AS SELECT name FROM people")
    tree.sql(query="select 3, 'Cy'")
    tree.run(import_job())
    assert target.table("names") == [{"name": "Cy"}]


def test_dry_runs_and_test_only_change_nothing(tree, target):
    assert tree.run(import_job(), dry_run=True).rows == {"people": 2}
    assert target.tables() == []
    tree.run(import_job())
    tree.sql(query="select 'x', 'too long'")
    result = tree.attempt(import_job(bulkCopy={"testOnly": True}))
    assert "read 1 row, in which 2 values would not fit" in result.error
    assert "Row 1: 'name' is longer than 5" in str(result.messages)
    assert len(people(target)) == 2


@EVERY_TARGET
def test_sites_load_their_partitions_side_by_side(tree, target):
    tree.sql(query="select ${site}, 'old' from dual")
    assert tree.run(iterating(partition_job("${site}"), "site", "1234", 4)).rows == {"people": 4}
    tree.sql(query="select 2, 'new' from dual")
    tree.run(partition_job(2))
    assert people(target) == [(1, "old", 1), (2, "new", 2), (3, "old", 3), (4, "old", 4)]
    assert own_tables(target) == ["people"]


def test_rows_of_another_partition_are_refused(tree, target):
    job = partition_job(1)
    job["configuration"]["load"]["extraColumns"][0]["value"] = 2
    assert "Some rows' 'site' is not 1" in tree.attempt(job).error


@pytest.fixture
def incremental(tree, source, target):
    """Loads the rows that the source stamped after the previous watermark."""
    source.execute(
        "CREATE TABLE person (id int, name text, changed datetime)",
        "INSERT INTO person VALUES (1, 'Ada', '2026-01-01'), (2, 'Bo', '2026-01-02')",
    )
    stamp = "timestamp" if target.kind == "postgresql" else "datetime"
    target.execute(
        f"CREATE TABLE changes (id int, changed {stamp})",
        "INSERT INTO changes VALUES (2, '2026-01-02 00:00:00')",
        f"CREATE TABLE log (site int, mark {stamp}, logged {stamp})",
    )
    tree.sql(**INCREMENTAL_SQL)

    def load(site=1, **options):
        job = partition_job(site, **INCREMENTAL) | {"parameters": {"site": site}}
        return tree.attempt(job, **options)

    assert load().rows == {"people": 2}
    return load


def rename_bo(source, target):
    source.execute("UPDATE person SET name = 'Bob', changed = '2026-01-03' WHERE id = 2")
    target.execute("UPDATE changes SET changed = '2026-01-03 00:00:00'")


@EVERY_TARGET
def test_an_incremental_load_takes_only_the_changes(incremental, source, target):
    assert incremental().rows == {}
    rename_bo(source, target)
    assert incremental().rows == {"people": 1}
    assert people(target) == [(1, "Ada", 1), (2, "Bob", 1)]
    assert incremental(full=True).rows == {"people": 2}


def test_the_watermark_moves_with_the_rows_or_neither_does(incremental, tree, source, target):
    rename_bo(source, target)
    tree.sql(update="insert into absent values (1)")
    assert "update.sql:1" in incremental().error
    assert people(target) == [(1, "Ada", 1), (2, "Bo", 1)]
    tree.sql(previous="select wrong")
    assert "previous.sql" in incremental().error


@EVERY_TARGET
def test_a_change_of_columns_keeps_other_sites_and_reloads_them_in_full(incremental, tree, target):
    incremental(2)
    tree.sql(table="create table people (id int, age int)")
    tree.sql(query=INCREMENTAL_SQL["query"].replace("name", "30"))
    assert incremental(1).rows == {"people": 2}
    everyone = "SELECT site, id, age FROM people ORDER BY 1, 2"
    assert target.rows(everyone) == [(1, 1, 30), (1, 2, 30), (2, 1, None), (2, 2, None)]
    assert [incremental(site).rows for site in (1, 2, 2)] == [{}, {"people": 2}, {}]
    assert target.rows(everyone)[2:] == [(2, 1, 30), (2, 2, 30)]


def test_a_change_of_columns_stops_if_other_sites_rows_do_not_fit(tree, target):
    tree.run(partition_job(2))
    tree.sql(table="create table people (id int, name varchar(1))", query="select 3, 'C'")
    assert "other partitions' rows cannot be kept" in tree.attempt(partition_job(1)).error
    assert people(target) == [(1, "Ada", 2), (2, "Bo", 2)]


@SQL_SERVER_TOO
def test_create_table_keeps_or_replaces(tree, target):
    def rows_after(action, columns="id int, seen datetime"):
        tree.sql(table=f"create table people ({columns})")
        where = {"datasource": "target.yml", "tableName": "people", "actionIfExists": action}
        configuration = {"source": {"sqlFile": "table.sql"}, "target": where}
        tree.run({"type": "create-table", "configuration": configuration})
        count = len(people(target))
        target.execute("INSERT INTO people (id) VALUES (1)")
        return count

    assert [rows_after(None), rows_after(None), rows_after("dropifchanged")] == [0, 1, 2]
    assert [rows_after("dropIfChanged", "id int, seen date"), rows_after("DROP")] == [0, 0]
