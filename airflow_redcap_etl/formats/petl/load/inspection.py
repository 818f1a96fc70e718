"""Finds the problems that show only with the databases and Kettle at hand."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from airflow_redcap_etl.core.errors import ConfigError, EtlError, Problem, TransientError
from airflow_redcap_etl.core.tree import matches
from airflow_redcap_etl.engine.checks import missing_rights
from airflow_redcap_etl.formats.petl.config.datasources import Datasource
from airflow_redcap_etl.formats.petl.job import PetlContext
from airflow_redcap_etl.formats.petl.leaves import Kettle
from airflow_redcap_etl.formats.petl.load.definitions import table_name
from airflow_redcap_etl.formats.petl.load.kettle import launcher
from airflow_redcap_etl.formats.petl.tsql import tsql_problems


def service_problems(context: PetlContext, datasources: Sequence[Datasource]) -> Iterator[Problem]:
    for datasource in datasources:
        try:
            yield from _access_problems(context, datasource)
        except ConfigError as error:
            yield from error.problems
        except EtlError as error:
            # A run would start the container; a check changes nothing.
            is_stopped = bool(datasource.container) and isinstance(error, TransientError)
            yield Problem(str(error), file=datasource.written.file, is_warning=is_stopped)
    yield from foreign_sql(context)
    for leaf in context.job.leaves:
        if isinstance(leaf, Kettle):
            try:
                launcher(leaf, context.job)
            except EtlError as error:
                yield Problem(str(error), file=context.job.application.path)


def foreign_sql(context: PetlContext) -> Iterator[Problem]:
    """Yield the T-SQL that would fail. An unreachable datasource is left to its job to report."""

    def dialect_of(datasource: Datasource) -> str:
        with suppress(EtlError):
            return context.source(datasource.address()).sql_dialect
        return ""

    def may_have_function(datasource: Datasource, name: str) -> bool:
        db = context.source(datasource.address())
        if not db.capabilities.has_schemas:  # SQLite, which stores no functions
            return False
        sql = f"SELECT 1 FROM information_schema.routines WHERE LOWER(routine_name) = '{name}'"
        with suppress(EtlError), db.reading() as connection:
            return db.execute(connection, sql).first() is not None
        return True

    only = context.options.only
    chosen = (leaf for leaf in context.job.leaves if not only or matches(leaf.id, only))
    return tsql_problems(context.job.leaves, chosen, dialect_of, may_have_function)


def _access_problems(context: PetlContext, datasource: Datasource) -> list[Problem]:
    db = context.source(datasource.address())
    loading = (leaf for leaf in context.job.leaves if leaf.target is datasource and leaf.table)
    tables = {table_name(db, leaf.table).name for leaf in loading}
    if tables or datasource is context.job.home_datasource:
        return missing_rights(db, datasource.written.file, tables)
    with db.reading():  # one that is only read needs only to be reached
        return []
