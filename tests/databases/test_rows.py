"""Streaming a query, and writing rows that are checked first."""

import random
from collections import Counter
from datetime import UTC, date, datetime
from decimal import Decimal

import polars as pl
import pytest

from airflow_redcap_etl.core.connections import HookedDatabase
from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.databases import access
from airflow_redcap_etl.databases.coercion import coerce
from airflow_redcap_etl.databases.reflection import describe
from airflow_redcap_etl.databases.rows import InvalidValueError, fetch, stream
from airflow_redcap_etl.databases.schema import DataType, Field, integer
from tests.databases.helpers import copy, import_frames, rows, run, write

DATETIME = DataType("datetime")


@pytest.fixture(params=["mysqlclient", "PyMySQL", "mysql-connector"])
def mysql(request, adapter, monkeypatch):
    db = adapter("mysql")
    if request.param == "PyMySQL":
        monkeypatch.setattr(type(db), "_suits_mysqlclient", lambda _: False)
    elif request.param == "mysqlclient":
        pytest.importorskip("MySQLdb")
    else:  # as Airflow's hook can give it
        driver, at = pytest.importorskip("mysql.connector"), db.address
        login = {
            name: getattr(at, name) for name in ("host", "port", "user", "password", "database")
        }
        hooked = HookedDatabase(at, lambda: driver.connect(**login), "mysqlconnector")
        db = type(db)(at, hooked)
    yield db
    db.close()


def test_a_session_keeps_its_variables_and_temporary_tables(mysql):
    run(mysql, "CREATE TABLE kept (a INT)")
    with mysql.session() as connection:
        for sql in (
            "SET @v = '5%:x'",
            "CREATE TEMPORARY TABLE t SELECT 1 a",
            "INSERT kept SET a=1",
        ):
            mysql.execute(connection, sql)
        frame = fetch(mysql, connection, "# note\nSELECT a, a, @v LIKE '5%' AS `:p` FROM t;")
        assert frame.to_dicts() == [{"a": 1, "a_2": 1, ":p": 1}]
        assert mysql.execute(connection, "SELECT 'é', 1").one() == ("é", 1)
    assert rows(mysql, "SELECT * FROM kept") == []


def test_mysqls_own_types_are_read_exactly(mysql):
    run(
        mysql,
        "CREATE TABLE t (a BIT(1), b BIT(16), c TINYINT(1), d DATE, e TIME, f DECIMAL(65, 30),"
        " g INT(4) ZEROFILL, h CHAR(2) COLLATE utf8mb4_bin, i BINARY(2), j YEAR, k ENUM('x'))",
        "INSERT t VALUES (1, 0x3130, 2, '0000-00-00', '-30:00:00', 1e-30, 7, 'é', 'a', 2020, 'x')",
    )
    tiny = "0." + "0" * 29 + "1"
    assert rows(mysql, "SELECT * FROM t") == [
        (True, 0x3130, 2, "0000-00-00", "-30:00:00", tiny, 7, "é", b"a\0", 2020, "x")
    ]
    sql = "SELECT MAX(a), MAX(b), COALESCE(b), IF(1, b, b), NULL FROM t GROUP BY b"
    assert rows(mysql, sql) == [(True, 0x3130, 0x3130, 0x3130, None)]
    for sql in (
        "SELECT b FROM t UNION SELECT b FROM t",
        "SELECT * FROM (SELECT b FROM t LIMIT 1) s",
    ):
        assert rows(mysql, sql) == [(0x3130,)]


def test_postgresqls_own_types_are_read_exactly(adapter):
    sql = """SELECT 'a'::char(5), 'NaN'::numeric, '-infinity'::date, '{1,2}'::int[], B'101'::bit(3),
        '-Infinity'::float8, '100%:x', ''; -- the end;"""
    assert rows(adapter("postgresql"), sql) == [
        ("a", "NaN", "-infinity", "{1,2}", 5, float("-inf"), "100%:x", "")
    ]


@pytest.mark.parametrize("first", [None, "", "\ufeffa", "x^", "\\.", "\n"])
def test_a_single_column_may_begin_with_anything(db, first):
    run(db, f"CREATE TABLE t (n INT, a {db.access.native_type(DataType('text'))})")
    write(db, "t", n=[1, 2], a=[first, None])
    assert rows(db, "SELECT a FROM t ORDER BY n") == [(first,), (None,)]


def test_rows_come_in_frames_and_may_be_left_unread(db, monkeypatch):
    monkeypatch.setattr(access, "FRAME_CELLS", 500)
    monkeypatch.setattr("airflow_redcap_etl.databases.postgres.copy_text.FRAME_BYTES", 4000)
    run(db, "CREATE TABLE t (n INT)")
    write(db, "t", n=range(3000))
    with db.session() as connection:
        with stream(db, connection, "SELECT n FROM t") as result:
            heights = [frame.height for frame in result]
        assert sum(heights) == 3000 > 2 * max(heights)
        with stream(db, connection, "SELECT n FROM t") as result:
            next(iter(result))
        assert fetch(db, connection, "SELECT n FROM t WHERE n < 0").columns == ["n"]


def test_an_error_in_mid_stream_names_the_source(mysql, adapter):
    target = adapter("postgresql")
    run(target, "CREATE TABLE v (n INT)")
    run(mysql, "CREATE TABLE s (n INT PRIMARY KEY)")
    write(mysql, "s", n=range(9999))
    run(mysql, "CREATE VIEW v AS SELECT (SELECT 1 FROM s t WHERE t.n < 2 AND t.n + 9000 < s.n) n"
        " FROM s")  # fmt: skip
    with pytest.raises(EtlError, match=r"^mysql://.*more than 1 row"):
        copy(mysql, target, "v")
    assert rows(target, "SELECT * FROM v") == []


@pytest.mark.parametrize("pause", [0, 0.1])  # the end comes with the last rows, or is waited for
@pytest.mark.parametrize("height", [3, 5000])
def test_postgresql_gives_all_its_rows_or_an_error(adapter, pause, height):
    db = adapter("postgresql")
    sql = f"""SELECT n, 1 / (n - {{}}) FROM generate_series(1, {height}) n
        WHERE CASE WHEN n = {height} THEN pg_sleep({pause})::text = '' ELSE true END"""
    with db.session() as connection:
        for _ in range(2):  # the connection is left ready for more
            assert fetch(db, connection, sql.format(0))["n"].to_list() == [*range(1, height + 1)]
    with pytest.raises(EtlError, match="DivisionByZero"), db.session() as connection:
        fetch(db, connection, sql.format(height))


def test_an_error_is_explained_by_its_own_database(adapter):
    source, target = adapter("sqlite"), adapter("postgresql")
    with pytest.raises(EtlError) as caught, target.transaction() as writer, source.session():
        target.execute(writer, "SELECT 'secret'::int")
    assert str(caught.value).startswith("postgresql://")
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("type_", "fine", "wrong", "reason"),
    [
        ("VARCHAR(3)", "abc", "secret", "longer than 3"),
        ("BIGINT", "1", "9223372036854775809", "outside"),
        ("INT", "1.0", "secret", "not a whole number"),
        ("DECIMAL(4, 2)", "99.994", "99.995", "over 2 digits"),
        ("DATE", "2020-02-29", "0000-00-00", "not a date"),
        ("INT NOT NULL", "1", None, "NULL"),
    ],
)
def test_an_invalid_value_is_named_by_column_and_row(db, type_, fine, wrong, reason):
    run(db, f"CREATE TABLE t (a {type_})")
    frames = [pl.DataFrame({"A": [fine] * 2}), pl.DataFrame({"A": [fine, wrong]})]
    with (
        pytest.raises(InvalidValueError, match=f"Row 4 .* 'a' .*{reason}") as caught,
        db.transaction() as c,
    ):
        import_frames(db, c, describe(db, c, "t"), ["A"], frames)
    assert str(wrong) not in str(caught.value)
    assert rows(db, "SELECT * FROM t") == []


@pytest.mark.parametrize(
    ("type_", "given", "expected"),
    [
        (DataType("boolean"), [0, 2], [False, True]),
        (DataType("boolean"), ["TRUE", " 0", "maybe"], [True, False]),
        (integer(8), [127.0, 1.5, 128.0, float("nan"), float("inf")], [127]),
        (integer(8), [" +5 ", "-128.00", "", "1e2", "."], [5, -128]),
        (integer(64, signed=False), [1, -1], [1]),
        (DataType("float", 32), ["1e38", "1e39", "NaN", "x"], [1e38]),
        (DataType("float", holds_infinity=True), ["-Infinity", "1e999"], [float("-inf")]),
        (DataType("decimal", 3, 3), [0.5, 1e-9, 1.0], ["0.5", "0.000000001"]),
        (DataType("decimal", 5, 2), [Decimal("1.50"), Decimal("1000.00")], ["1.50"]),
        (DataType("decimal", exact_digits=15), ["1.5", "0.1234567890123456"], ["1.5"]),
        (DataType("text", 2, unit="UTF-16 units"), ["😀", "😀a"], ["😀"]),
        (DataType("text", 2, unit="bytes"), ["é", "éa"], ["é"]),
        (DataType("text", encoding="cp1252"), ["€\x81", "ł"], ["€\x81"]),
        (DataType("text", is_bmp_only=True, holds_nul=False), ["ł", "😀", "\0"], ["ł"]),
        (DataType("text"), [b"\xc3\xa9", b"\xff"], ["é"]),
        (DataType("binary", 1), ["a", "é"], [b"a"]),
        (DataType("date"), [date(2020, 1, 2)], ["2020-01-02"]),
        (DataType("date"), ["2020-01-02T03:04", "2021-02-29"], ["2020-01-02"]),
        (DataType("date"), ["2020-00-00", "1/2/2020"], []),
        (DataType("date", holds_infinity=True), ["infinity", "0000-01-01"], ["infinity"]),
        (DataType("datetime", low="1753-01-01"), ["1752-12-31", "2020-01-01 24:00"], []),
        (DATETIME, ["2020-01-01 00:30:00.25+05:30"], ["2019-12-31 19:00:00.25"]),
        (DATETIME, ["2020-01-01T00:30Z", "2020-01-01"], ["2020-01-01 00:30:00", "2020-01-01"]),
        (DataType("instant"), [datetime(2020, 1, 1, tzinfo=UTC)], ["2020-01-01 00:00:00+00:00"]),
        (DataType("time"), ["23:59:59.999999", "24:00:00", "-01:00:00"], ["23:59:59.999999"]),
        (DataType("time", low=-838, high=838), ["-838:00:00", "839:00:00"], ["-838:00:00"]),
    ],
)  # fmt: skip
def test_values_are_converted_or_set_apart(type_, given, expected):
    """Those that fit come first."""
    frame, invalid_values = coerce(pl.DataFrame({"x": [None, *given]}), [Field("a", type_)])
    assert frame["a"].to_list() == [None, *expected]
    assert invalid_values["row"].to_list() == list(range(len(expected) + 1, len(given) + 1))


def test_columns_that_do_not_pair_up_are_refused(adapter):
    run(db := adapter("sqlite"), "CREATE TABLE t (name TEXT, age INT)")
    with pytest.raises(EtlError, match=r"no column 'nane'. Did you mean 'name'"):
        write(db, "t", nane=["a"])
    with pytest.raises(EtlError, match="have 1 column, but 't' has 2"), db.transaction() as c:
        import_frames(db, c, describe(db, c, "t"), ["a"], [])


def test_null_is_not_the_default_and_spaces_stay(db):
    run(db, "CREATE TABLE t (n INT, a VARCHAR(9) DEFAULT 'x')")
    write(db, "t", n=[1, 2, 3], a=[None, "a ", "b"])
    write(db, "t", n=[4])
    assert rows(db, "SELECT a FROM t ORDER BY n") == [(None,), ("a ",), ("b",), ("x",)]


@pytest.mark.parametrize("rare", ["\x01", "\x1d", "\x1e\x1f"])
def test_text_made_of_what_bulk_formats_escape_arrives_unchanged(db, rare):
    chance = random.Random(7)
    parts = ["\\", "\t", "\n", "\r", "N", ".", "\\N", "\\.", '"', "'", ",", "x", "é", rare]
    texts = [None, *("".join(chance.choices(parts, k=n % 5)) for n in range(600))]
    run(db, "CREATE TABLE t (n INT, a VARCHAR(20))", "CREATE TABLE alone (a VARCHAR(20))")
    write(db, "t", n=range(len(texts)), a=texts)
    write(db, "alone", a=texts)
    assert rows(db, "SELECT * FROM t ORDER BY n") == list(enumerate(texts))
    assert Counter(rows(db, "SELECT * FROM alone")) == Counter(zip(texts))


def test_a_date_fits_exactly_if_the_calendar_has_it():
    def exists(*day):
        try:
            return bool(date(*day))
        except ValueError:
            return False

    days = [(year, 2, day) for year in range(10_000) for day in (28, 29)]
    days += [(year, m, d) for year in (0, 1, 2023, 2024) for m in range(14) for d in range(33)]
    texts = ["{:04}-{:02}-{:02}".format(*day) for day in days]
    fitted = coerce(pl.DataFrame({"a": texts}), [Field("a", DataType("date"))]).frame
    assert fitted["a"].to_list() == [t for t, day in zip(texts, days, strict=True) if exists(*day)]


def test_an_offset_cannot_move_a_time_out_of_the_calendar():
    given = ["0001-01-01 00:00+01", "9999-12-31 23:30-01", "0001-01-01 01:00+01"]
    fitted = coerce(pl.DataFrame({"a": given}), [Field("a", DATETIME)]).frame
    assert fitted["a"].to_list() == ["0001-01-01 00:00:00"]
