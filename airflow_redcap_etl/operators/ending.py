"""What the final task adds to its step: the report, the alerts and the asset's event."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import msgspec
from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowSkipException

from airflow_redcap_etl import compat
from airflow_redcap_etl.alerts import announce, report_of
from airflow_redcap_etl.core.errors import (
    BusyError,
    EtlError,
    StoppedError,
    SupersededError,
    error_text,
    may_pass,
)
from airflow_redcap_etl.core.process import Process, Step
from airflow_redcap_etl.core.run import Message, Result, Run, RunOptions
from airflow_redcap_etl.core.status import Scope
from airflow_redcap_etl.hooks.connections import AirflowConnections
from airflow_redcap_etl.hooks.dag_runs import FINISHED
from airflow_redcap_etl.operators.dag_run import OtherSteps
from airflow_redcap_etl.operators.form import is_dry_run
from airflow_redcap_etl.operators.handover import failure_cause, gather_dry_counts
from airflow_redcap_etl.operators.takeover import EarlierTry, run_steps_left
from airflow_redcap_etl.runner import OnLog, open_run, warn_if_nothing_selected

REPORT_KEY = "report"
_EVENT_KEYS = ("rows", "rejects", "cutoff")


def require_others_ended(process: Process, others: OtherSteps, context: Context) -> None:
    states = others.states()
    if states - FINISHED:  # a task was cleared, and those between it and this one were not
        raise BusyError("Other tasks of this run have not ended yet.")
    # In the process's own DAG there is no branch to skip it, so someone has marked the run.
    if states == {"skipped"} and context["ti"].dag_id != process.id:
        raise AirflowSkipException("Every other step was skipped.")


def run_final_step(
    process: Process, step: Step, run: Run, context: Context, others: OtherSteps
) -> Result:
    if (ended := others.result_of_early_end()) is not None:
        return end_and_report(process, run, context, lambda: ended)
    earlier, skipped = EarlierTry(context, others), others.count_skipped(run.options.only)
    has_failures = bool(others.states() - {"success", "skipped"})
    run = replace(run, failed=has_failures or bool(skipped and not earlier.has_reported(skipped)))
    if has_failures:
        run = replace(run, failure_cause=failure_cause(context, others.prefix))
    if run.options.dry_run:
        gather_dry_counts(context, others.prefix, run)
    result = end_and_report(
        process, run, context, partial(_end_run, process, step, run, earlier, skipped)
    )
    if run.failed:
        if skipped:
            earlier.save(skipped)
        # A green final task would be left out when the failed ones are cleared.
        raise EtlError(
            "The run failed in an earlier task." if has_failures else "The run was stopped.",
            "To resume it, clear its failed tasks.",
        )
    earlier.forget()
    return result


def fails_for_good(error: BaseException, context: Context) -> bool:
    """Say whether Airflow will neither retry the task after this error nor let it wait."""
    ti = context["ti"]
    will_retry = may_pass(error) and ti.try_number <= ti.max_tries
    return not (will_retry or isinstance(error, BusyError))


def end_and_report(
    process: Process, run: Run, context: Context, end: Callable[[], Result]
) -> Result:
    """Call ``end``, report how the run went, and let only a complete load emit an asset event."""
    try:
        result = end()
    except (Exception, StoppedError) as error:
        if fails_for_good(error, context):
            _report(process, run, context, {}, error_text(error))
        raise
    if not _report(process, run, context, result, None):
        compat.cancel_asset_events(context["task"])
    for asset in context["task"].outlets:
        context["outlet_events"][asset].extra = {key: result.get(key) for key in _EVENT_KEYS}
    return result


def _end_run(process: Process, step: Step, run: Run, earlier: EarlierTry, skipped: int) -> Result:
    if run.failed or not (skipped or earlier.has_taken_over):
        try:
            return step.run(run)
        except SupersededError as error:
            if run.failed or not error.can_start_over:
                step.run(replace(run, failed=True))  # once it has ended, it can start over
                raise
    earlier.save(skipped, has_taken_over=True)
    run.log(Message("This task runs the steps that are left, as Airflow will not."))
    return run_steps_left(process, run)


def report_refusal(
    process: Process, context: Context, error: str, scope: Scope, log: OnLog
) -> None:
    """Report a run that could not begin, because its config is broken or its form was refused."""
    ti, options = context["ti"], RunOptions(dry_run=is_dry_run(context))
    with open_run(AirflowConnections(), options, log) as opened:
        trigger = context["dag_run"].run_type.value
        run = replace(opened, id=f"{ti.dag_id}/{ti.run_id}", trigger=trigger, in_one_process=False)
        _report(process, run, context, {} if options.dry_run else {"scope": scope}, error)


def _report(
    process: Process, run: Run, context: Context, result: Result, error: str | None
) -> bool:
    """Tell people and the Loads pages how the run ended, and say whether it was complete."""
    report, is_dry = report_of(process, run, result, error), run.options.dry_run
    if not compat.is_task_test():  # which may have borrowed a real run
        context["ti"].xcom_push(REPORT_KEY, msgspec.to_builtins(report))
    if not is_dry:
        announce(process, run, report)
    for table, count in report.rows.items():
        run.log(Message(f"Rows {'found for' if is_dry else 'written to'} {table}: {count:,}"))
    if report.rejects:
        kind = "Values that would be rejected" if is_dry else "Rejects, kept in _etl_rejects"
        run.log(Message(f"{kind}: {report.rejects:,}", "warning"))
    if report.succeeded:
        warn_if_nothing_selected(run, result)
    elif run.failed:
        run.log(Message(f"The run failed: {report.error}", "error"))
    return report.is_complete and not is_dry
