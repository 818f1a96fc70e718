"""Leases, by which runs take turns: one for each process, and one for each named lock.

A lease names the run that holds it. Every transaction of that run ends by renewing the lease, and
fails if another run has it by then. So a run that has lost its turn can commit nothing.
"""

import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, Self

import sqlalchemy as sa

from airflow_redcap_etl.core.connections import DagRun, DagRunState
from airflow_redcap_etl.core.run import Run
from airflow_redcap_etl.databases.adapter import Adapter
from airflow_redcap_etl.databases.staging import short_hash
from airflow_redcap_etl.state.tables import LEASES, matching

LEASE_SECONDS = 50
RENEWAL_SECONDS = 5
UNCONFIRMED_SECONDS = 3600  # the longest gap between a run's tasks, if Airflow cannot be asked


class Holder(NamedTuple):
    id: str  # "pid host" of a command, or a digest of the DAG run
    dag_run: DagRun | None

    @classmethod
    def of(cls, run: Run) -> Self:
        if run.dag_run:
            return cls(f"airflow-{short_hash(*run.dag_run)}", run.dag_run)
        return cls(f"{os.getpid()} {socket.gethostname()}", None)


class StoredLease(NamedTuple):
    number: int
    holder: str | None
    expires: float
    dag_run: list[Any] | None
    workers: int | None
    now: float

    def is_held(self, state_of: Callable[[DagRun], DagRunState]) -> bool:
        """Say whether the holder keeps its turn. The fence makes a wrong answer safe."""
        if not self.expires:
            return False
        is_renewed = self.expires > self.now
        if not self.dag_run:
            return is_renewed and not _has_exited(self.holder or "")
        if is_renewed:
            return True
        # Nothing renews a lease between two tasks, so only Airflow knows if the run goes on.
        match state_of(DagRun(*self.dag_run)):
            case "waiting":
                return True
            case "working":  # a task that is starting, or else one that has stalled
                return not self.workers
            case "unknown":
                return not self.workers and self.expires + UNCONFIRMED_SECONDS > self.now
        return False


def _has_exited(holder: str) -> bool:
    """Say whether the holder is a command on this machine that has ended."""
    pid, _, host = holder.partition(" ")
    if host != socket.gethostname():
        return False
    try:
        os.kill(int(pid), 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


class _Statements:
    """The statements on leases, which go by the server's own clock."""

    def __init__(self, epoch_seconds: str) -> None:
        now = sa.literal_column(f"({epoch_seconds})", sa.Double)
        expires, named = now + sa.bindparam("seconds"), matching(LEASES, "process")
        columns = LEASES.c["run_number", "holder", "expires", "dag_run", "workers"]
        self.read = sa.select(*columns, now).where(named)
        self.lock = self.read.with_for_update()
        self.add = LEASES.insert().values(expires=expires)
        self.take = LEASES.update().where(named).values(expires=expires)
        is_held = matching(LEASES, "process", "run_number", "holder") & (LEASES.c.expires > 0)
        self.change = LEASES.update().where(is_held)
        workers = LEASES.c.workers + sa.bindparam("more_workers")
        self.renew = self.change.values(expires=expires, workers=workers)


_statements = cache(_Statements)


def read_lease(
    db: Adapter, connection: sa.Connection, name: str, *, lock: bool = False
) -> StoredLease | None:
    sql = _statements(db.epoch_seconds)
    row = connection.execute(sql.lock if lock else sql.read, {"its_process": name}).first()
    return StoredLease._make([*row[:-1], float(row[-1])]) if row else None


@dataclass(frozen=True)
class Lease:
    db: Adapter
    name: str
    number: int
    holder: Holder

    def is_mine(self, stored: StoredLease | None) -> bool:
        mine = (self.number, self.holder.id)
        return stored is not None and bool(stored.expires) and stored[:2] == mine

    def take(self, connection: sa.Connection, stored: StoredLease | None) -> None:
        """Become the holder, with one worker. The caller has seen that it is free to take."""
        sql = _statements(self.db.epoch_seconds)
        values = {
            "run_number": self.number,
            "holder": self.holder.id,
            "dag_run": self.holder.dag_run,
            "seconds": LEASE_SECONDS,
            "workers": 1,
        }
        if stored is None:
            connection.execute(sql.add, {"process": self.name, **values})
        else:
            connection.execute(sql.take, {"its_process": self.name, **values})

    def renew(self, connection: sa.Connection, workers: int = 0) -> bool:
        """Say whether the lease is still ours. This locks it until the transaction ends."""
        update = _statements(self.db.epoch_seconds).renew
        return self._update(connection, update, seconds=LEASE_SECONDS, more_workers=workers)

    def release(self, connection: sa.Connection) -> None:
        """Free the lease, after which the run's own stray tasks can commit nothing either."""
        self._update(connection, _statements(self.db.epoch_seconds).change, expires=0, workers=0)

    def _update(self, connection: sa.Connection, update: sa.Update, **values: object) -> bool:
        own = {
            "its_process": self.name,
            "its_run_number": self.number,
            "its_holder": self.holder.id,
        }
        return bool(connection.execute(update, own | values).rowcount)
