"""Reads processes' runs from Airflow's database, in a number of queries that does not grow."""

from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

import msgspec
from sqlalchemy import ColumnElement, String, and_, cast, func, select
from sqlalchemy.orm import Session

from airflow_redcap_etl.compat import TEMPORARY_RUN_PREFIX, DagRun, TaskInstance, XComModel
from airflow_redcap_etl.core.option_names import conf_key
from airflow_redcap_etl.core.report import Report
from airflow_redcap_etl.operators.ending import REPORT_KEY
from airflow_redcap_etl.plugin.run_history import FINAL_TASK, Load, RunHistory, State, Task

Runs = dict[str, dict[int, Any]]  # rows of dag_run, by DAG and then by primary key


def _is_unset(option: str) -> ColumnElement[bool]:
    value = cast(DagRun.conf[conf_key(option)].as_string(), String)
    unset = ("", "false", "0") if option == "dry_run" else ("",)  # SQLite gives false as 0
    return func.coalesce(value, "").in_(unset)


# Airflow indexes runs by DAG or by time, not both. So look back only as far as each DAG needs.
_HORIZONS = (timedelta(hours=12), timedelta(days=14), None)
_UNFINISHED = {"queued": State.QUEUED, "running": State.RUNNING}
_IS_REGULAR = DagRun.run_type != "backfill"
_IS_WHOLE = and_(_IS_REGULAR, *map(_is_unset, ("dry_run", "start", "end", "records", "only")))


def with_loads(
    session: Session, histories: list[RunHistory], now: datetime, count: int, backfills: bool
) -> list[RunHistory]:
    """Add the last ``count`` runs and, however old, the last whole loads to end and to succeed."""
    dag_ids = {history.dag_id for history in histories if history.final_task}
    selections = [
        _latest(session, dag_ids, now, count, _IS_REGULAR),
        _latest(session, dag_ids, now, 1, _IS_WHOLE & DagRun.state.in_(("success", "failed"))),
        _latest(session, dag_ids, now, 1, _IS_WHOLE & (DagRun.state == "success")),
    ]
    if backfills:
        selections.append(_ranked(session, dag_ids, now, count, ~_IS_REGULAR))
    keys = {key for runs in selections for of_dag in runs.values() for key in of_dag}
    final_tasks = {history.final_task for history in histories}
    tasks, reports = _tasks(session, keys, final_tasks), _reports(session, keys)

    def loads(history: RunHistory) -> list[Load]:
        runs = {key: run for each in selections for key, run in each[history.dag_id].items()}
        final = history.final_task
        found = (
            _load(run, final, tasks[key], reports.get((key, final))) for key, run in runs.items()
        )
        return sorted(found, key=lambda load: load.time, reverse=True)

    return [replace(history, loads=loads(history)) for history in histories]


def _latest(
    session: Session, dag_ids: set[str], now: datetime, count: int, kind: ColumnElement[bool]
) -> Runs:
    runs: Runs = defaultdict(dict)
    for horizon in _HORIZONS:
        if short := {dag_id for dag_id in dag_ids if len(runs[dag_id]) < count}:
            recent = kind & (DagRun.run_after > now - horizon) if horizon else kind
            runs.update(_ranked(session, short, now, count, recent))
    return runs


def _ranked(
    session: Session, dag_ids: set[str], now: datetime, count: int, kind: ColumnElement[bool]
) -> Runs:
    newest_first = func.coalesce(DagRun.start_date, DagRun.run_after).desc()
    place = func.row_number().over(partition_by=DagRun.dag_id, order_by=newest_first)
    ranked = (
        select(DagRun.id, place.label("place"))
        .where(kind, DagRun.dag_id.in_(dag_ids), DagRun.run_after <= now)
        .where(~DagRun.run_id.startswith(TEMPORARY_RUN_PREFIX, autoescape=True))
        .subquery()
    )
    query = (
        select(DagRun.id, DagRun.dag_id, DagRun.run_id, DagRun.run_type, DagRun.conf)
        .add_columns(DagRun.state.label("state"), DagRun.run_after)
        .add_columns(DagRun.start_date, DagRun.end_date)
        .join(ranked, ranked.c.id == DagRun.id)
        .where(ranked.c.place <= count)
    )
    runs: Runs = defaultdict(dict)
    for run in session.execute(query):
        runs[run.dag_id][run.id] = run
    return runs


def _tasks(
    session: Session, keys: Collection[int], final_tasks: Collection[str]
) -> dict[int, list[Any]]:
    """Return each run's final tasks and its failed ones, in the order in which they ended."""
    task = TaskInstance
    rows = session.execute(
        select(DagRun.id, task.task_id, task.map_index, task.state, task.end_date)
        .join(task.dag_run)
        .where(DagRun.id.in_(keys), task.task_id.in_(final_tasks) | (task.state == "failed"))
        .order_by(task.end_date)
    )
    tasks = defaultdict(list)
    for row in rows:
        tasks[row.id].append(row)
    return tasks


def _reports(session: Session, keys: Collection[int]) -> dict[tuple[int, str], Report]:
    rows = session.execute(
        select(XComModel.dag_run_id, XComModel.task_id, XComModel.value)
        .where(XComModel.dag_run_id.in_(keys), XComModel.key == REPORT_KEY)
        .order_by(XComModel.timestamp)  # so that the last try's wins
    )
    reports = {}
    for key, task_id, value in rows:
        with suppress(msgspec.ValidationError):  # anyone's task may use the same XCom key
            reports[key, task_id] = msgspec.convert(value, Report)
    return reports


def _load(run: Any, final_id: str, tasks: list[Any], report: Report | None) -> Load:
    own = [task for task in tasks if task.task_id.startswith(final_id.removesuffix(FINAL_TASK))]
    failed = (Task(task.task_id, task.map_index) for task in own if task.state == "failed")
    final_task = next((task for task in own if task.task_id == final_id), None)
    ending = final_task.state if final_task else None
    # Clearing a task leaves its XCom until it runs again.
    if ending != "success" and not (ending == "failed" and report and not report.succeeded):
        report = None
    is_dry_run = bool((run.conf or {}).get("dry_run") or (report and report.scope == "dry"))
    return Load(
        run_id=run.run_id,
        trigger=run.run_type,
        state=_state(run.state, ending, report, is_dry_run),
        due_at=run.run_after,
        started_at=run.start_date,
        finished_at=final_task.end_date if final_task and report else run.end_date,
        is_dry_run=is_dry_run,
        report=report,
        failed_task=next(failed, None),
    )


def _state(of_run: str, ending: str | None, report: Report | None, is_dry_run: bool) -> State:
    if report and report.succeeded and report.scope == "skipped":
        return State.SKIPPED
    if report and report.succeeded and is_dry_run:
        return State.DRY_RUN
    if report:
        return State.LOADED if report.succeeded else State.FAILED
    if ending == "success":
        return State.DRY_RUN if is_dry_run else State.UNREPORTED
    if of_run in _UNFINISHED:
        return _UNFINISHED[of_run]
    if of_run == "failed" or ending in ("failed", "upstream_failed"):
        return State.FAILED
    return State.SKIPPED if ending == "skipped" else State.UNREPORTED
