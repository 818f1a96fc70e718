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

METADATA_KEY = "redcap_etl"


class ParquetWriter(Writer):
    suffix = ".parquet"
    is_columnar = True

    def write(self, table: Table, frames: Iterable[pl.DataFrame], entry: TableEntry) -> None:
        self.write_file(self.folder / self.file_of(table), table, frames)

    def write_file(self, path: Path, table: Table, frames: Iterable[pl.DataFrame]) -> None:
        """Polars cannot append to a Parquet file, so all frames but the last wait in files."""
        last, parts = table.schema.to_frame(), list[Path]()
        with TemporaryDirectory(dir=self.folder) as scratch:
            for frame in frames:
                if last.height:
                    parts.append(Path(scratch, str(len(parts))))
                    with writing_frames(parts[-1]) as file:
                        last.write_parquet(file, compression="lz4", statistics=False)
                last = frame
            earlier = [pl.scan_parquet(parts, glob=False)] if parts else []
            rows = pl.concat([*earlier, last.lazy()])
            write_parquet(path, rows, {METADATA_KEY: _metadata(table)})


def _metadata(table: Table) -> str:
    columns = {
        column.name: {"label": column.meaning.label, "choices": choices_of(column)}
        for column in table.columns
    }
    return msgspec.json.encode({"primary_key": table.primary_key, "columns": columns}).decode()
