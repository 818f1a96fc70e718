"""The package as a user installs it: plain pip, outside the checkout, with no compiler."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_and_airflow_lists_the_provider(tmp_path, source):
    def call(*command):
        env = os.environ | {
            "AIRFLOW_HOME": str(tmp_path / "airflow"),
            "PYTHONPATH": "",
            "CC": "false",
        }
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    programs, target = tmp_path / "venv" / "bin", f"git+file://{ROOT}"
    call(sys.executable, "-m", "venv", programs.parent)
    if source == "wheel":
        call(programs / "pip", "wheel", "--no-deps", ROOT)
        (target,) = tmp_path.glob("*.whl")
    call(programs / "pip", "install", target)

    assert "_etl_rejects" in call(programs / "redcap-etl", "demo", "demo")
    assert "airflow-redcap-etl" in call(programs / "airflow", "providers", "list", "-o", "plain")
