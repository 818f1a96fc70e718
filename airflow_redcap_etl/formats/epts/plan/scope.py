"""Reads the source and the destination, and says what a config's names and SQL mean in them."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import polars as pl
import sqlalchemy as sa

from airflow_redcap_etl.core.errors import ConfigError, EtlError, suggestion
from airflow_redcap_etl.databases.adapter import Adapter
from airflow_redcap_etl.databases.reflection import describe
from airflow_redcap_etl.databases.rows import fetch, stream
from airflow_redcap_etl.databases.schema import Field, TableName, TableSchema
from airflow_redcap_etl.formats.epts.config import model
from airflow_redcap_etl.formats.epts.job import PARAMETER, EptsJob, substitute, unresolved
from airflow_redcap_etl.formats.epts.plan import sql as user_sql


class Reader:
    """A database to read from. Each query sees all that was committed before it."""

    def __init__(self, db: Adapter) -> None:
        self.db = db
        self._tables: dict[TableName, TableSchema] = {}
        self._idle: list[tuple[sa.Connection, ExitStack]] = []

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[1].close()

    @contextmanager
    def _connection(self) -> Iterator[sa.Connection]:
        try:
            connection, closing = self._idle.pop()
        except IndexError:
            closing = ExitStack()
            connection = closing.enter_context(self.db.session())
        with closing, self.db.translating_errors():
            yield connection
            connection.rollback()
            self._idle.append((connection, closing.pop_all()))

    def fetch(self, sql: str) -> pl.DataFrame:
        with self._connection() as connection:
            return fetch(self.db, connection, sql)

    def fields_of(self, sql: str) -> list[Field]:
        with self._connection() as connection, stream(self.db, connection, sql) as rows:
            list(rows)
            return [replace(f, name=name) for f, name in zip(rows.fields, rows.names, strict=True)]

    def describe(self, name: TableName) -> TableSchema | None:
        if name not in self._tables:
            with self._connection() as connection:
                if (table := describe(self.db, connection, name)) is None:
                    return None
            self._tables[name] = table
        return self._tables[name]

    def forget_tables(self) -> None:
        """Forget the tables' schemas, which users' SQL may have changed."""
        self._tables.clear()

    @cached_property
    def identity(self) -> tuple[Any, ...]:
        """Return the database's server, then its schema. A file has no server."""
        return self.db.identity()

    def missing(self, node: model.Node, name: TableName) -> ConfigError:
        with self.db.reading() as connection:
            fix = suggestion(name.name, self.db.relations(connection))
        cause = f"{self.db} has no table '{name}'."
        return node.error("tableName", cause, fix or "Create it, or correct the name.")


@contextmanager
def at(node: model.Node, key: str) -> Iterator[None]:
    """Add the file, line and key to an error that the block raises."""
    try:
        yield
    except EtlError as error:
        raise node.error(key, str(error)) if type(error) is EtlError else error from None


def column(table: TableSchema, name: str, node: model.Node, key: str) -> Field:
    if found := table.field(name):
        return found
    fix = suggestion(name, table.names) or "Correct the name."
    raise node.error(key, f"'{table.name}' has no column '{name}'.", fix)


@dataclass
class Scope:
    """Holds what one item can refer to."""

    job: EptsJob
    source: Reader
    destination: Reader | None
    values: Mapping[str, Any]
    connect: Callable[[model.ConnectionName], Reader]
    dynamic_row: Mapping[str, Any] = field(default_factory=dict)
    tables_to_create: dict[TableName, TableSchema] = field(default_factory=dict)  # by all items
    reads_destination: bool = False  # so what it selects may depend on what was loaded before

    def with_row(self, row: Mapping[str, Any]) -> "Scope":
        return replace(self, values={**self.values, **row}, dynamic_row={**self.dynamic_row, **row})

    def on(self, name: model.ConnectionName) -> "Scope":
        """Return the scope in which SQL runs on the database that a connectionToUse names."""
        return self if name == "srcConnInfo" else replace(self, source=self.connect(name))

    def sql_text(self, node: model.Node, text: str, given: Mapping[str, str] | None = None) -> str:
        """Return an argument's SQL, which is written out or else is a file in dump-scripts."""
        is_file = re.fullmatch(r"[\w./-]+\.sql", text, re.IGNORECASE)
        return self.job.script(node, text, given) if is_file else text

    def text(self, node: model.Node, key: str, written: str) -> str:
        for name in PARAMETER.findall(written):
            if self.values.get(name) is None:
                raise node.error(key, str(unresolved(name, list(self.values))))
        return substitute(written, self.values)

    def name_of(self, conf: model.Table | model.Parent) -> TableName:
        name = TableName.parse(self.text(conf, "tableName", conf.table_name))
        schema = self.text(conf, "schema", getattr(conf, "schema", ""))
        return TableName(name.name, name.schema or schema)

    @cached_property
    def _destination_schema(self) -> str | None:
        """Return the destination's schema, if the source's connection reaches it."""
        if self.destination is None:
            return None
        *server, schema = self.destination.identity
        return str(schema) if server and tuple(server) == self.source.identity[:-1] else None

    def _in_destination(self, name: str) -> TableName | None:
        if not self._destination_schema or self.source.describe(TableName(name)):
            return None
        there = TableName(name, self._destination_schema)
        return there if self.source.describe(there) else None

    def source_table(self, conf: model.Table, fallback_key: str = "") -> TableSchema:
        name = self.name_of(conf)
        if not name.schema:
            name = self._in_destination(name.name) or name
        self.reads_destination |= name.schema == self._destination_schema
        if (table := self.source.describe(name)) is None:
            raise self.source.missing(conf, name)
        return self.adjusted(table, conf, fallback_key)

    def adjusted(self, table: TableSchema, conf: model.Table, fallback_key: str) -> TableSchema:
        """Return the table with the key that the config gives it, and without hidden columns."""
        key = table.primary_key
        manual = conf.manual_map_primary_key_on_field or fallback_key
        manual = manual or self.job.config.manual_map_primary_key_on_field
        if conf.primary_key:
            key = tuple(column(table, f.name, f, "name").name for f in conf.primary_key.fields)
        elif not key and manual and (found := table.field(manual)):
            key = (found.name,)
        hidden = {name.lower() for name in conf.ignorable_fields}
        kept = (f for f in table.fields if f.name in key or f.name.lower() not in hidden)
        return replace(table, fields=tuple(kept), primary_key=key)

    def sql(self, node: model.Node, key: str, written: str, takes_row: bool = False) -> str:
        """Return SQL that is ready for the source, but for the parameters that a row is to fill."""
        db = self.source.db

        def locate(name: str) -> str | None:
            there = self._in_destination(name)
            return there and db.quote(there)

        with at(node, key):
            sql = user_sql.bind(written, db, self.values, self.dynamic_row)
            sql = user_sql.qualify_tables(user_sql.one_statement(sql, db), db, locate)
            if not takes_row and (left := user_sql.Template(sql, db).names):
                raise unresolved(left[0], list(self.values))
        self.reads_destination |= bool(self._destination_schema and self._destination_schema in sql)
        return sql
