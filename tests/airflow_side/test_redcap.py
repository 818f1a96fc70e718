"""REDCap configs under a real scheduler, Airflow's test commands and our own command."""

import threading
from datetime import UTC, datetime, timedelta

from airflow_redcap_etl import run as run_in_process
from tests.airflow_side.harness import connection_to, eventually
from tests.support.command import redcap_etl
from tests.support.compare import assert_same_tables
from tests.support.configs import task, write_task, write_workflow
from tests.support.projects import field, project
from tests.support.redcap import Reply, asks_for_records
from tests.support.sweeps import EXHAUSTIVE

PAGE_PER_BATCH = {"pages_per_batch": 1, "retries": 0}


def study(redcap, form, size):
    """Its ids and values are unlike anything that Airflow would store for its own reasons."""
    records = [
        {"record_id": f"PATIENT-{n}", "redcap_repeat_instance": instance, "note": f"PRIVATE {n}"}
        for n in range(size)
        for instance in (1, 2)
    ]
    return redcap.serve(project(field("note", form=form), repeating_forms=[form], records=records))


def records_asked(redcap):
    pages = filter(asks_for_records, redcap.requests)
    return sorted(record for request in pages for record in request.array("records"))


def test_a_workflow_gives_the_same_tables_however_it_is_run(
    airflow, redcap, new_database, tmp_path
):
    projects = {"a": study(redcap, "visit", 6), "b": study(redcap, "lab", 2)}
    scheduled, tested, commanded = databases = [new_database("postgresql") for _ in range(3)]

    def write(name, database, by_connection):
        tasks = {key: task(each, table_prefix=f"{key}_") for key, each in projects.items()}
        destination = database.db_connection
        if by_connection:
            destination = airflow.add_connection(name, **connection_to(database))
            for key, each in projects.items():
                url = airflow.add_connection(
                    name + key, "redcap", host=each.url, password=each.token
                )
                tasks[key] |= {"redcap_api_url": url, "data_source_api_token": ""}
        sql = {
            "pre_processing_sql": "DROP TABLE IF EXISTS total",
            "post_processing_sql": "CREATE TABLE total AS SELECT count(*) AS n FROM a_visit",
        }
        tasks["b"] |= sql
        path = tmp_path / f"{name}.ini"
        return write_workflow(
            path, tasks, db_connection=destination, batch_size=2, settings=PAGE_PER_BATCH
        )

    write("flow_scheduled", scheduled, by_connection=True)
    write("flow_tested", tested, by_connection=False)
    config = write("flow_commanded", commanded, by_connection=True)
    airflow.deploy(tmp_path, "flow_scheduled", "flow_tested")

    two_batches = threading.Barrier(2, timeout=60)

    def meet(request):
        if {"PATIENT-2", "PATIENT-4"} & set(request.array("records")):
            two_batches.wait()

    redcap.hook = meet
    run = airflow.trigger("flow_scheduled")
    assert run.wait() == "success", run.logs()
    assert not two_batches.broken
    redcap.hook = None
    by_dags_test = airflow.command("dags", "test", "flow_tested")
    assert by_dags_test.status == 0, by_dags_test.output
    redcap_etl("run", config, env=airflow.env)

    assert [each.rows("SELECT n FROM total") for each in databases] == [[(12,)]] * 3
    assert_same_tables(scheduled, commanded)
    assert_same_tables(tested, commanded)

    projects["a"].save("PATIENT-0", {"note": "PRIVATE edit"})
    airflow.set_paused("flow_scheduled", True)  # or the scheduler races the command for the task
    before = {name: scheduled.table(name) for name in scheduled.tables()}
    task_ids = {each["task_id"] for each in run.tasks().values()}
    outputs = {name: airflow.test_task("flow_scheduled", name) for name in task_ids}
    one_batch = airflow.test_task("flow_scheduled", "a.load", "--map-index", "2")
    assert {name: scheduled.table(name) for name in scheduled.tables()} == before
    assert len(outputs) == 9
    assert "DROP TABLE IF EXISTS total" in outputs["pre_sql"]
    assert "table 'a_visit': 12" in outputs["a.load"]
    assert "table 'a_visit': 4" in one_batch

    seen = "\n".join([airflow.everything_stored(), by_dags_test.output, *outputs.values()])
    secrets = [scheduled.server.password, *(each.token for each in projects.values())]
    assert "a_visit" in seen
    assert [text for text in ("PATIENT-", "PRIVATE", *secrets) if text in seen] == []


def test_the_command_explains_a_missing_connection(airflow, redcap, tmp_path):
    config = write_task(
        tmp_path / "study.ini", study(redcap, "visit", 1), db_connection="airflow://no"
    )

    output = redcap_etl("run", config, env=airflow.env, status=2)

    assert "Airflow has no connection 'no'." in output
    assert "Traceback" not in output


def test_clearing_a_failed_batch_resumes_the_run(airflow, redcap, mariadb, sqlite, tmp_path):
    visits, labs = study(redcap, "visit", 3), study(redcap, "lab", 1)
    tasks = {
        "b": task(labs, db_connection=airflow.add_connection("file", **connection_to(sqlite))),
        "a": task(visits, db_connection=airflow.add_connection("maria", **connection_to(mariadb))),
    }
    write_workflow(tmp_path / "cleared.ini", tasks, batch_size=1, settings=PAGE_PER_BATCH)
    airflow.deploy(tmp_path, "cleared")
    refused = {"PATIENT-1", "PATIENT-2"}
    redcap.fail(Reply(status=403), times=None, when=lambda r: refused & set(r.array("records")))

    run = airflow.trigger("cleared")
    assert run.wait() == "failed"
    assert "visit" not in mariadb.tables()
    redcap.hook = None
    redcap.reset_counters()

    run.clear(("a.load", 1))  # alone, so Airflow leaves the tasks after it failed
    assert run.wait() == "failed"
    assert run.states()["a.load[1]"] == "success"
    run.clear(("a.load", 2), downstream=True)

    assert run.wait() == "success", run.logs()
    assert records_asked(redcap) == ["PATIENT-1", "PATIENT-2"]
    assert (len(mariadb.table("visit")), len(sqlite.table("lab"))) == (6, 2)
    assert [row["outcome"] for row in mariadb.table("_etl_runs")] == ["success"]


def test_a_run_with_nothing_to_fetch_ends_early(airflow, redcap, new_database, tmp_path):
    visits, live = study(redcap, "visit", 30), new_database("postgresql")
    settings = {"incremental": True, "redcap_timezone": "UTC"}
    run_in_process(write_task(tmp_path / "quiet.ini", visits, live, settings=settings))
    visits.delete_record("PATIENT-0")
    airflow.deploy(tmp_path, "quiet")

    run = airflow.trigger("quiet")

    assert run.wait() == "success", run.logs()
    skipped = {name for name, state in run.states().items() if state != "success"}
    assert skipped == {"quiet.load", "create_keys"}
    assert len(live.table("visit")) == 2 * 29
    [event] = airflow.asset_events("quiet")
    assert event["cutoff"] == run.xcom("start", "new_cutoff")
    ends = "SELECT count(*) FROM etl_event_log WHERE message = 'Processing complete.'"
    assert live.rows(ends) == [(2,)]

    run.clear("merge_schema", downstream=True)

    assert run.wait() == "success", run.logs()
    assert [row["outcome"] for row in live.table("_etl_runs")] == ["success"] * 2


def test_backfill_runs_and_a_scheduled_one_take_turns(airflow, redcap, new_database, tmp_path):
    count = 10 if EXHAUSTIVE else 2
    visits = study(redcap, "visit", 10)
    live, fresh = new_database("postgresql"), new_database("postgresql")
    settings = {"schedule": "@daily", "incremental": True, "redcap_timezone": "UTC"}
    run_in_process(write_task(tmp_path / "busy" / "busy.ini", visits, live, settings=settings))
    # Each of these edits is before the cutoff, so only its own day's backfill can find it.
    days = [datetime(2024, 3, 1, tzinfo=UTC) + timedelta(days=n) for n in range(count)]
    for n, day in enumerate(days):
        visits.save(f"PATIENT-{n}", {"note": "PRIVATE backdated"}, at=f"{day:%F} 12:00")
    visits.save("PATIENT-new", {"note": "PRIVATE today"})
    airflow.deploy(tmp_path / "busy", "busy")
    go_on = threading.Event()
    redcap.hook = lambda request: go_on.wait(120) and None

    airflow.set_paused("busy", False)
    [scheduled] = eventually(lambda: airflow.runs("busy", "scheduled"), "the scheduled run")
    scheduled.wait_for("start", "success")
    backfills = airflow.backfill("busy", days[0].isoformat(), days[-1].isoformat())
    backfills[0].wait_for("start", "up_for_reschedule")
    go_on.set()

    assert [run.wait() for run in (scheduled, *backfills)] == ["success"] * (1 + count)
    run_in_process(write_task(tmp_path / "fresh.ini", visits, fresh))
    assert_same_tables(live, fresh)
    [(cutoff,)] = live.rows("SELECT cutoff FROM _etl_state")
    assert cutoff.replace(tzinfo=UTC).isoformat() == scheduled.xcom("start", "new_cutoff")
