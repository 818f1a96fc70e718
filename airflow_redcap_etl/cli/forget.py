"""``redcap-etl forget``."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import click

from airflow_redcap_etl.api import LazyConnections
from airflow_redcap_etl.cli.common import Failed, inquiry, load
from airflow_redcap_etl.cli.history import of_redcap
from airflow_redcap_etl.cli.output import local_time, say, show_aside, show_table
from airflow_redcap_etl.cli.parameters import argument, config_argument, set_option
from airflow_redcap_etl.core.errors import counted, error_text
from airflow_redcap_etl.core.execution import in_turn
from airflow_redcap_etl.core.run import Message, Run, RunOptions, utc_now
from airflow_redcap_etl.runner import OptionError, open_run

if TYPE_CHECKING:
    from airflow_redcap_etl.formats.redcap.load.forgetting import Receipt
    from airflow_redcap_etl.formats.redcap.process import RedcapProcess

T = TypeVar("T")
_ELSEWHERE = (
    "REDCap itself, backups, and whatever others have copied.",
    "Exports that redcap-etl.yaml does not name, those of past loads, and files that 'diff' wrote.",
    "The options of any Airflow run that named the record, and your shell's history.",
)


@click.command()
@config_argument
@argument("record", help="The record's id, exactly as REDCap has it.")
@click.option(
    "--task",
    "tasks",
    multiple=True,
    metavar="NAME",
    help="In a workflow, a task that loads this participant.",
)
@click.option("--undo", is_flag=True, help="Let the next run load the record again.")
@click.option("--yes", is_flag=True, help="Go on without asking first.")
@set_option
def forget(
    config: Path,
    record: str,
    tasks: Sequence[str],
    undo: bool,
    yes: bool,
    assignments: Sequence[str],
) -> None:
    """Remove a participant who has withdrawn.

    Removes the record from everything that the process holds, and keeps it out of later loads. It
    lists what would go and asks you first. The record stays in REDCap.
    """
    if not record.strip():
        raise OptionError("Name the record to forget.")
    process = of_redcap(load(config, assignments), "forget")
    with inquiry() as run:
        found = process.find_record(run, record, tasks)
    if undo:
        if not _in_turn(lambda run: process.unblock(run, record, tasks)):
            raise OptionError(f"'{process.id}' has not forgotten this record.", "Check its id.")
        say("The next run will load the record again, if REDCap has it. Its past stays erased.")
        return
    _show_plan(process, found)
    if not yes:
        if not sys.stdin.isatty():
            raise OptionError("Nothing was removed.", "To go on without being asked, add --yes.")
        if not click.confirm("This cannot be undone. Go on?"):
            say("Nothing was removed.")
            raise Failed
    receipt = _in_turn(lambda run: process.forget(run, record, tasks))
    _show_receipt(process, receipt, _rewrite_exports(process, receipt))
    if not receipt.is_complete:
        say("Some copies could not be removed. Mend the cause, and give this command again.")
        raise Failed


def _in_turn(work: Callable[[Run], T]) -> T:
    with open_run(LazyConnections(), RunOptions(), _show_waits) as run:
        return in_turn(run, lambda: work(run))


def _show_waits(message: Message) -> None:
    if message.explains_wait:
        say(message.text)
    show_aside(message)


def _show_rows(receipt: "Receipt") -> None:
    show_table(("Database", "Table", "Rows"), ((*place, n) for place, n in receipt.rows.items()))
    say()


def _show_plan(process: "RedcapProcess", found: "Receipt") -> None:
    if found.rows:
        say(f"These rows of the record will be deleted from '{process.id}':")
        _show_rows(found)
    else:
        say(f"No table of '{process.id}' holds this record. Check its id.")
    if any(task.files_to for task in process.job.tasks):
        say("Its uploaded files will be deleted.")
    if names := ", ".join(process.settings.exports):
        say(f"These exports will be written again, and lose their earlier versions: {names}.")
    say("Later loads will leave it out, even if REDCap still has it.")


def _rewrite_exports(process: "RedcapProcess", receipt: "Receipt") -> list[str]:
    """Write each configured export again, and return the places of those that were."""
    from airflow_redcap_etl.exports.exporting import export

    written = []
    for name, settings in process.settings.exports.items():
        try:
            done = _in_turn(partial(export, process, settings=settings, erase_history=True))
            written.append(done.target)
        except Exception as error:  # one export's failure must not keep back the others
            receipt.unreached.append(f"The export '{name}'. {error_text(error)}")
            receipt.is_complete = False
    return written


def _show_receipt(process: "RedcapProcess", receipt: "Receipt", exports: list[str]) -> None:
    rows, files = counted(receipt.rows.total(), "row"), counted(receipt.files, "file")
    say()
    heading = f"Receipt, {local_time(utc_now(), process)}: '{process.id}'"
    if receipt.rows or receipt.files:
        say(f"{heading} has forgotten one record.")
    else:  # a mistyped id must not get the receipt of an erasure
        say(f"{heading} held nothing under this id.")
        say("Unless you have forgotten it before, check the id. To take this back, add --undo.")
    say(f"Deleted: {rows} and {files}.")
    _show_rows(receipt)
    for target in exports:
        say(f"Written again: {target}")
    say("Not reached:")
    for text in (*dict.fromkeys(receipt.unreached), *_ELSEWHERE):
        say(f"- {text}")
