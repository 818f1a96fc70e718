"""Holds several tables as they are at one moment, for as long as it takes to read them."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import IO, NamedTuple

import polars as pl
import sqlalchemy as sa

from airflow_redcap_etl.databases.access import FRAME_CELLS
from airflow_redcap_etl.databases.adapter import Adapter
from airflow_redcap_etl.databases.files import CsvFolder
from airflow_redcap_etl.databases.reflection import describe
from airflow_redcap_etl.databases.rows import Rows
from airflow_redcap_etl.databases.schema import TableName, TableSchema


class HeldTable(NamedTuple):
    schema: TableSchema
    # Takes the names of columns. A database's tables can be read only one at a time.
    read: Callable[[Sequence[str]], Iterator[pl.DataFrame]]
    is_loosely_typed: bool = False  # so that any column may hold any value


class HeldTables(NamedTuple):
    tables: dict[TableName, HeldTable]  # those that exist
    connection: sa.Connection | None = None  # that holds them, unless they are files


@contextmanager
def hold_tables(db: Adapter, wanted: Sequence[TableSchema]) -> Iterator[HeldTables]:
    """Hold those of the tables that exist. A load that would replace one of them waits.

    A file is taken to have the columns that ``wanted`` gives it. Keys are looked up only for the
    tables that it gives no columns.
    """
    tables = {}
    if isinstance(db, CsvFolder):
        with ExitStack() as stack:  # an open file keeps its content when it is replaced
            for table in wanted:
                if table.fields and (path := db.path_of(table.local_name)).exists():
                    file = stack.enter_context(path.open("rb"))
                    tables[table.name] = HeldTable(table, partial(_read_file, db, file))
            yield HeldTables(tables)
        return
    with db.session() if db.access.sessions_read_faster else db.reading() as connection:
        for statement in db.access.snapshot_statements:
            db.execute(connection, statement)
        for name, is_declared in ((table.name, bool(table.fields)) for table in wanted):
            if schema := describe(db, connection, name, with_keys=not is_declared):
                db.execute(connection, db.access.holding_query.format(db.quote(name))).all()
                read = partial(_read_table, db, connection, schema)
                tables[name] = HeldTable(schema, read, db.access.unknown_type.kind == "any")
        yield HeldTables(tables, connection)


def _read_table(
    db: Adapter, connection: sa.Connection, table: TableSchema, names: Sequence[str]
) -> Iterator[pl.DataFrame]:
    fields = {field.name: field for field in table.fields}
    with (
        db.translating_errors(),
        db.access.read_table(connection, table.name, [fields[name] for name in names]) as result,
    ):
        rows = Rows(db, result)
        with rows.reading_ahead():
            yield from rows


def _read_file(db: CsvFolder, file: IO[bytes], names: Sequence[str]) -> Iterator[pl.DataFrame]:
    os.lseek(file.fileno(), 0, os.SEEK_SET)
    rows = db.scan(file).select(pl.selectors.by_name(names))
    yield from rows.collect_batches(chunk_size=max(1, FRAME_CELLS // len(names)))
