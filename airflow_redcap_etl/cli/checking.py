"""The commands that look and change nothing: ``check``, ``plan``, ``rules`` and ``verify``."""

import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable

import click

from airflow_redcap_etl.alerts import send_test_mail
from airflow_redcap_etl.cli.common import Failed, inquiry, load, load_all
from airflow_redcap_etl.cli.output import say, show_frames, show_json
from airflow_redcap_etl.cli.parameters import (
    config_argument,
    json_option,
    path_argument,
    set_option,
)
from airflow_redcap_etl.core.errors import ConfigError, EtlError, Problem, counted, error_text
from airflow_redcap_etl.core.process import MappedStep, Process
from airflow_redcap_etl.core.run import Resources, Run
from airflow_redcap_etl.exports.step import ExportStep, export_steps
from airflow_redcap_etl.runner import OptionError


@click.command()
@path_argument
@click.option("--offline", is_flag=True, help="Check only the files, and connect to nothing.")
@click.option(
    "--send-test-mail",
    "test_mail",
    is_flag=True,
    help="Send a test mail to every address that gets alerts.",
)
@set_option
def check(path: Path, offline: bool, test_mail: bool, assignments: Sequence[str]) -> None:
    """Look for mistakes in configs, connections and rights.

    Reads each config and the files that it names, and then connects to its source and its
    destination. It changes nothing.
    """
    if offline and test_mail:
        raise OptionError("--offline cannot be combined with --send-test-mail.")
    catalog = load_all(path, assignments)
    seen: set[Problem] = set()

    def report(problems: Iterable[Problem]) -> bool:
        found = list(problems)
        for problem in found:
            if problem not in seen:
                say(f"{'warning' if problem.is_warning else 'error'}: {problem}")
                seen.add(problem)
        return all(problem.is_warning for problem in found)

    report(catalog.warnings)
    for error in catalog.broken.values():
        report(error.problems)
    writers: dict[tuple[str, str], Process] = {}
    examine, each = partial(_examine, offline=offline, test_mail=test_mail), catalog.processes
    if offline:
        findings: Iterable[_Findings] = map(examine, each)
    else:
        from airflow_redcap_etl.cli.forking import side_by_side

        findings = side_by_side(examine, each)
    for found, process in zip(findings, each, strict=True):
        if found.mailed:
            say(f"{process.id}: test mail sent to {found.mailed}")
        if report([*found.problems, *_clashes(process, found.tables, writers)]):
            say(f"ok: {process.id}")
    warnings = sum(problem.is_warning for problem in seen)
    say(f"{counted(len(seen) - warnings, 'error')}, {counted(warnings, 'warning')}.")
    if len(seen) > warnings:
        raise Failed


class _Findings(NamedTuple):
    problems: list[Problem]
    tables: list[tuple[str, str]]  # that the process alone may write, each with its database
    mailed: str | None  # who was sent a test mail


def _clashes(
    process: Process, tables: list[tuple[str, str]], writers: dict[tuple[str, str], Process]
) -> Iterator[Problem]:
    for database, table in tables:
        if (other := writers.setdefault((database, table), process)) is not process:
            cause = f"Table '{table}' in {database} is also written by {other.path}."
            yield Problem(cause, "Give one of them another table name or prefix.", process.path)


def _export_problems(exports: list[ExportStep], run: Run | None) -> Iterator[Problem]:
    for step in exports:
        try:
            step.check(run)
        except EtlError as error:
            yield Problem(str(error), "", step.settings.to.file, step.settings.to.line, step.id)


def _examine(
    process: Process, databases: Resources | None = None, *, offline: bool, test_mail: bool
) -> _Findings:
    problems, tables, mailed = list(process.warnings), [], None
    try:
        problems.extend(process.check_files())
        exports = export_steps(process)
        if offline:
            problems += _export_problems(exports, None)
            return _Findings(problems, process.exclusive_tables(None), None)
        with inquiry(databases=databases) as run:
            problems.extend(process.check_services(run))
            tables = process.exclusive_tables(run)
            problems += _export_problems(exports, run)
            if test_mail:
                mailed = ", ".join(send_test_mail(process, run)) or "nobody, as it has no address"
    except ConfigError as error:
        problems += error.problems
    except Exception as error:  # one process must not keep the others from being checked
        show_frames(error)
        problems.append(Problem(error_text(error), file=process.path))
    return _Findings(problems, tables, mailed)


@click.command()
@config_argument
@json_option
@set_option
def plan(config: Path, as_json: bool, assignments: Sequence[str]) -> None:
    """Show the steps that a run would take.

    It connects to nothing. Under Airflow, the steps are tasks.
    """
    process = load(config, assignments)
    process = replace(process, steps=(*process.steps, *export_steps(process)))
    if as_json:
        steps = [{"id": step.id, "kind": step.kind, "after": step.after} for step in process.steps]
        show_json({"id": process.id, "format": process.format, "steps": steps})
        return
    from rich.console import Console
    from rich.text import Text
    from rich.tree import Tree

    groups: dict[tuple[str, ...], Tree] = {(): Tree(Text(f"{process.id} ({process.format})"))}
    for previous, step in zip((None, *process.steps), process.steps, strict=False):
        *names, name = step.id.split(".")
        group: tuple[str, ...] = ()
        for part in names:
            parent, group = group, (*group, part)
            if group not in groups:
                groups[group] = groups[parent].add(Text(part))
        label = Text(name + ("[batch]" if isinstance(step, MappedStep) else ""))
        if step.after and not (process.tree and previous and step.after == (previous.id,)):
            label.append(f"  after {', '.join(step.after)}", style="dim")
        groups[group].add(label)
    Console().print(groups[()])


@runtime_checkable
class _GeneratesRules(Protocol):
    def generate_rules(self, run: Run, **autogen: bool | str) -> str: ...


@click.command()
@config_argument
@click.option(
    "-c", "--complete-fields", "complete", is_flag=True, help="Include each form's status."
)
@click.option(
    "-d", "--dag-fields", "dag", is_flag=True, help="Include each record's data access group."
)
@click.option("-f", "--file-fields", "file", is_flag=True, help="Include file upload fields.")
@click.option(
    "-s",
    "--survey-fields",
    "survey",
    is_flag=True,
    help="Include survey identifiers and timestamps.",
)
@click.option("-n", "--notes-fields", "notes", is_flag=True, help="Leave out notes fields.")
@click.option(
    "-i",
    "--identifier-fields",
    "identifiers",
    is_flag=True,
    help="Leave out the fields that are marked as identifiers.",
)
@click.option(
    "-t",
    "--table-nonrepeating",
    "table",
    metavar="NAME",
    help="Put all non-repeating forms in one table of this name.",
)
@set_option
def rules(
    config: Path,
    complete: bool,
    dag: bool,
    file: bool,
    survey: bool,
    notes: bool,
    identifiers: bool,
    table: str | None,
    assignments: Sequence[str],
) -> None:
    """Print REDCap-ETL rules that would load a whole project.

    The transformation rules are generated from the config's first project. The options add to the
    config's own autogen properties. Only the rules go to standard output, so they can be redirected
    to a file.
    """
    if table is not None and not re.fullmatch(r"\w+", table, re.ASCII):
        raise OptionError("The table's name may hold only letters, digits and underscores.")
    process = load(config, assignments)
    if not isinstance(process, _GeneratesRules):
        raise EtlError(f"'rules' does not apply to {process.format} processes.")
    autogen: dict[str, bool | str | None] = {
        "include_complete_fields": complete,
        "include_dag_fields": dag,
        "include_file_fields": file,
        "include_survey_fields": survey,
        "remove_notes_fields": notes,
        "remove_identifier_fields": identifiers,
        "non_repeating_fields_table": table,
    }
    with inquiry() as run:
        text = process.generate_rules(run, **{key: on for key, on in autogen.items() if on})
    sys.stdout.write(text.rstrip("\n") + "\n")


@click.command()
@config_argument
@set_option
def verify(config: Path, assignments: Sequence[str]) -> None:
    """Check that the loaded tables still match REDCap.

    Fetches every record again, and lists how the loaded tables differ. It leaves them as they are.
    """
    process = load(config, assignments)
    with inquiry() as run:
        differences = process.verify(run)
    say("\n".join(differences) or "The tables match the source.")
    if differences:
        raise Failed
