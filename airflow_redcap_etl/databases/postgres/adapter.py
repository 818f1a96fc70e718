"""PostgreSQL's facts and DDL."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles

from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.databases.adapter import Adapter
from airflow_redcap_etl.databases.capabilities import Capabilities, Limits, RowLimit, Storage
from airflow_redcap_etl.databases.column_types import Bytes
from airflow_redcap_etl.databases.postgres.connector import PostgresConnector
from airflow_redcap_etl.databases.schema import StandardType, TableName, TableSchema
from airflow_redcap_etl.databases.staging import OWN_PREFIX, short_hash

_IN_SCHEMA = """t.relnamespace = (
    SELECT oid FROM pg_namespace WHERE nspname = coalesce(nullif(:schema, ''), current_schema()))"""
_NAMED = f"{_IN_SCHEMA} AND t.relname = ANY(:names)"
_DEPENDENTS = f"""
SELECT t.relname, 'view', v.relname::text, NULL, NULL, a.attname, false
  FROM pg_class t JOIN pg_depend d ON d.refobjid = t.oid AND d.classid = 'pg_rewrite'::regclass
  JOIN pg_rewrite r ON r.oid = d.objid JOIN pg_class v ON v.oid = r.ev_class AND v.oid <> t.oid
  LEFT JOIN pg_attribute a ON a.attrelid = t.oid AND a.attnum = d.refobjsubid
 WHERE {_NAMED}
UNION
SELECT t.relname, o.type,
       CASE WHEN o.type = 'publication relation' THEN n.object_args[1]
            WHEN o.type IN ('trigger', 'policy', 'rule') THEN n.object_names[3]
            ELSE coalesce(o.name, substring(o.identity FROM '^\\S+')) END,
       CASE WHEN d.deptype = 'a' THEN t.relname END, NULL, NULL, false
  FROM pg_class t JOIN pg_depend d ON d.refobjid IN (t.oid, t.reltype),
       pg_identify_object(d.classid, d.objid, 0) o,
       pg_identify_object_as_address(d.classid, d.objid, 0) n
 WHERE {_NAMED} AND CASE d.deptype
   WHEN 'a' THEN o.type IN ('trigger', 'policy', 'rule', 'publication relation')
   WHEN 'n' THEN o.type NOT IN ('rule', 'table constraint', 'default value', 'trigger')
    AND NOT EXISTS (SELECT FROM pg_policy p WHERE p.oid = d.objid AND p.polrelid = t.oid)
   ELSE false END
UNION
SELECT t.relname, 'foreign key', k.conname::text,
       CASE WHEN h.relnamespace = t.relnamespace THEN h.relname::text
            ELSE h.oid::regclass::text END, p.relname, a.attname,
       k.confdeltype NOT IN ('a', 'r')
  FROM pg_class t JOIN pg_constraint k ON k.contype = 'f' AND t.oid IN (k.conrelid, k.confrelid)
  JOIN pg_class h ON h.oid = k.conrelid JOIN pg_class p ON p.oid = k.confrelid
  JOIN pg_attribute a ON a.attrelid = t.oid
   AND a.attnum = ANY(CASE t.oid WHEN k.conrelid THEN k.conkey ELSE k.confkey END)
 WHERE {_NAMED}
UNION
SELECT t.relname, 'setting', 'row level security', t.relname, NULL, '', false
  FROM pg_class t WHERE {_NAMED} AND t.relrowsecurity
"""
_TRIGGERS = f"""
SELECT t.relname, pg_get_triggerdef(g.oid) || ' ' || f.prosrc
  FROM pg_class t JOIN pg_trigger g ON g.tgrelid = t.oid AND NOT g.tgisinternal
  JOIN pg_proc f ON f.oid = g.tgfoid WHERE {_NAMED}
"""
_COLUMNS_AND_INDEXES = f"""
SELECT t.relname, 'column', a.attname, a.attname
  FROM pg_class t JOIN pg_attribute a ON a.attrelid = t.oid AND a.attnum > 0 AND NOT a.attisdropped
 WHERE {_NAMED}
UNION ALL
SELECT t.relname, 'index', x.relname, a.attname
  FROM pg_class t JOIN pg_index i ON i.indrelid = t.oid AND NOT i.indisprimary
  JOIN pg_class x ON x.oid = i.indexrelid
  LEFT JOIN pg_attribute a ON a.attrelid = t.oid AND a.attnum = ANY(i.indkey)
 WHERE {_NAMED}
"""
# Without a schema, these are all that the search path shows.
_RELATIONS = """
SELECT t.relname, t.relkind = 'v' FROM pg_class t JOIN pg_namespace s ON s.oid = t.relnamespace
 WHERE t.relkind IN ('r', 'p', 'v') AND t.relpersistence <> 't' AND s.nspname <> 'pg_catalog'
   AND CASE WHEN :schema = '' THEN pg_table_is_visible(t.oid) ELSE s.nspname = :schema END
"""
_HAS_TABLE = "SELECT 1 FROM pg_class WHERE relname = ANY(:names) AND pg_table_is_visible(oid)"
_ELSEWHERE = """
SELECT t.relname, s.nspname FROM pg_class t JOIN pg_namespace s ON s.oid = t.relnamespace
 WHERE t.relname = ANY(:names) AND pg_table_is_visible(t.oid) AND s.nspname <> current_schema()
"""
_COLUMNS = f"""
SELECT t.relname, a.attname FROM pg_class t JOIN pg_attribute a ON a.attrelid = t.oid
 WHERE {_NAMED} AND t.relkind IN ('r', 'p', 'v')
"""
_GRANTS = f"""
SELECT name, col, g.privilege_type, g.is_grantable,
       CASE g.grantee WHEN 0 THEN 'PUBLIC' ELSE g.grantee::regrole::text END
  FROM (SELECT t.relname, '', coalesce(t.relacl, acldefault('r', t.relowner))
          FROM pg_class t WHERE {_NAMED}
        UNION ALL
        SELECT t.relname, a.attname, a.attacl
          FROM pg_class t JOIN pg_attribute a ON a.attrelid = t.oid AND NOT a.attisdropped
         WHERE {_NAMED}) lists (name, col, acl), aclexplode(acl) g
 WHERE g.grantee::regrole::text <> quote_ident(current_user)
"""


@compiles(sa.schema.CreateTable, "postgresql")
def _create_table(create: sa.schema.CreateTable, compiler: Any, **kw: Any) -> str:
    """Keep our compressed bytes in their rows, or the server would try to compress them again."""
    has_blobs = any(isinstance(column.type, Bytes) for column in create.element.columns)
    sql: str = compiler.visit_create_table(create, **kw)
    return f"{sql} WITH (toast_tuple_target = 8160)" if has_blobs else sql


class Postgres(PostgresConnector, Adapter):
    title = "PostgreSQL"
    sql_dialect = "postgres"
    oldest_versions = {"PostgreSQL": (12,)}  # noqa: RUF012
    types = {**Adapter.types, "auto": "SERIAL PRIMARY KEY", "datetime": "timestamptz"}  # noqa: RUF012
    access_class = f"{__package__}.access:PostgresAccess"
    capabilities = Capabilities(
        limits=Limits(
            name_bytes=63,
            columns=1600,
            reserved_columns=("tableoid", "xmin", "cmin", "xmax", "cmax", "ctid"),
            stored_row=RowLimit(
                max_bytes=8160 - 30,  # the header has 23 bytes, and is padded to a multiple of 8
                fixed_bytes={"int": 4, "date": 4, "float": 8, "datetime": 8},
                text_bytes=24,
                moved_bytes=24,  # 18 for a pointer, but a value that compresses to 24 stays
                is_aligned=True,
            ),
        ),
        storage=Storage(holds_nul=False),
        shared_schema="public",
    )
    dependents_query = _DEPENDENTS
    columns_and_indexes_query = _COLUMNS_AND_INDEXES
    triggers_query = _TRIGGERS
    added_row_id = "BIGINT GENERATED BY DEFAULT AS IDENTITY PRIMARY KEY"
    epoch_seconds = "CAST(EXTRACT(EPOCH FROM clock_timestamp()) AS FLOAT)"

    def _truth_literal(self, value: bool) -> str:
        return str(value).upper()

    def _text_literal(self, value: str) -> str:
        if "\0" in value:
            raise EtlError(f"{self.title} cannot hold text with a NUL character.")
        plain = super()._text_literal(value)
        return " E" + plain.replace("\\", "\\\\") if "\\" in value else plain

    def _binary_literal(self, value: bytes) -> str:
        return f"decode('{value.hex()}', 'hex')"

    def _datetime_literal(self, value: datetime) -> str:
        return f"'{value}'"

    @contextmanager
    def scripting(self, connection: sa.Connection, schema: str, zone: ZoneInfo) -> Iterator[None]:
        choose = sa.text("SELECT set_config(:name, :value, true)")
        path = self.execute(connection, "SHOW search_path").scalar()
        connection.execute(choose, {"name": "TimeZone", "value": zone.key})
        if schema:
            connection.execute(choose, {"name": "search_path", "value": self.quote(schema)})
        yield
        connection.execute(choose, {"name": "search_path", "value": path})

    @contextmanager
    def keeping_role(self, connection: sa.Connection) -> Iterator[None]:
        yield
        self.execute(connection, "RESET SESSION AUTHORIZATION; RESET ROLE")

    def moment(self, local: datetime) -> str:
        return local.isoformat(timespec="milliseconds")

    def _standard_type(self, name: StandardType, size: int | None) -> str:
        return super()._standard_type(name, None if name == "datetime" else size)

    def _relations(self, connection: sa.Connection, schema: str) -> list[tuple[Any, ...]]:
        return self._catalog_rows(connection, _RELATIONS, (), schema)

    def has_table(self, connection: sa.Connection, name: str) -> bool:
        # SQLAlchemy's reflection is slow to compile.
        return bool(self._catalog_rows(connection, _HAS_TABLE, [name]))

    def schemas_elsewhere(
        self, connection: sa.Connection, names: Collection[str]
    ) -> dict[str, str]:
        is_one_schema = self.address.schema or not names
        return {} if is_one_schema else dict(self._catalog_rows(connection, _ELSEWHERE, names))

    def _comment(self, connection: sa.Connection, table: str, texts: dict[str, str]) -> None:
        on = f"COMMENT ON COLUMN {self.quote(table)}"
        if lines := [f"{on}.{self.quote(n)} IS {self.literal(t)}" for n, t in texts.items()]:
            self.execute(connection, "; ".join(lines))

    def index_link(self, connection: sa.Connection, table: TableSchema) -> None:
        name = f"{OWN_PREFIX}{short_hash(table.local_name)}_link"
        on = f"{self.quote(table.local_name)} ({self.quote(table.link)})"
        self.execute(connection, f"CREATE INDEX IF NOT EXISTS {name} ON {on}")

    @contextmanager
    def recreating(
        self, connection: sa.Connection, names: Collection[str], schema: str = ""
    ) -> Iterator[None]:
        def ask(sql: str) -> set[tuple[Any, ...]]:
            return set(self._catalog_rows(connection, sql, names, schema))

        def on(name: str, column: str, privilege: str) -> str:
            what = f"{privilege} ({self.quote(column)})" if column else privilege
            return f"{what} ON {self.quote(TableName(name, schema))}"

        present = {name for name, _ in ask(_COLUMNS)}
        if old := [TableName(name, schema) for name in names if name in present]:
            # Every lock at once or none: taken one by one, they deadlock with readers.
            with self.lock_timeout(connection, "statement_timeout"):
                self.execute(connection, f"LOCK TABLE {self.quote_all(old)}")
        before = ask(_GRANTS)
        yield
        after = ask(_GRANTS)  # default privileges may have added some
        for name, column, privilege, _, role in after - before:
            if name in present:
                self.execute(connection, f"REVOKE {on(name, column, privilege)} FROM {role}")
        columns = ask(_COLUMNS)
        columns |= {(name, "") for name, _ in columns}
        for name, column, privilege, grantable, role in before - after:
            if (name, column) in columns:
                option = " WITH GRANT OPTION" if grantable else ""
                self.execute(connection, f"GRANT {on(name, column, privilege)} TO {role}{option}")

    def _catalog_rows(
        self, connection: sa.Connection, sql: str, names: Collection[str], schema: str = ""
    ) -> list[tuple[Any, ...]]:
        rows = connection.execute(sa.text(sql), {"names": list(names), "schema": schema})
        return [tuple(row) for row in rows]

    def missing_rights(self, connection: sa.Connection, names: Collection[str]) -> list[str]:
        sql = f"""
            SELECT CASE WHEN {self.address.creates_schema} AND current_schema() IS NULL
                   THEN 'CREATE on the database, to make the schema' ELSE 'CREATE on the schema' END
             WHERE NOT coalesce(
                   has_schema_privilege(current_schema(), 'CREATE'),
                   {self.address.creates_schema}
                   AND has_database_privilege(current_database(), 'CREATE'))
            UNION ALL
            SELECT 'ownership of ' || quote_literal(t.relname) FROM pg_class t
             WHERE {_NAMED} AND NOT pg_has_role(t.relowner, 'USAGE')"""
        return [right for (right,) in self._catalog_rows(connection, sql, names)]
