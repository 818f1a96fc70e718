"""Parses ksql's statements, and refuses those that keep state between messages."""

from collections.abc import Iterator
from itertools import count
from pathlib import Path

from airflow_redcap_etl.formats.radar.ksql.expressions import (
    RESERVED,
    parse_expression,
    parse_type,
)
from airflow_redcap_etl.formats.radar.ksql.syntax import (
    Call,
    Column,
    CreateStream,
    Insert,
    Item,
    Member,
    Name,
    Select,
    Set,
    Statement,
)
from airflow_redcap_etl.formats.radar.ksql.tokens import Tokens

_STATELESS_ONLY = "Each message is mapped on its own. Do this in SQL, on the observation table."
_STATEFUL_CLAUSES = {
    **dict.fromkeys(("JOIN", "INNER", "LEFT", "RIGHT", "FULL", "CROSS"), "JOIN"),
    "WINDOW": "WINDOW",
    "GROUP": "GROUP BY",
    "HAVING": "HAVING",
    "LIMIT": "LIMIT",
}
_AGGREGATES = frozenset(
    "AVG COLLECT_LIST COLLECT_SET CORRELATION COUNT COUNT_DISTINCT EARLIEST_BY_OFFSET HISTOGRAM"  # noqa: SIM905
    " LATEST_BY_OFFSET MAX MIN STDDEV_SAMP STDDEV_SAMPLE SUM TOPK TOPKDISTINCT".split()
)


def parse_statements(script: str, file: Path) -> list[Statement]:
    tokens, statements = Tokens(script, file), []
    while tokens.peek().kind != "end":
        if not tokens.accept(";"):
            statements.append(_statement(tokens))
            if tokens.peek().kind != "end":
                tokens.expect(";")
    return statements


def _statement(tokens: Tokens) -> Statement:
    place = tokens.place
    if tokens.accept("SET"):
        return Set(place, dict([_property(tokens)]))
    if tokens.accept("INSERT INTO"):
        target = tokens.name()
        return Insert(place, _properties(tokens), target, _select(tokens))
    if not tokens.accept("CREATE"):
        raise tokens.unexpected("CREATE STREAM, INSERT INTO or SET")
    tokens.accept("OR REPLACE")
    tokens.accept("SOURCE")
    if tokens.sees("TABLE"):
        raise place.error("CREATE TABLE, with its aggregates, is not supported.", _STATELESS_ONLY)
    tokens.expect("STREAM")
    if_absent, name = tokens.accept("IF NOT EXISTS"), tokens.name()
    columns = tokens.listed(lambda: _column(tokens), ")") if tokens.accept("(") else ()
    properties = _properties(tokens)
    select = _select(tokens) if not columns and tokens.accept("AS") else None
    if not columns and not select:
        fix = "List them: they are not looked up in the schema registry."
        raise place.error(f"Stream {name} declares no columns.", fix)
    return CreateStream(place, properties, name, columns, select, if_absent)


def _column(tokens: Tokens) -> Column:
    return Column(tokens.name(), parse_type(tokens), tokens.accept("KEY"))


def _properties(tokens: Tokens) -> dict[str, str]:
    return dict(tokens.listed(lambda: _property(tokens), ")")) if tokens.accept("WITH (") else {}


def _property(tokens: Tokens) -> tuple[str, str]:
    name = tokens.take("a property's name", "word", "text").lower()
    tokens.expect("=")
    sign = "-" if tokens.accept("-") else ""
    return name, sign + tokens.take("a property's value", "text", "number", "word")


def _select(tokens: Tokens) -> Select:
    place, unnamed = tokens.place, count()
    tokens.expect("SELECT")
    items = tokens.listed(lambda: _item(tokens, unnamed))
    tokens.expect("FROM")
    source = tokens.name()
    alias = _alias(tokens) or source
    _refuse_state(tokens)
    where = parse_expression(tokens) if tokens.accept("WHERE") else None
    _refuse_state(tokens)
    keys = tokens.listed(lambda: parse_expression(tokens)) if tokens.accept("PARTITION BY") else ()
    tokens.accept("EMIT CHANGES")
    _refuse_state(tokens)
    select = Select(place, items, source, alias, where, keys)
    for part in select.expressions():
        if isinstance(part, Call) and part.name in _AGGREGATES:
            raise part.place.error(f"The aggregate {part.name} is not supported.", _STATELESS_ONLY)
    return select


def _refuse_state(tokens: Tokens) -> None:
    if clause := _STATEFUL_CLAUSES.get(tokens.syntax()):
        raise tokens.place.error(f"{clause} is not supported.", _STATELESS_ONLY)


def _item(tokens: Tokens, unnamed: Iterator[int]) -> Item:
    if tokens.syntax(1) == "." and tokens.syntax(2) == "*":
        tokens.name()
        tokens.advance()
    if tokens.accept("*"):
        return Item()
    value = parse_expression(tokens)
    own_name = value.name if isinstance(value, Name | Member) else None
    return Item(_alias(tokens) or own_name or f"KSQL_COL_{next(unnamed)}", value)


def _alias(tokens: Tokens) -> str | None:
    is_bare = tokens.peek().kind in ("word", "quoted") and tokens.syntax() not in RESERVED
    return tokens.name() if tokens.accept("AS") or is_bare else None
