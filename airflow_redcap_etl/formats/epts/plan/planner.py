"""Plans one operation: checks its items against the databases, and relates their tables."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import polars as pl
from msgspec.structs import replace

from airflow_redcap_etl.core.errors import ConfigError, EtlError, Problem
from airflow_redcap_etl.databases.schema import TableName
from airflow_redcap_etl.formats.epts.config import model
from airflow_redcap_etl.formats.epts.job import Pass
from airflow_redcap_etl.formats.epts.plan import relations
from airflow_redcap_etl.formats.epts.plan.extraction import Ancestor, Extraction, WrittenTable
from airflow_redcap_etl.formats.epts.plan.keys import ID, REASON, digest
from airflow_redcap_etl.formats.epts.plan.on_demand import plan_on_demand
from airflow_redcap_etl.formats.epts.plan.period import Period
from airflow_redcap_etl.formats.epts.plan.relations import same_table
from airflow_redcap_etl.formats.epts.plan.routes import UUID, FileRoute, Relation, TableRoute, Unit
from airflow_redcap_etl.formats.epts.plan.scope import Scope

MAX_DYNAMIC_ROWS = 1000  # Airflow maps a task 1,024 times at most
DynamicRows = dict[str, dict[str, Any]]  # by key
# Reads the rows, or returns those that are stored under this name.
Expand = Callable[[str, Callable[[], DynamicRows]], DynamicRows]
Targets = Callable[[TableRoute, pl.Series], pl.Series]  # where these source rows went, if known


def dynamic_rows(scope: Scope, conf: model.Selection, key: str | None = None) -> DynamicRows:
    """Return all rows in key order, or the one with this key even if no longer selected."""
    extraction = Extraction(scope, conf)
    as_rows = extraction.sources.as_rows()
    if key is None and extraction.count() > MAX_DYNAMIC_ROWS:
        raise conf.error("", f"This gives over {MAX_DYNAMIC_ROWS} rows.", "Narrow its condition.")
    frame = extraction.read() if key is None else extraction.read_by_id(pl.Series([key]))
    for id, reason in frame.select(ID, REASON).drop_nulls().head(1).iter_rows():
        raise conf.error("", f"For the row with the key {id}, {reason}.", "Correct or exclude it.")
    rows: DynamicRows = {}
    for id, row in zip(frame[ID], as_rows(frame), strict=True):
        rows.setdefault(id, {n: v for n, v in row.items() if not isinstance(v, bytes)})
    return rows


class Plan:
    def __init__(
        self, scope: Scope, pass_: Pass, expand: Expand, targets: Targets, period: Period | None
    ) -> None:
        self.scope, self.pass_, self.operation = scope, pass_, pass_.operation
        self._targets, self._period = targets, period
        self._expansions: dict[model.Selection, DynamicRows] = {}  # which an item's children share
        self._units: dict[tuple[model.Item | None, str], Unit] = {}  # by item and dynamic row
        self.problems: list[Problem] = []
        self.units: list[Unit] = []
        self.routes: list[TableRoute] = []  # also those that only serve as parents
        config = scope.job.config
        self._listed = {name.rpartition(".")[2].lower() for name in config.related_etl_src_tables}
        self._idle_items: list[tuple[model.Item, Scope]] = []  # items that are not run
        scope.tables_to_create.clear()
        groups = {id(item): group for group, item in pass_.items.items()}
        untested = config.etl_item_configuration if config.testing_etl_item_configuration else ()
        for item in untested or scope.job.items:
            if id(item) not in groups:
                self._idle_items.append((item, scope))
                self._list(item, scope)
        for group, item in pass_.items.items():
            with model.collecting(self.problems):
                self._add_item(group, item, expand)
        for route in self.routes:  # which grows as parents are found
            has_strategy = any(feed.resolution for feed in route.mapping.feeds.values())
            is_asked = route.link or route.on_demand or has_strategy
            is_copied = config.resolution == "SKIP" and not is_asked
            if not is_copied and (self.operation.action_type != "DELETE" or not route.keeps_keys):
                with model.collecting(self.problems):
                    self._relate(route)
        relations.break_cycles(self.routes)
        self.problems += [warning for route in self.routes for warning in route.warnings]

    def _list(self, item: model.Item, scope: Scope) -> None:
        for conf in (item.source, *item.destinations, *item.source.extra_table_data_source):
            with suppress(EtlError):  # which is reported where the table is used
                self._listed.add(scope.name_of(conf).name.lower())

    def _add_item(self, group: str, item: model.Item, expand: Expand) -> None:
        name, rows = f"{self.pass_.name}.{group}", DynamicRows({"": {}})
        if conf := item.etl_item_src_conf:
            if conf not in self._expansions:
                read = partial(dynamic_rows, self.scope.with_row({}), conf)
                self._expansions[conf] = expand(name, read)
            rows = self._expansions[conf]
        for key, row in rows.items():
            scope = self.scope.with_row(row)
            self._list(item, scope)
            with model.collecting(self.problems):
                self._add_unit(group, item, key, scope)

    def _add_unit(self, group: str, item: model.Item, key: str, scope: Scope) -> None:
        parent, parent_route, ancestors = None, None, []
        if isinstance(item, model.ChildItem) and item.parent:
            parent = self._units.get((item.parent, key))
            if not parent or len(parent.routes) < len(item.parent.destinations):
                return  # what is wrong with the parent is reported, or it is not run
            route, written = parent.routes[item.parent_destination()], None
            if isinstance(route, TableRoute) and route.key.fields:
                written = WrittenTable(route.table, route.key, partial(self._targets, route))
                parent_route = route
            nearest = Ancestor(item.parent.source, parent.extraction.table, route.conf, written)
            ancestors = [nearest, *parent.extraction.ancestors]
        extraction = Extraction(scope, item.source, item.manual_map_primary_key_on_field, ancestors)
        unit = Unit(self._unit_name(group, key, extraction), group, extraction, parent=parent)
        self.units.append(unit)
        self._units[item, key] = unit
        for number, destination in enumerate(item.destinations):
            with model.collecting(self.problems):
                self._add_route(unit, item, destination, f"{unit.name}.{number}", parent_route)
        sources = [item.source, *(each.conf for each in ancestors)]
        if self._period and not self._period.is_selected_by(sources):
            dates = [name for each in item.destinations for name in each.observation_date_fields]
            if condition := self._period.condition(extraction.joins, dates):
                extraction.joins.conditions.append(condition)
            unit.ignores_period = not condition

    def _unit_name(self, group: str, key: str, extraction: Extraction) -> str:
        return f"{digest(f'{self.pass_.name}.{group}', key, extraction.table.name):x}"

    def _add_route(
        self,
        unit: Unit,
        item: model.Item,
        conf: model.Destination,
        name: str,
        parent: TableRoute | None,
    ) -> None:
        if self.operation.output_of(item, conf) != "db":
            unit.routes.append(FileRoute(unit.extraction, conf, self.operation, name, item))
            return
        route = TableRoute(unit.extraction, conf, self.operation, name, item, parent=parent)
        if not item.etl_item_src_conf:
            route.numbers.append(route.number_as(f"{self.pass_.name}.parents"))
        unit.routes.append(route)
        self.routes += [route, *plan_on_demand(route)]
        if route.to_create:
            self.scope.tables_to_create.setdefault(route.name, route.to_create)

    def _relate(self, route: TableRoute) -> None:
        for declared in relations.relations_of(route):
            for relation, is_remapped in relations.resolved_as(route, declared):
                if is_remapped:
                    self._remap(route, relation)
                route.relations.append(relation)
        route.relations.sort(key=lambda each: each.provider is not None)
        for number, relation in enumerate(route.relations):
            relation.number = number

    def _remap(self, route: TableRoute, relation: Relation) -> None:
        """Say which source table the values point into, and which route supplies its rows."""
        if route.parent and relation.columns == route.link:
            relation.source_parent = route.parent.extraction.table, route.parent.extraction.key
            relation.provider = route.parent
            return
        relation.source_parent = relations.source_reference(route, relation)
        is_listed = relation.parent.name.name.lower() in self._listed
        is_on_demand = any((each.column,) == relation.columns for each in route.on_demand)
        # Copying a shared key unchanged would attach the row to a stranger.
        can_find = relation.parent.unique_keys or relation.parent.field(UUID)
        is_shared = relation.columns == route.table.primary_key and can_find
        if is_listed or is_on_demand or (is_shared and relation.source_parent):
            related = map(TableName.parse, self.scope.job.config.related_etl_src_tables)
            is_related = any(same_table(name, relation.parent.name) for name in related)
            relation.provider = self._provider(relation, may_copy=is_on_demand or is_related)

    def _writing(self, name: TableName) -> list[TableRoute]:
        """Return the routes that load a source table's rows into this table."""
        return [r for r in self.routes if same_table(r.name, name) and not r.is_on_demand]

    def _provider(self, relation: Relation, may_copy: bool) -> TableRoute:
        parent = relation.parent.name
        of_item = self._of_running_item(relation) or self._of_idle_item(relation)
        if (provider := of_item or self._implied(relation, may_copy)) is None:
            cause = f"The parent table '{parent}' is listed, but the source has nothing like it."
            raise relation.node.error("parents", cause, "Add an item that loads it.")
        is_mapped = of_item and provider.needs_key_map and provider.generates_key
        if not provider.identifying_keys and not is_mapped:
            cause = f"The parent table '{parent}' has no unique key to find its rows by."
            raise provider.conf.error("uniqueKeys", cause, "Declare one, such as its uuid.")
        if provider not in self.routes:
            self.routes += [provider, *plan_on_demand(provider)]
        return provider

    def _of_running_item(self, relation: Relation) -> TableRoute | None:
        """Return the route from the table that the values point into or, without one, any."""
        routes = self._writing(relation.parent.name)
        if relation.source_parent:
            table = relation.source_parent[0].name
            return next((r for r in routes if same_table(r.extraction.table.name, table)), None)
        if routes and len(routes[0].extraction.key.fields) == len(relation.columns):
            relation.source_parent = routes[0].extraction.table, routes[0].extraction.key
            return routes[0]
        return None

    def _of_idle_item(self, relation: Relation) -> TableRoute | None:
        """Return the route of an item that is not run, which still supplies others' parents."""
        for item, scope in self._idle_items:
            if item.etl_item_src_conf or isinstance(item, model.ChildItem):
                continue
            source = relation.source_parent
            if not (source and same_table(scope.name_of(item.source), source[0].name)):
                continue
            for number, conf in enumerate(item.destinations):
                if same_table(scope.name_of(conf), relation.parent.name):
                    route = self._parent_route(item, conf)
                    for group in (g for g, each in scope.job.groups.items() if each is item):
                        unit = self._unit_name(group, "", route.extraction)
                        route.numbers.insert(0, route.number_as(f"{unit}.{number}"))
                    return route
        return None

    def _implied(self, relation: Relation, may_copy: bool) -> TableRoute | None:
        """Return a route that maps by name, as no item reads the source's parent table."""
        if relation.source_parent is None:
            return None
        at, names = relation.node.at, (relation.source_parent[0].name, relation.parent.name)
        source = model.Source(at=at, table_name=names[0].name, schema=names[0].schema)
        conf = model.Destination(at=at, table_name=names[1].name, schema=names[1].schema)
        item = model.Item(at=at, src_conf=source)
        if others := self._writing(names[1]):
            like = others[0].conf
            conf = replace(conf, unique_keys=like.unique_keys, parents=like.parents)
            with suppress(ConfigError):
                return self._parent_route(item, conf)
        if may_copy:
            return self._parent_route(item, replace(conf, unmapped_field_behavior="IGNORE"))
        return self._parent_route(item, conf, only_finds=True)

    def _parent_route(
        self, item: model.Item, conf: model.Destination, only_finds: bool = False
    ) -> TableRoute:
        key = item.manual_map_primary_key_on_field
        extraction = Extraction(self.scope.with_row({}), item.source, key)
        name = f"{self.pass_.name}.parents"
        return TableRoute(extraction, conf, self.operation, name, item, only_finds=only_finds)

    @property
    def changing_source(self) -> list[Unit]:
        """Return the units whose source rows are deleted, moved or tracked, in loading order."""
        units = (unit for group in self.schedule().values() for unit in group if unit.table_routes)
        deletes = self.operation.deletes_source
        return [
            unit for unit in units if unit.extraction.is_tracked or (deletes and not unit.parent)
        ]

    def schedule(self) -> Mapping[str, list[Unit]]:
        """Return the units by group. Groups keep their order, and take on later items they need."""
        deletes = self.operation.action_type == "DELETE"
        comes_first = relations.is_referred_to if deletes else relations.needs_first
        source, destination = self.scope.source, self.scope.destination
        is_in_place = destination is not None and source.identity == destination.identity
        seen: set[Unit] = set()
        groups: dict[str, list[Unit]] = {group: [] for group in self.pass_.items}

        def visit(unit: Unit, group: str) -> None:
            seen.add(unit)
            for other in self.units:
                is_fixed = is_in_place or other.extraction.scope.reads_destination
                may_move = deletes or not is_fixed or other is unit.parent
                if other not in seen and may_move and comes_first(unit, other):
                    visit(other, group)
            groups[group].append(unit)

        for unit in self.units:
            if unit not in seen:
                visit(unit, unit.group)
        return groups
