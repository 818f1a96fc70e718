"""The steps of a tree. Their work is in ``load``, which is imported only when one of them runs."""

from abc import abstractmethod
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from airflow_redcap_etl.core.errors import BusyError, EtlError, raise_on_errors
from airflow_redcap_etl.core.process import Step
from airflow_redcap_etl.core.run import Result, Run, Window
from airflow_redcap_etl.core.tree import Subtree, matches, steps_in
from airflow_redcap_etl.engine.steps import Finish, JobStep, Start
from airflow_redcap_etl.formats.petl import leaves
from airflow_redcap_etl.formats.petl.job import PetlContext, PetlJob
from airflow_redcap_etl.formats.petl.masking import without_secrets

if TYPE_CHECKING:
    from airflow_redcap_etl.engine.transaction import Transaction

L = TypeVar("L", bound=leaves.Leaf)


def _reach_home(job: PetlJob, run: Run) -> None:
    """Make sure that this task finds the run's record."""
    from airflow_redcap_etl.formats.petl.load.containers import start_home

    start_home(job, run)  # its container is stopped, if this is a finished run's cleared task
    if job.is_recorded_locally and run.dag_run and not run.failed:
        PetlStart(id="start", job=job).run(run)  # the first task may have run on another machine


@dataclass(frozen=True, kw_only=True)
class LeafStep(JobStep[PetlJob], Generic[L]):
    """Runs a job that does work of its own. There is a subclass for each such type of job."""

    leaf: L = field(repr=False)

    leaf_type: ClassVar[type[leaves.Leaf]]

    @abstractmethod
    def execute(self, context: PetlContext) -> int | None:
        """Do the job. Return how many rows it loaded into its table, if that is its work."""

    def is_repeatable(self) -> bool:
        """Say whether it can run again without removing rows that a later job adds only once."""
        leaf = self.leaf
        return leaf.is_repeatable and not any(
            not later.is_repeatable and later.fills_table_of(leaf)
            for later in self.job.leaves_after(leaf)
        )

    def run(self, run: Run) -> Result:
        _reach_home(self.job, run)
        return super().run(replace(run, log=lambda said: run.log(replace(said, task=self.id))))

    def perform(self, context: PetlContext) -> Result:
        from airflow_redcap_etl.formats.petl.load.containers import running

        with running(context, self.leaf):
            try:
                rows = self.execute(context)
            except EtlError as error:  # a server's message may quote SQL that holds a parameter
                place = "" if isinstance(error, BusyError) else f"{self.id}: "
                error.args = (place + without_secrets(str(error), self.leaf, self.job.application),)
                raise
        return {"rows": {} if rows is None else {self.leaf.table: rows}}

    def forget(self, run: Run) -> None:
        """Have the job run again, unless that could undo later work which is done only once."""
        from airflow_redcap_etl.engine.lifecycle import step_outcomes

        begun, later = step_outcomes(self.job, run), self.job.leaves_after(self.leaf)
        if self.is_repeatable() and all(each.is_repeatable for each in later if each.id in begun):
            super().forget(run)


class ImportStep(LeafStep[leaves.Import]):
    def execute(self, context: PetlContext) -> int | None:
        from airflow_redcap_etl.formats.petl.load.imports import run_import

        return run_import(self.leaf, context)


class BulkImportStep(ImportStep):
    kind = "sqlserver-bulk-import"
    leaf_type = leaves.BulkImport


class SqlTransferStep(ImportStep):
    kind = "sql-transfer"
    leaf_type = leaves.SqlTransfer


class SqlExecutionStep(LeafStep[leaves.SqlExecution]):
    kind = "sql-execution"
    leaf_type = leaves.SqlExecution
    retryable = False

    def execute(self, context: PetlContext) -> None:
        from airflow_redcap_etl.formats.petl.load.scripts import run_scripts

        run_scripts(self.leaf, context)


class CreateTableStep(LeafStep[leaves.CreateTable]):
    kind = "create-table"
    leaf_type = leaves.CreateTable

    def execute(self, context: PetlContext) -> None:
        from airflow_redcap_etl.formats.petl.load.create_table import create_table

        create_table(self.leaf, context)


class KettleStep(LeafStep[leaves.Kettle]):
    kind = "pentaho-job"
    leaf_type = leaves.Kettle
    retryable = False

    def execute(self, context: PetlContext) -> None:
        from airflow_redcap_etl.formats.petl.load.kettle import run_kettle

        run_kettle(self.leaf, context)


LEAF_TYPES: dict[str, type[LeafStep[Any]]] = {
    step.kind: step
    for step in (BulkImportStep, SqlTransferStep, SqlExecutionStep, CreateTableStep, KettleStep)
}


@dataclass(frozen=True, kw_only=True)
class Collapsed(Subtree):
    """Runs a container as one task, which resumes at its failed leaf."""

    job: PetlJob = field(repr=False)

    kind = "subtree"
    may_wait = True

    def run(self, run: Run) -> Result:
        from airflow_redcap_etl.core.execution import persist, run_tree
        from airflow_redcap_etl.engine.lifecycle import forget_step, step_outcomes

        job, only = self.job, run.options.only
        steps = [step for step in steps_in(self.group) if not only or matches(step.id, only)]
        chosen = {step.id for step in steps}
        results: dict[str, Result] = {}

        def run_step(step: Step, run: Run) -> None:
            run.progress(len(results), len(steps))
            if step.id in chosen:
                results[step.id] = persist(
                    step, run, job.settings.retries_or_default, lambda: step.run(run)
                )

        _reach_home(job, run)
        outcomes = step_outcomes(job, run)
        if not run.options.resume and all(outcomes.get(id) == "success" for id in chosen):
            for step in steps:  # the task was cleared after it had succeeded
                if isinstance(step, JobStep) and step.is_repeatable():
                    forget_step(job, run, step.id)
        run_tree(self.group, replace(run, options=replace(run.options, resume=True)), run_step)
        rows: Counter[str] = Counter()
        for result in results.values():
            rows.update(result.get("rows", {}))
        return {"rows": dict(rows)}


class PetlStart(Start[PetlJob]):
    """Waits until no other PETL job is running, and records the run."""

    def run(self, run: Run) -> Result:
        from airflow_redcap_etl.formats.petl.load.containers import start_home

        start_home(self.job, run)
        return super().run(run)

    def check(self, context: PetlContext) -> None:
        from airflow_redcap_etl.formats.petl.load.inspection import foreign_sql

        raise_on_errors(foreign_sql(context))

    def window(self, context: PetlContext) -> Window:
        return Window(None, context.started_at)  # a tree keeps its own watermarks

    def perform(self, context: PetlContext) -> Result:
        from airflow_redcap_etl.formats.petl.load.containers import reset_started

        if not context.is_dry:
            reset_started(context)
            if only := context.options.only:
                with context.home.transaction() as transaction:
                    transaction.describe_run(reason=f"Only {', '.join(only)}.")
        return {}


class PetlFinish(Finish[PetlJob]):
    """Records the outcome, and stops the containers that the run started."""

    def run(self, run: Run) -> Result:
        from airflow_redcap_etl.formats.petl.load.containers import stopping_all

        # Other machines have their own records, so only Airflow knows which tasks are done.
        is_spread = self.job.is_recorded_locally and run.dag_run is not None
        with stopping_all(self.job, run):
            if is_spread:
                _reach_home(self.job, run)
            return Finish.run(replace(self, steps=()) if is_spread else self, run)

    def on_success(self, context: PetlContext, transaction: "Transaction") -> None:
        from airflow_redcap_etl.engine.table_sizes import known_sizes

        transaction.save_table_rows(known_sizes(transaction))
