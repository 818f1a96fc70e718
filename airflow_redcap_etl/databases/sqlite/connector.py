"""Connections to a SQLite file, its locks, and what its errors mean."""

import fcntl
import os
import re
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

import sqlalchemy as sa

from airflow_redcap_etl.core.errors import EtlError, TransientError
from airflow_redcap_etl.databases import connector
from airflow_redcap_etl.databases.connector import Connector, Renew
from airflow_redcap_etl.databases.staging import short_hash
from airflow_redcap_etl.files import open_private

BUSY_SECONDS = 120
BUSY_STEP_SECONDS = 0.25  # SQLite waits in C, where nothing can stop it, so it waits in steps
T = TypeVar("T")


class _Cursor(sqlite3.Cursor):
    def execute(self, sql: str, parameters: Any = (), /) -> Self:
        return _retry_on_lock(self.connection, partial(super().execute, sql, parameters))


class _Connection(sqlite3.Connection):
    is_cancelled = False
    inode: int | None = None  # of its file

    def cursor(self, factory: Any = _Cursor) -> Any:
        return super().cursor(factory)

    def execute(self, sql: str, parameters: Any = (), /) -> Any:
        return self.cursor().execute(sql, parameters)

    def commit(self) -> None:
        _retry_on_lock(self, super().commit)


def _retry_on_lock(connection: Any, work: Callable[[], T]) -> T:
    """Try again while another connection has the file locked."""
    connection.is_cancelled, first = False, time.monotonic()
    began = first
    while True:
        try:
            return work()
        except sqlite3.OperationalError as error:
            now = time.monotonic()
            # SQLite gives up at once where waiting would be a deadlock.
            has_waited = now - began > BUSY_STEP_SECONDS / 2
            is_busy = getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY
            if (
                not (is_busy and has_waited)
                or connection.is_cancelled
                or now - first > BUSY_SECONDS
            ):
                raise
            began = now


def _inode(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except (FileNotFoundError, NotADirectoryError):
        return None


class SqliteConnector(Connector):
    script_session_class = f"{__package__}.script_session:SqliteScriptSession"

    @property
    def file(self) -> Path:
        return Path(self.address.database)

    def create(self) -> None:
        self.file.parent.mkdir(0o700, parents=True, exist_ok=True)
        if not self.file.exists():
            self.file.touch(0o600)

    def connect(self) -> Any:
        """Open the file. Until ``create`` is called, a missing one reads as an empty database."""
        inode = _inode(self.file)
        connection = sqlite3.connect(
            ":memory:" if inode is None else self.file,
            BUSY_STEP_SECONDS,
            isolation_level=None,
            check_same_thread=False,
            factory=_Connection,
        )
        connection.inode = inode
        return connection

    def _is_alive(self, driver: Any, idle_seconds: float) -> bool:
        """Say whether the file has been neither created, replaced nor removed since."""
        return bool(driver.inode == _inode(self.file))

    def _ask_to_cancel(self, driver: Any) -> None:
        driver.is_cancelled = True
        with suppress(sqlite3.Error):  # it has been closed
            driver.interrupt()

    def _create_engine(self) -> sa.Engine:
        def connect() -> Any:
            connection = self.connect()
            # Otherwise a rename fails on users' views of the table that was just dropped.
            connection.execute("PRAGMA legacy_alter_table = ON")
            connection.execute("PRAGMA cache_size = -65536")  # a spill locks readers out
            return connection

        # Each new connection parses the whole schema, but each idle one keeps its cache.
        pool = {**connector.POOL, "poolclass": sa.QueuePool, "pool_size": 1}
        return sa.create_engine("sqlite://", creator=connect, **pool)

    def translate_error(self, error: Exception) -> EtlError:
        code = getattr(error, "sqlite_errorcode", 0)
        if code == sqlite3.SQLITE_CONSTRAINT_TRIGGER:  # whose message is the user's own
            return EtlError(f"{self}: a trigger refused the change.")
        # Values come in single quotes, as does the column that holds undecodable text.
        message = re.sub(r"(?s)(column '.*?' with text )?'(?:.*'|.*)", r"\1'...'", str(error))
        text = f"{self}: {message}."
        if code & 0xFF == sqlite3.SQLITE_BUSY:
            return TransientError(text, "Close the program that holds the file open.")
        return EtlError(text)

    def identity(self) -> tuple[Any, ...]:
        return (self.file.resolve(),)

    def _begin(self, connection: sa.Connection) -> None:
        self.execute(connection, "BEGIN IMMEDIATE")

    def _lock(self, connection: sa.Connection) -> None:
        """Do nothing, as every transaction here is exclusive."""

    @contextmanager
    def session(self) -> Iterator[sa.Connection]:
        with super().session() as connection:
            self.execute(connection, "BEGIN")
            yield connection

    @contextmanager
    def _lock_attempt(self, name: str) -> Iterator[Renew | None]:
        """Lock a file whose modification time is the lock's expiry, so that a stall shows."""

        def renew() -> bool:
            os.utime(file.fileno(), (until := time.time() + connector.STALL_SECONDS, until))
            return is_current()

        def is_current() -> bool:
            return _inode(path) == os.fstat(file.fileno()).st_ino

        def has_expired() -> bool:
            return os.fstat(file.fileno()).st_mtime < time.time()

        self.create()
        path = self.file.with_name(f".{self.file.name}.{short_hash(name)}.lock")
        with open_private(path, "ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                is_taken = False
                if has_expired():
                    time.sleep(connector.LOCK_POLL_SECONDS)  # in which a new holder renews it
                    if has_expired() and is_current():
                        path.unlink(missing_ok=True)
            else:
                is_taken = renew()
            yield renew if is_taken else None

    def ends_statement(self, sql: str, words: list[str]) -> bool:
        return sqlite3.complete_statement(f"{sql};")
