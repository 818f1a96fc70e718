"""Reads each task's project and works out its schema. Nothing is written."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import msgspec

from airflow_redcap_etl.core.background import in_background
from airflow_redcap_etl.core.errors import raise_on_errors
from airflow_redcap_etl.databases.staging import short_hash
from airflow_redcap_etl.formats.redcap.client import RedcapClient
from airflow_redcap_etl.formats.redcap.config import TaskConfig
from airflow_redcap_etl.formats.redcap.filters import filter_problems
from airflow_redcap_etl.formats.redcap.job import written_rules
from airflow_redcap_etl.formats.redcap.load.connections import Context, client_of
from airflow_redcap_etl.formats.redcap.load.run_log import logged_under
from airflow_redcap_etl.formats.redcap.project import Project
from airflow_redcap_etl.formats.redcap.rules import generate_rules, parse_rules
from airflow_redcap_etl.formats.redcap.schema import TaskSchema, build_schema
from airflow_redcap_etl.formats.redcap.source import if_permitted, read_project, read_rows
from airflow_redcap_etl.formats.redcap.tidy.labels import read_labels
from airflow_redcap_etl.formats.redcap.tidy.schema import build_tidy_schema

T = TypeVar("T")


@dataclass(frozen=True, repr=False)
class ProjectSnapshot:
    task: TaskConfig
    client: RedcapClient
    project: Project
    schema: TaskSchema


def digest(*parts: object) -> str:
    return short_hash(msgspec.json.encode(parts))


def for_each_task(
    context: Context, tasks: Sequence[TaskConfig], work: Callable[[TaskConfig], T]
) -> list[T]:
    """Work on all the tasks at once, within the process's limit on requests."""
    for task in tasks:
        with logged_under(task):
            client_of(context, task)  # Airflow's connections are looked up from this thread
            if task.is_tidy:
                context.destination(task.destination)
    futures, results = [in_background(work, task) for task in tasks], []
    for task, future in zip(tasks, futures, strict=True):
        with logged_under(task):
            results.append(future.result())
    return results


def take_snapshots(context: Context, tasks: Sequence[TaskConfig]) -> list[ProjectSnapshot]:
    """Read each task's project, once per interpreter."""

    def kept(task: TaskConfig) -> ProjectSnapshot:
        return context.run.resources.once((context.job, "snapshot", task.name), lambda: take(task))

    def take(task: TaskConfig) -> ProjectSnapshot:
        client = client_of(context, task)
        warn = partial(context.log, level="warning", task=task.name)
        project = read_project(client, task.rules is None, warn, in_full=task.is_tidy)
        read_groups = partial(if_permitted, partial(read_rows, client, "dag"))
        raise_on_errors(filter_problems(task, project, read_groups))
        if task.is_tidy:
            has_sql = context.destination(task.destination).db.capabilities.has_sql
            labels = read_labels(client, task, project, warn)
            schema = build_tidy_schema(task, project, labels, client.url, has_sql=has_sql)
            return ProjectSnapshot(task, client, project, schema)
        rules = written_rules(task) or parse_rules(generate_rules(project, task.autogen), None)
        schema = build_schema(task, project, rules, client.url)
        return ProjectSnapshot(task, client, project, schema)

    return for_each_task(context, tasks, kept)
