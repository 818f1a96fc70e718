"""Format 2: every table has a primary key, runs have a scope, and checkpoints have one table."""

from typing import Any

import msgspec
import sqlalchemy as sa

from airflow_redcap_etl.databases.adapter import Adapter
from airflow_redcap_etl.databases.column_types import ExactText, Packed
from airflow_redcap_etl.databases.schema import TableName
from airflow_redcap_etl.state.tables import CHECKPOINTS, LEASES, REJECTS, RUNS, STATE

_NEW_COLUMNS = {
    LEASES: ("dag_run", "workers"),
    RUNS: ("scope", "options", "series", "step_errors", "new_rejects", "issues"),
}
_MARKS = sa.table(
    "_etl_marks", *map(sa.column, ("process", "run_number", "name")), sa.column("content", Packed)
)
_POSITIONS = sa.table("_etl_positions", sa.column("position", sa.Unicode))
_RECORDS = sa.Table(
    "_etl_records",
    sa.MetaData(),
    sa.Column("process", ExactText(250), primary_key=True),
    sa.Column("source", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("record_id", ExactText(), primary_key=True),
    sa.Column("shape", ExactText(), nullable=False),
)
# SQLite alone cannot add a key to a table, and so loses these when the table is made anew.
_INDEXES_AND_TRIGGERS = sa.text(
    "SELECT sql FROM sqlite_master"
    " WHERE tbl_name = :name AND type IN ('index', 'trigger') AND sql IS NOT NULL"
)
# Format 1 showed a PETL run of chosen steps only by its reason.
_SCOPE = sa.case(
    (RUNS.c.mode == "skipped", "skipped"),
    (RUNS.c.mode.in_(["backfill", "records"]), "partial"),
    (RUNS.c.mode.is_(None) & RUNS.c.reason.like("Only %"), "partial"),
    else_="complete",
)


def as_migrated(table: sa.Table) -> sa.FromClause:
    changed: dict[str, sa.ColumnElement[Any]] = {}
    if table is RUNS:
        changed = {name: sa.null() for name in _NEW_COLUMNS[RUNS]} | {"scope": _SCOPE}
    elif table.name == _POSITIONS.name:
        changed = {"position": _completed(table.c.position)}
    return sa.select(
        *(changed[c.name].label(c.name) if c.name in changed else c for c in table.c)
    ).subquery()


def _completed(position: sa.ColumnElement[str]) -> sa.ColumnElement[str]:
    """Add "-1 -1" to a Kafka position that is a bare offset, as no message had been read."""
    return sa.case((position.like("% %"), position), else_=position + " -1 -1")


def migrate(db: Adapter, connection: sa.Connection) -> None:
    # First, so that a run of the older release which is still under way can commit nothing more.
    connection.execute(LEASES.update().values(run_number=LEASES.c.run_number + 1, expires=0))
    for table, names in _NEW_COLUMNS.items():
        present = db.column_names(connection, table.name)
        for name in (name for name in names if name not in present):
            type_ = table.c[name].type.compile(connection.dialect)
            db.execute(connection, f"ALTER TABLE {table.name} ADD {db.quote(name)} {type_}")
    for table in (_RECORDS, REJECTS):
        _add_primary_key(db, connection, table)
    CHECKPOINTS.create(connection, checkfirst=True)
    series = sa.literal("run ", sa.Unicode) + sa.cast(RUNS.c.run_number, sa.Unicode(12))
    connection.execute(RUNS.update().values(scope=_SCOPE, series=series))
    _give_cutoffs(connection)
    _complete_offsets(connection)
    _replicate_observations(db, connection)
    if sa.inspect(connection).has_table(_MARKS.name):
        _convert_marks(connection)
        db.drop_tables(connection, [_MARKS.name])


def _add_primary_key(db: Adapter, connection: sa.Connection, table: sa.Table) -> None:
    """Alter the table where that can be done, so that users' grants and views stay."""
    inspector = sa.inspect(connection)
    if (
        not inspector.has_table(table.name)
        or inspector.get_pk_constraint(table.name)["constrained_columns"]
    ):
        return
    if not db.added_row_id:
        old, columns = f"{table.name}_old", db.quote_all(db.column_names(connection, table.name))
        users_objects = connection.scalars(_INDEXES_AND_TRIGGERS, {"name": table.name}).all()
        db.rename_table(connection, table.name, old)
        table.create(connection)
        db.execute(connection, f"INSERT INTO {table.name} ({columns}) SELECT {columns} FROM {old}")
        db.drop_tables(connection, [old])
        for sql in users_objects:
            db.execute(connection, sql)
    elif table is REJECTS:
        db.execute(connection, f"ALTER TABLE {table.name} ADD id {db.added_row_id}")
    else:
        key = db.quote_all(table.primary_key.columns.keys())
        db.execute(connection, f"ALTER TABLE {table.name} ADD PRIMARY KEY ({key})")


def _give_cutoffs(connection: sa.Connection) -> None:
    """Give PETL processes, which had no cutoff in format 1, that of their last complete run."""
    last = sa.select(sa.func.max(RUNS.c.new_cutoff)).where(
        RUNS.c.process == STATE.c.process, RUNS.c.outcome == "success", RUNS.c.scope == "complete"
    )
    lacking = STATE.update().where(STATE.c.cutoff.is_(None), STATE.c.details.is_(None))
    connection.execute(lacking.values(cutoff=last.scalar_subquery()))


def _complete_offsets(connection: sa.Connection) -> None:
    if sa.inspect(connection).has_table(_POSITIONS.name):
        position = _POSITIONS.c.position
        bare = _POSITIONS.update().where(position.not_like("% %"))  # a file's has a space
        connection.execute(bare.values(position=_completed(position)))


def _replicate_observations(db: Adapter, connection: sa.Connection) -> None:
    """Let the keyless observation table be replicated, if our index shows that we made it."""
    if (inspector := sa.inspect(connection)).has_table("observation"):
        names = [index["name"] for index in inspector.get_indexes("observation")]
        if "_etl_observation_time" in names:
            db.access.replicate_without_key(connection, TableName("observation"))


def _convert_marks(connection: sa.Connection) -> None:
    """Keep what each run was asked for, and the PETL jobs that it has done, for ``--resume``."""
    connection.execute(CHECKPOINTS.delete().where(CHECKPOINTS.c.series.like("run %")))
    for process, number, name, packed in connection.execute(sa.select(_MARKS)).all():
        content: Any = msgspec.json.decode(packed)
        this_run = RUNS.update().where(RUNS.c.process == process, RUNS.c.run_number == number)
        if name == "asked":
            connection.execute(this_run.values(options=content))
        elif name == "asked for":
            connection.execute(this_run.values(options={"only": content}))
        elif isinstance(content, dict) and list(content) == ["rows"]:
            key = {"process": process, "series": f"run {number}", "number": 0}
            checkpoints = {f"step {name}": {"result": content}, f"counts {name}": content}
            rows = [{**key, "name": each, "content": value} for each, value in checkpoints.items()]
            connection.execute(CHECKPOINTS.insert(), rows)
