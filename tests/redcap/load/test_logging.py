import re

from airflow_redcap_etl import run
from tests.support.configs import task, write_workflow
from tests.support.loads import load, refused


def events(database, log_id):
    sql = f"SELECT message FROM etl_event_log WHERE log_id = {log_id} ORDER BY log_event_id"
    return [message for (message,) in database.rows(sql)]


def test_the_log_tables_keep_their_columns_and_markers(study, database, configure):
    properties = {"table_prefix": "p_", "batch_size": 7, "timezone": "Asia/Kolkata"}
    load(configure(study, database, **properties))
    refused(configure(study, database, data_source_api_token="A" * 32))

    first, second = database.table("etl_log")
    assert list(first) == [
        *("log_id", "start_time", "app", "table_prefix", "batch_size", "redcap_etl_version"),
        *("php_version", "timezone", "utc_offset"),
    ]
    assert (first["table_prefix"], first["batch_size"], first["utc_offset"]) == ("p_", 7, 19800)
    assert database.columns("etl_event_log") == ["log_event_id", "log_id", "time", "message"]
    assert "Rows loaded for table 'p_visit': 8" in events(database, first["log_id"])
    assert events(database, first["log_id"])[-1] == "Processing complete."
    cause, marker = events(database, second["log_id"])[-2:]
    assert "refused the API token" in cause
    assert marker == "Processing failed."


def test_a_failure_is_logged_under_its_own_task(study, sqlite, tmp_path):
    tasks = {"bad": task(study, data_source_api_token="A" * 32), "good": task(study)}
    refused(write_workflow(tmp_path / "flow.ini", tasks, sqlite))

    assert events(sqlite, 1)[-2].startswith("[bad] REDCap at")
    assert events(sqlite, 2)[-2:] == ["[good] Starting processing.", "[good] Processing failed."]


def test_the_file_and_the_callback_get_every_message(study, sqlite, configure, tmp_path):
    heard = []
    config = configure(study, sqlite, log_file="etl.log", db_logging=0, print_logging=0)
    result = run(config, on_log=heard.append)

    lines = (tmp_path / "etl.log").read_text().splitlines()
    stamp = rf"\d{{4}}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{{6}}: \[{re.escape(result.run_id)}\] "
    assert [re.sub(stamp, "", line) for line in lines] == [message.text for message in heard]
    assert heard == result.messages
    assert all(message.quiet for message in heard)
    assert "etl_log" not in sqlite.tables()


def test_broken_rules_touch_nothing_but_an_existing_log(study, sqlite, configure):
    broken = "TABLE,a,a_id,ROOT\nTABLE,b,nobody,EVENTS"
    assert "study.ini:" in refused(configure(study, sqlite, rules=broken))
    assert sqlite.tables() == []

    load(configure(study, sqlite))
    refused(configure(study, sqlite, rules=broken))
    assert events(sqlite, 2)[-1] == "Processing failed."


def test_time_limit_stops_a_batch(study, sqlite, configure, monkeypatch):
    clock = iter(range(0, 1000, 10))
    monkeypatch.setattr("time.process_time", lambda: next(clock))
    assert "time_limit of 5 s" in refused(configure(study, sqlite, time_limit=5))
