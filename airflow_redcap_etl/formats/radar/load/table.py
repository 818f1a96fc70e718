"""Adds to the observation table those rows that it lacks.

The table has no key, so a row is known by its content, and the table is given as many of each as
a chunk holds: a questionnaire may repeat a question. A message whose rows are all those of an
earlier one is a replay, and counts for nothing.
"""

from collections.abc import Iterator
from itertools import chain

import polars as pl
import sqlalchemy as sa

from airflow_redcap_etl.databases.access import Write
from airflow_redcap_etl.databases.adapter import Adapter
from airflow_redcap_etl.databases.coercion import coerce
from airflow_redcap_etl.databases.observations import MOMENT, NUMBER, RECORD_TIME, TEXT
from airflow_redcap_etl.databases.rows import stream
from airflow_redcap_etl.databases.schema import DataType, Field, TableSchema, integer
from airflow_redcap_etl.formats.radar.evaluator.casts import cast
from airflow_redcap_etl.formats.radar.evaluator.queries import MESSAGE, ROWTIME
from airflow_redcap_etl.formats.radar.evaluator.times import from_milliseconds
from airflow_redcap_etl.formats.radar.evaluator.types import TIMESTAMP
from airflow_redcap_etl.formats.radar.ksql.script import Stream
from airflow_redcap_etl.formats.radar.load.chunks import Chunk

TIME = "OBSERVATION_TIME"
TIMES_AT_ONCE = 10_000
MOST_LISTED = 2000  # subjects in one look-up
_TYPES = {
    "VARCHAR": TEXT,
    "DOUBLE": NUMBER,
    "TIMESTAMP": MOMENT,
    "INT": integer(32),
    "BIGINT": integer(64),
    "BOOLEAN": DataType("boolean"),
}


def declared_fields(output: Stream) -> list[Field]:
    return [
        Field(name, DataType("decimal", *type_.digits) if type_.digits else _TYPES[type_.name])
        for name, type_, _ in output.columns
    ]


class Additions:
    """Prepares a chunk's rows before the table is locked, and rejects those it cannot hold."""

    def __init__(self, db: Adapter, table: TableSchema, output: Stream, chunk: Chunk) -> None:
        self._db, self._table, self._chunk = db, table, chunk
        self._declared = [column.name for column in output.columns]
        self._fields = {name: field for name in self._declared if (field := table.field(name))}
        rows, stamp = chunk.rows, table.field(RECORD_TIME.name)
        if stamp and (chunk.has_record_times or not stamp.nullable):
            self._fields[RECORD_TIME.name] = stamp
            rows = rows.with_columns(from_milliseconds(rows[ROWTIME]).alias(RECORD_TIME.name))
        self._rows = rows.with_columns(_as_stored(rows[n], f) for n, f in self._fields.items())
        self._coerced, invalid_values = coerce(
            self._rows.select(list(self._fields)), [*self._fields.values()]
        )
        for row, column, reason in invalid_values.unique("row", maintain_order=True).iter_rows():
            self._reject(row, column, reason)
        if invalid_values.height:
            self._rows = self._rows.filter(
                ~pl.int_range(pl.len()).is_in(invalid_values["row"].implode())
            )
        contents = _digests(self._rows.select(self._declared))
        self._digests = pl.DataFrame({"content": contents, MESSAGE: self._rows[MESSAGE]})
        wholes = self._digests.group_by(MESSAGE).agg(pl.sum("content"))
        self._originals = wholes.group_by("content").agg(pl.min(MESSAGE))[MESSAGE]
        # In this order the index on time costs the server a third less.
        self._by_time = self._rows.select(pl.arg_sort_by(TIME, maintain_order=True)).to_series()
        self._add_all = self._adding(self._by_time)  # prepared now, as most rows are new
        self._look_ups = list(self._candidate_queries())

    @property
    def count(self) -> int:
        return self._rows.height

    def add_missing(self, connection: sa.Connection) -> int:
        """Add the rows and count them. No other load may write until the transaction ends."""
        if rows := len(chosen := self._by_time.filter(self._missing(connection)[self._by_time])):
            (self._add_all if rows == self.count else self._adding(chosen))(connection)
        return rows

    def _adding(self, rows: pl.Series) -> Write:
        fields = [*self._fields.values()]
        return self._db.access.prepare_append(self._table.name, fields, self._coerced[rows])

    def count_missing(self, connection: sa.Connection | None) -> int:
        """Count what would be added. Without a connection, the table is yet to be created."""
        return int(self._missing(connection).sum())

    def _missing(self, connection: sa.Connection | None) -> pl.Series:
        keys = (self._table.primary_key, *self._table.unique_keys)
        keyed = [n for n in self._declared if any(self._fields[n].name in key for key in keys)]
        found = chain([self._rows.select(self._declared).clear()], self._candidates(connection))
        # Only digests and keys are kept, as the table may have any amount at these times.
        present = pl.concat(rows.select(*keyed, content=_digests(rows)) for rows in found)
        is_missing = self._rows[MESSAGE].is_in(self._originals.implode())
        if present.height:
            counts = present["content"].value_counts()
            known = (
                self._digests.with_row_index()
                .filter(is_missing)
                .join(counts, "content", maintain_order="left")
            )
            there = known.filter(pl.int_range(pl.len()).over("content") < pl.col("count"))
            is_missing = is_missing.scatter(there["index"], False)
        for key in keys:
            is_missing = self._within_key(key, is_missing, present)
        return is_missing

    def _within_key(
        self, key: tuple[str, ...], is_missing: pl.Series, present: pl.DataFrame
    ) -> pl.Series:
        """Reject rows whose key is taken, as tables made before December 2024 have a narrow one."""
        names = [name for name in self._declared if self._fields[name].name in key]
        if not key or len(names) < len(key):
            return is_missing
        wanted = is_missing.arg_true()
        keys = pl.concat([present.select(names), self._rows[wanted].select(names)])
        is_taken = ~pl.struct(names).is_first_distinct() & pl.all_horizontal(pl.all().is_not_null())
        refused = wanted.filter(keys.select(is_taken).to_series().tail(len(wanted)))
        for row in refused:
            self._reject(row, ", ".join(key)[:255], "another row has the same unique key")
        return is_missing.scatter(refused, False)

    def _reject(self, row: int, column: str, reason: str) -> None:
        values = self._rows[row].cast({pl.Datetime: pl.String}).row(0, named=True)
        self._chunk.reject(values[MESSAGE], column, reason, {n: values[n] for n in self._declared})

    def _candidates(self, connection: sa.Connection | None) -> Iterator[pl.DataFrame]:
        if connection is None:
            return
        for sql in self._look_ups:
            with stream(self._db, connection, sql) as frames:
                for found in frames:
                    found.columns = self._declared
                    yield pl.DataFrame(_typed(each, self._rows.schema[each.name]) for each in found)

    def _candidate_queries(self) -> Iterator[str]:
        """Yield the queries for the table's rows with the same times, subjects and topics."""
        db, fields = self._db, [self._fields[name] for name in self._declared]
        select = f"SELECT {db.quote_all(f.name for f in fields)} FROM {db.quote(self._table.name)}"
        narrowing = [
            f" AND {db.quote(self._fields[name].name)} IN ({', '.join(map(db.literal, values))})"
            for name in {"SUBJECT", "TOPIC_NAME"}.intersection(self._declared)
            if None not in (values := self._rows[name].unique().to_list())
            and len(values) <= MOST_LISTED
        ]
        for condition in self._time_conditions():
            yield f"{select} WHERE {condition}{''.join(narrowing)}"

    def _time_conditions(self) -> Iterator[str]:
        name = self._fields[TIME].name
        column, times = self._db.quote(name), self._coerced[name].unique().sort()
        if times.has_nulls():
            yield f"{column} IS NULL"
        for some in ("'" + times.drop_nulls() + "'").to_frame().iter_slices(TIMES_AT_ONCE):
            listed = some.to_series().to_list()
            # The range lets a planner that has no statistics yet choose the index.
            span = f"{column} BETWEEN {listed[0]} AND {listed[-1]}"
            yield f"{span} AND {column} IN ({','.join(listed)})"


def _as_stored(values: pl.Series, field: Field) -> pl.Series:
    if values.dtype.is_decimal() and field.type.kind == "float":
        return cast(values, pl.Float64())
    if values.dtype != TIMESTAMP:
        return values
    if field.type.scale is not None and field.type.scale < 3:
        values = values.dt.round(f"{10 ** (3 - field.type.scale)}ms")
    return values.dt.replace_time_zone("UTC") if field.type.kind == "instant" else values


def _typed(stored: pl.Series, dtype: pl.DataType) -> pl.Series:
    if isinstance(dtype, pl.Datetime):
        text = stored.cast(pl.String).str.replace(" ", "T")
        return cast(text, TIMESTAMP).dt.replace_time_zone(dtype.time_zone).alias(stored.name)
    if dtype.is_decimal():
        return cast(stored.cast(pl.String), dtype).alias(stored.name)
    return stored.cast(dtype, strict=False)


def _digests(rows: pl.DataFrame) -> pl.Series:
    """Return the rows' digests. TYPE and double precision are left out, as exports lose them."""
    return rows.drop("TYPE", strict=False).cast({pl.Float64: pl.Float32}).hash_rows()
