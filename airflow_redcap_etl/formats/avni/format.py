"""This format's line in the catalog. Every command imports it, so the rest loads on use."""

import os
from pathlib import Path

from airflow_redcap_etl.core.format import Format
from airflow_redcap_etl.core.process import Process
from airflow_redcap_etl.formats.avni.settings import AvniSettings

FILE_NAME = "post-etl-sync-processing-config.json"


def _compile(path: Path, process_id: str, settings: AvniSettings) -> Process:
    from airflow_redcap_etl.formats.avni.process import compile_process

    return compile_process(path / FILE_NAME, process_id, settings)


AVNI = Format(
    name="avni",
    files=f"a folder with Avni's {FILE_NAME}",
    settings=AvniSettings,
    recognises=lambda path: os.path.lexists(path / FILE_NAME),
    config_of=lambda path: path.parent if path.name == FILE_NAME else path,
    compile=_compile,
)
