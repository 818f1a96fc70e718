"""The one transaction that runs an organisation's scripts, each for the changes it has not seen."""

from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace

from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.core.run import Result
from airflow_redcap_etl.engine.context import RunContext
from airflow_redcap_etl.engine.transaction import Snapshot, Transaction
from airflow_redcap_etl.formats.avni.coverage import BEGINNING, Coverage, Coverages, Span
from airflow_redcap_etl.formats.avni.cutoffs import window
from airflow_redcap_etl.formats.avni.job import AvniJob
from airflow_redcap_etl.formats.avni.organisation import SyncStatus
from airflow_redcap_etl.formats.avni.reports import Reports

SYNCED = "synced"


class Synced(Struct, frozen=True):
    """The checkpoint that commits with the scripts' work."""

    rows: dict[str, int]  # how many each table has gained
    had_nothing_to_do: bool


def sync(context: RunContext[AvniJob]) -> Result:
    home = context.home
    if context.is_dry:
        if context.options.commit:
            raise EtlError(
                "Avni's scripts run only together with the move of their cutoff.", "Start a run."
            )
        new_cutoff = window(context).new_cutoff
        with home.reading(session=True) as snapshot:
            return {"rows": _Sync(context, snapshot, new_cutoff).run_scripts()}
    if (synced := home.checkpoint(SYNCED, Synced)) is None:
        with home.transaction(exclusive=True) as transaction:
            SyncStatus(context.job, home.db, transaction.connection).create()
        with home.session_transaction() as transaction:
            work = _Sync(context, transaction, context.window.new_cutoff)
            synced = work.record(transaction, work.run_scripts())
            transaction.checkpoints.add(SYNCED, synced)
    if synced.had_nothing_to_do:
        context.skip("The source tables have not been loaded again since the last run.")
    return {"rows": synced.rows}


class _Sync:
    def __init__(self, context: RunContext[AvniJob], snapshot: Snapshot, new: datetime) -> None:
        self._context, self._snapshot, self._new = context, snapshot, new
        self._is_backfill = context.options.is_backfill
        self._is_repeatable = context.job.settings.sql_is_repeatable
        self._reports = Reports(context, snapshot)
        self._status = SyncStatus(context.job, snapshot.db, snapshot.connection)
        self._stored = self._status.read(lock=not context.is_dry)
        self._shared = self._stored or BEGINNING
        self._state = snapshot.state()
        self._known = self._state.details_as(Coverages)
        self._new_tables: Coverages = {}
        # The scripts change these two, which are then stored.
        self._coverages: Coverages = {}
        self._counts: dict[str, int] = {}

    def run_scripts(self) -> dict[str, int]:
        """Create and fill the report tables, and return the rows that each has gained."""
        reports, snapshot = self._reports, self._snapshot
        reports.require_ownership()
        lacks_cutoff = not self._stored and (self._state.cutoff or self._status.may_hold_others())
        with snapshot.db.scripting(snapshot.connection, reports.schema, reports.zone):
            reports.create(self._record_new_table)
            before = reports.counts()
            if lacks_cutoff:
                self._refuse_starting_over(before)
            coverages = {t.lower(): self._coverage(t, before) for t in reports.scripts.tables}
            spans = {table: self._spans(each) for table, each in coverages.items()}
            reports.fill(spans)
            self._counts = reports.counts() if reports.has_run_sql else before
        self._coverages = {t: self._advanced(each, spans[t]) for t, each in coverages.items()}
        return {t: max(count - before.get(t, 0), 0) for t, count in self._counts.items()}

    def record(self, transaction: Transaction, rows: dict[str, int]) -> Synced:
        """Move Avni's cutoff, and store what each table has now seen."""
        reports = self._reports
        reports.take_ownership()
        if not self._is_backfill:
            self._status.write(max(self._shared, self._new))
        left = {table: each.left_at(self._shared) for table, each in (self._known or {}).items()}
        transaction.save_details(left | self._coverages)
        transaction.save_table_rows(self._counts)
        transaction.count(rows)
        transaction.describe_run(
            mode="backfill" if self._is_backfill else "incremental" if self._stored else "full",
            reason=reports.rebuilt and f"'{reports.rebuilt}' was rebuilt",
        )
        # Skip only if a complete run has reached this cutoff. The last may have died at its end.
        is_reached = self._state.cutoff is not None and self._state.cutoff >= self._new
        return Synced(rows, is_reached and not (reports.has_run_sql or reports.rebuilt))

    def _record_new_table(self, table: str) -> None:
        """Mark a table as new before DDL that commits by itself, in case this run then fails."""
        if self._context.is_dry or self._snapshot.db.capabilities.has_transactional_ddl:
            return
        known = self._known or {name.lower(): Coverage() for name in self._reports.scripts.tables}
        self._new_tables[table.lower()] = replace(known.get(table.lower(), Coverage()), is_new=True)
        with self._context.home.transaction() as transaction:
            transaction.save_details(known | self._new_tables)

    def _refuse_starting_over(self, counts: dict[str, int]) -> None:
        reports = self._reports
        spared = {reports.rebuilt, *reports.created}
        filled = [
            table
            for table, _, inserts in reports.scripts.dml
            if inserts and counts.get(table) and table not in spared
        ]
        if filled and not self._is_repeatable and not self._is_backfill:
            raise EtlError(
                f"'{filled[0]}' has rows, but {self._status.name} has no cutoff for"
                f" '{self._context.job.db_user}', so all of them would be inserted again.",
                "Set db_user to the organisation's database user, give the cutoff with"
                f" 'redcap-etl state set', or use {self._rebuild_option}.",
            )

    @property
    def _rebuild_option(self) -> str:
        return self._context.run.option_name("rebuild")

    def _coverage(self, table: str, counts: dict[str, int]) -> Coverage:
        """Return what a table has seen. A new one is filled from 1970 only if it is empty."""
        known, is_created = (self._known or {}).get(table.lower()), table in self._reports.created
        is_new = is_created or (known.is_new if known else self._known is not None)
        is_empty = counts.get(table, 0 if self._context.is_dry and is_created else None) == 0
        if table == self._reports.rebuilt or (is_new and is_empty):
            return Coverage(behind=BEGINNING)
        if is_new and self._shared > BEGINNING:
            text = f"'{table}' is new but not an empty table, so it gets later changes only."
            self._context.log(f"{text} For its history, use {self._rebuild_option}.", "warning")
        return replace(known, is_new=False) if known else Coverage()

    def _spans(self, coverage: Coverage) -> list[Span]:
        shared = self._shared
        if not self._is_backfill:
            unseen = coverage.unseen(shared, (BEGINNING, max(shared, self._new)))
            return unseen or ([(shared, shared)] if self._is_repeatable else [])
        span = (self._context.options.start or BEGINNING, self._new)
        if span[0] >= span[1]:
            return []
        if not self._is_repeatable and coverage.unseen(shared, span) != [span]:
            raise EtlError(
                "Some of this interval has been loaded, and its rows would be inserted again.",
                f"Name the table in {self._rebuild_option}, or set sql_is_repeatable if the scripts"
                " can run twice.",
            )
        return [span]

    def _advanced(self, coverage: Coverage, spans: list[Span]) -> Coverage:
        if not self._is_backfill:
            return coverage.up_to(max(self._shared, self._new))
        # A backfill moves no cutoff, so a later run must know to step over it.
        return coverage.with_span(spans[0]) if spans else coverage
