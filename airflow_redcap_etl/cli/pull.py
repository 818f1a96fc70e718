"""``redcap-etl pull``: one project's tidy tables, from nothing but a URL and a token."""

import getpass
import os
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import click
import yaml

from airflow_redcap_etl.api import options_for
from airflow_redcap_etl.catalog.settings import build_settings, given_settings
from airflow_redcap_etl.catalog.settings_file import FILE_NAME
from airflow_redcap_etl.cli import running
from airflow_redcap_etl.cli.common import inquiry, settings_from
from airflow_redcap_etl.cli.output import say
from airflow_redcap_etl.cli.parameters import argument, set_option
from airflow_redcap_etl.core.connections import AIRFLOW_SCHEME
from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.core.urls import is_url, local_path, without_secrets
from airflow_redcap_etl.exports.file_formats import format_of, require_library
from airflow_redcap_etl.formats.redcap.settings import ProjectSettings
from airflow_redcap_etl.runner import OptionError, check_options

if TYPE_CHECKING:
    from airflow_redcap_etl.formats.redcap.process import RedcapProcess

TOKEN_VARIABLE = "REDCAP_TOKEN"
_SQLITE_SUFFIXES = (".db", ".sqlite", ".sqlite3")
_LONGEST_FILE_STEM = 50


@click.command()
@argument(
    "url", help="The address of REDCap's API, or an Airflow connection as airflow://<conn_id>."
)
@click.option(
    "--to",
    metavar="PLACE",
    help="Where to load: a database's URL, or a file such as study.db or study.duckdb. The"
    " default is a SQLite file that is named after the project.",
)
@running.full_option
@running.records_option
@running.resume_option
@running.dry_run_option
@running.allow_shrink_option
@running.adopt_option
@running.accept_schema_change_option
@set_option
def pull(
    url: str,
    to: str | None,
    full: bool,
    records: Sequence[str],
    resume: bool,
    dry_run: bool,
    allow_shrink: bool,
    adopt: bool,
    accept_schema_change: bool,
    assignments: Sequence[str],
) -> None:
    """Load a REDCap project as a table per form.

    It needs no config. The API token is read from the environment variable REDCAP_TOKEN, or else
    you are asked for it. Run it again, and it fetches only the records that have changed.
    """
    given = settings_from(assignments)
    if "to" in given or "redcap" in given:
        raise OptionError(
            "pull takes neither 'redcap' nor 'to' from --set.", "Write: pull URL --to URL"
        )
    variable = {} if url.startswith(AIRFLOW_SCHEME) else {"token_env": TOKEN_VARIABLE}
    entry = {"redcap": url, **variable, "to": _sqlite_url(Path("project.db")), "schema": ""}
    entry |= given | ({} if to is None else _destination(to))
    draft = _compile("project", entry)  # so that a mistake shows before the token is asked for
    options = options_for(
        draft,
        records=",".join(records) if records else None,
        full=full,
        resume=resume,
        dry_run=dry_run,
        allow_shrink=allow_shrink,
        adopt=adopt,
        accept_schema_change=accept_schema_change,
    )
    check_options(draft, options)

    name = entry.get("token_env")
    token = _ask_for_token(name) if name and not os.environ.get(name) else ""
    number, title = _identify(_compile("project", entry, token))
    # Unlike its title, a project's number never changes, so a later pull finds this one's state.
    process_id = entry.pop("dag_id", "") or f"project_{number}"
    if to is None:
        entry["to"] = _sqlite_url(_default_file(title, number, process_id, entry))
    process = _compile(process_id, entry, token)
    say(f"Loading '{title}' into {', '.join(process.describe().destinations)}")
    running.run_here(process, options)
    if not dry_run:
        _show_entry(process, entry)


def _compile(process_id: str, entry: Mapping[str, str], token: str = "") -> "RedcapProcess":
    from airflow_redcap_etl.formats.redcap.tidy_process import compile_project  # only for a pull

    settings = build_settings(ProjectSettings, given_settings(entry))
    return compile_project(process_id, Path.cwd() / FILE_NAME, settings, token=token)


def _sqlite_url(file: Path) -> str:
    path = re.sub(r"[%?]", lambda mark: quote(mark[0]), str(file.resolve()))
    return f"sqlite:///{path}"


def _destination(to: str) -> dict[str, str]:
    """Return the settings that ``--to`` stands for."""
    if is_url(to):
        return {"to": to}
    file = Path(local_path(to))
    if file.suffix.lower() in _SQLITE_SUFFIXES:
        return {"to": _sqlite_url(file)}
    if format := format_of(to):  # an export reads loaded tables, which the next pull updates
        require_library(format)
        loaded = file.with_name(f"{file.name}.sqlite")
        return {"to": _sqlite_url(loaded), f"exports.{format.name}.to": str(file.resolve())}
    raise OptionError(
        "--to is neither a database's URL nor a file of a known kind.",
        "Write it like study.db, study.duckdb or postgresql://user@host/database.",
    )


def _ask_for_token(variable: str) -> str:
    """Ask at the terminal, without showing what is typed, or else read what is piped in."""
    token = ""
    with suppress(EOFError, OSError):
        is_typed = sys.stdin.isatty()
        token = getpass.getpass("The project's API token: ") if is_typed else sys.stdin.readline()
    if not token.strip():
        raise EtlError("No API token was given.", f"Put it in the environment variable {variable}.")
    return token


def _identify(process: "RedcapProcess") -> tuple[str, str]:
    """Return the number and the title of the project that the token opens."""
    from airflow_redcap_etl.formats.redcap.load.connections import client_of

    with inquiry() as run:
        about: Any = client_of(process.inspect(run), process.job.tasks[0]).export("project")
    if not isinstance(about, dict) or not re.fullmatch("[0-9]{1,18}", str(about.get("project_id"))):
        raise EtlError("The server's reply describes no REDCap project.", "Check the URL.")
    return str(about["project_id"]), " ".join(str(about.get("project_title") or "").split())


def _default_file(title: str, number: str, process_id: str, entry: Mapping[str, str]) -> Path:
    """Return a file in the working folder that is named after the project and is no one else's."""
    words = re.sub(r"[\W_]+", "_", title.lower())[:_LONGEST_FILE_STEM].strip("_") or "project"
    plain, numbered = Path(f"{words}.db"), Path(f"{words}_{number}.db")
    if numbered.exists():
        return numbered
    if not plain.exists():
        return plain
    process = _compile(process_id, {**entry, "to": _sqlite_url(plain)})
    with suppress(EtlError), inquiry() as run:  # it need not be a database at all
        if any(status.runs for status in process.status(run)):
            return plain
    return numbered


def _show_entry(process: "RedcapProcess", entry: Mapping[str, str]) -> None:
    """Print the entry that goes on with the same tables, with a connection for each secret."""
    shown: dict[str, Any] = {}
    notes = []
    for key, value in {**entry, "schedule": entry.get("schedule", "0 2 * * *")}.items():
        if key == "redcap":
            value = without_secrets(value)
        elif _may_be_secret(key, value, process):
            value = AIRFLOW_SCHEME + ("warehouse" if key == "to" else re.sub(r"\W", "_", key))
            notes.append(
                f"# {value} stands for an Airflow connection with what you gave as '{key}'."
            )
        *parents, name = key.split(".", 1 if key.startswith("overrides.") else -1)
        within = shown
        for parent in parents:
            within = within.setdefault(parent, {})
        within[name] = value
    say(f"\nTo load it on a schedule, add this to a {FILE_NAME} in this folder:\n")
    text = yaml.safe_dump({"projects": {process.id: shown}}, sort_keys=False, allow_unicode=True)
    say("\n".join([text.rstrip(), *notes]))


def _may_be_secret(key: str, value: str, process: "RedcapProcess") -> bool:
    if key == "to":
        return bool(process.job.tasks[0].destination.password) or "password" in value.lower()
    is_webhook = key == "notify" and "http" in value
    return is_webhook or (is_url(value) and without_secrets(value) != value)
