"""Finds configs, applies ``redcap-etl.yaml`` and picks the format."""

from airflow_redcap_etl.catalog.discovery import Catalog, discover, load_process

__all__ = ["Catalog", "discover", "load_process"]
