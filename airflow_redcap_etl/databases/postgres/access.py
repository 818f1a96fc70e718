"""PostgreSQL's types and catalog, and rows in and out by COPY."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import psycopg
import psycopg.generators
import sqlalchemy as sa

from airflow_redcap_etl.core.background import interruptibly
from airflow_redcap_etl.databases.access import (
    Access,
    KeyColumn,
    Result,
    Rights,
    Write,
    dtype_of,
    integer_name,
)
from airflow_redcap_etl.databases.schema import DataType, Field, TableName, integer

if TYPE_CHECKING:
    import polars as pl

MAX_VARCHAR = 10_485_760
MAX_NUMERIC_DIGITS = 1000
_TEXT = DataType("text", holds_nul=False)
_ENDLESS: dict[str, Any] = {"holds_infinity": True}

_FIELDS = """
SELECT a.attname, format_type(a.atttypid, a.atttypmod),
       CASE y.typtype WHEN 'd' THEN format_type(y.typbasetype, y.typtypmod) END, NOT a.attnotnull,
       pg_get_expr(d.adbin, d.adrelid), a.attidentity <> '', a.attgenerated <> '',
       CASE WHEN a.attcollation <> y.typcollation THEN a.attcollation::regcollation::text END
  FROM pg_attribute a JOIN pg_type y ON y.oid = a.atttypid
  JOIN pg_class t ON t.oid = a.attrelid AND t.relkind IN ('r', 'p', 'v', 'm', 'f')
  LEFT JOIN pg_attrdef d ON (d.adrelid, d.adnum) = (a.attrelid, a.attnum)
 WHERE a.attrelid = to_regclass(:table) AND a.attnum > 0 AND NOT a.attisdropped ORDER BY a.attnum
"""
_KEYS = """
SELECT CASE WHEN i.indisprimary THEN 'p' ELSE 'u' END, i.indexrelid, a.attname, NULL, NULL, NULL, n
  FROM pg_index i CROSS JOIN unnest(i.indkey) WITH ORDINALITY part (number, n)
  JOIN pg_attribute a ON (a.attrelid, a.attnum) = (i.indrelid, part.number)
 WHERE i.indrelid = to_regclass(:table) AND i.indisunique AND n <= i.indnkeyatts
   AND i.indpred IS NULL AND i.indexprs IS NULL
UNION ALL
SELECT 'f', k.oid, a.attname, CASE WHEN s.oid <> k.connamespace THEN s.nspname END, p.relname,
       b.attname, n
  FROM pg_constraint k CROSS JOIN unnest(k.conkey, k.confkey) WITH ORDINALITY part (own, other, n)
  JOIN pg_attribute a ON (a.attrelid, a.attnum) = (k.conrelid, part.own)
  JOIN pg_attribute b ON (b.attrelid, b.attnum) = (k.confrelid, part.other)
  JOIN pg_class p ON p.oid = k.confrelid JOIN pg_namespace s ON s.oid = p.relnamespace
 WHERE k.conrelid = to_regclass(:table) AND k.contype = 'f' AND k.conparentid = 0
 ORDER BY 1, 2, 7
"""
_RIGHTS = """
SELECT CASE
  WHEN has_schema_privilege(s.oid, 'USAGE') IS NOT TRUE THEN 'none'
  WHEN to_regclass(:table) IS NULL THEN
       CASE WHEN has_schema_privilege(s.oid, 'CREATE') THEN 'write' ELSE 'none' END
  WHEN NOT has_table_privilege(to_regclass(:table), 'SELECT') THEN 'none'
  WHEN has_table_privilege(to_regclass(:table), 'UPDATE') THEN 'write' ELSE 'read' END
  FROM pg_namespace s WHERE s.nspname = coalesce(nullif(:schema, ''), current_schema())
"""
_LACKS_IDENTITY = """
SELECT t.relreplident = 'd' AND pg_has_role(t.relowner, 'USAGE')
   AND NOT EXISTS (SELECT FROM pg_index i WHERE i.indrelid = t.oid AND i.indisprimary)
  FROM pg_class t WHERE t.oid = to_regclass(:table)
"""
_TYPE_NAMES = """
SELECT format_type(type, modifier)
  FROM unnest(CAST(:types AS oid[]), CAST(:modifiers AS int[])) result (type, modifier)
"""
# As other databases do by themselves, or the next row to be numbered would collide with ours.
_ADVANCE = """
SELECT setval(sequence, :most)
  FROM CAST(pg_get_serial_sequence(:table, :column) AS regclass) sequence
 WHERE CASE WHEN has_sequence_privilege(sequence, 'UPDATE')
             AND has_sequence_privilege(sequence, 'SELECT, USAGE')
       THEN :most > coalesce(pg_sequence_last_value(sequence), 0) END
"""


class PostgresAccess(Access):
    keeping_numbers = " OVERRIDING SYSTEM VALUE"
    server_database = "postgres"
    opens_any_schema = True
    unknown_type = DataType("other", holds_nul=False)
    snapshot_statements = ("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY",)
    named_types = {  # noqa: RUF012
        "boolean": DataType("boolean"),
        "smallint": integer(16),
        "integer": integer(32),
        "bigint": integer(64),
        "bit": DataType("bits", 1),
        "numeric": DataType("decimal", holds_nan=True, **_ENDLESS),
        "real": DataType("float", 32, holds_nan=True, **_ENDLESS),
        "double precision": DataType("float", holds_nan=True, **_ENDLESS),
        "text": _TEXT,
        "name": _TEXT,
        "bpchar": _TEXT,
        "character": _TEXT,
        "character varying": _TEXT,
        "varchar": _TEXT,
        "bytea": DataType("binary"),
        "date": DataType("date", **_ENDLESS),
        "time without time zone": DataType("time", scale=6, high=24),
        "timestamp without time zone": DataType("datetime", scale=6, **_ENDLESS),
        "timestamp with time zone": DataType("instant", scale=6, **_ENDLESS),
    }

    def type_of(self, native: str) -> DataType:
        found = super().type_of(native)
        return self.unknown_type if found.kind == "bits" and (found.size or 0) > 64 else found

    def native_type(self, type_: DataType, is_key: bool = False) -> str:
        size = type_.size
        match type_.kind:
            case "integer":
                choices = ("SMALLINT", "INTEGER", "BIGINT", "NUMERIC(20)")
                return integer_name(type_, self.named_types, choices)
            case "bits":
                return f"BIT({size or 64})"
            case "decimal" if size and size <= MAX_NUMERIC_DIGITS:
                return f"NUMERIC({size}, {type_.scale or 0})"
            case "text" if size and size <= MAX_VARCHAR and type_.unit != "bytes":
                return f"VARCHAR({size})"
            case "time" if type_.low:
                return "INTERVAL"
        return {
            "boolean": "BOOLEAN",
            "decimal": "NUMERIC",
            "float": "DOUBLE PRECISION",
            "binary": "BYTEA",
            "date": "DATE",
            "time": "TIME",
            "datetime": "TIMESTAMP",
            "instant": "TIMESTAMPTZ",
        }.get(type_.kind, "TEXT")

    def self_numbering(self, column: str, type_: str) -> str:
        type_ = "BIGINT" if type_.upper().startswith("NUMERIC") else type_
        return f"{column} {type_} GENERATED BY DEFAULT AS IDENTITY"

    def fields(self, connection: sa.Connection, table: TableName) -> list[Field]:
        rows = connection.execute(sa.text(_FIELDS), {"table": self.db.quote(table)})
        return [
            Field(
                name,
                self.type_of(base or native),
                native,
                nullable,
                default,
                is_identity or (default or "").startswith("nextval("),
                *rest,
            )
            for name, native, base, nullable, default, is_identity, *rest in rows
        ]

    def rights(self, connection: sa.Connection, table: TableName) -> Rights:
        given = {"table": self.db.quote(table), "schema": table.schema}
        found: Rights | None = connection.scalar(sa.text(_RIGHTS), given)
        return found or "none"

    def replicate_without_key(self, connection: sa.Connection, table: TableName) -> None:
        if connection.scalar(sa.text(_LACKS_IDENTITY), {"table": self.db.quote(table)}):
            self.db.execute(connection, f"ALTER TABLE {self.db.quote(table)} REPLICA IDENTITY FULL")

    def keys(self, connection: sa.Connection, table: TableName) -> list[KeyColumn]:
        rows = connection.execute(sa.text(_KEYS), {"table": self.db.quote(table)})
        return [KeyColumn(*row[:-1]) for row in rows]

    @contextmanager
    def read(self, connection: sa.Connection, sql: str) -> Iterator[Result]:
        from airflow_redcap_etl.databases.postgres import copy_text

        self.db.execute(
            connection,
            "SET LOCAL DateStyle = ISO; SET LOCAL extra_float_digits = 3;"
            " SET LOCAL bytea_output = hex",
        )
        if ";" in sql:
            from airflow_redcap_etl.databases.placeholders import masked

            sql = sql[: len(masked(sql, "postgres").rstrip("; "))]
        driver: Any = connection.connection.driver_connection
        labels, natives = self._result_columns(connection, driver.pgconn, sql)
        fields = [Field(a, self.type_of(b)) for a, b in zip(labels, natives, strict=True)]
        if not fields:
            yield Result((), iter(()))
            return
        statement = f"COPY (\n{sql}\n) TO STDOUT (FORMAT csv)"
        with driver.cursor() as cursor, cursor.copy(statement) as copy:
            lines = _copied_rows(copy)
            yield Result(fields, copy_text.decoded(lines, fields, natives))
            for _ in lines:  # cancelling would fail the caller's transaction
                pass

    def _result_columns(
        self, connection: sa.Connection, server: psycopg.pq.abc.PGconn, sql: str
    ) -> tuple[list[str], list[str]]:
        """Return a query's column names and types by preparing it, as COPY does not give them."""
        prepared = interruptibly(partial(server.prepare, b"", sql.encode()))  # it waits for locks
        if prepared.status != psycopg.pq.ExecStatus.COMMAND_OK:
            raise psycopg.errors.error_from_result(prepared)
        result = server.describe_prepared(b"")
        places = range(result.nfields)
        given = {"types": [*map(result.ftype, places)], "modifiers": [*map(result.fmod, places)]}
        natives = list(connection.scalars(sa.text(_TYPE_NAMES), given))
        return [(result.fname(place) or b"").decode() for place in places], natives

    def prepare_write(self, table: str | TableName, frame: "pl.DataFrame") -> Write:
        from airflow_redcap_etl.databases.postgres import copy_text

        columns = self.db.quote_all(frame.columns)
        sql = f"COPY {self.db.quote(table)} ({columns}) FROM STDIN {copy_text.OPTIONS}"
        text = copy_text.encoded(frame)

        def write(connection: sa.Connection) -> None:
            with connection.connection.cursor() as cursor, cursor.copy(sql) as copy:  # type: ignore[attr-defined]
                copy.write(text)

        return write

    def write_blobs(
        self, connection: sa.Connection, table: sa.Table, frame: "pl.DataFrame"
    ) -> None:
        # The text format would double every byte, but the binary one needs the columns' types.
        types = {bytes: "bytea", str: "text", int: "int4"}
        columns = self.db.quote_all(frame.columns)
        sql = f"COPY {self.db.quote(table.name)} ({columns}) FROM STDIN (FORMAT binary)"
        with connection.connection.cursor() as cursor, cursor.copy(sql) as copy:  # type: ignore[attr-defined]
            copy.set_types([types[table.c[name].type.python_type] for name in frame.columns])
            for row in frame.iter_rows():
                copy.write_row(row)

    def prepare_append(
        self, table: TableName, fields: Sequence[Field], frame: "pl.DataFrame"
    ) -> Write:
        highest = {}
        for field, values in zip(fields, frame, strict=True):
            if field.type.kind == "bits" and values.dtype.is_integer():
                spelled = f"{{:0{field.type.size}b}}".format
                frame = frame.with_columns(values.map_elements(spelled, dtype_of(_TEXT)))
            elif field.is_auto and values.dtype.is_integer():
                highest[field] = values.max()
        write = self.prepare_write(table, frame)

        def append(connection: sa.Connection) -> None:
            for key, most in highest.items():
                self._advance(connection, table, key, most)
            write(connection)

        return append

    def copy_rows(
        self,
        connection: sa.Connection,
        source: TableName,
        table: TableName,
        fields: list[Field],
        where: str = "1 = 1",
    ) -> None:
        super().copy_rows(connection, source, table, fields, where)
        for field in fields:
            if field.is_auto:
                self._advance(connection, table, field, self.highest(connection, table, field))

    def new_keys(
        self, connection: sa.Connection, table: TableName, key: Field, count: int
    ) -> Sequence[int]:
        self._advance(connection, table, key, self.highest(connection, table, key))
        sequence = "CAST(pg_get_serial_sequence(:table, :column) AS regclass)"
        given = {"table": self.db.quote(table), "column": key.name, "count": count}
        default = key.default or f"nextval((SELECT {sequence}))"
        sql = f"SELECT array_agg({default}) FROM generate_series(1, :count)"
        return sorted(connection.scalar(sa.text(sql), given))

    def _advance(self, connection: sa.Connection, table: TableName, key: Field, most: Any) -> None:
        given = {"table": self.db.quote(table), "column": key.name, "most": most or 0}
        connection.execute(sa.text(_ADVANCE), given)


def _copied_rows(copy: psycopg.Copy) -> Iterator[Any]:
    """Yield the rows of a COPY. ``Copy.read`` is slow, so it is used only to wait for more."""
    server = copy.connection.pgconn
    while True:
        size, arrived = server.get_copy_data(1)
        if size > 0:
            yield arrived
        elif size < 0:
            break
        elif awaited := copy.read():
            yield awaited
        else:
            return  # it has checked the outcome too
    for result in copy.connection.wait(psycopg.generators.fetch_many(server)):
        if result.status != psycopg.pq.ExecStatus.COMMAND_OK:
            raise psycopg.errors.error_from_result(result)
