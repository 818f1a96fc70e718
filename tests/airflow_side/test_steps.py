"""What Airflow does with each kind of step, under a real scheduler."""

import json

import pytest

from tests.airflow_side.harness import eventually
from tests.airflow_side.toy import DAG_FILE, IMPORTS, RECORD_VALUE, Toy

SHORT = ("start start", "finish finish start")
MAPPED = ("start start", "load a.load start", "sql publish a.load", "finish finish publish")
CONFIGS = {
    "mapped": MAPPED,
    "resumed": MAPPED,
    "rehearsed": MAPPED,
    "errors": ("start start", *(f"plain {n}" for n in "tue"), "sql s", "finish finish s"),
    "waiting": SHORT,
    "again": SHORT,
    "marked": SHORT,
    "nightly": SHORT,
    "bystander": SHORT,
}


@pytest.fixture(scope="module")
def toys(airflow, tmp_path_factory):
    folder = tmp_path_factory.mktemp("toys")
    toys = {name: Toy(folder / f"{name}.toy").write(*steps) for name, steps in CONFIGS.items()}
    (folder / "redcap-etl.yaml").write_text(
        "defaults: {retries: 1, timezone: America/Chicago}\n"
        "processes: {nightly.toy: {schedule: '0 2 * * *'}}"
    )
    airflow.add_dag_file(DAG_FILE.format(folder=str(folder)), *toys)
    return toys


@pytest.mark.side_by_side
def test_batches_run_in_parallel_up_to_their_limit_with_the_forms_options(airflow, toys):
    toy = toys["mapped"]
    toy.set_faults({f"a.load[{batch}]": "hold" for batch in range(3)})
    conf = {"from": "2026-03-01T00:00:00Z", "records": " 7, A 1,"}
    run = airflow.trigger("mapped", conf)
    eventually(lambda: len(toy.calls("a.load")) == 2, "two batches")
    held = sorted(state for name, state in run.states().items() if "[" in name)
    toy.set_faults({})

    assert held == ["running", "running", "scheduled"]
    assert run.wait() == "success", run.logs()
    assert sorted(call["batch"] for call in toy.calls("a.load")) == [0, 1, 2]
    assert run.tasks()["a.load[1]"]["rendered_map_index"] == "batch 2 of 3"
    [finish] = toy.calls("finish")
    assert {call["id"] for call in toy.calls()} == {finish["id"]}
    assert (finish["trigger"], finish["failed"]) == ("manual", False)
    assert finish["options"] == {
        "start": "2026-03-01 00:00:00+00:00",
        "records": ["7", "A 1"],
    }
    planned = run.xcom("start", "etl_result")
    assert finish["results"] == {"start": planned, "publish": {"did": "publish"}}
    assert run.xcom("start", "new_cutoff") == planned["new_cutoff"]
    assert "publish is 100% quiet" in run.logs("publish")


@pytest.mark.side_by_side
def test_only_errors_that_may_pass_are_retried_and_none_quotes_data(airflow, toys):
    toy = toys["errors"]
    toy.set_faults({"t": "transient", "u": "unforeseen", "e": "terminal", "s": "transient"})
    run = airflow.trigger("errors")

    assert run.wait() == "failed"
    assert {name: len(toy.calls(name)) for name in "tues"} == {"t": 2, "u": 2, "e": 1, "s": 1}
    assert [call["failed"] for call in toy.calls("finish")] == [True]
    assert "The token is wrong. Ask for a new one." in run.logs("e")
    assert "toy.py" not in run.logs("e")
    assert "Unexpected ValueError." in run.logs("u")
    assert "raise FAULTS[fault]" in run.logs("u")
    assert RECORD_VALUE not in airflow.everything_stored()


@pytest.mark.side_by_side
def test_a_busy_step_waits_without_a_slot_or_a_retry(airflow, toys):
    toy = toys["waiting"]
    toy.set_faults({"start": "busy"})
    run = airflow.trigger("waiting")
    run.wait_for("start", "up_for_reschedule")
    toy.set_faults({})

    assert run.wait() == "success", run.logs()
    assert run.tasks()["start"]["try_number"] == 1
    assert len({call["id"] for call in toy.calls()}) == 1


@pytest.mark.side_by_side
def test_the_final_step_waits_for_every_batch_and_reruns_with_the_failed_tasks(airflow, toys):
    toy = toys["resumed"]
    toy.set_faults({"a.load[0]": "terminal", "a.load[1]": "hold"})
    run = airflow.trigger("resumed")
    run.wait_for("publish", "upstream_failed")
    run.wait_for("a.load[2]", "success")
    early = run.states()["finish"]
    toy.set_faults({})
    assert early is None
    assert run.wait() == "failed"

    run.clear(only_failed=True)

    assert run.wait() == "success", run.logs()
    assert sorted(call["batch"] for call in toy.calls("a.load")) == [0, 0, 1, 2]
    assert [call["failed"] for call in toy.calls("finish")] == [True, False]
    assert len({call["id"] for call in toy.calls()}) == 1


@pytest.mark.side_by_side
def test_a_run_keeps_its_id_unless_it_is_cleared_whole_or_made_again(airflow, toys):
    toy, name = toys["again"], "x" * 240
    run = airflow.trigger("again", dag_run_id=name)
    run.wait()
    run.clear("start")
    run.wait()
    airflow.api("POST", f"{run.path}/clear", {"dry_run": False})
    run.wait()
    airflow.api("DELETE", run.path)

    assert airflow.trigger("again", dag_run_id=name).wait() == "success"
    first, partly_cleared, *others = (call["id"] for call in toy.calls("start"))
    assert first == partly_cleared
    assert [call["id"] for call in toy.calls("finish")] == [first, *others]
    assert len({first, *others}) == 3
    assert len(first) == 250


@pytest.mark.side_by_side
def test_the_final_step_sees_tasks_marked_by_hand(airflow, toys):
    toy = toys["marked"]
    toy.set_faults({"start": "busy"})
    run = airflow.trigger("marked")
    run.wait_for("start", "up_for_reschedule")
    run.mark("start", "failed")
    assert run.wait() == "failed"
    run.mark("start", "success")

    assert run.wait() == "success"
    assert [call["failed"] for call in toy.calls("finish")] == [True, False]


@pytest.mark.side_by_side
def test_only_a_backfill_gets_its_interval(airflow, toys):
    airflow.set_paused("nightly", False)
    [backfill] = airflow.backfill("nightly", "2026-03-01T00:00:00Z", "2026-03-01T23:00:00Z")
    manual = airflow.trigger("nightly", logical_date="2026-04-01T00:00:00Z")
    [scheduled] = eventually(lambda: airflow.runs("nightly", "scheduled"), "a scheduled run")

    assert [run.wait() for run in (backfill, manual, scheduled)] == ["success"] * 3
    assert {call["trigger"]: call["options"] for call in toys["nightly"].calls()} == {
        "backfill": {"start": "2026-03-01 08:00:00+00:00", "end": "2026-03-02 08:00:00+00:00"},
        "manual": {},
        "scheduled": {},
    }


def test_tasks_test_is_a_dry_run_of_one_batch_or_all(airflow, toys):
    versions = "SELECT count(*) FROM dag_version WHERE dag_id = 'rehearsed'"
    airflow.test_task("rehearsed", "a.load")
    airflow.test_task("rehearsed", "a.load", "--map-index", "2")
    airflow.test_task("rehearsed", "publish", "-t", json.dumps({"commit": True}))

    assert [(call["batch"], call["options"]) for call in toys["rehearsed"].calls()] == [
        (None, {"dry_run": True}),
        (2, {"dry_run": True}),
        (None, {"dry_run": True, "commit": True}),
    ]
    assert all("/__airflow_temporary_run_" in call["id"] for call in toys["rehearsed"].calls())
    assert airflow.metadata.rows(versions) == [(1,)]  # the scheduler's DAG is as it was


@pytest.mark.side_by_side
def test_a_scheduler_does_no_work_in_the_temporary_run_of_tasks_test(airflow, toys):
    run = airflow.trigger("bystander", dag_run_id="__airflow_temporary_run_2026-01-01__")

    assert run.wait() == "success"
    assert set(run.states().values()) == {"skipped"}
    assert toys["bystander"].calls() == []


def test_task_groups_follow_the_tasks_around_them(airflow, tmp_path):
    toy = Toy(tmp_path / "study.toy").write(*SHORT)
    source = f"""{IMPORTS}
from airflow.sdk import DAG, task
from airflow_redcap_etl import EtlTaskGroup

@task.branch
def choose():
    return ["one.start", "two.start"]

@task
def report(ti):
    return ti.xcom_pull("one.start", key="new_cutoff")

with DAG("by_hand"):
    one, two, unchosen = (EtlTaskGroup({str(toy.path)!r}, n) for n in ("one", "two", "unchosen"))
    choose() >> [one, two, unchosen]
    one >> report()
"""
    airflow.add_dag_file(source, "by_hand")
    run = airflow.trigger("by_hand", {"full": True})

    assert run.wait() == "success", run.logs()
    assert run.states()["unchosen.finish"] == "skipped"
    assert run.xcom("report") == run.xcom("one.start")["new_cutoff"]
    assert [call["options"] for call in toy.calls()] == [{"full": True}] * 4
    assert len({call["id"] for call in toy.calls()}) == 2


def test_a_broken_config_shows_twice_and_hides_no_other(airflow, tmp_path):
    Toy(tmp_path / "sound.toy").write(*SHORT)
    broken = Toy(tmp_path / "unsound.toy").write("start start", "odd step")
    problem = f"{broken.path}:2: There is no step like 'odd'."
    airflow.add_dag_file(DAG_FILE.format(folder=str(tmp_path)), "sound")
    airflow.add_dag_file(
        f"{IMPORTS}from airflow_redcap_etl import report_broken_configs  # for DAGs\n"
        f"report_broken_configs({str(tmp_path)!r})"
    )

    [error] = eventually(lambda: airflow.api("GET", "/importErrors")["import_errors"], "an error")
    assert problem in error["stack_trace"]
    [stand_in] = [name for name in airflow.dags() if name.startswith("broken_config.unsound")]
    [run] = eventually(lambda: airflow.runs(stand_in, "scheduled"), "the stand-in's run")
    assert run.wait() == "failed"
    assert problem in run.logs()
    assert "sound" in airflow.dags()
