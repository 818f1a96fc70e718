"""``redcap-etl run``."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from airflow_redcap_etl import api
from airflow_redcap_etl.cli.common import Assignments, Failed, settings_from
from airflow_redcap_etl.cli.output import progress_bar, show_frames, show_message, show_rows
from airflow_redcap_etl.runner import OptionError


def run(
    config: Annotated[
        Path | None, Argument(metavar="CONFIG", help="The config to run.", readable=False)
    ] = None,
    named: Annotated[
        Path | None,
        Option("-c", metavar="CONFIG", help="The config, as REDCap-ETL takes it.", readable=False),
    ] = None,
    full: Annotated[bool, Option("--full", help="Load everything, even if incremental.")] = False,
    start: Annotated[
        str | None, Option("--from", metavar="TIME", help="Reload what changed since then.")
    ] = None,
    end: Annotated[
        str | None, Option("--to", metavar="TIME", help="Reload what changed until then.")
    ] = None,
    records: Annotated[
        list[str] | None, Option(metavar="ID,ID", help="Reload these records.")
    ] = None,
    only: Annotated[list[str] | None, Option(metavar="GLOB", help="Run only these steps.")] = None,
    rebuild: Annotated[
        str | None, Option(metavar="TABLE", help="Fill this report table again from the beginning.")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Continue the unfinished run.")] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Extract and count; change nothing.")
    ] = False,
    allow_shrink: Annotated[
        bool, Option("--allow-shrink", help="Publish even if much data would go.")
    ] = False,
    adopt: Annotated[bool, Option("--adopt", help="Take over another process's tables.")] = False,
    accept_schema_change: Annotated[
        bool, Option("--accept-schema-change", help="Go on after the source's design changed.")
    ] = False,
    assignments: Assignments = None,
) -> None:
    """Run a config's steps here, without Airflow."""
    path = config or named
    if path is None or (config and named):
        raise OptionError("Name one config.", "For example: redcap-etl run study.ini")
    with progress_bar() as on_progress:
        result = api.run(
            path,
            show_message,
            on_progress=on_progress,
            settings=settings_from(assignments),
            start=start,
            end=end,
            records=",".join(records) if records else None,
            only=only or (),
            rebuild=rebuild,
            full=full,
            resume=resume,
            dry_run=dry_run,
            allow_shrink=allow_shrink,
            adopt=adopt,
            accept_schema_change=accept_schema_change,
        )
    if result.exception:
        show_frames(result.exception)
        raise Failed
    show_rows(result.rows)
