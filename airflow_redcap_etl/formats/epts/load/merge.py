"""Writes one page to one destination table, with the parents that it needs, in one transaction."""

from collections import Counter

import polars as pl

from airflow_redcap_etl.core.errors import ConfigError
from airflow_redcap_etl.engine.transaction import Transaction
from airflow_redcap_etl.formats.epts.load.digests import Digests
from airflow_redcap_etl.formats.epts.load.duplicates import next_wave
from airflow_redcap_etl.formats.epts.load.history import History
from airflow_redcap_etl.formats.epts.load.key_map import KeyMap
from airflow_redcap_etl.formats.epts.load.on_demand import OnDemandRows
from airflow_redcap_etl.formats.epts.load.outcomes import (
    ABSENT,
    DELETED,
    INSERTED,
    KEPT,
    REJECTED,
    UPDATED,
)
from airflow_redcap_etl.formats.epts.load.parents import (
    Parents,
    assigned,
    reference,
    with_references,
)
from airflow_redcap_etl.formats.epts.load.redo import KnownRejects, Redo, RowsRefused
from airflow_redcap_etl.formats.epts.load.table import IS_IDENTIFIED, DestinationTable
from airflow_redcap_etl.formats.epts.plan import keys
from airflow_redcap_etl.formats.epts.plan.keys import ID, NO_TEXT, OUTCOME, REASON, TARGET
from airflow_redcap_etl.formats.epts.plan.relations import same_table
from airflow_redcap_etl.formats.epts.plan.routes import Relation, TableRoute
from airflow_redcap_etl.formats.epts.plan.values import ABORT

HOLDS = "_etl_holds"  # whether the destination's row has this row's values
_ORDER = "_etl_order"
_IS_REJECTED = pl.col(REASON).is_not_null()


class Merge:
    def __init__(
        self, transaction: Transaction, history: History, known_rejects: KnownRejects
    ) -> None:
        self.transaction, self.connection = transaction, transaction.connection
        self.history, self.parents = history, Parents(transaction, history, known_rejects)
        self._waiting: list[tuple[TableRoute, pl.DataFrame]] = []  # rows that lack a late parent
        self._batches: Counter[TableRoute] = Counter()

    def _table(self, route: TableRoute) -> DestinationTable:
        return DestinationTable(self.history.db, self.connection, route)

    def load(self, route: TableRoute, rows: pl.DataFrame) -> None:
        if (rows := self.history.unrecorded(self.connection, route, rows)).height:
            actions = {"CREATE": self._create, "UPDATE": self._update, "DELETE": self._delete}
            try:
                if (rows := self._without_skipped(route, rows)).height:
                    actions[route.operation.action_type](route, rows)
                self._repair()
            except RowsRefused as refused:
                if route.scope.job.config.default_exception_behavior == ABORT:
                    (id, _), refusal = next(iter(refused.rows.items()))
                    key = "defaultExceptionBehavior"
                    raise _aborted(refused.route, key, id, refusal.reason) from None
                self.parents.known_rejects.rows[refused.route].update(refused.rows)
                raise Redo from None

    def _without_skipped(self, route: TableRoute, rows: pl.DataFrame) -> pl.DataFrame:
        """Record the rows that the destination's condition leaves out, and return the others."""
        if (is_skipped := rows[REASON].eq_missing(keys.SKIPPED)).any():
            self._record(route, [_as(keys.SKIPPED, rows.filter(is_skipped))])
        return rows.filter(~is_skipped)

    def _load_parents(self, route: TableRoute, rows: pl.DataFrame) -> None:
        self._create(route, self._without_skipped(route, rows))

    def _record(self, route: TableRoute, decided: list[pl.DataFrame]) -> None:
        config = route.scope.job.config
        if config.default_inconsistency_behavior == ABORT:
            for part in decided:
                orphans = part.filter(pl.col(REASON).str.starts_with(keys.NO_PARENT))
                for id, reason in orphans.select(ID, REASON).head(1).iter_rows():
                    raise _aborted(route, "defaultInconsistencyBehavior", id, reason)
        if route.extraction.digested and not route.is_on_demand:
            Digests(self._table(route)).record(self.history, decided)
        self.history.record(self.transaction, route, decided)
        self.parents.dependents.note_outcomes(route, decided)

    def _create(self, route: TableRoute, rows: pl.DataFrame) -> None:
        before, key_map = self._batches[route], KeyMap(self._table(route))
        rows = self._remapped_all(route, rows)
        for demand in route.on_demand:
            maker = OnDemandRows(self._table(route), self.history, self._create, self._remapped_all)
            rows = maker.fill(demand, rows)
        if self._batches[route] != before:  # some may have been loaded as the others' parents
            rows = self.history.unrecorded(self.connection, route, rows)
        self._batches[route] += 1
        decided = [_as(REJECTED, rows.filter(_IS_REJECTED))]
        rows = rows.filter(~_IS_REJECTED)
        if route.identifies_rows:
            identified, rows = self._identified(route, rows)
            decided.append(self._track_waiting(route, self._overwrite(route, identified)))
        if (is_there := key_map.are_there_without_key(rows)).any():
            decided.append(_as(KEPT, rows.filter(is_there)))
            rows = rows.filter(~is_there)
        while rows.height:
            wave, rows = next_wave(self._table(route), rows)
            is_new = wave[OUTCOME] == INSERTED
            decided.append(self._track_waiting(route, self._overwrite(route, wave.filter(~is_new))))
            decided.append(self._track_waiting(route, self._insert(route, wave.filter(is_new))))
            key_map.record(decided[-2:])
        self._record(route, decided)

    def _remapped_all(self, route: TableRoute, rows: pl.DataFrame) -> pl.DataFrame:
        rows = self.parents.known_rejects.rejected(route, rows)
        return self._remapped(route, with_references(route, rows), route.relations)

    def _identified(
        self, route: TableRoute, rows: pl.DataFrame
    ) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Return the rows whose mapping names a row to update, with their outcome, and the rest."""
        given = rows.select(keys.IDENTIFIED if route.generates_key else route.key.names)
        given.columns = list(route.key.names)
        targets = self._table(route).find(given, [route.key.names])
        # An unknown key means a new row only if keys are kept. Otherwise the row is rejected.
        is_lost = given.to_series().is_not_null() & targets.is_null() & route.generates_key
        value = pl.lit(keys.as_text(given.to_series()))
        reason, field = pl.lit("the identified row is not there"), pl.lit(route.key.names[0])
        rows = keys.rejected(rows, is_lost, reason=reason, field=field, value=value)
        is_identified = targets.is_not_null() | is_lost
        identified = rows.with_columns(
            targets.alias(TARGET),
            pl.when(is_lost).then(pl.lit(REJECTED)).otherwise(pl.lit(UPDATED)).alias(OUTCOME),
            pl.lit(True).alias(IS_IDENTIFIED),
        )
        return identified.filter(is_identified), rows.filter(~is_identified)

    def _found(self, route: TableRoute, rows: pl.DataFrame) -> pl.DataFrame:
        """Return the rows, each with the key of its row in the destination if it has one."""
        compared = {name for key in route.finding_keys for name in key}
        in_key = [each for each in route.relations if set(each.columns) & compared]
        resolved = with_references(route, rows)
        for relation in in_key:  # a row whose parent is absent is absent too
            resolved = self.parents.resolve(route, relation, resolved)
        is_known = pl.all_horizontal(
            ~_IS_REJECTED if in_key else True, *(pl.col(reference(r)).is_null() for r in in_key)
        )
        targets = self._table(route).find(resolved, route.finding_keys)
        return resolved.with_columns(rows[REASON], pl.when(is_known).then(targets).alias(TARGET))

    def _update(self, route: TableRoute, rows: pl.DataFrame) -> None:
        rows = self.parents.known_rejects.rejected(route, self._found(route, rows))
        is_absent = pl.col(TARGET).is_null() & ~_IS_REJECTED
        absent = rows.filter(is_absent)
        rows = self._remapped(route, rows.filter(~is_absent), route.relations)
        decided = [_as(ABSENT, absent), _as(REJECTED, rows.filter(_IS_REJECTED))]
        rows = rows.filter(~_IS_REJECTED).with_columns(pl.lit(UPDATED).alias(OUTCOME))
        decided.append(self._track_waiting(route, self._overwrite(route, rows)))
        self._record(route, decided)

    def _delete(self, route: TableRoute, rows: pl.DataFrame) -> None:
        # A row without its parent is merely absent, but one that has failed must not be deleted.
        has_failed = ~pl.col(REASON).str.starts_with(keys.NO_PARENT).fill_null(True)
        failed, rows = _as(REJECTED, rows.filter(has_failed)), rows.filter(~has_failed)
        targets = self._found(route, rows)[TARGET]
        self._table(route).delete(targets.drop_nulls().unique(maintain_order=True))
        is_first = targets.is_not_null() & targets.is_first_distinct()
        outcome = pl.when(is_first).then(pl.lit(DELETED)).otherwise(pl.lit(ABSENT))
        rows = rows.with_columns(targets.alias(TARGET), outcome.alias(OUTCOME))
        self._record(route, [rows, failed])

    def _remapped(
        self, route: TableRoute, rows: pl.DataFrame, relations: list[Relation]
    ) -> pl.DataFrame:
        for relation in relations:
            load = None if relation.is_late else self._load_parents
            rows = self.parents.resolve(route, relation, rows, load)
            if not _needs_stand_in(route, relation):
                continue
            if (waits := rows[reference(relation)].is_not_null()).any():
                if (any_parent := self.parents.stand_in(relation)) is None:
                    reason = f"in a cycle of NOT NULL keys with {relation.parent.name.name}"
                    rows = keys.rejected(rows, waits, reason=pl.lit(reason))
                else:
                    texts = pl.repeat(any_parent, rows.height, eager=True)
                    rows = assigned(rows, relation, relation.key.values(texts), waits)
        return rows

    def _insert(self, route: TableRoute, rows: pl.DataFrame) -> pl.DataFrame:
        if rows.is_empty():
            return rows
        table = self._table(route)
        if route.generates_key:
            rows = rows.with_columns(table.new_keys(rows.height))
        if route.key.fields and set(route.key.names) <= set(rows.columns):
            rows = rows.with_columns(route.key.text(rows.select(route.key.names)).alias(TARGET))
        rows = _linked_among_themselves(route, rows)
        table.insert(_without_late_parents(route, rows))
        return rows.with_columns(pl.lit(True).alias(HOLDS))

    def _overwrite(self, route: TableRoute, rows: pl.DataFrame) -> pl.DataFrame:
        """Write the rows that win. Of several winners over one row, the last is written."""
        winner = pl.when(pl.col(OUTCOME) == UPDATED).then(TARGET)
        rows = rows.with_columns((winner.is_not_null() & winner.is_last_distinct()).alias(HOLDS))
        if not rows[HOLDS].any():
            return rows
        rows = rows.with_columns(route.key.values(rows[TARGET]))
        self._table(route).overwrite(_without_late_parents(route, rows.filter(HOLDS)))
        still_holds = pl.col(HOLDS) & ~pl.col(TARGET).is_in(rows.filter(HOLDS)[TARGET].implode())
        self._waiting = [
            (other, earlier.with_columns(still_holds) if other.name == route.name else earlier)
            for other, earlier in self._waiting
        ]
        return rows

    def _track_waiting(self, route: TableRoute, rows: pl.DataFrame) -> pl.DataFrame:
        """Note which of these rows still wait for a parent, so that ``_repair`` links them."""
        waits = [pl.col(reference(each)).is_not_null() for each in route.relations if each.is_late]
        if (waiting := rows.filter(~_IS_REJECTED, pl.any_horizontal(False, *waits))).height:
            self._waiting.append((route, waiting))
        return rows

    def _repair(self) -> None:
        """Load the parents that rows wait for, and theirs, then point the rows at them."""
        must_redo = False
        while self._waiting:
            route, rows = self._waiting[0]  # it stays listed, as a new row may yet overwrite it
            for relation in route.relations:
                references, was_fine = rows[reference(relation)], rows[REASON].is_null()
                rows = self.parents.resolve(route, relation, rows, self._load_parents)
                if len(failed := references.filter(was_fine & rows[REASON].is_not_null())):
                    self.parents.known_rejects.references[relation].update(failed)
                    must_redo = True
            holds = self._waiting.pop(0)[1][HOLDS]
            if not must_redo:
                self._table(route).overwrite(rows.filter(holds))
        if must_redo:
            self.parents.dependents.spread(self.parents.known_rejects)
            raise Redo


def _aborted(route: TableRoute, key: str, id: str, reason: str) -> ConfigError:
    source = route.extraction.table.name
    cause = f"The row of '{source}' with the key {id} cannot go to '{route.name}': {reason}."
    return route.scope.job.config.error(key, cause, "Correct it, or use MARK_RECORD_AS_FAILED.")


def _as(outcome: str, rows: pl.DataFrame) -> pl.DataFrame:
    return rows.with_columns(NO_TEXT.alias(TARGET), pl.lit(outcome).alias(OUTCOME))


def _needs_stand_in(route: TableRoute, relation: Relation) -> bool:
    is_own = same_table(relation.parent.name, route.name)
    return relation.is_late and not relation.is_nullable and not is_own


def _without_late_parents(route: TableRoute, rows: pl.DataFrame) -> pl.DataFrame:
    """Give a row that waits for its parent NULL for now or, if it cannot be NULL, its own key."""
    for relation in route.relations:
        waits = rows[reference(relation)].is_not_null()
        if relation.is_nullable:
            rows = rows.with_columns(pl.when(~waits).then(n).alias(n) for n in relation.columns)
        elif waits.any() and not _needs_stand_in(route, relation):
            rows = assigned(rows, relation, rows.select(relation.key.names), waits)
    return rows


def _linked_among_themselves(route: TableRoute, rows: pl.DataFrame) -> pl.DataFrame:
    """Link each row to a parent that is inserted just before it, which spares an update."""
    order = pl.int_range(pl.len())
    if route.generates_key:  # DestinationTable.insert then writes the last row first
        order = (order + 1) % pl.len()
    for relation in route.relations:
        column, source_key = reference(relation), route.extraction.key
        if (
            relation.provider is route
            and relation.source_parent
            and relation.source_parent[1].names == source_key.names
            and relation.key.names == route.key.names
        ):
            parents = rows.select(ID, TARGET, order.alias(_ORDER)).unique(ID, keep="first")
            found = rows.select(column, own=order).join(
                parents, left_on=column, right_on=ID, how="left", maintain_order="left"
            )
            is_linked = (found[_ORDER] <= found["own"]).fill_null(False)
            rows = assigned(rows, relation, route.key.values(found[TARGET]), is_linked)
            rows = rows.with_columns(pl.when(~is_linked).then(column).alias(column))
    return rows
