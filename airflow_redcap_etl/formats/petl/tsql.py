"""Finds T-SQL in the files that run as written on another kind of database."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from airflow_redcap_etl.core.errors import EtlError, Problem
from airflow_redcap_etl.databases.placeholders import masked
from airflow_redcap_etl.formats.petl.config.datasources import Datasource
from airflow_redcap_etl.formats.petl.config.sections import JobFile
from airflow_redcap_etl.formats.petl.leaves import Import, Leaf, SqlExecution

_TITLES = {"postgres": "PostgreSQL", "mysql": "MySQL", "sqlite": "SQLite"}
_START = r"(?:\A|;)\s*"
_TABLE = r"\b(?:from|join|into|table|update)\s+"
_TYPE = r"n?(?:var)?char|(?:big|small|tiny)?int|date(?:time2?)?|decimal|numeric|float|bit"
_NO_NAME_FOLLOWS = r"(?<![\s,.=(])(?<!\bas)(?<!\bby)(?<!\bselect)"
# After these words, a name and a bracket are not a function call.
_NOT_DEFINED = "".join(
    rf"(?<!\b{word}\s)"
    for word in ("key", "index", "unique", "table", "exists", "into", "references", "with")
)


class _Sign(NamedTuple):
    name: str
    pattern: str  # in masked SQL; its group is where the sign is
    dialects: Collection[str] = tuple(_TITLES)  # those that cannot run it
    function: str = ""  # it does not count if the user has a function of this name


def _function(name: str, *dialects: str, arguments: str = "") -> _Sign:
    pattern = rf"(?<![\w.]){_NOT_DEFINED}({name})\s*\({arguments}"
    return _Sign(f"{name}()", pattern, dialects or tuple(_TITLES), name)


_SIGNS = (
    _Sign("GO", rf"(?m){_NO_NAME_FOLLOWS}\s*\n[ \t]*(go)[ \t]*$(?!\s*(?:[,)]|from\b))"),
    _Sign("DECLARE @", r"\b(declare)\s+@"),
    _Sign("SET @", rf"{_START}(set)\s+@", ("postgres", "sqlite")),
    _Sign("SET NOCOUNT or similar", r"\b(set)\s+(?:nocount|ansi_nulls|xact_abort)\s+(?:on|off)\b"),
    _Sign("IF", rf"{_START}(if)\b", ("postgres", "sqlite")),
    _Sign("IF OBJECT_ID", r"\b(if)\s*\(?\s*object_id\s*\("),
    _Sign("EXEC", rf"{_START}(exec)\s"),
    _Sign("BEGIN TRY or BEGIN TRAN", r"\b(begin)\s+(?:try|tran)\b"),
    _Sign(
        "TOP", r"\bselect\s+(?:distinct\s+)?(top)(?:\s+\d|\s*\(\s*\d+\s*\)\s*(?!as\b|from\b)[\w*])"
    ),
    _Sign("APPLY", r"\b(cross|outer)\s+apply\b"),
    _Sign("NOLOCK", r"\bwith\s*\(\s*(nolock)\s*\)"),
    _Sign("CREATE OR ALTER", r"\b(create)\s+or\s+alter\b"),
    _Sign("CLUSTERED", r"\b(?:create|unique)\s+((?:non)?clustered)\s+(?:index|columnstore)\b"),
    _Sign("a partition function or scheme", r"\bcreate\s+(partition)\s+(?:function|scheme)\b"),
    _Sign("a #temporary table", rf"{_TABLE}(#)\w", ("postgres", "sqlite")),
    _Sign(
        "a [name] in brackets", rf"(?:{_TABLE}|\bselect\s+|\.)(\[)[^\W\d]", ("postgres", "mysql")
    ),
    _Sign("SELECT INTO", rf"{_START}select\b[^;]*?\b(into)\s", ("sqlite",)),
    _Sign("(max)", r"\b(n?varchar|varbinary)\s*\(\s*max\s*\)"),
    _Sign("IDENTITY(...)", r"(?<!\bas\s)\b(identity)\s*\(\s*\d+\s*,", ("postgres", "mysql")),
    _Sign("CONVERT(type, ...)", rf"\b(convert)\s*\(\s*(?:{_TYPE})\s*[(,]", ("postgres", "sqlite")),
    _Sign("@@ROWCOUNT or similar", r"(@@)(?:rowcount|trancount|fetch_status)\b"),
    *map(_function, ("getdate", "getutcdate", "sysdatetime", "dateadd", "datepart", "datename")),
    *map(_function, ("eomonth", "charindex", "newid", "object_id", "len")),
    _function("datediff", "postgres", "sqlite"),
    _function("isnull", "postgres", "sqlite"),
    _function("iif", "postgres", "mysql"),
)


def tsql_problems(
    leaves: Sequence[Leaf],
    chosen: Iterable[Leaf],
    dialect_of: Callable[[Datasource], str],
    may_have_function: Callable[[Datasource, str], bool],
) -> Iterator[Problem]:
    """Yield the first T-SQL in each file of the chosen jobs whose database cannot run it."""

    @cache
    def is_defined(datasource: Datasource, name: str) -> bool:
        creation = re.compile(rf"(?i)\bfunction\s+(?:if\s+not\s+exists\s+)?\S*\b{name}\b")
        texts = (_text(file) for leaf in leaves for _, file in _as_written(leaf))
        return any(map(creation.search, texts)) or may_have_function(datasource, name)

    seen = set()
    for leaf in chosen:
        delimiter = leaf.delimiter if isinstance(leaf, SqlExecution) else ""
        for datasource, file in _as_written(leaf):
            if (key := (datasource, file.path, delimiter)) in seen:
                continue
            seen.add(key)
            if (dialect := dialect_of(datasource)) not in _TITLES:
                continue
            for line, sign in _signs(_text(file), dialect, delimiter):
                if not (sign.function and is_defined(datasource, sign.function)):
                    title = _TITLES[dialect]
                    cause = f"This is T-SQL ({sign.name}), but {datasource.name} is {title}."
                    fix = f"Rewrite the file for {title}, or name a SQL Server datasource."
                    yield Problem(cause, fix, file.path, line)
                    break


def _as_written(leaf: Leaf) -> list[tuple[Datasource, JobFile]]:
    """Return the job's files that nothing translates, each with where it runs."""
    if isinstance(leaf, SqlExecution):
        return [(leaf.target, file) for file in leaf.scripts]
    if not isinstance(leaf, Import):
        return []
    found = [(leaf.source, file) for file in (leaf.query_context, leaf.query) if file]
    if files := leaf.partition and leaf.partition.incremental:
        found += [(leaf.target, files.new_watermark), (leaf.target, files.previous_watermark)]
    return found


def _text(file: JobFile) -> str:
    with suppress(EtlError):  # check_files or the job itself reports it
        return file.read()
    return ""


def _signs(sql: str, dialect: str, delimiter: str) -> list[tuple[int, _Sign]]:
    """Return the signs of T-SQL outside strings and comments, in order and with their lines."""
    if delimiter:  # as the splitter reads it
        for each in {delimiter, *re.findall(r"(?im)^\s*delimiter[\s=]+(\S+)", sql)} - {";"}:
            sql = re.sub(rf"(?m){re.escape(each)}[ \t]*$", ";", sql)
        sql = re.sub(r"(?m)^[ \t]*//.*", "", sql)
    signs = [sign for sign in _SIGNS if dialect in sign.dialects]
    try:
        code = masked(sql, dialect)
    except EtlError:  # an unclosed quote, which the server will report
        return []
    code = "".join("\n" if old == "\n" else new for old, new in zip(sql, code, strict=True))
    found = ((re.search(sign.pattern, code, re.IGNORECASE), sign) for sign in signs)
    places = sorted(((match.start(1), sign) for match, sign in found if match), key=lambda p: p[0])
    return [(sql.count("\n", 0, place) + 1, sign) for place, sign in places]
