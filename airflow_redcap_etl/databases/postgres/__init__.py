"""PostgreSQL, through psycopg 3."""

from airflow_redcap_etl.databases.postgres.adapter import Postgres

__all__ = ["Postgres"]
