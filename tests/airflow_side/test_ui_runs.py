"""The Loads pages on runs that did not end well or have not ended, and on very many."""

import re
import threading
from datetime import timedelta

import sqlalchemy as sa
from airflow.models.dagrun import DagRun
from sqlalchemy.orm import Session

from airflow_redcap_etl.core.run import utc_now
from airflow_redcap_etl.plugin import queries
from airflow_redcap_etl.plugin.run_history import RunHistory
from tests.airflow_side.harness import DAG_FILE
from tests.support.configs import write_task
from tests.support.projects import field, project

OWN_DAG = """
from airflow.sdk import DAG
from airflow_redcap_etl import EtlTaskGroup
with DAG("own_dag"):
    EtlTaskGroup({config!r})
"""


def test_runs_without_a_report_and_broken_configs_show(airflow, redcap, sqlite, tmp_path):
    study = redcap.serve(project(field("age"), records=[{"record_id": "1", "age": "5"}]))
    config = write_task(tmp_path / "inside.ini", study, sqlite)
    write_task(tmp_path / "unsound" / "unsound.ini", study, sqlite, batch_size="<b>many</b>")
    source = DAG_FILE.format(folder=str(tmp_path / "unsound")) + OWN_DAG.format(config=str(config))
    airflow.add_dag_file(source, "own_dag")

    def text(path="/dags/own_dag"):
        html = airflow.http.get(f"/redcap-etl{path}").raise_for_status().text.replace("<wbr>", "")
        return " ".join(re.sub(r"<[^>]*>", " ", html.partition("<body>")[2]).split())

    assert re.search(r"unsound\.ini ✕ Broken config .* batch_size", text("/"))

    go_on = threading.Event()
    redcap.hook = lambda request: go_on.wait(120) and None
    run = airflow.trigger("own_dag")
    run.wait_for("inside.merge_schema", "running")
    assert text().startswith("▶ Running")

    run.mark("inside.finish", "failed")  # as if its worker had died
    go_on.set()
    assert run.wait() == "failed"
    assert re.match("✕ Failed .* The run left no report", text())

    run.clear("inside.finish")
    assert run.wait() == "success", run.logs()
    assert re.match("✓ Loaded .* Rows written 1 full load", text())
    assert "inside ✓ Loaded" in text("/")


def test_many_processes_and_runs_take_few_queries(airflow):
    now = utc_now()
    # Hourly, weekly, and dormant for a year. Each last succeeded 100 runs ago.
    paces = {f"many_{n}": [(1, 0), (168, 0), (1, 9000)][n % 3] for n in range(30)}
    runs = [
        {
            "dag_id": dag_id,
            "run_id": str(age),
            "run_type": "scheduled",
            "state": "failed" if age < 100 else "success",
            "run_after": now - timedelta(hours=idle + age * pace),
        }
        for dag_id, (pace, idle) in paces.items()
        for age in range(120)
    ]
    histories = [RunHistory(process=name, dag_id=name, final_task="finish") for name in paces]
    engine, statements = sa.create_engine(airflow.metadata.url, poolclass=sa.NullPool), []
    with Session(engine) as session:  # never committed, so the scheduler sees none of it
        session.execute(DagRun.__table__.insert(), runs)
        sa.event.listen(session, "do_orm_execute", statements.append)

        found = queries.with_loads(session, histories, now, 3, backfills=True)

    assert [[load.run_id for load in each.loads] for each in found] == [["0", "1", "2", "100"]] * 30
    assert 0 < len(statements) <= 12
