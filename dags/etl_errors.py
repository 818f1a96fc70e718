"""Shows broken configs as an Airflow import error, without disabling the DAGs in etl.py."""

from airflow_redcap_etl import report_broken_configs

report_broken_configs("../configs")
