"""Every Airflow task imports anew, so a run must import only what it uses."""

import re
import subprocess
import sys

from tests.contract.sites import AvniSite

RUN = """
import sys, airflow_redcap_etl
assert airflow_redcap_etl.run(sys.argv[1]).succeeded
print(*sys.modules)
"""


def test_a_run_needs_neither_polars_nor_another_format(tmp_path, sqlite):
    site = AvniSite("avni", tmp_path, sqlite, None)
    site.create_tables()
    site.advance()
    modules = subprocess.check_output([sys.executable, "-c", RUN, site.config], text=True).split()

    assert site.loaded() == site.expected()
    assert "polars" not in modules
    assert [name for name in modules if re.search(r"formats\.(?!avni)\w+\.process", name)] == []
