"""Requests a batch's first pages while the step before it is still at work.

Only steps that share an interpreter can do this. The pages count for nothing until the batch's own
step takes them, and a failure to fetch them is raised there.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from airflow_redcap_etl.formats.redcap.client import RedcapClient
from airflow_redcap_etl.formats.redcap.config import TaskConfig
from airflow_redcap_etl.formats.redcap.extraction import Extraction
from airflow_redcap_etl.formats.redcap.load.connections import Context, client_of
from airflow_redcap_etl.formats.redcap.load.history.designs import kept_columns
from airflow_redcap_etl.formats.redcap.load.plan import Plan, SourcePlan

Batch = tuple[TaskConfig, int]


class _Begun(NamedTuple):
    source: SourcePlan
    ids: Sequence[str]
    extraction: Extraction


class Prefetcher:
    """Keeps the one extraction that has begun before its step, and cancels it if no step comes."""

    def __init__(self) -> None:
        self._begun: _Begun | None = None

    @classmethod
    def of(cls, context: Context) -> "Prefetcher":
        resources = context.run.resources

        def keep() -> Prefetcher:
            resources.callback((made := cls())._cancel)
            return made

        return resources.once((context.job, "prefetcher"), keep)

    def extraction(
        self, client: RedcapClient, task: TaskConfig, plan: Plan, ids: Sequence[str]
    ) -> Extraction:
        """Return the extraction of these records, which may be under way."""
        begun, source = self._begun, plan.sources[task.name]
        # Pages that were fetched for an earlier plan may be older than this one's list of records.
        if begun and begun.source is source and begun.ids == ids:
            self._begun = None
            return begun.extraction
        size, requires_all = source.records_per_page, task.extracted_record_count_check
        stored = plan.stored.sources[task.name]
        # No table may depend on a column that history does not keep.
        kept = kept_columns(stored, source.schema) if plan.keeps_history else ()
        return Extraction(client, source.schema, source.exported, ids, size, requires_all, kept)

    def starter(
        self,
        context: Context,
        plan: Plan,
        after: Batch | None,
        ids_of: Callable[[str, int], Sequence[str]],
    ) -> Callable[[], None]:
        """Return a function, for any thread, that begins the batch after this one, or the first."""
        # A resumed run may have the next batch already, or a token that has yet to be checked.
        may_begin = context.run.in_one_process and not (context.is_dry or context.options.resume)
        if not (may_begin and (following := _next_batch(context, plan, after))):
            return lambda: None
        task, batch = following
        client, source = client_of(context, task), plan.sources[task.name]
        ids = ids_of(task.name, batch)

        def begin() -> None:
            extraction = self.extraction(client, task, plan, ids)
            self._cancel()
            self._begun = _Begun(source, ids, extraction)
            extraction.begin()

        return begin

    def _cancel(self) -> None:
        if begun := self._begun:
            begun.extraction.close()


def _next_batch(context: Context, plan: Plan, after: Batch | None) -> Batch | None:
    """Return the batch that is loaded next, if it is this plan's."""
    tasks = [task for task in context.job.tasks if task.endpoint]
    if after:
        task, batch = after
        if batch + 1 < plan.sources[task.name].batches:
            return task, batch + 1
        tasks = tasks[[each.name for each in tasks].index(task.name) + 1 :]
    return (tasks[0], 0) if tasks and tasks[0].name in plan.sources else None
