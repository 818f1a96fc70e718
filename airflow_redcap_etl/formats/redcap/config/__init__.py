"""REDCap-ETL's task and workflow files, INI and JSON."""

from airflow_redcap_etl.formats.redcap.config.model import Autogen, TaskConfig, TextSource, Workflow

__all__ = ["Autogen", "TaskConfig", "TextSource", "Workflow"]
