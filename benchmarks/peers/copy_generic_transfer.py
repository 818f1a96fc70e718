"""Copies obs with Airflow's GenericTransfer, tuned to use executemany."""

import os

os.environ["AIRFLOW_CONN_SOURCE"] = (
    os.environ["SOURCE_URL"].replace("+pymysql", "") + "?charset=utf8mb4"
)
os.environ["AIRFLOW_CONN_TARGET"] = os.environ["TARGET_URL"].replace("ql+psycopg", "")

from airflow.providers.common.sql.operators.generic_transfer import GenericTransfer

GenericTransfer(
    task_id="obs",
    sql="SELECT * FROM obs",
    destination_table="obs",
    source_conn_id="source",
    destination_conn_id="target",
    insert_args={"executemany": True, "commit_every": 10_000},
).execute({})
