"""``redcap-etl.yaml``: its layout, and which of its entries apply to a config."""

import os
import re
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from airflow_redcap_etl.config.yaml_files import YamlMap, not_a_map, read_map
from airflow_redcap_etl.core.errors import ConfigError, Problem, raise_on_errors, suggestion
from airflow_redcap_etl.formats.redcap.settings import ProjectSettings

FILE_NAME = "redcap-etl.yaml"
_SECTIONS = ("defaults", "processes", "projects")
_PROJECT_PREFIX = f"{FILE_NAME}#"


@dataclass(frozen=True)
class Setting:
    """A value as written. Scalars stay text until their type is known, so ``007`` is not 7."""

    name: str
    value: Any = field(repr=False)
    file: Path | None = None
    line: int | None = None

    def problem(self, cause: str, fix: str = "") -> Problem:
        return Problem(cause, fix, self.file, self.line, self.name)


@dataclass(frozen=True)
class Entry:
    """The defaults (with no glob), or the settings under one glob."""

    settings: dict[str, Setting]
    glob: str | None = None
    line: int | None = None
    parts: tuple[str, ...] = ()  # of the glob

    def matches(self, below: tuple[str, ...]) -> bool:
        if self._has_wildcards:
            return _matches(self.parts, below)
        return below[: len(self.parts)] == self.parts

    @cached_property
    def _has_wildcards(self) -> bool:
        return bool(set("*?[") & set(self.glob or ""))


@dataclass(frozen=True)
class Project:
    """An entry under ``projects``. What is wrong with it is held back, so it hides no other."""

    name: str
    entry: Entry
    problems: tuple[Problem, ...]


def _project_path(file: Path, name: str) -> Path:
    """Return the path that stands for a project, which has no file of its own."""
    return file.with_name(_PROJECT_PREFIX + re.sub("[/\0]", "?", name))


def project_name(path: Path) -> str | None:
    """Return the name of the project that a path stands for, if it stands for one."""
    return (
        path.name.removeprefix(_PROJECT_PREFIX) if path.name.startswith(_PROJECT_PREFIX) else None
    )


@dataclass(frozen=True)
class SettingsFile:
    path: Path
    entries: tuple[Entry, ...]  # the defaults first; later ones win
    projects: dict[Path, Project]

    def project_at(self, path: Path) -> Project:
        if path not in self.projects:
            name, known = project_name(path) or "", [p.name for p in self.projects.values()]
            fix = suggestion(name, known) or "Add it under 'projects'."
            raise ConfigError(Problem(f"There is no project '{name}'.", fix, self.path))
        return self.projects[path]

    def below(self, config: Path) -> tuple[str, ...]:
        return config.parts[len(self.path.parts) - 1 :]

    def entries_for(self, config: Path) -> list[Entry]:
        below = self.below(config)
        return [entry for entry in self.entries if entry.matches(below)]


def _matches(glob: tuple[str, ...], parts: tuple[str, ...]) -> bool:
    """A glob that matches a folder matches everything in it."""
    if not glob:
        return True
    if glob[0] == "**":
        return any(_matches(glob[1:], parts[skip:]) for skip in range(len(parts) + 1))
    if not parts or not (parts[0] == glob[0] or fnmatchcase(parts[0], glob[0])):
        return False
    return _matches(glob[1:], parts[1:])


def read_settings_file(path: Path) -> SettingsFile:
    problems: list[Problem] = []

    def section(parent: YamlMap, name: str) -> YamlMap:
        if isinstance(found := parent.get(name), YamlMap):
            return found
        if found is not None:
            problems.append(not_a_map(path, parent.lines[name]))
        return YamlMap(path)

    def settings(parent: YamlMap, name: str) -> dict[str, Setting]:
        return _settings_in(section(parent, name))

    root = read_map(path, lenient_in="projects")
    entries = [Entry(settings(root, "defaults"))]
    processes = section(root, "processes")
    for glob, line in processes.lines.items():
        parts = PurePosixPath(re.sub(r"(\*\*/)+", "**/", glob)).parts
        entries.append(Entry(settings(processes, glob), glob, line, parts))
    listed = _projects(section(root, "projects"), processes)
    projects = {_project_path(path, project.name): project for project in listed}
    for name in root.keys() - _SECTIONS:
        fix = suggestion(name, _SECTIONS) or "Put it under 'defaults'."
        problems.append(root.problem(name, "There is no such section.", fix))
    raise_on_errors(sorted(problems, key=lambda problem: problem.line or 0))
    return SettingsFile(path, tuple(entries), projects)


def _settings_in(found: YamlMap) -> dict[str, Setting]:
    return {key: Setting(key, value, found.file, found.lines[key]) for key, value in found.items()}


def _projects(listed: YamlMap, processes: YamlMap) -> list[Project]:
    """Return the projects. A misplaced setting stops its project, as it may be a filter."""
    projects: list[Project] = []
    for name, written in listed.items():
        if projects and _is_a_setting(name, written):
            above = projects.pop()
            cause = f"This setting stands beside the project '{above.name}', not under it."
            problem = listed.problem(name, cause, "Indent it like that project's other settings.")
            projects.append(replace(above, problems=(*above.problems, problem)))
            continue
        project = _project(listed, name)
        if name in processes and not os.path.lexists(listed.file.parent / name):
            cause = "This is a project, but the entries under 'processes' are only for configs."
            problem = processes.problem(name, cause, "Move these settings under 'projects'.")
            project = replace(project, problems=(*project.problems, problem))
        projects.append(project)
    return projects


def _is_a_setting(name: str, written: Any) -> bool:
    """Tell ``history: true`` from a project that is called history."""
    known = set(ProjectSettings.__struct_fields__)
    return (
        name in known and bool(written) and not (isinstance(written, dict) and known & {*written})
    )


def _project(listed: YamlMap, name: str) -> Project:
    written, problems = listed[name], listed.faults.get(name, [])
    if not re.fullmatch(r"\w[\w.-]*", name) or ".." in name:
        fix = "Use letters, digits, underscores, dashes and single dots."
        problems.append(listed.problem(name, "This name cannot be a DAG's id.", fix))
    if not isinstance(written, YamlMap):
        if written is not None:
            fix = 'Write it like {redcap: "airflow://heart"}.'
            problems.append(listed.problem(name, "This is not a map of settings.", fix))
        written = YamlMap(listed.file)
    return Project(name, Entry(_settings_in(written), line=listed.lines[name]), tuple(problems))
