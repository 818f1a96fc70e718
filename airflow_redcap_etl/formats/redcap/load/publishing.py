"""The create_keys and publish steps."""

from collections.abc import Iterable
from functools import partial

from msgspec.structs import replace

from airflow_redcap_etl.core.errors import EtlError, counted
from airflow_redcap_etl.core.run import Result
from airflow_redcap_etl.engine.transaction import Counts, Transaction
from airflow_redcap_etl.formats.redcap.load import observations
from airflow_redcap_etl.formats.redcap.load.changes import may_shrink, refuse_emptied
from airflow_redcap_etl.formats.redcap.load.compare import describe_drift
from airflow_redcap_etl.formats.redcap.load.connections import Context, loaded_databases
from airflow_redcap_etl.formats.redcap.load.history import recording
from airflow_redcap_etl.formats.redcap.load.issue_counts import count_issues, describe_issues
from airflow_redcap_etl.formats.redcap.load.plan import BatchCounts
from airflow_redcap_etl.formats.redcap.load.preparing import load_of
from airflow_redcap_etl.formats.redcap.load.retired import remove_records
from airflow_redcap_etl.formats.redcap.load.staged_load import StagedLoad
from airflow_redcap_etl.formats.redcap.load.system_tables import shared_rows
from airflow_redcap_etl.formats.redcap.load.uploads import remove_unlisted_files
from airflow_redcap_etl.formats.redcap.tidy.tables import LOG


def create_keys(context: Context) -> Result:
    def add_keys(load: StagedLoad, transaction: Transaction) -> bool:
        load.staging.add_keys(transaction.connection)
        return True

    for load in _loads(context):
        _staged_counts(load)
        load.destination.commit_once("keys", bool, partial(add_keys, load))
    return {}


def publish(context: Context) -> Result:
    publications = [Publication(load) for load in _loads(context)]
    for each in publications:  # all are checked before any is changed
        each.check()
    total = Counts.total([each.publish() for each in publications])
    return {"rows": total.rows, "rejects": total.rejects}


def _loads(context: Context) -> list[StagedLoad]:
    """Return the loads that have staged rows, of which a dry run has none."""
    return [] if context.is_dry else [load_of(context, d) for d in loaded_databases(context)]


def _staged_counts(load: StagedLoad) -> dict[str, BatchCounts]:
    """Return what each task has staged. Fail unless that is all of its batches."""
    with load.destination.reading() as snapshot:
        batches = load.batch_counts(snapshot)
    for name, done in batches.items():
        if missing := load.plan.sources[name].batches - len(done):
            step = load.context.job.load_steps.get(name, name)
            cause = f"'{step}' has not loaded {missing} of its batches."
            raise EtlError(cause, "Clear that task, with downstream.")
    return {name: BatchCounts.total(done) for name, done in batches.items()}


class Publication:
    """Makes one database's load visible, together with all that describes it."""

    def __init__(self, load: StagedLoad) -> None:
        self._load, self._plan = load, load.plan
        self._by_task = _staged_counts(load)
        self._total = BatchCounts.total(self._by_task.values())
        self._may_shrink = may_shrink(load.context)
        self._drift = ""
        self._issues: dict[str, int] = {}

    def check(self) -> None:
        """Compare the staged tables with the live ones that they are about to replace."""
        load, db = self._load, self._load.db
        if not self._plan.replaces_all or load.writer.published(Counts) is not None:
            return
        with db.reading() as connection:
            if load.staging.has_switched(connection):
                return
            if not self._may_shrink:
                live, rows = db.published(connection), self._total.rows
                empty = [name for name in rows if not rows[name] and db.normalise(name) in live]
                refuse_emptied([n for n in self._guarded(empty) if db.count(connection, n)])
            if self._plan.reports_drift:
                self._drift = "; ".join(describe_drift(connection, load))

    def publish(self) -> Counts:
        writer = self._load.writer
        if (counts := writer.published(Counts)) is None:
            counts = writer.publish(Counts, self._commit_state, partial(shared_rows, self._plan))
            self._report()
        remove_unlisted_files(self._load)
        return counts

    def _commit_state(self, transaction: Transaction) -> Counts:
        """Bring all else in line with the live tables, in the transaction that changed them."""
        load, plan, connection = self._load, self._plan, transaction.connection
        table_rows = self._total.rows if plan.replaces_all else self._merged_rows(transaction)
        # After the switch, as the old child tables may point at a parent that is now retired.
        remove_records(load.db, connection, plan.removals)
        load.records.publish(connection, plan.replaces_all)
        transaction.rejects.publish(load.rejects, None if plan.replaces_all else load.records.table)
        transaction.rejects.expose(load.staging)
        observed, observation_count = observations.publish(connection, load)
        recording.publish(connection, load)

        ownership = transaction.ownership
        kept = [LOG.name, *(table.name for table in plan.layout.tables)]  # the log has its own step
        ownership.release(ownership.owned() - set(map(ownership.key, kept)))
        transaction.save_table_rows(table_rows)
        transaction.save_details(replace(plan.stored, observations=observation_count))
        if plan.reports_drift:
            transaction.describe_run(reason=f"{plan.reason}. {self._drift_found()}")
        if plan.stored.is_tidy:
            self._issues = count_issues(transaction)
            transaction.describe_run(issues=self._issues)
        counts = Counts(self._total.rows | observed, self._total.rejects)
        transaction.count(counts.rows, counts.rejects)
        return counts

    def _merged_rows(self, transaction: Transaction) -> dict[str, int]:
        before = transaction.state().table_rows or {}
        rows = self._plan.stored.live_rows(transaction)
        if not self._may_shrink:
            refuse_emptied([n for n in self._guarded(rows) if before.get(n) and not rows[n]])
        return rows

    def _guarded(self, tables: Iterable[str]) -> list[str]:
        """Leave out the tidy layout's own tables, as it is no loss when the last issue goes."""
        plans = (plan for source in self._plan.sources.values() for plan in source.schema.plans)
        own = {plan.name for plan in plans if plan.natural_key and not plan.form}
        return [name for name in tables if name not in own]

    def _drift_found(self) -> str:
        return f"Drift corrected: {self._drift}" if self._drift else "No drift was found"

    def _report(self) -> None:
        log, plan = self._load.context.log, self._plan
        if plan.reports_drift:
            log(f"{self._drift_found()}.", "warning" if self._drift else "info")
        for table in () if plan.in_place or plan.stored.is_tidy else plan.layout.tables:
            log(f"Created table '{table.name}'", task=next(iter(plan.sources)))
        if self._issues:
            log(describe_issues(self._issues))
        for task, counts in self._by_task.items():
            for text in counts.warnings:
                log(text, "warning", task)
            if not plan.stored.is_tidy:  # these are lines of REDCap-ETL's log
                for name, count in counts.rows.items():
                    log(f"Rows loaded for table '{name}': {count}", task=task)
                log(f"Number of record events transformed: {counts.events}", task=task)
            if counts.rejects:
                text = f"{counts.rejects:,} values do not fit their columns. They are"
                text = "1 value does not fit its column. It is" if counts.rejects == 1 else text
                log(f"{text} in _etl_rejects.", "warning", task)
            if counts.guarded_cells:
                text = (
                    f"{counted(counts.guarded_cells, 'cell')} that a spreadsheet would run as a"
                    " formula got a leading apostrophe. To prevent that, set csv_exact."
                )
                log(text, "warning", task)
