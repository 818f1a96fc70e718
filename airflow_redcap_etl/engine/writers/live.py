"""The live tables that a load is about to change, and what would stand in its way."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from airflow_redcap_etl.core.errors import EtlError, listed
from airflow_redcap_etl.databases.adapter import DependentObject
from airflow_redcap_etl.databases.reflection import count_where
from airflow_redcap_etl.databases.schema import Field, TableName, TableSchema
from airflow_redcap_etl.databases.staging import OWN_PREFIX, Layout
from airflow_redcap_etl.engine.recovery import SWITCHED, Switch
from airflow_redcap_etl.engine.transaction import Snapshot

DROP_IT_FIX = (
    "Drop it in SQL that runs before the load, and create it again in SQL that runs after."
)
_VARIES = re.compile(r"(?i)\w\(|current_")  # a default that is not one constant
_STRING = re.compile(r"'[^']*'")


@dataclass(frozen=True, kw_only=True)
class Target:
    """The tables that a writer loads, and what it must know about their surroundings."""

    layout: Layout
    # Small tables that several processes fill. They are replaced with the rest, but have no owner.
    shared: Sequence[TableSchema] = ()
    old_views: Sequence[str] = ()  # that earlier loads may have made, and that go with the tables
    loaded_columns: Mapping[str, Sequence[str]] = field(default_factory=dict)  # others are users'
    later_sql: Sequence[str] = ()  # scripts that run after the load, and may create objects again


class LiveTables:
    def __init__(self, snapshot: Snapshot, target: Target) -> None:
        self.snapshot, self.target, self.layout = snapshot, target, target.layout
        self.db, self.connection = snapshot.db, snapshot.connection
        self._kinds = self.db.published(self.connection, self.layout.schema)
        self.wanted = {table.local_name: "table" for table in (*self.layout.tables, *target.shared)}
        self.wanted |= {view.name: "view" for view in self.layout.views}
        self.present = [name for name in self.wanted if self.has(name)]

    def has(self, name: str) -> bool:
        return self.db.normalise(name) in self._kinds

    def refuse_obstacles(self, adopt: bool) -> None:
        """Refuse a load that could not be published, or that would take another's table."""
        db = self.db
        for name in self.present:
            if (kind := self._kinds[db.normalise(name)]) not in (self.wanted[name], "file"):
                raise EtlError(
                    f"'{name}' is a {kind} in {db}, where this load needs a {self.wanted[name]}.",
                    "Drop or rename it, or load under another name.",
                )
        unqualified = [] if self.layout.schema else [*self.present, *self.old_views]
        for name, schema in db.schemas_elsewhere(self.connection, unqualified).items():
            raise EtlError(
                f"'{name}' is in the schema '{schema}' of {db}, but new tables go into another"
                " schema, which comes first on the search path.",
                "Name the schema to load into, as in postgresql://host/database?schema=NAME.",
            )
        if not self.layout.schema and (missing := db.missing_rights(self.connection, self.present)):
            raise EtlError(f"The user lacks rights in {db}: {listed(missing)}.", "Grant them.")
        if not adopt:
            tables = self.layout.tables
            self.snapshot.ownership.require(t.name for t in tables if self.has(t.local_name))

    @cached_property
    def old_views(self) -> list[str]:
        """Return the views of earlier loads that exist, whether or not they are still wanted."""
        names = {*self.target.old_views, *(view.name for view in self.layout.views)}
        names -= {name for name, kind in self.wanted.items() if kind == "table"}
        return sorted(n for n in names if self._kinds.get(self.db.normalise(n)) in ("view", "file"))

    def loaded_columns(self, table: str) -> list[str]:
        """Return the columns that earlier loads gave a table, including loads killed mid-switch."""
        known = (self.target.loaded_columns, *(each.columns for each in self._interrupted_switches))
        return [name for columns in known for name in columns.get(table, ())]

    @cached_property
    def _interrupted_switches(self) -> list[Switch]:
        if self.db.capabilities.has_transactional_ddl or not self.snapshot.is_migrated:
            return []
        return list(self.snapshot.lasting_checkpoints(SWITCHED).under("", Switch).values())

    @cached_property
    def _all_dependents(self) -> list[DependentObject]:
        return self.db.dependent_objects(self.connection, self.present, self.layout.schema)

    def _is_on_ours(self, each: DependentObject) -> bool:
        normalise = self.db.normalise
        return each.holder is not None and normalise(each.holder) in map(normalise, self.wanted)

    def stale_links(self) -> list[DependentObject]:
        """Return our own foreign keys from tables that are no longer loaded."""
        ours = (each for each in self._all_dependents if each.name.startswith(OWN_PREFIX))
        return list({(k.holder, k.name): k for k in ours if not self._is_on_ours(k)}.values())

    @cached_property
    def dependent_objects(self) -> list[DependentObject]:
        """Return the users' objects that would be lost or broken if the tables were swapped."""
        users = [each for each in self._all_dependents if not each.name.startswith(OWN_PREFIX)]
        on_ours = [each for each in users if self._is_on_ours(each)]
        elsewhere = [
            each
            for each in users
            if each not in on_ours and not (each.kind == "view" and each.name in self.old_views)
        ]
        return elsewhere + (self._not_made_again(on_ours) if on_ours else []) + self._added_by_hand

    @cached_property
    def additions(self) -> list[DependentObject]:
        """Return the columns and indexes that neither the load nor later SQL is seen to make."""
        db, target = self.db, self.target
        ours = {
            db.normalise(table.local_name): {
                name.lower() for name in (*table.names, *self.loaded_columns(table.local_name))
            }
            for table in (*self.layout.tables, *target.shared)
        }
        tables = [name for name in self.present if db.normalise(name) in ours]
        found = [
            each
            for each in db.columns_and_indexes(self.connection, tables, self.layout.schema)
            if OWN_PREFIX not in each.name
            and not (each.kind == "column" and each.name.lower() in ours[db.normalise(each.table)])
        ]
        if not (found and target.later_sql):
            return found
        from airflow_redcap_etl.databases import created_objects

        return created_objects.not_added_by(db, target.later_sql, found)

    @cached_property
    def _added_by_hand(self) -> list[DependentObject]:
        """Return the additions that are known to have been made by hand, since our last load."""
        if not (self.target.loaded_columns and self.additions):
            return []
        from airflow_redcap_etl.databases import created_objects

        if created_objects.runs_unseen_sql(self.db, self.target.later_sql):
            return []
        ownership = self.snapshot.ownership
        loaded = ownership.owned() & set(map(ownership.key, self.target.loaded_columns))
        return [each for each in self.additions if ownership.key(each.table) in loaded]

    def refuse_emptying(self, but: Collection[str] = ()) -> None:
        """Refuse to empty the tables, but for those named, if a key would change other rows."""
        spared = set(map(self.db.normalise, but))
        for each in self.dependent_objects:
            if each.cascades and self.db.normalise(each.target or "") not in spared:
                cause = f"Emptying '{each.target}' would change other rows, through the {each}."
                raise EtlError(f"{cause} Nothing was changed.", DROP_IT_FIX)

    def refuse_losing_values(self, but: Collection[str] = ()) -> None:
        """Refuse to replace the tables' rows, but for those named, if users' columns have data."""
        spared = set(map(self.db.normalise, but))
        for each in self._added_by_hand:
            is_at_risk = each.kind == "column" and self.db.normalise(each.table) not in spared
            if is_at_risk and self._has_entered_values(each):
                raise EtlError(
                    f"The values in the {each} would be lost, as that table's rows are replaced."
                    " Nothing was changed.",
                    "Move them to a table of your own, and drop the column.",
                )

    def _has_entered_values(self, column: DependentObject) -> bool:
        """Say whether a column has values that new rows would not get by themselves."""
        db, table = self.db, TableName(column.table, self.layout.schema)
        field = next(f for f in db.access.fields(self.connection, table) if f.name == column.name)
        if self._is_filled_again(table, field):
            return False
        value, default = db.quote(field.name), field.default
        entered = f"{value} IS NOT NULL"
        if default is not None:  # which may be a NULL, in any spelling
            if field.type.kind == "other":  # JSON cannot be compared
                value, default = db.exact_text(value), db.exact_text(default)
            entered += f" AND ({default} IS NULL OR {value} <> {default})"
        return bool(count_where(db, self.connection, table, entered))

    def _is_filled_again(self, table: TableName, field: Field) -> bool:
        """Say whether a formula, later SQL or a trigger seems to give a column its values."""
        from airflow_redcap_etl.databases import created_objects

        default = _STRING.sub("", field.default or "")
        if field.is_computed or field.is_auto or _VARIES.search(default):
            return True
        if created_objects.assigns(self.db, self.target.later_sql, table.name, field.name):
            return True
        triggers = self.db.trigger_definitions(self.connection, table)
        return any(created_objects.has_any(sql, field.name) for sql in triggers)

    def _not_made_again(self, objects: Sequence[DependentObject]) -> list[DependentObject]:
        """Leave out the keys that come with the new tables, and what later SQL creates."""
        from airflow_redcap_etl.databases import created_objects  # sqlglot is slow to import

        db, connection, normalise = self.db, self.connection, self.db.normalise
        self_defined = {
            normalise(table.local_name) for table in self.layout.tables if not table.fields
        }
        links = {
            (normalise(table.local_name), normalise(table.parent), (table.link.lower(),))
            for table in self.layout.tables
            if table.parent
        }

        def comes_with_table(key: DependentObject) -> bool:
            holder, columns = normalise(key.holder or ""), created_objects.foreign_key_columns
            link = normalise(key.target or "")
            return holder in self_defined or (holder, link, columns(connection, key)) in links

        others = [each for each in objects if not (each.target and comes_with_table(each))]
        return created_objects.not_created_by(db, connection, self.target.later_sql, others)
