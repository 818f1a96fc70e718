"""One Airflow DAG per process found under the folder."""

from airflow_redcap_etl import load_dags

load_dags("../configs", globals())
