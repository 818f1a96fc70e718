"""The parts of a ksql script. Unquoted names are in upper case, as ksqlDB folds them."""

from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from airflow_redcap_etl.core.errors import ConfigError, Problem

MAX_DIGITS = 38  # of a DECIMAL


class Place(NamedTuple):
    file: Path
    line: int

    def error(self, cause: str, fix: str = "") -> ConfigError:
        return ConfigError(Problem(cause, fix, self.file, self.line))


@dataclass(frozen=True)
class Type:
    name: str
    item: "Type | None" = None  # of an ARRAY, or a MAP's values
    fields: tuple[tuple[str, "Type"], ...] = ()  # of a STRUCT
    digits: tuple[int, int] | None = None  # of a DECIMAL: in all, and after the point

    @property
    def has_decimal(self) -> bool:
        within = filter(None, (self.item, *(each for _, each in self.fields)))
        return bool(self.digits) or any(each.has_decimal for each in within)


@dataclass(frozen=True)
class Expression:
    place: Place
    parts: tuple["Expression", ...]

    @cached_property
    def depth(self) -> int:
        return 1 + max((part.depth for part in self.parts), default=0)

    def walk(self) -> Iterator["Expression"]:
        yield self
        for part in self.parts:
            yield from part.walk()


@dataclass(frozen=True)
class Literal(Expression):
    value: str | int | float | Decimal | bool | None


@dataclass(frozen=True)
class Name(Expression):
    """A reference to a column, or to a lambda's parameter."""

    name: str
    source: str | None = None


@dataclass(frozen=True)
class Member(Expression):
    """A struct's field, written ``struct->name``."""

    name: str


@dataclass(frozen=True)
class Cast(Expression):
    type: Type


@dataclass(frozen=True)
class Lambda(Expression):
    parameters: tuple[str, ...]


@dataclass(frozen=True)
class Call(Expression):
    """A use of a function, an operator, or a construct such as CASE."""

    name: str


class Item(NamedTuple):
    """One entry of a select list. ``*`` has neither name nor expression."""

    name: str = ""
    expression: Expression | None = None


@dataclass(frozen=True)
class Select:
    place: Place
    items: tuple[Item, ...]
    source: str
    alias: str
    where: Expression | None
    partition_by: tuple[Expression, ...]

    def expressions(self) -> Iterator[Expression]:
        for root in (*(item.expression for item in self.items), self.where, *self.partition_by):
            yield from root.walk() if root else ()


class Column(NamedTuple):
    name: str
    type: Type
    is_key: bool


@dataclass(frozen=True)
class Statement:
    place: Place
    properties: dict[str, str]


@dataclass(frozen=True)
class CreateStream(Statement):
    name: str
    columns: tuple[Column, ...]
    select: Select | None
    if_absent: bool


@dataclass(frozen=True)
class Insert(Statement):
    target: str
    select: Select


@dataclass(frozen=True)
class Set(Statement):
    """A SET statement, whose one property is the option that it sets."""
