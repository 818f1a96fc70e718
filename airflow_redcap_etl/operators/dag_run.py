"""What a task can learn about the other steps of its DAG run."""

import re
import secrets
from collections.abc import Iterator, Mapping
from itertools import takewhile

from airflow.sdk import Context

from airflow_redcap_etl.core.process import MappedStep, Process, Step
from airflow_redcap_etl.core.run import Result
from airflow_redcap_etl.operators.task_test import is_task_test

RUN_ID_KEY = "etl_run_id"
_MAX_RUN_ID_LENGTH = 250


def task_name(step_id: str) -> str:
    """A step's id, in the characters that Airflow allows."""
    return re.sub(r"[^\w.-]", "_", step_id)


class EarlierSteps(Mapping[str, Result]):
    """The results of the unmapped steps before this one, each fetched from XCom when read."""

    def __init__(self, context: Context, process: Process, step: Step, prefix: str) -> None:
        self._context = context
        self._ti = context["ti"]
        # ``tasks test`` may borrow a real run, whose work is none of its business.
        steps = () if is_task_test() else tuple(takewhile(lambda s: s is not step, process.steps))
        self._tasks = {each.id: prefix + task_name(each.id) for each in steps}
        self._unmapped = [each.id for each in steps if not isinstance(each, MappedStep)]

    def __getitem__(self, step_id: str) -> Result:
        result: Result | None = None
        if step_id in self._unmapped:
            result = self._ti.xcom_pull(task_ids=self._tasks[step_id])
        if result is None:
            raise KeyError(step_id)
        return result

    def __iter__(self) -> Iterator[str]:
        return (step_id for step_id in self._unmapped if step_id in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def states(self) -> set[str | None]:
        """The states that their tasks are in now, however they got there."""
        if not self._tasks:
            return set()
        run_id = self._ti.run_id
        states = self._ti.get_task_states(
            dag_id=self._ti.dag_id, run_ids=[run_id], task_ids=list(self._tasks.values())
        )
        return set(states[run_id].values()) - {"removed"}  # batches of a plan since replaced

    def agree_on_run_id(self) -> str:
        """The id that an earlier task used, or else this task before it was cleared, or a new one.

        Airflow's own run id comes back when a run is deleted and made again, hence a random part.
        Clearing drops a task's XCom but not its state store, which goes with the run.
        """
        if is_task_test():
            return self._new_run_id()
        pulled = (self._ti.xcom_pull(self._tasks[each], key=RUN_ID_KEY) for each in self._unmapped)
        store = self._context["task_state_store"]
        # A backfill that reprocesses a date takes over that date's run, with other work to do.
        key = f"{RUN_ID_KEY}_{self._context['dag_run'].run_type.value}"
        run_id = str(next(filter(None, pulled), None) or store.get(key) or self._new_run_id())
        store.set(key, run_id)
        self._ti.xcom_push(RUN_ID_KEY, run_id)
        return run_id

    def _new_run_id(self) -> str:
        suffix = f"/{secrets.token_hex(6)}"
        return f"{self._ti.dag_id}/{self._ti.run_id}"[: _MAX_RUN_ID_LENGTH - len(suffix)] + suffix
