"""A database that a run writes to, as one of its steps sees it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import sqlalchemy as sa

from airflow_redcap_etl.core.run import Run
from airflow_redcap_etl.databases.adapter import Adapter
from airflow_redcap_etl.engine.run_leases import RunLeases
from airflow_redcap_etl.engine.transaction import Counts, Snapshot, StepKey, Transaction
from airflow_redcap_etl.state.store import State, StateStore

T = TypeVar("T")


class Destination:
    """A database with the process's state. Without leases, as in a dry run, it is read-only."""

    def __init__(
        self, store: StateStore, run: Run, leases: RunLeases | None, step: StepKey
    ) -> None:
        self.run, self.step = run, step
        self._store, self._leases = store, leases

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Destination) and other._store is self._store

    def __hash__(self) -> int:
        return hash(self._store)

    @property
    def db(self) -> Adapter:
        return self._store.db

    @property
    def is_dry(self) -> bool:
        return self._leases is None

    @property
    def load_id(self) -> tuple[str, int, str]:
        """Return the process, the run's number and a unique text, which name its staging."""
        if not self._leases:
            return self._store.process, 0, ""
        entry = self._leases.held_in(self._store)
        return self._store.process, entry.lease.number, entry.record.series

    def state(self) -> State:
        with self.reading() as snapshot:
            return snapshot.state()

    @contextmanager
    def reading(self, *, session: bool = False) -> Iterator[Snapshot]:
        """Open a snapshot. With ``session`` it has a new connection, as users' queries need."""
        series = self.load_id[2]
        with self.db.session() if session else self.db.reading() as connection:
            yield Snapshot(self._store, connection, series)

    def checkpoints(self, name: str, kind: type[T]) -> dict[int, T]:
        """Return the run's checkpoints of this name by their numbers. A dry run has none."""
        if self.is_dry:
            return {}
        with self.reading() as snapshot:
            return snapshot.checkpoints.all(name, kind)

    def checkpoint(self, name: str, kind: type[T], number: int = 0) -> T | None:
        if self.is_dry:
            return None
        with self.reading() as snapshot:
            return snapshot.checkpoints.get(name, kind, number)

    @contextmanager
    def transaction(self, *, exclusive: bool = False) -> Iterator[Transaction]:
        """Open a transaction. An exclusive one takes turns with all others of its kind here."""
        self._require_leases().held_in(self._store)
        opened = self.db.exclusive() if exclusive else self.db.transaction()
        with opened as connection, self.fenced(connection) as transaction:
            yield transaction

    @contextmanager
    def session_transaction(self) -> Iterator[Transaction]:
        """Open a transaction for users' SQL, on a new connection with the server's own settings."""
        leases = self._require_leases()
        leases.held_in(self._store)
        with self.db.session() as connection, self.db.stall_limit(connection):
            # A transaction that has begun by reading cannot wait to become the writer.
            if self.db.capabilities.has_one_writer:
                leases.fence(self._store, connection)
            with self.fenced(connection) as transaction:
                yield transaction
            connection.commit()

    @contextmanager
    def fenced(self, connection: sa.Connection) -> Iterator[Transaction]:
        """Make an open transaction the run's. Its opener commits it straight after this block."""
        _, number, series = self.load_id
        yield Transaction(self._store, connection, series, number, self.step)
        self.require_turn(connection)

    def require_turn(self, connection: sa.Connection) -> None:
        """Fail unless the run still has its turn, as before a statement that commits itself."""
        self.run.require_active()
        self._require_leases().fence(self._store, connection)

    def commit_once(
        self,
        name: str,
        kind: type[T],
        work: Callable[[Transaction], T],
        number: int = 0,
        *,
        exclusive: bool = False,
    ) -> T | None:
        """Commit work with a checkpoint that holds its result, unless the run has done so before.

        The result is that of the time the work was done. A dry run does no work and gets None.
        """
        if self.is_dry:
            return None
        with self.transaction(exclusive=exclusive) as transaction:
            if (result := transaction.checkpoints.get(name, kind, number)) is None:
                result = work(transaction)
                transaction.checkpoints.add(name, result, number)
        return result

    def count_dry(self, rows: dict[str, int], rejects: int = 0) -> None:
        """Add to the totals of what a dry run would have written."""
        dry_counts(self.run).add(Counts(rows, rejects))

    def _require_leases(self) -> RunLeases:
        assert self._leases, "A dry run must not write."
        return self._leases


def dry_counts(run: Run) -> Counts:
    return run.resources.once("counts of a dry run", Counts)
