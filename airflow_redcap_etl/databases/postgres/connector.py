"""Connections to PostgreSQL, their settings and locks, and what the server's errors mean."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import pairwise
from typing import Any

import psycopg
import sqlalchemy as sa
from psycopg.sql import Identifier

from airflow_redcap_etl.core.errors import EtlError, TransientError
from airflow_redcap_etl.databases import connector
from airflow_redcap_etl.databases.adapter import RowTooWideError
from airflow_redcap_etl.databases.connector import Connector, cut_at_first_literal
from airflow_redcap_etl.databases.postgres import settings
from airflow_redcap_etl.databases.staging import OWN_PREFIX, short_hash

# Under the default deadlock_timeout of 1 s, so that we give way before a reader is cancelled.
LOCK_TIMEOUT = "500ms"
# SQLSTATE classes, from the manual's appendix of error codes.
TRANSIENT_CLASSES = ("08", "40", "53", "55P03", "57")
CLASSES_WITHOUT_VALUES = ("08", "0A", "23", "25", "28", "2B", "3", "4", "5")
SYNTAX_ERROR = "42601"


class PostgresConnector(Connector):
    script_session_class = f"{__package__}.script_session:PostgresScriptSession"
    engine_options = {"use_native_hstore": False}  # noqa: RUF012 (it costs a query)

    def connect(self, *, for_own_sql: bool = False) -> Any:
        address = self.address
        connection = self.hooked.connect() if self.hooked else psycopg.connect(**self._arguments())
        connection.prepare_threshold = None  # tables change under us, and poolers dislike it
        if address.tls.required and not connection.pgconn.ssl_in_use:
            connection.close()
            raise EtlError(f"{self} is not using TLS.", "Set sslmode in the connection.")
        settings.apply(connection, address.schema, for_own_sql=for_own_sql)
        must_exist = address.schema and not address.creates_schema
        if must_exist and connection.execute("SELECT current_schema()").fetchall() == [(None,)]:
            connection.close()
            raise EtlError(
                f"{self} has no schema '{address.schema}' that this user may use.",
                "Create it and grant USAGE, or name another.",
            )
        connection.commit()
        return connection

    def create(self) -> None:
        if self.address.creates_schema:
            with self.reading() as connection:  # IF NOT EXISTS alone would need the right to create
                is_there = self.execute(connection, "SELECT current_schema()").scalar()
            if not is_there:
                name = Identifier(self.address.schema).as_string()
                self._create_schema(f"CREATE SCHEMA IF NOT EXISTS {name}")

    def _arguments(self) -> dict[str, Any]:
        address, tls = self.address, self.address.tls
        given = {
            "host": address.host,
            "port": address.port,
            "user": address.user,
            "password": address.password,
            "dbname": address.database,
        }
        arguments = {"connect_timeout": 20, "application_name": "redcap-etl", "keepalives_idle": 60}
        arguments |= {key: value for key, value in given.items() if value} | dict(address.options)
        if tls.verify:
            arguments |= {"sslmode": "verify-full", "sslrootcert": str(tls.ca_file or "system")}
        elif tls.required and not str(arguments.get("sslmode")).startswith("verify"):
            arguments["sslmode"] = "require"
        return arguments

    def _create_engine(self) -> sa.Engine:
        connect = partial(self.connect, for_own_sql=True)
        url = "postgresql+psycopg://"
        return sa.create_engine(url, creator=connect, **self.engine_options, **connector.POOL)

    def _before_commit(self, connection: sa.Connection) -> None:
        super()._before_commit(connection)
        if not connection.invalidated:
            settings.clear_after_users_sql(connection.connection.driver_connection)

    def run_statement(self, cursor: Any, sql: str) -> None:
        settings.note_users_sql(cursor.connection)
        super().run_statement(cursor, sql)

    def _ask_to_cancel(self, driver: Any) -> None:
        with suppress(psycopg.Error):
            driver.cancel_safe(timeout=connector.HANG_UP_SECONDS)

    def _is_mid_statement(self, driver: Any) -> bool:
        return bool(driver.info.transaction_status == psycopg.pq.TransactionStatus.ACTIVE)

    def translate_error(self, error: Exception) -> EtlError:
        assert isinstance(error, psycopg.Error)
        if not (state := error.sqlstate):
            return self._translate_connection_error(error)
        if state == "54011" or "row is too big" in (error.diag.message_primary or ""):
            return RowTooWideError("A row is too wide for PostgreSQL.")
        is_users_own = error.diag.source_function == "exec_stmt_raise"  # under any code it likes
        if state.startswith(CLASSES_WITHOUT_VALUES) and not is_users_own:
            message = error.diag.message_primary or ""
            message = cut_at_first_literal(message, "'$") if state == SYNTAX_ERROR else message
            text = f"{self}: {message} (SQLSTATE {state})."
        else:
            text = f"{self}: {type(error).__name__} (SQLSTATE {state}); the server's log has more."
        return TransientError(text) if state.startswith(TRANSIENT_CLASSES) else EtlError(text)

    def _translate_connection_error(self, error: psycopg.Error) -> EtlError:
        if unknown := re.match(r'invalid connection option "(\w+)"', str(error)):
            return EtlError(f"{self}: the driver has no option '{unknown[1]}'.", "Remove it.")
        if not isinstance(error, psycopg.OperationalError):
            return EtlError(f"{self}: the driver raised {type(error).__name__}.")
        text = f"{self}: {str(error).splitlines()[0].rstrip('.')}."
        if re.search("certificate|does not support SSL", text):
            return EtlError(text, "Check db_ssl, db_ssl_verify and ca_cert_file.")
        if re.search("authentication failed|no password|does not exist|pg_hba", text):
            return EtlError(text, "Check the user, password and database name.")
        return TransientError(text, "Check that the server is running and can be reached.")

    def identity(self) -> tuple[Any, ...]:
        with self.reading() as connection:
            sql = "SELECT pg_postmaster_start_time(), current_database(), current_schema()"
            return tuple(self.execute(connection, sql).one())

    def _lock(self, connection: sa.Connection) -> None:
        key = f"hashtext('{OWN_PREFIX}' || current_schema())"
        self.execute(connection, f"SELECT pg_advisory_xact_lock({key})")

    @contextmanager
    def stall_limit(self, connection: sa.Connection) -> Iterator[None]:
        self.execute(connection, settings.stall_limit())
        yield

    def _try_lock(self, connection: sa.Connection, name: str) -> bool:
        key = int(short_hash(name), 16)  # a transaction's lock, which survives a pooler
        return bool(self.execute(connection, f"SELECT pg_try_advisory_xact_lock({key})").scalar())

    def ends_statement(self, sql: str, words: list[str]) -> bool:
        if words.count("(") > words.count(")") and "RULE" in words[:4]:
            return False
        atomic = list(pairwise(words)).count(("BEGIN", "ATOMIC"))
        return not atomic or words.count("END") >= atomic + words.count("CASE")

    @contextmanager
    def lock_timeout(
        self, connection: sa.Connection, limit: str = "lock_timeout"
    ) -> Iterator[None]:
        self.execute(connection, f"SET LOCAL {limit} = '{LOCK_TIMEOUT}'")
        try:
            yield
        except sa.exc.OperationalError as error:
            timeouts = psycopg.errors.QueryCanceled | psycopg.errors.LockNotAvailable
            raise self.in_use() if isinstance(error.orig, timeouts) else error from None
        self.execute(connection, f"SET LOCAL {limit} TO DEFAULT")
