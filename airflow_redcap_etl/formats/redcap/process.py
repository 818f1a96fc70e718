"""A REDCap-ETL config compiled to a process."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow_redcap_etl.core.cuts import Point
from airflow_redcap_etl.core.description import Description, InlineSecret
from airflow_redcap_etl.core.errors import EtlError, Problem
from airflow_redcap_etl.core.process import Step
from airflow_redcap_etl.core.report import Mail, Report
from airflow_redcap_etl.core.run import Run
from airflow_redcap_etl.core.status import Cut, Status
from airflow_redcap_etl.engine.process import JobProcess
from airflow_redcap_etl.formats.redcap import description, steps
from airflow_redcap_etl.formats.redcap.config import Workflow, read_workflow, stable_name
from airflow_redcap_etl.formats.redcap.job import RedcapJob
from airflow_redcap_etl.formats.redcap.settings import RedcapSettings

if TYPE_CHECKING:
    from airflow_redcap_etl.engine.dataset import Dataset, Table
    from airflow_redcap_etl.engine.loaded import LoadedTable
    from airflow_redcap_etl.formats.redcap.load.forgetting import Receipt
    from airflow_redcap_etl.formats.redcap.load.inspection import Inspection

FIXED_STEPS = ("start", "pre_sql", "merge_schema", "create_keys", "publish", "post_sql", "finish")


@dataclass(frozen=True, kw_only=True)
class RedcapProcess(JobProcess[RedcapJob]):
    format = "redcap"
    state_commands = ("state set", "state reset")
    options = (
        *("full", "start", "end", "records", "resume", "dry_run", "commit"),
        *("allow_shrink", "adopt", "accept_schema_change", "cut"),
    )

    def _inspection(self, run: Run) -> "Inspection":
        from airflow_redcap_etl.formats.redcap.load.inspection import Inspection

        return Inspection(self.job, run)

    def describe(self) -> Description:
        return description.describe(self.job.workflow)

    def form_options(self) -> tuple[str, ...]:
        return tuple(name for name in self.options if name != "cut" or self.job.settings.history)

    def inline_secrets(self) -> list[InlineSecret]:
        return description.inline_secrets(self.job.workflow)

    def exclusive_tables(self, run: Run | None) -> list[tuple[str, str]]:
        if run:
            return self._inspection(run).exclusive_tables()
        tasks, written = self.job.tasks, description.written_tables
        return [(task.destination.place, name) for task in tasks for name in written(task)]

    def mails(self, run: Run, report: Report | None) -> list[Mail]:
        from airflow_redcap_etl.formats.redcap.load.run_log import RunLog

        return description.mails(self.job.workflow, report, RunLog(self.job, run).messages)

    def compare(self, run: Run, against: str) -> list[str]:
        return self._inspection(run).compare(against)

    def check_files(self) -> Iterator[Problem]:
        return self.job.file_problems()

    def check_services(self, run: Run) -> Iterator[Problem]:
        return self._inspection(run).problems()

    def status(self, run: Run) -> list[Status]:
        return list(self._inspection(run).with_details(super().status(run)))

    def loaded_tables(self, run: Run) -> "list[LoadedTable]":
        from airflow_redcap_etl.formats.redcap.load.dataset import loaded_tables

        return list(loaded_tables(self.inspect(run)))

    def past_dataset(self, run: Run, point: Point) -> "AbstractContextManager[Dataset]":
        from airflow_redcap_etl.formats.redcap.load.history.past import past_dataset

        return past_dataset(self.inspect(run), point)

    def take_cut(self, run: Run, name: str) -> list[Cut]:
        from airflow_redcap_etl.formats.redcap.load.history.cuts import cut_now

        return cut_now(self.inspect(run), name)

    def changes(
        self, run: Run, since: Point, until: Point | None = None, record: str | None = None
    ) -> "AbstractContextManager[Table]":
        from airflow_redcap_etl.formats.redcap.load.history.diff import net_changes

        return net_changes(self.inspect(run), since, until, record)

    def find_record(self, run: Run, record: str, tasks: Sequence[str] = ()) -> "Receipt":
        from airflow_redcap_etl.formats.redcap.load.forgetting import find_record

        return find_record(self.inspect(run), record, tasks)

    def forget(self, run: Run, record: str, tasks: Sequence[str] = ()) -> "Receipt":
        from airflow_redcap_etl.formats.redcap.load.forgetting import forget

        with self.between_runs(run) as context:
            return forget(context, record, tasks)

    def unblock(self, run: Run, record: str, tasks: Sequence[str] = ()) -> bool:
        from airflow_redcap_etl.formats.redcap.load.forgetting import unblock

        return unblock(self.inspect(run), record, tasks)

    def set_cutoff(self, run: Run, cutoff: datetime) -> None:
        if not self._inspection(run).is_loaded():
            raise EtlError(
                "Nothing has been loaded yet, so there is no cutoff to move.", "Run first."
            )
        super().set_cutoff(run, cutoff)

    def details_after_reset(self, details: dict[str, Any]) -> dict[str, Any]:
        """Keep the stored schema, which the identifier check and retired tables still need."""
        return details | {"was_reset": True}

    def verify(self, run: Run) -> list[str]:
        return self._inspection(run).verify()

    def generate_rules(self, run: Run, **autogen: Any) -> str:
        """Return rules for the first project, with these options added to the config's."""
        return self._inspection(run).generate_rules(autogen)


def compile_process(path: Path, process_id: str, settings: RedcapSettings) -> RedcapProcess:
    return process_of(read_workflow(path, settings.overrides), process_id, settings)


def process_of(workflow: Workflow, process_id: str, settings: RedcapSettings) -> RedcapProcess:
    job = RedcapJob(
        id=process_id, workflow=workflow, settings=settings, load_steps=_load_step_ids(workflow)
    )
    return RedcapProcess(
        id=process_id,
        path=workflow.path,
        settings=settings,
        steps=_steps(job),
        includes=workflow.includes,
        warnings=workflow.warnings,
        job=job,
    )


def _load_step_ids(workflow: Workflow) -> dict[str, str]:
    ids, taken = {}, set(FIXED_STEPS)
    is_tidy = any(task.is_tidy for task in workflow.tasks)
    file_name = "project" if is_tidy else stable_name(workflow.path) or workflow.path.stem
    for task in workflow.tasks:
        if task.endpoint:
            group = re.sub(r"[^\w-]+", "_", task.name or file_name)[:100]
            while group in taken:
                group += f"_{task.number}"
            taken.add(group)
            ids[task.name] = f"{group}.load"
    return ids


def _steps(job: RedcapJob) -> tuple[Step, ...]:
    chain: list[Step] = [steps.RedcapStart(id="start", job=job)]

    def then(kind: Callable[..., Step], id: str, also: tuple[str, ...] = (), **own: Any) -> None:
        after = tuple(dict.fromkeys((*also, chain[-1].id)))
        chain.append(kind(id=id, after=after, job=job, **own))

    if any(task.pre_sql for task in job.tasks):
        then(steps.RunSql, "pre_sql", after_load=False)
    if job.load_steps:
        then(steps.MergeSchema, "merge_schema")
        # One task after another, so that keys and the request limit are those of one process.
        for task in job.tasks:
            if task.endpoint:
                mapping = {"planned_by": "merge_schema", "max_parallel": job.parallel_batches}
                then(steps.Load, job.load_steps[task.name], ("merge_schema",), task=task, **mapping)
        then(steps.CreateKeys, "create_keys", tuple(job.load_steps.values()))
        then(steps.Publish, "publish")
    if any(task.includes_log for task in job.tasks):
        then(steps.LoadLog, "log")
    if any(task.post_sql for task in job.tasks):
        then(steps.RunSql, "post_sql", after_load=True)
    then(steps.RedcapFinish, "finish", steps=tuple(chain[1:]))
    return tuple(chain)
