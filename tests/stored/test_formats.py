"""What a release has stored opens whole in every later one. Each older format has dumps here."""

import os
import signal
from contextlib import ExitStack
from pathlib import Path

import pytest
import sqlalchemy as sa

from airflow_redcap_etl.api import LazyConnections
from airflow_redcap_etl.cli import DONE, FAILED, main
from airflow_redcap_etl.core.urls import parse_database_url
from airflow_redcap_etl.databases import open_database
from airflow_redcap_etl.formats.epts.load.history import History
from airflow_redcap_etl.state.migrations import FORMAT_VERSION, install
from airflow_redcap_etl.state.tables import METADATA
from tests.contract import faults
from tests.contract.checks import added, contents
from tests.contract.runs import CHILDREN, PATIENCE_SECONDS, attempt, child, exit_code
from tests.stored.dumps import FORMATS, NAMES, restore, restored_site

KEPT = ("_etl_runs", "_etl_rejects", "_etl_records", "_etl_state", "_etl_tables")


@pytest.fixture(params=range(1, FORMAT_VERSION))
def number(request):
    return request.param


@pytest.fixture
def stored(number, database, redcap):
    restore(number, database, redcap.url)
    return database


@pytest.fixture
def site(stored, tmp_path, redcap, monkeypatch):
    """``site("petl_cut")`` returns one of the processes that the dump holds."""

    def make(name):
        if name == "epts_cut":  # its history is filed by a digest of the dumped database's name
            sql = f"SELECT route FROM _etl_history WHERE source_table = '{name}_person'"
            route = stored.rows(sql)[0][0]
            monkeypatch.setattr(History, "_stored_number", lambda *arguments: route)
        return restored_site(name, tmp_path, stored, redcap)

    return make


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.every_database
def test_a_process_carries_on_and_loads_nothing_twice(site, format):
    done = site(f"{format}_done")
    assert done.loaded() == done.expected()
    cutoff, before = done.status().runs[0].new_cutoff, done.effects()
    done.advance()
    done.run()
    assert done.loaded() == done.expected()
    assert set(added(done, before)) <= {1}
    latest, first = done.status().runs
    assert first.outcome == "success"
    assert latest.previous_cutoff == (None if format == "petl" else cutoff)  # PETL has no window

    cut = site(f"{format}_cut")
    assert cut.is_whole()
    cut.run(resume=cut.can_resume())
    assert cut.loaded() == cut.expected()
    # Once for each version, except that format 1 kept no record of epts's startup scripts.
    assert set(cut.effects()) <= {3 if format == "epts" else 2}
    cut.advance()
    cut.run()
    assert (cut.loaded(), cut.status().failure) == (cut.expected(), None)
    # REDCap has a new address here, which causes one full load.
    assert format != "incremental" or cut.status().runs[0].mode == "incremental"


def test_reading_changes_nothing(site, stored, capsys):
    sites = {name: site(name) for name in NAMES}
    before = contents(stored)
    for name, made in sites.items():
        for command in (["status"], ["check"], ["run", "--dry-run"]):
            assert main([*command, str(made.config)]) == DONE, (name, capsys.readouterr())
        assert (made.status().runs[0].outcome == "success") == name.endswith("done")
    assert contents(stored) == before


def run_at_once(config, barrier):
    barrier.wait(PATIENCE_SECONDS)
    result = attempt(config, settings={"retries": 0})
    assert result.succeeded, result.error


def test_processes_that_start_at_once_migrate_safely(site, stored):
    sites = [site(f"{format}_done") for format in ("redcap", "petl", "avni", "radar")]
    barrier = CHILDREN.Barrier(len(sites))
    for each in sites:
        each.advance()
    with ExitStack() as stack:
        runs = [stack.enter_context(child(run_at_once, each.config, barrier)) for each in sites]
        assert list(map(exit_code, runs)) == [0] * len(sites)
    assert [each.loaded() for each in sites] == [each.expected() for each in sites]
    assert stored.rows("SELECT version FROM _etl_format") == [(FORMAT_VERSION,)]


def migrate(url, fatal=None):
    """Bring the state tables up to date, or die at that moment. Return the moments."""
    moments, db = [], open_database(parse_database_url(url, Path()), LazyConnections())

    def on_moment(moment, connection):
        moments.append(moment)
        if moment == fatal:
            os.kill(os.getpid(), signal.SIGKILL)

    with faults.Watch(on_moment).active():
        install(db)
    db.close()
    return moments


@pytest.mark.every_database
def test_a_migration_keeps_every_row_and_gives_the_tables_of_a_new_database(stored, new_database):
    before = {name: stored.table(name) for name in KEPT}
    migrate(stored.url)
    for name, rows in before.items():
        same = [column for column in rows[0] if (name, column) != ("_etl_state", "cutoff")]
        assert sorted(repr([row[c] for c in same]) for row in stored.table(name)) == sorted(
            repr([row[c] for c in same]) for row in rows
        )
    migrate((fresh := new_database(stored.kind)).url)
    for name in METADATA.tables:
        assert stored.columns(name) == fresh.columns(name)
    inspector = sa.inspect(stored.engine)
    ours = [name for name in stored.tables() if name.startswith("_etl_")]
    keyless = [n for n in ours if not inspector.get_pk_constraint(n)["constrained_columns"]]
    assert [name for name in keyless if not name.startswith("_etl_s")] == []  # staging has none


def state_of(database):
    """Return all but the leases' numbers, which each attempt at a migration raises."""
    return {name: rows for name, rows in contents(database).items() if name != "_etl_leases"}


def test_a_killed_migration_can_be_run_again(stored, number, new_database, redcap):
    moments = [moment for moment in migrate(stored.url) if moment.what in faults.DECISIVE]
    expected = state_of(stored)
    for moment in faults.chosen(moments, 2, stored.kind):
        restore(number, database := new_database(stored.kind), redcap.url)
        with child(migrate, database.url, moment) as process:
            assert exit_code(process) == -signal.SIGKILL, moment
        migrate(database.url)
        assert state_of(database) == expected, moment


def test_views_and_grants_on_the_rejects_survive(stored):
    is_postgres = stored.kind == "postgresql"
    stored.execute(
        "CREATE VIEW bad AS SELECT process, record_id, reason FROM _etl_rejects",
        "CREATE INDEX by_reason ON _etl_rejects (reason)",
        *["GRANT SELECT ON _etl_rejects TO PUBLIC"] * is_postgres,
    )
    before = stored.table("bad")
    migrate(stored.url)
    assert before
    assert stored.table("bad") == before
    assert [index["name"] for index in sa.inspect(stored.engine).get_indexes("_etl_rejects")] == [
        "by_reason"
    ]
    if is_postgres:
        assert stored.rows("SELECT has_table_privilege('public', '_etl_rejects', 'SELECT')")[0][0]


def test_a_newer_format_is_refused(site, stored, capsys):
    stored.execute(f"UPDATE _etl_format SET version = {FORMAT_VERSION + 1}")
    configs = [site(f"{format}_done").config for format in FORMATS]
    before = contents(stored)
    for config in configs:
        assert main(["run", str(config)]) == FAILED
        assert "written by a newer release" in "".join(capsys.readouterr())
    assert contents(stored) == before
