"""A Parquet file for each table, with the labels in the file's metadata."""

from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import polars as pl

from airflow_redcap_etl.engine.dataset import Table
from airflow_redcap_etl.exports.manifest import TableEntry
from airflow_redcap_etl.exports.selection import choices_of
from airflow_redcap_etl.exports.writers.base import Writer
from airflow_redcap_etl.table_files import write_parquet, writing_frames

MEMORY_BYTES = 48 << 20
METADATA_KEY = "redcap_etl"


class ParquetWriter(Writer):
    suffix = ".parquet"
    runs_in_background = True

    def write(self, table: Table, frames: Iterable[pl.DataFrame], entry: TableEntry) -> None:
        self.write_file(self.folder / self.file_of(table), table, frames)

    def write_file(self, path: Path, table: Table, frames: Iterable[pl.DataFrame]) -> None:
        """Polars cannot append to a Parquet file, so what does not fit in memory waits in parts."""
        held, size, parts = [table.schema.to_frame()], 0.0, list[Path]()
        with TemporaryDirectory(dir=self.folder) as scratch:
            for frame in frames:
                held.append(frame)
                if (size := size + frame.estimated_size()) > MEMORY_BYTES:
                    for each in held:
                        parts.append(Path(scratch, str(len(parts))))
                        with writing_frames(parts[-1]) as file:
                            each.write_parquet(file, compression="lz4", statistics=False)
                    held, size = [], 0
            rows = [pl.scan_parquet(parts, glob=False)] if parts else []
            rows += [pl.concat(held).lazy()] if held else []
            write_parquet(path, pl.concat(rows), {METADATA_KEY: _metadata(table)})


def _metadata(table: Table) -> str:
    columns = {
        column.name: {"label": column.meaning.label, "choices": choices_of(column)}
        for column in table.columns
    }
    return msgspec.json.encode({"primary_key": table.primary_key, "columns": columns}).decode()
