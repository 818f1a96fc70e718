"""Plans the transformers that look for a row in the destination, and make what is not there."""

from collections.abc import Iterator

import polars as pl
from msgspec.structs import replace

from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.databases.placeholders import Placeholder, fill
from airflow_redcap_etl.databases.schema import ForeignKey, TableName, TableSchema
from airflow_redcap_etl.formats.epts.config import model
from airflow_redcap_etl.formats.epts.config.expressions import parse_call
from airflow_redcap_etl.formats.epts.config.reader import read_template_item
from airflow_redcap_etl.formats.epts.plan import sql as user_sql
from airflow_redcap_etl.formats.epts.plan.keys import HIDDEN
from airflow_redcap_etl.formats.epts.plan.lookup import Lookup
from airflow_redcap_etl.formats.epts.plan.mapping import PARENT_FIELDS, Feed, OnDemandCall
from airflow_redcap_etl.formats.epts.plan.routes import UUID, OnDemand, Probe, TableRoute
from airflow_redcap_etl.formats.epts.plan.scope import at, column
from airflow_redcap_etl.formats.epts.plan.sources import DataSources
from airflow_redcap_etl.formats.epts.plan.transformers import Transformers
from airflow_redcap_etl.formats.epts.plan.values import TYPES, Value, on_rows

MAX_DEPTH = 10  # of parents that are made for parents
_TEMPLATE_PARAMETER = "template_param_"
_OPTIONS = (
    "unmapped_field_behavior",
    "mapping_resolution_strategy",
    "auto_increment_handling_type",
    "table_alias",
)
_INSTRUCTIONS = ("on_demand_check_condition", "template", "override_fields")
_NO_COLUMNS = (*PARENT_FIELDS, *_OPTIONS, *_INSTRUCTIONS)  # any other argument names a column
_KEY = "transformer"


def plan_on_demand(route: TableRoute, depth: int = 0) -> list[TableRoute]:
    """Plan a route's on-demand mappings, and return the routes that make their parents."""
    made: list[TableRoute] = []
    for number, each in enumerate(route.mapping.on_demand):
        with at(each.conf, _KEY):
            if route.operation.action_type != "CREATE":
                cause = f"{route.operation.action_type} makes no rows, and so none on demand."
                raise EtlError(cause, "Use FAST_SQL_TRANSFORMER.")
            if depth > MAX_DEPTH:
                raise EtlError("A parent's template asks for itself.", "End the circle.")
            planner = _Planner(route, each, f"{HIDDEN}demand_{number}_")
            route.on_demand.append(planner.uuid() if each.call.kind == "uuid" else planner.parent())
        if parent := route.on_demand[-1].parent:
            made += [parent, *plan_on_demand(parent, depth + 1)]
    return made


class _Planner:
    def __init__(self, route: TableRoute, asked: OnDemandCall, prefix: str) -> None:
        self.route, self.scope, self.asked, self.prefix = route, route.scope, asked, prefix
        self.node, self.named = asked.conf, asked.call.named
        self.sources = route.mapping.sources
        self.values = Transformers(self.scope, self.sources, self.node, _KEY)
        self.wanted = self._hidden("wanted", Value(asked.applies, TYPES["boolean"]))

    def _hidden(self, name: str, value: Value) -> str:
        self.route.mapping.feeds[self.prefix + name] = Feed.computed(name, value)
        return self.prefix + name

    def _table(self, written: str) -> TableSchema:
        reader = self.scope.destination
        name = TableName.parse(self.scope.text(self.node, _KEY, written))
        assert reader
        if table := reader.describe(name) or self.scope.tables_to_create.get(name):
            return table
        raise reader.missing(self.node, name)

    def uuid(self) -> OnDemand:
        table = self._table(self.named["table_name"])
        wanted = [column(table, UUID, self.node, _KEY).name]
        probe = self._probe(table, self.named["lookup_condition"], wanted)
        return OnDemand(self.asked.column, self.wanted, probe)

    def parent(self) -> OnDemand:
        route, name = self.route, self.asked.column
        table = self._table(self.asked.call.positional[0])
        condition = self.named.get("on_demand_check_condition")
        if not condition and not any(map(self.named.get, PARENT_FIELDS)):
            cause = f"This needs {PARENT_FIELDS[0]} or on_demand_check_condition."
            raise EtlError(cause, "Add one, to say how an existing parent is found.")
        if len(table.primary_key) != 1:
            raise EtlError(f"'{table.name}' has no primary key of one column to refer to.")
        if not any(key.columns == (name,) for key in route.table.foreign_keys):
            route.added_keys.append(ForeignKey((name,), table.name, table.primary_key))
        conf, sources = self._destination(table)
        label, item = f"{route.number} {self.prefix}", model.Item(at=self.node.at)
        parent = TableRoute(route.extraction, conf, route.operation, label, item, sources)
        prefix = f"{self.prefix}parent."
        route.mapping.nested[prefix] = self.asked.applies, parent.mapping
        listed = self.named.get("override_fields", "").replace(",", " ").split()
        overridden = tuple(parent.mapped(each, self.node, _KEY) for each in listed)
        probe = self._probe(table, condition, list(table.primary_key)) if condition else None
        return OnDemand(name, self.wanted, probe, parent, prefix, overridden)

    def _template_parameters(self) -> dict[str, str]:
        given = ((name.partition(_TEMPLATE_PARAMETER), text) for name, text in self.named.items())
        return {name: text or "null" for (before, _, name), text in given if not before}

    def _destination(self, table: TableSchema) -> tuple[model.Destination, DataSources]:
        """Return the dstConf for a new parent, and the data sources that it maps from."""
        node, sources = self.node, self.sources.view(self.sources.all)
        conf = model.Destination(at=node.at, placeholders=node.placeholders)
        given = self._template_parameters()
        if template := self.named.get("template"):
            item = read_template_item(self.scope.job.config, node, template, given)
            if len(item.dst_conf) > 1 or item.child_item_conf:
                raise EtlError(f"The template '{template}' makes more than the one parent row.")
            conf, sources = next(iter(item.dst_conf), conf), self._template_sources(item.source)
        elif given:
            raise EtlError("There are template parameters, but no template.", "Add template:name.")
        own = list(self._mappings())
        replaced = {mapping.dst_field.lower() for mapping in own}
        kept = (each for each in conf.mapping if each.dst_field.lower() not in replaced)
        options = {name: self.named[name] for name in _OPTIONS if name in self.named}
        if self.asked.call.kind == "parent_with_defaults":
            options["mapping_resolution_strategy"] = "MANUAL_WITH_DEFAULTS"
        options.setdefault("unmapped_field_behavior", conf.unmapped_field_behavior or "IGNORE")
        names = {"table_name": table.name.name, "schema": table.name.schema}
        return replace(conf, mapping=(*kept, *own), **names, **options), sources

    def _template_sources(self, conf: model.Source) -> DataSources:
        """Add a template's data sources. Its table gives the first row that meets its condition."""
        sources, extraction = self.sources.view(self.sources.all), self.route.extraction
        table = extraction.table
        if conf.extra_condition_for_extract and not conf.do_not_use_as_datasource:
            shared = {name: getattr(conf, name) for name in model.Joinable.__struct_fields__}
            extraction.extra_sources(sources, True).add_table(model.Joined(**shared), None, False)
            inherited = len(self.sources.all)
            sources = sources.view([*sources.all[inherited:], *sources.all[:inherited]])
            table = self.scope.source_table(conf)
        extraction.extra_sources(sources, keeps_rows=True).add_all(conf, table)
        return sources

    def _mappings(self) -> Iterator[model.Mapping]:
        """Yield the mappings that the arguments of the form ``column:value`` stand for."""
        blank = model.Mapping(at=self.node.at, placeholders=self.node.placeholders)
        for name, text in self.named.items():
            if name in _NO_COLUMNS or name.startswith(_TEMPLATE_PARAMETER):
                continue
            mapping = replace(blank, dst_field=name)
            if parse_call(text):
                yield replace(mapping, transformer=text)
                continue
            is_column = self.sources.having(text.lstrip("@")) or "." in text
            yield replace(
                mapping,
                transformer=f"SIMPLE_VALUE_TRANSFORMER(input:{text})",
                # A constant or a parameter is written for the destination.
                relationship_resolution_strategy=None if is_column else "VALIDATE_ONLY",
            )

    def _probe(self, table: TableSchema, written: str, wanted: list[str]) -> Probe:
        """Parse a condition on a destination table, in which the row's values become arguments."""
        reader = self.scope.destination
        assert reader
        db, alias = reader.db, self.named.get("table_alias") or table.name.name
        given = {name: text or "null" for name, text in self.named.items()}
        text = self.scope.sql_text(self.node, written, given | self._template_parameters())
        text = self.scope.on("dstConnInfo").sql(self.node, _KEY, text, takes_row=True)
        arguments: list[str] = []
        equal: list[str] = []

        def of_row(place: Placeholder) -> str:
            if not (found := self.sources.having(place.name)):
                self.values.operand(f"@{place.name}")  # which says that it has no value
            return f"{found[0].source.names[0]}.{found[0].field.name}"

        def argument(reference: user_sql.Reference) -> str | None:
            owner, name = reference.table, reference.name
            if owner.lower() == alias.lower() and not self.sources.named(owner):
                return None
            if not owner and (
                not self.sources.having(name) or (table.field(name) and not reference.is_right)
            ):
                return None
            value = self.values.column(owner, name) if owner else self.values.operand(name)
            arguments.append(label := self._argument(len(arguments), value, table, reference))
            equal.extend([label] * reference.is_key)
            return f"@{label}"

        text = user_sql.replace_columns(fill(text, db.sql_dialect, "@", of_row), db, argument)
        lookup = Lookup(
            db,
            f"SELECT {db.quote_all(wanted)} FROM {db.quote(table.name)} {db.quote(alias)}"
            f" WHERE {text}\nORDER BY {db.quote_all(table.primary_key or wanted)}",
            wanted,
        )
        if reader.describe(table.name):
            reader.fetch(lookup.for_row({}))
        return Probe(lookup, lookup.template.names or [self.wanted], equal)

    def _argument(
        self, number: int, value: Value, table: TableSchema, reference: user_sql.Reference
    ) -> str:
        """Add a hidden column, which is remapped if it is compared with a foreign key."""

        def compute(rows: pl.DataFrame) -> pl.Series:
            return on_rows(value.compute, rows, self.asked.applies(rows))

        label = self._hidden(str(number), value._replace(compute=compute))
        for key in table.foreign_keys:
            if [name.lower() for name in key.columns] == [reference.compared_with.lower()]:
                self.route.added_keys.append(key._replace(columns=(label,)))
        return label
