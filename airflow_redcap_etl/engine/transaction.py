"""What a step can read and change in a destination, within one transaction."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any, Self, TypedDict, TypeVar, Unpack

import msgspec
import sqlalchemy as sa

from airflow_redcap_etl.core.background import locked_heartbeat
from airflow_redcap_etl.core.status import RunRecord
from airflow_redcap_etl.databases import connector
from airflow_redcap_etl.state.checkpoints import PERMANENT_SERIES, Checkpoints
from airflow_redcap_etl.state.migrations import FORMAT_VERSION
from airflow_redcap_etl.state.ownership import Ownership
from airflow_redcap_etl.state.rejects import Rejects
from airflow_redcap_etl.state.store import State, StateStore

COUNTS = "counts "  # begins the name of the checkpoint that holds a step's counts
T = TypeVar("T")


@dataclass(frozen=True)
class StepKey:
    id: str
    batch: int = 0
    repeat: int = 0  # how often the step was run again, by request, after it had succeeded

    def checkpoint(self, name: str) -> str:
        """Return a name for a checkpoint that is this step's own."""
        return f"{self.id} {self.batch} {self.repeat}: {name}"


class Counts(msgspec.Struct):
    """The rows that were written to each table, and the values or rows that were rejected."""

    rows: dict[str, int] = {}
    rejects: int = 0
    repeat: int = 0  # of the step that they belong to
    new_rejects: int = 0  # those that were not on record before

    def add(self, other: "Counts") -> None:
        self.rejects += other.rejects
        self.new_rejects += other.new_rejects
        for table, count in other.rows.items():
            self.rows[table] = self.rows.get(table, 0) + count

    @classmethod
    def total(cls, parts: "Iterable[Counts]") -> Self:
        total = cls()
        for part in parts:
            total.add(part)
        return total


class RunFacts(TypedDict, total=False):
    """What a format can add to the run's record."""

    mode: str
    reason: str | None  # why that mode
    previous_cutoff: datetime | None
    new_cutoff: datetime
    config_hash: str
    dictionary_hash: str
    schema_changes: list[str]
    issues: dict[str, int]


class Snapshot:
    """A connection to a destination, with what the process has stored there."""

    def __init__(self, store: StateStore, connection: sa.Connection, series: str) -> None:
        self.db, self.connection = store.db, connection
        self._store, self._series = store, series

    @property
    def checkpoints(self) -> Checkpoints:
        """Return the checkpoints of this run, which a later run does not see."""
        return self._store.checkpoints(self.connection, self._series)

    def lasting_checkpoints(self, series: str = "") -> Checkpoints:
        """Return checkpoints that outlive a failed run, so that the next one can carry on."""
        return self._store.checkpoints(self.connection, series)

    @property
    def permanent_checkpoints(self) -> Checkpoints:
        """Return checkpoints that outlive even a reset, for what the reset does not undo."""
        return self.lasting_checkpoints(PERMANENT_SERIES)

    @property
    def is_migrated(self) -> bool:
        """Say whether the state tables have the current format. A dry run migrates nothing."""
        return self._store.version(self.connection) == FORMAT_VERSION

    @property
    def ownership(self) -> Ownership:
        return self._store.ownership(self.connection)

    @cached_property
    def rejects(self) -> Rejects:
        return self._store.rejects(self.connection, self._count_new_rejects)

    def _count_new_rejects(self, count: int) -> None:
        """Do nothing, as only a transaction has a run to count them for."""

    def state(self, process: str = "") -> State:
        """Return this process's stored state, or that of the one named."""
        return self._store.state(self.connection, process)

    def runs(self, limit: int) -> list[RunRecord]:
        """Return the process's latest runs, newest first."""
        is_installed = self._store.version(self.connection)
        return self._store.runs(self.connection).records(limit) if is_installed else []

    def as_migrated(self, table: sa.Table) -> sa.FromClause:
        """Return a format's own table for reading, even if a migration has yet to change it."""
        return self._store.as_migrated(self.connection, table)

    def others_details(self, kind: type[T]) -> list[T]:
        return self._store.others_details(self.connection, kind)


class Transaction(Snapshot):
    """A snapshot that can write. It commits only if the run still has its turn."""

    def __init__(
        self,
        store: StateStore,
        connection: sa.Connection,
        series: str,
        run_number: int,
        step: StepKey,
    ) -> None:
        super().__init__(store, connection, series)
        self._run_number, self._step = run_number, step

    def save_details(self, details: Any) -> None:
        """Store what the format must remember for its next run. It outlives releases."""
        self._store.save_state(self.connection, details=details)

    def save_table_rows(self, counts: dict[str, int]) -> None:
        """Store how many rows each of the process's tables now has."""
        self._store.save_state(self.connection, table_rows=counts)

    def describe_run(self, **facts: Unpack[RunFacts]) -> None:
        self._store.runs(self.connection).update(self._run_number, **facts)

    def conceal_record(self, record: str) -> None:
        """Take a record's id out of the audit trail."""
        self._store.runs(self.connection).conceal_record(record)

    def count(self, rows: dict[str, int], rejects: int = 0) -> None:
        """Add what this transaction wrote to the run's totals."""
        self._add_counts(Counts(rows, rejects))

    def _count_new_rejects(self, count: int) -> None:
        if count:
            self._add_counts(Counts(new_rejects=count))

    def _add_counts(self, more: Counts) -> None:
        step, checkpoints = self._step, self.checkpoints
        counts = checkpoints.get(COUNTS + step.id, Counts, step.batch)
        write = checkpoints.add if counts is None else checkpoints.replace
        if counts is None or counts.repeat != step.repeat:
            counts = Counts(repeat=step.repeat)
        counts.add(more)
        write(COUNTS + step.id, counts, step.batch)

    def waiting(self) -> AbstractContextManager[threading.Lock]:
        """Keep the transaction open while the block waits for a source.

        Within the block, the connection may be used only under the lock that this gives.
        """
        return locked_heartbeat(lambda: self.db.ping(self.connection), connector.PING_SECONDS)

    def awaiting(self, items: Iterable[T]) -> Iterator[T]:
        """Yield a source's items, and keep the transaction open while each is waited for."""
        coming = iter(items)
        while True:
            with self.waiting():
                try:
                    item = next(coming)
                except StopIteration:
                    return
            yield item
