"""The steps of a REDCap process. Their work is in ``load``, imported only when one runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from airflow_redcap_etl.core.errors import BusyError
from airflow_redcap_etl.core.process import MappedStep
from airflow_redcap_etl.core.run import Result, Run
from airflow_redcap_etl.core.status import RunRecord
from airflow_redcap_etl.engine.steps import Finish, JobStep, Start
from airflow_redcap_etl.formats.redcap.config import TaskConfig
from airflow_redcap_etl.formats.redcap.job import RedcapJob

if TYPE_CHECKING:
    from airflow_redcap_etl.engine.transaction import Snapshot, Transaction
    from airflow_redcap_etl.formats.redcap.load.connections import Context


class RedcapStep(JobStep[RedcapJob]):
    """A step whose messages and failure also reach REDCap-ETL's log file and log tables."""

    def run(self, run: Run) -> Result:
        from airflow_redcap_etl.formats.redcap.load.run_log import RunLog

        with RunLog(self.job, run).recording() as logged:
            return super().run(logged)


class RedcapStart(RedcapStep, Start[RedcapJob]):
    def check(self, context: "Context") -> None:
        from airflow_redcap_etl.formats.redcap.load.starting import check

        check(context)

    def perform(self, context: "Context") -> Result:
        from airflow_redcap_etl.formats.redcap.load.starting import begin

        begin(context)
        return {}


@dataclass(frozen=True, kw_only=True)
class RunSql(RedcapStep):
    """Runs every task's pre- or post-processing SQL on the live tables."""

    after_load: bool

    kind = "sql"
    retryable = False

    def perform(self, context: "Context") -> Result:
        from airflow_redcap_etl.formats.redcap.load.user_sql import run_sql

        return run_sql(context, self.after_load)


class MergeSchema(RedcapStep):
    """Reads the projects, decides what to load, and creates the staging tables."""

    kind = "merge_schema"

    def perform(self, context: "Context") -> Result:
        from airflow_redcap_etl.formats.redcap.load.preparing import prepare

        return prepare(context)


@dataclass(frozen=True, kw_only=True)
class Load(RedcapStep, MappedStep):
    """Extracts, transforms and stages one batch of one task's records."""

    task: TaskConfig

    kind = "load"

    def perform(self, context: "Context") -> Result:
        from airflow_redcap_etl.formats.redcap.load.batches import load_batch

        return load_batch(context, self.task)


class CreateKeys(RedcapStep):
    """Checks that every batch is in, and adds primary and foreign keys."""

    kind = "create_keys"

    def perform(self, context: "Context") -> Result:
        from airflow_redcap_etl.formats.redcap.load.publishing import create_keys

        return create_keys(context)


class Publish(RedcapStep):
    """Makes all of a database's tables visible at once."""

    kind = "publish"
    shares_task = True

    def perform(self, context: "Context") -> Result:
        from airflow_redcap_etl.formats.redcap.load.publishing import publish

        return publish(context)


class LoadLog(RedcapStep):
    """Adds the new lines of REDCap's log to its table."""

    kind = "load_log"

    def perform(self, context: "Context") -> Result:
        from airflow_redcap_etl.formats.redcap.load.audit_log import load_log

        return load_log(context)


class RedcapFinish(Finish[RedcapJob]):
    def on_success(self, context: "Context", transaction: "Transaction") -> None:
        if context.options.cut:
            from airflow_redcap_etl.formats.redcap.load.history.cuts import take_cut_of_run

            take_cut_of_run(context, transaction)

    def release_runs(
        self, context: "Context", snapshot: "Snapshot", expired: Sequence[RunRecord]
    ) -> Sequence[RunRecord]:
        from airflow_redcap_etl.formats.redcap.load.run_log import release_runs

        return release_runs(context, snapshot, expired)

    def run(self, run: Run) -> Result:
        from airflow_redcap_etl.formats.redcap.load.run_log import RunLog

        log = RunLog(self.job, run)
        try:
            with log.recording() as logged:
                result = super().run(logged)
        except BusyError:
            raise
        except Exception:
            log.end(succeeded=False)
            raise
        log.end(succeeded=not run.failed)
        return result
