"""This format's line in the catalog. Every command imports it, so the rest loads on use."""

from pathlib import Path

from airflow_redcap_etl.core.format import Format
from airflow_redcap_etl.core.process import Process
from airflow_redcap_etl.formats.radar.folders import recognises
from airflow_redcap_etl.formats.radar.settings import RadarSettings


def _compile(path: Path, process_id: str, settings: RadarSettings) -> Process:
    from airflow_redcap_etl.formats.radar.process import compile_process

    return compile_process(path, process_id, settings)


RADAR = Format(
    name="radar",
    files="a folder of RADAR-base ksql files",
    settings=RadarSettings,
    recognises=recognises,
    compile=_compile,
)
