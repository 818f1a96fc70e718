"""``@newWatermark`` and ``@previousWatermark``, and the statements on the target that use them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

import sqlglot
from sqlglot import exp
from sqlglot.errors import SqlglotError

from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.databases.adapter import Adapter
from airflow_redcap_etl.databases.placeholders import Placeholder, fill, masked
from airflow_redcap_etl.databases.scripts import Statement
from airflow_redcap_etl.engine.sql_script import SqlScript
from airflow_redcap_etl.engine.transaction import Transaction
from airflow_redcap_etl.formats.petl.config.sections import JobFile
from airflow_redcap_etl.formats.petl.load.definitions import TSQL, portable_clock
from airflow_redcap_etl.formats.petl.splitter import split


def as_watermark(value: object) -> datetime | None:
    try:
        return None if value is None else datetime.fromisoformat(str(value))
    except ValueError:
        raise EtlError("The query gives no date and time.", "Select one, or NULL.") from None


@dataclass(frozen=True)
class Watermarks:
    """SQL Server and MySQL get the two as variables, as in PETL. Others get them as literals."""

    new: datetime | None
    previous: datetime | None

    def _by_name(self) -> dict[str, datetime | None]:
        return {"newWatermark": self.new, "previousWatermark": self.previous}

    def session_variables(self, db: Adapter) -> list[str]:
        return [
            f"SET @{name} = CAST({db.literal(value)} AS DATETIME(6))"
            for name, value in self._by_name().items()
            if db.capabilities.has_user_variables
        ]

    def declarations(self) -> str:
        """Declare both in T-SQL. A ``datetime`` counts 300ths of a second, so the type matters."""
        lines = []
        for name, value in self._by_name().items():
            type_ = "DATETIME2" if value and value.microsecond % 1000 else "DATETIME"
            digits = "microseconds" if type_ == "DATETIME2" else "milliseconds"
            text = f"'{value.replace(tzinfo=None).isoformat(timespec=digits)}'" if value else "NULL"
            lines.append(f"DECLARE @{name} {type_} = {text};")
        return " ".join(lines)

    def given_to(self, db: Adapter, sql: str) -> str:
        values = {name.lower(): db.literal(value) for name, value in self._by_name().items()}

        def value_of(placeholder: Placeholder) -> str | None:
            return values.get(placeholder.name.lower())

        if db.sql_dialect == TSQL:
            return f"{self.declarations()} {sql}"
        if db.capabilities.has_user_variables:
            return sql
        return fill(sql, db.sql_dialect, "@", value_of)

    def run(self, transaction: Transaction, file: JobFile) -> None:
        """Run one of the job's own files on the target. PETL's users write them in T-SQL."""
        SqlScript(file.read(), file.path, split=self._statements).run_within(transaction)

    def _statements(self, db: Adapter, text: str) -> Iterator[Statement]:
        dialect = db.sql_dialect
        yield from (Statement(sql, 1) for sql in self.session_variables(db))
        for sql, line in [(text, 1)] if dialect == TSQL else split(text, ";", dialect):
            yield Statement(self.given_to(db, _portable(sql, db)), line)


def _portable(sql: str, db: Adapter) -> str:
    """Translate ``getdate()``, and ``DELETE t FROM table t JOIN ...`` where it is unknown."""
    if (dialect := db.sql_dialect) == TSQL:
        return sql
    sql = portable_clock(sql, dialect)
    has_join = re.match(r"\s*delete\s+\w+\s+from\b", masked(sql, dialect), re.I)
    if db.capabilities.deletes_with_joins or not has_join:
        return sql
    try:
        delete = sqlglot.parse_one(sql, read=TSQL)
    except SqlglotError:
        return sql  # the server will say what is wrong
    if not isinstance(table := delete.this, exp.Table) or not delete.args.get("tables"):
        return sql
    joins = table.args.pop("joins", None) or []
    is_first = delete.args["tables"][0].name.lower() == table.alias_or_name.lower()
    if not is_first or any(join.side or join.args.get("using") for join in joins):
        return sql
    where = delete.args.get("where")
    conditions = [join.args.get("on") for join in joins] + [where and where.this]
    matching = exp.select("1").where(*filter(None, conditions))
    for number, join in enumerate(joins):
        matching = (
            matching.join(join.this, join_type="cross") if number else matching.from_(join.this)
        )
    # Written as T-SQL spells variables, so that they can still be found.
    for variable in list(matching.find_all(exp.Parameter)):
        variable.replace(exp.var(f"@{variable.name}"))
    return exp.Delete(this=table, where=exp.Where(this=exp.Exists(this=matching))).sql(dialect)
