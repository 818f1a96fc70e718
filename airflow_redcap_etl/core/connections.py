"""Where a database or a REDCap project is, and how ``airflow://`` names are looked up."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

AIRFLOW_SCHEME = "airflow://"


@dataclass(frozen=True)
class Tls:
    required: bool = False  # False leaves the choice to the URL, the connection or the driver
    verify: bool = False  # the certificate and the host name
    ca_file: Path | None = None


@dataclass(frozen=True, kw_only=True)
class Address:
    """A database, however the config spelled it."""

    kind: str  # postgresql, mysql, sqlserver, sqlite, csv, parquet or airflow
    database: str  # its name, its absolute path, or the Airflow connection's id
    host: str = ""
    port: int | None = None
    user: str = ""
    password: str = field(default="", repr=False)
    schema: str = ""
    options: tuple[tuple[str, str], ...] = field(default=(), repr=False)  # a URL's query
    tls: Tls = Tls()
    creates_schema: bool = False  # the first load makes it; until then it reads as empty

    def __str__(self) -> str:
        if self.kind == "airflow":
            return AIRFLOW_SCHEME + self.database
        if not self.host:
            return f"{self.kind}:{self.database}"
        port = f":{self.port}" if self.port else ""
        return f"{self.kind}://{self.host}{port}/{self.database}"

    def in_schema(self, schema: str) -> "Address":
        """Return the address of a schema on the same server. A MySQL schema is a database."""
        if self.kind == "mysql":
            return replace(self, database=schema)
        return replace(self, schema=schema)

    def with_own_schema(self, name: str) -> "Address":
        """Return the address of a schema that is made on demand, or of its equivalent in files."""
        path = Path(self.database)
        if self.kind == "sqlite" and path.suffix:
            return replace(self, database=str(path.with_name(name + path.suffix)))
        if self.kind in ("sqlite", "csv", "parquet"):  # a folder
            return replace(self, database=str(path / (name + ".db" * (self.kind == "sqlite"))))
        return replace(self.in_schema(name), creates_schema=True)

    @property
    def place(self) -> str:
        """Return a name for its database and schema, the same for their usual spellings."""
        schema = "" if self.schema in ("", "public", "dbo") else f" (schema {self.schema})"
        return str(self).replace("//localhost:", "//127.0.0.1:") + schema


@dataclass(frozen=True)
class HookedDatabase:
    """A database reached through its Airflow provider's hook."""

    address: Address  # of the real kind; a SQLite file is opened by its path alone
    connect: Callable[[], Any]  # a new DB-API connection
    driver: str  # SQLAlchemy's name for that connection's driver, such as "mysqldb"


@dataclass(frozen=True)
class RedcapEndpoint:
    url: str  # or airflow://<conn_id>, until it is looked up
    token: str = field(repr=False)
    verify: bool = True
    ca_file: Path | None = None
    # What messages call these two, so that users find them where they wrote them.
    url_name: str = field(default="redcap_api_url", compare=False)
    token_name: str = field(default="data_source_api_token", compare=False)


@dataclass(frozen=True)
class MailServer:
    send: Callable[[Any], object]  # takes an EmailMessage
    sender: str | None = None


@dataclass(frozen=True, repr=False)
class Service:
    """Any other connection, as Airflow stores it."""

    url: str
    user: str
    password: str
    extra: dict[str, Any]


class DagRun(NamedTuple):
    """The part of a DAG run that runs one process."""

    dag_id: str
    run_id: str
    final_task: str = ""  # its group holds the process's tasks
    skips_tasks: bool = False  # the run was asked for only some of its steps


# "waiting": the DAG run is under way, but none of its tasks is running at this moment.
DagRunState = Literal["working", "waiting", "ended", "unknown"]


class Connections(Protocol):
    """Looks things up in Airflow, so that the layers below need not import it."""

    def dag_run_state(self, dag_run: DagRun) -> DagRunState:
        """Return "unknown" if the Airflow that started this DAG run cannot be asked."""

    def database(self, conn_id: str) -> HookedDatabase: ...

    def redcap(self, conn_id: str) -> RedcapEndpoint: ...

    def service(self, conn_id: str, types: tuple[str, ...]) -> Service: ...

    def mail_server(self, conn_id: str | None) -> AbstractContextManager[MailServer]:
        """Log in to the server. None means Airflow's default connection for mail."""

    def url(self, conn_id: str) -> str:
        """Return an HTTP connection's address, with its password as the end of the path."""
