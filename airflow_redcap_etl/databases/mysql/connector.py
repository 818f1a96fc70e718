"""Connections to MySQL, their TLS and locks, and what the server's errors mean."""

import re
import ssl
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from weakref import WeakKeyDictionary

import pymysql
import sqlalchemy as sa

from airflow_redcap_etl.core.background import interruptibly
from airflow_redcap_etl.core.errors import EtlError, TransientError
from airflow_redcap_etl.databases import connector
from airflow_redcap_etl.databases.adapter import RowTooWideError
from airflow_redcap_etl.databases.connector import Connector, cut_at_first_literal
from airflow_redcap_etl.databases.mysql import compound
from airflow_redcap_etl.databases.staging import OWN_PREFIX, short_hash

IDLE_SECONDS = 28800  # the usual wait_timeout; a server may have one shorter than a slow source
LOCK_WAIT_SECONDS = 1  # new readers queue behind a statement that waits
NOWHERE = "information_schema"  # which every user may enter, and none may write to
# Error numbers, from the servers' error references.
TOO_WIDE = {1117, 1118, 4135}
LOCK_WAIT = 1205
NO_DATABASE = 1049
DENIED = {1044, 1142, 1143}
BAD_LOGIN = {1044, 1045, 1049, 1130, 1698}
TRANSIENT = {0, 1040, 1053, 1158, 1159, 1160, 1161, LOCK_WAIT, 1213, 1317, 1927, 4031}
CONNECTION_LOST = {2002, 2003, 2005, 2006, 2013, 2055}
SYNTAX_ERROR = 1064
BAD_HANDSHAKE = 1043  # how MySQL without TLS answers a client that asks for it
# Their messages quote only names. Any other may quote a value.
WITHOUT_VALUES = {1005, 1007, 1046, 1048, 1050, 1051, 1052, 1054, 1060, 1061, 1091, 1114}
WITHOUT_VALUES |= {1136, 1146, 1227, 1264, 1265, 1305, 1347, 1356, 1359, 1364, 1406, 1451, 1452}
WITHOUT_VALUES |= DENIED | BAD_LOGIN | TRANSIENT | CONNECTION_LOST | {1074, 1153, 1170, 2026}
# A user's SIGNAL says what it likes, under one of its usual numbers or one that servers lack.
SIGNALS = {1642, 1643, 1644}
SERVERS_NUMBERS = range(1004, 7000)

_session_ids: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


def number_and_text(error: BaseException | None) -> tuple[int, str]:
    number, text, *_ = (*(error.args if error else ()), 0, "")
    return (number, str(text)) if isinstance(number, int) else (0, "the connection was lost")


def as_text(row: Iterable[Any]) -> list[Any]:
    """Decode a row of a SHOW statement, some of whose cells may come as bytes."""
    return [cell.decode() if isinstance(cell, bytes) else cell for cell in row]


def _without_values(number: int, message: str) -> str:
    if number in WITHOUT_VALUES:
        return message
    if number in SIGNALS or number not in SERVERS_NUMBERS:
        return "SIGNAL"
    if number == SYNTAX_ERROR and (near := re.search(r"(?s) near '(.*)' at line (\d+)$", message)):
        sql = cut_at_first_literal(near[1], "'\"#")
        return f"A syntax error near '{sql}', at line {near[2]}"
    return re.split("['\"`]", message)[0].strip()  # the words before the first quoted thing


def _lock_key(name: str = "") -> str:
    """Return SQL for a lock's name. All databases of a server share the same names."""
    return f"CONCAT('{OWN_PREFIX}{name and short_hash(name)}', LEFT(SHA2(DATABASE(), 256), 32))"


class MySqlConnector(Connector):
    script_session_class = f"{__package__}.script_session:MySqlScriptSession"

    def connect(self) -> Any:
        return self._checked(
            self.hooked.connect() if self.hooked else pymysql.connect(**self._arguments())
        )

    def _checked(self, connection: Any) -> Any:
        cursor = connection.cursor()
        # Cancelling needs this id, which mysqlclient will not give while a statement is running.
        _session_ids[connection] = getattr(connection, "connection_id", 0) or connection.thread_id()
        if self.hooked and hasattr(connection, "set_character_set"):  # it must encode as we do
            connection.set_character_set("utf8mb4")
        # Drivers fall back to plain text without a word when the server offers no TLS.
        cursor.execute("SHOW SESSION STATUS LIKE 'Ssl_cipher'")
        if not cursor.fetchall()[0][1] and self._tls_mode() != "PREFERRED":
            connection.close()
            raise self._lacks_tls()
        if self.address.creates_schema:
            self._enter_database(cursor)
        # A server may end a session that idles for a second, or that updates a row which a
        # heartbeat has renewed since its snapshot.
        cursor.execute(
            f"SET wait_timeout = {IDLE_SECONDS} /*M!110602 , innodb_snapshot_isolation = OFF */"
        )
        if variables := dict(self.address.options).get("session_variables"):
            cursor.execute(f"SET {variables}")
        return connection

    def _lacks_tls(self) -> EtlError:
        return EtlError(
            f"{self} does not offer TLS, which the config requires.",
            "Enable TLS on the server, or set db_ssl = 0 if the network is trusted.",
        )

    @property
    def _quoted_database(self) -> str:
        return "`" + self.address.database.replace("`", "``") + "`"

    def _enter_database(self, cursor: Any) -> None:
        """Select the database. Until ``create`` is called, a missing one reads as empty."""
        try:
            cursor.execute(f"USE {self._quoted_database}")
        except Exception as error:
            if number_and_text(error)[0] != NO_DATABASE:
                raise
            cursor.execute(f"USE {NOWHERE}")

    def awaits_creation(self, connection: sa.Connection) -> bool:
        return (
            self.address.creates_schema
            and self.execute(connection, "SELECT DATABASE()").scalar() == NOWHERE
        )

    def create(self) -> None:
        if not self.address.creates_schema:
            return
        with self.reading() as connection:
            is_missing = self.awaits_creation(connection)
        if is_missing:
            name = self._quoted_database
            self._create_schema(f"CREATE DATABASE IF NOT EXISTS {name} CHARACTER SET utf8mb4")
            self.engine.dispose()  # its connections are not in the new database

    def _tls_mode(self) -> str:
        """Return one of the MySQL client's ``ssl-mode`` words."""
        tls, options = self.address.tls, dict(self.address.options)
        if tls.verify:
            return "VERIFY_IDENTITY"
        mode = options.get("ssl_mode", "VERIFY_IDENTITY" if "ssl_ca" in options else "").upper()
        if mode in ("", "DISABLED", "PREFERRED"):
            return "REQUIRED" if tls.required else "PREFERRED"
        if mode not in ("REQUIRED", "VERIFY_CA", "VERIFY_IDENTITY"):
            fix = "Use PREFERRED, REQUIRED, VERIFY_CA or VERIFY_IDENTITY."
            raise EtlError(f"The ssl_mode of {self} is unknown.", fix)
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
            "database": NOWHERE if address.creates_schema else address.database,
            "unix_socket": options.get("unix_socket"),
            "ssl": context,
            "charset": "utf8mb4",
            "connect_timeout": 20,
            "client_flag": pymysql.constants.CLIENT.MULTI_STATEMENTS,
        }

    def _create_engine(self) -> sa.Engine:
        def connect() -> Any:
            connection = self.connect()
            # Whatever the server's defaults: refuse what does not fit, and read \ as an escape.
            connection.cursor().execute(
                "SET sql_mode = 'STRICT_ALL_TABLES,NO_ENGINE_SUBSTITUTION,NO_AUTO_VALUE_ON_ZERO',"
                f" autocommit = 0, default_storage_engine = InnoDB, wait_timeout = {IDLE_SECONDS}"
            )
            return connection

        driver = self.hooked.driver if self.hooked else "pymysql"
        return sa.create_engine(f"mysql+{driver}://", creator=connect, **connector.POOL)

    def _create_session_engine(self) -> sa.Engine:
        is_fast = self._suits_mysqlclient()

        def connect() -> Any:
            connection = self._checked(self._connect_in_c()) if is_fast else self.connect()
            # The server gives up on a reader that pauses for a minute, as for a slow destination.
            connection.cursor().execute("SET autocommit = 0, net_write_timeout = 3600")
            return connection

        url = "mysql+mysqldb://" if is_fast else self.engine.url
        return sa.create_engine(url, creator=connect, poolclass=sa.NullPool)

    def _with_listeners(self, engine: sa.Engine) -> sa.Engine:
        def execute(cursor: Any, *statement_and_context: Any) -> bool:
            interruptibly(partial(cursor.execute, *statement_and_context[:-1]))
            return True

        if engine.dialect.driver != "pymysql":  # the others wait in C
            sa.event.listen(engine, "do_execute", execute)
            sa.event.listen(engine, "do_execute_no_params", execute)
        return super()._with_listeners(engine)

    def _ask_to_cancel(self, driver: Any) -> None:
        with suppress(Exception), closing(self.connect()) as other:  # it may have ended meanwhile
            other.cursor().execute(f"KILL QUERY {int(_session_ids[driver])}")

    def _socket_number(self, driver: Any) -> int:
        return int(getattr(driver, "_sock", driver).fileno())

    def _is_mid_statement(self, driver: Any) -> bool:
        # PyMySQL closes its socket on any exception, which a server that is waiting never notices.
        return isinstance(driver, pymysql.Connection) and not driver.open

    def _suits_mysqlclient(self) -> bool:
        """Say whether to read through mysqlclient, which is five times as fast.

        Its C libraries disagree on what some TLS modes mean, so it is not used with those.
        """
        mode, options = self._tls_mode(), dict(self.address.options)
        has_ca = bool(options.get("ssl_ca") or self.address.tls.ca_file)
        can_verify = mode == "VERIFY_IDENTITY" and has_ca and self.address.host != "localhost"
        is_same = mode in ("PREFERRED", "REQUIRED") or can_verify
        return is_same and not self.hooked and find_spec("MySQLdb") is not None

    def _connect_in_c(self) -> Any:
        given, options, mode = self._arguments(), dict(self.address.options), self._tls_mode()
        files = {"cert": options.get("ssl_cert"), "key": options.get("ssl_key")}
        if mode == "VERIFY_IDENTITY":
            files["ca"] = str(options.get("ssl_ca") or self.address.tls.ca_file)
        given |= {
            "password": self.address.password,
            "ssl": given["ssl"] and ({k: v for k, v in files.items() if v} or None),
            "ssl_mode": mode,
            "local_infile": False,
        }
        if given["host"] == "localhost" and not given["unix_socket"]:
            given["host"] = "127.0.0.1"  # or the C library would ignore the port for a socket
        return import_module("MySQLdb").connect(**{k: v for k, v in given.items() if v is not None})

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        with super().translating_errors():
            try:
                yield
            except Exception as error:
                if type(error).__module__.startswith("MySQLdb"):
                    raise self.translate_error(error) from None
                raise

    def translate_error(self, error: Exception) -> EtlError:
        number, message = number_and_text(error)
        if number in TOO_WIDE or re.search("Too many columns|definition is too large", message):
            return RowTooWideError("A row is too wide for MySQL.")
        if number == BAD_HANDSHAKE and self._tls_mode() != "PREFERRED":
            return self._lacks_tls()
        message = _without_values(number, message)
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
        if not self.execute(connection, f"SELECT GET_LOCK({_lock_key()}, 3600)").scalar():
            raise TransientError(f"Another load has been publishing to {self} for an hour.")

    def _try_lock(self, connection: sa.Connection, name: str) -> bool:
        return bool(self.execute(connection, f"SELECT GET_LOCK({_lock_key(name)}, 0)").scalar())

    def _unlock(self, connection: sa.Connection, name: str) -> None:
        self.execute(connection, f"DO RELEASE_LOCK({_lock_key(name)})")

    @contextmanager
    def stall_limit(self, connection: sa.Connection) -> Iterator[None]:
        self.execute(connection, f"SET wait_timeout = {connector.STALL_SECONDS}")
        try:
            yield
        finally:
            with suppress(sa.exc.SQLAlchemyError):  # a lost connection needs no reset
                self.execute(connection, f"SET wait_timeout = {IDLE_SECONDS}")

    @contextmanager
    def exclusive(self) -> Iterator[sa.Connection]:
        with self.reading() as connection:
            try:
                with self.stall_limit(connection):
                    self._lock(connection)
                    yield connection
                    connection.commit()
            except BaseException:
                connection.invalidate()  # frees the lock, and any session setting left behind
                raise
            if not connection.invalidated:  # a connection that was lost has freed it
                self.execute(connection, f"DO RELEASE_LOCK({_lock_key()})")

    @contextmanager
    def lock_timeout(self, connection: sa.Connection) -> Iterator[None]:
        with self._limiting_waits(
            connection,
            limit=f"SET lock_wait_timeout = {LOCK_WAIT_SECONDS}",
            reset="SET lock_wait_timeout = DEFAULT",
            is_timeout=lambda error: number_and_text(error)[0] == LOCK_WAIT,
        ):
            yield

    def ends_statement(self, sql: str, words: list[str]) -> bool:
        return compound.is_complete(words)

    def run_statement(self, cursor: Any, sql: str) -> None:
        def run() -> None:
            cursor.execute(sql)
            while cursor.nextset():  # a later result of a procedure may be an error
                pass

        with self.translating_errors():
            interruptibly(run)
