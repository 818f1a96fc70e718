"""Settings of a REDCap process that REDCap-ETL's own files have no place for."""

from datetime import timedelta
from typing import Annotated, Literal

from msgspec import Struct

from airflow_redcap_etl.core.described import described
from airflow_redcap_etl.core.export_settings import CsvExact
from airflow_redcap_etl.core.location import Location
from airflow_redcap_etl.core.settings import Count, Settings

Incremental = Annotated[
    bool,
    described(
        "Whether a run fetches only the records that have changed since the last complete run."
    ),
]


class RedcapSettings(Settings, frozen=True, kw_only=True):
    max_requests: Annotated[
        Count, described("How many requests to REDCap may be under way at the same time.")
    ] = 4
    requests_per_minute: Annotated[
        Count,
        described(
            "The most requests in a minute to one REDCap server, shared by your processes on"
            " one machine. By default, REDCap bans an address at 600."
        ),
    ] = 500
    request_attempts: Annotated[
        Count, described("How many times a request to REDCap is tried before its step fails.")
    ] = 5
    request_timeout: Annotated[
        timedelta,
        described(
            "How long REDCap may stay silent before a request fails. The default is as long as"
            " REDCap-ETL waits."
        ),
    ] = timedelta(minutes=20)
    pages_per_batch: Annotated[
        Count,
        described(
            "How many requests for records one load task makes. For SQLite and files it is at"
            " most 16."
        ),
    ] = 50
    parallel_batches: Annotated[
        Count, described("How many load tasks Airflow runs at the same time.")
    ] = 2
    incremental: Incremental = False
    redcap_timezone: Annotated[
        str | None,
        described(
            "The time zone of the REDCap server. With it, an incremental run looks back 90"
            " minutes before its cutoff, and without it 26 hours."
        ),
    ] = None
    full_every: Annotated[
        timedelta,
        described(
            "How often an incremental process loads everything again, to catch changes that"
            " REDCap does not report."
        ),
    ] = timedelta(days=7)
    sql_is_repeatable: Annotated[
        bool,
        described(
            "Whether the post-processing SQL can run twice on the same tables. If it cannot,"
            " every load is a full one."
        ),
    ] = False
    observations: Annotated[
        bool, described("Whether the answers are also written to RADAR-base's `observation` table.")
    ] = False
    observation_project: Annotated[
        str | None,
        described(
            "The value of the `PROJECT` column in the `observation` table.",
            default="the project's title",
        ),
    ] = None
    csv_exact: CsvExact = False
    allow_shrink: Annotated[
        bool,
        described(
            "Whether a load is published even if it empties a table, removes most records or"
            " loses columns. For one run, use `--allow-shrink`."
        ),
    ] = False
    on_schema_change: Annotated[
        Literal["apply", "stop"],
        described(
            "What a run does when the data dictionary has changed. With `stop`, it fails until"
            " a run is given `--accept-schema-change`."
        ),
    ] = "apply"
    history: Annotated[
        bool,
        described(
            "Whether every change is kept, so that past loads can be compared and exported."
            " It keeps values that were deleted in REDCap."
        ),
    ] = False


class FileSettings(Struct, frozen=True, kw_only=True):
    to: Annotated[
        Location | None,
        described(
            "The folder or the object store's URL that uploaded files are copied to.",
            default="required",
        ),
    ] = None


class ProjectSettings(RedcapSettings, frozen=True, kw_only=True):
    """The settings of an entry under ``projects``, which is loaded in the tidy layout."""

    redcap: Annotated[
        Location | None,
        described(
            "The address of REDCap's API, or `airflow://<conn_id>` for a connection that holds"
            " the address and the token.",
            default="required",
        ),
    ] = None
    token_env: Annotated[
        Location | None,
        described(
            "The environment variable that holds the API token, wherever the load runs.",
            default="required if `redcap` is an address",
        ),
    ] = None
    to: Annotated[
        Location | None,
        described(
            "The database to load into, as a URL or `airflow://<conn_id>`.", default="required"
        ),
    ] = None
    schema: Annotated[
        str,
        described(
            "The schema that is made for the tables, which on MySQL is a database and on SQLite"
            ' a file. `{name}` stands for the project\'s name. With `""`, the tables go into'
            " `to` itself."
        ),
    ] = "{name}"
    filter: Annotated[
        Location | None,
        described(
            "REDCap logic that chooses the records to load, such as `[consent] = '1'`.",
            default="all records",
        ),
    ] = None
    post_sql: Annotated[Location | None, described("SQL to run after each load.")] = None
    post_sql_file: Annotated[
        Location | None, described("A file of SQL to run after each load.")
    ] = None
    include: Annotated[
        tuple[Literal["log"], ...],
        described(
            "What to load besides the records. `log` keeps REDCap's audit log in `redcap_log`."
        ),
    ] = ()
    files: Annotated[
        FileSettings | None,
        described("Where uploaded files are copied to. Without it, none are fetched."),
    ] = None
    incremental: Incremental = True
