"""A folder of Parquet files, staged and published as CSV files are."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import polars as pl
import sqlalchemy as sa

from airflow_redcap_etl.databases.capabilities import Storage
from airflow_redcap_etl.databases.files import CsvFolder, FileStaging, label_of
from airflow_redcap_etl.databases.schema import TableName, TableSchema
from airflow_redcap_etl.databases.staging import short_hash
from airflow_redcap_etl.databases.views import ViewColumn
from airflow_redcap_etl.table_files import parsed, write_parquet, writing_frames

_DTYPES: dict[str, pl.DataType] = {
    "boolean": pl.Boolean(),
    "integer": pl.Int64(),
    "float": pl.Float64(),
    "date": pl.Date(),
    "datetime": pl.Datetime("us"),
}


def _schema(table: TableSchema) -> dict[str, pl.DataType]:
    return {column.name: _DTYPES.get(column.type.kind, pl.String()) for column in table.fields}


def _typed(frame: pl.DataFrame, name: str, dtype: pl.DataType) -> pl.Series:
    if name not in frame:
        return pl.repeat(None, frame.height, dtype=dtype, eager=True).alias(name)
    values = frame[name]
    is_spelled = values.dtype == pl.String and dtype.is_temporal()
    return parsed(values, dtype) if is_spelled else values.cast(dtype)


def _rows(paths: list[Path], table: TableSchema) -> Iterator[tuple[Any, ...]]:
    for path in paths:
        file = pl.scan_parquet(path, glob=False)
        present = file.collect_schema()
        columns = (
            pl.nth(present.names().index(name)) if name in present else pl.lit(None).alias(name)
            for name in table.names
        )
        for frame in file.select(columns).collect_batches():
            yield from frame.iter_rows()


class ParquetStaging(FileStaging):
    suffix = ".parquet"

    def _stage(self, table: TableSchema, frame: pl.DataFrame, part: str) -> int:
        typed = pl.DataFrame([_typed(frame, *column) for column in _schema(table).items()])
        self._append(table.local_name, part, typed)
        for view in self.layout.views:
            if view.table == table.local_name:
                self._append(view.name, part, typed.select(map(_shown, view.columns)))
        return 0

    def _append(self, name: str, part: str, cells: pl.DataFrame) -> None:
        stem = f"{short_hash(name)}.{part}"
        number = len(list(self.folder.glob(f"{stem}.*.part")))
        with writing_frames(self.folder / f"{stem}.n{number:08}.part") as file:
            cells.write_parquet(file, compression="lz4", statistics=False)

    def read(self, connection: sa.Connection, table: TableSchema) -> Iterator[tuple[Any, ...]]:
        return _rows(self._parts(table.local_name), table)

    def _assemble(self, table: TableSchema, target: Path) -> None:
        parts, empty = self._parts(table.local_name), pl.LazyFrame(schema=_schema(table))
        growing = self.folder / "growing"
        growing.unlink(missing_ok=True)
        write_parquet(growing, pl.scan_parquet(parts, glob=False) if parts else empty)
        growing.rename(target)
        for path in parts:
            path.unlink()


def _shown(column: ViewColumn) -> pl.Expr:
    if column.labels is None:
        return pl.col(column.name)
    texts = [pl.lit(label.text) for label in column.labels]
    return label_of(column, texts, pl.lit(column.otherwise, pl.String))


class ParquetFolder(CsvFolder):
    title = "Parquet"
    capabilities = replace(CsvFolder.capabilities, storage=Storage(enforces_sizes=False))
    staging_class = f"{__name__}:ParquetStaging"
    suffix = ParquetStaging.suffix

    def column_names(self, connection: sa.Connection, table: str) -> list[str]:
        return pl.scan_parquet(self.path_of(table), glob=False).collect_schema().names()

    def read(self, connection: sa.Connection, table: TableSchema) -> Iterator[tuple[Any, ...]]:
        return _rows([self.path_of(table.local_name)], table)

    def scan(self, file: IO[bytes]) -> pl.LazyFrame:
        return pl.scan_parquet(file)

    def count(self, connection: sa.Connection, table: str | TableName) -> int:
        file = pl.scan_parquet(self.path_of(table), glob=False)
        return int(file.select(pl.len()).collect().item())
