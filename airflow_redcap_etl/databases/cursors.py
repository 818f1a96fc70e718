"""Reads results from drivers that report no column types, which are found from the values."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from datetime import date, datetime, time
from decimal import Decimal
from functools import partial
from itertools import chain
from types import NoneType
from typing import Any

import polars as pl
import sqlalchemy as sa

from airflow_redcap_etl.core.background import interruptibly
from airflow_redcap_etl.databases.access import (
    Measure,
    Result,
    capped,
    dtype_of,
    fetched,
    flattened,
    length_at,
)
from airflow_redcap_etl.databases.schema import DataType, Field, integer

SAMPLE_ROWS = 1000
_OF_ANY_LENGTH = ("text", "binary", "any")
_AS_THEY_ARE = {
    bool: DataType("boolean"),
    int: integer(64),
    float: DataType("float"),
    bytes: DataType("binary"),
    str: DataType("text"),
}
# Polars refuses a value of another type among these, so we need not check each. Not so for floats.
_CHECKED_BY_POLARS = (int, str)
_AS_TEXT = {
    Decimal: DataType("decimal"),
    date: DataType("date"),
    time: DataType("time", scale=6),
    datetime: DataType("datetime", scale=6),
}


@contextmanager
def read_values(
    connection: sa.Connection, sql: str, measure: Measure | None = None
) -> Iterator[Result]:
    """Run a query. Its fields have the types of the first rows; each frame has those of its own."""
    with closing(connection.connection.cursor()) as cursor:
        interruptibly(partial(cursor.execute, sql))
        labels = [column[0] for column in cursor.description or ()]
        may_be_long = list(range(len(labels)))
        fetch = capped(cursor.fetchmany, measure or partial(length_at, may_be_long))
        first = interruptibly(partial(fetch, SAMPLE_ROWS)) if labels else []
        fields = [Field(a, _type_of([row[n] for row in first])) for n, a in enumerate(labels)]
        may_be_long[:] = [n for n, f in enumerate(fields) if f.type.kind in _OF_ANY_LENGTH]
        rest = fetched(lambda height: _frame(fetch(height)), len(labels))
        sample = _frame(first)
        yield Result(fields, iter(()) if sample is None else chain([sample], rest))


def _type_of(values: Sequence[Any]) -> DataType:
    types = set(map(type, values)) - {NoneType}
    if types == {datetime} and any(value and value.tzinfo for value in values):
        return DataType("instant", scale=6)
    known = (_AS_THEY_ARE | _AS_TEXT).get(types.pop()) if len(types) == 1 else None
    return known or DataType("any")


def _frame(rows: Sequence[Sequence[Any]]) -> pl.DataFrame | None:
    columns = {str(place): values for place, values in enumerate(columns_of(rows))}
    return pl.DataFrame(columns) if rows else None


def columns_of(rows: Sequence[Sequence[Any]]) -> list[pl.Series]:
    cells, width = flattened(rows), len(rows[0]) if rows else 0
    return [_series(cells[place::width]) for place in range(width)]


def _series(values: Sequence[Any]) -> pl.Series:
    """Return the values as a column. One of mixed types becomes text, or bytes if it has any."""
    first = next((value for value in values if value is not None), None)
    if first is None:
        return pl.repeat(None, len(values), eager=True)
    if type(first) in _CHECKED_BY_POLARS:
        with suppress(TypeError):
            return pl.Series(values, dtype=dtype_of(_AS_THEY_ARE[type(first)]))
    types = set(map(type, values)) - {NoneType}
    if len(types) == 1 and (plain := _AS_THEY_ARE.get(next(iter(types)))):
        return pl.Series(values, dtype=dtype_of(plain))
    if bytes in types:
        blobs = [v if isinstance(v, bytes | NoneType) else str(v).encode() for v in values]
        return pl.Series(blobs, dtype=pl.Binary)
    spell = "{:f}".format if types == {Decimal} else str
    return pl.Series([None if value is None else spell(value) for value in values], dtype=pl.String)
