"""A run in a process of its own, killed at a chosen statement."""

import itertools
import multiprocessing
import os
import signal

import sqlalchemy as sa

from airflow_redcap_etl import run


def kill_before(config, statement, number=1, prepare=None, **options):
    """Dies as it is about to send, for the ``number``-th time, SQL that holds ``statement``."""
    arguments = config, statement, number, prepare, options
    child = multiprocessing.get_context("spawn").Process(target=_doomed, args=arguments)
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL, "the run never came to that statement"


def _doomed(config, statement, number, prepare, options):
    seen = itertools.count(1)

    @sa.event.listens_for(sa.Engine, "before_cursor_execute")
    def watch(connection, cursor, sql, *rest):
        if statement in sql and next(seen) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    if prepare:
        prepare()
    run(config, **options)
