"""Decides which value goes to which column of a destination."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import polars as pl

from airflow_redcap_etl.core.errors import Problem, raise_on_errors, suggestion
from airflow_redcap_etl.databases.schema import Field, TableName, TableSchema
from airflow_redcap_etl.formats.epts.classes import find_class
from airflow_redcap_etl.formats.epts.config import model
from airflow_redcap_etl.formats.epts.config.expressions import ON_DEMAND, Call, parse_call
from airflow_redcap_etl.formats.epts.plan import keys
from airflow_redcap_etl.formats.epts.plan.conditions import Condition
from airflow_redcap_etl.formats.epts.plan.extraction import Extraction
from airflow_redcap_etl.formats.epts.plan.row_queries import RowQuery
from airflow_redcap_etl.formats.epts.plan.scope import at, column
from airflow_redcap_etl.formats.epts.plan.sources import Column, DataSource, DataSources
from airflow_redcap_etl.formats.epts.plan.transformers import Transformers
from airflow_redcap_etl.formats.epts.plan.validators import row_validators
from airflow_redcap_etl.formats.epts.plan.values import (
    NULL,
    TYPES,
    Compute,
    Value,
    chosen,
    constant,
    overlaid,
    series_of,
    with_location,
    with_value,
)

_IDENTITY = (keys.ID, keys.OCCURRENCE, keys.JOINED, keys.IS_PARTIAL, keys.DIGEST)
CARRIED = (*_IDENTITY, keys.REASON, keys.FIELD, keys.VALUE)
# The second is a typo in epts-etl's README, which users copy.
PARENT_FIELDS = ("parent_field_in_datasource_object", "parent_field_oin_datasource_object")


class Feed(NamedTuple):
    """Says where one destination column's values come from."""

    field: Field  # what the values are like
    value: Value
    column: Column | None = None  # if they are taken as they are
    origin: Column | None = None  # the column that they come from, be it with a default
    resolution: model.Resolution | None = None  # if a mapping says what to do with a reference

    @classmethod
    def of(cls, column: Column) -> "Feed":
        return cls(column.field, Value.of(column), column, column)

    @classmethod
    def computed(cls, name: str, value: Value) -> "Feed":
        return cls(Field(name, value.type), value)

    @property
    def resolved_value(self) -> Value:
        """Return the value, marked as the destination's own key if its mapping says so."""
        is_kept = self.resolution in ("SKIP", "VALIDATE_ONLY")
        return self.value._replace(is_resolved=True) if is_kept else self.value

    @property
    def is_computed(self) -> bool:
        return self.column is None or self.column.source.is_computed


class OnDemandCall(NamedTuple):
    """A mapping whose value is only known as its rows are written."""

    column: str
    conf: model.Mapping
    call: Call
    applies: Compute


class Mapping:
    def __init__(
        self,
        extraction: Extraction,
        conf: model.Destination,
        operation: model.Operation,
        item: model.Item,
        sources: DataSources,
    ) -> None:
        self.extraction, self.conf = extraction, conf
        self.scope, self.sources = extraction.scope, sources
        self.name = self.scope.name_of(conf)
        self.feeds: dict[str, Feed] = {}
        self.on_demand: list[OnDemandCall] = []
        # The mappings of the parents that are made on demand, by the prefix of their columns.
        self.nested: dict[str, tuple[Compute, Mapping]] = {}
        self._whole_numbers: set[str] = set()
        self._preferred = [
            self._source(conf, "prefferredDataSource", n) for n in conf.prefferred_data_source
        ]
        if not self._preferred:
            named = sources.named(self.name.name)
            joined = extraction.inherited_sources
            self._preferred = [named] if named and named not in joined else []
            self._preferred.append(sources.all[0])
        classes = self.scope.job.settings.classes
        self._customs = [
            find_class(node, key, name, classes)
            for node, key, name in (
                (conf, "transformer", conf.transformer),
                (operation, "processorFullClassName", operation.processor_full_class_name),
            )
            if name
        ]
        self._as_rows = self.sources.as_rows() if self._customs else None
        self._conditions = [
            Condition(self.scope, sources, node, "srcObjectCondition")
            for node in (item, conf)
            if getattr(node, "src_object_condition", "")
        ]
        of_mappings = (each for mapping in conf.mappings for each in mapping.validators)
        validators = (*item.validators, *item.source.validators, *conf.validators, *of_mappings)
        self._validators = row_validators(self.scope, sources, validators)

    def _source(self, node: model.Node, key: str, written: str) -> DataSource:
        if source := self.sources.named(name := self.scope.text(node, key, written)):
            return source
        known = [each.names[0] for each in self.sources.all]
        raise node.error(key, f"There is no data source '{name}'.", f"Use: {', '.join(known)}.")

    def _find(self, name: str, node: model.Node, key: str) -> Column | None:
        preferred = (found for source in self._preferred if (found := source.column(name)))
        if found := next(preferred, None):
            return found
        having, inherited = self.sources.having(name), self.extraction.inherited_sources
        others = [each for each in having if each.source not in inherited] or having[:1]
        if len(others) > 1:
            owners = " and ".join(each.source.names[0] for each in others)
            fix = "Map it, or name one of them in prefferredDataSource."
            raise node.error(key, f"Column '{name}' could come from {owners}.", fix)
        return others[0] if others else self._prefixed().get(name.lower())

    def _prefixed(self) -> dict[str, Column]:
        columns = (each for source in self.sources.searched for each in source.columns)
        return {f"{c.source.names[0]}_{c.field.name}".lower(): c for c in columns}

    def _column(self, conf: model.Mapping, name: str) -> Column | None:
        """Return the column that a mapping names, or None if its data source is ruled out."""
        owner, _, wanted = self.scope.text(conf, "srcField", conf.src_field or name).rpartition(".")
        if (owner := owner or conf.data_source_name).lower() in self.sources.absent:
            return None
        if owner:
            found = self._source(conf, "dataSourceName", owner).column(wanted)
        else:
            found = self._find(wanted, conf, "srcField")
        if found is None:
            cause = f"{f'{owner!r} has no' if owner else 'No data source has a'} column '{wanted}'."
            raise conf.error("srcField", cause, suggestion(wanted, self.sources.field_names))
        return found

    def _written(self, conf: model.Mapping, name: str, applies: Compute) -> Feed:
        if conf.map_to_null_value:
            return Feed.computed(name, NULL)
        first = self._preferred[0] if "(" in conf.transformer else None
        transformers = Transformers(self.scope, self.sources, conf, "srcValue", first)
        with at(conf, "transformer"):
            call = parse_call(conf.transformer or conf.src_value or conf.src_field)
            if call and call.kind in ON_DEMAND:
                self.on_demand.append(OnDemandCall(name, conf, call, applies))
                given = next(filter(None, map(call.named.get, PARENT_FIELDS)), "")
                type_ = TYPES["string" if call.kind == "uuid" else "long"]
                return Feed(Field(name, type_), transformers.operand(given))
            written = conf.src_field if parse_call(conf.src_field) else conf.src_value
        if written is not None or (conf.transformer and not conf.src_field):
            return Feed.computed(name, transformers.value(conf, written, f"@{name}"))
        if conf.default_value is not None and not (conf.src_field or self.sources.having(name)):
            found = None
        else:
            found = self._column(conf, name)
        if found and conf.transformer:
            transformers = Transformers(self.scope, self.sources, conf, "srcField", found.source)
            return Feed.computed(name, transformers.value(conf, f"@{found.field.name}"))
        changes = (conf.default_value, conf.override_trigger_value, conf.null_value_behavior)
        if found and not conf.data_type and changes == (None, None, None):
            return Feed.of(found)
        transformers = Transformers(self.scope, self.sources, conf, "srcField")
        value = transformers.finished(conf, Value.of(found) if found else NULL)
        return Feed.computed(name, value)._replace(origin=None if conf.data_type else found)

    def _mapped(self, confs: list[model.Mapping], field: Field) -> Feed:
        """Return what these mappings of one column give it. Without conditions the last counts."""
        if not any(conf.apply_condition for conf in confs):
            confs = confs[-1:]
        branches: list[tuple[Compute, Feed]] = []
        for conf in confs:
            applies = Condition(self.scope, self.sources, conf, "applyCondition")
            if not applies.is_never:
                feed = self._written(conf, field.name, applies)
                branches.append((applies, feed._replace(resolution=conf.resolution)))
        if not confs[0].apply_condition:
            return branches[0][1]
        values = [(applies, feed.resolved_value) for applies, feed in branches]
        value = chosen(values, self._default(field) or self._schema_default(field))
        value = value._replace(compute=with_location(value.compute, confs[-1], "applyCondition"))
        origins = {feed.origin for _, feed in branches}
        resolutions = {feed.resolution for _, feed in branches}
        return Feed.computed(field.name, value)._replace(
            origin=origins.pop() if len(origins) == 1 else None,
            resolution=resolutions.pop() if len(resolutions) == 1 else None,
        )

    def _default(self, field: Field) -> Value | None:
        """Return the column's entry in defaultFieldValues, if this destination asks for those."""
        conf, given = self.conf, self.scope.job.config.default_field_values
        text = {name.lower(): text for name, text in given.items()}.get(field.name.lower())
        is_asked_for = conf.unmapped_field_behavior == "USE_DEFAULT"
        is_asked_for |= conf.mapping_resolution_strategy == "MANUAL_WITH_DEFAULTS"
        return (
            constant(text)._replace(is_resolved=True) if is_asked_for and text is not None else None
        )

    def _schema_default(self, field: Field) -> Value:
        """Return what the column would take by itself, for a page in which only some rows do."""
        reader = self.scope.destination
        if not reader or field.is_auto or field.default is None:
            return NULL
        sql = re.sub(r"(?i)\s+on\s+update\s+current_timestamp.*", "", field.default)
        query = RowQuery(self.scope.on("dstConnInfo"), self.sources, f"SELECT {sql} AS v")
        return Value(query.first_values, field.type, is_resolved=True)

    def _explicit(self) -> dict[str, list[model.Mapping]]:
        """Return the mappings by their column, in the spelling that it first has."""
        found: dict[str, list[model.Mapping]] = {}
        for conf in self.conf.mappings:
            found.setdefault(self.scope.text(conf, "dstField", conf.dst_field), []).append(conf)
        return found

    def maps(self, name: str) -> bool:
        return name.lower() in map(str.lower, self._explicit())

    def onto(
        self,
        table: TableSchema,
        needed: Sequence[Field],
        optional: Collection[str],
        given: dict[str, Feed],
    ) -> None:
        """Map these columns of an existing table. A ``given`` feed is used unless one is mapped."""
        self.feeds, self.on_demand = {}, []
        problems: list[Problem] = []
        hidden = {name.lower() for name in self.conf.ignorable_fields}
        explicit: dict[str, list[model.Mapping]] = {}
        for name, confs in self._explicit().items():
            with model.collecting(problems):
                if name.lower() not in hidden:
                    own = column(table, name, confs[0], "dstField").name
                    explicit.setdefault(own, []).extend(confs)
        is_automatic = self.conf.mapping_resolution_strategy in ("MANUAL_THEN_AUTO", "AUTO_ONLY")
        for field in needed:
            with model.collecting(problems):
                if field.name in explicit:
                    self.feeds[field.name] = self._mapped(explicit[field.name], field)
                elif field.name in given:
                    self.feeds[field.name] = given[field.name]
                elif is_automatic and (found := self._find(field.name, self.conf, "mapping")):
                    self.feeds[field.name] = Feed.of(found)
                elif field.name not in optional and (value := self._unmapped_value(table, field)):
                    self.feeds[field.name] = Feed.computed(field.name, value)
        raise_on_errors(problems)
        self._whole_numbers = {field.name for field in needed if field.type.kind == "integer"}

    def _unmapped_value(self, table: TableSchema, field: Field) -> Value | None:
        """Return the value for a column that nothing maps, or None to leave it to the database."""
        conf = self.conf
        if default := self._default(field):
            return default
        if self._customs or (conf.ignore_unmapped_fields and field.nullable):
            return NULL
        is_manual = conf.mapping_resolution_strategy in ("MANUAL_ONLY", "MANUAL_WITH_DEFAULTS")
        behavior = conf.unmapped_field_behavior or ("IGNORE" if is_manual else "ABORT_PROCESS")
        if behavior != "ABORT_PROCESS":
            return None
        cause = f"No data source has a value for column '{field.name}' of '{table.name}'."
        fix = "Map it, or list it in ignorableFields so that it takes its default."
        raise conf.error("mapping", cause, fix)

    def generate(self, name: TableName) -> TableSchema:
        """Map the columns of a file or a table that is yet to be made, and return its schema."""
        self.feeds = {
            label: self._mapped(confs, Field(label, TYPES["string"]))
            for label, confs in self._explicit().items()
        }
        if not self.feeds or self.conf.include_all_fields_from_data_source:
            taken = {name.lower() for name in self.feeds}
            inherited = self.extraction.inherited_sources
            own = [source for source in self.sources.all if source not in inherited]
            for source in own:
                prefix = f"{source.names[0]}_" if len(own) > 1 else ""
                for each in source.columns:
                    if (label := prefix + each.field.name).lower() not in taken:
                        self.feeds[label] = Feed.of(each)
        hidden = {name.lower() for name in self.conf.ignorable_fields}
        self.feeds = {n: feed for n, feed in self.feeds.items() if n.lower() not in hidden}
        main = self.extraction
        moved = {
            feed.column.field.name: label
            for label, feed in reversed(self.feeds.items())
            if feed.column and feed.column.source is main.main
        }
        primary, *unique = (
            tuple(moved[part] for part in key) if set(key) <= set(moved) else ()
            for key in (main.table.primary_key, *main.table.unique_keys)
        )
        fields = tuple(
            replace(feed.field, name=label, nullable=True, is_auto=False, is_computed=False)
            for label, feed in self.feeds.items()
        )
        unique_keys = tuple(filter(None, unique))
        return TableSchema(name, fields, primary, unique_keys, dialect=main.table.dialect)

    def apply(self, rows: pl.DataFrame) -> pl.DataFrame:
        for applies in self._conditions:
            rows = keys.skipped(rows, ~applies(rows))
        for validator in self._validators:
            rows = validator.apply(rows)
        columns = []
        for name, feed in self.feeds.items():
            if feed.column:
                values = feed.value.compute(rows)
            else:
                rows = with_value(self.scope, rows, f"mapped.{name}", feed.value.compute)
                values = rows[f"mapped.{name}"]
            if feed.is_computed and values.dtype.is_float() and name in self._whole_numbers:
                whole = values.cast(pl.Int64, strict=False)  # one too large is rejected later
                values = overlaid(whole, values, whole.is_null())
            columns.append(values.alias(name))
        mapped = rows.select(name for name in CARRIED if name in rows.columns).hstack(columns)
        if self._customs:
            mapped = self._customised(rows, mapped)
        for prefix, (is_wanted, nested) in self.nested.items():
            is_unwanted = ~is_wanted(rows) | mapped[keys.REASON].is_not_null()
            parents = nested.apply(keys.skipped(rows, is_unwanted))
            mapped = mapped.hstack(parents.select(pl.all().name.prefix(prefix)))
        return mapped

    def _customised(self, rows: pl.DataFrame, mapped: pl.DataFrame) -> pl.DataFrame:
        assert self._as_rows
        names = [name for name in self.feeds if not name.startswith(keys.HIDDEN)]
        made: list[dict[str, Any] | None] = list(mapped.select(names).to_dicts())
        for function in self._customs:
            pairs = zip(self._as_rows(rows), made, strict=True)
            made = [row and function(source, row) for source, row in pairs]
        mapped = mapped.with_columns(
            series_of((row or {}).get(name) for row in made).alias(name) for name in names
        )
        is_left_out = pl.Series([row is None for row in made], dtype=pl.Boolean)
        return keys.rejected(mapped, is_left_out, reason=pl.lit("left out by a custom class"))
