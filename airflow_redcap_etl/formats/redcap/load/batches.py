"""The load step: one batch extracted, transformed and staged, all three at the same time."""

import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain

import polars as pl

from airflow_redcap_etl.core.background import one_ahead
from airflow_redcap_etl.core.errors import EtlError, counted
from airflow_redcap_etl.core.run import Result
from airflow_redcap_etl.databases.capabilities import Storage
from airflow_redcap_etl.engine.transaction import Transaction
from airflow_redcap_etl.formats.redcap.config import TaskConfig
from airflow_redcap_etl.formats.redcap.layouts import transform
from airflow_redcap_etl.formats.redcap.load import observations
from airflow_redcap_etl.formats.redcap.load.connections import Context, client_of, database_of
from airflow_redcap_etl.formats.redcap.load.history.recording import BatchRecorder
from airflow_redcap_etl.formats.redcap.load.keys import assign_keys, live_keys, reserve_keys
from airflow_redcap_etl.formats.redcap.load.plan import BatchCounts, Plan
from airflow_redcap_etl.formats.redcap.load.prefetch import Prefetcher
from airflow_redcap_etl.formats.redcap.load.preparing import load_of
from airflow_redcap_etl.formats.redcap.load.run_log import logged_under
from airflow_redcap_etl.formats.redcap.load.same_source import require_same_source
from airflow_redcap_etl.formats.redcap.load.staged_load import StagedLoad
from airflow_redcap_etl.formats.redcap.load.uploads import FileCopier
from airflow_redcap_etl.formats.redcap.replies import describe_bad_bytes
from airflow_redcap_etl.formats.redcap.tidy.transform import project_tables
from airflow_redcap_etl.formats.redcap.transform import Page, Transformed

MOST_BYTES_HELD = 64 << 20


class BatchReader:
    """Reads some of a task's records as rows for its tables, and counts them as they pass."""

    def __init__(
        self, context: Context, task: TaskConfig, plan: Plan, history: BatchRecorder | None = None
    ) -> None:
        self._plan, source = plan, plan.sources[task.name]
        self.counts = BatchCounts(rows=dict.fromkeys((t.name for t in source.schema.plans), 0))
        self.absent: list[str] = []
        self._bad_bytes: Counter[str] = Counter()
        self._context, self._task, self._source = context, task, source
        self._history = history

    def chunks(
        self, ids: Sequence[str], storage: Storage, when_fetched: Callable[[], None] = lambda: None
    ) -> Generator[Transformed, None, None]:
        context, task, source = self._context, self._task, self._source
        sharers = (
            1 if context.run.in_one_process else min(context.job.parallel_batches, source.batches)
        )
        client, started = client_of(context, task, sharers), time.process_time()
        require_same_source(context, client, self._plan, task.name, ids)
        if source.schema.project_rows and not context.run.batch:  # they go with the first batch
            chunk = project_tables(source.schema)
            self.counts.add(BatchCounts(rows={n: rows.height for n, rows in chunk.tables.items()}))
            yield chunk
        with Prefetcher.of(context).extraction(client, task, self._plan, ids) as extraction:
            made = map(partial(self._transform, storage), extraction.chunks(when_fetched))
            for chunk in one_ahead(made):
                if task.time_limit and time.process_time() - started > task.time_limit:
                    raise EtlError(
                        f"A batch passed the time_limit of {task.time_limit} s.", "Raise it."
                    )
                context.run.progress(self.counts.records, len(ids))
                yield chunk
            self.absent = extraction.absent
        if self._bad_bytes:
            context.log(describe_bad_bytes(self._bad_bytes, "the records"), "warning", task.name)
        if self.absent:
            requires_all = task.extracted_record_count_check
            why = "deleted during the run" if requires_all else "not delivered"
            records = (
                "1 record was" if len(self.absent) == 1 else f"{len(self.absent)} records were"
            )
            context.log(f"{records} {why}.", "warning", task.name)

    def _transform(self, storage: Storage, pages: list[Page]) -> Transformed:
        for page in pages:
            self._bad_bytes.update(page.bad_bytes)
        chunk = transform(self._source.schema, pages, storage)
        chunk = replace(chunk, observations=observations.rows_of(self._source, pages))
        if self._history:
            chunk = replace(chunk, history=self._history.fresh(pages))
        counts = BatchCounts(
            records=sum(len(page.record_ids) for page in pages),
            events=sum(page.rows for page in pages),
            rows={name: frame.height for name, frame in chunk.tables.items()},
            rejects=chunk.bad_values,
            warnings=chunk.warnings,
        )
        self.counts.add(counts)
        return chunk


def load_batch(context: Context, task: TaskConfig) -> Result:
    with logged_under(task):
        load = load_of(context, database_of(context, task))
        if task.name not in load.plan.sources:
            raise EtlError("This task was added during the run.", "Start a new run.")
        counts = _count_batch(load, task) if context.is_dry else _stage_batch(load, task)
    return {"records": counts.records, "rows": counts.rows, "rejects": counts.rejects}


def _count_batch(load: StagedLoad, task: TaskConfig) -> BatchCounts:
    context = load.context
    reader = BatchReader(context, task, load.plan)
    for _ in reader.chunks(
        load.plan.selected_ids(task.name, context.run.batch), load.db.capabilities.storage
    ):
        pass
    for text in reader.counts.warnings:
        context.log(text, "warning", task.name)
    for table, count in reader.counts.rows.items():
        context.log(f"Rows that would be loaded for table '{table}': {count}", task=task.name)
    load.destination.count_dry(reader.counts.rows, reader.counts.rejects)
    return reader.counts


def _stage_batch(load: StagedLoad, task: TaskConfig) -> BatchCounts:
    context, db, source = load.context, load.db, load.plan.sources[task.name]
    number, batch = source.schema.number, context.step.batch
    if done := load.destination.checkpoint(source.checkpoint, BatchCounts, batch):
        return done
    if batch >= source.batches:  # a run that has started over may need fewer
        return BatchCounts()
    with db.reading() as connection:

        def ids_of(name: str, batch: int) -> list[str]:
            return load.records.batch_ids(connection, load.plan.sources[name].schema.number, batch)

        ids = ids_of(task.name, batch)
        begin_next = Prefetcher.of(context).starter(context, load.plan, (task, batch), ids_of)
        kept_keys = live_keys(connection, load, source, batch)
        history = (
            BatchRecorder(load, connection, task.name, ids) if load.plan.keeps_history else None
        )
    reader, part = BatchReader(context, task, load.plan, history), f"{number:05}-{batch:05}"
    copier = FileCopier(load, task, ids) if task.files_to else None

    def stage(transaction: Transaction) -> BatchCounts:
        load.staging.begin_part(part)
        for chunk in transaction.awaiting(chunks):
            first_keys = reserve_keys(transaction, load, chunk)
            frames = assign_keys(chunk, source.schema, first_keys, kept_keys)
            tables = [(load.staging.layout.table(name), frame) for name, frame in frames.items()]
            reader.counts.guarded_cells += load.writer.write(transaction, tables, part)
            observations.stage(transaction.connection, load, chunk.observations)
            if history and chunk.history is not None:
                history.stage(transaction.connection, chunk.history, chunk.records, frames)
            transaction.rejects.stage(
                chunk.rejects.with_columns(source=pl.lit(number)), load.rejects
            )
        load.records.postpone(transaction.connection, number, reader.absent)
        if copier:
            load.records.fetch_again(transaction.connection, number, sorted(copier.incomplete))
        return reader.counts

    with closing(reader.chunks(ids, db.capabilities.storage, begin_next)) as coming:
        whole = copier.with_copies(coming) if copier else coming
        chunks = _read_ahead(whole) if db.capabilities.has_one_writer else whole
        counts = load.destination.commit_once(source.checkpoint, BatchCounts, stage, batch)
    assert counts
    rows = sum(counts.rows.values())
    amounts = f"{counted(counts.records, 'record')}, {counted(rows, 'row')}"
    text = f"Batch {batch + 1} of {source.batches}: {amounts}."
    context.log(text, task=task.name)
    return counts


def _read_ahead(chunks: Iterator[Transformed]) -> Iterator[Transformed]:
    """Read as much as memory allows now, since the only writer should not wait for REDCap."""
    held, size = deque[Transformed](), 0.0
    while size < MOST_BYTES_HELD and (chunk := next(chunks, None)):
        held.append(chunk)
        frames = (*chunk.tables.values(), chunk.rejects, chunk.observations, chunk.history)
        size += sum(frame.estimated_size() for frame in frames if frame is not None)
    return chain((held.popleft() for _ in range(len(held))), chunks)
