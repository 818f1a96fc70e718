"""Describes a config: its sources and destinations, its inline secrets and its mails."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress

from airflow_redcap_etl.core.connections import AIRFLOW_SCHEME
from airflow_redcap_etl.core.description import Description, InlineSecret
from airflow_redcap_etl.core.errors import ConfigError
from airflow_redcap_etl.core.report import Mail, Report
from airflow_redcap_etl.core.urls import without_secrets
from airflow_redcap_etl.formats.redcap.config import TaskConfig, Workflow
from airflow_redcap_etl.formats.redcap.job import written_rules


def written_tables(task: TaskConfig) -> list[str]:
    with suppress(ConfigError):  # 'check' and the run report it
        if rules := written_rules(task):
            return [task.table_prefix + table.name for table in rules.tables]
    return []


def describe(workflow: Workflow) -> Description:
    tasks = workflow.tasks
    return Description(
        sources=tuple(dict.fromkeys(without_secrets(t.endpoint.url) for t in tasks if t.endpoint)),
        destinations=tuple(dict.fromkeys(str(task.destination) for task in tasks)),
        tables=tuple(dict.fromkeys(name for task in tasks for name in written_tables(task))),
    )


def inline_secrets(workflow: Workflow) -> list[InlineSecret]:
    found = []
    for task in workflow.tasks:
        own = f"{task.name}." if task.name else ""
        if task.endpoint and not task.endpoint.url.startswith(AIRFLOW_SCHEME):
            also = {f"{own}data_source_api_token": ""}
            found.append(
                InlineSecret(holds=task.endpoint, override=f"{own}redcap_api_url", also=also)
            )
        if task.destination.password:
            also = {f"{own}db_ssl_verify": "0"} if task.destination.tls.verify else {}
            found.append(
                InlineSecret(holds=task.destination, override=f"{own}db_connection", also=also)
            )
    return found


def mails(
    workflow: Workflow, report: Report | None, log_of: Callable[[Sequence[TaskConfig]], list[str]]
) -> list[Mail]:
    """Return a mail for each group of tasks with the same sender, recipients and subject."""
    groups = defaultdict(list)
    for task in workflow.tasks:
        wishes = {True: task.email_summary, False: task.email_errors}
        if wishes[report.succeeded] if report else any(wishes.values()):
            groups[task.email_from_address, task.email_to_list, task.email_subject].append(task)
    made = []
    for (sender, recipients, subject), tasks in groups.items():
        lines = ["This is a test."] if report is None else log_of(tasks) or _outline(report)
        if report and report.error and not any(report.error in line for line in lines):
            lines.insert(-1, report.error)  # it was logged under another task
        made.append(Mail(sender=sender, to=recipients, subject=subject, body="\n".join(lines)))
    return made


def _outline(report: Report) -> list[str]:
    """Return a summary for when the log is out of reach, as other workers wrote it to no table."""
    rows = [f"Rows loaded for table '{table}': {count}" for table, count in report.rows.items()]
    return [*rows, "Processing complete." if report.succeeded else "Processing failed."]
