"""Loads under the Celery executor, on two workers that share nothing but the configs."""

import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress

import pytest

from tests.airflow_side.harness import KEEPER, eventually, running_airflow
from tests.airflow_side.test_epts import CENTRAL, JOINED, LINKS, SITE, openmrs
from tests.epts.helpers import write
from tests.support.compare import assert_same_tables
from tests.support.configs import write_task
from tests.support.loads import clinic, load


class Workers:
    def __init__(self, airflow, stack, folder):
        self.airflow, self.stack, self.folder = airflow, stack, folder
        self.processes = {}

    def fill(self):
        """Start whichever of the two is not running."""
        for name in {"one", "two"} - set(self.processes):
            home = self.folder / name
            home.mkdir(exist_ok=True)
            own = {
                "AIRFLOW_HOME": str(home),
                "TMPDIR": str(home),
                "AIRFLOW__CORE__DAGS_FOLDER": str(self.airflow.home / "dags"),
                "AIRFLOW__CORE__HOSTNAME_CALLABLE": f"{__name__}.worker_name",
                "C_FORCE_ROOT": "1",
            }
            options = ["--skip-serve-logs", "--concurrency", "1", "--celery-hostname", name]
            options += ["--pid", home / f"{len(list(home.iterdir()))}.pid"]
            command = [sys.executable, "-m", "airflow", "celery", "worker", *options]
            self.processes[name] = start(
                self.stack, command, home / "out.log", self.airflow.env | own
            )

    def kill_the_one_running(self, run, task):
        name = run.tasks()[task]["hostname"]
        family = subprocess.run(["ps", "-eo", "pid=,ppid="], capture_output=True, text=True).stdout
        pairs = [tuple(map(int, line.split())) for line in family.splitlines()]
        doomed = [self.processes.pop(name).pid]
        for pid in doomed:  # a task has a session of its own, so the group would not do
            doomed += [child for child, parent in pairs if parent == pid]
        for pid in doomed:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return name


def worker_name():
    return os.path.basename(os.environ["AIRFLOW_HOME"])  # noqa: PTH119


def start(stack, command, log, env=None):
    output = stack.enter_context(log.open("a"))
    streams = {"stdin": subprocess.PIPE, "stdout": output, "stderr": output}
    kept = ["sh", "-c", KEEPER, "sh", *command]
    return stack.enter_context(subprocess.Popen(kept, env=env, start_new_session=True, **streams))


@pytest.fixture(scope="module")
def cluster(postgres_server, tmp_path_factory):
    home = tmp_path_factory.mktemp("airflow")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with ExitStack() as stack:
        redis = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
        start(stack, redis, home / "redis.log")
        metadata = stack.enter_context(postgres_server.database())
        options = {
            "AIRFLOW__CORE__EXECUTOR": "CeleryExecutor",
            "AIRFLOW__CELERY__BROKER_URL": f"redis://127.0.0.1:{port}/0",
            "AIRFLOW__CELERY__RESULT_BACKEND": f"db+{metadata.url}",
            "AIRFLOW__CELERY__OPERATION_TIMEOUT": "30",
            "AIRFLOW__SCHEDULER__TASK_INSTANCE_HEARTBEAT_TIMEOUT": "25",
        }
        airflow = stack.enter_context(running_airflow(home, metadata, options))
        yield Workers(airflow, stack, tmp_path_factory.mktemp("workers"))


@pytest.fixture
def workers(cluster):
    cluster.fill()
    return cluster


def test_a_redcap_load_survives_a_killed_worker(workers, redcap, new_database, tmp_path):
    study = redcap.serve(clinic(32))
    shared, alone = new_database("postgresql"), new_database("postgresql")
    load(write_task(tmp_path / "alone" / "study.ini", study, alone))
    settings = {"pages_per_batch": 2}
    write_task(tmp_path / "dag" / "many.ini", study, shared, batch_size=2, settings=settings)
    workers.airflow.deploy(tmp_path / "dag", "many")
    reached, killed = threading.Event(), threading.Event()

    def hold(request):
        if "20" in request.array("records") and not reached.is_set():
            reached.set()
            killed.wait(120)

    redcap.hook = hold
    run = workers.airflow.trigger("many")
    eventually(reached.is_set, "the fifth batch")
    victim = workers.kill_the_one_running(run, "many.load[4]")
    killed.set()

    assert run.wait() == "success", run.states()
    tasks = run.tasks()
    assert {task["hostname"] for task in tasks.values()} == {"one", "two"}
    assert tasks["many.load[4]"]["try_number"] == 2
    assert tasks["many.load[4]"]["hostname"] != victim
    assert_same_tables(shared, alone)


def test_an_epts_merge_survives_a_killed_worker(workers, mariadb, new_database, tmp_path):
    site, central = openmrs(mariadb, SITE), openmrs(new_database("postgresql"), CENTRAL)
    (tmp_path / "redcap-etl.yaml").write_text("defaults: {commits_per_task: 1}")
    write(tmp_path / "merge.json", site, central, *LINKS, operation={"processingBatch": 3})
    workers.airflow.deploy(tmp_path, "merge")
    waiting = """SELECT 1 FROM pg_stat_activity
                  WHERE datname = current_database() AND wait_event_type = 'Lock'"""

    with central.engine.connect() as blocker:
        blocker.exec_driver_sql("BEGIN; LOCK TABLE visit IN SHARE MODE")
        run = workers.airflow.trigger("merge")
        eventually(lambda: central.rows(waiting), "the insert of the visits")
        victim = workers.kill_the_one_running(run, "create.visit.load[0]")
        blocker.exec_driver_sql("ROLLBACK")

    assert run.wait() == "success", run.states()
    tasks = run.tasks()
    assert {task["hostname"] for task in tasks.values()} == {"one", "two"}
    assert tasks["create.visit.load[0]"]["try_number"] == 2
    assert tasks["create.visit.load[0]"]["hostname"] != victim
    rows = {"users": 2, "person": 3, "patient": 1, "visit": 2, "encounter": 2, "obs": 4}
    assert run.xcom("finish")["rows"] == rows
    found = [tuple(uuid and uuid.rstrip() for uuid in row) for row in central.rows(JOINED)]
    assert found == site.rows(JOINED)
