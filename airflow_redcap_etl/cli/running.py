"""``redcap-etl run``."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from airflow_redcap_etl.api import LazyConnections, options_for
from airflow_redcap_etl.catalog import find
from airflow_redcap_etl.cli.common import (
    Assignments,
    Failed,
    load,
    load_all,
    names_many,
    settings_from,
)
from airflow_redcap_etl.cli.output import progress_bar, show_frames, show_message, show_rows
from airflow_redcap_etl.core.process import Process
from airflow_redcap_etl.core.run import RunOptions
from airflow_redcap_etl.runner import OptionError, check_options, run_process

Full = Annotated[bool, Option("--full", help="Load everything, and not only what has changed.")]
Records = Annotated[
    list[str] | None,
    Option(
        metavar="ID,ID",
        help="Reload only these records. The cutoff, up to which changes count as loaded,"
        " does not move.",
    ),
]
Resume = Annotated[
    bool, Option("--resume", help="Continue the last run that failed or was stopped.")
]
DryRun = Annotated[
    bool, Option("--dry-run", help="Read the source and count the rows, but change nothing.")
]
AllowShrink = Annotated[
    bool,
    Option(
        "--allow-shrink",
        help="Go on even if the load empties a table, removes most records or loses columns.",
    ),
]
Adopt = Annotated[bool, Option("--adopt", help="Take over tables that another process loads.")]
AcceptSchemaChange = Annotated[
    bool,
    Option(
        "--accept-schema-change",
        help="Go on although the data dictionary has changed and on_schema_change is stop.",
    ),
]


def run(
    config: Annotated[
        Path | None,
        Argument(
            metavar="PATH",
            help="A config's path, a process's id, a folder of configs, or a redcap-etl.yaml.",
            readable=False,
        ),
    ] = None,
    named: Annotated[
        Path | None,
        Option(
            "-c",
            metavar="CONFIG",
            help="Name the config as REDCap-ETL's command does, in place of PATH.",
            readable=False,
        ),
    ] = None,
    full: Full = False,
    start: Annotated[
        str | None,
        Option(
            "--from",
            metavar="TIME",
            help="Reload only what has changed since this time, such as 2026-01-31. The cutoff"
            " does not move.",
        ),
    ] = None,
    end: Annotated[
        str | None,
        Option(
            "--to",
            metavar="TIME",
            help="Reload only what changed before this time. The cutoff does not move.",
        ),
    ] = None,
    records: Records = None,
    only: Annotated[
        list[str] | None,
        Option(
            metavar="GLOB",
            help="Run only the steps or groups that match. The plan command lists them.",
        ),
    ] = None,
    rebuild: Annotated[
        str | None,
        Option(
            metavar="TABLE",
            help="Empty this Avni report table, and fill it again from the beginning.",
        ),
    ] = None,
    resume: Resume = False,
    dry_run: DryRun = False,
    allow_shrink: AllowShrink = False,
    adopt: Adopt = False,
    accept_schema_change: AcceptSchemaChange = False,
    cut: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="After the load, keep the data under this name, as the cut command does.",
        ),
    ] = None,
    jobs: Annotated[
        int,
        Option(
            "-j",
            "--jobs",
            metavar="N",
            min=1,
            help="Run this many of a folder's processes at the same time.",
        ),
    ] = 6,
    assignments: Assignments = None,
) -> None:
    """Run a process, or all in a folder, without Airflow.

    It takes the same steps as the process's DAG, one after another. If another run of the process
    is under way, it waits for that one to end.
    """
    if not (config or named) or (config and named):
        raise OptionError(
            "Name one config, project or folder.", "For example: redcap-etl run study.ini"
        )
    path = find(config or named or "")
    options_of = partial(
        options_for,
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
