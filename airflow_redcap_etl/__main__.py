"""Starts the ``redcap-etl`` command in an interpreter of its own."""

import atexit
import gc

from airflow_redcap_etl.core.interpreter import tune_for_loading


def main() -> int:
    tune_for_loading()  # first, as it also speeds up the imports
    atexit.register(gc.freeze)
    from airflow_redcap_etl import cli

    return cli.main()


if __name__ == "__main__":
    raise SystemExit(main())
