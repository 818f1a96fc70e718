"""Finding out what a table is like, and making another like it in any database."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import groupby

import sqlalchemy as sa

from airflow_redcap_etl.databases.adapter import Adapter
from airflow_redcap_etl.databases.schema import Field, ForeignKey, TableName, TableSchema
from airflow_redcap_etl.databases.staging import OWN_PREFIX


def describe(
    db: Adapter, connection: sa.Connection, name: str | TableName, *, with_keys: bool = True
) -> TableSchema | None:
    name = TableName.of(name)
    if not (fields := db.access.fields(connection, name)):
        return None
    primary: tuple[str, ...] = ()
    unique, foreign = [], []
    keys = db.access.keys(connection, name) if with_keys else []
    for (kind, _), group in groupby(keys, lambda part: part[:2]):
        parts = list(group)
        columns = tuple(part.column for part in parts)
        if kind == "p":
            primary = columns
        elif kind == "u":
            unique.append(columns)
        else:
            parent = TableName(parts[0].parent or "", parts[0].parent_schema or name.schema)
            foreign.append(ForeignKey(columns, parent, tuple(p.parent_column or "" for p in parts)))
    distinct = tuple(key for key in dict.fromkeys(unique) if key != primary)
    return TableSchema(name, tuple(fields), primary, distinct, tuple(foreign), db.sql_dialect)


def find_schema(connection: sa.Connection, name: str) -> str:
    """Return the schema of this name, or else one that differs only in case, or else a blank."""
    names = sa.inspect(connection).get_schema_names()
    alike = (each for each in names if each.lower() == name.lower())
    return name if name in names else next(alike, "")


def count_where(db: Adapter, connection: sa.Connection, name: TableName, condition: str) -> int:
    sql = f"SELECT COUNT(*) FROM {db.quote(name)} WHERE {condition}"
    return int(db.execute(connection, sql).scalar_one())


def share_one_writer(first: Adapter, second: Adapter) -> bool:
    """Say whether both are one file, which has room for only one writer at a time."""
    are_files = first.capabilities.has_one_writer and second.capabilities.has_one_writer
    return are_files and first.identity() == second.identity()


def is_readable(db: Adapter, connection: sa.Connection, name: TableName) -> bool:
    """Say whether the table exists and the login may read it."""
    return db.access.rights(connection, name) != "none" and bool(db.access.fields(connection, name))


def choose_table(
    db: Adapter, connection: sa.Connection, shared: TableName, own_schema: str, rows: str
) -> TableName:
    """Choose between a table that several logins share and its like in one login's own schema.

    ``rows`` is the condition for that login's rows. They stay where they are, whatever is granted
    later. Without any, the shared table is chosen unless only the other can be written.
    """
    if not own_schema:
        return shared
    own = shared._replace(schema=own_schema)
    for name in (shared, own):
        if is_readable(db, connection, name) and count_where(db, connection, name, rows):
            return name
    writable = (name for name in (shared, own) if db.access.rights(connection, name) == "write")
    return next(writable, shared)


def create_like(
    db: Adapter,
    connection: sa.Connection,
    table: TableSchema,
    name: str | TableName | None = None,
    *,
    keys: bool = True,
) -> TableSchema:
    """Create a table like this one. ``keys`` keeps its keys, NOT NULL and self-numbering."""
    table = replace(table if keys else _bare(table), name=TableName.of(name or table.name))
    db.create_table(connection, table, _key_clauses(db, table))
    created = describe(db, connection, table.name)
    assert created
    return created


@contextmanager
def temporary_table(
    db: Adapter,
    connection: sa.Connection,
    fields: Sequence[Field],
    primary_key: Sequence[str] = (),
) -> Iterator[TableSchema]:
    """Create a table that only this connection sees. Native types must be this ``db``'s."""
    bare = _bare(TableSchema(TableName(""), tuple(fields), dialect=db.sql_dialect))
    table = replace(bare, primary_key=tuple(primary_key))
    body = ", ".join([*db.column_definitions(table), *_key_clauses(db, table)])
    name = db.access.create_temporary(connection, f"{OWN_PREFIX}t{secrets.token_hex(6)}", body)
    try:
        made = tuple(db.access.fields(connection, name))
        yield TableSchema(name, made, tuple(primary_key), dialect=db.sql_dialect)
    except BaseException:
        with suppress(Exception):  # a failed transaction takes the table with it
            db.access.drop_temporary(connection, name)
        raise
    db.access.drop_temporary(connection, name)


def _bare(table: TableSchema) -> TableSchema:
    fields = tuple(replace(field, nullable=True, is_auto=False) for field in table.fields)
    return TableSchema(table.name, fields, dialect=table.dialect)


def _key_clauses(db: Adapter, table: TableSchema) -> list[str]:
    primary = [f"PRIMARY KEY ({db.quote_all(table.primary_key)})"] if table.primary_key else []
    return primary + [f"UNIQUE ({db.quote_all(key)})" for key in table.unique_keys]
