"""What it takes for any one task to run alone, and harmlessly, under ``airflow tasks test``."""

import os
import sys
from collections.abc import Mapping
from typing import Any

from airflow.sdk.definitions.xcom_arg import PlainXComArg

TEMPORARY_RUN_PREFIX = "__airflow_temporary_run_"
ALL_BATCHES = {"batch": None, "batch_label": "all"}
_tested_whole: set[str] = set()  # task ids that the command named without a --map-index


def is_task_test() -> bool:
    """Only ``tasks test`` sets this variable; ``dags test`` does real work."""
    return os.environ.get("AIRFLOW_TEST_MODE") == "True"


def is_bystander(run_id: str) -> bool:
    """Whether a scheduler has found the command's temporary run, and started its other tasks."""
    return run_id.startswith(TEMPORARY_RUN_PREFIX) and not is_task_test()


class PlannedBatches(PlainXComArg):
    """The planning task's XCom or, under ``tasks test``, the batch that the command names."""

    def resolve(self, context: Mapping[str, Any]) -> Any:
        if not is_task_test():
            return super().resolve(context)
        task = context["ti"]
        if task.task_id in _tested_whole:
            return [ALL_BATCHES]
        return [
            {"batch": batch, "batch_label": str(batch + 1)} for batch in range(task.map_index + 1)
        ]


def allow_test_without_map_index(task_id: str) -> None:
    """Make ``tasks test`` run every batch of this task where it would demand a ``--map-index``.

    The command has no hook for this, so its lookup is wrapped, in that command's process only.
    Building the task unmapped instead is not safe: the command stores the DAG it has parsed,
    and a scheduler would run it.
    """
    command: Any = sys.modules.get("airflow.cli.commands.task_command")
    if not (command and is_task_test()):
        return
    get_task_instance = command._get_ti

    def with_default_index(task: Any, map_index: int, **kwargs: Any) -> Any:
        if task.task_id == task_id and map_index < 0:
            _tested_whole.add(task_id)
            map_index = 0
        return get_task_instance(task, map_index, **kwargs)

    command._get_ti = with_default_index
