"""Users' scripts on PostgreSQL, directly or through a pooler such as PgBouncer.

A pooler may give each transaction another server session, which other clients use too. So there
every statement runs in a transaction that first repeats the script's settings, and clears them
before it commits. A temporary table and the statements that use it share one transaction.
"""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.databases import connector
from airflow_redcap_etl.databases.adapter import Adapter
from airflow_redcap_etl.databases.effects import HIDDEN_SETTING, Effect
from airflow_redcap_etl.databases.postgres import settings
from airflow_redcap_etl.databases.script_session import ScriptSession, StatementError, Unit

# The states of "cannot run inside a transaction block" and "invalid transaction termination".
OUTSIDE_TRANSACTIONS = ("25001", "2D000")
CONNECT_DIRECTLY = "Connect to the server directly for this script."
_OUTLIVES_TRANSACTION = r"(PREPARE|LISTEN|LOAD) |DECLARE .* WITH HOLD |.* PG_(TRY_)?ADVISORY_LOCK"
_NO_TRANSACTION = r"VACUUM |(CREATE|DROP|REINDEX) (\w+ ){1,2}CONCURRENTLY "


class PostgresScriptSession(ScriptSession):
    keeps_pieces_whole = False
    undoes_settings = True
    # A volatile function in C, or one whose body is stored parsed, is taken to write.
    routines_query = """
        SELECT p.proname, CASE WHEN l.lanname IN ('sql', 'plpgsql') AND p.prosrc <> ''
                               THEN p.prosrc WHEN p.provolatile = 'v' THEN 'CALL' ELSE '' END
          FROM pg_catalog.pg_proc p JOIN pg_catalog.pg_language l ON l.oid = p.prolang
         WHERE p.oid >= 16384"""

    def __init__(self, db: Adapter, connection: sa.Connection) -> None:
        super().__init__(db, connection)
        driver: Any = connection.connection.driver_connection
        self._pooled = settings.pooled_settings(driver)
        self._settings: list[str] = []  # the script's own, which a pooler would lose
        self._uncommitted: list[str] = []
        self._needs: list[int] = []
        if not self._pooled and driver.info.server_version >= 140000:
            # Shorter than a lease, so that a stalled run wakes to a session that has ended.
            self.execute(f"SET idle_session_timeout = '{connector.STALL_SECONDS}s'")

    def units(self, statements: Sequence[Effect]) -> list[Unit]:
        self._needs, has_settings = _first_needed(statements), False
        for statement in statements if self._pooled else ():
            if statement.matches(_OUTLIVES_TRANSACTION) or HIDDEN_SETTING in statement.defines:
                cause = "Through a connection pooler, this would stay in other clients' sessions."
                raise StatementError(statement, cause, CONNECT_DIRECTLY)
            if statement.matches(_NO_TRANSACTION):
                self._require_usual_session(statement, has_settings)
            has_settings |= statement.is_setting
        units = super().units(statements)
        for unit in units if self._pooled else ():
            for index in range(unit.start, unit.end):
                if self._needs[index] < unit.start:
                    raise StatementError(
                        statements[index],
                        "A connection pooler keeps no temporary table or generated id from one"
                        " transaction to the next.",
                        "Make and use it in one transaction, or connect to the server directly.",
                    )
        return units

    def _require_usual_session(self, statement: Effect, has_settings: bool) -> None:
        """Refuse a statement that needs settings, which a pooler keeps only in a transaction."""
        if has_settings or not settings.is_usual(self.db, self.connection):
            raise StatementError(
                statement,
                "This statement cannot run in a transaction, so through a connection pooler it"
                " would get neither the schema nor the settings that it needs.",
                CONNECT_DIRECTLY,
            )

    def _depends_on(self, statements: Sequence[Effect], index: int) -> int:
        # The server runs the statements of one piece in one transaction.
        first = index - statements[index].shares_piece
        return min(first, self._needs[index]) if self._pooled else first

    def run(self, statement: Effect) -> None:
        super().run(statement)
        if self._pooled and statement.is_setting:
            self._uncommitted.append(statement.sql)

    def run_alone(self, statement: Effect) -> None:
        if self._pooled:
            self._require_usual_session(statement, bool(self._settings))
        super().run_alone(statement)

    def needs_transaction(self, unit: Unit) -> bool:
        return bool(self._pooled)

    def can_roll_back(self, unit: Unit) -> bool:
        return True

    def refused_transaction(self, error: EtlError) -> bool:
        return getattr(error.__context__, "sqlstate", None) in OUTSIDE_TRANSACTIONS

    def is_atomic(self, statement: Effect) -> bool:
        return not statement.matches("CALL |DO ")

    def begin(self, opening: Sequence[Effect]) -> None:
        super().begin(opening)
        self._uncommitted = []
        self.execute("\n;".join([settings.stall_limit(), self._pooled or "", *self._settings]))

    def end(self, closing: Effect | None) -> None:
        if self._pooled and not (closing and closing.control == "rollback"):
            self.execute(settings.CLEAR_SESSION)
            self._settings += self._uncommitted
        super().end(closing)

    def for_state_tables(self) -> sa.Connection | None:
        # Deferred triggers must fire while the script's role and path still hold.
        self.execute("SET CONSTRAINTS ALL IMMEDIATE")
        # An older snapshot could not renew the lease, which the heartbeat has changed since.
        sql = (
            "SELECT pg_catalog.current_setting('transaction_isolation') = 'read committed'"
            " AND pg_catalog.current_setting('transaction_read_only') = 'off'"
        )
        if not self.db.execute(self.connection, sql).scalar():
            return None
        self.execute(f"{settings.OWN_ROLE}; {settings.essential(self.db.address.schema, 'LOCAL')}")
        return self.connection


def _first_needed(statements: Sequence[Effect]) -> list[int]:
    """Return, for each statement, the first one that left something in the session for it."""
    makers: dict[str, int] = {}
    needs = []
    for index, statement in enumerate(statements):
        needs.append(min((makers[name] for name in statement.uses & makers.keys()), default=index))
        makers = {name: place for name, place in makers.items() if name not in statement.drops}
        makers |= dict.fromkeys(statement.defines, index)
    return needs
