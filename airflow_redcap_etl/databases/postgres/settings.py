"""The settings that our connections need, kept from other clients behind a pooler.

In transaction mode, PgBouncer hands one server session to many clients in turn, with whatever
each has set. So there nothing is set for the session, and every transaction sets all for itself.
"""

from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import psycopg
import sqlalchemy as sa
from psycopg.pq import TransactionStatus
from psycopg.sql import Identifier

from airflow_redcap_etl.databases import connector

OWN_ROLE = "SET LOCAL SESSION AUTHORIZATION DEFAULT; SET LOCAL role TO DEFAULT"
# This is the last thing in a transaction that has run users' SQL.
CLEAR_SESSION = (
    "SET CONSTRAINTS ALL IMMEDIATE; CLOSE ALL; RESET SESSION AUTHORIZATION; RESET ROLE;"
    " DISCARD TEMP; RESET ALL"
)
FOR_OWN_SQL = {
    "standard_conforming_strings": "on",
    "idle_in_transaction_session_timeout": "0",
    "default_transaction_isolation": "'read committed'",
    # So that the server frees the locks of a worker that vanished within a minute.
    "tcp_keepalives_idle": "20",
    "tcp_keepalives_interval": "10",
    "tcp_keepalives_count": "3",
}
# PgBouncer itself keeps the excepted ones apart for each client.
_LEFT_BY_OTHERS = """
  FROM pg_catalog.pg_settings WHERE source = 'session' AND name NOT LIKE 'transaction%'
   AND name NOT IN ('application_name', 'client_encoding', 'DateStyle', 'TimeZone')"""
_UNDO_OTHERS = f"SELECT pg_catalog.set_config(name, reset_val, true) {_LEFT_BY_OTHERS}"
_PROBE = """
SELECT pg_catalog.pg_backend_pid(), reset_val = 'off' AND NOT pg_catalog.pg_is_in_recovery()
  FROM pg_catalog.pg_settings WHERE name = 'default_transaction_read_only'"""

_pooled: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
_openings: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
_with_users_sql: WeakSet[Any] = WeakSet()


def _assignments(values: dict[str, str], scope: str) -> str:
    return "; ".join(f"SET {scope} {name} TO {value}" for name, value in values.items())


def essential(schema: str, scope: str) -> str:
    """Return the settings of every connection, for the SESSION or for one transaction (LOCAL)."""
    # psycopg reads a time with a zone in no other style. The order of day and month stays.
    values = {"client_encoding": "'UTF8'", "DateStyle": "ISO"}
    if schema or scope == "LOCAL":
        values["search_path"] = Identifier(schema).as_string() if schema else "DEFAULT"
    return _assignments(values, scope)


def stall_limit() -> str:
    return f"SET LOCAL idle_in_transaction_session_timeout = '{connector.STALL_SECONDS}s'"


def pooled_settings(connection: psycopg.Connection[Any]) -> str | None:
    """Return what each transaction must begin with, or None if there is no pooler."""
    return _pooled.get(connection)


def apply(connection: psycopg.Connection[Any], schema: str, *, for_own_sql: bool) -> None:
    """Give a new connection its settings. The caller commits."""
    [(server_pid, is_writable)] = connection.execute(_PROBE).fetchall()
    if server_pid == connection.info.backend_pid:  # a pooler makes up the one that it reports
        own = _assignments(FOR_OWN_SQL, "SESSION") if for_own_sql else ""
        connection.execute(f"{essential(schema, 'SESSION')}; {own}")
        return
    connection.execute("SET client_encoding = 'UTF8'")  # which every pooler keeps for its client
    connection.commit()
    own = _assignments(FOR_OWN_SQL, "LOCAL") if for_own_sql else ""
    _pooled[connection] = f"{OWN_ROLE}; {_UNDO_OTHERS}; {essential(schema, 'LOCAL')}; {own}"
    mode = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED" + ", READ WRITE" * is_writable
    _openings[connection] = f"{mode}; {_pooled[connection]}"
    connection.cursor_factory = _PooledCursor
    connection.server_cursor_factory = _PooledServerCursor


def note_users_sql(connection: psycopg.Connection[Any]) -> None:
    if connection in _pooled and not connection.autocommit:
        _with_users_sql.add(connection)


def clear_after_users_sql(connection: Any) -> None:
    """Undo what users' SQL has set for the session, just before its transaction commits."""
    if connection in _with_users_sql:
        _with_users_sql.discard(connection)
        connection.execute(CLEAR_SESSION)


def is_usual(db: connector.Connector, connection: sa.Connection) -> bool:
    """Say whether a statement outside a transaction would find the right schema and role."""
    sql = (
        f"SELECT pg_catalog.current_schema(), current_user = session_user"
        f" AND NOT EXISTS (SELECT {_LEFT_BY_OTHERS} AND name = 'search_path')"
    )
    schema, is_untouched = db.execute(connection, sql).one()
    return bool(is_untouched) and db.address.schema in ("", schema)


def _open_transaction(connection: psycopg.Connection[Any]) -> None:
    if not connection.autocommit and connection.info.transaction_status == TransactionStatus.IDLE:
        psycopg.Cursor(connection).execute(_openings[connection].encode()).close()


class _PooledCursor(psycopg.Cursor[Any]):
    """Begins each transaction with our settings, even one that SQLAlchemy never sees."""

    def execute(self, *args: Any, **kwargs: Any) -> Any:
        _open_transaction(self.connection)
        return super().execute(*args, **kwargs)

    def executemany(self, *args: Any, **kwargs: Any) -> None:
        _open_transaction(self.connection)
        super().executemany(*args, **kwargs)

    def copy(self, *args: Any, **kwargs: Any) -> Any:
        _open_transaction(self.connection)
        return super().copy(*args, **kwargs)


class _PooledServerCursor(psycopg.ServerCursor[Any]):
    def execute(self, *args: Any, **kwargs: Any) -> Any:
        _open_transaction(self.connection)
        return super().execute(*args, **kwargs)
