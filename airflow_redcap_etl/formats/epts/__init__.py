"""epts-etl process files: database-to-database ETL and merges."""

from airflow_redcap_etl.formats.epts.classes import register

__all__ = ["register"]
