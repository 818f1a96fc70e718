"""Runs a config as the command does, in a child process, or task by task as Airflow does."""

import faulthandler
import multiprocessing
import os
from contextlib import contextmanager
from functools import partial
from unittest import mock

from airflow_redcap_etl import run
from airflow_redcap_etl.api import LazyConnections
from airflow_redcap_etl.catalog import load_process
from airflow_redcap_etl.catalog.formats import FORMATS
from airflow_redcap_etl.core import execution
from airflow_redcap_etl.core.connections import DagRun
from airflow_redcap_etl.core.process import MappedStep
from airflow_redcap_etl.core.run import Resources, Run
from tests.contract.toy import TOY
from tests.trust.sites import markers_in

PATIENCE_SECONDS = 90  # after which a child that should have ended is taken to hang
CHILDREN = multiprocessing.get_context("forkserver")  # so that each need not import anew
CHILDREN.set_forkserver_preload(["tests.contract.preload"])


@contextmanager
def toy_known():
    """Have the catalog know the toy format, and have runs wait no longer than they must."""
    FORMATS.append(TOY)
    try:
        with mock.patch.multiple(execution, POLL_SECONDS=0.05, _BACK_OFF=lambda state: 0):
            yield
    finally:
        FORMATS.remove(TOY)


def attempt(config, **options):
    """Run a config. Whatever happens, it must explain itself and give away no value."""
    result = run(config, **options)
    assert markers_in((result.messages, result.results, result.error)) == []
    if "Unexpected" in (result.error or ""):
        raise result.exception
    return result


@contextmanager
def child(function, *arguments, **options):
    """Call the function in a process of its own, which does not outlive the block."""
    call = partial(function, *arguments, **options)
    process = CHILDREN.Process(target=_in_child, args=(call, dict(os.environ)))
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def _in_child(function, environment):
    os.environ.update(environment)  # the fork server has that of the test that started it
    faulthandler.dump_traceback_later(PATIENCE_SECONDS - 5)  # shows where a run hangs
    with toy_known():
        function()
    os._exit(0)  # a thread that is still waiting must not hold the process up


def exit_code(process):
    process.join(PATIENCE_SECONDS)
    assert process.exitcode is not None, "The run hangs."
    return process.exitcode


class FakeDagRun(LazyConnections):
    """Gives each task its own connections, and answers for Airflow about every such run."""

    def __init__(self, config, run_id, states):
        self.process, self.id, self.results = load_process(config), run_id, {}
        self._states = states
        states[run_id] = "waiting"

    def dag_run_state(self, dag_run):
        return self._states[dag_run.run_id]

    def tasks(self):
        """Yield each step with its batch. A task must be run before the next is asked for."""
        for step in self.process.steps:
            is_mapped = isinstance(step, MappedStep)
            for batch in step.batches(self.results[step.planned_by]) if is_mapped else [None]:
                yield step, batch

    def run_task(self, step, batch):
        messages = []
        with Resources() as resources:
            result = step.run(
                Run(
                    id=self.id,
                    trigger="manual",
                    connections=self,
                    resources=resources,
                    log=messages.append,
                    results=self.results,
                    batch=batch,
                    dag_run=DagRun(self.process.id, self.id),
                )
            )
        assert markers_in((result, messages)) == []
        if batch is None:
            self.results[step.id] = result

    def run_all(self):
        for task in self.tasks():
            self.run_task(*task)
