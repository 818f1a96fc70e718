"""Under Airflow each step imports anew, so those that move no rows do without Polars."""

import subprocess
import sys

from tests.support.configs import write_task
from tests.support.loads import load

RUN = """
import sys
from airflow_redcap_etl import run
sys.modules["polars"] = None
if error := run(sys.argv[1]).exception:
    raise error
"""


def test_a_run_starts_runs_sql_and_finishes_without_polars(database, tmp_path):
    sql = {"post_processing_sql": "CREATE TABLE IF NOT EXISTS made (a INT)"}
    config = write_task(tmp_path / "sql.ini", None, database, settings={"keep_runs": "1s"}, **sql)
    load(config)
    done = subprocess.run([sys.executable, "-c", RUN, config], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
