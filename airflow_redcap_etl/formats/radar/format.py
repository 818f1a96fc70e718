"""This format's catalog entry. Every command imports it, so the rest is imported on use."""

import re
from contextlib import suppress
from pathlib import Path

from airflow_redcap_etl.core.format import Format, imported_on_use
from airflow_redcap_etl.formats.radar.settings import RadarSettings

_SNIFFED_FILES, _SNIFFED_BYTES = 20, 16 * 1024  # other formats have folders of hundreds
_KSQL = re.compile(rb"(?im)^(?:\xef\xbb\xbf)?[ \t]*CREATE\s+(OR\s+REPLACE\s+)?(SOURCE\s+)?STREAM\s")


def ksql_files(folder: Path) -> list[Path]:
    with suppress(OSError):
        found = (path for path in folder.iterdir() if path.suffix.lower() in (".sql", ".ksql"))
        return sorted(path for path in found if not path.name.startswith(".") and path.is_file())
    return []


def _recognises(path: Path) -> bool:
    for file in ksql_files(path)[:_SNIFFED_FILES]:
        with suppress(OSError), file.open("rb") as start:
            # Without NULs, so that a folder saved as UTF-16 is told so, and not passed over.
            if _KSQL.search(start.read(_SNIFFED_BYTES).replace(b"\0", b"").lstrip(b"\xff\xfe")):
                return True
    return False


RADAR = Format(
    name="radar",
    files="a folder of RADAR-base ksql files",
    settings=RadarSettings,
    recognises=_recognises,
    compile=imported_on_use(f"{__package__}.process:compile_process"),
)
