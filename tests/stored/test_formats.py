"""What a release stored opens whole in every later one. Each format has a dump here."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from airflow_redcap_etl.cli import main
from airflow_redcap_etl.databases.bookkeeping import FORMAT_VERSION, METADATA
from tests.support.configs import write_task
from tests.support.loads import clinic, load, names, refused, said
from tests.support.projects import field


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def stored(request, sqlite):
    with closing(sqlite3.connect(sqlite.name)) as file:
        file.executescript(Path(__file__).with_name(f"format_{request.param}.sql").read_text())
    return sqlite


def test_a_stored_load_is_understood_and_carried_on(redcap, stored, tmp_path, capsys):
    study = redcap.serve(clinic(2, project_id=7))
    config = write_task(tmp_path / "study.ini", study, stored)
    assert main(["status", str(config)]) == 0
    assert "not a 32-bit integer" in capsys.readouterr().out
    assert "the tables hold project 1" in refused(config)

    study.project_id = 1
    study.set_field(field("extra"))
    assert "Data dictionary change: added 'extra'" in said(load(config))
    assert len(names(stored)) == 2
    assert len(stored.table("_etl_runs")) == 3
    for table in METADATA.tables.values():
        if table.name in stored.tables():
            assert stored.columns(table.name) == table.columns.keys()


def test_a_newer_format_is_refused(redcap, stored, tmp_path):
    stored.execute(f"UPDATE _etl_format SET version = {FORMAT_VERSION + 1}")
    config = write_task(tmp_path / "study.ini", redcap.serve(clinic()), stored)
    assert "written by a newer release" in refused(config)
    assert len(names(stored)) == 2
