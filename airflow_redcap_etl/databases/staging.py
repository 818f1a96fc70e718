"""Tables filled out of sight, then switched with the live ones all at once."""

import hashlib
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Self

import sqlalchemy as sa
from msgspec import Struct

from airflow_redcap_etl.core.background import one_ahead
from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.databases.schema import TableName, TableSchema
from airflow_redcap_etl.databases.views import LabelView, view_query

if TYPE_CHECKING:
    import polars as pl

    from airflow_redcap_etl.databases.adapter import Adapter

OWN_PREFIX = "_etl_"
ROWS_A_WRITE = 10_000  # the server works on these while the next are prepared


class DiskFullError(EtlError):
    """There is no room for the staging, nor for the state that is kept on the same disk."""


def short_hash(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=6).hexdigest()


class Layout(Struct, frozen=True):
    """Tables that are published together, parents first."""

    tables: tuple[TableSchema, ...] = ()
    views: tuple[LabelView, ...] = ()
    primary_keys: bool = False
    foreign_keys: bool = False
    exact_files: bool = False  # write text that a spreadsheet would run as it is
    staged_names: dict[str, str] = {}  # for tables whose staging users' SQL knows by name
    natural_keys: bool = False  # so they are declared even where none can be added later

    @property
    def schema(self) -> str:
        """Return the schema that all its tables share, or a blank for the connection's own."""
        return self.tables[0].name.schema if self.tables else ""

    def table(self, name: str) -> TableSchema:
        return next(table for table in self.tables if table.local_name == name)

    def bare(self) -> "Layout":
        """Return the same tables without keys or views, as rows are staged for a merge."""
        return Layout(self.tables, staged_names=self.staged_names)


class Staging:
    """The hidden tables of one load. ``number`` orders an owner's loads; ``salt`` is unique."""

    keys_come_first = False
    switch_outlives_rollback = False

    def __init__(self, db: "Adapter", owner: str, number: int, salt: str, layout: Layout) -> None:
        self.db = db
        self.owner = owner
        self.layout = layout
        self.number = number
        self.salt = salt
        self.prefix = f"{OWN_PREFIX}s{short_hash(owner)}_"

    def name(self, table: str) -> str:
        # Hashed, because long names truncate alike.
        hashed = f"{self.prefix}{self.number}_{short_hash(self.salt, table)}"
        return self.layout.staged_names.get(table, hashed)

    def table(self, name: str) -> TableName:
        """Return the full name of the staging table for this live one."""
        return TableName(self.name(name), self.layout.schema)

    def _staged(self, table: TableSchema) -> TableSchema:
        return replace(table, name=self.table(table.local_name))

    def with_layout(self, layout: Layout) -> Self:
        return type(self)(self.db, self.owner, self.number, self.salt, layout)

    def discard(self, connection: sa.Connection) -> None:
        """Drop the staging tables of this layout alone."""
        self.db.drop_tables(
            connection, [self.table(table.local_name) for table in self.layout.tables]
        )

    def create(self, connection: sa.Connection) -> None:
        for table in self.layout.tables:
            keys = self.key_clauses(table) if self._creates_keys else []
            self.db.create_table(connection, self._staged(table), keys)

    @property
    def _creates_keys(self) -> bool:
        return self.keys_come_first or not self.db.capabilities.has_constraints

    def key_clauses(self, table: TableSchema, live: bool = False) -> list[str]:
        if not (self.db.capabilities.has_constraints or self.layout.natural_keys):
            return []
        quote, clauses = self.db.quote, []
        # MySQL's foreign-key names are database-wide, and PostgreSQL's index names schema-wide.
        constraint = f"CONSTRAINT {OWN_PREFIX}{short_hash(self.name(table.local_name), live)}"
        if self.layout.primary_keys:
            clauses.append(f"{constraint}_pk PRIMARY KEY ({self.db.quote_all(table.primary_key)})")
        if self.layout.foreign_keys and table.parent:
            parent = self.layout.table(table.parent)
            target = quote(parent.local_name if live else self.name(parent.local_name))
            clauses.append(
                f"{constraint}_fk FOREIGN KEY ({quote(table.link)})"
                f" REFERENCES {target} ({quote(parent.key)})"
            )
        return clauses

    def add_keys(self, connection: sa.Connection) -> None:
        for table in () if self._creates_keys else self.layout.tables:
            for clause in self.key_clauses(table):
                name = self.db.quote(self.name(table.local_name))
                self.db.execute(connection, f"ALTER TABLE {name} ADD {clause}")

    def begin_part(self, part: str) -> None:
        """Forget what an interrupted attempt wrote. A transaction does this by itself."""

    def write(
        self,
        connection: sa.Connection,
        frames: Iterable[tuple[TableSchema, "pl.DataFrame"]],
        part: str,
    ) -> int:
        """Append rows. Return how many cells were changed to stay text in a spreadsheet."""
        prepare = self.db.access.prepare_write
        writes = (
            (table, prepare(self.name(table.local_name), rows))
            for table, frame in frames
            for rows in frame.iter_slices(ROWS_A_WRITE)
        )
        for table, write in one_ahead(writes):
            with self.db.naming_if_too_wide(table):
                write(connection)
        return 0

    def read(self, connection: sa.Connection, table: TableSchema) -> Iterator[tuple[Any, ...]]:
        return self.db.read(connection, self._staged(table))

    def add(self, connection: sa.Connection, table: TableSchema, frame: "pl.DataFrame") -> None:
        """Stage a whole small table that is not part of the layout."""
        self.db.drop_tables(connection, [self.name(table.local_name)])
        self.db.create_table(connection, self._staged(table))
        self.write(connection, [(table, frame)], "all")

    def switch(
        self, connection: sa.Connection, added: Sequence[TableSchema], old_views: Collection[str]
    ) -> None:
        """Make the staged tables the live ones. Call ``complete`` next."""
        db = self.db
        tables = [table.local_name for table in (*self.layout.tables, *added)]
        views = {*old_views, *(view.name for view in self.layout.views)}
        with db.recreating(connection, [*views, *tables], self.layout.schema):
            self.drop_views(connection, views)
            db.drop_tables(connection, [TableName(table, self.layout.schema) for table in tables])
            self._put_in_place(connection, added)
            self.create_views(connection)

    def _put_in_place(self, connection: sa.Connection, added: Sequence[TableSchema]) -> None:
        for table in (*self.layout.tables, *added):
            self.db.rename_table(connection, self.table(table.local_name), table.local_name)

    def has_switched(self, connection: sa.Connection) -> bool:
        """Say whether a switch outlived its transaction, as it can without transactional DDL."""
        return False

    def complete(self, connection: sa.Connection) -> None:
        """Do what must follow a switch but cannot be part of it. This is safe to repeat."""

    def expose(
        self, connection: sa.Connection, name: str, query: sa.Select[*tuple[Any, ...]]
    ) -> None:
        """Let users read one of our own tables in the way they read theirs."""

    def drop_views(self, connection: sa.Connection, names: Collection[str]) -> None:
        for name in names:
            self.db.execute(connection, f"DROP VIEW IF EXISTS {self.db.quote(name)}")

    def create_views(self, connection: sa.Connection) -> None:
        for view in self.layout.views:
            self.db.replace_view(connection, view.name, view_query(self.db, view))

    def drop(self, connection: sa.Connection, oldest: int = 0) -> None:
        """Drop this load's staging and that of the owner's earlier loads, never a later one's."""
        schema = self.layout.schema
        names = [n for n in self.db.relations(connection, schema) if self.is_spent(n, oldest)]
        if names:
            self.db.drop_tables(connection, [TableName(name, schema) for name in names])

    def free_disk(self) -> None:
        """Drop all the owner's unpublished staging, where that can be done without any write."""

    def is_spent(self, name: str, oldest: int) -> bool:
        """Say whether a name is the staging of one of the loads from ``oldest`` to this one."""
        return oldest <= self._load_of(name) <= self.number

    def loads(self, connection: sa.Connection) -> set[int]:
        """Return the numbers of this load and the owner's earlier ones, if they have staging."""
        return {self._load_of(name) for name in self._names(connection) if self.is_spent(name, 0)}

    def _names(self, connection: sa.Connection) -> Iterable[str]:
        return self.db.relations(connection, self.layout.schema)

    def _load_of(self, name: str) -> int:
        match = re.match(rf"{self.prefix}(\d+)_", name)
        return int(match[1]) if match else -1


def open_staging(db: "Adapter", owner: str, number: int, salt: str, layout: Layout) -> Staging:
    """Return the staging of the kind that this database needs."""
    staging: Staging = resolve_name(db.staging_class)(db, owner, number, salt, layout)
    return staging
