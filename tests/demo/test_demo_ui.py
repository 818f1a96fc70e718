"""``redcap-etl demo --ui``, and the examples that it shows."""

import re
import signal
import subprocess
from pathlib import Path

import httpx
import psutil

from airflow_redcap_etl import catalog, run
from airflow_redcap_etl.demo.workspace import EXAMPLES, Workspace
from tests.support.command import REDCAP_ETL
from tests.support.sweeps import only_exhaustive

CONFIGS = Path(__file__).parents[2] / "configs"


def test_each_formats_example_ships_with_the_demo_and_runs_in_its_folder(tmp_path):
    workspace = Workspace(tmp_path / "my démo")
    workspace.write("http://127.0.0.1/api/", "A" * 32)
    workspace.add_examples()

    found = catalog.discover(workspace.config.parent)

    own_folders = {settings.parent for settings in CONFIGS.resolve().glob("*/redcap-etl.yaml")}
    assert {example.resolve() for example in EXAMPLES.iterdir()} == own_folders
    assert found.broken == {}
    assert {each.format for each in found.processes} == {"redcap", *(f.name for f in own_folders)}
    for process in found.processes:
        if process.format != "redcap":
            assert run(process.path).exception is None, process.id


@only_exhaustive
def test_the_ui_shows_real_runs_on_loopback_and_stops_on_ctrl_c(tmp_path):
    command = [REDCAP_ETL, "demo", tmp_path / "my démo", "--ui"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as demo:
        try:
            said = ""
            while "That is all" not in said:
                line = demo.stdout.readline()
                assert line, said
                said += line
            shown = dict(re.findall(r"(Open|Username|Password) +(\S+)", said))
            url = shown["Open"].partition("/plugin")[0]
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
                login = {"username": shown["Username"], "password": shown["Password"]}
                token = http.post("/auth/token", json=login).json()["access_token"]
                http.headers["Authorization"] = f"Bearer {token}"
                tab = http.get("/redcap-etl/dags/study").text
            family = psutil.Process(demo.pid).children(recursive=True)
            sockets = [each for child in family for each in child.net_connections()]
        finally:
            demo.send_signal(signal.SIGINT)
        assert "Airflow has stopped." in demo.stdout.read()

    assert demo.returncode == 0
    assert re.findall(r"(\w+ to fail )?\(failed\)", said) == ["meant to fail "]
    assert all(
        text in tab for text in ("Up to date", "pulse", "weight_kg", "refused the API token")
    )
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
    _, alive = psutil.wait_procs(family, timeout=10)
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []
