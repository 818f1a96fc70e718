"""Users' scripts on MySQL, where DDL commits, and some tables cannot be rolled back."""

import re
from collections.abc import Sequence

import sqlalchemy as sa

from airflow_redcap_etl.databases import connector
from airflow_redcap_etl.databases.adapter import Adapter
from airflow_redcap_etl.databases.effects import TABLE_LOCKS, Effect
from airflow_redcap_etl.databases.script_session import ScriptSession, Unit

_COMMITS_FIRST = (
    r"(CREATE|DROP) (?!(OR REPLACE )?TEMPORARY |PREPARE )"
    r"|(ALTER|RENAME|TRUNCATE|GRANT|REVOKE|LOCK|ANALYZE|OPTIMIZE|REPAIR|CHECK|FLUSH) "
)
_CHANGES_ROWS = r"(INSERT|REPLACE|UPDATE|DELETE|LOAD|WITH) "
_WITHIN_TRANSACTION = rf"{_CHANGES_ROWS}|(SELECT|DO|SET|CREATE|DROP) "
_AUTOCOMMIT = re.compile(r"SET (?:.* )?(?:@@)?AUTOCOMMIT :?= (\S+)")
# After these, our own statements might be refused or misread.
_ALTERS_SESSION = (
    r"(SET|START) (.* )?(@@)?"
    r"(ROLE|NAMES|CHARSET|CHARACTER\w*|READ ONLY|\w+_READ_ONLY|SQL_SELECT_LIMIT|TIMESTAMP) "
)
_WITHOUT_ROLLBACK = sa.text(
    "SELECT UPPER(table_name) FROM information_schema.tables"
    " WHERE UPPER(table_name) IN :names AND engine <> 'InnoDB'"
    " AND table_schema NOT IN ('information_schema', 'performance_schema', 'mysql', 'sys')"
).bindparams(sa.bindparam("names", expanding=True))


class MySqlScriptSession(ScriptSession):
    keeps_pieces_whole = False
    # A body that this user may not see is taken to write.
    routines_query = (
        "SELECT routine_name, COALESCE(routine_definition, 'CALL') FROM information_schema.routines"
        " WHERE routine_schema <> 'sys'"
    )

    def __init__(self, db: Adapter, connection: sa.Connection) -> None:
        super().__init__(db, connection)
        self._lacks_rollback: dict[str, bool] = {}  # for each word that may name a table
        self._commits_by_hand: set[int] = set()  # the statements that run with autocommit off
        self._is_altered = self._holds_table_locks = False
        # Shorter than a lease, so that a stalled run wakes to a session that has ended.
        self.execute(f"SET wait_timeout = {connector.STALL_SECONDS}")

    def units(self, statements: Sequence[Effect]) -> list[Unit]:
        is_off = False
        for index, statement in enumerate(statements):
            if switch := _AUTOCOMMIT.match(statement.code):
                is_off = switch[1] in ("0", "OFF", "FALSE")
            elif is_off:
                self._commits_by_hand.add(index)
        return super().units(statements)

    def _opens(self, statements: Sequence[Effect], index: int) -> bool:
        statement = statements[index]
        is_implied = index in self._commits_by_hand and not statement.control
        is_implied &= not self._commits_first(statement)
        return is_implied or super()._opens(statements, index)

    def _commits_first(self, statement: Effect) -> bool:
        switch = _AUTOCOMMIT.match(statement.code)
        turns_on = bool(switch and switch[1] not in ("0", "OFF", "FALSE"))
        is_unlock = TABLE_LOCKS in statement.drops
        return turns_on or is_unlock or statement.control == "begin" or _is_ddl(statement)

    def run(self, statement: Effect) -> None:
        super().run(statement)
        self._is_altered |= statement.matches(_ALTERS_SESSION)
        if TABLE_LOCKS in statement.defines | statement.drops or statement.control == "begin":
            self._holds_table_locks = TABLE_LOCKS in statement.defines
        if statement.is_lasting and not statement.matches(_CHANGES_ROWS):
            self._lacks_rollback.clear()

    def can_roll_back(self, unit: Unit) -> bool:
        self._look_up_engines({name for s in unit.statements for name in _targets(s)})
        body = (statement for statement in unit.statements if not statement.control)
        # Opening a transaction would free the script's table locks.
        return not self._holds_table_locks and all(map(self.is_deferred, body))

    def _look_up_engines(self, names: set[str]) -> None:
        if new := names - self._lacks_rollback.keys():
            with self.db.translating_errors():
                found = set(self.connection.scalars(_WITHOUT_ROLLBACK, {"names": sorted(new)}))
            self._lacks_rollback |= {name: name in found for name in new}

    def is_atomic(self, statement: Effect) -> bool:
        is_plain = _is_ddl(statement) or statement.matches(_WITHIN_TRANSACTION)
        return is_plain and not any(map(self._lacks_rollback.get, _targets(statement)))

    def is_deferred(self, statement: Effect) -> bool:
        is_undone = not statement.is_lasting or self.is_atomic(statement)
        return is_undone and not statement.control and not self._commits_first(statement)

    def for_state_tables(self) -> sa.Connection | None:
        if self._is_altered:
            return None
        own = self.connection.dialect.default_schema_name  # as it was before any USE
        return self.connection.execution_options(schema_translate_map={None: own})


def _is_ddl(statement: Effect) -> bool:
    return statement.matches(_COMMITS_FIRST)


def _targets(statement: Effect) -> list[str]:
    """Return the words among which are the names of the tables that a statement changes."""
    if not (statement.is_lasting and statement.matches(_CHANGES_ROWS)):
        return []
    end = " (?:VALUES?|SELECT|SET) " if statement.matches("INSERT |REPLACE ") else " (?:SET|WHERE) "
    return re.findall(r"\w+", re.split(end, statement.code, maxsplit=1)[0])
