"""Compiles an epts-etl process file to a process."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from airflow_redcap_etl.core.description import Description, InlineSecret
from airflow_redcap_etl.core.errors import EtlError, Problem, raise_on_errors
from airflow_redcap_etl.core.run import Run
from airflow_redcap_etl.engine.process import JobProcess
from airflow_redcap_etl.formats.epts.config.binder import key_of
from airflow_redcap_etl.formats.epts.config.placeholders import read_properties
from airflow_redcap_etl.formats.epts.config.reader import read_config
from airflow_redcap_etl.formats.epts.config.templates import beside
from airflow_redcap_etl.formats.epts.job import EptsJob
from airflow_redcap_etl.formats.epts.settings import EptsSettings
from airflow_redcap_etl.formats.epts.steps import lacks_destination, steps_of

MAX_CHAIN = 20  # of child processes
CHILD = "child"  # the group of a child's steps, and the key of its overrides


@dataclass(frozen=True, kw_only=True)
class EptsProcess(JobProcess[EptsJob]):
    jobs: tuple[EptsJob, ...]  # the process and its children, as far as they are to run

    format = "epts"
    options = ("full", "start", "end", "resume", "dry_run", "commit", "adopt")
    state_commands = ("state set", "state reset")

    def _connections(self, *names: str) -> Iterator[InlineSecret]:
        for job in self.jobs:
            for name in names:
                if connection := getattr(job.config, name):
                    key = job.prefix + key_of(name)
                    with suppress(EtlError):  # check reports it
                        yield InlineSecret(
                            holds=job.address(connection),
                            override=f"{key}.connectionURI",
                            also={f"{key}.dataBaseUserPassword": ""},
                        )

    def describe(self) -> Description:
        sources, destinations = (
            tuple(dict.fromkeys(str(found.holds) for found in self._connections(name)))
            for name in ("src_conn_info", "dst_conn_info")
        )
        items = (item for job in self.jobs for item in job.items if not item.disabled)
        names = (table.table_name for item in items for table in item.destinations)
        tables = tuple(name for name in dict.fromkeys(names) if name and "@" not in name)
        return Description(sources=sources, destinations=destinations, tables=tables)

    def inline_secrets(self) -> list[InlineSecret]:
        found = self._connections("src_conn_info", "dst_conn_info", "main_conn_info")
        written = (each for each in found if "@" not in str(each.holds))  # not a dynamic row's
        return [each for each in written if getattr(each.holds, "password", "")]

    def check_files(self) -> Iterator[Problem]:
        from airflow_redcap_etl.formats.epts.checks import file_problems

        return (problem for job in self.jobs for problem in file_problems(job))

    def check_services(self, run: Run) -> Iterator[Problem]:
        from airflow_redcap_etl.formats.epts.load.inspection import service_problems

        return service_problems(self.jobs, run)

    def recorded_jobs(self, run: Run) -> Sequence[EptsJob]:
        raise_on_errors(self.check_files())
        return [job for job in self.jobs if not lacks_destination(job, run)]

    def _with_copies(self, run: Run) -> "EptsProcess":
        from airflow_redcap_etl.engine.context import RunContext
        from airflow_redcap_etl.formats.epts.load.copies import copies_of

        dynamic = (RunContext(job, run) for job in self.recorded_jobs(run) if job.is_dynamic)
        copies = (copy for context in dynamic for copy in copies_of(context))
        return dataclasses.replace(self, jobs=(*self.jobs, *copies))

    def set_cutoff(self, run: Run, cutoff: datetime) -> None:
        JobProcess.set_cutoff(self._with_copies(run), run, cutoff)

    def reset_state(self, run: Run) -> None:
        JobProcess.reset_state(self._with_copies(run), run)


def compile_process(path: Path, process_id: str, settings: EptsSettings) -> EptsProcess:
    chain: list[EptsJob] = []
    warnings: list[Problem] = []
    file: Path | None = path
    overrides: Mapping[str, Any] = settings.overrides
    properties = read_properties(beside(path, settings.env_file)) if settings.env_file else {}
    parts: list[Path] = []
    while file:
        own, overrides = _split_overrides(overrides)
        config, found, includes = read_config(file, own, properties)
        parts += includes
        warnings += found
        prefix = f"{CHILD}." * len(chain)
        id = f"{process_id}.{prefix}"[:-1]
        chain.append(EptsJob(id=id, config=config, settings=settings, prefix=prefix))
        file = beside(file, name) if (name := config.child_config_file_path) else None
        if file and (len(chain) > MAX_CHAIN or file in [job.config.at.file for job in chain]):
            cause = f"The child processes form a circle, or a chain of over {MAX_CHAIN}."
            raise config.error("childConfigFilePath", cause, "End the chain.")
    jobs: list[EptsJob] = []
    for job in chain:
        if job.config.disabled or (job.config.manual_start and jobs):
            key = "disabled" if job.config.disabled else "manualStart"
            warnings.append(
                job.config.problem(key, "This keeps the process from running.", "", True)
            )
            break
        jobs.append(job)
    if settings.schedule and (top := chain[0].config).manual_start:
        warnings.append(
            top.problem("manualStart", "This keeps the schedule from being used.", "", True)
        )
        settings = replace(settings, schedule=None)
    return EptsProcess(
        id=process_id,
        path=path,
        settings=settings,
        steps=steps_of(tuple(jobs)),
        includes=(*(job.config.at.file for job in chain[1:]), *parts),
        warnings=tuple(warnings),
        job=chain[0],
        jobs=tuple(jobs),
    )


def _split_overrides(overrides: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a file's own overrides, and those of its child."""
    own: dict[str, Any] = {}
    inherited: dict[str, Any] = {}
    for key, value in overrides.items():
        first, _, rest = key.partition(".")
        if first != CHILD or not (rest or isinstance(value, Mapping)):
            own[key] = value
        else:
            inherited |= {rest: value} if rest else value
    return own, inherited
