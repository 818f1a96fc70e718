"""The ``observation`` table that RADAR-base's dashboard reads, which several processes fill."""

import secrets
from collections.abc import Iterable

import sqlalchemy as sa

from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.databases.adapter import Adapter
from airflow_redcap_etl.databases.reflection import create_like, describe
from airflow_redcap_etl.databases.schema import DataType, Field, TableName, TableSchema
from airflow_redcap_etl.databases.staging import OWN_PREFIX

OBSERVATION = "observation"
_INDEX = f"{OWN_PREFIX}observation_time"  # its name goes on with the table's id
TEXT, MOMENT, NUMBER = DataType("text"), DataType("datetime", scale=3), DataType("float", size=64)
FIELDS = (
    *(Field(name, TEXT) for name in ("PROJECT", "SUBJECT", "SOURCE", "TOPIC_NAME")),
    Field("CATEGORY", TEXT),
    Field("VARIABLE", TEXT),
    Field("OBSERVATION_TIME", MOMENT),
    Field("OBSERVATION_TIME_END", MOMENT),
    Field("TYPE", TEXT),
    Field("VALUE_NUMERIC", NUMBER),
    Field("VALUE_TEXTUAL", TEXT),
)
RECORD_TIME = Field("timestamp", MOMENT)  # of the Kafka record; RADAR-base's sink adds it


def find_observations(
    db: Adapter, connection: sa.Connection, needed: Iterable[Field] = FIELDS
) -> TableSchema | None:
    table = describe(db, connection, OBSERVATION)
    if table and (absent := [field.name for field in needed if not table.field(field.name)]):
        raise EtlError(
            f"The table '{OBSERVATION}' in {db} lacks the columns {', '.join(absent)}.",
            "Add them, or rename the ones that stand for them.",
        )
    return table


def table_id(db: Adapter, connection: sa.Connection) -> str | None:
    """Return a text that changes whenever the table is made anew, or None if it is missing.

    It is in the name of our index, so it goes with the table, also through a dump and restore.
    A table that we did not make has a blank one.
    """
    if not db.has_table(connection, OBSERVATION):
        return None
    names = (each.name for each in db.columns_and_indexes(connection, [OBSERVATION]))
    return max((name.removeprefix(_INDEX) for name in names if name.startswith(_INDEX)), default="")


def create_observations(
    db: Adapter, connection: sa.Connection, more: Iterable[Field] = ()
) -> TableSchema:
    """Create the table with the columns that RADAR-base's sink gives it, and so without a key."""
    fields = {field.name: field for field in (*FIELDS, *more, RECORD_TIME)}
    table = create_like(db, connection, TableSchema(TableName(OBSERVATION), tuple(fields.values())))
    db.access.replicate_without_key(connection, table.name)
    # A load looks up the rows at its own times, to leave out those that are there already.
    on = f"{db.quote(OBSERVATION)} ({db.quote('OBSERVATION_TIME')})"
    db.execute(connection, f"CREATE INDEX {_INDEX}_{secrets.token_hex(6)} ON {on}")
    return table
