"""A process's steps as Airflow tasks."""

from datetime import timedelta
from pathlib import Path
from typing import Any

from airflow.sdk import DAG, TaskGroup

from airflow_redcap_etl import catalog
from airflow_redcap_etl.catalog.settings_file import project_name
from airflow_redcap_etl.core.process import MappedStep, Process, Step
from airflow_redcap_etl.core.settings import DEFAULT_RETRIES, Settings
from airflow_redcap_etl.core.tree import last_steps
from airflow_redcap_etl.exports.step import export_steps
from airflow_redcap_etl.operators.assets import asset_of, export_asset_of
from airflow_redcap_etl.operators.dag_run import task_name
from airflow_redcap_etl.operators.export import ExportOperator
from airflow_redcap_etl.operators.form import trigger_form
from airflow_redcap_etl.operators.step import PLAN_SUFFIX, PlanBatchesOperator, StepOperator
from airflow_redcap_etl.operators.task_test import PlannedBatches, allow_test_without_map_index
from airflow_redcap_etl.operators.whole_process import WholeProcessOperator

_DEFAULTS = {
    "retries": DEFAULT_RETRIES,
    "retry_delay": timedelta(seconds=30),
    # Later steps go first, or runs that wait for their turn would starve the one that has it.
    "weight_rule": "upstream",
}


class EtlTaskGroup(TaskGroup):
    """The tasks of one config, in a DAG of your own. A relative path starts at the DAG's file."""

    def __init__(self, config: str | Path, group_id: str | None = None, **kwargs: Any) -> None:
        config = Path(config)
        name = project_name(config) or config.stem
        super().__init__(group_id=group_id or task_name(name).replace(".", "_"), **kwargs)
        add_tasks(catalog.load_process(Path(self.dag.fileloc).resolve().parent / config), self)


def add_tasks(process: Process, group: TaskGroup) -> None:
    """Add the steps to the group, and their options to its DAG's trigger form."""
    dag: DAG = group.dag
    shared = _arguments_from(process.settings, dag.default_args | group.default_args)
    groups = {"": group}
    tasks: dict[str, Any] = {}

    def name_and_arguments(step: Step) -> tuple[str, dict[str, Any]]:
        path, _, name = task_name(step.id).rpartition(".")
        place = {"dag": dag, "task_group": _group_at(path, groups)}
        return name, shared | place | {"config": str(process.path), "step_id": step.id}

    is_one_task = "*" in process.settings.collapse
    for step in process.steps[-1:] if is_one_task else process.steps:
        name, arguments = name_and_arguments(step)
        if is_one_task:
            tasks[step.id] = _whole_process_task(process, name, arguments)
        elif step.shares_task:
            tasks[step.id] = tasks[step.after[-1]]
        else:
            tasks[step.id] = _step_task(process, step, name, arguments, tasks)
    tasks[process.steps[-1].id].add_outlets([asset_of(process.id)])
    for step in export_steps(process):
        name, arguments = name_and_arguments(step)
        export = ExportOperator(task_id=name, **arguments)
        export.add_outlets([export_asset_of(process.id, step.id)])
        export.set_upstream(tasks[step.after[0]])
    # Last, or each task would take deep copies of them, which is half the time of building a DAG.
    for name, param in trigger_form(process).items():
        if name not in dag.params:
            dag.params[name] = param


def _step_task(
    process: Process, step: Step, name: str, arguments: dict[str, Any], earlier: dict[str, Any]
) -> Any:
    arguments = arguments | _trigger_rule(process, step)
    if isinstance(step, MappedStep):
        task = _mapped_task(process, step, name, arguments, earlier[step.planned_by])
    else:
        if len(steps := process.steps_in_task(step)) > 1:
            arguments["task_display_name"] = " + ".join(each.id for each in steps)
        task = StepOperator(task_id=name, **arguments | _retries(step))
    task.set_upstream([earlier[each] for each in _upstream(process, step, list(earlier))])
    return task.as_teardown(on_failure_fail_dagrun=True) if step.is_final else task


def _whole_process_task(process: Process, name: str, arguments: dict[str, Any]) -> Any:
    """Steps are retried within the task. Airflow's retries cover a worker that is lost."""
    if not all(step.retryable for step in process.steps):
        arguments = arguments | {"retries": 0}
    return WholeProcessOperator(task_id=name, task_display_name="all steps", **arguments)


def _arguments_from(settings: Settings, default_args: dict[str, Any]) -> dict[str, Any]:
    """Return the tasks' arguments. Settings win over ``default_args``, and those over ours."""
    chosen = {
        "owner": settings.owner,
        "pool": settings.pool,
        "queue": settings.queue,
        "execution_timeout": settings.timeout,
        "retries": settings.retries,
    }
    defaults = {name: value for name, value in _DEFAULTS.items() if name not in default_args}
    return defaults | {name: value for name, value in chosen.items() if value is not None}


def _retries(step: Step) -> dict[str, Any]:
    if policy := step.retry_policy:
        return {"retries": policy.retries, "retry_delay": policy.delay}
    return {} if step.retryable else {"retries": 0}


def _trigger_rule(process: Process, step: Step) -> dict[str, Any]:
    """Return a looser rule than the step asks for where none fits. The operator checks the rest."""
    if step.behind:
        return {"trigger_rule": "all_done"}
    passes_skipped = "only" in process.options and step.after and not step.is_final
    return {"trigger_rule": "none_failed"} if passes_skipped else {}


def _group_at(path: str, groups: dict[str, TaskGroup]) -> TaskGroup:
    if path not in groups:
        parent_path, _, name = path.rpartition(".")
        parent = _group_at(parent_path, groups)
        groups[path] = TaskGroup(group_id=name, parent_group=parent, dag=parent.dag)
    return groups[path]


def _mapped_task(
    process: Process, step: MappedStep, name: str, arguments: dict[str, Any], plan: Any
) -> Any:
    if step is not process.planned_by(step.planned_by)[0]:  # whose batches that task returns
        planner, plan = plan, PlanBatchesOperator(task_id=name + PLAN_SUFFIX, **arguments)
        plan.set_upstream(planner)  # beside the earlier steps, so it adds nothing to a run's time
    batches = StepOperator.partial(
        task_id=name,
        max_active_tis_per_dagrun=step.max_parallel,
        map_index_template="{{ task.batch_label }}",
        **arguments | _retries(step),
    ).expand_kwargs(PlannedBatches(plan))
    allow_test_without_map_index(batches.task_id)
    return batches


def _upstream(process: Process, step: Step, earlier: list[str]) -> list[str]:
    if step.is_final:
        # One failure ends all that follows it at once, while other batches may still be writing.
        return list(last_steps(process.tree)) if process.tree else earlier
    planner = [step.planned_by] if isinstance(step, MappedStep) else []
    # The first step names the run for all the others.
    return list(dict.fromkeys([*step.after, *step.behind, *planner])) or earlier[:1]
