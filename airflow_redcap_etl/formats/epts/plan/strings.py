"""Java's String methods, applied to a column."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import polars as pl

from airflow_redcap_etl.core.errors import EtlError, counted, suggestion
from airflow_redcap_etl.formats.epts.plan.keys import as_text
from airflow_redcap_etl.formats.epts.plan.values import TYPES, Value, require, series_of

_UP_TO_SPACE = "".join(map(chr, range(33)))  # what Java's trim removes
_MOST_REPEATS = 10_000


def _replace(text: str, pattern: str, replacement: str, count: int = 0) -> str:
    def expand(found: re.Match[str]) -> str:  # in Java, $1 is a group and \ escapes
        return re.sub(r"\\(.)|\$(\d)", lambda m: m[1] or found[int(m[2])] or "", replacement)

    try:
        return re.sub(pattern, expand, text, count=count, flags=re.ASCII)
    except IndexError as error:
        raise re.error("no such group") from error


def _substring(text: str, start: str, end: str | None = None) -> str:
    first, last = int(start), len(text) if end is None else int(end)
    if not 0 <= first <= last <= len(text):
        raise ValueError
    return text[first:last]


def _repeat(text: str, count: str) -> str:
    if not 0 <= int(count) <= _MOST_REPEATS:
        raise ValueError
    return text * int(count)


# Each is listed under its name and its number of arguments. These work on whole columns.
_FOR_COLUMNS: dict[tuple[str, int], Callable[..., pl.Series]] = {
    ("toUpperCase", 0): lambda texts: texts.str.to_uppercase(),
    ("toLowerCase", 0): lambda texts: texts.str.to_lowercase(),
    ("toString", 0): lambda texts: texts,
    ("trim", 0): lambda texts: texts.str.strip_chars(_UP_TO_SPACE),
    ("concat", 1): lambda texts, others: texts + others,
}
_FOR_VALUES: dict[tuple[str, int], Callable[..., Any]] = {
    ("strip", 0): str.strip,
    ("stripLeading", 0): str.lstrip,
    ("stripTrailing", 0): str.rstrip,
    ("length", 0): len,
    ("isEmpty", 0): lambda text: not text,
    ("isBlank", 0): lambda text: not text.strip(),
    ("contains", 1): str.__contains__,
    ("startsWith", 1): str.startswith,
    ("endsWith", 1): str.endswith,
    ("equals", 1): str.__eq__,
    ("equalsIgnoreCase", 1): lambda text, other: text.lower() == other.lower(),
    ("indexOf", 1): str.find,
    ("indexOf", 2): lambda text, other, start: text.find(other, max(int(start), 0)),
    ("lastIndexOf", 1): str.rfind,
    ("charAt", 1): lambda text, at: _substring(text, at, str(int(at) + 1)),
    ("substring", 1): _substring,
    ("substring", 2): _substring,
    ("repeat", 1): _repeat,
    ("matches", 1): lambda text, pattern: bool(re.fullmatch(pattern, text, re.ASCII)),
    ("replace", 2): str.replace,
    ("replaceAll", 2): _replace,
    ("replaceFirst", 2): partial(_replace, count=1),
}
_METHODS = [*_FOR_COLUMNS, *_FOR_VALUES]


def _check_method(name: str, count: int) -> None:
    if (name, count) in _METHODS:
        return
    if counts := [str(taken) for known, taken in _METHODS if known == name]:
        cause = f"'{name}' takes {' or '.join(counts)}, not {counted(count, 'argument')}."
        raise EtlError(cause, "Commas separate arguments.")
    names = list(dict.fromkeys(known for known, _ in _METHODS))
    fix = suggestion(name, names) or f"Use one of: {', '.join(names)}."
    raise EtlError(f"The method '{name}' is not supported.", fix)


def _applied(name: str, texts: pl.Series, arguments: list[pl.Series]) -> pl.Series:
    if whole := _FOR_COLUMNS.get((name, len(arguments))):
        return whole(texts, *arguments)
    method, failed = _FOR_VALUES[name, len(arguments)], []

    def apply(number: int, row: tuple[Any, ...]) -> Any:
        try:
            return None if None in row else method(*row)
        except re.error:
            raise EtlError("The regular expression or its replacement is wrong.") from None
        except ValueError:
            failed.append(number)

    rows = zip(*(each.to_list() for each in (texts, *arguments)), strict=True)
    results = series_of(apply(number, row) for number, row in enumerate(rows))
    is_wrong = pl.int_range(len(texts), eager=True).is_in(failed)
    require(is_wrong, f"an argument of {name} is out of range", values=texts)
    return results


def chained(
    start: Value, methods: Sequence[tuple[str, list[Value]]], on_null: str | None = None
) -> Value:
    """Apply the methods in turn. The result is NULL if an operand is, unless told otherwise."""
    for name, arguments in methods:
        _check_method(name, len(arguments))

    def operand(value: Value, rows: pl.DataFrame) -> pl.Series:
        texts = as_text(value.compute(rows))
        if on_null in ("ABORT_PROCESS", "MARK_RECORD_AS_FAILED"):
            require(texts.is_null(), "an operand of the string expression is NULL", on_null)
        return texts.fill_null("") if on_null == "USE_EMPTY_STRING" else texts

    def compute(rows: pl.DataFrame) -> pl.Series:
        values = operand(start, rows)
        for name, arguments in methods:
            given = [operand(argument, rows) for argument in arguments]
            values = _applied(name, values.cast(pl.String), given)
        return values

    return Value(compute, TYPES["string"])
