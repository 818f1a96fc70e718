"""The step that prepares the table, and shares out what is to be read among batches."""

from itertools import chain
from math import ceil

from msgspec.structs import replace

from airflow_redcap_etl.core.groups import in_groups
from airflow_redcap_etl.core.process import MAX_BATCHES
from airflow_redcap_etl.core.run import Result, RunOptions
from airflow_redcap_etl.databases.observations import (
    OBSERVATION,
    create_observations,
    find_observations,
)
from airflow_redcap_etl.engine.context import RunContext
from airflow_redcap_etl.engine.transaction import Transaction
from airflow_redcap_etl.formats.radar.job import RadarJob
from airflow_redcap_etl.formats.radar.load import positions
from airflow_redcap_etl.formats.radar.load.table import declared_fields
from airflow_redcap_etl.formats.radar.sources import source_of
from airflow_redcap_etl.formats.radar.sources.base import Part

_PLANNED, _PARTS = "planned", "parts"


def plan(context: RunContext[RadarJob]) -> Result:
    for warning in context.job.script_in(context.run).warnings:
        context.log(str(warning), "warning")
    context.home.commit_once(
        "table", bool, lambda transaction: _prepare_table(context, transaction), exclusive=True
    )
    mode, batches = _mode(context.options), _batches(context)

    def store(transaction: Transaction) -> int:
        for number, parts in enumerate(batches):
            transaction.checkpoints.add(_PARTS, parts, number)
        transaction.describe_run(mode=mode)
        transaction.count({OBSERVATION: 0})
        return len(batches)

    count = context.home.commit_once(_PLANNED, int, store) or len(batches)
    return {"mode": mode, "batches": {"load": count}}


def parts_to_load(context: RunContext[RadarJob]) -> list[Part]:
    """Return what is left of this batch's parts. A dry run has stored none, so it plans again."""
    if (parts := context.home.checkpoint(_PARTS, list[Part], context.step.batch)) is None:
        batches = enumerate(_batches(context))
        return [
            part for number, some in batches if context.run.batch in (None, number) for part in some
        ]
    # An earlier try may have got some of the way.
    return unread(context, parts) if _mode(context.options) == "incremental" else parts


def all_parts(context: RunContext[RadarJob]) -> list[Part]:
    """Return everything that the source has of the queries' topics."""
    topics = context.job.script_in(context.run).topics
    names = {topic: tuple(route.name for route in routes) for topic, routes in topics.items()}
    return [replace(part, routes=names[part.topic]) for part in source_of(context).parts(names)]


def unread(context: RunContext[RadarJob], parts: list[Part]) -> list[Part]:
    source = source_of(context)
    with context.home.reading() as snapshot:
        left = positions.unread(snapshot, context.job.id, source, parts)
        return sorted(left, key=lambda part: (part.topic, part.routes))


def absent_topics(context: RunContext[RadarJob], parts: list[Part]) -> list[str]:
    """Return a warning for each topic that the queries read and these parts lack."""
    absent = context.job.script_in(context.run).topics.keys() - {part.topic for part in parts}
    return [f"The source has nothing of the topic '{topic}'." for topic in sorted(absent)]


def _mode(options: RunOptions) -> str:
    return "backfill" if options.is_backfill else "full" if options.full else "incremental"


def _prepare_table(context: RunContext[RadarJob], transaction: Transaction) -> bool:
    db, connection, ownership = transaction.db, transaction.connection, transaction.ownership
    fields = declared_fields(context.job.script_in(context.run).output)
    positions.follow_table(transaction, context.job.id)  # first, as DDL may commit by itself
    if not find_observations(db, connection, fields):
        create_observations(db, connection, fields)
        positions.follow_table(transaction, context.job.id)
    elif not context.options.adopt:
        ownership.require([OBSERVATION])
    # Several processes add to this table, so it must have no owner that could replace it.
    ownership.take([OBSERVATION])
    ownership.release([OBSERVATION])
    return True


def _batches(context: RunContext[RadarJob]) -> list[list[Part]]:
    return context.run.resources.once((context.job, _PARTS), lambda: _split_into_batches(context))


def _split_into_batches(context: RunContext[RadarJob]) -> list[list[Part]]:
    options, source, parts = context.options, source_of(context), all_parts(context)
    for warning in absent_topics(context, parts):
        context.log(warning, "warning")
    if options.is_backfill:
        parts = [p for part in parts if (p := source.during(part, options.start, options.end))]
    elif not options.full:
        parts = unread(context, parts)
    if parts:
        source.check([route.origin for route in context.job.script_in(context.run).routes])
    context.log(f"To read ({_mode(options)}): {source.backlog(parts)} {source.unit}.")
    groups = source.batches(parts) or [[]]
    return [[*chain(*some)] for some in in_groups(groups, ceil(len(groups) / MAX_BATCHES))]
