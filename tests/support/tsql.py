"""Microsoft's ScriptDom parser, which proves syntax but neither types nor locking."""

import base64
import shutil
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from unittest import mock

import pytest
import sqlalchemy as sa
from sqlalchemy.dialects.mssql.base import MSDialect

from tests.support.databases import Database

PARSER = Path(__file__).resolve().parents[2] / ".venv" / "scriptdom" / "parse.exe"


def syntax_errors(*statements):
    """Statement -> the parser's first complaint."""
    if not PARSER.exists() or not shutil.which("mono"):
        pytest.skip("ScriptDom is not installed: run scripts/install-scriptdom, which needs Mono")
    distinct = list(dict.fromkeys(statements))
    lines = b"\n".join(base64.b64encode(sql.encode()) for sql in distinct)
    output = subprocess.run(["mono", PARSER], input=lines, capture_output=True, check=True).stdout
    found = (line.split(" ", 1) for line in output.decode().splitlines())
    return {distinct[int(index)]: message for index, message in found}


def assert_parses(*statements):
    assert statements
    assert syntax_errors(*statements) == {}


@dataclass(frozen=True)
class Recorded(Database):
    """SQL Server to the product, and a SQLite file to the test."""

    url = "mssql://etl:secret@127.0.0.1:1/recorded"
    db_connection = "SQLServer:127.0.0.1:etl:secret:recorded:1"

    @cached_property
    def engine(self):
        return Database(self.name).engine


@contextmanager
def recorded_sqlserver(folder):
    """Gives a database and the list of all T-SQL sent to it. See ``fake_tds``."""
    from tests.support.fake_tds import Connection

    database, statements = Recorded(str(folder / "recorded.db")), []
    with (
        mock.patch(
            "pymssql.connect", side_effect=lambda **_: Connection(database.name, statements)
        ),
        mock.patch.object(MSDialect, "get_columns", _columns),
    ):
        yield database, statements


def _columns(dialect, connection, table, *_, **__):
    """SQLAlchemy's own catalog query is not ours to check."""
    rows = connection.connection.driver_connection.file.execute(f"PRAGMA table_info([{table}])")
    return [{"name": row[1], "type": sa.Enum(row[2])} for row in rows]
