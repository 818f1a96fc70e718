"""Runs statements on one destination table, for many rows at once."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import polars as pl
import sqlalchemy as sa

from airflow_redcap_etl.core.errors import EtlError, TransientError
from airflow_redcap_etl.databases.adapter import Adapter
from airflow_redcap_etl.databases.coercion import coerce
from airflow_redcap_etl.databases.reflection import temporary_table
from airflow_redcap_etl.databases.refusals import is_refused_value
from airflow_redcap_etl.databases.rows import InvalidValueError, fetch, write_rows
from airflow_redcap_etl.databases.schema import Field, TableName, TableSchema, integer
from airflow_redcap_etl.formats.epts.load.redo import Refusal, Refusals, RowsRefused
from airflow_redcap_etl.formats.epts.plan.keys import (
    ID,
    NO_TEXT,
    OCCURRENCE,
    TARGET,
    Key,
    as_text,
    row_texts,
)
from airflow_redcap_etl.formats.epts.plan.lookup import among
from airflow_redcap_etl.formats.epts.plan.routes import Columns, TableRoute

ROW = "_etl_row"
IS_IDENTIFIED = "_etl_is_identified"
_ROW_FIELD = Field(ROW, integer(32))
REFUSED = "the database refuses a value, by its type or a constraint"
Write = Callable[[pl.DataFrame], None]


class StagedKeys:
    """Some columns of a batch in a temporary table, typed and collated like the real one."""

    def __init__(self, table: "DestinationTable", name: TableName, rows: pl.DataFrame) -> None:
        self.table, self.db, self.route = table, table.db, table.route
        self.name, self.rows = self.db.quote(name), rows.select(ROW)

    def _of(self, alias: str, names: Sequence[str]) -> list[str]:
        return [f"{alias}.{self.db.quote(name)}" for name in names]

    def matches(self, key: Columns, dates: Columns = ()) -> pl.DataFrame:
        """Return for each row the key of the row that it equals, then the dates of both."""
        route, own = self.route, self.route.key.names
        # With no index on the table, this makes MySQL build one on the stage.
        stage = self.name if route.is_indexed(key) else f"(SELECT DISTINCT * FROM {self.name})"
        pairs = zip(self._of("d", key), self._of("s", key), strict=True)
        columns = [f"s.{ROW}", *self._of("d", own), *self._of("s", dates), *self._of("d", dates)]
        found = self.table.fetch(
            f"SELECT {', '.join(columns)} FROM {stage} s JOIN {self.db.quote(route.name)} d"
            f" ON {' AND '.join(f'{a} = {b}' for a, b in pairs)}"
        )
        keys, times = found.columns[1 : 1 + len(own)], found.columns[1 + len(own) :]
        found = found.sort(keys).unique(ROW, keep="first")
        found = found.select(
            pl.col(ROW).cast(pl.Int64), route.key.text(found.select(keys)).alias(TARGET), *times
        )
        return self.rows.join(found, ROW, "left", maintain_order="left").drop(ROW)

    def duplicate_groups(self, key: Columns) -> pl.Series:
        """Return for each row a number that it shares with the rows of an equal key."""
        columns = self._of("s", key)
        listed, complete = ", ".join(columns), " AND ".join(f"{c} IS NOT NULL" for c in columns)
        repeated = f"FROM {self.name} s WHERE {complete} GROUP BY {listed} HAVING COUNT(*) > 1"
        if self.table.fetch(f"SELECT 1 {repeated} LIMIT 1").is_empty():
            return self.rows[ROW]
        # MySQL 5 has no window functions, and no MySQL can read a temporary table twice at once.
        fields = [_ROW_FIELD, *Key.of(self.route.table, key).fields]
        same = " AND ".join(f"{a} = {b}" for a, b in zip(self._of("f", key), columns, strict=True))
        with temporary_table(self.db, self.table.connection, fields) as table:
            firsts = self.db.quote(table.name)
            self.db.execute(
                self.table.connection,
                f"INSERT INTO {firsts} SELECT MIN({ROW}), {listed} {repeated}",
            )
            found = self.table.fetch(  # DISTINCT makes MySQL build an index
                f"SELECT s.{ROW}, f.{ROW} AS leader FROM {self.name} s"
                f" JOIN (SELECT DISTINCT * FROM {firsts}) f ON {same}"
            ).cast(pl.Int64)
        joined = self.rows.join(found, ROW, "left", maintain_order="left")
        return joined["leader"].fill_null(joined[ROW])


class DestinationTable:
    def __init__(self, db: Adapter, connection: sa.Connection, route: TableRoute) -> None:
        self.db, self.connection, self.route = db, connection, route
        self.table = route.table

    def fetch(self, sql: str) -> pl.DataFrame:
        return fetch(self.db, self.connection, sql)

    def _invalid_values(self, rows: pl.DataFrame, table: TableSchema) -> pl.DataFrame:
        return coerce(rows, Key.of(table, rows.columns).fields).invalid_values

    @contextmanager
    def _temporary(self, rows: pl.DataFrame, *extra: Field) -> Iterator[TableSchema]:
        fields = [*extra, *Key.of(self.table, rows.columns[len(extra) :]).fields]
        with temporary_table(self.db, self.connection, fields) as stage:
            yield stage

    def _attempt(self, write: Write, rows: pl.DataFrame) -> bool:
        """Write all of the rows, or none if the database refuses a value. Return which."""
        savepoint = self.connection.begin_nested()
        try:
            write(rows)
        except InvalidValueError:
            savepoint.rollback()
            raise
        except Exception as error:
            if not is_refused_value(error):
                raise
            savepoint.rollback()
            return False
        savepoint.commit()
        return True

    def _refused(self, write: Write, rows: pl.DataFrame) -> Iterator[pl.DataFrame]:
        """Write the rows, and yield each that is refused. Halving finds out which those are."""
        if self._attempt(write, rows):
            return
        if rows.height == 1:
            yield rows
            return
        for half in rows.iter_slices((rows.height + 1) // 2):
            yield from self._refused(write, half)

    def _write_or_refuse(self, write: Write, rows: pl.DataFrame) -> None:
        """Raise RowsRefused if any of the rows has a value that the table cannot take."""
        refusals: Refusals = {}
        self._add_refusals(refusals, write, rows)
        if refusals:
            raise RowsRefused(self.route, refusals)

    def _add_refusals(self, refusals: Refusals, write: Write, rows: pl.DataFrame) -> None:
        try:
            for row in self._refused(write, rows) if rows.height else ():
                refusals[row[ID].item(), row[OCCURRENCE].item()] = Refusal(REFUSED)
        except InvalidValueError:
            invalid_values = self._invalid_values(self._written(rows), self.table)
            invalid_values = invalid_values.unique("row", keep="first")
            texts = {name: as_text(rows[name]) for name in invalid_values["column"].unique()}
            for number, name, reason in invalid_values.iter_rows():
                refusal = Refusal(f"the value {reason}", name, texts[name][number])
                refusals[rows[ID][number], rows[OCCURRENCE][number]] = refusal
            if not refusals:
                raise
        except EtlError:
            if not refusals:  # or else a row may have lacked a refused one as its parent
                raise

    @contextmanager
    def staged(self, rows: pl.DataFrame, keys: Sequence[Columns]) -> Iterator[StagedKeys]:
        """Stage these columns. A value that does not fit equals nothing, so it is left out."""
        names = dict.fromkeys(name for key in keys for name in key)
        rows = rows.select(pl.int_range(pl.len()).alias(ROW), *names)
        with self._temporary(rows, _ROW_FIELD) as stage:
            write = partial(write_rows, self.db, self.connection, stage)
            try:
                list(self._refused(write, rows))
            except InvalidValueError:
                wrong = self._invalid_values(rows, stage).group_by("column").agg("row").iter_rows()
                valid = (pl.when(~pl.col(ROW).is_in(at)).then(name) for name, at in wrong)
                list(self._refused(write, rows.with_columns(valid)))
            yield StagedKeys(self, stage.name, rows)

    def has_equal(self, rows: pl.DataFrame) -> pl.Series:
        """Return for each row whether the table has one with exactly its values."""
        if (rows := self._written(rows)).is_empty():
            return pl.Series(dtype=pl.Boolean)
        db, listed = self.db, self.db.quote_all(rows.columns)
        fields = Key.of(self.table, rows.columns).fields
        whole = [f.name for f in fields if f.type.kind != "other" and not rows[f.name].has_nulls()]
        with self.staged(rows, [tuple(rows.columns)]) as stage:
            sql = f"SELECT {listed} FROM {db.quote(self.table.name)}"
            if whole:
                best = max(whole, key=lambda n: (n in self.route.key.names, rows[n].n_unique()))
                sql += f" WHERE {db.quote(best)} IN (SELECT {db.quote(best)} FROM {stage.name})"
            # Read back, so that both have been rounded by the same types.
            own, there = self.fetch(f"SELECT {ROW}, {listed} FROM {stage.name}"), self.fetch(sql)
        equal = own[ROW].filter(row_texts(own.drop(ROW)).is_in(row_texts(there).implode()))
        numbers = pl.int_range(rows.height, eager=True)
        invalid = self._invalid_values(rows, self.table)["row"].cast(pl.Int64)
        return numbers.is_in(equal.cast(pl.Int64).implode()) & ~numbers.is_in(invalid.implode())

    def find(self, rows: pl.DataFrame, keys: Sequence[Columns]) -> pl.Series:
        """Return the key of the row that each one equals, by the first key that finds one."""
        if rows.is_empty() or not keys:
            return rows.with_columns(NO_TEXT.alias(TARGET))[TARGET]
        with self.staged(rows, keys) as stage:
            return pl.select(pl.coalesce(stage.matches(key)[TARGET] for key in keys)).to_series()

    def _written(self, rows: pl.DataFrame) -> pl.DataFrame:
        return rows.select(name for name in self.table.names if name in rows.columns)

    def new_keys(self, count: int) -> pl.Series:
        access, key, first = self.db.access, self.route.key.fields[0], self.route.first_key
        if first is None:
            numbers = access.new_keys(self.connection, self.table.name, key, count)
        else:
            highest = access.highest(self.connection, self.table.name, key)
            first = first if highest is None else highest + 1
            numbers = range(first, first + count)
        return pl.Series(key.name, numbers, pl.Int64)

    def insert(self, rows: pl.DataFrame) -> None:
        """Insert rows. If we number them, the last goes first, which reserves the others' keys."""

        def write(some: pl.DataFrame) -> None:
            write_rows(self.db, self.connection, self.table, self._written(some))

        if not self.route.generates_key:
            self._write_or_refuse(write, rows)
            return
        key = self.route.key.names[0]
        try:
            self._write_or_refuse(write, rows.tail(1))
        except RowsRefused as refused:  # or each try would find only its last row
            self._add_refusals(refused.rows, write, rows.head(-1))
            raise
        table = self._clause(self.table.name, [key])
        taken = sa.select(table.c[key]).where(table.c[key].between(rows[key][0], rows[key][-1]))
        if rows[key].head(-1).is_in(self.connection.scalars(taken.with_for_update()).all()).any():
            raise TransientError(f"Another program is adding rows to '{self.table.name}' just now.")
        self._write_or_refuse(write, rows.head(-1))

    def _clause(self, name: TableName, columns: Sequence[str]) -> sa.TableClause:
        quoted: Iterator[sa.ColumnClause[object]] = (
            sa.column(sa.quoted_name(c, True)) for c in columns
        )
        return sa.table(sa.quoted_name(name.name, True), *quoted, schema=name.schema or None)

    def overwrite(self, rows: pl.DataFrame) -> None:
        """Overwrite rows. Of an identified row, only the patched columns are set, if any are."""
        route = self.route
        if route.patched and IS_IDENTIFIED in rows:
            patches = rows.filter(IS_IDENTIFIED).select(
                ID, OCCURRENCE, *dict.fromkeys([*route.key.names, *route.patched])
            )
            self._write_or_refuse(self._overwrite, patches)
            rows = rows.filter(~pl.col(IS_IDENTIFIED))
        self._write_or_refuse(self._overwrite, rows)

    def _overwrite(self, rows: pl.DataFrame) -> None:
        """Set every mapped column, so that none that stamps itself on an update is changed."""
        rows, key = self._written(rows), self.route.key.names
        if not (changed := [name for name in rows.columns if name not in key]):
            return
        with self._temporary(rows) as temporary:
            # By the real table's fields, which know where NULL is not allowed.
            fields = tuple(replace(field, is_auto=False) for field in self.table.fields)
            write_rows(self.db, self.connection, replace(temporary, fields=fields), rows)
            names = self.table.name, temporary.name
            table, stage = (self._clause(each, rows.columns) for each in names)
            update = table.update().where(*(table.c[part] == stage.c[part] for part in key))
            self.connection.execute(update.values({table.c[c]: stage.c[c] for c in changed}))

    def delete(self, targets: pl.Series) -> None:
        delete_rows(self.db, self.connection, self.table, self.route.key.values(targets))


def delete_rows(
    db: Adapter, connection: sa.Connection, table: TableSchema, keys: pl.DataFrame
) -> None:
    """Delete rows. Their links to one another go first, as MySQL checks keys row by row."""
    name, conditions = db.quote(table.name), list(among(db, keys))
    for link in table.foreign_keys:
        if link.parent == table.name and (field := table.field(link.columns[0])) and field.nullable:
            own = db.quote(field.name)
            for where in conditions:
                sql = f"UPDATE {name} SET {own} = NULL WHERE {own} IS NOT NULL AND {where}"
                db.execute(connection, sql)
    for where in conditions:
        db.execute(connection, f"DELETE FROM {name} WHERE {where}")
