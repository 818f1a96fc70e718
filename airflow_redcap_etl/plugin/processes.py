"""Reads from Airflow's database which processes there are, and which of them are broken."""

from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from airflow_redcap_etl.compat import (
    AssetModel,
    DagModel,
    SerializedDagModel,
    TaskOutletAssetReference,
)
from airflow_redcap_etl.operators.assets import ASSET_GROUP, ASSET_PREFIX
from airflow_redcap_etl.operators.broken_config import STAND_IN_PREFIX, Problems, problems_in
from airflow_redcap_etl.plugin.run_history import FINAL_TASK, RunHistory

_NOT_IMPORTED = "Airflow cannot import this DAG's file. The reason is among its import errors."
_WITHHELD = "The problems are listed in a 'Broken config' DAG, which you may not read."
_ONE_PARSE = timedelta(seconds=1)  # between the times of DAGs that were stored together
Readable = Callable[[set[str]], set[str]]  # keeps the ids of the DAGs that the user may read


def processes(session: Session, readable: Readable, dag_id: str | None = None) -> list[RunHistory]:
    """Return the processes of one DAG or of all, without their loads.

    A process whose config is broken has lost its DAG, and takes the problems of its stand-in.
    """
    ours = _final_tasks(session, dag_id)
    is_stand_in = DagModel.dag_id.startswith(STAND_IN_PREFIX, autoescape=True)
    stand_ins = session.scalars(select(DagModel).where(~DagModel.is_stale, is_stand_in)).all()
    live = {dag.dag_id for dag, _, _ in ours if not dag.is_stale} | {d.dag_id for d in stand_ins}
    allowed = readable(live | {dag.dag_id for dag, _, _ in ours})
    latest = SerializedDagModel.get_latest_serialized_dags(dag_ids=list(live), session=session)
    stored = {each.dag_id: each for each in latest}
    problems = {
        dag: _problems(stored.get(dag.dag_id)) or Problems(dag.description or "")
        for dag in stand_ins
    }
    found, merged = [], set()
    for dag, final_task, name in ours:
        if dag.dag_id not in allowed:
            continue
        history = _process(dag, final_task, name, stored.get(dag.dag_id))
        if stand_in := _stand_in_for(dag, name, problems, guesses=dag_id is not None):
            text = problems[stand_in].text if stand_in.dag_id in allowed else _WITHHELD
            found.append(replace(history, problems=text, problems_found_at=None, ticks=()))
            merged.add(stand_in)
        elif not dag.is_stale:
            found.append(history)
        elif dag.has_import_errors:
            found.append(replace(history, problems=_NOT_IMPORTED))
    return found + [
        RunHistory(process=dag.dag_display_name, dag_id=dag.dag_id, problems=each.text)
        for dag, each in problems.items()
        if dag.dag_id in allowed and dag_id in (None, dag.dag_id) and dag not in merged
    ]


def _final_tasks(session: Session, dag_id: str | None) -> list[tuple[DagModel, str, str]]:
    """Return each process's DAG, final task and id. It is known by its asset, in whatever DAG."""
    outlet = TaskOutletAssetReference
    rows = session.execute(
        select(DagModel, outlet.task_id, AssetModel.name)
        .join(outlet, outlet.dag_id == DagModel.dag_id)
        .join(AssetModel, AssetModel.id == outlet.asset_id)
        .where(*([] if dag_id is None else [DagModel.dag_id == dag_id]))
        .where(AssetModel.group == ASSET_GROUP, AssetModel.name.startswith(ASSET_PREFIX))
        .order_by(AssetModel.name)
    )
    return [
        (dag, task, asset.removeprefix(ASSET_PREFIX))
        for dag, task, asset in rows
        if task.rpartition(".")[2] == FINAL_TASK  # later tasks may have assets of their own
    ]


def _stand_in_for(
    dag: DagModel, process_id: str, problems: dict[DagModel, Problems], guesses: bool
) -> DagModel | None:
    """Return the DAG that has taken this one's place, if its config has broken.

    A broken settings file hides its processes' ids, so they can only be guessed at.
    """

    def has_replaced(other: DagModel) -> bool:
        # Airflow takes some minutes to mark a DAG as stale once its file has stopped giving it.
        is_gone = dag.is_stale or other.last_parsed_time > dag.last_parsed_time + _ONE_PARSE
        return bool(is_gone and other.fileloc == dag.fileloc)

    beside = {each: found for each, found in problems.items() if has_replaced(each)}
    named = [each for each, found in beside.items() if found.process_id == process_id]
    unnamed = [each for each, found in beside.items() if guesses and not found.process_id]
    return next(iter(named + unnamed), None)


def _process(dag: DagModel, final_task: str, name: str, stored: Any) -> RunHistory:
    history = RunHistory(process=name, dag_id=dag.dag_id, final_task=final_task)
    if dag.is_stale:
        return history
    due = dag.next_dagrun_create_after or dag.next_dagrun_data_interval_end
    problems = _problems(stored)
    return replace(
        history,
        problems=problems.text if problems else None,
        problems_found_at=stored.last_updated if problems else None,
        schedule=_schedule(dag, stored),
        is_paused=dag.is_paused,
        ticks=tuple(filter(None, (dag.next_dagrun_data_interval_start, due))),
    )


def _problems(stored: Any) -> Problems | None:
    return problems_in(stored.data["dag"].get("doc_md") or "") if stored else None


def _schedule(dag: DagModel, stored: Any) -> str | None:
    """Return Airflow's words for the schedule, with the time zone that they leave out."""
    text: str | None = dag.timetable_description or dag.timetable_summary
    fields = stored.data["dag"] if stored else {}
    while isinstance(fields.get("timetable"), dict):  # one that follows assets holds another
        fields = fields["timetable"].get("__var", {})
    zone = fields.get("timezone")
    return f"{text}, in {zone}" if text and isinstance(zone, str) and zone not in text else text
