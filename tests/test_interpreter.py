import os
import subprocess
import sys

SHOW_ALLOCATOR = """
import os
from airflow_redcap_etl.core.interpreter import tune_for_loading
tune_for_loading()
import polars
print(os.environ["_RJEM_MALLOC_CONF"])
"""


def test_memory_is_handed_back_promptly_whatever_a_parent_passed_on():
    inherited = os.environ | {"_RJEM_MALLOC_CONF": "dirty_decay_ms:500,narenas:2"}
    shown = subprocess.check_output(
        [sys.executable, "-c", SHOW_ALLOCATOR], env=inherited, text=True
    )
    values = dict(pair.split(":") for pair in shown.strip().split(","))
    assert (values["dirty_decay_ms"], values["narenas"]) == ("50", "2")
