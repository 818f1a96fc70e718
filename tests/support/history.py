"""A study with a history, and ways to look at its loads."""

import csv
import os
import zlib
from contextlib import contextmanager

import yaml
import zstandard

from airflow_redcap_etl.catalog import load_process
from airflow_redcap_etl.cli.common import inquiry
from tests.exports.studies import command
from tests.support.configs import write_task
from tests.support.kills import kill_before
from tests.support.projects import field, project

EVENTS = ("base_arm_1", "later_arm_1")
TOKEN = "A1" * 16
SETTINGS = {"retries": 0, "redcap_timezone": "UTC", "requests_per_minute": 100_000}


def trial(size=5):
    records = []
    for n in range(1, size + 1):
        person = {"record_id": n, "redcap_event_name": EVENTS[0]}
        records.append(person | {"name": f"n{n}", "age": 30 + n, "arm": "1", "pain": ["1"]})
        records.append(person | {"redcap_data_access_group": "lima", "weight": 60 + n})
    return project(
        field("name", identifier=True),
        field("age", validation="integer", limits=(0, 99)),
        field("arm", "radio", choices="1, Usual care | 2, Coaching"),
        field("pain", "checkbox", choices="1, Head | b, Back") | {"branching_logic": "[arm]='1'"},
        field("weight", form="visit", validation="number"),
        field("seen", form="visit", validation="date_ymd"),
        field("note", "notes", form="visit"),
        events={EVENTS[0]: ["main", "visit"], EVENTS[1]: ["visit"]},
        repeating_forms=["visit"],
        missing_codes="UNK, Unknown",
        records=records,
    )


def set_token():
    os.environ["HISTORY_TEST_TOKEN"] = TOKEN


def kill(config, statement):
    kill_before(config, statement, prepare=set_token)


def configure(folder, layout, study, database, overrides=None, **settings):
    """Write a process in either layout, and return the path that names it."""
    settings = SETTINGS | {"history": True, "incremental": True} | settings
    url = getattr(database, "url", database)
    if layout == "rules":
        kinds = ("complete", "dag", "file")
        properties = {f"autogen_include_{kind}_fields": True for kind in kinds} | (overrides or {})
        settings["overrides"] = {"db_connection": url}
        return write_task(folder / "study.ini", study, settings=settings, **properties)
    study.token = TOKEN
    set_token()
    entry = {"redcap": study.url, "token_env": "HISTORY_TEST_TOKEN", "to": url, "schema": ""}
    entry |= settings | ({"overrides": overrides} if overrides else {})
    folder.mkdir(exist_ok=True)
    (folder / "redcap-etl.yaml").write_text(yaml.safe_dump({"projects": {"study": entry}}))
    return folder / "redcap-etl.yaml#study"


@contextmanager
def opened(config, point=None, changes=False):
    """Open the loaded tables, those of a past load, or the changes since that."""
    process = load_process(config)
    with inquiry() as run:
        of_the_past = process.changes if changes else process.past_dataset
        opening = process.dataset(run) if point is None else of_the_past(run, point)
        with opening as dataset:
            yield dataset


def copy_of(config, point=None):
    """Each table's columns, with their types and meanings, and its rows."""
    tables = {}
    with opened(config, point) as dataset:
        for table in dataset.tables:
            rows = [row for frame in table.read(table.names) for row in frame.to_dicts()]
            tables[table.name] = table.columns, table.primary_key, sorted(map(repr, rows))
    return tables


def diff(config, folder, *options):
    command("diff", config, *options, "--output", file := folder / "changes.csv")
    with file.open(newline="", encoding="utf-8-sig") as lines:
        return list(csv.DictReader(lines))


def dump(database):
    """Every value in every table, with what is compressed unpacked."""
    parts = []
    for name in database.tables():
        for value in (value for row in database.rows(f'SELECT * FROM "{name}"') for value in row):
            if isinstance(value, bytes | memoryview):
                codec = zstandard if value[:4] == zstandard.FRAME_HEADER else zlib
                parts.append(codec.decompress(value))
            else:
                parts.append(str(value).encode())
    return b"\n".join(parts)
