"""Rows out of one database and into another, exactly and in flat memory."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from itertools import count

import polars as pl
import sqlalchemy as sa

from airflow_redcap_etl.core.background import abandon, in_background, interruptibly
from airflow_redcap_etl.core.errors import EtlError, counted, suggestion
from airflow_redcap_etl.databases.access import Result, dtype_of
from airflow_redcap_etl.databases.adapter import Adapter
from airflow_redcap_etl.databases.coercion import coerce
from airflow_redcap_etl.databases.schema import Field, TableSchema

SMALL_FRAME_ROWS = 100  # below this, a thread costs more than it saves


class InvalidValueError(EtlError):
    def __init__(self, table: TableSchema, column: str, row: int, reason: str) -> None:
        super().__init__(
            f"Row {row} does not fit '{table.name}': its value for column '{column}' {reason}.",
            "Correct or convert the value, or change the column's type.",
        )


class Rows:
    """A query's result. Each frame is read while the caller works on the one before."""

    def __init__(self, db: Adapter, result: Result) -> None:
        self.fields = tuple(result.fields)
        self.names = distinct_names(field.name for field in self.fields)
        self._db = db
        self._frames = result.frames
        self._coming: Future[pl.DataFrame | None] | None = None

    def __iter__(self) -> Iterator[pl.DataFrame]:
        while (frame := self._take()) is not None:
            reads_ahead = frame.height >= SMALL_FRAME_ROWS
            self._coming = in_background(self._next) if reads_ahead else None
            yield frame

    def _take(self) -> pl.DataFrame | None:
        return self._coming.result() if self._coming else interruptibly(self._next)

    def _next(self) -> pl.DataFrame | None:
        with self._db.translating_errors():  # here, or the destination would be blamed for it
            frame = next(self._frames, None)
        if frame is not None:
            frame.columns = self.names
        return frame

    @contextmanager
    def reading_ahead(self) -> Iterator[None]:
        """End any read-ahead with the block, as no driver survives two threads at once."""
        try:
            yield
            wait([self._coming] if self._coming else [])
        finally:
            abandon([self._coming] if self._coming else [])


def distinct_names(labels: Iterable[str]) -> list[str]:
    """Return the names, with a number after each one that an earlier one has taken."""
    names: dict[str, None] = {}
    for label in labels:
        choices = (label if n == 1 else f"{label}_{n}" for n in count(1))
        names[next(name for name in choices if name not in names)] = None
    return list(names)


@contextmanager
def stream(db: Adapter, connection: sa.Connection, sql: str) -> Iterator[Rows]:
    """Stream a query's rows. The connection is busy until the block ends, and lost if it fails."""
    if not connection.in_transaction():
        connection.begin()
    with db.translating_errors(), db.access.read(connection, sql) as result:
        if not result.fields:
            raise EtlError("The statement gives no rows.", "End the SQL with a SELECT.")
        rows = Rows(db, result)
        with rows.reading_ahead():
            yield rows


def fetch(db: Adapter, connection: sa.Connection, sql: str) -> pl.DataFrame:
    with stream(db, connection, sql) as rows:
        if frames := list(rows):
            return pl.concat(frames, how="vertical_relaxed")
        dtypes = (dtype_of(field.type) for field in rows.fields)
        return pl.DataFrame(schema=dict(zip(rows.names, dtypes, strict=True)))


def write_rows(
    db: Adapter, connection: sa.Connection, table: TableSchema, rows: pl.DataFrame
) -> None:
    """Append by name, within the connection's transaction."""
    fields = target_fields(table, rows.columns, by_position=False)
    if (coerced := coerce_all(rows, fields, table, 0)).height:
        with db.translating_errors():
            db.access.prepare_append(table.name, fields, coerced)(connection)


def coerce_all(
    frame: pl.DataFrame, fields: Sequence[Field], table: TableSchema, rows_before: int
) -> pl.DataFrame:
    """Coerce every value, or raise InvalidValueError for the first that cannot be stored."""
    coerced, invalid_values = coerce(frame, fields)
    if invalid_values.height:
        row, column, reason = invalid_values.row(0)
        raise InvalidValueError(table, column, rows_before + row + 1, reason)
    return coerced


def target_fields(table: TableSchema, names: Sequence[str], *, by_position: bool) -> list[Field]:
    """Return the table's columns that receive these columns of a result."""
    if by_position:
        fields = [field for field in table.fields if not field.is_computed]
        if len(fields) != len(names):
            given = counted(len(names), "column")
            raise EtlError(
                f"The rows have {given}, but '{table.name}' has {len(fields)}.",
                "Columns are matched by position, so make the two lists agree.",
            )
        return fields
    fields = []
    for name in names:
        if (field := table.field(name)) is None:
            raise EtlError(f"'{table.name}' has no column '{name}'.", suggestion(name, table.names))
        if field in fields:
            raise EtlError(f"Column '{field.name}' of '{table.name}' is given twice.", "Drop one.")
        fields.append(field)
    return fields
