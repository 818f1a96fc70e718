import pytest
import tenacity

from airflow_redcap_etl.cli import main
from tests.support.configs import write_task
from tests.support.loads import clinic

NO_RETRIES = {"retries": 0, "request_attempts": 2}


@pytest.fixture(autouse=True)
def quick_requests(monkeypatch):
    """Have the client ask again at once when a request has failed."""
    monkeypatch.setattr(tenacity, "wait_exponential", lambda **limits: tenacity.wait_fixed(0.01))


@pytest.fixture
def study(redcap):
    return redcap.serve(clinic())


@pytest.fixture
def configure(tmp_path):
    """``configure(study, database, table_prefix="a_", settings={...})`` writes a task file."""

    def write(project, database=None, *, name="study", settings=None, **properties):
        settings = NO_RETRIES | {"redcap_timezone": "UTC"} | (settings or {})
        path = tmp_path / f"{name}.ini"
        return write_task(path, project, database, settings=settings, **properties)

    return write


@pytest.fixture
def command(capsys):
    """Runs ``redcap-etl`` in this interpreter, for its exit status and output."""

    def call(*words):
        status = main(list(map(str, words)))
        captured = capsys.readouterr()
        return status, captured.out + captured.err

    return call
