"""MySQL and MariaDB, through PyMySQL or the driver of Airflow's hook."""

import io
import re
import ssl
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import pymysql
import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles

from airflow_redcap_etl.core.errors import EtlError, TransientError
from airflow_redcap_etl.core.tables import Column, Storage, Table
from airflow_redcap_etl.databases.base import Binding, Database, RowTooWideError
from airflow_redcap_etl.databases.bookkeeping import ExactText, LongText, Moment, Packed
from airflow_redcap_etl.databases.staging import OWN_PREFIX, Staging

if TYPE_CHECKING:
    import polars as pl

STATEMENT_BYTES = 2 << 20  # larger INSERTs are no faster
LOCK_WAIT_SECONDS = 1  # new readers queue behind a statement that waits
# Error numbers, from the servers' error references.
TOO_WIDE = {1117, 1118, 4135}
LOCK_WAIT = 1205
DENIED = {1044, 1142, 1143}
BAD_LOGIN = {1044, 1045, 1049, 1130, 1698}
TRANSIENT = {0, 1040, 1053, 1158, 1159, 1160, 1161, LOCK_WAIT, 1213, 1317, 1927, 4031}
CONNECTION_LOST = {2002, 2003, 2005, 2006, 2013, 2055}
# Their messages quote names or the user's own SQL. Any other may quote a value.
WITHOUT_VALUES = {1005, 1007, 1046, 1048, 1050, 1051, 1052, 1054, 1060, 1061, 1064, 1091, 1114}
WITHOUT_VALUES |= {1136, 1146, 1227, 1264, 1265, 1305, 1347, 1356, 1359, 1364, 1406, 1451, 1452}
WITHOUT_VALUES |= DENIED | BAD_LOGIN | TRANSIENT | CONNECTION_LOST | {1074, 1153, 1170, 2026}

_BINDINGS = """
SELECT event_object_table, 'trigger', trigger_name, event_object_table, NULL
  FROM information_schema.triggers WHERE event_object_schema = DATABASE()
UNION
SELECT table_name, 'foreign key', constraint_name, table_name, referenced_table_name
  FROM information_schema.referential_constraints WHERE constraint_schema = DATABASE()
UNION
SELECT referenced_table_name, 'foreign key', constraint_name,
       IF(constraint_schema = DATABASE(), table_name, CONCAT(constraint_schema, '.', table_name)),
       referenced_table_name
  FROM information_schema.referential_constraints WHERE unique_constraint_schema = DATABASE()
"""
# The server checks a right before it looks for the table, so these can only fail.
_RIGHT_PROBES = {
    "SELECT": "SELECT 1 FROM {0}",
    "INSERT": "INSERT INTO {0} VALUES (1)",
    "UPDATE": "UPDATE {0} SET a = 1",
    "DELETE": "DELETE FROM {0}",
    "CREATE": "CREATE TABLE {0}_copy LIKE {0}",
    "ALTER": "ALTER TABLE {0} ADD a INT",
    "DROP": "TRUNCATE TABLE {0}",
}


def _number_and_text(error: BaseException | None) -> tuple[int, str]:
    number, text, *_ = (*(error.args if error else ()), 0, "")
    return (number, str(text)) if isinstance(number, int) else (0, "the connection was lost")


@compiles(ExactText, "mysql")
def _exact_text(type_: ExactText, compiler: Any, **kw: Any) -> str:
    return f"VARCHAR({type_.length}) CHARACTER SET utf8mb4 COLLATE utf8mb4_bin"


@compiles(LongText, "mysql")
def _long_text(type_: LongText, compiler: Any, **kw: Any) -> str:
    return "LONGTEXT CHARACTER SET utf8mb4"


@compiles(Packed, "mysql")
def _packed(type_: Packed, compiler: Any, **kw: Any) -> str:
    return "LONGBLOB"


@compiles(Moment, "mysql")
def _moment(type_: Moment, compiler: Any, **kw: Any) -> str:
    return "DATETIME(6)"


class MySqlStaging(Staging):
    """DDL commits by itself here, so one RENAME moves all tables and a marker that says so."""

    keys_come_first = True  # InnoDB rebuilds a table to add them

    def switch(
        self, connection: sa.Connection, added: Sequence[Table], old_views: Collection[str]
    ) -> None:
        db, live = self.db, self.db.relations(connection)
        pending = self.name("marker: pending")
        db.execute(connection, f"CREATE TABLE IF NOT EXISTS {pending} (id INT PRIMARY KEY)")
        moves = [(pending, self.name("marker: switched"))]
        for table in (*self.layout.tables, *added):
            if db.fold(table.name) in live:
                moves.append((table.name, self.name(f"old: {table.name}")))
            moves.append((self.name(table.name), table.name))
        renames = ", ".join(f"{db.quote(old)} TO {db.quote(new)}" for old, new in moves)
        with db.impatient(connection):
            db.execute(connection, f"RENAME TABLE {renames}")
        self.drop_views(connection, set(old_views) - {view.name for view in self.layout.views})

    def has_switched(self, connection: sa.Connection) -> bool:
        return self.name("marker: switched") in self.db.relations(connection)

    def complete(self, connection: sa.Connection) -> None:
        self.create_views(connection)
        # At once, as the names of their triggers and keys must be free for post-processing SQL.
        old = [self.name(f"old: {table.name}") for table in self.layout.tables]
        self.db.drop_tables(connection, old)


class _Server(NamedTuple):
    max_packet: int
    folds_names: bool
    character_set: str


class MySql(Database):
    title = "MySQL"
    sql_dialect = "mysql"
    types = {  # noqa: RUF012
        **Database.types,
        "auto": "INT NOT NULL AUTO_INCREMENT PRIMARY KEY",
        "float": "DOUBLE",
    }
    storage = Storage(max_text_bytes=65535)
    staging = MySqlStaging
    max_columns = 1017  # InnoDB's
    max_name_bytes = 64
    epoch_seconds = "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) / 1e6"
    first_column_suffix = ""
    has_transactional_ddl = False
    splits_scripts_itself = True  # only the server can tell where a routine's body ends

    def connect(self) -> Any:
        connection = self.hooked.connect() if self.hooked else pymysql.connect(**self._arguments())
        cursor = connection.cursor()
        if hasattr(connection, "set_character_set"):  # the driver must encode as we do
            connection.set_character_set("utf8mb4")
        # Drivers fall back to plain text without a word when the server offers no TLS.
        cursor.execute("SHOW SESSION STATUS LIKE 'Ssl_cipher'")
        if not cursor.fetchall()[0][1] and self._tls_mode() != "PREFERRED":
            connection.close()
            raise EtlError(
                f"{self} does not offer TLS, which the config requires.",
                "Enable TLS on the server, or set db_ssl = 0 if the network is trusted.",
            )
        return connection

    def _tls_mode(self) -> str:
        """One of the MySQL client's ``ssl-mode`` words."""
        tls, options = self.address.tls, dict(self.address.options)
        if tls.verify:
            return "VERIFY_IDENTITY"
        mode = options.get("ssl_mode", "VERIFY_IDENTITY" if "ssl_ca" in options else "").upper()
        if mode in ("", "DISABLED", "PREFERRED"):
            return "REQUIRED" if tls.required else "PREFERRED"
        return mode

    def _arguments(self) -> dict[str, Any]:
        address, options, mode = self.address, dict(self.address.options), self._tls_mode()
        context = None
        if mode != "PREFERRED":
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname = mode == "VERIFY_IDENTITY"
            if mode == "REQUIRED":
                context.verify_mode = ssl.CERT_NONE
            elif ca_file := options.get("ssl_ca") or address.tls.ca_file:
                context.load_verify_locations(ca_file)
            else:
                context.load_default_certs()
            if "ssl_cert" in options:
                context.load_cert_chain(options["ssl_cert"], options.get("ssl_key"))
        return {
            "host": address.host,
            "port": address.port or 3306,
            "user": address.user,
            "password": address.password.encode(),  # PyMySQL would take text for Latin-1
            "database": address.database,
            "unix_socket": options.get("unix_socket"),
            "ssl": context,
            "connect_timeout": 20,
            "client_flag": pymysql.constants.CLIENT.MULTI_STATEMENTS,
        }

    def _create_engine(self) -> sa.Engine:
        def connect() -> Any:
            connection = self.connect()
            # Whatever the server's defaults: refuse what does not fit, and read \ as an escape.
            connection.cursor().execute(
                "SET sql_mode = 'STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION', autocommit = 0"
            )
            return connection

        driver = self.hooked.driver if self.hooked else "pymysql"
        return sa.create_engine(f"mysql+{driver}://", creator=connect, pool_pre_ping=True)

    @cached_property
    def _server(self) -> _Server:
        sql = "SELECT @@max_allowed_packet, @@lower_case_table_names, @@character_set_database"
        with self.reading() as connection:
            return _Server(*self.execute(connection, sql).one())

    @property
    def table_options(self) -> str:  # type: ignore[override]
        keeps_collation = self._server.character_set == "utf8mb4"
        return " ENGINE=InnoDB" + ("" if keeps_collation else " CHARACTER SET utf8mb4")

    def explain(self, error: Exception) -> EtlError:
        number, message = _number_and_text(error)
        if number in TOO_WIDE or re.search("Too many columns|definition is too large", message):
            return RowTooWideError(f"A row is too wide for {self.title}.")
        if number not in WITHOUT_VALUES:  # keep the words before the first quoted thing
            message = re.split("['\"`]", message)[0].strip() if number != 1644 else "SIGNAL"
        text = f"{self}: {message.rstrip('.') or 'the connection was lost'} (error {number})."
        if number == 2026 or "CERTIFICATE_VERIFY_FAILED" in message:
            return EtlError(text, "Check db_ssl, db_ssl_verify and ca_cert_file.")
        if number in BAD_LOGIN:
            return EtlError(text, "Check the user, password and database name.")
        if number in CONNECTION_LOST:
            return TransientError(text, "Check that the server is running and can be reached.")
        return TransientError(text) if number in TRANSIENT else EtlError(text)

    def identity(self) -> tuple[Any, ...]:
        with self.reading() as connection:
            sql = "SELECT @@hostname, @@port, @@datadir, DATABASE()"
            return tuple(self.execute(connection, sql).one())

    def _lock(self, connection: sa.Connection) -> None:
        sql = f"SELECT GET_LOCK(CONCAT('{OWN_PREFIX}', LEFT(SHA2(DATABASE(), 256), 32)), 3600)"
        if not self.execute(connection, sql).scalar():
            raise TransientError(f"Another load has been publishing to {self} for an hour.")

    @contextmanager
    def exclusive(self) -> Iterator[sa.Connection]:
        with self.reading() as connection:
            try:
                self._lock(connection)
                yield connection
                connection.commit()
            except BaseException:
                connection.invalidate()  # frees the lock, and any session setting left behind
                raise
            self.execute(connection, "DO RELEASE_ALL_LOCKS()")

    @contextmanager
    def impatient(self, connection: sa.Connection) -> Iterator[None]:
        self.execute(connection, f"SET lock_wait_timeout = {LOCK_WAIT_SECONDS}")
        try:
            yield
        except sa.exc.DBAPIError as error:
            raise self.in_use() if _number_and_text(error.orig)[0] == LOCK_WAIT else error from None
        finally:
            if not connection.invalidated:
                self.execute(connection, "SET lock_wait_timeout = DEFAULT")

    def run_statement(self, cursor: Any, sql: str) -> None:
        with self.explained():
            cursor.execute(sql)
            while cursor.nextset():  # a later statement's error comes with its result
                pass

    def quote(self, name: str) -> str:
        return "`" + name.replace("`", "``") + "`"

    def literal(self, value: int | str) -> str:
        return super().literal(value).replace("\\", "\\\\")

    def exact_text(self, expression: str) -> str:
        return f"CONVERT({expression} USING utf8mb4) COLLATE utf8mb4_bin"

    def column_type(self, column: Column) -> str:
        # Types count 4 bytes a character towards limits of 255 and 65,535 bytes.
        too_long = (column.size or 0) > (255 if column.type == "char" else 16000)
        return "TEXT" if too_long else super().column_type(column)

    def fold(self, name: str) -> str:
        return name.lower() if self._server.folds_names else name

    def may_overflow(self, table: Table) -> bool:
        # InnoDB keeps values of up to 40 bytes in the row, which may fill half a 16 KB page.
        fixed = {"int": 4, "date": 3, "float": 8, "datetime": 5}
        return sum(fixed.get(c.type) or min(c.size or 40, 40) + 1 for c in table.columns) > 8126

    def drop_tables(self, connection: sa.Connection, names: Collection[str]) -> None:
        self.execute(connection, "SET foreign_key_checks = 0")
        try:
            super().drop_tables(connection, names)
        finally:
            if not connection.invalidated:
                self.execute(connection, "SET foreign_key_checks = 1")

    def bindings(self, connection: sa.Connection, names: Collection[str]) -> list[Binding]:
        wanted = set(map(self.fold, names))
        rows = self.execute(connection, _BINDINGS)
        return [Binding(*row) for row in rows if self.fold(row[0]) in wanted]

    def missing_rights(self, connection: sa.Connection, names: Collection[str]) -> list[str]:
        missing = []
        for right, probe in _RIGHT_PROBES.items():
            try:
                self.execute(connection, probe.format(f"{OWN_PREFIX}no_such_table"))
            except sa.exc.DBAPIError as error:
                if error.connection_invalidated:
                    raise
                if _number_and_text(error.orig)[0] in DENIED:
                    missing.append(f"{right} on the database")
        return missing

    def write(self, connection: sa.Connection, table: str, frame: "pl.DataFrame") -> None:
        head = (
            f"INSERT INTO {self.quote(table)} ({self.quote_all(frame.columns)}) VALUES (".encode()
        )
        limit = self._server.max_packet - len(head) - 1024
        cursor = connection.connection.cursor()
        size = int(frame.estimated_size()) + 3 * frame.height * frame.width
        for rows in frame.iter_slices(max(1, frame.height * STATEMENT_BYTES // (size + 1))):
            for values in _value_lists(rows, limit):
                cursor.execute(head + values)


def _value_lists(frame: "pl.DataFrame", limit: int) -> Iterator[bytes]:
    """``1,'a'),(2,'b')``, in pieces that fit in a packet. The CSV writer does the quoting."""
    text = io.BytesIO()
    frame.write_csv(
        text,
        include_header=False,
        quote_char="'",
        quote_style="non_numeric",
        null_value="NULL",
        line_terminator="),(",
    )
    values = text.getvalue()[:-2].replace(b"\\", b"\\\\")
    if len(values) <= limit:
        yield values
    elif frame.height == 1:
        raise EtlError("One row is larger than the server allows.", "Raise max_allowed_packet.")
    else:
        for half in frame.iter_slices((frame.height + 1) // 2):
            yield from _value_lists(half, limit)
