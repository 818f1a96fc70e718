"""Tables and columns as rules declare them. Stored digests depend on their JSON form."""

from collections.abc import Collection
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec import Struct

from airflow_redcap_etl.databases.schema import (
    Field,
    ForeignKey,
    StandardType,
    TableName,
    TableSchema,
    standard_type,
)
from airflow_redcap_etl.databases.views import LabelView

if TYPE_CHECKING:
    from airflow_redcap_etl.databases.staging import Layout


def free_name(name: str, ending: str, taken: Collection[str]) -> str:
    """Add the ending to a name until it is not among the ``taken``, which are in lower case."""
    while name.lower() in taken:
        name += ending
    return name


class Column(Struct, frozen=True, omit_defaults=True):
    name: str
    type: StandardType  # "auto" is a self-numbering primary key
    size: int | None = None  # characters, or the digits of a second
    comment: str = ""


class Table(Struct, frozen=True, omit_defaults=True, dict=True):
    """In a keyed table the first column is its key and, if it has a parent, the second the link."""

    name: str
    columns: tuple[Column, ...]
    parent: str | None = None
    natural_key: int = 0  # how many of its first columns are the key; 0 if rows are numbered

    @property
    def key(self) -> str:
        return self.columns[0].name

    @property
    def link(self) -> str:
        return self.columns[1].name

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @cached_property
    def schema(self) -> TableSchema:
        """Return the table as the engine takes it. A link is named like its parent's key."""
        fields = tuple(
            Field(c.name, standard_type(c.type, c.size), comment=c.comment) for c in self.columns
        )
        links = (
            [ForeignKey((self.link,), TableName(self.parent), (self.link,))] if self.parent else []
        )
        key = tuple(self.names[: self.natural_key or 1])
        return TableSchema(TableName(self.name), fields, key, foreign_keys=tuple(links))


class DeclaredLayout(Struct, frozen=True):
    """The tables of one database, parents first, with the config's options for them."""

    tables: tuple[Table, ...]
    views: tuple[LabelView, ...]
    primary_keys: bool
    foreign_keys: bool
    exact_files: bool

    def for_engine(self) -> "Layout":
        from airflow_redcap_etl.databases.staging import Layout  # it imports SQLAlchemy

        tables = tuple(table.schema for table in self.tables)
        options = (self.primary_keys, self.foreign_keys, self.exact_files)
        is_natural = any(table.natural_key for table in self.tables)
        return Layout(tables, self.views, *options, natural_keys=is_natural)
