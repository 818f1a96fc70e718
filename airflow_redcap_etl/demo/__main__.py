"""Serves the sample study until interrupted, so that the demo's config can be run again."""

import argparse
import threading
from contextlib import suppress

from airflow_redcap_etl.demo.server import RedcapServer
from airflow_redcap_etl.demo.study import study


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m airflow_redcap_etl.demo", description=__doc__)
    parser.add_argument("port", type=int, nargs="?", default=0, help="default: any free one")
    port, project = parser.parse_args().port, study()
    try:
        server = RedcapServer(project, port=port)
    except (OSError, OverflowError) as error:
        parser.error(f"cannot listen on port {port}: {error}")
    with server, suppress(KeyboardInterrupt):
        print(f"Serving {server.url} for the token {project.token}; Ctrl-C stops.", flush=True)
        threading.Event().wait()


if __name__ == "__main__":
    main()
