"""What the engine does around the steps of a run: starting it, recording each step, ending it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import msgspec
import sqlalchemy as sa

from airflow_redcap_etl.core.errors import BusyError, EtlError, SupersededError, error_text, listed
from airflow_redcap_etl.core.process import MappedStep, Step
from airflow_redcap_etl.core.run import Message, Result, Run, Window, utc_now
from airflow_redcap_etl.core.status import Outcome
from airflow_redcap_etl.core.tree import matches
from airflow_redcap_etl.databases.staging import DiskFullError
from airflow_redcap_etl.engine.context import RunContext
from airflow_redcap_etl.engine.destination import dry_counts
from airflow_redcap_etl.engine.job import Job
from airflow_redcap_etl.engine.recovery import drop_staging, free_disk, recover_interrupted
from airflow_redcap_etl.engine.run_leases import NotBegunError, RunLeases
from airflow_redcap_etl.engine.transaction import COUNTS, Counts, StepKey, Transaction
from airflow_redcap_etl.state.runs import StoredRun
from airflow_redcap_etl.state.store import StateStore

STEP = "step "  # begins the name of the checkpoint that holds a step's progress
UNRECORDED = (
    "A task was killed, skipped or marked as failed before it could record why. See the run's log."
)
Context = RunContext[Any]
Work = Callable[[Context], Result]


class Progress(msgspec.Struct, frozen=True):
    result: Result | None = None  # once the step is done
    repeat: int = 0


def start(
    job: Job,
    run: Run,
    step_id: str,
    check: Callable[[Context], None],
    window_of: Callable[[Context], Window],
    work: Work,
) -> Result:
    """Take the run's turn, record it, and fix its window."""
    if run.options.dry_run:
        context = RunContext(job, run, StepKey(step_id))
        check(context)
        return window_of(context).as_result() | work(context)
    leases = RunLeases.of(job, run)
    # Bad input must not create state tables. Where they exist, its error is recorded in them.
    if is_new := not all(home.is_installed() for home in leases.homes):
        check(RunContext(job, run))
    try:
        leases.take(may_begin=True)
    except DiskFullError:
        free_disk(leases)
        leases.take(may_begin=True)

    def begin(context: Context) -> Result:
        window = window_of(context)
        for home in context.homes:
            with home.transaction() as transaction:
                transaction.describe_run(**vars(window))
        return window.as_result() | work(_context(leases, run, context.step))

    with _recording_failure(leases, run, step_id):
        recover_interrupted(leases)
        drop_staging(leases, keep_own=True)
        if not is_new:
            check(_context(leases, run, StepKey(step_id), leases.record))
    return run_step(job, run, step_id, begin, is_first=True)


def run_step(
    job: Job,
    run: Run,
    step_id: str,
    work: Work,
    *,
    skipped: Result | None = None,
    is_repeatable: bool = False,
    is_first: bool = False,
) -> Result:
    """Do a step's work within the run's turn, unless the run has done it already."""
    key = StepKey(step_id, run.batch or 0)
    if run.options.dry_run:
        return work(RunContext(job, run, key))
    leases = RunLeases.of(job, run)
    leases.take(may_begin=False)
    with _recording_failure(leases, run, step_id):
        context = _context(leases, run, key)
        if context.is_skipped or not (is_first or _is_chosen(step_id, context)):
            return skipped or {}
        context.pin_source("list of destinations", *(h.db.address.place for h in context.homes))
        progress = context.home.checkpoint(STEP + step_id, Progress, key.batch) or Progress()
        if progress.result is not None:
            if run.options.resume or not is_repeatable:
                return progress.result
            progress = _reopen(context, progress)
        context = _context(leases, run, replace(key, repeat=progress.repeat), context.record)
        result = work(context)
        _record_success(leases, context, Progress(result, progress.repeat))
        return result


def forget_step(job: Job, run: Run, step_id: str) -> None:
    """Mark a step as not done, because its config has the whole group retried."""
    if not run.options.dry_run:
        leases = RunLeases.of(job, run)
        leases.take(may_begin=False)
        context = _context(leases, run, StepKey(step_id))
        _reopen(context, context.home.checkpoint(STEP + step_id, Progress) or Progress())


def step_outcomes(job: Job, run: Run) -> dict[str, Outcome]:
    """Return "success" or "failed" for each unmapped step that this run has tried."""
    if run.options.dry_run:
        return {}
    leases = RunLeases.of(job, run)
    leases.take(may_begin=False)
    context = _context(leases, run, StepKey(""))
    assert context.record
    outcomes: dict[str, Outcome] = dict.fromkeys(context.record.step_errors, "failed")
    with context.home.reading() as snapshot:
        progress = snapshot.checkpoints.under(STEP, Progress)
    return outcomes | {id: "success" for (id, _), p in progress.items() if p.result is not None}


def _context(leases: RunLeases, run: Run, key: StepKey, record: StoredRun | None = None) -> Context:
    return RunContext(leases.job, run, key, leases, record or leases.find(leases.homes[0]))


def _is_chosen(step_id: str, context: Context) -> bool:
    return not context.options.only or matches(step_id, context.options.only)


def _reopen(context: Context, done: Progress) -> Progress:
    key, progress = context.step, Progress(repeat=done.repeat + 1)
    with context.home.transaction() as transaction:
        transaction.checkpoints.put(STEP + key.id, progress, key.batch)
    return progress


def _record_success(leases: RunLeases, context: Context, progress: Progress) -> None:
    key, name = context.step, COUNTS + context.step.id
    others = [each for store, each in context.visited.items() if store not in leases.homes]
    elsewhere = list(filter(None, (each.checkpoint(name, Counts, key.batch) for each in others)))
    with context.home.transaction() as transaction:
        transaction.checkpoints.put(STEP + key.id, progress, key.batch)
        if elsewhere:  # the last step may be unable to reach those databases
            transaction.checkpoints.put(f"{name} elsewhere", Counts.total(elsewhere), key.batch)
    if leases.may_have_errors:
        _set_error(leases, _label(key.id, context.run), None)


def _label(step_id: str, run: Run) -> str:
    return step_id if run.batch is None else f"{step_id}[{run.batch}]"


@contextmanager
def _recording_failure(leases: RunLeases, run: Run, step_id: str) -> Iterator[None]:
    try:
        yield
    except BusyError:
        raise
    except BaseException as error:
        if isinstance(error, DiskFullError):
            free_disk(leases)
        # The later run has dropped this one's staging, which explains any error.
        is_lost = isinstance(error, Exception) and leases.is_lost()
        cause = SupersededError() if is_lost else error
        leases.may_have_errors = True
        _set_error(leases, _label(step_id, run), error_text(cause))
        raise cause  # noqa: B904 (it keeps its own cause)


def _set_error(leases: RunLeases, step: str, cause: str | None) -> None:
    for home in leases.homes:
        with suppress(EtlError):  # the database may be the trouble
            if record := leases.find(home):
                with home.db.transaction() as connection:
                    runs = home.runs(connection)
                    has_succeeded, is_last = record.outcome == "success", step == "finish"
                    if has_succeeded and is_last:  # only the reply to its commit was lost
                        continue
                    runs.set_error(record.run_number, step, cause)
                    # No step follows the last one, or one cleared after the run, to end it.
                    if cause and (has_succeeded or (is_last and record.outcome == "running")):
                        runs.update(record.run_number, outcome="failed")


def finish(
    job: Job, run: Run, steps: Sequence[Step], on_success: Callable[[Context, Transaction], None]
) -> Result:
    """End the run and give up its turn. Only this moves the cutoff."""
    if run.options.dry_run:
        run.log(Message("This was a dry run: nothing was changed."))
        counts = dry_counts(run)
        return {"scope": "dry", "rows": counts.rows, "rejects": counts.rejects, "cutoff": None}
    if run.failed:
        with suppress(EtlError):  # the database may be why it failed
            _end_as_failed(RunLeases.of(job, run), run.failure_cause)
        return {}
    leases = RunLeases.of(job, run)
    records = [leases.find(home) for home in leases.homes]
    if not all(record and record.outcome == "success" for record in records):
        if not all(records):
            raise NotBegunError
        leases.take(may_begin=False)
        context = _context(leases, run, StepKey("finish"), records[0])
        if undone := _undone(context, steps):
            if run.options.only:  # a resumed run was narrowed to some of its steps
                _end_as_failed(leases)
                return _summary(leases) | {"scope": "partial"}
            error = UndoneError(undone)
            _set_error(leases, "finish", str(error))
            _end_as_failed(leases)
            raise error
        with _recording_failure(leases, run, "finish"):
            drop_staging(leases, keep_own=False)
            for home in reversed(leases.homes):
                _end_as_succeeded(leases, context, home, on_success)
    leases.release_all()
    return _summary(leases)


class UndoneError(EtlError):
    def __init__(self, steps: list[str]) -> None:
        super().__init__(
            f"These steps have not been done: {listed(steps)}.",
            "Clear their tasks, which were skipped or marked as successful by hand.",
        )


def _undone(context: Context, steps: Sequence[Step]) -> list[str]:
    if context.is_skipped:
        return []
    with context.home.reading() as snapshot:
        progress = snapshot.checkpoints.under(STEP, Progress)
    results = {key: each.result for key, each in progress.items() if each.result is not None}

    def is_done(step: Step) -> bool:
        if not isinstance(step, MappedStep):
            return (step.id, 0) in results
        planned = results.get((step.planned_by, 0))
        return planned is not None and all((step.id, n) in results for n in step.batches(planned))

    return [step.id for step in steps if _is_chosen(step.id, context) and not is_done(step)]


def _totals(home: StateStore, connection: sa.Connection, record: StoredRun) -> dict[str, Any]:
    counts = Counts.total(
        home.checkpoints(connection, record.series).under(COUNTS, Counts).values()
    )
    return {
        "table_rows": counts.rows,
        "rejects": counts.rejects,
        "new_rejects": counts.new_rejects,
        "finished_at": utc_now(),
    }


def _end_as_succeeded(
    leases: RunLeases,
    context: Context,
    home: StateStore,
    on_success: Callable[[Context, Transaction], None],
) -> None:
    destination = context.destination_of(home)
    with home.db.exclusive() as connection:
        record = home.runs(connection).find(context.run.id)
        assert record
        with destination.fenced(connection) as transaction:
            if record.scope != "skipped":
                on_success(context, transaction)
        if record.scope == "complete":
            state = home.state(connection)
            home.save_state(
                connection,
                cutoff=max(state.cutoff or record.new_cutoff, record.new_cutoff),
                last_full_load=record.started_at if record.mode == "full" else state.last_full_load,
            )
        ending = {"outcome": "success", "error": None, "step_errors": None}
        home.runs(connection).update(
            record.run_number, **ending, **_totals(home, connection, record)
        )
        leases.release(home, connection, record.run_number)


def _end_as_failed(leases: RunLeases, cause: str | None = None) -> None:
    """End the run. The cause is recorded if no step could record its own."""
    for home in leases.homes:
        with suppress(EtlError):
            if (record := leases.find(home)) is None:
                continue
            with home.db.transaction() as connection:
                leases.release(home, connection, record.run_number)
                runs = home.runs(connection)
                if record.outcome == "success":  # a later job of the same process has failed
                    continue
                if not record.step_errors:
                    runs.set_error(record.run_number, "finish", cause or UNRECORDED)
                outcome = "superseded" if record.outcome == "superseded" else "failed"
                runs.update(record.run_number, outcome=outcome, **_totals(home, connection, record))
    leases.release_all()


def _summary(leases: RunLeases) -> Result:
    """Return the counts of all homes, and the earliest of their cutoffs."""
    records = list(filter(None, map(leases.find, leases.homes)))
    counts = Counts.total(Counts(record.table_rows, record.rejects) for record in records)
    cutoffs = []
    for home in leases.homes:
        with home.db.reading() as connection:
            cutoffs.append(home.state(connection).cutoff)
    cutoff = min(filter(None, cutoffs), default=None)
    return {
        "scope": records[0].scope,
        "rows": counts.rows,
        "rejects": counts.rejects,
        "cutoff": cutoff and cutoff.isoformat(),
    }
