"""The log step: keeps REDCap's log in a table, by replacing whole minutes of it."""

from collections.abc import Collection
from datetime import datetime, timedelta

import polars as pl
from msgspec import Struct
from msgspec.structs import replace

from airflow_redcap_etl.core.run import Result, utc_now
from airflow_redcap_etl.databases.deleting import delete_rows
from airflow_redcap_etl.engine.transaction import Transaction
from airflow_redcap_etl.formats.redcap.failures import RefusedError
from airflow_redcap_etl.formats.redcap.load.block_list import BlockList
from airflow_redcap_etl.formats.redcap.load.connections import Context, client_of, database_of
from airflow_redcap_etl.formats.redcap.load.preparing import load_of
from airflow_redcap_etl.formats.redcap.load.records import loaded_fingerprints
from airflow_redcap_etl.formats.redcap.load.same_source import require_same_source
from airflow_redcap_etl.formats.redcap.load.snapshot import digest
from airflow_redcap_etl.formats.redcap.source import FURTHEST_BEHIND, needs_right
from airflow_redcap_etl.formats.redcap.tidy.log import LogReader, Span
from airflow_redcap_etl.formats.redcap.tidy.tables import LOG

LOG_RIGHT = "Logging"
OVERLAP = timedelta(hours=2)  # for the hour that repeats when clocks go back, and slow saves
MOST_RECORDS_ASKED_FOR = 200  # one by one; beyond that the whole log is read again
_SERIES = _PROGRESS = "log"


class _Progress(Struct, frozen=True):
    source: str  # a digest of all that decides which lines the table holds
    begun_by: str  # the run that last began to read the whole log
    since: datetime | None = None  # where to go on, by REDCap's clock


def load_log(context: Context) -> Result:
    if context.is_dry or context.options.is_partial:
        context.log(f"Only a complete run adds to {LOG.name}.")
        return {}
    return {"rows": {LOG.name: _LogTable(context).update()}}


class _LogTable:
    def __init__(self, context: Context) -> None:
        self._context, (self._task,) = context, context.job.tasks
        self._load = load_of(context, database_of(context, self._task))
        self._destination, self._db = self._load.destination, self._load.db
        self._name, removals = self._db.quote(LOG.name), self._task.autogen
        # Details quote values, so they would bring back the fields that are left out.
        self._has_details = not (removals.remove_identifier_fields or removals.remove_notes_fields)
        self._records: set[str] | None = None  # the only ones wanted, if there is a filter
        self._added = 0

    def update(self) -> int:
        """Bring the table up to date, and return how many lines were added."""
        context, task = self._context, self._task
        client = client_of(context, task)
        with self._destination.transaction() as transaction:
            progress = self._prepare(transaction)
            newcomers = self._follow_filter(transaction) if task.extract_filter_logic else ()
            if len(newcomers) > MOST_RECORDS_ASKED_FOR:
                progress = replace(progress, since=None)
            self._save(transaction, progress)
            loaded = list(self._loaded_records(transaction))
        require_same_source(context, client, self._load.plan, task.name, loaded)
        reader = LogReader(client)
        spans = reader.spans(progress.since)
        try:
            span: Span | None = next(spans)
        except RefusedError as refusal:
            text = f"{LOG.name} was not brought up to date. {refusal}"
            context.log(f"{text} {needs_right(LOG_RIGHT)}", "warning", task.name)
            return 0
        # These come first: a record that has any line counts as having all its older ones.
        for record in sorted(newcomers) if progress.since else ():
            older = reader.of_record(record).filter(pl.col("timestamp") < progress.since)
            with self._destination.transaction() as transaction:
                self._write(transaction, older, 0)
        while span:
            with self._destination.transaction() as transaction:
                self._write(transaction, span.lines, self._delete_span(transaction, span))
                self._save(transaction, progress := replace(progress, since=_resume_at(span)))
            span = next(spans, None)
        context.log(f"Lines added to '{LOG.name}': {self._added}", task=task.name)
        return self._added

    def _prepare(self, transaction: Transaction) -> _Progress:
        """Create the table if need be, and return where to read from."""
        db, connection, plan = self._db, transaction.connection, self._load.plan
        stored = plan.stored.sources[self._task.name]
        source = digest(stored.project_id, stored.hashes, self._has_details)
        progress = transaction.lasting_checkpoints(_SERIES).get(_PROGRESS, _Progress)
        if LOG.name not in db.relations(connection):
            key = db.quote_all(LOG.table.schema.primary_key)
            db.create_table(connection, LOG.table.schema, [f"PRIMARY KEY ({key})"])
            progress = None
        elif not self._context.options.adopt:
            transaction.ownership.require([LOG.name])
        transaction.ownership.take([LOG.name])
        if not self._has_details:
            withheld = "record_id <> '' AND details IS NOT NULL"
            db.execute(connection, f"UPDATE {self._name} SET details = NULL WHERE {withheld}")
        run = self._destination.load_id[2]
        # REDCap can delete a record's lines with it, which only reading them all again shows.
        if (
            not progress
            or progress.source != source
            or (plan.mode == "full" and progress.begun_by != run)
        ):
            return _Progress(source, run)
        return progress

    def _loaded_records(self, transaction: Transaction) -> Collection[str]:
        return loaded_fingerprints(transaction.connection, self._context.job.id, self._task.number)

    def _follow_filter(self, transaction: Transaction) -> Collection[str]:
        """Delete the lines of records that are not loaded, and return the loaded that have none."""
        db, connection = self._db, transaction.connection
        self._records = {"", *self._loaded_records(transaction)}
        query = f"SELECT DISTINCT record_id FROM {self._name}"
        held = set(db.execute(connection, query).scalars())
        delete_rows(db, connection, LOG.name, "record_id", sorted(held - self._records), {})
        return self._records - held - {""}

    def _delete_span(self, transaction: Transaction, span: Span) -> int:
        db, bounds = self._db, {">=": span.begin, "<": span.end}
        tests = [f"{db.quote('timestamp')} {op} '{at}'" for op, at in bounds.items() if at]
        sql = f"DELETE FROM {self._name} WHERE {' AND '.join(tests) or '1 = 1'}"
        return db.execute(transaction.connection, sql).rowcount

    def _write(self, transaction: Transaction, lines: pl.DataFrame, replaced: int) -> None:
        project = self._load.plan.stored.project(self._task.name)
        block_list = BlockList(transaction.connection, self._context.job.id, project)
        if forgotten := block_list.blocked(lines["record_id"].unique()):
            lines = lines.filter(~pl.col("record_id").is_in(list(forgotten)))
        if self._records is not None:
            lines = lines.filter(pl.col("record_id").is_in(list(self._records)))
        if not self._has_details:
            lines = lines.with_columns(pl.when(record_id="").then(pl.col("details")))
        if lines.height:
            lines = lines.with_columns(pl.col("timestamp").dt.to_string("%Y-%m-%d %H:%M:%S"))
            self._db.write(transaction.connection, LOG.name, lines)
        added = max(lines.height - replaced, 0)
        transaction.count({LOG.name: added})
        self._added += added

    def _save(self, transaction: Transaction, progress: _Progress) -> None:
        transaction.lasting_checkpoints(_SERIES).put(_PROGRESS, progress)


def _resume_at(span: Span) -> datetime:
    """Return a minute before which nothing more can be logged, in whatever zone the server is."""
    surely_past = (utc_now() + FURTHEST_BEHIND - OVERLAP).replace(second=0, microsecond=0)
    return min(span.end or datetime.max, surely_past.replace(tzinfo=None))
