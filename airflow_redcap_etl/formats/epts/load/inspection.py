"""Finds the problems that ``check`` can see only by looking at the databases."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from airflow_redcap_etl.core.errors import ConfigError, EtlError, Problem
from airflow_redcap_etl.core.run import Resources, Run
from airflow_redcap_etl.engine.context import RunContext
from airflow_redcap_etl.formats.epts.checks import file_problems
from airflow_redcap_etl.formats.epts.job import EptsJob
from airflow_redcap_etl.formats.epts.load.copies import copies_of
from airflow_redcap_etl.formats.epts.load.ownership import require_own_tables
from airflow_redcap_etl.formats.epts.load.planning import awaits_database, new_plan
from airflow_redcap_etl.formats.epts.load.user_sql import finalizer_sql
from airflow_redcap_etl.formats.epts.load.validation import validators_of

_NEEDED_TO_CONNECT = ("ConnInfo", "connectionURI", "tableName", "srcConf", "etlRootDirectory")


def service_problems(jobs: Sequence[EptsJob], run: Run) -> Iterator[Problem]:
    may_change = False  # what is missing now may be made before it is needed
    for job in jobs:
        may_change = may_change or (not job.is_dynamic and bool(job.startup_scripts))
        for problem in _problems(job, run):
            is_missing = "has no table" in problem.cause
            yield replace(problem, is_warning=True) if may_change and is_missing else problem
        may_change = True


def _problems(job: EptsJob, run: Run) -> Iterator[Problem]:
    if any(p.key.endswith(_NEEDED_TO_CONNECT) for p in file_problems(job) if "@" not in p.cause):
        return
    with Resources() as resources:
        context = RunContext(job, replace(run, resources=resources))
        try:
            if job.is_dynamic:
                for copy in copies_of(context):
                    yield from file_problems(copy)
                    yield from _problems(copy, run)
            elif awaits_database(context):
                cause = "The destination is yet to be created, so the items are not checked."
                yield job.config.problem("dstConnInfo", cause, is_warning=True)
            else:
                for each in job.passes:
                    plan = new_plan(context, each)
                    yield from plan.problems
                    require_own_tables(context, plan)
                finalizer_sql(context)
                validators_of(context)
        except ConfigError as error:
            yield from error.problems
        except EtlError as error:
            yield Problem(str(error), file=job.config.at.file)
