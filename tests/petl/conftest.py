import pytest

from airflow_redcap_etl.formats.petl.steps import LEAF_TYPES
from tests.petl.trees import Probes, Tree


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path / "my étl")


@pytest.fixture
def probes(monkeypatch):
    probes = Probes()
    monkeypatch.setitem(LEAF_TYPES, "test-job", probes.job_type())
    return probes


@pytest.fixture
def kettle(tmp_path, monkeypatch):
    """Stubs on the PATH that record how they were called, and fail for a file named failing."""
    folder = tmp_path / "kettle"
    folder.mkdir()
    for name in ("kitchen.sh", "pan.sh"):
        (folder / name).write_text(
            f'#!/bin/sh\ncd "{folder}"\nprintf "%s\\n" {name} "$@" > arguments\n'
            'echo "$OPT" > options; echo "$KETTLE_HOME" > home; cp -p "$KETTLE_HOME"/.kettle/* .\n'
            'echo "row of Ada Example"; case "$1" in *failing*) exit 1; esac\n'
        )
        (folder / name).chmod(0o700)
    monkeypatch.setenv("PATH", str(folder), prepend=":")
    return folder
