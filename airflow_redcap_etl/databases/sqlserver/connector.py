"""Connections to SQL Server, their locks, and what the server's errors mean."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import sqlalchemy as sa
from pymssql._mssql import MSSQLException

from airflow_redcap_etl.core.errors import EtlError, TransientError
from airflow_redcap_etl.core.urls import sqlserver_tls
from airflow_redcap_etl.databases.adapter import RowTooWideError
from airflow_redcap_etl.databases.connector import POOL, Connector
from airflow_redcap_etl.databases.sqlserver.login import log_in
from airflow_redcap_etl.databases.staging import OWN_PREFIX, short_hash

LOCK_WAIT_MILLISECONDS = 1000  # new readers queue behind a statement that waits
# Error numbers, from sys.messages and, from 20000, FreeTDS.
TOO_WIDE = {511, 1701, 1702}
LOCK_WAIT = 1222
BAD_LOGIN = {916, 4060, 18452, 18456, 18486, 18487, 18488}
TRANSIENT = {1204, 1205, LOCK_WAIT, 3960, 6005, 40197, 40501, 40613, 49918}
CONNECTION_LOST = {20002, 20003, 20004, 20006, 20009, 20012, 20013, 20017, 20047}
CLOSED = "Not connected to any MS SQL server|Connection is closed"  # these have no number
# Their messages quote only names and keywords. Any other may quote a value.
WITHOUT_VALUES = {156, 207, 208, 209, 213, 229, 230, 262, 515, 547, 2714, 2760, 2812, 3701}
WITHOUT_VALUES |= {3726, 3729, 4104, 4121, 8115, 9002} | BAD_LOGIN | TRANSIENT | CONNECTION_LOST


def number_and_text(error: BaseException | None) -> tuple[int, str]:
    if isinstance(cause := error and error.__cause__, MSSQLException):
        error = cause  # a failed commit or rollback has its number only there
    given: tuple[Any, ...] = error.args if error else ()
    given = given[0] if given and isinstance(given[0], tuple) else given
    if len(given) < 2 or not isinstance(number := given[0], int):
        return 0, ""
    text = given[1].decode(errors="replace") if isinstance(given[1], bytes) else str(given[1])
    own_words = re.split(r"DB-Lib error message \d+, severity \d+:\n", text)
    return number, next(filter(None, own_words), "").strip().partition("\n")[0]


def _lock_rows(_: sa.Connection, statement: Any, *rest: Any) -> tuple[Any, ...]:
    """Turn FOR UPDATE into a lock hint. T-SQL lacks it, and SQLAlchemy silently drops it."""
    if isinstance(statement, sa.Select) and statement._for_update_arg is not None:
        for table in statement.get_final_froms():
            statement = statement.with_hint(table, "WITH (UPDLOCK, ROWLOCK)")
    return statement, *rest[:2]


class SqlServerConnector(Connector):
    def connect(self) -> Any:
        return log_in(self.address, self.hooked)

    def _create_engine(self) -> sa.Engine:
        def connect() -> Any:
            connection = self.connect()
            # Whatever the server's defaults: count rows, and let no error pass as a warning.
            connection.cursor().execute("SET NOCOUNT OFF; SET XACT_ABORT ON")
            return connection

        engine = sa.create_engine("mssql+pymssql://", creator=connect, **POOL)
        sa.event.listen(engine, "before_execute", _lock_rows, retval=True)
        return engine

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        with super().translating_errors():
            try:
                yield
            except MSSQLException as error:  # bulk copy raises the driver's inner errors
                raise self.translate_error(error) from None

    def translate_error(self, error: Exception) -> EtlError:
        number, message = number_and_text(error)
        if number in TOO_WIDE:
            return RowTooWideError("A row is too wide for SQL Server.")
        if not number and re.search(CLOSED, str(error)):
            return TransientError(f"{self}: the connection was lost.")
        if not number:
            return EtlError(f"{self}: the driver raised {type(error).__name__}.")
        if number not in WITHOUT_VALUES:  # keep the words before the first quote or number
            message = re.split(r"['\"(=\d]", message)[0] if number < 50000 else "RAISERROR"
        text = f"{self}: {message.strip(' .:')} (error {number})."
        if number in BAD_LOGIN:
            return EtlError(text, "Check the user, password and database name.")
        if number in CONNECTION_LOST:  # FreeTDS words a refused certificate no differently
            is_secure = sqlserver_tls(self.address).get("encryption") in ("require", "strict")
            tls = ", and offers TLS with a certificate that is trusted" if is_secure else ""
            return TransientError(text, f"Check that the server can be reached{tls}.")
        return TransientError(text) if number in TRANSIENT else EtlError(text)

    def identity(self) -> tuple[Any, ...]:
        with self.reading() as connection:
            sql = "SELECT @@SERVERNAME, DB_NAME(), SCHEMA_NAME()"
            return tuple(self.execute(connection, sql).one())

    def _take(self, connection: sa.Connection, name: str, milliseconds: int) -> bool:
        """Take an application lock, which ends with the transaction."""
        sql = (
            f"DECLARE @taken INT; EXEC @taken = sp_getapplock @Resource = '{name}',"
            f" @LockMode = 'Exclusive', @LockOwner = 'Transaction', @LockTimeout = {milliseconds};"
            " SELECT @taken"
        )
        return bool(self.execute(connection, sql).scalar_one() >= 0)

    def _lock(self, connection: sa.Connection) -> None:
        if not self._take(connection, OWN_PREFIX, 3_600_000):
            raise TransientError(f"Another load has been publishing to {self} for an hour.")

    def _try_lock(self, connection: sa.Connection, name: str) -> bool:
        return self._take(connection, OWN_PREFIX + short_hash(name), 0)

    @contextmanager
    def lock_timeout(self, connection: sa.Connection) -> Iterator[None]:
        with self._limiting_waits(
            connection,
            limit=f"SET LOCK_TIMEOUT {LOCK_WAIT_MILLISECONDS}",
            reset="SET LOCK_TIMEOUT -1",
            is_timeout=lambda error: number_and_text(error)[0] == LOCK_WAIT,
        ):
            yield

    def run_statement(self, cursor: Any, sql: str) -> None:
        with self.translating_errors():
            cursor.execute(sql)
            while cursor.nextset():  # a later statement's error comes with its result
                pass

    def ends_statement(self, sql: str, words: list[str]) -> bool:
        pairs = list(pairwise([*words, ""]))
        not_blocks = ("TRAN", "TRANSACTION", "DISTRIBUTED")
        opened = sum(a == "CASE" or (a == "BEGIN" and b not in not_blocks) for a, b in pairs)
        return words.count("END") >= opened
