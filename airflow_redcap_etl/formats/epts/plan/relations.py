"""Finds a table's references: its foreign keys, as the config adjusts and extends them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from airflow_redcap_etl.databases.schema import ForeignKey, TableName, TableSchema
from airflow_redcap_etl.formats.epts.config import model
from airflow_redcap_etl.formats.epts.plan.keys import HIDDEN, Key
from airflow_redcap_etl.formats.epts.plan.mapping import Feed
from airflow_redcap_etl.formats.epts.plan.routes import Relation, TableRoute, Unit
from airflow_redcap_etl.formats.epts.plan.scope import column
from airflow_redcap_etl.formats.epts.plan.values import NULL, TYPES, Value, with_location


def same_table(one: TableName, other: TableName) -> bool:
    is_elsewhere = one.schema and other.schema and one.schema != other.schema
    return one.name.lower() == other.name.lower() and not is_elsewhere


def relations_of(route: TableRoute) -> list[Relation]:
    real = [_relation(route, key, route.conf) for key in _foreign_keys(route)]
    declared: list[Relation] = []
    for conf in route.conf.parents:
        name = route.scope.name_of(conf)
        if not conf.ref_mapping:
            real = [
                _adjusted(route, each, conf, ()) if same_table(each.parent.name, name) else each
                for each in real
            ]
        for mappings in _references(conf):
            columns = tuple(
                column(route.table, m.child_field_name, m, "childFieldName").name for m in mappings
            )
            replaces = [
                each
                for each in real
                if set(each.columns) == set(columns) and same_table(each.parent.name, name)
            ]
            real = [each for each in real if each not in replaces]
            parent = replaces[0].parent.name if replaces else name
            key = ForeignKey(columns, parent, tuple(m.parent_field_name for m in mappings))
            declared.append(_adjusted(route, _relation(route, key, conf), conf, mappings))
    return [each for each in (*real, *declared) if set(each.columns) <= set(route.mapping.feeds)]


def resolved_as(route: TableRoute, relation: Relation) -> Iterator[tuple[Relation, bool]]:
    """Yield the relation for the rows that are remapped, and for those that are only checked.

    A value that is already the destination's key, such as a default, is never remapped.
    """
    config, name = route.scope.job.config, relation.columns[0]
    feed = route.mapping.feeds[name]
    usual = "SKIP" if route.conf.skip_relationship_resolution else config.resolution
    is_link = relation.columns == route.link
    resolution = feed.resolution or ("RESOLVE" if is_link else usual)
    may_be_null = relation.is_nullable and not is_link and not name.startswith(HIDDEN)
    sets_null = may_be_null and config.default_inconsistency_behavior == "SET_TO_NULL"
    if any(each.column == name for each in route.on_demand):
        if feed.value is NULL:
            return
        relation.fallback, resolution = {name: None}, "RESOLVE"  # which asks for a new parent
    elif sets_null and relation.fallback is None:
        relation.fallback = dict.fromkeys(relation.columns)
    if resolution == "SKIP":
        return
    is_resolved = resolution == "VALIDATE_ONLY" or feed.value.is_resolved
    if isinstance(is_resolved, bool):
        yield relation, not is_resolved
        return
    flag = f"{HIDDEN}final_{name}"
    truths = Value(with_location(is_resolved, route.conf, "mapping"), TYPES["boolean"])
    route.mapping.feeds[flag] = Feed.computed(flag, truths)
    for text in ("0", "1"):
        yield replace(relation, condition=(*relation.condition, (flag, text))), text == "0"


def _foreign_keys(route: TableRoute) -> Iterator[ForeignKey]:
    table, shared = route.table, route.conf.share_pk_with
    yield from (key for key in table.foreign_keys if all(map(table.field, key.columns)))
    yield from route.added_keys
    if shared and not any(key.columns == table.primary_key for key in table.foreign_keys):
        yield ForeignKey(table.primary_key, table.name._replace(name=shared), ("",))


def _references(conf: model.Parent) -> list[Sequence[model.RefMapping]]:
    """Group a parent's mappings by foreign key. They make one, unless all name the same column."""
    if len({each.parent_field_name for each in conf.ref_mapping}) > 1:
        return [conf.ref_mapping]
    return [[each] for each in conf.ref_mapping]


def _relation(route: TableRoute, key: ForeignKey, node: model.Node) -> Relation:
    reader = route.scope.destination
    assert reader
    parent = route.table if key.parent == route.name else reader.describe(key.parent)
    parent = parent or route.scope.tables_to_create.get(key.parent)
    if parent is None:
        raise reader.missing(node, key.parent)
    names = key.parent_columns if all(key.parent_columns) else parent.primary_key
    if len(names) != len(key.columns):
        cause = f"This does not say which columns of '{parent.name}' are referred to."
        raise node.error("refMapping", cause, "Give each a parentFieldName.")
    return Relation(
        columns=key.columns,
        parent=parent,
        key=Key(tuple(column(parent, name, node, "refMapping") for name in names)),
        node=node,
        is_nullable=all(field.nullable for field in Key.of(route.table, key.columns).fields),
    )


def _adjusted(
    route: TableRoute, relation: Relation, conf: model.Parent, mappings: Sequence[model.RefMapping]
) -> Relation:
    if not set(relation.columns) <= set(route.mapping.feeds):
        return relation
    fallback: dict[str, str | None] = {}
    for number, field in enumerate(Key.of(route.table, relation.columns).fields):
        for level in (*mappings[number : number + 1], conf):
            if (default := level.default_value_due_inconsistency) is not None:
                key = "defaultValueDueInconsistency"
                fallback.setdefault(field.name, route.scope.text(level, key, default))
            elif level.set_null_due_inconsistency and field.nullable:
                fallback.setdefault(field.name, None)
    return replace(
        relation,
        node=conf,
        condition=route.test_of(conf.conditional_fields),
        fallback=fallback if len(fallback) == len(relation.columns) else None,
    )


def source_reference(route: TableRoute, relation: Relation) -> tuple[TableSchema, Key] | None:
    """Return the source table that the values point into, by its foreign key or else by name."""
    reader, feeds = route.scope.source, [route.mapping.feeds[name] for name in relation.columns]
    choices: list[tuple[TableName, Sequence[str]]] = [
        (route.extraction.table.name._replace(name=relation.parent.name.name), ())
    ]
    if taken := [feed.origin for feed in feeds if feed.origin]:
        names = tuple(each.field.name for each in taken)
        table_names = taken[0].source.names[2:]  # a query has none
        owner = reader.describe(TableName.parse(table_names[0])) if table_names else None
        keys = [key for key in (owner.foreign_keys if owner else ()) if key.columns == names]
        keys.sort(key=lambda key: not same_table(key.parent, choices[0][0]))
        # A declared parent is named on purpose, whatever else the column refers to.
        at = 1 if isinstance(relation.node, model.Parent) and relation.node.ref_mapping else 0
        choices[at:at] = [(key.parent, key.parent_columns) for key in keys]
    for name, columns in choices:
        if table := reader.describe(name):
            for tried in (columns, relation.key.names, table.primary_key):
                if len((key := Key.of(table, tried)).fields) == len(relation.columns):
                    return table, key
    return None


def break_cycles(routes: Sequence[TableRoute]) -> None:
    """Choose the references that are filled in after their row. Nullable and own ones go first."""

    def reaches(start: TableRoute, goal: TableRoute) -> bool:
        seen, waiting = set(), [start]
        while waiting:
            if (route := waiting.pop()) not in seen:
                seen.add(route)
                waiting += _providers([route])
        return any(same_table(route.name, goal.name) for route in seen)

    for is_easy in (True, False):
        closing = [
            relation
            for route in routes
            for relation in route.relations
            if relation.provider and not route.is_in_key(relation)
            if not is_easy or relation.is_nullable or same_table(relation.parent.name, route.name)
            if reaches(relation.provider, route)
        ]
        for relation in closing:
            relation.is_late = True


def _providers(routes: Iterable[TableRoute]) -> list[TableRoute]:
    relations = (relation for route in routes for relation in route.relations)
    return [each.provider for each in relations if each.provider and not each.is_late]


def needs_first(unit: Unit, other: Unit) -> bool:
    """Say whether the other item loads rows that this one's refer to."""
    providers = _providers(unit.table_routes)
    return other is unit.parent or any(provider in other.routes for provider in providers)


def is_referred_to(unit: Unit, other: Unit) -> bool:
    """Say whether the other item's destinations have foreign keys to this one's."""
    keys = (key for route in other.table_routes for key in route.table.foreign_keys)
    return any(same_table(key.parent, route.name) for key in keys for route in unit.table_routes)
