"""The faults of an independent REDCap stand-in, which lives beside the corpus."""

from types import SimpleNamespace

import pytest

from tests.support.compare import contents
from tests.support.loads import load, refused
from tests.support.sweeps import EXHAUSTIVE

KINDS = ["500", "502", "503", "429", "html", "empty", "cut", "cut_clean", "drop", "hang", "ban"]


@pytest.fixture
def standin(shared, monkeypatch):
    monkeypatch.syspath_prepend(shared / "tools")
    from redcap_standin import StandIn, synthetic

    with StandIn([synthetic("study", "classic", records=8, seed=1)]) as server:
        yield server


@pytest.mark.parametrize("kind", KINDS if EXHAUSTIVE else KINDS[::3])
def test_a_fault_is_survived_or_leaves_the_last_load(standin, sqlite, configure, kind):
    study = SimpleNamespace(url=standin.url, token=standin.token("study"))
    settings = {"request_timeout": "1s"} if kind == "hang" else {}
    config, seconds = configure(study, sqlite, settings=settings), 2 if kind == "hang" else 0
    load(config)
    before = contents(sqlite)

    if kind != "ban":  # which ends a run at once
        standin.control.fault(kind, content="metadata", seconds=seconds)
        standin.control.fault(kind, content="record", skip=2, seconds=seconds)
        load(config)
        assert standin.control.counters()["faults"] == 2
        assert contents(sqlite) == before

    standin.control.fault(kind, content="record", skip=2, count=1000, seconds=seconds)
    refused(config)
    assert contents(sqlite) == before
