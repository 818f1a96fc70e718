"""Fixtures for every test: servers, fresh databases, and the optional corpus."""

import dataclasses
import itertools
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.support")

from tests.support import rotation, servers  # noqa: E402
from tests.support.certificates import make_certificates  # noqa: E402
from tests.support.databases import Database, Server  # noqa: E402
from tests.support.mail import mailbox, webhook  # noqa: E402, F401
from tests.support.preloading import collect_rarely, kept_for_good  # noqa: E402
from tests.support.redcap import Redcap  # noqa: E402

ROOT = Path(__file__).resolve().parent.parent
SERVERS = {
    "postgresql": servers.postgres_server,
    "mysql": servers.mysql_server,
    "sqlserver": servers.named_sqlserver,
}
STARTED = pytest.StashKey[dict]()


def start_once(config, kind):
    """The server's details, or as text the reason why there is none."""
    started = config.stash.setdefault(STARTED, {})
    if kind not in started:
        stack = ExitStack()
        config.add_cleanup(stack.close)
        try:
            started[kind] = dataclasses.asdict(stack.enter_context(SERVERS[kind]()))
        except servers.NotInstalled as reason:
            started[kind] = str(reason)
    return started[kind]


def pytest_configure(config):
    """Importing Airflow in this interpreter must not touch the developer's own."""
    home = tempfile.TemporaryDirectory(prefix="redcap-etl-airflow-")
    config.add_cleanup(home.cleanup)
    for name in [name for name in os.environ if name.startswith("AIRFLOW")]:
        del os.environ[name]
    os.environ["AIRFLOW_HOME"] = home.name


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    collect_rarely()
    with kept_for_good():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_xdist_auto_num_workers():
    """Start one worker more than there are cores, since the one that tests Airflow mostly waits."""
    return (yield) + 1


def pytest_configure_node(node):
    """Under xdist the main process owns the servers, and its workers share them."""
    node.workerinput["servers"] = {kind: start_once(node.config, kind) for kind in SERVERS}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    left_out = set() if config.option.keyword else set(rotation.left_out(items))
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
    for item in items:
        if item.path.is_relative_to(ROOT / "tests" / "airflow_side"):  # they share one scheduler
            item.add_marker(pytest.mark.xdist_group("airflow"))


def server_or_skip(config, kind):
    is_worker = hasattr(config, "workerinput")
    details = config.workerinput["servers"][kind] if is_worker else start_once(config, kind)
    if isinstance(details, dict):
        return Server(**details)
    if os.environ.get("CI") == "true" and kind != "sqlserver":
        pytest.fail(details, pytrace=False)
    pytest.skip(details)


@pytest.fixture(autouse=True)
def own_state_folder(tmp_path, monkeypatch):
    """PETL's runs must not write to the developer's home."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture(scope="session")
def postgres_server(pytestconfig):
    return server_or_skip(pytestconfig, "postgresql")


@pytest.fixture(scope="session")
def mariadb_server(pytestconfig):
    return server_or_skip(pytestconfig, "mysql")


@pytest.fixture
def new_database(request, tmp_path):
    """Makes more fresh databases: ``new_database(database.kind)``."""
    numbers = itertools.count(1)
    with ExitStack() as stack:

        def make(kind):
            if kind == "sqlite":
                return Database(str(tmp_path / f"database_{next(numbers)}.db"))
            return stack.enter_context(server_or_skip(request.config, kind).database())

        yield make


@pytest.fixture
def postgres(new_database):
    return new_database("postgresql")


@pytest.fixture
def mariadb(new_database):
    return new_database("mysql")


@pytest.fixture
def sqlite(new_database):
    return new_database("sqlite")


@pytest.fixture
def sqlserver(new_database):
    return new_database("sqlserver")


@pytest.fixture(params=["sqlite", "postgres", "mariadb"])
def database(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def redcap():
    with Redcap() as server:
        yield server


@pytest.fixture
def redcap_tls(tmp_path):
    """Serves HTTPS as ``localhost``; trust ``redcap_tls.certificates.ca_file``."""
    with Redcap(make_certificates(tmp_path / "certificates")) as server:
        yield server


@pytest.fixture(scope="session")
def shared():
    """The folder beside the repository that holds the original tools' own test data."""
    folder = ROOT.parent / "shared"
    if not (folder / "corpus").is_dir():
        pytest.skip("the corpus of third-party test data (../shared) is absent")
    return folder
