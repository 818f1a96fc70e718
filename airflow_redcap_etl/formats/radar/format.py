"""This format's line in the catalog."""

from airflow_redcap_etl.core.format import Format
from airflow_redcap_etl.formats.radar.job import recognises
from airflow_redcap_etl.formats.radar.process import compile_process
from airflow_redcap_etl.formats.radar.settings import RadarSettings

RADAR = Format(
    name="radar",
    files="a folder of RADAR-base ksql files",
    settings=RadarSettings,
    recognises=recognises,
    compile=compile_process,
)
