"""A row that cannot be placed is rejected by its key, and the others are loaded."""

import polars as pl
import pytest

from airflow_redcap_etl.formats.epts.load.merge import Merge
from tests.epts.helpers import PEOPLE, create, item, rejects, run, visits, write
from tests.support.databases import Database

NODE = "node (id AUTO, uuid VARCHAR(9) UNIQUE, up INT, FOREIGN KEY (up) REFERENCES node (id))"


def test_a_value_that_does_not_fit_rejects_its_row_and_children(new_database, database, tmp_path):
    people = [(1, "a", "Ann", None), (2, "b", "Bo", "0000-00-00"), (3, "c", "x" * 41, None)]
    people += [(4, "u" * 21, "Di", None), (5, "e", "y" * 41, "2024-01-01"), (6, "f", "Fe", None)]
    rows = {"person": people, "visit": [(n, f"v{n}", n) for n in (1, 2, 5)]}
    source = create(new_database("sqlite"), *PEOPLE, **rows)
    create(database, *PEOPLE, person=[(9, "e", "Ed", None)])
    person = item("person", observationDateFields="changed")
    outcomes = run(write(tmp_path, source, database, person, "visit"))
    assert outcomes["person"] == {"read": 6, "inserted": 2, "rejected": 4}
    assert visits(database) == {"v1": "a", "v5": "e"}
    assert rejects(database) == [
        ("person", "2", "changed", "0000-00-00", "the value is not a date"),
        ("person", "3", "name", "x" * 41, "the value is longer than 40 characters"),
        ("person", "4", "uuid", "u" * 21, "the value is longer than 20 characters"),
        ("person", "5", "name", "y" * 41, "the value is longer than 40 characters"),
        ("visit", "2", "person_id", "2", "parent rejected: person"),
    ]


@pytest.mark.parametrize("action", ["CREATE", "UPDATE"])
def test_a_value_that_only_the_server_can_judge(new_database, database, tmp_path, action):
    values = [(n, f"u{n}", -1 if n in (2, 7) else None if n == 4 else n) for n in range(1, 8)]
    source = create(new_database("sqlite"), "t (id AUTO, uuid TEXT, kg INT)", t=values)
    before = [(n + 10, f"u{n}", 0) for n in range(1, 8) if action == "UPDATE"]
    table = "t (id AUTO, uuid VARCHAR(9) UNIQUE, kg INT NOT NULL CHECK (kg >= 0))"
    create(database, table, t=before)
    run(write(tmp_path, source, database, "t", operation={"actionType": action}))
    assert database.rows("SELECT kg FROM t WHERE kg > 0 ORDER BY 1") == [(1,), (3,), (5,), (6,)]
    assert [row[1] for row in rejects(database)] == ["2", "4", "7"]


@pytest.mark.parametrize("action", ["CREATE", "UPDATE"])
def test_a_value_that_cannot_be_converted_or_computed(new_database, database, tmp_path, action):
    rows = [(1, "31/12/2024", 5), (2, "0000-00-00", 1), (3, None, 0), (4, None, 2)]
    source = create(new_database("sqlite"), "t (id AUTO, day TEXT, n INT)", t=rows)
    before = [(n, None, 0) for n in range(1, 5) if action == "UPDATE"]
    create(database, "t (id AUTO, day DATE, share INT)", t=before)
    share = {"name": "share", "value": "10 / @n", "transformer": "ARITHMETIC_TRANSFORMER"}
    into = {"tableName": "t", "mapping": {"dstField": "day", "dataType": "date"}}
    one = item("t", into, extraObjectDataSource={"name": "o", "objectFields": share})
    keys = {"doNotTransformsPrimaryKeys": True, "operation": {"actionType": action}}
    run(write(tmp_path, source, database, one, **keys))
    assert database.rows("SELECT share FROM t WHERE share > 0 ORDER BY id") == [(2,), (5,)]
    assert [(row[1], row[2], row[4]) for row in rejects(database)] == [
        ("2", "day", "a value here is not a date"),
        ("3", "share", "this divides by zero, or has no finite result"),
    ]


@pytest.mark.parametrize("step", [-1, 1])
def test_a_chain_without_its_root_is_given_up_at_once(
    new_database, database, tmp_path, monkeypatch, step
):
    chain = [(n, f"n{n}", n + step) for n in range(1, 41)]
    rows = [*chain, (50, "root", None), (51, "leaf", 50)]
    source = create(new_database("sqlite"), NODE, node=rows)
    tries, load = [], Merge.load
    monkeypatch.setattr(Merge, "load", lambda *given: tries.append(1) or load(*given))
    config = write(tmp_path, source, create(database, NODE), "node")
    outcomes = run(config, settings={"rows_per_commit": 30})
    assert outcomes == {"node": {"read": 42, "inserted": 2, "rejected": 40}}
    assert len(tries) <= 4


def test_a_chain_holds_from_a_row_that_the_destination_has(new_database, sqlite, tmp_path):
    source = create(new_database("sqlite"), NODE, node=[(n, f"n{n}", n - 1) for n in range(1, 7)])
    run(write(tmp_path, source, create(sqlite, NODE, node=[(9, "n4", None)]), "node"))
    assert sqlite.rows("SELECT uuid FROM node ORDER BY 1") == [("n4",), ("n5",), ("n6",)]


def test_a_computed_number_beyond_64_bits_is_rejected(new_database, database, tmp_path):
    source = create(new_database("sqlite"), "t (id AUTO, n INT)", t=[(1, 2), (2, 1000)])
    power = {"dstField": "n", "transformer": "ARITHMETIC_TRANSFORMER(n ^ 7 + 0.5)"}
    create(database, "t (id AUTO, n BIGINT)")
    run(write(tmp_path, source, database, item("t", {"tableName": "t", "mapping": power})))
    assert database.rows("SELECT n FROM t") == [(128,)]
    assert [row[1:3] for row in rejects(database)] == [("2", "n")]


def test_a_binary_payload_that_is_not_text_is_rejected(new_database, sqlite, tmp_path):
    source = create(new_database("sqlite"), "t (id AUTO, body BLOB)")
    source.execute("""INSERT INTO t VALUES (1, CAST('{"name": "Zoë"}' AS BLOB)), (2, x'7bff')""")
    output = {"name": "o", "fields": ["name"]}
    one = item("t", extraJsonDataSource={"payload": "t.body", "outputDataSource": output})
    run(write(tmp_path, source, create(sqlite, "t (id AUTO, name TEXT)"), one))
    assert sqlite.rows("SELECT name FROM t") == [("Zoë",)]
    assert [(row[1], row[4]) for row in rejects(sqlite)] == [
        ("2", "the payload is not a JSON object")
    ]


def test_a_reject_outlasts_a_change_to_another_of_its_joined_rows(new_database, sqlite, tmp_path):
    source = create(
        new_database("sqlite"),
        "person (id AUTO, date_created DATE)",
        "phone (id AUTO, person_id INT REFERENCES person (id), number TEXT, date_created DATE)",
        person=[(1, "2020-01-01")],
        phone=[(1, 1, "111", "2020-01-01"), (2, 1, "too long", "2020-01-01")],
    )
    create(sqlite, "contact (id AUTO, number VARCHAR(3))")
    one = item("person", {"tableName": "contact"}, auxExtractTable={"tableName": "phone"})
    config = write(tmp_path, source, sqlite, one)
    run(config, settings={"incremental": True})
    source.execute("INSERT INTO phone VALUES (3, 1, '333', '2999-01-01')")
    run(config, settings={"incremental": True})
    assert sqlite.rows("SELECT number FROM contact ORDER BY 1") == [("111",), ("333",)]
    assert [row[3] for row in rejects(sqlite)] == ["too long"]


PHONES = (
    "person (id AUTO, uuid VARCHAR(9), date_created DATE)",
    "phone (id AUTO, person_id INT REFERENCES person (id), number TEXT, date_created DATE)",
)
OLD, NEW, INCREMENTAL = "2020-01-01", "2999-01-01", {"incremental": True}


@pytest.mark.parametrize("outputs", [["csv"], ["db", "csv"]])
def test_so_does_the_reject_of_an_item_that_writes_a_file(new_database, sqlite, tmp_path, outputs):
    source = create(
        new_database("sqlite"),
        *PHONES,
        person=[(1, "p", OLD), (2, "q", OLD)],
        phone=[(1, 1, "1", OLD), (2, 1, "old", OLD), (3, 2, "wrong", OLD)],
    )
    create(sqlite, "contact (id AUTO, number INT)")
    number = {"dstField": "number", "srcField": "number", "dataType": "int"}
    targets = [{"tableName": "contact", "dstType": each, "mapping": number} for each in outputs]
    phones = {"tableName": "phone", "joinExtraCondition": "date_created >= @previousCutoff"}
    one = item("person", targets, auxExtractTable=phones | {"joinType": "INNER"})
    config = write(tmp_path, source, sqlite, one, defaultExceptionBehavior="LOG", reRunable=True)
    home = sqlite if "db" in outputs else Database(str(tmp_path / "process_status/state.db"))
    run(config)
    source.execute(
        f"INSERT INTO phone VALUES (4, 1, '4', '{NEW}'), (5, 1, 'new', '{NEW}')",
        f"UPDATE phone SET number = '3', date_created = '{NEW}' WHERE id = 3",
    )
    for _ in range(2):
        run(config)
        assert sorted(row[3] for row in rejects(home)) == sorted(["new", "old"] * len(outputs))
    written = pl.read_csv(tmp_path / "data/site/contact.csv")["number"].to_list()
    assert (written.count(1), set(written)) == (1, {1, 3, 4})


def people_with_phones(source, destination, tmp_path, numbers):
    """Return a process in which a person has a row for each phone, and may be a visit's parent."""
    visit = "visit (id AUTO, person_id INT REFERENCES person (id), date_created DATE)"
    phones = [(n, 1, number, OLD) for n, number in enumerate(numbers, start=1)]
    create(source, *PHONES, visit, person=[(1, "p", OLD)], phone=phones)
    create(destination, "person (id AUTO, number VARCHAR(3) UNIQUE)", visit)
    people = item("person", auxExtractTable={"tableName": "phone"})
    return write(tmp_path, source, destination, people, "visit")


def test_a_reject_outlasts_its_row_being_fetched_as_a_parent(new_database, sqlite, tmp_path):
    source = new_database("sqlite")
    config = people_with_phones(source, sqlite, tmp_path, ["111", "too long"])
    run(config, settings=INCREMENTAL)
    sqlite.execute("DELETE FROM person")
    source.execute(f"INSERT INTO visit VALUES (1, 1, '{NEW}')")
    run(config, settings=INCREMENTAL)
    assert [row[3] for row in rejects(sqlite)] == ["too long"]

    sqlite.execute("DELETE FROM visit", "DELETE FROM person")
    source.execute("UPDATE phone SET number = '222' WHERE id = 2")
    run(config, settings=INCREMENTAL)
    assert sqlite.rows("SELECT number FROM person ORDER BY 1") == [("111",), ("222",)]
    assert rejects(sqlite) == []


def test_a_rejected_parent_stays_on_record_when_its_other_repeats_load(
    new_database, sqlite, tmp_path
):
    source = new_database("sqlite")
    config = people_with_phones(source, sqlite, tmp_path, ["too long", "222"])
    run(config, settings=INCREMENTAL)
    source.execute(f"INSERT INTO visit VALUES (1, 1, '{NEW}')")
    run(config, settings=INCREMENTAL)
    assert [row[3] for row in rejects(sqlite) if row[0] == "person"] == ["too long"]
