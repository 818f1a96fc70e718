"""Decides whether a process runs again, carries on or is skipped, and marks it as finished."""

from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.core.run import Result
from airflow_redcap_etl.engine.table_sizes import known_sizes
from airflow_redcap_etl.engine.transaction import Transaction
from airflow_redcap_etl.formats.epts.load import outcomes
from airflow_redcap_etl.formats.epts.load.attempt import Attempt
from airflow_redcap_etl.formats.epts.load.history import forget_temporary_history
from airflow_redcap_etl.formats.epts.load.incremental import period_of, why_full
from airflow_redcap_etl.formats.epts.load.output import remove_parts
from airflow_redcap_etl.formats.epts.load.planning import Context, awaits_database, log, source_of
from airflow_redcap_etl.formats.epts.load.user_sql import run_finalizer
from airflow_redcap_etl.formats.epts.load.validation import validate
from airflow_redcap_etl.formats.epts.plan.keys import digest

FINISHED = (
    "It has finished before, and is not reRunable. A full run, or 'state reset', runs it again."
)


def begin(context: Context) -> Result:
    if context.is_dry:
        if awaits_database(context):
            log(context, "The destination does not exist yet, so there is nothing more to try.")
        return {}
    if _is_finished(context):
        context.skip(FINISHED)
        return {}
    job, source, window = context.job, source_of(context), context.window
    reason = why_full(context) if job.is_incremental else None
    if not job.is_dynamic:
        window = Attempt(context).begin(digest(source.db.address.place))
    period = period_of(context, window)
    if job.is_incremental and not context.options.is_partial:
        since = period and f"Reading the rows dated {period.start} or later."
        log(context, since or f"Reading every row, as {reason or 'a full run was asked for'}.")
    with context.home.transaction() as transaction:
        mode = "backfill" if context.options.is_backfill else "incremental" if period else "full"
        transaction.describe_run(mode=mode, **vars(window))
    return window.as_result()


def _is_finished(context: Context) -> bool:
    job, options = context.job, context.options
    runs_again = job.config.re_runable or job.settings.incremental
    if runs_again or options.full or options.is_backfill or job.is_dynamic:
        return False
    # An attempt is under way after a full run that failed.
    return context.home.state().last_full_load is not None and not Attempt(context).is_under_way


def finalize(context: Context) -> Result:
    """Run the finalizer once in the attempt, and return the outcomes of all its operations."""
    if context.is_dry:
        run_finalizer(context)
        return {}

    def run() -> bool:
        validate(context, "AFTER_LOAD")
        run_finalizer(context)
        return True

    attempt = Attempt(context)
    for each in context.job.passes:
        if not (each.operation.only_prepares or attempt.has_verified(each)):
            cause = f"The operation '{each.name}' has not been verified."
            raise EtlError(cause, "Clear the tasks marked as successful by hand.")
    attempt.once("finalized", bool, run)
    remove_parts(context)
    with context.home.reading() as snapshot:
        return outcomes.as_result(outcomes.of_run(snapshot))


def mark_finished(context: Context, transaction: Transaction) -> None:
    """End the attempt, in the transaction that records the run as a success."""
    attempt = Attempt(context)
    if context.job.destination:
        forget_temporary_history(transaction, attempt.token)
    transaction.save_table_rows(known_sizes(transaction))
    transaction.lasting_checkpoints(attempt.series).forget()
