"""A project with history and an export: its first and a nightly load, as a DAG and by command."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import yaml

from benchmarks.bench import Bench, settle
from benchmarks.dag_runs import installed_airflow, timed_run
from benchmarks.measure import Cost, Result, measure, median
from benchmarks.redcap import RECORDS, UNLIMITED, served
from benchmarks.scenarios.redcap_nightly import edit_records
from tests.support.command import REDCAP_ETL
from tests.support.databases import Database
from tests.support.standin import ServedProject

LOADS = ("first", "nightly")


def run(bench: Bench) -> Iterator[Result]:
    for records in (100, bench.scaled(RECORDS["longitudinal"])):
        with served(bench, "longitudinal", records, needs_peer=False) as project:
            yield from _race(bench, project, records)


def _race(bench: Bench, project: ServedProject, records: int) -> Iterator[Result]:
    costs: dict[tuple[str, str], list[Cost]] = defaultdict(list)
    with installed_airflow(bench, REDCAP_TOKEN=project.token) as airflow:
        for number in range(bench.options.repeat):
            for way in ("command", "DAG"):
                with bench.fresh("postgresql") as database, bench.folder() as folder:
                    _configure(folder, name := f"study_{number}", project, database)
                    words = (REDCAP_ETL, "run", folder / name)
                    load = partial(measure, *words, REDCAP_TOKEN=project.token)
                    if way == "DAG":
                        airflow.deploy(folder, name)
                        load = partial(timed_run, airflow, name)
                    for kind in LOADS:
                        costs[kind, way].append(load())
                        settle(database)
                        edit_records(project, records)
    for kind in LOADS:
        by_command, by_dag = (median(costs[kind, way]) for way in ("command", "DAG"))
        yield Result(f"{kind} load of {project.name}", "by command", by_command, by_dag, "", "")


def _configure(folder: Path, name: str, project: ServedProject, database: Database) -> None:
    entry = {
        "redcap": project.url,
        "token_env": "REDCAP_TOKEN",
        "to": database.url,
        "redcap_timezone": "UTC",
        "history": True,
        "exports": {"lake": {"to": "lake", "format": "parquet"}},
    }
    (folder / "redcap-etl.yaml").write_text(yaml.safe_dump({"projects": {name: entry | UNLIMITED}}))
