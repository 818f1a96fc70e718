"""Old servers: those that are refused, and what MySQL 5.6 lacks."""

from dataclasses import replace

import pymysql
import pytest
from sqlalchemy.dialects.mysql.base import MySQLDialect
from sqlalchemy.dialects.postgresql.base import PGDialect
from sqlalchemy.dialects.sqlite.pysqlite import SQLiteDialect_pysqlite

from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.databases.mysql import adapter as mysql_adapter
from airflow_redcap_etl.databases.reflection import create_like
from airflow_redcap_etl.databases.schema import DataType, Field, TableName, TableSchema
from airflow_redcap_etl.formats.petl.load.definitions import Definition
from airflow_redcap_etl.state.store import StateStore
from tests.databases.helpers import described
from tests.support import servers
from tests.support.configs import write_task
from tests.support.loads import load
from tests.support.projects import field, project
from tests.support.tsql import recorded_sqlserver

OLD = {
    "sqlite": (SQLiteDialect_pysqlite, (3, 26, 0), r"SQLite 3\.26\.0, and loading needs 3\.33"),
    "postgresql": (PGDialect, (11, 22), r"PostgreSQL 11\.22, and loading needs 12"),
    "mysql": (MySQLDialect, (5, 5, 62), r"5\.5\.62, and loading needs (5\.6\.5|10\.1)"),
}


def test_an_older_server_is_refused_before_any_write(database, redcap, tmp_path, monkeypatch):
    dialect, version, message = OLD[database.kind]
    config = write_task(tmp_path / "study.ini", redcap.serve(project()), database)
    initialize = dialect.initialize

    def as_old(self, connection):
        initialize(self, connection)
        self.server_version_info = version

    with monkeypatch.context() as patch:
        patch.setattr(dialect, "initialize", as_old)
        with pytest.raises(EtlError, match=message):
            load(config)
    assert database.tables() == []


@pytest.mark.parametrize(("edition", "is_refused"), [(2, True), (5, False)])
def test_version_12_is_sql_server_2014_or_azure(
    adapter, tmp_path, monkeypatch, edition, is_refused
):
    fake_tds = pytest.importorskip("tests.support.fake_tds")
    answers = {
        "@@version": "SELECT 'Microsoft SQL Server - 12.0.2000.8'",
        "EngineEdition": f"SELECT {edition}",
    }
    monkeypatch.setattr(fake_tds, "ANSWERS", fake_tds.ANSWERS | answers)
    with recorded_sqlserver(tmp_path) as (database, _):
        store = StateStore(adapter(url=database.url), "study")
        if is_refused:
            with pytest.raises(EtlError, match=r"SQL Server 12\.0\.2000, and loading needs 13"):
                store.install()
        else:
            store.install()
    assert bool(database.tables()) != is_refused


def test_compact_rows_take_our_keys_and_long_notes(adapter, redcap, tmp_path, mariadb_server):
    """MariaDB can still be set to MySQL 5.6's row format, with its limits."""
    notes = [f"note_{n}" for n in range(14)]
    record = {"record_id": "😀"} | {name: name.ljust(2000, "x") for name in notes}
    study = redcap.serve(project(*(field(name, "notes") for name in notes), records=[record]))
    with servers.mariadb_server() as server, server.database() as database:
        database.execute(
            "SET GLOBAL innodb_default_row_format = compact, GLOBAL innodb_strict_mode = OFF"
        )
        load(write_task(tmp_path / "study.ini", study, database))
        tables = [name for name in database.tables() if not name.startswith(("_etl_", "etl_"))]
        stored = {k: v for name in tables for row in database.table(name) for k, v in row.items()}
        assert record.items() <= stored.items()

        db, code = adapter(url=database.url), Field("code", DataType("text"))
        with db.transaction() as connection:
            create_like(db, connection, TableSchema(TableName("t"), (code,), ("code",)))
        assert described(db, "t").fields[0].type.size == 191


@pytest.mark.parametrize("has_binary_log", [False, True])
def test_the_right_to_see_triggers_is_probed(adapter, mariadb, monkeypatch, has_binary_log):
    if has_binary_log:
        answer = "SIGNAL SQLSTATE '45000' SET MYSQL_ERRNO = 1419"
        monkeypatch.setitem(mysql_adapter._RIGHT_PROBES, "TRIGGER", answer)
    user = f"weak_{mariadb.name}"
    rights = "SELECT, INSERT, UPDATE, DELETE, CREATE, ALTER, DROP"
    mariadb.execute(f"CREATE USER {user} IDENTIFIED BY 'pw'", f"GRANT {rights} ON * TO {user}")
    mariadb.execute(f"GRANT TRIGGER ON elsewhere.* TO {user}")
    url = replace(mariadb, server=replace(mariadb.server, user=user, password="pw")).url

    def missing():
        with (db := adapter(url=url)).reading() as connection:
            return db.missing_rights(connection, ())

    assert missing() == ["TRIGGER on the database"]
    mariadb.execute(f"GRANT TRIGGER ON * TO {user}")
    assert missing() == []


def test_mysqls_answer_to_tls_that_it_lacks_is_explained(adapter):
    db = adapter(url="mysql://h/d?ssl_mode=REQUIRED")
    error = db.translate_error(pymysql.OperationalError(1043, "Bad handshake"))
    assert "does not offer TLS" in str(error)


def test_an_unknown_ssl_mode_is_not_taken_for_a_weaker_one(adapter, mariadb):
    db = adapter(url=f"{mariadb.url}?ssl_mode=verify-full")
    with pytest.raises(EtlError, match=r"ssl_mode .* is unknown.*VERIFY_IDENTITY"):
        db.connect()


@pytest.mark.parametrize(
    ("column", "default"),
    [
        ("int DEFAULT ((-1)) NOT NULL", "-1 NOT NULL"),
        ("nvarchar(9) DEFAULT (N'it''s (')", "'it''s ('"),
        ("datetime DEFAULT (getdate())", "CURRENT_TIMESTAMP(6)"),
        ("int DEFAULT ((1)+2)", "((1)+2)"),
        ("nvarchar(max) DEFAULT ('a')", "('a')"),
    ],
)
def test_a_plain_tsql_default_is_no_expression_for_mysql(adapter, column, default):
    db = adapter("mysql")
    sql = Definition(db, f"CREATE TABLE t (a {column})", is_tsql=True).create(TableName("t"))
    assert f" DEFAULT {default}\n" in sql
