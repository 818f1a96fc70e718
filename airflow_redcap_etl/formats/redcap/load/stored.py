"""What a load stores for the next one. It outlives releases, so fields may only be added."""

from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct, field

from airflow_redcap_etl.databases.schema import StandardType
from airflow_redcap_etl.engine.transaction import Snapshot
from airflow_redcap_etl.formats.redcap.schema import StoredNames


class FieldMeaning(Struct, frozen=True, omit_defaults=True):
    form: str
    label: str = ""
    choice_labels: tuple[str, ...] = ()  # in the order of the codes
    formula: str = ""
    is_identifier: bool = False
    column_types: tuple[str, ...] = ()  # blank if it is not loaded


class StoredField(Struct, frozen=True, array_like=True):
    """What a field meant at the last load. Older state has only the first two."""

    type: str  # with its validation
    codes: tuple[str, ...]
    meaning: FieldMeaning | None = None


class StoredSource(Struct, frozen=True, kw_only=True):
    number: int
    url: str
    project_id: int
    title: str
    fields: dict[str, StoredField]
    exported: tuple[str, ...]
    hashes: dict[str, str]  # digests of what the load rests on, by their names in messages
    # Older state lacks the rest.
    id_column: str | None = None
    missing_codes: dict[str, str] | None = None
    repeating: tuple[str, ...] | None = None  # each form or event that repeats, in words


class TaskProject(Struct, frozen=True):
    """A task and its project, as a retired table, history or the block list remembers them."""

    task: str
    number: int  # 0 where no row names it as its data source, as in the tidy layout
    id_column: str
    url: str
    project_id: int
    title: str


def is_same_project(old: StoredSource | TaskProject, new: StoredSource | TaskProject) -> bool:
    # Project ids are small numbers, so another server may well have the same one.
    moved = urlsplit(old.url).hostname != urlsplit(new.url).hostname and old.title != new.title
    return old.project_id == new.project_id and not moved


def may_be_same_project(old: TaskProject, new: TaskProject) -> bool:
    """Say whether they are the same project, or one task has the same project id in both."""
    return (old.task, old.project_id) == (new.task, new.project_id) or is_same_project(old, new)


class RetiredTable(Struct, frozen=True):
    key: str
    sources: tuple[TaskProject, ...]
    views: tuple[str, ...]


class StoredColumn(Struct, frozen=True, array_like=True):
    type: StandardType
    origins: tuple[tuple[str, str], ...] = ()  # each task, and column of its export, that fills it
    is_label: bool = False


class StoredTable(Struct, frozen=True):
    columns: dict[str, StoredColumn]
    key: tuple[str, ...]
    links: tuple[tuple[tuple[str, ...], str, tuple[str, ...]], ...]  # columns, parent, its columns


class StoredSchema(Struct, frozen=True, kw_only=True):
    """The projects and tables of a load, kept as the process's details."""

    sources: dict[str, StoredSource]  # by task name
    columns: dict[str, tuple[str, ...]]  # by table
    views: dict[str, str]  # each with its table
    parents: dict[str, str]
    layout_hash: str
    project_rows: list[list[Any]]
    retired: dict[str, RetiredTable] | None = None  # None in older state
    observations: int | None = None  # the process's rows in that table, if counted
    was_reset: bool = False  # if so, only its retired tables and identifier flags still count
    stored_names: StoredNames = field(default_factory=StoredNames)
    is_tidy: bool = False
    tables: dict[str, StoredTable] | None = None  # for exports; None in older state

    def project(self, task: str) -> TaskProject:
        each = self.sources[task]
        id_column = each.id_column or next(iter(each.fields))
        return TaskProject(task, each.number, id_column, each.url, each.project_id, each.title)

    @property
    def projects(self) -> list[TaskProject]:
        return [self.project(task) for task in self.sources]

    def live_rows(self, snapshot: Snapshot) -> dict[str, int]:
        """Count the rows of those of these tables that exist."""
        db, connection = snapshot.db, snapshot.connection
        live = db.published(connection)
        return {n: db.count(connection, n) for n in self.columns if db.normalise(n) in live}
