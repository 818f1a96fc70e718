"""``redcap-etl run``."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import click

from airflow_redcap_etl.api import LazyConnections, options_for
from airflow_redcap_etl.catalog import find
from airflow_redcap_etl.cli.common import Failed, load, load_all, names_many, settings_from
from airflow_redcap_etl.cli.output import progress_bar, show_frames, show_message, show_rows
from airflow_redcap_etl.cli.parameters import UNCHECKED_PATH, optional_path_argument, set_option
from airflow_redcap_etl.core.process import Process
from airflow_redcap_etl.core.run import RunOptions
from airflow_redcap_etl.runner import OptionError, check_options, run_process

full_option = click.option(
    "--full", is_flag=True, help="Load everything, and not only what has changed."
)
records_option = click.option(
    "--records",
    multiple=True,
    metavar="ID,ID",
    help="Reload only these records. The cutoff, up to which changes count as loaded, does not"
    " move.",
)
resume_option = click.option(
    "--resume", is_flag=True, help="Continue the last run that failed or was stopped."
)
dry_run_option = click.option(
    "--dry-run", is_flag=True, help="Read the source and count the rows, but change nothing."
)
allow_shrink_option = click.option(
    "--allow-shrink",
    is_flag=True,
    help="Go on even if the load empties a table, removes most records or loses columns.",
)
adopt_option = click.option(
    "--adopt", is_flag=True, help="Take over tables that another process loads."
)
accept_schema_change_option = click.option(
    "--accept-schema-change",
    is_flag=True,
    help="Go on although the data dictionary has changed and on_schema_change is stop.",
)


@click.command()
@optional_path_argument
@click.option(
    "-c",
    "named",
    type=UNCHECKED_PATH,
    metavar="CONFIG",
    help="Name the config as REDCap-ETL's command does, in place of PATH.",
)
@full_option
@click.option(
    "--from",
    "start",
    metavar="TIME",
    help="Reload only what has changed since this time, such as 2026-01-31. The cutoff does"
    " not move.",
)
@click.option(
    "--to",
    "end",
    metavar="TIME",
    help="Reload only what changed before this time. The cutoff does not move.",
)
@records_option
@click.option(
    "--only",
    multiple=True,
    metavar="GLOB",
    help="Run only the steps or groups that match. The plan command lists them.",
)
@click.option(
    "--rebuild",
    metavar="TABLE",
    help="Empty this Avni report table, and fill it again from the beginning.",
)
@resume_option
@dry_run_option
@allow_shrink_option
@adopt_option
@accept_schema_change_option
@click.option(
    "--cut",
    metavar="NAME",
    help="After the load, keep the data under this name, as the cut command does.",
)
@click.option(
    "-j",
    "--jobs",
    type=click.IntRange(min=1),
    default=6,
    show_default=True,
    metavar="N",
    help="Run this many of a folder's processes at the same time.",
)
@set_option
def run(
    path: Path | None,
    named: Path | None,
    full: bool,
    start: str | None,
    end: str | None,
    records: Sequence[str],
    only: Sequence[str],
    rebuild: str | None,
    resume: bool,
    dry_run: bool,
    allow_shrink: bool,
    adopt: bool,
    accept_schema_change: bool,
    cut: str | None,
    jobs: int,
    assignments: Sequence[str],
) -> None:
    """Run a process, or all in a folder, without Airflow.

    It takes the same steps as the process's DAG, one after another. If another run of the process
    is under way, it waits for that one to end.
    """
    if not (path or named) or (path and named):
        raise OptionError(
            "Name one config, project or folder.", "For example: redcap-etl run study.ini"
        )
    path = find(path or named or "")
    options_of = partial(
        options_for,
        start=start,
        end=end,
        records=",".join(records) if records else None,
        only=only,
        rebuild=rebuild,
        full=full,
        resume=resume,
        dry_run=dry_run,
        allow_shrink=allow_shrink,
        adopt=adopt,
        accept_schema_change=accept_schema_change,
        cut=cut,
    )
    if not names_many(path):
        process = load(path, assignments)
        run_here(process, options_of(process))
        return
    if records or rebuild or resume:
        raise OptionError("--records, --rebuild and --resume are for one process.", "Name it.")
    from airflow_redcap_etl.cli.running_many import run_many

    catalog = load_all(path, assignments)
    options = {process.id: options_of(process) for process in catalog.processes}
    for process in catalog.processes:
        check_options(process, options[process.id])
    if not run_many(catalog, options, settings_from(assignments), jobs):
        raise Failed


def run_here(process: Process, options: RunOptions) -> None:
    """Run one process, and show its progress, its messages and the rows that it wrote."""
    with progress_bar() as on_progress:
        result = run_process(process, options, LazyConnections(), show_message, on_progress)
    if result.exception:
        show_frames(result.exception)
        raise Failed
    show_rows(result.rows, "Rows" if options.dry_run else "Rows written")
