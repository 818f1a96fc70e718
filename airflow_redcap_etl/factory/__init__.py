"""Turns processes into DAGs and task groups."""

from airflow_redcap_etl.factory.folder import load_dags, report_broken_configs
from airflow_redcap_etl.factory.tasks import EtlTaskGroup

__all__ = ["EtlTaskGroup", "load_dags", "report_broken_configs"]
