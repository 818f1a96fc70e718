"""Reads an item's rows: its main query, then each further data source for the whole batch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import msgspec
import polars as pl

from airflow_redcap_etl.core.errors import suggestion
from airflow_redcap_etl.databases.schema import TableSchema
from airflow_redcap_etl.formats.epts.config import model
from airflow_redcap_etl.formats.epts.job import NO_START
from airflow_redcap_etl.formats.epts.plan import keys
from airflow_redcap_etl.formats.epts.plan.conditions import Condition
from airflow_redcap_etl.formats.epts.plan.extra_sources import ExtraSources, Stage
from airflow_redcap_etl.formats.epts.plan.joins import AliasedTable, Joins, SelectList
from airflow_redcap_etl.formats.epts.plan.lookup import FOUND, Lookup, among, stacked
from airflow_redcap_etl.formats.epts.plan.scope import Scope, at, column
from airflow_redcap_etl.formats.epts.plan.sources import Column, DataSource, DataSources

PAGE_BYTES = 16 << 20  # of long values. Mapping and writing them takes several times as much.
_SHORT = 255  # a column that holds no more characters or bytes than this is not measured
STATE_COLUMNS = ("retry_count", "processing_status", "processing_date", "processing_error")


class WrittenTable(NamedTuple):
    """The table that an item has written, and how to learn where its source rows went."""

    table: TableSchema
    key: keys.Key
    targets: Callable[[pl.Series], pl.Series]


class Ancestor(NamedTuple):
    """An item whose rows a child item's rows belong to."""

    conf: model.Source
    table: TableSchema
    destination: model.Destination
    written: WrittenTable | None  # None if it goes to a file

    def without_tracked_filter(self) -> "Ancestor":
        unfiltered = msgspec.structs.replace(self.conf, extra_condition_for_extract="")
        return self._replace(conf=unfiltered) if self.conf.track_processing_state else self


class Extraction:
    def __init__(
        self,
        scope: Scope,
        conf: model.Selection,
        fallback_key: str = "",
        ancestors: Sequence[Ancestor] = (),
    ) -> None:
        """Plan the query. A child item's ``ancestors`` start with its parent."""
        self.scope, self.conf, self.reader, self.ancestors = scope, conf, scope.source, ancestors
        self.table = scope.source_table(conf, fallback_key)
        if not self.table.primary_key:
            fix = "Name a column in manualMapPrimaryKeyOnField or primaryKey."
            raise conf.error("tableName", f"'{self.table.name}' has no primary key.", fix)
        self.key = keys.Key.of(self.table, self.table.primary_key)
        self.joins = Joins(scope, conf, self.table, [(a.conf, a.table) for a in ancestors])
        self.sources = DataSources()
        self._selected = SelectList(self.joins, self.sources)
        self._stages: list[Stage] = []
        self.digested: list[str] = []  # the main table's columns that each row's digest covers
        self.ordering: list[str] = []  # the SQL that sorts a page, before its key does
        self.is_tracked = isinstance(conf, model.Source) and conf.track_processing_state
        for name in STATE_COLUMNS if self.is_tracked else ():
            column(self.table, name, conf, "trackProcessingState")
        with at(conf, "extraConditionForExtract" if conf.extra_condition_for_extract else ""):
            self.reader.fetch(
                f"SELECT 1 FROM {self.joins.tables()} WHERE {self.joins.where('1 = 0')}"
            )
        inherited: list[DataSource] = []
        for ancestor, aliased in zip(ancestors[::-1], self.joins.lineage[:0:-1], strict=True):
            inherited = self._add_ancestor(ancestor, aliased, inherited)
        self.sources.all += inherited
        joined = (self._selected.sources.get(t) for p in self.joins.lineage[1:2] for t in p.walk())
        self.inherited_sources = {*filter(None, joined), *inherited}  # searched after its own
        if isinstance(conf, model.Source):
            if order := conf.query_ordering_info:
                self.ordering = [self._sorted_by(order, name) for name in order.fields]
            self.extra_sources(self.sources).add_all(conf, self.table)

    def _sorted_by(self, conf: model.Ordering, written: str) -> str:
        owner, _, name = written.rpartition(".")
        for aliased, source in self._selected.sources.items():
            if (not owner or source is self.sources.named(owner)) and (own := source.column(name)):
                own.use()
                return self.joins.column(aliased, own.field.name) + " DESC" * (conf.type != "ASC")
        cause = f"Neither the table nor an auxExtractTable has a column '{written}'."
        raise conf.error("fields", cause, suggestion(name, self.sources.field_names))

    def extra_sources(self, sources: DataSources, keeps_rows: bool = False) -> ExtraSources:
        """Return what adds data sources to the rows that are read."""
        return ExtraSources(
            self.scope, sources, self._stages, lambda: self.read(limit=" LIMIT 1"), keeps_rows
        )

    def _add_ancestor(
        self, ancestor: Ancestor, aliased: AliasedTable, inherited: list[DataSource]
    ) -> list[DataSource]:
        """Add what the ancestor's own rows have, and return the sources beyond the main query's."""
        selected = [s for each in aliased.walk() if (s := self._selected.sources.get(each))]
        sources, conf = self.sources.view([*selected, *inherited]), ancestor.destination
        self.extra_sources(sources).add_all(ancestor.conf, ancestor.table)
        if conf.src_object_condition:
            applies = Condition(self.scope, sources, conf, "srcObjectCondition")
            self._stages.append(lambda rows: rows.filter(applies(rows)))
        if ancestor.written and conf.table_alias:
            self._add_written(sources, aliased, conf.table_alias, ancestor.written)
        return sources.all[len(selected) :]

    def key_of(self, aliased: AliasedTable) -> list[Column]:
        """Return the columns of a joined table's primary key."""
        source, table = self._selected.sources[aliased], aliased.table
        return [Column(source, field) for field in keys.Key.of(table, table.primary_key).fields]

    def _add_written(
        self, sources: DataSources, aliased: AliasedTable, name: str, written: WrittenTable
    ) -> None:
        """Add the row that an ancestor's row has become in the destination."""
        table, reader, own = written.table, self.scope.destination, self.key_of(aliased)
        assert reader
        source = sources.add((name,), table.fields, is_named_only=True, resolved=set(table.names))

        def stage(rows: pl.DataFrame) -> pl.DataFrame:
            if not (used := [each for each in source.columns if each.field.name in source.used]):
                return rows
            ids = keys.Key(tuple(c.field for c in own)).text(rows.select(c.label for c in own))
            names = [each.field.name for each in used]
            lookup = Lookup.by_columns(reader.db, table.name, written.key.names, names)
            lookup.columns = [each.label for each in used]
            found = lookup.first_rows(written.key.values(written.targets(ids)), reader.fetch)
            reason = pl.lit(f"{keys.NO_PARENT}not loaded: {table.name.name}")
            rows = keys.rejected(rows, ~found[FOUND], reason=reason, value=pl.lit(ids))
            return rows.hstack(found.drop(FOUND))

        self._stages.append(stage)

    @property
    def main(self) -> DataSource:
        return self.sources.all[0]

    @cached_property
    def key_columns(self) -> list[str]:
        return [self.joins.column(self.joins.main, name) for name in self.key.names]

    def count(self) -> int:
        rows = f"FROM {self.joins.tables()} WHERE {self.joins.where()}"
        if self._has_filter_tables:
            rows = f"FROM (SELECT DISTINCT {', '.join(self.key_columns)} {rows}) counted"
        return int(self.reader.fetch(f"SELECT COUNT(*) {rows}").item())

    @property
    def _has_filter_tables(self) -> bool:
        return not all(each.is_data for each in self.joins.main.walk())

    @cached_property
    def _repeating(self) -> list[str]:
        """Return the labels of the columns that tell apart the repeats of one main row."""
        return [
            Column(source, field).label
            for each, source in self._selected.sources.items()
            if each.repeats
            for field in keys.Key.of(each.table, each.table.primary_key or each.table.names).fields
        ]

    @property
    def repeats_rows(self) -> bool:
        return bool(self._repeating or getattr(self.conf, "expansion_query_data_source", None))

    def has_ids_of(self, other: "Extraction") -> bool:
        """Say whether both read the same table by the same key."""
        return (self.table.name, self.key) == (other.table.name, other.key)

    def is_distinct(self, name: str) -> bool:
        """Return whether no two rows of the main table share a value of this column."""
        if (name,) in (self.table.primary_key, *self.table.unique_keys):
            return True
        own, table = self.reader.db.quote(name), self.reader.db.quote(self.table.name)
        sql = f"SELECT COUNT({own}) - COUNT(DISTINCT {own}) FROM {table}"
        return not self.reader.fetch(sql).item()

    def size_sql(self) -> str:
        """Return the SQL that adds up the lengths of long values, or "" if there can be none."""
        lengths = []
        for sql, each in self._selected.columns().items():
            kind, size = each.field.type.kind, each.field.type.size
            if kind in ("binary", "any", "text", "other") and not (size and size <= _SHORT):
                value = sql if kind in ("binary", "any") else self.reader.db.exact_text(sql)
                lengths.append(f"COALESCE(SUM(LENGTH({value})), 0)")
        return " + ".join(lengths)

    def sizes(self, by: list[str], *where: str, filtered: bool = True) -> pl.DataFrame:
        """Return the values of these columns in order, each followed by the size of its rows."""
        listed = ", ".join(by)
        found = self.reader.fetch(
            f"SELECT {', '.join([*by, self.size_sql()])} FROM {self.joins.tables(filtered)}"
            f" WHERE {self.joins.where(*where, filtered=filtered)}"
            + (listed and f" GROUP BY {listed} ORDER BY {listed}")
        )
        return found.with_columns(pl.last().cast(pl.Float64))

    def batches(self, ids: pl.Series) -> list[pl.Series]:
        """Cut these keys, in their order, into batches whose rows fit in memory."""
        if len(ids) < 2 or not self.size_sql():
            return [ids]
        found = stacked(
            [self.sizes(self.key_columns, at, filtered=False) for at in self.among(ids)]
        )
        size_of = dict(zip(self.key.text(found[:, :-1]), found[:, -1], strict=True))
        starts = [0, *page_starts(size_of.get(id, 0) for id in ids), len(ids)]
        return [ids[start:end] for start, end in pairwise(starts)]

    def take_digests(self) -> None:
        """From now on, give each row a digest of its values, less those that tracking sets."""
        is_tracked = self.is_tracked or any(a.conf.track_processing_state for a in self.ancestors)
        ignored = STATE_COLUMNS if is_tracked else ()
        self.digested = [name for name in self.table.names if name.lower() not in ignored]
        self.main.used.update(self.digested)

    def read(
        self, *where: str, filtered: bool = True, limit: str = "", joins: Joins | None = None
    ) -> pl.DataFrame:
        """Read rows in key order, with every data source's columns."""
        columns, joins = self._selected.columns(), joins or self.joins
        # A server cannot compare every type, such as JSON.
        can_compare = all(each.field.type.kind != "other" for each in columns.values())
        rows = self.reader.fetch(
            f"SELECT {'DISTINCT ' if self._has_filter_tables and can_compare else ''}"
            f"{', '.join(columns)} FROM {joins.tables(filtered)}"
            f" WHERE {joins.where(*where, filtered=filtered)}"
            f" ORDER BY {', '.join([*self.ordering, self._selected.order()])}{limit}"
        )
        rows.columns = [each.label for each in columns.values()]
        if self._has_filter_tables and not can_compare:
            rows = rows.unique(maintain_order=True)
        rows = self._identified(rows)
        for stage in self._stages:
            rows = stage(rows)
        occurrence = pl.int_range(1, pl.len() + 1).over(keys.ID)
        is_once = not rows[keys.ID].is_duplicated().any()
        return rows.with_columns(
            (pl.lit(1) if is_once else occurrence).cast(pl.Int64).alias(keys.OCCURRENCE)
        )

    def _identified(self, rows: pl.DataFrame) -> pl.DataFrame:
        ids = self.key.text(rows.select(Column(self.main, f).label for f in self.key.fields))
        rows = rows.with_columns(ids.fill_null("").alias(keys.ID), *keys.NO_REJECT)
        if self._repeating:
            joined = keys.row_texts(rows.select(self._repeating))
            rows = rows.with_columns(joined.alias(keys.JOINED))
        if self.digested:
            own = rows.select(c.label for c in self.main.columns if c.field.name in self.digested)
            rows = rows.with_columns(keys.row_digests(own))
        if not (parent := self.joins.shared_parent):
            return rows
        link = self._selected.sources[parent].column(parent.table.primary_key[0])
        assert link
        return keys.rejected(
            rows,
            rows[link.label].is_null(),
            reason=pl.lit(f"{keys.NO_PARENT}not in the source: {parent.table.name.name}"),
            field=pl.lit(self.key.names[0]),
            value=pl.col(keys.ID),
        )

    def read_by_id(self, ids: pl.Series) -> pl.DataFrame:
        """Read each of these rows once, whatever the item's filter."""
        rows = stacked([self.read(where, filtered=False) for where in self.among(ids)])
        if self.repeats_rows:
            rows = rows.with_columns(pl.col(keys.ID).is_duplicated().alias(keys.IS_PARTIAL))
        return rows.filter(pl.col(keys.OCCURRENCE) == 1).with_columns(pl.col(keys.OCCURRENCE) * 0)

    def read_again(self, ids: pl.Series) -> pl.DataFrame:
        """Return those of these rows that the item selects once its period has no start."""
        joins = self._joins_without_start(self.ancestors)
        return stacked([self.read(where, joins=joins) for where in self.among(ids)])

    def _joins_without_start(self, ancestors: Sequence[Ancestor]) -> Joins:
        scope = replace(self.scope, values={**self.scope.values, **NO_START})
        return Joins(scope, self.conf, self.table, [(a.conf, a.table) for a in ancestors])

    def belonging_to(self, other: "Extraction", ids: pl.Series) -> Iterator[tuple[str, str]]:
        """Pair each of these keys with that of any row of the other's that it is or belongs to."""
        # Tracking may already have taken an ancestor's row out of what its condition selects.
        joins = self._joins_without_start(
            [each.without_tracked_filter() for each in self.ancestors]
        )
        width = len(self.key.names)
        for level in (each for each in joins.lineage if each.table.name == other.table.name):
            listed = [*self.key_columns, *(joins.column(level, name) for name in other.key.names)]
            filtered = level is not joins.main
            for where in self.among(ids):
                found = self.reader.fetch(
                    f"SELECT {', '.join(listed)} FROM {joins.tables(filtered)}"
                    f" WHERE {joins.where(where, filtered=filtered)}"
                )
                texts = self.key.text(found[:, :width]), other.key.text(found[:, width:])
                yield from zip(*texts, strict=True)

    def among(self, ids: pl.Series) -> Iterator[str]:
        return among(self.reader.db, self.key.values(ids), self.key_columns)


def page_starts(sizes: Iterable[float]) -> Iterator[int]:
    """Yield the positions at which a new page begins, as the one before is full."""
    held = 0.0
    for position, size in enumerate(sizes):
        if held and held + size > PAGE_BYTES:
            yield position
            held = 0
        held += size
