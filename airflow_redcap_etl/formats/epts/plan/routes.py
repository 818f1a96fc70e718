"""A route leads an item's rows to one destination."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from airflow_redcap_etl.core.errors import Problem
from airflow_redcap_etl.databases.schema import ForeignKey, TableSchema
from airflow_redcap_etl.formats.epts.config import model
from airflow_redcap_etl.formats.epts.plan.extraction import Extraction
from airflow_redcap_etl.formats.epts.plan.keys import HIDDEN, IDENTIFIED, Key, digest
from airflow_redcap_etl.formats.epts.plan.lookup import Lookup
from airflow_redcap_etl.formats.epts.plan.mapping import Feed, Mapping
from airflow_redcap_etl.formats.epts.plan.scope import column
from airflow_redcap_etl.formats.epts.plan.sources import DataSources
from airflow_redcap_etl.formats.epts.plan.values import NULL

UUID = "uuid"
Columns = tuple[str, ...]
Test = tuple[tuple[str, str | None], ...]  # columns, and the text that each must equal


@dataclass(eq=False, kw_only=True)
class Relation:
    """Some columns of a destination table that refer to a parent."""

    columns: Columns
    parent: TableSchema  # in the destination
    key: Key  # the parent's columns that are referred to
    node: model.Node
    is_nullable: bool
    condition: Test = ()
    fallback: dict[str, str | None] | None = None  # by column, if the parent does not exist
    source_parent: tuple[TableSchema, Key] | None = None
    provider: "TableRoute | None" = None  # None for metadata, whose keys are the same on both sides
    is_late: bool = False  # it closes a cycle, so its parent may come after the row
    number: int = 0  # within its route


class Probe(NamedTuple):
    """A condition that finds a row in the destination, given some values of the incoming row."""

    lookup: Lookup
    arguments: list[str]  # the hidden columns that fill its parameters, in their order
    equal: list[str]  # those of them in which two rows must agree to find the same row


class OnDemand(NamedTuple):
    """A column whose value is looked for in the destination, and made if it is not there."""

    column: str
    wanted: str  # the hidden column that says which rows the mapping applies to
    probe: Probe | None
    parent: "TableRoute | None" = None  # None if only a uuid is made
    prefix: str = ""  # of the columns that hold the parent's values
    overridden: Columns = ()


@dataclass(eq=False, repr=False)
class Route:
    extraction: Extraction
    conf: model.Destination
    operation: model.Operation
    label: str  # tells it from the job's other routes, and is part of its stored number
    item: model.Item
    # If it makes parents on demand out of its item's rows, it sees them through these sources.
    on_demand_from: DataSources | None = None

    def __post_init__(self) -> None:
        self.scope, sources = self.extraction.scope, self.on_demand_from or self.extraction.sources
        self.mapping = Mapping(self.extraction, self.conf, self.operation, self.item, sources)
        self.name = self.mapping.name
        self.number = self.number_as(self.label)

    def number_as(self, name: str) -> int:
        """Return the number under which this route is stored if it has this name."""
        job = self.scope.job
        return digest(job.id, job.origin, name, self.extraction.table.name, self.name)


class FileRoute(Route):
    def __post_init__(self) -> None:
        super().__post_init__()
        conf, operation = self.conf, self.operation
        self.output = output = operation.output_of(self.item, conf)
        if operation.action_type != "CREATE":
            cause = f"{operation.action_type} cannot apply to {output} output."
            raise operation.error("actionType", cause, "Use CREATE, or a database.")
        if set(self.name.name) & set("/\\\0"):
            raise conf.error("tableName", "This cannot name a file.", "Leave out the slashes.")
        self.table = self.mapping.generate(self.name)
        for each in self.mapping.on_demand:
            cause = f"An on-demand transformer needs a database, and this goes to {output}."
            raise each.conf.error("transformer", cause, "Use FAST_SQL_TRANSFORMER.")


@dataclass(frozen=True)
class OverwriteRule:
    """Says when an incoming row overwrites the one that it duplicates."""

    tests: Sequence[Test] = ()  # on its own values; an empty test always passes
    dates: Columns = ()

    def __bool__(self) -> bool:
        return bool(self.tests or self.dates)


@dataclass(eq=False, repr=False)
class TableRoute(Route):
    only_finds: bool = False  # it serves a parent that no item loads
    parent: "TableRoute | None" = None  # the route of a child item's parent

    def __post_init__(self) -> None:
        super().__post_init__()
        conf, operation, item = self.conf, self.operation, self.item
        self.is_on_demand = self.on_demand_from is not None
        self.link: Columns = ()  # the columns that refer to the parent item's row
        self.added_keys: list[ForeignKey] = []  # references that the table does not declare
        self.on_demand: list[OnDemand] = []
        self.relations: list[Relation] = []
        self.warnings: list[Problem] = []
        # Its item's route, then the one that fetches parents while that item is not run.
        self.numbers = [self.number]
        reader, config = self.scope.destination, self.scope.job.config
        assert reader
        self._levels = (conf, item, config)
        table = reader.describe(self.name)
        self.to_create = None
        if table is None and item.create_dst_table_if_not_exists:
            table = self.to_create = self.mapping.generate(self.name)
        if table is None:
            raise reader.missing(conf, self.name)
        self.table = self.scope.adjusted(table, conf, item.manual_map_primary_key_on_field)
        self._indexes = [key for key in (table.primary_key, *table.unique_keys) if key]
        self.key = Key.of(self.table, self.table.primary_key or next(iter(self._unique), ()))
        self.keeps_keys = bool(config.do_not_transforms_primary_keys or self.is_extract)
        self.keeps_keys &= not self.is_on_demand
        self.generates_key = self._may_generate_key and not self.keeps_keys
        self._map()
        self._implied = self._implied_keys()
        self.overwrite_rule = self._overwrite_rule()
        if (operation.deletes_source or self.extraction.is_tracked) and not self.only_finds:
            self.extraction.take_digests()
        if operation.action_type != "CREATE" and not self.only_finds and not self.finding_keys:
            raise conf.error(
                "uniqueKeys",
                f"{operation.action_type} cannot find the rows of '{self.name}': a merge gives them"
                " new primary keys, and the table has no unique key.",
                "Declare one, or set doNotTransformsPrimaryKeys if both sides have the same keys.",
            )

    @property
    def _inserts(self) -> bool:
        return self.operation.action_type == "CREATE" and not self.only_finds

    @property
    def is_extract(self) -> bool:
        """Say whether it keeps keys because it is a DB_EXTRACT whose file asks for no new ones."""
        config = self.scope.job.config
        asks_for_numbers = any(
            level.primary_key_initial_increment_value
            or level.auto_increment_handling_type == "IGNORE_SCHEMA_DEFINITION"
            for level in self._levels
        )
        return (
            "DB_EXTRACT" in (config.process_type, self.operation.operation_type)
            and config.do_not_transforms_primary_keys is None
            and not asks_for_numbers
        )

    @cached_property
    def _uuid(self) -> str | None:
        """Return the column that may identify a row without an index, as OpenMRS's users.uuid."""
        own, theirs = self.table.field(UUID), self.extraction.table.field(UUID)
        is_declared = self.conf.unique_keys or self.extraction.conf.unique_keys
        if not (own and theirs and self.generates_key) or is_declared or self.is_on_demand:
            return None
        return None if (own.name,) in self._unique or self.extraction.repeats_rows else own.name

    def _implied_keys(self) -> list[Columns]:
        feed = self.mapping.feeds.get(self._uuid or "")
        taken, extraction = feed and feed.column, self.extraction
        if not (self._uuid and taken) or taken != extraction.main.column(UUID):
            return []
        if extraction.is_distinct(taken.field.name):
            return [(self._uuid,)]
        cause = f"Rows of '{extraction.table.name}' share a uuid, so rows are not matched by it."
        fix = "Declare it in uniqueKeys if such rows are one and the same."
        self.warnings.append(self.conf.problem("uniqueKeys", cause, fix, is_warning=True))
        return []

    @cached_property
    def _unique(self) -> list[Columns]:
        """Return the declared keys, or else the table's own."""
        inherited = [
            key
            for key in (() if self.is_on_demand else self.extraction.conf.unique_keys)
            if all(self.table.field(part.name) for part in key.fields)
        ]
        declared = [
            tuple(column(self.table, part.name, part, "name").name for part in key.fields)
            for key in self.conf.unique_keys or inherited
        ]
        return [key for key in declared or self.table.unique_keys if key]

    @property
    def shares_key(self) -> bool:
        key = {name.lower() for name in self.table.primary_key}
        declared = ({m.child_field_name.lower() for m in p.ref_mapping} for p in self.conf.parents)
        real = ({name.lower() for name in each.columns} for each in self.table.foreign_keys)
        return bool(self.conf.share_pk_with) or (bool(key) and key in (*declared, *real))

    @property
    def _may_generate_key(self) -> bool:
        return bool(self.table.primary_key) and self.key.is_number and not self.shares_key

    def _map(self) -> None:
        action, key = self.operation.action_type, self.key.names
        needed = [each for each in self.table.fields if not each.is_computed]
        if action != "CREATE" and not key:
            fix = "Name a column in manualMapPrimaryKeyOnField or primaryKey."
            raise self.conf.error("tableName", f"{action} needs a key in '{self.name}'.", fix)
        if self.only_finds or action == "DELETE":
            used = {*key}
            if self.only_finds or not self.keeps_keys:
                used.update(*self._unique, filter(None, [self._uuid]))
            needed = [each for each in needed if each.name in used]
        self.identifies_rows = identifies = self._identifies_rows()
        if self.generates_key and (action == "CREATE" or self.only_finds) and not identifies:
            needed = [each for each in needed if each.name not in key]
        is_optional = action == "CREATE" and self._may_generate_key and self.key.fields[0].is_auto
        given = self._linked()
        if self.is_on_demand and (uuid := self.table.field(UUID)):  # it is filled in when written
            given[uuid.name] = Feed.computed(uuid.name, NULL)
        self.mapping.onto(self.table, needed, key if is_optional else (), given)
        feeds = self.mapping.feeds
        if identifies and self.generates_key:
            feeds[IDENTIFIED] = feeds.pop(key[0])
        feeds.update({name: feed for name, feed in given.items() if name.startswith(HIDDEN)})
        self.generates_key |= self._may_generate_key and key[0] not in feeds
        self.patched: Columns = ()  # the only columns that an identified row's update sets
        if identifies and self.conf.identified_record_action == "PATCH_EXISTING":
            listed = self.conf.patch_fields
            self.patched = tuple(self.mapped(name, self.conf, "patchFields") for name in listed)

    def _identifies_rows(self) -> bool:
        if not (self.conf.identified_record_action and self._inserts):
            return False
        if self.key.names and all(map(self.mapping.maps, self.key.names)):
            return True
        cause = f"No mapping gives the primary key of '{self.name}', so no row is ever identified."
        raise self.conf.error("identifiedRecordAction", cause, "Map the key, or remove this.")

    def _linked(self) -> dict[str, Feed]:
        """Return the feeds that tie a child item's row to its parent's, so that it needs that."""
        if not (parent := self.parent):
            return {}
        own = self.extraction.key_of(self.extraction.joins.lineage[1])
        to_parent = [
            link.columns
            for link in self.table.foreign_keys
            if link.parent.name.lower() == parent.name.name.lower()
            if link.parent_columns == parent.key.names and all(map(self.table.field, link.columns))
        ]
        free = [names for names in to_parent if not any(map(self.mapping.maps, names))]
        if len(to_parent) > 1:  # such as a relationship's two people, which the source tells apart
            free = [names for names in free if not all(map(self.extraction.main.column, names))]
        if len(own) != len(parent.key.names):
            return {}
        if free:
            self.link = free[0]
        elif self.operation.action_type == "CREATE":
            self.link = tuple(f"{HIDDEN}parent_{number}" for number in range(len(own)))
            self.added_keys.append(ForeignKey(self.link, parent.name, parent.key.names))
        return dict(zip(self.link, map(Feed.of, own), strict=False))

    def mapped(self, name: str, node: model.Node, key: str) -> str:
        found = column(self.table, name, node, key).name
        if found not in self.mapping.feeds:
            raise node.error(key, f"Column '{found}' is given no value.", "Map it.")
        return found

    def test_of(self, pairs: Sequence[model.NamedValue]) -> Test:
        return tuple((self.mapped(pair.name, pair, "name"), pair.value) for pair in pairs)

    def _overwrite_rule(self) -> OverwriteRule:
        conf = self.conf
        if not self._inserts:
            return OverwriteRule()
        inherited = None if self.is_on_demand else self.extraction.conf.on_conflict
        if (on_conflict := conf.on_conflict or inherited) == "UPDATE_EXISTING":
            return OverwriteRule(tests=[()])
        if on_conflict == "KEEP_EXISTING":
            return OverwriteRule()
        if tests := [self.test_of(pairs) for pairs in conf.winning_record_fields_info if pairs]:
            return OverwriteRule(tests=tests)
        dates = []
        for name in conf.observation_date_fields:  # files give one list to all their tables
            if (found := self.table.field(name)) and found.name in self.mapping.feeds:
                dates.append(found.name)
            else:
                cause = f"'{self.name}' is given no column '{name}', so that date is not compared."
                self.warnings.append(conf.problem("observationDateFields", cause, is_warning=True))
        return OverwriteRule(dates=tuple(dates))

    def _usable(self, keys: Sequence[Columns]) -> list[Columns]:
        given = set(self.mapping.feeds) - set(self.key.names if self.generates_key else ())
        return [key for key in dict.fromkeys(keys) if key and set(key) <= given]

    @cached_property
    def identifying_keys(self) -> list[Columns]:
        """Return the keys by which a parent is found. A kept primary key comes last."""
        return self._usable([*self._unique, *self._implied, self.table.primary_key])

    @cached_property
    def duplicate_keys(self) -> list[Columns]:
        """Return the keys by which an incoming row's duplicate is found."""
        return self._usable([self.table.primary_key, *self._unique, *self._implied])

    @cached_property
    def finding_keys(self) -> list[Columns]:
        """Return the keys by which UPDATE and DELETE find a row."""
        return self.identifying_keys if self.generates_key else [self.key.names]

    @cached_property
    def reliable_keys(self) -> list[Columns]:
        """Return the duplicate keys that hold whatever the source's rows are like."""
        return [key for key in self.duplicate_keys if key not in self._implied]

    @cached_property
    def needs_key_map(self) -> bool:
        """Return whether some rows may have no unique key to be recognised by on a later run."""
        keys = (Key.of(self.table, key).fields for key in self.reliable_keys)
        is_certain = any(not any(part.nullable for part in key) for key in keys)
        return self._inserts and not is_certain

    @cached_property
    def enforced_keys(self) -> list[Columns]:
        return self._usable(self._indexes)

    def is_indexed(self, key: Columns) -> bool:
        return any(set(index) <= set(key) for index in self._indexes)

    def is_in_key(self, relation: Relation) -> bool:
        """Say whether the reference must be known before its row can be looked for or written."""
        probed = (each.probe.arguments for each in self.on_demand if each.probe)
        keys = (*self.duplicate_keys, *self.enforced_keys, *probed)
        return any(set(relation.columns) & set(key) for key in keys)

    @property
    def first_key(self) -> int | None:
        """Return an empty table's first key, or None if the database numbers the rows."""
        conf, item, config = self._levels
        usual = config.auto_increment_handling_type
        if config.primary_key_initial_increment_value:
            usual = "IGNORE_SCHEMA_DEFINITION"
        handling = conf.auto_increment_handling_type or item.auto_increment_handling_type or usual
        if self.key.fields[0].is_auto and handling != "IGNORE_SCHEMA_DEFINITION":
            return None
        increments = (level.primary_key_initial_increment_value for level in self._levels)
        return next((each for each in increments if each is not None), 0) + 1


@dataclass(eq=False)
class Unit:
    """An item, or one expansion of a dynamic item."""

    name: str  # the same in every task
    group: str
    extraction: Extraction
    routes: list[Route] = field(default_factory=list)
    parent: "Unit | None" = None  # of a child item
    ignores_period: bool = False  # it has no date to select rows by, though the run has a period

    @property
    def table_routes(self) -> list[TableRoute]:
        return [route for route in self.routes if isinstance(route, TableRoute)]
