"""Opens a process's loaded tables as a dataset, all as one run left them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

import sqlalchemy as sa

from airflow_redcap_etl.core.errors import BusyError, EtlError
from airflow_redcap_etl.core.run import Message, Run
from airflow_redcap_etl.databases.adapter import Adapter
from airflow_redcap_etl.databases.rows import distinct_names
from airflow_redcap_etl.databases.schema import TableName, TableSchema
from airflow_redcap_etl.databases.snapshots import HeldTable, hold_tables
from airflow_redcap_etl.databases.typed_reading import TypedReader
from airflow_redcap_etl.engine.dataset import (
    Column,
    Content,
    Dataset,
    Load,
    Meaning,
    SqlName,
    Table,
    is_matched,
)
from airflow_redcap_etl.engine.transaction import COUNTS, Counts
from airflow_redcap_etl.state.leases import read_lease
from airflow_redcap_etl.state.migrations import FORMAT_VERSION
from airflow_redcap_etl.state.runs import StoredRun
from airflow_redcap_etl.state.store import StateStore
from airflow_redcap_etl.state.tables import RUNS

_FINISH_FIX = "Resume that run, or start a new one."


@dataclass(frozen=True)
class LoadedTable:
    """A table that a process loads. Its format may know no more than the name."""

    db: Adapter
    declared: TableSchema
    meanings: Mapping[str, Meaning] = field(default_factory=dict)  # by column
    content: Content = "records"
    is_changed_after_publishing: bool = False  # by users' SQL, which may be what makes it safe


def counted_tables(store: StateStore) -> list[LoadedTable]:
    """Return the tables whose rows the process's state counts."""
    with store.db.reading() as connection:
        names = store.state(connection).table_rows or ()
    return [LoadedTable(store.db, TableSchema(TableName.parse(name))) for name in names]


@contextmanager
def open_dataset(
    process: str,
    homes: Sequence[StateStore],
    run: Run,
    find_tables: Callable[[], Sequence[LoadedTable]],
    only: Sequence[str],
) -> Iterator[Dataset]:
    """Open the tables while no run is under way, so that they agree with each other."""
    runs = [_latest_run(home, run) for home in homes]
    if not any(runs) or not (loaded := find_tables()):
        raise _nothing_loaded(process)
    names = _dataset_names(loaded)
    by_database: dict[Adapter, list[LoadedTable]] = defaultdict(list)
    for table in loaded:
        name = names[table.db, table.declared.name]
        if table.declared.fields or not only or is_matched(name, only):
            by_database[table.db].append(table)
    for home, last in zip(homes, runs, strict=True):
        if last and last.outcome != "success":
            _review_unfinished(home, last, run, by_database.get(home.db, []))
    with ExitStack() as stack:
        held = {
            db: stack.enter_context(hold_tables(db, [table.declared for table in tables]))
            for db, tables in by_database.items()
        }
        for home, last in zip(homes, runs, strict=True):
            # With one writer, a second connection could wait for a load that waits for the first.
            is_locked = home.db in held and home.db.capabilities.has_one_writer
            if _latest_run(home, run, held[home.db].connection if is_locked else None) != last:
                raise BusyError(f"A run of '{process}' has just begun.")
        tables = tuple(
            _table(table, found, names)
            for table in loaded
            if table.db in held and (found := held[table.db].tables.get(table.declared.name))
        )
        if not (tables or only):
            raise _nothing_loaded(process)
        latest = max(filter(None, runs), key=lambda each: each.started_at)
        load = Load(latest.run_id, latest.finished_at or latest.started_at)
        yield Dataset(process, load, tables, _sql_name(homes[0].db, TableName(RUNS.name)))


def dataset_tables(tables: Sequence[tuple[LoadedTable, HeldTable]]) -> tuple[Table, ...]:
    """Return a dataset's tables whose rows come from somewhere other than their database."""
    names = _dataset_names([table for table, _ in tables])
    return tuple(replace(_table(table, held, names), place=None) for table, held in tables)


def _dataset_names(tables: Sequence[LoadedTable]) -> dict[tuple[Adapter, TableName], str]:
    """Give each table a name of its own, as two databases may have tables of the same name."""
    names = distinct_names(table.declared.local_name for table in tables)
    return {(t.db, t.declared.name): name for t, name in zip(tables, names, strict=True)}


def _nothing_loaded(process: str) -> EtlError:
    return EtlError(f"'{process}' has no loaded tables.", "Run it first.")


def _latest_run(
    home: StateStore, run: Run, connection: sa.Connection | None = None
) -> StoredRun | None:
    """Return the process's latest run, which must not be under way."""
    if connection is None:
        with home.db.reading() as connection:
            return _latest_run(home, run, connection)
    if not (version := home.version(connection)):
        return None
    latest = home.runs(connection).latest()
    if latest and latest.outcome == "running" and version == FORMAT_VERSION:
        lease = read_lease(home.db, connection, home.process)
        if lease and lease.is_held(run.connections.dag_run_state):
            raise BusyError(f"A run of '{home.process}' is under way.")
    return latest


def _review_unfinished(
    home: StateStore, last: StoredRun, run: Run, tables: Sequence[LoadedTable]
) -> None:
    """Refuse tables that a failed or killed run may have left half made."""
    facts = home.db.capabilities
    if last.outcome == "running" and not (facts.has_transactional_ddl and facts.has_sql):
        cause = f"The last run of '{home.process}' was killed, perhaps while it replaced tables."
        raise EtlError(cause, _FINISH_FIX)
    with home.db.reading() as connection:
        is_current = home.version(connection) == FORMAT_VERSION
        checkpoints = home.checkpoints(connection, last.series)
        has_written = last.table_rows or (is_current and checkpoints.under(COUNTS, Counts))
    if has_written and any(table.is_changed_after_publishing for table in tables):
        cause = f"The last run of '{home.process}' published its tables but did not finish them."
        raise EtlError(cause, _FINISH_FIX)
    text = f"The last run of '{home.process}' did not succeed, so tables may be out of date."
    run.log(Message(text, "warning"))


def _table(
    table: LoadedTable, held: HeldTable, names: Mapping[tuple[Adapter, TableName], str]
) -> Table:
    db, declared = table.db, table.declared
    reader = TypedReader(held, declared)
    keyed = declared if declared.fields else held.schema
    present = set(reader.dtypes)
    return Table(
        names[db, declared.name],
        tuple(Column(n, t, table.meanings.get(n, Meaning())) for n, t in reader.dtypes.items()),
        reader.read,
        keyed.primary_key if present.issuperset(keyed.primary_key) else (),
        tuple(
            key._replace(parent=TableName(names[db, key.parent]))
            for key in keyed.foreign_keys
            if (db, key.parent) in names and present.issuperset(key.columns)
        ),
        table.content,
        _sql_name(db, declared.name),
    )


def _sql_name(db: Adapter, name: TableName) -> SqlName | None:
    if not db.capabilities.has_sql:
        return None
    return SqlName(name.schema or db.own_schema, name.name, db.sql_dialect)
