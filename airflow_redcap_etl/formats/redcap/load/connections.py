"""Each task's REDCap client, and the database that it loads."""

import threading
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from airflow_redcap_etl.core.connections import AIRFLOW_SCHEME, RedcapEndpoint
from airflow_redcap_etl.databases.adapter import Adapter
from airflow_redcap_etl.engine.context import RunContext
from airflow_redcap_etl.engine.destination import Destination
from airflow_redcap_etl.formats.redcap.config import TaskConfig
from airflow_redcap_etl.formats.redcap.job import RedcapJob
from airflow_redcap_etl.formats.redcap.tokens import token_from_environment

if TYPE_CHECKING:
    from airflow_redcap_etl.formats.redcap.client import RedcapClient

Context = RunContext[RedcapJob]


@dataclass(frozen=True, eq=False)
class LoadDatabase:
    """A destination, and the tasks that share it."""

    destination: Destination
    tasks: list[TaskConfig]

    @property
    def db(self) -> Adapter:
        return self.destination.db

    @property
    def sources(self) -> list[TaskConfig]:
        return [task for task in self.tasks if task.endpoint]

    @property
    def post_sql(self) -> list[str]:
        return [text for task in self.tasks for script in task.post_sql if (text := script.read())]


def databases(context: Context) -> list[LoadDatabase]:
    addresses = {address: context.destination(address) for address in context.job.homes}
    tasks = context.job.tasks
    return [
        LoadDatabase(home, [task for task in tasks if addresses[task.destination] == home])
        for home in context.homes
    ]


def loaded_databases(context: Context) -> list[LoadDatabase]:
    """Return the databases that get a project's records, rather than only SQL."""
    return [database for database in databases(context) if database.sources]


def database_of(context: Context, task: TaskConfig) -> LoadDatabase:
    destination = context.destination(task.destination)
    return next(each for each in databases(context) if each.destination == destination)


def client_of(context: Context, task: TaskConfig, shared_among: int = 1) -> "RedcapClient":
    """Return the task's client. ``shared_among`` interpreters divide the limit on requests."""
    from airflow_redcap_etl.formats.redcap.client import RedcapClient  # exports need no HTTP

    job, resources = context.job, context.run.resources

    def connect() -> RedcapClient:
        most = job.settings.max_requests // shared_among
        slots = resources.once((job, "slots"), lambda: threading.Semaphore(most))
        client = RedcapClient(
            _endpoint(context, task),
            job.settings,
            slots,
            lambda text: context.log(text, "warning", task.name),
        )
        return resources.enter_context(client)

    return resources.once((job, "client", task.name), connect)


def _endpoint(context: Context, task: TaskConfig) -> RedcapEndpoint:
    written = task.endpoint
    assert written
    if task.token_env:
        written = replace(written, token=token_from_environment(task.token_env))
    if not written.url.startswith(AIRFLOW_SCHEME):
        return written
    found = context.run.connections.redcap(written.url.removeprefix(AIRFLOW_SCHEME))
    return replace(
        found,
        token=found.token or written.token,
        verify=found.verify and written.verify,
        ca_file=found.ca_file or written.ca_file,
    )
