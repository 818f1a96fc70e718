"""Adds rows to a table, all of them or none, and checks that each value is stored exactly."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import polars as pl

from airflow_redcap_etl.core.background import consume_behind
from airflow_redcap_etl.databases.access import Write
from airflow_redcap_etl.databases.rows import coerce_all
from airflow_redcap_etl.databases.schema import Field, TableSchema
from airflow_redcap_etl.engine.transaction import Transaction


class AppendWriter:
    """Appends frames to a table. Each frame's columns go to ``fields``, in order."""

    def __init__(
        self,
        table: TableSchema,
        fields: Sequence[Field],
        *,
        label: str = "",  # the table's name as users know it, if it is a staging table
        uses_defaults: bool = False,  # a NULL takes its column's default, as in a bulk copy
    ) -> None:
        self._table, self._fields = table, fields
        self._label, self._uses_defaults = label or str(table.name), uses_defaults

    def write(self, transaction: Transaction, frames: Iterable[pl.DataFrame]) -> int:
        """Add the rows within the caller's transaction. Raises InvalidValueError."""
        db, table, fields = transaction.db, self._table, self._fields
        has_default = (f.name for f in fields if f.default is not None and not f.is_auto)
        defaulted = list(has_default) if self._uses_defaults else []
        lenient = [replace(f, nullable=True) if f.name in defaulted else f for f in fields]
        labelled = replace(table, name=table.name.parse(self._label))
        written = 0

        def prepared() -> Iterator[Write]:
            nonlocal written
            for frame in frames:
                coerced = coerce_all(frame, lenient, labelled, written)
                for part in _without_nulls(coerced, defaulted):
                    given = [field for field in fields if field.name in part]
                    yield db.access.prepare_append(table.name, given, part)
                written += coerced.height

        def perform(writes: Iterator[Write]) -> None:
            for write in writes:
                with lock, db.translating_errors():
                    write(transaction.connection)

        # Another thread writes, so that the server never waits for the checks.
        with transaction.waiting() as lock:
            consume_behind(prepared(), perform, 1)
        return written


def _without_nulls(frame: pl.DataFrame, names: list[str]) -> Iterator[pl.DataFrame]:
    """Yield the rows in sets, each without those of these columns that are NULL in it."""
    if not (names := [name for name in names if frame[name].has_nulls()]):
        yield frame
        return
    for nulls, part in frame.group_by(
        [pl.col(n).is_null().alias(f"{n} is null") for n in names], maintain_order=True
    ):
        kept = part.select(frame.columns).drop(
            n for n, is_null in zip(names, nulls, strict=True) if is_null
        )
        yield kept if kept.width else part.select(frame.columns[0])
