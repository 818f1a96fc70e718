"""Runs the installed ``redcap-etl`` command, as a user would."""

import subprocess
import sysconfig
from pathlib import Path

REDCAP_ETL = Path(sysconfig.get_path("scripts")) / "redcap-etl"


def redcap_etl(*arguments, status=0, **options):
    """Checks the exit status, and returns all that was printed."""
    done = subprocess.run(
        [REDCAP_ETL, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
        **options,
    )
    assert done.returncode == status, done.stdout
    return done.stdout
