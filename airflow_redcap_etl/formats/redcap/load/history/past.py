"""Rebuilds a past load, and offers it to exports as a dataset."""

import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from tempfile import TemporaryFile
from typing import IO

import polars as pl
from msgspec.structs import replace

from airflow_redcap_etl.core.cuts import Point
from airflow_redcap_etl.core.errors import counted
from airflow_redcap_etl.databases.snapshots import HeldTable
from airflow_redcap_etl.engine.dataset import Dataset, Load
from airflow_redcap_etl.engine.loaded import LoadedTable, dataset_tables
from airflow_redcap_etl.formats.redcap.extraction import CELLS_PER_CHUNK
from airflow_redcap_etl.formats.redcap.layouts import transform
from airflow_redcap_etl.formats.redcap.load.connections import Context, loaded_databases
from airflow_redcap_etl.formats.redcap.load.dataset import described_tables
from airflow_redcap_etl.formats.redcap.load.history.designs import PastDesign
from airflow_redcap_etl.formats.redcap.load.history.numbering import numbering_of
from airflow_redcap_etl.formats.redcap.load.history.points import FoundLoad, find_load
from airflow_redcap_etl.formats.redcap.load.history.store import HistoryStore, held_history
from airflow_redcap_etl.formats.redcap.load.history.values import Checksum, DamagedError
from airflow_redcap_etl.formats.redcap.load.keys import known_keys, with_keys
from airflow_redcap_etl.formats.redcap.load.stored import (
    StoredField,
    StoredSchema,
    StoredSource,
    is_same_project,
)
from airflow_redcap_etl.formats.redcap.tidy.tables import FILES
from airflow_redcap_etl.formats.redcap.tidy.transform import project_tables


class _Spool:
    """Frames in a private file without a name, which a kill cannot leave behind."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._parts: dict[object, list[tuple[int, int]]] = defaultdict(list)

    def add(self, table: object, frame: pl.DataFrame) -> None:
        if frame.height:
            content = frame.write_ipc(None, compression="lz4").getvalue()
            self._parts[table].append((self._file.seek(0, io.SEEK_END), len(content)))
            self._file.write(content)

    def read(self, table: object, names: Sequence[str]) -> Iterator[pl.DataFrame]:
        for start, size in self._parts[table]:
            self._file.seek(start)
            frame = pl.read_ipc(self._file.read(size))
            # A workflow's tasks may each fill only some of a table's columns.
            blank = pl.Series([], dtype=pl.Null).extend_constant(None, frame.height)
            yield pl.DataFrame([frame[n] if n in frame else blank.alias(n) for n in names])


@contextmanager
def past_dataset(context: Context, wanted: Point) -> Iterator[Dataset]:
    """Open the tables as they stood at a cut or a time. Neither REDCap nor a live table is read."""
    tables, points = list[tuple[LoadedTable, HeldTable]](), list[FoundLoad]()
    with TemporaryFile() as file:
        spool = _Spool(file)
        for database in loaded_databases(context):
            db, today = database.db, database.destination.state().details_as(StoredSchema)
            with held_history(db, context.job.id) as store:
                points.append(point := find_load(store, wanted))
                design = store.design(point.load)
                for name, frame in _frames(context, store, point, design):
                    spool.add((db, name), frame)
            if database.post_sql:
                context.log("A past load is as it was before the post-processing SQL.", "warning")
            for table in described_tables(db, _with_todays_flags(design.stored, today)):
                # History has the names of uploaded files, but not their copies.
                if not (design.stored.is_tidy and table.declared.local_name == FILES.name):
                    read = partial(spool.read, (db, table.declared.local_name))
                    tables.append((table, HeldTable(table.declared, read)))
        load = max((point.load for point in points), key=lambda each: each.time)
        cuts = [point.cut for point in points if point.cut]
        if forgotten := sum(cut.forgotten for cut in cuts):
            count = f"{counted(forgotten, 'record')} {'was' if forgotten == 1 else 'were'}"
            context.log(f"{count} removed from the cut '{wanted}' by 'forget'.", "warning")
        as_of = wanted if isinstance(wanted, str) else wanted.isoformat()
        made = Load(load.run_id, load.time, as_of, forgotten)
        yield Dataset(context.job.id, made, dataset_tables(tables))


def _frames(
    context: Context, store: HistoryStore, point: FoundLoad, design: PastDesign
) -> Iterator[tuple[str, pl.DataFrame]]:
    """Yield the rows of the load's tables, and then fail if they are not what the cut was."""
    checksum = Checksum()
    for number, schema in design.schemas.items():
        if schema.project_rows:
            yield from project_tables(schema).tables.items()
        packer = store.packer(number, point.load)
        numbering = numbering_of(store, number, point.load)
        for texts in _chunks(store.past_texts(number, point.load)):
            context.run.progress(0, 1)
            for _, text in texts:
                checksum.add(packer.digest(text))
            chunk = transform(schema, [packer.page(texts)], store.db.capabilities.storage)
            keys = {
                name: known_keys(records, numbering[name])
                for name, records in chunk.records.items()
                if name in numbering
            }
            if len(keys) < len(chunk.records) or any(each.has_nulls() for each in keys.values()):
                raise DamagedError("the numbers of some rows are missing")
            yield from with_keys(chunk, schema, keys).items()
    if (cut := point.cut) and cut.records_checksum != str(checksum):
        raise DamagedError(f"the records of the cut '{cut.name}' do not match its checksum")


def _chunks(texts: Iterator[tuple[str, bytes]]) -> Iterator[list[tuple[str, bytes]]]:
    chunk, size = [], 0
    for each in texts:
        chunk.append(each)
        size += len(each[1])
        if size >= CELLS_PER_CHUNK:  # a cell takes at least a byte
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _with_todays_flags(then: StoredSchema, today: StoredSchema | None) -> StoredSchema:
    """Apply today's identifier flags, since a field that identifies now did so then too."""

    def flagged(name: str, field: StoredField, source: StoredSource) -> StoredField:
        later = (s for s in (today.sources.values() if today else ()) if is_same_project(source, s))
        meanings = (each.fields[name].meaning for each in later if name in each.fields)
        if not (field.meaning and any(each and each.is_identifier for each in meanings)):
            return field
        return replace(field, meaning=replace(field.meaning, is_identifier=True))

    sources = {
        task: replace(source, fields={n: flagged(n, f, source) for n, f in source.fields.items()})
        for task, source in then.sources.items()
    }
    return replace(then, sources=sources)
