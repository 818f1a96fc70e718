"""Reads a whole table faster than the driver does, and mostly without the interpreter's lock.

SQLite joins the integers and texts of a range of rows into a JSON array for each column. The other
columns come as usual, since JSON would round a float. So does a range with a cell of another type.
"""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import msgspec
import polars as pl
import sqlalchemy as sa

from airflow_redcap_etl.core.background import map_ahead
from airflow_redcap_etl.databases.access import FRAME_BYTES, Result
from airflow_redcap_etl.databases.cursors import columns_of, read_values
from airflow_redcap_etl.databases.dialect import Dialect
from airflow_redcap_etl.databases.schema import Field, TableName

CELL_BYTES = 16  # what a cell is taken to need, unless it is measured
MEASURED_ROWS = 50_000  # in one query
LONGEST_UNMEASURED = 255
MOST_JOINED = 1999  # SQLite gives at most 2000 columns, and one says whether there are BLOBs
# Older releases refuse a BLOB in JSON. Newer ones take some for JSON in their own binary form.
MISREADS_BLOBS = sqlite3.sqlite_version_info >= (3, 45)
_INTEGERS = msgspec.json.Decoder(list[int | None]), pl.Int64()
_TEXTS = msgspec.json.Decoder(list[str | None]), pl.String()
_DECODERS: dict[str, tuple[msgspec.json.Decoder[Any], pl.DataType]] = {
    **dict.fromkeys(("integer", "boolean"), _INTEGERS),
    **dict.fromkeys(("text", "date", "time", "datetime", "instant"), _TEXTS),
}
_HAS_ROW_IDS = """
SELECT 1 FROM sqlite_master
 WHERE type = 'table' AND name = :name COLLATE NOCASE AND rootpage AND sql NOT LIKE '%rowid%'
"""


class _Range(NamedTuple):
    source: str  # the SQL after FROM that finds its rows
    others: dict[str, pl.Series]  # the columns that are not joined
    arrays: Sequence[bytes] | None  # None if it holds a BLOB where it should not


def has_row_ids(connection: sa.Connection, table: TableName) -> bool:
    """Say whether ``_rowid_`` is sure to number the rows, and is no column's name."""
    return bool(connection.scalar(sa.text(_HAS_ROW_IDS), {"name": table.name}))


@contextmanager
def read_joined(
    db: Dialect, connection: sa.Connection, table: TableName, fields: Sequence[Field]
) -> Iterator[Result]:
    """Read these columns of a table that has row ids, within the connection's transaction."""
    # With the last column first, SQLite parses each row's header in one go.
    joined = [field for field in reversed(fields) if field.type.kind in _DECODERS][:MOST_JOINED]
    others = [field.name for field in fields if field not in joined]
    names = [field.name for field in fields]

    def read(source: str) -> _Range:
        # The arrays come first. They need no lock, so the range before is decoded meanwhile.
        arrays = _arrays(db, connection, source, joined)
        rows = _rows(connection, f"SELECT {db.quote_all(others)} FROM {source}") if others else []
        return _Range(source, dict(zip(others, columns_of(rows), strict=True)), arrays)

    def frames() -> Iterator[pl.DataFrame]:
        ranges = map(read, _sources(db, connection, table, fields))
        for source, columns in map_ahead(partial(_decoded, joined), ranges, 2, threads=1):
            if columns:
                yield pl.DataFrame({name: columns[name] for name in names})
                continue
            with read_values(connection, f"SELECT {db.quote_all(names)} FROM {source}") as usual:
                yield from usual.frames

    yield Result(fields, frames())


def _sources(
    db: Dialect, connection: sa.Connection, table: TableName, fields: Sequence[Field]
) -> Iterator[str]:
    """Split the table into ranges that each fill a frame, and yield the SQL that finds each."""
    lengths = [f"ifnull(length({db.quote(f.name)}), 0)" for f in fields[::-1] if _may_be_long(f)]
    size = _sum([str(CELL_BYTES * len(fields)), *lengths])
    rows, after = f"{db.quote(table)} NOT INDEXED", ""
    while True:
        page = f"SELECT _rowid_ id, {size} size FROM {rows}{after} ORDER BY 1 LIMIT {MEASURED_ROWS}"
        query = f"SELECT json_group_array(id), json_group_array(size) FROM ({page})"
        ids, sizes = map(msgspec.json.decode, _rows(connection, query)[0])
        if not ids:
            return
        measured = pl.DataFrame({"id": ids, "size": sizes}).sort("id")
        number = pl.col("size").cum_sum() // FRAME_BYTES
        for _, part in measured.group_by(number.alias("range"), maintain_order=True):
            yield f"{rows} WHERE _rowid_ BETWEEN {part[0, 'id']} AND {part[-1, 'id']}"
        after = f" WHERE _rowid_ > {measured[-1, 'id']}"


def _sum(terms: Sequence[str]) -> str:
    """Add the terms in halves, as SQLite refuses an expression that is 1000 levels deep."""
    half = len(terms) // 2
    return f"({_sum(terms[:half])} + {_sum(terms[half:])})" if half else terms[0]


def _may_be_long(field: Field) -> bool:
    kind, size = field.type.kind, field.type.size or 0
    return kind in ("binary", "any") or (kind == "text" and not 0 < size <= LONGEST_UNMEASURED)


def _rows(connection: sa.Connection, query: str) -> list[Any]:
    with closing(connection.connection.cursor()) as cursor:
        cursor.execute(query)
        return list(cursor.fetchall())


def _arrays(
    db: Dialect, connection: sa.Connection, source: str, fields: Sequence[Field]
) -> Sequence[bytes] | None:
    names = [db.quote(field.name) for field in fields]
    arrays = "".join(f", CAST(json_group_array({name}) AS BLOB)" for name in names)
    blobs = "".join(f" WHEN {name} >= x'' THEN 1" for name in names if MISREADS_BLOBS)
    with closing(connection.connection.cursor()) as cursor:
        try:
            cursor.execute(f"SELECT max(CASE WHEN 0 THEN 0{blobs} END){arrays} FROM {source}")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_ERROR:  # such as an interruption
                raise
            return None
        has_blobs, *found = cursor.fetchall()[0]
    return None if has_blobs else found


def _decoded(joined: Sequence[Field], rows: _Range) -> tuple[str, dict[str, pl.Series] | None]:
    """Return a range's source and its columns, or None for them if a cell is of another type."""
    columns = dict(rows.others)
    if rows.arrays is not None:
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            for field, array in zip(joined, rows.arrays, strict=True):
                decoder, dtype = _DECODERS[field.type.kind]
                columns[field.name] = pl.Series(field.name, decoder.decode(array), dtype)
            return rows.source, columns
    return rows.source, None
