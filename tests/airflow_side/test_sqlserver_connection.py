"""An Airflow connection of type mssql, as its hook passes it to the driver."""

from dataclasses import replace
from unittest import mock

import pytest

from airflow_redcap_etl.core.connections import Address, Tls
from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.databases import open_database


def test_it_keeps_microseconds_and_must_encrypt_if_asked(monkeypatch):
    from airflow_redcap_etl.hooks.connections import AirflowConnections

    monkeypatch.setenv("AIRFLOW_CONN_DW", "mssql://u:p@h/d")
    address = Address(kind="airflow", database="dw")
    with mock.patch("pymssql.connect", dict):
        given = open_database(address, AirflowConnections()).connect()
        assert (given["port"], given["use_datetime2"]) == ("1433", True)
        with pytest.raises(EtlError, match="not using TLS"):
            open_database(replace(address, tls=Tls(required=True)), AirflowConnections()).connect()
