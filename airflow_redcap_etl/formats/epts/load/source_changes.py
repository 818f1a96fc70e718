"""Deletes, moves or tracks source rows. It runs last, as parents must stay while children load."""

from collections import Counter
from contextlib import ExitStack
from functools import partial

import polars as pl
import sqlalchemy as sa

from airflow_redcap_etl.core.errors import counted
from airflow_redcap_etl.core.run import Result
from airflow_redcap_etl.databases.reflection import share_one_writer
from airflow_redcap_etl.databases.rows import fetch
from airflow_redcap_etl.formats.epts.job import Pass
from airflow_redcap_etl.formats.epts.load.digests import Digests
from airflow_redcap_etl.formats.epts.load.history import History
from airflow_redcap_etl.formats.epts.load.key_map import KeyMap
from airflow_redcap_etl.formats.epts.load.outcomes import ABSENT, REJECTED
from airflow_redcap_etl.formats.epts.load.ownership import require_own_tables
from airflow_redcap_etl.formats.epts.load.planning import Context, log, plan_of
from airflow_redcap_etl.formats.epts.load.processing_state import (
    FAILED,
    LOADED,
    NOT_LOADED,
    PARTLY_LOADED,
    ProcessingState,
)
from airflow_redcap_etl.formats.epts.load.rejects import reject_reasons
from airflow_redcap_etl.formats.epts.load.table import DestinationTable, delete_rows
from airflow_redcap_etl.formats.epts.plan.keys import (
    DIGEST,
    ID,
    OUTCOME,
    REASON,
    SKIPPED,
    Key,
    row_digests,
)
from airflow_redcap_etl.formats.epts.plan.lookup import FOUND, Lookup, among, stacked
from airflow_redcap_etl.formats.epts.plan.planner import Plan
from airflow_redcap_etl.formats.epts.plan.relations import same_table
from airflow_redcap_etl.formats.epts.plan.routes import Unit

# The statuses of the rows that each afterEtlActionType takes out of the source.
_LEAVING = {
    "DELETE": [LOADED],
    "MOVE_TO_STAGE_AREA_ON_SUCCESS": [LOADED, NOT_LOADED],
    "MOVE_TO_STAGE_AREA": [LOADED, NOT_LOADED, PARTLY_LOADED, FAILED],
}


def change_source(context: Context, pass_: Pass) -> Result:
    if context.is_dry:
        return {}
    plan = plan_of(context, pass_)
    require_own_tables(context, plan)
    tables = [_SourceTable(context, plan, unit) for unit in plan.changing_source[::-1]]
    deleted = 0
    while True:  # a row may be free once its children are gone
        counts = sum((table.change() for table in tables), Counter[str]())
        deleted += counts["deleted"]
        if not (counts["deleted"] and counts["held"]):
            break
    if pass_.operation.deletes_source:
        verb = "Moved" if pass_.operation.moves_source else "Deleted"
        log(context, f"{verb} {counted(deleted, 'row')} from the source.")
    if held := counts["held"]:
        text = f"The source keeps {counted(held, 'row')} that other rows there refer to."
        log(context, text, "warning")
    if edited := counts["edited"]:
        text = f"The source keeps {counted(edited, 'row')} that may differ from what was loaded."
        log(context, text, "warning")
    return {"deleted": deleted}


class _SourceTable:
    """One item's source table. A row counts as loaded only if no item that reads it has failed."""

    def __init__(self, context: Context, plan: Plan, unit: Unit) -> None:
        self.context, self.plan, self.unit = context, plan, unit
        self.history, self.extraction = History(context, plan.pass_), unit.extraction
        self.db, self.table = unit.extraction.reader.db, unit.extraction.table
        routes = (route for each in plan.units for route in each.table_routes)
        self._readers = [route for route in routes if route.extraction.has_ids_of(self.extraction)]
        action = plan.operation.after_etl_action_type
        self._leaving = [] if unit.parent else _LEAVING.get(action, [])
        self._errors = self._read_errors()

    def _read_errors(self) -> pl.DataFrame:
        """Return why a row was rejected, or one of its child items' rows."""
        errors: dict[str, str] = {}
        for route in (route for unit in self.plan.units for route in unit.routes):
            with self.context.home.reading() as snapshot:
                reasons = reject_reasons(snapshot, route)
            ids = pl.Series(list(reasons), dtype=pl.String)
            for id, own in route.extraction.belonging_to(self.extraction, ids) if reasons else ():
                errors.setdefault(own, reasons.get(id, "a row that belongs to it is rejected"))
        return pl.DataFrame([*errors.items()], {ID: pl.String, REASON: pl.String}, orient="row")

    def change(self) -> Counter[str]:
        """Change its rows, and count those deleted, still referred to, and edited."""
        counts: Counter[str] = Counter()
        for entries in self.history.pages(self.unit.table_routes[0], "AND occurrence = 1"):
            placed = self._placed(entries[ID])
            states = self._states(placed)
            if not self.extraction.is_tracked:
                states = states.filter(pl.col(OUTCOME).is_in(self._leaving))
            ids = entries[ID].filter(entries[ID].is_in(states[ID].implode()))
            for some in self.extraction.batches(ids):
                counts.update(self._change_batch(some, states, placed))
        return counts

    def _placed(self, ids: pl.Series) -> pl.DataFrame:
        """Return the rows' outcomes in every destination, each with the digest that it took."""
        with self.history.db.reading() as connection:
            return pl.concat(
                self.history.entries(connection, route, ids).join(
                    Digests(DestinationTable(self.history.db, connection, route)).stored(ids),
                    ID,
                    "left",
                )
                for route in self._readers
                if route.extraction.digested == self.extraction.digested
            )

    def _states(self, placed: pl.DataFrame) -> pl.DataFrame:
        """Return each row's status as its outcome, and its error as its reason."""
        is_refused = pl.col(OUTCOME).is_in([REJECTED, ABSENT])
        is_taken = ~is_refused & (pl.col(OUTCOME) != SKIPPED)
        rows = placed.group_by(ID).agg(refused=is_refused.any(), taken=is_taken.any())
        usual = pl.when("refused").then(pl.lit("the destination has not taken the row"))
        rows = rows.join(self._errors, ID, "left").with_columns(pl.col(REASON).fill_null(usual))
        good = pl.when("taken").then(pl.lit(LOADED)).otherwise(pl.lit(NOT_LOADED))
        bad = pl.when("taken").then(pl.lit(PARTLY_LOADED)).otherwise(pl.lit(FAILED))
        status = pl.when(pl.col(REASON).is_null()).then(good).otherwise(bad)
        return rows.select(ID, REASON, status.alias(OUTCOME))

    def _change_batch(
        self, ids: pl.Series, states: pl.DataFrame, placed: pl.DataFrame
    ) -> dict[str, int]:
        """Change some rows. The source commits only while the run has its turn."""
        home, db, table = self.context.home, self.db, self.table
        is_shared = share_one_writer(db, home.db)
        with ExitStack() as stack:
            transaction = stack.enter_context(home.transaction()) if is_shared else None
            connection = (
                transaction.connection if transaction else stack.enter_context(db.transaction())
            )
            rows = self._locked(connection, ids).join(states, ID, maintain_order="left")
            copies = rows.filter(pl.col(REASON).is_null()).select(ID, DIGEST).join(placed, ID)
            edited = copies.filter(pl.col(DIGEST).ne_missing(pl.col(f"{DIGEST}_right")))
            same, leaves = rows.join(edited, ID, "anti"), pl.col(OUTCOME).is_in(self._leaving)
            free = self._unreferenced(connection, leaving := same.filter(leaves))
            now = self.context.job.local(self.context.started_at)
            state = ProcessingState(self.extraction, connection, now)
            state.track(same.filter(~leaves))
            if self.plan.operation.moves_source:
                state.copy_to_stage(free)
            if free.height:
                delete_rows(db, connection, table, free.select(self.extraction.key.names))
            # The source may give their keys to new rows.
            gone = ids.filter(~ids.is_in(rows.join(free, ID, "anti")[ID].implode()))
            transaction = transaction or stack.enter_context(home.transaction(exclusive=True))
            for route in self._readers:
                destination = DestinationTable(home.db, transaction.connection, route)
                Digests(destination).forget(gone)
                KeyMap(destination).forget(gone)
            if not is_shared:
                home.require_turn(transaction.connection)
                with transaction.waiting():
                    connection.commit()
        held, changed = leaving.height - free.height, rows.height - same.height
        return {"deleted": free.height, "held": held, "edited": changed}

    def _locked(self, connection: sa.Connection, ids: pl.Series) -> pl.DataFrame:
        """Return the rows with their digests. Nobody can edit them until the transaction ends."""
        db, key = self.db, self.extraction.key
        plain = sa.select(sa.literal_column("1", sa.Integer))
        lock = str(plain.with_for_update().compile(db.engine)).removeprefix(str(plain))
        select = f"SELECT {db.quote_all(self.extraction.digested)} FROM {db.quote(self.table.name)}"
        queries = (f"{select} WHERE {where}{lock}" for where in among(db, key.values(ids)))
        rows = stacked([fetch(db, connection, sql) for sql in queries])
        return rows.with_columns(key.text(rows.select(key.names)).alias(ID), row_digests(rows))

    def _unreferenced(self, connection: sa.Connection, free: pl.DataFrame) -> pl.DataFrame:
        """Return the rows that no other refers to, as a cascade would delete a rejected child."""
        db, table = self.db, self.table
        children = {each.extraction.table.name: each.extraction.table for each in self.plan.routes}
        for child in children.values():
            for link in (key for key in child.foreign_keys if same_table(key.parent, table.name)):
                also = []
                if child.name == table.name and len(link.columns) == 1:  # it may refer to itself
                    also = [f"{db.quote(link.columns[0])} <> {db.quote(link.parent_columns[0])}"]
                lookup = Lookup.by_columns(db, child.name, link.columns, link.columns, also)
                values = free.select(Key.of(table, link.parent_columns).names)
                found = lookup.first_rows(values, partial(fetch, db, connection))
                free = free.filter(~found[FOUND])
        return free
