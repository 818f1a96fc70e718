"""The manifest, which says what an export holds and where it came from."""

from datetime import datetime
from typing import Annotated

from msgspec import Meta, Struct

# A manifest decides which files the next export removes, so its names must stay in its folder.
FileName = Annotated[str, Meta(pattern=r"^(?!\.\.?$)[^/\\\x00]+$")]


class FileEntry(Struct):
    bytes: int
    sha256: str


class TableEntry(Struct, kw_only=True, omit_defaults=True):
    name: str  # in the export
    loaded_as: str
    file: FileName | None = None  # or the folder of a Delta table
    rows: int | None = None
    content: str = ""  # a digest of the rows in any order, for telling whether they have changed
    version: int | None = None  # of a Delta table
    sheets: list[str] = []
    # The rest is by a column's name in the export.
    renamed: dict[str, str] = {}  # the name that it is loaded as
    codes: dict[str, dict[str, int]] = {}  # the number that stands for each text code
    notes: dict[str, list[str]] = {}  # other ways in which it was fitted to the format

    def note(self, column: str, text: str) -> None:
        if text not in (notes := self.notes.setdefault(column, [])):
            notes.append(text)


class Manifest(Struct, kw_only=True):
    """The content of manifest.json. Later releases read it, so a new field needs a default."""

    process: str
    format: str
    run_id: str
    loaded_at: datetime
    exported_at: datetime
    written_by: str
    deidentified: bool
    group: str | None
    labels: bool
    design: str  # a digest of the columns, their meanings and the options
    as_of: str | None = None  # the cut or time of a past load
    forgotten_records: int = 0  # removed from that cut since it was taken
    tables: list[TableEntry] = []
    files: dict[FileName, FileEntry] = {}

    @property
    def names(self) -> set[str]:
        """Return the files and folders that the export consists of, apart from this manifest."""
        return {*self.files, *(table.file for table in self.tables if table.file)}
