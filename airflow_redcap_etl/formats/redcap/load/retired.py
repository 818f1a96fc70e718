"""Retired tables: those that a process once loaded and that its rules no longer have.

They keep their rows, which may be the only copy, but a record that leaves the load leaves them too.
"""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import sqlalchemy as sa
from msgspec.structs import replace

from airflow_redcap_etl.databases.adapter import Adapter
from airflow_redcap_etl.databases.deleting import delete_rows
from airflow_redcap_etl.databases.observations import OBSERVATION
from airflow_redcap_etl.engine.transaction import Snapshot
from airflow_redcap_etl.formats.redcap.declared import Column, Table
from airflow_redcap_etl.formats.redcap.load.plan import Removal, StoredId
from airflow_redcap_etl.formats.redcap.load.stored import (
    RetiredTable,
    StoredSchema,
    TaskProject,
    is_same_project,
)
from airflow_redcap_etl.formats.redcap.schema.model import DATA_SOURCE
from airflow_redcap_etl.formats.redcap.tidy.tables import RECORD_ID

ALL_RUNS = 2**31 - 1


def retired_tables(
    snapshot: Snapshot, last: StoredSchema | None, new: StoredSchema
) -> dict[str, RetiredTable]:
    """Return the tables that are retired once the new design is published, parents first."""
    if last is None:
        return {}
    db, connection, ownership = snapshot.db, snapshot.connection, snapshot.ownership
    leaving = {name: as_retired(name, columns, last) for name, columns in last.columns.items()}
    earlier = _untracked(snapshot, last) if last.retired is None else last.retired
    kinds, owners = db.published(connection), ownership.owners()
    wanted = {db.normalise(name) for name in (*new.columns, *new.views)}
    retired = {}
    for name, table in (leaving | {n: t for n, t in earlier.items() if n not in leaving}).items():
        normalised = db.normalise(name)
        if normalised in wanted or kinds.get(normalised) not in ("table", "file"):
            continue
        if owners.get(normalised, ownership.owner) != ownership.owner:
            continue
        columns = set(db.column_names(connection, name))
        is_tidy = any(not source.number for source in table.sources)
        needed = {table.key, *([] if is_tidy else [DATA_SOURCE])}
        if needed <= columns:  # or it is another table under the same name
            sources = (_followed(s, last, new) for s in table.sources if s.id_column in columns)
            views = (
                v for v in table.views if db.normalise(v) in kinds and db.normalise(v) not in wanted
            )
            retired[name] = RetiredTable(table.key, tuple(sources), tuple(views))
    return retired


def as_retired(name: str, columns: Collection[str], last: StoredSchema) -> RetiredTable:
    """Describe one of the last load's tables as it would be remembered once it is retired."""

    def in_table(project: TaskProject) -> TaskProject:
        id_column = project.id_column if project.id_column in columns else RECORD_ID.name
        return replace(project, number=0, id_column=id_column) if last.is_tidy else project

    return RetiredTable(
        key=next(iter(columns)),
        sources=tuple(map(in_table, last.projects)),
        views=tuple(view for view, table in last.views.items() if table == name),
    )


def _untracked(snapshot: Snapshot, last: StoredSchema) -> dict[str, RetiredTable]:
    """Find in the audit trail the tables that were retired before the state listed them."""
    db, connection, names = snapshot.db, snapshot.connection, list[str]()
    for run in snapshot.runs(ALL_RUNS):
        names += (name for name in run.rows if name != OBSERVATION)
        if run.rows and run.previous_cutoff is None:
            break  # a first load, or one after a reset: earlier ones may be of another project
    # A workflow's tasks may have had other numbers then, so its rows cannot be told apart.
    sources = tuple(last.projects) if list(last.sources) == [""] else ()
    suffixes = {view.removeprefix(table) for view, table in last.views.items()}
    kinds = db.published(connection)
    return {
        name: RetiredTable(
            key=next(iter(db.column_names(connection, name)), ""),
            sources=sources,
            views=tuple(name + suffix for suffix in suffixes),
        )
        for name in dict.fromkeys(names)
        if name not in last.columns and db.normalise(name) in kinds
    }


def _followed(source: TaskProject, last: StoredSchema, new: StoredSchema) -> TaskProject:
    """Update a retired table's source if its task was renamed, or its server has moved."""
    renamed = [task for task in new.sources if task not in last.sources]
    for task in [source.task] if source.task in new.sources else renamed:
        if is_same_project(source, now := new.sources[task]):
            return replace(source, task=task, url=now.url, title=now.title)
    return source


def unfollowed(stored: StoredSchema) -> list[str]:
    """Return the retired tables whose project no task reads, so that no deletion reaches them."""
    return [
        name
        for name, table in (stored.retired or {}).items()
        if not any(_is_read(source, stored) for source in table.sources)
    ]


def _is_read(source: TaskProject, stored: StoredSchema) -> bool:
    return source.task in stored.sources and is_same_project(source, stored.sources[source.task])


class Ids:
    """A set of record ids that also matches them as a table stores them, such as 17 for "017"."""

    def __init__(self, ids: Collection[str]) -> None:
        self._texts = ids
        self._numbers = set()
        for text in ids:
            with suppress(ValueError):
                self._numbers.add(float(text))

    def __contains__(self, id: StoredId) -> bool:
        if not isinstance(id, str):
            return id in self._numbers
        return id in self._texts or as_text(id) in self._texts


def as_text(id: StoredId) -> str:
    """Return a stored id as text, without the apostrophe that guards a formula in a CSV file."""
    return id.removeprefix("'") if isinstance(id, str) else str(int(id))


@dataclass(frozen=True, repr=False)
class RetiredRecords:
    """The records of one task that retired tables hold."""

    held: list[Removal]  # as if they all were to go

    @classmethod
    def read(
        cls, db: Adapter, connection: sa.Connection, stored: StoredSchema, task: str
    ) -> "RetiredRecords":
        return cls(list(_held(db, connection, stored, task)))

    @property
    def ids(self) -> set[str]:
        return {as_text(id) for each in self.held for id in each.ids}

    def without(self, ids: Collection[str]) -> "RetiredRecords":
        return self._filtered(ids, keep=False)

    def among(self, ids: Collection[str]) -> "RetiredRecords":
        return self._filtered(ids, keep=True)

    def _filtered(self, ids: Collection[str], keep: bool) -> "RetiredRecords":
        chosen = Ids(ids if self.held else ())
        left = (replace(r, ids=[i for i in r.ids if (i in chosen) == keep]) for r in self.held)
        return RetiredRecords([removal for removal in left if removal.ids])


def _held(
    db: Adapter, connection: sa.Connection, stored: StoredSchema, task: str
) -> Iterator[Removal]:
    for name, table in reversed((stored.retired or {}).items()):  # children go first
        for source in table.sources:
            if source.task != task or not _is_read(source, stored):
                continue
            for relation in relations_with_rows(db, name, table):
                ids = set(stored_ids(db, connection, relation, source))
                yield Removal(relation, source.number, source.id_column, list(ids))


def relations_with_rows(db: Adapter, name: str, table: RetiredTable) -> tuple[str, ...]:
    """Return what holds a table's rows. In a folder of files, each of its views is a copy."""
    return (name,) if db.capabilities.has_sql else (name, *table.views)


def stored_ids(
    db: Adapter, connection: sa.Connection, table: str, source: TaskProject
) -> Iterator[StoredId]:
    """Yield the record id of each row that a table has from this source."""
    numbers = [Column(DATA_SOURCE, "int")] if source.number else []
    columns = (Column(source.id_column, "text"), *numbers)
    for id, *number in db.read(connection, Table(table, columns).schema):
        if all(str(each) == str(source.number) for each in number) and id not in (None, ""):
            yield id.rstrip(" ") if isinstance(id, str) else id  # CHAR is padded


def remove_records(db: Adapter, connection: sa.Connection, removals: Iterable[Removal]) -> None:
    """Delete the records from those of the tables that still exist. It is safe to repeat."""
    for each in removals:
        if db.normalise(each.table) in db.published(connection):
            only_where = {DATA_SOURCE: each.source} if each.source else {}
            delete_rows(db, connection, each.table, each.id_column, each.ids, only_where)
