"""A real Airflow on loopback: scheduler, DAG processor and API server over PostgreSQL.

airflow.deploy(config.parent, "study")
run = airflow.trigger("study", {"full": True})
assert run.wait() == "success", run.logs()
"""

import base64
import json
import os
import secrets
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import httpx

ROOT = Path(__file__).resolve().parents[2]
# Ends its own process group once standard input closes, which it does however the tests end.
KEEPER = '"$@" & read -r _; kill -KILL 0'
BASE_PATH = "/airflow"  # as behind a proxy
USERS = {"admin": "admin", "guest": "viewer"}
SERVICES = (["api-server"], ["dag-processor"], ["scheduler", "--skip-serve-logs"])
DAG_FILE = "from airflow_redcap_etl import load_dags\nload_dags({folder!r}, globals())\n"


def eventually(look, what, seconds=180):
    """The first true value that ``look`` returns."""
    deadline = time.monotonic() + seconds
    while not (found := look()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.2)
    return found


def connection_to(database):
    """The fields of an Airflow connection to one of the tests' databases."""
    if not (at := database.server):
        return {"conn_type": "sqlite", "host": database.name}
    login = {"host": at.host, "port": at.port, "login": at.user, "password": at.password}
    return {
        "conn_type": at.kind.replace("postgresql", "postgres"),
        "schema": database.name,
        **login,
    }


def environment(home, metadata_url, port):
    url = f"http://127.0.0.1:{port}{BASE_PATH}"
    lineage = {"type": "file", "log_file_path": str(home / "lineage.jsonl"), "append": True}
    options = {
        "database": {"sql_alchemy_conn": metadata_url},
        "core": {
            "executor": "LocalExecutor",
            "parallelism": 10,
            "load_examples": False,
            "fernet_key": base64.urlsafe_b64encode(secrets.token_bytes(32)).decode(),
            "test_connection": "Enabled",
            "default_task_retry_delay": 1,
            "min_serialized_dag_update_interval": 0,
            "auth_manager": "tests.airflow_side.rights.NarrowAuthManager",
            "simple_auth_manager_users": ",".join(map(":".join, USERS.items())),
            "execution_api_server_url": f"{url}/execution/",
        },
        "api": {"host": "127.0.0.1", "port": port, "base_url": url},
        "api_auth": {"jwt_secret": secrets.token_hex(32)},
        "scheduler": {"scheduler_idle_sleep_time": 0.2},
        # New and edited DAG files are parsed at once, and the others left in peace.
        "dag_processor": {
            "refresh_interval": 1,
            "bundle_refresh_check_interval": 1,
            "min_file_process_interval": 3600,
        },
        "openlineage": {"transport": json.dumps(lineage), "selective_enable": True},
        "redcap_etl": {"wait_interval": 8},
    }
    inherited = {name: value for name, value in os.environ.items() if "AIRFLOW" not in name}
    return inherited | {
        "AIRFLOW_HOME": str(home),
        "XDG_STATE_HOME": str(home / "state"),
        "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)])),
        "NO_PROXY": "127.0.0.1,localhost",
        **{
            f"AIRFLOW__{section}__{name}".upper(): str(value)
            for section, values in options.items()
            for name, value in values.items()
        },
    }


@contextmanager
def running_airflow(home, metadata, variables=(), *, preload=False, set_up=lambda airflow: None):
    """With ``preload``, tasks start sooner than they do in an Airflow as installed.

    ``set_up`` is called once the database is made, and before any service starts.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = environment(home, metadata.url, port) | dict(variables)
    password = secrets.token_hex(8)
    (home / "dags").mkdir()
    passwords = home / "simple_auth_manager_passwords.json.generated"
    passwords.write_text(json.dumps(dict.fromkeys(USERS, password)))
    with ExitStack() as stack:

        def start(name, *command, **streams):
            log = stack.enter_context((home / f"{name}.log").open("w"))
            how = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log} | streams
            process = subprocess.Popen(command, env=env, text=True, start_new_session=True, **how)
            return stack.enter_context(process)

        python = [sys.executable, "-m"]
        forker = start("forker", *python, "tests.airflow_side.forker", stdout=subprocess.PIPE)
        url = env["AIRFLOW__API__BASE_URL"]
        http = stack.enter_context(httpx.Client(base_url=url, timeout=60, trust_env=False))
        airflow = Airflow(home, env, metadata, url, password, http, forker)
        migration = airflow.command("db", "migrate")
        assert migration.status == 0, migration.output
        set_up(airflow)
        module = "tests.airflow_side.preloaded" if preload else "airflow"
        for service in SERVICES:
            start(service[0], "sh", "-c", KEEPER, "sh", *python, module, *service)
        token = eventually(airflow.log_in, f"the API server (see {home})")
        http.headers["Authorization"] = f"Bearer {token}"
        yield airflow


@dataclass(frozen=True)
class Finished:
    status: int
    output: str


@dataclass(frozen=True)
class Airflow:
    home: Path
    env: dict  # gives another program this Airflow's connections
    metadata: object  # its database
    url: str
    password: str  # of every user
    http: httpx.Client
    forker: subprocess.Popen

    def log_in(self, user="admin"):
        try:
            reply = self.http.post(
                "/auth/token", json={"username": user, "password": self.password}
            )
        except httpx.TransportError:
            return None
        return reply.json()["access_token"]

    def api(self, method, path, body=None):
        reply = self.http.request(method, f"/api/v2{path}", json=body)
        assert reply.is_success, reply.text
        return reply.json() if reply.content else None

    def command(self, *arguments):
        """``airflow ARGUMENTS``, without the seconds that importing Airflow takes."""
        output = self.home / "command.log"
        print(json.dumps([str(output), *arguments]), file=self.forker.stdin, flush=True)
        return Finished(int(self.forker.stdout.readline()), output.read_text())

    def test_task(self, dag_id, task_id, *arguments):
        """The output of a ``tasks test`` that must pass. Its exit status would not tell."""
        output = self.command("tasks", "test", dag_id, task_id, *arguments).output
        assert "new_state=success" in output, output
        return output

    def add_dag_file(self, source, *dag_ids):
        """Write a DAG file and wait for those DAGs, which start paused. Ids must be unique."""
        path = self.home / "dags" / f"{secrets.token_hex(4)}.py"
        path.with_suffix("").write_text(source)
        path.with_suffix("").rename(path)  # never seen half written
        eventually(lambda: set(dag_ids) <= set(self.dags()), f"{dag_ids} from {path}", 30)
        return path

    def deploy(self, folder, *dag_ids):
        return self.add_dag_file(DAG_FILE.format(folder=str(folder)), *dag_ids)

    def dags(self):
        """The ids of the DAGs that can run."""
        return [name for (name,) in self.metadata.rows("SELECT dag_id FROM dag WHERE NOT is_stale")]

    def add_connection(self, conn_id, conn_type, **fields):
        if "extra" in fields:
            fields["extra"] = json.dumps(fields["extra"])
        self.api(
            "POST", "/connections", {"connection_id": conn_id, "conn_type": conn_type} | fields
        )
        return f"airflow://{conn_id}"

    def set_paused(self, dag_id, paused):
        self.api("PATCH", f"/dags/{dag_id}", {"is_paused": paused})

    def trigger(self, dag_id, conf=None, **fields):
        self.set_paused(dag_id, False)
        body = {"logical_date": None, "conf": conf or {}} | fields
        return DagRun(self, dag_id, self.api("POST", f"/dags/{dag_id}/dagRuns", body)["dag_run_id"])

    def backfill(self, dag_id, first, last, **fields):
        """The runs of a new backfill over those logical dates."""
        body = {"dag_id": dag_id, "from_date": first, "to_date": last} | fields
        self.api("POST", "/backfills", body)
        return self.runs(dag_id, "backfill")

    def runs(self, dag_id, run_type):
        sql = f"SELECT run_id FROM dag_run WHERE dag_id = '{dag_id}' AND run_type = '{run_type}'"
        return [DagRun(self, dag_id, name) for (name,) in sorted(self.metadata.rows(sql))]

    def asset_events(self, process_id):
        """The extra of each event of the process's asset."""
        found = self.api("GET", f"/assets/events?source_dag_id={process_id}")["asset_events"]
        return [event["extra"] for event in found]

    def everything_stored(self):
        """Airflow's whole database and all its logs as one text, to look for leaks in."""
        rows = (self.metadata.rows(f'SELECT * FROM "{name}"') for name in self.metadata.tables())
        logs = (path.read_text() for path in self.home.rglob("*.log"))
        return "\n".join([*map(repr, rows), *logs])


@dataclass(frozen=True)
class DagRun:
    airflow: Airflow
    dag_id: str
    id: str

    @property
    def path(self):
        return f"/dags/{self.dag_id}/dagRuns/{quote(self.id, safe='')}"

    def wait(self):
        """The state that the run ends in."""
        sql = (
            f"SELECT state FROM dag_run WHERE dag_id = '{self.dag_id}' AND run_id = '{self.id}' "
            "AND state IN ('success', 'failed')"
        )
        return eventually(lambda: self.airflow.metadata.rows(sql), f"{self.id} to end")[0][0]

    def tasks(self):
        """Task instances as the API gives them, by ``task_id`` or ``task_id[map_index]``."""
        tasks = self.airflow.api("GET", f"{self.path}/taskInstances?limit=100")["task_instances"]
        return {f"{t['task_id']}[{t['map_index']}]".removesuffix("[-1]"): t for t in tasks}

    def states(self):
        return {name: task["state"] for name, task in self.tasks().items()}

    def wait_for(self, task, state):
        """Polling the API would keep a core busy, so this asks it only when the state is there."""
        sql = (
            f"SELECT 1 FROM task_instance WHERE dag_id = '{self.dag_id}' AND run_id = '{self.id}' "
            f"AND task_id = '{task.partition('[')[0]}' AND state = '{state}'"
        )
        eventually(
            lambda: self.airflow.metadata.rows(sql) and self.states().get(task) == state,
            f"{task} to be {state}",
        )

    def xcom(self, task_id, key="return_value"):
        path = f"{self.path}/taskInstances/{task_id}/xcomEntries/{key}?stringify=false"
        return self.airflow.api("GET", path)["value"]

    def clear(self, *tasks, downstream=False, only_failed=False):
        """A task is an id or ``(id, map_index)``. Naming none clears the whole run."""
        body = {"dag_run_id": self.id, "dry_run": False, "task_ids": list(tasks) or None}
        body |= {"include_downstream": downstream, "only_failed": only_failed}
        self.airflow.api("POST", f"/dags/{self.dag_id}/clearTaskInstances", body)

    def mark(self, task_id, state):
        self.airflow.api("PATCH", f"{self.path}/taskInstances/{task_id}", {"new_state": state})

    def mark_failed(self):
        self.airflow.api("PATCH", self.path, {"state": "failed"})

    def logs(self, task_id="*"):
        folder = self.airflow.home / "logs" / f"dag_id={self.dag_id}" / f"run_id={self.id}"
        return "".join(path.read_text() for path in folder.glob(f"task_id={task_id}/**/*.log"))
