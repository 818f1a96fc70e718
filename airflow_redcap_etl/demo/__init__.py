"""A sample study, a small REDCap export server for it, and a DAG run that loads it."""

from airflow_redcap_etl.demo.tour import run_demo

__all__ = ["run_demo"]
