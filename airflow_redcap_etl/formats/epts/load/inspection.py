"""What the commands other than ``run`` ask of a process."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime

import sqlalchemy as sa

from airflow_redcap_etl.core.errors import ConfigError, EtlError, Problem, raise_on_errors
from airflow_redcap_etl.core.run import Resources, Run
from airflow_redcap_etl.core.status import Status
from airflow_redcap_etl.databases.bookkeeping import install, is_installed
from airflow_redcap_etl.formats.epts.checks import file_problems
from airflow_redcap_etl.formats.epts.job import Job
from airflow_redcap_etl.formats.epts.load.checkpoints import CHECKPOINTS
from airflow_redcap_etl.formats.epts.load.copies import rows_of
from airflow_redcap_etl.formats.epts.load.session import Session
from airflow_redcap_etl.formats.epts.load.user_sql import finalizer_sql
from airflow_redcap_etl.formats.epts.plan.planner import Plan

_NEEDED_TO_CONNECT = ("ConnInfo", "connectionURI", "tableName", "srcConf", "etlRootDirectory")


class Inspection:
    def __init__(self, jobs: Sequence[Job], run: Run) -> None:
        self.jobs, self.run = jobs, run

    def problems(self) -> Iterator[Problem]:
        may_change = False  # what is missing now may be made before it is needed
        for job in self.jobs:
            may_change = may_change or (not job.is_dynamic and bool(job.startup_scripts))
            for problem in self._problems(job):
                is_missing = "has no table" in problem.cause
                yield replace(problem, is_warning=True) if may_change and is_missing else problem
            may_change = True

    def _problems(self, job: Job) -> Iterator[Problem]:
        if any(
            p.key.endswith(_NEEDED_TO_CONNECT) for p in file_problems(job) if "@" not in p.cause
        ):
            return
        with Resources() as resources:
            session = Session(job, replace(self.run, resources=resources))
            try:
                if job.is_dynamic:
                    for copy in self._copies(session):
                        yield from file_problems(copy)
                        yield from self._problems(copy)
                elif session.awaits_database:
                    cause = "The destination is yet to be created, so the items are not checked."
                    yield job.config.problem("dstConnInfo", cause, is_warning=True)
                else:
                    for each in job.passes:
                        yield from Plan(session.scope(), each).problems
                    finalizer_sql(session)
            except ConfigError as error:
                yield from error.problems
            except EtlError as error:
                yield Problem(str(error), file=job.config.at.file)

    def _copies(self, session: Session) -> list[Job]:
        return [session.job.copy_for(key, row) for key, row in rows_of(session).items()]

    def _sessions(self, with_copies: bool = False) -> Iterator[Session]:
        for job in self.jobs:
            raise_on_errors(file_problems(job))
            if not (session := Session.of(job, self.run)).awaits_database:
                yield session
            if job.is_dynamic and with_copies:
                yield from Inspection(self._copies(session), self.run)._sessions()

    def status(self) -> list[Status]:
        return [session.turn.ledger.status() for session in self._sessions()]

    def unfinished_run(self) -> str | None:
        latest = (run for status in self.status() for run in status.runs[:1])
        return next((run.run_id for run in latest if run.outcome != "success"), None)

    def set_cutoff(self, cutoff: datetime) -> None:
        for session in self._sessions(with_copies=True):
            install(session.turn.db)
            with session.turn.db.exclusive() as connection:
                session.turn.ledger.store_state(connection, cutoff=cutoff)

    def reset_state(self) -> None:
        for session in self._sessions(with_copies=True):
            ledger = session.turn.ledger
            if is_installed(ledger.db):
                with ledger.db.exclusive() as connection:
                    ledger.forget_state(connection)
                    if sa.inspect(connection).has_table(CHECKPOINTS.name):
                        connection.execute(CHECKPOINTS.delete().where(ledger.mine(CHECKPOINTS)))
