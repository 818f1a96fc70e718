"""MySQL's and MariaDB's facts and DDL."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import sqlalchemy as sa
from msgspec.structs import replace
from sqlalchemy.ext.compiler import compiles

from airflow_redcap_etl.databases.adapter import Adapter
from airflow_redcap_etl.databases.capabilities import Capabilities, Limits, RowLimit, Storage
from airflow_redcap_etl.databases.column_types import Bytes, ExactText, LongText, Moment, Packed
from airflow_redcap_etl.databases.mysql.connector import (
    DENIED,
    MySqlConnector,
    as_text,
    number_and_text,
)
from airflow_redcap_etl.databases.schema import Field, StandardType, TableName, TableSchema
from airflow_redcap_etl.databases.staging import OWN_PREFIX

DEFINITION_BYTES = 60_000  # MariaDB's limit is 65,535
MAX_COMMENT = 1024
DEFINITION = (65_535 - 290, 18)  # what is left of it for columns, and each one's own share
FIXED_BYTES = {"int": 4, "date": 3, "float": 8, "datetime": 5}
# The server counts each varchar in full, and a TEXT as its pointer.
SERVER_ROW = RowLimit(max_bytes=65_535, fixed_bytes=FIXED_BYTES, text_bytes=10, inline_bytes=64_000)
# InnoDB's rows are under 8,126 bytes, half of a 16 KB page, and 18 of them are its own.
INNODB_ROW = RowLimit(
    max_bytes=8125 - 18,
    fixed_bytes=FIXED_BYTES,
    text_bytes=41,
    moved_bytes=22,
    inline_bytes=255,
    keyless_bytes=6,
)
# In the compact row format, the only one that MySQL 5.6 offers by default, 768 bytes of a long
# text stay in its row, and a key's column may have 767.
COMPACT_TEXT_BYTES = 768 + 22
COMPACT_KEY_CHARACTERS = 767 // 4
SCHEMA = "COALESCE(NULLIF(:schema, ''), DATABASE())"
_DEPENDENTS = f"""
SELECT event_object_table, 'trigger', trigger_name, event_object_table, NULL, NULL, 0
  FROM information_schema.triggers WHERE event_object_schema = {SCHEMA}
UNION
SELECT table_name, 'foreign key', constraint_name, table_name, referenced_table_name, NULL, 0
  FROM information_schema.referential_constraints WHERE constraint_schema = {SCHEMA}
UNION
SELECT referenced_table_name, 'foreign key', constraint_name,
       IF(constraint_schema = {SCHEMA}, table_name, CONCAT(constraint_schema, '.', table_name)),
       referenced_table_name, NULL, delete_rule NOT IN ('RESTRICT', 'NO ACTION')
  FROM information_schema.referential_constraints WHERE unique_constraint_schema = {SCHEMA}
"""
_TRIGGERS = f"""
SELECT event_object_table, action_statement
  FROM information_schema.triggers WHERE event_object_schema = {SCHEMA}
"""
# my_row_id is the key that a server may add by itself.
_COLUMNS_AND_INDEXES = f"""
SELECT table_name, 'column', column_name, column_name FROM information_schema.columns
 WHERE table_schema = {SCHEMA} AND table_name IN :names AND column_name <> 'my_row_id'
UNION ALL
SELECT table_name, 'index', index_name, column_name FROM information_schema.statistics
 WHERE table_schema = {SCHEMA} AND table_name IN :names AND index_name <> 'PRIMARY'
"""
# Older servers lack some of these.
_INNODB = """
SHOW VARIABLES
WHERE Variable_name IN ('innodb_strict_mode', 'innodb_page_size', 'innodb_default_row_format')
"""
NEEDS_SUPER = 1419  # a server with a binary log says this before it checks the right to a trigger
# The server checks a right before it looks for the table, so these can only fail.
_RIGHT_PROBES = {
    "SELECT": "SELECT 1 FROM {0}",
    "INSERT": "INSERT INTO {0} VALUES (1)",
    "UPDATE": "UPDATE {0} SET a = 1",
    "DELETE": "DELETE FROM {0}",
    "CREATE": "CREATE TABLE {0}_copy LIKE {0}",
    "ALTER": "ALTER TABLE {0} ADD a INT",
    "DROP": "TRUNCATE TABLE {0}",
    # Without it, users' triggers cannot be seen, and would be lost with a replaced table.
    "TRIGGER": "CREATE TRIGGER {0} BEFORE INSERT ON {0} FOR EACH ROW DO 0",
}


@compiles(ExactText, "mysql")
def _exact_text(type_: ExactText, compiler: Any, **kw: Any) -> str:
    return f"VARCHAR({type_.length}) CHARACTER SET utf8mb4 COLLATE utf8mb4_bin"


@compiles(LongText, "mysql")
def _long_text(type_: LongText, compiler: Any, **kw: Any) -> str:
    return "LONGTEXT CHARACTER SET utf8mb4"


@compiles(Bytes, "mysql")
@compiles(Packed, "mysql")
def _packed(type_: Bytes | Packed, compiler: Any, **kw: Any) -> str:
    return "LONGBLOB"


@compiles(Moment, "mysql")
def _moment(type_: Moment, compiler: Any, **kw: Any) -> str:
    return "DATETIME(6)"


@compiles(sa.PrimaryKeyConstraint, "mysql")
def _primary_key(key: sa.PrimaryKeyConstraint, compiler: Any, **kw: Any) -> str:
    """Spell a primary key. With compact rows, it can hold only the beginning of a long text."""
    sql: str = compiler.visit_primary_key_constraint(key, **kw)
    long = [c for c in key if (getattr(c.type, "length", 0) or 0) > COMPACT_KEY_CHARACTERS]
    db = getattr(compiler.dialect, "etl_adapter", None)  # Airflow's own engine has none
    if not (long and db and db.server.has_compact_rows):
        return sql
    quote, prefix = compiler.preparer.format_column, f"({COMPACT_KEY_CHARACTERS})"
    parts = (quote(column) + (prefix if column in set(long) else "") for column in key)
    return f"PRIMARY KEY ({', '.join(parts)})"


def _is_mariadb(dialect: sa.Dialect) -> bool:
    return bool(vars(dialect).get("is_mariadb"))


class Server(NamedTuple):
    max_packet: int
    ignores_case: bool
    character_set: str
    is_strict: bool
    page_bytes: int
    has_compact_rows: bool


class MySql(MySqlConnector, Adapter):
    title = "MySQL"
    sql_dialect = "mysql"
    oldest_versions = {"MySQL": (5, 6, 5), "MariaDB": (10, 1)}  # noqa: RUF012
    types = {  # noqa: RUF012
        **Adapter.types,
        "auto": "INT AUTO_INCREMENT PRIMARY KEY",
        "float": "DOUBLE",
    }
    access_class = f"{__package__}.access:MySqlAccess"
    capabilities = Capabilities(
        limits=Limits(name_bytes=64, columns=1017),  # InnoDB's
        storage=Storage(max_text_bytes=65535),
        has_transactional_ddl=False,
        has_user_variables=True,
        deletes_with_joins=True,
    )
    staging_class = f"{__package__}.staging:MySqlStaging"
    epoch_seconds = "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) / 1e6"
    dependents_query = _DEPENDENTS
    columns_and_indexes_query = _COLUMNS_AND_INDEXES
    triggers_query = _TRIGGERS
    added_row_id = "BIGINT NOT NULL AUTO_INCREMENT PRIMARY KEY"
    key_nullability = ""
    drop_foreign_key = "DROP FOREIGN KEY"

    @cached_property
    def server(self) -> Server:
        with self.reading() as connection:
            return self._ask_server(connection)

    def _ask_server(self, connection: sa.Connection) -> Server:
        sql = "SELECT @@max_allowed_packet, @@lower_case_table_names, @@character_set_database"
        packet, ignores_case, character_set = self.execute(connection, sql).one()
        innodb = {name: value.lower() for name, value in self.execute(connection, _INNODB)}
        return Server(
            packet,
            ignores_case,
            character_set,
            is_strict=innodb.get("innodb_strict_mode") == "on",
            page_bytes=int(innodb.get("innodb_page_size", 16_384)),
            has_compact_rows=innodb.get("innodb_default_row_format") != "dynamic",
        )

    def require_supported_version(self, connection: sa.Connection) -> None:
        super().require_supported_version(connection)
        if "server" not in vars(self):  # later, within a transaction, it needs a second connection
            self.server = self._ask_server(connection)

    def _with_listeners(self, engine: sa.Engine) -> sa.Engine:
        vars(engine.dialect)["etl_adapter"] = self  # for the DDL that depends on the server
        return super()._with_listeners(engine)

    def _product(self, connection: sa.Connection) -> str:
        return "MariaDB" if _is_mariadb(connection.dialect) else "MySQL"

    @cached_property
    def limits(self) -> Limits:
        server = self.server
        growth = (min(server.page_bytes, 32_768) - 16_384) // 2  # no page holds rows of over 16 KB
        row = replace(INNODB_ROW, max_bytes=INNODB_ROW.max_bytes + growth)
        # When it creates a table, MariaDB assumes that every long text is moved out of its row.
        declared = replace(row, text_bytes=21) if _is_mariadb(self.engine.dialect) else row
        if server.has_compact_rows:
            sizes = {"text_bytes": COMPACT_TEXT_BYTES, "moved_bytes": COMPACT_TEXT_BYTES}
            row = declared = replace(row, **sizes)
        return replace(
            super().limits,
            definition=DEFINITION,
            declared_rows=(SERVER_ROW, declared) if server.is_strict else (SERVER_ROW,),
            stored_row=row,
        )

    @property
    def table_options(self) -> str:  # type: ignore[override]
        keeps_collation = self.server.character_set == "utf8mb4"
        return " ENGINE=InnoDB" + ("" if keeps_collation else " CHARACTER SET utf8mb4")

    @contextmanager
    def scripting(self, connection: sa.Connection, schema: str, zone: ZoneInfo) -> Iterator[None]:
        # Names of zones work only on a server whose zone tables have been loaded.
        name, offset = self.literal(zone.key), f"'{datetime.now(zone).isoformat()[-6:]}'"
        is_known = f"CONVERT_TZ('2000-01-01', '+00:00', {name}) IS NOT NULL"
        self.execute(connection, f"SET time_zone = IF({is_known}, {name}, {offset})")
        own = self.execute(connection, "SELECT DATABASE()").scalar_one()
        self.execute(connection, f"USE {self.quote(schema or own)}")
        yield
        self.execute(connection, f"USE {self.quote(own)}")

    @contextmanager
    def keeping_role(self, connection: sa.Connection) -> Iterator[None]:
        # MySQL 5.7 has no roles.
        sql = "SELECT /*!80000 CURRENT_ROLE(), */ /*M!100005 CURRENT_ROLE(), */ NULL"
        role = self.execute(connection, sql).scalar()
        yield
        if self.execute(connection, sql).scalar() != role:
            is_spelled = role in (None, "NONE") or "`" in role  # MariaDB gives a bare name
            self.execute(
                connection, f"SET ROLE {role or 'NONE' if is_spelled else self.quote(str(role))}"
            )

    def _selected(self, column: Field) -> str:
        # The server prints only six digits of a FLOAT, which is what REDCap-ETL declares.
        return self.quote(column.name) + (" + 0e0" if column.type.kind == "float" else "")

    def _quote(self, name: str) -> str:
        return "`" + name.replace("`", "``") + "`"

    def _text_literal(self, value: str) -> str:
        # What a backslash means depends on the session's mode.
        if "\\" in value or "\0" in value:
            return f" _utf8mb4 {self._binary_literal(value.encode())}"
        return super()._text_literal(value)

    def exact_text(self, expression: str) -> str:
        return f"CONVERT({expression} USING utf8mb4) COLLATE utf8mb4_bin"

    def _standard_type(self, name: StandardType, size: int | None) -> str:
        # Types count 4 bytes a character towards limits of 255 and 65,535 bytes.
        too_long = (size or 0) > (255 if name == "char" else 16000)
        return "TEXT" if too_long else super()._standard_type(name, size)

    def _relations(self, connection: sa.Connection, schema: str) -> list[tuple[str, bool]]:
        if not schema and self.awaits_creation(connection):
            return []
        place = self.quote(schema or connection.dialect.default_schema_name or "")
        rows = self.execute(connection, f"SHOW FULL TABLES FROM {place}")
        return [(name, "VIEW" in kind) for name, kind in map(as_text, rows)]

    def normalise(self, name: str) -> str:
        return name.lower() if self.server.ignores_case else name

    def _comments(self, table: TableSchema) -> dict[str, str]:
        """Return comments that hold no emoji and fit the room left in the table's definition."""
        texts = super()._comments(table)
        room = DEFINITION_BYTES - sum(len(name.encode()) + 18 for name in table.names)
        most = min(max(room, 0) // max(len(texts), 1), MAX_COMMENT)
        plain = {n: re.sub("[^\0-\uffff]", "\ufffd", t).encode()[:most] for n, t in texts.items()}
        return {name: text.decode(errors="ignore") for name, text in plain.items() if text}

    def _comment_clause(self, text: str) -> str:
        return " COMMENT '" + text.replace("\\", "\\\\").replace("'", "''") + "'"

    def column_definitions(self, table: TableSchema) -> list[str]:
        texts, lines = self._comments(table), super().column_definitions(table)
        pairs = zip(table.names, lines, strict=True)
        return [line + self._comment_clause(texts[n]) if n in texts else line for n, line in pairs]

    def _comment_new(self, connection: sa.Connection, table: str, texts: dict[str, str]) -> None:
        """Do nothing, as comments are part of the table's definition here."""

    def _comment(self, connection: sa.Connection, table: str, texts: dict[str, str]) -> None:
        changes = [
            f"MODIFY {self.quote(field.name)} {self.access.declared_type(field)}"
            + ("" if field.nullable else " NOT NULL")
            + ("" if field.default is None else f" DEFAULT {field.default}")
            + self._comment_clause(texts[field.name])
            for field in (self.access.fields(connection, TableName(table)) if texts else ())
            if field.name in texts
        ]
        if changes:
            with self.lock_timeout(connection):
                self.execute(connection, f"ALTER TABLE {self.quote(table)} {', '.join(changes)}")

    def drop_tables(self, connection: sa.Connection, names: Collection[str | TableName]) -> None:
        self.execute(connection, "SET foreign_key_checks = 0")
        try:
            super().drop_tables(connection, names)
        finally:
            if not connection.invalidated:
                self.execute(connection, "SET foreign_key_checks = 1")

    def missing_rights(self, connection: sa.Connection, names: Collection[str]) -> list[str]:
        missing = []
        for right, probe in () if self.awaits_creation(connection) else _RIGHT_PROBES.items():
            try:
                self.execute(connection, probe.format(f"{OWN_PREFIX}no_such_table"))
            except sa.exc.DBAPIError as error:
                if error.connection_invalidated:
                    raise
                number = number_and_text(error.orig)[0]
                if number in DENIED or (number == NEEDS_SUPER and not self._has(connection, right)):
                    missing.append(f"{right} on the database")
        return missing

    def _has(self, connection: sa.Connection, right: str) -> bool:
        """Say whether a grant to the login or its active roles gives a right on this database."""
        grant = re.compile(
            rf"GRANT .*\b(?:{right}|ALL PRIVILEGES)\b.* ON [`\"]?(.+?)[`\"]?\.\* TO "
        )
        lines = self.execute(connection, "SHOW GRANTS").scalars().all()
        covers = sa.text("SELECT DATABASE() LIKE :name")  # a grant's name may have wildcards
        names = (found[1] for found in map(grant.match, lines) if found)
        return any(name == "*" or connection.scalar(covers, {"name": name}) for name in names)
