"""What a run does to its source afterwards: deleting, moving to the stage area and tracking."""

import pytest

from airflow_redcap_etl.core.errors import TransientError
from airflow_redcap_etl.formats.epts.load import source_changes
from tests.epts.helpers import create, failure, item, problems, run, write

STATE = (
    "processing_status VARCHAR(30), processing_date TIMESTAMP NULL, processing_error VARCHAR(17)"
)
QUEUE = f"queue (id AUTO, body VARCHAR(9), secret VARCHAR(9), {STATE}, retry_count INT)"
ROWS = [(n, body, f"s{n}", None, None, None, None) for n, body in enumerate(["a", None, "skip"], 1)]
INBOX = "inbox (id AUTO, body VARCHAR(9) NOT NULL UNIQUE)"
TARGET = {"tableName": "inbox", "srcObjectCondition": "body = null or body != 'skip'"}
STATES = "SELECT id, secret, processing_status, processing_error, retry_count FROM {} ORDER BY id"
LOADED, SKIPPED = (1, "s1", "FULL_LOADED", None, 0), (3, "s3", "NOT_LOADED", None, 0)
FAILED = (2, "s2", "NOT_LOADED_DUE_ERRORS", "the value is NULL", 1)


def after(action):
    return {"operation": {"afterEtlActionType": action}}


def stage_of(source):
    return {"syncStageSchema": source.name if source.kind == "mysql" else "public"}


def queue(**keys):
    target = TARGET | {
        "mapping": {"dstField": "body", "nullValueBehavior": "MARK_RECORD_AS_FAILED"}
    }
    return item(
        "queue", target, **{"trackProcessingState": True, "ignorableFields": "secret"} | keys
    )


@pytest.mark.parametrize(
    ("action", "left", "moved"),
    [
        ("UNDEFINED", [LOADED, FAILED, SKIPPED], None),
        ("DELETE", [FAILED, SKIPPED], None),
        ("MOVE_TO_STAGE_AREA_ON_SUCCESS", [FAILED], [LOADED, SKIPPED]),
        ("MOVE_TO_STAGE_AREA", [], [LOADED, FAILED, SKIPPED]),
    ],
)
def test_each_row_gets_its_state_where_it_ends_up(
    database, new_database, tmp_path, monkeypatch, action, left, moved
):
    source, destination = create(database, QUEUE, queue=ROWS), create(new_database("sqlite"), INBOX)
    change, failures = source_changes._SourceTable.change, [TransientError("The line is cut.")]

    def change_and_fail_once(table):
        counts = change(table)
        if failures:
            raise failures.pop()
        return counts

    monkeypatch.setattr(source_changes._SourceTable, "change", change_and_fail_once)
    config = write(tmp_path, source, destination, queue(), **after(action), **stage_of(source))
    assert "The line is cut" in failure(config, settings={"retries": 0})
    run(config, resume=True)
    assert destination.rows("SELECT body FROM inbox") == [("a",)]
    assert source.rows(STATES.format("queue")) == left
    assert source.rows("SELECT id FROM queue WHERE processing_date IS NULL") == []
    if moved:
        assert source.rows(STATES.format("queue_processed_rec")) == moved


def test_a_failed_row_counts_its_tries_and_moves_once_mended(new_database, sqlite, tmp_path):
    source = create(new_database("sqlite"), QUEUE, queue=ROWS[1:2])
    keys = after("MOVE_TO_STAGE_AREA_ON_SUCCESS") | {"reRunable": True}
    config = write(tmp_path, source, create(sqlite, INBOX), queue(), **keys)
    for body in ("NULL", "'b'"):
        run(config)
        source.execute(f"UPDATE queue SET processing_date = '2020-01-01', body = {body}")
    run(config)
    source.execute("INSERT INTO queue (id, body) VALUES (2, 'c')")  # the key is used again
    run(config)
    assert sqlite.rows("SELECT body FROM inbox ORDER BY 1") == [("b",), ("c",)]
    assert source.table("queue") == []
    moved = source.rows("SELECT id, body, retry_count FROM queue_processed_rec ORDER BY body")
    assert moved == [(2, "b", 2), (2, "c", 0)]


def test_a_row_that_is_edited_meanwhile_is_not_marked_as_loaded(new_database, sqlite, tmp_path):
    source = create(new_database("sqlite"), QUEUE, queue=ROWS[:1])
    edit = "CREATE TRIGGER edit AFTER INSERT ON inbox BEGIN UPDATE queue SET body = 'z'; END"
    create(source, INBOX).execute(edit)
    run(write(tmp_path, source, source, queue()))
    assert source.rows("SELECT body, processing_status FROM queue") == [("z", None)]


def test_a_row_stays_while_a_row_of_its_child_item_is_rejected(new_database, sqlite, tmp_path):
    rows = [ROWS[0], (2, "b", *ROWS[1][2:])]
    lines = {"line": [(5, 1, "x"), (6, 2, None)]}
    source = create(
        new_database("sqlite"), QUEUE, "line (id AUTO, msg INT, text TEXT)", queue=rows, **lines
    )
    create(sqlite, INBOX, "line (id AUTO, text TEXT NOT NULL)")
    parent = queue(extraConditionForExtract="processing_status IS NULL")
    parent["childItemConf"] = item("line", joinFields={"srcField": "msg", "dstField": "id"})
    run(write(tmp_path, source, sqlite, parent, **after("MOVE_TO_STAGE_AREA_ON_SUCCESS")))
    assert source.rows("SELECT id, processing_status FROM queue") == [(2, "PARTIALY_LOADED")]
    assert source.rows("SELECT id FROM queue_processed_rec") == [(1,)]
    assert len(source.table("line")) == 2


def test_a_row_that_another_item_rejects_is_not_deleted(new_database, sqlite, tmp_path):
    source = create(new_database("sqlite"), QUEUE, queue=ROWS[:2])
    create(sqlite, INBOX, "seen (id AUTO, secret TEXT UNIQUE)")
    items = (item("queue", {"tableName": name}) for name in ("inbox", "seen"))
    run(write(tmp_path, source, sqlite, *items, **after("DELETE")))
    assert (source.rows("SELECT id FROM queue"), len(sqlite.table("seen"))) == ([(2,)], 2)


def test_tracking_needs_its_columns_and_a_database(sqlite, tmp_path):
    inbox = item("inbox", trackProcessingState=True)
    key = "etlItemConfiguration[0].srcConf.trackProcessingState"
    config = write(tmp_path, create(sqlite, INBOX), sqlite, inbox)
    assert "has no column 'retry_count'" in problems(config)[key]
    config = write(tmp_path, sqlite, None, inbox, operation={"dstType": "csv"})
    assert "Only rows that go to a database" in failure(config)
