"""Tables and views, described apart from any database. They can be stored as JSON."""

from typing import Literal

from msgspec import Struct

ColumnType = Literal["auto", "int", "float", "text", "char", "varchar", "date", "datetime"]


class Column(Struct, frozen=True, omit_defaults=True):
    name: str
    type: ColumnType  # "auto" is a self-numbering primary key
    size: int | None = None  # characters, or the digits of a second
    comment: str = ""


class Table(Struct, frozen=True, omit_defaults=True):
    """In a keyed table the first column is its key and, if it has a parent, the second the link."""

    name: str
    columns: tuple[Column, ...]
    parent: str | None = None

    @property
    def key(self) -> str:
        return self.columns[0].name

    @property
    def link(self) -> str:
        return self.columns[1].name

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]


class Label(Struct, frozen=True, array_like=True):
    code: int | str  # of the column's own type
    text: str
    only_where: tuple[str, str] | None = None  # another column, and the value it must have


class ViewColumn(Struct, frozen=True, omit_defaults=True):
    name: str
    labels: tuple[Label, ...] | None = None  # None shows the column as it is
    otherwise: str | None = None  # for a value that has no label


class LabelView(Struct, frozen=True):
    """A table seen with labels in place of codes."""

    name: str
    table: str
    columns: tuple[ViewColumn, ...]


class Storage(Struct, frozen=True):
    """What a destination can hold, for deciding which values do not fit."""

    is_text: bool = False  # numbers are written as the source spelled them
    enforces_sizes: bool = True  # of char and varchar
    counts_utf16: bool = False  # in those sizes, so that an emoji is two characters
    holds_nul: bool = True
    max_text_bytes: int | None = None
