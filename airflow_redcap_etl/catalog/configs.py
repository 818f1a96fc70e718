"""Finds configs, and gives each its settings and its id."""

import glob
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from airflow_redcap_etl.catalog.formats import FORMATS, format_of, stable_name
from airflow_redcap_etl.catalog.projects import PROJECTS, share_of_default
from airflow_redcap_etl.catalog.settings import (
    MAX_ID_LENGTH,
    build_settings,
    given_settings,
    has_setting,
)
from airflow_redcap_etl.catalog.settings_file import (
    FILE_NAME,
    Entry,
    Project,
    Setting,
    SettingsFile,
    project_name,
    read_settings_file,
)
from airflow_redcap_etl.core.errors import (
    ConfigError,
    EtlError,
    Problem,
    error_text,
    listed,
    raise_on_errors,
)
from airflow_redcap_etl.core.format import Format
from airflow_redcap_etl.core.process import Process
from airflow_redcap_etl.core.settings import Settings
from airflow_redcap_etl.files import read_text
from airflow_redcap_etl.formats.petl.format import PETL

_SKIPPED_FOLDERS = ("__pycache__", "node_modules")


def is_folder(path: os.PathLike[str]) -> bool:
    return os.path.isdir(path)  # noqa: PTH112 (Path's test raises where it may not look)


def locate(path: str | os.PathLike[str]) -> Path:
    """Return a config's one spelling. A link stays where it is, as its relative paths do."""
    path = Path(path)
    path = path.resolve() if is_folder(path) else path.parent.resolve() / path.name
    if path.name == FILE_NAME or project_name(path) is not None:
        return path
    meant = ((format, format.config_of(path)) for format in FORMATS)
    return next((each for format, each in meant if each != path and format.recognises(each)), path)


def walk(path: Path, broken: dict[Path, ConfigError], seen: set[Path]) -> Iterator[Path]:
    """Yield each settings file and possible config. A folder that is a config is not entered."""
    if path in seen:
        return
    seen.add(path)
    if os.path.lexists(path / FILE_NAME):
        yield path / FILE_NAME
    if format_of(path):
        yield path
        return
    try:
        with os.scandir(path) as listing:
            children = sorted(listing, key=lambda child: child.name)
    except OSError as error:
        cause = f"The folder cannot be read: {error.strerror}."
        broken[path] = ConfigError(Problem(cause, "Check its permissions.", path))
        return
    for child in children:
        if child.name.startswith(".") or child.name in (FILE_NAME, *_SKIPPED_FOLDERS):
            continue
        if is_folder(child):
            yield from walk(Path(child).resolve(), broken, seen)
        else:
            yield path / child.name


def require_format(path: Path) -> Format[Any]:
    """Return the format of a path that the user named."""
    if format := format_of(path):
        return format
    if not is_folder(path):
        read_text(path)  # says if it is missing or unreadable
    fix = f"Give {'; or '.join(format.files for format in FORMATS)}."
    raise ConfigError(Problem("This is not a config of a known format.", fix, path))


class SettingsFiles:
    """Finds the nearest settings file, and reads each only once."""

    def __init__(self) -> None:
        self._nearest: dict[Path, SettingsFile | ConfigError | None] = {}

    def nearest(self, folder: Path) -> SettingsFile | ConfigError | None:
        if folder not in self._nearest:
            try:
                self._nearest[folder] = self._find(folder)
            except ConfigError as error:
                self._nearest[folder] = error
        return self._nearest[folder]

    def _find(self, folder: Path) -> SettingsFile | ConfigError | None:
        path = folder / FILE_NAME
        if os.path.lexists(path):
            return read_settings_file(path)
        for ending in (".yml", ".yaml.txt"):  # Notepad adds .txt, and Windows hides it
            if os.path.lexists(misnamed := path.with_suffix(ending)):
                cause = f"Settings are not read from a file that ends in {ending}."
                raise ConfigError(Problem(cause, f"Name it {FILE_NAME}.", misnamed))
        return None if folder == folder.parent else self.nearest(folder.parent)

    def config(self, path: Path) -> "Config":
        file = self.nearest(path if is_folder(path) else path.parent)
        if isinstance(file, ConfigError):
            raise file
        if project_name(path) is None:
            return Config(path, file, file.entries_for(path) if file else [])
        if not file or file.path.parent != path.parent:
            raise ConfigError(Problem("The file does not exist.", "", path.with_name(FILE_NAME)))
        project = file.project_at(path)
        return Config(path, file, [file.entries[0], project.entry], project)

    def configs(self, path: Path) -> list["Config"]:
        """Return a settings file's projects, or the one config at any other path."""
        config = self.config(path)
        if path.name != FILE_NAME:
            return [config]
        if not config.settings_file or config.settings_file.path != path:
            raise ConfigError(Problem("The file does not exist.", "Correct its path.", path))
        return [self.config(each) for each in config.settings_file.projects]

    def named(self, path: Path) -> "Config":
        """Return the one config that a user means by a path."""
        if path.name != FILE_NAME and project_name(path) is None:
            require_format(path)
        configs = self.configs(path)
        if len(configs) != 1:
            ids = listed([config.id for config in configs])
            fix = f"Name one by its id: {ids}." if ids else "Name a config, or add a project."
            raise ConfigError(Problem(f"This file has {len(configs) or 'no'} projects.", fix, path))
        return configs[0]


def glob_for(config: Path, folder: Path | None = None) -> tuple[Path, str]:
    """Return the settings file for a config, or else one to put in ``folder``, and its glob."""
    found = SettingsFiles().nearest(config.parent)
    if isinstance(found, ConfigError):
        raise found
    file = found.path if found else (folder or config.parent) / FILE_NAME
    return file, glob.escape(config.relative_to(file.parent).as_posix())


@dataclass(frozen=True)
class Config:
    """A path and the settings written for it. Nothing of the config itself is read yet."""

    path: Path
    settings_file: SettingsFile | None
    entries: list[Entry]
    project: Project | None = None

    @property
    def format(self) -> Format[Any] | None:
        return PROJECTS if self.project else format_of(self.path)

    @property
    def id(self) -> str:
        named = [entry.settings["dag_id"] for entry in self.entries if "dag_id" in entry.settings]
        return str(named[-1].value) if named and named[-1].value else self._default_id()

    def _default_id(self) -> str:
        if self.project:
            return self.project.name
        folders = self.settings_file.below(self.path)[:-1] if self.settings_file else ()
        name = self.path.name if is_folder(self.path) else self.path.stem
        name = stable_name(self.path) or name
        return re.sub(r"[^\w.-]+|(?<=\.)\.", "_", ".".join((*folders, name)))

    def settings(self, format: Format[Any], given: Mapping[str, Any]) -> Settings:
        raise_on_errors(self.project.problems if self.project else ())
        written = [each for entry in self.entries for each in self._share_of(entry, format)]
        settings: Settings = build_settings(format.settings, [*written, *given_settings(given)])
        return settings

    def _share_of(self, entry: Entry, format: Format[Any]) -> Iterator[Setting]:
        """Yield the entry's settings, but not those that it holds for other formats."""
        file = self.settings_file
        for name, setting in entry.settings.items():
            if name == "collapse" and format is not PETL:
                self._check_collapse(setting, entry)
            if self.project and entry is self.project.entry:
                yield setting
            elif not has_setting(format.settings, name):
                yield from () if self._is_for_another_format(name, entry) else [setting]
            elif file and file.projects and entry is file.entries[0]:
                yield from share_of_default(setting, format)
            else:
                yield setting

    def _check_collapse(self, setting: Setting, entry: Entry) -> None:
        """Refuse what would have no effect, such as ``collapse: true``."""
        if setting.value in (None, "", "*", [], ["*"]):
            return
        if (self.project and entry is self.project.entry) or not self._reaches(entry, [PETL]):
            fix = 'Write "*" to run the whole process as one task.'
            raise ConfigError(setting.problem("Only PETL's jobs have groups to collapse.", fix))

    def _is_for_another_format(self, name: str, entry: Entry) -> bool:
        owners = [format for format in (*FORMATS, PROJECTS) if has_setting(format.settings, name)]
        return bool(owners) and (entry.glob is None or self._reaches(entry, owners))

    def _reaches(self, entry: Entry, formats: list[Format[Any]]) -> bool:
        """Say whether the entry applies to any config of these formats."""
        if not (file := self.settings_file):
            return False
        paths = (path for path in walk(file.path.parent, {}, set()) if path.name != FILE_NAME)
        return any(entry.matches(file.below(path)) and format_of(path) in formats for path in paths)

    def compile(self, format: Format[Any], settings: Settings) -> Process:
        """Whatever goes wrong becomes a ConfigError, so that one config cannot hide the others."""
        process_id = settings.dag_id or self._default_id()
        if len(process_id) > MAX_ID_LENGTH:
            cause = f"Its id is over {MAX_ID_LENGTH} characters long."
            raise ConfigError(Problem(cause, "Give it a shorter dag_id.", self.path))
        try:
            return format.compile(self.path, process_id, settings)
        except ConfigError as error:
            raise ConfigError(*map(self._placed, error.problems)) from None
        except Exception as error:
            fix = "" if isinstance(error, EtlError) else "Look for stray characters in the file."
            raise ConfigError(Problem(error_text(error), fix, self.path)) from None

    def _placed(self, problem: Problem) -> Problem:
        """Point a project's problem that has no line at its entry, as the file holds many."""
        file = self.settings_file
        if not (self.project and file) or problem.line or problem.file != file.path:
            return problem
        return replace(problem, line=self.project.entry.line, key=problem.key or self.project.name)
