"""The processes under a path."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from airflow_redcap_etl.catalog.configs import Config, SettingsFiles, locate, require_format, walk
from airflow_redcap_etl.catalog.formats import stable_name
from airflow_redcap_etl.catalog.settings_file import FILE_NAME, SettingsFile, project_name
from airflow_redcap_etl.core.errors import ConfigError, Problem, suggestion
from airflow_redcap_etl.core.process import Process


@dataclass(frozen=True)
class Catalog:
    processes: list[Process] = field(default_factory=list)
    broken: dict[Path, ConfigError] = field(default_factory=dict)  # configs and settings files
    warnings: list[Problem] = field(default_factory=list)  # that belong to no one process
    ids: dict[Path, str] = field(default_factory=dict)  # that the broken configs would have

    def id_of(self, broken: Path) -> str:
        return self.ids.get(broken, str(broken))


def load_process(path: str | os.PathLike[str], settings: Mapping[str, Any] = {}) -> Process:
    """Compile one config, enabled or not. ``settings`` win over those in the settings file."""
    config = SettingsFiles().named(locate(path))
    format = config.format or require_format(config.path)
    return config.compile(format, config.settings(format, settings))


def discover(
    path: str | os.PathLike[str], only_id: str | None = None, settings: Mapping[str, Any] = {}
) -> Catalog:
    """Compile the configs at or under a path. With ``only_id``, other configs are not opened."""
    root, catalog, files = locate(path), Catalog(), SettingsFiles()
    configs = configs_under(root, files, catalog)
    if only_id is not None:
        wanted = [config for config in configs if config.id == only_id and config.format]
        if len(wanted) < 2:  # otherwise only the others can tell whether it is a clash
            configs = wanted
    processes = _compile_all(configs, settings, catalog)
    catalog.processes.extend(
        process for process in _without_clashes(processes, catalog) if only_id in (None, process.id)
    )
    catalog.ids.update({each.path: each.id for each in configs if each.path in catalog.broken})
    if only_id is None:
        catalog.warnings.extend(_unused_entries(root, configs))
        catalog.warnings.extend(_unknown_predecessors(root, configs))
    return catalog


def configs_under(root: Path, files: SettingsFiles, catalog: Catalog) -> list[Config]:
    """Return what may be a process, unopened. What cannot be read is added to the catalog."""
    return _latest_copies(_configs(root, files, catalog))


def _configs(root: Path, files: SettingsFiles, catalog: Catalog) -> Iterator[Config]:
    is_ours = root.name == FILE_NAME or project_name(root) is not None
    if not (root.is_dir() or is_ours):
        try:
            require_format(root)
        except ConfigError as error:
            catalog.broken[root] = error
            return
    for path in [root] if is_ours else walk(root, catalog.broken, set()):
        try:
            yield from files.configs(path)
        except ConfigError as error:  # of the settings file, so reported once and under its name
            catalog.broken[error.problems[0].file or path] = error


def _latest_copies(configs: Iterator[Config]) -> list[Config]:
    """Where a folder has copies of one config from several runs, keep the one that sorts last."""
    latest: dict[object, Config] = {}
    for config in configs:
        is_copy = stable_name(config.path) is not None
        latest[(config.path.parent, config.id) if is_copy else config.path] = config
    return list(latest.values())


def _compile_all(
    configs: list[Config], given: Mapping[str, Any], catalog: Catalog
) -> list[Process]:
    """Compile the configs, except those that are part of another and are not enabled."""
    processes: list[Process] = []
    broken: dict[Path, ConfigError] = {}
    included: set[Path] = set()
    always_kept: set[Path] = set()
    for config in configs:
        path, process = config.path, None
        if not (format := config.format):
            continue
        try:
            settings = config.settings(format, given)
            if settings.enabled:
                always_kept.add(path)
            if format.is_enabled(path, settings) if settings.enabled is None else settings.enabled:
                process = config.compile(format, settings)
                processes.append(process)
        except ConfigError as error:
            broken[path] = error
        includes = {
            file.resolve() for file in (process.includes if process else format.includes(path))
        }
        included |= includes
        if includes and not process:  # or configs that include each other would vanish unreported
            always_kept.add(path)

    def is_kept(path: Path) -> bool:
        return not included or path in always_kept or path.resolve() not in included

    catalog.broken.update({path: broken[path] for path in broken if is_kept(path)})
    return [process for process in processes if is_kept(process.path)]


def _without_clashes(processes: list[Process], catalog: Catalog) -> Iterator[Process]:
    by_id: dict[str, list[Process]] = defaultdict(list)
    for process in processes:
        by_id[process.id].append(process)
    for process in processes:
        others = [other.path for other in by_id[process.id] if other is not process]
        if not others:
            yield process
            continue
        cause = f"Its id, '{process.id}', is also that of {others[0]}."
        fix = (
            f"Rename one, or set dag_id. A {FILE_NAME} above both puts their folders in their ids."
        )
        catalog.broken[process.path] = ConfigError(Problem(cause, fix, process.path))


def _unknown_predecessors(root: Path, configs: list[Config]) -> Iterator[Problem]:
    """Warn of each ``after`` that names no process here, as its DAG might never start."""
    written = (entry.settings.get("after") for config in configs for entry in config.entries)
    given = {(s.file, s.line): s for s in written if s and s.value}
    ids = {config.id for config in configs if config.format} if given else set()
    for (file, line), setting in given.items():
        name = str(setting.value)
        if file and file.parent.is_relative_to(root) and name not in ids:
            cause = f"No process in this folder has the id '{name}'."
            fix = suggestion(name, ids) or "Correct it, unless another folder has that process."
            yield Problem(cause, fix, file, line, "after", is_warning=True)


def _unused_entries(root: Path, configs: list[Config]) -> Iterator[Problem]:
    used = {id(entry) for config in configs for entry in config.entries}
    files: dict[Path, SettingsFile] = {
        config.settings_file.path: config.settings_file
        for config in configs
        if config.settings_file
    }
    for path, file in files.items():
        for entry in file.entries:
            if entry.glob and id(entry) not in used and path.parent.is_relative_to(root):
                fix = "Globs are relative to this file, and only ** crosses folders."
                yield Problem("This matches no config.", fix, path, entry.line, entry.glob, True)
