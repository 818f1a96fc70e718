"""One folder per kind of database, and the table model and staging that they share."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from airflow_redcap_etl.core.connections import Address, Connections
from airflow_redcap_etl.core.errors import EtlError

if TYPE_CHECKING:
    from airflow_redcap_etl.databases.adapter import Adapter

# Imported on use, so that a run pays for one driver only.
ADAPTERS = {
    "postgresql": "postgres.Postgres",
    "mysql": "mysql.MySql",
    "sqlserver": "sqlserver.SqlServer",
    "sqlite": "sqlite.Sqlite",
    "csv": "files.CsvFolder",
    "parquet": "parquet.ParquetFolder",
}


def open_database(address: Address, connections: Connections) -> "Adapter":
    """Return the adapter for an address. Nothing is connected to or created yet."""
    hooked = connections.database(address.database) if address.kind == "airflow" else None
    if hooked and address.tls.verify and hooked.address.kind != "sqlite":
        raise EtlError(
            f"db_ssl_verify cannot apply to {address}, whose hook makes the connection.",
            "Have the connection's extra verify the certificate, and turn db_ssl_verify off.",
        )
    kind = hooked.address.kind if hooked else address.kind
    if kind not in ADAPTERS:
        raise EtlError(
            f"{address} is a kind of database that is not supported.",
            f"Use one of: {', '.join(ADAPTERS)}.",
        )
    if address.creates_schema and kind == "sqlserver":
        raise EtlError(
            f"A connection to {address} always works in its login's default schema.",
            'Give each project a login or a database of its own, and set its schema to "".',
        )
    _share_system_certificates()
    module, _, name = ADAPTERS[kind].partition(".")
    try:
        database: Adapter = getattr(import_module(f"{__name__}.{module}"), name)(address, hooked)
    except ModuleNotFoundError as error:
        if error.name != "pymssql":
            raise
        fix = "Install it with: pip install 'airflow-redcap-etl[mssql]'"
        raise EtlError(f"{address} needs a driver that is not installed.", fix) from None
    return database


def _share_system_certificates() -> None:
    """Tell the drivers where the system's authorities are.

    psycopg and pymssql bring their own OpenSSL, which looks where their wheels were built.
    """
    import ssl

    paths = ssl.get_default_verify_paths()
    for name, path in {"SSL_CERT_FILE": paths.cafile, "SSL_CERT_DIR": paths.capath}.items():
        if path:
            os.environ.setdefault(name, path)
