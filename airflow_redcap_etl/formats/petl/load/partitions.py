"""Keeps the other sites' rows when a partitioned table's columns change.

Those rows lack the new columns' values, so each site's next load must be a full one. Sites may be
separate processes, so a table in the target lists those that have had theirs.
"""

import sqlalchemy as sa

from airflow_redcap_etl.core.errors import EtlError, TransientError
from airflow_redcap_etl.databases.column_types import ExactText
from airflow_redcap_etl.databases.reflection import count_where
from airflow_redcap_etl.databases.schema import TableName, TableSchema
from airflow_redcap_etl.engine.destination import Destination
from airflow_redcap_etl.engine.transaction import Snapshot, Transaction

RELOADED = sa.Table(
    "_etl_partitions",
    sa.MetaData(),
    sa.Column("table_name", ExactText(200), primary_key=True),
    sa.Column("reloaded", ExactText(200), primary_key=True),  # a partition's value
)
_CHANGED = "(columns changed)"  # lists the table itself, before any partition is reloaded


def needs_full_load(snapshot: Snapshot, table: TableName, value: str) -> bool:
    if not snapshot.db.has_table(snapshot.connection, RELOADED.name):
        return False
    of_table = RELOADED.c.table_name == snapshot.ownership.key(table)
    listed = set(snapshot.connection.scalars(sa.select(RELOADED.c.reloaded).where(of_table)))
    return bool(listed) and value not in listed


def note_full_load(transaction: Transaction, table: TableName, value: str) -> None:
    if needs_full_load(transaction, table, value):
        row = {"table_name": transaction.ownership.key(table), "reloaded": value}
        transaction.connection.execute(RELOADED.insert().values(row))


def keep_other_partitions(
    destination: Destination, live: TableSchema, staged: TableSchema, column: str, value: str
) -> int:
    """Copy their rows to the staging table, in the columns that remain. Return how many."""
    db, key = destination.db, live.field(column)
    quoted = db.quote(key.name if key else column)
    others = f"{quoted} IS NULL OR {quoted} <> {db.literal(value)}" if key else "1 = 1"
    kept = [field for field in staged.fields if live.field(field.name) and not field.is_computed]
    with destination.transaction(exclusive=True) as transaction:
        RELOADED.create(transaction.connection, checkfirst=True)
    with destination.transaction() as transaction:
        connection, listed_as = transaction.connection, transaction.ownership.key(live.name)
        if not (count := count_where(db, connection, live.name, others)):
            return 0
        try:
            if not key:
                raise EtlError(f"It has no column '{column}' to tell them apart.")
            with db.translating_errors():
                db.access.copy_rows(connection, live.name, staged.name, kept, others)
        except TransientError:
            raise
        except EtlError as error:
            raise EtlError(
                f"The columns of '{live.name}' have changed, and its other partitions' rows cannot"
                f" be kept. {error} Nothing was changed.",
                "Alter the table to match its schema file, or drop it and load every partition.",
            ) from None
        connection.execute(RELOADED.delete().where(RELOADED.c.table_name == listed_as))
        connection.execute(RELOADED.insert().values(table_name=listed_as, reloaded=_CHANGED))
    return count
