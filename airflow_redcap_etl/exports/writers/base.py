"""What the writers of all formats have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar

import polars as pl

from airflow_redcap_etl.engine.dataset import Column, Table
from airflow_redcap_etl.exports.manifest import Manifest, TableEntry
from airflow_redcap_etl.exports.names import FILE_NAMING, Naming
from airflow_redcap_etl.exports.selection import choices_of
from airflow_redcap_etl.exports.target import Target

DOUBLE_DIGITS = 15  # all that a floating-point number is sure to keep


class Writer(ABC):
    """Writes tables into an empty local folder. Call ``finish``, and then ``close``.

    With ``shared_file`` they all go into that one file, where the format allows it.
    """

    suffix: ClassVar[str]
    is_columnar: ClassVar[bool] = False  # so that it takes large frames as they are
    table_naming: ClassVar[Naming] = FILE_NAMING
    column_naming: ClassVar[Naming] = Naming()

    def __init__(
        self, folder: Path, shared_file: str = "", title: str = "export", is_exact: bool = False
    ) -> None:
        self.folder, self.shared_file = folder, shared_file
        self.title, self.is_exact = title, is_exact

    @classmethod
    def column_names(cls, table: Table) -> dict[str, str]:
        """Return the name that each column gets in this format."""
        return cls.column_naming.fit(table.names)

    def file_of(self, table: Table) -> str:
        return self.shared_file or table.name + self.suffix

    @abstractmethod
    def write(self, table: Table, frames: Iterable[pl.DataFrame], entry: TableEntry) -> None:
        """Write all the frames, and note in the entry how they were fitted to the format."""

    def finish(self) -> None:  # noqa: B027
        """Complete the shared file, once all its tables are written."""

    def close(self) -> None:  # noqa: B027
        """Let go of the files, whether or not they are complete."""

    @contextmanager
    def committing(self, target: Target, manifest: Manifest, erase_history: bool) -> Iterator[None]:
        """Wrap the publishing of the files, for a format that has commits of its own."""
        yield

    @classmethod
    def holds(cls, target: Target, manifest: Manifest) -> bool:
        """Say whether the target is still as this manifest describes it."""
        return all(target.folder.holds(name, entry) for name, entry in manifest.files.items())

    @classmethod
    def is_edited(cls, target: Target, manifest: Manifest) -> bool:
        """Say whether replacing the last export could destroy somebody's own work."""
        return False


def description(column: Column) -> str:
    """Return a column's label and choices, for a format that has one comment for a column."""
    label, choices = column.meaning.label, choices_of(column)
    codes = " | ".join(f"{code}, {text}" for code, text in choices.items())
    return f"{label} [{codes}]".lstrip() if codes else label


def without_bytes(frame: pl.DataFrame, entry: TableEntry) -> pl.DataFrame:
    """Spell binary columns as hexadecimal text, for a format that cannot hold bytes."""
    blobs = [values for values in frame if values.dtype == pl.Binary]
    for values in blobs:
        entry.note(values.name, "Bytes are written as hexadecimal text.")
    return frame.with_columns(values.bin.encode("hex") for values in blobs)


def fits_double(numbers: pl.Series) -> pl.Series:
    """Say for each integer or decimal whether a floating-point number keeps all its digits."""
    digits = numbers.cast(pl.String).str.replace_all(r"[-.]", "").str.strip_chars("0")
    return digits.str.len_bytes() <= DOUBLE_DIGITS
