"""This format's catalog entry. Every command imports it, so the rest is imported on use."""

import os

from airflow_redcap_etl.core.format import Format, imported_on_use
from airflow_redcap_etl.formats.avni.settings import AvniSettings

FILE_NAME = "post-etl-sync-processing-config.json"


AVNI = Format(
    name="avni",
    files=f"a folder with Avni's {FILE_NAME}",
    settings=AvniSettings,
    recognises=lambda path: os.path.lexists(path / FILE_NAME),
    config_of=lambda path: path.parent if path.name == FILE_NAME else path,
    compile=imported_on_use(f"{__package__}.process:compile_process"),
)
