"""What the start step adds to the engine's: checking the config, and opening the log.

Under Airflow each step imports its modules anew, so this one imports Polars only if it must.
"""

from airflow_redcap_etl.core.errors import EtlError, raise_on_errors
from airflow_redcap_etl.core.run import Run
from airflow_redcap_etl.core.version import __version__
from airflow_redcap_etl.databases.adapter import Adapter
from airflow_redcap_etl.formats.redcap.load.connections import (
    Context,
    LoadDatabase,
    databases,
    loaded_databases,
)
from airflow_redcap_etl.formats.redcap.load.run_log import open_log_tables
from airflow_redcap_etl.formats.redcap.load.user_sql import refuse_unsplittable


def check(context: Context) -> None:
    _open_log(context)  # first, so that a broken file is reported in the log tables too
    raise_on_errors(context.job.file_problems())
    if name := context.options.cut:
        from airflow_redcap_etl.formats.redcap.load.history.cuts import check_cut_of_run

        check_cut_of_run(context, name)
    for database in databases(context):
        refuse_unsplittable(database)
    for database in loaded_databases(context):  # here, so that no pre-processing SQL has run
        if context.job.settings.history:
            refuse_history_in_files(database.db)
        if obstacle := why_never_merged(context, database):
            refuse_full_load(context.run, obstacle)


def refuse_history_in_files(db: Adapter) -> None:
    if not db.capabilities.has_sql:
        raise EtlError(
            f"History cannot be kept in {db}, which is a folder of files.",
            "Load into a database, such as a SQLite file, and write the files with an export.",
        )


def why_never_merged(context: Context, database: LoadDatabase) -> str | None:
    """Say what in the config makes every load into this database a full one, if anything does."""
    if not database.db.capabilities.has_sql:
        return "files are always written whole"
    if database.post_sql and not context.job.settings.sql_is_repeatable:
        return "post-processing SQL may need new tables (set sql_is_repeatable if it does not)"
    return None


def refuse_full_load(run: Run, obstacle: str) -> None:
    """Fail if records were named, as a full load in their place could remove others."""
    if run.options.records:
        raise EtlError(
            f"The named records cannot be reloaded alone, because {obstacle}.",
            "No record was loaded or removed. To load the whole project, run without"
            f" {run.option_name('records')}.",
        )


def begin(context: Context) -> None:
    _open_log(context)
    if any(task.pre_sql for task in context.job.tasks):  # check the design before the SQL runs
        from airflow_redcap_etl.formats.redcap.load.design import design_of

        for database in () if context.is_dry else loaded_databases(context):
            design_of(context, database)


def _open_log(context: Context) -> None:
    if not context.is_dry:
        context.run.resources.once((context.job, "log opened"), lambda: _log_header(context))


def _log_header(context: Context) -> None:
    workflow = context.job.workflow
    for database in databases(context):
        open_log_tables(context, database)
    job_type = {None: None, True: "Job type: scheduled", False: "Job type: on demand"}
    for task in workflow.tasks:
        lines = (
            f"airflow-redcap-etl version {__version__}",
            None if task.endpoint else "SQL-only task",
            f"TaskConfig: {task.config_name or workflow.path}",
            job_type[task.cron_job],
            workflow.name and f"Workflow: {workflow.name}",
            f"Load database: {context.destination(task.destination).db}",
            "Starting processing.",
        )
        # All lines but the first copy REDCap-ETL's log, which the tidy layout does not need.
        for text in filter(None, lines[:1] if task.is_tidy else lines):
            context.log(text, task=task.name)
