"""``:name`` and ``@name`` in users' SQL, found by its tokens."""

import re
from collections.abc import Callable
from typing import NamedTuple

from sqlglot import TokenType

from airflow_redcap_etl.databases.scripts import tokenize


class Placeholder(NamedTuple):
    name: str
    before: str  # the SQL on either side, masked
    after: str


def masked(sql: str, dialect: str) -> str:
    """As long as the SQL: comments are spaces, strings ``'  '`` and quoted names ``"  "``."""
    letters = [" "] * len(sql)
    for token in tokenize(sql, dialect):
        start, end = token.start, token.end + 1
        if token.token_type == TokenType.IDENTIFIER:
            letters[start] = letters[end - 1] = '"'
        elif token.token_type.name.endswith("STRING"):
            letters[start] = letters[end - 1] = "'"
        elif token.token_type != TokenType.HINT:
            letters[start:end] = sql[start:end]
    return "".join(letters)


def fill(sql: str, dialect: str, sigil: str, replace: Callable[[Placeholder], str | None]) -> str:
    """Replace each placeholder once. ``::casts`` and ``@@variables`` are none."""
    code, pieces, done = masked(sql, dialect), [], 0
    for found in re.finditer(rf"(?<!{sigil}){sigil}([^\W\d]\w*)", code):
        text = replace(Placeholder(found[1], code[: found.start()], code[found.end() :]))
        if text is not None:
            # Or a negative number after a minus sign would begin a comment.
            gap = " " if text.startswith("-") and sql.endswith("-", 0, found.start()) else ""
            pieces += [sql[done : found.start()], gap, text]
            done = found.end()
    return "".join([*pieces, sql[done:]])
