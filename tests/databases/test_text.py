"""JDBC URLs, and placeholders in users' SQL."""

import random
from pathlib import Path

import pytest

from airflow_redcap_etl.core.connections import Tls
from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.core.urls import parse_database_url
from airflow_redcap_etl.databases.placeholders import fill


@pytest.mark.parametrize(
    ("url", "shown", "details"),
    [
        (
            "mysql://h/d?autoReconnect=true&useSSL=false",
            "mysql://h:3306/d",
            {"options": (("ssl_mode", "DISABLED"),)},
        ),
        (
            "mariadb://[::1]:1/d?user=u&password=p%26",
            "mysql://::1:1/d",
            {"user": "u", "password": "p&"},
        ),
        (
            "postgresql://h/d?ssl=true&currentSchema=s",
            "postgresql://h:5432/d",
            {"schema": "s", "options": (("sslmode", "verify-full"),)},
        ),
        (
            "sqlserver://h;databaseName=d;password={a;}}b};encrypt=true",
            "sqlserver://h:1433/d",
            {"password": "a;}b", "tls": Tls(True, True)},
        ),
        (
            "sqlserver://h\\one;database=d;encrypt=true;trustServerCertificate=true;",
            "sqlserver://h\\one/d",
            {"tls": Tls(True)},
        ),
        ("sqlite:a b.db", "sqlite:/base/a b.db", {}),
    ],
)
def test_jdbc_urls(url, shown, details):
    address = parse_database_url(f"jdbc:{url}", Path("/base"))
    assert str(address) == shown
    assert {name: getattr(address, name) for name in details} == details


@pytest.mark.parametrize(
    "url",
    [
        "h2:file:secret",
        "mysql://a,b/d?password=secret",
        "mysql://h:secret/d",
        "mysql://h/d?sslMode=secret",
        "sqlserver://h;trustStore=secret",
    ],
)
def test_a_jdbc_url_that_cannot_be_honoured_is_refused_unquoted(url):
    with pytest.raises(EtlError) as caught:
        parse_database_url(f"jdbc:{url}", Path())
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("dialect", "sigil", "inert"),
    [
        (
            "postgres",
            ":",
            ["x::a", "':a'", "E'\\':a'", '":a"', "$q$ :a $q$", "-- :a\n", "/* :a */"],
        ),
        ("mysql", "@", ["@@a", "'\\'@a'", '"@a"', "`@a`", "# @a\n", "'a''@a'", "N'@a'"]),
        ("tsql", "@", ["@@a", "N'@a\\'", "[@a]", "/* /* @a */ @a */"]),
    ],
)
def test_only_placeholders_are_replaced(dialect, sigil, inert):
    rng, values = random.Random(1), {"a": f"'{sigil}a1'", "a1": "2", "select": "3"}
    pieces = [(text, text) for text in (*inert, "?", "%s", "é", f"{sigil}other", "(", "=", "\r\n")]
    pieces += [(sigil + name, value) for name, value in values.items()]
    for _ in range(100):
        before, after = map(" ".join, zip(*rng.choices(pieces, k=8), strict=True))
        assert fill(before, dialect, sigil, lambda found: values.get(found.name)) == after


def test_a_negative_number_begins_no_comment():
    assert fill("SELECT 1-:a::int", "postgres", ":", lambda _: "-1") == "SELECT 1- -1::int"
