"""History's tables. Users keep them across releases, so a change needs a migration."""

from typing import Any

import sqlalchemy as sa

from airflow_redcap_etl.databases.column_types import Bytes, ExactText, LongText, Moment, Packed
from airflow_redcap_etl.formats.redcap.project import EVENT, INSTANCE, INSTRUMENT

METADATA = sa.MetaData()


def _key(name: str, type_: Any = sa.Integer) -> sa.Column[Any]:
    return sa.Column(name, type_, primary_key=True, autoincrement=False)


def _process() -> sa.Column[str]:
    return _key("process", ExactText(250))


def _record() -> tuple[sa.Column[Any], ...]:
    return _process(), _key("source"), _key("record_id", ExactText())


DESIGNS = sa.Table(
    "_etl_history_designs",
    METADATA,
    _process(),
    _key("digest", ExactText(64)),
    sa.Column("sources", Packed, nullable=False),
    sa.Column("content", Packed, nullable=False),
)
LOADS = sa.Table(  # only those that changed something
    "_etl_history_loads",
    METADATA,
    _process(),
    _key("load_number"),
    sa.Column("run_id", ExactText(), nullable=False),
    sa.Column("loaded_at", Moment, nullable=False),
    sa.Column("design", ExactText(64), nullable=False),
    sa.Column("records_changed", sa.Integer, nullable=False),
    sa.Column("is_full", sa.Boolean, nullable=False),  # it kept none of the tables' rows
    sa.Column("ended_at", Moment),  # when a load without history replaced its tables
)
LATEST = sa.Table(
    "_etl_history_latest",
    METADATA,
    *_record(),
    sa.Column("digest", ExactText(64), nullable=False),
    sa.Column("content", Bytes, nullable=False),  # in the columns of the latest load
)
UNDO = sa.Table(
    "_etl_history_undo",
    METADATA,
    *_record(),
    _key("load_number"),
    sa.Column("content", Bytes, nullable=False),
)
KEYS = sa.Table(  # the numbers that a load gave its rows
    "_etl_history_keys",
    METADATA,
    _process(),
    _key("source"),
    _key("load_number"),
    _key("batch"),
    _key("chunk"),
    sa.Column("content", Bytes, nullable=False),
)
CUTS = sa.Table(
    "_etl_history_cuts",
    METADATA,
    _process(),
    _key("name", ExactText(100)),
    sa.Column("load_number", sa.Integer, nullable=False),
    sa.Column("taken_at", Moment, nullable=False),
    sa.Column("records", sa.Integer, nullable=False),
    sa.Column("forgotten", sa.Integer, nullable=False),  # the records taken out of it since
    sa.Column("records_checksum", ExactText(64), nullable=False),
    sa.Column("design_checksum", ExactText(64), nullable=False),
)
# It is for users alone, so nothing that they do to it can alter the past.
CHANGES = sa.Table(
    "redcap_changes",
    METADATA,
    _key("record_id", ExactText()),
    sa.Column(EVENT, ExactText()),
    sa.Column(INSTRUMENT, ExactText()),
    sa.Column(INSTANCE, sa.Integer),
    sa.Column("field_name", ExactText(), nullable=False),
    sa.Column("old_value", LongText),
    sa.Column("new_value", LongText),
    sa.Column("kind", ExactText(20), nullable=False),
    sa.Column("run_id", ExactText()),
    sa.Column("loaded_at", Moment),
    _process(),
    _key("source"),
    _key("load_number"),
    _key("line"),
)
