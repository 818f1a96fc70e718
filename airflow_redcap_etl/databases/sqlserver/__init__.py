"""SQL Server 2016 and later, through pymssql."""

from airflow_redcap_etl.databases.sqlserver.adapter import SqlServer

__all__ = ["SqlServer"]
