"""What the start step adds to the engine's: checking the config's files, and opening the log."""

from airflow_redcap_etl.core.errors import raise_on_errors
from airflow_redcap_etl.core.version import __version__
from airflow_redcap_etl.formats.redcap.load.connections import Context, databases, loaded_databases
from airflow_redcap_etl.formats.redcap.load.design import design_of
from airflow_redcap_etl.formats.redcap.load.history.cutting import check_cut_of_run
from airflow_redcap_etl.formats.redcap.load.history.obstacles import refuse_files
from airflow_redcap_etl.formats.redcap.load.planning import why_never_merged
from airflow_redcap_etl.formats.redcap.load.run_log import open_log_tables
from airflow_redcap_etl.formats.redcap.load.selection import refuse_full_load
from airflow_redcap_etl.formats.redcap.load.user_sql import refuse_unsplittable


def check(context: Context) -> None:
    _open_log(context)  # where a load has run before, it is the place to hear of a broken file
    raise_on_errors(context.job.file_problems())
    check_cut_of_run(context)
    for database in databases(context):
        refuse_unsplittable(database)
    for database in loaded_databases(context):  # here, so that no pre-processing SQL has run
        if context.job.settings.history:
            refuse_files(database.db)
        if obstacle := why_never_merged(context, database):
            refuse_full_load(context.run, obstacle)


def begin(context: Context) -> None:
    _open_log(context)
    if any(task.pre_sql for task in context.job.tasks):  # which must not run for a doomed load
        for database in () if context.is_dry else loaded_databases(context):
            design_of(context, database)


def _open_log(context: Context) -> None:
    if not context.is_dry:
        context.run.resources.once((context.job, "log opened"), lambda: _announce(context))


def _announce(context: Context) -> None:
    workflow = context.job.workflow
    for database in databases(context):
        open_log_tables(context, database)
    for task in workflow.tasks:
        job_type = {None: None, True: "Job type: scheduled", False: "Job type: on demand"}
        lines = (
            f"airflow-redcap-etl version {__version__}",
            None if task.endpoint else "SQL-only task",
            f"TaskConfig: {task.config_name or workflow.path}",
            job_type[task.cron_job],
            workflow.name and f"Workflow: {workflow.name}",
            f"Load database: {context.destination(task.destination).db}",
            "Starting processing.",
        )
        for text in filter(None, lines):
            context.log(text, task=task.name)
