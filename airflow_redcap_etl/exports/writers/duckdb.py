"""One DuckDB database with all the tables, and the labels as comments."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import duckdb
import polars as pl

from airflow_redcap_etl.core.errors import EtlError, TransientError
from airflow_redcap_etl.core.groups import in_groups
from airflow_redcap_etl.engine.dataset import Table
from airflow_redcap_etl.exports.manifest import Manifest, TableEntry
from airflow_redcap_etl.exports.names import Naming
from airflow_redcap_etl.exports.target import Target
from airflow_redcap_etl.exports.writers.base import Writer, description

# DuckDB fills whatever memory it may use, and needs up to two blocks for each column.
MEMORY_BYTES, COLUMN_BYTES = 128 << 20, 512 << 10
# Each ALTER or COMMENT keeps a copy of the table's definition in memory until it is committed.
CHANGES_PER_COMMIT = 100
_SETTINGS: dict[str, Any] = {
    "threads": 1,  # each more would hold a row group of its own
    "autoinstall_known_extensions": False,
    "storage_compatibility_version": "v1.3.0",  # the oldest that compresses text quickly
    "checkpoint_threshold": "1KB",  # so that rows are not written to the log first
    "max_vacuum_tasks": 0,  # merging row groups would need all their rows in memory
}


class _Stream:
    """Offers a frame by Arrow's C interface alone. For a frame itself, DuckDB wants PyArrow."""

    def __init__(self, frame: pl.DataFrame) -> None:
        self._frame = frame

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self._frame.__arrow_c_stream__(requested_schema)


class DuckdbWriter(Writer):
    suffix = ".duckdb"
    is_columnar = True
    table_naming = Naming(reserved=("codebook",))

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.shared_file = self.shared_file or self.title + self.suffix

    @cached_property
    def _database(self) -> duckdb.DuckDBPyConnection:
        return duckdb.connect(self.folder / self.shared_file, config=_SETTINGS)

    def write(self, table: Table, frames: Iterable[pl.DataFrame], entry: TableEntry) -> None:
        with _reporting_disk():
            database = self._database
            limit = MEMORY_BYTES + COLUMN_BYTES * len(table.columns)
            database.execute(f"SET memory_limit = '{limit}B'")
            database.begin()
            self._create(table)
            for frame in frames:
                database.from_arrow(_Stream(frame)).insert_into(_quoted(table.name))
                database.commit()  # or wide rows and long notes would exceed the memory limit
                database.begin()
            database.commit()

    def _create(self, table: Table) -> None:
        """Create the table without rows, as in DuckDB 1.4 an ALTER can lose uncommitted ones."""
        database, name = self._database, _quoted(table.name)
        database.from_arrow(_Stream(table.schema.to_frame())).create(name)
        changes = [
            f"ALTER TABLE {name} ALTER {_quoted(column.name)} TYPE TIME;"
            for column in table.columns
            if column.dtype == pl.Time
        ]
        changes += (
            f"COMMENT ON COLUMN {name}.{_quoted(column.name)} IS {_text(text)};"
            for column in table.columns
            if (text := description(column))
        )
        for number, group in enumerate(in_groups(changes, CHANGES_PER_COMMIT)):
            if number:  # the last group is committed with the first rows, which saves a checkpoint
                database.commit()
                database.begin()
            database.execute("".join(group))

    def finish(self) -> None:
        with _reporting_disk():
            self._database.checkpoint()  # closing does this too, but hides a failure

    def close(self) -> None:
        if "_database" in vars(self):
            self._database.close()

    @contextmanager
    def committing(self, target: Target, manifest: Manifest, erase_history: bool) -> Iterator[None]:
        yield
        target.folder.remove(f"{self.shared_file}.wal")  # it holds rows of the replaced database

    @classmethod
    def is_edited(cls, target: Target, manifest: Manifest) -> bool:
        """Say whether the database is changed or has a write-ahead log, as people add tables."""
        folder = target.folder
        return any(
            folder.exists(f"{name}.wal") or (folder.exists(name) and not folder.holds(name, entry))
            for name, entry in manifest.files.items()
            if name.endswith(cls.suffix)
        )


@contextmanager
def _reporting_disk() -> Iterator[None]:
    try:
        yield
    except duckdb.OutOfMemoryException:
        cause = "A table has rows that are too large for the memory that DuckDB may use."
        raise EtlError(cause, "Export it as Parquet, which DuckDB reads too.") from None
    except (duckdb.IOException, duckdb.TransactionException, duckdb.FatalException):
        raise TransientError("DuckDB could not write its file.", "Is the disk full?") from None


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _text(text: str) -> str:
    return "'" + text.replace("'", "''").replace("\0", "") + "'"
