"""Replaces each ``template`` and ``include`` in a parsed file by the keys that it stands for."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from airflow_redcap_etl.config.json_files import MAX_VALUES, Object, Syntax, parse_object
from airflow_redcap_etl.core.errors import ConfigError, EtlError, Problem, listed, suggestion
from airflow_redcap_etl.files import read_text
from airflow_redcap_etl.formats.epts.config.placeholders import filled, resolved
from airflow_redcap_etl.formats.epts.config.spellings import as_list

SYNTAX = Syntax(is_lenient=True, number=str, max_depth=32)  # numbers stay as they were spelled
USUAL_FILE = "etl_elements_templates.json"
MAX_DEPTH = 64  # of objects, once templates and fragments are in place
_FREE_KEYS = ("params", "defaultFieldValues")  # whose own keys the user chooses


class Imported(Object):
    """An object from a template or a fragment, which knows the file that it is written in."""

    def __init__(self, line: int | None, file: Path, parameters: Mapping[str, str]) -> None:
        super().__init__(line)
        self.file, self.parameters = file, parameters


def beside(file: Path, written: str) -> Path:
    """Return a path that a config names. A relative one starts at the config."""
    return Path(os.path.normpath(file.parent / written))


def _read_objects(path: Path) -> list[Object]:
    """Read a file that holds an object or a list of them."""
    found = as_list(parse_object(f'{{"all":{read_text(path)}}}', path, SYNTAX)["all"])
    if not all(isinstance(each, Object) for each in found):
        raise ConfigError(Problem("This must hold an object, or a list of objects.", "", path))
    return found


class Templates:
    """The templates and fragments that one process file can use."""

    def __init__(
        self, file: Path, templates_path: str, folder: str, properties: Mapping[str, str]
    ) -> None:
        self.file, self._properties = file, properties
        self._templates_path, self._folder = templates_path or USUAL_FILE, folder
        self.files: set[Path] = set()  # those that were read
        self._copied = 0

    def _path(self, written: str) -> Path:
        return beside(self.file, resolved(written, self._properties))

    @cached_property
    def _definitions(self) -> dict[str, Object]:
        self.files.add(path := self._path(self._templates_path))
        return {str(each.get("name")): each for each in reversed(_read_objects(path))}

    def expand(self, written: Any, depth: int = 0) -> None:
        """Put the templates and fragments in place, at every level."""
        if isinstance(written, list):
            for each in written:
                self.expand(each, depth)
        elif isinstance(written, Object):
            with self._at(written, "template"):
                if depth > MAX_DEPTH:
                    raise EtlError("A template or a fragment includes itself.", "End the circle.")
                if use := written.pop("template", None):
                    _merge(written, self.instance(use, depth), written.lines.get("template"))
            with self._at(written, "include"):
                for key in ("include", "includeFragments"):
                    for include in as_list(written.pop(key, None) or []):
                        self._include(written, include)
            for key, value in written.items():
                if key not in _FREE_KEYS:
                    self.expand(value, depth + 1)

    @contextmanager
    def _at(self, written: Object, key: str) -> Iterator[None]:
        try:
            yield
        except ConfigError:
            raise
        except EtlError as error:
            file, line = getattr(written, "file", self.file), written.lines.get(key, written.line)
            raise ConfigError(Problem(str(error), "", file, line, key)) from None

    def instance(self, use: Any, depth: int = 0) -> Imported:
        """Return the keys of the template that ``use`` names, with its parameters filled in."""
        if not isinstance(use, dict) or not isinstance(use.get("parameters") or {}, dict):
            raise EtlError("This must be an object with a name and parameters.", "Write it in { }.")
        if depth > MAX_DEPTH:
            raise EtlError("A template extends itself.", "End the circle.")
        if others := sorted(set(use) - {"name", "parameters", "comments"}):
            fix = "Write the changed keys beside 'template', or use the 'overrides' setting."
            raise EtlError(f"A template's '{others[0]}' is not supported.", fix)
        if (name := str(use.get("name"))) not in self._definitions:
            raise EtlError(f"There is no template '{name}'.", suggestion(name, self._definitions))
        definition, given = self._definitions[name], use.get("parameters") or {}
        declared = set(map(str, as_list(definition.get("parameters") or [])))
        if missing := sorted(declared - set(given)):
            raise EtlError(f"The template '{name}' needs {listed(missing)}.", "Give each a value.")
        if unknown := sorted(set(given) - declared):
            fix = suggestion(unknown[0], declared) or "Remove it."
            raise EtlError(f"The template '{name}' has no parameter '{unknown[0]}'.", fix)
        values = {key: _as_text(key, value) for key, value in given.items()}
        own = self._copy(definition, self._path(self._templates_path), values)
        keys = own.get("template") or Imported(own.line, own.file, values)
        if not isinstance(keys, Imported):
            raise EtlError(f"The template '{name}' must be an object.", "Write it in { }.")
        for base in filter(None, (keys.pop("template", None), own.get("extends"))):
            _merge(keys, self.instance(base, depth + 1), keys.line)
        return keys

    def _include(self, written: Object, include: Any) -> None:
        if not (isinstance(include, dict) and include.get("target") and include.get("srcPath")):
            raise EtlError("A fragment needs a target and a srcPath.", "Give both.")
        target = str(include["target"])
        pattern = resolved(str(include["srcPath"]), self._properties)
        path = self._path(self._folder) / pattern
        files = [path]
        if "*" in path.name or path.is_dir():
            folder, names = (path, "*.json") if path.is_dir() else (path.parent, path.name)
            if not (files := sorted(folder.glob(names))) and not folder.is_dir():
                raise EtlError(f"There is no folder {folder}.", "Correct srcPath or etlConfDir.")
        self.files.update(files)
        parameters = getattr(written, "parameters", {})
        found = [self._copy(each, f, parameters) for f in files for each in _read_objects(f)]
        if found := [*as_list(written.get(target) or []), *found]:
            written[target] = found[0] if len(found) == 1 else found

    def _copy(self, value: Any, file: Path, parameters: Mapping[str, str]) -> Any:
        self._copied += 1
        if self._copied > MAX_VALUES:
            cause = f"The templates and fragments make over {MAX_VALUES:,} values."
            raise EtlError(cause, "Split the process.")
        if isinstance(value, list):
            return [self._copy(each, file, parameters) for each in value]
        if not isinstance(value, Object):
            return filled(value, parameters) if isinstance(value, str) else value
        copy = Imported(value.line, file, parameters)
        copy.update((key, self._copy(each, file, parameters)) for key, each in value.items())
        copy.lines = dict(value.lines)
        return copy


def _as_text(name: str, value: Any) -> str:
    if isinstance(value, dict | list):
        raise EtlError(f"The parameter '{name}' must be a single value.", "Write it in quotes.")
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _merge(own: Object, template: Imported, line: int | None) -> None:
    """Add a template's keys. The object's own values win, and its lists come first."""
    own.parameters = {**getattr(own, "parameters", {}), **template.parameters}  # type: ignore[attr-defined]
    for key, value in template.items():
        if own.get(key) in (None, ""):
            own[key], own.lines[key] = value, line
        elif isinstance(value, list) or isinstance(own[key], list):
            own[key] = [*as_list(own[key]), *as_list(value)]
        elif isinstance(value, Imported) and isinstance(own[key], Object):
            _merge(own[key], value, line)
