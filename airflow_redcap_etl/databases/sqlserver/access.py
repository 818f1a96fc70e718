"""SQL Server's types and catalog, and rows in by bulk copy."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from datetime import UTC, date, datetime, time
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import Any

import polars as pl
import sqlalchemy as sa

from airflow_redcap_etl.databases.access import Access, KeyColumn, Result, Write, integer_name
from airflow_redcap_etl.databases.cursors import read_values
from airflow_redcap_etl.databases.schema import DataType, Field, TableName, integer
from airflow_redcap_etl.databases.sqlserver.adapter import EXACT, MAX_NVARCHAR

BULK_ROWS = 10_000
INSERT_ROWS = 1000  # the most that VALUES may list
MAX_DIGITS = 38
MAX_KEY_CHARACTERS = 450
MAX_VARBINARY = 8000
UTF8 = 65001
_ROUNDING = Context(MAX_DIGITS + 1, ROUND_HALF_UP)
_UNICODE = DataType("text", unit="UTF-16 units")
_NARROW = DataType("text", unit="bytes")
_ONE_BYTE_CODE_PAGES = {437, 850, 874, *range(1250, 1259)}

_FIELDS = """
SELECT c.name, TYPE_NAME(c.system_type_id), TYPE_NAME(c.user_type_id), c.max_length, c.precision,
       c.scale, c.is_nullable, OBJECT_DEFINITION(c.default_object_id), c.is_identity,
       c.is_computed, c.collation_name, CAST(COLLATIONPROPERTY(c.collation_name, 'CodePage') AS INT)
  FROM {}sys.columns c WHERE c.object_id = OBJECT_ID(:table) ORDER BY c.column_id
"""
_KEYS = """
SELECT CASE i.is_primary_key WHEN 1 THEN 'p' ELSE 'u' END, i.name,
       COL_NAME(c.object_id, c.column_id), NULL, NULL, NULL, c.key_ordinal
  FROM sys.indexes i
  JOIN sys.index_columns c ON c.object_id = i.object_id AND c.index_id = i.index_id
 WHERE i.object_id = OBJECT_ID(:table) AND i.is_unique = 1 AND i.has_filter = 0
   AND c.key_ordinal > 0
UNION ALL
SELECT 'f', OBJECT_NAME(k.constraint_object_id), COL_NAME(k.parent_object_id, k.parent_column_id),
       NULLIF(OBJECT_SCHEMA_NAME(k.referenced_object_id), OBJECT_SCHEMA_NAME(k.parent_object_id)),
       OBJECT_NAME(k.referenced_object_id),
       COL_NAME(k.referenced_object_id, k.referenced_column_id), k.constraint_column_id
  FROM sys.foreign_key_columns k WHERE k.parent_object_id = OBJECT_ID(:table)
 ORDER BY 1, 2, 7
"""
_PARTITION_FUNCTION = """
SELECT f.name FROM sys.indexes i JOIN sys.partition_schemes s ON s.data_space_id = i.data_space_id
  JOIN sys.partition_functions f ON f.function_id = s.function_id
 WHERE i.object_id = OBJECT_ID(:table) AND i.index_id < 2
"""
# Bulk copy obeys either constraints or triggers. Rows that refer to each other need their order.
_OBSTACLES = """
SELECT (SELECT COUNT(*) FROM sys.triggers WHERE parent_id = OBJECT_ID(:table)),
       (SELECT COUNT(*) FROM sys.foreign_keys
         WHERE parent_object_id = OBJECT_ID(:table) AND referenced_object_id = parent_object_id)
"""


class SqlServerAccess(Access):
    holding_query = "SELECT TOP 1 1 FROM {} WITH (TABLOCK, HOLDLOCK)"
    named_types = {  # noqa: RUF012
        "bit": DataType("boolean"),
        "tinyint": integer(8, signed=False),
        "smallint": integer(16),
        "int": integer(32),
        "bigint": integer(64),
        **dict.fromkeys(("decimal", "numeric"), DataType("decimal", 18, 0)),
        "money": DataType("decimal", 19, 4),
        "smallmoney": DataType("decimal", 10, 4),
        "real": DataType("float", 32),
        "float": DataType("float"),
        **dict.fromkeys(("char", "varchar", "text"), _NARROW),
        **dict.fromkeys(("nchar", "nvarchar", "ntext"), _UNICODE),
        **dict.fromkeys(("binary", "varbinary", "image", "timestamp"), DataType("binary")),
        "date": DataType("date"),
        "time": DataType("time", scale=7),
        "smalldatetime": DataType("datetime", scale=0, low="1900-01-01", high="2079-06-06"),
        "datetime": DataType("datetime", scale=3, low="1753-01-01"),
        "datetime2": DataType("datetime", scale=7),
        "datetimeoffset": DataType("instant", scale=7),
    }

    def native_type(self, type_: DataType, is_key: bool = False) -> str:
        size, scale = type_.size, min(6 if type_.scale is None else type_.scale, 7)
        match type_.kind:
            case "integer":
                choices = ("SMALLINT", "INT", "BIGINT", "DECIMAL(20, 0)")
                return integer_name(type_, self.named_types, choices)
            case "bits":
                return "BIGINT" if (size or 64) < 64 else "DECIMAL(20, 0)"
            case "decimal" if size and 0 <= (type_.scale or 0) <= min(size, MAX_DIGITS):
                return f"DECIMAL({min(size, MAX_DIGITS)}, {type_.scale or 0})"
            case "decimal":
                return f"DECIMAL({MAX_DIGITS}, 18)"
            case "binary":
                most = 2 * MAX_KEY_CHARACTERS if is_key else "MAX"
                return f"VARBINARY({size if size and size <= MAX_VARBINARY else most})"
            case "time" | "datetime" | "instant":
                names = {"time": "TIME", "datetime": "DATETIME2", "instant": "DATETIMEOFFSET"}
                return f"{names[type_.kind]}({scale})"
            case "boolean" | "float" | "date":
                return {"boolean": "BIT", "float": "FLOAT", "date": "DATE"}[type_.kind]
        # A character may take two units.
        units = (size or MAX_NVARCHAR + 1) * (2 if type_.unit == "characters" else 1)
        if is_key:  # values that differ where they come from must not collide here
            return f"NVARCHAR({min(units, MAX_KEY_CHARACTERS)}) {EXACT}"
        return f"NVARCHAR({units if units <= MAX_NVARCHAR else 'MAX'})"

    def self_numbering(self, column: str, type_: str) -> str:
        return f"{column} {type_} NOT NULL IDENTITY(1, 1)"

    def fields(self, connection: sa.Connection, table: TableName) -> list[Field]:
        home = "tempdb." if _is_temporary(table) else ""
        name = f"tempdb..{self.db.quote(table.name)}" if home else self.db.quote(table)
        rows = connection.execute(sa.text(_FIELDS.format(home)), {"table": name})
        return [self._field(row) for row in rows]

    def _field(self, row: Sequence[Any]) -> Field:
        name, base, alias, length, digits, scale, nullable, default, is_auto, *rest = row
        is_computed, collation, code_page = rest
        native = base if base in self.named_types else alias or base
        if native in ("decimal", "numeric"):
            native += f"({digits}, {scale})"
        elif native in ("time", "datetime2", "datetimeoffset"):
            native += f"({scale})"
        elif native.endswith(("char", "binary")):
            native += f"({'max' if length < 0 else length // (2 if native[0] == 'n' else 1)})"
        type_ = self.type_of(native)
        if type_.unit == "bytes" and code_page in _ONE_BYTE_CODE_PAGES:
            type_ = replace(type_, encoding=f"cp{code_page}", unit="characters")
        elif type_.unit == "bytes" and code_page != UTF8:
            type_ = replace(type_, unit="characters")
        is_computed = bool(is_computed) or native == "timestamp"  # a row's version
        return Field(
            name, type_, native, bool(nullable), default, bool(is_auto), is_computed, collation
        )

    def keys(self, connection: sa.Connection, table: TableName) -> list[KeyColumn]:
        rows = connection.execute(sa.text(_KEYS), {"table": self.db.quote(table)})
        return [KeyColumn(*row[:-1]) for row in rows]

    def create_temporary(self, connection: sa.Connection, name: str, body: str) -> TableName:
        self.db.execute(connection, f"CREATE TABLE {self.db.quote('#' + name)} ({body})")
        return TableName(f"#{name}")

    def read(self, connection: sa.Connection, sql: str) -> AbstractContextManager[Result]:
        return read_values(connection, sql)

    def prepare_write(self, table: str | TableName, frame: pl.DataFrame) -> Write:
        return lambda connection: self._write(connection, TableName.of(table), frame)

    def _write(self, connection: sa.Connection, table: TableName, frame: pl.DataFrame) -> None:
        known = {field.name.lower(): field for field in self.fields(connection, table)}
        fields = [known[name.lower()] for name in frame.columns]
        by_insert = self._unsuited_to_bulk_copy(connection, table, frame, list(known.values()))
        if (copied := frame.filter(~by_insert)).height:
            places = [list(known).index(name.lower()) + 1 for name in frame.columns]
            driver: Any = connection.connection.driver_connection
            rows = zip(*map(_values, copied, fields), strict=True)
            try:
                driver.bulk_copy(
                    self.db.quote(table), rows, places, BULK_ROWS, check_constraints=True
                )
            except BaseException:
                connection.invalidate()  # it is left in the middle of a message
                raise
        into = f"INSERT INTO {self.db.quote(table)} ({self.db.quote_all(frame.columns)}) VALUES "
        for some in frame.filter(by_insert).iter_slices(INSERT_ROWS):
            rows = zip(*map(_values, some, fields), strict=True)
            lists = (f"({', '.join(map(self._literal, row))})" for row in rows)
            with self._given_numbers(connection, table, fields):
                self.db.execute(connection, into + ", ".join(lists))

    def _literal(self, value: Any) -> str:
        """Write a value, as text if VALUES would round the column's rows to one common type."""
        if isinstance(value, datetime) and value.tzinfo:
            return f"'{value.isoformat()}'"
        return self.db.literal(f"{value:f}" if isinstance(value, Decimal) else value)

    def _unsuited_to_bulk_copy(
        self, connection: sa.Connection, table: TableName, frame: pl.DataFrame, fields: list[Field]
    ) -> pl.Series:
        """Find the rows that bulk copy would change by trimming, or by a NUL or a default."""
        given = {values.name.lower(): values for values in frame}
        rows = pl.repeat(False, frame.height, eager=True)
        is_unusual, is_ordered = _is_temporary(table), False
        for field in fields:
            is_unusual |= field.is_computed or field.type.kind == "other"
            is_unusual |= field.native in ("smalldatetime", "money", "smallmoney")
            if (values := given.get(field.name.lower())) is None:
                is_unusual |= field.default is not None
                is_ordered |= field.is_auto
                continue
            if field.default is not None:
                rows |= values.is_null()
            if values.dtype == pl.String:
                rows |= values.str.contains("\0| $").fill_null(False)
        if not is_unusual:
            found = connection.execute(sa.text(_OBSTACLES), {"table": self.db.quote(table)})
            triggers, own_links = found.one()
            is_unusual = bool(triggers or ((own_links or is_ordered) and rows.any()))
        return rows | is_unusual

    @contextmanager
    def _given_numbers(
        self, connection: sa.Connection, table: TableName, fields: Sequence[Field]
    ) -> Iterator[None]:
        if not any(field.is_auto for field in fields):
            yield
            return
        self.db.execute(connection, f"SET IDENTITY_INSERT {self.db.quote(table)} ON")
        try:
            yield
        except BaseException:
            connection.invalidate()  # the setting would outlive the rollback
            raise
        self.db.execute(connection, f"SET IDENTITY_INSERT {self.db.quote(table)} OFF")

    def copy_rows(
        self,
        connection: sa.Connection,
        source: TableName,
        table: TableName,
        fields: list[Field],
        where: str = "1 = 1",
    ) -> None:
        with self._given_numbers(connection, table, fields):
            super().copy_rows(connection, source, table, fields, where)

    def partition_clause(self, scheme: str, column: str) -> str:
        return f" ON {self.db.quote(scheme)}({self.db.quote(column)})"

    def replace_partition(
        self,
        connection: sa.Connection,
        table: TableName,
        staged: TableName,
        column: str,
        value: str,
    ) -> None:
        """Switch in the partition, whose number comes from the table's partition function."""
        db, live = self.db, self.db.quote(table)
        function = connection.scalar(sa.text(_PARTITION_FUNCTION), {"table": live})
        if function:
            place = f"$PARTITION.{db.quote(function)}"
            number = db.execute(connection, f"SELECT {place}({db.literal(value)})").scalar_one()
            key = db.quote(column)
            others = (
                f"SELECT TOP 1 1 FROM {live} WHERE {place}({key}) = {number}"
                f" AND ({key} <> {db.literal(value)} OR {key} IS NULL)"
            )
        if not function or db.execute(connection, others).first():  # they must not go with it
            super().replace_partition(connection, table, staged, column, value)
            return
        db.execute(connection, f"TRUNCATE TABLE {live} WITH (PARTITIONS ({number}))")
        switch = f"SWITCH PARTITION {number} TO {live} PARTITION {number}"
        db.execute(connection, f"ALTER TABLE {db.quote(staged)} {switch}")


def _is_temporary(table: TableName) -> bool:
    return table.name.startswith("#")


def _values(values: pl.Series, field: Field) -> list[Any]:
    """Return the values as the Python type that the driver wants for the column."""
    kind, cells = field.type.kind, values.to_list()
    step = Decimal(1).scaleb(-(field.type.scale or 0))
    convert: Any = {
        "decimal": lambda cell: Decimal(cell).quantize(step, context=_ROUNDING),
        "date": date.fromisoformat,
        "time": lambda cell: time.fromisoformat(cell if cell[1] != ":" else f"0{cell}"),
        "datetime": datetime.fromisoformat,
        "instant": _aware,
    }.get(kind)
    if not convert or values.dtype.is_temporal():
        return cells
    return [None if cell is None else convert(cell) for cell in cells]


def _aware(text: str) -> datetime:
    moment = datetime.fromisoformat(text)
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
