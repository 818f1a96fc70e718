"""The start, finalize and finish steps."""

import secrets
from collections.abc import Sequence
from contextlib import suppress

from airflow_redcap_etl.core.errors import EtlError, raise_on_errors
from airflow_redcap_etl.core.run import Message, Result, Run, utc_now
from airflow_redcap_etl.databases.lease import Lease, UndoneError
from airflow_redcap_etl.formats.epts.checks import file_problems
from airflow_redcap_etl.formats.epts.job import Job
from airflow_redcap_etl.formats.epts.load import tally, user_sql
from airflow_redcap_etl.formats.epts.load.checkpoints import CHECKPOINTS, Attempt
from airflow_redcap_etl.formats.epts.load.history import forget_unwanted_history
from airflow_redcap_etl.formats.epts.load.output import remove_parts
from airflow_redcap_etl.formats.epts.load.session import ATTEMPT, Session

MERGE_QUEUE = "merge"
BEGUN = "begun"


def start(session: Session) -> Result:
    raise_on_errors(file_problems(session.job))
    if session.is_dry:
        if session.awaits_database:
            session.say("The destination does not exist yet, so there is nothing more to try.")
        return session.attempt.window.as_result()
    if session.awaits_database:
        user_sql.create_destination(session)
    session.turn.begin(session.new_window())
    with session.working(needs_start=True):
        lease = session.lease
        assert lease
        if _is_finished(session):
            return _skip(session, lease)
        if session.destination:
            lease.take_turn(MERGE_QUEUE)
        _begin_attempt(session, lease)
        return session.attempt.window.as_result()


def _is_finished(session: Session) -> bool:
    options, ledger = session.run.options, session.turn.ledger
    if session.config.re_runable or options.full or session.is_backfill or session.job.is_dynamic:
        return False
    with ledger.db.reading() as connection:
        if ledger.state(connection).last_full_load is None:
            return False
        return not session.checkpoints.has(
            connection, ATTEMPT, 0
        )  # as after a full run that failed


def _skip(session: Session, lease: Lease) -> Result:
    reason = "It has finished before, and is not reRunable."
    session.say(f"Skipped. {reason} A full run, or 'state reset', runs it again.")
    with lease.ledger.db.transaction() as connection:
        lease.record(connection, mode="skipped", reason=reason, table_rows={}, rejects=0)
        lease.release(connection, "success")
    return lease.window.as_result()


def _begin_attempt(session: Session, lease: Lease) -> None:
    """Or carry on with one that an earlier run left, under that run's window."""
    checkpoints = session.checkpoints
    with lease.ledger.db.exclusive() as connection:
        CHECKPOINTS.create(connection, checkfirst=True)
    with lease.transaction(exclusive=True) as connection:
        if lease.marks(connection, BEGUN, bool):
            return
        if session.run.options.full or session.job.is_dynamic:
            checkpoints.forget(connection)
        if attempt := checkpoints.read(connection, ATTEMPT, Attempt).get(0):
            session.say("Carrying on where an unfinished run stopped.")
        else:
            attempt = Attempt(secrets.randbits(62), *vars(lease.window).values())
            checkpoints.add(connection, ATTEMPT, attempt)
        mode = "backfill" if session.is_backfill else "full"
        lease.record(connection, mode=mode, **vars(attempt.window))
        lease.mark(connection, BEGUN, True)


def finalize(session: Session) -> Result:
    job, lease = session.job, session.lease
    if lease is None:
        if not job.is_dynamic:
            user_sql.run_finalizer(session)
        return {}
    checkpoints = session.checkpoints
    tallies = [checkpoints.all(f"{tally.TALLY} {each.name}", tally.Tally) for each in job.passes]
    if job.is_dynamic:
        tallies = [checkpoints.all(tally.TALLY, tally.Tally)]
    elif not all(tallies):
        raise UndoneError
    else:
        user_sql.run_finalizer(session)
        remove_parts(session)
    result = tally.as_result(tally.total(each for found in tallies for each in found.values()))
    db = lease.ledger.db
    with db.exclusive() as connection:
        lease.renew(connection)
        forget_unwanted_history(session, connection)
        if not session.is_backfill:
            state = {"cutoff": session.attempt.new_cutoff, "last_full_load": utc_now()}
            lease.ledger.store_state(connection, table_rows=result["rows"], **state)
        lease.record(connection, table_rows=result["rows"], rejects=result["rejects"])
        checkpoints.forget(connection)
        lease.release(connection, "success")
    return result


def end(session: Session) -> Result:
    """Leave a failure on record, or else give the cutoff."""
    turn, run = session.turn, session.run
    lease = Lease.of_run(turn.ledger, run.id)
    if lease and lease.outcome == "success":  # a child's failure is not its parent's
        with turn.db.transaction() as connection:
            lease.release(connection, "success")  # the steps of a skipped run have retaken it
            cutoff = turn.ledger.state(connection).cutoff
        return {"cutoff": cutoff and cutoff.isoformat()}
    return turn.end(is_done=False)


def finish(jobs: Sequence[Job], run: Run) -> Result:
    sessions = [session for job in jobs if not (session := Session.of(job, run)).is_dry]
    if run.failed:
        for session in sessions:
            # The config or the database may be why it failed.
            if all(problem.is_warning for problem in file_problems(session.job)):
                with suppress(EtlError):
                    end(session)
        return {}
    cutoffs = [end(session) for session in sessions]
    if len(sessions) < len(jobs):
        run.log(Message("This was a dry run: nothing was written."))
    results = (run.results.get(f"{job.prefix}finalize") or {} for job in jobs)
    outcomes = tally.total(result.get("outcomes", {}) for result in results)
    for table, counts in outcomes.items():
        run.log(Message(tally.equation(table, counts)))
    result = tally.as_result(outcomes)
    if result["rejects"]:
        run.log(Message(f"{result['rejects']:,} rows are in _etl_rejects, with why.", "warning"))
    return result | (cutoffs[0] if cutoffs else {"cutoff": None})
