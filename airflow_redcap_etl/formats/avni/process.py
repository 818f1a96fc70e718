"""An organisation's folder compiled to a process. Its work is imported only when it is done."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from airflow_redcap_etl.core.description import Description
from airflow_redcap_etl.core.errors import Problem
from airflow_redcap_etl.core.location import required
from airflow_redcap_etl.core.run import Result, Run, Window
from airflow_redcap_etl.core.status import Status
from airflow_redcap_etl.engine.process import JobProcess
from airflow_redcap_etl.engine.steps import JobStep, Start, in_sequence
from airflow_redcap_etl.formats.avni.config import read_config
from airflow_redcap_etl.formats.avni.format import FILE_NAME
from airflow_redcap_etl.formats.avni.job import AvniJob
from airflow_redcap_etl.formats.avni.settings import AvniSettings

if TYPE_CHECKING:
    from airflow_redcap_etl.engine.context import RunContext
    from airflow_redcap_etl.engine.loaded import LoadedTable


class AvniStart(Start[AvniJob]):
    """Checks the scripts, and asks how far their sources are complete."""

    def check(self, context: "RunContext[AvniJob]") -> None:
        from airflow_redcap_etl.formats.avni.checks import check_run

        check_run(context)

    def window(self, context: "RunContext[AvniJob]") -> Window:
        from airflow_redcap_etl.formats.avni.cutoffs import window

        return window(context)


class Sync(JobStep[AvniJob]):
    """Runs every script and moves Avni's cutoff. It is one task because it is one transaction."""

    kind = "sync"

    def perform(self, context: "RunContext[AvniJob]") -> Result:
        from airflow_redcap_etl.formats.avni.sync import sync

        return sync(context)


@dataclass(frozen=True, kw_only=True)
class AvniProcess(JobProcess[AvniJob]):
    format = "avni"
    options = ("start", "end", "resume", "dry_run", "rebuild", "adopt")
    state_commands = ("state set",)

    def describe(self) -> Description:
        database = (str(self.job.destination),)
        tables = tuple(self.job.config.tables)
        return Description(sources=database, destinations=database, tables=tables)

    def check_files(self) -> Iterator[Problem]:
        return self.job.file_problems()

    def check_services(self, run: Run) -> Iterator[Problem]:
        from airflow_redcap_etl.formats.avni.checks import service_problems

        return service_problems(self.inspect(run))

    def status(self, run: Run) -> list[Status]:
        """Show the cutoff in Avni's own table, which is the one that the next run starts from."""
        from airflow_redcap_etl.formats.avni.cutoffs import stored_cutoff

        cutoff = stored_cutoff(self.inspect(run))
        return [replace(status, cutoff=cutoff) for status in super().status(run)]

    def loaded_tables(self, run: Run) -> "list[LoadedTable]":
        from airflow_redcap_etl.databases.schema import TableSchema
        from airflow_redcap_etl.engine.loaded import LoadedTable
        from airflow_redcap_etl.formats.avni.reports import Reports

        context = self.inspect(run)
        with context.home.reading() as snapshot:
            names = Reports(context, snapshot).loaded()
        return [LoadedTable(snapshot.db, TableSchema(name)) for name in names]

    def set_cutoff(self, run: Run, cutoff: datetime) -> None:
        from airflow_redcap_etl.formats.avni.cutoffs import store_cutoff

        store_cutoff(self.inspect(run), cutoff)
        super().set_cutoff(run, cutoff)


def compile_process(path: Path, process_id: str, settings: AvniSettings) -> AvniProcess:
    config, warnings = read_config(path / FILE_NAME, settings.overrides)
    destination = required(settings.connection, "connection", path, "airflow://avni").database()
    job = AvniJob(
        id=process_id, folder=path, config=config, settings=settings, destination=destination
    )
    steps = in_sequence(job, Sync(id="sync", job=job), start=AvniStart)
    return AvniProcess(
        id=process_id, path=path, settings=settings, steps=steps, warnings=warnings, job=job
    )
