"""The shared state tables. Users keep them across releases, so a change needs a migration."""

import sqlalchemy as sa

from airflow_redcap_etl.databases.column_types import ExactText, Json, LongText, Moment, Packed

METADATA = sa.MetaData()


def matching(table: sa.FromClause, *columns: str) -> sa.ColumnElement[bool]:
    """Return the condition that each column equals the parameter named ``its_<column>``.

    The statements that every step sends are built once, as that costs more than sending them.
    """
    return sa.and_(*(table.c[name] == sa.bindparam(f"its_{name}") for name in columns))


def _process(*, is_key: bool = True) -> sa.Column[str]:
    return sa.Column("process", ExactText(250), primary_key=is_key, nullable=False)


def _number(name: str) -> sa.Column[int]:
    return sa.Column(name, sa.Integer, primary_key=True, autoincrement=False)


FORMAT = sa.Table("_etl_format", METADATA, _number("version"))
LEASES = sa.Table(
    "_etl_leases",
    METADATA,
    _process(),  # or the name of a lock
    sa.Column("run_number", sa.Integer, nullable=False),  # the fencing token
    sa.Column("holder", ExactText()),
    sa.Column("expires", sa.Double, nullable=False),  # epoch seconds on this clock; 0 once freed
    sa.Column("dag_run", Json),
    sa.Column("workers", sa.Integer),  # how many tasks have begun and not yet ended
)
RUNS = sa.Table(
    "_etl_runs",
    METADATA,
    _process(),
    _number("run_number"),
    sa.Column("run_id", ExactText(), nullable=False),
    sa.Column("triggered_by", ExactText(), nullable=False),
    sa.Column("outcome", ExactText(), nullable=False),
    sa.Column("started_at", Moment, nullable=False),
    sa.Column("finished_at", Moment),
    sa.Column("previous_cutoff", Moment),
    sa.Column("new_cutoff", Moment, nullable=False),
    sa.Column("mode", ExactText()),
    sa.Column("reason", LongText),
    sa.Column("config_hash", ExactText()),
    sa.Column("dictionary_hash", ExactText()),
    sa.Column("version", ExactText(), nullable=False),
    sa.Column("table_rows", Json),
    sa.Column("rejects", sa.Integer),
    sa.Column("schema_changes", Json),
    sa.Column("error", LongText),
    sa.Column("scope", ExactText(16)),
    sa.Column("options", Json),  # what the run was asked to cover
    sa.Column("series", ExactText(80)),  # of its checkpoints
    sa.Column("step_errors", Json),
    sa.Column("new_rejects", sa.Integer),  # those that were not on record before the run
    sa.Column("issues", Json),  # how many there were after the run, by kind
)
CHECKPOINTS = sa.Table(
    "_etl_checkpoints",
    METADATA,
    _process(),
    sa.Column("series", ExactText(80), primary_key=True),
    sa.Column("name", ExactText(250), primary_key=True),
    _number("number"),
    sa.Column("content", Packed, nullable=False),
)
STATE = sa.Table(
    "_etl_state",
    METADATA,
    _process(),
    sa.Column("cutoff", Moment),
    sa.Column("last_full_load", Moment),
    sa.Column("table_rows", Json),
    sa.Column("details", Packed),  # the format's own
)
OWNERS = sa.Table(
    "_etl_tables",
    METADATA,
    sa.Column("table_name", ExactText(), primary_key=True),
    _process(is_key=False),
)
REJECTS = sa.Table(
    "_etl_rejects",
    METADATA,
    _process(is_key=False),
    sa.Column("source", sa.Integer),  # which of the process's sources
    sa.Column("table_name", ExactText()),
    sa.Column("record_id", ExactText()),
    sa.Column("field_name", ExactText()),
    sa.Column("value", LongText),
    sa.Column("reason", ExactText()),
    sa.Column("redcap_event_name", ExactText()),
    sa.Column("redcap_repeat_instrument", ExactText()),
    sa.Column("redcap_repeat_instance", sa.Integer),
    # Replication needs a key. SQLite numbers a key by itself only if its type is INTEGER.
    sa.Column(
        "id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), sa.Identity(), primary_key=True
    ),
)
