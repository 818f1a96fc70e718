"""JSON as epts-etl reads it: keys need no quotes, and strings may hold line breaks and tabs."""

import json
import re
from pathlib import Path
from typing import Any

from airflow_redcap_etl.core.errors import ConfigError, Problem

MAX_DEPTH = 32
_SPACE = re.compile(r"\s*")
_BARE_KEY = re.compile(r"[\w$@#*+-]+")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_WORDS = {"true": True, "false": False, "null": None}
_DECODER = json.JSONDecoder(strict=False)
_FIXES = {
    "/": "Comments are not allowed; remove it.",
    "'": "Use double quotes.",
    "}": "Remove the comma before it.",
    "]": "Remove the comma before it.",
}


class Object(dict[str, Any]):
    """Knows its own line and that of each key. Numbers are kept as they were spelled."""

    def __init__(self, line: int | None = None) -> None:
        super().__init__()
        self.line = line
        self.lines: dict[str, int | None] = {}

    def move(self, old: str, new: str) -> None:
        if old in self:
            self[new], self.lines[new] = self.pop(old), self.lines.get(old)


def parse(text: str, file: Path) -> Object:
    parser = _Parser(text, file)
    if parser.peek() != "{":
        raise parser.error("'{'")
    found: Object = parser.value(depth=1)
    if parser.peek():
        raise parser.error("the end of the file")
    return found


class _Parser:
    def __init__(self, text: str, file: Path) -> None:
        self.text, self.file = text, file
        self.position, self.line = 0, 1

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

    def error(self, expected: str) -> ConfigError:
        fix = _FIXES.get(self.peek(), "Look for a missing comma, quote or bracket.")
        column = self.position - self.text.rfind("\n", 0, self.position)
        cause = f"The JSON is not valid at column {column}: expected {expected}."
        return ConfigError(Problem(cause, fix, self.file, self.line))

    def value(self, depth: int) -> Any:
        if depth > MAX_DEPTH:
            cause = f"The JSON nests over {MAX_DEPTH} levels deep."
            raise ConfigError(Problem(cause, "Is it the right file?", self.file, self.line))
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
            return number
        raise self.error("a value")

    def _continues(self, closing: str, is_first: bool) -> bool:
        if self._take(closing):
            return False
        if not is_first and not self._take(","):
            raise self.error(f"',' or '{closing}'")
        return True

    def _object(self, depth: int) -> Object:
        found = Object(self.line)
        while self._continues("}", is_first=not found):
            if self.peek() == '"':
                key = self._string()
            elif not (key := self._match(_BARE_KEY)):
                raise self.error("a key")
            found.lines[key] = self.line
            if not self._take(":"):
                raise self.error("':'")
            found[key] = self.value(depth + 1)
        return found

    def _string(self) -> str:
        try:
            text, end = _DECODER.raw_decode(self.text, self.position)
            text.encode()  # half a surrogate pair would fail much later
        except ValueError:
            cause = "This string is never closed, or holds a wrong escape."
            fix = "Close it with a double quote, and write a backslash as \\\\."
            raise ConfigError(Problem(cause, fix, self.file, self.line)) from None
        if "\0" in text:
            raise ConfigError(
                Problem("This string holds a NUL.", "Remove it.", self.file, self.line)
            )
        self._move_to(end)
        return str(text)
