"""The demo's folder: the files a user would write, and Airflow run on them."""

import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

DAG_ID = "study"

CONFIG = """\
; An ordinary REDCap-ETL task file.
redcap_api_url = {url}
data_source_api_token = {token}
db_connection = SQLite:../study.db

; Generate the rules from the project's dictionary: a table per form.
transform_rules_source = 3
autogen_include_dag_fields = 1
autogen_include_survey_fields = 1
"""
SETTINGS = """\
# What REDCap-ETL's own files have no place for.
defaults:
  retries: 0
  tags: [demo]
"""
DAG_FILE = '''\
"""One Airflow DAG for each config in the folder."""

from airflow_redcap_etl import load_dags

load_dags("../configs", globals())
'''


@dataclass(frozen=True)
class Workspace:
    folder: Path

    @property
    def config(self) -> Path:
        return self.folder / "configs" / f"{DAG_ID}.ini"

    @property
    def dag_file(self) -> Path:
        return self.folder / "dags" / "redcap_etl_demo.py"

    @property
    def database(self) -> Path:
        return self.folder / "study.db"

    @property
    def log(self) -> Path:
        return self.folder / "airflow.log"

    def holds_other_files(self) -> bool:
        return self.folder.exists() and any(self.folder.iterdir()) and not self.dag_file.exists()

    def write(self, url: str, token: str) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.database.unlink(missing_ok=True)
        files = {
            self.dag_file: DAG_FILE,
            self.config: CONFIG.format(url=url, token=token),
            self.config.with_name("redcap-etl.yaml"): SETTINGS,
            self.log: "",
        }
        for path, text in files.items():
            path.parent.mkdir(mode=0o700, exist_ok=True)
            path.touch(mode=0o600)
            path.write_text(text, encoding="utf-8")

    def run_dag(self) -> bool:
        """Whether the run succeeded. Nothing of the user's own Airflow is read or changed."""
        environment = {k: v for k, v in os.environ.items() if not k.startswith("AIRFLOW")}
        with tempfile.TemporaryDirectory() as home, self.log.open("ab") as log:
            environment |= {
                "AIRFLOW_HOME": home,
                "AIRFLOW__CORE__DAGS_FOLDER": str(self.dag_file.parent.resolve()),
                "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
                "AIRFLOW__LOGGING__COLORED_CONSOLE_LOG": "false",
                "no_proxy": "*",
            }

            def airflow(*arguments: str) -> bool:
                command = [sys.executable, "-m", "airflow", *arguments]
                done = subprocess.run(
                    command,
                    cwd=home,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                )
                return done.returncode == 0

            return airflow("db", "migrate") and airflow("dags", "test", DAG_ID)
