"""Fills in the parameters of users' SQL, and completes the names that it leaves unqualified."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import sqlglot
from sqlglot import exp

from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.databases.adapter import Adapter
from airflow_redcap_etl.databases.placeholders import Placeholder, fill, masked

Span = tuple[int, int]
Role = Literal["value", "list", "name", "part of a name"]
_NAMES_FOLLOW = r"(?:\.|\b(?:from|join|into|update|table|as|by|limit|offset)\s+)$"
OWN_PARAMETER = "_etl_"  # begins the parameters that stand for a row's column
_SLOT = "\0"  # which no config holds


def role_of(place: Placeholder) -> Role:
    if place.name.startswith(OWN_PARAMETER):
        return "value"
    before, after = place.before[-80:].lower(), place.after.lower()
    if re.search(r"\w$", before) or after.startswith("@"):
        return "part of a name"
    if re.search(r"\bin\s*\(\s*$", before) and re.match(r"\s*\)", after):
        return "list"
    is_operand = re.search(r"(?:\b(?:distinct|[a-z]+\s*\([^()]*)\s+from)\s+$", before)
    if is_operand and "select" not in is_operand[0]:  # as in EXTRACT(YEAR FROM @day)
        return "value"
    if re.search(_NAMES_FOLLOW, before) or re.match(r"\.|\s+(?:is|(?:not\s+)?in)\b", after):
        return "name"
    return "value"


def render(db: Adapter, name: str, role: Role, value: Any) -> str:
    if role == "list" and isinstance(value, str):
        return ", ".join(db.literal(part.strip()) for part in value.split(","))
    if role in ("value", "list"):
        text = db.literal(value)
        return f"({text})" if text.startswith("-") else text
    text = "" if value is None else str(value)
    if not re.fullmatch(r"\w+" if role == "part of a name" else r"[\w$]+(?:\.[\w$]+)*", text):
        raise EtlError(
            f"@{name} stands for the name of a table or column, but its value is not a name.",
            "A name has only letters, digits and underscores.",
        )
    if role == "part of a name" or text.isdecimal():
        return text
    return ".".join(map(db.quote, text.split(".")))


def bind(sql: str, db: Adapter, values: Mapping[str, Any], quoted: Collection[str] = ()) -> str:
    """Fill in the parameters that have values; those in ``quoted`` also as ``'@name'``."""
    code = masked(sql, db.sql_dialect)
    for found in reversed(list(re.finditer(r"'@(\w+)'", sql))):
        if found[1] in quoted and re.fullmatch("' +'", code[found.start() : found.end()]):
            sql = f"{sql[: found.start()]} @{found[1]} {sql[found.end() :]}"

    def value(place: Placeholder) -> str | None:
        if place.name not in values:
            return None
        return render(db, place.name, role_of(place), values[place.name])

    return fill(sql, db.sql_dialect, "@", value)


class Template:
    """Holds SQL whose parameters are filled in for each row."""

    def __init__(self, sql: str, db: Adapter) -> None:
        self.db = db
        self.slots: list[tuple[str, Role]] = []
        self._pieces = fill(sql, db.sql_dialect, "@", self._note).split(_SLOT)
        self.names = list(dict.fromkeys(name for name, _ in self.slots))

    def _note(self, place: Placeholder) -> str:
        self.slots.append((place.name, role_of(place)))
        return _SLOT

    @property
    def takes_names(self) -> bool:
        return any(role not in ("value", "list") for _, role in self.slots)

    def render(self, row: Mapping[str, Any]) -> str:
        filled = [render(self.db, name, role, row.get(name)) for name, role in self.slots]
        return "".join(a + b for a, b in zip(self._pieces, [*filled, ""], strict=True))


def one_statement(sql: str, db: Adapter) -> str:
    """Return the SQL without its closing semicolon and comments, so that more can follow it."""
    code = masked(sql, db.sql_dialect).rstrip("; \t\n")
    if ";" in code:
        raise EtlError("This holds more than one statement.", "Keep to one.")
    return sql[: len(code)]


def _replaced(sql: str, texts: Mapping[Span, str | None]) -> str:
    """Put each text in the place of its span. A span without a text stays as it is."""
    for (start, end), text in sorted(texts.items(), reverse=True):
        sql = sql[:start] + text + sql[end:] if text else sql
    return sql


def rename_qualifier(sql: str, db: Adapter, old: str, new: str) -> str:
    """Rename a table before its columns, except in a subquery with a table of that name."""
    spans = (
        _span(column.args["table"])
        for column in _parsed(sql, db).find_all(exp.Column)
        if column.table.lower() == old.lower() and not column.db
        if old.lower() not in _tables_in_reach(column)
    )
    return _replaced(sql, dict.fromkeys(spans, new))


def qualify_tables(sql: str, db: Adapter, locate: Callable[[str], str | None]) -> str:
    """Replace the bare names of the tables that it selects from. A CTE is no table."""
    names = {
        _span(table.this): table.name
        for table in _parsed(sql, db).find_all(exp.Table)
        if isinstance(table.this, exp.Identifier) and "start" in table.this.meta and not table.db
        if not isinstance(table.parent, exp.Update | exp.Insert | exp.Schema)
        if table.name.lower() not in _ctes_in_reach(table)
    }
    return _replaced(sql, {at: locate(n) for at, n in names.items() if "@" not in sql[slice(*at)]})


class Reference(NamedTuple):
    """A column that belongs to none of the tables which the SQL itself selects from."""

    table: str  # blank for a bare name, which is only reported outside subqueries
    name: str
    compared_with: str  # the column on the other side of its comparison, if there is one
    is_right: bool  # it stands on the right of that comparison
    is_key: bool  # the whole condition can only hold where the two are equal


def replace_columns(sql: str, db: Adapter, change: Callable[[Reference], str | None]) -> str:
    """Replace the columns for which ``change`` has a text."""
    changes = {}
    for column in _parsed(sql, db).find_all(exp.Column):
        if column.db or "start" not in column.this.meta:
            continue
        start, end = _span(column.args.get("table") or column.this)[0], _span(column.this)[1]
        if "@" in sql[start:end]:
            continue
        is_own = column.table.lower() in _tables_in_reach(column)
        if not is_own if column.table else not column.parent_select:
            changes[start, end] = change(_reference(column))
    return _replaced(sql, changes)


def _reference(column: exp.Column) -> Reference:
    test, is_right = column.parent, column.arg_key != "this"
    if not isinstance(test, exp.Predicate):
        return Reference(column.table, column.name, "", False, False)
    other = test.this if is_right else test.args.get("expression")
    above = test.parent
    while isinstance(above, exp.And | exp.Paren):
        above = above.parent
    name = other.name if isinstance(other, exp.Column) else ""
    return Reference(column.table, column.name, name, is_right, type(test) is exp.EQ and not above)


def _parsed(sql: str, db: Adapter) -> exp.Expr:
    """Return the tree, with parameters as names. SQL that sqlglot cannot read has an empty one."""
    pairs = zip(sql, masked(sql, db.sql_dialect), strict=True)
    plain = "".join("_" if code == "@" else letter for letter, code in pairs)
    try:
        return sqlglot.parse_one(plain, db.sql_dialect)
    except sqlglot.errors.SqlglotError:
        return exp.Null()


def _span(name: exp.Expr) -> Span:
    return name.meta["start"], name.meta["end"] + 1


def _ctes_in_reach(node: exp.Expr) -> Iterator[str]:
    while parent := node.parent:
        if isinstance(parent, exp.With):  # a CTE sees those before it, unless they are recursive
            ctes = parent.expressions if parent.recursive else parent.expressions[: node.index]
        else:
            clause = parent.args.get("with_")
            ctes = clause.expressions if clause and clause is not node else []
        yield from (cte.alias.lower() for cte in ctes)
        node = parent


def _tables_in_reach(node: exp.Expr) -> Iterator[str]:
    while select := node.parent_select:
        for clause in filter(None, [select.args.get("from_"), *select.args.get("joins", ())]):
            yield clause.this.alias_or_name.lower()
        node = select
