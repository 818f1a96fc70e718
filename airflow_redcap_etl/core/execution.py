"""Runs a tree of steps in this interpreter: in order or side by side, waiting and retrying."""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from tenacity import (
    RetryCallState,
    Retrying,
    retry_if_exception,
    stop_after_attempt,
    wait_exponential,
    wait_fixed,
)

from airflow_redcap_etl.core.background import in_background
from airflow_redcap_etl.core.errors import BusyError, EtlError, TransientError, error_text
from airflow_redcap_etl.core.process import Group, Node, RetryPolicy, Step
from airflow_redcap_etl.core.run import Message, Result, Run
from airflow_redcap_etl.core.tree import steps_in

T = TypeVar("T")
POLL_SECONDS = 1
_BACK_OFF = wait_exponential(multiplier=0.5, max=10)
RunStep = Callable[[Step, Run], object]


def run_tree(node: Node, run: Run, run_step: RunStep) -> None:
    if isinstance(node, Step):
        run_step(node, run)
        return
    for attempt in _retrying(node.id, run, node.retry_policy, retries=0):
        with attempt:
            if attempt.retry_state.attempt_number > 1:
                for step in steps_in(node):
                    step.forget(run)
            if node.attempts_all:
                _attempt_all(node, run, run_step)
            else:
                for member in node.members:
                    run_tree(member, run, run_step)


def _attempt_all(group: Group, run: Run, run_step: RunStep) -> None:
    waiting = deque(group.members)
    errors: list[Exception] = []
    abandoned, picking = threading.Event(), threading.Lock()

    def progress(done: int, total: int) -> None:
        if abandoned.is_set():  # signals reach the main thread only
            raise KeyboardInterrupt
        run.progress(done, total)

    def next_member() -> "Node | None":
        with picking:
            return waiting.popleft() if waiting and not abandoned.is_set() else None

    def work() -> None:
        while member := next_member():
            try:
                run_tree(member, replace(run, progress=progress), run_step)
            except Exception as error:
                errors.append(error)

    try:
        others = [in_background(work) for _ in range(min(group.max_parallel, len(waiting)) - 1)]
        work()
        for other in others:
            other.result()
    finally:
        abandoned.set()
    errors = [error for error in errors if not isinstance(error, BusyError)] or errors[:1]
    if errors:
        raise errors[0] if len(errors) == 1 else EtlError("\n".join(map(error_text, errors)))


def persist(
    step: Step, run: Run, retries: int, once: Callable[[], Result], *, waits: bool = True
) -> Result:
    """Try a step until its turn comes, and then as often as its policy or ``retries`` allows."""
    retrying = _retrying(step.id, run, step.retry_policy, retries if step.retryable else 0)
    return retrying(in_turn, run, once) if waits else retrying(once)


def in_turn(run: Run, work: Callable[[], T]) -> T:
    """Try some work again for as long as another run has the turn."""
    has_waited = False
    while True:
        try:
            return work()
        except BusyError as busy:
            if not has_waited:
                run.log(Message(f"Waiting: {busy}", explains_wait=True))
            has_waited = True
            time.sleep(POLL_SECONDS)


def _retrying(name: str, run: Run, policy: RetryPolicy | None, retries: int) -> Retrying:
    most, kind = (policy.retries, Exception) if policy else (retries, TransientError)

    def announce(state: RetryCallState) -> None:
        error = state.outcome and state.outcome.exception()
        assert error
        retry = f"{state.attempt_number} of {most}"
        run.log(Message(f"Retrying '{name}' ({retry}): {error_text(error)}", "warning"))

    return Retrying(
        retry=retry_if_exception(lambda e: isinstance(e, kind) and not isinstance(e, BusyError)),
        stop=stop_after_attempt(1 + most),
        wait=wait_fixed(policy.delay) if policy else _BACK_OFF,
        before_sleep=announce,
        reraise=True,
    )
