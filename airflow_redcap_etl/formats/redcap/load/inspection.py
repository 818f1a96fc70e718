"""The commands that look at a process without running it."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from airflow_redcap_etl.core.errors import ConfigError, EtlError, Problem
from airflow_redcap_etl.core.run import Message, Run
from airflow_redcap_etl.core.status import Status
from airflow_redcap_etl.engine.context import RunContext
from airflow_redcap_etl.formats.redcap.config.destination import parse_destination
from airflow_redcap_etl.formats.redcap.file_store import FileStore
from airflow_redcap_etl.formats.redcap.job import RedcapJob
from airflow_redcap_etl.formats.redcap.load.compare import compare
from airflow_redcap_etl.formats.redcap.load.connections import (
    client_of,
    databases,
    loaded_databases,
)
from airflow_redcap_etl.formats.redcap.load.design import design_of
from airflow_redcap_etl.formats.redcap.load.history.store import HistoryStore
from airflow_redcap_etl.formats.redcap.load.planning import Planner
from airflow_redcap_etl.formats.redcap.load.snapshot import take_snapshots
from airflow_redcap_etl.formats.redcap.load.stored import StoredSchema
from airflow_redcap_etl.formats.redcap.load.user_sql import refuse_unsplittable
from airflow_redcap_etl.formats.redcap.load.verify import verify
from airflow_redcap_etl.formats.redcap.rules import generate_rules
from airflow_redcap_etl.formats.redcap.source import read_project


class Inspection:
    def __init__(self, job: RedcapJob, run: Run) -> None:
        self.job = job
        self.warnings: list[str] = []
        options = replace(run.options, dry_run=True, full=True)
        self.context = RunContext(job, replace(run, options=options, log=self._note))

    def _note(self, message: Message) -> None:
        if message.level == "warning":
            self.warnings.append(str(message))

    def problems(self) -> Iterator[Problem]:
        """Try each service alone, so that all faults show at once, and then the whole plan."""
        context = self.context
        found: list[Problem] = []

        def attempt(work: Callable[..., object], *args: Any) -> None:
            try:
                work(*args)
            except ConfigError as error:
                found.extend(error.problems)
            except EtlError as error:
                found.append(Problem(str(error), file=self.job.workflow.path))

        for task in self.job.tasks:
            if task.endpoint:
                attempt(take_snapshots, context, [task])
            if task.files_to:
                attempt(FileStore, task.files_to, self.job.id)
        attempt(lambda: [home.state() for home in context.homes])
        for database in [] if found else databases(context):
            attempt(refuse_unsplittable, database)
            if database.sources:
                attempt(lambda each: Planner(context, each).plan(), database)
        known = {str(problem) for problem in self.job.file_problems()}
        fresh = (text for text in self.warnings if not any(map(text.endswith, known)))
        found += (Problem(text, file=self.job.workflow.path, is_warning=True) for text in fresh)
        return (problem for problem in dict.fromkeys(found) if str(problem) not in known)

    def with_details(self, statuses: list[Status]) -> Iterator[Status]:
        """Add to each home's status what only this format knows."""
        for home, status in zip(self.context.homes, statuses, strict=True):
            with home.reading() as snapshot:
                last = snapshot.state().details_as(StoredSchema)
                names = list(last.retired or ()) if last else []
                present = home.db.published(snapshot.connection) if names else {}
                history = HistoryStore(home.db, snapshot.connection, self.job.id)
                taken, loads = history.cuts(), history.loads(limit=len(status.runs))
            changed = {each.run_id: each.records_changed for each in loads}
            yield msgspec.structs.replace(
                status,
                parents=last.parents if last else {},
                retired=[name for name in names if home.db.normalise(name) in present],
                cuts=taken,
                records_changed=changed if loads and not loads[0].ended_at else None,
            )

    def is_loaded(self) -> bool:
        stored = (home.state().details_as(StoredSchema) for home in self.context.homes)
        return any(last and not last.was_reset for last in stored)

    def exclusive_tables(self) -> list[tuple[str, str]]:
        tables = []
        with suppress(EtlError):  # ``problems`` has reported it
            for database in loaded_databases(self.context):
                db, layout = database.db, design_of(self.context, database).layout
                tables += [(db.address.place, db.normalise(table.name)) for table in layout.tables]
        return tables

    def compare(self, against: str) -> list[str]:
        theirs = self.context.source(parse_destination(against, Path()))
        lines: list[str] = []
        for database in loaded_databases(self.context):
            if database.db.identity() == theirs.identity():
                raise EtlError(
                    "Both sides are the same database.",
                    "Load into another one first, with --set overrides.db_connection=...",
                )
            lines += compare(design_of(self.context, database), database.db, theirs)
        return lines

    def verify(self) -> list[str]:
        return [line for d in loaded_databases(self.context) for line in verify(self.context, d)]

    def generate_rules(self, options: dict[str, Any]) -> str:
        task = next((task for task in self.job.tasks if task.endpoint), None)
        if task is None:
            raise EtlError("This config names no REDCap project.")
        project = read_project(client_of(self.context, task), needs_surveys=True)
        return generate_rules(project, replace(task.autogen, **options))
