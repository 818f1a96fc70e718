"""The net changes between two loads, in the columns of redcap_changes."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import polars as pl

from airflow_redcap_etl.core.cuts import Point
from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.core.groups import in_groups
from airflow_redcap_etl.engine.dataset import Column, Table
from airflow_redcap_etl.formats.redcap.load.connections import Context, loaded_databases
from airflow_redcap_etl.formats.redcap.load.history.changes import CHANGE_COLUMNS, Comparison, Place
from airflow_redcap_etl.formats.redcap.load.history.points import find_load
from airflow_redcap_etl.formats.redcap.load.history.store import (
    HistoryStore,
    PastLoad,
    held_history,
    in_natural_order,
)
from airflow_redcap_etl.formats.redcap.load.history.tables import CHANGES, LOADS

ROWS_A_FRAME = 20_000
_COLUMNS = pl.Schema(
    [
        *CHANGE_COLUMNS.items(),
        ("run_id", pl.String()),
        ("loaded_at", pl.Datetime("us")),
        ("source", pl.Int64()),
    ]
)


@contextmanager
def net_changes(
    context: Context, since: Point, until: Point | None, record: str | None
) -> Iterator[Table]:
    """Open a table of how the later point differs from the earlier, each value in one row."""
    with ExitStack() as stack:
        spans = []
        for database in loaded_databases(context):
            store = stack.enter_context(held_history(database.db, context.job.id))
            first, last = find_load(store, since).load, find_load(store, until).load
            if first.number > last.number:
                raise EtlError("--from is later than --to.", "Swap them.")
            spans.append((store, first, last))
        if record and not any(_knows(store, record) for store, _, _ in spans):
            context.log("History has no record with this id.", "warning")

        def read(names: Sequence[str]) -> Iterator[pl.DataFrame]:
            rows = (
                row
                for store, first, last in spans
                for source in store.sources(last)
                for row in _rows(store, source, first, last, record)
            )
            for some in in_groups(rows, ROWS_A_FRAME):
                yield pl.DataFrame(some, _COLUMNS, orient="row").select(names)

        yield Table(str(CHANGES.name), tuple(Column(*each) for each in _COLUMNS.items()), read)


def _knows(store: HistoryStore, record: str) -> bool:
    found = (v for n in store.sources(store.latest) for v in store.versions(n, [record], 0))
    return any(each.text or each.undos for each in found)


def _rows(
    store: HistoryStore, source: int, first: PastLoad, last: PastLoad, only: str | None
) -> Iterator[tuple[Any, ...]]:
    within = store.loads(LOADS.c.load_number.between(first.number, last.number))
    loads, packer = {load.number: load for load in within}, store.packer(source, store.latest)

    @cache
    def comparison(before: int, after: int) -> Comparison:
        return Comparison(*(store.sources(loads[n]).get(source) for n in (before, after)))

    ids = {only} if only else store.changed_ids(source, first.number, last.number)
    for each in store.versions(source, in_natural_order(ids), first.number):
        rows = new = each.rows(packer, last.number)
        undos = [(number, undo) for number, undo in each.undos if number <= last.number]
        seen_by: dict[Place, int] = {}  # the last load that changed each value
        for number, undo in undos:
            rows, later = undo.applied_to(rows), rows
            if len(undos) > 1:
                for place in comparison(number - 1, number).changes(each.record, rows, later):
                    seen_by.setdefault(place, number)
        changes = comparison(first.number, last.number).changes(each.record, rows, new)
        for place, change in changes.items():
            load = loads[seen_by.get(place, undos[0][0])]
            yield each.record, *change, load.run_id, load.time.replace(tzinfo=None), source
