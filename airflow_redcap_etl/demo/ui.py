"""``redcap-etl demo --ui``: Airflow's web UI, with real runs to look at."""

import signal
from collections.abc import Iterator
from contextlib import suppress
from random import Random
from typing import Any
from urllib.parse import quote

from rich.console import Console

from airflow_redcap_etl.demo.own_airflow import USER, Airflow, temporary_airflow
from airflow_redcap_etl.demo.project import Project, field
from airflow_redcap_etl.demo.study import enrol
from airflow_redcap_etl.demo.workspace import DAG_ID, Workspace


def show_ui(console: Console, workspace: Workspace, project: Project) -> None:
    """Serve Airflow's UI until the user interrupts it."""
    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    workspace.add_examples()
    console.print(f"Starting Airflow, which takes about half a minute. Its log is {workspace.log}")
    with (
        suppress(KeyboardInterrupt),
        temporary_airflow(workspace.dag_file.parent, workspace.log) as airflow,
    ):
        airflow.serve()
        console.print(f"\n  Open      {airflow.url}/plugin/all-loads", style="bold")
        console.print(f"  Username  {USER}\n  Password  {airflow.password}\n", style="bold")
        console.print("Ctrl-C stops everything. Meanwhile, some runs to look at:")
        for dag_id, occasion, state in _history(airflow, project):
            console.print(f"  {dag_id}: {occasion} ({state})")
        console.print(
            f"That is all. Edit the configs in {workspace.config.parent}, or trigger a run."
        )
        while True:
            airflow.rest()
    console.print("\nAirflow has stopped.")


def _history(airflow: Airflow, project: Project) -> Iterator[tuple[str, str, str]]:
    airflow.wait_until(lambda: airflow.api("GET", f"/dags/{DAG_ID}"), "reading the configs")
    dags = airflow.api("GET", "/dags")["dags"]
    for dag in sorted(dags, key=lambda dag: dag["dag_id"] != DAG_ID):
        yield dag["dag_id"], "its first load", _outcome(airflow, _first_run(airflow, dag))
    for occasion in _life_of(project):
        yield DAG_ID, occasion, _outcome(airflow, _trigger(airflow, DAG_ID))


def _life_of(project: Project) -> Iterator[str]:
    """Change the project, pausing after each change for a load."""
    random = Random(2)

    def recruit(people: int) -> str:
        for _ in range(people):
            enrol(project, random, saved_now=True)
        return f"{people} more people enrol"

    project.save("1003", {"weight_kg": "about 80"}, event="baseline_arm_1")
    yield f"{recruit(30)}, and a weight is mistyped"
    token, project.token = project.token, "withdrawn"
    yield "its token is withdrawn, so this run is meant to fail"
    project.token = token
    yield f"its token is back, and {recruit(45)}"
    after_weight = [each["field_name"] for each in project.fields].index("weight_kg") + 1
    project.fields.insert(after_weight, field("pulse", form="vitals", validation="integer"))
    yield "its dictionary gains a field"


def _first_run(airflow: Airflow, dag: dict[str, Any]) -> Any:
    path = f"/dags/{dag['dag_id']}"
    airflow.api("PATCH", path, is_paused=False)
    if not dag["next_dagrun_run_after"]:
        return _trigger(airflow, dag["dag_id"])
    # The scheduler starts a run for the schedule's latest tick.
    runs = airflow.wait_until(lambda: airflow.api("GET", f"{path}/dagRuns")["dag_runs"], "a run")
    return runs[0]


def _trigger(airflow: Airflow, dag_id: str) -> Any:
    return airflow.api("POST", f"/dags/{dag_id}/dagRuns", logical_date=None)


def _outcome(airflow: Airflow, run: dict[str, Any]) -> str:
    path = f"/dags/{run['dag_id']}/dagRuns/{quote(run['dag_run_id'], safe='')}"
    # No limit on the wait: the user may have paused the DAG.
    while (found := airflow.api("GET", path)) and found["state"] in ("queued", "running"):
        airflow.rest()
    return str(found["state"]) if found else "deleted"
