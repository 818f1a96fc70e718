"""A process with a dynamic source, which runs once for each of its rows."""

from contextlib import suppress
from dataclasses import replace

from airflow_redcap_etl.core.errors import BusyError, EtlError
from airflow_redcap_etl.core.process import MappedStep
from airflow_redcap_etl.core.run import Resources, Result, Run
from airflow_redcap_etl.formats.epts.job import Job
from airflow_redcap_etl.formats.epts.load import tally
from airflow_redcap_etl.formats.epts.load.lifecycle import end
from airflow_redcap_etl.formats.epts.load.session import Session
from airflow_redcap_etl.formats.epts.plan.planner import Rows, dynamic_rows
from airflow_redcap_etl.formats.epts.steps import steps_of


def rows_of(session: Session, key: str | None = None) -> Rows:
    assert session.config.dynamic_src_conf
    return dynamic_rows(session.scope(), session.config.dynamic_src_conf, key)


def _keys(session: Session) -> list[str]:
    """Fixed once, as a finalizer may change which rows are selected. The rows hold passwords."""
    return session.checkpoints.once("copies", list[str], lambda: list(rows_of(session)))


def list_copies(session: Session) -> int:
    count = len(rows_of(session) if session.is_dry else _keys(session))
    session.say(f"The dynamic source has {count} rows.")
    return count


def run_copies(session: Session) -> Result:
    job, number = session.job, session.run.batch or 0
    if session.is_dry:
        for key, row in rows_of(session).items() if number == 0 else ():
            _run(job.copy_for(key, row), session.run)
        return {}
    checkpoints, keys = session.checkpoints, _keys(session)
    if number >= len(keys):
        return {}
    if not set(range(number)) <= set(checkpoints.all(tally.TALLY, tally.Tally)):
        session.say("An earlier row's process has not finished.", "warning")

    def run() -> tally.Tally:
        if (row := rows_of(session, keys[number]).get(keys[number])) is None:
            raise EtlError(f"Row {number + 1} of the dynamic source is gone.", "Start a new run.")
        return _run(job.copy_for(keys[number], row), session.run)

    return tally.as_result(checkpoints.once(tally.TALLY, tally.Tally, run, number))


def _run(job: Job, outer: Run) -> tally.Tally:
    results: dict[str, Result] = {}
    with Resources() as resources:
        run = replace(outer, resources=resources, results=results, batch=None)
        try:
            for step in steps_of((job,))[:-1]:
                if isinstance(step, MappedStep):
                    for batch in step.batches(results[step.planned_by]):
                        step.run(replace(run, batch=batch))
                else:
                    results[step.id] = step.run(run)
        except BusyError:
            raise
        except BaseException:
            with suppress(EtlError):
                end(Session.of(job, replace(run, failed=True)))
            raise
    outcomes: tally.Tally = results["finalize"].get("outcomes", {})
    return outcomes
