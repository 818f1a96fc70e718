"""What destinations remember: ``status`` and ``state``."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import click

from airflow_redcap_etl.alerts.reports import UNRECORDED
from airflow_redcap_etl.catalog import find
from airflow_redcap_etl.cli.common import Failed, inquiry, load, load_all, names_many
from airflow_redcap_etl.cli.output import (
    complain,
    local_time,
    say,
    show_frames,
    show_json,
    show_lines,
    show_rows,
    show_table,
)
from airflow_redcap_etl.cli.parameters import (
    OrderedGroup,
    argument,
    config_argument,
    json_option,
    path_argument,
    set_option,
)
from airflow_redcap_etl.core.errors import counted, error_text
from airflow_redcap_etl.core.process import Process
from airflow_redcap_etl.core.run import Resources, utc_now
from airflow_redcap_etl.core.status import RunRecord, Status
from airflow_redcap_etl.core.values import parse_duration, parse_time
from airflow_redcap_etl.runner import OptionError, reading_option

RUNS_SHOWN = 5
_STATES = ("broken", "error", "failed", "stale", "not loaded", "rejects", "running", "ok")
# By a run's mode, the words that lead to its reason.
_KINDS_OF_RUN: dict[str | None, str] = {
    "full": "a full load, because",
    "incremental": "an incremental load:",
    "backfill": "a backfill:",
    "skipped": "skipped.",
}


@click.command()
@path_argument
@json_option
@click.option(
    "--stale-after",
    metavar="AGE",
    help="Exit as failed if a process's data is older than this, such as 26h.",
)
@set_option
def status(path: Path, as_json: bool, stale_after: str | None, assignments: Sequence[str]) -> None:
    """Show how the last runs went, and what is loaded.

    For one process, it lists the last runs, the rows in each table and the rejected values. For a
    folder, it prints a line for each process, with trouble first.
    """
    from airflow_redcap_etl.cli.forking import side_by_side

    with reading_option("--stale-after"):
        oldest = None if stale_after is None else utc_now() - parse_duration(stale_after)
    path = find(path)
    catalog, is_brief = load_all(path, assignments), names_many(path) and not as_json
    errors = [str(error) for error in catalog.broken.values()]
    lines = [(catalog.id_of(each), "broken", "", str(e)) for each, e in catalog.broken.items()]
    reports = []
    answers = side_by_side(partial(_ask, wants_lag=not is_brief), catalog.processes)
    for (statuses, lag, failure), process in zip(answers, catalog.processes, strict=True):
        reports.append(
            {
                "id": process.id,
                "format": process.format,
                "path": str(process.path),
                "destinations": statuses,
                "lag": lag,
                "error": failure,
            }
        )
        stale = [s for s in statuses if oldest and (not s.fresh_as_of or s.fresh_as_of < oldest)]
        errors += [f"{process.id}: {failure}"] if failure else []
        errors += (
            f"{process.id} is stale in {s.destination}: {_freshness(s, process)}" for s in stale
        )
        if is_brief:
            state, note = ("error", failure) if failure else _summary(statuses, bool(stale))
            successes = [each.last_success for each in statuses if each.last_success]
            last = local_time(min(successes), process) if successes else ""
            lines.append((process.id, state, last, note))
        elif not as_json:
            for destination in statuses:
                _show_status(process, destination)
            show_table(("Source", "Lag"), lag.items())
    if as_json:
        show_json(reports)
    elif is_brief:
        show_lines(sorted(lines, key=lambda line: (_STATES.index(line[1]), line[0])))
    if errors:
        complain("\n".join(errors))
        raise Failed


def _ask(
    process: Process, databases: Resources, wants_lag: bool
) -> tuple[list[Status], dict[str, str], str | None]:
    """Return what the destinations have stored, the source's lag, and any failure to find out."""
    statuses: list[Status] = []
    try:
        with inquiry(databases=databases) as run:
            statuses = process.status(run)
            return statuses, process.lag(run) if wants_lag else {}, None
    except Exception as error:  # one unreachable database must not hide the others
        show_frames(error)
        return statuses, {}, error_text(error)


def _summary(statuses: list[Status], is_stale: bool) -> tuple[str, str]:
    """Return the worst state of a process in any destination, and a note on it."""
    if failure := next((each.failure for each in statuses if each.failure), None):
        return "failed", failure.error or UNRECORDED
    rejects = sum(reject.count for each in statuses for reject in each.rejects)
    note = counted(sum(count for each in statuses for count in each.rows.values()), "row")
    note += f", {counted(rejects, 'reject')}" if rejects else ""
    if is_stale:
        return "stale", note
    if any(run.outcome == "running" for each in statuses for run in each.runs[:1]):
        return "running", note
    if not all(each.last_success for each in statuses):
        return "not loaded", note
    return "rejects" if rejects else "ok", note


def _freshness(status: Status, process: Process) -> str:
    if status.fresh_as_of is None:
        return "no complete run has succeeded yet."
    return (
        f"its last successful run was {local_time(status.last_success, process)},"
        f" with data up to {local_time(status.fresh_as_of, process)}."
    )


def _show_cutoff(process: Process, status: Status) -> None:
    say(f"{process.id} in {status.destination}")
    say(f"Cutoff: {local_time(status.cutoff, process)}")
    say(f"Last full load: {local_time(status.last_full_load, process)}")


def _notes_on(run: RunRecord) -> Iterator[str]:
    """Say in sentences why the last run was of its kind, what it noticed and why it failed."""
    if reason := (run.reason or "").rstrip("."):
        yield f"The last run was {_KINDS_OF_RUN.get(run.mode, 'a partial one:')} {reason}."
    for change in run.schema_changes:
        yield f"It found a change in the source's design: {change}"
    if run.error:
        yield f"The last run failed: {run.error}"


def _show_status(process: Process, status: Status) -> None:
    _show_cutoff(process, status)
    if not status.runs:
        say("No runs yet.")
    show_table(
        ("Started", "Trigger", "Mode", "Outcome", "Rows", "Rejects"),
        (
            (
                local_time(run.started_at, process),
                run.trigger,
                run.mode or "",
                run.outcome if run.scope == "complete" else f"{run.outcome} ({run.scope})",
                sum(run.rows.values()),
                run.rejects,
            )
            for run in status.runs[:RUNS_SHOWN]
        ),
    )
    for run in status.runs[:1]:
        for note in _notes_on(run):
            say(note)
    if (failure := status.failure) and failure not in status.runs[:1]:
        started = local_time(failure.started_at, process)
        say(f"A run failed on {started}, and no later run has done its work:")
        say(failure.error or UNRECORDED)
    show_rows(status.rows)
    if status.retired:
        say(f"Retired tables, which are no longer loaded: {', '.join(status.retired)}")
    show_table(
        ("Table", "Field", "Rejected because", "Values"),
        ((reject.table, reject.field, reject.reason, reject.count) for reject in status.rejects),
    )
    show_table(
        ("Cut", "Taken", "Records", "Forgotten since", "Checksum"),
        (
            (
                c.name,
                local_time(c.taken_at, process),
                c.records,
                c.forgotten,
                c.records_checksum[:12],
            )
            for c in status.cuts
        ),
    )
    say()


@click.group(cls=OrderedGroup)
def state() -> None:
    """Show or change the time up to which changes are loaded."""


@state.command()
@config_argument
@set_option
def show(config: Path, assignments: Sequence[str]) -> None:
    """Show a process's cutoff.

    The cutoff is the time up to which the source's changes have been loaded.
    """
    process = load(config, assignments)
    with inquiry() as run:
        for status in process.status(run):
            _show_cutoff(process, status)


@state.command("set")
@config_argument
@argument(
    "time",
    help="The new cutoff, such as 2026-01-31 or 2026-01-31T14:00-06:00. It cannot be in the"
    " future.",
)
@set_option
def set_cutoff(config: Path, time: str, assignments: Sequence[str]) -> None:
    """Set a process's cutoff by hand.

    The next incremental run then fetches what has changed since that time. It applies to REDCap,
    epts-etl and Avni.
    """
    process = load(config, assignments)
    with reading_option("TIME"):
        cutoff = parse_time(time, process.settings.timezone)
    if cutoff > utc_now():
        raise OptionError("A cutoff in the future would skip changes.", "Give a past time.")
    with inquiry(read_only=False) as run:
        process.set_cutoff(run, cutoff)
    say(f"The cutoff of {process.id} is now {local_time(cutoff, process)}.")


@state.command()
@config_argument
@set_option
def reset(config: Path, assignments: Sequence[str]) -> None:
    """Forget the cutoff, so that the next run loads everything.

    The loaded tables stay as they are until then. It applies to REDCap and epts-etl.
    """
    process = load(config, assignments)
    with inquiry(read_only=False) as run:
        process.reset_state(run)
    say(f"The next run of {process.id} will load everything.")
