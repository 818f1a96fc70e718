"""An item's data sources by name. In a frame, each one's columns are ``<its number>.<column>``."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import polars as pl

from airflow_redcap_etl.databases.schema import Field


class Column(NamedTuple):
    source: "DataSource"
    field: Field

    @property
    def label(self) -> str:
        return f"{self.source.number}.{self.field.name}"

    @property
    def is_resolved(self) -> bool:
        return self.field.name in self.source.resolved

    def use(self) -> str:
        """Return the column's label, and mark it as used. Only used columns are read."""
        self.source.used.add(self.field.name)
        return self.label


@dataclass(eq=False)
class DataSource:
    number: int
    names: tuple[str, ...]  # its alias or name, then its table's
    fields: Sequence[Field]
    is_computed: bool = False
    is_named_only: bool = False  # its columns are never found by their bare names
    used: set[str] = field(default_factory=set)
    resolved: set[str] = field(default_factory=set)  # the columns that hold the destination's keys

    @property
    def columns(self) -> list[Column]:
        return [Column(self, each) for each in self.fields]

    def column(self, name: str) -> Column | None:
        return next((c for c in self.columns if c.field.name.lower() == name.lower()), None)


class DataSources:
    def __init__(self) -> None:
        self.all: list[DataSource] = []
        self.absent: set[str] = set()  # the names of those that a condition has ruled out
        self._numbers = count()

    def view(self, sources: Sequence[DataSource]) -> "DataSources":
        """Return other sources of the same frame. What is added to them is not added here."""
        view = copy(self)
        view.all = list(sources)
        return view

    def add(self, names: Sequence[str], fields: Sequence[Field], **more: Any) -> DataSource:
        self.all.append(DataSource(next(self._numbers), tuple(names), fields, **more))
        return self.all[-1]

    @property
    def searched(self) -> list[DataSource]:
        """Return the sources in which a bare name is looked for."""
        return [source for source in self.all if not source.is_named_only]

    def named(self, name: str) -> DataSource | None:
        by_alias = (s for s in self.all if s.names[0].lower() == name.lower())
        by_table = (s for s in self.all if name.lower() in map(str.lower, s.names))
        return next(by_alias, None) or next(by_table, None)

    def having(self, name: str) -> list[Column]:
        return [found for source in self.searched if (found := source.column(name))]

    @property
    def field_names(self) -> list[str]:
        return [each.name for source in self.all for each in source.fields]

    def as_rows(self) -> Callable[[pl.DataFrame], Iterator[dict[str, Any]]]:
        """Return what gives rows to users' functions, by ``source.column`` and by bare name."""
        labels: dict[str, str] = {}
        for source in self.searched:
            for each in source.columns:
                labels.setdefault(each.field.name, each.use())
                labels[f"{source.names[0]}.{each.field.name}"] = each.label
        return lambda frame: frame.select(**labels).iter_rows(named=True)
