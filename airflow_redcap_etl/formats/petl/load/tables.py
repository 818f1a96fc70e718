"""Stages a job's table, and then puts it in the place of the live one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.databases.adapter import Adapter
from airflow_redcap_etl.databases.reflection import describe
from airflow_redcap_etl.databases.schema import TableName, TableSchema
from airflow_redcap_etl.databases.staging import Layout
from airflow_redcap_etl.engine.destination import Destination
from airflow_redcap_etl.engine.transaction import Transaction
from airflow_redcap_etl.engine.writers import ReplaceWriter
from airflow_redcap_etl.engine.writers.live import Target
from airflow_redcap_etl.engine.writers.staged import Define


def look_up(db: Adapter, name: TableName) -> TableSchema | None:
    with db.reading() as connection:
        return describe(db, connection, name)


def have_same_columns(table: TableSchema | None, other: TableSchema) -> bool:
    """Compare names and full types. Their order is of no account, as rows are moved by name."""

    def columns(table: TableSchema) -> set[tuple[str, str]]:
        return {(field.name.lower(), field.native.lower()) for field in table.fields}

    return table is not None and columns(table) == columns(other)


def table_lock(db: Adapter, name: TableName) -> AbstractContextManager[None]:
    return db.named_lock(f"table {str(name).lower().removeprefix('dbo.')}")


def require_own(destination: Destination, name: TableName) -> None:
    """Refuse to touch a table that another format loads."""
    with destination.reading() as snapshot:
        if not destination.run.options.adopt and describe(snapshot.db, snapshot.connection, name):
            snapshot.ownership.require([name])


class StagedTable:
    """A job's staging table. It is given a ``staged_name`` if users' SQL refers to it."""

    def __init__(
        self, destination: Destination, name: TableName, purpose: str, staged_name: str = ""
    ) -> None:
        db, known = destination.db, {name.name: staged_name} if staged_name else {}
        if (most := db.capabilities.limits.name_bytes) and len(staged_name.encode()) > most:
            cause = f"The name '{staged_name}' is too long for {db.title}."
            raise EtlError(cause, "Give the table a shorter name.")
        if staged_name:
            require_own(destination, name._replace(name=staged_name))
        layout = Layout((TableSchema(name),), staged_names=known)
        self._name = name
        self.writer = ReplaceWriter(
            destination, Target(layout=layout), destination.step.checkpoint(purpose)
        )

    @contextmanager
    def created(self, define: Define) -> Iterator[TableSchema]:
        """Yield the staging table, which is empty at first and gone after the block."""
        with self.writer.staged(define):
            table = look_up(self.writer.db, self.writer.staging.table(self._name.name))
            assert table
            yield table

    def publish(
        self, following: Sequence[str], then: Callable[[Transaction], object] = lambda _: None
    ) -> None:
        """Replace the live table, and run the statements that follow its definition."""

        def finish(transaction: Transaction) -> bool:
            for sql in () if self.writer.was_refilled else following:  # a refill keeps its indexes
                transaction.db.execute(transaction.connection, sql)
            then(transaction)
            return True

        self.writer.publish(bool, finish)
