"""Writes what became of source rows into epts-etl's four columns, in place or in a stage table."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime

import polars as pl
import sqlalchemy as sa

from airflow_redcap_etl.databases.reflection import create_like
from airflow_redcap_etl.databases.schema import Field, TableSchema, standard_type
from airflow_redcap_etl.formats.epts.load.history import create_stage_schema, in_stage_schema
from airflow_redcap_etl.formats.epts.plan.extraction import STATE_COLUMNS, Extraction
from airflow_redcap_etl.formats.epts.plan.keys import ID, OUTCOME, REASON, Key
from airflow_redcap_etl.formats.epts.plan.lookup import among
from airflow_redcap_etl.formats.epts.plan.planner import Plan

LOADED, NOT_LOADED = "FULL_LOADED", "NOT_LOADED"
PARTLY_LOADED, FAILED = "PARTIALY_LOADED", "NOT_LOADED_DUE_ERRORS"
_TYPES = (  # of STATE_COLUMNS
    standard_type("int"),
    standard_type("varchar", 30),
    standard_type("timestamp"),
    standard_type("text"),
)


def _stage_table(extraction: Extraction) -> tuple[TableSchema, list[str]]:
    """Return the table that moved rows go to, and the columns that are copied as they are."""
    reader = extraction.reader
    whole = reader.describe(extraction.table.name)  # also with its ignorableFields
    assert whole
    own = [f for f in whole.fields if not f.is_computed and f.name.lower() not in STATE_COLUMNS]
    name = in_stage_schema(extraction.scope.job, reader.db, f"{whole.name.name}_processed_rec")
    fields = (*own, *map(Field, STATE_COLUMNS, _TYPES))
    return replace(whole, name=name, fields=fields), [field.name for field in own]


def create_stage_tables(plan: Plan) -> None:
    """Create the missing stage tables. They have no keys, as a source may use a key again."""
    for unit in plan.changing_source if plan.operation.moves_source else ():
        reader, (table, _) = unit.extraction.reader, _stage_table(unit.extraction)
        if not (unit.parent or reader.describe(table.name)):
            with reader.db.transaction() as connection:
                create_stage_schema(connection, table.name)
                create_like(reader.db, connection, table, keys=False)


class ProcessingState:
    """Writes the states of rows, given as their ID, status (OUTCOME) and error (REASON)."""

    def __init__(self, extraction: Extraction, connection: sa.Connection, now: datetime) -> None:
        self.extraction, self.connection, self.db = extraction, connection, extraction.reader.db
        self._table = self.db.quote(extraction.table.name)
        self._now = self.db.literal(f"{now:%Y-%m-%d %H:%M:%S}")

    def _groups(self, rows: pl.DataFrame) -> Iterator[tuple[list[str], str]]:
        """Yield the SQL for the four columns' values, and for the rows that get them."""
        db, table = self.db, self.extraction.table
        count, _, date, error = map(table.field, STATE_COLUMNS)
        for (status, reason), some in rows.group_by(OUTCOME, REASON):
            retries = f"COALESCE({db.quote(count.name)}, 0)" if count else "0"
            if reason:  # a step that is run again counts no failure twice
                is_counted = f"{db.quote(date.name)} = {self._now}" if date else "1 = 0"
                retries += f" + CASE WHEN {is_counted} THEN 0 ELSE 1 END"
                reason = reason[: error.type.size if error else None]
            values = [retries, db.literal(status), self._now, db.literal(reason)]
            for where in among(db, self.extraction.key.values(some[ID])):
                yield values, where

    def track(self, rows: pl.DataFrame) -> None:
        """Set the columns in the source. The count is first, as MySQL sets them one by one."""
        names = Key.of(self.extraction.table, STATE_COLUMNS).names
        for values, where in self._groups(rows):
            pairs = (f"{self.db.quote(n)} = {v}" for n, v in zip(names, values, strict=True))
            sql = f"UPDATE {self._table} SET {', '.join(pairs)} WHERE {where}"
            self.db.execute(self.connection, sql)

    def copy_to_stage(self, rows: pl.DataFrame) -> None:
        db, (stage, own) = self.db, _stage_table(self.extraction)
        insert = f"INSERT INTO {db.quote(stage.name)} ({db.quote_all(stage.names)})"
        for values, where in self._groups(rows):
            select = f"SELECT {db.quote_all(own)}, {', '.join(values)} FROM {self._table}"
            db.execute(self.connection, f"{insert} {select} WHERE {where}")
