"""A run is killed, or loses its connections, at every step boundary and within its steps.

By default a seeded sample of the moments within steps is tried. TEST_EXHAUSTIVE=1 tries them all.
"""

import csv
import multiprocessing
import os
import random
import signal
from collections import Counter

import pytest

from tests.support.interruptions import killed_run, moments_of, watching
from tests.support.loads import load, staging_tables

SETTINGS = {"pages_per_batch": 1, "retries": 2, "requests_per_minute": 100_000}
VISIBLE = """SELECT m.name, v.weight, COUNT(*) FROM main m JOIN visit v ON v.main_id = m.main_id
             GROUP BY m.name, v.weight"""


def advance(study, version):
    for record in study.records:
        for instance in (1, 2):
            study.save(record, {"name": str(version), "weight": version}, instance=instance)


def whole(version):
    return [(str(version), version, 8)]


def chosen(moments, incremental=False):
    """Every step's boundary, the middle of a batch, what switches tables, and a few others."""
    if os.environ.get("TEST_EXHAUSTIVE"):
        return moments
    firsts = {moment.step: moment for moment in reversed(moments)}
    writes = [m for m in moments if m.step.endswith(".load") and m.what == "write"]
    publishing = [m for m in moments if m.step == "publish"]
    switches = [m for m in publishing if m.what in ("RENAME", "ALTER", "replace")]
    sample = random.Random(1).sample(publishing, 3)
    if incremental:  # its other steps are those of a full load
        return sorted({writes[-1], *publishing[1::5], firsts["finish"]})
    return sorted({*firsts.values(), writes[1], writes[-1], *switches[:2], *sample})


@pytest.fixture(scope="module")
def processes():
    context = multiprocessing.get_context("forkserver")  # so that each run need not import anew
    context.set_forkserver_preload(["tests.support.interruptions"])
    return context


def kill(processes, config, moment):
    child = processes.Process(target=killed_run, args=(config, moment))
    child.start()
    child.join(60)
    assert child.exitcode == -signal.SIGKILL, moment


@pytest.mark.parametrize("incremental", [False, True])
def test_a_kill_leaves_a_whole_load_and_costs_nothing(
    study, database, configure, processes, incremental
):
    settings = SETTINGS | {"incremental": incremental}
    config = configure(study, database, batch_size=2, label_views=1, settings=settings)
    advance(study, 0)
    load(config)
    seen = set()
    for version, moment in enumerate(chosen(moments_of(config), incremental), 1):
        advance(study, version)
        kill(processes, config, moment)
        visible = database.rows(VISIBLE)
        assert visible in (whole(version - 1), whole(version)), moment
        seen.add(visible == whole(version))

        is_unfinished = database.rows("SELECT 1 FROM _etl_runs WHERE outcome = 'running'")
        load(config, resume=bool(is_unfinished and version % 2))
        assert database.rows(VISIBLE) == whole(version), moment
        assert len(database.table("main_label_view")) == 4
        assert len(database.table("_etl_records")) == 4
        assert len(database.table("redcap_project_info")) == 1
        assert staging_tables(database) == [], moment
    assert seen == {False, True}


def test_a_kill_leaves_whole_files(study, configure, processes, tmp_path):
    def column(file, name):
        with (tmp_path / "out" / file).open(newline="") as rows:
            return Counter(int(row[name]) for row in csv.DictReader(rows))

    config = configure(study, db_connection="CSV:out", batch_size=2, settings=SETTINGS)
    advance(study, 0)
    load(config)
    for version, moment in enumerate(chosen(moments_of(config)), 1):
        advance(study, version)
        kill(processes, config, moment)
        assert column("main.csv", "name") in ({version - 1: 4}, {version: 4}), moment
        assert column("visit.csv", "weight") in ({version - 1: 8}, {version: 8}), moment

        load(config, resume=moment.step not in ("start", "finish") and version % 2 == 1)
        assert column("visit.csv", "weight") == {version: 8}, moment
        assert not [path for path in (tmp_path / "out").iterdir() if path.is_dir()]


def drop_connections(database):
    admin = database.server.admin
    if database.kind == "postgresql":
        where = f"datname = '{database.name}'"
        admin.execute(f"SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE {where}")
        return
    admin.execute(
        "BEGIN NOT ATOMIC DECLARE CONTINUE HANDLER FOR 1094 BEGIN END; FOR s IN (SELECT id FROM"
        f" information_schema.processlist WHERE db = '{database.name}') DO KILL s.id; END FOR; END"
    )


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize("kind", ["postgresql", "mysql"])
def test_a_dropped_connection_is_survived(
    study, new_database, configure, monkeypatch, kind, incremental
):
    monkeypatch.setattr("airflow_redcap_etl.core.execution._BACK_OFF", lambda state: 0)
    database = new_database(kind)
    config = configure(
        study, database, batch_size=2, settings=SETTINGS | {"incremental": incremental}
    )
    advance(study, 0)
    load(config)
    for version, moment in enumerate(chosen(moments_of(config), incremental), 1):
        advance(study, version)
        dropped = []

        def sabotage(now, moment=moment, dropped=dropped, version=version):
            if now == moment and not dropped:
                dropped.append(drop_connections(database))
                assert database.rows(VISIBLE) in (whole(version - 1), whole(version)), moment

        with watching(sabotage):
            load(config)
        assert dropped, moment
        assert database.rows(VISIBLE) == whole(version), moment
        assert staging_tables(database) == [], moment
