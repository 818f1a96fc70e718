"""In turn, once and bounded: second workers, waiting runs, stalled runs and waits for locks."""

import os
import signal
import sqlite3
import threading
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from airflow_redcap_etl.core.errors import BusyError, EtlError, SupersededError
from airflow_redcap_etl.state import leases
from tests.contract import faults
from tests.contract.checks import assert_loaded, contents
from tests.contract.faults import COMMITTED, DECISIVE, chosen, moments_of
from tests.contract.runs import CHILDREN, PATIENCE_SECONDS, FakeDagRun, attempt, child, exit_code


def test_a_second_worker_on_every_task_and_a_clearing_of_each(site, seed):
    """A second worker does the same task, between two commits of the first."""
    moments = [moment for moment in moments_of(site) if moment.what == COMMITTED]
    for number, moment in enumerate(chosen(moments, 2, seed)):
        site.advance()
        before, dag_run = site.effects(), FakeDagRun(site.config, f"run {number}", {})
        for task in dag_run.tasks():
            overlap(dag_run, task, moment)
            dag_run.run_task(*task)  # as a retry, or after it was cleared
        assert_loaded(site, before, note=moment)


def overlap(dag_run, task, moment):
    unexplained = []

    def work():
        try:
            with suppress(EtlError):  # either may give way
                dag_run.run_task(*task)
        except Exception as error:
            unexplained.append(error)

    second = threading.Thread(target=work)

    def on_moment(now, connection):
        if now == moment:
            second.start()
            second.join(1)  # it may be waiting for a lock that the first holds

    with faults.Watch(on_moment).active() as watch:
        watch.step = task[0].id
        work()
        if second.ident:
            second.join()
    assert not unexplained, moment


def test_a_run_keeps_its_turn_between_tasks_until_it_is_marked_failed(site, monkeypatch):
    monkeypatch.setattr(leases, "LEASE_SECONDS", -1)  # every gap outlasts the lease
    site.advance()
    before, states = site.effects(), {}
    first, second = (FakeDagRun(site.config, name, states) for name in ("first", "second"))
    tasks = first.tasks()
    first.run_task(*next(tasks))
    with pytest.raises(BusyError):
        second.run_all()

    states["first"] = "ended"
    second.run_all()
    assert_loaded(site, before)
    stored = contents(site.database)
    with pytest.raises(SupersededError):
        first.run_task(*next(tasks))
    assert contents(site.database) == stored


def has_stopped(process):
    """Wait until the child has stopped or ended. It is the fork server's child, not ours."""
    while process.exitcode is None:
        if psutil.Process(process.pid).status() == psutil.STATUS_STOPPED:
            return True
        process.join(0.02)
    return False


def is_a_sqlite_file_locked(site):
    files = [*Path(os.environ["XDG_STATE_HOME"]).rglob("*.db")]  # where PETL keeps a lock
    files += [site.database.name] if site.database.kind == "sqlite" else []
    try:
        for file in files:
            with closing(sqlite3.connect(file, timeout=0)) as connection:
                connection.execute("BEGIN EXCLUSIVE")
    except sqlite3.OperationalError:
        return True
    return False


def complete_run(config):
    result = attempt(config)
    assert result.succeeded, result.error


def test_a_stalled_run_is_overtaken_and_commits_nothing_when_it_wakes(site, seed):
    # Nothing can take a SQLite file's lock from a live process, so there it stalls between commits.
    kinds = {COMMITTED} if site.database.kind == "sqlite" else DECISIVE
    moments = [moment for moment in moments_of(site) if moment.what in kinds]
    for moment in chosen([each for each in moments if each.step != "start"], 1, seed):
        site.advance()
        with child(faults.signalled_run, site.config, moment, signal.SIGSTOP) as stalled:
            if not has_stopped(stalled):
                continue
            if is_a_sqlite_file_locked(site):  # by PETL, or by chance by the heartbeat
                os.kill(stalled.pid, signal.SIGCONT)
                assert exit_code(stalled) == 0, moment
                continue
            site.advance()
            with child(complete_run, site.config) as later:
                assert exit_code(later) == 0, moment
            stored = site.loaded(), site.effects(), site.status().cutoff
            os.kill(stalled.pid, signal.SIGCONT)
            assert exit_code(stalled) == 0, moment
        assert (site.loaded(), site.effects(), site.status().cutoff) == stored, moment
        assert site.status().runs[0].outcome == "success", moment
        if site.loaded() != site.expected():  # the later run has carried on with the stalled one
            assert site.commits_pages, moment
            site.run()
            assert site.loaded() == site.expected(), moment


@contextmanager
def locked(site):
    """Hold the site's tables and its source, as a user's open transaction would."""
    database = site.database
    if database.kind == "sqlite":
        with closing(sqlite3.connect(database.name, isolation_level=None)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield
        return
    tables = [name for name in database.tables() if not name.startswith("_etl_")]
    with database.engine.connect() as connection:
        if database.kind == "mysql":
            connection.exec_driver_sql(f"LOCK TABLES {' WRITE, '.join(tables)} WRITE")
        else:
            connection.exec_driver_sql(f"BEGIN; LOCK TABLE {', '.join(tables)}")
        yield


def is_waited_for(database):
    if database.kind == "sqlite":  # which does not tell, but the first write comes at once
        time.sleep(0.5)
        return True
    return database.rows(
        "SELECT 1 FROM pg_stat_activity WHERE datname = current_database()"
        " AND wait_event_type = 'Lock'"
        if database.kind == "postgresql"
        else "SELECT 1 FROM information_schema.processlist WHERE db = DATABASE()"
        " AND state LIKE 'Waiting for table%'"
    )


def blocked_run(config, has_begun, words, **options):
    result = attempt(config, on_progress=lambda step, share: has_begun.set(), **options)
    assert words in result.error, result.error


@pytest.mark.parametrize("end", ["sigterm", "timeout"])
def test_a_wait_for_a_lock_can_be_ended(site, end):
    site.advance()
    before, has_begun = site.effects(), CHILDREN.Event()
    words, settings = ("longer than", {"timeout": "1s"}) if end == "timeout" else ("interrupt", {})
    with locked(site), child(blocked_run, site.config, has_begun, words, settings=settings) as run:
        assert has_begun.wait(PATIENCE_SECONDS)
        if end == "sigterm":
            while run.is_alive() and not is_waited_for(site.database):
                run.join(0.02)
            run.terminate()
        assert exit_code(run) == 0
    assert site.is_whole()
    site.run()
    assert_loaded(site, before, runs=2)
