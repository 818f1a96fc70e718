"""One job, with its ``path`` followed and its parameters filled in."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

from airflow_redcap_etl.config.yaml_files import YamlMap, read_map
from airflow_redcap_etl.core.errors import ConfigError, Problem, suggestion
from airflow_redcap_etl.core.process import RetryPolicy
from airflow_redcap_etl.core.quartz import Quartz
from airflow_redcap_etl.formats.petl.config.application import Application
from airflow_redcap_etl.formats.petl.config.datasources import Datasource
from airflow_redcap_etl.formats.petl.config.sections import Section
from airflow_redcap_etl.formats.petl.config.variables import REFERENCE, Parameters

MAX_DEPTH = 40  # of jobs and templates within one another
_KEYS = ("type", "description", "configuration", "path", "parameters", "schedule", "errorHandling")
_SECONDS = {"NANOSECONDS": 1e-9, "MICROSECONDS": 1e-6, "MILLISECONDS": 1e-3, "SECONDS": 1}
_SECONDS |= {"MINUTES": 60, "HOURS": 3600, "DAYS": 86400}


class RunawayError(ConfigError):
    """The tree has no end, so reading on would only repeat the problem."""


@dataclass(frozen=True)
class JobConfig:
    section: Section  # its top-level keys
    title: str  # its description, without secrets, or else its template's name
    schedule: Section
    retry_policy: RetryPolicy | None

    @property
    def type(self) -> str:
        return self.section.text("type", required=True)


@dataclass
class Library:
    """The files of one tree, each read once."""

    application: Application
    warnings: dict[tuple[Any, ...], Problem] = field(default_factory=dict)
    _files: dict[Path, YamlMap] = field(default_factory=dict)
    _datasources: dict[str, Datasource] = field(default_factory=dict)

    def warn(self, problem: Problem) -> None:
        """Note a warning, once for a template, however many jobs use it."""
        place = (problem.file, problem.line, problem.key)
        self.warnings.setdefault(place, replace(problem, is_warning=True))

    def check_keys(self, section: Section, keys: Collection[str]) -> Section:
        """Warn of the section's other keys, which PETL ignores, and return the section."""
        for key in (key for key in section.written if key not in keys):
            fix = suggestion(key, keys)
            self.warn(section.written.problem(key, "This key has no effect.", fix))
        return section

    def datasource(self, section: Section, key: str, name: str = "") -> Datasource:
        name = name or section.text(key, required=True)
        if name not in self._datasources:
            folder = self.application.datasource_dir
            if name not in self.application.overrides:
                _require_file(section, key, folder, name, "datasource")
            with section.errors_at(key):
                self._datasources[name] = Datasource.read(name, self.application)
        return self._datasources[name]

    def entry(self, path: Path) -> JobConfig:
        return self.job(Section(self._file(path), Parameters(), self.application.job_dir))

    def _file(self, path: Path) -> YamlMap:
        if path not in self._files:
            self._files[path] = read_map(path, last_wins=True)
        return self._files[path]

    def job(self, section: Section) -> JobConfig:
        section.refuse_unknown_keys(_KEYS)
        if len(section.chain) > MAX_DEPTH:
            raise _runaway(section)
        with section.errors_at("parameters"):
            inherited = section.parameters
            own = section.section("parameters").texts()
            parameters = inherited.with_values(
                own, lambda text: self._fill(text, inherited), self.application.has_secret
            )
        section = replace(section, parameters=parameters)
        job = JobConfig(
            section, self._title(section), section.section("schedule"), _policy(section)
        )
        return self._template_of(job) if section.raw("path") else job

    def _template_of(self, caller: JobConfig) -> JobConfig:
        section = caller.section
        with section.errors_at("path"):
            name = self._fill(section.raw("path"), section.parameters)
            written = self._file(_require_file(section, "path", section.job_dir, name, "job"))
        job = self.job(section.reaching(written, "path"))
        for key in ("type", "configuration", "schedule", "errorHandling"):
            if key in section.written and key in job.section.written:
                cause = f"This has no effect beside 'path', as {name} has its own."
                self.warn(section.written.problem(key, cause, "Remove one of the two."))
        return replace(
            job,
            title=job.title or caller.title or Path(name).stem,
            schedule=job.schedule if job.schedule.written else caller.schedule,
            retry_policy=job.retry_policy or caller.retry_policy,
        )

    def _fill(self, text: str, parameters: Parameters) -> str:
        return self.application.fill(parameters.fill(text))

    def _title(self, section: Section) -> str:
        def public(found: re.Match[str]) -> str:
            tests = section.parameters.has_secret, self.application.has_secret
            return "" if any(has_secret(found[0]) for has_secret in tests) else found[0]

        with section.errors_at("description"):
            return self._fill(REFERENCE.sub(public, section.raw("description")), section.parameters)

    def cron(self, job: JobConfig) -> str | None:
        """Return the job's cron, or None if it is blank or its property is not set."""
        schedule = job.schedule
        schedule.refuse_unknown_keys(("cron",))
        with schedule.errors_at("cron"):
            cron = " ".join(self._fill(schedule.raw("cron"), job.section.parameters).split())
            if unknown := REFERENCE.search(cron):
                cause = f"{unknown[0]} has no value, so the job has no schedule."
                self.warn(schedule.written.problem("cron", cause, "Set that property."))
                return None
            if cron:
                Quartz(cron)
        return cron or None


def _require_file(section: Section, key: str, folder: Path, name: str, what: str) -> Path:
    if not (folder / name).is_file():
        fix = suggestion(name, (file.name for file in folder.glob("*.y*ml")))
        if unknown := REFERENCE.search(name):
            fix = f"Set {unknown[0]} under 'parameters'."
        cause = f"There is no {what} file '{name}' in {folder}."
        raise ConfigError(section.problem(key, cause, fix or "Paths start at that folder."))
    return folder / name


def _runaway(section: Section) -> RunawayError:
    chain = section.chain
    # One line may be two links: a nested job, and the template that it names.
    again = next((index for index, link in enumerate(chain) if chain[:index].count(link) > 1), None)
    if again is None:
        cause, fix = f"Jobs nest over the limit of {MAX_DEPTH} levels.", "Flatten the tree."
    else:
        cause, fix = "The templates form a cycle.", "Remove one 'path'."
        section = replace(section, chain=chain[: again + 1])
    return RunawayError(section.problem("", cause, fix))


def _policy(job: Section) -> RetryPolicy | None:
    section = job.section("errorHandling")
    if not section.written:
        return None
    section.refuse_unknown_keys(("maxAttempts", "retryInterval", "retryIntervalUnit"))
    unit = section.choice("retryIntervalUnit", _SECONDS, "MINUTES")
    delay = timedelta(seconds=section.number("retryInterval", 5) * _SECONDS[unit])
    return RetryPolicy(max(section.number("maxAttempts", 1) - 1, 0), delay)
