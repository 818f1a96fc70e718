"""What each kind of message becomes, from files and over the Kafka protocol."""

import json
import shutil
from collections import Counter

import pytest

from tests.radar.studies import (
    BATTERY,
    EVENTS,
    EXAMPLE,
    NOON,
    RESPONSES,
    battery,
    event,
    export,
    numbers,
    response,
    stored,
    write_process,
)
from tests.support.loads import load

NUMBERS = {
    "3": 3,
    " 4 ": 4,
    "007": 7,
    "1e3": 1000,
    ".5": 0.5,
    "+5": 5,
    "1d": 1,
    "2f": 2,
    "0x1p3": 8,
}
TEXTS = ["", "no", "NaN", "Infinity", "1e999", "1_000", "1,2", "1dd", "0x10", "é\n'\"\\😀", "NULL"]
ANSWERS = [
    (3, "INTEGER", 3, None),
    (2.5, "DOUBLE", 2.5, None),
    (3.0, "DOUBLE", 3, None),
    *((text, "DOUBLE", number, None) for text, number in NUMBERS.items()),
    *((text, "STRING", None, text) for text in TEXTS),
]
METADATA = [
    ({"b": 'say "é"', "a.b": None}, '{"a.b":null,"b":"say \\"é\\""}'),
    ({}, "{}"),
    (None, "null"),
]
COLUMNS = (
    *("PROJECT", "SUBJECT", "SOURCE", "TOPIC_NAME", "CATEGORY", "VARIABLE", "OBSERVATION_TIME"),
    *("OBSERVATION_TIME_END", "TYPE", "VALUE_NUMERIC", "VALUE_TEXTUAL"),
)
MESSAGES = {
    RESPONSES: [
        response(*(value for value, *_ in ANSWERS), time=NOON + 0.9999),
        response(),
        response((None, 1), ("again", 2), ("again", 2), project=None),
    ],
    EVENTS: [event(given, NOON + n, name=None) for n, (given, _) in enumerate(METADATA)],
}


def expected(has_branches=True):
    rows = Counter()
    for number, (value, type, *typed) in enumerate(ANSWERS, 1):
        type = "INTEGER" if value == "3" and not has_branches else type
        about = RESPONSES, "diary", f"q{number}", "2026-03-02 12:00:00.999", None
        rows["p", "u1", "s", *about, type, *typed] += 1
    for question, value in ((None, 1), ("again", 2), ("again", 2)):
        about = RESPONSES, "diary", question, "2026-03-02 12:00:00.000", None
        rows[None, "u1", "s", *about, "INTEGER", value, None] += 1
    for second, (_, text) in enumerate(METADATA):
        about = EVENTS, None, "APP_OPEN", f"2026-03-02 12:00:0{second}.000", None
        rows["p", "u1", "s", *about, "STRING_JSON", None, text] += 1
    return rows


def export_all(folder, ending):
    for topic, messages in MESSAGES.items():
        for number, each in enumerate(messages):  # a CSV file holds records of one shape
            export(folder, topic, each, name=f"20260302_1200_{number}.{ending}")


def test_every_database_gets_the_same_rows_and_gets_them_once(queries, database, tmp_path):
    config = write_process(tmp_path, database, queries)
    export_all(tmp_path, "json")
    assert load(config).rows == {"observation": expected().total()}
    assert load(config, full=True).rows == {"observation": 0}
    assert stored(database, *COLUMNS) == expected()
    assert database.columns("observation") == [*COLUMNS, "timestamp"]


@pytest.mark.parametrize("ending", ["json.gz", "json.zip", "csv", "csv.gz", "csv.zip"])
def test_each_kind_of_export(queries, ending, sqlite, tmp_path):
    export_all(tmp_path, ending)
    load(write_process(tmp_path, sqlite, queries))
    assert stored(sqlite, *COLUMNS) == expected(has_branches="json" in ending)


def test_kafka_gives_the_same_and_the_exports_then_add_nothing(queries, kafka, postgres, tmp_path):
    for topic, messages in MESSAGES.items():
        for number, each in enumerate(messages):
            kafka.send(topic, each, partition=number)
    config = write_process(tmp_path, postgres, queries, **kafka.settings)
    load(config)
    assert stored(postgres, *COLUMNS) == expected()
    assert (None,) not in stored(postgres, "timestamp")

    export_all(tmp_path, "csv.gz")
    result = load(config, settings={"source": str(tmp_path / "exports")})
    assert result.rows == {"observation": 0}


def test_the_real_avro_schemas(shared, queries, kafka, sqlite, tmp_path):
    files = {
        "key": "observation_key",
        RESPONSES: "questionnaire",
        EVENTS: "questionnaire_application_interaction_event",
        BATTERY: "phone_battery_level",
    }
    for name, file in files.items():
        kafka.schemas[name] = json.loads((shared / f"corpus/radar/avro/{file}.avsc").read_text())
    for topic, messages in MESSAGES.items():
        kafka.send(topic, *messages)
    config = write_process(tmp_path, sqlite, queries, **kafka.settings)
    load(config)
    assert stored(sqlite, *COLUMNS) == expected()

    shutil.copy(EXAMPLE / "ksql" / "battery.sql", config)
    kafka.send(BATTERY, battery(0.53, "FULL"))
    assert load(config).rows == {"observation": 1}


@pytest.mark.parametrize("source", ["kafka", "csv"])
def test_a_new_topic_needs_only_a_file(queries, source, kafka, sqlite, tmp_path):
    config = write_process(tmp_path, sqlite, queries, **kafka.settings if source == "kafka" else {})
    shutil.copy(EXAMPLE / "ksql" / "battery.sql", config)
    readings = battery(0.53, "NOT_CHARGING"), battery(0.1, "UNKNOWN")
    kafka.send(BATTERY, *readings)
    export(tmp_path, BATTERY, *readings, name="20260302_1200.csv")
    load(config)
    rows = stored(sqlite, "CATEGORY", "VALUE_NUMERIC", "VALUE_TEXTUAL")
    assert rows == {("on battery", 53, "not charging"): 1}


def test_the_example_runs_with_no_server(tmp_path):
    shutil.copytree(EXAMPLE, tmp_path / "my example", ignore=shutil.ignore_patterns("*.db"))
    result = load(tmp_path / "my example" / "ksql")
    assert result.rows == {"observation": 9}
    assert not [message for message in result.messages if message.level == "warning"]


def test_a_json_topic_and_a_column_of_ones_own(kafka, postgres, tmp_path):
    config = write_process(tmp_path, postgres, source=kafka.settings["source"])
    (config / "own.ksql").write_text("""
        CREATE STREAM observations (subject STRING KEY, observation_time TIMESTAMP, place BIGINT)
            WITH (kafka_topic = 'out');
        CREATE STREAM steps (who STRING KEY, at TIMESTAMP)
            WITH (kafka_topic = 'steps', key_format = 'kafka', value_format = 'json');
        INSERT INTO observations
            SELECT who subject, at observation_time, ROWOFFSET place FROM steps;
    """)
    kafka.send("steps", (b"u1", b'{"AT": 1500}'), (b"u2", b'{"at": null}'))
    for full in (False, True):
        load(config, full=full, settings={"queries": "own.ksql"})
        rows = stored(postgres, "SUBJECT", "OBSERVATION_TIME", "PLACE")
        assert rows == {("u1", "1970-01-01 00:00:01.500", 0): 1, ("u2", None, 1): 1}


def test_lines_of_unlike_shapes_in_one_file(sqlite, tmp_path):
    shouted, sparse = response(3), response(4)
    shouted["value"]["ANSWERS"] = shouted["value"].pop("answers")
    del sparse["value"]["answers"][0]["questionId"]
    spelled_out, tombstone = response({"int": 5}), {"key": {}, "value": None}
    export(tmp_path, RESPONSES, response(), response(1, 2), shouted, sparse, spelled_out, tombstone)
    assert load(write_process(tmp_path, sqlite)).results["finish"]["rejects"] == 0
    assert numbers(sqlite) == [1, 2, 3, 4, 5]
