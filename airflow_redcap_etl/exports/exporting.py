"""Writes a dataset to a target, whole or not at all."""

import hashlib
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import msgspec
import polars as pl

from airflow_redcap_etl.core.background import consume_behind
from airflow_redcap_etl.core.errors import EtlError, counted, listed
from airflow_redcap_etl.core.export_settings import ExportSettings
from airflow_redcap_etl.core.run import Message, Run, utc_now
from airflow_redcap_etl.core.version import __version__
from airflow_redcap_etl.engine.dataset import Dataset, Table
from airflow_redcap_etl.engine.process import JobProcess
from airflow_redcap_etl.exports.codebook import codebook
from airflow_redcap_etl.exports.deidentify import deidentified, read_key
from airflow_redcap_etl.exports.file_formats import (
    FileFormat,
    checked_format,
    format_of,
    require_library,
)
from airflow_redcap_etl.exports.manifest import Manifest, TableEntry
from airflow_redcap_etl.exports.names import FILE_NAMING
from airflow_redcap_etl.exports.selection import of_group, with_labels, with_tables
from airflow_redcap_etl.exports.stores import explaining_failures, open_target
from airflow_redcap_etl.exports.target import Folder, Target, file_entry
from airflow_redcap_etl.exports.writers.base import Writer
from airflow_redcap_etl.exports.writers.csv import CsvWriter

GATHERED_BYTES = 12 << 20  # five such frames are in memory at once if the writer falls behind
PIECES_WAITING = 2
_Piece = tuple[int, pl.DataFrame]  # a table's number, and some of its rows
OpenDataset = Callable[[], AbstractContextManager[Dataset]]
_FORCE_FIX = "Export to another place or, to overwrite, use the export command with --force."


class Exported(NamedTuple):
    target: str
    rows: dict[str, int]  # by table
    is_new: bool  # or the last export already held just this


def export(
    process: JobProcess[Any],
    run: Run,
    settings: ExportSettings,
    *,
    open_dataset: OpenDataset | None = None,
    force: bool = False,
    erase_history: bool = False,
) -> Exported:
    """Export the process's loaded tables, or else the dataset that ``open_dataset`` gives.

    ``force`` writes even if nothing is new, and overwrites files that no export of this process
    wrote. ``erase_history`` also always writes, and leaves no earlier version of a Delta table.
    """
    format, options = checked_format(settings), settings.deidentification
    require_library(format)
    key = read_key(options, run.connections) if options else b""
    target = open_target(settings, format, run.connections)
    with (
        explaining_failures(target),
        process.named_lock(run, f"export {target}"),
        open_dataset() if open_dataset else process.dataset(run, settings.tables) as dataset,
    ):
        if settings.labels and not any(table.with_role("record id") for table in dataset.tables):
            raise EtlError(
                f"The tables of '{process.id}' have no labels.", "Leave that option out."
            )
        if settings.group:
            # An empty group is refused as a typo, unless its export must lose its last record.
            is_known = erase_history or getattr(target.manifest(), "group", "") == settings.group
            dataset = of_group(dataset, settings.group, may_be_empty=is_known)
        dataset = deidentified(dataset, options, key) if options else dataset
        dataset = with_tables(dataset, settings.tables)
        if settings.labels:
            dataset = replace(dataset, tables=tuple(map(with_labels, dataset.tables)))
        work = _Export(dataset, settings, format, target, run)
        if not (force or erase_history) and (last := work.unchanged_manifest()):
            run.log(Message(f"There is nothing new to write to {target}."))
            return Exported(str(target), _rows(last), is_new=False)
        # Earlier versions may hold what the readers of this one must not see.
        manifest = work.write(force, erase_history or bool(options or settings.group))
    run.log(Message(f"Exported {counted(len(manifest.tables), 'table')} to {target}."))
    return Exported(str(target), _rows(manifest), is_new=True)


def _identity(manifest: Manifest) -> tuple[object, ...]:
    return manifest.process, manifest.design, manifest.as_of, manifest.forgotten_records


def _rows(manifest: Manifest) -> dict[str, int]:
    return {table.name: table.rows or 0 for table in manifest.tables}


def writer_class(format: FileFormat) -> type[Writer]:
    require_library(format)
    found: type[Writer] = resolve_name(f"{__package__}.writers.{format.writer}")
    return found


def write_file(table: Table, path: Path) -> None:
    """Write one table as a new or replaced local file, in the format of its extension."""
    format = format_of(path.name)
    if format is None or format.name not in ("csv", "excel"):
        raise EtlError(f"{path} is not a CSV or Excel file.", "End its name in .csv or .xlsx.")
    target = Target(Folder(str(path.parent)), path.name)
    with explaining_failures(target), TemporaryDirectory(dir=path.parent) as folder:
        with closing(writer_class(format)(Path(folder), path.name)) as writer:
            writer.write(table, table.read(table.names), TableEntry(name=table.name, loaded_as=""))
            writer.finish()
        target.folder.send(Path(folder, path.name), path.name)
        target.folder.move(f"{Path(folder).name}/{path.name}", path.name)


class _Export:
    def __init__(
        self,
        dataset: Dataset,
        settings: ExportSettings,
        format: FileFormat,
        target: Target,
        run: Run,
    ) -> None:
        self.dataset, self.target, self.run = dataset, target, run
        self.writer_class, self.is_exact = writer_class(format), settings.csv_exact
        self.last = target.manifest()
        design = [(t.name, t.primary_key, t.foreign_keys, t.columns) for t in dataset.tables]
        chosen = format.name, settings.csv_exact, settings.group, bool(settings.deidentify)
        self.manifest = Manifest(
            process=dataset.process,
            format=format.name,
            run_id=dataset.load.run_id,
            loaded_at=dataset.load.time,
            exported_at=utc_now(),
            written_by=f"airflow-redcap-etl {__version__}",
            deidentified=bool(settings.deidentify),
            group=settings.group,
            labels=settings.labels,
            as_of=dataset.load.as_of,
            forgotten_records=dataset.load.forgotten,
            design=hashlib.sha256(msgspec.json.encode((chosen, design), enc_hook=str)).hexdigest(),
        )

    def unchanged_manifest(self) -> Manifest | None:
        """Return the last manifest if its files are intact and hold what would be written now."""
        last, new = self.last, self.manifest
        if not last or _identity(last) != _identity(new):
            return None
        if self.target.manifest(is_staged=True) or not self.writer_class.holds(self.target, last):
            return None
        for table, entry in zip(self.dataset.tables, last.tables, strict=True):
            now = TableEntry(name=entry.name, loaded_as=entry.loaded_as)
            for _ in _measured(table.read(table.names), now):
                self.run.progress(0, 1)
            if (now.rows, now.content) != (entry.rows, entry.content):
                return None
        return last

    def write(self, force: bool, erase_history: bool) -> Manifest:
        target, manifest = self.target, self.manifest
        earlier = list(filter(None, (self.last, target.manifest(is_staged=True))))
        if not force:
            self._refuse_others_export(earlier)
        ours = {name for each in earlier for name in each.names}
        tables = self._fitted()
        with target.staging() as workspace:
            with closing(self._writer(workspace)) as writer:
                names = [writer.file_of(table) for table in tables]
                if not force:
                    self._refuse_others_files({*names, *self._extras()} - ours)
                self._write_tables(writer, tables)
                self._write_codebook(writer, tables, workspace)
                writer.finish()
            files = (name for name in (*names, *self._extras()) if (workspace / name).is_file())
            manifest.files = {name: file_entry(workspace / name) for name in dict.fromkeys(files)}
            self.run.require_active()
            target.upload(workspace, manifest)
            with writer.committing(target, manifest, erase_history):
                target.publish(manifest, ours - manifest.names)
        return manifest

    def _writer(self, workspace: Path) -> Writer:
        name = FILE_NAMING.fit([self.dataset.process])[self.dataset.process]
        return self.writer_class(workspace, self.target.file, name, self.is_exact)

    def _extras(self) -> list[str]:
        return [] if self.target.file else ["codebook.csv"]

    def _refuse_others_export(self, earlier: Sequence[Manifest]) -> None:
        for each in earlier:
            if each.process != self.dataset.process:
                raise EtlError(f"{self.target} holds an export of '{each.process}'.", _FORCE_FIX)
        if self.last and len(earlier) == 1 and self.writer_class.is_edited(self.target, self.last):
            cause = f"{self.target} is open for writing, or was changed after it was exported."
            raise EtlError(cause, _FORCE_FIX)

    def _refuse_others_files(self, names: set[str]) -> None:
        if found := sorted(filter(self.target.folder.exists, names)):
            cause = (
                f"{self.target.folder.location} has files that no export wrote: {listed(found)}."
            )
            raise EtlError(cause, _FORCE_FIX)

    def _fitted(self) -> list[Table]:
        """Return the tables under names that the format allows, and enter them in the manifest."""
        kind, tables = self.writer_class, []
        names = kind.table_naming.fit(table.name for table in self.dataset.tables)
        for table in self.dataset.tables:
            columns = kind.column_names(table)
            renamed = {new: old for old, new in columns.items() if new != old}
            entry = TableEntry(name=names[table.name], loaded_as=table.name, renamed=renamed)
            self.manifest.tables.append(entry)
            tables.append(_renamed(table, names, columns))
        return tables

    def _write_tables(self, writer: Writer, tables: Sequence[Table]) -> None:
        """Write in another thread, so that the database is kept busy with the next rows."""
        entries = self.manifest.tables

        def write(pieces: Iterator[_Piece]) -> None:
            for number, own in groupby(pieces, itemgetter(0)):
                frames = (frame for _, frame in own if frame.height)
                writer.write(tables[number], frames, entries[number])

        for table, entry in zip(tables, entries, strict=True):
            entry.file = writer.file_of(table)
        with closing(self._pieces(tables, writer.is_columnar)) as pieces:
            consume_behind(pieces, write, PIECES_WAITING)

    def _pieces(self, tables: Sequence[Table], gathers: bool) -> Generator[_Piece]:
        for number, (table, entry) in enumerate(zip(tables, self.manifest.tables, strict=True)):
            frames = _measured(table.read(table.names), entry)
            for frame in _gathered(frames) if gathers else frames:
                self.run.progress(number, len(tables))
                yield number, frame
            if not entry.rows:  # an empty table is written too
                yield number, pl.DataFrame()

    def _write_codebook(self, writer: Writer, tables: Sequence[Table], workspace: Path) -> None:
        book = codebook(tables, self.manifest.tables)
        writers = [writer] if writer.shared_file else []
        for each in writers if self.target.file else [*writers, CsvWriter(workspace)]:
            each.write(book, book.read(book.names), TableEntry(name=book.name, loaded_as=""))


def _renamed(table: Table, tables: dict[str, str], columns: dict[str, str]) -> Table:
    loaded = {new: old for old, new in columns.items()}

    def read(names: Sequence[str]) -> Iterator[pl.DataFrame]:
        for frame in table.read([loaded[name] for name in names]):
            frame.columns = list(names)
            yield frame

    links = (
        key._replace(
            columns=tuple(map(columns.__getitem__, key.columns)),
            parent=key.parent._replace(name=tables[key.parent.name]),
        )
        for key in table.foreign_keys
    )
    return replace(
        table,
        name=tables[table.name],
        columns=tuple(replace(column, name=columns[column.name]) for column in table.columns),
        read=read,
        primary_key=tuple(map(columns.__getitem__, table.primary_key)),
        foreign_keys=tuple(links),
    )


def _gathered(frames: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Join frames into larger ones, since each costs a writer time and makes a row group."""
    held, size = [], 0.0
    for frame in frames:
        held.append(frame)
        if (size := size + frame.estimated_size()) > GATHERED_BYTES:
            yield pl.concat(held)
            held, size = [], 0
    if held:
        yield pl.concat(held)


def _measured(frames: Iterator[pl.DataFrame], entry: TableEntry) -> Iterator[pl.DataFrame]:
    """Pass the frames on, and then note their number of rows and their digest in the entry."""
    rows = total = 0
    for frame in frames:
        if frame.height:
            rows += frame.height
            total += int(frame.hash_rows(seed=1).cast(pl.Int128).sum())
            yield frame
    entry.rows, entry.content = rows, f"{total % 2**64:016x}"
