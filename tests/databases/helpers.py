"""Short ways to act on an adapter."""

import polars as pl

from airflow_redcap_etl.databases.reflection import create_like, describe
from airflow_redcap_etl.databases.rows import fetch, stream, write_rows


def run(db, *statements):
    with db.transaction() as connection:
        for sql in statements:
            db.execute(connection, sql)


def rows(db, sql):
    with db.session() as connection:
        return fetch(db, connection, sql).rows()


def described(db, name):
    with db.reading() as connection:
        return describe(db, connection, name)


def write(db, name, **columns):
    with db.transaction() as connection:
        return write_rows(db, connection, describe(db, connection, name), [pl.DataFrame(columns)])


def copy(source, target, name):
    """Create the table in the target if it is missing, and copy its rows."""
    with target.transaction() as writer, source.session() as reader:
        table = describe(target, writer, name) or create_like(
            target, writer, described(source, name)
        )
        with stream(source, reader, f"SELECT * FROM {name}") as result:
            return write_rows(target, writer, table, result, by_position=True)
