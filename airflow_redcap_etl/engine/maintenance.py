"""Lets a command change a process's tables between its runs, without recording a run."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from airflow_redcap_etl.core.run import Run
from airflow_redcap_etl.engine.context import RunContext
from airflow_redcap_etl.engine.job import Job
from airflow_redcap_etl.engine.recovery import drop_staging, recover_interrupted
from airflow_redcap_etl.engine.run_leases import RunLeases
from airflow_redcap_etl.engine.transaction import COUNTS
from airflow_redcap_etl.state.checkpoints import forget_runs

J = TypeVar("J", bound=Job)


@contextmanager
def between_runs(job: J, run: Run) -> Iterator[RunContext[J]]:
    """Take the process's turn for a block. Raises BusyError while a run has it.

    What an unfinished run has staged or planned is dropped, so if it is resumed it starts over.
    """
    leases = RunLeases.of(job, run)
    try:
        leases.take_unrecorded()
        recover_interrupted(leases)
        drop_staging(leases, keep_own=False)
        for home in leases.homes:
            with home.db.transaction() as connection:
                # Exports tell by the counts whether an unfinished run has published anything.
                forget_runs(connection, job.id, keep=(), kept_prefix=COUNTS)
        yield RunContext(job, run, leases=leases)
    finally:
        leases.release_all()
