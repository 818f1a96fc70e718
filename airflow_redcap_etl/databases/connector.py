"""The part of an adapter that connects, translates errors and takes locks."""

import os
import re
import select
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from socket import SHUT_RDWR, socket
from typing import Any, ClassVar

import sqlalchemy as sa

from airflow_redcap_etl.core.background import (
    cancelled_by,
    in_background,
    interruptibly,
    locked_heartbeat,
)
from airflow_redcap_etl.core.connections import Address, HookedDatabase
from airflow_redcap_etl.core.errors import BusyError, EtlError, TransientError

LOCK_POLL_SECONDS = 0.1
STALL_SECONDS = 45  # of silence, after which the server takes back a client's locks
PING_SECONDS = 5
HANG_UP_SECONDS = 5  # after a statement was cancelled in vain
# Each branch that works side by side needs connections, so only the idle ones are limited.
POOL: dict[str, Any] = {"pool_size": 5, "max_overflow": -1, "pool_use_lifo": True}
FRESH_SECONDS = 1  # a connection that has been idle for less is used without a ping
Renew = Callable[[], bool]  # keeps a named lock alive, and says whether it is still held


def cut_at_first_literal(quoted_sql: str, marks: str = "'") -> str:
    """Cut the SQL that an error quotes at its first string or comment, which may hold a value."""
    return re.sub(rf"(?s)(?:[{marks}]|--|/\*).*", "...", quoted_sql)


def _note_use(driver: Any, record: sa.pool.ConnectionPoolEntry) -> None:
    record.info["last used"] = time.monotonic()


class Connector(ABC):
    script_session_class: ClassVar[str] = f"{__package__}.script_session:ScriptSession"
    engine_options: ClassVar[dict[str, Any]] = {}  # of SQLAlchemy's dialect

    def __init__(self, address: Address, hooked: HookedDatabase | None = None) -> None:
        self.label = str(address)
        self.address = address
        if hooked and address.creates_schema:
            self.address = replace(hooked.address, tls=address.tls).with_own_schema(address.schema)
        elif hooked:
            schema = address.schema or hooked.address.schema
            self.address = replace(hooked.address, tls=address.tls, schema=schema)
        if address.creates_schema and address.schema:
            self.label += f" (schema {address.schema})"
        self.hooked = hooked
        self._thread = threading.local()  # its ``locks`` check the named locks that it holds
        # The driver's connections that blocks hold, each with the time of its first cancellation.
        self._in_use: dict[Any, float | None] = {}
        self.engine = self._with_listeners(self._create_engine())
        sa.event.listen(self.engine, "connect", _note_use)
        sa.event.listen(self.engine, "checkin", _note_use)
        sa.event.listen(self.engine, "checkout", self._require_alive)

    def __str__(self) -> str:
        return self.label

    def _with_listeners(self, engine: sa.Engine) -> sa.Engine:
        def note_database(context: Any) -> None:
            # An error may surface within another database's block, which cannot explain it.
            if context.sqlalchemy_exception:
                context.sqlalchemy_exception.database = self
            elif context.connection and not context.connection.invalidated:
                # A signal has come. SQLAlchemy is about to close the connection, or to reuse it.
                context.is_disconnect |= self._stop(context.connection.connection.driver_connection)

        def before_commit(connection: sa.Connection) -> None:
            try:
                self._before_commit(connection)
            except BaseException:
                connection.invalidate()  # or it would go back to the pool without a rollback
                raise

        def name_schema(*_: object) -> None:
            # SQLAlchemy asks the server only once, when the schema may not yet exist.
            engine.dialect.default_schema_name = self.address.schema or self.address.database

        if self.address.creates_schema:
            sa.event.listen(engine, "connect", name_schema)
        sa.event.listen(engine, "handle_error", note_database)
        sa.event.listen(engine, "commit", before_commit)
        return engine

    def _require_alive(self, driver: Any, record: sa.pool.ConnectionPoolEntry, _: object) -> None:
        """Have the pool replace a connection that has been lost while it was idle."""
        if not self._is_alive(driver, time.monotonic() - record.info["last used"]):
            raise sa.exc.DisconnectionError

    def _is_alive(self, driver: Any, idle_seconds: float) -> bool:
        # If the server has ended the session, the socket is readable. Looking saves a round trip.
        with suppress(Exception):  # not every driver has a socket to show
            poller = select.poll()
            poller.register(self._socket_number(driver), select.POLLIN)
            if idle_seconds < FRESH_SECONDS and not poller.poll(0):
                return True
        try:
            return self.engine.dialect.do_ping(driver)
        except self.engine.dialect.loaded_dbapi.Error:
            return False

    def _before_commit(self, connection: sa.Connection) -> None:
        for require_held in getattr(self._thread, "locks", ()):
            require_held()

    def close(self) -> None:
        for driver in list(self._in_use):  # by the threads of a run that was interrupted
            self.cancel(driver)
        self.engine.dispose()

    @abstractmethod
    def connect(self) -> Any:
        """Open a DB-API connection with the server's own session settings, as users' SQL needs."""

    @abstractmethod
    def _create_engine(self) -> sa.Engine: ...

    @abstractmethod
    def translate_error(self, error: Exception) -> EtlError:
        """Return a driver's error as ours, without the values that its message may quote."""

    @abstractmethod
    def identity(self) -> tuple[Any, ...]:
        """Return a value that is equal for any two spellings of one database."""

    def create(self) -> None:  # noqa: B027
        """Create the file or schema, if it is one that the first load makes."""

    def _create_schema(self, sql: str) -> None:
        try:
            with self.transaction() as connection:
                self.execute(connection, sql)
        except TransientError:
            raise
        except EtlError as error:
            fix = 'Have it created, or set the project\'s schema to "" to use the one that it has.'
            raise EtlError(f"The project's schema cannot be created. {error}", fix) from None

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        try:
            yield
        except sa.exc.DBAPIError as error:
            raise getattr(error, "database", self).translate_error(error.orig or error) from None
        except self.engine.dialect.loaded_dbapi.Error as error:
            raise self.translate_error(error) from None

    @contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        with self._connected(self.engine) as connection:
            yield connection

    @contextmanager
    def _connected(self, engine: sa.Engine) -> Iterator[sa.Connection]:
        """Lend a connection whose statement is cancelled if the block is interrupted."""
        with self.translating_errors(), engine.connect() as connection:
            driver = connection.connection.driver_connection
            self._in_use[driver] = None
            try:
                with cancelled_by(partial(self.cancel, driver)):
                    yield connection
            except BaseException as error:
                if not (connection.invalidated or self._is_own(error)) and self._stop(driver):
                    connection.invalidate()
                raise
            finally:
                self._in_use.pop(driver, None)

    def cancel(self, driver: Any) -> None:
        """Stop a connection's statement from any thread. Hang up on a server that is silent."""
        asked_at = self._in_use.get(driver) or time.monotonic()
        if driver in self._in_use:
            self._in_use[driver] = asked_at
        futures.wait([in_background(self._ask_to_cancel, driver)], HANG_UP_SECONDS)
        if time.monotonic() - asked_at >= HANG_UP_SECONDS:
            # Not every driver has a socket to show, and this one may have been closed.
            with suppress(Exception), socket(fileno=os.dup(self._socket_number(driver))) as line:
                line.shutdown(SHUT_RDWR)

    def _ask_to_cancel(self, driver: Any) -> None:  # noqa: B027
        """Ask the server to stop a connection's statement. This never fails."""

    def _socket_number(self, driver: Any) -> int:
        return int(driver.fileno())

    def _is_mid_statement(self, driver: Any) -> bool:
        """Say whether an exception has left the server at work on this connection's statement."""
        return False

    def _is_own(self, error: BaseException) -> bool:
        """Say whether an error is the driver's, as it came or translated."""
        kinds = (sa.exc.DBAPIError, self.engine.dialect.loaded_dbapi.Error)
        return isinstance(error, kinds) or isinstance(error.__context__, kinds)

    def _stop(self, driver: Any) -> bool:
        if is_busy := self._is_mid_statement(driver):
            self.cancel(driver)
        return is_busy

    @contextmanager
    def transaction(self) -> Iterator[sa.Connection]:
        """Commit the block's work. If we fall silent meanwhile, the server frees our locks."""
        with self.reading() as connection:
            self._begin(connection)
            with self.stall_limit(connection):
                yield connection
                connection.commit()

    @contextmanager
    def session(self) -> Iterator[sa.Connection]:
        """Open a connection with the server's own settings. What is not committed is undone."""
        with self._connected(self._session_engine) as connection:
            yield connection

    @cached_property
    def _session_engine(self) -> sa.Engine:
        return self._with_listeners(self._create_session_engine())

    def _create_session_engine(self) -> sa.Engine:
        return self._unpooled_engine()

    def _unpooled_engine(self, **options: Any) -> sa.Engine:
        options.update(self.engine_options, creator=self.connect, poolclass=sa.NullPool)
        return sa.create_engine(self.engine.url, **options)

    @contextmanager
    def named_lock(self, name: str, wait: float = 3600) -> Iterator[None]:
        """Take turns with every process that locks this name here.

        A holder that is killed frees the lock, and so does one that stalls, except on SQL Server.
        If it wakes, it can commit nothing here within the block.
        """
        deadline = time.monotonic() + wait
        while True:
            with self._lock_attempt(name) as renew:
                if renew:
                    with self._holding(name, renew):
                        yield
                    return
            # No transaction stays open meanwhile, as it would take up a pooler's connection.
            if time.monotonic() >= deadline:
                raise BusyError(f"Another run holds the lock '{name}' in {self}.")
            time.sleep(LOCK_POLL_SECONDS)

    @contextmanager
    def _lock_attempt(self, name: str) -> Iterator[Renew | None]:
        """Hold the lock for the block, or yield None if another has it."""

        def renew() -> bool:
            if not connection.invalidated:
                self.ping(connection)
            return not connection.invalidated

        with self.translating_errors(), self.engine.connect() as connection:
            try:
                with self.stall_limit(connection):
                    is_taken = self._try_lock(connection, name)
                    yield renew if is_taken else None
                    if is_taken:
                        with suppress(sa.exc.SQLAlchemyError):  # a lost connection has freed it
                            self._unlock(connection, name)
            except BaseException:
                connection.invalidate()  # which frees the lock
                raise

    @contextmanager
    def _holding(self, name: str, renew: Renew) -> Iterator[None]:
        """Keep a named lock alive, and have each commit of this thread check that it is held."""

        def require_held() -> None:
            with renewing:
                if not renew():
                    raise TransientError(f"The lock '{name}' in {self} was lost.")

        others = getattr(self._thread, "locks", ())
        with locked_heartbeat(renew, PING_SECONDS) as renewing:
            self._thread.locks = (*others, require_held)
            try:
                yield
            finally:
                self._thread.locks = others

    def _try_lock(self, connection: sa.Connection, name: str) -> bool:
        raise NotImplementedError

    def _unlock(self, connection: sa.Connection, name: str) -> None:
        connection.rollback()

    @contextmanager
    def exclusive(self) -> Iterator[sa.Connection]:
        """Open a transaction that takes turns with all others of its kind in this database."""
        with self.transaction() as connection:
            self._lock(connection)
            yield connection

    @contextmanager
    def stall_limit(self, connection: sa.Connection) -> Iterator[None]:
        """Have the server end this transaction if we fall silent, where it can do so."""
        yield

    def ping(self, connection: sa.Connection) -> None:
        """Show the server that a waiting transaction has not stalled."""
        with suppress(sa.exc.SQLAlchemyError):  # the next statement will report it
            self.execute(connection, "SELECT 1").close()

    def _begin(self, connection: sa.Connection) -> None:
        connection.begin()

    @abstractmethod
    def _lock(self, connection: sa.Connection) -> None: ...

    @contextmanager
    def lock_timeout(self, connection: sa.Connection) -> Iterator[None]:
        """Raise ``in_use`` rather than wait long for a table that someone else holds."""
        yield

    @contextmanager
    def _limiting_waits(
        self,
        connection: sa.Connection,
        *,
        limit: str,
        reset: str,
        is_timeout: Callable[[BaseException | None], bool],
    ) -> Iterator[None]:
        """Implement ``lock_timeout`` where the limit is the session's, and outlasts a rollback."""
        self.execute(connection, limit)
        try:
            yield
        except sa.exc.DBAPIError as error:
            raise self.in_use() if is_timeout(error.orig) else error from None
        finally:
            if not connection.invalidated:
                self.execute(connection, reset)

    def in_use(self) -> BusyError:
        return BusyError(f"The tables in {self} are in use by an open transaction.")

    @contextmanager
    def script_connection(self) -> Iterator[sa.Connection]:
        """Lend a new connection that commits each statement. What a script sets ends with it."""
        with self._connected(self._script_engine) as connection:
            try:
                yield connection
            finally:
                connection.invalidate()  # closing is enough, and a rollback could fail

    @cached_property
    def _script_engine(self) -> sa.Engine:
        return self._with_listeners(self._unpooled_engine(isolation_level="AUTOCOMMIT"))

    def execute(self, connection: sa.Connection, sql: str) -> sa.CursorResult[*tuple[Any, ...]]:
        """Run finished SQL, in which ``%`` and ``:`` are plain characters."""
        return connection.exec_driver_sql(sql, execution_options={"no_parameters": True})

    def ends_statement(self, sql: str, words: list[str]) -> bool:
        """Say whether a semicolon after this text ends it, or belongs to a routine's body."""
        return True

    def run_statement(self, cursor: Any, sql: str) -> None:
        with self.translating_errors():
            interruptibly(partial(cursor.execute, sql))
