"""Fresh databases, and short ways to look into them."""

import re
import secrets
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property

import sqlalchemy as sa

DRIVERS = {
    "postgresql": "postgresql+psycopg",
    "mysql": "mysql+pymysql",
    "sqlserver": "mssql+pymssql",
}
ADMIN_DATABASES = {"postgresql": "postgres", "mysql": "mysql", "sqlserver": "master"}
SESSIONS = {
    "mysql": "SELECT id FROM information_schema.processlist WHERE db = '{}'",
    "sqlserver": "SELECT session_id FROM sys.dm_exec_sessions"
    " WHERE database_id = DB_ID('{}') AND session_id IS NOT NULL",
}


@dataclass(frozen=True, kw_only=True)
class Server:
    """Its certificate is signed by ``ca_file`` and names ``localhost``, not ``host``."""

    kind: str
    host: str = "127.0.0.1"
    port: int
    user: str
    password: str
    ca_file: str

    @property
    def admin(self):
        return Database(ADMIN_DATABASES[self.kind], self)

    @contextmanager
    def database(self):
        name = f"test_{secrets.token_hex(6)}"
        self.admin.execute(f"CREATE DATABASE {name}")
        try:
            yield Database(name, self)
        finally:
            self._drop(name)

    def _drop(self, name):
        """Sessions that a test left open must not hold this up."""
        if self.kind == "postgresql":
            self.admin.execute(f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")
            return
        for (session,) in self.admin.rows(SESSIONS[self.kind].format(name)):
            with suppress(sa.exc.DBAPIError):  # already gone
                self.admin.execute(f"KILL {session}")
        self.admin.execute(f"DROP DATABASE IF EXISTS {name}")


@dataclass(frozen=True)
class Database:
    """A database on a server, or a SQLite file. "Double quotes" quote names on all."""

    name: str  # for SQLite, the file's path
    server: Server | None = None
    is_pooled: bool = False  # by default no session, and so no lock, outlasts its block

    @property
    def kind(self):
        """postgresql, mysql, sqlserver or sqlite."""
        return self.server.kind if self.server else "sqlite"

    @property
    def url(self):
        if not (at := self.server):
            return f"sqlite:///{self.name}"
        url = sa.URL.create(DRIVERS[at.kind], at.user, at.password, at.host, at.port, self.name)
        return url.render_as_string(hide_password=False)

    @property
    def db_connection(self):
        if not (at := self.server):
            return f"SQLite:{self.name}"
        login = [re.sub(r"[\\:]", r"\\\g<0>", part) for part in (at.host, at.user, at.password)]
        if at.kind == "postgresql":
            return ":".join(["PostgreSQL", *login, self.name, "public", str(at.port)])
        return ":".join(
            ["MySQL" if at.kind == "mysql" else "SQLServer", *login, self.name, str(at.port)]
        )

    @cached_property
    def engine(self):
        quoting = {"init_command": "SET sql_mode = CONCAT(@@sql_mode, ',ANSI_QUOTES')"}
        plain = {"sslmode": "disable"}  # every look connects anew, and a handshake takes longer
        return sa.create_engine(
            self.url,
            poolclass=sa.QueuePool if self.is_pooled else sa.NullPool,
            isolation_level="AUTOCOMMIT",
            execution_options={"no_parameters": True},
            connect_args={"mysql": quoting, "postgresql": plain}.get(self.kind, {}),
        )

    def execute(self, *statements):
        with self.engine.connect() as connection:
            for statement in statements:
                connection.exec_driver_sql(statement)

    def rows(self, sql):
        with self.engine.connect() as connection:
            return [tuple(row) for row in connection.exec_driver_sql(sql)]

    def table(self, name):
        """The rows of a table or view by its first column, with values as the driver gives them."""
        with self.engine.connect() as connection:
            result = connection.exec_driver_sql(f'SELECT * FROM "{name}" ORDER BY 1')
            return [dict(row) for row in result.mappings()]

    def columns(self, name):
        with self.engine.connect() as connection:
            return list(connection.exec_driver_sql(f'SELECT * FROM "{name}" WHERE 1 = 0').keys())

    def tables(self):
        """Every table's name, sorted; ours that start with ``_etl_`` too."""
        return sorted(sa.inspect(self.engine).get_table_names())

    def views(self):
        return sorted(sa.inspect(self.engine).get_view_names())
