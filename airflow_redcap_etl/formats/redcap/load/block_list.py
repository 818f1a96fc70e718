"""The records that were forgotten, which no load may bring back. It holds no readable id."""

import hmac
import secrets
from collections.abc import Iterable

import sqlalchemy as sa

from airflow_redcap_etl.core.run import utc_now
from airflow_redcap_etl.databases.column_types import ExactText, Json, Moment
from airflow_redcap_etl.formats.redcap.load.stored import TaskProject, may_be_same_project

FORGOTTEN = sa.Table(
    "_etl_forgotten",
    sa.MetaData(),
    sa.Column("process", ExactText(250), primary_key=True),
    sa.Column("digest", ExactText(64), primary_key=True),  # of the record's id, with the salt
    sa.Column("salt", ExactText(32), nullable=False),
    sa.Column("project", Json, nullable=False),
    sa.Column("forgotten_at", Moment, nullable=False),
)


def _digest(salt: str, record: str) -> str:
    return hmac.digest(salt.encode(), record.encode(), "sha256").hex()


class BlockList:
    """The blocked records of the project that a task reads, within the caller's transaction."""

    def __init__(self, connection: sa.Connection, process: str, project: TaskProject) -> None:
        self._connection, self._process, self._project = connection, process, project
        self._is_own = FORGOTTEN.c.process == process
        exists = sa.inspect(connection).has_table(FORGOTTEN.name)
        rows = connection.execute(FORGOTTEN.select().where(self._is_own)) if exists else ()
        self._salts: dict[str, str] = {}  # by digest
        for row in rows:
            if may_be_same_project(TaskProject(**row.project), project):
                self._salts[row.digest] = row.salt

    def blocked(self, records: Iterable[str]) -> set[str]:
        """Return those among these records that are on the list."""
        salts = set(self._salts.values())
        if not salts:
            return set()
        return {r for r in records if any(_digest(salt, r) in self._salts for salt in salts)}

    def add(self, record: str) -> None:
        """Put a record on the list, whose table must exist."""
        if not self.blocked([record]):
            # A project's entries share a salt, so that a load works out one digest per record.
            salt = next(iter(self._salts.values()), None) or secrets.token_hex(16)
            entry = {"digest": _digest(salt, record), "salt": salt, "project": self._project}
            insert = FORGOTTEN.insert().values(process=self._process, forgotten_at=utc_now())
            self._connection.execute(insert.values(entry))

    def remove(self, record: str) -> bool:
        """Take a record off the list, and say whether it was there."""
        found = [each for each, salt in self._salts.items() if _digest(salt, record) == each]
        if found:
            chosen = FORGOTTEN.c.digest.in_(found)
            self._connection.execute(FORGOTTEN.delete().where(self._is_own, chosen))
        return bool(found)
