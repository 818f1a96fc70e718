"""The commands for moving in from another tool: ``init``, ``secrets`` and ``compare``."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import yaml

from airflow_redcap_etl.cli.common import Failed, inquiry, load, load_all
from airflow_redcap_etl.cli.output import complain, say
from airflow_redcap_etl.cli.parameters import argument, config_argument, path_argument, set_option
from airflow_redcap_etl.core.connections import AIRFLOW_SCHEME, Address, RedcapEndpoint
from airflow_redcap_etl.core.description import InlineSecret
from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.core.process import Process
from airflow_redcap_etl.core.urls import local_path
from airflow_redcap_etl.files import open_private
from airflow_redcap_etl.formats.redcap.settings import ProjectSettings


@click.command()
@argument(
    "folder",
    type=click.Path(path_type=Path),
    default=".",
    help="The folder to set up. The DAG files go into its dags folder. The default is the"
    " current folder.",
)
@click.option(
    "--from-crontab",
    "crontab",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Take the configs and their schedules from this crontab.",
)
@click.option(
    "--from-module",
    "module",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Make configs and schedules from this file of the External Module's settings.",
)
def init(folder: Path, crontab: Path | None, module: Path | None) -> None:
    """Set up a folder for Airflow.

    Writes the DAG files and a redcap-etl.yaml. No existing file is changed.
    """
    from airflow_redcap_etl.cli.scaffold import scaffold

    local_path(str(folder))
    scaffold(folder.resolve(), crontab, module)


@click.command()
@path_argument
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Write the connections to this new file, which only you can read, and do not print them.",
)
@set_option
def secrets(path: Path, output: Path | None, assignments: Sequence[str]) -> None:
    """Move tokens and passwords into Airflow connections.

    Prints a connection for each secret that is written in a config, and the settings that use those
    connections. It edits no config.
    """
    from airflow_redcap_etl.catalog.configs import glob_for
    from airflow_redcap_etl.catalog.settings_file import project_name
    from airflow_redcap_etl.cli.connections import as_connection

    if output and output.exists():
        raise EtlError(f"{output} exists already.", "Delete it, or name another file.")
    catalog = load_all(path, assignments)
    connections: dict[str, dict[str, Any]] = {}
    entries: dict[Path, dict[str, Any]] = {}
    for process in catalog.processes:
        overrides: dict[str, str] = {}
        project = project_name(process.path)
        for secret in _secrets_of(process):
            connection = as_connection(secret.holds)
            name = next((n for n, other in connections.items() if other == connection), None)
            name = name or _unused_name(process, secret.override, secret.holds, connections)
            connections[name] = connection
            overrides |= {secret.override: AIRFLOW_SCHEME + name, **secret.also}
        if overrides:
            settings_file, glob = glob_for(process.path)
            section, key, entry = "processes", glob, dict[str, Any](overrides=overrides)
            if project:
                section, key, entry = "projects", project, {"to": overrides.pop("db_connection")}
                entry |= {"overrides": overrides} if overrides else {}
            entries.setdefault(settings_file, {}).setdefault(section, {})[key] = entry
    if not connections:
        say("# No token or password is written in these configs.")
    elif output:
        with open_private(output, "x") as file:
            file.write(_yaml(connections))
        say(f"# Run: airflow connections import {output}\n# Then delete that file.")
    else:
        say("# Save this part as FILE.yaml, and run: airflow connections import FILE.yaml")
        say(_yaml(connections).rstrip())
    for settings_file, sections in entries.items():
        say(f"---\n# Merge this into {settings_file}, then remove the secrets from the configs.")
        say(_yaml(sections).rstrip())
    if catalog.broken:
        complain("\n".join(map(str, catalog.broken.values())))
        raise Failed


def _secrets_of(process: Process) -> list[InlineSecret]:
    """Return the inline secrets. A project has only that of ``to``, above its own schema."""
    found, settings = process.inline_secrets(), process.settings
    if not (isinstance(settings, ProjectSettings) and settings.to):
        return found
    given = settings.to.database()
    return [
        replace(secret, holds=replace(given, tls=secret.holds.tls))
        for secret in found
        if isinstance(secret.holds, Address)
    ]


def _yaml(value: object) -> str:
    return yaml.safe_dump(value, sort_keys=False)


def _unused_name(
    process: Process, override: str, holds: Address | RedcapEndpoint, taken: dict[str, Any]
) -> str:
    task = override.rpartition(".")[0]
    parts = ("db", holds.database) if isinstance(holds, Address) else ("redcap", process.id, task)
    # Only what an AIRFLOW_CONN_ variable can spell.
    name = base = re.sub(r"[^a-z0-9]+", "_", "_".join(filter(None, parts)).lower())
    while name in taken:
        name = f"{base}_{int(name[len(base) + 1 :] or 1) + 1}"
    return name


@click.command()
@config_argument
@click.option(
    "--against",
    required=True,
    metavar="URL",
    help="The database that the original tool has loaded.",
)
@set_option
def compare(config: Path, against: str, assignments: Sequence[str]) -> None:
    """Compare the loaded tables with REDCap-ETL's own.

    Use it when you move in, after both tools have loaded the same project.
    """
    process = load(config, assignments)
    with inquiry() as run:
        differences = process.compare(run, against)
    say("\n".join(differences) or "The tables are the same.")
    if differences:
        raise Failed
