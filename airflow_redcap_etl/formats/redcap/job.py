"""The config and settings that all steps of one REDCap process share."""

from collections.abc import Iterator
from dataclasses import dataclass

from airflow_redcap_etl.core.connections import Address
from airflow_redcap_etl.core.errors import ConfigError, Problem
from airflow_redcap_etl.engine.job import Job
from airflow_redcap_etl.formats.redcap.config import TaskConfig, Workflow
from airflow_redcap_etl.formats.redcap.rules import Rules, parse_rules
from airflow_redcap_etl.formats.redcap.settings import RedcapSettings


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class RedcapJob(Job):
    workflow: Workflow
    settings: RedcapSettings
    load_steps: dict[str, str]  # task name -> step id

    @property
    def homes(self) -> list[Address]:
        return list(dict.fromkeys(task.destination for task in self.tasks))

    @property
    def tasks(self) -> tuple[TaskConfig, ...]:
        return self.workflow.tasks

    @property
    def parallel_batches(self) -> int:
        return min(self.settings.parallel_batches, self.settings.max_requests)

    def file_problems(self) -> Iterator[Problem]:
        """Yield what is wrong in the files that the config names, as they are now."""
        for task in self.tasks:
            if task.extract_filter_logic:  # few tasks have one, and its parser is slow to import
                from airflow_redcap_etl.formats.redcap.filters import filter_problems

                yield from filter_problems(task)
            try:
                for script in (*task.pre_sql, *task.post_sql):
                    script.read()
                if rules := written_rules(task):
                    yield from rules.problems
            except ConfigError as error:
                yield from error.problems
            ca_file = task.destination.tls.ca_file or (task.endpoint and task.endpoint.ca_file)
            if ca_file and not ca_file.is_file():
                cause = f"There is no file {ca_file}."
                yield Problem(cause, "Correct the path.", task.path, key="ca_cert_file")
            if task.log_file and not task.log_file.parent.is_dir():
                cause = f"There is no folder {task.log_file.parent}."
                yield Problem(cause, "Create it, or correct the path.", task.path, key="log_file")


def written_rules(task: TaskConfig) -> Rules | None:
    source = task.rules
    return parse_rules(source.read(), source.file, source.first_line) if source else None
