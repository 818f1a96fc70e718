"""Checks that every row that was read is accounted for, and is where the history says."""

from collections import Counter

import sqlalchemy as sa

from airflow_redcap_etl.core.errors import EtlError, counted
from airflow_redcap_etl.core.run import Result
from airflow_redcap_etl.engine.table_sizes import count_rows, note_sizes
from airflow_redcap_etl.formats.epts.job import Pass
from airflow_redcap_etl.formats.epts.load import outcomes, output
from airflow_redcap_etl.formats.epts.load.attempt import PAGES_READ, RANGE_DONE, VERIFIED, Attempt
from airflow_redcap_etl.formats.epts.load.history import IS_PLACED, History
from airflow_redcap_etl.formats.epts.load.loader import retried, retry_rejects
from airflow_redcap_etl.formats.epts.load.planning import Context, log, plan_of
from airflow_redcap_etl.formats.epts.load.ranges import ranges_of
from airflow_redcap_etl.formats.epts.load.table import DestinationTable
from airflow_redcap_etl.formats.epts.plan.keys import SKIPPED, TARGET
from airflow_redcap_etl.formats.epts.plan.routes import FileRoute, Route, TableRoute


def verify(context: Context, pass_: Pass) -> Result:
    if context.is_dry:
        return {}
    found = Attempt(context).once(
        VERIFIED + pass_.name, outcomes.Outcomes, lambda: _checked_outcomes(context, pass_)
    )
    routes = plan_of(context, pass_).routes
    if tables := {str(route.name): route.name for route in routes if str(route.name) in found}:
        note_sizes(context, count_rows(context.home.db, tables))
    return outcomes.record(context, found)


def _checked_outcomes(context: Context, pass_: Pass) -> outcomes.Outcomes:
    plan, attempt = plan_of(context, pass_), Attempt(context)
    read: dict[Route, int] = dict.fromkeys(plan.routes, 0)
    for unit in plan.units:
        if len(attempt.all(RANGE_DONE + unit.name, bool)) < len(ranges_of(context, pass_, unit)):
            cause = f"Not all of '{unit.extraction.table.name}' has been loaded."
            raise EtlError(cause, "Clear the tasks marked as successful by hand.")
        read |= dict.fromkeys(unit.routes, sum(attempt.all(PAGES_READ + unit.name, int).values()))
    retry_rejects(context, pass_)
    for table_route in plan.routes:
        read[table_route] += retried(context, table_route)
    parts, faults = [], []
    for route, count in read.items():
        counts, missing = Counter({outcomes.READ: count}), 0
        if isinstance(route, FileRoute):
            _count_lines(context, route, counts)
        elif isinstance(route, TableRoute):
            missing = _count_history(History(context, pass_), route, counts)
        if counts.total() != 2 * counts[outcomes.READ]:
            faults.append(f"{outcomes.equation(str(route.name), counts)} does not add up.")
        if missing:
            faults.append(
                f"'{route.name}' has lost {counted(missing, 'row')} that this run placed."
            )
        if counts.total() or any(route in unit.routes for unit in plan.units):
            parts.append({str(route.name): +counts})
    if faults and not pass_.operation.skip_final_data_verification:
        fix = "See what else changes these tables or files. A full run loads everything again."
        raise EtlError(f"Verification failed. {' '.join(faults)}", fix)
    output.assemble(context, plan)
    return outcomes.total(parts)


def _count_lines(context: Context, route: FileRoute, counts: Counter[str]) -> None:
    written, rejected, guarded, skipped = output.counts_of(context, route)
    counts.update({outcomes.INSERTED: written, outcomes.REJECTED: rejected, SKIPPED: skipped})
    if guarded:
        log(
            context,
            f"{route.name}: {counted(guarded, 'cell')} that a spreadsheet would run as a formula"
            " got a leading apostrophe. Set csv_exact to leave them as they are.",
            "warning",
        )


def _count_history(history: History, route: TableRoute, counts: Counter[str]) -> int:
    """Return how many rows are missing. A row fetched as a parent counts as read."""
    db, early = history.db, "SUM(CASE WHEN occurrence = 0 THEN 1 ELSE 0 END)"
    with db.reading() as connection:
        sql = f"SELECT outcome, COUNT(*), {early} FROM {history.current(route)} GROUP BY outcome"
        for outcome, count, fetched in db.execute(connection, sql):
            counts.update({outcome: count, outcomes.READ: int(fetched)})
        if route.operation.skip_final_data_verification or not route.key.fields:
            return 0
        if route.key.is_number:
            key = f"d.{db.quote(route.key.names[0])}"
            number = sa.cast(sa.literal_column("destination_key"), sa.BigInteger).compile(db.engine)
            there = f"SELECT 1 FROM {db.quote(route.name)} d WHERE {key} = {number}"
            rows = f"{history.current(route)} {IS_PLACED} AND destination_key IS NOT NULL"
            sql = f"SELECT COUNT(*) FROM {rows} AND NOT EXISTS ({there})"
            if route.is_indexed(route.key.names):
                return int(db.execute(connection, sql).scalar_one())
        table = DestinationTable(db, connection, route)
        placed = (page[TARGET].drop_nulls() for page in history.pages(route, IS_PLACED))
        return sum(table.find(route.key.values(t), [route.key.names]).null_count() for t in placed)
