"""Merges of random databases agree with the model, also when they are cut short and run again."""

import os
import random
import signal
from contextlib import contextmanager
from itertools import count

import pytest
import sqlalchemy as sa

from tests.contract.runs import child, exit_code
from tests.epts import model
from tests.epts.helpers import create, item, run, write
from tests.support.sweeps import EXHAUSTIVE

KINDS = ("sqlite", "mysql", "postgresql")
PAIRS = [(source, destination) for source in KINDS for destination in KINDS]
SEEDS = [(seed, "sqlite", "sqlite") for seed in range(60 if EXHAUSTIVE else 5)]
SEEDS += [(100 + n, *PAIRS[n % 9]) for n in (range(18) if EXHAUSTIVE else (4, 5, 7))]


@pytest.mark.parametrize(("seed", "source_kind", "destination_kind"), SEEDS)
def test_a_merge_agrees_with_the_model(new_database, tmp_path, seed, source_kind, destination_kind):
    case, destination = model.random_case(seed), new_database(destination_kind)
    outcomes = run(model.deploy(case, new_database(source_kind), destination, tmp_path))
    assert (model.contents(destination), outcomes) == model.merged(case)
    rejected = sum(counts.get("rejected", 0) for counts in outcomes.values())
    assert destination.rows("SELECT COUNT(*) FROM _etl_rejects") == [(rejected,)]


@contextmanager
def at_each_commit(action):
    numbers = count(1)

    def listener(connection):
        action(next(numbers))

    sa.event.listen(sa.Engine, "commit", listener)
    try:
        yield
    finally:
        sa.event.remove(sa.Engine, "commit", listener)


def run_until_killed(config, fatal):
    with at_each_commit(lambda n: n == fatal and os.kill(os.getpid(), signal.SIGKILL)):
        run(config)


def was_killed(config, fatal):
    """In a process of its own, just before that commit."""
    with child(run_until_killed, config, fatal) as process:
        assert exit_code(process) in (0, -signal.SIGKILL)
    return process.exitcode != 0


@pytest.mark.parametrize("seed", range(4 if EXHAUSTIVE else 1))
def test_killed_again_and_again_it_ends_the_same(database, new_database, tmp_path, seed):
    case, dice = model.random_case(200 + seed), random.Random(seed + len(database.kind))
    case.batch = 6
    config = model.deploy(case, new_database("sqlite"), database, tmp_path)
    for _ in range(8 if EXHAUSTIVE else 2):
        was_killed(config, dice.randrange(12, 26))
    outcomes = run(config)
    rows, expected = model.merged(case)
    assert model.contents(database) == rows
    assert outcomes in (expected, {})  # or one of those runs lived to finish


class Cut(BaseException):
    """Like a kill, it is caught nowhere, so nothing is cleaned up."""


def test_cut_at_each_commit_it_writes_keyless_rows_and_files_once(new_database, tmp_path):
    source = create(new_database("sqlite"), "log (id AUTO, n INT)", log=[(n, n) for n in range(3)])
    log = item("log", [{"tableName": "log"}, {"tableName": "log", "dstType": "csv"}])
    for fatal in count(1, 1 if EXHAUSTIVE else 3):
        destination = create(new_database("sqlite"), "log (id AUTO, n INT)")
        (folder := tmp_path / str(fatal)).mkdir()
        config = write(folder, source, destination, log, operation={"processingBatch": 2})

        def cut(number, fatal=fatal):
            if number == fatal:
                raise Cut

        try:
            with at_each_commit(cut):
                run(config)
        except Cut:
            if "_etl_leases" in destination.tables():
                destination.execute("UPDATE _etl_leases SET expires = 0")
            run(config)
            is_last = False
        else:
            is_last = True
        assert destination.rows("SELECT n FROM log ORDER BY id") == [(0,), (1,), (2,)]
        assert (folder / "data/site/log.csv").read_text() == "id,n\n0,0\n1,1\n2,2\n"
        if is_last:
            break
    assert fatal > 15
