"""Our adapters on fresh databases."""

import os
from pathlib import Path

import pytest

from airflow_redcap_etl.core.urls import parse_database_url
from airflow_redcap_etl.databases import open_database

KINDS = (
    "sqlite",
    "postgresql",
    "mysql",
    *(["sqlserver"] if os.environ.get("TEST_MSSQL_URL") else []),
)


@pytest.fixture
def adapter(new_database):
    """``adapter(kind)`` opens a fresh database, and ``adapter(url=...)`` a given one."""
    opened = []

    def make(kind=None, url=None):
        address = parse_database_url(url or new_database(kind).url, Path.cwd())
        opened.append(open_database(address, None))
        opened[-1].create()
        return opened[-1]

    yield make
    for db in opened:
        db.close()


@pytest.fixture(params=KINDS)
def db(request, adapter):
    return adapter(request.param)


@pytest.fixture(params=KINDS)
def target(request, adapter):
    return adapter(request.param)
