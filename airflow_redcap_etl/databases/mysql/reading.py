"""A result as the server's own bytes. The drivers' conversions are slow, and lose zero dates."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import polars as pl
import sqlalchemy as sa
from pymysql.constants import FIELD_TYPE, FLAG
from pymysql.cursors import SSCursor

from airflow_redcap_etl.core.background import interruptibly
from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.databases.access import (
    FRAME_BYTES,
    ROWS_UNMEASURED,
    Fetch,
    Result,
    capped,
    dtype_of,
    fetched,
    flattened,
    length_at,
)
from airflow_redcap_etl.databases.mysql import floats
from airflow_redcap_etl.databases.mysql.connector import SYNTAX_ERROR, number_and_text
from airflow_redcap_etl.databases.schema import DataType, Field, integer

BINARY_CHARSET = 63
CELLS_AT_ONCE = 10_000  # as Python objects; twice as fast while they fit the processor's cache
SHORT_VALUE_BYTES = 2048  # that many cells of this size need no measuring
DECLARED_BYTES_UNMEASURED = 4 * FRAME_BYTES  # a TEXT is declared at four times what it can hold
MOST_ROWS_UNMEASURED = 128
UNDECLARED_SCALE = 31
_INTEGER_BITS = {
    FIELD_TYPE.TINY: 8,
    FIELD_TYPE.SHORT: 16,
    FIELD_TYPE.YEAR: 16,
    FIELD_TYPE.INT24: 24,
    FIELD_TYPE.LONG: 32,
    FIELD_TYPE.LONGLONG: 64,
}
_PLAIN_TYPES = {
    FIELD_TYPE.FLOAT: DataType("float"),
    FIELD_TYPE.DOUBLE: DataType("float"),
    FIELD_TYPE.DATE: DataType("date"),
    FIELD_TYPE.TIME: DataType("time", scale=6, low=-838, high=838),
    FIELD_TYPE.DATETIME: DataType("datetime", scale=6),
    FIELD_TYPE.TIMESTAMP: DataType("datetime", scale=6),
    FIELD_TYPE.JSON: DataType("other"),
    FIELD_TYPE.NULL: DataType("text"),
}


class _Column(NamedTuple):
    label: str
    code: int
    flags: int
    length: int
    scale: int
    is_binary: bool
    is_widened: bool = False  # a FLOAT that comes as a DOUBLE

    @property
    def is_rounded(self) -> bool:
        """Say whether the server prints only six digits. FLOAT(m, d) gets all its places."""
        return self.code == FIELD_TYPE.FLOAT and (self.scale >= UNDECLARED_SCALE or not self.length)

    @property
    def may_be_long(self) -> bool:
        is_unbounded = not 0 < self.length <= SHORT_VALUE_BYTES
        return is_unbounded and _type_of(self).kind in ("text", "binary", "other")


Opened = tuple[list[_Column], Fetch]


@contextmanager
def read_raw(connection: sa.Connection, sql: str) -> Iterator[Result]:
    try:
        columns, fetch = interruptibly(partial(_open_exactly, connection, sql))
        fetch = _capped(fetch, columns)
        fields = [Field(column.label, _type_of(column)) for column in columns]
        yield Result(fields, fetched(lambda height: _frame(fetch, height, columns), len(fields)))
        _drain(columns, fetch)
    except BaseException:
        connection.invalidate()  # the only way to stop a server that is sending
        raise


def without_zero_dates(result: Result) -> Result:
    dates = (n for n, field in enumerate(result.fields) if field.type.kind in ("date", "datetime"))
    kept = [pl.when(~pl.nth(n).str.contains("^[-0 :.]+$")).then(pl.nth(n)) for n in dates]
    return Result(result.fields, (frame.with_columns(kept) for frame in result.frames))


def _capped(fetch: Fetch, columns: Sequence[_Column]) -> Fetch:
    """Measure the rows that may be long, and do so less often where their types limit them."""
    long = {place: column.length for place, column in enumerate(columns) if column.may_be_long}
    if not long:
        return fetch
    affordable = DECLARED_BYTES_UNMEASURED // sum(long.values()) if all(long.values()) else 0
    unmeasured = max(ROWS_UNMEASURED, min(affordable, MOST_ROWS_UNMEASURED))
    return capped(fetch, partial(length_at, list(long)), unmeasured)


def _open(connection: sa.Connection, sql: str) -> Opened:
    return _OPENERS[connection.dialect.driver](connection.connection.driver_connection, sql)


def _drain(columns: list[_Column], fetch: Fetch) -> list[_Column]:
    while columns and fetch(1000):
        pass
    return columns


def _described(connection: sa.Connection, sql: str) -> list[_Column]:
    """Return a query's columns without running it, or none where that cannot be done."""
    try:
        with suppress(EtlError):  # a quote is never closed, which the server will report
            if empty := floats.without_rows(sql):
                return _drain(*_open(connection, empty))
    except connection.dialect.loaded_dbapi.Error as error:
        if number_and_text(error)[0] != SYNTAX_ERROR:  # which may be due to our LIMIT
            raise
    return []


def _assign(connection: sa.Connection, names: Sequence[str], values: Sequence[str]) -> None:
    if names:
        pairs = (f"{name} = {value}" for name, value in zip(names, values, strict=True))
        _open(connection, f"SET {', '.join(pairs)}")


def _open_exactly(connection: sa.Connection, sql: str) -> Opened:
    columns = _described(connection, sql)
    if not any(column.is_rounded for column in columns):
        variables = floats.assigned_variables(sql)  # a second try must find them as they were
        copies = [f"@_etl_copy_{number}" for number in range(len(variables))]
        _assign(connection, copies, variables)
        columns, fetch = _open(connection, sql)
        if not any(column.is_rounded for column in columns):
            has_bits = any(column.code == FIELD_TYPE.BIT for column in columns)
            return list(map(_in_union, columns)) if has_bits and _is_union(sql) else columns, fetch
        _drain(columns, fetch)
        _assign(connection, variables, copies)
    flags = [column.is_rounded for column in columns]
    if (exact := floats.widened(sql, flags)) is None:
        raise EtlError(
            f"Column {flags.index(True) + 1} is a FLOAT, which MySQL rounds to six digits unless"
            " the statement is a plain query.",
            "Add 0e0 to that column in the procedure or prepared statement, or end with a SELECT.",
        )
    _, fetch = _open(connection, exact)
    return [_in_union(column)._replace(is_widened=column.is_rounded) for column in columns], fetch


def _is_union(sql: str) -> bool:
    from airflow_redcap_etl.databases.placeholders import masked, outermost  # it imports sqlglot

    return re.search(r"(?i)\bunion\b", outermost(masked(sql, "mysql"))) is not None


def _in_union(column: _Column) -> _Column:
    """Correct a union's column: its BITs come as bytes, even if they are flagged as digits."""
    return column._replace(flags=column.flags & ~FLAG.BINARY)


def _open_mysqlclient(driver: Any, sql: str) -> Opened:
    # It tells text from bytes only by the converter that it picks. Both of these give bytes.
    usual, driver.converter = driver.converter, dict.fromkeys(range(256), ((FLAG.BINARY, bytes),))
    try:
        driver.query(sql)
        result = driver.use_result()
    finally:
        driver.converter = usual
    if result is None:
        return [], lambda _: ()
    described = zip(result.describe(), result.field_flags(), result.converter, strict=True)
    columns = [_Column(d[0], d[1], flags, d[3], d[5], c is bytes) for d, flags, c in described]
    return columns, result.fetch_row


def _open_pymysql(driver: Any, sql: str) -> Opened:
    cursor, usual = driver.cursor(SSCursor), (driver.decoders, driver.use_unicode)
    driver.decoders, driver.use_unicode = {}, False
    try:
        cursor.execute(sql)
    finally:
        driver.decoders, driver.use_unicode = usual
    columns = [
        _Column(f.name, f.type_code, f.flags, f.length, f.scale, f.charsetnr == BINARY_CHARSET)
        for f in (cursor._result.fields if cursor.description else ())
    ]
    return columns, cursor.fetchmany


def _open_connector(driver: Any, sql: str) -> Opened:
    """Use MySQL Connector. It gives no lengths, so decimals and bits get the largest size."""
    cursor = driver.cursor(raw=True, buffered=False)
    cursor.execute(sql)
    columns = [
        _Column(d[0], d[1], d[7], 0, 0, d[8] == BINARY_CHARSET) for d in cursor.description or ()
    ]
    return columns, lambda count: [
        [None if value is None else bytes(value) for value in row]
        for row in cursor.fetchmany(count)
    ]


_OPENERS = {
    "mysqldb": _open_mysqlclient,
    "pymysql": _open_pymysql,
    "mysqlconnector": _open_connector,
}


def _type_of(column: _Column) -> DataType:
    is_signed = not column.flags & FLAG.UNSIGNED
    if column.code in _INTEGER_BITS:
        return integer(_INTEGER_BITS[column.code], is_signed)
    if column.code in (FIELD_TYPE.DECIMAL, FIELD_TYPE.NEWDECIMAL):
        digits = column.length - is_signed - bool(column.scale)
        return DataType("decimal", digits, column.scale) if column.length else DataType("decimal")
    if column.code == FIELD_TYPE.BIT:
        return DataType("boolean") if column.length == 1 else DataType("bits", column.length or 64)
    return _PLAIN_TYPES.get(column.code) or DataType("binary" if column.is_binary else "text")


def _frame(fetch: Fetch, height: int, columns: Sequence[_Column]) -> pl.DataFrame | None:
    pieces, step, size = [], max(1, CELLS_AT_ONCE // len(columns)), 0.0
    while height > 0 and size < FRAME_BYTES and (rows := fetch(min(step, height))):
        pieces.append(pl.Series(flattened(rows), dtype=pl.Binary))
        height -= len(rows)
        size += pieces[-1].estimated_size()
    if not pieces:
        return None
    grid = pl.concat(pieces, rechunk=True).reshape((-1, len(columns)))
    decoded = map(_decoded, grid.arr.to_struct().struct.unnest(), columns)
    return pl.DataFrame({str(place): values for place, values in enumerate(decoded)})


def _decoded(values: pl.Series, column: _Column) -> pl.Series:
    type_ = _type_of(column)
    if type_.kind == "binary":
        return values
    # A BIT column comes as bytes, but an expression of that type, such as MAX(), as digits.
    if column.code == FIELD_TYPE.BIT and not column.flags & FLAG.BINARY:
        numbers = values.bin.encode("hex").str.to_integer(base=16, dtype=pl.UInt64)
        return numbers.cast(dtype_of(type_))
    text = values.cast(pl.String)
    if column.is_widened:
        return floats.shortest(text.cast(pl.Float64))
    return text != "0" if type_.kind == "boolean" else text.cast(dtype_of(type_))
