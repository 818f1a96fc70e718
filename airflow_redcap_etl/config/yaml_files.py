"""Reads users' YAML. Scalars stay text, so ``007`` is not 7, and maps know their lines."""

import re
from pathlib import Path
from typing import Any

import yaml

from airflow_redcap_etl.core.errors import ConfigError, Problem, raise_on_errors
from airflow_redcap_etl.files import read_text

MAX_DEPTH = 64
MAX_VALUES = 100_000  # with every alias expanded
_Loader = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader


class YamlMap(dict[str, Any]):
    """A YAML map with the lines of its keys. Its values are text, None, lists and maps."""

    def __init__(self, file: Path, line: int = 1) -> None:
        super().__init__()
        self.file = file
        self.line = line
        self.lines: dict[str, int] = {}
        self.faults: dict[str, list[Problem]] = {}  # by key, in the section that is read leniently

    def problem(self, key: str, cause: str, fix: str = "") -> Problem:
        return Problem(cause, fix, self.file, self.lines.get(key, self.line), key)


def read_map(path: Path, *, last_wins: bool = False, lenient_in: str = "") -> YamlMap:
    """Read a file of one map. Without ``last_wins``, a key given twice is an error.

    Errors within an entry of the section ``lenient_in`` go to that section's ``faults``.
    """
    first, *others = read_maps(path, last_wins=last_wins, lenient_in=lenient_in) or [YamlMap(path)]
    if others:
        raise ConfigError(
            Problem("A second document starts here.", "Remove it.", path, others[0].line)
        )
    return first


def read_maps(path: Path, *, last_wins: bool = False, lenient_in: str = "") -> list[YamlMap]:
    """Return a map for each document that is not empty."""
    text, reader = read_text(path), _Reader(path, last_wins, lenient_in)
    try:
        _check_size(text, path)
        maps = [reader.map(root) for root in yaml.compose_all(text, _Loader)]
    except yaml.YAMLError as error:  # its own text would quote the line, passwords and all
        mark = getattr(error, "problem_mark", None)
        cause = f"The YAML is not valid: {getattr(error, 'problem', 'it has a control character')}."
        fix = "Indent with spaces, and quote text that starts with *, @, [ or { or holds ': '."
        if pasted := re.search(r"^ *\xa0|:\xa0", text, re.MULTILINE):  # as copied from a web page
            line = text.count("\n", 0, pasted.start()) + 1
            fix = f"Line {line} has a no-break space. Type an ordinary space there."
        raise ConfigError(Problem(cause, fix, path, mark and mark.line + 1)) from None
    raise_on_errors(reader.problems)
    return [each for each in maps if each]


def not_a_map(path: Path, line: int) -> Problem:
    return Problem("This is not a map.", "Write 'name: value', with the space.", path, line)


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
    def __init__(self, path: Path, last_wins: bool, lenient_in: str) -> None:
        self.path = path
        self.last_wins = last_wins
        self.lenient_in = [lenient_in] if lenient_in else None
        self.keys: list[str] = []  # that lead to the map being read
        self.problems: list[Problem] = []

    def map(self, node: yaml.Node) -> YamlMap:
        found = YamlMap(self.path, node.start_mark.line + 1)
        if not isinstance(node, yaml.MappingNode):
            if not node.tag.endswith(":null"):
                self.problems.append(not_a_map(self.path, found.line))
            return found
        own: set[str] = set()
        for key, value in sorted(node.value, key=lambda item: not item[0].tag.endswith(":merge")):
            known = len(self.problems)
            if key.tag.endswith(":merge"):
                sources = value.value[::-1] if isinstance(value, yaml.SequenceNode) else [value]
                for merged in map(self.map, sources):
                    found.update(merged)
                    found.lines.update(merged.lines)
            elif not isinstance(key, yaml.ScalarNode):
                self._refuse(key, "This name is a list or a map.", "Put it in quotes.")
            elif key.value in own and not self.last_wins:
                self._refuse(key, f"'{key.value}' is given twice.", "Join the two, or remove one.")
            else:
                own.add(key.value)
                self.keys.append(key.value)
                found[key.value] = self._value(value)
                is_block = getattr(value, "style", None) in ("|", ">")  # it starts on the next line
                found.lines[self.keys.pop()] = key.start_mark.line + 1 + is_block
            if self.keys == self.lenient_in and isinstance(key.value, str) and key.value in own:
                found.faults.setdefault(key.value, []).extend(self.problems[known:])
                del self.problems[known:]
        return found

    def _value(self, node: yaml.Node) -> Any:
        if node.tag.startswith("!"):
            cause = "YAML would drop the word that starts with '!'."
            self._refuse(node, cause, "Put it in quotes.")
        if isinstance(node, yaml.MappingNode):
            return self.map(node)
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item) for item in node.value]
        if "\0" in node.value:
            self._refuse(node, "In double quotes, \\0 is a NUL character.", "Use single quotes.")
        return None if node.tag.endswith(":null") else node.value

    def _refuse(self, node: yaml.Node, cause: str, fix: str) -> None:
        self.problems.append(Problem(cause, fix, self.path, node.start_mark.line + 1))
