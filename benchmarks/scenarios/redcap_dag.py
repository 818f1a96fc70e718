"""A full load as a DAG run under a real scheduler, by step and collapsed. Only wall time."""

from collections.abc import Iterator

from benchmarks.bench import Bench
from benchmarks.dag_runs import installed_airflow, timed_run
from benchmarks.measure import Cost, Result, median
from benchmarks.redcap import RECORDS, UNLIMITED, Race, served
from tests.airflow_side.harness import Airflow
from tests.support.configs import write_task

MODES = {"a task per step": {}, "collapsed": {"collapse": "*"}}
IDLE_TASKS = """
from airflow.sdk import DAG, chain, task
with DAG("idle"):
    chain(*[task(task_id=f"t{number}")(lambda: None)() for number in range(5)])
"""


def run(bench: Bench) -> Iterator[Result]:
    with installed_airflow(bench) as airflow:
        for shape in bench.options.shape or RECORDS:
            with served(bench, shape) as project:
                yield from _against_peer(Race(bench, project, "postgresql"), airflow, shape)
        with served(bench, "classic", 100, needs_peer=False) as project:
            yield from _against_idle_tasks(Race(bench, project, "postgresql"), airflow)


def _against_peer(race: Race, airflow: Airflow, shape: str) -> Iterator[Result]:
    bench, peer_costs = race.bench, []
    with bench.fresh("postgresql") as scratch:
        race.load_with_ours(scratch)  # warms the stand-in
    with bench.fresh("postgresql") as theirs:
        peer_costs += [race.load_with_peer(theirs) for _ in range(bench.options.repeat)]
        for number, (mode, settings) in enumerate(MODES.items()):
            with bench.fresh("postgresql") as ours:
                cost = median_run_time(race, airflow, f"{shape}_{number}", ours, settings)
                case, differences = f"{race.project.name}, {mode}", race.differences(theirs, ours)
                yield Result(case, "REDCap-ETL", median(peer_costs), cost, "", differences)


def _against_idle_tasks(race: Race, airflow: Airflow) -> Iterator[Result]:
    airflow.add_dag_file(IDLE_TASKS, "idle")
    idle = median([timed_run(airflow, "idle") for _ in range(race.bench.options.repeat)])
    for number, (mode, settings) in enumerate(MODES.items()):
        with race.bench.fresh("postgresql") as ours:
            cost = median_run_time(race, airflow, f"small_{number}", ours, settings)
            yield Result(f"{race.project.name}, {mode}", "five idle tasks", idle, cost, "", "")


def median_run_time(race: Race, airflow: Airflow, name: str, destination, settings: dict) -> Cost:
    with race.bench.folder() as folder:
        path = folder / f"{name}.ini"
        write_task(path, race.project, destination, db_ssl=False, settings=settings | UNLIMITED)
        airflow.deploy(folder, name)
        return median([timed_run(airflow, name) for _ in range(race.bench.options.repeat)])
