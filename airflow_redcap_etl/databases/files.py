"""A folder of CSV files. The state tables are in a SQLite file beside them."""

import errno
import shutil
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import IO, Any

import polars as pl
import sqlalchemy as sa

from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.databases.adapter import DependentObject
from airflow_redcap_etl.databases.capabilities import Limits, Storage
from airflow_redcap_etl.databases.schema import DataType, Field, TableName, TableSchema
from airflow_redcap_etl.databases.sqlite import Sqlite
from airflow_redcap_etl.databases.staging import OWN_PREFIX, DiskFullError, Staging, short_hash
from airflow_redcap_etl.databases.views import LabelView, ViewColumn
from airflow_redcap_etl.files import csv_rows, writing
from airflow_redcap_etl.table_files import (
    append_csv,
    csv_cells,
    csv_header,
    guard_formulas,
    quoted,
    writing_frames,
)

STATE_FILE = f"{OWN_PREFIX}state.sqlite"
_TEXT = DataType("text")


def _read(path: Path) -> Iterator[list[str]]:
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        yield from csv_rows(file)


def label_of(column: ViewColumn, texts: Sequence[pl.Expr], otherwise: pl.Expr) -> pl.Expr:
    """Return each code's label. ``texts`` are the column's labels, as the file writes them."""
    shown = otherwise
    for label, text in zip(column.labels or (), texts, strict=True):
        matches = pl.col(column.name).cast(pl.String) == str(label.code)
        if label.only_where:
            matches &= pl.col(label.only_where[0]) == label.only_where[1]
        shown = pl.when(matches).then(text).otherwise(shown)
    return shown.alias(column.name)


class FileStaging(Staging):
    """A hidden folder with a part per table and batch. Files are then replaced one by one."""

    suffix = ".csv"
    switch_outlives_rollback = True

    @property
    def root(self) -> Path:
        return Path(self.db.address.database)

    @property
    def folder(self) -> Path:
        return self.root / self.name("parts")

    @property
    def ready(self) -> Path:
        """Return the folder of whole files, which exists only once all of them are whole."""
        return self.folder / "ready"

    @property
    def whole(self) -> Path:
        """Return the folder in which whole files are gathered."""
        return self.folder / "whole"

    def _require_folder(self) -> None:
        if not self.folder.exists():
            raise EtlError(
                f"This run's unpublished files in {self.db} are gone, as happens on a full disk.",
                "Start a new run.",
            )

    def create(self, connection: sa.Connection) -> None:
        self.folder.mkdir(0o700, exist_ok=True)

    def discard(self, connection: sa.Connection) -> None:
        if not self.has_switched(connection) or not any(self.ready.iterdir()):
            shutil.rmtree(self.folder, ignore_errors=True)

    def add_keys(self, connection: sa.Connection) -> None:
        """Do nothing, as files have no keys."""

    def begin_part(self, part: str) -> None:
        for path in self.folder.glob(f"*.{part}.*part"):
            path.unlink()

    def write(
        self,
        connection: sa.Connection,
        frames: Iterable[tuple[TableSchema, pl.DataFrame]],
        part: str,
    ) -> int:
        self._require_folder()
        return sum(self._stage(table, frame, part) for table, frame in frames if frame.height)

    def _stage(self, table: TableSchema, frame: pl.DataFrame, part: str) -> int:
        present = set(frame.columns)
        if absent := [name for name in table.names if name not in present]:
            frame = frame.with_columns(pl.lit(None, pl.String).alias(name) for name in absent)
        texts = [column.name for column in table.fields if column.type.kind == "text"]
        cells, guarded = csv_cells(frame[:, table.names], texts, self.layout.exact_files)
        self._append(table.local_name, part, cells)
        for view in self.layout.views:
            if view.table == table.local_name:
                self._append(view.name, part, self._view_cells(frame, cells, view, present))
        return guarded

    def _view_cells(
        self, frame: pl.DataFrame, cells: pl.DataFrame, view: LabelView, present: set[str]
    ) -> pl.DataFrame:
        labelled = [c for c in view.columns if c.labels is not None and c.name in present]
        shown = frame.with_columns(self._label(column) for column in labelled)
        cells = cells.with_columns(shown[column.name] for column in labelled)
        return cells.select(column.name for column in view.columns)

    def _label(self, column: ViewColumn) -> pl.Expr:
        texts = pl.Series([label.text for label in column.labels or ()], dtype=pl.String)
        texts = texts if self.layout.exact_files else guard_formulas(texts)[0]
        cells = [quoted(pl.lit(text)) for text in texts]
        return label_of(column, cells, pl.lit(column.otherwise or '""'))

    def _append(self, name: str, part: str, cells: pl.DataFrame) -> None:
        with writing_frames(self.folder / f"{short_hash(name)}.{part}.part") as file:
            append_csv(file, cells)  # any part may be the one that the whole file grows from

    def _parts(self, name: str) -> list[Path]:
        return sorted(self.folder.glob(f"{short_hash(name)}.*.part"))

    def read(self, connection: sa.Connection, table: TableSchema) -> Iterator[tuple[Any, ...]]:
        return (
            tuple(row)
            for path in self._parts(table.local_name)
            for row in islice(_read(path), 1, None)
        )

    def add(self, connection: sa.Connection, table: TableSchema, frame: pl.DataFrame) -> None:
        self._require_folder()
        for path in (
            *self._parts(table.local_name),
            self.whole / f"{table.local_name}{self.suffix}",
        ):
            path.unlink(missing_ok=True)
        self._stage(table, frame, "all")

    def switch(
        self, connection: sa.Connection, added: Sequence[TableSchema], old_views: Collection[str]
    ) -> None:
        files = {table.local_name: table for table in (*self.layout.tables, *added)}
        for view in self.layout.views:
            plain = {column.name: column for column in files[view.table].fields}
            shown = (
                Field(c.name, _TEXT) if c.labels is not None else plain[c.name]
                for c in view.columns
            )
            files[view.name] = TableSchema(TableName(view.name), tuple(shown))
        self._require_folder()
        self.whole.mkdir(0o700, exist_ok=True)
        for name, table in files.items():
            if not (target := self.whole / f"{name}{self.suffix}").exists():
                self._assemble(table, target)
        self.whole.rename(self.ready)
        for name in set(old_views) - set(files):
            (self.root / f"{name}{self.suffix}").unlink(missing_ok=True)

    def _assemble(self, table: TableSchema, target: Path) -> None:
        """Turn a table's parts into one file. They are used up, so that no second copy needs room.

        It can go on after an interruption, and the target exists only once it is whole.
        """
        if not self._parts(table.local_name):
            self._append(table.local_name, "all", pl.DataFrame(schema=table.names))
        first, *others = self._parts(table.local_name)
        for path in others:
            # A part's name says where it goes, in case some of it is there already.
            stem, _, offset = path.stem.partition("@")
            start = int(offset or first.stat().st_size)
            placed = path.rename(path.with_name(f"{stem}@{start}.part"))
            with placed.open("rb") as part, writing(first, "ab") as file:
                file.truncate(start)
                part.seek(len(csv_header(table.names)))
                shutil.copyfileobj(part, file)
            placed.unlink()
        first.rename(target)

    def has_switched(self, connection: sa.Connection) -> bool:
        return self.ready.exists()

    def complete(self, connection: sa.Connection) -> None:
        for path in self.ready.iterdir():
            self._replace(path, self.root / path.name)

    def _replace(self, new: Path, live: Path) -> None:
        if live.exists():  # whoever was let in stays let in, as with a table's grants
            shutil.copymode(live, new)
        new.replace(live)

    def expose(
        self, connection: sa.Connection, name: str, query: sa.Select[*tuple[Any, ...]]
    ) -> None:
        live = self.root / f"{name}{self.suffix}"
        rows = connection.execute(query).all()
        if not rows:
            live.unlink(missing_ok=True)
            return
        names = query.selected_columns.keys()
        described = TableSchema(TableName(name), tuple(Field(each, _TEXT) for each in names))
        frame = pl.DataFrame(rows, dict.fromkeys(names, pl.String), orient="row")
        self.add(connection, described, frame)
        whole = self.folder / live.name
        self._assemble(described, whole)
        self._replace(whole, live)

    def drop(self, connection: sa.Connection, oldest: int = 0) -> None:
        super().drop(connection, oldest)
        for path in self.root.iterdir():
            if self.is_spent(path.name, oldest):
                shutil.rmtree(path)

    def _names(self, connection: sa.Connection) -> Iterable[str]:
        return [*super()._names(connection), *(p.name for p in self.root.glob(f"{self.prefix}*"))]

    def free_disk(self) -> None:
        for path in list(self.root.glob(f"{self.prefix}*")):
            if not (path / self.ready.name).exists():
                with suppress(OSError):
                    # Renamed first, so that no worker can publish what is left of it.
                    shutil.rmtree(path.rename(path.with_suffix(".dropped")))


class CsvFolder(Sqlite):
    title = "CSV"
    capabilities = replace(
        Sqlite.capabilities,
        limits=Limits(),
        storage=Storage(is_text=True, enforces_sizes=False),
        has_sql=False,
    )
    staging_class = f"{__name__}:FileStaging"
    suffix = FileStaging.suffix

    @property
    def file(self) -> Path:
        return Path(self.address.database, STATE_FILE)

    def translate_error(self, error: Exception) -> EtlError:
        is_full = getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_FULL
        return self._disk_full() if is_full else super().translate_error(error)

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        try:
            with super().translating_errors():
                yield
        except OSError as error:
            raise (
                self._disk_full() if error.errno in (errno.ENOSPC, errno.EDQUOT) else error
            ) from None

    def _disk_full(self) -> DiskFullError:
        return DiskFullError(
            f"No space left on the disk of {self}.",
            "Make room for one load beside the files that are there, and start a new run.",
        )

    def path_of(self, table: str | TableName) -> Path:
        return self.file.with_name(f"{table}{self.suffix}")

    def published(self, connection: sa.Connection, schema: str = "") -> dict[str, str]:
        files = self.file.parent.glob(f"*{self.suffix}")
        return {self.normalise(path.stem): "file" for path in files}

    def dependent_objects(
        self, connection: sa.Connection, names: Collection[str], schema: str = ""
    ) -> list[DependentObject]:
        return []

    def column_names(self, connection: sa.Connection, table: str) -> list[str]:
        return next(_read(self.path_of(table)), [])

    def read(self, connection: sa.Connection, table: TableSchema) -> Iterator[tuple[Any, ...]]:
        rows = _read(self.path_of(table.local_name))
        header = next(rows, [])
        for row in rows:
            cells = dict(zip(header, row, strict=False))
            yield tuple(map(cells.get, table.names))

    def scan(self, file: IO[bytes]) -> pl.LazyFrame:
        """Return the rows of a published file that is open. Here all its cells are text."""
        return pl.scan_csv(file, infer_schema=False)

    def count(self, connection: sa.Connection, table: str | TableName) -> int:
        return max(0, sum(1 for _ in _read(self.path_of(table))) - 1)
