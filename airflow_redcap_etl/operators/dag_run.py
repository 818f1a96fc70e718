"""What a task can learn about the other steps of its DAG run."""

import re
import secrets
from collections.abc import Iterator, Mapping
from functools import cached_property

from airflow.sdk import Context

from airflow_redcap_etl.core.process import MappedStep, Process, Step
from airflow_redcap_etl.core.run import Result
from airflow_redcap_etl.operators.task_test import is_task_test

RUN_ID_KEY = "etl_run_id"
_MAX_RUN_ID_LENGTH = 250


def task_name(step_id: str) -> str:
    """A step's id, in the characters that Airflow allows."""
    return re.sub(r"[^\w.-]", "_", step_id)


def upstream_results(context: Context) -> tuple[Result, ...]:
    """The XCom of each task whose asset triggered this run, or the event's own copy of it."""
    results = []
    for events in context["triggering_asset_events"].values():
        for event in events:
            task = event.source_task_instance
            result = task and task.xcom_pull()
            results.append(result if isinstance(result, dict) else event.extra)
    return tuple(results)


class OtherSteps(Mapping[str, Result]):
    """As a mapping, the results of the unmapped steps before this one, fetched when read."""

    def __init__(self, context: Context, process: Process, step: Step, prefix: str) -> None:
        self._context = context
        self._ti = context["ti"]
        # ``tasks test`` may borrow a real run, whose work is none of its business.
        others = [] if is_task_test() else [each for each in process.steps if each is not step]
        self._unmapped: dict[str, str] = {}  # task ids by step id
        self._mapped: dict[str, str] = {}
        for each in others:
            tasks = self._mapped if isinstance(each, MappedStep) else self._unmapped
            tasks[each.id] = prefix + task_name(each.id)
        before = process.steps[: process.steps.index(step)]
        self._earlier = [each.id for each in before if each.id in self._unmapped]

    def __getitem__(self, step_id: str) -> Result:
        result: Result | None = None
        if step_id in self._earlier:
            result = self._ti.xcom_pull(self._unmapped[step_id])
        if result is None:
            raise KeyError(step_id)
        return result

    def __iter__(self) -> Iterator[str]:
        return (step_id for step_id in self._earlier if step_id in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def states(self) -> set[str | None]:
        """The states that their tasks are in now, however they got there."""
        mapped = set(self._mapped.values())
        tasks = {*self._unmapped.values(), *mapped}
        return {
            state
            for name, state in self._states_in_run.items()
            if name in tasks or re.sub(r"_\d+$", "", name) in mapped
        } - {"removed"}  # batches of a plan since replaced

    def state_of(self, step_id: str) -> str | None:
        """Of an unmapped step's task."""
        task = self._unmapped.get(step_id)
        return self._states_in_run.get(task) if task else None

    def agree_on_run_id(self) -> str:
        """The id that the tasks still standing have used. With all cleared, the run starts over.

        Airflow's own run id comes back when a run is deleted and made again, hence a random part.
        """
        if is_task_test():
            return self._new_run_id()
        used = (
            self._ti.xcom_pull(task, key=RUN_ID_KEY)
            for task in self._unmapped.values()
            if self._states_in_run.get(task) in ("success", "failed")  # XCom can outlive clearing
        )
        run_id: str = next(filter(None, used), None) or self._run_id_of_all_tries()
        self._ti.xcom_push(RUN_ID_KEY, run_id)
        return run_id

    @cached_property
    def _states_in_run(self) -> dict[str, str | None]:
        """By task id, which for a batch ends in ``_<map index>``."""
        ti = self._ti
        states = ti.get_task_states(dag_id=ti.dag_id, run_ids=[ti.run_id])
        return dict(states[ti.run_id])

    def _run_id_of_all_tries(self) -> str:
        # A retry loses the task's XCom but keeps its state store. Only some ways of clearing do.
        store = self._context["task_state_store"]
        key = f"{RUN_ID_KEY}_{self._context['dag_run'].clear_number}"
        run_id = str(store.get(key) or self._new_run_id())
        store.set(key, run_id)
        return run_id

    def _new_run_id(self) -> str:
        suffix = f"/{secrets.token_hex(6)}"
        return f"{self._ti.dag_id}/{self._ti.run_id}"[: _MAX_RUN_ID_LENGTH - len(suffix)] + suffix
