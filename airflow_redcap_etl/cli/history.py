"""``redcap-etl cut`` and ``diff``."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

import click

from airflow_redcap_etl.cli.common import inquiry, load
from airflow_redcap_etl.cli.output import local_time, say, show_table
from airflow_redcap_etl.cli.parameters import argument, config_argument, set_option
from airflow_redcap_etl.core.cuts import Point, checked_cut_name, parse_point
from airflow_redcap_etl.core.errors import counted
from airflow_redcap_etl.core.process import Process
from airflow_redcap_etl.core.urls import local_path
from airflow_redcap_etl.runner import OptionError, reading_option

if TYPE_CHECKING:
    from airflow_redcap_etl.formats.redcap.process import RedcapProcess

CHANGES_SHOWN = 1000
_HEADINGS = {
    "record_id": "Record",
    "redcap_event_name": "Event",
    "redcap_repeat_instance": "Instance",
    "field_name": "Field",
    "old_value": "Old value",
    "new_value": "New value",
    "kind": "Change",
    "loaded_at": "Loaded",
    "source": "Source",
}


def of_redcap(process: Process, command: str) -> "RedcapProcess":
    from airflow_redcap_etl.formats.redcap.process import RedcapProcess

    if not (isinstance(process, RedcapProcess) and process.job.load_steps):
        raise OptionError(f"'{command}' applies only to processes that load a REDCap project.")
    return process


def point_of(text: str, option: str, process: Process) -> Point:
    with reading_option(option):
        return parse_point(text, process.settings.timezone)


@click.command()
@config_argument
@argument("name", help="A new name for the cut, such as paper1.")
@set_option
def cut(config: Path, name: str, assignments: Sequence[str]) -> None:
    """Keep the data as it is now under a name.

    Such a cut can be exported or compared at any later time, whatever has been loaded since. The
    process needs the history setting.
    """
    with reading_option("NAME"):
        checked_cut_name(name)
    process = of_redcap(load(config, assignments), "cut")
    with inquiry(read_only=False) as run:
        cuts = process.take_cut(run, name)
    for each in cuts:
        loaded = local_time(each.loaded_at, process)
        say(f"The cut '{name}' has {counted(each.records, 'record')}, last changed on {loaded}.")
        say(f"Checksum of the records: {each.records_checksum}")
        say(f"Checksum of the design:  {each.design_checksum}")


@click.command()
@config_argument
@click.option(
    "--from",
    "since",
    required=True,
    metavar="WHEN",
    help="The earlier point: a cut's name, a day or a time.",
)
@click.option(
    "--to", "until", metavar="WHEN", help="The later point. The default is the last load."
)
@click.option("--record", metavar="ID", help="Show only this record.")
@click.option("--output", metavar="FILE", help="Write all the changes to this .csv or .xlsx file.")
@set_option
def diff(
    config: Path,
    since: str,
    until: str | None,
    record: str | None,
    output: str | None,
    assignments: Sequence[str],
) -> None:
    """Show which values changed between two points in time.

    The process needs the history setting. A day stands for its end.
    """
    if record == "":  # as from an empty shell variable; it must not mean every record
        raise OptionError("--record needs a value.")
    if output is not None and Path(output).suffix.lower() not in (".csv", ".xlsx"):
        raise OptionError("--output takes a CSV or Excel file.", "End its name in .csv or .xlsx.")
    process = of_redcap(load(config, assignments), "diff")
    first = point_of(since, "--from", process)
    last = None if until is None else point_of(until, "--to", process)
    with inquiry() as run, process.changes(run, first, last, record) as table:
        if output:
            from airflow_redcap_etl.exports.exporting import write_file

            write_file(table, Path(local_path(output)).absolute())
            say(f"The changes are in {output}.")
            return
        rows: list[dict[str, object]] = []
        for frame in table.read(list(_HEADINGS)):
            rows += frame.head(CHANGES_SHOWN + 1).to_dicts()
            if len(rows) > CHANGES_SHOWN:
                break
    _show(rows, process)


def _show(rows: list[dict[str, object]], process: "RedcapProcess") -> None:
    unused = {n for n in _HEADINGS if n.startswith("redcap_") and not any(row[n] for row in rows)}
    names = [name for name in _HEADINGS if name not in unused]
    names = names if len(process.job.load_steps) > 1 else names[:-1]

    def shown(value: object) -> str:
        if isinstance(value, datetime):
            return local_time(value.replace(tzinfo=UTC), process)
        return "" if value is None else str(value)

    lines = [[shown(row[name]) for name in names] for row in rows[:CHANGES_SHOWN]]
    show_table([_HEADINGS[name] for name in names], lines)
    if len(rows) > CHANGES_SHOWN:
        say(f"These are the first {CHANGES_SHOWN:,} changes. To get them all, use --output.")
    else:
        say(f"{counted(len(rows), 'change')}." if rows else "Nothing has changed.")
