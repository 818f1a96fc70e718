import pytest

from tests.airflow_side.harness import running_airflow


@pytest.fixture(scope="package")  # idle, it would take a quarter of a core from the other tests
def airflow(postgres_server, tmp_path_factory):
    with (
        postgres_server.database() as metadata,
        running_airflow(tmp_path_factory.mktemp("airflow"), metadata) as running,
    ):
        yield running
