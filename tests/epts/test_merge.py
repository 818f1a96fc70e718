"""Keys, parents, duplicates and actions."""

import pytest

from airflow_redcap_etl.formats.epts import register
from tests.epts.helpers import PEOPLE, create, failure, item, problems, rejects, run, visits, write

ANN, BO = (1, "a", "Ann", "2024-01-02"), (2, "b", "Bo", None)


@pytest.fixture
def source(new_database):
    rows = {"person": [ANN, BO], "visit": [(1, "v1", 1), (2, "v2", 2)]}
    return create(new_database("sqlite"), *PEOPLE, **rows)


def names(database):
    return database.rows("SELECT id, name FROM person ORDER BY id")


def test_children_listed_first_follow_their_parents_and_history_says_so(source, database, tmp_path):
    create(database, *PEOPLE, person=[(1, "z", "Zed", None), (7, "b", "Bob", None)])
    outcomes = run(write(tmp_path, source, database, "visit", "person"))
    assert visits(database) == {"v1": "a", "v2": "b"}
    assert outcomes["person"] == {"read": 2, "inserted": 1, "kept": 1}
    columns = "origin, source_table, source_key, destination_key, outcome"
    assert sorted(database.rows(f"SELECT {columns} FROM _etl_history"))[:2] == [
        ("site", "person", "1", "8", "inserted"),
        ("site", "person", "2", "7", "kept"),
    ]
    database.execute("INSERT INTO person (uuid) VALUES ('by the application')")


def test_history_goes_to_the_stage_schema_unless_it_is_unwanted(source, postgres, tmp_path):
    create(postgres, *PEOPLE)
    run(write(tmp_path, source, postgres, "person", syncStageSchema="Stage"))
    unwanted = {"doNotWriteOperationHistory": True}
    run(write(tmp_path / "b.json", source, postgres, "person", "visit", operation=unwanted))
    assert visits(postgres) == {"v1": "a", "v2": "b"}
    assert postgres.rows("SELECT source_table FROM stage._etl_history") == [("person",)] * 2
    assert postgres.table("_etl_placed") == []


@pytest.mark.parametrize("kind", ["person", "disabled"])
def test_a_parent_that_is_left_out_is_fetched_only_if_needed(source, sqlite, tmp_path, kind):
    create(sqlite, *PEOPLE)
    nobody = item("person", extraConditionForExtract="1 = 0") | {"disabled": kind == "disabled"}
    run(write(tmp_path, source, sqlite, nobody, item("visit", extraConditionForExtract="id = 2")))
    assert (visits(sqlite), names(sqlite)) == ({"v2": "b"}, [(1, "Bo")])


def test_an_unlisted_parent_is_metadata_and_a_reject_goes_once_mended(source, sqlite, tmp_path):
    create(sqlite, *PEOPLE, person=[(2, "other", "", None)])
    config = write(tmp_path, source, sqlite, "visit", reRunable=True)
    run(config)
    assert visits(sqlite) == {"v2": "other"}
    assert rejects(sqlite) == [
        ("visit", "1", "person_id", "1", "parent not in the destination: person")
    ]
    sqlite.execute("INSERT INTO person (id, uuid) VALUES (1, 'now')")
    assert run(config) == {"visit": {"read": 2, "inserted": 1, "kept": 1}}
    assert (rejects(sqlite), len(sqlite.table("_etl_history"))) == ([], 2)


def test_the_destinations_collation_decides_what_is_a_duplicate(new_database, mariadb, tmp_path):
    people = [(1, "ab", "first", "2024-01-01"), (2, "AB", "latest", "2024-01-03")]
    people += [(3, "áb", "late", "2024-01-02"), (4, None, "no key", None), (5, None, "none", None)]
    rows = {"person": people, "visit": [(1, "v3", 3), (2, "v5", 5)]}
    source = create(new_database("sqlite"), *PEOPLE, **rows)
    create(mariadb, PEOPLE[0] + " COLLATE utf8mb4_general_ci", PEOPLE[1])
    person = item("person", observationDateFields="changed")
    outcomes = run(write(tmp_path, source, mariadb, person, "visit"))
    assert outcomes["person"] == {"read": 5, "inserted": 3, "updated": 1, "kept": 1}
    sql = "SELECT v.uuid, name FROM visit v JOIN person p ON p.id = person_id"
    assert dict(mariadb.rows(sql)) == {"v3": "latest", "v5": "none"}


def test_declared_keys_need_no_index_and_a_clash_is_a_reject(source, database, tmp_path):
    create(database, *PEOPLE, person=[(5, "x", "Ann", None), (6, "b", "Other", None)])
    person = item("person", uniqueKeys={"fields": {"name": "name"}}, onConflict="UPDATE_EXISTING")
    run(write(tmp_path, source, database, person))
    assert database.rows("SELECT id, uuid FROM person ORDER BY id") == [(5, "a"), (6, "b")]
    assert [row[1::3] for row in rejects(database)] == [
        ("2", "a unique key belongs to another row")
    ]


@pytest.mark.parametrize(
    ("keys", "before", "expected"),
    [
        ({"doNotTransformsPrimaryKeys": True}, [(50, "z", "Zed", None)], [1, 2, 50]),
        ({"primaryKeyInitialIncrementValue": 100}, [], [101, 102]),
        ({"primaryKeyInitialIncrementValue": 100}, [(50, "z", "Zed", None)], [50, 51, 52]),
    ],
)
def test_who_numbers_the_rows(source, postgres, tmp_path, keys, before, expected):
    create(postgres, *PEOPLE, person=before)
    run(write(tmp_path, source, postgres, "person", "visit", **keys))
    assert [id for id, _ in names(postgres)] == expected
    assert visits(postgres) == {"v1": "a", "v2": "b"}


def test_the_key_of_a_deleted_row_is_not_used_again(source, mariadb, tmp_path):
    create(mariadb, *PEOPLE, person=[(40, "z", "Zed", None)]).execute("DELETE FROM person")
    run(write(tmp_path, source, mariadb, "person"))
    assert names(mariadb) == [(41, "Ann"), (42, "Bo")]


def test_conditional_parents_and_a_link_that_the_schema_lacks(source, sqlite, tmp_path):
    note = "note (id AUTO, kind VARCHAR(9), about VARCHAR(9))"
    create(source, note, note=[(1, "person", 2), (2, "visit", 2), (3, "text", 2)])
    create(sqlite, *PEOPLE, note, person=[(10, "z", "", None)], visit=[(20, "z", 10)])
    parents = [
        {
            "tableName": name,
            "mapping": {"childFieldName": "about", "parentFieldName": "id"},
            "conditionalFields": {"name": "kind", "value": name},
        }
        for name in ("person", "visit")
    ]
    run(write(tmp_path, source, sqlite, item("note", parents=parents), "person", "visit"))
    assert sqlite.rows("SELECT about FROM note ORDER BY id") == [("12",), ("22",), ("2",)]


def test_text_keys_composite_keys_and_a_key_through_a_parent(new_database, database, tmp_path):
    tables = (
        "place (id AUTO, parent INT, name VARCHAR(9), code VARCHAR(9) UNIQUE,"
        " UNIQUE (parent, name), FOREIGN KEY (parent) REFERENCES place (id))",
        "bed (place INT, label VARCHAR(9), PRIMARY KEY (place, label),"
        " FOREIGN KEY (place) REFERENCES place (id))",
        "stay (ref VARCHAR(9) PRIMARY KEY, place INT, label VARCHAR(9), code VARCHAR(9),"
        " FOREIGN KEY (place, label) REFERENCES bed (place, label),"
        " FOREIGN KEY (code) REFERENCES place (code))",
    )
    source = create(
        new_database("sqlite"),
        *tables,
        place=[(1, 2, "ward", "W"), (2, 3, "wing", None), (3, None, "site", "S")],
        bed=[(1, "a'1"), (1, "b")],
        stay=[("x", 1, "a'1", "W"), ("y", 1, "c", "W")],
    )
    create(database, *tables, place=[(8, None, "site", "S"), (9, 8, "wing", None)])
    run(write(tmp_path, source, database, "stay", "bed", "place"))
    assert database.rows("SELECT id, parent FROM place ORDER BY id") == [(8, None), (9, 8), (10, 9)]
    assert database.rows("SELECT * FROM stay") == [("x", 10, "a'1", "W")]
    assert rejects(database)[0][4] == "parent not in the source: bed"


def test_one_item_fills_a_table_and_the_one_whose_key_it_shares(source, sqlite, tmp_path):
    patient = "patient (pid INT PRIMARY KEY, name TEXT, FOREIGN KEY (pid) REFERENCES person (id))"
    create(source, patient, patient=[(2, "as a patient"), (9, "nobody")])
    create(sqlite, *PEOPLE, patient, person=[(2, "z", "Zed", None)])
    both = item("patient", [{"tableName": "person"}, {"tableName": "patient"}])
    run(write(tmp_path, source, sqlite, both))
    assert names(sqlite) == [(2, "Zed"), (3, "Bo")]
    assert sqlite.rows("SELECT * FROM patient") == [(3, "as a patient")]
    assert [row[:2] for row in rejects(sqlite)] == [("patient", "9"), ("person", "9")]


def test_a_cycle_of_required_keys_borrows_a_parent_only_until_the_commit(new_database, tmp_path):
    tables = [
        f"{a} (id AUTO, uuid TEXT UNIQUE, other INT NOT NULL REFERENCES {b} (id))"
        for a, b in ("ab", "ba")
    ]
    source = create(new_database("sqlite"), *tables, a=[(1, "a", 1)], b=[(1, "b", 1)])
    used = create(new_database("sqlite"), *tables, a=[(5, "x", 7)], b=[(7, "y", 5)])
    run(write(tmp_path, source, used, "a", "b"))
    assert (used.table("a")[1]["other"], used.table("b")[1]["other"]) == (8, 6)
    empty = create(new_database("sqlite"), *tables)
    run(write(tmp_path, source, empty, "a", "b"))
    assert (empty.table("a"), len(rejects(empty))) == ([], 2)


def test_triggers_fire_and_unresolved_relationships_are_copied(source, mariadb, tmp_path):
    create(mariadb, *PEOPLE).execute(
        "CREATE TRIGGER shout BEFORE INSERT ON visit FOR EACH ROW SET NEW.uuid = UPPER(NEW.uuid)"
    )
    run(write(tmp_path, source, mariadb, "visit", doNotResolveRelationship=True))
    assert mariadb.rows("SELECT uuid, person_id FROM visit ORDER BY 1") == [("V1", 1), ("V2", 2)]


def test_update_then_delete_go_by_primary_key(source, database, tmp_path):
    before = {"person": [(1, "a", "Old", None), (3, "b", "Bo", None)], "visit": [(2, "v", 1)]}
    create(database, *PEOPLE, **before)

    def act(action):
        keys = {"doNotTransformsPrimaryKeys": True, "operation": {"actionType": action}}
        return run(write(tmp_path / f"{action}.json", source, database, "person", "visit", **keys))

    assert act("UPDATE")["person"] == {"read": 2, "updated": 1, "absent": 1}
    assert (names(database), visits(database)) == ([(1, "Ann"), (3, "Bo")], {"v2": "b"})
    database.execute("UPDATE visit SET person_id = 1")
    assert act("DELETE")["visit"] == {"read": 2, "deleted": 1, "absent": 1}
    assert (names(database), visits(database)) == ([(3, "Bo")], {})


def test_source_rows_go_only_once_placed_and_never_with_a_rejected_child(
    database, new_database, tmp_path
):
    tables = PEOPLE[0], PEOPLE[1][:-1] + " ON DELETE CASCADE)"
    create(database, *tables, person=[ANN, BO], visit=[(1, "v1", 1), (2, "v2", 2)])
    destination = create(new_database("sqlite"), *PEOPLE)
    destination.execute(
        "CREATE TRIGGER no BEFORE INSERT ON visit BEGIN SELECT RAISE(FAIL, 'no'); END"
    )
    items = "person", item("visit", extraConditionForExtract="id = 1")
    config = write(
        tmp_path, database, destination, *items, operation={"afterEtlActionType": "DELETE"}
    )
    failure(config)
    assert len(names(database)) == 2
    destination.execute("DROP TRIGGER no")
    run(config)
    assert (names(database), visits(database)) == ([(2, "Bo")], {"v2": "b"})


def test_a_failed_range_rolls_back_alone_and_the_next_run_carries_on(source, database, tmp_path):
    create(database, "person (id AUTO, name VARCHAR(9), changed DATE)")
    stopping = item("person", {"tableName": "person", "transformer": "my.Stop"})
    config = write(tmp_path, source, database, stopping, operation={"processingBatch": 1})
    register("my.Stop", lambda source, row: row if source["id"] == 1 else row["PRIVATE"])
    assert failure(config) == "The function for my.Stop raised KeyError."
    assert [name for _, name in names(database)] == ["Ann"]
    register("my.Stop", lambda source, row: row)
    assert run(config, resume=database.kind == "mysql") == {"person": {"read": 2, "inserted": 2}}
    assert [name for _, name in names(database)] == ["Ann", "Bo"]


def test_verification_notices_rows_that_vanish(source, sqlite, tmp_path):
    create(sqlite, *PEOPLE).execute(
        "CREATE TRIGGER t AFTER INSERT ON visit BEGIN DELETE FROM visit WHERE uuid = 'v1'; END"
    )
    config = write(tmp_path, source, sqlite, "person", "visit")
    assert "'visit' has lost 1 row that this run placed" in failure(config)
    run(
        write(
            tmp_path,
            source,
            sqlite,
            "person",
            "visit",
            operation={"skipFinalDataVerification": True},
        )
    )


def test_a_parent_that_another_table_fills_needs_a_unique_key(source, sqlite, tmp_path):
    create(source, "member (id AUTO, name TEXT)")
    create(sqlite, "person (id AUTO, name TEXT)", PEOPLE[1])
    found = problems(
        write(tmp_path, source, sqlite, item("member", {"tableName": "person"}), "visit")
    )
    assert "has no unique key" in found["etlItemConfiguration[1].srcConf.uniqueKeys"]
