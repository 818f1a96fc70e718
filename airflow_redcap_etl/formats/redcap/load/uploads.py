"""Copies a project's uploaded files as its batches load, and removes those that have gone.

A file is copied before the row that lists it is published, and removed only after that row has
gone. So the table lists nothing that is not there, wherever a run is killed.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import polars as pl

from airflow_redcap_etl.core.background import map_ahead
from airflow_redcap_etl.core.errors import counted, listed
from airflow_redcap_etl.databases.staging import short_hash
from airflow_redcap_etl.engine.transaction import Transaction
from airflow_redcap_etl.formats.redcap.config import TaskConfig
from airflow_redcap_etl.formats.redcap.declared import Table
from airflow_redcap_etl.formats.redcap.failures import RefusedError
from airflow_redcap_etl.formats.redcap.file_store import FileStore, label_of
from airflow_redcap_etl.formats.redcap.load.connections import LoadDatabase, client_of
from airflow_redcap_etl.formats.redcap.load.staged_load import StagedLoad
from airflow_redcap_etl.formats.redcap.source import needs_right
from airflow_redcap_etl.formats.redcap.tidy.tables import FILES
from airflow_redcap_etl.formats.redcap.transform import Transformed

FILE_RIGHT = "Data Export: Full Data Set"
_STORE = "file store "  # begins the name of the checkpoint that holds a store's label
_PLACEHOLDERS = ("[document]", "[signature]")  # what some versions export in place of the name


class _Place(NamedTuple):
    record: str
    event: str
    instance: int
    field: str


class _Copy(NamedTuple):
    file_name: str
    path: str | None = None
    size: int | None = None
    sha256: str | None = None


_COPY = pl.Schema(
    {"file_name": pl.String, "path": pl.String, "size": pl.Int64, "sha256": pl.String}
)


def remember_stores(transaction: Transaction, database: LoadDatabase) -> None:
    """Note where files are about to go, so that ``forget`` finds them if the setting changes."""
    for label in _current_stores(database):
        transaction.permanent_checkpoints.put(_STORE + short_hash(label), label)


def used_stores(database: LoadDatabase) -> dict[str, str | None]:
    """Return each store that may hold copies, by its label, with its location if still in use."""
    with database.destination.reading() as snapshot:
        earlier = snapshot.permanent_checkpoints.under(_STORE, str).values()
    return dict.fromkeys(sorted(earlier)) | _current_stores(database)


def _current_stores(database: LoadDatabase) -> dict[str, str]:
    return {label_of(task.files_to): task.files_to for task in database.sources if task.files_to}


def store_owner(database: LoadDatabase) -> str:
    return short_hash(database.db.address.place)


def claimed_store(load: StagedLoad, location: str) -> FileStore:
    context = load.context
    store = FileStore(location, context.job.id)
    store.claim(store_owner(load.database), adopt=context.options.adopt)
    return store


def remove_unlisted_files(load: StagedLoad) -> None:
    """Bring the store in line with the table that has just been published."""
    for task in (task for task in load.database.sources if task.files_to):
        store = claimed_store(load, task.files_to)
        column = next(column for column in FILES.table.columns if column.name == "path")
        with load.destination.transaction() as transaction:  # it fails if the run lost its turn
            rows = load.db.read(transaction.connection, Table(FILES.name, (column,)).schema)
            paths = {path for (path,) in rows}
        if removed := store.remove_unlisted(paths):
            load.context.log(f"Files removed from {store.label}: {removed}", task=task.name)


class FileCopier:
    """Copies the files of one batch's records."""

    def __init__(self, load: StagedLoad, task: TaskConfig, ids: Sequence[str]) -> None:
        self._context, self._task = load.context, task
        self._store = claimed_store(load, task.files_to)
        schema = load.plan.sources[task.name].schema
        assert schema.project
        self._project = schema.project
        self._earlier, self._unchanged = _earlier_copies(load, set(ids))
        self._refused: dict[str, str] = {}  # by field, what REDCap said
        self._fetched: list[bool] = []  # for each request, whether there was a file
        self.incomplete: set[str] = set()  # the records that the next run must try again

    def with_copies(self, chunks: Iterator[Transformed]) -> Iterator[Transformed]:
        """Yield the chunks once their files are copied, each with its path, size and checksum."""
        for chunk in chunks:
            if (files := chunk.tables.get(FILES.name)) is None:
                yield chunk
                continue
            threads = client_of(self._context, self._task).max_requests
            wanted = ((_Place(*row[:-1]), row[-1]) for row in files.iter_rows())
            copies = list(map_ahead(lambda each: self._copy(*each), wanted, threads))
            files = files.drop("file_name").hstack(pl.DataFrame(copies, _COPY, orient="row"))
            yield replace(chunk, tables=chunk.tables | {FILES.name: files})
        self._report()

    def _copy(self, place: _Place, name: str) -> _Copy:
        if place.record in self._unchanged and (kept := self._kept(place, name)):
            return kept
        if place.field not in self._refused and (copy := self._fetch(place, name)):
            return copy
        self.incomplete.add(place.record)
        return self._kept(place, name) or _Copy(_storable(name))

    def _kept(self, place: _Place, name: str) -> _Copy | None:
        """Return the earlier copy, if it is of a file of this name and is still in the store."""
        copy = self._earlier.get(place)
        if copy and name in (copy.file_name, *_PLACEHOLDERS):
            return copy if self._store.has(copy.path or "", copy.size or 0) else None
        return None

    def _fetch(self, place: _Place, name: str) -> _Copy | None:
        record, event, instance, field = place
        client, form = client_of(self._context, self._task), self._project.fields[field].form
        repeats = not {(event, ""), (event, form)}.isdisjoint(self._project.repeats)
        with self._store.scratch_file() as scratch:
            try:
                found = client.export_file(record, field, scratch, event, instance * repeats)
            except RefusedError as refusal:
                self._refused[field] = str(refusal)
                return None
            self._fetched.append(found is not None)
            if found is None:
                return None
            name = found.name if name in _PLACEHOLDERS else name
            path = self._store.put(record, scratch, found.sha256, found.size, name)
        return _Copy(_storable(name), path, found.size, found.sha256)

    def _report(self) -> None:
        log, task, fetched = self._context.log, self._task.name, Counter(self._fetched)
        if fetched[True]:
            log(f"Files fetched into {self._store.label}: {fetched[True]}", task=task)
        if fetched[False]:
            text = f"REDCap names {counted(fetched[False], 'file')} that it does not deliver."
            log(f"{text} The next run will ask again.", "warning", task)
        if self._refused:
            fields = listed([f"'{name}'" for name in sorted(self._refused)])
            text = f"The files in {fields} were not copied. {min(self._refused.values())}"
            log(f"{text} {needs_right(FILE_RIGHT)}", "warning", task)


def _storable(name: str) -> str:
    return name.replace("\0", "")


def _earlier_copies(load: StagedLoad, ids: set[str]) -> tuple[dict[_Place, _Copy], set[str]]:
    """Return the published copies of these records' files, and the records known not to differ."""
    db, plan, context = load.db, load.plan, load.context
    with load.destination.reading() as snapshot:
        connection = snapshot.connection
        if FILES.name not in plan.earlier.columns or FILES.name not in db.published(connection):
            return {}, set()
        copies = {
            _Place(record, event or "", int(instance), field): _Copy(name, path, int(size), sha256)
            for record, event, instance, field, name, path, size, sha256 in db.read(
                connection, FILES.table.schema
            )
            if path and record in ids
        }
        # Only then was REDCap asked which records have changed since the last run.
        options, is_incremental = context.options, context.job.settings.incremental
        if not (is_incremental and snapshot.state().cutoff) or options.full or options.is_partial:
            return copies, set()
        return copies, ids - {record for _, record in load.records.expected_to_differ(connection)}
