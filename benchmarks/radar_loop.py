"""The peer for RADAR-base's answers: the mapping as one would first write it, a row at a time."""

import gzip
import json
import os
import sys
from datetime import datetime, timedelta
from pathlib import Path

import psycopg

CREATE = """CREATE TABLE observation ("PROJECT" text, "SUBJECT" text, "SOURCE" text,
    "TOPIC_NAME" text, "CATEGORY" text, "VARIABLE" text, "OBSERVATION_TIME" timestamp,
    "OBSERVATION_TIME_END" timestamp, "TYPE" text, "VALUE_NUMERIC" float8, "VALUE_TEXTUAL" text)"""
INSERT = f"INSERT INTO observation VALUES ({', '.join(['%s'] * 11)})"


def typed(value):
    if isinstance(value, int):
        return "INTEGER", float(value), None
    try:
        return "DOUBLE", float(value), None
    except ValueError:
        return "STRING", None, value


def rows_of(path):
    with gzip.open(path) as lines:
        for record in map(json.loads, lines):
            key, value = record["key"], record["value"]
            ids = key["projectId"], key["userId"], key["sourceId"], "questionnaire_response"
            time = datetime(1970, 1, 1) + timedelta(milliseconds=int(value["time"] * 1000))
            for answer in value["answers"]:
                yield *ids, value["name"], answer["questionId"], time, None, *typed(answer["value"])


if __name__ == "__main__":
    with psycopg.connect(os.environ["DATABASE_URL"]) as connection:
        connection.execute(CREATE)
        for path in sorted(Path(sys.argv[1]).rglob("*.json.gz")):
            connection.cursor().executemany(INSERT, list(rows_of(path)))
