"""The documented keys and values that no other file's tests give rows to."""

import pytest

from airflow_redcap_etl.catalog import load_process
from airflow_redcap_etl.core.errors import EtlError
from tests.epts.helpers import PEOPLE, connection, create, item, problems, run, visits, write

NAMES = "SELECT uuid, name FROM person ORDER BY id"


@pytest.fixture
def source(new_database):
    people = [(7, "a", "Ann", "2024-01-01"), (8, "b", "Bo", None), (9, "c", "Cy", "2023-01-01")]
    return create(new_database("sqlite"), *PEOPLE, person=people, visit=[(1, "v", 7), (2, "w", 7)])


@pytest.mark.parametrize("strategy", ["COUNT_ONCE", "USE_MAX_RECORD_ID_AS_COUNT"])
def test_a_count_does_not_end_an_item_whose_rows_expand(source, sqlite, tmp_path, strategy):
    many = {"name": "e", "query": " UNION ".join(f"SELECT {n} AS n" for n in range(5))}
    person = item("person", {"tableName": "copy"}, expansionQueryDataSource=many)
    operation = {"processingBatch": 1, "finishOnNoRemainRecordsToProcess": True}
    operation["totalCountStrategy"] = strategy
    create(sqlite, "copy (uuid TEXT, n INT)")
    run(write(tmp_path, source, sqlite, person, operation=operation))
    assert sqlite.rows("SELECT COUNT(*), COUNT(DISTINCT uuid) FROM copy") == [(15, 3)]


@pytest.mark.parametrize(("own", "name"), [(None, "Ann"), ("KEEP_EXISTING", "Old")])
def test_a_destination_without_on_conflict_takes_its_sources(source, sqlite, tmp_path, own, name):
    create(sqlite, *PEOPLE, person=[(1, "a", "Old", None)])
    target = {"tableName": "person", "onConflict": own}
    run(write(tmp_path, source, sqlite, item("person", target, onConflict="UPDATE_EXISTING")))
    assert sqlite.rows(NAMES)[0] == ("a", name)


def test_a_refused_key_that_is_switched_off_is_accepted(source, tmp_path):
    load_process(
        write(tmp_path, source, source, "person", operation={"mustRestartInTheEnd": False})
    )
    config = write(tmp_path, source, source, "person", operation={"mustRestartInTheEnd": True})
    with pytest.raises(EtlError, match="'mustRestartInTheEnd' is not supported"):
        load_process(config)


@pytest.mark.parametrize(
    ("kind", "join", "expected"),
    [
        ("extraTableDataSource", None, "a"),
        ("extraTableDataSource", "INNER", "a"),
        ("extraTableDataSource", "LEFT", "abc"),
        ("auxExtractTable", "RIGHT", "a"),
        ("auxExtractTable", "LEFT", "abc"),
    ],
)
def test_the_type_of_a_join_decides_which_rows_stay(source, sqlite, tmp_path, kind, join, expected):
    joined = {"tableName": "visit", "joiningType": join, "joinExtraCondition": "uuid = 'v'"}
    person = item("person", **{kind: joined | {"joinExtraConditionScope": "JOIN_CLAUSE"}})
    config = write(tmp_path, source, create(sqlite, *PEOPLE), person)
    assert ["Write INNER or LEFT" in text for text in problems(config).values()] == [True] * (
        not join
    )
    run(config)
    assert "".join(uuid for uuid, _ in sqlite.rows(NAMES)) == expected


def test_the_defaults_can_be_written_out(source, sqlite, tmp_path):
    create(sqlite, *PEOPLE, person=[(1, "stranger", "Sam", None)])
    rule = {"name": "n", "value": {"value": "@id"}, "rule": {"type": "NOT_NULL"}}
    target = {"tableName": "person", "mappingResolutionStrategy": "MANUAL_THEN_AUTO"}
    target["mapping"] = {"dstField": "name", "srcField": "changed", "nullValueBehavior": "ALLOW"}
    person = item("person", target, validators=rule | {"phase": "BEFORE_LOAD"})
    operation = {"threadingMode": "MULTI", "totalCountStrategy": "USE_PROVIDED_COUNT"}
    operation["totalAvaliableRecordsToProcess"] = 1
    keys = {"srcConnInfo": None, "srcConnConf": connection(source), "manualStart": True}
    keys["autoIncrementHandlingType"] = "AS_SCHEMA_DEFINED"
    keys["relationshipResolutionStrategy"] = "RESOLVE"
    run(write(tmp_path, source, sqlite, person, "visit", operation=operation, **keys))
    assert sqlite.rows("SELECT id, name FROM person WHERE id > 1 ORDER BY id") == [
        *((2, "2024-01-01"), (3, None), (4, "2023-01-01"))
    ]
    assert visits(sqlite) == {"v": "a", "w": "a"}


def test_each_unit_of_time_and_each_type_of_number(source, sqlite, tmp_path):
    shifted = "DATE_TRANSFORMER(input:changed,operation:ADD,amount:2,unit:{})".format
    mapping = [{"dstField": u, "transformer": shifted(u)} for u in ("YEARS", "HOURS", "SECONDS")]
    mapping += [
        {"dstField": "whole", "srcValue": "9007199254740993", "dataType": "long"},
        {"dstField": "part", "srcValue": "1.50", "dataType": "double"},
    ]
    create(sqlite, "made (years TEXT, hours TEXT, seconds TEXT, whole, part)")
    target = {"tableName": "made", "mapping": mapping}
    run(write(tmp_path, source, sqlite, item("person", target, extraConditionForExtract="id = 7")))
    assert sqlite.rows("SELECT * FROM made") == [
        ("2026-01-01", "2024-01-01 02:00:00", "2024-01-01 00:00:02", 9007199254740993, 1.5)
    ]


@pytest.mark.parametrize(
    "call",
    [
        "DEFAULT_PARENT_ON_DEMAND_TRANSFORMER(person,{})",
        "PARENT_ON_DEMAND_TRANSFORMER(person,{},mapping_resolution_strategy:MANUAL_WITH_DEFAULTS)",
    ],
)
def test_a_parent_on_demand_can_take_the_default_values(source, sqlite, tmp_path, call):
    transformer = call.format("on_demand_check_condition:name = 'Nobody'")
    target = {
        "tableName": "visit",
        "mapping": {"dstField": "person_id", "transformer": transformer},
    }
    keys = {"defaultFieldValues": {"name": "Nobody"}}
    create(sqlite, PEOPLE[0].replace("(20)", "(36)"), PEOPLE[1])
    run(write(tmp_path, source, sqlite, item("visit", target), **keys))
    sql = "SELECT p.id, p.name FROM visit v JOIN person p ON p.id = v.person_id"
    assert sqlite.rows(sql) == [(1, "Nobody")] * 2


@pytest.mark.parametrize(
    ("fields", "type_", "expected"),
    [(["name"], "DSC", "cba"), (["v.uuid", "id"], "DSC", "acb"), (["id"], "ASC", "abc")],
)
def test_rows_are_loaded_in_the_order_asked_for(source, sqlite, tmp_path, fields, type_, expected):
    joined = {"tableName": "visit", "tableAlias": "v", "joinType": "LEFT"}
    order = {"fields": fields, "type": type_}
    person = item("person", auxExtractTable=joined, queryOrderingInfo=order)
    run(write(tmp_path, source, create(sqlite, *PEOPLE), person))
    assert "".join(uuid for uuid, _ in sqlite.rows(NAMES)) == expected
    order["fields"] = ["nme"]
    assert "Did you mean 'name'" in str(problems(write(tmp_path, source, sqlite, person)))


def test_a_query_may_apply_to_no_row_of_a_page(source, sqlite, tmp_path):
    query = {"name": "q", "query": "SELECT MAX(uuid) AS last FROM visit WHERE person_id = @id"}
    query |= {"applyCondition": "name = 'Ann'", "required": True}
    person = item("person", {"tableName": "copy"}, extraQueryDataSource=query)
    create(sqlite, "copy (uuid TEXT, last TEXT)")
    run(write(tmp_path, source, sqlite, person, operation={"processingBatch": 1}))
    assert sqlite.rows("SELECT * FROM copy ORDER BY 1") == [("a", "w"), ("b", None), ("c", None)]


def test_the_source_of_dynamic_items_has_a_src_confs_data_sources(source, sqlite, tmp_path):
    query = {"name": "q", "query": "SELECT person_id AS chosen FROM visit WHERE id = @id"}
    rows = {
        "tableName": "visit",
        "extraConditionForExtract": "id = 1",
        "extraQueryDataSource": query,
    }
    person = item("person", extraConditionForExtract="id = @chosen") | {"etlItemSrcConf": rows}
    run(write(tmp_path, source, create(sqlite, *PEOPLE), person))
    assert sqlite.rows(NAMES) == [("a", "Ann")]
    wrong = {"name": "n", "value": "@uuid", "dataType": "int"}
    rows["extraObjectDataSource"] = {"name": "o", "objectFields": wrong}
    assert "not a number" in str(problems(write(tmp_path, source, sqlite, person)))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("validators", {"name": "v", "value": {"value": "@id"}, "rule": {"type": "IS_NULL"}}),
        ("expansionQueryDataSource", {"name": "e", "query": "SELECT id AS n FROM person"}),
        ("expansionTableDataSource", {"tableName": "person"}),
        ("trackProcessingState", True),
    ],
)
def test_the_source_of_dynamic_items_refuses_keys_for_rows(source, sqlite, tmp_path, key, value):
    person = item("person") | {"etlItemSrcConf": {"tableName": "visit", key: value}}
    found = problems(write(tmp_path, source, create(sqlite, *PEOPLE), person))
    assert f"etlItemConfiguration[0].etlItemSrcConf.{key}" in found


def test_the_limit_on_dynamic_items_drops_none_in_silence(source, sqlite, tmp_path):
    create(source, "wanted (id AUTO)", wanted=[(n,) for n in range(1, 1003)])
    query = {"name": "q", "query": "SELECT 1 AS one WHERE @id = 1002", "required": True}
    rows = {"tableName": "wanted", "extraQueryDataSource": query}
    config = write(
        tmp_path, source, create(sqlite, *PEOPLE), item("person") | {"etlItemSrcConf": rows}
    )
    assert "over 1000 rows" in str(problems(config))
