"""A Delta table for each table, with the labels as comments. Each export is a new version."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl
from arro3.core import RecordBatch, RecordBatchReader, Schema
from deltalake import DeltaTable, write_deltalake
from deltalake.exceptions import TableNotFoundError

from airflow_redcap_etl.databases.access import FRAME_CELLS
from airflow_redcap_etl.engine.dataset import Table
from airflow_redcap_etl.exports.manifest import Manifest, TableEntry
from airflow_redcap_etl.exports.names import FILE_NAMING, Naming
from airflow_redcap_etl.exports.target import Folder, Target
from airflow_redcap_etl.exports.writers.base import description
from airflow_redcap_etl.exports.writers.parquet import ParquetWriter

_LOG = "_delta_log"


class DeltaWriter(ParquetWriter):
    """All tables are first written as local Parquet files, so that little can fail afterwards."""

    suffix = ""
    table_naming = replace(FILE_NAMING, forbidden=r"[^\w-]")
    column_naming = Naming(r"[\x00-\x20,;{}()=]")  # Spark would need column mapping for these

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._written: list[tuple[Table, Path, TableEntry]] = []

    def write(self, table: Table, frames: Iterable[pl.DataFrame], entry: TableEntry) -> None:
        path = self.folder / f"{len(self._written)}.part"
        self.write_file(path, table, frames)
        self._written.append((table, path, entry))
        for column in table.columns:
            if column.dtype == pl.Time:
                entry.note(column.name, "It is text, as Delta has no type for a time of day.")

    @contextmanager
    def committing(self, target: Target, manifest: Manifest, erase_history: bool) -> Iterator[None]:
        """Commit the tables one at a time, as Delta must. A failure restores the earlier ones."""
        folder = target.folder
        before: dict[str, int | None] = {}
        try:
            for table, path, entry in self._written:
                before[table.name] = _version(folder, table.name)
                folder.make_folder(table.name)
                write_deltalake(
                    f"{folder.location}/{table.name}",
                    _batches(table, path),
                    mode="overwrite",
                    schema_mode="overwrite",
                    storage_options=folder.delta_options,
                )
                entry.version = _version(folder, table.name)
            if erase_history:
                before.clear()  # from here on there is no way back
                for table, _, entry in self._written:
                    entry.version = _erase_history(folder, table.name)
            target.stage_manifest(self.folder, manifest)
            yield
        except BaseException:
            for name, version in before.items():
                with suppress(Exception):  # the table is whole in any case
                    if version is None:
                        folder.remove(name)
                    elif _version(folder, name) != version:
                        _open(folder, name).restore(version)
            raise

    @classmethod
    def holds(cls, target: Target, manifest: Manifest) -> bool:
        versions = (_version(target.folder, t.name) == t.version for t in manifest.tables)
        return super().holds(target, manifest) and all(versions)


def _open(folder: Folder, name: str) -> DeltaTable:
    return DeltaTable(f"{folder.location}/{name}", storage_options=folder.delta_options)


def _version(folder: Folder, name: str) -> int | None:
    with suppress(TableNotFoundError):
        return _open(folder, name).version() if folder.exists(name) else None
    return None


def _batches(table: Table, path: Path) -> RecordBatchReader:
    rows = pl.scan_parquet(path, glob=False)
    rows = rows.with_columns(pl.col(pl.Time).dt.to_string("%H:%M:%S%.f"))
    fields = RecordBatchReader.from_stream(rows.collect_schema().to_frame()).schema
    comments = map(description, table.columns)
    schema = Schema(
        [
            fields.field(place).with_metadata({"comment": text} if text else {})
            for place, text in enumerate(comments)
        ]
    )

    def batches() -> Iterator[RecordBatch]:
        for frame in rows.collect_batches(chunk_size=max(1, FRAME_CELLS // len(table.columns))):
            for batch in RecordBatchReader.from_stream(frame):
                yield RecordBatch.from_arrays(batch.columns, schema=schema)

    return RecordBatchReader.from_batches(schema, batches())


def _erase_history(folder: Folder, name: str) -> int:
    """Leave only the current version. The log must go too: it has each file's extreme values."""
    _open(folder, name).vacuum(0, dry_run=False, enforce_retention_duration=False, full=True)
    table = _open(folder, name)
    table.create_checkpoint()
    version = table.version()
    for file in sorted(folder.names_in(f"{name}/{_LOG}")):
        if (number := file.partition(".")[0]).isdigit() and int(number) < version:
            folder.remove(f"{name}/{_LOG}/{file}")
    return version
