"""Keeps a merge off the tables that another process loads. Merges themselves own no table."""

from airflow_redcap_etl.databases.schema import TableName
from airflow_redcap_etl.engine.context import RunContext
from airflow_redcap_etl.formats.epts.load.planning import Context
from airflow_redcap_etl.formats.epts.plan.planner import Plan


def written_tables(plan: Plan) -> list[TableName]:
    return [route.name for route in plan.routes if not route.only_finds]


def require_own_tables(context: Context, plan: Plan) -> None:
    """Refuse a plan that writes to, or deletes from, another process's table."""
    if context.options.adopt or not plan.routes:
        return
    job, missing = context.job, plan.scope.tables_to_create
    with context.home.reading() as snapshot:
        snapshot.ownership.require(name for name in written_tables(plan) if name not in missing)
    if changed := [unit.extraction.table.name for unit in plan.changing_source]:
        # A context without leases only reads, so the source gets no state tables.
        with RunContext(job, context.run).destination(job.address(job.source)).reading() as source:
            source.ownership.require(changed)


def release_tables(context: Context, plan: Plan) -> None:
    """End any ownership of the tables that are adopted, or that are about to be created."""
    names = written_tables(plan) if context.options.adopt else list(plan.scope.tables_to_create)
    if names:
        with context.home.transaction(exclusive=True) as transaction:
            transaction.ownership.take(names)
            transaction.ownership.release(names)
