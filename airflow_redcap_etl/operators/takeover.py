"""Lets the final task do the work of tasks that Airflow will not run again.

Clearing the failed tasks of a run that was marked as failed leaves its other tasks skipped.
Clearing those of a run that must start over leaves its other tasks successful.
"""

import hashlib
from dataclasses import replace
from functools import cached_property
from typing import Any

import msgspec
from airflow.sdk import Context

from airflow_redcap_etl.core.errors import EtlError, TransientError
from airflow_redcap_etl.core.process import Process
from airflow_redcap_etl.core.run import Result, Run
from airflow_redcap_etl.operators.dag_run import OtherSteps
from airflow_redcap_etl.runner import run_steps

LEFT_TO_FINAL_TASK: Result = {"left_to_final_task": True}  # the result of a task that did nothing


class _Note(msgspec.Struct, frozen=True):
    skipped: int  # how many steps were skipped
    clear_number: int  # of the DAG run
    has_taken_over: bool
    run_id: str | None = None  # of a collapsed run, which has no other task to keep it


class EarlierTry:
    """What an earlier try of the final task has found.

    Clearing a task discards its XCom and its state store, so the note is kept with its asset.
    """

    def __init__(self, context: Context, others: OtherSteps) -> None:
        self._context, self._others, ti = context, others, context["ti"]
        self._clear_number = context["dag_run"].clear_number or 0
        self._outlets = list(context["task"].outlets)
        name = f"{ti.dag_id} {ti.run_id} {ti.task_id}"
        self._key = f"unfinished_{hashlib.sha256(name.encode()).hexdigest()[:32]}"

    @property
    def _store(self) -> Any:
        return self._context["asset_state_store"][self._outlets[0]]

    @cached_property
    def _note(self) -> _Note | None:
        if self._context["ti"].try_number <= 1:  # any note is of a deleted run with this id
            return None
        return msgspec.convert(self._store.get(self._key), _Note | None)

    @property
    def has_taken_over(self) -> bool:
        return bool(self._note and self._note.has_taken_over)

    @property
    def run_id(self) -> str | None:
        return self._note.run_id if self._note else None

    def has_reported(self, skipped: int) -> bool:
        """Say whether these steps were skipped before that try, and not by a later marking."""
        if self._note is None:
            return False
        was_cleared = self._clear_number > self._note.clear_number
        seen_since = self._others.skipped_counts_seen() if was_cleared else []
        return skipped <= min([self._note.skipped, *seen_since])

    def save(
        self, skipped: int, *, has_taken_over: bool = False, run_id: str | None = None
    ) -> None:
        note = _Note(skipped, self._clear_number, has_taken_over or self.has_taken_over, run_id)
        self._store.set(self._key, msgspec.to_builtins(note))
        self._note = note

    def forget(self) -> None:
        if self._note:
            self._store.delete(self._key)


def run_steps_left(process: Process, run: Run) -> Result:
    """Run the process as ``--resume`` would, and return the final step's result."""
    return run_all_steps(process, replace(run, options=replace(run.options, resume=True)))


def run_all_steps(process: Process, run: Run) -> Result:
    """Run the process within this task, and return the final step's result."""
    # Waiting here could keep the pool's last slot from the run that is waited for.
    outcome = run_steps(process, run, is_in_task=True)
    if isinstance(outcome.exception, TransientError):  # its step has had its retries
        raise EtlError(str(outcome.exception))
    if outcome.exception:
        raise outcome.exception
    return outcome.final_result(process)
