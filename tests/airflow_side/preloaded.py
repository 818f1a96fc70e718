"""The ``airflow`` command, with all already imported that each task or parse would import again.

The demo's test and the benchmarks run Airflow as it is installed.
"""

import sys

from tests.support.preloading import collect_rarely, kept_for_good, preload

MODULES = """
    airflow.sdk.execution_time.task_runner airflow.dag_processing.dagbag
    airflow.providers.postgres.hooks.postgres airflow.providers.mysql.hooks.mysql
    airflow_redcap_etl.factory airflow_redcap_etl.hooks.connections
"""


def preload_for_tasks():
    preload(*MODULES.split())


def notice_ended_tasks_at_once():
    """A supervisor that sees a task's sockets close just before it exits sleeps for five seconds.

    On a busy machine most do, and a failed task's state is not reported until then.
    """
    from airflow.sdk.execution_time.supervisor import ActivitySubprocess

    wait = ActivitySubprocess._service_subprocess

    def wait_briefly(self, max_wait_time, **options):
        return wait(self, max_wait_time if self._open_sockets else 0.02, **options)

    ActivitySubprocess._service_subprocess = wait_briefly


if __name__ == "__main__":
    with kept_for_good():
        from airflow.__main__ import main
    if "api-server" in sys.argv:
        collect_rarely()
    else:  # these fork, and may rely on the collector to close their end of a child's socket
        preload_for_tasks()
        notice_ended_tasks_at_once()
    main()
