"""Messages, and the two places that RADAR-base keeps them: exported files and Kafka."""

import csv
import gzip
import io
import json
import shutil
import threading
import zipfile
from collections import Counter
from contextlib import contextmanager
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fastavro
import yaml
from confluent_kafka import Producer

EXAMPLE = Path(__file__).parents[2] / "configs" / "radar"
RESPONSES, EVENTS = "questionnaire_response", "questionnaire_app_event"
BATTERY = "android_phone_battery_level"
NOON = 1772452800.0  # 2026-03-02 12:00 UTC


def _record(name, /, **fields):
    listed = [{"name": field, "type": type} for field, type in fields.items()]
    return {"type": "record", "name": name, "fields": listed}


_TEXT = ["null", "string"]
_ANSWER = _record(
    "Answer",
    questionId=_TEXT,
    value=["int", "string", "double"],
    startTime="double",
    endTime="double",
)
_STATES = {"type": "enum", "name": "State", "symbols": ["FULL", "NOT_CHARGING", "UNKNOWN"]}
SCHEMAS = {
    "key": _record("Key", projectId=_TEXT, userId="string", sourceId="string"),
    RESPONSES: _record(
        "Response", time="double", name="string", answers={"type": "array", "items": _ANSWER}
    ),
    EVENTS: _record(
        "Event",
        time="double",
        eventType="string",
        questionnaireName=_TEXT,
        metadata=["null", {"type": "map", "values": _TEXT}],
    ),
    BATTERY: _record(
        "Battery", time="double", batteryLevel="float", isPlugged="boolean", status=_STATES
    ),
}


def message(user="u1", project="p", **value):
    return {"key": {"projectId": project, "userId": user, "sourceId": "s"}, "value": value}


def response(*answers, time=NOON, **key):
    """An answer is a value, or a question and a value."""
    pairs = (a if isinstance(a, tuple) else (f"q{n}", a) for n, a in enumerate(answers, 1))
    listed = [{"questionId": q, "value": v, "startTime": 1.0, "endTime": 2.0} for q, v in pairs]
    unused = {"timeCompleted": time + 9, "timeNotification": None, "version": "1"}
    return message(**key, time=time, name="diary", answers=listed, **unused)


def event(metadata, time=NOON, name="diary"):
    return message(time=time, eventType="APP_OPEN", questionnaireName=name, metadata=metadata)


def battery(level, status, time=NOON):
    return message(time=time, timeReceived=time, batteryLevel=level, isPlugged=False, status=status)


def write_process(folder, database, queries=EXAMPLE / "ksql", **settings):
    shutil.copytree(queries, folder / "ksql", dirs_exist_ok=True)
    (folder / "exports").mkdir(exist_ok=True)
    given = {"source": "exports", "connection": database.url, "retries": 0} | settings
    (folder / "redcap-etl.yaml").write_text(yaml.safe_dump({"processes": {"ksql": given}}))
    return folder / "ksql"


def _flat(value, path):
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flat(item, [*path, str(key)])
    else:
        yield ".".join(path), json.dumps(value) if isinstance(value, bool) else value


def export(folder, topic, *messages, name="20260302_1200.json", user="u1"):
    """One file. A message given as bytes is written as it is."""
    if ".csv" in name:
        rows, text = [dict(_flat(each, [])) for each in messages], io.StringIO()
        writer = csv.DictWriter(text, rows[0])
        writer.writeheader()
        writer.writerows(rows)
        data = text.getvalue().encode()
    else:
        data = b"".join(
            (m if isinstance(m, bytes) else json.dumps(m).encode()) + b"\n" for m in messages
        )
    path = folder / "exports" / "p" / user / topic / name
    path.parent.mkdir(parents=True, exist_ok=True)
    if name.endswith(".zip"):
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(path.stem, data)
    else:
        path.write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    return path


def stored(database, *columns):
    """The rows, in no order, with times alike on every database."""

    def plain(name, value):
        if "TIME" not in name.upper() or value is None:
            return value
        moment = datetime.fromisoformat(str(value))
        moment = moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment
        return moment.isoformat(" ", "milliseconds")

    rows = database.table("observation")
    return Counter(tuple(plain(name, row[name]) for name in columns) for row in rows)


def numbers(database):
    return sorted(value for (value,) in stored(database, "VALUE_NUMERIC").elements())


class Cluster:
    """librdkafka's mock broker, and as much of a schema registry as a reader asks for."""

    def __init__(self, registry):
        self.schemas, self.http = dict(SCHEMAS), registry
        self._producer = Producer({"test.mock.num.brokers": 1, "log_level": 0, "linger.ms": 0})
        (broker,) = self._producer.list_topics(timeout=10).brokers.values()
        self.servers = f"{broker.host}:{broker.port}"
        self.registry = f"http://127.0.0.1:{registry.server_port}"
        self.settings = {"source": f"kafka://{self.servers}", "schema_registry": self.registry}

    def encoded(self, name, value):
        data = io.BytesIO()
        fastavro.schemaless_writer(data, self.schemas[name], value)
        return b"\0" + (1 + list(self.schemas).index(name)).to_bytes(4) + data.getvalue()

    def send(self, topic, *messages, partition=0):
        for each in messages:
            key, value = each if isinstance(each, tuple) else (None, each)
            if isinstance(each, dict):
                key, value = self.encoded("key", each["key"]), self.encoded(topic, each["value"])
            self._producer.produce(topic, value, key, partition=partition)
        assert self._producer.flush(10) == 0


@contextmanager
def kafka_cluster():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.logins.add(self.headers["Authorization"])
            schemas = dict(enumerate(cluster.schemas.values(), 1))
            schema = schemas.get(int(self.path.rpartition("/")[2]))
            self.send_response(server.status or (200 if schema else 404))
            self.end_headers()
            answer = {"schema": json.dumps(schema)} if schema else {"error_code": 40403}
            self.wfile.write(json.dumps(answer).encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.status, server.logins = None, set()
        cluster = Cluster(server)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield cluster
        finally:
            server.shutdown()
