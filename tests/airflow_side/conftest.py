from dataclasses import replace
from inspect import signature

import pytest

from airflow_redcap_etl.core.background import in_background
from tests.airflow_side.harness import running_airflow

BEGUN = pytest.StashKey()


@pytest.fixture(scope="package")  # idle, it would take a quarter of a core from the other tests
def shared_airflow(postgres_server, tmp_path_factory):
    with postgres_server.database() as database:
        metadata = replace(database, is_pooled=True)  # the tests poll it
        with running_airflow(tmp_path_factory.mktemp("airflow"), metadata, preload=True) as running:
            yield running
        metadata.engine.dispose()


@pytest.fixture(scope="module")
def airflow(shared_airflow):
    """A module's DAG files go with it, since ``tasks test`` parses every one that is left."""
    yield shared_airflow
    for path in (shared_airflow.home / "dags").glob("*.py"):
        path.unlink()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Tests that mostly wait for the scheduler wait together, each in a thread of its own.

    They must have DAGs of their own, and take the same fixtures, of module scope or wider.
    """
    if not pyfuncitem.get_closest_marker("side_by_side"):
        return None
    for item in pyfuncitem.session.items:
        is_sibling = item.path == pyfuncitem.path and item.get_closest_marker("side_by_side")
        if is_sibling and BEGUN not in item.stash:
            arguments = {name: pyfuncitem.funcargs[name] for name in signature(item.obj).parameters}
            item.stash[BEGUN] = in_background(item.obj, **arguments)
    pyfuncitem.stash[BEGUN].result()
    return True
