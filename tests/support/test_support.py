"""Other tests lean on these helpers, so they must be able to fail."""

import psycopg
import pymysql
import pytest

from tests.support.compare import assert_same_tables


def family(database, parents, children):
    database.execute(
        "CREATE TABLE root (root_id INT, redcap_data_source INT, record_id TEXT)",
        'CREATE TABLE "Visit" (visit_id INT, root_id INT, redcap_data_source INT, note TEXT)',
        f"INSERT INTO root VALUES {parents}",
        f'INSERT INTO "Visit" VALUES {children}',
    )
    return database


def test_comparing_ignores_key_numbers_but_not_links(database, new_database):
    first = family(database, "(1, 1, 'a'), (2, 1, 'b')", "(1, 1, 1, '5%')")
    renumbered = family(new_database(database.kind), "(7, 1, 'b'), (8, 1, 'a')", "(3, 8, 1, '5%')")
    assert first.tables() == ["Visit", "root"]
    assert_same_tables(first, renumbered)
    renumbered.execute('UPDATE "Visit" SET root_id = 7')
    with pytest.raises(AssertionError, match="Visit: unexpected"):
        assert_same_tables(first, renumbered)


def test_postgres_offers_verified_tls_and_wants_the_password(postgres_server):
    at = postgres_server
    login = {"host": "localhost", "port": at.port, "user": at.user, "sslrootcert": at.ca_file}
    with psycopg.connect(**login, password=at.password, sslmode="verify-full") as connection:
        assert connection.pgconn.ssl_in_use
    with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
        psycopg.connect(**login, password="wrong")


def test_mariadb_offers_verified_tls_and_wants_the_password(mariadb_server):
    at = mariadb_server
    login = {"host": "localhost", "port": at.port, "user": at.user, "ssl": {"ca": at.ca_file}}
    with pymysql.connect(**login, password=at.password) as connection:
        cursor = connection.cursor()
        cursor.execute("SHOW STATUS LIKE 'Ssl_version'")
        assert cursor.fetchone()[1].startswith("TLS")
    with pytest.raises(pymysql.OperationalError, match="Access denied"):
        pymysql.connect(**login, password="")


def test_a_database_is_dropped_despite_an_open_transaction(mariadb_server):
    with mariadb_server.database() as database:
        database.execute("CREATE TABLE visit (id INT)")
        left_open = database.engine.raw_connection()
        left_open.cursor().execute("LOCK TABLES visit WRITE")
    left_open.invalidate()
    assert (database.name,) not in mariadb_server.admin.rows("SHOW DATABASES")
