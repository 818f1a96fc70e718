"""SQL Server's facts and DDL."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Any

import sqlalchemy as sa
from msgspec.structs import replace
from sqlalchemy.ext.compiler import compiles

from airflow_redcap_etl.databases.adapter import Adapter
from airflow_redcap_etl.databases.capabilities import Capabilities, Limits, RowLimit, Storage
from airflow_redcap_etl.databases.column_types import Bytes, ExactText, LongText, Moment, Packed
from airflow_redcap_etl.databases.schema import StandardType, TableName, TableSchema
from airflow_redcap_etl.databases.sqlserver.connector import SqlServerConnector
from airflow_redcap_etl.databases.sqlserver.views import refreshing
from airflow_redcap_etl.databases.staging import OWN_PREFIX, short_hash

EXACT = "COLLATE Latin1_General_100_BIN2"
MAX_NVARCHAR = 4000
FIRST_AZURE_EDITION = 5
ROW = RowLimit(
    max_bytes=8060 - 22,  # the header, the counts of columns, and a row version
    fixed_bytes={"int": 4, "date": 3, "float": 8, "datetime": 8},
    text_bytes=26,
    moved_bytes=26,
    is_utf16=True,
    reserves_fixed=True,
)

_IN_SCHEMA = "t.schema_id = SCHEMA_ID(COALESCE(NULLIF(:schema, ''), SCHEMA_NAME()))"
_RELATIONS = f"""
SELECT t.name, CASE t.type WHEN 'V' THEN 1 ELSE 0 END
  FROM sys.objects t WHERE t.type IN ('U', 'V') AND {_IN_SCHEMA}
"""
# A view that is not schema-bound finds its table by name, and needs only a refresh.
_DEPENDENTS = f"""
SELECT t.name, 'trigger', g.name, t.name, NULL, NULL, 0
  FROM sys.objects t JOIN sys.triggers g ON g.parent_id = t.object_id WHERE {_IN_SCHEMA}
UNION
SELECT t.name, 'foreign key', k.name,
       CASE WHEN h.schema_id = t.schema_id THEN h.name
            ELSE SCHEMA_NAME(h.schema_id) + '.' + h.name END, p.name, NULL,
       CASE k.delete_referential_action WHEN 0 THEN 0 ELSE 1 END
  FROM sys.tables t JOIN sys.foreign_keys k
    ON t.object_id IN (k.parent_object_id, k.referenced_object_id)
  JOIN sys.tables h ON h.object_id = k.parent_object_id
  JOIN sys.tables p ON p.object_id = k.referenced_object_id WHERE {_IN_SCHEMA}
UNION
SELECT t.name, CASE o.type WHEN 'V' THEN 'view' WHEN 'SP' THEN 'policy' ELSE 'routine' END,
       o.name, NULL, NULL, NULL, 0
  FROM sys.objects t JOIN sys.sql_expression_dependencies d ON d.referenced_id = t.object_id
  JOIN sys.objects o ON o.object_id = d.referencing_id AND o.parent_object_id = 0
 WHERE {_IN_SCHEMA} AND d.is_schema_bound_reference = 1 AND o.object_id <> t.object_id
"""
_TRIGGERS = f"""
SELECT t.name, OBJECT_DEFINITION(g.object_id)
  FROM sys.objects t JOIN sys.triggers g ON g.parent_id = t.object_id WHERE {_IN_SCHEMA}
"""
_COLUMNS_AND_INDEXES = f"""
SELECT t.name, 'column', c.name, c.name
  FROM sys.tables t JOIN sys.columns c ON c.object_id = t.object_id
 WHERE {_IN_SCHEMA} AND t.name IN :names
UNION ALL
SELECT t.name, 'index', i.name, COL_NAME(t.object_id, c.column_id)
  FROM sys.tables t JOIN sys.indexes i ON i.object_id = t.object_id AND i.is_primary_key = 0
  JOIN sys.index_columns c ON c.object_id = t.object_id AND c.index_id = i.index_id
 WHERE {_IN_SCHEMA} AND t.name IN :names AND i.name IS NOT NULL
"""
_GRANTS = f"""
SELECT t.name, COALESCE(COL_NAME(t.object_id, g.minor_id), ''), g.permission_name, g.state,
       USER_NAME(g.grantee_principal_id)
  FROM sys.objects t JOIN sys.database_permissions g ON g.class = 1 AND g.major_id = t.object_id
 WHERE {_IN_SCHEMA} ORDER BY g.minor_id
"""
_RIGHTS = """
SELECT 'CREATE TABLE' WHERE HAS_PERMS_BY_NAME(DB_NAME(), 'DATABASE', 'CREATE TABLE') = 0
UNION ALL
SELECT 'CREATE VIEW' WHERE HAS_PERMS_BY_NAME(DB_NAME(), 'DATABASE', 'CREATE VIEW') = 0
UNION ALL
SELECT 'CONTROL on the schema' WHERE HAS_PERMS_BY_NAME(SCHEMA_NAME(), 'SCHEMA', 'CONTROL') = 0
"""
_OWN_TYPES: dict[type[Any], str] = {
    LongText: "NVARCHAR(MAX)",
    Bytes: "VARBINARY(MAX)",
    Packed: "VARBINARY(MAX)",
    Moment: "DATETIME2(6)",
}
for _type, _spelling in _OWN_TYPES.items():
    compiles(_type, "mssql")(lambda *_, spelling=_spelling, **__: spelling)


@compiles(ExactText, "mssql")
def _exact_text(type_: ExactText, compiler: Any, **kw: Any) -> str:
    return f"NVARCHAR({type_.length}) {EXACT}"


class SqlServer(SqlServerConnector, Adapter):
    title = "SQL Server"
    sql_dialect = "tsql"
    oldest_versions = {"SQL Server": (13,)}  # noqa: RUF012 (13 is SQL Server 2016)
    types = {  # noqa: RUF012
        **Adapter.types,
        "auto": "INT IDENTITY(0,1) PRIMARY KEY",
        "text": "NVARCHAR(MAX)",
        "char": "NCHAR",
        "varchar": "NVARCHAR",
        "datetime": "DATETIME2",  # DATETIME begins in 1753
    }
    access_class = f"{__package__}.access:SqlServerAccess"
    capabilities = Capabilities(
        limits=Limits(
            name_bytes=128,
            columns=1024,
            declared_rows=(replace(ROW, text_bytes=0),),
            stored_row=ROW,
        ),
        storage=Storage(counts_utf16=True),
        has_limit_clause=False,
    )
    dependents_query = _DEPENDENTS
    columns_and_indexes_query = _COLUMNS_AND_INDEXES
    triggers_query = _TRIGGERS
    added_row_id = "BIGINT IDENTITY PRIMARY KEY"
    epoch_seconds = "CAST(DATEDIFF_BIG(MILLISECOND, '19700101', SYSUTCDATETIME()) / 1e3 AS FLOAT)"

    def _product(self, connection: sa.Connection) -> str | None:
        """Return None for Azure's editions, which are current but call themselves version 12."""
        sql = "SELECT CAST(SERVERPROPERTY('EngineEdition') AS INT)"
        is_twelve = (connection.dialect.server_version_info or ())[:1] == (12,)
        is_azure = is_twelve and self.execute(connection, sql).scalar_one() >= FIRST_AZURE_EDITION
        return None if is_azure else self.title

    def _quote(self, name: str) -> str:
        return "[" + name.replace("]", "]]") + "]"

    def _text_literal(self, value: str) -> str:
        # A backslash before a line break would join the lines, and a NUL would end the statement.
        text = "N" + super()._text_literal(value)
        parted = re.sub(r"\\(?=[\r\n])", r"\\' + N'", text).replace("\0", "' + NCHAR(0) + N'")
        return text if parted == text else f"(CAST(N'' AS NVARCHAR(MAX)) + {parted})"

    def _binary_literal(self, value: bytes) -> str:
        return f"0x{value.hex()}"

    def _datetime_literal(self, value: datetime) -> str:
        return f"CAST('{value.replace(tzinfo=None).isoformat()}' AS DATETIME2)"

    def exact_text(self, expression: str) -> str:
        return f"CAST({expression} AS NVARCHAR({MAX_NVARCHAR})) {EXACT}"

    def _standard_type(self, name: StandardType, size: int | None) -> str:
        too_long = (size or 0) > MAX_NVARCHAR
        return self.types["text"] if too_long else super()._standard_type(name, size)

    def normalise(self, name: str) -> str:
        return name.lower()

    def _relations(self, connection: sa.Connection, schema: str) -> Iterable[Sequence[Any]]:
        return connection.execute(sa.text(_RELATIONS), {"schema": schema}).all()

    def _comment(self, connection: sa.Connection, table: str, texts: dict[str, str]) -> None:
        if not texts:
            return
        sql = (
            "SELECT COL_NAME(major_id, minor_id) FROM sys.extended_properties"
            " WHERE class = 1 AND major_id = OBJECT_ID(:table) AND name = 'MS_Description'"
        )
        described = set(connection.scalars(sa.text(sql), {"table": self.quote(table)}))
        lines = ["DECLARE @schema SYSNAME = SCHEMA_NAME(), @text NVARCHAR(3000)"]
        for name, text in texts.items():
            lines.append(
                f"SET @text = {self.literal(text)};"
                f" EXEC sp_{'update' if name in described else 'add'}extendedproperty"
                f" 'MS_Description', @text, 'SCHEMA', @schema, 'TABLE', {self.literal(table)},"
                f" 'COLUMN', {self.literal(name)}"
            )
        self.execute(connection, "; ".join(lines))

    def drop_tables(self, connection: sa.Connection, names: Collection[str | TableName]) -> None:
        if len(names) > 1:  # a parent cannot go before its children, even in one statement
            ids = ", ".join(f"OBJECT_ID({self.literal(self.quote(name))})" for name in names)
            sql = (
                "SELECT OBJECT_SCHEMA_NAME(parent_object_id), OBJECT_NAME(parent_object_id), name"
                f" FROM sys.foreign_keys WHERE parent_object_id IN ({ids})"
            )
            for schema, table, key in self.execute(connection, sql).all():
                holder = self.quote(TableName(table, schema))
                self.execute(connection, f"ALTER TABLE {holder} DROP CONSTRAINT {self.quote(key)}")
        super().drop_tables(connection, names)

    def rename_table(self, connection: sa.Connection, old: str | TableName, new: str) -> None:
        names = f"{self.literal(self.quote(old))}, {self.literal(new)}"
        self.execute(connection, f"EXEC sp_rename {names}, 'OBJECT'")

    def replace_view(self, connection: sa.Connection, name: str, query: str) -> None:
        with self._keeping_grants(connection, [name], ""), refreshing(self, connection, [name]):
            self.execute(connection, f"DROP VIEW IF EXISTS {self.quote(name)}")
            self.execute(connection, f"CREATE VIEW {self.quote(name)} AS {query}")

    def index_link(self, connection: sa.Connection, table: TableSchema) -> None:
        name, on = f"{OWN_PREFIX}{short_hash(table.local_name)}_link", self.quote(table.local_name)
        self.execute(
            connection,
            f"IF INDEXPROPERTY(OBJECT_ID({self.literal(on)}), '{name}', 'IndexID') IS NULL"
            f" CREATE INDEX {name} ON {on} ({self.quote(table.link)})",
        )

    @contextmanager
    def recreating(
        self, connection: sa.Connection, names: Collection[str], schema: str = ""
    ) -> Iterator[None]:
        with (
            self.lock_timeout(connection),
            self._keeping_grants(connection, names, schema),
            refreshing(self, connection, [TableName(name, schema) for name in names]),
        ):
            yield

    @contextmanager
    def _keeping_grants(
        self, connection: sa.Connection, names: Collection[str], schema: str
    ) -> Iterator[None]:
        grants = self._catalog_rows(connection, _GRANTS, names, schema)
        yield
        for name, column, permission, state, user in grants:
            table = self.quote(TableName(name, schema))
            what = f"{permission} ON {table}" + (f" ({self.quote(column)})" if column else "")
            verb = {"D": "DENY", "R": "REVOKE"}.get(state, "GRANT")
            option = " WITH GRANT OPTION" if state == "W" else ""
            found = f"COL_LENGTH({self.literal(table)}, {self.literal(column)})"
            found = found if column else f"OBJECT_ID({self.literal(table)})"
            statement = f"{verb} {what} TO {self.quote(user)}{option}"
            self.execute(connection, f"IF {found} IS NOT NULL {statement}")

    def missing_rights(self, connection: sa.Connection, names: Collection[str]) -> list[str]:
        return list(self.execute(connection, _RIGHTS).scalars())
