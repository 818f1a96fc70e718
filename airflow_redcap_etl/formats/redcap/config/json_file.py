"""JSON configs, read so that each key keeps its line."""

import json
import re
from pathlib import Path

from airflow_redcap_etl.core.errors import ConfigError, Problem
from airflow_redcap_etl.formats.redcap.config.entries import Entries, Entry, add_task, entry_from

MAX_DEPTH = 16
_SEPARATORS = re.compile(r"[\s,:]*")
_LIST_OPENING = re.compile(r"\[\s*")
_DECODER = json.JSONDecoder()


def parse_json(text: str, file: Path, problems: list[Problem]) -> Entries:
    try:
        if not isinstance(json.loads(text), dict):
            raise ConfigError(Problem("The JSON is not an object.", "Put it in { }.", file, 1))
        return _Walker(text, file, problems).read_object(depth=1)
    except json.JSONDecodeError as error:
        cause = f"The JSON is not valid at column {error.colno}: {error.msg.removesuffix(' at')}."
        fix = "Look for a missing or extra comma, quote or bracket, or a single backslash."
        raise ConfigError(Problem(cause, fix, file, error.lineno)) from None
    except (RecursionError, ValueError):
        cause = f"The JSON nests over {MAX_DEPTH} levels deep, or holds an enormous number."
        raise ConfigError(Problem(cause, "Is it the right file?", file)) from None


class _Walker:
    """Steps through text that is known to be valid."""

    def __init__(self, text: str, file: Path, problems: list[Problem]) -> None:
        self.text, self.file, self.problems = text, file, problems
        self.position, self.line = 0, 1
        self._move_to(0)

    def _move_to(self, position: int) -> None:
        gap = _SEPARATORS.match(self.text, position)
        assert gap
        self.line += self.text.count("\n", self.position, gap.end())
        self.position = gap.end()

    def _read_value(self) -> object:
        value, end = _DECODER.raw_decode(self.text, self.position)
        self._move_to(end)
        return value

    def read_object(self, depth: int) -> Entries:
        if depth > MAX_DEPTH:
            raise RecursionError
        entries: Entries = {}
        self._move_to(self.position + 1)
        while self.text[self.position] != "}":
            line, key = self.line, str(self._read_value())
            if self.text[self.position] == "{":
                nested = Entry(key, self.read_object(depth + 1), self.file, line)
                add_task(entries, nested, self.problems)
                continue
            if opening := _LIST_OPENING.match(self.text, self.position):
                line = self.line + opening[0].count("\n")  # rules count lines from the first item
            entries[key] = entry_from(key, self._read_value(), self.file, line)
        self._move_to(self.position + 1)
        return entries
