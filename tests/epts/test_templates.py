"""Templates, fragments, placeholders, overrides, and the keys that are refused or passed over."""

import json
from pathlib import Path

import pytest

from airflow_redcap_etl.catalog import load_process
from airflow_redcap_etl.core.errors import EtlError
from airflow_redcap_etl.formats.epts.config.spellings import REFUSED
from tests.epts.helpers import PEOPLE, connection, create, item, problems, run, visits, write

TEMPLATES = [
    {
        "name": "copy",
        "parameters": ["table", "filter"],
        "template": {"srcConf": {"tableName": "${table}", "extraConditionForExtract": "${filter}"}},
    },
    {
        "name": "people",
        "parameters": ["prefix", "extra"],
        "extends": {"name": "copy", "parameters": {"table": "person", "filter": "id < ${limit}"}},
        "template": {
            "srcConf": {"extraQueryDataSource": [{"name": "${prefix}_ds", "script": "label.sql"}]},
            "dstConf": [
                {
                    "tableName": "person",
                    "incompleteMappingBehavior": "DISCARD_MAPPING",
                    "mapping": [
                        {"dstField": "name", "srcField": "${prefix}_ds.label"},
                        {"dstField": "changed", "srcField": "${extra}"},
                    ],
                }
            ],
        },
    },
]


def put(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content, indent=1))


def use(name, **parameters):
    return {"template": {"name": name, "parameters": parameters}}


@pytest.fixture
def source(new_database):
    people = [(7, "a", "Ann", "2024-01-01"), (8, "b", "Bo", None), (9, "c", "Cy", None)]
    return create(new_database("sqlite"), *PEOPLE, person=people, visit=[(1, "v", 8), (2, "w", 9)])


def test_a_process_is_put_together_from_its_parts(source, sqlite, tmp_path):
    put(tmp_path / "shared/templates.json", TEMPLATES)
    put(tmp_path / "dump-scripts/label.sql", "SELECT '${prefix}${town}' || @name AS label")
    put(tmp_path / "site.properties", '# a comment\nlimit = 9\ntown: "S\\u00e3o \\\n  T "\r\n')
    put(tmp_path / "parts/1.json", [use("copy", table="visit", filter="")])
    people = use("people", prefix="p", extra="")
    people["include"] = [{"target": "childItemConf", "srcPath": "*.json"}]
    keys = {"etlTemplatesFilePath": "shared/templates.json", "etlConfDir": "parts"}
    config = write(tmp_path, source, create(sqlite, *PEOPLE), people, **keys)
    overrides = {"etlItemConfiguration.0.template.parameters.prefix": "q"}
    settings = {"env_file": "site.properties", "overrides": overrides}
    run(config, settings=settings)
    assert sqlite.rows("SELECT name, changed FROM person ORDER BY id") == [
        ("qSão T Ann", "2024-01-01"),
        ("qSão T Bo", None),
    ]
    assert visits(sqlite) == {"v": "b"}
    assert {path.name for path in load_process(config, settings).includes} == {
        "templates.json",
        "1.json",
    }


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (use("cpy"), "There is no template 'cpy'"),
        (use("copy", table="t"), "needs filter"),
        (use("copy", table="t", filter="", more=1), "no parameter 'more'"),
        (use("loop"), "includes itself"),
        (use("wrong"), r"etl_elements_templates.json:\d+: .*srcConf.tabelName"),
        ({"template": {"name": "copy", "override": []}}, "'override' is not supported"),
        ({"include": {"target": "dstConf", "srcPath": "none/*.json"}}, "There is no folder"),
    ],
)
def test_a_mistake_in_a_template_is_named(source, tmp_path, written, expected):
    more = [
        {"name": "loop", "template": {"childItemConf": [use("loop")]}},
        {"name": "wrong", "template": {"srcConf": {"tabelName": "t"}}},
    ]
    put(tmp_path / "etl_elements_templates.json", TEMPLATES + more)
    with pytest.raises(EtlError, match=expected):
        load_process(write(tmp_path, source, source, written))


def test_overrides_name_an_entry_or_all_or_add_one(source, tmp_path):
    target = {"tableName": "human", "mapping": [{"dstField": "name", "srcValue": "x"}]}
    config = write(tmp_path, source, source, item("site.person", target), "visit", "visit")

    def items(**overrides):
        settings = {"overrides": {"etlItemConfiguration": overrides}}
        return load_process(config, settings).job.items

    person, _, visit, added = items(
        **{"*.srcConf.observationDateFields": ["changed"], "+": item("obs")},
        **{"person.dstConf.human.mapping.name.srcValue": "y", "2.disabled": True},
    )
    assert person.destinations[0].mapping[0].src_value == "y"
    assert (visit.disabled, visit.source.observation_date_fields) == (True, ("changed",))
    assert (added.source.table_name, added.source.observation_date_fields) == ("obs", ())
    with pytest.raises(EtlError, match="entries 1, 2 are all called 'visit'"):
        items(visit={"disabled": True})
    with pytest.raises(EtlError, match=r"no entry 'persn'.*person"):
        items(persn={"disabled": True})


def test_tuning_keys_are_listed_and_a_preparation_only_makes_tables(source, sqlite, tmp_path):
    tuned = {"isolationLevel": "2", "defaultAutoCommit": True, "driverClassName": "org.sqlite.JDBC"}
    prepare = {"operationType": "DB_PREPARATION", "parallelProcessingStrategy": "RANGE"}
    person = item("person") | {"createDstTableIfNotExists": True}
    keys = {"srcConnInfo": connection(source) | tuned, "defaultSourceTable": "person"}
    config = write(tmp_path, source, sqlite, person, operation=prepare, **keys)
    (warning,) = load_process(config).warnings
    for key in ("isolationLevel", "defaultAutoCommit", "parallelProcessing", "defaultSourceTable"):
        assert key in warning.cause
    assert run(config) == {}
    assert sqlite.table("person") == sqlite.table("_etl_history") == []
    config = write(
        tmp_path, source, sqlite, person, operation=prepare | {"child": {"disabled": ""}}
    )
    assert run(config, full=True) == {"person": {"read": 3, "inserted": 3}}


def test_what_is_left_out_is_refused_by_name_and_is_in_the_manual(source, tmp_path):
    late = {"name": "n", "value": {"value": "1"}, "rule": {"type": "EXISTS"}, "phase": "AFTER_LOAD"}
    config = write(tmp_path, source, source, item("person", validators=late))
    assert set(problems(config)) == {"etlItemConfiguration[0].srcConf.validators[0].phase"}
    manual = (Path(__file__).parents[2] / "docs/reference/epts.md").read_text()
    for name in (*REFUSED, "AFTER_LOAD"):
        assert f"`{name}`" in manual.partition("## What is refused")[2]


def test_the_rarer_keys_of_the_readme(new_database, sqlite, tmp_path):
    tables = (
        "person (id AUTO, uuid TEXT UNIQUE, kind INT)",
        "patient (id INT PRIMARY KEY, ward TEXT)",
    )
    rows = {"person": [(7, "a", 1), (8, "b", 2)], "patient": [(7, "east"), (8, "west")]}
    source = create(new_database("sqlite"), *tables, **rows)
    numbered = {"autoIncrementHandlingType": "IGNORE_SCHEMA_DEFINITION"}
    join = [{"srcField": "id", "dstField": "id"}, {"dstField": "kind", "dstValue": 2}]
    joined = {"tableName": "patient", "joinFields": join}
    person = item("person", auxExtractTable=joined, metadata=False, removeForbidden=True)
    person |= numbered | {"primaryKeyInitialIncrementValue": 100}
    tag = {"name": "o", "objectLanguage": "java", "objectFields": {"name": "ward", "value": "x"}}
    patient = item("patient", sharePkWith="person", extraObjectDataSource=tag)
    patient["srcConf"]["extraConditionForExtract"] = "ward = 'west'"
    mapping = {"dstField": "ward", "srcField": "ward", "dataSourceName": "o"}
    parent = {"tableName": "person", "mapping": {"childFieldName": "id", "ignorable": False}}
    shared = {"tableName": "patient", "sharePkWith": "person", "mapping": mapping}
    wide = {"tableName": "wide", "dstType": "csv", "includeAllFieldsFromDataSource": True}
    put(tmp_path / "targets.json", [shared | {"parents": parent}, wide | {"mapping": mapping}])
    patient["includeFragments"] = {"target": "dstConf", "srcPath": "targets.json"}
    operation = {"threadingMode": "SINGLE", "fisicalCpuMultiplier": 2}
    operation["useSharedConnectionPerThread"] = True
    pool = {"maxActiveConnections": 9, "maxIdleConnections": 5, "minIdleConnections": 1}
    keys = {"dstConnInfo": None, "dstConnConf": connection(create(sqlite, *tables)) | pool}
    run(write(tmp_path, source, sqlite, person, patient, operation=operation, **keys))
    assert sqlite.rows("SELECT * FROM person JOIN patient USING (id)") == [(101, "b", 2, "x")]
    assert len(sqlite.table("person")) == 1
    assert (tmp_path / "data/site/wide.csv").read_text().split()[1] == "x,8,west,8,b,2,x"
