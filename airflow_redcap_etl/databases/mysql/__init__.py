"""MySQL and MariaDB, through PyMySQL, mysqlclient or the driver of Airflow's hook."""

from airflow_redcap_etl.databases.mysql.adapter import MySql

__all__ = ["MySql"]
