"""History's part in a load: batches stage what differs, and publishing commits it with the rows."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgspec
import polars as pl
import sqlalchemy as sa

from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.core.groups import in_groups
from airflow_redcap_etl.core.run import utc_now
from airflow_redcap_etl.databases.adapter import Adapter
from airflow_redcap_etl.databases.column_types import Moment
from airflow_redcap_etl.formats.redcap.load.history import numbering
from airflow_redcap_etl.formats.redcap.load.history.comparing import Change, Comparison
from airflow_redcap_etl.formats.redcap.load.history.designs import (
    Sources,
    design_of,
    digest_of,
    sources_of,
)
from airflow_redcap_etl.formats.redcap.load.history.store import (
    RECORDS_AT_ONCE,
    HistoryStore,
)
from airflow_redcap_etl.formats.redcap.load.history.tables import (
    CHANGES,
    DESIGNS,
    KEYS,
    LATEST,
    LOADS,
    METADATA,
    UNDO,
)
from airflow_redcap_etl.formats.redcap.load.history.values import (
    Packer,
    Rows,
    Undo,
    compressor,
    decompressed,
)
from airflow_redcap_etl.formats.redcap.load.plan import Plan
from airflow_redcap_etl.formats.redcap.load.records import GONE
from airflow_redcap_etl.formats.redcap.load.staged_load import StagedLoad
from airflow_redcap_etl.formats.redcap.load.stored import StoredSchema
from airflow_redcap_etl.formats.redcap.schema import TaskSchema
from airflow_redcap_etl.formats.redcap.transform import Page

_FRESH = pl.Schema({"record_id": pl.String, "digest": pl.String, "content": pl.Binary})
_UNDONE = pl.Schema({"record_id": pl.String, "content": pl.Binary})
CHANGE_COLUMNS = pl.Schema(
    (str(column.name), pl.Int64 if isinstance(column.type, sa.Integer) else pl.String)
    for column in list(CHANGES.c)[: 1 + len(Change._fields)]
)
_STAGED = (LATEST, UNDO, KEYS, CHANGES)
_CHANGES_A_WRITE = 20_000
_OF_THE_LOAD = ("process", "load_number", "run_id", "loaded_at")


def refuse_files(db: Adapter) -> None:
    if not db.capabilities.has_sql:
        raise EtlError(
            f"History cannot be kept in {db}, which is a folder of files.",
            "Load into a database, such as a SQLite file, and write the files with an export.",
        )


def refuse_taken_name(store: HistoryStore, stored: StoredSchema) -> None:
    db, connection, name = store.db, store.connection, CHANGES.name
    is_loaded = name in {each.lower() for each in (*stored.columns, *stored.views)}
    if is_loaded or (
        name in db.relations(connection)
        and not set(CHANGES.c.keys()) <= set(db.column_names(connection, name))
    ):
        raise EtlError(
            f"History needs the name '{name}', which another table in {db} has.",
            "Rename that table, or turn history off.",
        )


def why_not_continued(
    store: HistoryStore, stored: StoredSchema, schemas: Mapping[str, TaskSchema]
) -> str | None:
    """Say why history needs every record, if it does."""
    if store.latest is None or store.latest.ended_at:
        return "history was turned on"
    last = store.sources(store.latest)
    before, now = (
        {number: source.columns for number, source in each.items()}
        for each in (last, sources_of(stored, schemas, last))
    )
    return None if before == now else "the columns that history follows changed"


def _schemas(plan: Plan) -> dict[str, TaskSchema]:
    return {task: source.schema for task, source in plan.sources.items()}


def _staged(load: StagedLoad, table: sa.Table) -> sa.Table:
    """Return the staging of a table, which lacks the columns that all of a load's rows share."""
    columns = (
        sa.Column(c.name, c.type, primary_key=c.primary_key, autoincrement=False)
        for c in table.c
        if c.name not in _OF_THE_LOAD
    )
    return sa.Table(load.staging.name(f"own: {table.name}"), sa.MetaData(), *columns)


def create_tables(connection: sa.Connection, load: StagedLoad) -> None:
    if load.plan.keeps_history:
        METADATA.create_all(connection)
        for table in _STAGED:
            _staged(load, table).create(connection)
    discard_unpublished(HistoryStore(load.db, connection, load.context.job.id))


def discard_unpublished(store: HistoryStore) -> None:
    """Delete the values that a first load with history has written, if it was never published."""
    if store.exists and not store.latest:
        own = store.own(LATEST)
        # Even a DELETE that finds nothing can wait for another process's rows.
        if store.connection.scalar(sa.select(LATEST.c.source).where(own).limit(1)) is not None:
            store.connection.execute(LATEST.delete().where(own))


class _Stager:
    """Stages the changes of one source's records."""

    def __init__(self, load: StagedLoad, store: HistoryStore, sources: Sources, number: int):
        self._load, self.number = load, number
        self.packer, self._last_packer = (
            Packer(sources[number].columns),
            store.packer(number, store.latest),
        )
        self._comparison = Comparison(store.sources(store.latest).get(number), sources[number])

    def compare(self, store: HistoryStore, records: Sequence[tuple[str, bytes]]) -> None:
        """Stage how a few records differ from their last versions. A blank text is one gone."""
        texts = store.texts(self.number, [record for record, _ in records])
        undos, changes = [], list[tuple[Any, ...]]()
        for record, text in records:
            old = self._last_packer.rows(texts[record]) if record in texts else {}
            new: Rows = self.packer.rows(text) if text else {}
            if list(old.items()) != list(new.items()):  # or only the columns have changed
                undos.append((record, Undo.of(old, new).pack()))
                found = self._comparison.changes(record, old, new).values()
                changes += ((record, *change, line) for line, change in enumerate(found, 1))
            if len(changes) >= _CHANGES_A_WRITE:
                self._write_changes(store, changes)
                changes = []
        self._write_changes(store, changes)
        self.write(store, UNDO, pl.DataFrame(undos, _UNDONE, orient="row"))

    def _write_changes(self, store: HistoryStore, changes: list[tuple[Any, ...]]) -> None:
        frame = pl.DataFrame(changes, {**CHANGE_COLUMNS, "line": pl.Int64}, orient="row")
        if not store.db.capabilities.storage.holds_nul:
            frame = frame.with_columns(pl.col(pl.String).str.replace_all("\0", r"\0", literal=True))
        self.write(store, CHANGES, frame)

    def write(self, store: HistoryStore, table: sa.Table, frame: pl.DataFrame) -> None:
        if frame.height:
            rows = frame.with_columns(source=pl.lit(self.number, pl.Int64))
            store.db.write(store.connection, _staged(self._load, table).name, rows)


class BatchRecorder:
    """Finds the records of one batch that differ from what history holds."""

    def __init__(
        self, load: StagedLoad, connection: sa.Connection, task: str, ids: Sequence[str]
    ) -> None:
        self._load = load
        store = HistoryStore(load.db, connection, load.context.job.id)
        sources = sources_of(load.plan.stored, _schemas(load.plan), store.sources(store.latest))
        number = next(
            n for n, each in sources.items() if each.columns and each.project.task == task
        )
        self._stager, self._is_first = _Stager(load, store, sources, number), store.latest is None
        self._digests = {} if self._is_first else store.digests(number, ids)
        self._chunks = 0

    def fresh(self, pages: Sequence[Page]) -> pl.DataFrame:
        """Return the records that are new or differ. This needs no connection."""
        packer, compress, found = self._stager.packer, compressor(), []
        for record, text in (each for page in pages for each in packer.texts(page)):
            if (digest := packer.digest(text)) != self._digests.get(record):
                found.append((record, digest, compress(text)))
        return pl.DataFrame(found, _FRESH, orient="row")

    def stage(
        self,
        connection: sa.Connection,
        fresh: pl.DataFrame,
        records: Mapping[str, pl.Series],
        tables: Mapping[str, pl.DataFrame],
    ) -> None:
        """Stage a chunk's fresh records, and the keys of its tables' rows."""
        store = HistoryStore(self._load.db, connection, self._load.context.job.id)
        if records:
            self._stage_keys(store, records, tables)
        if self._is_first:
            # History begins here, so this is no change. Nor is it staged, to be written again:
            # nothing reads these rows until the load is published.
            own = {"process": pl.lit(store.process), "source": pl.lit(self._stager.number)}
            store.db.access.write_blobs(connection, LATEST, fresh.with_columns(**own))
            return
        self._stager.write(store, LATEST, fresh)
        for some in fresh.iter_slices(RECORDS_AT_ONCE):
            texts = [(record, decompressed(text)) for record, _, text in some.iter_rows()]
            self._stager.compare(store, texts)

    def _stage_keys(
        self,
        store: HistoryStore,
        records: Mapping[str, pl.Series],
        tables: Mapping[str, pl.DataFrame],
    ) -> None:
        content = numbering.pack(
            {
                name: pl.DataFrame({"record": each, "key": tables[name].to_series()})
                for name, each in records.items()
            }
        )
        self._chunks += 1
        place = {"batch": self._load.context.step.batch, "chunk": self._chunks}
        insert = _staged(self._load, KEYS).insert().values(source=self._stager.number, **place)
        store.connection.execute(insert.values(content=content))


def publish(connection: sa.Connection, load: StagedLoad) -> None:
    """Add the load to history or, if that is off, note that it no longer follows the tables."""
    store, plan = HistoryStore(load.db, connection, load.context.job.id), load.plan
    last = store.latest
    # Loads are found by their times, so a clock that is behind must not put them out of order.
    now = max(utc_now(), last.ended_at or last.time) if last else utc_now()
    if not plan.keeps_history:
        if last and not last.ended_at:
            is_last = store.own(LOADS) & (LOADS.c.load_number == last.number)
            connection.execute(LOADS.update().where(is_last).values(ended_at=now))
        return
    sources = sources_of(plan.stored, _schemas(plan), store.sources(last))
    for number in sources if last else ():
        _remove(store, _Stager(load, store, sources, number), _gone(store, load, sources, number))
    parts = design_of(plan.stored, _schemas(plan), sources)
    design, changed = digest_of(*parts), load.db.count(connection, _staged(load, UNDO).name)
    is_as_before = last and not last.ended_at and design == last.design and not changed
    if is_as_before and not _is_renumbered(store, load):
        return
    if not store.loads(LOADS.c.design == design, limit=1):
        raw = dict(zip(("sources", "content"), map(msgspec.Raw, parts), strict=True))
        connection.execute(DESIGNS.insert().values(process=store.process, digest=design, **raw))
    values = (store.process, last.number + 1 if last else 1, load.context.run.id, now)
    facts = dict(zip(_OF_THE_LOAD, values, strict=True))
    insert = LOADS.insert().values(design=design, records_changed=changed, **facts)
    connection.execute(insert.values(is_full=plan.replaces_all))
    _move_staged(store, load, facts)


def _is_renumbered(store: HistoryStore, load: StagedLoad) -> bool:
    """Say whether any staged row has another key than the last load left it with."""
    assert store.latest
    staged = _staged(load, KEYS).c
    for source in store.sources(store.latest):
        query = sa.select(staged.content).where(staged.source == source)
        new = numbering.merged(store.connection.scalars(query))
        if new and not numbering.is_within(
            new, numbering.numbering_of(store, source, store.latest)
        ):
            return True
    return False


def _gone(store: HistoryStore, load: StagedLoad, sources: Sources, number: int) -> list[str]:
    """Return the records of a source that history has, and that the tables no longer have."""
    run, source = load.records.table.c, sources[number]
    is_of_task = run.source == source.project.number
    query = sa.select(LATEST.c.record_id).where(store.own(LATEST, number))
    if source.columns and load.plan.replaces_all:
        same = run.record_id == LATEST.c.record_id
        query = query.where(~sa.exists().where(is_of_task, same, run.batch != GONE))
    elif source.columns:
        query = sa.select(run.record_id).where(is_of_task, run.batch == GONE)
    return list(store.connection.scalars(query))


def _remove(store: HistoryStore, stager: _Stager, gone: list[str]) -> None:
    for some in in_groups(gone, RECORDS_AT_ONCE):
        stager.compare(store, [(record, b"") for record in some])
        _delete_latest(store, stager.number, some)


def _delete_latest(store: HistoryStore, source: int, ids: Iterable[str]) -> None:
    chosen = store.own(LATEST, source), LATEST.c.record_id.in_(ids)
    store.connection.execute(LATEST.delete().where(*chosen))


def _move_staged(store: HistoryStore, load: StagedLoad, facts: Mapping[str, object]) -> None:
    for source, ids in _replaced(store, _staged(load, LATEST)):
        _delete_latest(store, source, ids)
    for table in _STAGED:
        staged = _staged(load, table).c
        columns = (
            staged[c.name]
            if c.name in staged
            else sa.literal(facts[c.name], c.type if isinstance(c.type, Moment) else None)
            for c in table.c
        )
        store.connection.execute(table.insert().from_select(list(table.c), sa.select(*columns)))


def _replaced(store: HistoryStore, staged: sa.Table) -> Iterator[tuple[int, Sequence[str]]]:
    """Yield the staged records by name, as a join would have some servers scan the whole table."""
    for source in store.sources(store.latest):
        query = sa.select(staged.c.record_id).where(staged.c.source == source)
        ids = list(store.connection.scalars(query))
        yield from ((source, some) for some in in_groups(ids, RECORDS_AT_ONCE))
