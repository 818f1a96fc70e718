"""The start and finish steps."""

from contextlib import suppress

from airflow_redcap_etl.core.errors import EtlError, raise_on_errors
from airflow_redcap_etl.core.run import Result, Window, utc_now
from airflow_redcap_etl.core.version import __version__
from airflow_redcap_etl.databases.bookkeeping import is_installed
from airflow_redcap_etl.databases.lease import Lease
from airflow_redcap_etl.formats.redcap.load.journal import open_log_tables
from airflow_redcap_etl.formats.redcap.load.live import read_state
from airflow_redcap_etl.formats.redcap.load.plan import ASKED, Asked
from airflow_redcap_etl.formats.redcap.load.planning import Design
from airflow_redcap_etl.formats.redcap.load.preparing import asked_of
from airflow_redcap_etl.formats.redcap.load.publishing import settle_interrupted, summary
from airflow_redcap_etl.formats.redcap.load.session import Destination, Session
from airflow_redcap_etl.formats.redcap.load.user_sql import refuse_unsplittable


def start(session: Session) -> Result:
    destinations, asked = session.destinations, asked_of(session)
    # Where a load has run before, its log tables are the place to hear of a broken file.
    if session.options.dry_run or not all(is_installed(d.db) for d in destinations):
        _check_files(session)
    cutoffs = [read_state(d).cutoff for d in session.loaded_destinations or destinations]
    previous = None if None in cutoffs else min(filter(None, cutoffs))
    window = Window(asked.start if asked.is_partial else previous, asked.end or utc_now())
    if session.options.dry_run:
        return window.as_result()
    for destination in destinations:
        lease = Lease.acquire(destination.ledger, session.run, window)
        window = lease.window
        session.adopt(destination, lease)
    with session.holding_leases():
        for destination, lease in session.leases.items():
            _begin(destination, lease, asked)
        _announce(session)
        _check_files(session)
        if any(task.pre_sql for task in session.job.tasks):  # which must not run for a doomed load
            for destination in session.loaded_destinations:
                Design(session, destination)
    return window.as_result()


def _check_files(session: Session) -> None:
    raise_on_errors(session.job.file_problems())
    for destination in session.destinations:
        refuse_unsplittable(destination)


def _begin(destination: Destination, lease: Lease, asked: Asked) -> None:
    if lease.marked(ASKED, Asked):
        return
    with lease.transaction(exclusive=True) as connection:
        if abandoned := lease.abandoned(connection):
            settle_interrupted(connection, abandoned)
        lease.forget_earlier(connection)
        open_log_tables(connection, lease, destination.tasks)
        lease.mark(connection, ASKED, asked)
    lease.drop_staging()


def _announce(session: Session) -> None:
    workflow = session.job.workflow
    for task in workflow.tasks:
        job_type = {None: None, True: "Job type: scheduled", False: "Job type: on demand"}
        lines = (
            f"airflow-redcap-etl version {__version__}",
            None if task.endpoint else "SQL-only task",
            f"TaskConfig: {task.config_name or workflow.path}",
            job_type[task.cron_job],
            workflow.name and f"Workflow: {workflow.name}",
            f"Load database: {session.destination_of(task).db}",
            "Starting processing.",
        )
        for text in filter(None, lines):
            session.journal.say(text, task)


def finish(session: Session) -> Result:
    if session.options.dry_run:
        session.journal.say("This was a dry run: no table was loaded.")
        return summary(session)
    if not session.run.failed:
        session.find_leases()
        if all(_is_done(session, destination) for destination in session.destinations):
            return _complete(session)
    for task in session.job.tasks:
        session.journal.say("Processing failed.", task, "error")
    with suppress(EtlError):  # the database may be why it failed, and that is on record
        session.find_leases()
    for lease in session.leases.values():
        with suppress(EtlError):
            with lease.ledger.db.transaction() as connection:
                lease.release(connection, "failed")
            if lease.is_overtaken() and not lease.marked(ASKED, Asked):  # so beyond resuming
                lease.drop_staging()
    with suppress(EtlError):
        session.journal.flush()
    if not session.run.failed:
        raise EtlError("Nothing was published.", "Clear the tasks that were marked as successful.")
    return {}


def _is_done(session: Session, destination: Destination) -> bool:
    """Tasks can be marked as successful by hand, and a later run drops this one's marks."""
    if (lease := session.leases.get(destination)) is None:
        return False
    with destination.db.reading() as connection:
        return not destination.sources or lease.recorded(connection).table_rows is not None


def _complete(session: Session) -> Result:
    for lease in session.leases.values():
        lease.drop_staging()
        with lease.ledger.db.transaction() as connection:
            lease.release(connection, "success")
    for task in session.job.tasks:
        session.journal.say("Processing complete.", task)
    return summary(session)
