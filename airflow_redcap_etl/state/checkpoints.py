"""Checkpoints: notes of work that is done, committed in the transaction that does it."""

from collections.abc import Collection
from typing import Any, TypeVar

import msgspec
import sqlalchemy as sa

from airflow_redcap_etl.core.errors import EtlError, TransientError
from airflow_redcap_etl.databases.staging import short_hash
from airflow_redcap_etl.state.tables import CHECKPOINTS, matching

RUN_SERIES = "run "  # begins the name of a series that ends with its run
PERMANENT_SERIES = "permanent"  # which even a reset of the state keeps
_LONGEST_NAME = 250
T = TypeVar("T")

_IN_SERIES = matching(CHECKPOINTS, "process", "series")
_NAMED = matching(CHECKPOINTS, "process", "series", "name")
_ONE = matching(CHECKPOINTS, "process", "series", "name", "number")
_GET = sa.select(CHECKPOINTS.c.content).where(_ONE)
_LOCK = _GET.with_for_update()
_ADD = CHECKPOINTS.insert()
_REPLACE = CHECKPOINTS.update().where(_ONE)


def _stored(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 12] + short_hash(name)


def _decoded(content: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(content, type=kind)
    except msgspec.ValidationError:
        raise EtlError("This run was begun by another release.", "Start a new run.") from None


class Checkpoints:
    """One series of a process's checkpoints. Each has a name, and a number for its batch."""

    def __init__(self, connection: sa.Connection, process: str, series: str) -> None:
        self._connection, self._key = connection, {"process": process, "series": series}

    def _where(self, **more: object) -> dict[str, object]:
        return {f"its_{column}": value for column, value in (self._key | more).items()}

    def get(self, name: str, kind: type[T], number: int = 0, *, lock: bool = False) -> T | None:
        where = self._where(name=_stored(name), number=number)
        content = self._connection.scalar(_LOCK if lock else _GET, where)
        return None if content is None else _decoded(content, kind)

    def all(self, name: str, kind: type[T]) -> dict[int, T]:
        """Return the checkpoints of this name by their numbers."""
        query = sa.select(CHECKPOINTS.c.number, CHECKPOINTS.c.content).where(_NAMED)
        rows = self._connection.execute(query, self._where(name=_stored(name)))
        return {n: _decoded(content, kind) for n, content in rows}

    def under(self, prefix: str, kind: type[T]) -> dict[tuple[str, int], T]:
        """Return those whose names have this prefix, by the rest of the name and the number."""
        starts = CHECKPOINTS.c.name.startswith(prefix, autoescape=True)
        query = sa.select(*CHECKPOINTS.c["name", "number", "content"]).where(_IN_SERIES, starts)
        rows = self._connection.execute(query, self._where())
        return {(name[len(prefix) :], n): _decoded(content, kind) for name, n, content in rows}

    def add(self, name: str, content: Any, number: int = 0) -> None:
        """Note work as done. If another worker has done it meanwhile, this transaction fails."""
        row = {**self._key, "name": _stored(name), "number": number, "content": content}
        try:
            self._connection.execute(_ADD, row)
        except sa.exc.IntegrityError:
            raise TransientError("Another worker of this run has just done this work.") from None

    def put(self, name: str, content: Any, number: int = 0) -> None:
        """Add a checkpoint, or replace it."""
        # An update of a missing row would lock a gap in MySQL, and deadlock with a sibling.
        if self._connection.scalar(_GET, self._where(name=_stored(name), number=number)) is None:
            self.add(name, content, number)
        else:
            self.replace(name, content, number)

    def replace(self, name: str, content: Any, number: int = 0) -> None:
        """Change a checkpoint that is known to exist."""
        where = self._where(name=_stored(name), number=number)
        self._connection.execute(_REPLACE, {**where, "content": content})

    def forget(self, *names: str) -> None:
        """Remove the checkpoints of these names or, if none is given, the whole series."""
        named = [CHECKPOINTS.c.name.in_(map(_stored, names))] if names else []
        self._connection.execute(CHECKPOINTS.delete().where(_IN_SERIES, *named), self._where())


def forget_runs(
    connection: sa.Connection, process: str, keep: Collection[str], kept_prefix: str = ""
) -> None:
    """Remove the checkpoints of the process's runs, except those of these series or so named."""
    series = CHECKPOINTS.c.series
    ended = series.startswith(RUN_SERIES) & series.not_in(keep)
    if kept_prefix:
        ended &= ~CHECKPOINTS.c.name.startswith(kept_prefix, autoescape=True)
    connection.execute(CHECKPOINTS.delete().where(CHECKPOINTS.c.process == process, ended))
