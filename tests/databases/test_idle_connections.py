"""A connection is used again without a ping, but never once it leads nowhere."""

import shutil

import pytest
import sqlalchemy as sa

from airflow_redcap_etl.databases import connector
from tests.contract.faults import cut_connections


def value(db, sql="SELECT 1"):
    with db.reading() as connection:
        return db.execute(connection, sql).scalar()


def test_one_that_the_server_has_ended_is_replaced(postgres, adapter, monkeypatch):
    monkeypatch.setattr(connector, "FRESH_SECONDS", 3600)
    db = adapter(url=postgres.url)
    first = value(db, "SELECT pg_backend_pid()")
    cut_connections(postgres)
    assert value(db, "SELECT pg_backend_pid()") != first


@pytest.mark.parametrize(("fresh_seconds", "expected"), [(3600, 0), (0, 1)])
def test_only_one_that_has_been_idle_is_pinged(adapter, monkeypatch, fresh_seconds, expected):
    value(db := adapter("mysql"))
    pings = []
    monkeypatch.setattr(connector, "FRESH_SECONDS", fresh_seconds)
    monkeypatch.setattr(db.engine.dialect, "do_ping", lambda driver: not pings.append(driver))
    value(db)
    assert len(pings) == expected


def test_a_sqlite_file_is_followed_as_it_comes_and_goes(new_database, adapter):
    first, second = new_database("sqlite"), new_database("sqlite")
    second.execute("CREATE TABLE t AS SELECT 2 AS n")
    db, opened = adapter(url=first.url), []
    sa.event.listen(db.engine, "connect", lambda driver, _: opened.append(driver))
    first.execute("CREATE TABLE t AS SELECT 1 AS n")
    assert [value(db, "SELECT n FROM t") for _ in range(3)] == [1, 1, 1]
    assert len(opened) == 1

    shutil.move(second.name, first.name)
    assert value(db, "SELECT n FROM t") == 2
    db.file.unlink()
    assert value(db, "SELECT COUNT(*) FROM sqlite_master") == 0
