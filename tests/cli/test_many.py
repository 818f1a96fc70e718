"""Commands on a folder. They run as programs, since only a fresh interpreter can fork."""

import os
import signal
import subprocess
import threading

from airflow_redcap_etl.cli import main
from tests.support.command import REDCAP_ETL, redcap_etl
from tests.support.configs import write_task
from tests.support.databases import Database
from tests.support.projects import field, project
from tests.support.redcap import asks_for_records


def served(redcap, number):
    made = project(field("age", validation="integer"), records=[{"record_id": "1", "age": "5"}])
    made.token = f"{number:032X}"
    return redcap.serve(made)


def closing_lines(output, count):
    return [line.split(None, 2) for line in output.splitlines()[-count:]]


def test_a_folder_runs_side_by_side_in_order_and_past_failures(redcap, sqlite, tmp_path, capsys):
    names = ["a_second", "b", "c", "refused", "after_refused", "after_broken", "circle"]
    for number, name in enumerate(names):
        write_task(
            tmp_path / f"{name}.ini", served(redcap, number), sqlite, table_prefix=f"{name}_"
        )
    redcap.projects[3].token = "F" * 32
    write_task(tmp_path / "broken.ini", redcap.projects[0], sqlite, batch_size="many")
    (tmp_path / "redcap-etl.yaml").write_text(
        "processes: {a_second.ini: {after: b}, after_refused.ini: {after: refused},"
        " after_broken.ini: {after: broken}, circle.ini: {after: circle}}"
    )
    meeting, met = threading.Barrier(2), set()

    def meet(request):
        if (number := int(request.params["token"], 16)) in (1, 2) and request.content == "metadata":
            meeting.wait(60)
            met.add(number)

    redcap.hook = meet
    lines = closing_lines(redcap_etl("run", tmp_path, status=2), 8)
    redcap.hook = None

    assert met == {1, 2}
    assert [(name, outcome) for name, outcome, _ in lines] == [
        *((name, "ok") for name in ("a_second", "b", "c")),
        *((name, "skipped") for name in ("after_broken", "after_refused")),
        *((name, "failed") for name in ("circle", "refused", "broken")),
    ]
    assert "token" in lines[6][2]
    runs = "SELECT {} FROM _etl_runs WHERE process = '{}'"
    assert sqlite.rows(runs.format("finished_at", "b")) <= sqlite.rows(
        runs.format("started_at", "a_second")
    )

    checked = redcap_etl("check", tmp_path, status=2).splitlines()
    assert [line[4:] for line in checked if line.startswith("ok: ")] == sorted(
        {*names} - {"refused"}
    )

    assert main(["status", str(tmp_path)]) == 2
    assert [line.split()[:2] for line in capsys.readouterr().out.splitlines()] == [
        ["broken", "broken"],
        ["refused", "failed"],
        *([name, "not"] for name in ("after_broken", "after_refused", "circle")),
        *([name, "ok"] for name in ("a_second", "b", "c")),
    ]
    assert main(["run", str(tmp_path), "--records", "1"]) == 1
    assert main(["run", str(tmp_path), "--only", "x"]) == 1


def test_a_failed_export_does_not_hold_back_what_follows_the_load(redcap, sqlite, tmp_path):
    for number, name in enumerate("ab"):
        write_task(
            tmp_path / f"{name}.ini", served(redcap, number), sqlite, table_prefix=f"{name}_"
        )
    (tmp_path / "redcap-etl.yaml").write_text(
        "processes: {a.ini: {exports: {x: {to: out, format: csv, tables: [nil]}}},"
        " b.ini: {after: a}}"
    )

    lines = closing_lines(redcap_etl("run", tmp_path, status=2), 2)

    assert [line[:2] for line in lines] == [["b", "ok"], ["a", "failed"]]
    assert "nil" in lines[1][2]


def test_ctrl_c_stops_every_run_and_starts_no_other(redcap, sqlite, tmp_path):
    for number, name in enumerate("abc"):
        write_task(
            tmp_path / f"{name}.ini", served(redcap, number), sqlite, table_prefix=f"{name}_"
        )
    asked, over = threading.Semaphore(0), threading.Event()

    def stall(request):
        if asks_for_records(request):
            asked.release()
            over.wait(120)

    redcap.hook = stall
    command = [REDCAP_ETL, "run", tmp_path, "--jobs", "2"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, start_new_session=True, **pipes) as running:
        try:
            assert asked.acquire(timeout=60)
            assert asked.acquire(timeout=60)
            os.killpg(running.pid, signal.SIGINT)  # as a terminal does
            output, errors = running.communicate(timeout=60)
        finally:
            over.set()
    assert running.returncode == 2
    assert "Traceback" not in errors
    assert closing_lines(output, 3) == [
        ["c", "skipped", "The command was interrupted."],
        *([name, "failed", "The run was interrupted."] for name in "ab"),
    ]
    assert sqlite.rows("SELECT outcome FROM _etl_runs") == [("failed",)] * 2


def test_projects_run_in_new_interpreters_where_forking_is_unsafe(redcap, tmp_path, monkeypatch):
    monkeypatch.setattr("airflow_redcap_etl.cli.running_many.can_fork", lambda: False)
    monkeypatch.setenv("HEART", served(redcap, 1).token)
    entry = f"{{redcap: '{redcap.url}', token_env: HEART, to: 'sqlite:///all.db'}}"
    (file := tmp_path / "redcap-etl.yaml").write_text(f"projects: {{heart: {entry}}}")
    assert main(["run", str(file), "--set", "schema=raw"]) == 0
    assert Database(str(tmp_path / "raw.db")).rows("SELECT age FROM main") == [(5,)]
