"""Adapts schemas to a database's limits. What is within them is left exactly as it is."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from airflow_redcap_etl.databases.capabilities import Limits
from airflow_redcap_etl.formats.redcap.declared import Column, Table, free_name
from airflow_redcap_etl.formats.redcap.project import EVENT, INSTANCE, INSTRUMENT, box_code
from airflow_redcap_etl.formats.redcap.schema.merge import merge_schemas, widened
from airflow_redcap_etl.formats.redcap.schema.model import (
    DATA_SOURCE,
    PLACE_COLUMNS,
    SUFFIX,
    MergedSchema,
    StoredNames,
    TablePlan,
    TaskSchema,
)
from airflow_redcap_etl.formats.redcap.schema.short_names import shorten
from airflow_redcap_etl.formats.redcap.schema.wide_tables import TableCapacity


class Storable(NamedTuple):
    schemas: list[TaskSchema]
    merged: MergedSchema
    names: StoredNames


def make_storable(
    schemas: Sequence[TaskSchema],
    limits: Limits,
    earlier: StoredNames,
    *,
    has_primary_keys: bool,
    overflowing: Collection[str] = (),
) -> Storable:
    """Return the schemas of one destination's tasks as it can store them.

    ``earlier`` is what the last load chose. A table that can be created stays whole unless it is
    among the ``overflowing``, which have a row that is too wide.
    """
    merged = merge_schemas(schemas)
    every_column = (name for table in merged.tables for name in table.names)
    known = {long: short for table in earlier.columns.values() for long, short in table.items()}
    ids = {schema.record_id for schema in schemas}
    # The record id's column must have one name in all tables.
    ids_shortened = shorten(every_column, limits.name_bytes, _only(known, ids))
    ids_shortened = _only(ids_shortened, ids)
    labels = {
        (plan.name, part.column.name)
        for schema in schemas
        for plan in schema.plans
        for part in plan.columns
        if part.is_label
    }
    names, columns = StoredNames(), {}
    for table in merged.tables:
        wanted = earlier.columns.get(table.name, {}) | ids_shortened
        short = shorten(table.names, limits.name_bytes, wanted)
        for name in set(limits.reserved_columns).intersection(table.names):
            short[name] = free_name(name, "_field", {*table.names, name})
        stored = [replace(each, name=short.get(each.name, each.name)) for each in table.columns]
        keys = {short.get(name, name) for name in _key_names(table, ids)}
        capacity = TableCapacity(limits, has_primary_keys, keys)
        parts = earlier.parts.get(table.name, {})
        must_divide = table.name in overflowing or table.name in earlier.parts
        if must_divide or not capacity.can_create(stored):
            stored = [capacity.narrowed(column) for column in stored]
            if must_divide or not capacity.can_create(stored):
                own = {short.get(name, name) for owner, name in labels if owner == table.name}
                names.parts[table.name] = capacity.divide(stored, own, parts)
        if short:
            names.columns[table.name] = short
        columns[table.name] = dict(zip(table.names, stored, strict=True))

    suffix = schemas[0].label_view_suffix
    part_names = _part_names(merged, names.parts, schemas)
    tables = [name for found in part_names.values() for name in found.values()]
    viewed = {view.table for view in merged.views}
    views = [name + suffix for table in viewed for name in part_names[table].values()]
    first = schemas[0]
    others = [each.table.name for each in (first.project_info, first.metadata, first.lookup)]
    relations = [*tables, *sorted(views), *others, *schemas[0].log_tables]
    names.relations.update(
        _only(shorten(relations, limits.name_bytes, earlier.relations), {*tables, *views})
    )
    schemas = [widened(schema, merged) for schema in schemas]
    is_retyped = any(tuple(columns[t.name].values()) != t.columns for t in merged.tables)
    if not is_retyped and names == StoredNames():
        return Storable(schemas, merged, names)

    rewriter = _Rewriter(names, columns, part_names)
    schemas = [rewriter.schema(each, ids_shortened.get(each.record_id, "")) for each in schemas]
    merged = merge_schemas(schemas)
    view_names = {rewriter.relation(name): rewriter.relation(name + suffix) for name in tables}
    renamed = tuple(replace(view, name=view_names[view.table]) for view in merged.views)
    return Storable(schemas, replace(merged, views=renamed), names)


def _only(mapping: Mapping[str, str], keys: Collection[str]) -> dict[str, str]:
    return {key: value for key, value in mapping.items() if key in keys}


def _key_names(table: Table, record_ids: Collection[str]) -> set[str]:
    links = [table.link] if table.parent else []
    links += table.names[: table.natural_key]
    return {table.key, *links, DATA_SOURCE, *record_ids, EVENT, INSTRUMENT, INSTANCE, SUFFIX}


def _part_names(
    merged: MergedSchema, parts: Mapping[str, Mapping[str, int]], schemas: Sequence[TaskSchema]
) -> dict[str, dict[int, str]]:
    """Return the names of each table's parts by their numbers. The first has the table's own."""
    taken = {plan.name.lower() for schema in schemas for plan in schema.plans}
    found = {table.name: {1: table.name} for table in merged.tables}
    for table, numbers in parts.items():
        for number in sorted(set(numbers.values()) - {1}):
            found[table][number] = free_name(f"{table}_part{number}", "_", taken)
    return found


class _Rewriter(NamedTuple):
    """Applies the choices to a task's schema. Its mappings go by the names in the rules."""

    names: StoredNames
    columns: Mapping[str, Mapping[str, Column]]
    part_names: Mapping[str, Mapping[int, str]]

    def relation(self, name: str) -> str:
        return self.names.relations.get(name, name)

    def schema(self, schema: TaskSchema, short_id: str) -> TaskSchema:
        metadata = [
            [row[0], *self._place(row[1], row[2]), *row[3:]] for row in schema.metadata.rows
        ]
        return replace(
            schema,
            plans=tuple(part for plan in schema.plans for part in self._plans(plan)),
            short_id=short_id,
            project_rows={name: self._rows(name, r) for name, r in schema.project_rows.items()},
            metadata=replace(schema.metadata, rows=metadata),
            lookup=replace(schema.lookup, rows=[self._choice(*row) for row in schema.lookup.rows]),
        )

    def _plans(self, plan: TablePlan) -> Iterator[TablePlan]:
        columns, parts = self.columns[plan.name], self.names.parts.get(plan.name, {})
        stored = [replace(part, column=columns[part.column.name]) for part in plan.columns]
        for number, name in self.part_names[plan.name].items():
            yield replace(
                plan,
                name=self.relation(name),
                parent=plan.parent and self.relation(plan.parent),
                key=plan.key and columns[plan.key].name,
                link=plan.link and columns[plan.link].name,
                columns=tuple(c for c in stored if parts.get(c.column.name, number) == number),
                continues=self.relation(plan.name) if number > 1 else None,
            )

    def _rows(self, table: str, rows: list[list[Any]]) -> list[list[Any]]:
        """Correct the rows of a codebook table, whose last columns say where a value is stored."""
        if tuple(self.columns[table])[-2:] != PLACE_COLUMNS:
            return rows
        return [[*row[:-2], *self._place(*row[-2:])] if row[-2] else row for row in rows]

    def _place(self, table: str, column: str) -> tuple[str, str]:
        """Return the table and the name under which a column is stored."""
        name = self.names.columns.get(table, {}).get(column, column)
        number = self.names.parts.get(table, {}).get(name, 1)
        return self.relation(self.part_names[table][number]), name

    def _choice(self, table: str, name: str, code: str, label: str) -> list[Any]:
        if name in self.columns[table]:
            return [*self._place(table, name), code, label]
        holder, _ = self._place(table, f"{name}___{box_code(code)}")  # the name is a checkbox's
        return [holder, name, code, label]
