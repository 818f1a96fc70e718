"""The answers to ``check`` and ``status``, which change nothing."""

from collections.abc import Iterator
from contextlib import suppress

import sqlalchemy as sa

from airflow_redcap_etl.core.errors import ConfigError, EtlError, Problem
from airflow_redcap_etl.databases.observations import OBSERVATION, find_observations
from airflow_redcap_etl.engine.checks import missing_rights
from airflow_redcap_etl.engine.context import RunContext
from airflow_redcap_etl.formats.radar.job import RadarJob
from airflow_redcap_etl.formats.radar.load.planning import absent_topics, all_parts, unread
from airflow_redcap_etl.formats.radar.load.table import TIME, declared_fields
from airflow_redcap_etl.formats.radar.sources import source_of


def lag(context: RunContext[RadarJob]) -> dict[str, str]:
    source, left = source_of(context), unread(context, all_parts(context))
    return {
        topic: f"{source.backlog([part for part in left if part.topic == topic])} {source.unit}"
        for topic in context.job.script_in(context.run).topics
    }


def service_problems(context: RunContext[RadarJob]) -> Iterator[Problem]:
    for check in (_source_problems, _table_problems):
        try:
            with suppress(ConfigError):  # check_files reports it
                yield from check(context)
        except EtlError as error:
            yield Problem(str(error), file=context.job.folder)


def _source_problems(context: RunContext[RadarJob]) -> Iterator[Problem]:
    for cause in absent_topics(context, all_parts(context)):
        yield Problem(cause, "Check its spelling.", context.job.folder, is_warning=True)
    source_of(context).check([route.origin for route in context.job.script_in(context.run).routes])


def _table_problems(context: RunContext[RadarJob]) -> Iterator[Problem]:
    db, job = context.home.db, context.job
    yield from missing_rights(db, job.folder)
    with db.reading() as connection:
        if find_observations(db, connection, declared_fields(job.script_in(context.run).output)):
            indexes = sa.inspect(connection).get_indexes(OBSERVATION)
            if not any(str(index["column_names"][0]).upper() == TIME for index in indexes):
                cause = f"Each load will scan '{OBSERVATION}', which has no index on {TIME}."
                yield Problem(cause, "Create one.", job.folder, is_warning=True)
