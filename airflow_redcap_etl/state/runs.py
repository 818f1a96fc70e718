"""The record of a process's runs, which is its audit trail."""

from collections.abc import Collection
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Any, Self

import msgspec
import sqlalchemy as sa

from airflow_redcap_etl.core.run import RunOptions, Window, utc_now
from airflow_redcap_etl.core.status import Outcome, RunRecord, Scope
from airflow_redcap_etl.state.migrations import as_migrated
from airflow_redcap_etl.state.tables import RUNS, matching

_OVERTAKEN = "The run was killed, stalled or stopped, and a later one has taken its turn."
_RENAMED = {"triggered_by": "trigger", "table_rows": "rows"}
_BEFORE_ALL_RUNS = datetime(2000, 1, 1, tzinfo=UTC)  # a huge age must still give a date
_NUMBERED = matching(RUNS, "process", "run_number")
_UPDATE = RUNS.update().where(_NUMBERED)


class Selection(msgspec.Struct, frozen=True, omit_defaults=True):
    """The options that say what a run covers. A resumed run keeps them."""

    full: bool = False
    start: datetime | None = None
    end: datetime | None = None
    records: tuple[str, ...] = ()
    only: tuple[str, ...] = ()
    rebuild: str | None = None

    @classmethod
    def of(cls, options: RunOptions) -> Self:
        return cls(*(getattr(options, name) for name in cls.__struct_fields__))

    def applied_to(self, options: RunOptions) -> RunOptions:
        return replace(options, **msgspec.structs.asdict(self))


class StoredRun(msgspec.Struct, frozen=True, kw_only=True):
    """What the engine needs in order to carry on with a run."""

    run_number: int
    run_id: str
    outcome: Outcome
    scope: Scope
    series: str = ""
    options: Selection = Selection()
    mode: str | None = None
    started_at: datetime
    finished_at: datetime | None = None
    previous_cutoff: datetime | None = None
    new_cutoff: datetime
    table_rows: dict[str, int] = {}
    rejects: int = 0
    step_errors: dict[str, str] = {}

    @property
    def window(self) -> Window:
        return Window(self.previous_cutoff, self.new_cutoff)


def _as_record(row: dict[str, Any]) -> RunRecord:
    return msgspec.convert({_RENAMED.get(name, name): v for name, v in row.items()}, RunRecord)


@cache
def _newest_first(version: int) -> sa.Select[*tuple[Any, ...]]:
    table = as_migrated(RUNS, version)
    query = sa.select(table).where(matching(table, "process"))
    return query.order_by(table.c.run_number.desc())


class Runs:
    def __init__(self, connection: sa.Connection, process: str, version: int) -> None:
        self._connection, self._process, self._version = connection, process, version
        self._columns = _newest_first(version).selected_columns

    def _rows(
        self, *where: sa.ColumnElement[bool], limit: int | None = None, **equal: object
    ) -> list[dict[str, Any]]:
        """Return the matching runs, newest first, without their empty columns."""
        query = _newest_first(self._version).where(*where).filter_by(**equal).limit(limit)
        rows = self._connection.execute(query, {"its_process": self._process})
        return [{str(k): v for k, v in row.items() if v is not None} for row in rows.mappings()]

    def latest(self, **equal: object) -> StoredRun | None:
        """Return the latest run, of those that have these values."""
        rows = self._rows(limit=1, **equal)
        return msgspec.convert(rows[0], StoredRun) if rows else None

    def find(self, run_id: str) -> StoredRun | None:
        return self.latest(run_id=run_id)

    def last_complete(self, **equal: object) -> StoredRun | None:
        return self.latest(outcome="success", scope="complete", **equal)

    def unfinished(self) -> list[StoredRun]:
        """Return the runs that no later one has made up for, complete ones first, then by age.

        A partial run makes up for those that asked the same. A complete one makes up for all before
        it, except that an incremental one does not read again what a partial run has asked for.
        """
        column, complete = self._columns, self.last_complete()
        since = column.run_number > (complete.run_number if complete else 0)
        if complete and complete.mode == "incremental":
            full = self.last_complete(mode="full")
            is_later = column.run_number > (full or complete).run_number
            since |= is_later & (column.scope == "partial")
        latest: dict[Selection | None, StoredRun] = {}
        for run in msgspec.convert(self._rows(since), list[StoredRun]):
            if run.scope != "skipped":
                latest.setdefault(run.options if run.scope == "partial" else None, run)
        left = [run for run in latest.values() if run.outcome != "success"]
        return sorted(left, key=lambda run: run.scope != "complete")

    def records(self, limit: int, **equal: object) -> list[RunRecord]:
        """Return the latest runs that have these values, as users see them."""
        return list(map(_as_record, self._rows(limit=limit, **equal)))

    def expired(self, age: timedelta) -> dict[int, RunRecord]:
        """Return the runs beyond this age by their numbers, oldest first.

        Those that a status or a later run depends on never expire.
        """
        column = self._columns
        needed = [self.latest(), self.last_complete(), self.last_complete(mode="full")]
        kept = [run.run_number for run in (*needed, *self.unfinished()) if run]
        now = utc_now()
        is_old = column.started_at < now - min(age, now - _BEFORE_ALL_RUNS)
        rows = self._rows(is_old, column.run_number.not_in(kept))
        return {row["run_number"]: _as_record(row) for row in reversed(rows)}

    def remove(self, numbers: Collection[int]) -> None:
        mine = RUNS.c.process == self._process
        self._connection.execute(RUNS.delete().where(mine, RUNS.c.run_number.in_(numbers)))

    def add(self, **values: Any) -> None:
        """Record a new run. An earlier one that seems to be running has lost its turn."""
        cause = sa.func.coalesce(RUNS.c.error, _OVERTAKEN)
        running = RUNS.update().where(RUNS.c.process == self._process, RUNS.c.outcome == "running")
        self._connection.execute(running.values(outcome="superseded", error=cause))
        self._connection.execute(RUNS.insert(), {"process": self._process, **values})

    def update(self, number: int, **values: Any) -> None:
        self._connection.execute(_UPDATE, self._numbered(number) | values)

    def conceal_record(self, record: str) -> None:
        """Take a record's id out of the runs that were asked to load it."""
        for row in self._rows(scope="partial"):
            if record in (names := row.get("options", {}).get("records", ())):
                kept = ["(forgotten)" if name == record else name for name in names]
                self.update(row["run_number"], options=row["options"] | {"records": kept})

    def set_error(self, number: int, step: str, cause: str | None) -> None:
        """Record why a step failed or, without a cause, that it has since succeeded."""
        query = sa.select(RUNS.c.step_errors).where(_NUMBERED).with_for_update()
        errors = {**(self._connection.scalar(query, self._numbered(number)) or {}), step: cause}
        errors = {step: cause for step, cause in errors.items() if cause}
        text = "\n".join(dict.fromkeys(errors.values()))
        self.update(number, step_errors=errors or None, error=text or None)

    def _numbered(self, number: int) -> dict[str, Any]:
        return {"its_process": self._process, "its_run_number": number}
