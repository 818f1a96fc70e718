"""Conditions, data sources, parameters, transformers and mappings."""

import json
import random

import polars as pl
import pytest

from airflow_redcap_etl.core.urls import parse_database_url
from airflow_redcap_etl.databases import open_database
from airflow_redcap_etl.formats.epts import register
from airflow_redcap_etl.formats.epts.plan.lookup import Lookup
from airflow_redcap_etl.formats.epts.plan.scope import Reader
from airflow_redcap_etl.formats.epts.plan.sql import bind
from tests.epts.helpers import (
    PEOPLE,
    TRANSFORMERS,
    create,
    failure,
    item,
    problems,
    rejects,
    run,
    write,
)
from tests.support.databases import Database

ROWS = {
    "person": [(1, "a", "Ann O'Neil", None), (2, "b", " (Bo), @id ", None), (3, "c", None, None)],
    "visit": [(1, "v1", 1), (2, "v2", 1), (3, "v3", 2)],
}


@pytest.fixture
def output(tmp_path):
    """The rows that an item gives, with these source fields."""

    def rows(source, fields, params=None, **keys):
        mapping = [{"dstField": f"c{n}", "srcField": name} for n, name in enumerate(fields)]
        one = item("person", {"tableName": "out", "mapping": mapping, "dstType": "json"}, **keys)
        run(write(tmp_path, source, None, one, params=params, reRunable=True))
        file = tmp_path / "data/site/out.json"
        found = [tuple(row.values()) for row in json.loads(file.read_text())]
        file.unlink()
        return found

    return rows


def test_joined_tables_filter_or_repeat_and_looked_up_ones_give_their_first_row(database, output):
    create(database, *PEOPLE, **ROWS)
    visit, both = {"tableName": "visit"}, ["person.id", "visit.uuid"]
    assert output(database, both, auxExtractTable=visit) == [(1, "v1"), (1, "v2"), (2, "v3")]
    only_filters = visit | {"doNotUseAsDatasource": True}
    assert output(database, ["id"], auxExtractTable=only_filters) == [(1,), (2,)]
    siblings = [only_filters | {"joinExtraCondition": f"visit.uuid = '{v}'"} for v in ("no", "v3")]
    assert output(database, ["id"], auxExtractTable=siblings) == [(2,)]
    assert output(database, both, extraTableDataSource=visit) == [(1, "v1"), (2, "v3")]
    later = visit | {"joinType": "LEFT", "joinExtraCondition": "id > @person_no"}
    assert output(database, both, {"person_no": 1}, extraTableDataSource=later) == [
        *((1, "v2"), (2, "v3"), (3, None))
    ]


def test_the_scope_of_a_condition_and_the_direction_of_older_join_fields(sqlite, output):
    create(sqlite, *PEOPLE, **ROWS)
    swapped = {"srcField": "id", "dstField": "person_id"}
    visit = {"tableName": "visit", "joinType": "LEFT", "joinFields": swapped}
    visit["joinExtraCondition"] = "id in (@ids)"
    fields, params = ["person.id", "visit.id"], {"ids": "3, 4"}
    assert output(sqlite, fields, params, auxExtractTable=visit) == [(1, None), (2, 3), (3, None)]
    visit["joinExtraConditionScope"] = "WHERE_CLAUSE"
    assert output(sqlite, fields, params, auxExtractTable=visit) == [(2, 3)]


def test_queries_see_the_row_and_one_another(database, output, tmp_path):
    create(database, *PEOPLE, **ROWS)
    (tmp_path / "dump-scripts").mkdir()
    script = "select uuid as last from visit where person_id = @id order by id desc; -- newest"
    (tmp_path / "dump-scripts/last.sql").write_text(script)
    queries = [
        {"name": "n", "query": "select count(*) as n from visit where person_id = @id"},
        {"name": "last", "script": "last.sql"},
        {"name": "echo", "query": "select @name as echo from visit where uuid = @last"},
    ]
    expected = [(2, "v2", "Ann O'Neil"), (1, "v3", " (Bo), @id "), (0, None, None)]
    assert output(database, ["n", "last", "echo"], extraQueryDataSource=queries) == expected
    queries[1]["required"] = True
    assert output(database, ["n", "last", "echo"], extraQueryDataSource=queries) == expected[:2]


@pytest.fixture
def side(database, tmp_path):
    side = Reader(open_database(parse_database_url(database.url, tmp_path), None))
    yield side
    side.close()


@pytest.mark.parametrize(
    ("sql", "is_batched"),
    [
        ("select sum(n) from t where a = @a and n between 2 and 7 and @b = t.b", True),
        (
            "select n from t where (n > 3 or n < 2) and a = @a and b = @b order by 1 desc limit 3",
            True,
        ),
        ("select n from t where a = @a or b = @b order by n", False),
        ("select count(*) from t where a = @a and b < @b", False),
        ("select n from t where a = @a and b = @b order by n limit 1 offset 1", False),
        ("select n from t where a = @a and b = @b group by n order by count(*), n", False),
    ],
)
def test_a_lookup_by_batch_gives_what_it_would_row_by_row(database, side, sql, is_batched):
    dice = random.Random(sql)
    pairs = [(dice.choice([1, 2, 3, None]), dice.choice([-1, 0, 1])) for _ in range(40)]
    create(database, "t (a INT, b INT, n INT)", t=[(*pair, dice.randrange(9)) for pair in pairs])
    asked, sent = [*pairs[:8], (9, 9)], []
    lookup = Lookup(side.db, sql, ["value"])
    found = lookup.first_rows(
        pl.DataFrame(asked, orient="row"), lambda text: sent.append(text) or side.fetch(text)
    )
    singly = [side.fetch(bind(sql, side.db, {"a": a, "b": b})).to_series() for a, b in asked]
    assert list(found["value"]) == [next(iter(values), None) for values in singly]
    assert any("UNION" in text for text in sent) != is_batched


def test_a_parameter_stays_a_value_or_a_name(side):
    dice = random.Random(2)
    for _ in range(30):
        text = "".join(dice.choices("a'\"`\\%:@;-/*\n é", k=6)) + "z"
        sql = bind("select @v as a, '@v' as b /* @w */, 5-@n as c", side.db, {"v": text, "n": -1})
        assert side.fetch(sql).row(0) == (text, "@v", 6)
    values, quote = {"t": "a.b", "c": "x", "y": "24"}, side.db.quote
    assert bind("from @t join log_@y l on l.@c = @y", side.db, values) == (
        f"from {quote('a')}.{quote('b')} join log_24 l on l.{quote('x')} = '24'"
    )


def test_a_row_cannot_smuggle_sql_in_as_a_name(sqlite, tmp_path):
    create(sqlite, *PEOPLE, person=[(1, "visit", "", None), (2, "visit; PRIVATE", "", None)])
    query = {"name": "q", "query": "select count(*) n from @uuid"}
    one = item("person", extraQueryDataSource=query)
    error = failure(write(tmp_path, sqlite, None, one, operation={"dstType": "csv"}))
    assert "extraQueryDataSource[0].query: @uuid stands for the name of a table" in error
    assert "PRIVATE" not in error


def test_transformers(sqlite, output):
    create(sqlite, *PEOPLE, **ROWS)
    sums, strings = "ArithmeticFieldTransformer", "StringTranformer"
    cases = [
        ("@id", "", None, [1, 2, 3]),
        ("null", "", None, [None] * 3),
        ("@uuid@k-@id", "", None, ["a07-1", "b07-2", "c07-3"]),
        ("31/12/2024", "", "DATE", ["2024-12-31"] * 3),
        ("-2^2 + @k % -4 * floor(@id / 2)", sums, None, [-4.0, -1.0, -1.0]),
        ("@id@k / 100", sums, "int", [2, 3, 4]),
        ("(@name).trim()", strings, None, ["Ann O'Neil", "(Bo), @id", None]),
        ("(@name).replaceAll(.*([A-Z]).*, $1@id)", strings, None, ["N1", "B2", None]),
    ]
    fields = [
        {"name": f"f{n}", "value": value, "transformer": name and TRANSFORMERS + name}
        | {"dataType": kind}
        for n, (value, name, kind, _) in enumerate(cases)
    ]
    source = {"name": "o", "objectFields": fields}
    rows = output(sqlite, [f["name"] for f in fields], {"k": "07"}, extraObjectDataSource=source)
    assert [list(column) for column in zip(*rows, strict=True)] == [case[3] for case in cases]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("@name + 1", "is not a number"),
        ("1 / (@id - 2)", "divides by zero"),
        ("open(1)", "no function 'open'"),
        ("(1).real", "not an arithmetic expression"),
    ],
)
def test_arithmetic_that_cannot_be_done_names_its_place_and_no_value(
    sqlite, tmp_path, value, expected
):
    mapping = {"dstField": "x", "srcValue": value, "transformer": "ARITHMETIC_TRANSFORMER"}
    one = item("person", {"tableName": "out", "dstType": "csv", "mapping": mapping})
    error = failure(write(tmp_path, create(sqlite, *PEOPLE, **ROWS), None, one))
    assert "dstConf[0].mapping[0].srcValue: " in error
    assert expected in error
    assert ("the row with the key" in error) == ("@" in value)
    assert "Ann" not in error


def test_mapping_by_name_by_preference_and_by_hand(sqlite, new_database, tmp_path):
    table = "flat (id AUTO, uuid TEXT, name TEXT, half INT, d TEXT DEFAULT 'd', u TEXT DEFAULT 'u')"
    destination = create(new_database("sqlite"), table)
    flat = {
        "tableName": "flat",
        "prefferredDataSource": ["visit", "person"],
        "ignorableFields": "d",
        "ignoreUnmappedFields": True,
        "mapping": [
            {"dstField": "name", "mapToNullValue": True},
            {"dstField": "half", "srcValue": "@id * 1.9", "transformer": "ARITHMETIC_TRANSFORMER"},
        ],
    }
    one = item("person", flat, extraTableDataSource={"tableName": "visit"})
    run(write(tmp_path, create(sqlite, *PEOPLE, **ROWS), destination, one))
    assert destination.rows("SELECT * FROM flat") == [
        (1, "v1", None, 1, "d", None),
        (2, "v3", None, 3, "d", None),
    ]


def test_a_missing_table_is_created_and_then_merged_into(mariadb, database, tmp_path):
    create(mariadb, *PEOPLE, **ROWS)
    visit = {"tableName": "visit", "joinType": "INNER"}
    one = item("person", {"tableName": "wide"}, extraTableDataSource=visit)
    config = write(tmp_path, mariadb, database, one | {"createDstTableIfNotExists": True})
    assert problems(config) == {}
    assert run(config) == {"wide": {"read": 2, "inserted": 2}}
    assert run(config, full=True) == {"wide": {"read": 2, "kept": 2}}
    assert database.rows("SELECT person_uuid, visit_uuid FROM wide ORDER BY 1") == [
        *(("a", "v1"), ("b", "v3"))
    ]


def test_python_functions_stand_in_for_java_classes(sqlite, tmp_path):
    finalized = []
    register("my.Generator", lambda row, given: {"twice": row["person.id"] * int(given["twice"])})
    register("my.Field", lambda row, value: f"{value}{row['twice']}")
    register("my.Row", lambda source, row: row | {"b": source["uuid"]})
    register("my.Processor", lambda source, row: row if source["id"] < 3 else None)
    register("my.Finalizer", lambda params: finalized.append(params["originAppLocationCode"]))
    fields = {"name": "twice", "value": 2, "dataType": "int"}
    made = {"name": "o", "objectFields": fields, "fieldsValuesGenerator": "my.Generator"}
    mapping = [{"dstField": "a", "srcValue": "n", "transformer": "my.Field"}]
    mapping.append({"dstField": "b", "mapToNullValue": True})
    out = {"tableName": "out", "mapping": mapping, "transformer": "my.Row"}
    config = write(
        tmp_path,
        create(sqlite, *PEOPLE, **ROWS),
        None,
        item("person", out, extraObjectDataSource=made),
        operation={"dstType": "csv", "processorFullClassName": "my.Processor"},
        finalizer={"finalizerFullClassName": "my.Finalizer"},
    )
    assert run(config) == {"out": {"read": 3, "inserted": 2, "rejected": 1}}
    assert (tmp_path / "data/site/out.csv").read_text() == "a,b\nn2,a\nn4,b\n"
    assert finalized == ["site"]
    state = Database(str(tmp_path / "process_status/state.db"))
    assert rejects(state) == [("out", "3", "", None, "left out by a custom class")]
    named = {"classes": {"my.Row": "operator:truediv"}}
    assert failure(config, full=True, settings=named) == "The function for my.Row raised TypeError."


def test_check_reports_every_problem_by_its_path_and_a_run_writes_nothing(
    sqlite, postgres, tmp_path
):
    create(sqlite, *PEOPLE, "keyless (a INT)", **ROWS)
    create(postgres, *PEOPLE, "more (id AUTO, extra INT)")
    items = [
        "person",
        "persn",
        item("person", {"tableName": "absent"}),
        item("person", {"tableName": "more"}),
        item("visit", extraQueryDataSource={"name": "q", "query": "select @nope"}),
        item("visit", extraConditionForExtract="no_column = 1"),
        item("visit", {"tableName": "visit", "mapping": {"dstField": "uuid", "srcField": "uid"}}),
        "keyless",
    ]
    config = write(tmp_path, sqlite, postgres, *items)
    expected = {
        "[1].srcConf.tableName": "Did you mean 'person'?",
        "[2].dstConf[0].tableName": "has no table 'absent'",
        "[3].dstConf[0].mapping": "a value for column 'extra'",
        "[4].srcConf.extraQueryDataSource[0].query": "@nope has no value",
        "[5].srcConf.extraConditionForExtract": "no such column",
        "[6].dstConf[0].mapping[0].srcField": "Did you mean 'uuid'?",
        "[7].srcConf.tableName": "has no primary key",
    }
    found = {k.removeprefix("etlItemConfiguration"): v for k, v in problems(config).items()}
    assert found.keys() == expected.keys()
    assert [key for key in expected if expected[key] not in found[key]] == []
    assert postgres.tables() == ["more", "person", "visit"]
    assert failure(config).count("\n") == 6
    assert postgres.table("person") == []
