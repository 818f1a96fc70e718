"""What changes a result is honoured or recorded, never just warned of."""

import pytest

from tests.radar.studies import (
    BATTERY,
    NOON,
    RESPONSES,
    battery,
    export,
    kafka_cluster,
    message,
    response,
    stored,
    write_process,
)
from tests.support.loads import load


@pytest.mark.parametrize(
    ("type_", "value", "more"),
    [
        ("BIGINT", 86_400_000, ""),
        ("TIMESTAMP", 86_400_000, ""),
        ("VARCHAR", "02/01/1970 00:00", ", timestamp_format = 'dd/MM/yyyy HH:mm'"),
    ],
)
def test_a_streams_timestamp_column_gives_rowtime(sqlite, tmp_path, type_, value, more):
    config = write_process(tmp_path, sqlite)
    (config / "taken.sql").write_text(
        f"CREATE STREAM doses (time DOUBLE, taken {type_})"
        f" WITH (kafka_topic = 'doses', timestamp = 'taken'{more});"
        "INSERT INTO observations SELECT FROM_UNIXTIME(ROWTIME) AS OBSERVATION_TIME FROM doses;"
    )
    export(tmp_path, "doses", message(time=5.0, taken=value))
    load(config)
    assert list(stored(sqlite, "OBSERVATION_TIME")) == [("1970-01-02 00:00:00.000",)]


def test_messages_that_kafka_deleted_unread_are_recorded_once(sqlite, tmp_path):
    with kafka_cluster() as cluster:
        config = write_process(tmp_path, sqlite, **cluster.settings)
        cluster.send(BATTERY, battery(0.5, "FULL"))
        load(config)
        for _ in range(8):  # the mock broker keeps 5 MB
            cluster.send(BATTERY, (b"k" * 900_000, None))
        load(config)
        load(config)
    (reject,) = sqlite.table("_etl_rejects")
    assert (reject["record_id"], reject["value"][:13]) == ("partition 0:1", "offsets 1 to ")
    assert reject["reason"] == "deleted by Kafka before it was read"


@pytest.mark.parametrize("reader", ["a backfill", "a new query"])
def test_a_reject_outlasts_a_run_that_maps_only_some_of_its_rows(sqlite, tmp_path, reader):
    config, period = write_process(tmp_path, sqlite), {}
    export(tmp_path, RESPONSES, response(1), response(2, time=NOON * 1000), b"no JSON")
    load(config)
    before = sqlite.table("_etl_rejects")
    assert [row["field_name"] for row in before] == ["message", "OBSERVATION_TIME"]
    if reader == "a backfill":
        period = {"start": "2026-03-02", "end": "2026-03-03"}
    else:
        (config / "more.sql").write_text(
            "INSERT INTO observations SELECT FROM_UNIXTIME(0) AS OBSERVATION_TIME FROM responses;"
        )
    load(config, **period)
    assert sqlite.table("_etl_rejects") == before
