"""Every wait can be interrupted, and one who stalls gives way."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from datetime import timedelta

import polars as pl
import pytest

from airflow_redcap_etl.core import background
from airflow_redcap_etl.core.background import consume_behind
from airflow_redcap_etl.core.errors import BusyError, EtlError, TransientError
from airflow_redcap_etl.databases import connector
from airflow_redcap_etl.databases.mysql.connector import MySqlConnector
from tests.databases.helpers import rows, run
from tests.databases.scripted import run_script

SERVERS = pytest.mark.parametrize("database", ["postgres", "mariadb"], indirect=True)
LOCKS = {
    "sqlite": ["BEGIN EXCLUSIVE"],
    "postgresql": ["BEGIN", "LOCK TABLE a"],
    "mysql": ["LOCK TABLES a WRITE"],
}
WAITERS = {
    "sqlite": "SELECT 1 WHERE 0",
    "postgresql": "SELECT 1 FROM pg_stat_activity"
    " WHERE datname = current_database() AND wait_event_type = 'Lock'",
    "mysql": "SELECT 1 FROM information_schema.processlist"
    " WHERE db = DATABASE() AND state LIKE 'Waiting%'",
}
PATIENCE = 20  # seconds, after which a lock is freed so that a failing test ends


def eventually(condition):
    deadline = time.monotonic() + PATIENCE / 2
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


@contextmanager
def locked(database):
    """Hold the table's lock, and require that nobody is left waiting for it."""
    database.execute("CREATE TABLE a (n INT)")
    with database.engine.connect() as holder:
        for sql in LOCKS[database.kind]:
            holder.exec_driver_sql(sql)
        release = threading.Timer(PATIENCE, holder.invalidate)
        release.start()
        try:
            yield
            waiters = WAITERS[database.kind]
            assert not database.server or eventually(lambda: not database.rows(waiters))
            assert release.is_alive()
        finally:
            release.cancel()


@contextmanager
def signalled(error):
    def handle(*_):
        raise error

    previous = signal.signal(signal.SIGUSR1, handle)
    timer = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGUSR1))
    timer.start()
    try:
        with pytest.raises(type(error)) as caught:
            yield
        assert caught.value is error
    finally:
        timer.cancel()
        signal.signal(signal.SIGUSR1, previous)


def read(db):
    rows(db, "SELECT * FROM a")


def change(db):
    run(db, "INSERT INTO a VALUES (1)")


def change_on_a_session(db):
    with db.session() as connection:
        db.execute(connection, "INSERT INTO a VALUES (1)")


def write(db):
    with db.exclusive() as connection:
        db.write(connection, "a", pl.DataFrame({"n": [1]}))


def write_behind(db):
    frames = iter([pl.DataFrame({"n": [1]})])
    with db.reading() as connection:
        consume_behind(frames, lambda taken: db.write(connection, "a", next(taken)), 1)


@pytest.mark.parametrize("error", [EtlError("Too long."), KeyboardInterrupt()], ids=repr)
def test_a_signal_ends_any_wait_for_a_locked_table(database, adapter, error):
    db = adapter(url=database.url)
    with locked(database):
        for work in (read, change, change_on_a_session, write, write_behind):
            with signalled(error):
                work(db)
    assert rows(db, "SELECT * FROM a") == []


def test_a_signal_ends_a_wait_in_the_other_mysql_driver(mariadb, adapter, monkeypatch):
    monkeypatch.setattr(MySqlConnector, "_suits_mysqlclient", lambda self: False)
    with locked(mariadb), signalled(KeyboardInterrupt()):
        read(adapter(url=mariadb.url))


def test_the_timeout_ends_a_script_that_can_then_be_resumed(database, new_database):
    script, home = "INSERT INTO a VALUES (1)", new_database("sqlite")
    with locked(database):
        error = run_script(database, script, home=home, timeout=timedelta(seconds=0.6)).error
        assert "took longer than its limit" in error
    assert run_script(database, script, home=home, resume=True).error is None
    assert database.rows("SELECT * FROM a") == [(1,)]


@pytest.mark.parametrize(
    ("kind", "sql"),
    [
        (
            "postgresql",
            "SELECT repeat('x', 9000), pg_sleep(n / 600 * 20) FROM generate_series(1, 600) n",
        ),
        ("mysql", "SELECT REPEAT('x', 9000), SLEEP(seq DIV 600 * 20) FROM seq_1_to_600"),
        (
            "sqlite",
            "WITH RECURSIVE s (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s)"
            " SELECT n FROM s WHERE n < 1050",
        ),
    ],
)
def test_a_signal_ends_a_read_that_is_ahead(adapter, kind, sql):
    db = adapter(kind)
    with signalled(EtlError("Too long.")):
        rows(db, sql)


@SERVERS
def test_a_server_that_ignores_the_request_to_cancel_is_hung_up_on(database, adapter, monkeypatch):
    monkeypatch.setattr(connector, "HANG_UP_SECONDS", 0.2)
    db = adapter(url=database.url)
    monkeypatch.setattr(db, "_ask_to_cancel", lambda driver: None)
    finished, abandon = [], background.abandon
    monkeypatch.setattr(background, "abandon", lambda work: (finished.extend(work), abandon(work)))
    sleep = "SELECT SLEEP(20)" if database.kind == "mysql" else "SELECT pg_sleep(20)"
    with signalled(KeyboardInterrupt()), db.script_connection() as connection:
        db.run_statement(connection.connection.cursor(), sleep)
    assert isinstance(finished[0].exception(), db.engine.dialect.loaded_dbapi.OperationalError)


STALLING = """
import os, signal, sys
from pathlib import Path
from airflow_redcap_etl.core.urls import parse_database_url
from airflow_redcap_etl.databases import connector, open_database

connector.STALL_SECONDS, connector.PING_SECONDS = 1, 0.2
db = open_database(parse_database_url(sys.argv[1], Path()), None)
with db.named_lock("obs"), db.exclusive() as connection:
    db.execute(connection, "INSERT INTO a VALUES (1)")
    os.kill(os.getpid(), signal.SIGSTOP)
"""


@SERVERS
def test_a_stalled_holder_gives_way_and_commits_nothing(database, adapter):
    database.execute("CREATE TABLE a (n INT PRIMARY KEY)")
    db, command = adapter(url=database.url), [sys.executable, "-c", STALLING, database.url]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as holder:
        try:
            assert os.WIFSTOPPED(os.waitpid(holder.pid, os.WUNTRACED)[1])
            with db.named_lock("obs", wait=PATIENCE), db.exclusive() as connection:
                db.execute(connection, "INSERT INTO a VALUES (2)")
        finally:
            holder.send_signal(signal.SIGCONT)
        assert b"Error" in holder.stderr.read()
    assert database.rows("SELECT n FROM a") == [(2,)]


def test_a_live_holder_keeps_its_lock_and_notices_its_loss(database, adapter, monkeypatch):
    monkeypatch.setattr(connector, "STALL_SECONDS", 1)
    monkeypatch.setattr(connector, "PING_SECONDS", 0.1)
    database.execute("CREATE TABLE a (n INT)")
    db, other = adapter(url=database.url), adapter(url=database.url)
    with db.named_lock("obs"):
        with pytest.raises(BusyError), other.named_lock("obs", wait=1.5):
            pass
        change(db)
    monkeypatch.setattr(connector, "PING_SECONDS", 60)
    lost = pytest.raises(TransientError, match="lock 'obs'")
    with db.named_lock("obs"), other.named_lock("obs", wait=PATIENCE), lost:
        change(db)
    change(db)
    assert database.rows("SELECT COUNT(*) FROM a") == [(2,)]


def test_a_short_wait_timeout_ends_no_connection_of_ours(mariadb, adapter):
    db = adapter(url=mariadb.url)
    connect = db._arguments
    # As the server's own default would, without changing it for other tests.
    db._arguments = lambda: connect() | {"init_command": "SET wait_timeout = 1"}
    with db.transaction() as own, db.session() as session, db.script_connection() as script:
        time.sleep(1.3)
        assert [db.execute(c, "SELECT 1").scalar() for c in (own, session, script)] == [1, 1, 1]


@SERVERS
def test_many_branches_each_get_a_connection(database, adapter):
    db = adapter(url=database.url)
    with ExitStack() as stack:
        held = [stack.enter_context(db.transaction()) for _ in range(20)]
        assert [db.execute(connection, "SELECT 1").scalar() for connection in held] == [1] * 20
