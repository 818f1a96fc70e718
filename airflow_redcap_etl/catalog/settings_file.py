"""``redcap-etl.yaml``: its layout, and which of its entries apply to a config."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from airflow_redcap_etl.core.errors import ConfigError, Problem, raise_on_errors, suggestion
from airflow_redcap_etl.files import read_text

FILE_NAME = "redcap-etl.yaml"
MAX_DEPTH = 16
MAX_VALUES = 100_000  # with every alias expanded
_Loader = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader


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
class SettingsFile:
    path: Path
    entries: tuple[Entry, ...]  # later ones win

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
    text = read_text(path)
    try:
        _check_size(text, path)
        root = yaml.compose(text, _Loader)
        return _Reader(path).read(root)
    except yaml.YAMLError as error:  # its own text would quote the line, passwords and all
        mark = getattr(error, "problem_mark", None)
        cause = f"The YAML is not valid: {getattr(error, 'problem', 'it has a control character')}."
        fix = "Indent with spaces, and quote text that starts with *, @ or { or holds ': '."
        raise ConfigError(Problem(cause, fix, path, mark and mark.line + 1)) from None


def _check_size(text: str, path: Path) -> None:
    """Refuse deep nesting and runaway aliases before anything is built."""
    total = 0
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.AliasEvent):
            total += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.ScalarEvent):
            total += 1
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
            sizes[event.anchor] = MAX_VALUES  # an alias to it from within would never end
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = total - before
        if total > MAX_VALUES or len(opened) > MAX_DEPTH:
            cause = f"The YAML is over the limit of {MAX_DEPTH} levels or {MAX_VALUES} values."
            line = event.start_mark.line + 1 if event.start_mark else None
            raise ConfigError(Problem(cause, "Use less nesting and fewer aliases.", path, line))


class _Reader:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.problems: list[Problem] = []

    def read(self, root: yaml.Node | None) -> SettingsFile:
        defaults, globs = [], []
        for name, line, node in self._items(root):
            if name == "defaults":
                defaults.append(Entry(self._settings(node)))
            elif name == "processes":
                for glob, line, settings in self._items(node):
                    parts = PurePosixPath(re.sub(r"(\*\*/)+", "**/", glob)).parts
                    globs.append(Entry(self._settings(settings), glob, line, parts))
            else:
                fix = suggestion(name, ("defaults", "processes")) or "Put it under 'defaults'."
                self.problems.append(
                    Problem("There is no such section.", fix, self.path, line, name)
                )
        raise_on_errors(self.problems)
        return SettingsFile(self.path, (*defaults, *globs))

    def _items(self, node: yaml.Node | None) -> Iterator[tuple[str, int, yaml.Node]]:
        if node is None or node.tag.endswith(":null"):
            return
        if not isinstance(node, yaml.MappingNode):
            self._refuse(node, "This is not a map.", "Write 'name: value', with the space.")
            return
        own: dict[str, tuple[str, int, yaml.Node]] = {}
        for key, value in node.value:
            if key.tag.endswith(":merge"):
                for merged in (
                    value.value[::-1] if isinstance(value, yaml.SequenceNode) else [value]
                ):
                    yield from self._items(merged)
            elif not isinstance(key, yaml.ScalarNode):
                self._refuse(key, "This name is a list or a map.", "Put it in quotes.")
            elif key.value in own:
                self._refuse(key, f"'{key.value}' is given twice.", "Join the two, or remove one.")
            else:
                own[key.value] = (key.value, key.start_mark.line + 1, value)
        yield from own.values()

    def _refuse(self, node: yaml.Node, cause: str, fix: str) -> None:
        self.problems.append(Problem(cause, fix, self.path, node.start_mark.line + 1))

    def _settings(self, node: yaml.Node) -> dict[str, Setting]:
        return {
            name: Setting(name, self._plain(value), self.path, line)
            for name, line, value in self._items(node)
        }

    def _plain(self, node: yaml.Node) -> Any:
        if node.tag.startswith("!"):
            self._refuse(
                node, "YAML would drop the word that starts with '!'.", "Put it in quotes."
            )
        if isinstance(node, yaml.MappingNode):
            return {name: self._plain(value) for name, _, value in self._items(node)}
        if isinstance(node, yaml.SequenceNode):
            return [self._plain(item) for item in node.value]
        return None if node.tag.endswith(":null") else node.value
