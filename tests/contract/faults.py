"""The moments at which a run talks to a database, and the things that can go wrong at one."""

import os
import random
import signal
import sqlite3
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import NamedTuple
from unittest import mock

import sqlalchemy as sa
from sqlalchemy.engine.default import DefaultDialect

from airflow_redcap_etl.core.background import Heartbeat
from airflow_redcap_etl.core.errors import TransientError
from airflow_redcap_etl.databases import connector
from airflow_redcap_etl.databases.files import FileStaging
from airflow_redcap_etl.databases.mysql import MySql
from airflow_redcap_etl.databases.postgres import Postgres
from airflow_redcap_etl.databases.sqlite import Sqlite
from airflow_redcap_etl.state import leases
from tests.contract.runs import attempt
from tests.support.sweeps import EXHAUSTIVE

COMMIT, COMMITTED = "COMMIT", "after COMMIT"
USERS_SQL, USERS_SQL_RAN = "users' SQL", "after users' SQL"
FILE, FILE_CHANGED = "a file", "after a file"
DDL = {"CREATE", "ALTER", "DROP", "RENAME"}
CHANGES = {*DDL, "INSERT", "UPDATE", "DELETE", "LOCK", USERS_SQL}
REPLIES = {COMMITTED, USERS_SQL_RAN}  # the server has done it, and the run is about to hear so
DECISIVE = {*CHANGES, *REPLIES, COMMIT, FILE, FILE_CHANGED}
UNREACHABLE = "The file cannot be reached for the moment."


class Moment(NamedTuple):
    step: str
    what: str  # the first word of the statement that is about to be sent, or one of the above
    number: int  # among those of the same kind in this step


class Watch:
    """Calls ``on_moment(moment, connection)``, with the driver's own connection, during a run."""

    def __init__(self, on_moment):
        self.step = ""
        self._on_moment, self._counts, self._local = on_moment, Counter(), threading.local()

    def on_progress(self, step, share):
        self.step = step

    def _tick(self, what, connection):
        if isinstance(threading.current_thread(), Heartbeat) or vars(self._local):
            return
        self._counts[self.step, what] += 1
        self._local.is_busy = True  # the test's own statements are no moments
        try:
            self._on_moment(Moment(self.step, what, self._counts[self.step, what]), connection)
        finally:
            del self._local.is_busy

    def _around(self, owner, name, before, after, connection_of):
        original = getattr(owner, name)

        def call(this, first, *rest, **options):
            self._tick(before, connection_of(first))
            result = original(this, first, *rest, **options)
            self._tick(after, connection_of(first))
            return result

        return mock.patch.object(owner, name, call)

    @contextmanager
    def active(self):
        def on_statement(connection, cursor, sql, *rest):
            self._tick(sql.split()[0].upper(), cursor.connection)

        with ExitStack() as stack:
            commit = "do_commit", COMMIT, COMMITTED, lambda pooled: pooled.dbapi_connection
            stack.enter_context(self._around(DefaultDialect, *commit))
            for adapter in (MySql, Postgres, Sqlite):
                users = "run_statement", USERS_SQL, USERS_SQL_RAN, lambda cursor: cursor.connection
                stack.enter_context(self._around(adapter, *users))
            for name in ("write", "_replace"):
                files = name, FILE, FILE_CHANGED, lambda first: None
                stack.enter_context(self._around(FileStaging, *files))
            sa.event.listen(sa.Engine, "before_cursor_execute", on_statement)
            stack.callback(sa.event.remove, sa.Engine, "before_cursor_execute", on_statement)
            yield self


def watched_run(config, on_moment, **options):
    with Watch(on_moment).active() as watch:
        return attempt(config, on_progress=watch.on_progress, **options)


def run_with_fault(config, moment, fault, **options):
    """Call ``fault(connection)`` at the moment. Return the result, and whether the moment came."""
    struck = []

    def on_moment(now, connection):
        if now == moment:
            struck.append(now)
            fault(connection)

    return watched_run(config, on_moment, **options), bool(struck)


def moments_of(site):
    """Load the source's next version, and return the moments of that run."""
    moments = []
    site.advance()
    result = watched_run(site.config, lambda moment, connection: moments.append(moment))
    assert result.error is None
    return moments


def before_lasting_changes(moments, database):
    """Return the last moment, and those just before a change that a rollback would not undo.

    The server rolls back what a killed run has left open. So a kill at any other moment leaves
    the same behind as one at the next of these.
    """
    lasting = {COMMIT, USERS_SQL, FILE, *(DDL if database.kind == "mysql" else ())}
    return [moment for moment in moments if moment.what in lasting or moment is moments[-1]]


def chosen(moments, count, seed):
    """Return a seeded sample in which every step has the same chance, or in a sweep all."""
    if EXHAUSTIVE:
        return moments
    dice, per_step = random.Random(seed), Counter(moment.step for moment in moments)
    return sorted(moments, key=lambda moment: dice.expovariate(1 / per_step[moment.step]))[:count]


def signalled_run(config, moment, number):
    """In a child process: send a signal to itself at the moment, with the time limits cut short."""
    leases.LEASE_SECONDS, leases.RENEWAL_SECONDS = 1, 0.2
    if number == signal.SIGSTOP:
        connector.STALL_SECONDS, connector.PING_SECONDS = 1, 0.2
    run_with_fault(config, moment, lambda connection: os.kill(os.getpid(), number))


@cache
def admin_of(server):
    return server.admin


def cut_connections(database):
    """Have the server end every connection to the database. SQLite can only fail in passing."""
    if database.kind == "sqlite":
        raise TransientError(UNREACHABLE)
    admin = admin_of(database.server)
    if database.kind == "postgresql":
        # The function's own wait would sleep for a tenth of a second for each session.
        sessions = f"FROM pg_stat_activity WHERE datname = '{database.name}'"
        admin.execute(
            f"DO $$ BEGIN LOOP PERFORM pg_terminate_backend(pid) {sessions}; EXIT WHEN NOT FOUND;"
            " PERFORM pg_sleep(0.002), pg_stat_clear_snapshot(); END LOOP; END $$"
        )
        return
    admin.execute(
        "BEGIN NOT ATOMIC DECLARE CONTINUE HANDLER FOR 1094 BEGIN END; FOR s IN (SELECT id FROM"
        f" information_schema.processlist WHERE db = '{database.name}') DO KILL s.id; END FOR; END"
    )


def lose_reply(database, connection):
    """Raise the driver's own error for a connection that was lost while a reply was due."""
    if isinstance(connection, sqlite3.Connection):  # PETL keeps a lock in one beside any server
        raise TransientError(UNREACHABLE)
    cut_connections(database)
    while True:  # MariaDB takes a moment to close it
        connection.cursor().execute("SELECT 1")
