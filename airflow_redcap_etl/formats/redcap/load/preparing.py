"""The merge_schema step: plans each database's load, and stores the plan with its staging."""

from msgspec.structs import replace

from airflow_redcap_etl.core.process import NOTHING_TO_FETCH
from airflow_redcap_etl.core.run import Result
from airflow_redcap_etl.engine.transaction import Transaction
from airflow_redcap_etl.formats.redcap.load import changes, keys, observations, uploads
from airflow_redcap_etl.formats.redcap.load.connections import (
    Context,
    LoadDatabase,
    loaded_databases,
)
from airflow_redcap_etl.formats.redcap.load.history import recording
from airflow_redcap_etl.formats.redcap.load.origins import stored_tables
from airflow_redcap_etl.formats.redcap.load.overflow import overflowing_tables
from airflow_redcap_etl.formats.redcap.load.plan import Plan
from airflow_redcap_etl.formats.redcap.load.planning import Planner
from airflow_redcap_etl.formats.redcap.load.prefetch import Prefetcher
from airflow_redcap_etl.formats.redcap.load.snapshot import digest
from airflow_redcap_etl.formats.redcap.load.staged_load import StagedLoad


def prepare(context: Context) -> Result:
    plans = [load_of(context, database).plan for database in loaded_databases(context)]
    steps = context.job.load_steps
    has_work = any(task.post_sql for task in context.job.tasks) or any(
        plan.replaces_all or any(source.records for source in plan.sources.values())
        for plan in plans
    )
    return {
        NOTHING_TO_FETCH: not has_work,
        "mode": ", ".join(dict.fromkeys(plan.mode for plan in plans)),
        "batches": {steps[name]: s.batches for plan in plans for name, s in plan.sources.items()},
    }


def load_of(context: Context, database: LoadDatabase) -> StagedLoad:
    """Return the run's load into this database. The first step to ask makes its plan."""

    def store(transaction: Transaction, plan: Plan) -> Plan:
        Prefetcher.of(context).starter(context, plan, None, plan.selected_ids)()
        _create_staging(transaction, StagedLoad(context, database, plan))
        return replace(plan, selections={})

    plan = context.once(
        "plan", Plan, lambda: _make_plan(context, database), at=database.destination, store=store
    )
    return StagedLoad(context, database, plan)


def _make_plan(context: Context, database: LoadDatabase) -> Plan:
    plan = Planner(context, database).plan()
    overflowing: set[str] = set()
    while found := overflowing_tables(context, database, plan) - overflowing:
        overflowing |= found
        plan = Planner(context, database).plan(overflowing)
    for text in plan.stored.stored_names.notes() if plan.replaces_all else ():
        context.log(text, task=database.sources[0].name)
    kind = "Partial" if plan.mode == "records" else plan.mode.title()
    context.log(f"{kind} load into {database.db}: {plan.reason}.")
    tables = stored_tables(plan.layout.tables, [each.schema for each in plan.sources.values()])
    return replace(plan, stored=replace(plan.stored, tables=tables))


def _create_staging(transaction: Transaction, load: StagedLoad) -> None:
    plan = load.plan
    load.create(transaction)
    observations.create_tables(transaction.connection, load)
    recording.create_tables(transaction.connection, load)
    keys.start_keys(transaction, plan)
    uploads.remember_stores(transaction, load.database)
    hashes = [source.hashes for source in plan.stored.sources.values()]
    transaction.describe_run(
        mode=plan.mode,
        reason=plan.reason,
        config_hash=digest(plan.layout, [(h["the rules"], h["the filter"]) for h in hashes]),
        dictionary_hash=digest([h[changes.DICTIONARY] for h in hashes]),
        schema_changes=plan.schema_changes,
    )
