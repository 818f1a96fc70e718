"""MySQL's types and catalog, and rows in by multi-row INSERT."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa

from airflow_redcap_etl.core.background import interruptibly
from airflow_redcap_etl.databases.access import Access, KeyColumn, Result, Write, integer_name
from airflow_redcap_etl.databases.mysql.adapter import COMPACT_KEY_CHARACTERS, SCHEMA
from airflow_redcap_etl.databases.mysql.connector import as_text, number_and_text
from airflow_redcap_etl.databases.schema import DataType, Field, TableName, integer

if TYPE_CHECKING:
    import polars as pl

    from airflow_redcap_etl.databases.mysql import MySql

NO_SUCH_TABLE = {1049, 1146}
MAX_VARCHAR = 1000  # longer ones soon fill the 65,535 bytes that a row's columns may declare
MAX_KEY_CHARACTERS = 255
_INTEGERS = {"tinyint": 8, "smallint": 16, "mediumint": 24, "int": 32, "bigint": 64}
_LOB_BYTES = {"tiny": 2**8 - 1, "": 2**16 - 1, "medium": 2**24 - 1, "long": None}
# Character sets narrower than Unicode. The server judges the rarer ones.
_ENCODINGS = {"latin1": "cp1252", "ascii": "ascii"}
_BMP_ONLY = ("utf8", "utf8mb3", "ucs2")

_FOREIGN_KEYS = f"""
SELECT 'f', constraint_name, column_name, NULLIF(referenced_table_schema, table_schema),
       referenced_table_name, referenced_column_name
  FROM information_schema.key_column_usage
 WHERE table_schema = {SCHEMA} AND table_name = :name AND referenced_table_name IS NOT NULL
 ORDER BY constraint_name, ordinal_position
"""
# Only MariaDB has formulas that it does not mark as generated, and it puts constants in quotes.
_HAS_FORMULA = """
SELECT VERSION() LIKE '%MariaDB%' AND LEFT(column_default, 1) <> CHAR(39)
  FROM information_schema.columns
 WHERE table_schema = COALESCE(NULLIF(:schema, ''), DATABASE())
   AND table_name = :table AND column_name = :column
"""


class MySqlAccess(Access):
    db: "MySql"
    foreign_key_switch = "SET foreign_key_checks = {}"
    server_database = "information_schema"
    sessions_read_faster = True  # as they have a faster driver
    snapshot_statements = (
        "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ",
        "START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY",
    )
    named_types = {  # noqa: RUF012
        **{name: integer(bits) for name, bits in _INTEGERS.items()},
        **{f"{name} unsigned": integer(bits, signed=False) for name, bits in _INTEGERS.items()},
        **{f"{n}text": DataType("text", size, unit="bytes") for n, size in _LOB_BYTES.items()},
        **{f"{n}blob": DataType("binary", size) for n, size in _LOB_BYTES.items()},
        **dict.fromkeys(("char", "varchar", "enum", "set"), DataType("text")),
        **dict.fromkeys(("binary", "varbinary", "geometry", "point"), DataType("binary")),
        **dict.fromkeys(("float", "float unsigned"), DataType("float", 32)),
        **dict.fromkeys(("double", "double unsigned"), DataType("float")),
        "year": DataType("integer", low=0, high=2155),
        "bit": DataType("bits", 1),
        "decimal": DataType("decimal", 10, 0),
        "decimal unsigned": DataType("decimal", 10, 0, low=0),
        "date": DataType("date"),
        "time": DataType("time", scale=0, low=-838, high=838),
        "datetime": DataType("datetime", scale=0),
        "timestamp": DataType("datetime", scale=0, low="1969-12-31", high="2106-02-07"),
    }

    def type_of(self, native: str) -> DataType:
        return super().type_of(re.sub(r"(?s)\('.*| zerofill| /\*.*", "", native))

    def native_type(self, type_: DataType, is_key: bool = False) -> str:
        size, scale = type_.size, min(6 if type_.scale is None else type_.scale, 6)
        is_short = size is not None and size <= MAX_VARCHAR
        match type_.kind:
            case "integer":
                choices = ("SMALLINT", "INT", "BIGINT", "BIGINT UNSIGNED")
                return integer_name(type_, self.named_types, choices)
            case "boolean" | "bits":
                return "TINYINT(1)" if type_.kind == "boolean" else f"BIT({size or 64})"
            case "decimal" if size and size <= 65 and 0 <= (type_.scale or 0) <= min(size, 30):
                return f"DECIMAL({size}, {type_.scale or 0})"
            case "decimal":
                return "DECIMAL(65, 30)"
            case "float":
                return "DOUBLE"
            case "binary" if is_short or is_key:
                return f"VARBINARY({size if is_short else MAX_KEY_CHARACTERS})"
            case "binary":
                return "LONGBLOB"
            case "date":
                return "DATE"
            case "time":
                return f"TIME({scale})"
            case "datetime" | "instant":
                return f"DATETIME({scale})"
        if is_key:  # values that differ where they come from must not collide here
            most = COMPACT_KEY_CHARACTERS if self.db.server.has_compact_rows else MAX_KEY_CHARACTERS
            return f"VARCHAR({min(size or most, most)}) COLLATE utf8mb4_bin"
        return f"VARCHAR({size})" if is_short else "LONGTEXT"

    def self_numbering(self, column: str, type_: str) -> str:
        return f"{column} {type_} NOT NULL AUTO_INCREMENT"

    def fields(self, connection: sa.Connection, table: TableName) -> list[Field]:
        try:  # information_schema lacks temporary tables
            rows = self.db.execute(connection, f"SHOW FULL COLUMNS FROM {self.db.quote(table)}")
        except sa.exc.DBAPIError as error:
            if number_and_text(error.orig)[0] in NO_SUCH_TABLE:
                return []
            raise
        return [self._field(connection, table, as_text(row)) for row in rows.all()]

    def _field(self, connection: sa.Connection, table: TableName, row: Sequence[Any]) -> Field:
        name, native, collation, null, _, default, extra = row[:7]
        charset = (collation or "").partition("_")[0]
        type_ = replace(
            self.type_of(native), encoding=_ENCODINGS.get(charset), is_bmp_only=charset in _BMP_ONLY
        )
        is_sql = default and ("DEFAULT_GENERATED" in extra or re.match(r"b'|\w+\(.*\)$", default))
        if is_sql and type_.kind == "text" and "DEFAULT_GENERATED" not in extra:
            # The text 'dose(mg)' is shown just as the call uuid() is.
            given = {"schema": table.schema, "table": table.name, "column": name}
            is_sql = connection.scalar(sa.text(_HAS_FORMULA), given)
        is_word = type_.kind in ("text", "date", "time", "datetime") and default is not None
        return Field(
            name,
            type_,
            native,
            nullable=null == "YES",
            default=self.db.literal(default) if is_word and not is_sql else default,
            is_auto="auto_increment" in extra,
            is_computed=bool(re.search("VIRTUAL|STORED|PERSISTENT", extra)),
            collation=collation,
        )

    def keys(self, connection: sa.Connection, table: TableName) -> list[KeyColumn]:
        parts = self.db.execute(connection, f"SHOW INDEX FROM {self.db.quote(table)}").all()
        ignored = {p.Key_name for p in parts if int(p.Non_unique) or p.Column_name is None}
        unique = [
            KeyColumn("p" if p.Key_name == "PRIMARY" else "u", p.Key_name, p.Column_name)
            for p in parts
            if p.Key_name not in ignored
        ]
        foreign = connection.execute(sa.text(_FOREIGN_KEYS), table._asdict())
        return unique + [KeyColumn(*row) for row in foreign]

    def new_keys(
        self, connection: sa.Connection, table: TableName, key: Field, count: int
    ) -> range:
        db = self.db
        sql = "SELECT @@auto_increment_increment, @@auto_increment_offset"
        step, offset = db.execute(connection, sql).one()
        # MySQL 8 answers information_schema from a cache that may be a day old.
        definition = db.execute(connection, f"SHOW CREATE TABLE {db.quote(table)}").one()[1]
        counter = re.search(r"^\) ENGINE=\w+ AUTO_INCREMENT=(\d+)", definition, re.MULTILINE)
        first = int(counter[1]) if counter else (self.highest(connection, table, key) or 0) + 1
        first += (offset - first) % step
        return range(first, first + count * step, step)

    def drop_temporary(self, connection: sa.Connection, table: TableName) -> None:
        self.db.execute(connection, f"DROP TEMPORARY TABLE {self.db.quote(table)}")  # no commit

    @contextmanager
    def read(self, connection: sa.Connection, sql: str) -> Iterator[Result]:
        from airflow_redcap_etl.databases.mysql.reading import read_raw, without_zero_dates

        blanks_zero_dates = dict(self.db.address.options).get("zero_dates") == "null"
        with read_raw(connection, sql) as result:
            yield without_zero_dates(result) if blanks_zero_dates else result

    def prepare_write(self, table: str | TableName, frame: "pl.DataFrame") -> Write:
        from airflow_redcap_etl.databases.mysql.values import value_lists

        db = self.db
        head = f"INSERT INTO {db.quote(table)} ({db.quote_all(frame.columns)}) VALUES (".encode()
        lists = list(value_lists(frame, db.server.max_packet - len(head) - 1024))

        def insert(connection: sa.Connection) -> None:
            cursor = connection.connection.cursor()
            if has_escapes := any(b"\\" in values for values in lists):
                cursor.execute(r"SELECT LENGTH('\\')")  # the session may be a user's, in any mode
                has_escapes = cursor.fetchall()[0][0] == 1
            for values in lists:
                cursor.execute(head + (values.replace(b"\\", b"\\\\") if has_escapes else values))

        return lambda connection: interruptibly(partial(insert, connection))
