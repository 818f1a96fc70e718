"""Where messages come from: Kafka, or RADAR-base's exported files."""

from airflow_redcap_etl.core.connections import AIRFLOW_SCHEME
from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.core.run import Run
from airflow_redcap_etl.formats.radar.job import Job
from airflow_redcap_etl.formats.radar.sources.base import Source


def open_source(job: Job, run: Run) -> Source:
    if not job.source.startswith(("kafka://", "kafkas://", AIRFLOW_SCHEME)):
        from airflow_redcap_etl.formats.radar.sources.exports import Exports

        return Exports(job)
    try:
        from airflow_redcap_etl.formats.radar.sources.kafka import Kafka
    except ImportError:
        fix = "Install it with: pip install 'airflow-redcap-etl[kafka]'"
        raise EtlError("Reading Kafka needs the kafka extra.", fix) from None
    return Kafka(job, run)
