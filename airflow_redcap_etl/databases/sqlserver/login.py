"""Logging in to SQL Server, with the encryption and the certificate check that were asked for."""

import os
import re
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pymssql

from airflow_redcap_etl.core.connections import Address, HookedDatabase
from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.core.urls import sqlserver_tls

OLDEST_DRIVER = (2, 6, 1)

_ENVIRONMENT = threading.Lock()


def log_in(address: Address, hooked: HookedDatabase | None) -> Any:
    """Return a new connection of the driver's."""
    _refuse_old_driver()
    tls = sqlserver_tls(address)
    if hooked and tls.get("encryption") != sqlserver_tls(hooked.address).get("encryption"):
        fix = 'Add "encryption": "require" to the connection\'s extra.'
        raise EtlError(f"{address} is not using TLS.", fix)
    with _ENVIRONMENT, _trusting(tls.get("ca_file"), address.host.partition("\\")[0]):
        if hooked:
            return hooked.connect()
        host = f"[{address.host}]" if ":" in address.host else address.host
        arguments: dict[str, Any] = {
            "server": f"{host}:{address.port}" if address.port else host,
            "user": address.user,
            "password": address.password,
            "database": address.database,
            "encryption": tls.get("encryption"),
        }
        return pymssql.connect(
            **arguments, appname="redcap-etl", login_timeout=20, use_datetime2=True
        )


def _refuse_old_driver() -> None:
    """Refuse an old pymssql, which Airflow's own provider may have installed."""
    version = vars(pymssql)["__version__"]  # its type stubs leave it out
    if tuple(map(int, re.findall(r"\d+", version))) < OLDEST_DRIVER:
        raise EtlError(
            f"pymssql {version} is too old: its bulk copy can change values.",
            f"Install pymssql>={'.'.join(map(str, OLDEST_DRIVER))}, and remove its line from"
            " Airflow's constraints file if you use one.",
        )


@contextmanager
def _trusting(ca_file: str | None, server: str) -> Iterator[None]:
    """Name the authority in a configuration file, or FreeTDS would check no certificate."""
    if not ca_file:
        yield
        return
    if ca_file != "system" and not Path(ca_file).is_file():
        fix = "Give the path of a PEM file that every worker can read."
        raise EtlError(f"The CA file {ca_file} does not exist.", fix)
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(
            f"[global]\nca file = {ca_file}\n"
            f"check certificate hostname = yes\n[{server}]\nhost = {server}\n"
        )
        file.flush()
        usual, os.environ["FREETDSCONF"] = os.environ.get("FREETDSCONF"), file.name
        try:
            yield
        finally:
            del os.environ["FREETDSCONF"]
            os.environ.update({"FREETDSCONF": usual} if usual else {})
