"""The files that radar-output-restructure writes, in a folder or an object store."""

import codecs
import gzip
import io
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import IO

import fsspec  # type: ignore[import-untyped]

from airflow_redcap_etl.core.errors import EtlError, TransientError
from airflow_redcap_etl.formats.radar.job import RadarJob
from airflow_redcap_etl.formats.radar.ksql.script import Stream
from airflow_redcap_etl.formats.radar.sources.base import (
    BACKFILL_SLACK,
    PIECE_BYTES,
    Part,
    Piece,
    Reject,
    Source,
)
from airflow_redcap_etl.formats.radar.sources.flat_csv import UnreadableError, csv_records
from airflow_redcap_etl.formats.radar.sources.json_lines import JsonLines

BATCH_BYTES = 256 << 20  # as stored
_BLOCK_BYTES = 1 << 16
_DATA_FILE = re.compile(r"(?i)(?!schema-|\.|.*\.corrupted).*\.(json|csv)(\.gz|\.zip)?")
_HOUR = re.compile(r"[0-9]{8}_[0-9]{2}")
_VERSION_KEYS = ("ETag", "etag", "mtime", "LastModified", "last_modified", "updated", "created")
_FLAGS = {"true": True, "false": False}
_DAMAGE = (gzip.BadGzipFile, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)


class Exports(Source):
    unit = "files"

    def __init__(self, job: RadarJob) -> None:
        self._label, self._settings = job.source_label, job.settings
        options = {k: _FLAGS.get(v.lower(), v) for k, v in job.settings.source_options.items()}
        try:
            self._files, root = fsspec.url_to_fs(job.source, **options)
        except (ImportError, ValueError):
            fix = "Install its fsspec driver: s3fs for s3://, gcsfs for gs:// or adlfs for az://."
            raise EtlError(f"Nothing here can read {self._label}.", fix) from None
        self._json = cache(lambda *streams: JsonLines(streams))
        self._root: str = root.rstrip("/")

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        """Replace a file system's error message, which would name a file and so a subject."""
        try:
            yield
        except (EtlError, UnreadableError):
            raise
        except PermissionError:
            raise EtlError(f"Access to {self._label} is denied.", "Check the rights.") from None
        except Exception as error:
            cause = f"{self._label} could not be read ({type(error).__name__})."
            raise TransientError(cause, "Check that it can be reached.") from None

    def identity(self) -> object:
        options = self._settings.source_options
        return self._label, [options.get(name) for name in ("endpoint_url", "account_name")]

    def parts(self, topics: Collection[str]) -> list[Part]:
        by_folder = {re.sub(r"[^A-Za-z0-9_-]", "", topic): topic for topic in topics}
        found = []
        with self._translating_errors():
            self._files.invalidate_cache()
            if not self._files.isdir(self._root):
                raise EtlError(f"There is no folder {self._label}.", "Correct 'source'.")
            listing = self._files.find(self._root, detail=True, on_error="raise")
        for path, details in listing.items():
            name = path.removeprefix(self._root).lstrip("/")
            if topic := _topic_of(name, by_folder):
                stamp = next((details[key] for key in _VERSION_KEYS if key in details), "")
                found.append(Part(topic, name, f"{details['size']} {stamp}", details["size"]))
        # By the hour, so that each load looks up a narrow span of the table.
        return sorted(found, key=lambda part: (part.topic, part.name.rpartition("/")[2], part.name))

    def unread(self, part: Part, position: str | None) -> Part | None:
        return None if position == part.end else part

    def during(self, part: Part, start: datetime | None, end: datetime | None) -> Part | None:
        with suppress(ValueError, OverflowError):
            if named := _HOUR.match(part.name.rpartition("/")[2]):
                hour = datetime.strptime(named[0], "%Y%m%d_%H").replace(tzinfo=UTC)
                is_early = start and hour + timedelta(hours=1) + BACKFILL_SLACK <= start
                return None if is_early or (end and hour - BACKFILL_SLACK >= end) else part
        return part

    def batches(self, parts: Sequence[Part]) -> list[list[Part]]:
        groups: list[list[Part]] = [[]]
        size = 0
        for part in parts:
            if len(groups[-1]) >= self._settings.files_per_batch or size >= BATCH_BYTES:
                groups.append([])
                size = 0
            groups[-1].append(part)
            size += part.size
        return groups

    def backlog(self, parts: Sequence[Part]) -> int:
        return len({part.name for part in parts})

    def read(self, part: Part, streams: Sequence[Stream]) -> Iterator[Piece]:
        piece = Piece(part, range(2**62))
        is_csv = re.search(r"(?i)\.csv(\.\w+)?$", part.name)
        try:
            with self._content(part.name) as file:
                records = (
                    csv_records(file, streams) if is_csv else self._json(*streams).records(file)
                )
                for record, weight in records:
                    if piece.is_full:
                        piece.covers = range(piece.covers.start, record.number)
                        yield piece
                        piece = Piece(part, range(record.number, 2**62))
                    piece.weight += weight
                    (piece.rejects if isinstance(record, Reject) else piece.messages).append(record)  # type: ignore[arg-type]
            piece.position = part.end
        except UnreadableError as error:  # it keeps no position, so every run tries it again
            piece.rejects.append(Reject(piece.covers.start, "file", str(error), ""))
        yield piece

    @contextmanager
    def _content(self, name: str) -> Iterator[IO[bytes]]:
        """Open a file's text once all of it has proved readable. A large one is read twice."""
        megabytes, kept, size = self._settings.max_file_megabytes, io.BytesIO(), 0
        with self._decompressed(name) as file:
            while block := file.read(_BLOCK_BYTES):
                if (size := size + len(block)) > megabytes << 20:
                    raise UnreadableError(f"larger than max_file_megabytes ({megabytes})")
                if size <= PIECE_BYTES:
                    kept.write(block)
        kept.seek(0)
        start = kept.read(len(codecs.BOM_UTF8))
        if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise UnreadableError("saved as UTF-16, not UTF-8")
        kept.seek(0)
        with nullcontext(kept) if size <= PIECE_BYTES else self._decompressed(name) as file:
            file.read(len(start) if start == codecs.BOM_UTF8 else 0)
            yield file

    @contextmanager
    def _decompressed(self, name: str) -> Iterator[IO[bytes]]:
        with self._translating_errors(), ExitStack() as stack:
            try:
                file = stack.enter_context(self._files.open(f"{self._root}/{name}"))
            except FileNotFoundError:  # removed since it was listed
                yield io.BytesIO()
                return
            try:
                if name.lower().endswith(".zip"):
                    archive = zipfile.ZipFile(file)
                    if len(members := archive.infolist()) != 1:
                        raise UnreadableError("the archive does not hold exactly one file")
                    file = archive.open(members[0])
                elif name.lower().endswith(".gz"):
                    file = gzip.GzipFile(fileobj=file)
                yield io.BufferedReader(file, _BLOCK_BYTES)  # not every driver is quick with lines
            except _DAMAGE:
                raise UnreadableError("the compressed file is damaged or cut short") from None


def _topic_of(name: str, by_folder: dict[str, str]) -> str | None:
    """Return the topic in ``project/user/topic/[name/]file``, or in a longer or shorter path."""
    *folders, file = name.split("/")
    if not _DATA_FILE.fullmatch(file) or folders[:1] == ["offsets"]:
        return None
    if any(folder.startswith((".", "+tmp")) for folder in folders):
        return None
    return next((by_folder[each] for each in folders[2:3] + folders if each in by_folder), None)
