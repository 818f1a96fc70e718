"""SQLite's joined columns give just what its driver gives, whatever a cell holds."""

import sqlite3
from contextlib import closing

import polars as pl
import pytest

from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.databases.access import FRAME_BYTES
from airflow_redcap_etl.databases.rows import fetch
from airflow_redcap_etl.databases.schema import TableName, TableSchema
from airflow_redcap_etl.databases.snapshots import hold_tables
from airflow_redcap_etl.databases.sqlite import table_reading

COLUMNS = 'n INT, "a ""b" VARCHAR(9), note TEXT, day DATE, x REAL, data BLOB, anything'
TEXTS = ["", None, "null", "7", '"\\u0041",\n\t', "a\0b", "\x1f\x7f\u2028\ufeff😀é", "[1]"]
NUMBERS = [None, 0, -(2**63), 2**63 - 1]


@pytest.fixture
def db(adapter):
    return adapter("sqlite")


def create(db, rows, definition=f"TABLE t ({COLUMNS})", first=""):
    with closing(sqlite3.connect(db.file)) as connection, connection:
        connection.executescript(f"{first}; CREATE {definition}")
        for row in rows:
            connection.execute(f"INSERT INTO t VALUES ({','.join('?' * len(row))})", row)


def read(db, names=None):
    with hold_tables(db, [TableSchema(TableName("t"))]) as held:
        (table,) = held.tables.values()
        return list(table.read(names or table.schema.names))


def rows_of(frames):
    return [row for frame in frames for row in frame.rows()]


@pytest.mark.parametrize("encoding", ["UTF-8", "UTF-16le"])
def test_every_value_is_exact_and_stays_in_its_row(db, encoding):
    rows = [
        (NUMBERS[n % 4], TEXTS[n % 8], TEXTS[n % 7], f"2020-01-{n % 28:02}", n / 3, b"\0", n)
        for n in range(2000)
    ]
    create(db, rows, first=f"PRAGMA encoding = '{encoding}'")
    create(db, [], "INDEX i ON t (n DESC, day)", first="DELETE FROM t WHERE anything % 5 = 0")
    kept = [row for row in rows if row[-1] % 5]

    assert rows_of(read(db)) == kept
    assert rows_of(read(db, ["day", "n"])) == [(row[3], row[0]) for row in kept]
    assert rows_of(read(db, ["x"])) == [(row[4],) for row in kept]


def test_columns_of_their_own_types_are_joined(db, monkeypatch):
    create(db, [(1, "a", "b", "2020-01-01", 0.5, b"", None)])
    queries, usual = [], table_reading.read_values
    monkeypatch.setattr(table_reading, "read_values", lambda *a: queries.append(a) or usual(*a))
    assert (read(db)[0].height, queries) == (1, [])


@pytest.mark.parametrize("misreads_blobs", {True, table_reading.MISREADS_BLOBS})
@pytest.mark.parametrize("stray", [0.1 + 0.2, 1e300, float("inf"), "x", 5, b"\0", b"\x131"])
def test_a_cell_of_another_type_comes_as_the_driver_gives_it(
    db, monkeypatch, stray, misreads_blobs
):
    monkeypatch.setattr(table_reading, "MISREADS_BLOBS", misreads_blobs)
    create(db, [(1, "a", "2020-01-01"), (stray,) * 3], "TABLE t (n INT, a TEXT, day DATE)")
    for name in ("n", "a", "day"):
        with db.reading() as connection:
            expected = fetch(db, connection, f"SELECT {name} FROM t")
        assert pl.concat(read(db, [name])).equals(expected)


def test_text_that_is_not_unicode_is_refused(db):
    create(db, [], "TABLE t (a TEXT); INSERT INTO t VALUES (CAST(x'ff' AS TEXT))")
    with pytest.raises(EtlError, match="Could not decode"):
        read(db)


@pytest.mark.parametrize(
    "definition",
    [
        "TABLE t (a INT PRIMARY KEY, b INT) WITHOUT ROWID; INSERT INTO t VALUES (1, 9), (2, 9)",
        "TABLE t (a INT, _ROWID_ INT); INSERT INTO t VALUES (1, 9), (2, 9)",
        "VIEW t AS SELECT 1 AS a, 9 AS b UNION SELECT 2, 9",
    ],
)
def test_a_table_without_row_ids_is_read_as_usual(db, definition):
    create(db, [], definition)
    assert rows_of(read(db)) == [(1, 9), (2, 9)]


def test_the_widest_table(db):
    row = tuple(map(str, range(2000)))
    create(db, [row], f"TABLE t ({', '.join(f'c{n} TEXT' for n in row)})")
    assert rows_of(read(db)) == [row]


@pytest.mark.parametrize(("type_", "unit"), [("TEXT", "a"), ("BLOB", b"a"), ("", "a")])
def test_long_values_after_short_ones_do_not_swell_a_frame(db, type_, unit):
    rows = [(unit,)] * 3000 + [(unit * (FRAME_BYTES // 4),)] * 12
    create(db, rows, f"TABLE t (note {type_})")
    frames = read(db)
    assert sum(frame.height for frame in frames) == 3012
    assert max(frame.estimated_size() for frame in frames) <= 1.5 * FRAME_BYTES


def test_every_row_comes_once_whatever_its_row_id(db, monkeypatch):
    monkeypatch.setattr(table_reading, "MEASURED_ROWS", 2)
    ids = [-(2**63), -1, 0, 7, 2**53 + 1, 2**63 - 1]
    create(db, [(n, n / 3) for n in reversed(ids)], "TABLE t (id INTEGER PRIMARY KEY, x FLOAT)")
    assert rows_of(read(db)) == [(n, n / 3) for n in ids]
