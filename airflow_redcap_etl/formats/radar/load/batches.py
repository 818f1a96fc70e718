"""The step that loads one batch. Each chunk is read and mapped while the one before is written."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

import polars as pl

from airflow_redcap_etl.core.background import one_ahead
from airflow_redcap_etl.core.errors import EtlError, counted
from airflow_redcap_etl.core.run import Result
from airflow_redcap_etl.databases.observations import OBSERVATION, find_observations
from airflow_redcap_etl.databases.schema import TableName, TableSchema
from airflow_redcap_etl.engine.context import RunContext
from airflow_redcap_etl.formats.radar.job import RadarJob
from airflow_redcap_etl.formats.radar.load import positions
from airflow_redcap_etl.formats.radar.load.chunks import Chunk, chunks
from airflow_redcap_etl.formats.radar.load.planning import parts_to_load
from airflow_redcap_etl.formats.radar.load.rejects import RejectedMessages
from airflow_redcap_etl.formats.radar.load.table import TIME, Additions, declared_fields
from airflow_redcap_etl.formats.radar.sources import source_of
from airflow_redcap_etl.formats.radar.sources.base import Part


def load(context: RunContext[RadarJob]) -> Result:
    home, parts = context.home, parts_to_load(context)
    script = context.job.script_in(context.run)
    fields = declared_fields(script.output)
    with home.reading() as snapshot:
        found = find_observations(home.db, snapshot.connection, fields)
    if not (found or context.is_dry):
        raise EtlError(f"The table '{OBSERVATION}' was dropped during the run.", "Start a new run.")
    table = found or TableSchema(TableName(OBSERVATION), tuple(fields))
    rejected = RejectedMessages(script, context.options.is_backfill)
    messages = rows = present = rejects = 0
    for chunk, additions in _prepared(context, table, parts):
        if context.is_dry:
            with home.reading() as snapshot:
                added = additions.count_missing(snapshot.connection if found else None)
            home.count_dry({OBSERVATION: added}, chunk.reject_count)
        else:
            # Exclusive, or two batches could each find the same row missing.
            with home.transaction(exclusive=True) as transaction:
                added = additions.add_missing(transaction.connection)
                rejected.store(transaction, chunk.pieces)
                if not context.options.is_backfill:
                    positions.store(transaction, context.job.id, chunk.pieces)
                transaction.count({OBSERVATION: added}, chunk.reject_count)
        messages, rejects = messages + len(chunk.numbers), rejects + chunk.reject_count
        rows, present = rows + added, present + additions.count - added
    done = f"{counted(rows, 'observation')} {'would be added' if context.is_dry else 'added'}"
    context.log(f"Read {counted(messages, 'message')}: {done}, and {present:,} already there.")
    if rejects:
        context.log(f"Messages, rows or files set aside in _etl_rejects: {rejects:,}.", "warning")
    return {"rows": {OBSERVATION: rows}, "rejects": rejects}


def _prepared(
    context: RunContext[RadarJob], table: TableSchema, parts: Sequence[Part]
) -> Iterator[tuple[Chunk, Additions]]:
    db, options, script = context.home.db, context.options, context.job.script_in(context.run)

    def prepare(chunk: Chunk) -> tuple[Chunk, Additions]:
        if options.start:
            chunk.rows = chunk.rows.filter(pl.col(TIME) >= _in_utc(options.start))
        if options.end:
            chunk.rows = chunk.rows.filter(pl.col(TIME) < _in_utc(options.end))
        return chunk, Additions(db, table, script.output, chunk)

    done: set[str] = set()
    for chunk, additions in one_ahead(map(prepare, chunks(source_of(context), script, parts))):
        yield chunk, additions
        done.update(piece.part.name for piece in chunk.pieces)
        context.run.progress(len(done), len(parts))


def _in_utc(moment: datetime) -> datetime:
    return moment.astimezone(UTC).replace(tzinfo=None)
