"""The forget command: removes one record from all that a process holds, and keeps it out."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import sqlalchemy as sa
from msgspec.structs import replace

from airflow_redcap_etl.core.errors import EtlError, TransientError, listed, suggestion
from airflow_redcap_etl.databases.observations import OBSERVATION
from airflow_redcap_etl.databases.staging import Layout, open_staging
from airflow_redcap_etl.engine.recovery import drop_spent
from airflow_redcap_etl.engine.transaction import Snapshot, Transaction
from airflow_redcap_etl.formats.redcap.file_store import FileStore
from airflow_redcap_etl.formats.redcap.load import observations, retired
from airflow_redcap_etl.formats.redcap.load.block_list import FORGOTTEN, BlockList
from airflow_redcap_etl.formats.redcap.load.connections import (
    Context,
    LoadDatabase,
    loaded_databases,
)
from airflow_redcap_etl.formats.redcap.load.history import erasing
from airflow_redcap_etl.formats.redcap.load.history.store import HistoryStore
from airflow_redcap_etl.formats.redcap.load.plan import Removal
from airflow_redcap_etl.formats.redcap.load.records import RECORDS
from airflow_redcap_etl.formats.redcap.load.stored import (
    RetiredTable,
    StoredSchema,
    TaskProject,
    is_same_project,
    may_be_same_project,
)
from airflow_redcap_etl.formats.redcap.load.uploads import store_owner, used_stores
from airflow_redcap_etl.formats.redcap.load.verify import verify_staging
from airflow_redcap_etl.formats.redcap.schema.model import DATA_SOURCE
from airflow_redcap_etl.formats.redcap.tidy import tables as tidy

_OF_RECORDS = (tidy.RECORDS, *(t.name for t in (tidy.MISSING, tidy.ISSUES, tidy.FILES, tidy.LOG)))
_OF_THE_DESIGN = (tidy.EVENTS, tidy.GROUPS, tidy.FIELDS, tidy.CHOICES, tidy.MISSING_CODES)
_REJECTS = "_etl_rejects"


@dataclass
class Receipt:
    rows: Counter[tuple[str, str]] = field(default_factory=Counter)  # by database and table
    files: int = 0
    unreached: list[str] = field(default_factory=list)  # where copies may remain
    is_complete: bool = True  # false if trying again later could remove more


class _Deletion(NamedTuple):
    table: str
    rows: int
    delete: Callable[[], object]


def find_record(context: Context, record: str, tasks: Sequence[str]) -> Receipt:
    """Return what ``forget`` would remove from the databases."""
    receipt = Receipt()
    for database, chosen in _chosen(context, tasks):
        with database.destination.reading() as snapshot:
            _Erasure(context, snapshot, record, chosen, receipt).deletions()
    return receipt


def forget(context: Context, record: str, tasks: Sequence[str]) -> Receipt:
    """Remove a record, within the process's turn. It is safe to repeat."""
    receipt = Receipt()
    for database, chosen in _chosen(context, tasks):
        with database.destination.transaction(exclusive=True) as transaction:
            FORGOTTEN.create(transaction.connection, checkfirst=True)  # apart, as MySQL commits
        with database.destination.transaction(exclusive=True) as transaction:
            _Erasure(context, transaction, record, chosen, receipt).perform(transaction)
        _purge_leftovers(database, receipt)
        _remove_files(context, database, record, receipt)
    return receipt


def unblock(context: Context, record: str, tasks: Sequence[str]) -> bool:
    """Let a forgotten record be loaded again, and say whether it was blocked."""
    found: list[bool] = []
    for database, chosen in _chosen(context, tasks):
        with database.db.exclusive() as connection:
            found += (BlockList(connection, context.job.id, each).remove(record) for each in chosen)
    return any(found)


def _chosen(context: Context, tasks: Sequence[str]) -> list[tuple[LoadDatabase, list[TaskProject]]]:
    """Return by database the tasks that read the participant's project, or projects."""
    loaded = []
    for database in loaded_databases(context):
        with database.destination.reading() as snapshot:
            if stored := snapshot.state().details_as(StoredSchema):
                former = _former_projects(snapshot, context.job.id, stored) if tasks else []
                loaded.append((database, former + stored.projects))
    known = {project.task: project for _, projects in loaded for project in projects}
    if not known:
        raise EtlError(f"'{context.job.id}' has loaded nothing yet.", "Run it first.")
    if unknown := next((task for task in tasks if task not in known), None):
        fix = suggestion(unknown, known) or "Leave --task out, to see the choices."
        raise EtlError(f"'{context.job.id}' has loaded no task '{unknown}'.", fix)
    named = [known[task] for task in tasks or list(known)[:1]]
    wanted = {t for t, each in known.items() if any(is_same_project(n, each) for n in named)}
    if not tasks and wanted != known.keys():
        raise EtlError(
            "This workflow reads several projects, in which one id may stand for different people.",
            f"Give --task for each project that has this person: {listed(list(known))}.",
        )
    found = ((d, [each for each in projects if each.task in wanted]) for d, projects in loaded)
    return [(database, projects) for database, projects in found if projects]


def _former_projects(snapshot: Snapshot, process: str, stored: StoredSchema) -> list[TaskProject]:
    """Return the projects that are held but no longer loaded, each with a name for ``--task``."""
    history = HistoryStore(snapshot.db, snapshot.connection, process)
    held = [source.project for source in history.sources(history.latest).values()]
    held += (source for table in (stored.retired or {}).values() for source in table.sources)
    former = {
        each.project_id: replace(each, task=f"project-{each.project_id}", number=0)
        for each in held
        if not any(may_be_same_project(each, now) for now in stored.projects)
    }
    return list(former.values())


class _Erasure:
    """Finds and deletes one record's rows in one database."""

    def __init__(
        self,
        context: Context,
        snapshot: Snapshot,
        record: str,
        projects: list[TaskProject],
        receipt: Receipt,
    ) -> None:
        self._process, self._record, self._projects = context.job.id, record, projects
        self._snapshot, self._db, self._connection = snapshot, snapshot.db, snapshot.connection
        stored = snapshot.state().details_as(StoredSchema)
        assert stored
        self._stored, self._receipt = stored, receipt
        self._present = self._db.published(self._connection)
        self._history = HistoryStore(self._db, self._connection, self._process)

    def deletions(self) -> list[_Deletion]:
        """Return the deletions, children first, and add their counts to the receipt."""
        loaded = list(self._in_own_table(RECORDS, self._listed_as_loaded()))
        in_tables = self._in_tables(is_loaded=any(each.rows for each in loaded))
        found = [each for each in (*in_tables, *self._in_others(), *loaded) if each.rows]
        for each in found:
            self._receipt.rows[str(self._db), each.table] += each.rows
        return found

    def perform(self, transaction: Transaction) -> None:
        deletions = self.deletions()
        erasing.erase_traces(self._history, self._history_sources(), self._record)
        removed = Counter[str]()
        for each in deletions:
            each.delete()
            removed[each.table] += each.rows
        for project in self._projects:
            BlockList(self._connection, self._process, project).add(self._record)
        self._note_unreached()
        transaction.conceal_record(self._record)
        staging = open_staging(self._db, self._process, 0, "forget", Layout())
        staging.create(self._connection)
        transaction.rejects.expose(staging)
        staging.drop(self._connection)
        # The next load compares the tables with these counts, to see whether it can merge.
        if counts := transaction.state().table_rows:
            transaction.save_table_rows({name: n - removed[name] for name, n in counts.items()})
        if (observed := self._stored.observations) is not None:
            left = observed - removed[OBSERVATION]
            transaction.save_details(replace(self._stored, observations=left))

    def _note_unreached(self) -> None:
        stored, unreached = self._stored, self._receipt.unreached
        fields = (field for source in stored.sources.values() for field in source.fields.values())
        if stored.is_tidy and any(field.type == "sql" for field in fields):
            unreached.append("The choices of SQL fields, if they quote records.")
        unreached += (
            f"A project that is no longer loaded. If it has this person, give --task {each.task}."
            for each in _former_projects(self._snapshot, self._process, stored)
            if each not in self._projects
        )

    def _is_chosen(self, project: TaskProject) -> bool:
        return any(may_be_same_project(project, each) for each in self._projects)

    def _in_tables(self, is_loaded: bool) -> Iterator[_Deletion]:
        db, connection = self._db, self._connection
        ids = retired.Ids([self._record])
        for name, table in self._tables().items():
            columns = db.column_names(connection, name)
            sources = [each for each in table.sources if self._is_chosen(each)]
            needed = {c for s in sources for c in (s.id_column, *([DATA_SOURCE] * bool(s.number)))}
            if not table.sources or not needed.issubset(columns):
                self._receipt.unreached.append(f"Table '{name}', which does not name its records.")
                continue
            relations = retired.relations_with_rows(db, name, table)
            for relation in (each for each in relations if db.normalise(each) in self._present):
                for source in sources:
                    found = [
                        id
                        for id in retired.stored_ids(db, connection, relation, source)
                        # A column of numbers has 17 for "017", but that must not pass for "17".
                        if id in ids and (is_loaded or retired.as_text(id) == self._record)
                    ]
                    removal = Removal(relation, source.number, source.id_column, list(set(found)))
                    delete = partial(retired.remove_records, db, connection, [removal])
                    yield _Deletion(relation, len(found), delete)

    def _tables(self) -> dict[str, RetiredTable]:
        """Return the retired and the live tables that exist and are ours, children first."""
        db, stored, ownership = self._db, self._stored, self._snapshot.ownership
        tables = dict(reversed(retired.retired_tables(self._snapshot, stored, stored).items()))
        # A load that was killed as it published may own tables that the stored design lacks.
        others = ownership.owned() - {db.normalise(name) for name in stored.columns}
        names = [*sorted(others), *reversed(stored.columns)]
        owners = ownership.owners()
        for name in names:
            key = db.normalise(name)
            if key not in self._present or owners.get(key, ownership.owner) != ownership.owner:
                continue
            if stored.is_tidy and name in (table.name for table in _OF_THE_DESIGN):
                continue
            is_ours = stored.is_tidy and name in _OF_RECORDS
            columns = stored.columns.get(name) or db.column_names(self._connection, name)
            table = retired.as_retired(name, [tidy.RECORD_ID.name] if is_ours else columns, stored)
            # A workflow's table has the id columns of only those tasks that fill it.
            if filling := tuple(each for each in table.sources if each.id_column in columns):
                table = replace(table, sources=filling)
            tables[name] = table
        return tables

    def _in_others(self) -> Iterator[_Deletion]:
        db, connection, record = self._db, self._connection, self._record
        rejects = self._snapshot.rejects
        for source in self._projects:
            remove = partial(rejects.remove, [record], source=source.number)
            yield _Deletion(_REJECTS, rejects.count_of(record, source.number), remove)
        names = [project.task for project in self._projects]
        everywhere = self._stored.sources.keys() <= set(names)
        tasks = None if everywhere else names
        if rows := observations.rows_about(db, connection, self._process, tasks, record):
            count = db.execute(connection, f"SELECT COUNT(*) {rows}").scalar_one()
            yield _Deletion(OBSERVATION, count, partial(db.execute, connection, f"DELETE {rows}"))
        # Users may have discarded the history, and kept its table of changes.
        is_unlisted = everywhere and not self._history.latest
        for number in [None] if is_unlisted else self._history_sources():
            for table in erasing.RECORD_TABLES:
                chosen = self._history.own(table, number) & (table.c.record_id == record)
                yield from self._in_own_table(table, chosen)

    def _history_sources(self) -> list[int]:
        sources = self._history.sources(self._history.latest)
        return [number for number, source in sources.items() if self._is_chosen(source.project)]

    def _listed_as_loaded(self) -> sa.ColumnElement[bool]:
        column, numbers = RECORDS.c, [source.number for source in self._projects]
        is_own = (column.process == self._process) & column.source.in_(numbers)
        return is_own & (column.record_id == self._record)

    def _in_own_table(self, table: sa.Table, chosen: sa.ColumnElement[bool]) -> Iterator[_Deletion]:
        if sa.inspect(self._connection).has_table(table.name):
            count = self._connection.scalar(sa.select(sa.func.count()).where(chosen))
            delete = partial(self._connection.execute, table.delete().where(chosen))
            yield _Deletion(table.name, count or 0, delete)


def _remove_files(context: Context, database: LoadDatabase, record: str, receipt: Receipt) -> None:
    """Delete the record's files from every store that the process has used."""
    for label, in_use in used_stores(database).items():
        place = f"Its uploaded files in {label}."
        try:
            store = FileStore(in_use or label, context.job.id)
            owner = store.owner()
            # Another database's load may have taken a former store over, for other people's files.
            if in_use or owner == store_owner(database):
                receipt.files += store.remove_record(record)
            elif owner:
                receipt.unreached.append(f"{place} They now belong to another database's load.")
            if not owner:
                receipt.unreached.append(f"{place} This process has no folder there.")
        except EtlError as error:
            receipt.unreached.append(f"{place} {error}")
            # A former store may be closed for good, and then no second try could help.
            receipt.is_complete &= not (in_use or isinstance(error, TransientError))


def _purge_leftovers(database: LoadDatabase, receipt: Receipt) -> None:
    """Overwrite what was deleted where that can be done, and note what may remain."""
    db, (process, number, _) = database.db, database.destination.load_id
    of_runs = open_staging(db, process, number, "", Layout())
    of_verify = verify_staging(db, process, Layout())
    drop_spent(of_verify, keep_own=False)  # a killed verify leaves a copy of every record
    with db.reading() as connection:
        if of_runs.loads(connection) or of_verify.loads(connection):
            receipt.unreached.append(f"The staging tables that a stalled run holds in {db}.")
            receipt.is_complete = False
    try:
        if not db.overwrite_deleted():
            receipt.unreached.append(f"Deleted rows in the data files and logs of {db}.")
    except EtlError as error:
        receipt.unreached.append(f"Deleted rows that are still in the database's file. {error}")
        receipt.is_complete = False
    if any(task.post_sql for task in database.tasks):
        receipt.unreached.append(f"Whatever the post-processing SQL has copied in {db}.")
