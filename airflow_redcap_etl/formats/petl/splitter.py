"""PETL's script splitter, which works by lines: only a delimiter that ends a line splits."""

import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from airflow_redcap_etl.databases.scripts import Statement

_DIRECTIVE = re.compile(r"delimiter(?:\s*=\s*|\s+)(\S+)(?:\s+--.*)?", re.IGNORECASE)
_COMMENT_END = "*/"


class _Syntax(NamedTuple):
    openers: str  # of strings, quoted names and comments
    escapes: bool = False  # whether a backslash escapes within a string


_USUAL = r"""'|"|--|/\*"""
_SYNTAXES = {
    "mysql": _Syntax(rf"{_USUAL}|`|#", escapes=True),
    "postgres": _Syntax(rf"{_USUAL}|(?<!\w)[eE]'|(?<![\w$])\$(?:[^\W\d]\w*)?\$"),
    "tsql": _Syntax(rf"{_USUAL}|\["),
}


def split(script: str, delimiter: str, dialect: str) -> Iterator[Statement]:
    """Yield the statements. Unlike in PETL, strings and the code after a comment are kept."""
    syntax = _SYNTAXES.get(dialect, _Syntax(_USUAL))
    lines: list[str] = []
    first, opener, is_dropping = 1, "", False
    for number, line in enumerate(script.split("\n"), start=1):
        if not opener:
            line, is_dropping = _without_leading_comments(line, is_dropping)
            if not line or line.startswith(("--", "//")):
                continue
            if directive := _DIRECTIVE.fullmatch(line.rstrip()):
                delimiter = directive[1]
                continue
        opener, comment = _scan(line, opener, syntax, delimiter)
        if not opener:
            line = (
                line[:comment] if comment > 0 and delimiter in line[1:comment] else line
            ).rstrip()
        first = first if lines else number
        if opener or not line.endswith(delimiter):
            lines.append(line)
            continue
        if (sql := "\n".join([*lines, line.removesuffix(delimiter)])).strip():
            yield Statement(sql, first)
        lines = []
    if lines:
        yield Statement("\n".join(lines), first)


def _without_leading_comments(line: str, is_in_comment: bool) -> tuple[str, bool]:
    """Strip them, and say whether one is still open. MySQL's ``/*!`` and ``/*+`` are code."""
    line = line.lstrip()
    while is_in_comment or (line.startswith("/*") and line[2:3] not in ("!", "+")):
        _, end, line = line[0 if is_in_comment else 2 :].partition(_COMMENT_END)
        if not end:
            return "", True
        line, is_in_comment = line.lstrip(), False
    return line, False


def _scan(line: str, opener: str, syntax: _Syntax, delimiter: str) -> tuple[str, int]:
    """Return what is still open at the line's end, and where its ``--`` comment starts, or -1."""
    position = 0
    while True:
        if opener:
            if not (closed := _rest(opener, syntax.escapes).match(line, position)):
                return opener, -1
            position = closed.end()
        if not (opened := re.compile(syntax.openers).search(line, position)):
            return "", -1
        if opened[0] in ("--", "#"):
            return "", line.find("--", opened.start())
        opener, position = "" if opened[0] == delimiter else opened[0], opened.end()


@cache
def _rest(opener: str, escapes: bool) -> re.Pattern[str]:
    """Return a pattern for the rest of a string or comment, including what closes it."""
    if opener in ("e'", "E'") or (escapes and opener in "'\""):
        return re.compile(rf"(?:[^\\{opener[-1]}]|\\.)*+{opener[-1]}")
    return re.compile(".*?" + re.escape({"/*": _COMMENT_END, "[": "]"}.get(opener, opener)))
