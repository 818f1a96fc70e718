"""Reads TABLE and FIELD lines.

A faulty TABLE line is an error, since its fields would land in another table. A faulty FIELD line
or an unknown line is skipped with a warning, since files that work in REDCap-ETL contain them.
"""

import csv
import re
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Literal, get_args

from airflow_redcap_etl.core.errors import Problem, suggestion

RowsType = Literal["ROOT", "EVENTS", "REPEATING_EVENTS", "REPEATING_INSTRUMENTS", "SUFFIXES"]

_ROWS_TYPES: dict[str, RowsType] = {name: name for name in get_args(RowsType)}
_SIZED_TYPES = ("char", "varchar")
_TYPES = ("int", "float", "string", "date", "datetime", "checkbox", "dropdown", "radio")
_TABLE_SYNTAX = "Write TABLE,<name>,<key name or parent table>,<rows type>."
_FIELD_SYNTAX = "Write FIELD,<REDCap field>,<type>[,<column name>]."
_MAX_SUFFIXES = 1000  # per table, its ancestors' multiplied in
_MAX_DEPTH = 50
_MAX_LINE = 10_000
_MAX_SUGGESTIONS = 20  # each compares a name with every table's

_SKIPPED = re.compile(r'[\s,;"]*$|[\s"]*#')
_SEPARATOR = re.compile(r'\s*"?\w+"?(?:\s*([,;])| *(\t))')
_QUOTED_WHOLE = re.compile(r'"([^"]+)"[\s,;]*')  # a rule typed into one cell
_NOT_IN_NAMES = re.compile(r"[^A-Za-z0-9_;:&]")
_NOT_IN_TYPES = re.compile(r"[^A-Za-z0-9_()]")


@dataclass(frozen=True)
class FieldRule:
    line: int
    field: str  # in a table with suffixes, a stem
    type: str
    size: int | None
    column: str


@dataclass(frozen=True)
class TableRule:
    line: int
    name: str
    key: str
    parent: str | None
    rows_types: tuple[RowsType, ...]
    suffixes: tuple[str, ...]
    fields: list[FieldRule] = field(default_factory=list)


@dataclass(frozen=True)
class Rules:
    file: Path | None
    tables: tuple[TableRule, ...]  # parents first
    problems: tuple[Problem, ...]


class _Fault(Exception):
    """What is wrong with a line, and the remedy."""


def parse_rules(text: str, file: Path | None, first_line: int = 1) -> Rules:
    """Parse the rules. Their faults are not raised, but are in the result's ``problems``."""
    parser = _Parser(file)
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), first_line):
        parser.read(number, line.lstrip("\ufeff"))
    if not parser.declared and all(problem.is_warning for problem in parser.problems):
        parser.problems.append(Problem("Found no transformation rules.", _TABLE_SYNTAX, file))
    return Rules(file, tuple(parser.tables.values()), tuple(parser.problems))


class _Parser:
    def __init__(self, file: Path | None) -> None:
        self.file = file
        self.line = 0
        self.problems: list[Problem] = []
        self.tables: dict[str, TableRule] = {}
        self.declared: dict[str, int] = {}  # the line of every table, faulty ones too
        self.current: TableRule | None = None

    def read(self, number: int, line: str) -> None:
        if _SKIPPED.match(line):
            return
        self.line = number
        try:
            keyword, *values = _cells(line)
            if keyword == "TABLE":
                self.current = None
                self.current = self._table(values)
            elif keyword == "FIELD":
                self._field(values)
            else:
                self._unknown(keyword, values)
        except _Fault as fault:
            self._report(*fault.args)

    def _report(self, cause: str, fix: str, is_warning: bool = False) -> None:
        self.problems.append(Problem(cause, fix, self.file, self.line, is_warning=is_warning))

    def _skip(self, cause: str, fix: str) -> None:
        self._report(f"{cause}, so the line is skipped.", fix, is_warning=True)

    def _name(self, written: str) -> str:
        name = _NOT_IN_NAMES.sub("", written)
        if name and name != written:
            cause = f"The name {written!r} is read as '{name}'."
            self._report(cause, "Use only A-Z, a-z, 0-9 and _.", is_warning=True)
        return name

    def _unknown(self, keyword: str, values: list[str]) -> None:
        cause = f"Unrecognized rule type {keyword[:40]!r}"
        rows_type = re.split(r"[\s:&]", values[2])[0] if len(values) > 2 else ""
        if rows_type in _ROWS_TYPES or (
            rows_type and get_close_matches(keyword.upper(), ["TABLE"])
        ):
            self.current = None
            self.declared.setdefault(values[0], self.line)
            raise _Fault(f"{cause} on what looks like a table's line.", _TABLE_SYNTAX)
        self._skip(cause, suggestion(keyword, ["FIELD"]) or "Start a comment with #.")

    def _table(self, values: list[str]) -> TableRule | None:
        name, owner, rows = (*values, "", "", "")[:3]
        name, owner, rows = self._name(name), self._name(owner), _NOT_IN_NAMES.sub("", rows)
        first_line = self.declared.setdefault(name, self.line)
        for value, what in ((name, "name"), (owner, "key name or parent"), (rows, "rows type")):
            if not value:
                raise _Fault(f"The table's {what} is missing.", _TABLE_SYNTAX)
        if first_line != self.line:
            raise _Fault(f"Table '{name}' is already defined on line {first_line}.", "Rename one.")
        rows_types, suffixes = self._rows(rows)
        if rows_types == ("ROOT",):
            table = TableRule(self.line, name, owner, None, rows_types, ())
        elif owner in self.tables:
            table = TableRule(self.line, name, f"{name.lower()}_id", owner, rows_types, suffixes)
            self._check_nesting(table)
        elif owner in self.declared and owner != name:
            return None  # the parent's own fault is reported
        else:
            known = self.tables if len(self.problems) < _MAX_SUGGESTIONS else ()
            fix = suggestion(owner, known) or "Put the parent's TABLE line first."
            raise _Fault(f"Parent table '{owner}' is not defined above table '{name}'.", fix)
        self.tables[name] = table
        return table

    def _rows(self, text: str) -> tuple[tuple[RowsType, ...], tuple[str, ...]]:
        parts = [self._rows_part(part) for part in text.split("&")]
        rows_types = tuple(rows_type for rows_type, _ in parts)
        if "ROOT" in rows_types and len(parts) > 1:
            raise _Fault("ROOT cannot be joined to another rows type.", "Use two tables.")
        if len({suffixes for _, suffixes in parts}) > 1:
            raise _Fault("The rows types have different suffixes.", "Give each the same list.")
        return rows_types, parts[0][1]

    def _rows_part(self, text: str) -> tuple[RowsType, tuple[str, ...]]:
        word, listed = (*text.split(":"), "")[:2]
        if ";" in word and word.partition(";")[0] not in _ROWS_TYPES:
            word, listed = "SUFFIXES", word
        if word not in _ROWS_TYPES:
            fix = suggestion(word, _ROWS_TYPES) or f"Use {', '.join(_ROWS_TYPES)} or a;b."
            raise _Fault(f"Unrecognized rows type '{word}'.", fix)
        suffixes = tuple(listed.split(";"))
        if not suffixes[0] and word == "SUFFIXES":
            raise _Fault("The first suffix is blank.", "Start the list with another, as in a;b.")
        if not suffixes[0] and listed:
            cause = "The first suffix is blank, so the list is ignored."
            self._report(cause, "Put the blank one last, as in a;b;.", is_warning=True)
        return _ROWS_TYPES[word], suffixes if suffixes[0] else ()

    def _check_nesting(self, table: TableRule) -> None:
        depth, count = 1, 1
        while table.parent:
            depth, count = depth + 1, count * max(len(table.suffixes), 1)
            table = self.tables[table.parent]
        if count > _MAX_SUFFIXES:
            cause = f"With its parents', the table has {count} suffixes, over {_MAX_SUFFIXES}."
            raise _Fault(cause, "Split it.")
        if depth > _MAX_DEPTH:
            raise _Fault(f"Tables nest more than {_MAX_DEPTH} deep.", "Choose a higher parent.")

    def _field(self, values: list[str]) -> None:
        if not self.declared:
            raise _Fault("This FIELD line comes before any TABLE line.", "Move it below one.")
        name, written, column = (*values, "", "", "")[:3]
        name, column, kind = self._name(name), self._name(column), _NOT_IN_TYPES.sub("", written)
        size = None
        if sized := re.search(r"([a-zA-Z]+)\(([0-9]{1,9})\)", kind):
            kind, size = sized[1], int(sized[2])
        if not name or not kind:
            self._skip(f"The field's {'type' if name else 'name'} is missing", _FIELD_SYNTAX)
        elif kind in _SIZED_TYPES and not size:
            raise _Fault(f"Type '{kind}' needs a size.", f"Write {kind}(255), or string.")
        elif kind not in _TYPES + _SIZED_TYPES:
            fix = suggestion(kind, _TYPES + _SIZED_TYPES)
            self._skip(
                f"Invalid field type {written[:40]!r}",
                fix or f"Use {', '.join(_TYPES)}, char(n) or varchar(n).",
            )
        elif self.current:
            if len(values) < 3:
                column = name
                for suffix in self.current.suffixes:
                    column = column.removesuffix(suffix)
            self.current.fields.append(FieldRule(self.line, name, kind, size, column or name))


def _cells(line: str) -> list[str]:
    """Split a line into values. Spreadsheets may quote them, and use semicolons or tabs."""
    if len(line) > _MAX_LINE:
        raise _Fault("The line is too long to be a rule.", "Check that this is the rules file.")
    if (whole := _QUOTED_WHOLE.fullmatch(line)) or line.count('"') % 2:
        line = whole[1] if whole else line.replace('"', "")
    found = _SEPARATOR.match(line)
    separator = (found[1] or found[2]) if found else ","
    row = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    cells = [cell.strip() for cell in row]
    if separator == ";" and cells[0] == "TABLE":  # an unquoted list of suffixes was split too
        cells[3:] = [";".join(filter(None, cells[3:]))]
    return cells
