"""What the Loads pages show of real loads, and of runs in each of Airflow's databases.

No scheduler runs here: the loads run in this interpreter, and the DAG runs are rows.
"""

import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace

import msgspec
import pytest
import sqlalchemy as sa
from airflow.models.dagrun import DagRun
from sqlalchemy.orm import Session

from airflow_redcap_etl import load_dags
from airflow_redcap_etl.alerts import report_of
from airflow_redcap_etl.api import LazyConnections
from airflow_redcap_etl.catalog import load_process
from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.core.run import RunOptions, utc_now
from airflow_redcap_etl.operators.broken_config import problems_in
from airflow_redcap_etl.plugin import pages, queries
from airflow_redcap_etl.plugin.run_history import Load, RunHistory, State
from airflow_redcap_etl.runner import open_run
from tests.airflow_side.harness import ROOT
from tests.airflow_side.test_ui_pages import NOW, Page, ago, history, run
from tests.epts.helpers import create, write
from tests.support.configs import write_task
from tests.support.loads import clinic, load, said


class Loads:
    """Runs a config, and keeps the reports that a DAG's final task would have left."""

    def __init__(self, config):
        self.config, self.loads = config, []

    def run(self, **options):
        process, start, result = load_process(self.config), utc_now(), load(self.config, **options)
        with open_run(LazyConnections(), RunOptions(), print) as opened:
            ended = replace(opened, id=result.run_id)
            report = report_of(process, ended, result.final_result(process), None)
        times = {"due_at": start, "started_at": start, "finished_at": utc_now()}
        self.loads.insert(
            0, Load(run_id="r", trigger="manual", state=State.LOADED, report=report, **times)
        )
        return result

    def text(self, render=pages.tab):
        return Page(render([history(*self.loads, ticks=())], utc_now(), "/")).text


@pytest.fixture(params=["sqlite", "postgresql"])
def destination(request, new_database):
    return new_database(request.param)


def example(name, tmp_path):
    folder = shutil.copytree(ROOT / "configs" / name, tmp_path / name)
    for seed in folder.glob("*.seed.sql"):
        with closing(sqlite3.connect(folder / seed.name.replace("seed.sql", "db"))) as database:
            database.executescript(seed.read_text())
    return folder


def test_a_merge_that_writes_nothing_shows_its_tables_rows(sqlite, destination, tmp_path):
    table = "person (id AUTO, uuid VARCHAR(38) NOT NULL UNIQUE)"
    create(sqlite, table, person=[(n, f"u{n}") for n in range(1, 5)])
    create(destination, table, person=[(1, "theirs")])
    loads = Loads(write(tmp_path, sqlite, destination, "person", reRunable=True))

    assert load(loads.config, dry_run=True).rows == {"person": 4}
    loads.run()
    assert "person 5 rows, 4 written" in loads.text()
    loads.run()
    assert "person 5 rows, 0 written" in loads.text()


def test_a_file_output_names_its_file(tmp_path):
    result = load(example("epts", tmp_path) / "visit_report.json")

    [file] = tmp_path.rglob("visits_per_patient.csv")
    assert f"The rows are in {file}." in said(result)


def test_some_of_a_trees_steps_leave_its_sizes_and_its_cutoff(tmp_path):
    folder = example("petl", tmp_path)
    loads = Loads(folder / "jobs" / "refresh-warehouse.yml")
    loads.run()
    loads.run(only="*lakeside*patients")

    with closing(sqlite3.connect(folder / "warehouse.db")) as warehouse:
        sizes = [
            warehouse.execute(f"SELECT count(*) FROM {t}").fetchone()[0]
            for t in ("patients", "visits")
        ]
    written = loads.loads[0].rows
    assert 0 < written < sizes[0]
    assert f"patients {sizes[0]} rows, {written} written" in loads.text()
    assert f"visits {sizes[1]} rows, 0 written" in loads.text()
    assert "data up to" in loads.text()


def test_figures_are_of_one_run_and_rejects_are_new_once(redcap, destination, tmp_path):
    study = redcap.serve(clinic())
    study.save("2", {"age": "old"})
    loads = Loads(write_task(tmp_path / "study.ini", study, destination))
    loads.run()
    assert "ago 12 new 1" in loads.text(pages.overview)
    loads.run()
    assert "ago 12 1" in loads.text(pages.overview)

    loads.run(records="1")
    assert "ago 12 1" in loads.text(pages.overview)
    assert "Rows written 12 full load" in loads.text()
    assert "after the partial run" in loads.text()
    assert "main 4 rows, 1 written" in loads.text()

    load(loads.config)  # by the command, which leaves no report
    loads.run(records="1")
    assert "ago \N{EN DASH} \N{EN DASH}" in loads.text(pages.overview)
    assert "by a run that is not listed here" in loads.text()


def test_a_timeout_that_the_step_could_not_record_is_recorded_by_finish(redcap, sqlite, tmp_path):
    process = load_process(write_task(tmp_path / "study.ini", redcap.serve(clinic()), sqlite))
    cause = str(EtlError("'publish' took too long.", "Raise the timeout."))
    with open_run(LazyConnections(), RunOptions(), print) as opened:
        process.steps[0].run(opened)
        failed = replace(opened, failed=True, failure_cause=cause)
        report = report_of(process, failed, process.steps[-1].run(failed), None)
        [status] = process.status(opened)

    assert report.error == report.standing_failure == status.failure.error == cause


def test_a_broken_ksql_file_is_a_problem_until_a_load_shows_otherwise(tmp_path):
    folder = example("radar", tmp_path)
    (folder / "ksql" / "battery.sql").write_text("CREATE NONSENSE;")
    namespace = {"__file__": str(tmp_path / "etl.py")}
    load_dags("radar", namespace)

    problems = problems_in(namespace["dag:radar.observations"].doc_md).text
    assert "battery.sql:1" in problems
    broken = history(run(7), problems=problems, problems_found_at=ago(2))
    assert broken.state(NOW) is State.BROKEN
    assert replace(broken, problems_found_at=ago(8)).state(NOW) is State.FRESH


def test_trials_and_parts_hide_neither_a_load_nor_its_failure(database, monkeypatch):
    """Here the database is Airflow's own."""
    whole, failed = run(30).report, run(20, State.FAILED, error="The token is wrong.").report
    dry = msgspec.structs.replace(failed, scope="dry", error="Only a trial.")
    part = msgspec.structs.replace(whole, scope="partial", rows={"visit": 1})
    made = [
        ("success", {"dry_run": False, "records": None, "from": ""}, whole),
        ("failed", {}, failed),
        ("success", {"records": "1"}, part),
        *[("success", {"dry_run": True}, None)] * 7,
        ("failed", {"dry_run": True}, dry),
    ]
    # How Airflow stores tasks and XComs differs by release, so only the runs are real rows.
    tasks, reports = {}, {}
    monkeypatch.setattr(queries, "_tasks", lambda *_: tasks)
    monkeypatch.setattr(queries, "_reports", lambda *_: reports)
    with Session(sa.create_engine(database.url, poolclass=sa.NullPool)) as session:
        columns = (sa.Column(column.name, column.type) for column in DagRun.__table__.c)
        runs = sa.Table("dag_run", sa.MetaData(), *columns)
        runs.create(session.connection())
        for key, (state, conf, report) in enumerate(made, start=1):
            start = ago(40 - 10 * min(key, 3) - key / 10)
            row = {"id": key, "dag_id": "p", "run_id": str(key), "run_type": "manual"}
            row |= {"state": state, "conf": conf, "run_after": start, "start_date": start}
            session.execute(runs.insert(), row)
            ended = {"state": state, "end_date": start + timedelta(minutes=1)}
            tasks[key] = [
                SimpleNamespace(task_id="a.load", map_index=2, **ended),
                SimpleNamespace(task_id="finish", map_index=-1, **ended),
            ]
            reports[key, "finish"] = report
        bare = RunHistory(process="p", dag_id="p", final_task="finish")
        found = queries.with_loads(session, [bare], NOW, pages.RUNS_IN_OVERVIEW, backfills=False)

    assert (found[0].state(NOW), found[0].headline.rows) == (State.FAILED, 5)
    for render in (pages.overview, pages.tab):
        page = Page(render(found, NOW, "/"))
        assert "The token is wrong." in page.text
        assert ("a", {"href": "/dags/p/runs/2/tasks/a.load/mapped/2"}) in page.tags
    assert "in a dry run · Log of a.load Only a trial." in page.text
