"""What one database remembers about one process."""

from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple, TypeVar

import msgspec
import sqlalchemy as sa

from airflow_redcap_etl.core.status import Status
from airflow_redcap_etl.databases.adapter import Adapter
from airflow_redcap_etl.state.checkpoints import PERMANENT_SERIES, Checkpoints
from airflow_redcap_etl.state.migrations import FORMAT_VERSION, as_migrated, install, stored_version
from airflow_redcap_etl.state.ownership import Ownership
from airflow_redcap_etl.state.rejects import Rejects
from airflow_redcap_etl.state.runs import Runs
from airflow_redcap_etl.state.tables import CHECKPOINTS, STATE, matching

RUNS_SHOWN = 10
T = TypeVar("T")


class State(NamedTuple):
    cutoff: datetime | None = None
    last_full_load: datetime | None = None
    table_rows: dict[str, int] | None = None  # in each table after the last load
    details: bytes | None = None  # the format's own, as JSON

    def details_as(self, kind: type[T]) -> T | None:
        return msgspec.json.decode(self.details, type=kind) if self.details else None


_READ_STATE = sa.select(*STATE.c[State._fields]).where(matching(STATE, "process"))
_SAVE_STATE = STATE.update().where(matching(STATE, "process"))


class StateStore:
    """Reads and writes state within the caller's transaction, so that it commits with the rows.

    It can also read a database that no run has touched, as checks and dry runs must.
    """

    def __init__(self, db: Adapter, process: str, owner: str = "") -> None:
        self.db, self.process, self._owner = db, process, owner or process
        self._is_current = False

    def version(self, connection: sa.Connection) -> int:
        version = FORMAT_VERSION if self._is_current else stored_version(self.db, connection)
        self._is_current = version == FORMAT_VERSION
        return version

    def is_installed(self) -> bool:
        """Say whether the database has state tables, of this format or an older one."""
        if self._is_current:
            return True
        with self.db.reading() as connection:
            return bool(self.version(connection))

    def install(self) -> None:
        """Create or migrate the state tables, as must be done before anything is written."""
        if not (self.is_installed() and self._is_current):
            install(self.db)
            self._is_current = True

    def as_migrated(self, connection: sa.Connection, table: sa.Table) -> sa.FromClause:
        return as_migrated(table, self.version(connection))

    def runs(self, connection: sa.Connection) -> Runs:
        return Runs(connection, self.process, self.version(connection))

    def checkpoints(self, connection: sa.Connection, series: str) -> Checkpoints:
        return Checkpoints(connection, self.process, series)

    def ownership(self, connection: sa.Connection) -> Ownership:
        return Ownership(self.db, connection, self._owner, bool(self.version(connection)))

    def rejects(
        self, connection: sa.Connection, on_new: Callable[[int], None] = lambda count: None
    ) -> Rejects:
        return Rejects(self.db, connection, self.process, bool(self.version(connection)), on_new)

    def state(self, connection: sa.Connection, process: str = "") -> State:
        """Return this process's state, or that of the one named."""
        if not self.version(connection):
            return State()
        row = connection.execute(_READ_STATE, {"its_process": process or self.process}).first()
        return State(*row or ())

    def save_state(self, connection: sa.Connection, **values: Any) -> None:
        mine = {"its_process": self.process}
        if connection.execute(_READ_STATE, mine).first():
            connection.execute(_SAVE_STATE, mine | values)
        else:
            connection.execute(STATE.insert(), {"process": self.process, **values})

    def reset(self, connection: sa.Connection) -> None:
        """Forget the cutoff, the details and all unfinished work."""
        connection.execute(STATE.delete().where(STATE.c.process == self.process))
        own, series = CHECKPOINTS.c.process == self.process, CHECKPOINTS.c.series
        connection.execute(CHECKPOINTS.delete().where(own, series != PERMANENT_SERIES))

    def others_details(self, connection: sa.Connection, kind: type[T]) -> list[T]:
        """Return the details of the other processes of the same format."""
        others = STATE.c.process != self.process, STATE.c.details.is_not(None)
        found = []
        for details in connection.scalars(sa.select(STATE.c.details).where(*others)):
            with suppress(msgspec.ValidationError):
                found.append(msgspec.json.decode(details, type=kind))
        return found

    def status(self) -> Status:
        if not self.is_installed():
            return Status(destination=str(self.db))
        with self.db.reading() as connection:
            state, runs = self.state(connection), self.runs(connection)
            complete = runs.last_complete()
            ended = complete.finished_at if complete else None
            failed = next((run for run in runs.unfinished() if run.outcome != "running"), None)
            return Status(
                destination=str(self.db),
                location=str(self.db.address),
                schema=self.db.address.schema,
                cutoff=state.cutoff,
                last_full_load=state.last_full_load,
                last_success=ended,
                fresh_as_of=min(ended, complete.new_cutoff) if complete and ended else None,
                failure=runs.records(1, run_number=failed.run_number)[0] if failed else None,
                rows=state.table_rows or {},
                rejects=self.rejects(connection).counts(),
                runs=runs.records(RUNS_SHOWN),
            )
