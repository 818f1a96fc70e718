"""The folder or object store that holds the copies of a project's uploaded files."""

import hashlib
import re
import secrets
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO
from urllib.parse import quote

from airflow_redcap_etl.core.errors import EtlError, TransientError
from airflow_redcap_etl.core.option_names import as_either
from airflow_redcap_etl.core.urls import is_url, without_secrets
from airflow_redcap_etl.files import writing

OWNER_FILE = ".owner"
# A copy keeps only an ending that no web server or shell takes for a program.
_SAFE_ENDING = re.compile(
    r"(?ai)\.(pdf|txt|[ct]sv|json|rtf|(doc|xls|ppt)x?|od[ts]|png|jpe?g|gif|tiff?|bmp|heic|webp"
    r"|dcm|edf|mp[34]|m4a|wav|mov|zip|gz)\Z"
)
_RECORD_FOLDER = r"[0-9a-f]{32}"
_OUR_FILE = re.compile(rf"{_RECORD_FOLDER}/[0-9a-f]{{64}}(\.[a-z0-9]+)?")


def label_of(location: str) -> str:
    """Return a store's location as it may be shown or stored."""
    return without_secrets(location) if is_url(location) else location


class FileStore:
    """A process's own folder under ``location``, with a folder per record and a file per content.

    Both are named by digests, so no text from REDCap becomes a path, and a new version of a file
    never overwrites one that the published table still lists. Paths are relative to ``location``.
    """

    def __init__(self, location: str, process: str) -> None:
        import fsspec  # type: ignore[import-untyped]  # few loads copy files

        self.label = label_of(location)
        self._own = re.sub(r"^\.", "%2E", quote(process, safe=""))
        # A path would lose all that follows a "::" if fsspec took it for a URL.
        self._files, root = fsspec.filesystem("file"), location
        if is_url(location):
            try:
                self._files, root = fsspec.url_to_fs(location, use_listings_cache=False)
            except (ImportError, ValueError):
                raise EtlError(
                    f"Nothing here can write to {self.label}.",
                    "Install its fsspec driver: s3fs for s3://, gcsfs for gs:// or adlfs for az://.",
                ) from None
        self._root = root.rstrip("/")
        self._folder = f"{self._root}/{self._own}"
        self._marker = f"{self._folder}/{OWNER_FILE}"
        self._is_local = "file" in self._files.protocol

    def owner(self) -> str | None:
        """Return who has claimed the folder, if it is there."""
        files, marker = self._files, self._marker
        with self._translating_errors():
            return files.cat_file(marker).decode() if files.exists(marker) else None

    def claim(self, owner: str, *, adopt: bool) -> None:
        """Make the folder, and refuse one whose files another database's table lists."""
        if (found := self.owner()) == owner:
            return
        if found and not adopt:
            raise EtlError(
                f"The files in {self.label}/{self._own} belong to another database's load.",
                "Give this one another folder in 'files' or, to take these files over, run once"
                f" with {as_either('adopt')}.",
            )
        with self._translating_errors():
            self._make_folders(self._root, self._folder)
            with self._creating(self._marker) as file:
                file.write(owner.encode())

    @contextmanager
    def scratch_file(self) -> Iterator[IO[bytes]]:
        """Open a private file without a name, which a kill cannot leave behind."""
        with (
            self._translating_errors(),
            tempfile.TemporaryFile(dir=self._folder if self._is_local else None) as file,
        ):
            yield file

    def put(self, record: str, content: IO[bytes], sha256: str, size: int, name: str) -> str:
        """Store a record's file, whole or not at all, and return its path."""
        ending = found[0].lower() if (found := _SAFE_ENDING.search(name)) else ""
        path = f"{self._record_path(record)}/{sha256}{ending}"
        if not self.has(path, size):
            with self._translating_errors():
                self._make_folders(f"{self._root}/{self._record_path(record)}")
                content.seek(0)
                with self._creating(f"{self._root}/{path}") as file:
                    shutil.copyfileobj(content, file)
        return path

    def has(self, path: str, size: int) -> bool:
        with self._translating_errors(), suppress(FileNotFoundError):
            return bool(self._files.size(f"{self._root}/{path}") == size)
        return False

    def remove_record(self, record: str) -> int:
        """Delete all of a record's files, and return how many there were. It is safe to repeat."""
        with self._translating_errors():
            return self._remove_under(f"{self._root}/{self._record_path(record)}", ())

    def remove_unlisted(self, listed: Collection[str]) -> int:
        """Delete the copies that are not at these paths, and whatever a killed run left."""
        with self._translating_errors():
            return self._remove_under(self._folder, listed)

    def _remove_under(self, folder: str, kept: Collection[str]) -> int:
        """Leave alone whatever is not named as our files are."""
        names = (path.removeprefix(f"{self._folder}/") for path in self._files.find(folder))
        unwanted = [n for n in names if _OUR_FILE.fullmatch(n) and f"{self._own}/{n}" not in kept]
        for name in unwanted:
            self._files.rm_file(f"{self._folder}/{name}")
        for record in {name.partition("/")[0] for name in unwanted} if self._is_local else ():
            with suppress(OSError):  # it still holds files
                Path(self._folder, record).rmdir()
        return len(unwanted)

    def _record_path(self, record: str) -> str:
        return f"{self._own}/{hashlib.sha256(record.encode()).hexdigest()[:32]}"

    def _make_folders(self, *folders: str) -> None:
        for folder in folders:
            if self._is_local:
                Path(folder).mkdir(0o700, parents=True, exist_ok=True)
            elif self._files.root_marker:  # an object store has none, and would make a bucket
                self._files.makedirs(folder, exist_ok=True)

    @contextmanager
    def _creating(self, path: str) -> Iterator[IO[bytes]]:
        part = f"{path.rpartition('/')[0]}/{secrets.token_hex(32)}.part"
        with writing(Path(part), "wb") if self._is_local else self._files.open(part, "wb") as file:
            yield file
        if self._is_local:
            Path(part).replace(path)
        else:
            self._files.mv(part, path)

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        """Replace a driver's own words, which may quote a signed URL."""
        try:
            yield
        except EtlError:
            raise
        except Exception as error:
            reason = getattr(error, "strerror", None) if self._is_local else None
            is_lasting = self._is_local or isinstance(error, PermissionError | FileNotFoundError)
            raise (EtlError if is_lasting else TransientError)(
                f"Files cannot be kept in {self.label}: {reason or type(error).__name__}.",
                "Check the setting 'files', the rights there and the free space.",
            ) from None
