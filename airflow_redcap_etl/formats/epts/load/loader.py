"""Loads a range page by page. A page's rows, history and checkpoint commit together."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Literal

import polars as pl

from airflow_redcap_etl.core.background import one_ahead
from airflow_redcap_etl.core.errors import EtlError, counted
from airflow_redcap_etl.core.run import Result
from airflow_redcap_etl.engine.transaction import Transaction
from airflow_redcap_etl.formats.epts.job import Pass
from airflow_redcap_etl.formats.epts.load.attempt import PAGES_READ, RANGE_DONE, Attempt
from airflow_redcap_etl.formats.epts.load.history import History, slots
from airflow_redcap_etl.formats.epts.load.merge import Merge
from airflow_redcap_etl.formats.epts.load.output import write_part
from airflow_redcap_etl.formats.epts.load.ownership import written_tables
from airflow_redcap_etl.formats.epts.load.planning import Context, log, plan_of
from airflow_redcap_etl.formats.epts.load.ranges import (
    Schedule,
    Span,
    last_key,
    pages_of,
    ranges_of,
)
from airflow_redcap_etl.formats.epts.load.redo import KnownRejects, Redo
from airflow_redcap_etl.formats.epts.load.rejects import RejectedRows
from airflow_redcap_etl.formats.epts.plan.keys import ID, IS_PARTIAL, JOINED, OCCURRENCE, digest
from airflow_redcap_etl.formats.epts.plan.lookup import stacked
from airflow_redcap_etl.formats.epts.plan.routes import FileRoute, TableRoute, Unit

PAGES_PER_RANGE = 1_000_000  # a page's number is its range's times this, plus its own
Page = tuple[int, int, list[pl.DataFrame]]  # its number, its height, and the rows for each route


def load_batch(context: Context, pass_: Pass, group: str) -> Result:
    if context.is_dry:
        return _dry_run(context, pass_, group)
    if Attempt(context).has_verified(pass_):
        return {}
    if (schedule := context.home.checkpoint(f"schedule {pass_.name}", Schedule)) is None:
        raise EtlError("The operation has not been planned.", "Clear its plan task.")
    batches = schedule.get(group) or [[]]
    units = {unit.name: unit for unit in plan_of(context, pass_).units}
    read = 0
    for name, number in batches[context.run.batch or 0]:
        if name not in units:
            raise EtlError("The items have changed since this run began.", "Start a new run.")
        read += Loader(context, pass_, units[name]).load_range(number)
    return {"read": read}


def _mapped(unit: Unit, number: int, span: Span, read_whole: Collection[str] = ()) -> Page:
    rows = unit.extraction.read(*span.where(unit.extraction))
    if read_whole and (is_wanted := rows[ID].is_in(read_whole)).any():
        whole = unit.extraction.read_again(rows[ID].filter(is_wanted).unique())
        if unit.table_routes == unit.routes:
            rows = stacked([rows.filter(~is_wanted), whole])
        else:  # a file would get the other repeats a second time
            unread = whole.join(rows, [ID, JOINED], "anti")[ID]
            rows = rows.with_columns(pl.col(ID).is_in(unread.implode()).alias(IS_PARTIAL))
    return number, rows.height, [route.mapping.apply(rows) for route in unit.routes]


def _dry_run(context: Context, pass_: Pass, group: str) -> Result:
    read = 0
    for unit in plan_of(context, pass_).units:
        if unit.group == group:
            spans = pages_of(unit.extraction, Span(), context.job.rows_per_commit(pass_.operation))
            count = sum(_mapped(unit, 0, span)[1] for span in spans)
            names = ", ".join(str(route.name) for route in unit.routes)
            text = f"{counted(count, 'row')} read and mapped for {names}."
            log(context, f"{unit.extraction.table.name}: {text}")
            context.home.count_dry({str(route.name): count for route in unit.routes})
            read += count
    return {"read": read}


class Loader:
    def __init__(self, context: Context, pass_: Pass, unit: Unit) -> None:
        self.context, self.pass_, self.unit = context, pass_, unit
        self.operation, self.extraction = pass_.operation, unit.extraction
        self.attempt = Attempt(context)
        self.token = self.attempt.token
        self.history = History(context, pass_) if unit.table_routes else None
        self.rejects = RejectedRows()
        self.known_rejects = KnownRejects()
        self.tables = written_tables(plan_of(context, pass_))

    def load_range(self, number: int) -> int:
        """Load a range's remaining pages, and return the number of rows read."""
        name, attempt = self.unit.name, self.attempt
        if number in attempt.all(RANGE_DONE + name, bool):
            return 0
        pages = dict(enumerate(self._pages(number), start=number * PAGES_PER_RANGE))
        is_in_key_order = self.extraction.ordering[:1] in ([], self.extraction.key_columns[:1])
        if len(pages) > 1 and not is_in_key_order:
            text = "queryOrderingInfo sorts each page by itself."
            self._log(f"{text} A larger rows_per_commit sorts more.", "warning")
        done = attempt.all(PAGES_READ + name, int)
        left = [page for page in pages.items() if page[0] not in done]
        if self.operation.action_type == "DELETE":
            left.reverse()
        before = processed = sum(done.values())
        total, limit = self._total(), self.operation.row_limit
        read_whole = self._rejects_to_read_whole()
        coming: Iterator[Page] = (_mapped(self.unit, *page, read_whole) for page in left)
        if len(left) > 1 and not self.extraction.scope.reads_destination:
            coming = one_ahead(coming)
        for count, page in enumerate(coming, start=1):
            if limit is not None and processed >= limit:
                break
            self._commit(*page)
            processed += page[1]
            self.context.run.progress(count, len(left))
        attempt.once(RANGE_DONE + name, bool, lambda: True, number)
        self._log(f"{processed:,} of {counted(total, 'row')} read.")
        return processed - before

    def _rejects_to_read_whole(self) -> list[str]:
        """Return the keys of earlier rejects, if a period may select only some of a row's repeats.

        Loading those alone would take the rejects of the others off the record.
        """
        context, routes = self.context, self.unit.routes
        has_period = context.window.previous_cutoff or context.options.is_backfill
        if not (has_period and self.extraction.repeats_rows):
            return []
        with context.home.reading() as snapshot:
            return [id for route in routes for id in self.rejects.earlier(snapshot, route)]

    def _log(self, text: str, level: Literal["info", "warning"] = "info") -> None:
        log(self.context, f"{self.extraction.table.name}: {text}", level)

    def _pages(self, number: int) -> list[Span]:
        """Return a range's pages. The last key is fixed once, as an item may add to its source."""
        name, attempt = self.unit.name, self.attempt
        span = ranges_of(self.context, self.pass_, self.unit)[number]
        last = attempt.once(f"last {name}", list[str | None], lambda: [last_key(self.extraction)])
        span = span._replace(up_to=span.up_to or last[0])
        rows = self.context.job.rows_per_commit(self.operation)
        return attempt.once(
            f"pages {name}", list[Span], lambda: pages_of(self.extraction, span, rows), number
        )

    def _total(self) -> int:
        operation, name = self.operation, f"total {self.unit.name}"
        if operation.total_avaliable_records_to_process is not None:
            return operation.total_avaliable_records_to_process
        if operation.total_count_strategy == "USE_MAX_RECORD_ID_AS_COUNT":
            last = last_key(self.extraction) or "0"
            if last.isdecimal():
                return int(last)
        if operation.total_count_strategy == "COUNT_ALWAYS":
            name += f" {digest(self.context.run.id)}"
        return self.attempt.once(name, int, self.extraction.count)

    def _commit(self, number: int, height: int, mapped: list[pl.DataFrame]) -> None:
        rows = dict(zip(self.unit.routes, mapped, strict=True))
        files = [route for route in self.unit.routes if isinstance(route, FileRoute)]

        def write(transaction: Transaction) -> None:
            for table_route in self.unit.table_routes:
                self._merge(table_route, rows[table_route], transaction)
            for route in files:
                self.rejects.record(transaction, route, rows[route])
            for route in files:
                # No other run can take the turn from here until the transaction ends.
                self.context.home.require_turn(transaction.connection)
                write_part(self.context, self.token, route, number, rows[route])

        self._commit_once(PAGES_READ + self.unit.name, number, height, write)

    def _commit_once(
        self, name: str, number: int, height: int, write: Callable[[Transaction], None]
    ) -> None:
        """Commit a page with its height, trying it again for as long as it finds new rejects."""

        def work(transaction: Transaction) -> int:
            write(transaction)
            return height

        while True:
            with suppress(Redo):
                self.attempt.commit_once(name, int, work, number)
                return

    def retry(self, route: TableRoute) -> None:
        """Load the rows that earlier runs rejected and that this one has not read."""
        history, name = self.history, _retry_name(route)
        assert history
        number = len(self.attempt.all(name, int))
        with self.context.home.reading() as snapshot:
            ids = history.rejects.earlier(snapshot, route)
        ids = ids.gather(slots(ids).arg_sort())
        for some in ids.to_frame().iter_slices(self.context.job.rows_per_commit(self.operation)):
            with history.db.reading() as connection:
                entries = history.entries(connection, route, some[ID])
            read = entries.filter(pl.col(OCCURRENCE) > 0)[ID]  # a parent is fetched without repeats
            unread = some[ID].filter(~some[ID].is_in(read.implode()))
            for batch in self.extraction.batches(unread) if len(unread) else ():
                if (rows := self.extraction.read_again(batch)).height:
                    write = partial(self._merge, route, route.mapping.apply(rows))
                    self._commit_once(name, number, rows.height, write)
                    number += 1

    def _merge(self, route: TableRoute, rows: pl.DataFrame, transaction: Transaction) -> None:
        assert self.history
        transaction.ownership.require(self.tables)
        Merge(transaction, self.history, self.known_rejects).load(route, rows)


def retry_rejects(context: Context, pass_: Pass) -> None:
    """Try earlier runs' rejects again, after every item, as their parents may have arrived."""
    if context.options.is_backfill:  # which keeps to its interval
        return
    for unit in chain(*plan_of(context, pass_).schedule().values()):
        for route in unit.table_routes:
            Loader(context, pass_, unit).retry(route)


def retried(context: Context, route: TableRoute) -> int:
    """Return how many earlier rejects this attempt has read again."""
    return sum(Attempt(context).all(_retry_name(route), int).values())


def _retry_name(route: TableRoute) -> str:
    return f"retried {route.number}"
