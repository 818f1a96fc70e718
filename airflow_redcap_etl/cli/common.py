"""What several commands share: loading processes, and opening a run that only looks."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from airflow_redcap_etl.api import LazyConnections
from airflow_redcap_etl.catalog import Catalog, discover, find, load_process
from airflow_redcap_etl.catalog.configs import is_folder, locate
from airflow_redcap_etl.catalog.formats import format_of
from airflow_redcap_etl.catalog.settings_file import FILE_NAME
from airflow_redcap_etl.cli.output import show_aside
from airflow_redcap_etl.core.errors import ConfigError, EtlError
from airflow_redcap_etl.core.process import Process
from airflow_redcap_etl.core.run import Resources, Run, RunOptions
from airflow_redcap_etl.runner import OptionError, open_run


class Failed(Exception):
    """The command has said what went wrong, and must exit as failed."""


def settings_from(assignments: Sequence[str]) -> dict[str, str]:
    settings = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals or not key.strip():
            raise OptionError("--set takes KEY=VALUE.", "For example: --set incremental=true")
        settings[key.strip()] = value
    return settings


def load(config: Path, assignments: Sequence[str]) -> Process:
    return load_process(find(config), settings_from(assignments))


def names_many(path: Path) -> bool:
    """Say whether a path that ``find`` returned holds processes, rather than being one."""
    return path.name == FILE_NAME or (is_folder(path) and not format_of(locate(path)))


def load_all(path: Path, assignments: Sequence[str]) -> Catalog:
    """Return a folder's processes, or a file's own, whether it is enabled or not."""
    settings, path = settings_from(assignments), find(path)
    if not (path.is_dir() or names_many(path)):
        try:
            return Catalog([load_process(path, settings)])
        except ConfigError as error:
            return Catalog(broken={path: error})
    catalog = discover(path, settings=settings)
    if not catalog.processes and not catalog.broken:
        fix = f"Check the path. Projects go under 'projects' in a file named {FILE_NAME}."
        raise EtlError(f"There is no enabled config or project in {path.resolve()}.", fix)
    return catalog


def inquiry(
    *, read_only: bool = True, databases: Resources | None = None
) -> AbstractContextManager[Run]:
    """Open a run that loads nothing. Its messages leave standard output to the answer."""
    return open_run(LazyConnections(), RunOptions(dry_run=read_only), show_aside, databases)
