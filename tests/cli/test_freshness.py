"""Reports and ``status`` go by complete runs, and no partial run hides a failure."""

from datetime import timedelta

import pytest

from airflow_redcap_etl import run
from airflow_redcap_etl.alerts import report_of
from airflow_redcap_etl.catalog import load_process
from airflow_redcap_etl.catalog.formats import FORMATS
from airflow_redcap_etl.cli.common import Failed, inquiry
from airflow_redcap_etl.cli.state import status
from airflow_redcap_etl.core.run import Window, utc_now
from tests.airflow_side.engine_toy import ENGINE_TOY, ToyStart
from tests.airflow_side.toy import Toy
from tests.support.databases import Database


@pytest.fixture
def toy(tmp_path):
    Database(str(tmp_path / "study.db")).execute("CREATE TABLE done (run INT, step TEXT)")
    FORMATS.append(ENGINE_TOY)
    yield Toy(tmp_path / "study.steps").write("a b")
    FORMATS.remove(ENGINE_TOY)


def test_a_partial_run_is_not_fresh_and_hides_no_failure(toy, capsys):
    toy.set_faults({"b": "terminal"})
    assert not run(toy.path).succeeded
    partial = run(toy.path, only="a")
    assert partial.succeeded

    with pytest.raises(Failed):
        status([str(toy.path), "--stale-after=26h"], standalone_mode=False)
    with inquiry(read_only=False) as asking:
        report = report_of(load_process(toy.path), asking, partial.results["finish"], None)

    shown = capsys.readouterr().out
    assert "success (partial)" in shown
    assert "The token is wrong." in shown
    assert (report.succeeded, report.is_complete, report.last_success) == (True, False, None)
    assert report.standing_failure == "The token is wrong. Ask for a new one."


def test_a_process_whose_source_has_stalled_is_stale(toy, monkeypatch, capsys):
    stalled = Window(None, utc_now() - timedelta(days=30))
    monkeypatch.setattr(ToyStart, "window", lambda *_: stalled)
    assert run(toy.path).succeeded

    status([str(toy.path), "--stale-after=31d"], standalone_mode=False)
    with pytest.raises(Failed):
        status([str(toy.path), "--stale-after=26h"], standalone_mode=False)

    assert f"with data up to {stalled.new_cutoff:%F}" in " ".join(capsys.readouterr().err.split())
