"""Starts the ``redcap-etl`` command in an interpreter of its own."""

import atexit
import gc
import io
import sys

from airflow_redcap_etl.core.interpreter import tune_for_loading


def main() -> int:
    tune_for_loading()  # first, as it also speeds up the imports
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a locale's encoding may lack a name's letters
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    from airflow_redcap_etl import cli

    return cli.main()


if __name__ == "__main__":
    raise SystemExit(main())
