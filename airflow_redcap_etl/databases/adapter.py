"""What every database adapter offers. Each adapter opens with its facts."""

from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple
from zoneinfo import ZoneInfo

import sqlalchemy as sa

from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.databases.capabilities import Capabilities, Limits
from airflow_redcap_etl.databases.dialect import Dialect
from airflow_redcap_etl.databases.schema import Field, StandardType, TableName, TableSchema

if TYPE_CHECKING:
    import polars as pl

    from airflow_redcap_etl.databases.access import Access


class RowTooWideError(EtlError):
    """The server's own refusal, which does not say which table it means."""


class DependentObject(NamedTuple):
    """Something tied to a table, which would follow the old table or be lost in a swap."""

    table: str
    kind: str  # "view", "foreign key", "trigger", ...
    name: str
    holder: str | None = None  # the table it is defined on; None for what stands alone
    target: str | None = None  # the table that a foreign key points at
    column: str | None = None  # None if it may use any column
    cascades: bool = False  # a foreign key that changes its own rows when their parent goes

    def __str__(self) -> str:
        return f"{self.kind} '{self.name}' on '{self.holder or self.table}'"


class Adapter(Dialect):
    title: ClassVar[str]
    sql_dialect: ClassVar[str]  # sqlglot's name
    oldest_versions: ClassVar[Mapping[str, tuple[int, ...]]]  # that can be loaded, by product
    types: ClassVar[Mapping[str, str]] = {
        "int": "INT",
        "float": "FLOAT",
        "text": "TEXT",
        "char": "CHAR",
        "varchar": "VARCHAR",
        "date": "DATE",
        "datetime": "DATETIME",
    }
    access_class: ClassVar[str]  # named, not imported, as its module imports the adapter
    capabilities: ClassVar[Capabilities]
    key_nullability: ClassVar[str] = " NOT NULL"  # as REDCap-ETL declares a key, constraint or not
    staging_class: ClassVar[str] = f"{__package__}.staging:Staging"
    epoch_seconds: ClassVar[str]  # the server's clock, as SQL
    added_row_id: ClassVar[str] = ""  # a numbered key, where one can be added to a filled table
    drop_foreign_key: ClassVar[str] = "DROP CONSTRAINT"
    # Queries of the catalog. They take :schema and perhaps :names. A row begins with its table.
    dependents_query: ClassVar[str]  # gives the values of a DependentObject
    columns_and_indexes_query: ClassVar[str]  # gives the table, kind, name and column
    triggers_query: ClassVar[str]  # gives the table and a trigger's SQL

    @cached_property
    def access(self) -> "Access":
        access: Access = resolve_name(self.access_class)(self)
        return access

    @property
    def limits(self) -> Limits:
        """Return the limits of this very server, which may differ from the usual ones."""
        return self.capabilities.limits

    def require_supported_version(self, connection: sa.Connection) -> None:
        """Refuse a server that is too old to be loaded. A source may be older."""
        product, version = self._product(connection), connection.dialect.server_version_info
        if version and product and version < (oldest := self.oldest_versions[product]):
            found, needed = (".".join(map(str, each[:3])) for each in (version, oldest))
            raise EtlError(
                f"{self} is {product} {found}, and loading needs {needed} or later.",
                "Upgrade it, or load into another database.",
            )

    def _product(self, connection: sa.Connection) -> str | None:
        """Return the server's key in ``oldest_versions``, or None if it is always current."""
        return next(iter(self.oldest_versions))

    @contextmanager
    def scripting(self, connection: sa.Connection, schema: str, zone: ZoneInfo) -> Iterator[None]:
        """Have a session's SQL work in a schema (if not blank) and a zone, where it can."""
        yield

    @contextmanager
    def keeping_role(self, connection: sa.Connection) -> Iterator[None]:
        """Undo any change of role that a script makes."""
        yield

    # Columns

    def column_type(self, field: Field, *, dialect: str = "", is_key: bool = False) -> str:
        """Return how a column is declared here. ``dialect`` is that of its native type."""
        if field.type.standard:
            return self._standard_type(field.type.standard, field.type.size)
        if field.native and dialect == self.sql_dialect:
            return self.access.declared_type(field)
        return self.access.native_type(field.type, is_key)

    def _standard_type(self, name: StandardType, size: int | None) -> str:
        return f"{self.types[name]}({size})" if size else self.types[name]

    def column_definitions(self, table: TableSchema) -> list[str]:
        keyed = {name for key in (table.primary_key, *table.unique_keys) for name in key}
        lines = []
        for field in table.fields:
            name = self.quote(field.name)
            type_ = self.column_type(field, dialect=table.dialect, is_key=field.name in keyed)
            if field.is_auto and table.primary_key == (field.name,):
                lines.append(self.access.self_numbering(name, type_))
            else:
                lines.append(f"{name} {type_}{self._nullability(field, table)}")
        return lines

    def _nullability(self, field: Field, table: TableSchema) -> str:
        if not field.nullable:
            return " NOT NULL"
        if field.type.standard == "auto":
            return ""
        return self.key_nullability if field.name in table.primary_key else " NULL"

    # Tables

    def normalise(self, name: str) -> str:
        """Return a table's name as this database compares it."""
        return name

    @property
    def own_schema(self) -> str:
        """Return the schema that holds a table named without one. A connection must exist."""
        return self.address.schema or self.engine.dialect.default_schema_name or ""

    def relations(self, connection: sa.Connection, schema: str = "") -> dict[str, str]:
        """Return "table" or "view" for each normalised name in a schema."""
        found = self._relations(connection, schema)
        return {self.normalise(name): "view" if is_view else "table" for name, is_view in found}

    @abstractmethod
    def _relations(self, connection: sa.Connection, schema: str) -> Iterable[Sequence[Any]]:
        """Return the name of each table and view, and whether it is a view."""

    def has_table(self, connection: sa.Connection, name: str) -> bool:
        """Say whether SQL finds a table or view by this name alone."""
        return sa.inspect(connection).has_table(name)

    def schemas_elsewhere(
        self, connection: sa.Connection, names: Collection[str]
    ) -> dict[str, str]:
        """Return the schema of each name that is found outside the one where new tables go."""
        return {}

    def published(self, connection: sa.Connection, schema: str = "") -> dict[str, str]:
        """Return the relations that users read, which for a folder are its files."""
        return self.relations(connection, schema)

    def column_names(self, connection: sa.Connection, table: str) -> list[str]:
        """Return the names of a published table's columns."""
        return list(
            self.execute(connection, f"SELECT * FROM {self.quote(table)} WHERE 1 = 0").keys()
        )

    def create_table(
        self, connection: sa.Connection, table: TableSchema, constraints: Iterable[str] = ()
    ) -> None:
        """Create the table's columns, with their comments. Its keys are left to ``constraints``."""
        body = ", ".join([*self.column_definitions(table), *constraints])
        sql = f"CREATE TABLE {self.quote(table.name)} ({body}){self.table_options}"
        with self.naming_if_too_wide(table):
            self.execute(connection, sql)
        self._comment_new(connection, table.local_name, self._comments(table))

    def update_comments(self, connection: sa.Connection, table: TableSchema) -> None:
        """Update the comments that differ, on a table that stays."""
        if wanted := self._comments(table):
            now = {
                c["name"]: c.get("comment")
                for c in sa.inspect(connection).get_columns(table.local_name)
            }
            self._comment(
                connection, table.local_name, {n: t for n, t in wanted.items() if now[n] != t}
            )

    def _comments(self, table: TableSchema) -> dict[str, str]:
        """Return each column's comment, as far as it can be stored."""
        return {c.name: c.comment.replace("\0", "") for c in table.fields if c.comment}

    def _comment_new(self, connection: sa.Connection, table: str, texts: dict[str, str]) -> None:
        self._comment(connection, table, texts)

    def _comment(self, connection: sa.Connection, table: str, texts: dict[str, str]) -> None:
        """Set the columns' comments, where the database has them."""

    @contextmanager
    def naming_if_too_wide(self, table: TableSchema) -> Iterator[None]:
        """Translate the block's errors, and name this table if a row is too wide."""
        try:
            with self.translating_errors():
                yield
        except RowTooWideError:
            raise EtlError(
                f"Table '{table.local_name}' ({len(table.fields)} columns) is too wide for one row"
                f" of {self.title}.",
                "Start a new run, which measures the rows again. If this lasts, split the table.",
            ) from None

    def rename_table(self, connection: sa.Connection, old: str | TableName, new: str) -> None:
        self.execute(connection, f"ALTER TABLE {self.quote(old)} RENAME TO {self.quote(new)}")

    def replace_view(self, connection: sa.Connection, name: str, query: str) -> None:
        self.execute(connection, f"CREATE OR REPLACE VIEW {self.quote(name)} AS {query}")

    def index_link(self, connection: sa.Connection, table: TableSchema) -> None:
        """Make deleting this table's parent rows cheap, where a foreign key brings no index."""

    @contextmanager
    def recreating(
        self, connection: sa.Connection, names: Collection[str], schema: str = ""
    ) -> Iterator[None]:
        """Wrap the dropping and re-creating of relations: lock them, and keep their grants."""
        yield

    def dependent_objects(
        self, connection: sa.Connection, names: Collection[str], schema: str = ""
    ) -> list[DependentObject]:
        """Return the objects that depend on these existing tables and views."""
        rows = self._catalog_rows(connection, self.dependents_query, names, schema)
        return [DependentObject(*row) for row in rows]

    def columns_and_indexes(
        self, connection: sa.Connection, names: Collection[str], schema: str = ""
    ) -> list[DependentObject]:
        """Return these tables' columns, and their indexes but the primary key, once per column."""
        rows = self._catalog_rows(connection, self.columns_and_indexes_query, names, schema)
        return [DependentObject(t, kind, name, t, None, column) for t, kind, name, column in rows]

    def trigger_definitions(self, connection: sa.Connection, table: TableName) -> list[str]:
        """Return the SQL of each trigger on a table, as far as the login may see it."""
        rows = self._catalog_rows(connection, self.triggers_query, [table.name], table.schema)
        return [sql for _, sql in rows if sql]

    def _catalog_rows(
        self, connection: sa.Connection, sql: str, names: Collection[str], schema: str = ""
    ) -> list[tuple[Any, ...]]:
        """Ask the catalog, and return the rows whose first value is one of these tables."""
        wanted, query = set(map(self.normalise, names)), sa.text(sql)
        if ":names" in sql:
            query = query.bindparams(
                sa.bindparam("names", sorted({*names, *wanted}), expanding=True)
            )
        rows = connection.execute(query, {"schema": schema}) if names else ()
        return [tuple(row) for row in rows if self.normalise(row[0]) in wanted]

    @abstractmethod
    def missing_rights(self, connection: sa.Connection, names: Collection[str]) -> list[str]:
        """Return the rights that the user lacks for making tables here and replacing these."""

    # Rows

    def write(self, connection: sa.Connection, table: str, frame: "pl.DataFrame") -> None:
        """Append rows by the fastest exact route, within the connection's transaction."""
        self.access.write(connection, table, frame)

    def read(self, connection: sa.Connection, table: TableSchema) -> Iterator[tuple[Any, ...]]:
        """Stream a published table's rows."""
        columns = ", ".join(map(self._selected, table.fields))
        sql = f"SELECT {columns} FROM {self.quote(table.name)}"
        options = {"no_parameters": True, "stream_results": True}
        for rows in connection.exec_driver_sql(sql, execution_options=options).partitions(1000):
            yield from map(tuple, rows)

    def _selected(self, column: Field) -> str:
        return self.quote(column.name)

    def overwrite_deleted(self) -> bool:
        """Clear deleted rows out of the database's files, and say whether that can be done."""
        return False

    def count(self, connection: sa.Connection, table: str | TableName) -> int:
        sql = f"SELECT COUNT(*) FROM {self.quote(table)}"
        return int(self.execute(connection, sql).scalar_one())
