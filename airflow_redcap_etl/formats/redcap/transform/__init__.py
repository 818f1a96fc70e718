"""From REDCap's JSON exports to the rows of a task's tables."""

from airflow_redcap_etl.formats.redcap.transform.decoder import Decoder, Page
from airflow_redcap_etl.formats.redcap.transform.frames import Transformed, transform

__all__ = ["Decoder", "Page", "Transformed", "transform"]
