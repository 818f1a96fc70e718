"""Airflow connections as REDCap endpoints and as databases, outside any task."""

import json
import sys
from contextlib import closing

import pytest

from airflow_redcap_etl.core.errors import EtlError
from tests.airflow_side.harness import connection_to
from tests.support.projects import field, project


@pytest.fixture
def connections(monkeypatch):
    """Defines the connection ``c``, as a URI or by its fields."""
    from airflow_redcap_etl.hooks.connections import AirflowConnections

    def define(uri=None, **fields):
        monkeypatch.setenv("AIRFLOW_CONN_C", uri or json.dumps(fields))
        return AirflowConnections()

    return define


def test_a_database_is_reached_through_its_providers_hook(connections, database):
    database.execute("CREATE TABLE visit (id INT)", "INSERT INTO visit VALUES (7)")
    fields = connection_to(database) | {"extra": {"cursor": "dictcursor"}}
    hooked = connections(**fields).database("c")

    with closing(hooked.connect()) as connection, closing(hooked.connect()) as another:
        cursor = connection.cursor()
        cursor.execute("SELECT id FROM visit")
        assert list(cursor.fetchall()) == [(7,)]
        assert connection is not another
    address = hooked.address
    assert (address.kind, address.database, address.schema) == (database.kind, database.name, "")


def test_a_connection_may_name_a_schema(connections, postgres):
    hooked = connections(**connection_to(postgres), extra={"schema": "study"}).database("c")

    with hooked.connect() as connection:
        assert type(connection).__module__ == "psycopg"
    assert hooked.address.schema == "study"


def test_a_sqlite_uri_names_the_file_that_the_hook_opens(connections, sqlite):
    hooked = connections(f"sqlite://{sqlite.name}").database("c")

    with closing(hooked.connect()) as connection:
        [(_, _, opened)] = connection.execute("PRAGMA database_list")
    assert hooked.address.database == opened == sqlite.name


@pytest.mark.parametrize(
    "uri",
    [
        "redcap://:T0KEN@redcap.example.org/api/?ssl_verify=false",
        "redcap://https://:T0KEN@redcap.example.org/api/?ssl_verify=0",
        "redcap://:T0KEN@https%3A%2F%2Fredcap.example.org%2Fapi%2F?ssl_verify=False",
    ],
)
def test_a_redcap_uri_is_put_together_again(connections, uri):
    found = connections(uri).redcap("c")

    assert (found.url, found.token) == ("https://redcap.example.org/api/", "T0KEN")
    assert not found.verify


@pytest.mark.parametrize(
    ("uri", "wanted", "message"),
    [
        (
            "postgres://db/study",
            "redcap",
            "is of type 'postgres'. Here it must be of type 'redcap'",
        ),
        ("redcap://:T0KEN@host", "database", "is of type 'redcap'. Here .* 'postgres' or 'mysql'"),
        ("redcap://host", "redcap", "has no API token"),
        ("redcap://:T0KEN@", "redcap", "has no API URL"),
        ("redcap://:T0KEN@host?ssl_verify=perhaps", "redcap", "wrong extra field.*ssl_verify"),
        ("sqlite://", "database", "names no SQLite file"),
        ("mssql://db/study", "database", "pip install apache-airflow-providers-microsoft-mssql"),
    ],
)
def test_an_unusable_connection_is_explained(connections, monkeypatch, uri, wanted, message):
    monkeypatch.setitem(sys.modules, "airflow.providers.microsoft.mssql.hooks.mssql", None)

    with pytest.raises(EtlError, match=message):
        getattr(connections(uri), wanted)("c")


def test_an_unreadable_airflow_database_is_explained(connections):
    with pytest.raises(EtlError, match=r"'other' is not in the environment.*AIRFLOW_HOME"):
        connections("sqlite://").database("other")


def test_the_hook_exports_over_tls_with_a_private_authority(connections, redcap_tls):
    from airflow_redcap_etl import RedcapHook

    study = redcap_tls.serve(project(field("age"), records=[{"record_id": "1", "age": "5"}]))
    extra = {"ca_cert_file": str(redcap_tls.certificates.ca_file), "ssl_verify": None}
    connections(conn_type="redcap", host=study.url, password=study.token, extra=extra)
    hook = RedcapHook("c")

    assert "project_id" in hook.export_project()
    assert [row["field_name"] for row in hook.export_metadata()] == ["record_id", "age"]
    assert hook.export_records(fields=["record_id", "age"]) == [{"record_id": "1", "age": "5"}]


def test_the_ui_gets_the_form_and_can_test_a_connection(airflow, redcap):
    study = redcap.serve(project())
    forms = airflow.http.get("/ui/connections/hook_meta").json()
    connection = {"connection_id": "tried", "conn_type": "redcap", "host": study.url}
    connection |= dict.fromkeys(["extra", "login", "port", "schema"])

    right = airflow.api("POST", "/connections/test", connection | {"password": study.token})
    wrong = airflow.api("POST", "/connections/test", connection | {"password": "F" * 32})

    [form] = [form for form in forms if form["connection_type"] == "redcap"]
    assert form["standard_fields"]["password"]["title"] == "API token"
    assert set(form["extra_fields"]) == {"ssl_verify", "ca_cert_file"}
    assert (right["status"], wrong["status"]) == (True, False)
    assert "token" in wrong["message"]
