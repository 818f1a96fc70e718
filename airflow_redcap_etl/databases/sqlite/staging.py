"""Publishing where renaming a table takes as long as parsing the whole schema twice."""

from collections.abc import Sequence

import sqlalchemy as sa

from airflow_redcap_etl.databases.schema import TableSchema
from airflow_redcap_etl.databases.staging import Staging

CELLS_PER_SCHEMA_BYTE = 2  # that can be copied in less time than a rename takes


class SqliteStaging(Staging):
    """Where there are many tables, or wide ones, the smaller of them are copied instead."""

    def _put_in_place(self, connection: sa.Connection, added: Sequence[TableSchema]) -> None:
        db = self.db
        size = db.execute(connection, "SELECT SUM(LENGTH(sql)) FROM sqlite_master").scalar_one()
        most_cells = size * CELLS_PER_SCHEMA_BYTE
        for table in (*self.layout.tables, *added):
            staged = self.table(table.local_name)
            if not (table.fields and self._has_at_most(connection, table, most_cells)):
                db.rename_table(connection, staged, table.local_name)
                continue
            keys = [] if table in added else self.key_clauses(table, live=True)
            db.create_table(connection, table, keys)
            # In just this form, SQLite copies the rows without decoding them.
            sql = f"INSERT INTO {db.quote(table.name)} SELECT * FROM {db.quote(staged)}"
            db.execute(connection, sql)
            db.drop_tables(connection, [staged])

    def _has_at_most(self, connection: sa.Connection, table: TableSchema, cells: int) -> bool:
        staged, rows = self.db.quote(self.table(table.local_name)), cells // len(table.fields)
        return not self.db.execute(connection, f"SELECT 1 FROM {staged} LIMIT {rows}, 1").first()
