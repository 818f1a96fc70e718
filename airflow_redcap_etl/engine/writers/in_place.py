"""Staged rows and columns moved into live tables that stay, within the caller's transaction."""

from collections.abc import Callable, Collection, Iterator
from operator import eq
from typing import NamedTuple

import sqlalchemy as sa

from airflow_redcap_etl.core.errors import EtlError, listed
from airflow_redcap_etl.core.groups import in_groups
from airflow_redcap_etl.databases.schema import Field, TableName, TableSchema
from airflow_redcap_etl.databases.staging import Staging
from airflow_redcap_etl.engine.writers.live import DROP_IT_FIX, LiveTables

EVERY_ROW = "1 = 1"
# Without an index on a link, each parent row that goes costs a scan of the child table.
_SCANS_WORTH_AN_INDEX = 20
_KEYS_AT_ONCE = 500
Scope = Callable[[TableSchema], str]  # gives the SQL condition for a table's rows that are replaced


class _ColumnChanges(NamedTuple):
    table: TableSchema
    dropped: list[str]  # a retyped column is dropped and added, since all its values are new
    added: list[str]


class InPlace:
    """Refills live tables. The ``keyed`` ones are updated by key, so references stay valid."""

    def __init__(self, live: LiveTables, staging: Staging, keyed: Collection[str] = ()) -> None:
        self._live, self._staging, self._keyed = live, staging, keyed
        self._db, self._connection, self._layout = live.db, live.connection, live.layout

    def refuse_harm(self) -> None:
        """Refuse a change of columns or rows that would damage one of the users' objects."""
        db, objects = self._db, self._live.dependent_objects
        self._live.refuse_emptying(but=self._keyed)
        self._live.refuse_losing_values(but=self._keyed)
        for table, dropped, added in self._column_changes() if objects else ():
            views = {view.name for view in self._layout.views if view.table == table.local_name}
            keys = [*table.primary_key, *(c for key in table.foreign_keys for c in key.columns)]
            needs_new_table = not table.fields or any(name in keys for name in added)
            for each in objects:
                is_on_it = db.normalise(each.table) == db.normalise(table.local_name)
                is_in_the_way = is_on_it and each.column in (None, *dropped)
                if (
                    needs_new_table
                    or each.table in views
                    or (dropped and (is_in_the_way or not db.capabilities.has_transactional_ddl))
                ):
                    raise EtlError(
                        f"The columns of '{table.name}' must change ({listed(dropped or added)}),"
                        f" which cannot be done while the {each} exists. Nothing was changed.",
                        DROP_IT_FIX,
                    )

    def _column_changes(self) -> Iterator[_ColumnChanges]:
        live = self._live
        for table in self._layout.tables:
            if live.has(table.local_name):
                now = self._types(table.name)
                wanted = self._types(self._staging.table(table.local_name))
                ours = live.loaded_columns(table.local_name) if table.fields else now
                dropped = [n for n in now if now[n] != wanted.get(n) and (n in wanted or n in ours)]
                added = [name for name in wanted if name not in now or name in dropped]
                if dropped or added:
                    yield _ColumnChanges(table, dropped, added)

    def _types(self, table: TableName) -> dict[str, str]:
        return {f.name: f.native.lower() for f in self._db.access.fields(self._connection, table)}

    def align(self, *, replaces_views: bool) -> None:
        """Give the live tables and views the layout's columns, and create any that is missing."""
        db, connection, live, layout = self._db, self._connection, self._live, self._layout
        changes = list(self._column_changes())
        changed = [change.table.local_name for change in changes]
        unchanged = {view.name for view in layout.views if view.table not in changed}
        views = [name for name in live.old_views if name not in unchanged]
        with_keys = self._staging.with_layout(layout)
        with db.recreating(connection, [*views, *changed], layout.schema):
            with_keys.drop_views(connection, views)
            for table, dropped, added in changes:
                self._alter(table, dropped, [c for c in table.fields if c.name in added])
            for table in (*layout.tables, *live.target.shared):
                if live.has(table.local_name):
                    db.update_comments(connection, table)
                else:
                    is_shared = table in live.target.shared
                    keys = [] if is_shared else with_keys.key_clauses(table, live=True)
                    db.create_table(connection, table, keys)
            if views or replaces_views or not all(live.has(view.name) for view in layout.views):
                with_keys.create_views(connection)  # it locks readers out, so only when needed

    def _alter(self, table: TableSchema, dropped: list[str], added: list[Field]) -> None:
        db = self._db
        alter = f"ALTER TABLE {db.quote(table.name)}"
        for name in dropped:
            db.execute(self._connection, f"{alter} DROP COLUMN {db.quote(name)}")
        for column in added:
            type_ = db.column_type(column, dialect=table.dialect)
            db.execute(self._connection, f"{alter} ADD {db.quote(column.name)} {type_}")

    def move_rows(self, scope: Scope = lambda table: EVERY_ROW) -> None:
        """Replace the live rows that are within the scope by the staged ones."""
        tables = self._layout.tables
        gone = {
            t.local_name: self._gone_keys(t, scope(t))
            for t in tables
            if t.local_name in self._keyed
        }
        for table in reversed(tables):
            if table.local_name not in gone:
                is_cheap = table.parent in gone and len(gone[table.parent]) < _SCANS_WORTH_AN_INDEX
                if table.parent and self._layout.foreign_keys and not is_cheap:
                    self._db.index_link(self._connection, table)
                self.delete_rows(table, scope(table))
        for table in tables:
            if table.local_name in gone:
                self._upsert(table, gone[table.local_name])
            else:
                self.copy_rows(table)

    def delete_rows(self, table: TableSchema, where: str = EVERY_ROW) -> None:
        name = self._db.quote(table.name)
        self._db.execute(self._connection, f"DELETE FROM {name} WHERE {where}")

    def copy_rows(self, table: TableSchema) -> None:
        access, staged = self._db.access, self._staging.table(table.local_name)
        fields = [f for f in access.fields(self._connection, staged) if not f.is_computed]
        access.copy_rows(self._connection, staged, table.name, fields)

    def _gone_keys(self, table: TableSchema, where: str) -> list[tuple[object, ...]]:
        db = self._db
        live, key = db.quote(table.name), list(map(db.quote, table.primary_key))
        staged = db.quote(self._staging.table(table.local_name))
        same = " AND ".join(f"s.{name} = {live}.{name}" for name in key)
        sql = (
            f"SELECT {', '.join(f'{live}.{name}' for name in key)} FROM {live}"
            f" LEFT JOIN {staged} s ON {same} WHERE s.{key[0]} IS NULL AND ({where})"
        )
        return list(map(tuple, db.execute(self._connection, sql)))

    def _upsert(self, table: TableSchema, gone: list[tuple[object, ...]]) -> None:
        def clause(name: TableName) -> sa.TableClause:
            quoted, *columns = (sa.quoted_name(each, True) for each in (name.name, *table.names))
            return sa.table(quoted, *map(sa.column, columns), schema=name.schema or None)

        execute = self._connection.execute
        live, staged = clause(table.name), clause(self._staging.table(table.local_name))
        key = [live.c[name] for name in table.primary_key]
        same = sa.and_(*(column == staged.c[column.name] for column in key))
        for some in in_groups(gone, _KEYS_AT_ONCE):
            if len(key) == 1:
                execute(live.delete().where(key[0].in_([value for (value,) in some])))
            else:  # not every database compares rows with IN
                rows = (sa.and_(*map(eq, key, values)) for values in some)
                execute(live.delete().where(sa.or_(*rows)))
        if others := [name for name in table.names if name not in table.primary_key]:
            execute(live.update().where(same).values({live.c[n]: staged.c[n] for n in others}))
        new = sa.select(staged).select_from(staged.outerjoin(live, same)).where(key[0].is_(None))
        execute(live.insert().from_select(list(live.c), new))
