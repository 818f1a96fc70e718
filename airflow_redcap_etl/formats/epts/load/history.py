"""Records what became of each source row, for remapping parents and for verification."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product

import polars as pl
import sqlalchemy as sa

from airflow_redcap_etl.databases.adapter import Adapter
from airflow_redcap_etl.databases.column_types import ExactText
from airflow_redcap_etl.databases.rows import fetch
from airflow_redcap_etl.databases.schema import TableName
from airflow_redcap_etl.engine.context import RunContext
from airflow_redcap_etl.engine.transaction import Transaction
from airflow_redcap_etl.formats.epts.job import EptsJob, Pass
from airflow_redcap_etl.formats.epts.load.attempt import Attempt
from airflow_redcap_etl.formats.epts.load.outcomes import INSERTED, KEPT, REJECTED, UPDATED
from airflow_redcap_etl.formats.epts.load.rejects import RejectedRows, is_partial
from airflow_redcap_etl.formats.epts.plan import keys
from airflow_redcap_etl.formats.epts.plan.keys import ID, OCCURRENCE, OUTCOME, TARGET
from airflow_redcap_etl.formats.epts.plan.lookup import KEYS_AT_ONCE, sql_list
from airflow_redcap_etl.formats.epts.plan.routes import TableRoute

HISTORY = "_etl_history"
TEMPORARY_HISTORY = TableName("_etl_placed")  # kept only until the process has finished
ENTRY = pl.Schema({ID: pl.String, OCCURRENCE: pl.Int64, TARGET: pl.String, OUTCOME: pl.String})
_ENTRY_SQL = "source_key, occurrence, destination_key, outcome"
ENTRIES_AT_ONCE = 25_000
IS_PLACED = f"AND outcome IN ('{INSERTED}', '{UPDATED}', '{KEPT}')"
DENSE = 4  # a span of up to this many times the rows wanted is read whole


def _table(name: TableName) -> sa.Table:
    def number(name: str, type_: type[sa.Integer] = sa.BigInteger) -> sa.Column[int]:
        return sa.Column(name, type_, primary_key=True, autoincrement=False)

    return sa.Table(
        name.name,
        sa.MetaData(schema=name.schema or None),
        number("route"),  # stands for the process, the item and its destination
        number("slot"),  # the source's key if it is a number, or else a digest of it
        number("occurrence", sa.Integer),
        sa.Column("attempt", sa.BigInteger, nullable=False),
        sa.Column("origin", ExactText(), nullable=False),
        sa.Column("source_table", ExactText(), nullable=False),
        sa.Column("source_key", ExactText(1000), nullable=False),
        sa.Column("destination_table", ExactText(), nullable=False),
        sa.Column("destination_key", ExactText(1000)),
        sa.Column("outcome", ExactText(8), nullable=False),
    )


def slots(ids: pl.Series) -> pl.Series:
    numbers = ids.cast(pl.Int64, strict=False)
    others = (~numbers.cast(pl.String).eq_missing(ids)).arg_true()
    return (
        numbers.scatter(others, [keys.digest(id) for id in ids[others]]) if len(others) else numbers
    )


def at_slots(ids: pl.Series, slack: int = 1, column: str = "slot") -> Iterator[str]:
    """Yield conditions that select these keys' slots. With slack they may select others too."""
    numbers = slots(ids).unique()
    if numbers.is_empty():
        return
    low, high = numbers.sort()[[0, -1]]
    if high - low < len(numbers) * slack:
        yield f"{column} BETWEEN {low} AND {high}"
    else:
        for some in numbers.to_frame().iter_slices(KEYS_AT_ONCE):
            yield f"{column} IN ({sql_list(some.to_series())})"


def delete_at(
    db: Adapter, connection: sa.Connection, rows: str, ids: pl.Series, column: str = "slot"
) -> None:
    """Delete these keys' entries. ``rows`` is the SQL for a table and a condition on it."""
    for at in at_slots(ids, column=column):
        db.execute(connection, f"DELETE FROM {rows} AND {at}")


def _pages(read: Callable[[str], pl.DataFrame], rows: str) -> Iterator[pl.DataFrame]:
    """Yield the entries by falling slot, with all those of one source row in the same page."""
    below = ""
    while (entries := read(f"{rows} {below} ORDER BY slot DESC LIMIT {ENTRIES_AT_ONCE}")).height:
        last = slots(entries[ID].tail(1)).item()
        if entries.height < ENTRIES_AT_ONCE:
            yield entries
            return
        others = entries.filter(pl.col(ID) != entries[ID][-1])
        yield pl.concat([others, read(f"{rows} AND slot = {last}")])
        below = f"AND slot < {last}"


def in_stage_schema(job: EptsJob, db: Adapter, table: str) -> TableName:
    return TableName(table, job.stage_schema if db.capabilities.has_schemas else "")


def create_stage_schema(connection: sa.Connection, table: TableName) -> None:
    if table.schema and not sa.inspect(connection).has_schema(table.schema):
        connection.execute(sa.schema.CreateSchema(table.schema, if_not_exists=True))


def forget_temporary_history(transaction: Transaction, token: int) -> None:
    if transaction.db.access.fields(transaction.connection, TEMPORARY_HISTORY):
        table = _table(TEMPORARY_HISTORY)
        transaction.connection.execute(table.delete().where(table.c.attempt == token))


class History:
    def __init__(self, context: RunContext[EptsJob], pass_: Pass) -> None:
        self.job, self.db, attempt = context.job, context.home.db, Attempt(context)
        self.token, self.series = attempt.token, attempt.series
        self.name = in_stage_schema(self.job, self.db, HISTORY)
        if pass_.operation.do_not_write_operation_history:
            self.name = TEMPORARY_HISTORY
        self.sql_name = self.db.quote(self.name)
        self.rejects = RejectedRows()

    def create(self, connection: sa.Connection) -> None:
        if self.db.access.fields(connection, self.name):
            return
        create_stage_schema(connection, self.name)
        connection.execute(sa.schema.CreateTable(_table(self.name), if_not_exists=True))

    def _number(self, route: TableRoute) -> int:
        return self._stored_number(route.number, self.series)

    def _stored_number(self, number: int, series: str) -> int:
        """Return a number of this destination's own, as several may share the stage schema."""
        return keys.digest(number, series, self.db.address.database)

    def placed(
        self, connection: sa.Connection, route: TableRoute, series: Sequence[str], also: str = ""
    ) -> Iterator[pl.DataFrame]:
        """Yield the entries of the rows that any attempt in these series has placed."""
        for number, each in product(route.numbers, series):
            rows = f"{self.sql_name} WHERE route = {self._stored_number(number, each)}"
            yield from _pages(partial(self._read, connection), f"{rows} {IS_PLACED} {also}")

    def were_placed(
        self, connection: sa.Connection, route: TableRoute, ids: pl.Series
    ) -> pl.Series:
        """Return which of these rows an earlier attempt has placed."""
        found = self._read_at(connection, f"{self._earlier(route)} {IS_PLACED}", ids)
        return ids.is_in(found[ID].implode())

    def targets(self, route: TableRoute, ids: pl.Series) -> pl.Series:
        """Return the key that each of these rows was last given in the destination, or NULL."""
        numbers = dict.fromkeys(self._stored_number(route.number, s) for s in (self.series, ""))
        with self.db.reading() as connection:
            series = (f"{self.sql_name} WHERE route = {n} {IS_PLACED}" for n in numbers)
            found = [self._read_at(connection, rows, ids.drop_nulls()) for rows in series]
        entries = pl.concat(found).unique(ID, keep="first")
        return ids.to_frame(ID).join(entries, ID, "left", maintain_order="left")[TARGET]

    def pages(self, route: TableRoute, condition: str) -> Iterator[pl.DataFrame]:
        """Yield this attempt's entries, highest key first, holding no connection in between."""

        def read(rows: str) -> pl.DataFrame:
            with self.db.reading() as connection:
                return self._read(connection, rows)

        return _pages(read, f"{self.current(route)} {condition}")

    def current(self, route: TableRoute) -> str:
        """Return the SQL for this attempt's entries."""
        return f"{self.sql_name} WHERE route = {self._number(route)} AND attempt = {self.token}"

    def _earlier(self, route: TableRoute) -> str:
        return f"{self.sql_name} WHERE route = {self._number(route)} AND attempt <> {self.token}"

    def _read(self, connection: sa.Connection, rows: str) -> pl.DataFrame:
        found = fetch(self.db, connection, f"SELECT {_ENTRY_SQL} FROM {rows}")
        found.columns = list(ENTRY)
        return found.cast(ENTRY)

    def _read_at(self, connection: sa.Connection, rows: str, ids: pl.Series) -> pl.DataFrame:
        parts = [self._read(connection, f"{rows} AND {at}") for at in at_slots(ids, DENSE)]
        return pl.concat([ENTRY.to_frame(), *parts]).filter(pl.col(ID).is_in(ids.implode()))

    def entries(self, connection: sa.Connection, route: TableRoute, ids: pl.Series) -> pl.DataFrame:
        """Return this attempt's entries for these keys."""
        return self._read_at(connection, self.current(route), ids)

    def unrecorded(
        self, connection: sa.Connection, route: TableRoute, rows: pl.DataFrame
    ) -> pl.DataFrame:
        """Leave out the rows that were fetched as parents, which now count as the item's own."""
        early = self._read_at(connection, f"{self.current(route)} AND occurrence = 0", rows[ID])
        is_recorded = pl.col(ID).is_in(early[ID].implode()) & (pl.col(OCCURRENCE) <= 1)
        if len(refused := early.filter(pl.col(OUTCOME) == REJECTED)[ID]):
            rows = rows.with_columns(is_partial(rows) | pl.col(ID).is_in(refused.implode()))
        claimed = rows.filter(is_recorded, pl.col(OCCURRENCE) == 1)[ID]
        delete_at(self.db, connection, self._earlier(route), claimed)
        for at in at_slots(claimed):
            where = f"route = {self._number(route)} AND occurrence = 0 AND {at}"
            self.db.execute(connection, f"UPDATE {self.sql_name} SET occurrence = 1 WHERE {where}")
        return rows.filter(~is_recorded)

    def record(
        self, transaction: Transaction, route: TableRoute, parts: list[pl.DataFrame]
    ) -> None:
        connection = transaction.connection
        columns = [*ENTRY, keys.REASON, keys.FIELD, keys.VALUE]
        kept = (part.select(*columns, is_partial(part)) for part in parts)
        rows = pl.concat(kept, how="vertical_relaxed")
        if rows.is_empty():
            return
        delete_at(self.db, connection, self._earlier(route), rows[ID])
        entries = rows.select(
            route=pl.lit(self._number(route), pl.Int64),
            slot=slots(rows[ID]),
            occurrence=OCCURRENCE,
            attempt=pl.lit(self.token, pl.Int64),
            origin=pl.lit(self.job.origin),
            source_table=pl.lit(str(route.extraction.table.name)),
            source_key=ID,
            destination_table=pl.lit(str(route.name)),
            destination_key=TARGET,
            outcome=OUTCOME,
        )
        self.db.access.write(connection, self.name, entries.sort("slot"))  # the cheapest order
        reason = pl.when(pl.col(OUTCOME) == REJECTED).then(keys.REASON)
        self.rejects.record(transaction, route, rows.with_columns(reason))
