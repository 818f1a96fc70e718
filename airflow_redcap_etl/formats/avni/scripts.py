"""An organisation's SQL files, read and checked, with their tokens filled in."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote
from zoneinfo import ZoneInfo

from sqlglot import TokenType

from airflow_redcap_etl.core.errors import (
    ConfigError,
    EtlError,
    Problem,
    raise_on_errors,
    suggestion,
)
from airflow_redcap_etl.databases.adapter import Adapter
from airflow_redcap_etl.databases.placeholders import masked
from airflow_redcap_etl.databases.scripts import Statement, spelled_tokens, split_script, tokenize
from airflow_redcap_etl.engine.sql_script import SqlScript
from airflow_redcap_etl.files import read_text
from airflow_redcap_etl.formats.avni.coverage import Span
from airflow_redcap_etl.formats.avni.job import AvniJob

_PARAM = re.compile(r"(?<!:):param([0-9]{1,4})(?![0-9])")
_CUTOFF = re.compile(r"(?<!:):(previous|new|current)CutoffDateTime\b")
_START = r"(?i)(?:^|(?<=;))\s*"
_OWN_TRANSACTION = re.compile(
    rf"{_START}((BEGIN|COMMIT|START)(\s+(WORK|TRAN|TRANSACTION))?|END\s+(WORK|TRANSACTION))\s*(?=;|$)"
)
_ENDS_TRANSACTION = re.compile(rf"{_START}(COMMIT|ROLLBACK|ABORT)\b(?![^;]*\bTO\b)")
_COMMITS_IMPLICITLY = re.compile(
    rf"{_START}(ALTER|RENAME|TRUNCATE|GRANT|REVOKE|LOCK|ANALYZE|OPTIMIZE|START"
    r"|(?:CREATE|DROP)(?!(\s+OR\s+REPLACE)?\s+TEMPORARY\b))\b"
)
_NAME = r'(?:"\S+|[\w$]+)'
_TABLE = rf"{_NAME}(?: \. {_NAME})?"
# These match a script's tokens, joined by single spaces.
_FILLS_OR_EMPTIES = re.compile(
    r"(?i)(?<!\S)(?:(?:(?:INSERT|REPLACE|MERGE|IGNORE) INTO|DELETE FROM)(?: ONLY)?"
    rf" ({_TABLE})|(?:TRUNCATE(?: TABLE)?|DROP TABLE(?: IF EXISTS)?)(?: ONLY)?"
    rf" ({_TABLE}(?: , {_TABLE})*))"
)


@dataclass(frozen=True)
class Script:
    db: Adapter
    path: Path
    text: str

    @classmethod
    def read(cls, db: Adapter, path: Path, params: Sequence[str | int] | None = None) -> "Script":
        """Read a file, and refuse what would break up the transaction. DDL has no ``params``."""
        text = read_text(path)
        if params is not None:
            # Parameters are fragments of SQL, which may also stand within a string or a name.
            listed = {number: str(param) for number, param in enumerate(params, start=1)}
            text = _PARAM.sub(lambda found: listed.get(int(found[1]), found[0]), text)
        try:
            code = masked(text, db.sql_dialect)
        except EtlError as error:
            raise ConfigError(Problem(str(error), file=path)) from None
        for found in _OWN_TRANSACTION.finditer(code):
            start, end = found.span(1)
            text, code = (
                s[:start] + re.sub(r"\S", " ", s[start:end]) + s[end:] for s in (text, code)
            )
        refusals = [(_ENDS_TRANSACTION, "{} would end the run's transaction.", "Remove it.")]
        if params is not None:
            refusals.append((_PARAM, "There is no value for :param{}.", "Add it to sql-params."))
            if not db.capabilities.has_transactional_ddl:
                fix = "Move it to a DDL entry, or use DELETE or a temporary table."
                refusals.append((_COMMITS_IMPLICITLY, "{} would commit half of the run.", fix))
        for pattern, cause, fix in refusals:
            if wrong := pattern.search(code):
                line = text.count("\n", 0, wrong.start(1)) + 1
                raise ConfigError(Problem(cause.format(wrong[1]), fix, path, line))
        return cls(db, path, text)

    @property
    def sql(self) -> SqlScript:
        return SqlScript(self.text, self.path, split=_statements)

    def writes(self, table: str) -> bool:
        name = re.escape(table.rpartition(".")[2])
        return bool(re.search(rf"(?i)\b(INTO|UPDATE)\s+(\S+\.)?[\"`\[]?{name}\b", self.text))

    def targets(self) -> Iterator[str]:
        """Yield each table that the script fills, empties or drops, as ``[schema.]table``."""
        words = " ".join(spelled_tokens(self.text, self.db.sql_dialect, opens_bodies=True))
        for one, several in _FILLS_OR_EMPTIES.findall(words):
            for table in re.findall(_TABLE, one or several):
                yield ".".join(unquote(part.lstrip('"')) for part in re.findall(_NAME, table))

    def during(self, span: Span, zone: ZoneInfo) -> "Script":
        """Return the script with the cutoffs filled in, also within a dollar-quoted body."""
        previous, new = (self.db.literal(moment.astimezone(zone)) for moment in span)
        quoted = [
            range(token.start, token.end)
            for token in tokenize(self.text, self.db.sql_dialect)
            if token.token_type in (TokenType.STRING, TokenType.IDENTIFIER)
        ]

        def literal(found: re.Match[str]) -> str:
            if any(found.start() in each for each in quoted):
                return found[0]
            return previous if found[1] == "previous" else new

        return Script(self.db, self.path, _CUTOFF.sub(literal, self.text))


def _statements(db: Adapter, text: str) -> Iterator[Statement]:
    for statement in split_script(db, text):
        code = masked(statement.sql, db.sql_dialect).strip("; \n\t")
        if code.upper() not in ("", "END"):  # on its own, END is another word for COMMIT
            yield statement


class DmlScripts(NamedTuple):
    """The scripts of one DML entry."""

    table: str
    scripts: list[Script]
    inserts: bool


class Scripts:
    """Every script of a config, read and checked before the first one runs."""

    def __init__(self, job: AvniJob, db: Adapter) -> None:
        raise_on_errors(job.file_problems())
        config = job.config
        self.ddl = [(entry, Script.read(db, job.folder / entry.sql)) for entry in config.ddl]
        self.dml = []
        made = [entry.table for entry in config.ddl]
        for entry in config.dml:
            scripts = [
                Script.read(db, job.folder / name, source.params)
                for source in entry.sqls
                for name in source.files
            ]
            # A DML entry's table is only a label to Avni, so it may not be the table's name.
            named = (table for table in made if table.lower() == entry.table.lower())
            written = (table for table in made if any(each.writes(table) for each in scripts))
            table = next(named, None) or next(written, entry.table)
            self.dml.append(DmlScripts(table, scripts, any(s.insert.strip() for s in entry.sqls)))
        self.tables = list(dict.fromkeys([*made, *(entry.table for entry in self.dml)]))

    def targets(self) -> set[str]:
        """Return the tables that any script fills, empties or drops."""
        scripts = [each for _, each in self.ddl] + [s for entry in self.dml for s in entry.scripts]
        return {table for script in scripts for table in script.targets()}

    def table_to_rebuild(self, table: str) -> str:
        """Return the table's name as the config spells it."""
        known = {name.lower(): name for name in self.tables}
        if table.lower() not in known:
            fix = suggestion(table, self.tables) or f"Name one of: {', '.join(self.tables)}."
            raise EtlError("The table to rebuild is not in the config.", fix)
        return known[table.lower()]
