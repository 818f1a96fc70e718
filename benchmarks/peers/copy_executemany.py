"""Copies obs with a streaming cursor and executemany, on each database's fastest common driver."""

import os
import sqlite3
from datetime import datetime
from decimal import Decimal
from importlib.util import find_spec

import sqlalchemy as sa

BATCH_ROWS = 10_000


def engine(name: str) -> sa.Engine:
    url = os.environ[name]
    if url.startswith("mysql") and find_spec("MySQLdb"):
        url = url.replace("+pymysql", "+mysqldb") + "?charset=utf8mb4"
    return sa.create_engine(url)


sqlite3.register_adapter(Decimal, str)
sqlite3.register_adapter(datetime, str)
with engine("SOURCE_URL").connect() as source, engine("TARGET_URL").begin() as target:
    result = source.execution_options(stream_results=True).exec_driver_sql("SELECT * FROM obs")
    marks = ", ".join(["?" if target.dialect.name == "sqlite" else "%s"] * len(result.keys()))
    cursor = target.connection.cursor()
    for rows in result.partitions(BATCH_ROWS):
        cursor.executemany(f"INSERT INTO obs VALUES ({marks})", [tuple(row) for row in rows])
