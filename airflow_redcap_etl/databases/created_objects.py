"""The triggers, keys, policies, columns and indexes that a user's SQL script creates on tables.

A table's dependent objects may be dropped with it only if a script then creates them again. So
whatever cannot be read here, such as SQL that is put together at run time, counts as not created.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple
from urllib.parse import unquote

import sqlalchemy as sa
from sqlglot import Dialect
from sqlglot.dialects.dialect import NormalizationStrategy

from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.databases.adapter import Adapter, DependentObject
from airflow_redcap_etl.databases.scripts import spelled_tokens

# sqlglot's parser keeps most of these statements as opaque commands. So the patterns below match
# a statement's ``spelled_tokens``, joined by single spaces.
_NAME = r"(?:\S+ \. )*\S+"
_CREATE = r"(?<!\S)create (?:or (?:replace|alter) )?(?:definer = (?:\S+ ){1,5}?)?(?:constraint )?"
_NAMED = r"(?:if not exists )?(?:\S+ \. )?(?P<name>\S+) "
_ON_TABLE = {
    "trigger": rf"{_CREATE}trigger {_NAMED}(?:\S+ )*?on (?P<table>{_NAME})",
    "policy": rf"{_CREATE}policy {_NAMED}on (?P<table>{_NAME})",
    "rule": rf"{_CREATE}rule {_NAMED}as on \S+ to (?P<table>{_NAME})",
}
_ALTER_TABLE = rf"(?<!\S)alter table (?:if exists )?(?:only )?({_NAME}) (.*)"
_FOREIGN_KEY = (
    r"(?:(?:with \S+ )?add )?(?:constraint (?:(?P<name>\S+) )?)?"
    rf"foreign key (?:\S+ )*?\( (?P<columns>[^()]+) \) references (?P<target>{_NAME})"
)
_COLUMN_WITH_KEY = (
    r"(?:add )?(?:column )?(?:if not exists )?(?P<columns>\S+) (?:\S+ )*?"
    rf"(?:constraint (?P<name>\S+) )?(?:foreign key )?references (?P<target>{_NAME})"
)
_PUBLICATION = r"(?<!\S)(?:create|alter) publication (\S+) (?:for|add|set) table (.*)"
_ROUTINE = rf"{_CREATE}(?:procedure|proc|function|trigger|event) "
_RUNS_TEXT = (
    r"(?<!\S)(?:do(?: language \S+)?|exec(?:ute)?(?: immediate| sp_executesql| \()?) '(\S+)"
)
_CHOOSES_SCHEMA = r"(?:use|set (?:session )?search_path (?:to|=)) (\S+)"
_RUNS_UNSEEN_SQL = (
    rf"^select {_NAME} \(|(?<!\S)(?:call|exec|execute) (?!function |procedure )[^,=)]"
    r"|^do .*(?:call|execute|perform)%(?:20|0A)"
)


class CreatedObject(NamedTuple):
    kind: str  # as in a DependentObject
    name: str | None  # None if the database chooses it
    table: str
    target: str | None = None  # of a foreign key, without its schema
    columns: tuple[str, ...] = ()  # of a foreign key, in lower case


def not_created_by(
    db: Adapter,
    connection: sa.Connection,
    scripts: Iterable[str],
    objects: Sequence[DependentObject],
) -> list[DependentObject]:
    """Return those of the objects that the scripts would not create again on new tables."""
    schema = sa.inspect(connection).default_schema_name or ""
    created = {each for script in scripts for each in created_objects(db, script, schema)}
    remade = {(each.kind, each.name, each.table) for each in created}
    unnamed = {each for each in created if each.name is None}
    identities = {o: (o.kind, db.normalise(o.name), db.normalise(o.holder or "")) for o in objects}
    for dependent, identity in identities.items():
        if dependent.holder and dependent.target and unnamed and identity not in remade:
            columns = foreign_key_columns(connection, dependent)
            key = CreatedObject(
                dependent.kind, None, identity[2], db.normalise(dependent.target), columns
            )
            if key in unnamed:
                unnamed.remove(key)  # one clause makes one key
                remade.add(identity)
    return [each for each, identity in identities.items() if identity not in remade]


def not_added_by(
    db: Adapter, scripts: Iterable[str], additions: Iterable[DependentObject]
) -> list[DependentObject]:
    """Return those of the columns and indexes that no statement of the scripts seems to add.

    There are many ways to add them, so a statement need only be of the kind and have their names.
    """
    texts = _plain_statements(db, scripts)

    def adds(text: str, addition: DependentObject) -> bool:
        has = partial(has_any, text)
        if not has(addition.table):
            return False
        if has("drop table", "rename table", "rename to", "rename as"):
            return True  # the scripts put another table in its place
        if addition.kind == "column":
            return has("alter table") and has(addition.name)
        is_named = has(addition.name, addition.column or addition.table)
        return has("index", "key", "unique") and is_named

    return [each for each in additions if not any(adds(text, each) for text in texts)]


def assigns(db: Adapter, scripts: Iterable[str], table: str, column: str) -> bool:
    """Say whether a statement of the scripts seems to set this column of this table."""
    assignment = re.compile(rf"(?i)(\bset|,)\W*{re.escape(column)}\W*=")
    texts = _plain_statements(db, scripts)
    return any(has_any(text, table) and assignment.search(text) for text in texts)


def _plain_statements(db: Adapter, scripts: Iterable[str]) -> list[str]:
    return [unquote(each) for script in scripts for each in _statements(script, db.sql_dialect)]


def has_any(text: str, *phrases: str) -> bool:
    """Say whether the text has one of the phrases as whole words, in any case."""
    any_phrase = "|".join(r"\s+".join(map(re.escape, each.split())) for each in phrases)
    return bool(re.search(rf"(?i)(?<!\w)(?:{any_phrase})(?!\w)", text))


def runs_unseen_sql(db: Adapter, scripts: Iterable[str]) -> bool:
    """Say whether the scripts call a routine, or run SQL that they put together."""
    statements = (each for script in scripts for each in _statements(script, db.sql_dialect))
    return any(re.search(_RUNS_UNSEEN_SQL, each, re.I) for each in statements)


def foreign_key_columns(connection: sa.Connection, key: DependentObject) -> tuple[str, ...]:
    """Return the referring columns in lower case. A key that has no name goes by its column."""
    for found in sa.inspect(connection).get_foreign_keys(key.holder or ""):
        if found["name"] == key.name:
            return tuple(name.lower() for name in found["constrained_columns"])
    return (key.name.lower(),)


def created_objects(db: Adapter, script: str, schema: str) -> Iterator[CreatedObject]:
    """Yield what the script creates on the tables of ``schema``, in which it starts."""
    reader = _Reader(db, schema)
    for statement in _statements(script, db.sql_dialect):
        yield from reader.read(statement)


class _Reader:
    """Reads one script's statements in order, as they may change the current schema."""

    def __init__(self, db: Adapter, schema: str) -> None:
        self._db = db
        self._home = self._current = db.normalise(schema)
        strategy = Dialect.get_or_raise(db.sql_dialect).normalization_strategy
        self._lowers_names = strategy == NormalizationStrategy.LOWERCASE

    def read(self, statement: str) -> Iterator[CreatedObject]:
        if chosen := re.match(_CHOOSES_SCHEMA, statement, re.I):
            self._current = self._name(chosen[1])
        for kind, pattern in _ON_TABLE.items():
            found = re.search(pattern, statement, re.I)
            if found and (table := self._table(found["table"])):
                yield CreatedObject(kind, self._name(found["name"]), table)
        if re.search(_ROUTINE, statement, re.I):
            return  # its body does not run now
        if (found := re.search(_ALTER_TABLE, statement, re.I)) and (table := self._table(found[1])):
            for action in _items(found[2]):
                yield from self._added(table, action)
        if found := re.search(_PUBLICATION, statement, re.I):
            for item in _items(found[2]):
                listed = re.match(rf"(?:table )?(?:only )?({_NAME})", item, re.I)
                if listed and (table := self._table(listed[1])):
                    yield CreatedObject("publication relation", self._name(found[1]), table)
        for text in re.findall(_RUNS_TEXT, statement, re.I):
            for inner in _statements(unquote(text), self._db.sql_dialect):
                yield from self.read(inner)

    def _added(self, table: str, action: str) -> Iterator[CreatedObject]:
        if action.lower() == "enable row level security":
            yield CreatedObject("setting", "row level security", table)
        elif key := re.match(_FOREIGN_KEY, action, re.I) or re.match(
            _COLUMN_WITH_KEY, action, re.I
        ):
            name = self._name(key["name"]) if key["name"] else None
            target = self._name(key["target"].split()[-1])
            columns = tuple(self._name(column).lower() for column in _items(key["columns"]))
            yield CreatedObject("foreign key", name, table, target, columns)

    def _name(self, word: str) -> str:
        if word[0] in "\"'":
            word = unquote(word[1:])
        elif self._lowers_names:
            word = word.lower()
        return self._db.normalise(
            word.encode()[: self._db.capabilities.limits.name_bytes].decode(errors="ignore")
        )

    def _table(self, words: str) -> str | None:
        """Return the table's name, or None if it is in another schema."""
        *qualifiers, name = map(self._name, words.split(" . "))
        return name if (qualifiers[-1] if qualifiers else self._current) == self._home else None


def _statements(script: str, dialect: str) -> Iterator[str]:
    """Yield each statement. A routine includes its body, but any other block is split."""
    try:
        spelled = list(spelled_tokens(script, dialect))
    except EtlError:  # running the script will report it
        return
    words: list[str] = []
    for word in spelled:
        if word != ";" or _is_in_routine(words):
            words.append(word)
        else:
            yield " ".join(words)
            words = []
    yield " ".join(words)


def _is_in_routine(words: list[str]) -> bool:
    text = " ".join(words)
    if not (routine := re.search(_ROUTINE, text, re.I)):
        return False
    depth = 0
    marks = r"(?<!\S)(?<!\. )(begin(?! tran)|case|end(?: (?:if|loop|while|repeat|case))?)(?!\S)"
    for mark in re.findall(marks, text[routine.end() :].lower()):
        depth += (mark in ("begin", "case")) - (mark in ("end", "end case"))
    return depth > 0


def _items(text: str) -> Iterator[str]:
    """Split a list at the commas that are outside any brackets."""
    item: list[str] = []
    depth = 0
    for word in text.split():
        depth += (word == "(") - (word == ")")
        if word == "," and not depth:
            yield " ".join(item)
            item = []
        else:
            item.append(word)
    yield " ".join(item)
