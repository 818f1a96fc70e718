"""The half of an adapter that deals in rows, and in tables that are not ours.

Polars is imported only where rows are moved, so that steps which ask the catalog start faster.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from operator import itemgetter, length_hint
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import sqlalchemy as sa

from airflow_redcap_etl.databases.dialect import Dialect
from airflow_redcap_etl.databases.schema import DataType, Field, TableName

if TYPE_CHECKING:
    import polars as pl

FRAME_BYTES = 8 << 20  # of values in one frame, so that memory stays flat however long rows are
FRAME_CELLS = 1_000_000
ROWS_UNMEASURED = 16  # fetched at once; measuring each row would be slow
_SIZES = re.compile(r"\s*\(([^)]*)\)")
Write = Callable[[sa.Connection], None]
Fetch = Callable[[int], Sequence[Sequence[Any]]]  # up to so many more rows
Measure = Callable[[Sequence[Sequence[Any]]], int]  # about how many bytes these rows hold
Rights = Literal["none", "read", "write"]


class Result(NamedTuple):
    fields: Sequence[Field]
    frames: "Iterator[pl.DataFrame]"  # whatever their columns' names


class KeyColumn(NamedTuple):
    kind: str  # p(rimary), u(nique) or f(oreign)
    key: str
    column: str
    parent_schema: str | None = None  # None if it is the table's own
    parent: str | None = None
    parent_column: str | None = None


class Access(ABC):
    named_types: ClassVar[Mapping[str, DataType]]  # with the sizes that they have if given none
    unknown_type: ClassVar[DataType] = DataType("other")
    foreign_key_switch: ClassVar[str | None] = None  # for a session; takes 1 or 0
    keeping_numbers: ClassVar[str] = ""  # the clause that lets an INSERT fill an identity column
    server_database: ClassVar[str | None] = None  # one to connect to when creating another
    opens_any_schema: ClassVar[bool] = False  # whether an address's schema is honoured
    # These begin a transaction that sees one moment, and keep a table from being replaced in it.
    snapshot_statements: ClassVar[tuple[str, ...]] = ()
    holding_query: ClassVar[str] = "SELECT 1 FROM {} LIMIT 1"
    sessions_read_faster: ClassVar[bool] = False  # than db.reading(), when tables are read whole

    def __init__(self, db: Dialect) -> None:
        self.db = db

    def type_of(self, native: str) -> DataType:
        """Parse a type in this database's spelling, such as ``varchar(20)``."""
        name = " ".join(_SIZES.sub(" ", native).lower().split())
        found = self.named_types.get(name, self.unknown_type)
        if not (given := _SIZES.search(native)):
            return found
        first, second, *_ = (*map(int, re.findall(r"-?\d+", given[1])), None, None)
        if found.kind in ("time", "datetime", "instant"):
            return replace(found, scale=first)
        if found.kind == "decimal":
            return replace(found, size=first, scale=second or 0)
        if found.kind == "bits" and first == 1:
            return DataType("boolean")
        return replace(found, size=first) if found.kind in ("text", "binary", "bits") else found

    @abstractmethod
    def native_type(self, type_: DataType, is_key: bool = False) -> str:
        """Return the type here that holds all of this type's values, as far as one does."""

    def declared_type(self, field: Field) -> str:
        """Return how a column of this same database is declared."""
        return f"{field.native} COLLATE {field.collation}" if field.collation else field.native

    @abstractmethod
    def self_numbering(self, column: str, type_: str) -> str:
        """Define a key column that numbers new rows, but also takes given numbers."""

    @abstractmethod
    def fields(self, connection: sa.Connection, table: TableName) -> list[Field]:
        """Return the table's columns, or none if there is no such table."""

    def rights(self, connection: sa.Connection, table: TableName) -> Rights:
        """Say what the login may do with a table. It may write a missing one that it may create.

        Where the logins of a database do not have schemas of their own, each may write.
        """
        return "write"

    def replicate_without_key(self, connection: sa.Connection, table: TableName) -> None:  # noqa: B027
        """Let rows of a table that has no key be deleted, even if the table is replicated."""

    @abstractmethod
    def keys(self, connection: sa.Connection, table: TableName) -> list[KeyColumn]:
        """Return each key's columns in order. A unique index on whole, plain columns counts."""

    @abstractmethod
    def read(self, connection: sa.Connection, sql: str) -> AbstractContextManager[Result]: ...

    def read_table(
        self, connection: sa.Connection, table: TableName, fields: Sequence[Field]
    ) -> AbstractContextManager[Result]:
        """Read these columns of all of a table's rows, within the connection's transaction."""
        names = self.db.quote_all(field.name for field in fields)
        return self.read(connection, f"SELECT {names} FROM {self.db.quote(table)}")

    @abstractmethod
    def prepare_write(self, table: str | TableName, frame: "pl.DataFrame") -> Write:
        """Do the part of ``write`` that needs no connection, so that another thread can."""

    def write(
        self, connection: sa.Connection, table: str | TableName, frame: "pl.DataFrame"
    ) -> None:
        """Append rows by the fastest exact route, within the connection's transaction."""
        self.prepare_write(table, frame)(connection)

    def write_blobs(
        self, connection: sa.Connection, table: sa.Table, frame: "pl.DataFrame"
    ) -> None:
        """Append rows to one of our own tables that has only bytes, text and small integers."""
        self.write(connection, table.name, frame)

    def prepare_append(
        self, table: TableName, fields: Sequence[Field], frame: "pl.DataFrame"
    ) -> Write:
        """Prepare the write of a frame that has been coerced to these fields."""
        return self.prepare_write(table, frame)

    def copy_rows(
        self,
        connection: sa.Connection,
        source: TableName,
        table: TableName,
        fields: list[Field],
        where: str = "1 = 1",
    ) -> None:
        """Copy rows within this database, keeping the values of self-numbering columns."""
        db = self.db
        columns = db.quote_all(field.name for field in fields)
        into = f"INSERT INTO {db.quote(table)} ({columns}){self.keeping_numbers}"
        db.execute(connection, f"{into} SELECT {columns} FROM {db.quote(source)} WHERE {where}")

    def partition_clause(self, scheme: str, column: str) -> str:
        """Return what follows CREATE TABLE's bracket, where partitions can be switched."""
        return ""

    def replace_partition(
        self,
        connection: sa.Connection,
        table: TableName,
        staged: TableName,
        column: str,
        value: str,
    ) -> None:
        """Replace the rows that have this value by those of a table with the same columns."""
        db = self.db
        fields = [field for field in self.fields(connection, staged) if not field.is_computed]
        key = next((f.name for f in fields if f.name.lower() == column.lower()), column)
        chosen = f"{db.quote(key)} = {db.literal(value)}"
        db.execute(connection, f"DELETE FROM {db.quote(table)} WHERE {chosen}")
        self.copy_rows(connection, staged, table, fields)

    def highest(self, connection: sa.Connection, table: TableName, key: Field) -> int | None:
        sql = f"SELECT MAX({self.db.quote(key.name)}) FROM {self.db.quote(table)}"
        found: int | None = self.db.execute(connection, sql).scalar()
        return found

    def new_keys(
        self, connection: sa.Connection, table: TableName, key: Field, count: int
    ) -> Sequence[int]:
        """Return the keys that a self-numbering column would give its next rows, in rising order.

        Where they cannot be set aside, inserting the last one keeps others from the rest.
        """
        first = (self.highest(connection, table, key) or 0) + 1
        return range(first, first + count)

    def create_temporary(self, connection: sa.Connection, name: str, body: str) -> TableName:
        sql = f"CREATE TEMPORARY TABLE {self.db.quote(name)} ({body}){self.db.table_options}"
        self.db.execute(connection, sql)
        return TableName(name)

    def drop_temporary(self, connection: sa.Connection, table: TableName) -> None:
        self.db.drop_tables(connection, [table])


def dtype_of(type_: DataType) -> "pl.DataType":
    """Return the Polars type. What it cannot hold exactly, such as a zero date, stays text."""
    import polars as pl

    if type_.kind in ("integer", "bits"):
        is_huge = type_.kind == "bits" or int(type_.high or 0) >= 2**63
        return pl.UInt64() if is_huge else pl.Int64()
    plain = {"boolean": pl.Boolean(), "float": pl.Float64(), "binary": pl.Binary()}
    return plain.get(type_.kind, pl.String())


def integer_name(type_: DataType, names: Mapping[str, DataType], choices: Iterable[str]) -> str:
    """Return the first of the choices that covers the type's range, or else the last."""
    low = int(-(2**63) if type_.low is None else type_.low)
    high = int(2**63 - 1 if type_.high is None else type_.high)
    for name in choices:
        wide = names.get(name.lower())
        if wide and int(wide.low or 0) <= low and high <= int(wide.high or 0):
            break
    return name


def length_at(places: Iterable[int], rows: Sequence[Sequence[Any]]) -> int:
    """Return the total length of the values in the columns at these places."""
    length = 0
    for place in places:  # the hint is 0 for a number
        length += sum(map(length_hint, filter(None, map(itemgetter(place), rows))))
    return length


def capped(fetch: Fetch, measure: Measure, unmeasured: int = ROWS_UNMEASURED) -> Fetch:
    """Return a fetch that gives fewer rows than asked for, rather than too many bytes."""
    surplus: list[Sequence[Any]] = []
    step = unmeasured

    def fetch_capped(height: int) -> Sequence[Sequence[Any]]:
        nonlocal step
        rows: list[Sequence[Any]] = []
        size = 0
        while not surplus and len(rows) < height and size < FRAME_BYTES and (some := fetch(step)):
            added = measure(some)
            if added > FRAME_BYTES:
                surplus.extend(reversed(some))
                step = 1
            else:
                rows += some
                size += added
                step = unmeasured if added * ROWS_UNMEASURED < FRAME_BYTES else 1
        return rows or ([surplus.pop()] if surplus else [])

    return fetch_capped


def fetched(fetch: "Callable[[int], pl.DataFrame | None]", width: int) -> "Iterator[pl.DataFrame]":
    """Yield a cursor's frames, whose height grows from a few rows to what their size allows."""
    height = 64
    while (frame := fetch(height)) is not None:
        affordable = int(frame.height * FRAME_BYTES / (frame.estimated_size() + 1))
        height = max(1, min(height * 8, affordable, FRAME_CELLS // width))
        yield frame


def flattened(rows: Iterable[Sequence[Any]]) -> list[Any]:
    """Return the rows' cells as one list, which is much cheaper than transposing them."""
    cells: list[Any] = []
    for row in rows:
        cells += row
    return cells
