"""``redcap-etl export``."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import click

from airflow_redcap_etl.api import LazyConnections
from airflow_redcap_etl.cli.common import Failed, load
from airflow_redcap_etl.cli.history import point_of
from airflow_redcap_etl.cli.output import say, show_error, show_message, show_rows, show_table
from airflow_redcap_etl.cli.parameters import argument, config_argument, set_option
from airflow_redcap_etl.core.errors import ConfigError, suggestion
from airflow_redcap_etl.core.execution import persist
from airflow_redcap_etl.core.export_settings import (
    KEY_VARIABLE,
    Deidentification,
    ExportSettings,
)
from airflow_redcap_etl.core.location import Location
from airflow_redcap_etl.core.process import Process
from airflow_redcap_etl.core.run import Run, RunOptions
from airflow_redcap_etl.exports.file_formats import FORMATS, checked_format
from airflow_redcap_etl.exports.step import GROUP, ExportStep, export_steps, exportable
from airflow_redcap_etl.runner import OptionError, open_run, split_list


@click.command()
@config_argument
@argument(
    "name",
    required=False,
    help="The name of one export in redcap-etl.yaml. The default is all of them.",
)
@click.option(
    "--to", metavar="PLACE", help="The file, the folder or the object store's URL to write to."
)
@click.option(
    "--format",
    metavar="NAME",
    help=f"The kind of files: {', '.join(FORMATS)}. The default goes by the extension of --to.",
)
@click.option(
    "--as-of",
    metavar="WHEN",
    help="Export the data as it was at a cut, at the end of a day or at a time.",
)
@click.option(
    "--tables", multiple=True, metavar="GLOB,GLOB", help="Export only the tables whose names match."
)
@click.option("--group", metavar="NAME", help="Export only this data access group's records.")
@click.option(
    "--labels", is_flag=True, help="Write choices as their labels instead of their codes."
)
@click.option(
    "--csv-exact",
    is_flag=True,
    help="In CSV files, put no apostrophe before text that a spreadsheet would run as a formula.",
)
@click.option(
    "--deidentify",
    is_flag=True,
    help="Write only the columns that are known to be safe, with ids hashed and dates"
    f" shifted. The secret key is read from the environment variable {KEY_VARIABLE}.",
)
@click.option(
    "--keep",
    multiple=True,
    metavar="FIELD,FIELD",
    help="With --deidentify, keep these fields although they would be dropped.",
)
@click.option(
    "--drop",
    multiple=True,
    metavar="FIELD,FIELD",
    help="With --deidentify, drop these fields although they would be kept.",
)
@click.option(
    "--connection",
    metavar="airflow://ID",
    help="The Airflow connection that holds the object store's login.",
)
@click.option(
    "--dry-run", is_flag=True, help="List what would become of each column, but write nothing."
)
@click.option(
    "--force",
    is_flag=True,
    help="Write even if nothing is new, and overwrite files that no export of this process wrote.",
)
@set_option
def export(
    config: Path,
    name: str | None,
    to: str | None,
    format: str | None,
    as_of: str | None,
    tables: Sequence[str],
    group: str | None,
    labels: bool,
    csv_exact: bool,
    deidentify: bool,
    keep: Sequence[str],
    drop: Sequence[str],
    connection: str | None,
    dry_run: bool,
    force: bool,
    assignments: Sequence[str],
) -> None:
    """Write the loaded tables to files, a lake or DuckDB.

    With --to, it writes one export as the options describe it. Without, it writes the exports that
    redcap-etl.yaml names. It reads the loaded tables, and never the source.
    """
    if (keep or drop) and not deidentify:
        raise OptionError("--keep and --drop need --deidentify.")
    if format is not None and format not in FORMATS:
        raise OptionError(f"There is no format '{format}'.", f"Use one of: {', '.join(FORMATS)}.")
    if "" in (to, group) or (tables and not _split(tables)):  # as from an empty shell variable
        raise OptionError("--to, --group and --tables need a value.")
    if as_of is not None and (name is not None or not (to or dry_run)):
        raise OptionError("--as-of needs a place of its own.", "For example: --to paper1.duckdb")
    process = load(config, assignments)
    point = None if as_of is None else point_of(as_of, "--as-of", process)
    asked = ExportSettings(
        to=Location(to or "", "--to"),
        format=FORMATS[format].name if format else None,
        connection=connection,
        tables=_split(tables),
        group=group,
        labels=labels,
        csv_exact=csv_exact,
        deidentify=deidentify and Deidentification(keep=_split(keep), drop=_split(drop)),
    )
    steps = _steps(process, name, asked, dry_run)
    has_failed = False
    for step in steps:
        with open_run(LazyConnections(), RunOptions(dry_run=dry_run), show_message) as run:
            try:
                _perform(replace(step, force=force, as_of=point), run)
            except Exception as error:  # one export's failure must not keep back the others
                show_error(error)
                has_failed = True
    if has_failed:
        raise Failed


def _split(texts: Sequence[str]) -> tuple[str, ...]:
    return split_list(",".join(texts))


def _steps(
    process: Process, name: str | None, asked: ExportSettings, is_dry: bool
) -> list[ExportStep]:
    configured = {step.id.removeprefix(f"{GROUP}."): step for step in export_steps(process)}
    has_options = asked != ExportSettings(to=Location("", "--to"))
    if name is not None and has_options:
        raise OptionError("A named export takes its options from redcap-etl.yaml.")
    if name is not None and name not in configured:
        raise OptionError(f"'{process.id}' has no export '{name}'.", suggestion(name, configured))
    if configured and not has_options:
        return [step for each, step in configured.items() if name in (None, each)]
    if not (asked.to.text or is_dry):
        raise OptionError("Say where to write.", "For example: --to study.duckdb")
    try:
        if asked.to.text:
            checked_format(asked)
    except ConfigError as error:
        raise OptionError(str(error)) from None
    return [ExportStep(id="export", process=exportable(process), settings=asked)]


def _perform(step: ExportStep, run: Run) -> None:
    if not run.options.dry_run:
        result = persist(step, run, step.process.settings.retries_or_default, lambda: step.run(run))
        show_rows(result["rows"] if result["is_new"] else {})
        return
    from airflow_redcap_etl.exports.preview import preview

    lines = preview(step, run)
    say(f"This is a dry run of the step '{step.id}' of '{step.process.id}'. Nothing is written.")
    show_table(("Table", "Column", "Label", "Fate", "Because"), lines)
