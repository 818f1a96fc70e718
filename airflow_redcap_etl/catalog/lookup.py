"""Finds the process that a user names by its id."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from airflow_redcap_etl.catalog.configs import Config, SettingsFiles, is_folder, locate
from airflow_redcap_etl.catalog.discovery import Catalog, configs_under
from airflow_redcap_etl.catalog.formats import format_of
from airflow_redcap_etl.catalog.settings_file import FILE_NAME
from airflow_redcap_etl.core.errors import ConfigError, Problem, listed, suggestion


def find(name: str | os.PathLike[str]) -> Path:
    """Return the path that a name stands for: itself, or that of the process with this id.

    An id is looked for from the working folder, and ``FOLDER/id`` from that folder.
    """
    path, files = Path(name), SettingsFiles()
    if not re.fullmatch(r"[\w.-]+", path.name) or path.name in ("..", FILE_NAME):
        return path
    # A project's exports or files may well be in a folder of its own name.
    if os.path.lexists(path) and (not is_folder(path) or _has_configs(path, files)):
        return path
    unread = Catalog()
    configs = [c for root in _roots(path, files) for c in configs_under(root, files, unread)]
    matches = list(dict.fromkeys(c.path for c in configs if c.id == path.name and _is_config(c)))
    if len(matches) > 1:
        cause = f"Several processes have the id '{path.name}': {listed(list(map(str, matches)))}."
        raise ConfigError(Problem(cause, "Give the path of one."))
    if matches or os.path.lexists(path):
        return matches[0] if matches else path
    fix = suggestion(path.name, (config.id for config in configs if _is_config(config)))
    fix = fix or f"Correct the path. A project must be under 'projects' in the nearest {FILE_NAME}."
    missing = Problem("The file does not exist, and no process has this id.", fix, path)
    raise ConfigError(
        missing, *(each for error in unread.broken.values() for each in error.problems)
    )


def _is_config(config: Config) -> bool:
    return config.format is not None


def _has_configs(folder: Path, files: SettingsFiles) -> bool:
    return any(map(_is_config, configs_under(locate(folder), files, Catalog())))


def _roots(path: Path, files: SettingsFiles) -> Iterator[Path]:
    """Yield where to look. Only a folder with a settings file is searched at every depth."""
    folder = path.parent.resolve()
    nearest = files.nearest(folder)
    if isinstance(nearest, ConfigError):
        raise nearest
    if nearest and (nearest.path.parent == folder or len(path.parts) == 1):
        yield nearest.path.parent
        return
    with suppress(OSError):
        for child in sorted(folder.iterdir()):
            if format_of(child) or os.path.lexists(child / FILE_NAME):
                yield locate(child)
