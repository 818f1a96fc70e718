"""History's part in a load: batches stage what differs, and publishing commits it with the rows."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import msgspec
import polars as pl
import sqlalchemy as sa

from airflow_redcap_etl.core.groups import in_groups
from airflow_redcap_etl.core.run import utc_now
from airflow_redcap_etl.databases.column_types import Moment
from airflow_redcap_etl.formats.redcap.load.history import numbering
from airflow_redcap_etl.formats.redcap.load.history.changes import CHANGE_COLUMNS, Comparison
from airflow_redcap_etl.formats.redcap.load.history.designs import (
    Sources,
    digest_of,
    encoded_design,
    sources_of,
)
from airflow_redcap_etl.formats.redcap.load.history.store import RECORDS_AT_ONCE, HistoryStore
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
from airflow_redcap_etl.formats.redcap.load.records import GONE
from airflow_redcap_etl.formats.redcap.load.staged_load import StagedLoad
from airflow_redcap_etl.formats.redcap.transform import Page

_FRESH = pl.Schema({"record_id": pl.String, "digest": pl.String, "content": pl.Binary})
_UNDONE = pl.Schema({"record_id": pl.String, "content": pl.Binary})
_STAGED = (LATEST, UNDO, KEYS, CHANGES)
_CHANGES_A_WRITE = 20_000
_OF_THE_LOAD = ("process", "load_number", "run_id", "loaded_at")


def create_tables(connection: sa.Connection, load: StagedLoad) -> None:
    recording = _Recording(load, connection)
    if load.plan.keeps_history:
        METADATA.create_all(connection)
        for table in _STAGED:
            recording.staged(table).create(connection)
    recording.store.discard_unpublished()


def publish(connection: sa.Connection, load: StagedLoad) -> None:
    _Recording(load, connection).publish()


class BatchRecorder:
    """Finds the records of one batch that differ from what history holds, and stages them."""

    def __init__(
        self, load: StagedLoad, connection: sa.Connection, task: str, ids: Sequence[str]
    ) -> None:
        recording = _Recording(load, connection)
        store, sources = recording.store, recording.sources
        self._load, self._is_first, self._chunks = load, store.latest is None, 0
        self._source = next(n for n, s in sources.items() if s.columns and s.project.task == task)
        self._packer = Packer(sources[self._source].columns)
        self._digests = {} if self._is_first else store.digests(self._source, ids)

    def fresh(self, pages: Sequence[Page]) -> pl.DataFrame:
        """Return the records that are new or differ. This needs no connection."""
        packer, compress, found = self._packer, compressor(), []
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
        load, source = self._load, self._source
        recording = _Recording(load, connection)
        if records:
            self._chunks += 1
            place = {"source": source, "batch": load.context.step.batch, "chunk": self._chunks}
            keys = numbering.pack(numbering.of_tables(tables, records))
            connection.execute(recording.staged(KEYS).insert(), {**place, "content": keys})
        if self._is_first:
            # History begins here, so this is no change. Nothing reads these rows until the load
            # is published, so they need no staging, which would have them written twice.
            own = {"process": pl.lit(load.context.job.id), "source": pl.lit(source)}
            load.db.access.write_blobs(connection, LATEST, fresh.with_columns(**own))
        else:
            recording.write(LATEST, source, fresh)
            recording.compare(
                source, ((id, decompressed(text)) for id, _, text in fresh.iter_rows())
            )


class _Recording:
    """What one load adds to history, within one transaction."""

    def __init__(self, load: StagedLoad, connection: sa.Connection) -> None:
        self._load, self._plan, self._connection = load, load.plan, connection
        self._schemas = {task: source.schema for task, source in load.plan.sources.items()}
        self.store = HistoryStore(load.db, connection, load.context.job.id)

    @cached_property
    def sources(self) -> Sources:
        return sources_of(self._plan.stored, self._schemas, self.store.sources(self.store.latest))

    def staged(self, table: sa.Table) -> sa.Table:
        """Return a table's staging, which lacks the columns that all of a load's rows share."""
        columns = (
            sa.Column(c.name, c.type, primary_key=c.primary_key, autoincrement=False)
            for c in table.c
            if c.name not in _OF_THE_LOAD
        )
        return sa.Table(self._load.staging.name(f"own: {table.name}"), sa.MetaData(), *columns)

    def write(self, table: sa.Table, source: int, frame: pl.DataFrame) -> None:
        if frame.height:
            rows = frame.with_columns(source=pl.lit(source, pl.Int64))
            self.store.db.write(self._connection, self.staged(table).name, rows)

    def compare(self, source: int, records: Iterable[tuple[str, bytes]]) -> None:
        """Stage how records differ from their last versions. One that has gone has a blank text."""
        store, now = self.store, self.sources[source]
        packer, last_packer = Packer(now.columns), store.packer(source, store.latest)
        comparison = Comparison(store.sources(store.latest).get(source), now)
        for some in in_groups(records, RECORDS_AT_ONCE):
            texts = store.texts(source, [record for record, _ in some])
            undos, changes = [], list[tuple[Any, ...]]()
            for record, text in some:
                old = last_packer.rows(texts[record]) if record in texts else {}
                new: Rows = packer.rows(text) if text else {}
                if list(old.items()) != list(new.items()):  # or only the columns have changed
                    undos.append((record, Undo.of(old, new).pack()))
                    found = comparison.changes(record, old, new).values()
                    changes += ((record, *change, line) for line, change in enumerate(found, 1))
                if len(changes) >= _CHANGES_A_WRITE:
                    self._write_changes(source, changes)
                    changes = []
            self._write_changes(source, changes)
            self.write(UNDO, source, pl.DataFrame(undos, _UNDONE, orient="row"))

    def _write_changes(self, source: int, changes: list[tuple[Any, ...]]) -> None:
        frame = pl.DataFrame(changes, {**CHANGE_COLUMNS, "line": pl.Int64}, orient="row")
        if not self.store.db.capabilities.storage.holds_nul:
            frame = frame.with_columns(pl.col(pl.String).str.replace_all("\0", r"\0", literal=True))
        self.write(CHANGES, source, frame)

    def publish(self) -> None:
        """Add the load to history or, if that is off, note that it no longer follows the tables."""
        store, last, execute = self.store, self.store.latest, self._connection.execute
        # Loads are found by their times, so a clock that is behind must not put them out of order.
        now = max(utc_now(), last.ended_at or last.time) if last else utc_now()
        if not self._plan.keeps_history:
            if last and not last.ended_at:
                is_last = store.own(LOADS) & (LOADS.c.load_number == last.number)
                execute(LOADS.update().where(is_last).values(ended_at=now))
            return
        for source in store.sources(last):
            gone = self._gone(source)
            self.compare(source, ((record, b"") for record in gone))
            self._delete_latest(source, gone)
        parts = encoded_design(self._plan.stored, self._schemas, self.sources)
        design, changed = (
            digest_of(*parts),
            store.db.count(self._connection, self.staged(UNDO).name),
        )
        is_as_before = last and not last.ended_at and design == last.design and not changed
        if is_as_before and not any(map(self._is_renumbered, self.sources)):
            return
        if not store.loads(LOADS.c.design == design, limit=1):
            raw = dict(zip(("sources", "content"), map(msgspec.Raw, parts), strict=True))
            execute(DESIGNS.insert().values(process=store.process, digest=design, **raw))
        values = (store.process, last.number + 1 if last else 1, self._load.context.run.id, now)
        facts = dict(zip(_OF_THE_LOAD, values, strict=True))
        insert = LOADS.insert().values(design=design, records_changed=changed, **facts)
        execute(insert.values(is_full=self._plan.replaces_all))
        fresh = self.staged(LATEST).c
        for source in store.sources(last):
            replaced = sa.select(fresh.record_id).where(fresh.source == source)
            self._delete_latest(source, self._connection.scalars(replaced).all())
        for table in _STAGED:
            self._move_staged(table, facts)

    def _delete_latest(self, source: int, records: Sequence[str]) -> None:
        # The records are named, as a join would have some servers scan the whole table.
        for some in in_groups(records, RECORDS_AT_ONCE):
            chosen = self.store.own(LATEST, source), LATEST.c.record_id.in_(some)
            self._connection.execute(LATEST.delete().where(*chosen))

    def _gone(self, source: int) -> list[str]:
        """Return the records of a source that history has, and that the tables no longer have."""
        run, now = self._load.records.table.c, self.sources[source]
        is_of_task = run.source == now.project.number
        query = sa.select(LATEST.c.record_id).where(self.store.own(LATEST, source))
        if now.columns and self._plan.replaces_all:
            same = run.record_id == LATEST.c.record_id
            query = query.where(~sa.exists().where(is_of_task, same, run.batch != GONE))
        elif now.columns:
            query = sa.select(run.record_id).where(is_of_task, run.batch == GONE)
        return list(self._connection.scalars(query))

    def _is_renumbered(self, source: int) -> bool:
        """Say whether any staged row has another key than the last load left it with."""
        staged, last = self.staged(KEYS).c, self.store.latest
        assert last
        query = sa.select(staged.content).where(staged.source == source)
        if not (new := numbering.merged(self._connection.scalars(query))):
            return False
        return not numbering.is_within(new, numbering.numbering_of(self.store, source, last))

    def _move_staged(self, table: sa.Table, facts: Mapping[str, object]) -> None:
        staged = self.staged(table).c
        columns = (
            staged[c.name]
            if c.name in staged
            else sa.literal(facts[c.name], c.type if isinstance(c.type, Moment) else None)
            for c in table.c
        )
        self._connection.execute(table.insert().from_select(list(table.c), sa.select(*columns)))
