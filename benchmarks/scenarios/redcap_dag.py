"""A full load as a DAG run under a real scheduler, against our own command. Only wall time."""

from collections.abc import Iterator
from datetime import datetime

from benchmarks.bench import Bench
from benchmarks.measure import Cost, Failure, Result, median
from benchmarks.redcap import RECORDS, Race, served
from tests.airflow_side.harness import running_airflow
from tests.support.configs import write_task

# The tests poll faster than Airflow does as installed.
AS_INSTALLED = {"AIRFLOW__SCHEDULER__SCHEDULER_IDLE_SLEEP_TIME": "1"}


def run(bench: Bench) -> Iterator[Result]:
    with (
        bench.folder() as home,
        bench.fresh("postgresql") as metadata,
        running_airflow(home, metadata, AS_INSTALLED) as airflow,
    ):
        for shape in bench.options.shape or RECORDS:
            with (
                served(bench, shape, needs_peer=False) as project,
                bench.fresh("postgresql") as by_command,
                bench.fresh("postgresql") as by_dag,
                bench.folder() as folder,
            ):
                race, commands, dags = Race(bench, project, "postgresql"), [], []
                write_task(folder / f"{shape}.ini", project, by_dag, db_ssl=False)
                airflow.deploy(folder, shape)
                race.load_with_ours(by_command)  # warms the stand-in
                for _ in range(bench.options.repeat):
                    commands.append(race.load_with_ours(by_command))
                    dags.append(_timed(airflow.trigger(shape)))
                command, dag = median(commands), median(dags)
                note = f"{dag.wall - command.wall:.1f} s more"
                differences = race.differences(by_command, by_dag)
                yield Result(project.name, "the command", command, dag, note, differences)


def _timed(dag_run) -> Cost:
    """From being queued to having ended, by Airflow's own record."""
    if dag_run.wait() != "success":
        raise Failure(dag_run.logs()[-2000:])
    record = dag_run.airflow.api("GET", dag_run.path)
    queued, ended = (datetime.fromisoformat(record[key]) for key in ("queued_at", "end_date"))
    return Cost((ended - queued).total_seconds(), float("nan"), float("nan"))
