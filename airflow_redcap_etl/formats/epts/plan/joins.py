"""Writes the SQL for a table, the tables that are joined to it, and the conditions on them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from airflow_redcap_etl.databases.placeholders import Placeholder, fill
from airflow_redcap_etl.databases.schema import TableSchema
from airflow_redcap_etl.formats.epts.config import model
from airflow_redcap_etl.formats.epts.job import unresolved
from airflow_redcap_etl.formats.epts.plan import sql as user_sql
from airflow_redcap_etl.formats.epts.plan.scope import Scope, column
from airflow_redcap_etl.formats.epts.plan.sources import Column, DataSource, DataSources

Pairs = list[tuple[str, str]]  # a column of the joined table, and one of the table it joins


@dataclass(eq=False)
class AliasedTable:
    """One table of a FROM clause, with the tables that are joined to it."""

    alias: str
    table: TableSchema
    conf: model.Selection | None = None
    is_data: bool = True  # or it only filters
    is_inner: bool = True
    repeats: bool = False  # several of its rows may match one row of the table that it joins
    on: list[str] = field(default_factory=list)
    joined: list["AliasedTable"] = field(default_factory=list)
    outer: list["AliasedTable"] = field(default_factory=list)  # its @names may be their columns

    def walk(self) -> list["AliasedTable"]:
        return [self, *(each for joined in self.joined for each in joined.walk())]


class JoinColumns(NamedTuple):
    pairs: Pairs
    own_values: Sequence[tuple[str, str]] = ()  # the joined table's columns, with SQL literals
    other_values: Sequence[tuple[str, str]] = ()  # the same for the table that it joins

    def sql(self, own: Callable[[str], str], other: Callable[[str], str]) -> list[str]:
        """Return the conditions, given how each table's columns are written."""
        return [
            *(f"{own(a)} = {other(b)}" for a, b in self.pairs),
            *(f"{own(name)} = {value}" for name, value in self.own_values),
            *(f"{other(name)} = {value}" for name, value in self.other_values),
        ]

    def reversed(self) -> "JoinColumns":
        return JoinColumns([(b, a) for a, b in self.pairs], self.other_values, self.own_values)


def join_columns(
    scope: Scope, conf: model.Joinable, joined: TableSchema, main: TableSchema
) -> JoinColumns:
    own_values: Pairs = []
    other_values: Pairs = []
    for fields in conf.join_fields:
        if fields.constant is None:
            continue
        table, key = (joined, "srcField") if fields.src_field else (main, "dstField")
        found = column(table, fields.src_field or fields.dst_field, fields, key)
        text = scope.text(fields, key, fields.constant)
        is_number = found.type.kind == "integer" and text.removeprefix("-").isdecimal()
        literal = scope.source.db.literal(int(text) if is_number else text)
        (own_values if fields.src_field else other_values).append((found.name, literal))
    return JoinColumns(_pairs(scope, conf, joined, main), own_values, other_values)


def _pairs(scope: Scope, conf: model.Joinable, joined: TableSchema, main: TableSchema) -> Pairs:
    pairs = []
    for fields in (each for each in conf.join_fields if each.constant is None):
        own = scope.text(fields, "srcField", fields.src_field)
        other = scope.text(fields, "dstField", fields.dst_field)
        is_reversed = joined.field(other) and main.field(own)
        if is_reversed and not (joined.field(own) and main.field(other)):
            own, other = other, own  # as older files have them
        own = column(joined, own, fields, "srcField").name
        pairs.append((own, column(main, other, fields, "dstField").name))
    if pairs:
        return pairs
    is_child = isinstance(conf, model.Source)
    if is_child and conf.do_not_use_as_datasource:  # it reads its parent's own row
        return [(name, name) for name in main.primary_key]
    links = [
        list(zip(key.parent_columns, key.columns, strict=True))
        for key in main.foreign_keys
        if key.parent.name.lower() == joined.name.name.lower()
    ]
    links += [
        list(zip(key.columns, key.parent_columns, strict=True))
        for key in joined.foreign_keys
        if key.parent.name.lower() == main.name.name.lower() != joined.name.name.lower()
    ]
    has_condition = conf.join_extra_condition or (is_child and conf.extra_condition_for_extract)
    if not links and (conf.join_fields or has_condition):
        return []
    if len(links) != 1:
        cause = f"There are {len(links)} foreign keys between '{joined.name}' and '{main.name}'."
        raise conf.error("joinFields", cause, "Say which columns to join on.")
    return links[0]


class Joins:
    def __init__(
        self,
        scope: Scope,
        conf: model.Selection,
        table: TableSchema,
        ancestors: Sequence[tuple[model.Source, TableSchema]] = (),
    ) -> None:
        """Join the tables. A child item's ``ancestors`` start with its parent."""
        self.scope, self.db = scope, scope.source.db
        self.takes_row = isinstance(conf, model.Joined)  # it is looked up for another table's rows
        self._aliases: set[str] = set()
        self.main = AliasedTable(self._alias(table, conf.table_alias), table, conf)
        self.conditions: list[str] = []
        self.shared_parent = None if self.takes_row else self._join_shared_parent(self.main, conf)
        self.lineage = [self.main]
        for parent_conf, parent_table in ancestors:
            self._join_ancestor(parent_conf, parent_table)
        for number, each in reversed(list(enumerate(self.lineage))):
            assert each.conf
            each.outer = self.lineage[number + 1 :]
            self._join_aux(each, each.conf)
        if isinstance(conf, model.Source) and conf.expansion_table_data_source:
            expansion = conf.expansion_table_data_source
            self._join_table(self.main, expansion, expansion.join_type != "LEFT", self.lineage)
        for each in self.main.walk():
            self._add_conditions(each)

    def _alias(self, table: TableSchema, written: str = "") -> str:
        alias, number = written or table.name.name, 1
        while alias.lower() in self._aliases:
            number += 1
            alias = f"{table.name.name}_{number}"
        self._aliases.add(alias.lower())
        return alias

    def column(self, aliased: AliasedTable, name: str) -> str:
        return f"{self.db.quote(aliased.alias)}.{self.db.quote(name)}"

    def _join(self, joined: AliasedTable, to: AliasedTable, on: JoinColumns) -> AliasedTable:
        pairs = on.pairs
        joined.on = on.sql(partial(self.column, joined), partial(self.column, to)) or ["1 = 1"]
        unique, own = (joined.table.primary_key, *joined.table.unique_keys), {a for a, _ in pairs}
        joined.repeats = not any(key and set(key) <= own for key in unique)
        to.joined.append(joined)
        return joined

    def _join_ancestor(self, conf: model.Source, table: TableSchema) -> None:
        child = self.lineage[-1]
        assert isinstance(child.conf, model.Source)
        on = join_columns(self.scope, child.conf, child.table, table).reversed()
        parent = AliasedTable(self._alias(table, conf.table_alias), table, conf)
        self._join_shared_parent(self._join(parent, child, on), conf)
        self.lineage.append(parent)

    def _join_shared_parent(self, to: AliasedTable, conf: model.Selection) -> AliasedTable | None:
        """Left-join the parent that shares the key, so that an orphan is rejected, not missed."""
        table, source = to.table, self.scope.source
        names = [key.parent for key in table.foreign_keys if key.columns == table.primary_key]
        if conf.share_pk_with:
            names = [table.name._replace(name=conf.share_pk_with)]
        parent = next((source.describe(name) for name in names if name != table.name), None)
        if not parent or len(parent.primary_key) != len(table.primary_key):
            if conf.share_pk_with:
                cause = f"The source has no table '{conf.share_pk_with}' with such a key."
                raise conf.error("sharePkWith", cause, "Correct the name.")
            return None
        if any(
            aux.table_name.lower() == parent.name.name.lower() and not aux.table_alias
            for aux in conf.aux_extract_table
        ):
            return None  # the config joins it itself
        pairs = list(zip(parent.primary_key, table.primary_key, strict=True))
        joined = AliasedTable(self._alias(parent), parent, is_inner=False)
        return self._join(joined, to, JoinColumns(pairs))

    def _join_aux(self, to: AliasedTable, conf: model.Selection) -> None:
        has_siblings, optional = len(conf.aux_extract_table) > 1, []
        for aux in conf.aux_extract_table:
            # RIGHT adds only rows that lack the main table's key, which no range holds.
            is_inner = (aux.join_type or ("LEFT" if has_siblings else "INNER")) != "LEFT"
            present = self._join_table(to, aux, is_inner, to.outer)
            if has_siblings and not is_inner:
                optional.append(f"{present} IS NOT NULL")
        if optional:
            self.conditions.append(f"({' OR '.join(optional)})")

    def _join_table(
        self, to: AliasedTable, conf: model.Joined, is_inner: bool, outer: list[AliasedTable]
    ) -> str:
        """Join a table with its joins. Return a column that is NULL only where it has no row."""
        table = self.scope.source_table(conf)
        on = join_columns(self.scope, conf, table, to.table)
        alias, is_data = self._alias(table, conf.table_alias), not conf.do_not_use_as_datasource
        joined = AliasedTable(alias, table, conf, is_data, is_inner, outer=outer)
        self._join_aux(self._join(joined, to, on), conf)
        name = on.pairs[0][0] if on.pairs else (table.primary_key or table.names)[0]
        return self.column(joined, name)

    def _add_conditions(self, aliased: AliasedTable) -> None:
        conf = aliased.conf
        if conf and (written := conf.extra_condition_for_extract.strip()):
            self.conditions.append(self._condition(aliased, "extraConditionForExtract", written))
        if isinstance(conf, model.Joinable) and (written := conf.join_extra_condition.strip()):
            in_where = conf.join_extra_condition_scope == "WHERE_CLAUSE" or aliased in self.lineage
            sql = self._condition(aliased, "joinExtraCondition", written)
            (self.conditions if in_where else aliased.on).append(sql)

    def _condition(self, aliased: AliasedTable, key: str, written: str) -> str:
        """Return a table's condition as SQL. An ambiguous column is taken to be that table's."""
        conf = aliased.conf
        assert conf
        others = [each.table for each in self.main.walk() if each is not aliased]

        def qualified(reference: user_sql.Reference) -> str | None:
            own = None if reference.table else aliased.table.field(reference.name)
            is_shared = any(table.field(reference.name) for table in others)
            return self.column(aliased, own.name) if own and is_shared else None

        def outer_column(place: Placeholder) -> str:
            for each in aliased.outer:
                if found := each.table.field(place.name):
                    return self.column(each, found.name)
            raise conf.error(key, str(unresolved(place.name, list(self.scope.values))))

        sql = self.scope.sql(conf, key, written, self.takes_row or bool(aliased.outer))
        if not conf.table_alias and aliased.alias != aliased.table.name.name:
            alias = self.db.quote(aliased.alias)
            sql = user_sql.rename_qualifier(sql, self.db, aliased.table.name.name, alias)
        sql = user_sql.replace_columns(sql, self.db, qualified)
        return f"({fill(sql, self.db.sql_dialect, '@', outer_column) if aliased.outer else sql})"

    def _named(self, each: AliasedTable) -> str:
        return f"{self.db.quote(each.table.name)} {self.db.quote(each.alias)}"

    def tables(self, filtered: bool = True) -> str:
        """Return the FROM clause. Unfiltered, it leaves out no row of the main table."""
        parts = [self._named(self.main)]
        for each in self.main.walk()[1:]:
            kind = "INNER" if each.is_inner and filtered else "LEFT"
            parts.append(f"{kind} JOIN {self._named(each)} ON {' AND '.join(each.on)}")
        return "\n".join(parts)

    def where(self, *more: str, filtered: bool = True) -> str:
        return " AND ".join([*more, *(self.conditions if filtered else ())]) or "1 = 1"


class SelectList:
    """Holds the data sources of one SELECT."""

    def __init__(self, joins: Joins, sources: DataSources) -> None:
        self.joins = joins
        self.sources: dict[AliasedTable, DataSource] = {}
        for each in joins.main.walk():
            if each.is_data:
                table = each.table
                source = sources.add((each.alias, table.name.name, str(table.name)), table.fields)
                source.used.update(table.primary_key or table.names)
                self.sources[each] = source

    def columns(self) -> dict[str, Column]:
        """Return the columns in use, by their SQL."""
        return {
            self.joins.column(aliased, column.field.name): column
            for aliased, source in self.sources.items()
            for column in source.columns
            if column.field.name in source.used
        }

    def order(self) -> str:
        return ", ".join(
            self.joins.column(each, name)
            for each in self.sources
            for name in each.table.primary_key
        )
