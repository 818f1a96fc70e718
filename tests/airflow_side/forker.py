"""Imports Airflow once, then runs each ``airflow`` command on standard input in a fork."""

import asyncio
import json
import os
import sys
from functools import cache
from multiprocessing import get_context

import httpx

from tests.airflow_side.preloaded import preload_for_tasks
from tests.support.preloading import kept_for_good


def run(output, arguments):
    from airflow.__main__ import main

    file = os.open(output, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(file, 1)
    os.dup2(file, 2)
    sys.argv = ["airflow", *arguments]
    main()


@cache
def warm_up_task_api():
    """``tasks test`` and ``dags test`` embed this API, whose first request takes many seconds."""
    from airflow.sdk.execution_time.supervisor import in_process_api_server

    preload_for_tasks()
    with kept_for_good():
        transport = httpx.ASGITransport(in_process_api_server().app)
        request = httpx.Request("GET", "http://localhost/no-such-route")
        asyncio.run(transport.handle_async_request(request))


def serve():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    with kept_for_good():
        import airflow.__main__  # noqa: F401

    for line in sys.stdin:
        output, *arguments = json.loads(line)
        if "test" in arguments:
            warm_up_task_api()
        command = get_context("fork").Process(target=run, args=(output, arguments))
        command.start()
        command.join(timeout=180)
        command.kill()
        command.join()
        print(command.exitcode, file=replies, flush=True)


if __name__ == "__main__":
    serve()
