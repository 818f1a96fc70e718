"""DAG runs under a real scheduler. Only their wall time is measured."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime

from benchmarks.bench import Bench
from benchmarks.measure import Cost, Failure
from tests.airflow_side.harness import Airflow, running_airflow

# The tests poll faster than Airflow does as installed.
AS_INSTALLED = {"AIRFLOW__SCHEDULER__SCHEDULER_IDLE_SLEEP_TIME": "1"}


@contextmanager
def installed_airflow(bench: Bench, **variables: str) -> Iterator[Airflow]:
    with (
        bench.folder() as home,
        bench.fresh("postgresql") as metadata,
        running_airflow(home, metadata, AS_INSTALLED | variables) as airflow,
    ):
        yield airflow


def timed_run(airflow: Airflow, dag_id: str) -> Cost:
    """Return the time from being queued to having ended, by Airflow's own record."""
    dag_run = airflow.trigger(dag_id)
    if dag_run.wait() != "success":
        raise Failure(dag_run.logs()[-2000:])
    record = airflow.api("GET", dag_run.path)
    queued, ended = (datetime.fromisoformat(record[key]) for key in ("queued_at", "end_date"))
    return Cost((ended - queued).total_seconds(), float("nan"), float("nan"))
