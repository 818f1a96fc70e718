"""The steps of an epts-etl process. Their work is in ``load``, imported only when one runs."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from airflow_redcap_etl.core.errors import EtlError, raise_on_errors
from airflow_redcap_etl.core.process import MappedStep, Step
from airflow_redcap_etl.core.run import Message, Result, Run, Window
from airflow_redcap_etl.core.status import RunRecord
from airflow_redcap_etl.engine.nested import run_nested
from airflow_redcap_etl.engine.steps import Finish, JobStep, Start
from airflow_redcap_etl.formats.epts.config.model import Item
from airflow_redcap_etl.formats.epts.job import EptsJob, Pass

if TYPE_CHECKING:
    from airflow_redcap_etl.engine.transaction import Snapshot, Transaction
    from airflow_redcap_etl.formats.epts.load.planning import Context


def lacks_destination(job: EptsJob, run: Run) -> bool:
    """Say whether the job's destination is still to be made by its script."""
    from airflow_redcap_etl.engine.context import RunContext
    from airflow_redcap_etl.formats.epts.load.planning import awaits_database

    return awaits_database(RunContext(job, run))


@dataclass(frozen=True, kw_only=True)
class EptsFinish(Finish[EptsJob]):
    """Ends one job. The next job's first step calls it, and so does the process's last."""

    def on_success(self, context: "Context", transaction: "Transaction") -> None:
        from airflow_redcap_etl.formats.epts.load.reruns import mark_finished

        mark_finished(context, transaction)

    def release_runs(
        self, context: "Context", snapshot: "Snapshot", expired: Sequence[RunRecord]
    ) -> Sequence[RunRecord]:
        """Keep backfills, as their part of the history is found by their windows."""
        return [run for run in expired if run.mode != "backfill"]

    def run(self, run: Run) -> Result:
        if self.job.own_run(run).options.dry_run:
            return {"scope": "dry", "cutoff": None}
        if not run.failed:
            return super().run(run)
        with suppress(EtlError):  # the config or the database may be why it failed
            if not lacks_destination(self.job, run):
                super().run(run)
        return {}


@dataclass(frozen=True, kw_only=True)
class EptsStart(Start[EptsJob]):
    """Creates a missing destination, waits for its turn, and begins or carries on an attempt."""

    parent: EptsFinish | None = field(default=None, repr=False)

    def check(self, context: "Context") -> None:
        from airflow_redcap_etl.formats.epts.checks import file_problems

        raise_on_errors(file_problems(self.job))

    def window(self, context: "Context") -> Window:
        from airflow_redcap_etl.formats.epts.load.planning import new_window

        return new_window(context)

    def perform(self, context: "Context") -> Result:
        from airflow_redcap_etl.formats.epts.load.reruns import begin

        return begin(context)

    def run(self, run: Run) -> Result:
        from airflow_redcap_etl.engine.context import RunContext
        from airflow_redcap_etl.formats.epts.load.planning import destination_of, source_of
        from airflow_redcap_etl.formats.epts.load.user_sql import create_destination

        if self.parent:  # so that a child's failure is not its parent's
            self.parent.run(run)
        run = self.job.own_run(run)
        context = RunContext(self.job, run)
        try:
            source_of(context)
            destination_of(context)
        except EtlError:
            self.check(context)  # which names every problem, where this is only the first
            raise
        if not run.options.dry_run and lacks_destination(self.job, run):
            self.check(context)
            create_destination(context)
        return super().run(run)


class EptsStep(JobStep[EptsJob]):
    def run(self, run: Run) -> Result:
        run = self.job.own_run(run)
        if run.options.dry_run and lacks_destination(self.job, run):
            return self.skipped()
        return super().run(run)


class Startup(EptsStep):
    """Runs the startup scripts on the source."""

    kind = "sql"
    retryable = False

    def perform(self, context: "Context") -> Result:
        from airflow_redcap_etl.formats.epts.load.user_sql import run_startup_scripts

        return run_startup_scripts(context)


@dataclass(frozen=True, kw_only=True)
class PassStep(EptsStep):
    pass_: Pass


@dataclass(frozen=True, kw_only=True)
class Plan(PassStep):
    """Expands and checks the items, creates missing tables, and cuts the keys into ranges."""

    loads: dict[str, str]  # an item's group -> the id of its step

    kind = "plan"

    def skipped(self) -> Result:
        return {"batches": dict.fromkeys(self.loads.values(), 1)}

    def perform(self, context: "Context") -> Result:
        from airflow_redcap_etl.formats.epts.load.ranges import plan_ranges

        counts = plan_ranges(context, self.pass_)
        return {"batches": {step: counts.get(group) or 1 for group, step in self.loads.items()}}


@dataclass(frozen=True, kw_only=True)
class Load(PassStep, MappedStep):
    """Reads, maps and writes one key range."""

    group: str

    kind = "load"

    def perform(self, context: "Context") -> Result:
        from airflow_redcap_etl.formats.epts.load.loader import load_batch

        return load_batch(context, self.pass_, self.group)


class Verify(PassStep):
    """Completes the files, and accounts for every row that was read."""

    kind = "verify"

    def perform(self, context: "Context") -> Result:
        from airflow_redcap_etl.formats.epts.load.verify import verify

        return verify(context, self.pass_)


class ChangeSource(PassStep):
    """Deletes, moves or marks the source's rows, once the destination has committed them."""

    kind = "change_source"

    def perform(self, context: "Context") -> Result:
        from airflow_redcap_etl.formats.epts.load.source_changes import change_source

        return change_source(context, self.pass_)


class Finalize(EptsStep):
    """Runs the finalizer, and sums up the job's outcomes."""

    kind = "finalize"
    retryable = False

    def perform(self, context: "Context") -> Result:
        from airflow_redcap_etl.formats.epts.load.copies import total_outcomes
        from airflow_redcap_etl.formats.epts.load.reruns import finalize

        return total_outcomes(context) if self.job.is_dynamic else finalize(context)


class ListCopies(EptsStep):
    """Reads which rows the dynamic source has."""

    kind = "plan"

    def skipped(self) -> Result:
        return {"batches": {f"{self.job.prefix}copy": 1}}

    def perform(self, context: "Context") -> Result:
        from airflow_redcap_etl.formats.epts.load.copies import list_copies

        return {"batches": {f"{self.job.prefix}copy": list_copies(context) or 1}}


@dataclass(frozen=True, kw_only=True)
class Copy(EptsStep, MappedStep):
    """Runs the whole process for one row of the dynamic source."""

    kind = "copy"

    def perform(self, context: "Context") -> Result:
        from airflow_redcap_etl.formats.epts.load.copies import run_copy

        return run_copy(context, lambda job: run_nested(*_steps_of_job(job), context.run))


@dataclass(frozen=True, kw_only=True)
class FinishAll(Step):
    """Ends the process and its children, and sums them up."""

    finishes: tuple[EptsFinish, ...] = field(repr=False)

    kind = "finish"
    may_wait = True
    is_final = True

    def run(self, run: Run) -> Result:
        from airflow_redcap_etl.engine.destination import dry_counts
        from airflow_redcap_etl.formats.epts.load import outcomes

        ends = [finish.run(run) for finish in self.finishes]
        if run.failed:
            return {}
        scopes = {end["scope"] for end in ends}
        if "dry" in scopes:
            run.log(Message("This was a dry run: nothing was written."))
        results = (run.results.get(f"{each.job.prefix}finalize") or {} for each in self.finishes)
        total = outcomes.total(result.get("outcomes", {}) for result in results)
        for table, counts in total.items():
            run.log(Message(outcomes.equation(table, counts)))
        result = outcomes.as_result(total)
        if scopes == {"dry"}:
            result["rows"] = dry_counts(run).rows
        if rejects := result["rejects"]:
            run.log(Message(f"Rows rejected: {rejects:,}. See _etl_rejects.", "warning"))
        scope = next((each for each in ("partial", "complete", "dry") if each in scopes), "skipped")
        return result | {"scope": scope, "cutoff": ends[0]["cutoff"] if ends else None}


def steps_of(jobs: tuple[EptsJob, ...]) -> tuple[Step, ...]:
    """Return the steps of a process and of its children, each after the one before."""
    steps: list[Step] = []
    finishes: list[EptsFinish] = []
    for job in jobs:
        own, finish = _steps_of_job(job, finishes[-1] if finishes else None)
        steps += own
        finishes.append(finish)
    last = finishes[-1].after if finishes else ()
    return (*steps, FinishAll(id="finish", after=last, finishes=tuple(finishes)))


def _steps_of_job(job: EptsJob, parent: EptsFinish | None = None) -> tuple[list[Step], EptsFinish]:
    steps: list[Step] = []

    def add(
        kind: type[JobStep[EptsJob]], name: str, after: tuple[str, ...], **own: Any
    ) -> tuple[str, ...]:
        steps.append(kind(id=job.prefix + name, after=after, job=job, **own))
        return (steps[-1].id,)

    def ending(after: tuple[str, ...]) -> tuple[list[Step], EptsFinish]:
        last = add(Finalize, "finalize", after)
        return steps, EptsFinish(id="finish", after=last, job=job, steps=tuple(steps[1:]))

    begun = add(EptsStart, "start", parent.after if parent else (), parent=parent)
    if job.is_dynamic:
        listed = add(ListCopies, "list_copies", begun)
        return ending(add(Copy, "copy", listed, planned_by=listed[0]))
    if job.startup_scripts:
        begun = add(Startup, "startup", begun)
    ends: dict[str | None, tuple[str, ...]] = {None: begun}
    for each in job.passes:
        names = {group: f"{each.name}.{group}.load" for group in each.items}
        loads = {group: job.prefix + name for group, name in names.items()}
        if each.operation.only_prepares:
            ends[each.name] = add(Plan, f"{each.name}.plan", ends[each.after], pass_=each, loads={})
            continue
        loaded: dict[Item | None, tuple[str, ...]] = {}
        last = plan = add(Plan, f"{each.name}.plan", ends[each.after], pass_=each, loads=loads)
        for group, item in each.items.items():
            mapping = {"planned_by": plan[0], "max_parallel": each.tasks_at_once(item)}
            after = loaded.get(getattr(item, "parent", None), plan) if each.is_parallel else last
            last = loaded[item] = add(Load, names[group], after, pass_=each, group=group, **mapping)
        last = add(Verify, f"{each.name}.verify", tuple(loads.values()) or plan, pass_=each)
        if each.operation.deletes_source:
            last = add(ChangeSource, f"{each.name}.delete_source", last, pass_=each)
        elif any(item.source.track_processing_state for item in each.items.values()):
            last = add(ChangeSource, f"{each.name}.update_source", last, pass_=each)
        ends[each.name] = last
    parents = {each.after for each in job.passes}
    return ending(tuple(end[0] for name, end in ends.items() if name not in parents))
