"""The steps of a REDCap process. Their work is in ``load``, imported only when one runs."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from airflow_redcap_etl.core.process import MappedStep, Step
from airflow_redcap_etl.core.run import Result, Run
from airflow_redcap_etl.formats.redcap.config import TaskConfig
from airflow_redcap_etl.formats.redcap.job import Job

if TYPE_CHECKING:
    from airflow_redcap_etl.formats.redcap.load.session import Session


@dataclass(frozen=True, kw_only=True)
class RedcapStep(Step):
    job: Job

    holds_lease: ClassVar[bool] = True

    def run(self, run: Run) -> Result:
        from airflow_redcap_etl.formats.redcap.load.session import Session

        session = Session(self.job, run)
        with session.working(self.holds_lease and not run.options.dry_run):
            return self.perform(session)

    @abstractmethod
    def perform(self, session: "Session") -> Result: ...


class Start(RedcapStep):
    """Takes the lease and fixes the run's window."""

    kind = "start"
    may_wait = True
    holds_lease = False

    def perform(self, session: "Session") -> Result:
        from airflow_redcap_etl.formats.redcap.load.lifecycle import start

        return start(session)


@dataclass(frozen=True, kw_only=True)
class RunSql(RedcapStep):
    """Runs every task's pre- or post-processing SQL on the live tables."""

    after_load: bool

    kind = "sql"
    retryable = False

    def perform(self, session: "Session") -> Result:
        from airflow_redcap_etl.formats.redcap.load.user_sql import run_sql

        return run_sql(session, self.after_load)


class MergeSchema(RedcapStep):
    """Reads the projects, decides what to load, and creates the staging tables."""

    kind = "merge_schema"

    def perform(self, session: "Session") -> Result:
        from airflow_redcap_etl.formats.redcap.load.preparing import prepare

        return prepare(session)


@dataclass(frozen=True, kw_only=True)
class Load(RedcapStep, MappedStep):
    """Extracts, transforms and stages one batch of one task's records."""

    task: TaskConfig

    kind = "load"

    def perform(self, session: "Session") -> Result:
        from airflow_redcap_etl.formats.redcap.load.batches import load_batch

        return load_batch(session, self.task)


class CreateKeys(RedcapStep):
    """Checks that every batch is in, and adds primary and foreign keys."""

    kind = "create_keys"

    def perform(self, session: "Session") -> Result:
        from airflow_redcap_etl.formats.redcap.load.publishing import create_keys

        return create_keys(session)


class Publish(RedcapStep):
    """Makes all of a database's tables visible at once, and moves the cutoff with them."""

    kind = "publish"

    def perform(self, session: "Session") -> Result:
        from airflow_redcap_etl.formats.redcap.load.publishing import publish

        return publish(session)


class Finish(RedcapStep):
    """Records the outcome and frees the lease."""

    kind = "finish"
    is_final = True
    holds_lease = False

    def perform(self, session: "Session") -> Result:
        from airflow_redcap_etl.formats.redcap.load.lifecycle import finish

        return finish(session)
