"""What a database can do and hold. Each adapter opens with these facts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from msgspec import Struct

from airflow_redcap_etl.databases.schema import StandardType

_OWN_TYPE_BYTES = {"boolean": 1, "bigint": 8, "time": 8, "timestamp": 8}


class Column(Protocol):
    """A column of a standard type, whose width can be worked out."""

    @property
    def name(self) -> str: ...

    @property
    def type(self) -> StandardType: ...

    @property
    def size(self) -> int | None: ...


class Storage(Struct, frozen=True):
    """What a destination can hold, for deciding which values do not fit."""

    is_text: bool = False  # numbers are written as the source spelled them
    enforces_sizes: bool = True  # of char and varchar
    counts_utf16: bool = False  # in those sizes, so that an emoji is two characters
    holds_nul: bool = True
    max_text_bytes: int | None = None


class RowLimit(Struct, frozen=True, kw_only=True):
    """A number of bytes that a table's columns share. Each also takes one bit, to mark a NULL."""

    max_bytes: int  # less the row's header
    fixed_bytes: dict[str, int]  # of each type that is not text
    text_bytes: int  # the most that a text takes before it is moved out of the row
    moved_bytes: int = 0  # what it takes afterwards
    inline_bytes: int = 0  # a column that is declared no larger than this is never moved
    keyless_bytes: int = 0  # of the hidden key in a table that has no primary key
    is_aligned: bool = False  # a fixed value starts at a multiple of its size
    is_utf16: bool = False
    reserves_fixed: bool = False  # a char is a fixed value too, and a NULL saves no room

    def fixed_width(self, column: Column) -> int | None:
        """Return the bytes of a column whose values all take the same room."""
        if column.type == "char" and self.reserves_fixed:
            return self._declared_bytes(column)
        if column.type == "datetime":  # two digits of a second take a byte
            return self.fixed_bytes[column.type] + ((column.size or 0) + 1) // 2
        return self.type_bytes(column.type)

    def type_bytes(self, name: StandardType) -> int | None:
        """Return the most bytes that a value of a type takes, or None if it is text."""
        return self.fixed_bytes.get(name) or _OWN_TYPE_BYTES.get(name)

    def is_inline(self, column: Column) -> bool:
        return 0 < self._declared_bytes(column) <= self.inline_bytes

    def width(self, column: Column) -> int:
        """Return the most bytes that a column takes, without padding."""
        if fixed := self.fixed_width(column):
            return fixed
        declared = self._declared_bytes(column)
        whole = declared + (2 if declared > 255 or self.is_utf16 else 1)  # with its length
        if self.is_inline(column):
            return whole
        return min(whole, self.text_bytes) if declared else self.text_bytes

    def room(self, columns: int, has_key: bool) -> int:
        """Return the bytes that are left for the values of so many columns."""
        return self.max_bytes - (columns + 7) // 8 - (0 if has_key else self.keyless_bytes)

    def holds(self, columns: Sequence[Column], has_key: bool) -> bool:
        """Return whether every possible row of these columns is within the limit."""
        used, alignment = 0, 1
        for column in columns:
            used += self.width(column)
            if self.is_aligned:
                needed = self.type_bytes(column.type) or 1
                used, alignment = used + max(needed - alignment, 0), needed
        return used <= self.room(len(columns), has_key)

    def _declared_bytes(self, column: Column) -> int:
        return (column.size or 0) * (2 if self.is_utf16 else 4)


class Limits(Struct, frozen=True, kw_only=True):
    """How long the names and how wide the tables of a destination can be."""

    name_bytes: int | None = None
    columns: int | None = None
    reserved_columns: tuple[str, ...] = ()  # names that no column may have, even in quotes
    definition: tuple[int, int] | None = None  # bytes for all names, and what each takes besides
    declared_rows: tuple[RowLimit, ...] = ()  # checked when a table is created
    stored_row: RowLimit | None = None  # checked when a row is written

    def can_create(self, columns: Sequence[Column], has_key: bool) -> bool:
        if self.columns and len(columns) > self.columns:
            return False
        if self.definition:
            most, extra = self.definition
            if sum(len(column.name.encode()) + extra for column in columns) > most:
                return False
        return all(limit.holds(columns, has_key) for limit in self.declared_rows)

    def may_overflow(self, columns: Sequence[Column], has_key: bool) -> bool:
        """Return whether a well-filled row would be refused."""
        return self.stored_row is not None and not self.stored_row.holds(columns, has_key)


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    storage: Storage
    limits: Limits
    has_sql: bool = True  # False for a folder of files
    has_limit_clause: bool = True  # SELECT ... LIMIT 1
    has_schemas: bool = True
    shared_schema: str = ""  # for a table that serves every schema
    has_constraints: bool = True
    has_transactional_ddl: bool = True
    has_user_variables: bool = False  # SET @name = ... lasts for the session
    deletes_with_joins: bool = False  # DELETE t FROM table t JOIN ...
    has_one_writer: bool = False  # so a transaction should not wait on the network
