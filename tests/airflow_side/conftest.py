import os
import tempfile

import pytest

from tests.airflow_side.harness import running_airflow


def pytest_configure(config):
    """Importing Airflow in this interpreter must not touch the developer's own."""
    home = tempfile.TemporaryDirectory(prefix="redcap-etl-airflow-")
    config.add_cleanup(home.cleanup)
    for name in [name for name in os.environ if name.startswith("AIRFLOW")]:
        del os.environ[name]
    os.environ["AIRFLOW_HOME"] = home.name


@pytest.fixture(scope="session")
def airflow(postgres_server, tmp_path_factory):
    with (
        postgres_server.database() as metadata,
        running_airflow(tmp_path_factory.mktemp("airflow"), metadata) as running,
    ):
        yield running
