"""An organisation's folder compiled to a process."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from airflow_redcap_etl.core.description import Description
from airflow_redcap_etl.core.errors import Problem
from airflow_redcap_etl.core.location import required
from airflow_redcap_etl.core.process import Process, Step
from airflow_redcap_etl.core.run import Result, Run
from airflow_redcap_etl.core.status import Status
from airflow_redcap_etl.formats.avni.config import FILE_NAME, read_config
from airflow_redcap_etl.formats.avni.job import Job
from airflow_redcap_etl.formats.avni.settings import AvniSettings

if TYPE_CHECKING:
    from airflow_redcap_etl.formats.avni.session import Session


def _session(job: Job, run: Run) -> "Session":
    from airflow_redcap_etl.formats.avni.session import Session

    return Session(job, run)


@dataclass(frozen=True, kw_only=True)
class AvniStep(Step):
    job: Job


class Start(AvniStep):
    """Takes the lease and fixes the new cutoff."""

    kind = "start"
    may_wait = True

    def run(self, run: Run) -> Result:
        return _session(self.job, run).start()


class Sync(AvniStep):
    """Runs every script and moves the cutoff. It is one task because it is one transaction."""

    kind = "sync"
    may_wait = True

    def run(self, run: Run) -> Result:
        return _session(self.job, run).sync()


class Finish(AvniStep):
    """Records the outcome and frees the lease."""

    kind = "finish"
    is_final = True

    def run(self, run: Run) -> Result:
        return _session(self.job, run).finish()


@dataclass(frozen=True, kw_only=True)
class AvniProcess(Process):
    job: Job

    format = "avni"
    options = ("start", "end", "dry_run", "rebuild")

    def describe(self) -> Description:
        database = (str(self.job.destination),)
        tables = tuple(self.job.config.tables)
        return Description(sources=database, destinations=database, tables=tables)

    def check_files(self) -> Iterator[Problem]:
        return self.job.file_problems()

    def check_services(self, run: Run) -> Iterator[Problem]:
        return _session(self.job, run).problems()

    def status(self, run: Run) -> list[Status]:
        return [_session(self.job, run).status()]

    def set_cutoff(self, run: Run, cutoff: datetime) -> None:
        _session(self.job, run).set_cutoff(cutoff)


def compile_process(path: Path, process_id: str, settings: AvniSettings) -> AvniProcess:
    config, warnings = read_config(path / FILE_NAME, settings.overrides)
    destination = required(settings.connection, "connection", path, "airflow://avni")
    job = Job(process_id, path, config, settings, destination.database())
    steps = (
        Start(id="start", job=job),
        Sync(id="sync", after=("start",), job=job),
        Finish(id="finish", after=("sync",), job=job),
    )
    return AvniProcess(
        id=process_id, path=path, settings=settings, steps=steps, warnings=tuple(warnings), job=job
    )
