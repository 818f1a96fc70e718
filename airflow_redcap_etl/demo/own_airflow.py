"""A temporary Airflow for the demo. Nothing of the user's Airflow is read or changed."""

import base64
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import urllib3

from airflow_redcap_etl.demo.study import TOKEN
from airflow_redcap_etl.demo.workspace import TOKEN_VARIABLE

USER = "demo"
_SERVICES = ("api-server", "dag-processor", "scheduler --skip-serve-logs")
_COMMAND_LINE = """
import sys
from airflow.__main__ import main

for command in sys.argv[1:]:
    sys.argv = ["airflow", *command.split()]
    main()
"""
# Ends a service's whole process group once its input closes, as it does however the demo ends.
_KEEPER = 'exec 3<&0; (read -r _ <&3; kill -KILL 0) & exec "$@" </dev/null 3<&-'
_PATIENCE_SECONDS = 600
# On a busy machine, SQLite's own five seconds of waiting for a lock are too few.
CONNECT_ARGS = {"timeout": 60}


class AirflowError(Exception):
    """The demo's Airflow has failed, and its log has the cause."""


class Airflow:
    def __init__(self, home: Path, dags: Path, log: IO[bytes], stack: ExitStack) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url, self.password = f"http://127.0.0.1:{port}", secrets.token_urlsafe(12)
        self._home, self._log, self._stack = home, log, stack
        self._services: dict[str, subprocess.Popen[bytes]] = {}
        self._login: dict[str, str] = {}
        options = {
            "api__base_url": self.url,
            "api__host": "127.0.0.1",
            "api__port": port,
            "api_auth__jwt_secret": secrets.token_hex(32),
            "core__dags_folder": dags.resolve(),
            "core__execution_api_server_url": f"{self.url}/execution/",
            "core__fernet_key": base64.urlsafe_b64encode(secrets.token_bytes(32)).decode(),
            "core__load_examples": False,
            "core__parallelism": 3,
            "core__simple_auth_manager_users": f"{USER}:admin",
            "core__test_connection": "Enabled",
            "database__sql_alchemy_connect_args": f"{__name__}.CONNECT_ARGS",
            "logging__colored_console_log": False,
            "scheduler__scheduler_idle_sleep_time": 0.3,
            "workers__execution_api_timeout": 90,
        }
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("AIRFLOW")}
        self._environment = inherited | {
            "AIRFLOW_HOME": str(home),
            "OPENLINEAGE_DISABLED": "true",
            "XDG_STATE_HOME": str(home),
            "no_proxy": "*",
            TOKEN_VARIABLE: TOKEN,  # never the user's own
            **{f"AIRFLOW__{name.upper()}": str(value) for name, value in options.items()},
        }

    def run_commands(self, *commands: str) -> None:
        """Run ``airflow`` commands in one interpreter, as each would take seconds to start."""
        if self._start(*commands).wait():
            named = " or ".join(f"'airflow {command}'" for command in commands)
            raise AirflowError(f"{named} failed.")

    def serve(self) -> None:
        """Start the services, and return once the UI answers."""
        passwords = self._home / "simple_auth_manager_passwords.json.generated"
        passwords.write_text(json.dumps({USER: self.password}))
        self._services = {service.split()[0]: self._start(service) for service in _SERVICES}
        self.wait_until(self._log_in, "its web server")

    def api(self, method: str, path: str, **body: Any) -> Any:
        """Call the REST API. Return None if there is no such thing, or not yet."""
        return self._request(method, f"/api/v2{path}", body)

    def wait_until(self, look: Callable[[], Any], what: str) -> Any:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not (found := look()):
            if time.monotonic() > deadline:
                raise AirflowError(f"Airflow took too long over {what}.")
            self.rest()
        return found

    def rest(self) -> None:
        time.sleep(1)
        for name, service in self._services.items():
            if service.poll() is not None:
                raise AirflowError(f"Airflow's {name} has stopped.")

    def _log_in(self) -> bool:
        with suppress(AirflowError):
            reply = self._request(
                "POST", "/auth/token", {"username": USER, "password": self.password}
            )
            self._login = {"Authorization": f"Bearer {reply['access_token']}"}
        return bool(self._login)

    def _request(self, method: str, path: str, body: dict[str, Any]) -> Any:
        try:
            reply = urllib3.request(
                method, self.url + path, json=body or None, headers=self._login, timeout=120
            )
        except urllib3.exceptions.HTTPError:
            raise AirflowError("Airflow's web server does not answer.") from None
        if reply.status >= 400 and reply.status != 404:
            raise AirflowError(f"Airflow answered HTTP {reply.status} for {path}.")
        return None if reply.status == 404 else reply.json()

    def _start(self, *commands: str) -> subprocess.Popen[bytes]:
        process = subprocess.Popen(
            ["/bin/sh", "-c", _KEEPER, "sh", sys.executable, "-c", _COMMAND_LINE, *commands],
            cwd=self._home,
            env=self._environment,
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )
        self._stack.callback(process.communicate)  # closes its input, and waits
        return process


@contextmanager
def temporary_airflow(dags: Path, log: Path) -> Iterator[Airflow]:
    """Make an Airflow whose database is ready. Afterwards it is stopped and removed."""
    with ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        airflow = Airflow(Path(home), dags, stack.enter_context(log.open("ab")), stack)
        airflow.run_commands("db migrate")
        yield airflow
