"""The source's half of an import: its conditional, and its query with all that leads up to it."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.databases.adapter import Adapter
from airflow_redcap_etl.databases.placeholders import masked, outermost
from airflow_redcap_etl.databases.rows import Rows, fetch, stream
from airflow_redcap_etl.formats.petl.config.variables import REFERENCE
from airflow_redcap_etl.formats.petl.leaves import Import
from airflow_redcap_etl.formats.petl.load.definitions import unquoted
from airflow_redcap_etl.formats.petl.load.watermarks import Watermarks
from airflow_redcap_etl.formats.petl.splitter import split

_SELECT_LIST = re.compile(
    r"\bselect\b(.*?)(?<!\bdistinct\s)((?<![.@$])\bfrom\b|(?=\bselect\b)|$)", re.I | re.S
)


def first_value(db: Adapter, sql: str) -> object:
    with db.session() as connection:
        frame = fetch(db, connection, sql.rstrip("; \t\n"))
    return frame.item(0, 0) if frame.height else None


def is_wanted(leaf: Import, source: Adapter) -> bool:
    if not leaf.conditional:
        return True
    if REFERENCE.fullmatch(leaf.conditional):
        extract = leaf.configuration.section("extract")
        fix = "Set it under 'parameters', if only to ''."
        raise extract.error("conditional", f"{leaf.conditional} has no value.", fix)
    value = first_value(source, leaf.conditional)
    if isinstance(value, str | bytes):
        text = value if isinstance(value, str) else value.decode("latin-1")
        return not re.fullmatch(r"[-0.\0]*|f(alse)?|no?", text.strip(), re.IGNORECASE)
    return bool(value)


class Extract:
    """An import's statements. All are read first, so a missing file stops the job at once."""

    def __init__(self, leaf: Import, source: Adapter) -> None:
        self._source = source
        files = filter(None, (leaf.query_context, leaf.query))
        self._statements = [
            (file, statement)
            for file in files
            for statement in split(file.read(), ";", source.sql_dialect)
        ]
        if not self._statements or self._statements[-1][0] is not leaf.query:
            raise EtlError(f"{leaf.query.path} holds no statement.", "End it with a SELECT.")
        file, last = self._statements[-1]
        extras = [f"{c.value} AS {source.quote(unquoted(c.name))}" for c in leaf.extra_columns]
        with file.at_line(last.line):
            sql = with_columns(last.sql, extras, source.sql_dialect)
        self._statements[-1] = file, last._replace(sql=sql)

    @contextmanager
    def rows(self, watermarks: Watermarks | None) -> Iterator[Rows]:
        """Yield the rows. All statements share one connection, which is rolled back at the end."""
        db = self._source
        with db.session() as connection, ExitStack() as stack:
            cursor = connection.connection.cursor()
            for sql in watermarks.session_variables(db) if watermarks else ():
                db.run_statement(cursor, sql)
            for number, (file, (sql, line)) in enumerate(self._statements, start=1):
                with file.at_line(line):
                    sql = watermarks.given_to(db, sql) if watermarks else sql
                    if number < len(self._statements):
                        db.run_statement(cursor, sql)
                    else:
                        rows = stack.enter_context(stream(db, connection, sql))
            yield rows


def with_columns(query: str, columns: Sequence[str], dialect: str) -> str:
    """Add columns to the outermost select list, and to each one of a union that lacks them."""
    if not columns:
        return query
    extra = ", ".join(columns)
    lists = list(_SELECT_LIST.finditer(outermost(masked(query, dialect))))
    if not lists or not all(found[2] for found in lists):
        return f"SELECT extracted.*, {extra} FROM (\n{query}\n) extracted"
    for found in reversed(lists):
        if found[1].count(",") <= lists[0][1].count(","):
            query = f"{query[: found.start(2)]}, {extra} {query[found.start(2) :]}"
    return query
