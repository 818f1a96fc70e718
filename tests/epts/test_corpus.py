"""epts-etl's own demos and templates, unchanged but for the server's address and login."""

import csv
import re

import pytest

from airflow_redcap_etl.catalog import load_process
from tests.epts.helpers import run
from tests.support.databases import Database


@pytest.fixture
def demo(shared, mariadb_server, mariadb, tmp_path):
    """Runs a demo, and gives the database that it wrote to."""
    made = []

    def run_demo(name):
        folder, server = shared / "corpus/epts/demo" / name, mariadb_server
        script = (folder / "db_schema_and_data.sql").read_text()
        made.extend(re.findall(r"create database (\w+)", script))
        server.admin.execute(*filter(str.strip, script.split(";")))
        overrides = {"etlRootDirectory": str(tmp_path), "syncStageSchema": mariadb.name}
        for key, database in (("srcConnInfo", made[0]), ("dstConnInfo", made[-1])):
            overrides[key] = {
                "connectionURI": f"jdbc:mysql://{server.host}:{server.port}/{database}?useSSL=false",
                "dataBaseUserName": server.user,
                "dataBaseUserPassword": server.password,
            }
        run(folder / "conf.json", settings={"overrides": overrides})
        return Database(made[0], server), Database(made[-1], server)

    yield run_demo
    mariadb_server.admin.execute(*(f"DROP DATABASE IF EXISTS {name}" for name in made))


PAIRS = """SELECT p.full_name, a.full_address, p.uuid, a.uuid, p.creation_date, a.creation_date
             FROM person p JOIN address a ON a.person_id = p.id {} ORDER BY p.uuid"""
FLATTENED = """SELECT full_name, full_address, person_uuid, address_uuid, person_creation_date,
                      address_creation_date FROM person_data
                WHERE creation_date > address_creation_date ORDER BY person_uuid"""


def test_quick_demo(demo):
    source, destination = demo("quick-demo")
    assert len(destination.rows(PAIRS.format(""))) == 9
    assert destination.rows(PAIRS.format("")) == source.rows(PAIRS.format(""))
    assert destination.rows("SELECT COUNT(*) FROM person WHERE id < 100") == [(9,)]


def test_etl_with_transformation(demo):
    source, destination = demo("etl-with-transformation")
    assert len(destination.rows(FLATTENED)) == 9
    assert destination.rows(FLATTENED) == source.rows(PAIRS.format(""))


def test_extraction_rules(demo):
    source, destination = demo("extraction-rules")
    expected = source.rows(PAIRS.format("WHERE p.id IN (101, 103, 104, 105, 107, 108)"))
    assert len(expected) == 6
    assert destination.rows(FLATTENED) == expected


def test_the_power_of_parameters(demo):
    _, destination = demo("the-power-of-parameters")
    columns = "table_name, qty_records_on_src, qty_records_on_dst, source_db"
    origin = "testing_etl_with_parameters"
    assert destination.rows(f"SELECT {columns} FROM table_info ORDER BY id") == [
        ("office", 3, 3, origin),
        ("person", 9, 8, origin),
        ("address", 9, 6, origin),
    ]


def test_out_of_the_box_transformers(demo, tmp_path):
    source, _ = demo("out-of-the-box-transformers")
    with (tmp_path / "data/testing_etl_with_transformers/monthly_payslip.csv").open() as file:
        rows = list(csv.DictReader(file))
    names = [name.upper() for (name,) in source.rows("SELECT full_name FROM employer ORDER BY id")]
    salaries = [8250, 5600, 6000, 7425, 4050, 4350, 6000, 7150, 4500, 4350]
    fields = ("pos", "full_month", "full_name", "salary")
    assert [[row[f"payslip_generator_{field}"] for field in fields] for row in rows] == [
        [str(16193 + n), "202408", names[n], str(salaries[n])] for n in range(10)
    ]


def test_the_templates_plan_and_say_what_is_to_be_filled_in(shared):
    templates = sorted((shared / "corpus/epts/templates").glob("*.json"))
    assert len(templates) == 5
    for template in templates:
        process = load_process(template)
        assert [step.kind for step in process.steps] == [
            *("start", "plan", "load", "verify", "finalize", "finish")
        ]
        blank = {problem.key for problem in process.check_files()}
        assert {"srcConnInfo.connectionURI", "etlItemConfiguration[0].srcConf.tableName"} < blank


def test_the_file_in_older_spelling_plans(shared):
    process = load_process(shared / "corpus/epts/older-spelling/openmrs_db_extract.json")
    loads = [step.id for step in process.steps if step.kind == "load"]
    assert (len(loads), loads[0], loads[-1]) == (17, "create.patient.load", "create.obs.load")
    assert [problem.key for problem in process.check_files()] == ["etlRootDirectory"]
    assert process.describe().destinations == ("mysql://localhost:3306/extracted_openmrs_db",)
