"""``redcap-etl export``."""

from dataclasses import replace
from typing import Annotated

from typer import Argument, Option

from airflow_redcap_etl.api import LazyConnections
from airflow_redcap_etl.cli.common import Assignments, ConfigPath, Failed, load
from airflow_redcap_etl.cli.history import point_of
from airflow_redcap_etl.cli.output import say, show_error, show_message, show_rows, show_table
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


def _names(what: str, help: str) -> object:
    return Option(metavar=f"{what},{what}", help=help)


def export(
    config: ConfigPath,
    name: Annotated[
        str | None,
        Argument(
            metavar="NAME",
            help="The name of one export in redcap-etl.yaml. The default is all of them.",
        ),
    ] = None,
    to: Annotated[
        str | None,
        Option(metavar="PLACE", help="The file, the folder or the object store's URL to write to."),
    ] = None,
    format: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help=f"The kind of files: {', '.join(FORMATS)}."
            " The default goes by the extension of --to.",
        ),
    ] = None,
    as_of: Annotated[
        str | None,
        Option(
            metavar="WHEN",
            help="Export the data as it was at a cut, at the end of a day or at a time.",
        ),
    ] = None,
    tables: Annotated[
        list[str] | None, _names("GLOB", "Export only the tables whose names match.")
    ] = None,
    group: Annotated[
        str | None, Option(metavar="NAME", help="Export only this data access group's records.")
    ] = None,
    labels: Annotated[
        bool, Option("--labels", help="Write choices as their labels instead of their codes.")
    ] = False,
    csv_exact: Annotated[
        bool,
        Option(
            "--csv-exact",
            help="In CSV files, put no apostrophe before text that a spreadsheet would run as"
            " a formula.",
        ),
    ] = False,
    deidentify: Annotated[
        bool,
        Option(
            "--deidentify",
            help="Write only the columns that are known to be safe, with ids hashed and dates"
            f" shifted. The secret key is read from the environment variable {KEY_VARIABLE}.",
        ),
    ] = False,
    keep: Annotated[
        list[str] | None,
        _names("FIELD", "With --deidentify, keep these fields although they would be dropped."),
    ] = None,
    drop: Annotated[
        list[str] | None,
        _names("FIELD", "With --deidentify, drop these fields although they would be kept."),
    ] = None,
    connection: Annotated[
        str | None,
        Option(
            metavar="airflow://ID",
            help="The Airflow connection that holds the object store's login.",
        ),
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="List what would become of each column, but write nothing.")
    ] = False,
    force: Annotated[
        bool,
        Option(
            "--force",
            help="Write even if nothing is new, and overwrite files that no export of this process"
            " wrote.",
        ),
    ] = False,
    assignments: Assignments = None,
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


def _split(texts: list[str] | None) -> tuple[str, ...]:
    return split_list(",".join(texts or ()))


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
