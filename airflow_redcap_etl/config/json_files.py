"""Reads users' JSON, so that each key keeps its line and each error its remedy."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from airflow_redcap_etl.core.errors import ConfigError, Problem

MAX_VALUES = 200_000
_SPACE = re.compile(r"\s*")
_BARE_KEY = re.compile(r"[\w$@#*+-]+")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,99})(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_LONE_SURROGATE = re.compile(r"[\ud800-\udfff]")
_WORDS = {"true": True, "false": False, "null": None}
_FIXES = {
    "/": "Comments are not allowed; remove it.",
    **dict.fromkeys("'\u2018\u201c\u201e", "Use straight double quotes."),
    **dict.fromkeys("}]", "Remove the comma before it."),
}


class Member(NamedTuple):
    key: str
    value: Any
    line: int
    first_item_line: int  # of a list; for any other value, the key's line


class Object(dict[str, Any]):
    """A JSON object with its line and those of its keys. A repeated key has its last value."""

    def __init__(self, line: int | None = None) -> None:
        super().__init__()
        self.line = line
        self.lines: dict[str, int | None] = {}
        self.members: list[Member] = []  # as written, repeats included

    def move(self, old: str, new: str) -> None:
        if old in self:
            self[new], self.lines[new] = self.pop(old), self.lines.get(old)


class Syntax(NamedTuple):
    is_lenient: bool = False  # keys need no quotes, and strings may hold line breaks and tabs
    number: Callable[[str], Any] = json.loads
    max_depth: int = 16


def parse_object(text: str, file: Path, syntax: Syntax = Syntax()) -> Object:  # noqa: B008 (frozen)
    parser = _Parser(text, file, syntax)
    if parser.peek() != "{":
        fix = _FIXES.get(parser.peek(), "Put it in { }, with nothing before.")
        raise parser.refuse("The JSON is not an object.", fix)
    found: Object = parser.value(depth=1)
    if parser.peek():
        raise parser.expected("the end of the file")
    return found


class _Parser:
    def __init__(self, text: str, file: Path, syntax: Syntax) -> None:
        self.text, self.file, self.syntax = text, file, syntax
        self.decoder = json.JSONDecoder(strict=not syntax.is_lenient)
        self.position, self.line, self.values = 0, 1, 0

    def _move_to(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def _match(self, pattern: re.Pattern[str]) -> str:
        if found := pattern.match(self.text, self.position):
            self._move_to(found.end())
        return found[0] if found else ""

    def peek(self) -> str:
        self._match(_SPACE)
        return self.text[self.position : self.position + 1]

    def _take(self, mark: str) -> bool:
        is_next = self.peek() == mark
        self.position += is_next
        return is_next

    def refuse(self, cause: str, fix: str) -> ConfigError:
        return ConfigError(Problem(cause, fix, self.file, self.line))

    def expected(self, what: str) -> ConfigError:
        fix = _FIXES.get(self.peek(), "Look for a missing comma, quote or bracket.")
        column = self.position - self.text.rfind("\n", 0, self.position)
        return self.refuse(f"The JSON is not valid at column {column}: expected {what}.", fix)

    def value(self, depth: int) -> Any:
        self.values += 1
        if depth > (deepest := self.syntax.max_depth) or self.values > MAX_VALUES:
            cause = f"The JSON nests over {deepest} levels deep, or holds over {MAX_VALUES:,}"
            raise self.refuse(f"{cause} values.", "Is it the right file?")
        if self._take("{"):
            return self._object(depth)
        if self._take("["):
            items: list[Any] = []
            while self._continues("]", is_first=not items):
                items.append(self.value(depth + 1))
            return items
        if self.peek() == '"':
            return self._string()
        for word, meaning in _WORDS.items():
            if self.text.startswith(word, self.position):
                self.position += len(word)
                return meaning
        if number := self._match(_NUMBER):
            return self.syntax.number(number)
        raise self.expected("a value")

    def _continues(self, closing: str, is_first: bool) -> bool:
        if self._take(closing):
            return False
        if not is_first and not self._take(","):
            raise self.expected(f"',' or '{closing}'")
        return True

    def _object(self, depth: int) -> Object:
        found = Object(self.line)
        while self._continues("}", is_first=not found):
            if self.peek() == '"':
                key = self._string()
            elif not (self.syntax.is_lenient and (key := self._match(_BARE_KEY))):
                raise self.expected("a key")
            line = self.line
            if not self._take(":"):
                raise self.expected("':'")
            first_item_line = self._first_item_line() or line
            found[key], found.lines[key] = self.value(depth + 1), line
            found.members.append(Member(key, found[key], line, first_item_line))
        return found

    def _first_item_line(self) -> int | None:
        gap = self.peek() == "[" and _SPACE.match(self.text, self.position + 1)
        return self.line + gap[0].count("\n") if gap else None

    def _string(self) -> str:
        try:
            text, end = self.decoder.raw_decode(self.text, self.position)
        except ValueError:
            raise self.refuse(
                "The JSON is not valid: this string is never closed, or holds a wrong escape.",
                "Close it with a double quote, and write a backslash as \\\\ and a tab as \\t.",
            ) from None
        if "\0" in text:  # a database would refuse this, or a lone surrogate, much later
            raise self.refuse("This string holds a NUL.", "Remove it.")
        if _LONE_SURROGATE.search(text):
            raise self.refuse("This string holds an escape that is not a character.", "Remove it.")
        self._move_to(end)
        return str(text)
