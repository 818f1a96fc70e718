"""What scenarios share: the user's options, and fresh destinations."""

import argparse
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from tests.support import servers
from tests.support.databases import Database, Server

DESTINATIONS = ("postgresql", "mariadb", "sqlite", "csv")
SERVERS = {"postgresql": servers.postgres_server, "mariadb": servers.mariadb_server}


@dataclass(frozen=True)
class CsvFolder:
    path: Path
    kind = "csv"

    @property
    def db_connection(self) -> str:
        return f"CSV:{self.path}"


Destination = Database | CsvFolder


def settle(filled: Destination) -> None:
    """Do now what the server would do in the background, so that no one pays for another's rows."""
    if filled.kind == "postgresql":
        with filled.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            connection.exec_driver_sql("VACUUM ANALYZE")
            connection.exec_driver_sql("CHECKPOINT")
    os.sync()


@dataclass
class Bench:
    options: argparse.Namespace
    cleanup: ExitStack
    _servers: dict[str, Server] = field(default_factory=dict)

    def scaled(self, size: int) -> int:
        return max(1, round(size * self.options.scale))

    def destinations(self, *usual: str) -> list[str]:
        return self.options.destination or list(usual)

    @contextmanager
    def folder(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="redcap-etl-benchmark-") as name:
            yield Path(name)

    @contextmanager
    def fresh(self, kind: str) -> Iterator[Destination]:
        """An empty destination. Servers start on first use, with their stock durability."""
        if kind in SERVERS:
            if kind not in self._servers:
                self._servers[kind] = self.cleanup.enter_context(SERVERS[kind](durable=True))
            with self._servers[kind].database() as database:
                yield database
            return
        with self.folder() as folder:
            if kind == "csv":
                yield CsvFolder(folder)
            else:
                (folder / "etl.db").touch()  # REDCap-ETL does not create it
                yield Database(str(folder / "etl.db"))
