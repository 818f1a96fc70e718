"""Runs a copy of a process for each row of its dynamic source."""

from collections.abc import Callable

from airflow_redcap_etl.core.errors import EtlError, counted
from airflow_redcap_etl.core.run import Result
from airflow_redcap_etl.formats.epts.job import EptsJob
from airflow_redcap_etl.formats.epts.load import outcomes
from airflow_redcap_etl.formats.epts.load.planning import Context, log, scope_of
from airflow_redcap_etl.formats.epts.plan.planner import DynamicRows, dynamic_rows

_SCOPES = "scope of copy"
RunJob = Callable[[EptsJob], dict[str, Result]]  # gives its steps' results


def _rows(context: Context, key: str | None = None) -> DynamicRows:
    assert context.job.config.dynamic_src_conf
    return dynamic_rows(scope_of(context), context.job.config.dynamic_src_conf, key)


def copies_of(context: Context) -> list[EptsJob]:
    return [context.job.copy_for(key, row) for key, row in _rows(context).items()]


def _keys(context: Context) -> list[str]:
    """Return the rows' keys, which are stored once. The rows are not, as they hold passwords."""
    return context.once("copies", list[str], lambda: list(_rows(context)))


def list_copies(context: Context) -> int:
    count = len(_keys(context))
    log(context, f"The dynamic source has {counted(count, 'row')}.")
    return count


def run_copy(context: Context, run_job: RunJob) -> Result:
    """Run the copy that the step's batch stands for or, in a dry run, all of them."""
    number = context.step.batch
    if context.is_dry:
        for copy in copies_of(context) if number == 0 else ():
            run_job(copy)
        return {}
    if number >= len(keys := _keys(context)):
        return {}
    if not set(range(number)) <= set(context.home.checkpoints(_SCOPES, str)):
        log(context, "An earlier row's process has not finished.", "warning")
    if (row := _rows(context, keys[number]).get(keys[number])) is None:
        raise EtlError(f"Row {number + 1} of the dynamic source is gone.", "Start a new run.")
    results = run_job(context.job.copy_for(keys[number], row))
    context.home.commit_once(_SCOPES, str, lambda _: results["finish"]["scope"], number)
    return outcomes.record(context, results["finalize"].get("outcomes", {}))


def total_outcomes(context: Context) -> Result:
    """Return the outcomes of all copies. If each of them was skipped, so is the whole."""
    if context.is_dry:
        return {}
    if set(context.home.checkpoints(_SCOPES, str).values()) == {"skipped"}:
        context.skip("The process has finished for every row of the dynamic source.")
    with context.home.reading() as snapshot:
        return outcomes.as_result(outcomes.of_run(snapshot))
