"""What a task can learn about the other steps of its DAG run."""

import re
import secrets
from collections.abc import Iterator, Mapping
from functools import cached_property

from airflow.sdk import Context

from airflow_redcap_etl.compat import is_task_test
from airflow_redcap_etl.core.process import MappedStep, Process, Step
from airflow_redcap_etl.core.run import Result
from airflow_redcap_etl.core.tree import chosen_steps
from airflow_redcap_etl.hooks.dag_runs import TaskStates, task_states

RUN_ID_KEY = "etl_run_id"
RESULT_KEY = "etl_result"  # of a step that plans batches, since its task must return only those
FINAL_RESULT = "final_result"  # in the result of a step whose task has done the rest of the run
_MAX_RUN_ID_LENGTH = 250


def task_name(step_id: str) -> str:
    """Return a step's id in the characters that Airflow allows."""
    return re.sub(r"[^\w.-]", "_", step_id)


def upstream_results(context: Context) -> tuple[Result, ...]:
    """Return the XCom of each task whose asset triggered this run, or the event's copy of it."""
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
        self._context, self._process, self.prefix = context, process, prefix
        self._ti = context["ti"]
        # ``tasks test`` may borrow a real run, whose work is none of its business.
        others = [] if is_task_test() else [s for s in process.steps if s is not step]
        others = [each for each in others if not each.shares_task]
        self._unmapped: dict[str, str] = {}  # task ids by step id
        self._mapped: dict[str, str] = {}
        for each in others:
            tasks = self._mapped if isinstance(each, MappedStep) else self._unmapped
            tasks[each.id] = prefix + task_name(each.id)
        before = process.steps[: process.steps.index(step)]
        self._earlier = [each.id for each in before if each.id in self._unmapped]
        self._planners = {each.planned_by for each in process.steps if isinstance(each, MappedStep)}

    def __getitem__(self, step_id: str) -> Result:
        result: Result | None = None
        if step_id in self._earlier:
            key = RESULT_KEY if step_id in self._planners else "return_value"
            result = self._ti.xcom_pull(self._unmapped[step_id], key=key)
        if result is None:
            raise KeyError(step_id)
        return result

    def __iter__(self) -> Iterator[str]:
        return (step_id for step_id in self._earlier if step_id in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def states(self) -> set[str | None]:
        """Return the states that their tasks are in now, however they got there."""
        return {state for _, state in self._step_states}

    def count_skipped(self, only: tuple[str, ...]) -> int:
        """Return how many of the steps that the run is meant to do have skipped tasks."""
        skipped = {step_id for step_id, state in self._step_states if state == "skipped"}
        return len(skipped & chosen_steps(self._process, only))

    def result_of_early_end(self) -> Result | None:
        """Return the final step's result, if an earlier task has had no work but to end the run."""
        planners = self._planners if "skipped" in self.states() else ()
        results = (self.get(each, {}) for each in planners if self.state_of(each) == "success")
        return next((result[FINAL_RESULT] for result in results if FINAL_RESULT in result), None)

    def note_skipped_count(self, only: tuple[str, ...]) -> None:
        """Let the final task of a cleared run tell if the run is marked again after this task."""
        if self._context["dag_run"].clear_number and not is_task_test():
            self._ti.xcom_push(self._skipped_key, self.count_skipped(only))

    def skipped_counts_seen(self) -> list[int]:
        """Return what the tasks that have run since the last clearing have noted."""
        tasks = self._unmapped | self._mapped
        done = {tasks[step_id] for step_id, state in self._step_states if state == "success"}
        counts = self._ti.xcom_pull(sorted(done), key=self._skipped_key) if done else []
        return [count for count in counts if count is not None]

    def state_of(self, step_id: str) -> str | None:
        """Return the state of an unmapped step's task."""
        task = self._unmapped.get(step_id)
        return self._states_in_run.get(task) if task else None

    def agree_on_run_id(self) -> str:
        """Return the id that the uncleared tasks have used. With all cleared, the run is new.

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

    @property
    def _skipped_key(self) -> str:
        return f"etl_skipped_{self._context['dag_run'].clear_number}"

    @cached_property
    def _states_in_run(self) -> TaskStates:
        return task_states(self._ti, self._ti.dag_id, self._ti.run_id)

    @cached_property
    def _step_states(self) -> set[tuple[str, str | None]]:
        """Return each step's id with each state that one of its tasks is in."""
        mapped = {task: step_id for step_id, task in self._mapped.items()}
        steps = mapped | {task: step_id for step_id, task in self._unmapped.items()}
        return {
            (step_id, state)
            for name, state in self._states_in_run.items()
            if (step_id := steps.get(name) or mapped.get(re.sub(r"_\d+$", "", name)))
            and state != "removed"  # a batch of a plan since replaced
        }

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
