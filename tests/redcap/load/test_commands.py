"""The commands that look at a real load."""

import json
import threading
from concurrent.futures import wait

import pytest

from airflow_redcap_etl.cli import main
from airflow_redcap_etl.core.background import in_background
from tests.support.compare import contents
from tests.support.loads import load, mode, names
from tests.support.redcap import asks_for_records

LONG_AGO = "2024-06-01 09:00"


def test_verify_finds_differences_and_changes_nothing(study, database, configure, command):
    load(config := configure(study, database))
    assert command("verify", config)[0] == 0

    study.save("1", {"name": "N1"})  # the same, to MySQL's default collation
    study.save("9", {"name": "new"})
    database.execute("UPDATE visit SET main_id = 3 WHERE visit_id = 3")
    before = database.tables(), contents(database), database.table("_etl_runs")
    status, output = command("verify", config)

    assert status == 2
    assert "records in 'main': 1 missing, 1 different" in output
    assert "records in 'visit': 1 different" in output
    assert (database.tables(), contents(database), database.table("_etl_runs")) == before


@pytest.mark.every_database
def test_two_verify_commands_take_turns(redcap, study, database, configure):
    load(config := configure(study, database))
    first, others = threading.Lock(), []

    def verify_meanwhile(request):
        if asks_for_records(request) and len(request.array("records")) > 1 and first.acquire(False):
            others.append(in_background(main, ["verify", str(config)]))
            wait(others, 1.5)  # in which the second, if it did not wait, would end

    redcap.hook = verify_meanwhile
    assert (main(["verify", str(config)]), others[0].result()) == (0, 0)


def test_verify_reads_files_too(study, configure, command):
    load(config := configure(study, db_connection="CSV:out"))
    assert command("verify", config)[0] == 0
    study.delete_record("1")
    assert "1 no longer in REDCap" in command("verify", config)[1]


def test_status_gives_the_audit_trail(study, sqlite, configure, command):
    study.save("1", {"age": "UNK"})
    load(config := configure(study, sqlite))
    status, output = command("status", config, "--json")

    assert status == 0
    (process,) = json.loads(output)
    (found,) = process["destinations"]
    (run,) = found["runs"]
    assert (run["outcome"], run["mode"], run["trigger"]) == ("success", "full", "command")
    assert run["rows"] == found["rows"] == {"main": 4, "visit": 8}
    assert run["new_cutoff"] == found["cutoff"]
    assert run["config_hash"] != run["dictionary_hash"]
    assert [(each["field"], each["count"]) for each in found["rejects"]] == [("age", 1)]


def test_the_state_can_be_set_and_reset(study, sqlite, configure, command):
    load(config := configure(study, sqlite, settings={"incremental": True}))
    study.save("1", {"name": "unseen"}, at=LONG_AGO)
    assert command("state", "set", config, "2024-05-01")[0] == 0
    assert "2024-05-01" in command("state", "show", config)[1]
    assert mode(load(config)) == "incremental"
    assert names(sqlite)["1"] == "unseen"

    study.project_id = 2
    assert command("state", "reset", config)[0] == 0
    assert mode(load(config)) == "full"


def test_check_reports_every_problem_and_touches_nothing(study, postgres, configure, command):
    assert command("check", configure(study, postgres))[0] == 0
    assert postgres.tables() == []

    nowhere = postgres.db_connection.replace(postgres.name, "nowhere")
    status, output = command(
        "check", configure(study, db_connection=nowhere, data_source_api_token="A" * 32)
    )
    assert status == 2
    assert "refused the API token" in output
    assert '"nowhere" does not exist' in output


@pytest.mark.parametrize("kind", ["postgresql", "mysql"])
def test_check_names_missing_rights(study, new_database, configure, kind, command):
    database = new_database(kind)
    user = f"weak_{database.name}"
    if kind == "mysql":
        database.execute(f"CREATE USER {user} IDENTIFIED BY 'pw'", f"GRANT SELECT ON * TO {user}")
    else:
        database.execute(f"CREATE USER {user} PASSWORD 'pw'")
    url = f"{kind}://{user}:pw@127.0.0.1:{database.server.port}/{database.name}"
    status, output = command("check", configure(study, db_connection=url))

    assert status == 2
    assert "lacks rights" in output
    assert "CREATE on the" in output


def test_rules_prints_rules_that_load_the_same(study, sqlite, new_database, configure, command):
    status, rules = command("rules", "-c", configure(study, sqlite))
    assert status == 0
    load(configure(study, sqlite, rules=rules))
    load(configure(study, generated := new_database("sqlite"), autogen_include_complete_fields=1))
    assert contents(sqlite) == contents(generated)
