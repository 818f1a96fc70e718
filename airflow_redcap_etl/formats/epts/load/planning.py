"""Opens a job's databases, fills in its parameters, and plans its operations against them."""

from collections.abc import Callable
from typing import Any, Literal

import polars as pl

from airflow_redcap_etl.core.errors import raise_on_errors
from airflow_redcap_etl.core.run import Window
from airflow_redcap_etl.databases.creation import database_exists
from airflow_redcap_etl.databases.foreign_key_checks import check_foreign_keys
from airflow_redcap_etl.engine.context import RunContext
from airflow_redcap_etl.formats.epts.config.model import Connection, ConnectionName
from airflow_redcap_etl.formats.epts.job import NO_START, EptsJob, Pass
from airflow_redcap_etl.formats.epts.load.attempt import Attempt
from airflow_redcap_etl.formats.epts.load.history import History
from airflow_redcap_etl.formats.epts.load.incremental import period_of, why_full
from airflow_redcap_etl.formats.epts.plan.period import date_text
from airflow_redcap_etl.formats.epts.plan.planner import DynamicRows, Plan
from airflow_redcap_etl.formats.epts.plan.routes import TableRoute
from airflow_redcap_etl.formats.epts.plan.scope import Reader, Scope

Context = RunContext[EptsJob]


def log(context: Context, text: str, level: Literal["info", "warning"] = "info") -> None:
    """Log a message, under the job's name if it is a child or a copy."""
    job = context.job
    context.log(text, level, task=job.id if job.prefix or job.row is not None else "")


def _reader(context: Context, connection: Connection) -> Reader:
    job, resources = context.job, context.run.resources
    db = context.source(job.address(connection))
    if not (db.capabilities.has_sql and db.capabilities.has_limit_clause):
        fix = "Use MySQL, MariaDB, PostgreSQL or SQLite."
        raise connection.error("connectionURI", "An epts-etl process cannot use this.", fix)
    check_foreign_keys(db, job.config.resolution != "SKIP")

    def open_reader() -> Reader:
        reader = Reader(db)
        resources.callback(reader.close)
        return reader

    return resources.once((job, connection, "reader"), open_reader)


def source_of(context: Context) -> Reader:
    reader = _reader(context, context.job.source)
    context.pin_source("source database", reader.db.address.place)
    return reader


def destination_of(context: Context) -> Reader | None:
    return _reader(context, connection) if (connection := context.job.destination) else None


def awaits_database(context: Context) -> bool:
    """Say whether the destination is still to be made by its script."""
    connection = context.job.destination
    has_script = connection and connection.database_schema_path
    return bool(has_script and not database_exists(context.home.db))


def new_window(context: Context) -> Window:
    """Return the window that the run has unless it carries on with an earlier attempt."""
    has_no_cutoff = not context.options.is_backfill and (
        awaits_database(context) or (context.job.is_incremental and why_full(context))
    )
    if context.options.full or has_no_cutoff:
        return Window(None, context.started_at)
    return context.default_window()


def window_of(context: Context) -> Window:
    return new_window(context) if context.is_dry else context.window


def parameters_of(context: Context) -> dict[str, Any]:
    """Return the parameters' values. Times are on the clock of the ``timezone`` setting."""
    job, window = context.job, window_of(context)
    previous = window.previous_cutoff and job.local(window.previous_cutoff)
    new = job.local(window.new_cutoff)
    times = {"previousCutoff": str(previous or NO_START["previousCutoff"]), "newCutoff": str(new)}
    if context.options.is_backfill:
        ends = {"startDate": previous, "endDate": new}
        times |= {name: date_text(moment) for name, moment in ends.items() if moment}
    return job.parameters | times


def scope_of(context: Context) -> Scope:
    job, source, destination = context.job, source_of(context), destination_of(context)

    def connect(name: ConnectionName) -> Reader:
        return _reader(context, job.connection(name))

    return Scope(job, source, destination, parameters_of(context), connect, job.row or {})


def _plans(context: Context) -> dict[str, Plan]:
    return context.run.resources.once((context.job, "plans"), dict)


def new_plan(context: Context, pass_: Pass) -> Plan:
    def expand(name: str, read: Callable[[], DynamicRows]) -> DynamicRows:
        if context.is_dry:
            return read()
        return Attempt(context).once(f"rows {name}", DynamicRows, read)

    def targets(route: TableRoute, ids: pl.Series) -> pl.Series:
        if context.is_dry:
            return ids.clear(len(ids))
        return History(context, pass_).targets(route, ids)

    return Plan(scope_of(context), pass_, expand, targets, period_of(context, window_of(context)))


def plan_of(context: Context, pass_: Pass) -> Plan:
    """Return an operation's plan, which the steps in one interpreter share."""
    source_of(context)  # which must still be the one that the run began with
    if pass_.name not in (plans := _plans(context)):
        plan = new_plan(context, pass_)
        raise_on_errors(plan.problems)
        plans[pass_.name] = plan
    return plans[pass_.name]


def forget_plans(context: Context) -> None:
    """Have the operations planned again, as tables have been changed."""
    _plans(context).clear()
    for reader in filter(None, (source_of(context), destination_of(context))):
        reader.forget_tables()
