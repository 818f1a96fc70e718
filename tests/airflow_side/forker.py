"""Imports Airflow once, then runs each ``airflow`` command on standard input in a fork."""

import json
import os
import sys
from multiprocessing import get_context


def run(output, arguments):
    from airflow.__main__ import main

    file = os.open(output, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(file, 1)
    os.dup2(file, 2)
    sys.argv = ["airflow", *arguments]
    main()


def serve():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    import airflow.__main__
    import airflow.api_fastapi.execution_api.app
    import airflow.api_fastapi.execution_api.routes
    import airflow.cli.commands.task_command  # noqa: F401

    for line in sys.stdin:
        output, *arguments = json.loads(line)
        command = get_context("fork").Process(target=run, args=(output, arguments))
        command.start()
        command.join(timeout=180)
        command.kill()
        command.join()
        print(command.exitcode, file=replies, flush=True)


if __name__ == "__main__":
    serve()
