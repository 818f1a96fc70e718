"""Building 200 DAGs of one size in a process that has Airflow imported, against dag-factory."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

from benchmarks.bench import Bench
from benchmarks.measure import Cost, Failure, Result, median
from tests.support.configs import write_task

DAGS = 200
TASKS = ("start", "merge_schema", "load_plan", "load", "create_keys", "publish", "finish")
BUILDER = Path(__file__).parents[1] / "peers" / "build_dags.py"


def run(bench: Bench) -> Iterator[Result]:
    if not bench.options.dag_factory:
        raise Failure("name a Python that has Airflow and dag-factory with --dag-factory")
    project = SimpleNamespace(url="https://redcap.example.org/api/", token="A" * 32)
    tasks = {
        name: {"operator": "airflow.providers.standard.operators.empty.EmptyOperator"}
        | {"dependencies": list(TASKS[:index][-1:])}
        for index, name in enumerate(TASKS)
    }
    count, daily = bench.scaled(DAGS), {"schedule": "0 2 * * *", "start_date": "2026-01-01"}
    with bench.folder() as ours, bench.folder() as theirs:
        for name in (f"study_{number}" for number in range(count)):
            write_task(ours / f"{name}.ini", project, db_connection="SQLite:a.db", settings=daily)
            (theirs / f"{name}.yml").write_text(json.dumps({name: daily | {"tasks": tasks}}))
        one = {"_AIRFLOW_PARSING_CONTEXT_DAG_ID": "study_0"}
        for case, variables in ((f"{count} DAGs", {}), ("one DAG, for a task", one)):
            rounds = range(bench.options.repeat)
            peer = [
                _build(bench.options.dag_factory, "dagfactory", theirs, variables) for _ in rounds
            ]
            mine = [_build(sys.executable, "ours", ours, variables) for _ in rounds]
            wanted = len(TASKS) * (1 if variables else count)
            differences = "" if mine[0][1] == wanted <= peer[0][1] else "other numbers of tasks"
            costs = (median([cost for cost, _ in side]) for side in (peer, mine))
            yield Result(case, "dag-factory", *costs, "", differences)


def _build(python: object, tool: str, folder: Path, variables: dict[str, str]) -> tuple[Cost, int]:
    quiet = {"AIRFLOW_HOME": str(folder / ".airflow"), "DO_NOT_TRACK": "true"}
    quiet["AIRFLOW__DAG_FACTORY__ENABLE_TELEMETRY"] = "false"
    command = [str(python), str(BUILDER), tool, str(folder)]
    done = subprocess.run(
        command, env=os.environ | quiet | variables, capture_output=True, text=True
    )
    if done.returncode:
        raise Failure(done.stderr[-2000:])
    *cost, tasks = json.loads(done.stdout.splitlines()[-1])
    return Cost(*cost), tasks
