"""Cuts an item's keys into ranges, a task each, and a range into pages, a commit each."""

from datetime import UTC
from itertools import pairwise, product
from math import ceil
from typing import NamedTuple

from airflow_redcap_etl.core.errors import listed, raise_on_errors
from airflow_redcap_etl.core.groups import in_groups
from airflow_redcap_etl.core.values import time_zone
from airflow_redcap_etl.databases.reflection import create_like
from airflow_redcap_etl.formats.epts.job import Pass
from airflow_redcap_etl.formats.epts.load.attempt import Attempt
from airflow_redcap_etl.formats.epts.load.digests import DIGESTS
from airflow_redcap_etl.formats.epts.load.history import History
from airflow_redcap_etl.formats.epts.load.key_map import KEY_MAP, KeyMap
from airflow_redcap_etl.formats.epts.load.output import check_files
from airflow_redcap_etl.formats.epts.load.ownership import release_tables, require_own_tables
from airflow_redcap_etl.formats.epts.load.planning import Context, forget_plans, log, plan_of
from airflow_redcap_etl.formats.epts.load.processing_state import create_stage_tables
from airflow_redcap_etl.formats.epts.load.table import DestinationTable
from airflow_redcap_etl.formats.epts.load.user_sql import finalizer_sql
from airflow_redcap_etl.formats.epts.load.validation import validate
from airflow_redcap_etl.formats.epts.plan.extraction import PAGE_BYTES, Extraction, page_starts
from airflow_redcap_etl.formats.epts.plan.routes import Unit

MAX_TASKS = 256  # for one item
RUNS_SEARCHED = 100_000  # for earlier backfills
Batch = list[tuple[str, int]]  # units, and the number of a range of each
Schedule = dict[str, list[Batch]]  # by group


class Span(NamedTuple):
    """A stretch of the key's first column. The ends are SQL literals; None leaves one open."""

    above: str | None = None
    up_to: str | None = None

    def where(self, extraction: Extraction) -> list[str]:
        key = extraction.key_columns[0]
        if self.above is None and self.up_to and extraction.key.fields[0].nullable:
            return [f"({key} <= {self.up_to} OR {key} IS NULL)"]
        ends = zip((">", "<="), self, strict=True)
        return [f"{key} {sign} {end}" for sign, end in ends if end is not None]


def _keys(extraction: Extraction, span: Span, ending: str) -> list[str]:
    reader, key, main = extraction.reader, extraction.key_columns[0], extraction.joins.main
    where = " AND ".join([f"{key} IS NOT NULL", *span.where(extraction)])
    table = f"{reader.db.quote(main.table.name)} {reader.db.quote(main.alias)}"
    found = reader.fetch(f"SELECT {key} FROM {table} WHERE {where} ORDER BY {key} {ending}")
    return list(map(reader.db.literal, found.to_series()))


def last_key(extraction: Extraction) -> str | None:
    return next(iter(_keys(extraction, Span(), "DESC LIMIT 1")), None)


def cut(extraction: Extraction, span: Span, rows: int) -> list[Span]:
    """Cut a span by counting keys, so that gaps between them cost nothing."""
    ends, ending = [span.above], f"LIMIT 2 OFFSET {rows - 1}"
    while len(found := _keys(extraction, span._replace(above=ends[-1]), ending)) == 2:
        ends.append(found[0])
    return [Span(*pair) for pair in pairwise([*ends, span.up_to])]


def pages_of(extraction: Extraction, span: Span, rows: int) -> list[Span]:
    """Cut a range into pages of at most so many keys, and of fewer where the values are long."""
    pages = cut(extraction, span, rows)
    if not extraction.size_sql():
        return pages
    return [part for page in pages for part in _by_size(extraction, page)]


def _by_size(extraction: Extraction, span: Span) -> list[Span]:
    key, where = extraction.key_columns[0], span.where(extraction)
    if extraction.sizes([], *where).item() <= PAGE_BYTES:
        return [span]
    keys, sizes = extraction.sizes([key], f"{key} IS NOT NULL", *where)
    ends = (extraction.reader.db.literal(keys[start - 1]) for start in page_starts(sizes))
    return [Span(*pair) for pair in pairwise([span.above, *ends, span.up_to])]


def ranges_of(context: Context, pass_: Pass, unit: Unit) -> list[Span]:
    def make() -> list[Span]:
        job = context.job
        rows = job.rows_per_commit(pass_.operation) * job.settings.commits_per_task
        spans = cut(unit.extraction, Span(), rows)
        step = ceil(len(spans) / MAX_TASKS)
        return [Span(*pair) for pair in pairwise([*(s.above for s in spans[::step]), None])]

    return Attempt(context).once(f"ranges {unit.name}", list[Span], make)


def plan_ranges(context: Context, pass_: Pass) -> dict[str, int]:
    """Return how many tasks each group has."""
    if not context.is_dry and Attempt(context).has_verified(pass_):
        return {}
    plan = plan_of(context, pass_)
    finalizer_sql(context)
    check_files(context, plan)
    require_own_tables(context, plan)
    for warning in raise_on_errors(plan.problems):
        log(context, str(warning), "warning")
    if undated := [unit.extraction.table.name.name for unit in plan.units if unit.ignores_period]:
        text = f"Every row of {listed(undated)} is read, for lack of a date column to select by."
        log(context, f"{text} Name one in observationDateFields.", "warning")
    if context.is_dry:
        validate(context, "BEFORE_LOAD")
        return {}
    if not Attempt(context).all("validated", bool):
        validate(context, "BEFORE_LOAD")
        Attempt(context).once("validated", bool, lambda: True)
    if plan.routes:
        release_tables(context, plan)
        _create_tables(context, pass_)
        _adopt_history(context, pass_)
        create_stage_tables(plan)
    if pass_.operation.only_prepares:
        return {}
    schedule: Schedule = {}
    for group, units in plan_of(context, pass_).schedule().items():
        work: Batch = []
        for unit in units:
            numbers = range(len(ranges_of(context, pass_, unit)))
            is_backwards = pass_.operation.action_type == "DELETE"
            work += [(unit.name, n) for n in (numbers[::-1] if is_backwards else numbers)]
            if unit.group != group:
                log(context, f"'{unit.group}' goes before '{group}', because of a foreign key.")
        size = ceil(len(work) / MAX_TASKS) or 1
        schedule[group] = list(in_groups(work, size))
    with context.home.transaction(exclusive=True) as transaction:
        transaction.checkpoints.put(f"schedule {pass_.name}", schedule)
    return {group: len(batches) for group, batches in schedule.items()}


def _create_tables(context: Context, pass_: Pass) -> None:
    plan, history = plan_of(context, pass_), History(context, pass_)
    db, wanted = history.db, dict(plan.scope.tables_to_create)
    with context.home.transaction(exclusive=True) as transaction:
        connection = transaction.connection
        history.create(connection)
        KEY_MAP.create(connection, checkfirst=True)
        if any(route.extraction.digested for route in plan.routes):
            DIGESTS.create(connection, checkfirst=True)
        for name, table in wanted.items():
            if not db.access.fields(connection, name):
                create_like(db, connection, table)
                log(context, f"Created table '{name}'.")
    if wanted:
        forget_plans(context)


def _earlier_series(context: Context) -> list[str]:
    """Return the names under which history may be stored: a blank one, and each backfill's."""
    zones = (UTC, time_zone(context.job.settings.timezone))
    with context.home.reading() as snapshot:
        runs = [run for run in snapshot.runs(RUNS_SEARCHED) if run.mode == "backfill"]
    names = (
        f"{start and start.astimezone(a)} {end.astimezone(b)}"
        for start, end in ((run.previous_cutoff, run.new_cutoff) for run in runs)
        for a, b in product(zones, zones)
    )
    return list(dict.fromkeys(["", *names]))


def _adopt_history(context: Context, pass_: Pass) -> None:
    history, series = History(context, pass_), _earlier_series(context)
    routes = plan_of(context, pass_).routes
    with context.home.transaction(exclusive=True) as transaction:
        for route in routes:
            key_map = KeyMap(DestinationTable(history.db, transaction.connection, route))
            key_map.check_not_renumbered(history)
            key_map.adopt(history, series)
