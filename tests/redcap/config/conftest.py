import pytest

from airflow_redcap_etl.core.errors import ConfigError
from airflow_redcap_etl.formats.redcap.config import read_workflow


@pytest.fixture
def basics():
    """Four lines that make a whole task."""
    return (
        "redcap_api_url = https://redcap.example.org/api/\n"
        f"data_source_api_token = {'AB12' * 8}\n"
        "transform_rules_source = 3\n"
        "db_connection = SQLite:study.db\n"
    )


@pytest.fixture
def read(tmp_path):
    def read(text, name="study.ini", **overrides):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_workflow(tmp_path / name, overrides)

    return read


@pytest.fixture
def task(read, basics):
    """The task that these lines make when they follow the basics."""
    return lambda lines="", **overrides: read(basics + lines, **overrides).tasks[0]


@pytest.fixture
def problems(read):
    def problems(text, name="study.ini", **overrides):
        with pytest.raises(ConfigError) as raised:
            read(text, name, **overrides)
        return raised.value.problems

    return problems
