"""Runs one step of a process as an Airflow task."""

import logging
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

from airflow.sdk import BaseOperator, Context, conf
from airflow.sdk.exceptions import (
    AirflowException,
    AirflowFailException,
    AirflowRescheduleException,
    AirflowSkipException,
    AirflowTaskTimeout,
)

from airflow_redcap_etl import catalog
from airflow_redcap_etl.catalog.broken import broken_process
from airflow_redcap_etl.compat import is_task_test
from airflow_redcap_etl.core.connections import DagRun
from airflow_redcap_etl.core.errors import (
    BusyError,
    ConfigError,
    EtlError,
    StoppedError,
    SupersededError,
    error_text,
    may_pass,
    suggestion,
)
from airflow_redcap_etl.core.interpreter import tune_for_loading
from airflow_redcap_etl.core.process import NOTHING_TO_FETCH, MappedStep, Process, Step
from airflow_redcap_etl.core.run import Message, Resources, Result, Run, RunOptions, utc_now
from airflow_redcap_etl.core.tree import chosen_steps
from airflow_redcap_etl.hooks.connections import AirflowConnections
from airflow_redcap_etl.operators.dag_run import (
    FINAL_RESULT,
    RESULT_KEY,
    OtherSteps,
    task_name,
    upstream_results,
)
from airflow_redcap_etl.operators.ending import report_refusal, require_others_ended, run_final_step
from airflow_redcap_etl.operators.form import run_options
from airflow_redcap_etl.operators.handover import leave_cause, leave_dry_counts
from airflow_redcap_etl.operators.lineage import lineage_of
from airflow_redcap_etl.operators.stopping import TimedOutError, stoppable
from airflow_redcap_etl.operators.takeover import LEFT_TO_FINAL_TASK, run_steps_left
from airflow_redcap_etl.operators.task_test import ALL_BATCHES, is_bystander
from airflow_redcap_etl.runner import OptionError, open_run, timeout_text

PLAN_SUFFIX = "_plan"
_OWN_XCOM_KEYS = ("previous_cutoff", "new_cutoff")
_SECONDS_BETWEEN_PROGRESS = 10


class StepOperator(BaseOperator):
    """Runs the step ``step_id`` of the process in ``config``.

    Airflow stores an operator's arguments, so it gets names only and compiles the config itself.
    """

    ui_color = "#e3f1f0"

    def __init__(
        self,
        *,
        config: str,
        step_id: str,
        batch: int | None = None,
        batch_label: str = "",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.config = config
        self.step_id = step_id
        self.batch = batch
        self.batch_label = batch_label
        self._progress_logged_at = time.monotonic()
        self._has_ended_load = False

    def execute(self, context: Context) -> Any:
        if is_bystander(context["run_id"]):
            raise AirflowSkipException("This run exists only to test one task.")
        tune_for_loading()
        step = None
        try:
            process = self._load_process(context)
            step = self._step_of(process)
            return self._work(process, step, context)
        except (AirflowSkipException, AirflowFailException):
            raise
        except AirflowTaskTimeout as timeout:
            if self.execution_timeout:
                leave_cause(context, timeout_text(self.step_id, self.execution_timeout))
            raise timeout from None  # it may have interrupted the handling of another error
        except (Exception, StoppedError) as error:
            outcome = self._outcome_of(error, step)
            if not isinstance(outcome, AirflowRescheduleException):
                leave_cause(context, error_text(error))
        # Raised out here, it is not chained to the error, whose text may quote a record.
        raise outcome

    @property
    def _ends_run(self) -> bool:
        return self.is_teardown

    def _load_process(self, context: Context) -> Process:
        try:
            return catalog.load_process(Path(self.config))
        except ConfigError as error:
            if self._ends_run and (broken := broken_process(Path(self.config))):
                report_refusal(broken, context, str(error), "complete", self._log_message)
            raise

    def _read_form(self, process: Process, step: Step, context: Context) -> RunOptions:
        try:
            return run_options(process, context)
        except OptionError as error:
            if step.is_final:  # as partial, since it was no attempt at the usual load
                report_refusal(process, context, str(error), "partial", self._log_message)
            raise

    def _work(self, process: Process, step: Step, context: Context) -> Any:
        prefix = self.task_id.removesuffix(task_name(step.id))
        others = OtherSteps(context, process, step, prefix)
        if step.is_final:
            require_others_ended(process, others, context)
        options = self._read_form(process, step, context)
        _require_ready(process, step, others, options)
        with self._open_run(process, context, others, options, others.agree_on_run_id()) as run:
            if step.is_final:
                result = run_final_step(process, step, run, context, others)
                self._has_ended_load = not options.dry_run
            else:
                others.note_skipped_count(options.only)
                # In a DAG of the user's, their own tasks would be skipped along with ours.
                is_own_dag = context["ti"].dag_id == process.id and not prefix
                result = _run_steps_of_task(process, step, run, may_end_run=is_own_dag)
                if options.dry_run:
                    leave_dry_counts(context, run)
        for key in result.keys() & _OWN_XCOM_KEYS:
            if result[key] is not None:  # Airflow refuses a null, and gives one for a missing key
                context["ti"].xcom_push(key, result[key])
        if mapped := process.planned_by(step.id):
            context["ti"].xcom_push(RESULT_KEY, result)
            return _batches_of(process, mapped[0], result, options)
        return result

    @contextmanager
    def _open_run(
        self, process: Process, context: Context, others: OtherSteps, options: RunOptions, id: str
    ) -> Iterator[Run]:
        ti, final_task = context["ti"], others.prefix + task_name(process.steps[-1].id)
        dag_run = DagRun(ti.dag_id, ti.run_id, final_task, bool(options.only))
        with (
            Resources() as resources,
            stoppable(ti, self.step_id, self.execution_timeout) as require_active,
        ):
            yield Run(
                id=id,
                trigger=context["dag_run"].run_type.value,
                connections=AirflowConnections(dag_run),
                resources=resources,
                options=options,
                log=self._log_message,
                progress=self._log_progress,
                results=others,
                upstream=upstream_results(context) if process.settings.after else (),
                batch=self.batch,
                dag_run=dag_run,
                require_active=(lambda: None) if is_task_test() else require_active,
            )

    def get_openlineage_facets_on_complete(self, task_instance: Any) -> Any:
        if not self._has_ended_load:
            return None
        with open_run(AirflowConnections(), RunOptions(dry_run=True), self._log_message) as run:
            return lineage_of(catalog.load_process(Path(self.config)), run)

    def _step_of(self, process: Process) -> Step:
        steps = {step.id: step for step in process.steps}
        if self.step_id not in steps:
            raise EtlError(
                f"{self.config} has no step '{self.step_id}'.", suggestion(self.step_id, steps)
            )
        return steps[self.step_id]

    def _outcome_of(self, error: BaseException, step: Step | None) -> BaseException:
        """Return the exception that makes Airflow wait, retry or give up."""
        text = error_text(error)
        if isinstance(error, BusyError) and step and (step.may_wait or step.is_final):
            self.log.info("%s", text)
            interval = timedelta(seconds=conf.getfloat("redcap_etl", "wait_interval"))
            return AirflowRescheduleException(utc_now() + interval)  # type: ignore[no-untyped-call]
        if isinstance(error, EtlError | StoppedError):
            self.log.error("%s", text)
        else:
            self.log.error("%s\n%s", text, "".join(traceback.format_tb(error.__traceback__)))
        if isinstance(error, TimedOutError):
            return AirflowTaskTimeout(text)
        if (step and step.retry_policy) or (may_pass(error) and (step is None or step.retryable)):
            return AirflowException(text)
        return AirflowFailException(text)

    def _log_message(self, message: Message) -> None:
        self.log.log(logging.getLevelNamesMapping()[message.level.upper()], "%s", str(message))

    def _log_progress(self, done: int, total: int) -> None:
        now = time.monotonic()
        if now - self._progress_logged_at >= _SECONDS_BETWEEN_PROGRESS:
            self._progress_logged_at = now
            self.log.info("Done %d of %d.", done, total)


def _run_steps_of_task(process: Process, step: Step, run: Run, may_end_run: bool) -> Result:
    try:
        results = [each.run(run) for each in process.steps_in_task(step)]
    except SupersededError as error:
        if not error.can_start_over:
            raise
        run.log(Message("A later run has come between, so the final task starts this run over."))
        return LEFT_TO_FINAL_TASK
    result = {key: value for each in results for key, value in each.items()}
    if may_end_run and result.get(NOTHING_TO_FETCH) and not run.options.dry_run:
        run.log(Message("There is nothing to fetch, so this task ends the run."))
        return result | {FINAL_RESULT: run_steps_left(process, run)}
    return result


def _require_ready(process: Process, step: Step, others: OtherSteps, options: RunOptions) -> None:
    """Check what trigger rules cannot say."""
    if step.is_final:
        return
    if step.id not in chosen_steps(process, options.only):
        raise AirflowSkipException("This step is not among those that 'Only' names.")
    if others.state_of(process.steps[0].id) == "skipped":
        raise AirflowSkipException("The first step was skipped.")
    for needed in step.after if step.behind else ():
        if others.state_of(needed) in ("failed", "upstream_failed"):
            raise AirflowFailException(f"This step was not run, as '{needed}' did not succeed.")


def _batches_of(
    process: Process, step: MappedStep, planned: Result, options: RunOptions
) -> list[dict[str, Any]]:
    """Return the arguments of the step's tasks. With none, Airflow skips all but the final task."""
    if FINAL_RESULT in planned:
        return []
    if options.dry_run or step.id not in chosen_steps(process, options.only):
        return [ALL_BATCHES]
    batches = [0] if planned == LEFT_TO_FINAL_TASK else step.batches(planned)
    return [
        {"batch": batch, "batch_label": f"batch {number} of {len(batches)}"}
        for number, batch in enumerate(batches, start=1)
    ]


class PlanBatchesOperator(StepOperator):
    """Lists the batches of a step whose planning task returns those of another step.

    Airflow maps only over a task's whole return value, and one step may plan several others.
    """

    def _work(self, process: Process, step: Step, context: Context) -> list[dict[str, Any]]:
        assert isinstance(step, MappedStep)
        prefix = self.task_id.removesuffix(task_name(step.id) + PLAN_SUFFIX)
        others, options = OtherSteps(context, process, step, prefix), run_options(process, context)
        _require_ready(process, step, others, options)
        planned = {} if options.dry_run else others.get(step.planned_by)
        if planned is None:
            raise EtlError(
                f"'{step.planned_by}' has left no plan for '{step.id}'.",
                "Clear that task and those downstream of it.",
            )
        return _batches_of(process, step, planned, options)
