"""What replacing and merging share: rows are staged out of sight, and then published once."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, TypeVar

import sqlalchemy as sa

from airflow_redcap_etl.core.errors import BusyError, EtlError, TransientError
from airflow_redcap_etl.core.run import Message
from airflow_redcap_etl.databases.retry import retry_on_lock
from airflow_redcap_etl.databases.schema import TableName, TableSchema
from airflow_redcap_etl.databases.staging import Layout, open_staging
from airflow_redcap_etl.engine.destination import Destination
from airflow_redcap_etl.engine.recovery import drop_spent
from airflow_redcap_etl.engine.transaction import Snapshot, Transaction
from airflow_redcap_etl.engine.writers.live import LiveTables, Target

if TYPE_CHECKING:
    import polars as pl

T = TypeVar("T")
Frames = Iterable[tuple[TableSchema, "pl.DataFrame"]]
Define = Callable[[sa.Connection, TableName], object]  # creates a table under the name given
SharedRows = Callable[[LiveTables], Frames]  # gives each shared table with all its new rows


class StagedWriter(ABC):
    """Creates staging tables, writes rows to them and publishes them. ``load`` does all three.

    Writers of one run that have the same ``name`` share their staging, so that tasks can take over
    from each other.
    """

    def __init__(self, destination: Destination, target: Target, name: str = "load") -> None:
        self.destination, self.db, self.target = destination, destination.db, target
        self.name, self._published = name, f"published {name}"  # the checkpoint of publishing
        process, number, series = destination.load_id
        layout = self._staged_layout()
        self.staging = open_staging(self.db, process, number, f"{series} {name}", layout)

    def _staged_layout(self) -> Layout:
        return self.target.layout

    @abstractmethod
    def _apply(self, transaction: Transaction, shared_rows: SharedRows) -> None:
        """Move the staged rows into the live tables."""

    def live(self, snapshot: Snapshot) -> LiveTables:
        return LiveTables(snapshot, self.target)

    def check(self, snapshot: Snapshot) -> LiveTables:
        """Refuse what could not be published. Call it early, as well, to spare a useless load."""
        live = self.live(snapshot)
        live.refuse_obstacles(self.destination.run.options.adopt)
        return live

    def create(self, transaction: Transaction, define: Define | None = None) -> None:
        """Create the staging tables, empty. ``define`` is for a table that has its own DDL."""
        self.staging.discard(transaction.connection)
        if define is None:
            self.staging.create(transaction.connection)
            return
        for table in self.target.layout.tables:
            define(transaction.connection, self.staging.table(table.local_name))

    def write(self, transaction: Transaction, frames: Frames, part: str = "all") -> int:
        """Stage rows. Return how many cells were changed so as to stay text in a spreadsheet."""
        return self.staging.write(transaction.connection, frames, part)

    def published(self, kind: type[T]) -> T | None:
        """Return the result of publishing, if this run has published."""
        return self.destination.checkpoint(self._published, kind)

    def publish(
        self,
        kind: type[T],
        then: Callable[[Transaction], T],
        shared_rows: SharedRows = lambda live: (),
    ) -> T:
        """Make the rows visible all at once, and commit the work of ``then`` with them."""

        def work(transaction: Transaction) -> T:
            self._apply(transaction, shared_rows)
            transaction.ownership.take(table.name for table in self.target.layout.tables)
            return then(transaction)

        def say_waiting() -> None:
            text = f"Waiting for readers of the tables in {self.db}."
            self.destination.run.log(Message(text, explains_wait=True))

        def commit() -> T | None:
            return self.destination.commit_once(self._published, kind, work, exclusive=True)

        try:
            result = retry_on_lock(say_waiting)(commit)
        except BusyError as error:
            raise TransientError(
                str(error), "End that transaction and resume the run, whose rows are kept."
            ) from None
        assert result is not None
        return result

    @contextmanager
    def staged(self, define: Define | None = None) -> Iterator[None]:
        """Keep the staging tables for the length of the block."""
        with self.destination.reading() as snapshot:
            self.check(snapshot)
        drop_spent(self.staging, keep_own=True)
        try:
            with self.destination.transaction() as transaction:
                self.create(transaction, define)
            yield
        finally:  # what cannot be dropped now is dropped by the next run
            db = self.db
            with suppress(EtlError), db.transaction() as connection, db.lock_timeout(connection):
                self.staging.discard(connection)

    def load(self, frames: Frames) -> dict[str, int]:
        """Stage and publish these rows, once, and return how many each table got."""
        rows = dict.fromkeys((table.local_name for table in self.target.layout.tables), 0)

        def counted() -> Iterator[tuple[TableSchema, "pl.DataFrame"]]:
            for table, frame in frames:
                rows[table.local_name] += frame.height
                yield table, frame

        def count(transaction: Transaction) -> dict[str, int]:
            transaction.count(rows)
            return rows

        if self.destination.is_dry:
            for _ in counted():
                pass
            self.destination.count_dry(rows)
            return rows
        if (done := self.published(dict[str, int])) is not None:
            return done
        with self.staged():
            with self.destination.transaction() as transaction:
                for each in transaction.awaiting(counted()):
                    self.write(transaction, [each])
                self.staging.add_keys(transaction.connection)
            return self.publish(dict[str, int], count)
