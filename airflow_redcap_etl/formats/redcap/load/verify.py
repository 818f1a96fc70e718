"""The verify command: a full load into staging of its own, compared and then dropped."""

from collections import Counter
from uuid import uuid4

from msgspec.structs import replace

from airflow_redcap_etl.databases.adapter import Adapter
from airflow_redcap_etl.databases.staging import Layout, Staging, open_staging
from airflow_redcap_etl.formats.redcap.load.batches import BatchReader
from airflow_redcap_etl.formats.redcap.load.compare import describe, differing_records
from airflow_redcap_etl.formats.redcap.load.connections import Context, LoadDatabase
from airflow_redcap_etl.formats.redcap.load.keys import assign_keys
from airflow_redcap_etl.formats.redcap.load.plan import Plan
from airflow_redcap_etl.formats.redcap.load.planning import Planner
from airflow_redcap_etl.formats.redcap.tidy.tables import FILES


def verify_staging(db: Adapter, process: str, layout: Layout) -> Staging:
    """Return the command's staging. It is apart from the runs', so that it needs no turn."""
    return open_staging(db, f"verify {process}", 0, uuid4().hex, layout)


def verify(context: Context, database: LoadDatabase) -> list[str]:
    db = database.db
    plan = Planner(context, database, is_guarded=False).plan()
    lines, comparable = [], []
    with db.reading() as connection:
        live = db.published(connection)
        for table in plan.layout.tables:
            if db.normalise(table.name) not in live:
                lines.append(f"table '{table.name}' is missing")
            elif absent := set(table.names) - set(db.column_names(connection, table.name)):
                lines.append(f"table '{table.name}' lacks columns: {', '.join(sorted(absent))}")
            elif not (table.natural_key and table.name == FILES.name):  # no file is fetched here
                comparable.append(table)
    if comparable:
        layout = replace(plan.layout.for_engine(), views=(), primary_keys=False, foreign_keys=False)
        staging = verify_staging(db, context.job.id, layout)
        with db.named_lock(staging.owner):  # each verify also drops what killed ones have left
            try:
                _stage(context, database, plan, staging)
                with db.reading() as connection:
                    found = differing_records(connection, staging, plan, comparable)
                    lines += filter(None, (describe(name, groups) for name, groups in found))
            finally:
                with db.transaction() as connection:
                    staging.drop(connection)
    return [f"{db}: {line}" for line in lines]


def _stage(context: Context, database: LoadDatabase, plan: Plan, staging: Staging) -> None:
    db = database.db
    with db.transaction() as connection:
        staging.create(connection)
    next_keys = Counter({table.name: 1 for table in plan.layout.tables})
    for task in database.sources:
        source = plan.sources[task.name]
        ids = plan.selected_ids(task.name)
        for chunk in BatchReader(context, task, plan).chunks(ids, db.capabilities.storage):
            frames = assign_keys(chunk, source.schema, next_keys, {})
            with db.transaction() as connection:
                staging.write(
                    connection, [(staging.layout.table(n), f) for n, f in frames.items()], "all"
                )
            next_keys.update({name: frame.height for name, frame in frames.items()})
