"""Throwaway PostgreSQL and MariaDB servers on loopback, with passwords and optional TLS."""

import hashlib
import hmac
import os
import pwd
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from base64 import b64encode
from contextlib import contextmanager, nullcontext
from pathlib import Path

import sqlalchemy as sa

from tests.support.certificates import make_certificates
from tests.support.databases import Server

# Stops the server once standard input closes, which it does however its owner ends.
KEEPER = 'signal=$1 folder=$2; shift 2; "$@" & read -r _; kill -$signal $!; wait; rm -rf "$folder"'
START_SECONDS = 60


class NotInstalled(Exception):
    pass


@contextmanager
def postgres_server(*, port=None, password=None, durable=False):
    initdb, postgres = _programs("PostgreSQL", "initdb", "postgres")
    server, home = _prepare("postgresql", "postgres", port, password)
    (home / "password").write_text(server.password if durable else _cheap_verifier(server.password))
    options = {
        "listen_addresses": server.host,
        "port": server.port,
        "unix_socket_directories": "",
        "max_connections": 200,
        "timezone": "UTC",
        "ssl": "on",
        "ssl_cert_file": home / "server.pem",
        "ssl_key_file": home / "server.key",
    }
    if not durable:
        options |= {"fsync": "off", "full_page_writes": "off", "synchronous_commit": "off"}
    install = [initdb, "-D", "data", "-U", server.user, "--pwfile=password", "--no-sync"]
    install += ["--auth=scram-sha-256", "--encoding=UTF8", "--no-locale"]
    start = [postgres, "-D", "data", *(f"--{name}={value}" for name, value in options.items())]
    with _running(server, home, install, start, stop_signal="INT"):
        yield server


def _cheap_verifier(password):
    """Hash a password for SCRAM in one round. The usual 4,096 are half of a client's login."""
    salt = secrets.token_bytes(16)
    salted = hashlib.pbkdf2_hmac("sha256", password.encode(), salt, 1)
    stored_key = hashlib.sha256(hmac.digest(salted, b"Client Key", "sha256")).digest()
    parts = salt, stored_key, hmac.digest(salted, b"Server Key", "sha256")
    return "SCRAM-SHA-256$1:{}${}:{}".format(*(b64encode(part).decode() for part in parts))


@contextmanager
def mariadb_server(*, port=None, password=None, durable=False):
    install_db, mariadbd = _programs("MariaDB", "mariadb-install-db", "mariadbd")
    server, home = _prepare("mysql", "root", port, password)
    (home / "accounts.sql").write_text(
        "DELETE FROM mysql.global_priv WHERE User <> 'mariadb.sys';\n"
        "FLUSH PRIVILEGES;\n"
        f"CREATE USER {server.user} IDENTIFIED BY '{server.password}';\n"
        f"GRANT ALL ON *.* TO {server.user} WITH GRANT OPTION;\n"
    )
    common = ["--no-defaults", f"--datadir={home / 'data'}", "--skip-name-resolve"]
    common.append(f"--tmpdir={home}")  # in a shared one, a new server removes the others' files
    if not durable:
        common += ["--innodb-flush-log-at-trx-commit=0", "--innodb-doublewrite=0"]
        common += ["--innodb-log-file-size=16M", "--debug-no-sync", "--innodb-flush-method=nosync"]
    options = {
        "bind-address": server.host,
        "port": server.port,
        "socket": home / "socket",
        "init-file": home / "accounts.sql",
        "character-set-server": "utf8mb4",
        "default-time-zone": "+00:00",
        "ssl-ca": server.ca_file,
        "ssl-cert": home / "server.pem",
        "ssl-key": home / "server.key",
    }
    install = [install_db, *common, "--skip-test-db"]
    start = [mariadbd, *common, *(f"--{name}={value}" for name, value in options.items())]
    with _running(server, home, install, start, stop_signal="TERM"):
        yield server


@contextmanager
def named_sqlserver():
    """Not ours to start. The login must be allowed to create and drop databases."""
    if not (text := os.environ.get("TEST_MSSQL_URL")):
        raise NotInstalled("no SQL Server is named in TEST_MSSQL_URL")
    yield _named("sqlserver", text, 1433)


def mysql_server():
    """The MySQL or MariaDB that TEST_MYSQL_URL names, with all rights; else a MariaDB of ours."""
    text = os.environ.get("TEST_MYSQL_URL")
    return nullcontext(_named("mysql", text, 3306)) if text else mariadb_server()


def _named(kind, text, usual_port):
    url = sa.make_url(text)
    login = {"user": url.username, "password": url.password, "ca_file": ""}
    return Server(kind=kind, host=url.host, port=url.port or usual_port, **login)


def _programs(product, *names):
    """Distributions keep servers' programs off an ordinary user's PATH."""
    versions = [*Path("/usr/lib/postgresql").glob("*/bin"), *Path("/usr").glob("pgsql-*/bin")]
    folders = [*os.get_exec_path(), *sorted(versions, reverse=True), "/usr/sbin", "/usr/libexec"]
    found = [shutil.which(name, path=os.pathsep.join(map(str, folders))) for name in names]
    if not all(found):
        raise NotInstalled(f"{product} is not installed: {' and '.join(names)} are needed")
    return found


def _prepare(kind, user, port, password):
    home = Path(tempfile.mkdtemp(prefix=f"redcap-etl-{kind}-"))
    server = Server(
        kind=kind,
        port=port or _free_port(),
        user=user,
        password=password or f"pw{secrets.token_hex(8)}",
        ca_file=str(make_certificates(home).ca_file),
    )
    return server, home


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def _running(server, home, install, start, *, stop_signal):
    log = home / "server.log"
    with log.open("w") as output:
        how = {"cwd": home, "stdout": output, "stderr": output, **_unprivileged(home)}
        if subprocess.run(install, stdin=subprocess.DEVNULL, **how).returncode:
            problem = log.read_text()
            shutil.rmtree(home)
            raise RuntimeError(f"{install[0]} failed:\n{problem}")
        command = ["sh", "-c", KEEPER, "sh", stop_signal, home, *start]
        with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True, **how):
            _wait_for(server, log)
            yield


def _unprivileged(home):
    """Neither server runs as root."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    for path in home, *home.iterdir():
        os.chown(path, nobody.pw_uid, nobody.pw_gid)
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def _wait_for(server, log):
    deadline = time.monotonic() + START_SECONDS
    while True:
        try:
            server.admin.rows("SELECT 1")
        except sa.exc.OperationalError:
            if time.monotonic() > deadline:
                raise RuntimeError(f"{server.kind} did not start:\n{log.read_text()}") from None
            time.sleep(0.05)
        else:
            return
