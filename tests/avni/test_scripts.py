"""The config, and what becomes of the SQL in its files."""

import secrets
import shutil
import sqlite3
from contextlib import closing
from datetime import UTC, date, datetime
from pathlib import Path

import pytest

from airflow_redcap_etl.catalog import load_process
from airflow_redcap_etl.core.errors import ConfigError
from airflow_redcap_etl.formats.avni.config import read_config
from airflow_redcap_etl.formats.avni.format import FILE_NAME
from tests.avni.organisations import add_visits, ids, until, write_organisation, write_reports
from tests.support.inquiries import problems_of
from tests.support.loads import load, refused, said

EXAMPLE = Path(__file__).parents[2] / "configs" / "avni"


def ran(result):
    return [m.text.split()[1] for m in result.messages if m.text.startswith("Running")]


def one_script(folder, database, sql, params=(), **settings):
    config = {"dml": [{"sqls": [{"insert-sql": "a.sql", "sql-params": params}]}]}
    return write_organisation(folder, database, config, {"a.sql": sql}, **settings)


def test_scripts_run_by_order_and_then_as_listed(sqlite, tmp_path):
    config = {
        "ddl": [
            {"order": 2, "table": "t", "sql": "b"},
            {"table": "t", "sql": "a", "exists_check": None},
            {"table": "t", "sql": "never", "exists_check": "SELECT true"},
        ],
        "dml": [
            {"order": "2", "sqls": [{"insert-sql": " ", "update-sqls": ["g"]}]},
            {
                "order": 1,
                "sqls": [
                    {"order": 1, "insert-sql": "f"},
                    {"insert-sql": "c", "update-sqls": ["d", "e"]},
                ],
            },
            {},
        ],
    }
    files = dict.fromkeys([*"abcdefg", "never", "unlisted"], "\ufeff-- é\r\nSELECT 1;\r\n")
    assert ran(load(write_organisation(tmp_path / "my org", sqlite, config, files))) == [*"abcdefg"]


def test_tokens_are_filled_in_and_all_else_is_left_alone(postgres, tmp_path):
    sql = """
        CREATE TABLE seen AS SELECT :param1 AS "one?", :param10 AS ten, 'x:param2%' AS inside,
            ':newCutoffDateTime' AS quoted, 7 % 4 AS rest, '{"a": 1}'::jsonb ? 'a' AS has,
            :newCutoffDateTime::date AS day, :previousCutoffDateTime::timestamptz AS previous,
            NULL::timestamptz AS new; -- it's :newCutoffDateTime
        DO $$ BEGIN UPDATE seen SET new = :currentCutoffDateTime; END $$;
        END;"""
    settings = {"timezone": "Asia/Kolkata", "cutoff_sql": "SELECT '2026-01-01 20:00Z'::timestamptz"}
    load(one_script(tmp_path, postgres, sql, ["'a'", *range(2, 11)], **settings))
    times = date(2026, 1, 2), datetime(1970, 1, 1, tzinfo=UTC), datetime(2026, 1, 1, 20, tzinfo=UTC)
    assert postgres.rows("SELECT * FROM seen") == [
        ("a", 10, "x2%", ":newCutoffDateTime", 3, True, *times)
    ]


def test_a_role_ends_with_its_script_and_tables_are_sought_in_their_schema(postgres, tmp_path):
    role = f"role_{secrets.token_hex(4)}"
    postgres.execute(
        f"CREATE ROLE {role}",
        f'CREATE SCHEMA "Clinic" AUTHORIZATION {role}',
        'CREATE TABLE "Clinic".visit AS SELECT 1 AS id, now() AS changed',
        "CREATE TABLE public.report (of_another_organisation INT)",
    )
    try:
        config = write_reports(tmp_path, postgres, "report", last=f"SET ROLE {role}")
        (config / "report-ddl.sql").write_text(f"SET ROLE {role}; CREATE TABLE report (id INT)")
        load(config)  # the role may read neither visit nor our own tables
        assert ids(postgres, '"Clinic".report') == [1]
        assert postgres.rows(f"SELECT tablename FROM pg_tables WHERE tableowner = '{role}'") == [
            ("report",)
        ]
        assert "has no schema 'klinik'" in refused(config, settings={"schema": "klinik"})
    finally:
        postgres.execute(f"DROP OWNED BY {role} CASCADE", f"DROP ROLE {role}")


def test_on_mysql_the_schema_is_a_database(mariadb, new_database, tmp_path):
    other = new_database("mysql")
    add_visits(other, 1, 2)
    load(write_reports(tmp_path, mariadb, "report", schema=other.name, **until(1)))
    assert (ids(other), other.tables()) == ([1], ["report", "visit"])
    config = write_reports(tmp_path, mariadb, "report", last="SELECT 1;\nTRUNCATE report")
    assert "last.sql:2: TRUNCATE would commit half of the run" in refused(config)


@pytest.mark.parametrize(
    ("sql", "words"),
    [
        ("SELECT 1;\nROLLBACK", "a.sql:2: ROLLBACK would end"),
        ("SELECT\n:param2", "a.sql:2: There is no value for :param2"),
        ("SELECT 'open", "never closed"),
    ],
)
def test_check_and_run_refuse_a_script_that_cannot_work(sql, words, sqlite, tmp_path):
    config = one_script(tmp_path / "org", sqlite, sql, ["1"])
    assert words in problems_of(config)[0]
    assert words in refused(config)


def test_a_missing_file_stops_the_run_before_any_ddl(mariadb, tmp_path):
    config = write_reports(tmp_path, mariadb, "report")
    (config / "last.sql").unlink()
    assert "last.sql: The file does not exist" in refused(config)
    assert "report" not in mariadb.tables()


def test_an_error_names_its_statement_and_no_value(postgres, tmp_path):
    postgres.execute("CREATE TABLE person AS SELECT 'SECRET' AS name")
    error = refused(one_script(tmp_path, postgres, "SELECT 1;\nSELECT name::int FROM person"))
    assert "a.sql:2: " in error
    assert "SECRET" not in error


def test_a_dry_run_shows_the_sql(sqlite, tmp_path):
    result = load(write_reports(tmp_path, sqlite, "report", **until(2)), dry_run=True)
    assert "changed <= '2026-01-02 12:00:00'" in said(result)
    assert sqlite.tables() == []


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"ddl": [\n}', "json:2: The JSON is not valid"),
        ('{"ddl": [{"table": "t"}]}', "json:1: ddl[0].sql: This key is missing."),
        ('{"ddl":\n' + "[" * 100_000, "json:2: The JSON nests over 16 levels"),
        ("[]", "json:1: The JSON is not an object"),
    ],
    ids=range(4),
)
def test_a_broken_config_is_explained(text, words, sqlite, tmp_path):
    (one_script(tmp_path, sqlite, "") / FILE_NAME).write_text(text)
    with pytest.raises(ConfigError) as refusal:
        load_process(tmp_path)
    assert words in str(refusal.value)


def test_an_unknown_key_is_reported(tmp_path):
    (tmp_path / FILE_NAME).write_text('{"dml": [{"sqls": [\n{"insert_sql": "a"}]}]}')
    (warning,) = read_config(tmp_path / FILE_NAME, {})[1]
    assert (warning.line, warning.fix) == (2, "Did you mean 'insert-sql'?")


def test_the_example_runs_with_no_server(tmp_path):
    folder = shutil.copytree(EXAMPLE, tmp_path / "avni", ignore=shutil.ignore_patterns("*.db"))
    with closing(sqlite3.connect(folder / "study.db")) as study:
        study.executescript((folder / "study.seed.sql").read_text())
    assert load(folder / "post-etl" / "reports").rows == {"high_readings": 3}
    assert load(folder / "post-etl" / "reports").rows == {"high_readings": 0}


def test_every_wrong_entry_is_reported_with_its_line(tmp_path):
    (tmp_path / FILE_NAME).write_text('{"ddl": [\n{"table": "a"},\n{"sql": "b", "table": {}}]}')
    with pytest.raises(ConfigError) as refusal:
        read_config(tmp_path / FILE_NAME, {})
    found = [(problem.line, problem.key) for problem in refusal.value.problems]
    assert found == [(2, "ddl[0].sql"), (3, "ddl[1].table")]
