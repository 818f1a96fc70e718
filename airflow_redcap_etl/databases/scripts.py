"""Users' SQL scripts, split where their database ends a statement."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import NamedTuple
from urllib.parse import quote

from sqlglot import Dialect, Tokenizer, TokenType
from sqlglot.errors import TokenError
from sqlglot.tokenizer_core import Token

from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.databases.adapter import Adapter

STRING = "'"  # the word that stands for any string
_EXECUTABLE_COMMENT = re.compile(r"/\*M?!\d*")  # MySQL runs what these hold
_SIGILS = ("@", "@@", "#", "##")


class Statement(NamedTuple):
    sql: str
    line: int


class Word(NamedTuple):
    """A keyword, name or sign in capitals. A quoted name keeps one opening double quote."""

    text: str  # blank for the marks around a comment that MySQL runs
    start: int
    end: int


@cache  # making the class takes milliseconds
def _tokenizer(dialect: str) -> type[Tokenizer]:
    return type("Tokenizer", (Dialect.get_or_raise(dialect).tokenizer_class,), {"COMMANDS": set()})


def tokenize(script: str, dialect: str) -> list[Token]:
    """Return every token, also within statements that sqlglot would keep as opaque commands."""
    try:
        tokens = _tokenizer(dialect)(dialect).tokenize(script)
    except TokenError:
        raise EtlError("A quote or comment is never closed.", "Close it.") from None
    return tokens


def spelled_tokens(script: str, dialect: str, *, opens_bodies: bool = False) -> Iterator[str]:
    """Yield the tokens as written, but a quoted one as its opening quote and percent-encoded text.

    That way a pattern can take nothing inside a string or a quoted name for a keyword.
    ``opens_bodies`` yields the tokens within a dollar-quoted string instead.
    """
    if dialect == "mysql":  # which runs these comments, and mysqldump writes triggers in them
        script = re.sub(r"(?s)/\*M?!\d*(.*?)\*/", r" \1 ", script)
    for token in tokenize(script, dialect):
        if opens_bodies and token.token_type == TokenType.HEREDOC_STRING:
            with suppress(EtlError):  # it need not be SQL
                yield from spelled_tokens(token.text, dialect, opens_bodies=True)
        elif token.token_type == TokenType.IDENTIFIER:
            yield '"' + quote(token.text)
        elif token.token_type.name.endswith("STRING"):
            yield "'" + quote(token.text)
        else:
            yield from script[token.start : token.end + 1].split()


def words_of(script: str, dialect: str) -> list[Word]:
    """Return all that the server reads in a script, which leaves out white space and comments."""
    code, words = script, list[Word]()
    if dialect == "mysql":
        code = _EXECUTABLE_COMMENT.sub(lambda mark: "~".ljust(len(mark[0])), script)
    for token in tokenize(code, dialect):
        start, end, kind = token.start, token.end + 1, token.token_type
        if kind == TokenType.HINT:
            continue
        if kind.name.endswith("STRING"):
            words.append(Word(STRING, start, end))
        elif kind == TokenType.IDENTIFIER:
            words.append(Word('"' + re.sub(r"[^\w#]", "_", token.text.upper()), start, end))
        elif code[start] != script[start]:
            words.append(Word("", start, end))
        elif kind == TokenType.SLASH and words and words[-1][::2] == ("*", start):
            words[-1] = Word("", start - 1, end)
        elif (text := script[start:end].upper()).isalnum() or len(text) == 1:
            words.append(Word(text, start, end))
        else:  # a keyword such as ORDER BY is one token
            parts = re.finditer(r"\S+", text)
            words += [Word(part[0], start + part.start(), start + part.end()) for part in parts]
        if len(words) > 1 and words[-2].text in _SIGILS and words[-2].end == start:
            name, sigil = words.pop(), words.pop()
            words.append(Word(sigil.text + name.text.lstrip('"'), sigil.start, name.end))
    return words


def split_script(db: Adapter, script: str) -> Iterator[Statement]:
    return (statement for statement, _ in split_into_words(db, script))


def split_into_words(db: Adapter, script: str) -> Iterator[tuple[Statement, list[Word]]]:
    """Yield each statement with its words, whose places count from the start of the script."""
    words, texts = list[Word](), list[str]()
    line, counted = 1, 0
    for word in [*words_of(script, db.sql_dialect), None]:
        if word is None or word.text == ";":
            if not words:
                continue
            start = words[0].start
            sql = script[start : word.start if word else None]
            if word is None or db.ends_statement(sql, texts):
                line, counted = line + script.count("\n", counted, start), start
                yield Statement(sql.strip(), line), words
                words, texts = [], []
                continue
        words.append(word)
        texts += [word.text] if word.text else []
