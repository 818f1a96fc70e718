"""This format's catalog entry. Every command imports it, so the rest is imported on use."""

import re
from contextlib import suppress
from pathlib import Path

from airflow_redcap_etl.core.format import Format, imported_on_use
from airflow_redcap_etl.formats.epts.settings import EptsSettings

_RECOGNISED_WITHIN = 256 * 1024
_OWN_KEYS = rb"(?:processType|etlItemConfiguration|tablesConfigurations|srcConnInfo)[\"']?\s*:"


def _recognises(path: Path) -> bool:
    """Say whether the file sets a key of epts-etl's, be its syntax right or wrong."""
    with suppress(OSError):
        if path.suffix.lower() == ".json" and path.is_file():
            with path.open("rb") as file:
                return bool(re.search(_OWN_KEYS, file.read(_RECOGNISED_WITHIN).replace(b"\0", b"")))
    return False


EPTS = Format(
    name="epts",
    files="an epts-etl .json file that sets processType",
    settings=EptsSettings,
    recognises=_recognises,
    compile=imported_on_use(f"{__package__}.process:compile_process"),
    includes=imported_on_use(f"{__package__}.config.reader:included_files"),
)
