"""Copies obs in dlt's fastest exact set-up: ConnectorX to Parquet, then ADBC."""

import os

import dlt
from dlt.sources.sql_database import sql_table

source, target = os.environ["SOURCE_URL"], os.environ["TARGET_URL"].replace("+psycopg", "")
table = sql_table(
    source,
    "obs",
    backend="connectorx",
    backend_kwargs={"conn": source.replace("+pymysql", ""), "return_type": "arrow_stream"},
    chunk_size=100_000,
)
pipeline = dlt.pipeline("obs", destination=dlt.destinations.postgres(target), dataset_name="dlt")
pipeline.run(table, write_disposition="replace", loader_file_format="parquet")
