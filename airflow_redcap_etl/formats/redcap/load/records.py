"""Two lists of records: those that are loaded, and those that one run reloads or removes."""

from collections.abc import Iterator, Sequence

import polars as pl
import sqlalchemy as sa

from airflow_redcap_etl.core.groups import in_groups
from airflow_redcap_etl.databases.adapter import Adapter
from airflow_redcap_etl.databases.column_types import ExactText
from airflow_redcap_etl.engine.writers.in_place import EVERY_ROW
from airflow_redcap_etl.formats.redcap.load.plan import RecordSelection
from airflow_redcap_etl.formats.redcap.schema import TaskSchema
from airflow_redcap_etl.formats.redcap.schema.model import DATA_SOURCE

GONE = -1  # in place of a batch number
UNDELIVERED = "undelivered"  # in place of a record's fingerprint, and equal to none
_RECORDS_A_WRITE = 50_000
IDS_AT_ONCE = 500

RECORDS = sa.Table(
    "_etl_records",
    sa.MetaData(),
    sa.Column("process", ExactText(250), primary_key=True),
    sa.Column("source", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("record_id", ExactText(), primary_key=True),
    # The record's fingerprint, which is a digest of its events, instances and group.
    sa.Column("shape", ExactText(), nullable=False),
)


def loaded_fingerprints(connection: sa.Connection, process: str, source: int) -> dict[str, str]:
    if not sa.inspect(connection).has_table(RECORDS.name):
        return {}
    query = sa.select(RECORDS.c.record_id, RECORDS.c.shape)
    rows = connection.execute(query.where(RECORDS.c.process == process, RECORDS.c.source == source))
    return {row.record_id: row.shape for row in rows}


class RunRecords:
    """The records of one run, in a staging table of this name."""

    def __init__(self, db: Adapter, process: str, name: str) -> None:
        self._db, self._process = db, process
        self.table = sa.Table(
            name,
            sa.MetaData(),
            sa.Column("source", sa.Integer, primary_key=True, autoincrement=False),
            sa.Column("record_id", ExactText(), primary_key=True),
            sa.Column("fingerprint", ExactText()),
            sa.Column("batch", sa.Integer),
            sa.Column("place", sa.Integer),
            sa.Column("is_due", sa.Integer),
        )

    def create(self, connection: sa.Connection) -> None:
        RECORDS.create(connection, checkfirst=True)
        self.table.create(connection)

    def add(self, connection: sa.Connection, source: int, chosen: RecordSelection) -> None:
        rows = (
            (source, id, chosen.fingerprints.get(id), batch, place, int(id in chosen.due))
            for batch, ids in [*enumerate(chosen.batches), (GONE, chosen.gone)]
            for place, id in enumerate(ids)
        )
        for some in in_groups(rows, _RECORDS_A_WRITE):
            names = self.table.columns.keys()
            frame = pl.DataFrame(some, names, orient="row", infer_schema_length=None)
            self._db.write(connection, self.table.name, frame)

    def batch_ids(self, connection: sa.Connection, source: int, batch: int) -> list[str]:
        column = self.table.c
        query = sa.select(column.record_id).where(column.source == source, column.batch == batch)
        return list(connection.scalars(query.order_by(column.place)))

    def expected_to_differ(self, connection: sa.Connection) -> Iterator[tuple[str, str]]:
        """Yield the data source and id of each record that an incremental load would change."""
        column = self.table.c
        changed = (column.is_due == 1) | (column.batch == GONE)
        rows = connection.execute(sa.select(column.source, column.record_id).where(changed))
        return ((str(source), id) for source, id in rows)

    def postpone(self, connection: sa.Connection, source: int, ids: Sequence[str]) -> None:
        """Leave undelivered records to the next run, though the cutoff will pass their edits."""
        run, loaded = self.table, RECORDS.update().where(RECORDS.c.process == self._process)
        for some in in_groups(ids, IDS_AT_ONCE):
            connection.execute(
                run.delete().where(run.c.source == source, run.c.record_id.in_(some))
            )
            chosen = loaded.where(RECORDS.c.source == source, RECORDS.c.record_id.in_(some))
            connection.execute(chosen.values(shape=UNDELIVERED))

    def fetch_again(self, connection: sa.Connection, source: int, ids: Sequence[str]) -> None:
        """Have the next run reload these records, though this one publishes them."""
        run = self.table
        for some in in_groups(ids, IDS_AT_ONCE):
            chosen = run.c.source == source, run.c.record_id.in_(some)
            connection.execute(run.update().where(*chosen).values(fingerprint=UNDELIVERED))

    def condition(self, table: str, schema: TaskSchema, batch: int | None = None) -> str:
        """Return SQL that picks a live table's rows whose records this run reloads or removes."""
        quote = self._db.quote
        if table in schema.project_rows:  # every run brings all of its rows
            return EVERY_ROW
        column, is_own = schema.id_column, f"{quote(table)}.{DATA_SOURCE} = {schema.number} AND "
        if schema.is_tidy:
            column, is_own = next(p.table.key for p in schema.plans if p.name == table), ""
        record_id = self._db.exact_text(f"{quote(table)}.{quote(column)}")
        return (
            f"{is_own}EXISTS (SELECT 1"
            f" FROM {self.table.name} r WHERE r.source = {schema.number}"
            f" AND r.record_id = {record_id}{'' if batch is None else f' AND r.batch = {batch}'})"
        )

    def publish(self, connection: sa.Connection, replaces_all: bool) -> None:
        """Bring the list of loaded records in line with the rows that were just published."""
        run = self.table.c
        same = sa.exists().where(
            run.source == RECORDS.c.source, run.record_id == RECORDS.c.record_id
        )
        delete = RECORDS.delete().where(RECORDS.c.process == self._process)
        connection.execute(delete if replaces_all else delete.where(same))
        rows = sa.select(sa.literal(self._process), run.source, run.record_id, run.fingerprint)
        connection.execute(
            RECORDS.insert().from_select(list(RECORDS.c), rows.where(run.batch != GONE))
        )
