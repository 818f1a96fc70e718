"""SQLite's facts and DDL."""

import os
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import sqlalchemy as sa

from airflow_redcap_etl.databases.adapter import Adapter
from airflow_redcap_etl.databases.capabilities import Capabilities, Limits, Storage
from airflow_redcap_etl.databases.schema import TableName, TableSchema
from airflow_redcap_etl.databases.sqlite.connector import SqliteConnector

_DEPENDENTS = """
SELECT tbl_name, 'trigger', name, tbl_name, NULL FROM sqlite_master WHERE type = 'trigger'
UNION
SELECT k."table", 'foreign key', k."from", t.name, k."table"
  FROM sqlite_master t, pragma_foreign_key_list(t.name) k WHERE t.type = 'table'
"""
_TRIGGERS = "SELECT tbl_name, sql FROM sqlite_master WHERE type = 'trigger'"
_COLUMNS_AND_INDEXES = """
SELECT t.name, 'column', c.name, c.name FROM sqlite_master t, pragma_table_xinfo(t.name) c
 WHERE t.type = 'table' AND t.name COLLATE NOCASE IN :names
UNION ALL
SELECT i.tbl_name, 'index', i.name, c.name FROM sqlite_master i, pragma_index_info(i.name) c
 WHERE i.type = 'index' AND i.sql IS NOT NULL AND i.tbl_name COLLATE NOCASE IN :names
"""


class Sqlite(SqliteConnector, Adapter):
    title = "SQLite"
    sql_dialect = "sqlite"
    oldest_versions = {"SQLite": (3, 33)}  # noqa: RUF012
    types = {**Adapter.types, "auto": "INTEGER PRIMARY KEY"}  # noqa: RUF012
    access_class = f"{__package__}.access:SqliteAccess"
    capabilities = Capabilities(
        limits=Limits(columns=2000),
        storage=Storage(enforces_sizes=False),
        has_constraints=False,  # they cannot be added to a table, so REDCap-ETL's have none
        has_schemas=False,
        has_one_writer=True,
    )
    staging_class = f"{__package__}.staging:SqliteStaging"
    dependents_query = _DEPENDENTS
    columns_and_indexes_query = _COLUMNS_AND_INDEXES
    triggers_query = _TRIGGERS
    epoch_seconds = "(julianday('now') - 2440587.5) * 86400"

    def _text_literal(self, value: str) -> str:
        if "\0" in value:
            return f"CAST({self._binary_literal(value.encode())} AS TEXT)"
        return super()._text_literal(value)

    def normalise(self, name: str) -> str:
        return name.lower()

    def _relations(self, connection: sa.Connection, schema: str) -> Iterable[Sequence[Any]]:
        sql = (
            f"SELECT name, type = 'view' FROM {self.quote(TableName('sqlite_master', schema))}"
            " WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*'"
        )
        return self.execute(connection, sql).all()

    def _comments(self, table: TableSchema) -> dict[str, str]:
        return {}

    def drop_tables(self, connection: sa.Connection, names: Collection[str | TableName]) -> None:
        for name in names:
            super().drop_tables(connection, [name])

    def replace_view(self, connection: sa.Connection, name: str, query: str) -> None:
        self.execute(connection, f"DROP VIEW IF EXISTS {self.quote(name)}")
        self.execute(connection, f"CREATE VIEW {self.quote(name)} AS {query}")

    def overwrite_deleted(self) -> bool:
        with self.reading() as connection:
            self.execute(connection, "VACUUM")
            return not self.execute(connection, "PRAGMA wal_checkpoint(TRUNCATE)").one()[0]

    def missing_rights(self, connection: sa.Connection, names: Collection[str]) -> list[str]:
        folder = next(path for path in self.file.parents if path.exists())
        paths = (path for path in (self.file, folder) if path.exists())
        return [f"write access to {path}" for path in paths if not os.access(path, os.W_OK)]
