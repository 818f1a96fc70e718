"""Database URLs in SQLAlchemy's spelling, and ``airflow://`` names."""

import os
import re
from pathlib import Path
from urllib.parse import parse_qsl, unquote

from airflow_redcap_etl.core.connections import AIRFLOW_SCHEME, Address
from airflow_redcap_etl.core.errors import EtlError

DEFAULT_PORTS = {"postgresql": 5432, "mysql": 3306, "sqlserver": 1433}
_KINDS = {
    "postgresql": "postgresql",
    "postgres": "postgresql",
    "mysql": "mysql",
    "mariadb": "mysql",
    "mssql": "sqlserver",
    "sqlite": "sqlite",
    "csv": "csv",
}
_SCHEME = re.compile(r"(?P<scheme>\w+)(?:\+\w+)?://(?P<rest>.*)", re.DOTALL)
# Unlike urlsplit, SQLAlchemy lets a password hold a plain '/', '?' or '#'.
_SERVER = re.compile(
    r"(?:(?P<user>[^:/]*)(?::(?P<password>[^@]*))?@)?"
    r"(?:\[(?P<ipv6>[^/?\]]+)\]|(?P<host>[^/:?@]*))(?::(?P<port>[^/?@]*))?"
    r"/(?P<database>[^?@]+)(?:\?(?P<query>.*))?"
)


def is_url(text: str) -> bool:
    return _SCHEME.match(text) is not None


def connection_id(text: str) -> str:
    """The id in ``airflow://<conn_id>``."""
    name = text.removeprefix(AIRFLOW_SCHEME)
    if not re.fullmatch(r"[\w.#!()/\\-]+", name):
        raise EtlError("This is not a connection's id.", "Write airflow://<conn_id>.")
    return name


def parse_port(text: str, kind: str) -> int:
    """The port in full, so that two spellings of one server compare equal."""
    if not text:
        return DEFAULT_PORTS[kind]
    if not re.fullmatch("[0-9]{1,5}", text) or not 0 < int(text) < 2**16:
        raise EtlError("The port is not a number from 1 to 65535.", "Check the parts' order.")
    return int(text)


def file_address(kind: str, path: str, base: Path) -> Address:
    if not path or path == ":memory:":
        raise EtlError("The destination has no path.", "Name a SQLite file or a CSV folder.")
    return Address(kind=kind, database=os.path.realpath(base / path))


def parse_database_url(text: str, base: Path) -> Address:
    """A file's path is relative to ``base``. Errors never quote the URL: it holds a password."""
    if text.startswith(AIRFLOW_SCHEME):
        return Address(kind="airflow", database=connection_id(text))
    url = _SCHEME.fullmatch(text)
    kind = url and _KINDS.get(url["scheme"].lower())
    if not url or not kind:
        schemes = ", ".join(f"{scheme}://" for scheme in _KINDS)
        raise EtlError(
            "This is not a known kind of URL.", f"Start it with {schemes} or airflow://."
        )
    if kind not in DEFAULT_PORTS:
        if url["rest"][:1] not in ("/", ""):
            raise EtlError(
                "A file's URL has no host.", f"Write {kind}:///relative or {kind}:////absolute."
            )
        return file_address(kind, unquote(url["rest"][1:].partition("?")[0]), base)
    server = _SERVER.fullmatch(url["rest"])
    if not server:
        raise EtlError(
            "The URL is not of the form scheme://user:password@host:port/database.",
            "Name the database, and write an '@' in the password as %40.",
        )
    return Address(
        kind=kind,
        database=unquote(server["database"]),
        host=server["ipv6"] or server["host"],
        port=parse_port(server["port"] or "", kind),
        user=unquote(server["user"] or ""),
        password=unquote(server["password"] or ""),
        options=tuple(parse_qsl(server["query"] or "")),
    )


def without_secrets(url: str) -> str:
    """A URL fit to be shown: no user, password or query."""
    return re.sub(r"(?<=://)[^/]*@|[?#].*", "", url)
