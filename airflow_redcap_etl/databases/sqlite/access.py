"""SQLite's types and catalog. A column's declared type says what we let into it."""

import marshal
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

import sqlalchemy as sa

from airflow_redcap_etl.databases.access import Access, KeyColumn, Result, Write
from airflow_redcap_etl.databases.schema import DataType, Field, TableName, integer

if TYPE_CHECKING:
    import polars as pl

DOUBLE_DIGITS = 15  # all that a column of numeric affinity keeps of a fraction
_FLOAT = DataType("float", holds_infinity=True)
# SQLite's own rules of affinity, in their order.
_AFFINITIES = {
    "INT": integer(64),
    "CHAR|CLOB|TEXT": DataType("text"),
    "BLOB": DataType("binary"),
    "REAL|FLOA|DOUB": _FLOAT,
}
_KEYS = """
SELECT 'p', '', name, NULL, NULL, NULL, pk FROM pragma_table_info(:name) WHERE pk
UNION ALL
SELECT 'u', i.name, c.name, NULL, NULL, NULL, c.seqno
  FROM pragma_index_list(:name) i, pragma_index_info(i.name) c
 WHERE i."unique" AND NOT i.partial
   AND NOT EXISTS (SELECT 1 FROM pragma_index_info(i.name) WHERE name IS NULL)
UNION ALL
SELECT 'f', k.id, k."from", NULL, k."table",
       coalesce(k."to", (SELECT name FROM pragma_table_info(k."table") WHERE pk = k.seq + 1)), k.seq
  FROM pragma_foreign_key_list(:name) k
 ORDER BY 1, 2, 7
"""


class SqliteAccess(Access):
    foreign_key_switch = "PRAGMA foreign_keys = {}"
    unknown_type = DataType("any")
    # A session begins its own transaction, and has no large cache for a scan to fill in vain.
    sessions_read_faster = True
    named_types = {  # noqa: RUF012
        **dict.fromkeys(("boolean", "bool", "bit"), DataType("boolean")),
        **dict.fromkeys(("decimal", "numeric"), DataType("decimal", exact_digits=DOUBLE_DIGITS)),
        **dict.fromkeys(("char", "varchar", "nchar", "nvarchar"), DataType("text")),
        **dict.fromkeys(("datetime", "timestamp"), DataType("datetime", scale=6)),
        "date": DataType("date"),
        "time": DataType("time", scale=6, low=-838, high=838),
        "timestamptz": DataType("instant", scale=6),
    }

    def type_of(self, native: str) -> DataType:
        named = super().type_of(native)
        alike = (t for words, t in _AFFINITIES.items() if re.search(words, native.upper()))
        return next(alike, named) if named.kind == "any" else named

    def native_type(self, type_: DataType, is_key: bool = False) -> str:
        size = type_.size
        match type_.kind:
            case "integer" if int(type_.high or 0) < 2**63:
                return "INTEGER"
            case "bits" if (size or 64) < 64:
                return "INTEGER"
            case "decimal" if size and size <= DOUBLE_DIGITS:
                return f"DECIMAL({size}, {type_.scale or 0})"
            case "text" if size and type_.unit != "bytes":
                return f"VARCHAR({size})"
            case "boolean" | "date" | "time" | "datetime":
                return type_.kind.upper()
        names = {"float": "REAL", "binary": "BLOB", "instant": "TIMESTAMPTZ", "any": ""}
        return names.get(type_.kind, "TEXT")

    def self_numbering(self, column: str, type_: str) -> str:
        return f"{column} INTEGER NOT NULL"

    def fields(self, connection: sa.Connection, table: TableName) -> list[Field]:
        if table.schema not in ("", "main", "temp"):
            return []
        sql = 'SELECT name, type, "notnull", dflt_value, pk, hidden FROM pragma_table_xinfo(:name)'
        rows = connection.execute(sa.text(sql), {"name": table.name}).all()
        has_row_id = [row.type.upper() for row in rows if row.pk] == ["INTEGER"]
        return [
            Field(
                name,
                self.type_of(native),
                native,
                nullable=not (is_required or is_key),
                default=default,
                is_auto=has_row_id and bool(is_key),
                is_computed=bool(hidden),
            )
            for name, native, is_required, default, is_key, hidden in rows
        ]

    def keys(self, connection: sa.Connection, table: TableName) -> list[KeyColumn]:
        rows = connection.execute(sa.text(_KEYS), {"name": table.name})
        return [KeyColumn(*row[:-1]) for row in rows]

    def highest(self, connection: sa.Connection, table: TableName, key: Field) -> int | None:
        """Return the highest key or, with AUTOINCREMENT, the highest that there ever was."""
        found = [super().highest(connection, table, key)]
        if self.fields(connection, TableName("sqlite_sequence")):
            sql = "SELECT seq FROM sqlite_sequence WHERE name = :name COLLATE NOCASE"
            found += connection.scalars(sa.text(sql), {"name": table.name})
        return max((each for each in found if each is not None), default=None)

    def read(self, connection: sa.Connection, sql: str) -> AbstractContextManager[Result]:
        from airflow_redcap_etl.databases.cursors import read_values

        # Marshal takes every value that SQLite gives, and is far faster than measuring each.
        return read_values(connection, sql, lambda rows: len(marshal.dumps(list(rows))))

    def read_table(
        self, connection: sa.Connection, table: TableName, fields: Sequence[Field]
    ) -> AbstractContextManager[Result]:
        from airflow_redcap_etl.databases.sqlite.table_reading import has_row_ids, read_joined

        if has_row_ids(connection, table):
            return read_joined(self.db, connection, table, fields)
        return super().read_table(connection, table, fields)

    def prepare_write(self, table: str | TableName, frame: "pl.DataFrame") -> Write:
        from airflow_redcap_etl.databases.sqlite.writing import prepare_insert

        return prepare_insert(self.db, table, frame)
