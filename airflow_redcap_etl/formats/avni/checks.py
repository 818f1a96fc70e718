"""What is refused before a run changes anything, and what ``check`` reports."""

from collections.abc import Iterator

from airflow_redcap_etl.core.errors import ConfigError, EtlError, Problem
from airflow_redcap_etl.engine.checks import missing_rights
from airflow_redcap_etl.engine.context import RunContext
from airflow_redcap_etl.formats.avni.cutoffs import window
from airflow_redcap_etl.formats.avni.job import AvniJob
from airflow_redcap_etl.formats.avni.organisation import schema_of
from airflow_redcap_etl.formats.avni.scripts import Scripts


def check_run(context: RunContext[AvniJob]) -> None:
    options = context.options
    if options.rebuild and options.is_backfill:
        span = " and ".join(map(context.run.option_name, ("start", "end")))
        raise EtlError("A rebuild covers all time.", f"Leave out {span}.")
    scripts = Scripts(context.job, context.home.db)
    if options.rebuild:
        scripts.table_to_rebuild(options.rebuild)


def service_problems(context: RunContext[AvniJob]) -> Iterator[Problem]:
    job = context.job
    try:
        db = context.home.db
        if not any(job.file_problems()):  # check_files reports those
            Scripts(job, db)
        yield from missing_rights(db, job.folder)
        with db.reading() as connection:
            schema_of(job, db, connection)
        if job.settings.cutoff_sql:
            window(context)
    except ConfigError as error:
        yield from error.problems
    except EtlError as error:
        yield Problem(str(error), file=job.folder)
