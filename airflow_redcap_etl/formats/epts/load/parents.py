"""Turns references to source rows into references to the same rows in the destination."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import polars as pl

from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.databases.adapter import Adapter
from airflow_redcap_etl.databases.rows import fetch
from airflow_redcap_etl.databases.schema import TableSchema
from airflow_redcap_etl.engine.transaction import Transaction
from airflow_redcap_etl.formats.epts.load.history import History
from airflow_redcap_etl.formats.epts.load.key_map import KeyMap
from airflow_redcap_etl.formats.epts.load.outcomes import REJECTED
from airflow_redcap_etl.formats.epts.load.redo import Dependents, KnownRejects
from airflow_redcap_etl.formats.epts.load.table import DestinationTable
from airflow_redcap_etl.formats.epts.plan import keys
from airflow_redcap_etl.formats.epts.plan.keys import ID, NO_TEXT, OUTCOME, REASON, TARGET, Key
from airflow_redcap_etl.formats.epts.plan.lookup import Fetch, Lookup
from airflow_redcap_etl.formats.epts.plan.routes import Relation, TableRoute
from airflow_redcap_etl.formats.epts.plan.values import overlaid

MAX_DEPTH = 60  # of parents that can only be found through their own parents
REFERENCE, STATE = "_etl_reference", "_etl_state"
# Why a reference has no target. The last one may yet get one.
NOT_IN_SOURCE, NOT_IN_DESTINATION = "not in the source", "not in the destination"
NOT_PLACED, NOT_YET = "rejected", "not yet loaded"
# Loads missing parents. Never store it: a reference cycle would keep each page's frames in memory.
Load = Callable[[TableRoute, pl.DataFrame], None] | None


def reference(relation: Relation) -> str:
    """Name the column that holds the source's value, for as long as it is not resolved."""
    return f"{REFERENCE}_{relation.number}"


def with_references(route: TableRoute, rows: pl.DataFrame) -> pl.DataFrame:
    columns = []
    for relation in route.relations:
        holds = [keys.equals_text(rows[name], text) for name, text in relation.condition]
        values = relation.key.text(rows.select(relation.columns))
        columns.append(pl.when(True, *holds).then(values).alias(reference(relation)))
    return rows.with_columns(columns)


def assigned(
    rows: pl.DataFrame, relation: Relation, values: pl.DataFrame, where: pl.Series
) -> pl.DataFrame:
    if not where.any():
        return rows
    pairs = zip(relation.columns, values, strict=True)
    return rows.with_columns(overlaid(rows[name], new, where) for name, new in pairs)


class Parents:
    """Finds the parents of one page. Its methods load a missing one only if given ``load``."""

    def __init__(
        self, transaction: Transaction, history: History, known_rejects: KnownRejects
    ) -> None:
        self.transaction, self.connection = transaction, transaction.connection
        self.history, self.db, self.known_rejects = history, history.db, known_rejects
        self.dependents = Dependents()
        self._fetch: Fetch = partial(fetch, self.db, self.connection)
        self._seeking: list[tuple[TableRoute, bool, frozenset[str]]] = []

    def resolve(
        self, route: TableRoute, relation: Relation, rows: pl.DataFrame, load: Load = None
    ) -> pl.DataFrame:
        """Remap each reference, or else fall back or reject. Without ``load``, a row may wait."""
        column = reference(relation)
        rows = rows.with_columns(pl.when(pl.col(REASON).is_null()).then(column).alias(column))
        if (wanted := rows[column].drop_nulls().unique(maintain_order=True)).is_empty():
            return rows
        self.dependents.note_children(route, relation, rows[ID], rows[column])
        located = self._locate(route, relation, wanted, rows[ID], load)
        found = rows.select(column).join(
            located, left_on=column, right_on=REFERENCE, how="left", maintain_order="left"
        )
        is_found, waits = found[TARGET].is_not_null(), found[STATE].eq_missing(NOT_YET)
        rows = assigned(rows, relation, relation.key.values(found[TARGET]), is_found)
        is_missing = rows[column].is_not_null() & ~is_found & ~waits
        if relation.fallback is None:
            rows = keys.rejected(
                rows,
                is_missing,
                reason=pl.lit(keys.NO_PARENT + found[STATE] + f": {relation.parent.name.name}"),
                field=pl.lit(", ".join(relation.columns)),
                value=pl.col(column),
            )
        else:
            defaults = {n: pl.lit(value, pl.String) for n, value in relation.fallback.items()}
            values = rows.with_columns(**defaults).select(relation.columns)
            rows = assigned(rows, relation, values, is_missing)
        return rows.with_columns(pl.when(waits).then(column).alias(column))

    def _locate(
        self, route: TableRoute, relation: Relation, wanted: pl.Series, own: pl.Series, load: Load
    ) -> pl.DataFrame:
        """Return for each reference its target, or else the reason why it has none."""
        if (provider := relation.provider) is None:
            return self._locate_metadata(route, relation, wanted)
        assert relation.source_parent
        table, key = relation.source_parent
        ids, source_key = wanted, provider.extraction.key
        if key.names != source_key.names or not key.is_number:
            ids = self._in_source(route, table, key, wanted, source_key)
        asked = pl.DataFrame({REFERENCE: wanted, ID: ids})
        self.dependents.note_parents(relation, ids, wanted)
        is_rejected = self.known_rejects.among(relation, wanted)
        coming = own if provider is route and not load else own.clear()
        located = self._locate_rows(provider, ids.filter(~is_rejected).drop_nulls(), coming, load)
        asked = asked.join(located, ID, "left", maintain_order="left")
        if relation.key.names != provider.key.names:
            given = provider.table, provider.key, asked[TARGET]
            targets = self._in_destination(*given, relation.key)
            asked = asked.with_columns(targets.alias(TARGET))
        state = pl.when(is_rejected).then(pl.lit(NOT_PLACED)).otherwise(STATE)
        return asked.select(REFERENCE, TARGET, state.fill_null(NOT_IN_SOURCE).alias(STATE))

    def _locate_metadata(
        self, route: TableRoute, relation: Relation, wanted: pl.Series
    ) -> pl.DataFrame:
        there = self._in_destination(relation.parent, relation.key, wanted, relation.key)
        is_here = wanted.is_not_null()
        if relation.source_parent:
            table, key = relation.source_parent
            is_here = self._in_source(route, table, key, wanted, key).is_not_null()
        state = pl.when(is_here).then(pl.lit(NOT_IN_DESTINATION)).otherwise(pl.lit(NOT_IN_SOURCE))
        target = pl.when(is_here & there.is_not_null()).then(wanted)
        return pl.select(pl.lit(wanted).alias(REFERENCE), target.alias(TARGET), state.alias(STATE))

    def _locate_rows(
        self, route: TableRoute, ids: pl.Series, coming: pl.Series, load: Load
    ) -> pl.DataFrame:
        """Find rows by this attempt's history, else by unique key, else by loading them."""
        ids = ids.unique(maintain_order=True)
        entries = self.history.entries(self.connection, route, ids)
        parts = [_placed(entries)]
        ids = ids.filter(~ids.is_in(parts[0][ID].implode()))
        is_coming = ids.is_in(coming.implode())
        parts.append(_without_target(ids.filter(is_coming), NOT_YET))
        if len(ids := ids.filter(~is_coming)):
            with self._cycle_guard(route, ids, bool(load)) as is_circular:
                if is_circular:
                    parts.append(_without_target(ids, NOT_PLACED if load else NOT_YET))
                else:
                    refused = entries.filter(pl.col(OUTCOME).is_in([REJECTED, keys.SKIPPED]))[ID]
                    with self.transaction.waiting():
                        batches = route.extraction.batches(ids)
                    for some in batches:
                        parts += self._seek(route, some, refused, load)
        return pl.concat(parts).unique(ID, keep="first")

    def _seek(
        self, route: TableRoute, ids: pl.Series, refused: pl.Series, load: Load
    ) -> Iterator[pl.DataFrame]:
        with self.transaction.waiting():
            rows = route.mapping.apply(route.extraction.read_by_id(ids))
        rows = rows.with_columns(self._find(route, rows).alias(TARGET))
        yield _placed(rows.with_columns(NO_TEXT.alias(OUTCOME)))
        rows = rows.filter(pl.col(TARGET).is_null()).drop(TARGET)
        if route.only_finds:
            yield _without_target(rows[ID], NOT_IN_DESTINATION)
            return
        is_refused = rows[ID].is_in(refused.implode())
        yield _without_target(rows[ID].filter(is_refused), NOT_PLACED)
        if (rows := rows.filter(~is_refused)).height and load:
            load(route, rows)
            yield _placed(self.history.entries(self.connection, route, rows[ID]))
        yield _without_target(rows[ID], NOT_PLACED if load else NOT_YET)

    def _find(self, route: TableRoute, rows: pl.DataFrame) -> pl.Series:
        """Return the rows' keys in the destination. A reference in a key is remapped first."""
        rows = with_references(route, rows)
        for relation in filter(route.is_in_key, route.relations):
            resolved = self.resolve(route, relation, rows)
            waits = resolved[reference(relation)].is_not_null()
            is_unknown = waits | resolved[REASON].is_not_null()
            rows = resolved.with_columns(
                rows[REASON], *(pl.when(~is_unknown).then(n).alias(n) for n in relation.columns)
            )
        table = DestinationTable(self.db, self.connection, route)
        rows, mapped = KeyMap(table).with_keys(rows)
        return table.find(rows, [*route.identifying_keys, *mapped])

    @contextmanager
    def _cycle_guard(self, route: TableRoute, ids: pl.Series, may_load: bool) -> Iterator[bool]:
        """Yield whether the search for these rows has come back to them in a circle."""
        if len(self._seeking) > MAX_DEPTH:
            cause = f"The unique key of '{route.name}' leads through over {MAX_DEPTH} parents."
            raise EtlError(cause, "Declare a unique key that holds no reference to a parent.")
        self._seeking.append((route, may_load, frozenset(ids)))
        yield self._seeking[-1] in self._seeking[:-1]
        self._seeking.pop()

    def stand_in(self, relation: Relation) -> str | None:
        """Return any parent, for a NOT NULL column to point at until the right one is there."""
        db, key = self.db, relation.key
        sql = f"SELECT {db.quote_all(key.names)} FROM {db.quote(relation.parent.name)} LIMIT 1"
        return next(iter(key.text(self._fetch(sql))), None)

    def _in_source(
        self, route: TableRoute, table: TableSchema, given: Key, texts: pl.Series, wanted: Key
    ) -> pl.Series:
        source = route.scope.source
        with self.transaction.waiting():
            return _looked_up(source.db, source.fetch, table, given, texts, wanted)

    def _in_destination(
        self, table: TableSchema, given: Key, texts: pl.Series, wanted: Key
    ) -> pl.Series:
        return _looked_up(self.db, self._fetch, table, given, texts, wanted)


def _looked_up(
    db: Adapter, fetch: Fetch, table: TableSchema, given: Key, texts: pl.Series, wanted: Key
) -> pl.Series:
    """Return one key of a table's rows, given another."""
    lookup = Lookup.by_columns(db, table.name, given.names, wanted.names)
    return wanted.text(lookup.first_rows(given.values(texts), fetch).select(wanted.names))


def _placed(entries: pl.DataFrame) -> pl.DataFrame:
    is_placed = pl.col(TARGET).is_not_null() & pl.col(OUTCOME).ne_missing(REJECTED)
    return entries.filter(is_placed).select(ID, TARGET, pl.lit(NOT_IN_DESTINATION).alias(STATE))


def _without_target(ids: pl.Series, state: str) -> pl.DataFrame:
    return ids.to_frame(ID).with_columns(NO_TEXT.alias(TARGET), pl.lit(state).alias(STATE))
