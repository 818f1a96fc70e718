import pytest

from tests.airflow_side.harness import running_airflow


@pytest.fixture(scope="session")
def airflow(postgres_server, tmp_path_factory):
    with (
        postgres_server.database() as metadata,
        running_airflow(tmp_path_factory.mktemp("airflow"), metadata) as running,
    ):
        yield running
