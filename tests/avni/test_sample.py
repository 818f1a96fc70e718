"""Avni's own sample, whose SQL comes from a checkout named in TEST_AVNI_ETL."""

import os
import re
import shutil
from pathlib import Path

import pytest

from airflow_redcap_etl.formats.avni.config import read_config
from airflow_redcap_etl.formats.avni.format import FILE_NAME
from tests.support.loads import load, refused

REPORT = "apfodisha.individual_child_growth_monitoring_report"
COMMON = "is_voided bool DEFAULT false, last_modified_date_time timestamptz DEFAULT now()"
SOURCES = {
    "individual": "id int, address_id int, first_name text, last_name text, date_of_birth date,"
    ' "Father/Husband\'s name" text, "Mother\'s Name" text',
    "individual_child": "id int, individual_id int, enrolment_date_time timestamptz,"
    " program_exit_date_time timestamptz",
    "individual_child_nrc_admission": 'individual_id int, "Admission Status" text',
    "household": 'id int, "AWC Name" text',
    "address": 'id int, uuid text, "Block" text, "GP" text, "Village/Hamlet" text,'
    ' "Project/Block" text, "Sector" text, "AWC" text',
}


def test_the_corpus_configs_are_read_in_order(shared):
    config, warnings = read_config(shared / "corpus/avni/config-only/rwb.json", {})
    assert (config.tables, warnings) == (["t_1", "t_2"], ())
    assert [len(source.files) for source in config.dml[0].sqls] == [3, 2, 2]


@pytest.fixture
def sample(postgres, tmp_path):
    if not (checkout := os.environ.get("TEST_AVNI_ETL")):
        pytest.skip("TEST_AVNI_ETL names no checkout of avni-etl")
    folder = shutil.copytree(
        Path(checkout, "src/main/resources/post-etl/apfodisha"), tmp_path / "apfodisha"
    )
    (folder / f"{FILE_NAME}_bkp").rename(folder / FILE_NAME)
    insert = (folder / "icgmr-growth-monitoring-fields-insert.sql").read_text()
    answers = set(re.findall(r'follow_up\.("[A-Z][^"]+")', insert))
    numeric = ('"Height"', '"Weight"', '"Number of day attended AWC (last month)"')
    monitoring = ", ".join(f"{name} {'numeric' if name in numeric else 'text'}" for name in answers)
    sources = SOURCES | {
        "individual_child_growth_monitoring": "individual_id int, program_enrolment_id int,"
        f" encounter_date_time timestamptz, created_date_time timestamptz DEFAULT now(),"
        f" {monitoring}"
    }
    postgres.execute(
        "CREATE ROLE apfodisha",
        "CREATE SCHEMA apfodisha AUTHORIZATION apfodisha",
        f"CREATE TABLE group_subject (member_subject_id int, group_subject_id int, {COMMON})",
        *(
            f"CREATE TABLE apfodisha.{name} ({columns}, {COMMON})"
            for name, columns in sources.items()
        ),
    )
    yield folder
    postgres.execute("DROP OWNED BY apfodisha CASCADE", "DROP ROLE apfodisha")


def test_the_sample_builds_and_updates_its_report(sample, postgres):
    postgres.execute(
        "SET search_path = apfodisha, public",
        "INSERT INTO individual VALUES (1, 5, 'A', 'B')",
        "INSERT INTO individual_child VALUES (2, 1, now())",
        "INSERT INTO individual_child_nrc_admission VALUES (1, 'Admited')",
        "INSERT INTO address VALUES (5, 'u', 'North')",
        "INSERT INTO individual_child_growth_monitoring (individual_id, program_enrolment_id,"
        """ encounter_date_time, "Weight", "Weight for Height Status")"""
        " VALUES (1, 2, CURRENT_DATE, 7, 'SAM')",
    )
    settings = {"connection": postgres.url}
    result = load(sample, settings=settings)
    assert [
        m.text.removeprefix("Running icgmr-")[:-4] for m in result.messages if "Running" in m.text
    ] == [
        *("table-create", "growth-monitoring-fields-insert", "growth-monitoring-fields-update"),
        *("sam-mam-update", "relapse-update", "individual-fields-update", "nrc-status-update"),
        "village-fields-update",
    ]
    measured = (
        'SELECT "Weight", "Name of Child Benefeciaries", "Was the Child SAM in the Last 1 month",'
        f' "Was the child admitted to NRC before", "Block" FROM {REPORT} WHERE "Weight" > 0'
    )
    assert postgres.rows(measured) == [(7, "A B", "Yes", "Yes", "North")]

    postgres.execute(
        'UPDATE apfodisha.individual_child_growth_monitoring SET "Weight" = 8,'
        " last_modified_date_time = now()",
        "ALTER TABLE apfodisha.household RENAME TO away",
    )
    everything = (f"SELECT * FROM {REPORT}", "SELECT * FROM post_etl_sync_status")
    before = [*map(postgres.rows, everything)]
    assert "village-fields-update.sql" in refused(sample, settings=settings)
    assert [*map(postgres.rows, everything)] == before

    postgres.execute("ALTER TABLE apfodisha.away RENAME TO household")
    load(sample, settings=settings)
    assert postgres.rows(measured) == [(8, "A B", "Yes", "Yes", "North")]
